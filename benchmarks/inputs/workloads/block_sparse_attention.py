"""Causal NSA or MoBA attention: each query block attends to its own list of key blocks."""

from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import make_abstract_array
from helion_pallas.examples import block_sparse_attention as example
from helion_pallas.examples.block_sparse_attention import BLOCK_SIZE
from helion_pallas.examples.harness import CostEstimate

TOKEN_COUNT, HEADS, HEAD_DIM, TOP_K = 32_768, 8, 128, 16
SCALE = HEAD_DIM**-0.5
CASE = "block-sparse attention"


@helion.kernel
def block_sparse_attention_with_page_tables(
    q: Tensor, k: Tensor, v: Tensor, selected: Tensor, scale: float
) -> Tensor:
    """Compute causal block-sparse attention, with each row of `selected` as a page table."""
    out = torch.zeros_like(q)
    for b, h in hl.grid([selected.size(1), q.size(1)]):
        for tq in hl.tile(b * BLOCK_SIZE, (b + 1) * BLOCK_SIZE):
            row_max = hl.full([tq], -1e30, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(selected.size(2) * BLOCK_SIZE):
                rows = selected[h, b, tk.index // BLOCK_SIZE] * BLOCK_SIZE + tk.index % BLOCK_SIZE
                s = hl.dot(q[tq, h, :], k[rows, h, :].T, out_dtype=torch.float32) * scale
                s = torch.where(tq.index[:, None] >= rows[None, :], s, float("-inf"))
                new_max = torch.maximum(row_max, s.amax(1))
                alpha, p = torch.exp(row_max - new_max), torch.exp(s - new_max[:, None])
                acc = hl.dot(p.to(v.dtype), v[rows, h, :], acc=acc * alpha[:, None])
                row_sum, row_max = row_sum * alpha + p.sum(1), new_max
            out[tq, h, :] = (acc / row_sum[:, None]).to(out.dtype)
    return out


def select_blocks() -> np.ndarray:
    return example.select_blocks(TOKEN_COUNT, HEADS, TOP_K)


def make_arguments() -> tuple[Any, ...]:
    """Return the abstract q, k and v, the selected blocks and the scale."""
    q = make_abstract_array(TOKEN_COUNT, HEADS, HEAD_DIM)
    return q, q, q, select_blocks(), SCALE


def compute_min_cost() -> CostEstimate:
    """Return the minimum cost. Each block selects itself, so all of q, k and v is read."""
    selected = select_blocks()
    distances = np.arange(selected.shape[1])[:, None] - selected
    full_pairs = np.count_nonzero(distances > 0) * BLOCK_SIZE**2
    diagonal_pairs = np.count_nonzero(distances == 0) * BLOCK_SIZE * (BLOCK_SIZE + 1) // 2
    flops = 4 * HEAD_DIM * int(full_pairs + diagonal_pairs)
    return CostEstimate(4 * TOKEN_COUNT * HEADS * HEAD_DIM * 2, flops)
