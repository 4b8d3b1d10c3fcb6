"""Causal sigmoid attention with a learned bias, looked up by a bucket of the time difference."""

import itertools
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array
from helion_pallas.examples.harness import CostEstimate

HEADS, HEAD_DIM, BUCKET_COUNT = 4, 128, 64
LENGTHS = np.random.default_rng(0).integers(1, 2000, 32).astype(np.int32)


def compute_bucket(time_difference: Tensor, bucket_count: int) -> Tensor:
    log_difference = torch.log(time_difference.abs().clamp(min=1).float())
    return (log_difference / 0.301).to(torch.int32).clamp(0, bucket_count - 1)


@helion.kernel
def attention_with_time_bias(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_table: Tensor | None,
    timestamps: Tensor,
    offsets: Tensor,
    scale: float,
) -> Tensor:
    out = torch.zeros_like(v)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(begin, end):
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32) * scale
                if bias_table is not None:
                    time_difference = timestamps[tq][:, None] - timestamps[tk][None, :]
                    s = s + bias_table[compute_bucket(time_difference, bias_table.size(0))]
                p = torch.where(tq.index[:, None] >= tk.index[None, :], torch.sigmoid(s), 0.0)
                acc = hl.dot(p.to(v.dtype), v[tk, h, :], acc=acc)
            out[tq, h, :] = acc.to(out.dtype)
    return out


def compute_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_table: Tensor,
    timestamps: Tensor,
    offsets: Tensor,
    scale: float,
) -> Tensor:
    results = []
    for begin, end in itertools.pairwise(offsets.tolist()):
        times = timestamps[begin:end]
        bias = bias_table[compute_bucket(times[:, None] - times[None, :], len(bias_table))]
        s = torch.einsum("ihd,jhd->hij", q[begin:end], k[begin:end]) * scale + bias
        results.append(torch.einsum("hij,jhd->ihd", torch.sigmoid(s).tril(), v[begin:end]))
    return torch.cat(results)


def make_arguments(has_bias: bool) -> tuple[Any, ...]:
    """Return the arguments of `attention_with_time_bias`. All but the offsets are abstract."""
    q = make_abstract_array(int(LENGTHS.sum()), HEADS, HEAD_DIM)
    bias_table = make_abstract_array(BUCKET_COUNT, dtype="float32") if has_bias else None
    timestamps = make_abstract_array(q.shape[0], dtype="int32")
    return q, q, q, bias_table, timestamps, compute_offsets(LENGTHS), HEAD_DIM**-0.5


def compute_min_cost() -> CostEstimate:
    pair_count = int((LENGTHS * (LENGTHS + 1) // 2).sum())
    return CostEstimate(
        8 * int(LENGTHS.sum()) * HEADS * HEAD_DIM, 4 * pair_count * HEADS * HEAD_DIM
    )
