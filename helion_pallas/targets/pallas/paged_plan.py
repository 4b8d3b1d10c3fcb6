"""Choose the block and batch sizes of a paged kernel, and which descriptors stay in SMEM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax.experimental import pallas as pl

from helion_pallas.chips import LANES, SUBLANES, Chip, round_up
from helion_pallas.config import Config
from helion_pallas.errors import CompileError, NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import PagedIndex
from helion_pallas.ir.host import Launch
from helion_pallas.ir.nest import AttentionLoopNest, get_tile, get_trip_count
from helion_pallas.targets.nest_ranges import get_max_length, list_stored_sizes, require_sliceable
from helion_pallas.targets.pallas.memory import get_state_width, get_word_dtype
from helion_pallas.targets.pallas.paged_operands import Operand, PagedOperands
from helion_pallas.targets.pallas.plan import count_vmem_bytes, estimate_spill_bytes
from helion_pallas.targets.pallas.sizes import build_vmem_error, require_smem
from helion_pallas.targets.pallas.support.block_scheduler import BlockConfig, WorkItems
from helion_pallas.targets.pallas.support.heads import HeadMajorBuffer, TransposedBuffer
from helion_pallas.targets.pallas.support.pages import DESCRIPTOR_TILE, DESCRIPTOR_WORDS
from helion_pallas.targets.serving_tile_sizes import list_outer_tile_sizes
from helion_pallas.transforms.pack_gqa import pack_gqa
from helion_pallas.transforms.transpose_tiles import transpose_tiles

_MAX_TILE_ROWS, _MAX_GROUP_SIZE = 1024, 256
_LARGE_TILE_ROWS = 256
# A step must take longer than the latency of a DMA, and than the latencies of its matmuls.
_STEP_SECONDS, _STEP_SCORES = 3.5e-6, 2**21
_MAX_BATCH_SIZES = {"stacked": 16, "batched": 8}  # A larger batched step has more empty blocks.
# A large block wastes work at a sequence's end. A small one reloads its accumulator often.
_BLOCK_BYTES, _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 3 << 18, 256, 2048
_SCRATCH_BYTES = 16 << 10  # An upper bound on the SMEM of the scheduler and the buffers.


@dataclass(eq=False)
class GatherPlan:
    """The operands that share one array of DMA descriptors.

    Attributes:
        shape: The sequences and pages that have a descriptor. Sequences may share a single row.
        slot_words: The words of SMEM for each block if the descriptors are streamed, and else 0.
    """

    index: PagedIndex
    operands: list[Operand]
    shape: tuple[int, int]
    slot_words: int = 0

    @property
    def name(self) -> str:
        return self.operands[0].buffer.name

    def count_smem_bytes(self, batch_size: int) -> int:
        if self.slot_words:
            return 4 * 2 * batch_size * self.slot_words
        return 4 * DESCRIPTOR_WORDS * math.prod(self.shape)


class PagedPlan:
    """The sizes and the operands of one paged kernel.

    Attributes:
        block_configs: One for each outer tile size, in ascending order.
        alignment: A row count that divides the first position of every block.
        entry_count: The length of each array of `WorkItems`.
    """

    def __init__(self, launch: Launch, chip: Chip, config: Config) -> None:
        self._kernel = pack_gqa(launch.kernel, _MAX_GROUP_SIZE)
        self.nest = nest = AttentionLoopNest.from_kernel(self._kernel)
        self._chip, self._config = chip, config
        require_sliceable(nest)
        self.operands = PagedOperands(nest, launch, chip)
        self.is_stacked = config.scheduler != "batched"
        self.alignment = math.lcm(*(x.unit_rows for x in self.operands.all))
        self._max_length = get_max_length(self.operands.block_loop, nest)
        self.block_configs = self._choose_block_configs()
        self.entry_count = 1 + len(self.block_configs) + get_trip_count(nest.sequences)
        if nest.inner:
            self.entry_count += (
                math.prod(list_stored_sizes(nest)) // self.block_configs[-1].tile_size
            )
        self.gathers = self._group_gathers()
        self._fit_smem_budget()

    def get_nest(self, is_transposed: bool) -> AttentionLoopNest:
        if is_transposed:
            return AttentionLoopNest.from_kernel(transpose_tiles(self._kernel))
        return self.nest

    def is_transposed(self, config: BlockConfig) -> bool:
        """Return whether the rows of the outer tile of `config` lie along the vector lanes.

        They must fill whole registers. By default a tile is transposed if it is large, and its
        accumulators would otherwise leave half of the MXU idle.
        """
        row_count, is_requested = config.tile_size * config.group_size, self._config.transpose
        if is_requested is None:
            is_narrow = all(get_state_width(x) <= LANES for x in self.operands.states)
            is_requested = row_count >= _LARGE_TILE_ROWS and is_narrow
        return is_requested and self.nest.inner is not None and row_count % LANES == 0

    def _choose_block_configs(self) -> list[BlockConfig]:
        """Return a `BlockConfig` for each outer tile size, shrinking tiles until all fit VMEM."""
        max_rows = _MAX_TILE_ROWS
        while True:
            sizes = (
                list_outer_tile_sizes(self.nest, self._config, max_rows)
                if self.nest.inner
                else (1,)
            )
            candidates = [[*self._iterate_candidates(size)] for size in sizes]
            chosen = [next(filter(self._fits_vmem, configs), None) for configs in candidates]
            if all(chosen):
                return [config for config in chosen if config]
            max_rows //= 2
            if max_rows < SUBLANES:
                config, settings = candidates[chosen.index(None)][-1], "`block_sizes` or `lanes`"
                byte_counts = self._count_vmem_bytes(config)
                raise build_vmem_error(byte_counts, str(config), settings, self.nest, self._chip)

    def _iterate_candidates(self, tile_size: int) -> Iterator[BlockConfig]:
        """Yield the configs for `tile_size` that the user's settings allow, fastest first."""
        settings, loop = self._config, self.operands.block_loop
        config = self._get_default_config(tile_size)
        fixed_size = get_tile(loop).fixed_size or 0
        if settings.block_sizes and not fixed_size:
            fixed_size = settings.block_sizes[1 if self.nest.inner else 0]
        config = config._replace(
            block_size=fixed_size or config.block_size,
            batch_size=settings.lanes or config.batch_size,
        )
        packing = max(4 // x.dtype.itemsize for x in self.operands.all)
        divisor = math.lcm(self.alignment, SUBLANES * packing)
        if fixed_size % divisor or (tile_size > 1 and tile_size * config.group_size % SUBLANES):
            error_class = CompileError if settings.block_sizes else NotPipelinable
            raise error_class(
                f"Tiles of {tile_size} by {config.block_size} positions do not fill whole "
                "registers.",
                loop.location,
                f"The block sizes must be multiples of {SUBLANES} and {divisor} here.",
            )
        yield config
        while config.batch_size > 1 and not settings.lanes:
            config = config._replace(batch_size=config.batch_size - 1)
            yield config
        while config.block_size > LANES and not fixed_size:
            config = config._replace(block_size=config.block_size // 2)
            yield config

    def _get_default_config(self, tile_size: int) -> BlockConfig:
        nest, chip, group_size = self.nest, self._chip, self.nest.outer.q_heads_per_kv_head
        row_bytes = widened_row_bytes = 0.0
        for operand in self.operands.all:
            if not operand.is_per_item:
                itemsize = operand.dtype.itemsize
                byte_count = chip.get_padded_bytes(operand.shape[1:], itemsize) / operand.unit_rows
                row_bytes += byte_count
                # The arithmetic on 8-bit values takes as much time and code as that on 16-bit ones.
                widened_row_bytes += byte_count * max(2 // itemsize, 1)
        # If no sequence can be long, partial blocks are more frequent, so blocks are smaller.
        block_bytes = _BLOCK_BYTES if self._max_length > _MAX_BLOCK_SIZE else _BLOCK_BYTES / 2
        block_size = pl.next_power_of_2(int(block_bytes / max(row_bytes, 1)) + 1) // 2
        block_size = min(max(block_size, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
        if tile_size * group_size >= _LARGE_TILE_ROWS:
            block_size = _MIN_BLOCK_SIZE
        block_size = min(block_size, pl.next_power_of_2(max(self._max_length, LANES)))

        tile_rows = round_up(tile_size * group_size, SUBLANES)
        batch_size = min(
            _STEP_SECONDS
            * chip.info.mem_bw_bytes_per_second
            / max(block_size * widened_row_bytes, 1),
            _STEP_SCORES / (get_trip_count(nest.heads) * tile_rows * block_size),
            _MAX_BATCH_SIZES[self._config.scheduler or "stacked"],
            get_trip_count(nest.sequences) * math.ceil(self._max_length / block_size),
        )
        return BlockConfig(tile_size, group_size, block_size, max(int(batch_size), 1))

    def _fits_vmem(self, config: BlockConfig) -> bool:
        return sum(self._count_vmem_bytes(config).values()) <= self._chip.info.vmem_capacity_bytes

    def _count_vmem_bytes(self, config: BlockConfig) -> dict[str, int]:
        """Return the bytes of VMEM that `config` needs, by the name of the array or state."""
        buffers: list[tuple[str, Any]] = [
            (
                x.buffer.name,
                x.buffer_class.allocate(config, x.shape[1:], x.dtype.value, **x.options),
            )
            for x in self.operands.all
        ]
        state_class = TransposedBuffer if self.is_transposed(config) else HeadMajorBuffer
        shape = get_trip_count(self.nest.heads), config.accumulator_count * config.accumulator_rows
        for state in self.operands.states:
            dtype = get_word_dtype(state.dtype).value
            buffers.append(
                (state.name, state_class.allocate(*shape, get_state_width(state), dtype))
            )
        tile_rows = {get_tile(self.nest.outer): config.tile_size * config.group_size}
        tile_rows[get_tile(self.operands.block_loop)] = config.block_size
        spill_bytes = estimate_spill_bytes(self.nest, tile_rows, self._chip)
        return {**count_vmem_bytes(buffers, self._chip), "register spills": spill_bytes}

    def _group_gathers(self) -> list[GatherPlan]:
        gathers: dict[tuple[Any, int], GatherPlan] = {}
        sequences, page = self.nest.sequences, build.create_index_variable("page")
        for operand in self.operands.all:
            if isinstance(index := operand.rows, PagedIndex):
                is_shared = sequences.index not in index.build_first_row(page).free
                shape = 1 if is_shared else get_trip_count(sequences), index.page_count or 0
                key = operand.gather_key, operand.unit_rows
                gathers.setdefault(key, GatherPlan(index, [], shape)).operands.append(operand)
        return [*gathers.values()]

    def _fit_smem_budget(self) -> None:
        """Stream the largest descriptors until the rest fit the budget, then shrink the batch."""
        byte_counts = {x.name: 4 * math.prod(x.type.static_shape) for x in self.operands.tables}
        byte_counts["its work items"] = 4 * len(WorkItems._fields) * self.entry_count
        budget = self._chip.smem_budget_bytes - _SCRATCH_BYTES - sum(byte_counts.values())
        batch_size = max(config.batch_size for config in self.block_configs)
        block_size = max(config.block_size for config in self.block_configs)

        def count_descriptor_bytes(batch_size: int) -> int:
            return sum(gather.count_smem_bytes(batch_size) for gather in self.gathers)

        for gather in sorted(self.gathers, key=lambda x: math.prod(x.shape), reverse=True):
            if count_descriptor_bytes(batch_size) > budget:
                # A block may begin inside a page, and its descriptors inside a memory tile.
                words = DESCRIPTOR_WORDS * (block_size // gather.index.page_size + 2)
                gather.slot_words = round_up(words, DESCRIPTOR_TILE) + DESCRIPTOR_TILE
        if 0 < budget < count_descriptor_bytes(batch_size) and not self._config.lanes:
            batch_size = max(budget // count_descriptor_bytes(1), 1)
            self.block_configs = [
                x._replace(batch_size=min(x.batch_size, batch_size)) for x in self.block_configs
            ]
        for gather in self.gathers:
            byte_counts[f"the pages of {gather.name}"] = gather.count_smem_bytes(batch_size)
        require_smem(byte_counts, self.nest, self._chip)
