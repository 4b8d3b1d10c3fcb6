"""Paged KV caches whose unused slots are NaN and whose unused indices are out of bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
import torch

from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.paging import compute_reference_slots
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape
from helion_pallas.runtime import call_cache, compiled
from tests.batches import to_jax

FP8 = torch.float8_e4m3fn
INVALID_INDICES = -7, 10**9

thorough = pytest.mark.slow_on("interpret", "xla")
slow_on_interpret = pytest.mark.slow_on("interpret")
only_on_interpret = pytest.mark.parametrize("target", ["interpret"], indirect=["target"])


@pytest.fixture(autouse=True)
def clear_compiled_kernels():
    """Clear compiled kernels in importing modules, so that earlier tests cause no bucketing."""
    compiled._get_compiled_kernel.cache_clear()
    call_cache.clear_call_caches()


def make_int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def make_normal(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def make_permutation(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def make_page_table(lengths, page_size, pages, shape):
    """Return a table of distinct, shuffled page ids. Entries past `lengths` are out of bounds."""
    counts = make_int32([-(-n // page_size) for n in lengths] + [0] * (shape[0] - len(lengths)))
    assert counts.sum() < pages and counts.max() <= shape[1]
    invalid_ids = make_int32(INVALID_INDICES)[torch.arange(shape[0] * shape[1]) % 2].view(shape)
    return invalid_ids.masked_scatter(
        torch.arange(shape[1]) < counts[:, None], make_permutation(pages)
    )


def get_valid_slots(table, lengths, page_size):
    rows = zip(table, lengths, strict=False)
    return torch.cat([compute_reference_slots(ids, torch.arange(n), page_size) for ids, n in rows])


def poison_unused_rows(rows, used_indices):
    result = torch.full_like(rows, torch.nan)
    result[used_indices] = rows[used_indices]
    return result


def copy_to_jax(tree):
    """Convert the tensors of `tree` to JAX arrays. They are copied, since a cache is donated."""
    return jax.tree.map(lambda x: jnp.array(to_jax(x)) if isinstance(x, torch.Tensor) else x, tree)


def copy_to_torch(tree):
    return jax.tree.map(lambda x: torch.from_dlpack(x).clone(), tree)


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


class Step(NamedTuple):
    """The arrays that ragged paged attention takes."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    kv_cache: torch.Tensor
    kv_lens: torch.Tensor
    page_indices: torch.Tensor
    cu_q_lens: torch.Tensor
    distribution: torch.Tensor

    def copy(self):
        return Step(*(x.clone() for x in self))

    def get_rows(self, sequence):
        return slice(*self.cu_q_lens[sequence : sequence + 2].tolist())

    def get_pages(self, sequence):
        return self.page_indices.view(len(self.kv_lens), -1)[sequence]

    def get_slots(self, sequence, begin=0, end=None):
        positions = torch.arange(begin, self.kv_lens[sequence] if end is None else end)
        return compute_reference_slots(self.get_pages(sequence), positions, self.kv_cache.size(1))

    @property
    def tokens(self):
        """A view of the cache as `[slots, K0 V0 K1 V1 ..., lanes]`."""
        return self.kv_cache.flatten(0, 1).flatten(1, 2)


def make_serving_step(
    new=(1, 1, 2, 3),
    lengths=(21, 1, 10, 3),
    *,
    tokens=8,
    heads=(4, 2),
    head_dim=128,
    page_size=4,
    pages=40,
    table=(6, 9),
    dtype=torch.float32,
    cache_dtype=None,
    window=None,
    is_stored=False,
):
    """Return a padded `Step`: by default two decodes, a decode of two tokens and a prefill.

    With `is_stored`, the new tokens are in the cache already, and `keys` and `values` are NaN.
    """
    cache_dtype, padding = cache_dtype or dtype, table[0] - len(new)
    counts = heads[0], heads[1], heads[1]
    q, k, v = (make_normal(tokens, count, head_dim, seed=i) for i, count in enumerate(counts))
    q[sum(new) :] = k[0 if is_stored else sum(new) :] = torch.nan
    v[k.isnan()] = torch.nan
    decodes = next((i for i, n in enumerate(new) if n != 1), len(new))
    step = Step(
        (q * head_dim**-0.5).to(dtype),
        k.to(cache_dtype),
        v.to(cache_dtype),
        torch.full(
            get_kv_cache_shape(pages, page_size, heads[1], head_dim, cache_dtype), torch.nan
        ),
        make_int32([*lengths, *(INVALID_INDICES * padding)[:padding]]),
        make_page_table(lengths, page_size, pages, table).flatten(),
        make_int32([*make_offsets(new).tolist(), *(INVALID_INDICES * padding)[:padding]]),
        make_int32([decodes, decodes, len(new)]),
    )
    for b, (count, length) in enumerate(zip(new, lengths, strict=True)):
        first = max(length - count - window + 1, 0) if window else 0
        slots = step.get_slots(b, first, length if is_stored else length - count)
        cached = make_normal(len(slots), 2 * heads[1], head_dim, seed=10 + b)
        step.tokens[slots, : 2 * heads[1], :head_dim] = cached
    return step._replace(kv_cache=step.kv_cache.to(cache_dtype))
