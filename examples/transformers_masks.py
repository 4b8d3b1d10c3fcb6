"""Convert transformers' attention masks to the offsets and window of varlen attention.

transformers describes a mask as a function of positions, composed from a few factories. Those that
varlen attention can express are recognized by name. Any other mask becomes a boolean array.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from helion_pallas.examples.arrays import make_range

type TokenIndices = tuple[Tensor, Tensor]


@dataclass
class VarlenMask:
    """The mask that the layers of one forward pass share, in memory linear in the tokens."""

    ndim: ClassVar[int] = 4
    """transformers passes on a mask of this rank unchanged, when `generate` has built it."""
    shape: tuple[int, int, int, int]
    """`(batch, 1, queries, keys)`."""
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    window_size: tuple[int | None, int | None] = (None, None)
    q_indices: TokenIndices | None = None
    """The batch index and position of each query that is not padding, or None for all queries."""
    k_indices: TokenIndices | None = None
    accepts_position_ids: bool = False
    """Whether `position_ids` may still split rows into sequences. With a KV cache, transformers
    does not split them itself."""

    def split_rows(self, segment_ids: Tensor | None) -> None:
        """Begin a new sequence wherever the `[batch, tokens]` values `segment_ids` change."""
        self.accepts_position_ids = False
        if segment_ids is not None:
            is_first = F.pad(segment_ids.diff() != 0, (1, 0), value=True)
            is_first = F.pad(is_first.expand(self.shape[0], -1).flatten(), (0, 1), value=True)
            self.cu_seqlens_q = self.cu_seqlens_k = is_first.nonzero()[:, 0].int()


def make_unpadded_mask(like: Tensor, batch_size: int, q_length: int, kv_length: int) -> VarlenMask:
    """Return a mask in which each row of the batch is one sequence, on the device of `like`."""
    offsets = (make_range(like, batch_size + 1, length) for length in (q_length, kv_length))
    return VarlenMask((batch_size, 1, q_length, kv_length), *offsets)


def build_mask(**arguments: Any) -> VarlenMask | Tensor:
    """Build a mask for transformers, given the keywords of its `sdpa_mask`.

    Returns a `VarlenMask`, or else a boolean `[batch, 1, queries, keys]` tensor.
    """
    if isinstance(arguments.get("attention_mask"), VarlenMask):
        return arguments["attention_mask"]
    if (mask := _build_varlen_mask(**arguments)) is not None:
        return mask
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    dense_mask: Any = masking_utils.sdpa_mask(**arguments)
    return dense_mask


def _build_varlen_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    device: Any = "cpu",
    **_: Any,
) -> VarlenMask | None:
    """Return the mask as a `VarlenMask`, or None if varlen attention cannot express it."""
    # A static cache has its offset on the device, where reading it would synchronize.
    if isinstance(q_offset, Tensor) or (parsed := _parse_mask_function(mask_function)) is None:
        return None
    (left, right), segment_ids = parsed
    mask = make_unpadded_mask(torch.empty(0, device=device), batch_size, q_length, kv_length)
    mask.window_size = left, right
    # A window aligns the last query with the last key, so queries must be the last of the keys.
    is_aligned = (left, right) != (None, None) or segment_ids is not None
    if is_aligned and (q_offset + q_length != kv_offset + kv_length or q_length > kv_length):
        return None
    if attention_mask is None:
        mask.split_rows(segment_ids)
        mask.accepts_position_ids = segment_ids is None and right == 0 and q_length == kv_length
        return mask
    if segment_ids is not None:
        return None
    padding_mask: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_token = padding_mask[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if is_token.all():
        return mask
    if left is not None and _has_interior_padding(is_token):
        return None  # Removing that padding would change the distances in the window.
    mask.k_indices, mask.cu_seqlens_k = _index_tokens(is_token)
    if is_aligned:
        mask.q_indices, mask.cu_seqlens_q = _index_tokens(is_token[:, kv_length - q_length :])
    return mask


def _has_interior_padding(is_token: Tensor) -> bool:
    """Return whether any row of the boolean `[batch, tokens]` has False between two Trues."""
    range_counts = (F.pad(is_token.int(), (1, 0)).diff() > 0).sum(1)
    return bool((range_counts > 1).any())


def _index_tokens(is_token: Tensor) -> tuple[TokenIndices, Tensor]:
    """Return the indices of the True elements of `[batch, tokens]`, and the offsets of its rows."""
    batch_indices, positions = is_token.nonzero(as_tuple=True)
    return (batch_indices, positions), F.pad(is_token.sum(1).cumsum(0), (1, 0)).int()


def _parse_mask_function(
    mask_function: Callable[..., Any],
) -> tuple[tuple[int | None, int | None], Tensor | None] | None:
    """Return the `(left, right)` window and the segment ids of a mask, or None if it is unknown."""
    left_bounds, right_bounds, segment_ids = [], [], None
    for name, variables in _get_conjuncts(mask_function):
        match name, variables:
            case "bidirectional_mask_function", _:
                pass
            case "causal_mask_function", _:
                right_bounds.append(0)
            case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
                left_bounds.append(size - 1)
            case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
                left_bounds.append(size)
                right_bounds.append(size)
            case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if (
                segment_ids is None and not (ids.diff() < 0).any()
            ):
                segment_ids = ids
            case _:
                return None
    return (min(left_bounds, default=None), min(right_bounds, default=None)), segment_ids


def _get_conjuncts(mask_function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the factory name and closure variables of each function that a mask intersects."""
    if not inspect.isfunction(mask_function) or inspect.getmodule(mask_function) != masking_utils:
        yield "unknown", {}
        return
    name = mask_function.__qualname__.partition(".")[0]
    variables = inspect.getclosurevars(mask_function).nonlocals
    match name, variables:
        case "and_masks", {"mask_functions": operands}:
            for operand in operands:
                yield from _get_conjuncts(operand)
        # Position ids count up by 1 within a sequence, so they preserve its distances.
        case "remap_positions_for_packed_sequence", {"mask_function": operand}:
            yield from _get_conjuncts(operand)
        case _:
            yield name, variables
