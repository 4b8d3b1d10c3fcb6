"""The arrays of a random kernel: small integers, with poison values where no loop may read."""

import itertools
import math
from dataclasses import dataclass

import torch

MAX_MAGNITUDE = 4
POISON_VALUE = 10**6
DTYPES = ("float32", "float32", "bfloat16", "int32")


class KernelTooLargeError(Exception):
    """The kernel exceeds a size limit, and must be generated again."""


def _get_shape(spaces):
    shape = [size for space in spaces for size in space.valid_mask.shape]
    if len(shape) > 4 or math.prod(shape) > 400_000:
        raise KernelTooLargeError
    return shape


def compute_valid_mask(spaces):
    """Return the boolean mask of the elements that are valid in every one of `spaces`."""
    valid_mask = torch.ones(_get_shape(spaces), dtype=torch.bool)
    trailing_rank = valid_mask.ndim
    for space in spaces:
        trailing_rank -= space.valid_mask.ndim
        valid_mask &= space.valid_mask.reshape((*space.valid_mask.shape, *[1] * trailing_rank))
    return valid_mask


@dataclass(frozen=True, eq=False)
class IndexSpace:
    """One or two dimensions of an array. `valid_mask` marks the indices that hold data."""

    valid_mask: torch.Tensor

    @staticmethod
    def from_size(size, rows=slice(None)):
        valid_mask = torch.zeros(size, dtype=torch.bool)
        valid_mask[rows] = True
        return IndexSpace(valid_mask)


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    bound: float
    """An upper bound on the absolute value of its elements."""


@dataclass(frozen=True)
class Sequences:
    """The row layout of a batch. Its strings are code, in which `{b}` is the sequence index."""

    space: IndexSpace
    length: str
    start: str = ""
    """The first row of the sequence, if rows are packed."""
    end: str = ""
    slot: str = ""
    """The row of `{position}`, if rows are paged. Padded rows are `[b, position]` instead."""


class ArrayBuilder:
    def __init__(self, rng, is_attention_nest):
        self._rng, self._is_attention_nest = rng, is_attention_nest
        self._generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self._index_dtype = rng.choice([torch.int32, torch.int32, torch.int64])
        self._readable, self._written = {}, {}
        self.arguments, self.allocations = {}, {}

    def _add_argument(self, prefix, tensor):
        name = f"{prefix}{len(self.arguments)}"
        self.arguments[name] = tensor
        return name

    def _add_integer_argument(self, prefix, numbers):
        return self._add_argument(prefix, torch.as_tensor(numbers).to(self._index_dtype))

    def add_scalar_argument(self):
        return self._add_argument("number", self._rng.choice([-2, 3, -1.0, 2.0]))

    def _choose_dtype(self):
        return self._rng.choice(DTYPES[:3] if self._is_attention_nest else DTYPES)

    def add_sequences(self, count, max_length, layouts):
        rng, layout = self._rng, self._rng.choice(layouts)
        lengths = [
            rng.choice([0, 1, 8, 16, 17, *rng.choices(range(2, max_length), k=5)])
            for _ in range(count)
        ]
        if layout == "offsets":
            offsets = list(itertools.accumulate(lengths, initial=rng.choice([0, 0, 3])))
            space = IndexSpace.from_size(
                max(offsets[-1] + rng.choice([0, 5]), 2), slice(*offsets[::count])
            )
            name = self._add_integer_argument("offsets", offsets)
            start, end = f"{name}[{{b}}]", f"{name}[{{b}} + 1]"
            return Sequences(space, f"{end} - {start}", start, end)
        length = self._add_integer_argument("lengths", lengths) + "[{b}]"
        positions = torch.arange(max(lengths) + rng.choice([2, 7]))
        valid_mask = positions < torch.tensor(lengths)[:, None]
        if layout == "padded":
            return Sequences(IndexSpace(valid_mask), length)
        if layout == "paged":
            size = rng.choice([1, 4, 6, 16])
            pool, table = self._allocate_pool_rows(valid_mask[:, ::size])
            slots = table[:, positions // size] * size + positions % size
            slot = f"{self._add_integer_argument('pages', table)}[{{b}}, {{position}} // {size}]"
            space = IndexSpace.from_size(len(pool.valid_mask) * size, slots[valid_mask])
            return Sequences(space, length, slot=f"{slot} * {size} + {{position}} % {size}")
        starts, rows = [0] * count, 0
        for b in rng.sample(range(count), count):
            starts[b] = rows + rng.choice([0, 1, 5])
            rows = starts[b] + lengths[b]
        space = IndexSpace.from_size(
            max(rows, 2), (torch.tensor(starts)[:, None] + positions)[valid_mask]
        )
        start = self._add_integer_argument("starts", starts) + "[{b}]"
        return Sequences(space, length, start, f"{start} + {length}")

    def _allocate_pool_rows(self, valid_mask):
        """Return a pool, and a table from each true entry of `valid_mask` to a distinct row."""
        count = int(valid_mask.sum())
        rows = torch.randperm(count + 3, generator=self._generator)[:count]
        return IndexSpace.from_size(count + 3, rows), torch.full(
            valid_mask.shape, POISON_VALUE
        ).masked_scatter(valid_mask, rows)

    def add_index_table(self, space, has_gaps=False, has_duplicates=False):
        """Add a table over `space`, and return its name and the pool that it indexes.

        With `has_gaps`, some entries are -1. With `has_duplicates`, entries repeat.
        """
        pool, table = self._allocate_pool_rows(space.valid_mask)
        if has_duplicates:
            pool, table = IndexSpace.from_size(5), table.where(~space.valid_mask, table % 5)
        if has_gaps:
            table[torch.rand(table.shape, generator=self._generator) < 0.3] = -1
        return self._add_integer_argument("table", table), pool

    def choose_input(self, spaces):
        """Return an array to load from: a new argument, an existing one or an earlier result."""
        candidates = self._readable.setdefault(spaces, [])
        if candidates and self._rng.random() < 0.6:
            return self._rng.choice(candidates)
        valid_mask, dtype = compute_valid_mask(spaces), self._choose_dtype()
        data = torch.randint(
            -MAX_MAGNITUDE, MAX_MAGNITUDE + 1, valid_mask.shape, generator=self._generator
        )
        data = data.where(valid_mask, POISON_VALUE if dtype == "int32" else torch.nan)
        data = data.to(getattr(torch, dtype))
        if self._rng.random() < 0.15:
            data = data.transpose(0, -1).contiguous().transpose(0, -1)
        candidates.append(Array(self._add_argument("x", data), dtype, MAX_MAGNITUDE))
        return candidates[-1]

    def add_output(self, spaces, is_summed=False):
        shape = _get_shape(spaces)
        dtype = self._rng.choice(["float32", "int32"]) if is_summed else self._choose_dtype()
        array = Array(f"out{len(self.allocations)}", dtype, torch.inf)
        options = f"dtype=torch.{dtype}, device=device"
        self.allocations[array.name] = self._rng.choice(
            [
                f"torch.zeros({shape}, {options})",
                f"torch.zeros({shape}, {options})",
                f"torch.full({shape}, 7, {options})",
                f"torch.arange({math.prod(shape)}, device=device)"
                f".view({shape}).clamp(0, 99).to(torch.{dtype})",
            ]
        )
        self._written[array] = spaces
        return array

    def end_loop(self):
        """Make the arrays that this top-level loop wrote readable by the next one."""
        for array, spaces in self._written.items():
            self._readable[spaces] = [array]
        self._written = {}
