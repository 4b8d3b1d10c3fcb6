"""CPU baselines for jagged attention: per-sequence torch loops, and JAX on padded sequences."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_DIM = 128
SCALE = HEAD_DIM**-0.5
MAX_SEQ_LEN = 5000  # HSTU divides its attention weights by this.

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # Each is `[heads, tokens, head_dim]`.


def attend_gdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (F.gelu(q @ k.mT, approximate="tanh") @ v).mul_(SCALE)


def attend_hstu(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = F.silu((q * SCALE) @ k.mT, inplace=not q.requires_grad).tril_()
    return (weights @ v).mul_(1 / MAX_SEQ_LEN)


def attend_causal_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    bias = q.new_full((q.size(1), k.size(1)), -torch.inf).triu_(1)
    return torch.baddbmm(bias, q, k.mT, alpha=SCALE).softmax(-1) @ v


def attend_causal_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, scale=SCALE)[0]


def run_torch_loop(
    attend: Attend, max_score_bytes: float, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor
) -> Tensor:
    """Apply `attend` to each sequence of `[tokens, heads, head_dim]` tensors.

    Each call of `attend` takes as many heads as keep its scores within `max_score_bytes`.
    """
    lengths, heads = offsets.diff().tolist(), q.size(1)
    # Indexing would allocate a full-size gradient for each sequence; `split` allocates one in all.
    sequences = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
    results = []
    for length, rows in zip(lengths, sequences, strict=True):
        heads_per_call = int(np.clip(max_score_bytes / (length**2 * q.itemsize), 1, heads))
        groups = zip(*(x.transpose(0, 1).split(heads_per_call) for x in rows), strict=True)
        results.append([attend(*operands).transpose(0, 1) for operands in groups])
    if q.requires_grad:
        return torch.cat([torch.cat(head_groups, 1) for head_groups in results])
    out = torch.empty_like(q)
    for (begin, end), head_groups in zip(
        itertools.pairwise(offsets.tolist()), results, strict=True
    ):
        torch.cat(head_groups, 1, out=out[begin:end])
    return out


def compute_gdpa_weights(scores: jax.Array, key_mask: jax.Array) -> jax.Array:
    return jnp.where(key_mask, jax.nn.gelu(scores) * SCALE, 0)


def compute_hstu_weights(scores: jax.Array, key_mask: jax.Array) -> jax.Array:
    return jnp.tril(jax.nn.silu(scores * SCALE) / MAX_SEQ_LEN)


def compute_softmax_weights(scores: jax.Array, key_mask: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(jnp.tri(len(scores), dtype=bool), scores * SCALE, -jnp.inf))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_padded_jax(
    compute_weights: Callable[[jax.Array, jax.Array], jax.Array],
    max_len: int,
    q: Any,
    k: Any,
    v: Any,
    offsets: Any,
) -> jax.Array:
    """Compute jagged attention with every sequence padded to `max_len`.

    `compute_weights(scores, key_mask)` returns the attention weights. Processing one head of one
    sequence at a time keeps the scores in the CPU cache, which is faster than a batched matmul.
    """

    def attend_sequence(bounds: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows = bounds[0] + jnp.arange(max_len)

        def attend_head(operands: list[jax.Array]) -> jax.Array:
            queries, keys, values = operands
            return compute_weights(queries @ keys.T, rows < bounds[1]) @ values

        return jax.lax.map(
            attend_head, [x.at[rows].get(mode="clip").swapaxes(0, 1) for x in (q, k, v)]
        )

    padded = jax.lax.map(attend_sequence, (offsets[:-1], offsets[1:]))
    tokens = jnp.arange(len(q))
    segment_ids = jnp.searchsorted(offsets, tokens, side="right") - 1
    return padded[segment_ids, :, tokens - offsets[segment_ids]]
