"""GPU baselines for the `triton` target: torch's attention kernels, and stock Helion."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import helion
import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.baselines.helion_gpu import attend_on_padded_grid
from benchmarks.baselines.stock_helion import (
    patch_libdevice_for_interpreter,
    wrap_with_stock_helion,
)
from benchmarks.inputs.training_kernels import KERNELS

FORWARD_ONLY = SAME_SOURCE, BEST_FORM = "Helion, same source", "Helion, best form"
# Each setting is `(block_sizes, num_warps, num_stages)`.
_HELION_SETTINGS = [((64, 64), 4, 2), ((64, 64), 4, 3), ((128, 64), 8, 3), ((128, 128), 8, 2)]
_ACTIVATIONS = {"gdpa": "gelu", "hstu": "silu", "varlen": "softmax"}
_FLEX_BLOCK = 128

type Attention = Callable[..., Tensor]
"""Takes `(q, k, v, q_offsets, kv_offsets)`."""


def generate_baselines(name: str, *tensors: Tensor) -> Iterator[tuple[str, Attention]]:
    """Yield `(label, function)` for each baseline of `KERNELS[name]`, in order of compile time.

    A label repeats when its baseline has several settings.
    """
    offsets = tensors[3:]
    max_lengths = [int(x.diff().max()) for x in offsets]
    if name == "varlen":
        flash, cudnn = (
            torch.ops.aten._flash_attention_forward,
            torch.ops.aten._cudnn_attention_forward,
        )
        yield "torch varlen flash", lambda *x: flash(*x, *max_lengths, 0.0, True, False)[0]
        yield "cuDNN", lambda *x: cudnn(*x[:3], None, *x[3:], *max_lengths, True, 0.0, True)[0]

    constants = max_lengths[0], _ACTIVATIONS[name], KERNELS[name].is_causal

    def run_best_form(kernel: Attention, *tensors: Tensor) -> Tensor:
        with patch_libdevice_for_interpreter():
            return kernel(*tensors, *constants)

    for blocks, warps, stages in _HELION_SETTINGS:
        config = helion.Config(block_sizes=list(blocks), num_warps=warps, num_stages=stages)
        # `fast_math` is faster on a GPU, and of no use in the interpreter.
        settings: dict[str, Any] = {"config": config, "fast_math": offsets[0].is_cuda}
        yield SAME_SOURCE, wrap_with_stock_helion(KERNELS[name].function, **settings)
        kernel = helion.kernel(attend_on_padded_grid, static_shapes=True, **settings)
        yield BEST_FORM, functools.partial(run_best_form, kernel)
    if name == "varlen":
        yield "FlexAttention", _build_flex_attention(*offsets)


def make_document_mask(q_offsets: Tensor, kv_offsets: Tensor) -> BlockMask:
    """Return the block mask of per-sequence causal attention, aligned to the bottom right.

    `create_block_mask` would evaluate about 10**10 query-key pairs. This uses the fact that each
    query attends to one contiguous range of keys.
    """
    q_tokens, kv_tokens = int(q_offsets[-1]), int(kv_offsets[-1])
    q_lens = q_offsets.diff()
    rows = torch.arange(q_tokens, dtype=torch.int32, device=q_lens.device)
    causal_offsets = (kv_offsets - q_offsets)[1:].repeat_interleave(q_lens)
    first_key = kv_offsets[:-1].repeat_interleave(q_lens)
    last_key = rows + causal_offsets
    # A fully masked or padding query must not widen the key range of its block.
    padding = 0, -q_tokens % _FLEX_BLOCK
    lower_bounds = torch.nn.functional.pad(
        first_key.where(first_key <= last_key, kv_tokens), padding, value=kv_tokens
    )
    upper_bounds = torch.nn.functional.pad(
        last_key.where(first_key <= last_key, -1), padding, value=-1
    )
    block_lower, block_upper = (
        x.view(-1, _FLEX_BLOCK).aminmax(dim=1, keepdim=True) for x in (lower_bounds, upper_bounds)
    )
    starts = torch.arange(0, kv_tokens, _FLEX_BLOCK, device=q_lens.device)
    ends = starts + _FLEX_BLOCK - 1
    is_nonempty = (block_lower.min <= ends) & (starts <= block_upper.max)
    is_full = (block_lower.max <= starts) & (ends <= block_upper.min)

    def to_counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks.int()[None, None]
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *to_counts_and_indices(is_nonempty & ~is_full),
        *to_counts_and_indices(is_full),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=lambda _b, _h, i, j: (lower_bounds[i] <= j) & (j <= upper_bounds[i]),
        seq_lengths=(q_tokens, kv_tokens),
    )


def _build_flex_attention(q_offsets: Tensor, kv_offsets: Tensor) -> Attention:
    """Return compiled FlexAttention on `[tokens, heads, head_dim]` tensors.

    The block mask is cached and so excluded from timing, since a model's layers would share it.
    """
    torch._functorch.config.donated_buffer = False  # Lets the backward pass run repeatedly.
    attend = torch.compile(flex_attention, dynamic=False, disable=not q_offsets.is_cuda)
    get_mask = functools.cache(lambda: make_document_mask(q_offsets, kv_offsets))

    def run_flex_attention(*tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in tensors[:3])
        # Unlike indexing with `[0]`, `squeeze` adds no copy to the backward pass.
        return attend(q, k, v, block_mask=get_mask()).squeeze(0).transpose(0, 1)

    return run_flex_attention
