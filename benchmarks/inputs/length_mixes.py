"""Seeded distributions of sequence lengths for the training benchmarks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from helion_pallas.examples import harness

type Offsets = tuple[np.ndarray, np.ndarray]


def make_length_mixes(seed: int = 0) -> dict[str, Offsets]:
    """Return `(q_offsets, kv_offsets)` for each named distribution of lengths.

    Query and key lengths are equal except in "long queries, under 300 keys".
    """
    rng = np.random.default_rng(seed)
    short = rng.integers(1, 150, 1024)
    skewed = rng.lognormal(np.log(200), 1.0, 512).clip(1, 5000)
    long = rng.integers(1500, 4501, 32)
    lengths = {
        "under 150": (short, short),
        "log-normal to 5,000": (skewed, skewed),
        "long queries, under 300 keys": (
            rng.integers(1000, 4001, 64),
            rng.integers(1, 300, 64),
        ),
        "1,500 to 4,500": (long, long),
    }
    return {
        name: (harness.make_offsets(queries).numpy(), harness.make_offsets(keys).numpy())
        for name, (queries, keys) in lengths.items()
    }


def make_abstract_arguments(
    q_offsets: Any, kv_offsets: Any, heads: int = 8, head_dim: int = 128
) -> list[Any]:
    """Return `[q, k, v, q_offsets, kv_offsets]`.

    q, k and v are abstract bfloat16 arrays of shape `[tokens, heads, head_dim]`.
    """
    q, kv = (
        jax.ShapeDtypeStruct((int(x[-1]), heads, head_dim), jnp.bfloat16)
        for x in (q_offsets, kv_offsets)
    )
    return [q, kv, kv, q_offsets, kv_offsets]
