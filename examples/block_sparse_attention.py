"""Attention in which each block of queries has its own list of key blocks, as in NSA and MoBA.

q              [tokens, heads, head_dim]
k              [tokens, kv_heads, head_dim]
v              [tokens, kv_heads, value_dim]
block_indices  [heads, query blocks, top_k]; distinct indices of key blocks, or -1 for none
out            [tokens, heads, value_dim]
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, online_softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    require_attention_shapes,
    require_between,
    require_integer,
    require_integers,
)
from helion_pallas.examples.online_softmax import (
    get_logit_scale,
    make_initial_state,
    normalize_output,
    update_softmax,
)

BLOCK_SIZE = 128


@helion.kernel(static_shapes=True)
def block_sparse_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    scale: float,
    block_size: hl.constexpr = BLOCK_SIZE,
    is_causal: hl.constexpr = True,
) -> Tensor:
    group_size = hl.specialize(q.size(1) // k.size(1))
    out = q.new_empty([q.size(0), q.size(1), v.size(2)])
    padding = hl.specialize(-k.size(0) % block_size)
    keys, values = F.pad(k, (0, 0, 0, 0, 0, padding)), F.pad(v, (0, 0, 0, 0, 0, padding))
    for h in hl.grid(q.size(1)):
        for tq in hl.tile(q.size(0), block_size=block_size):
            logit_scale = get_logit_scale(scale, None)
            row_max, row_sum, acc = make_initial_state(tq, v.size(2))
            for j in hl.grid(block_indices.size(2)):
                block_index = block_indices[h, tq.id, j]
                rows = block_index.clamp(min=0) * block_size + hl.arange(block_size)
                k_tile, v_tile = keys[rows, h // group_size, :], values[rows, h // group_size, :]
                scores = hl.dot(q[tq, h, :], k_tile.T, out_dtype=torch.float32)
                if is_causal:
                    scores = torch.where(tq.index[:, None] >= rows[None, :], scores, float("-inf"))
                elif padding:
                    scores = torch.where(rows[None, :] < q.size(0), scores, float("-inf"))
                scores = torch.where(block_index >= 0, scores, float("-inf"))
                row_max, row_sum, acc = update_softmax(
                    row_max, row_sum, acc, scores, v_tile, logit_scale
                )
            out_tile, _ = normalize_output(row_max, row_sum, acc, logit_scale)
            out[tq, h, :] = out_tile.to(out.dtype)
    return out


@hp.cache_check
def _check_block_indices(block_indices: Any, block_count: int) -> None:
    """Require each list of `block_indices` to hold distinct blocks, apart from its -1 entries."""
    if (indices := hp.on_host(block_indices)) is None:
        return
    require_between("block_indices", indices, -1, block_count - 1)
    indices = np.sort(indices)
    is_repeated = (indices[..., 1:] == indices[..., :-1]) & (indices[..., 1:] >= 0)
    if is_repeated.any():
        head, query_block, position = np.argwhere(is_repeated)[0]
        block = indices[head, query_block, position]
        raise ValueError(f"`block_indices[{head}, {query_block}]` repeats block {block}")


@hp.cache_calls
def block_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    block_indices: Any,
    softmax_scale: float | None = None,
    block_size: int = BLOCK_SIZE,
    causal: bool = True,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return attention over the key blocks in `block_indices`. A row with no key is zero."""
    q, k, v = apply_autocast(q, k, v)
    sizes = require_attention_shapes(q, k, v, ("T H D", "T Hkv D", "T Hkv Dv"))
    block_size = require_integer("block_size", block_size, 16)
    if block_size & (block_size - 1):
        raise ValueError(f"`block_size` must be a power of 2; got {block_size}")
    block_count = -(-sizes["T"] // block_size)
    require_integers("block_indices", block_indices, [sizes["H"], block_count, None])
    _check_block_indices(block_indices, block_count)
    q, scale = fold_scale_sign(q, sizes["D"] ** -0.5 if softmax_scale is None else softmax_scale)
    return hp.compile(block_sparse_kernel, target, config)(
        q, k, v, block_indices, scale, block_size, bool(causal)
    )


def _build_mask(block_indices: Tensor, token_count: int, block_size: int, causal: bool) -> Tensor:
    """Return the `[heads, queries, keys]` mask, which is True where a query attends to a key."""
    token_blocks = torch.arange(token_count) // block_size
    mask = (block_indices[..., None] == token_blocks).any(2)[:, token_blocks]
    return mask.tril() if causal else mask


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    softmax_scale: float | None = None,
    block_size: int = BLOCK_SIZE,
    causal: bool = True,
) -> Tensor:
    """Return the result of `block_sparse_attention` in plain torch, in the dtype of the inputs."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scale = q.size(2) ** -0.5 if softmax_scale is None else softmax_scale
    mask = _build_mask(block_indices, len(q), block_size, causal)
    p, _ = online_softmax.reference(torch.einsum("ihd,jhd->hij", q, k) * scale, mask)
    return torch.einsum("hij,jhd->ihd", p, v)


def select_blocks(token_count: int, heads: int, top_k: int) -> np.ndarray:
    """Return random `block_indices`. A query block selects itself first, then earlier blocks."""
    block_count = -(-token_count // BLOCK_SIZE)
    priority = np.random.default_rng(0).random((heads, block_count, block_count))
    priority += np.tri(block_count) + 2 * np.eye(block_count)
    return np.argsort(-priority)[..., :top_k].astype(np.int32)


def make_demo(lengths: Sequence[int] = (1024,)) -> harness.Demo:
    """Return a causal call on random inputs, with one sequence of `sum(lengths)` tokens."""
    token_count, heads, head_dim = sum(lengths), 2, 128
    q, k, v = harness.make_random_tensors(*[(token_count, heads, head_dim)] * 3)
    block_indices = torch.from_numpy(select_blocks(token_count, heads, top_k=3))
    pair_count = int(_build_mask(block_indices, token_count, BLOCK_SIZE, causal=True).sum())
    arguments = q, k, v, block_indices, head_dim**-0.5, BLOCK_SIZE, True
    min_cost = harness.CostEstimate(4 * q.nbytes, 4 * head_dim * pair_count)
    return harness.Demo(
        block_sparse_attention,
        reference,
        arguments,
        {},
        min_cost,
        (block_sparse_kernel, *arguments),
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
