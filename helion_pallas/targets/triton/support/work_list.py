"""The work list, which assigns the iterations of loops with run-time bounds to programs.

Its length follows from shapes alone, so the host never reads a sequence's length. Sequences are
divided into chunks, which are processed independently along axis 0 of the scheduler's grid.

A kernel's `describe(sequence, *arguments)` takes a vector of sequences. It returns their iteration
counts, the cost of one iteration, and the begin and end of the output rows that they store.
"""

from typing import Any

import torch
import triton
import triton.language as tl

SEQUENCE_FIELD = tl.constexpr(0)
BEGIN_FIELD = tl.constexpr(1)
END_FIELD = tl.constexpr(2)
ITEM_SIZE = tl.constexpr(4)  # Padded, so that a work item is in one memory sector.
ITEMS_PER_PROGRAM = tl.constexpr(1024)
FILL_BLOCK_SIZE = tl.constexpr(4096)
MAX_TILE_COUNT = 2**18


def get_work_list_shape(tile_count: int, sequence_count: int, chunk_count: int) -> tuple[int, ...]:
    """Return a shape with an item for each of `tile_count` full tiles, and each sequence's tail."""
    counts = min(tile_count + 1, MAX_TILE_COUNT), sequence_count
    chunk_capacity = sum(-(-count // chunk_count) for count in counts)
    return chunk_capacity, chunk_count, ITEM_SIZE.value


def allocate_work_list(
    tile_count: int, sequence_count: int, chunk_count: int, device: torch.device
) -> torch.Tensor:
    shape = get_work_list_shape(tile_count, sequence_count, chunk_count)
    return torch.empty(shape, dtype=torch.int32, device=device)


def count_work_list_programs(work_list: Any) -> int:
    """Return the number of programs that write each chunk of `work_list`."""
    return -(-work_list.shape[0] // ITEMS_PER_PROGRAM.value)


@triton.jit
def count_iterations(begin: tl.tensor, end: tl.tensor, step: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.maximum(end, begin) - begin, step)


@triton.jit
def write_work_list(
    work_list: tl.tensor,
    capacity: tl.tensor,
    program: tl.tensor,
    sequence_count: tl.tensor,
    describe: tl.constexpr,
    arguments: tl.tuple,
    chunk_size: tl.constexpr,
) -> None:
    """Write block number `program` of a chunk's `capacity` work items, in descending order of cost.

    Both the sequences and the items of the chunks are interleaved, which balances the chunks and
    keeps the whole list approximately sorted.
    """
    chunk, chunk_count, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, chunk_size)
    last_sequence = sequence_count - 1
    _, costs, _, _ = describe(tl.minimum(lanes * chunk_count + chunk, last_sequence), *arguments)
    keys = lanes - tl.minimum(costs, 2**30 // chunk_size) * chunk_size
    sequences = (tl.sort(keys) & (chunk_size - 1)) * chunk_count + chunk
    counts, _, _, _ = describe(tl.minimum(sequences, last_sequence), *arguments)
    counts = tl.where(sequences < sequence_count, tl.maximum(counts, 0), 0).to(tl.int64)

    # A work item is one iteration, or several if the chunk's iterations exceed `capacity`.
    total = tl.sum(counts)
    spare_capacity = capacity - tl.cdiv(sequence_count, chunk_count)
    item_length = tl.where(total <= capacity, 1, tl.cdiv(total, spare_capacity))
    item_counts = tl.cdiv(counts, item_length).to(tl.int32)
    item_ends = tl.cumsum(item_counts, 0)

    items = program * ITEMS_PER_PROGRAM + tl.arange(0, ITEMS_PER_PROGRAM)
    owners = tl.zeros_like(items)
    for level in tl.static_range(1, chunk_size.bit_length()):
        middle = owners + (chunk_size >> level)
        owners = tl.where(tl.gather(item_ends, middle - 1, 0) <= items, middle, owners)
    count = tl.gather(counts, owners, 0)
    begin = tl.minimum((items - tl.gather(item_ends - item_counts, owners, 0)) * item_length, count)
    pointers, mask = work_list + (items * chunk_count + chunk) * ITEM_SIZE, items < capacity
    tl.store(pointers + SEQUENCE_FIELD, tl.gather(sequences, owners, 0), mask)
    tl.store(pointers + BEGIN_FIELD, begin, mask)
    tl.store(pointers + END_FIELD, tl.minimum(begin + item_length, count), mask)


@triton.jit
def load_work_item(work_list: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Return a sequence, and the begin and end of its iterations. An unused item has none."""
    item = work_list + index * ITEM_SIZE
    return tl.load(item + SEQUENCE_FIELD), tl.load(item + BEGIN_FIELD), tl.load(item + END_FIELD)


@triton.jit
def fill_unwritten_rows(
    layout: tl.tuple,
    row_count: tl.tensor,
    value: tl.tensor,
    program_count: tl.constexpr,
    sequence_count: tl.tensor,
    describe: tl.constexpr,
    arguments: tl.tuple,
    chunk_size: tl.constexpr,
) -> None:
    """Fill with `value` the rows of a contiguous tensor that a chunk's sequences may not store.

    The fill covers the rows from the first gap between the stored ranges to the next chunk. Every
    row is then stored or filled, whatever the order of the sequences.
    """
    lanes = tl.arange(0, chunk_size)
    sequences = tl.minimum(tl.program_id(0) * chunk_size + lanes, sequence_count - 1)
    _, _, begins, ends = describe(sequences, *arguments)
    _, _, next_begins, _ = describe(tl.minimum(sequences + 1, sequence_count - 1), *arguments)
    next_begins = tl.where(sequences + 1 < sequence_count, next_begins, row_count)
    is_last = lanes == chunk_size - 1
    gap_begin = tl.min(tl.where(is_last | (ends != next_begins), ends, row_count))
    gap_end = tl.min(tl.where(is_last, next_begins, row_count))
    fill_rows(layout, tl.maximum(gap_begin, 0), gap_end, value, program_count)
    if tl.program_id(0) == 0:
        fill_rows(layout, 0, tl.min(tl.where(lanes == 0, begins, row_count)), value, program_count)


@triton.jit
def fill_rows(
    layout: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    value: tl.tensor,
    program_count: tl.constexpr,
) -> None:
    """Fill rows `[begin, end)`, which the first `program_count` programs of axis 1 share."""
    first = tl.cast(begin, tl.int64) * layout.strides[0] + tl.program_id(1) * FILL_BLOCK_SIZE
    stop = end.to(tl.int64) * layout.strides[0]
    for start in range(first, stop, program_count * FILL_BLOCK_SIZE):
        offsets = start + tl.arange(0, FILL_BLOCK_SIZE)
        tl.store(layout.pointer + offsets, value, offsets < stop)
