"""Dropout of attention weights, shared by the attention kernels.

Whether a weight is kept depends only on a seed, its head, and the rows of its query and its key. So
it does not depend on tile sizes, and the derived backward regenerates the same mask.
"""

from typing import Any

import helion.language as hl
import jax
import jax.numpy as jnp
import torch
from torch import Tensor

SEED_LIMIT = 2**31 - 1
WORD_MASK = 2**32 - 1
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
UNIFORM_SCALE = 4.6566127342e-10


def get_counters(q_rows: Tensor, k_rows: Tensor, head: Any, head_count: int) -> Tensor:
    """Return a distinct int64 counter for each pair of `q_rows` and `k_rows`: `[queries, keys]`."""
    high_words = q_rows.to(torch.int64) * head_count + head
    return (high_words << 32).unsqueeze(1) | k_rows.to(torch.int64).unsqueeze(0)


def compute_keep_factors(
    counters: Tensor, seed: Tensor | None, probability: float
) -> Tensor | None:
    """In a kernel, return a factor for each counter: 0 with `probability`, and 1 on average.

    Returns None without a `seed`. Helion rejects a branch that makes a tensor of None.
    """
    if seed is None:
        return None
    uniform = hl.rand([], seed=hl.load(seed, [0]).to(torch.int64), offsets=counters)
    return torch.where(uniform >= probability, 1 / (1 - probability), 0.0)


def drop_weights(p: Tensor, counters: Tensor, seed: Tensor | None, probability: float) -> Tensor:
    """In a kernel, return the attention weights `p` after dropout, if there is a `seed`."""
    keep = compute_keep_factors(counters, seed, probability)
    return p if keep is None else p * keep


def draw_seed(name: str, probability: float, like: Any, key: Any) -> Any:
    """Return a `[1]` int32 seed, or None if `probability`, the argument called `name`, is 0.

    It comes from torch's generator if `like` is a tensor, and otherwise from the JAX `key`.
    """
    if not (isinstance(probability, int | float) and 0 <= probability < 1):
        raise ValueError(f"`{name}` must be a number in [0, 1); got {probability!r}")
    if probability == 0:
        return None
    if isinstance(like, Tensor):
        if key is not None:
            raise ValueError(
                "`dropout_key` is for JAX arrays. Seed torch with `torch.manual_seed`."
            )
        return torch.randint(SEED_LIMIT, [1], dtype=torch.int32, device=like.device)
    if key is None:
        raise ValueError(f"`{name}` needs `dropout_key`, a `jax.random.key`, for JAX arrays")
    return jax.random.randint(key, [1], 0, SEED_LIMIT, jnp.int32)


def reference(p: Tensor, q_rows: slice, k_rows: slice, probability: float, seed: int) -> Tensor:
    """Return the `[heads, queries, keys]` weights `p` after dropout, in plain torch."""
    queries, keys = (torch.arange(rows.start, rows.stop) for rows in (q_rows, k_rows))
    counters = torch.stack([get_counters(queries, keys, head, len(p)) for head in range(len(p))])
    zeros = torch.zeros_like(counters)
    words, key = [counters & WORD_MASK, counters >> 32, zeros, zeros], [seed, 0]
    for _ in range(PHILOX_ROUNDS):  # Philox4x32, as `hl.rand` defines it.
        first, second = words[0] * PHILOX_MULTIPLIERS[0], words[2] * PHILOX_MULTIPLIERS[1]
        mixed = (second >> 32) ^ words[1] ^ key[0], (first >> 32) ^ words[3] ^ key[1]
        words = [word & WORD_MASK for word in (mixed[0], second, mixed[1], first)]
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    uniform = torch.minimum(words[0], WORD_MASK - words[0]).float() * UNIFORM_SCALE
    return p * (uniform >= probability) / (1 - probability)
