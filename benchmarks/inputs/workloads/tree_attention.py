"""Speculative decoding: draft tokens attend to the prefix, and to their ancestors in a tree."""

import itertools
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array
from helion_pallas.examples.harness import CostEstimate

HEADS, HEAD_DIM, MAX_DRAFT_COUNT = 8, 128, 64
DRAFT_COUNTS = np.random.default_rng(0).integers(8, MAX_DRAFT_COUNT + 1, 64).astype(np.int32)
KV_LENGTHS = np.random.default_rng(1).integers(500, 4000, 64).astype(np.int32)


@helion.kernel
def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree_mask: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
) -> Tensor:
    """Attend under `tree_mask[sequence, draft, draft]`. Drafts are each sequence's last keys."""
    out = torch.zeros_like(q)
    for b, h in hl.grid([q_offsets.size(0) - 1, q.size(1)]):
        draft_begin = kv_offsets[b + 1] - (q_offsets[b + 1] - q_offsets[b])
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            row_max = hl.full([tq], -1e30, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                row, column = tq.index - q_offsets[b], tk.index - draft_begin
                mask = (column < 0)[None, :] | tree_mask[b, row, column.clamp(min=0)]
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32) * scale
                s = torch.where(mask, s, float("-inf"))
                new_max = torch.maximum(row_max, s.amax(1))
                alpha, p = torch.exp(row_max - new_max), torch.exp(s - new_max[:, None])
                acc = hl.dot(p.to(v.dtype), v[tk, h, :], acc=acc * alpha[:, None])
                row_sum, row_max = row_sum * alpha + p.sum(1), new_max
            out[tq, h, :] = (acc / row_sum[:, None]).to(out.dtype)
    return out


def compute_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree_mask: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
) -> Tensor:
    results = []
    ranges = zip(
        itertools.pairwise(q_offsets.tolist()), itertools.pairwise(kv_offsets.tolist()), strict=True
    )
    for mask, ((q_begin, q_end), (begin, end)) in zip(tree_mask, ranges, strict=True):
        draft_count = q_end - q_begin
        s = torch.einsum("ihd,jhd->hij", q[q_begin:q_end], k[begin:end]) * scale
        s[:, :, end - begin - draft_count :].masked_fill_(
            ~mask[:draft_count, :draft_count], -torch.inf
        )
        results.append(torch.einsum("hij,jhd->ihd", s.softmax(-1), v[begin:end]))
    return torch.cat(results)


def make_arguments() -> tuple[Any, ...]:
    """Return the arguments of `tree_attention`. All but the offsets are abstract."""
    q, k = (make_abstract_array(int(x.sum()), HEADS, HEAD_DIM) for x in (DRAFT_COUNTS, KV_LENGTHS))
    mask = make_abstract_array(len(DRAFT_COUNTS), MAX_DRAFT_COUNT, MAX_DRAFT_COUNT, dtype="bool")
    return q, k, k, mask, compute_offsets(DRAFT_COUNTS), compute_offsets(KV_LENGTHS), HEAD_DIM**-0.5


def compute_min_cost() -> CostEstimate:
    token_count, pair_count = (DRAFT_COUNTS + KV_LENGTHS).sum(), DRAFT_COUNTS @ KV_LENGTHS
    return CostEstimate(*(4 * int(count) * HEADS * HEAD_DIM for count in (token_count, pair_count)))
