"""Seeded inputs for several patterns of sequence lengths.

The `PATTERNS` have equal array shapes, so one compiled program serves them all.
"""

import itertools
import math
from typing import NamedTuple

import torch

SEQUENCE_COUNT, ROW_COUNT = 5, 77
PAGE_SIZE, PAGES_PER_SEQUENCE = 4, 20
INVALID_INDEX = 2**20


class Pattern(NamedTuple):
    first_row: int
    lengths: tuple[int, ...]
    poisoned: tuple[int, ...] = ()
    """Indices of the sequences that hold NaN. Their results are not compared."""
    fill_value: float = torch.nan
    """The value of the rows outside every sequence."""
    tokens: int = ROW_COUNT


PATTERNS = {
    "unaligned": Pattern(3, (19, 0, 37, 1, 8)),
    "to the last row": Pattern(0, (16, 13, 32, 13, 3)),
    "empty at both ends": Pattern(5, (0, 0, 35, 2, 0)),
    "poisoned neighbours": Pattern(1, (3, 2, 17, 9, 21), poisoned=(1, 3)),
    "one sequence": Pattern(0, (0, 0, 0, 0, ROW_COUNT)),
    "no work": Pattern(ROW_COUNT, (0,) * SEQUENCE_COUNT),
}
PLAIN = PATTERNS["to the last row"]._replace(fill_value=0.0)
"""A batch with no row outside a sequence, no empty sequence and no NaN."""
LARGE_OFFSETS = PATTERNS["unaligned"]._replace(first_row=2**15 - 9, tokens=2**15 + ROW_COUNT)
"""A batch whose row indices exceed the int16 range within a sequence."""


class InputGenerator:
    """Generates seeded arguments for the sequence lengths of `pattern`."""

    def __init__(self, pattern, seed=0):
        self.pattern, self.tokens = pattern, pattern.tokens
        self._generator = torch.Generator().manual_seed(seed)
        ends = itertools.accumulate(pattern.lengths, initial=pattern.first_row)
        self.offsets = torch.tensor(list(ends), dtype=torch.int32)
        self.lengths = self.offsets.diff()

    def make_other_batch(self):
        """Return a generator for a second batch, with the lengths rotated by one sequence."""
        first, *rest = self.pattern.lengths
        return InputGenerator(self.pattern._replace(lengths=(*rest, first)), seed=1)

    def make_normal(self, *shape, dtype=torch.float32):
        return (torch.randn(shape, generator=self._generator) / 2).to(dtype)

    def make_integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32)

    def make_permutation(self, count):
        return torch.randperm(count, generator=self._generator).int()

    def _get_unpoisoned_spans(self):
        spans = enumerate(itertools.pairwise(self.offsets.tolist()))
        return [(b, *span) for b, span in spans if b not in self.pattern.poisoned]

    def make_rows(self, *shape, dtype=torch.float32):
        """Return random rows `[tokens, *shape]`. Poisoned and unused rows hold `fill_value`."""
        rows = torch.full((self.tokens, *shape), self.pattern.fill_value, dtype=dtype)
        for _, begin, end in self._get_unpoisoned_spans():
            rows[begin:end] = self.make_normal(end - begin, *shape)
        return rows

    def make_ids(self, low, high):
        """Return an id in `[low, high)` per token. A NaN batch's unused ids are invalid."""
        ids = self.make_integers(low, high, self.tokens)
        if math.isnan(self.pattern.fill_value):
            ids[: self.offsets[0]] = ids[self.offsets[-1] :] = INVALID_INDEX
        return ids

    def make_padded(self, *shape, dtype=torch.float32):
        """Return random rows `[SEQUENCE_COUNT, ROW_COUNT, *shape]`, padded with `fill_value`."""
        rows = torch.full((SEQUENCE_COUNT, ROW_COUNT, *shape), self.pattern.fill_value, dtype=dtype)
        for b, begin, end in self._get_unpoisoned_spans():
            rows[b, : end - begin] = self.make_normal(end - begin, *shape)
        return rows

    def make_page_table(self):
        return self.make_permutation(SEQUENCE_COUNT * PAGES_PER_SEQUENCE).view(
            SEQUENCE_COUNT, PAGES_PER_SEQUENCE
        )

    def make_paged_cache(self, *shape, dtype=torch.float32):
        """Return a cache `[slots, *shape]` and its page table.

        In a NaN-filled batch, unused table entries are out of bounds or point to pages of NaN.
        """
        table = self.make_page_table()
        cache = torch.full(
            (table.numel() * PAGE_SIZE, *shape), self.pattern.fill_value, dtype=dtype
        )
        cache[compute_slots(table)[:, :ROW_COUNT]] = self.make_padded(*shape, dtype=dtype)
        if math.isnan(self.pattern.fill_value):
            is_unused = torch.arange(PAGES_PER_SEQUENCE) * PAGE_SIZE >= self.lengths[:, None]
            table[is_unused & (table % 2 == 1)] = INVALID_INDEX
        return cache, table


def compute_slots(table):
    """Return the cache row of each position of each sequence in the page table `table`."""
    return (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(-2)


def make_jagged_inputs(*shape, dtype=torch.float32):
    """Return a function from an `InputGenerator` to rows `[tokens, *shape]` and their offsets."""
    return lambda generator: (generator.make_rows(*shape, dtype=dtype), generator.offsets)
