"""Seeded batches of decode and prefill requests for the serving benchmarks."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.int32]

_MIN_CACHE_PAGES = 16_384


class Mix(NamedTuple):
    """The query and KV length of each sequence in a batch. Decodes precede prefills."""

    q_lens: Ints
    kv_lens: Ints
    """KV lengths, including the new tokens."""

    def make_page_table(self, page_size: int) -> tuple[int, Ints]:
        """Return the cache's page count and a `[sequences, max_pages]` page table.

        Page ids are distinct and shuffled. Rows of shorter sequences are padded with 0.
        """
        pages_per_sequence = -(-self.kv_lens // page_size)
        page_count = max(_MIN_CACHE_PAGES, int(pages_per_sequence.sum()))
        is_used = np.arange(pages_per_sequence.max()) < pages_per_sequence[:, None]
        table = np.zeros(is_used.shape, np.int32)
        page_ids = np.random.default_rng(0).permutation(page_count)
        table[is_used] = page_ids[: pages_per_sequence.sum()]
        return page_count, table

    def get_distribution(self) -> Ints:
        """Return the end indices of the decodes, the fixed-length prefills and all sequences.

        These batches have no fixed-length prefills, so the first two are equal.
        """
        decode_count = np.count_nonzero(self.q_lens == 1)
        return np.array([decode_count, decode_count, len(self.q_lens)], np.int32)


def compute_offsets(lengths: Ints) -> Ints:
    """Return the prefix sums of `lengths`, starting with 0."""
    return np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)


def make_abstract_array(*shape: int, dtype: Any = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _make_mix(
    decode_count: int, min_kv_len: int, max_kv_len: int, *prefills: tuple[int, int]
) -> Mix:
    """Return `decode_count` decodes with uniformly drawn KV lengths, followed by `prefills`.

    Each of `prefills` is `(q_len, kv_len)`.
    """
    decode_kv_lens = np.random.default_rng(0).integers(
        min_kv_len, max_kv_len, decode_count, endpoint=True
    )
    q_lens = [1] * decode_count + [q_len for q_len, _ in prefills]
    kv_lens = [*decode_kv_lens, *(kv_len for _, kv_len in prefills)]
    return Mix(np.array(q_lens, np.int32), np.array(kv_lens, np.int32))


MIXES = {
    "short decodes": _make_mix(256, 16, 1023),
    "long decodes": _make_mix(256, 1024, 8192),
    "prefill and decodes": _make_mix(63, 1024, 8192, (2048, 2048)),
    "one long context": _make_mix(63, 16, 1023, (1, 1_048_576)),
}
DECODE_MIXES = tuple(name for name, mix in MIXES.items() if mix.q_lens.max() == 1)
