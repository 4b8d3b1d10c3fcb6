"""Linear recurrences over a `[key_dim, value_dim]` state: Mamba-2 SSD and the gated delta rule."""

import itertools
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import make_abstract_array
from helion_pallas.examples.harness import CostEstimate

CHUNK_SIZE = 64
# All sequences have one length, since `gdn2` requires that, and `ssd_scan` needs whole chunks.
SEQUENCE_COUNT, SEQUENCE_LENGTH, HEADS, HEAD_DIM = 8, 2048, 32, 128
TOKEN_COUNT = SEQUENCE_COUNT * SEQUENCE_LENGTH
SSD_CASE, DELTA_RULE_CASE = "Mamba-2 SSD", "gated delta rule"


@helion.kernel
def ssd_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, initial_state: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(v)
    final_state = torch.zeros_like(initial_state)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        state = initial_state[b, h, :, :]
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=CHUNK_SIZE):
            q_tile, k_tile, v_tile, g = q[t, h, :], k[t, h, :], v[t, h, :], log_decay[t, h]
            cumulative, total = torch.cumsum(g, 0), g.sum(0)
            causal = t.index[:, None] >= t.index[None, :]
            decay = torch.where(causal, torch.exp(cumulative[:, None] - cumulative[None, :]), 0.0)
            scores = hl.dot(q_tile, k_tile.T, out_dtype=torch.float32) * decay
            result = hl.dot(q_tile, state.to(q.dtype), out_dtype=torch.float32)
            result = result * torch.exp(cumulative)[:, None]
            out[t, h, :] = hl.dot(scores.to(v.dtype), v_tile, acc=result).to(out.dtype)
            k_decayed = (k_tile * torch.exp(total - cumulative)[:, None]).to(k.dtype)
            state = hl.dot(k_decayed.T, v_tile, acc=state * torch.exp(total))
        final_state[b, h, :, :] = state
    return out, final_state


def compute_reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, initial_state: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the recurrence of `ssd_scan` token by token."""
    out, final_state = torch.zeros_like(v), initial_state.clone()
    for b, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
        state = initial_state[b]
        for i in range(begin, end):
            state = state * log_decay[i].exp()[:, None, None]
            state = state + k[i].float()[:, :, None] * v[i].float()[:, None, :]
            out[i] = torch.einsum("hk,hkv->hv", q[i].float(), state)
        final_state[b] = state
    return out, final_state


def make_abstract_state() -> Any:
    return make_abstract_array(SEQUENCE_COUNT, HEADS, HEAD_DIM, HEAD_DIM, dtype="float32")


def make_arguments() -> tuple[Any, ...]:
    """Return the arguments of `ssd_scan`. All but the offsets are abstract."""
    q = make_abstract_array(TOKEN_COUNT, HEADS, HEAD_DIM)
    log_decay = make_abstract_array(TOKEN_COUNT, HEADS, dtype="float32")
    offsets = np.arange(SEQUENCE_COUNT + 1, dtype=np.int32) * SEQUENCE_LENGTH
    return q, q, q, log_decay, make_abstract_state(), offsets


def make_delta_rule_arguments() -> tuple[Any, ...]:
    """Return the arguments of `delta_rule_kernel`. It normalizes q and k, as `kda` does."""
    q, k, v, log_decay, state, offsets = make_arguments()
    return q, k, v, log_decay, log_decay, state, offsets, HEAD_DIM**-0.5, True


def compute_min_cost(case: str) -> CostEstimate:
    """Return the minimum cost, with the FLOPs of the recurrence's vector-state products."""
    gate_count, product_count = (1, 2) if case == SSD_CASE else (2, 3)
    token_bytes = HEADS * (4 * HEAD_DIM * 2 + gate_count * 4)
    state_size = HEADS * HEAD_DIM**2
    return CostEstimate(
        TOKEN_COUNT * token_bytes + 2 * SEQUENCE_COUNT * state_size * 4,
        2 * product_count * TOKEN_COUNT * state_size,
    )
