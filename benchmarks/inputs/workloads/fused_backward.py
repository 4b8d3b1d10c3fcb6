"""The gradients of causal linear attention, with five matmuls in one loop nest."""

import itertools
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array
from helion_pallas.examples.harness import CostEstimate

HEADS, HEAD_DIM = 8, 128
LENGTHS = np.array([4051, 3410, 3033, 2309], np.int32)


@helion.kernel
def fused_backward(
    q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, offsets: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradients. `dk` and `dv` are loop-carried, and `dq` accumulates in memory."""
    dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.zeros_like(k), torch.zeros_like(v)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tk in hl.tile(offsets[b], offsets[b + 1]):
            dk_acc, dv_acc = hl.zeros([tk, k.size(2)]), hl.zeros([tk, v.size(2)])
            for tq in hl.tile(offsets[b], offsets[b + 1]):
                mask = tq.index[None, :] >= tk.index[:, None]
                s = hl.dot(k[tk, h, :], q[tq, h, :].T, out_dtype=torch.float32)
                dp = hl.dot(v[tk, h, :], grad_out[tq, h, :].T, out_dtype=torch.float32)
                p, ds = (
                    torch.where(mask, s, 0.0).to(q.dtype),
                    torch.where(mask, dp, 0.0).to(q.dtype),
                )
                dv_acc = hl.dot(p, grad_out[tq, h, :], acc=dv_acc)
                dk_acc = hl.dot(ds, q[tq, h, :], acc=dk_acc)
                dq[tq, h, :] = dq[tq, h, :] + hl.dot(ds.T, k[tk, h, :], out_dtype=torch.float32)
            dk[tk, h, :], dv[tk, h, :] = dk_acc.to(dk.dtype), dv_acc.to(dv.dtype)
    return dq, dk, dv


def compute_reference(
    q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, offsets: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradients of `tril(q @ k.T) @ v` for each sequence and head, by autograd."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    outputs = []
    for begin, end in itertools.pairwise(offsets.tolist()):
        scores = torch.einsum("ihd,jhd->hij", q[begin:end], k[begin:end]).tril()
        outputs.append(torch.einsum("hij,jhd->ihd", scores, v[begin:end]))
    return torch.autograd.grad(torch.cat(outputs), (q, k, v), grad_out)


def make_arguments() -> tuple[Any, ...]:
    """Return the arguments of `fused_backward`. All but the offsets are abstract."""
    q = make_abstract_array(int(LENGTHS.sum()), HEADS, HEAD_DIM)
    return q, q, q, q, compute_offsets(LENGTHS)


def compute_min_cost() -> CostEstimate:
    pair_count = int((LENGTHS * (LENGTHS + 1) // 2).sum())
    return CostEstimate(
        16 * int(LENGTHS.sum()) * HEADS * HEAD_DIM, 10 * pair_count * HEADS * HEAD_DIM
    )
