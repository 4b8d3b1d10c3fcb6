"""Mutants of the masks that emitters generate: for partial tiles, stores and array bounds."""

from tools.mutants.mutant import Mutant

_TAILS = "targets/test_masks.py::test_out_of_bounds_rows_affect_no_sum_or_store"
_RANGES = "targets/test_masks.py::test_loop_bounds_are_clamped_to_the_array"
_ROWS = "targets/test_masks.py::test_a_row_outside_its_array_is_zero_and_an_entry_is_clamped"
_PAGES = (
    "targets/test_masks.py::test_out_of_bounds_page_rows_are_zero_and_unwritten_scores_are_kept"
)
_SCATTERS = "targets/test_masks.py::test_a_store_outside_its_array_is_dropped"
_TILES = "targets/test_masks.py::test_direct_accesses_respect_tile_bounds_and_masks"
_BLOCKS = (
    "targets/test_block_pipelines.py::"
    "test_sibling_loops_share_blocks_and_unwritten_rows_are_filled[interpret-on_wait]"
)
_TAIL_SCATTER = "targets/test_masks.py::test_the_tail_of_a_tile_scatters_nothing"
_OUTSIDE = "targets/test_masks.py::test_direct_out_of_bounds_loads_are_zero_and_stores_are_dropped"
_GRID = "targets/test_triton_grid.py"

_XLA = [
    Mutant(
        "targets/support/tiles.py",
        "leaves one out-of-bounds row of a partial tile unmasked",
        "inside = rows < tile.end",
        "inside = rows <= tile.end",
        f"{_TAILS}[untransposed-xla]",
    ),
    Mutant(
        "targets/support/addresses.py",
        "does not clamp a loop range to the array bounds",
        "in arrays:",
        "in ():",
        "targets/test_paged_pipeline.py::test_traced_bounds_of_a_scatter_are_clamped_to_its_source",
    ),
    Mutant(
        "targets/xla/support/access.py",
        "stores the out-of-bounds rows of a partial tile",
        "if is_store and not tile.full:",
        "if False:",
        f"{_TAILS}[untransposed-xla]",
    ),
    Mutant(
        "targets/xla/support/access.py",
        "gathers rows outside the array",
        "(start >= 0) & (start < length)",
        "start >= 0",
        f"{_ROWS}[xla]",
    ),
    Mutant(
        "targets/xla/support/access.py",
        "scatters rows outside the array",
        'rows, mode="drop"',
        'rows, mode="clip"',
        "targets/test_gathers.py::test_a_traced_scatter_drops_rows_that_have_no_slot[xla]",
    ),
    Mutant(
        "targets/xla/support/access.py",
        "ignores the mask of an access",
        "[] if mask is None else [mask]",
        "[]",
        f"{_TILES}[xla]",
    ),
    Mutant(
        "targets/xla/support/access.py",
        "scatters masked elements",
        "jnp.where(is_stored, access.starts[0], -1)",
        "jnp.where(is_stored | True, access.starts[0], -1)",
        f"{_TAIL_SCATTER}[xla]",
    ),
    Mutant(
        "targets/xla/support/loops.py",
        "treats every tile as full",
        "first + i * size, min_rows == size",
        "first + i * size, True",
        f"{_TILES}[xla]",
    ),
    Mutant(
        "analysis/index_bounds.py",
        "omits the bounds check of an index that can equal the size",
        "upper < size",
        "upper <= size",
        "targets/test_xla_schedule.py::test_index_bounds_follow_from_loop_bounds",
    ),
    Mutant(
        "transforms/vectorize_loops.py",
        "vectorizes dependent iterations",
        "is_parallel or has_disjoint_accesses(loop)",
        "True",
        "targets/test_xla_schedule.py::test_dependent_iterations_are_not_vectorized",
    ),
]

_PALLAS = [
    Mutant(
        "targets/pallas/nest_emitter.py",
        "leaves the partial tile of a loop with loop-carried values unmasked",
        "zip(self.states, lower_tail_masks(reuse_tail_masks(values))",
        "zip(self.states, remove_tail_masks(reuse_tail_masks(values))",
        f"{_TAILS}[untransposed-interpret]",
    ),
    Mutant(
        "targets/pallas/nest_emitter.py",
        "leaves the partial tile of a single-iteration loop unmasked",
        "stores = lower_tail_masks(reuse_tail_masks(stores))",
        "stores = remove_tail_masks(stores)",
        f"{_TAILS}[untransposed-interpret]",
    ),
    Mutant(
        "targets/pallas/support/row_operands.py",
        "stores one row past the end of a range",
        "self._start_copies(rows, slot, is_output=True)",
        "self._start_copies(Span(rows.start + rows.rows % 2, rows.rows), slot, is_output=True)",
        f"{_TAILS}[untransposed-interpret]",
    ),
    Mutant(
        "targets/pallas/support/steps.py",
        "does not clamp a loop range to the array bounds",
        "begin, end = lax.max(begin, first), lax.min(end, first + row_count)",
        "pass",
        f"{_RANGES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/core_partition.py",
        "splits sequences that are not stored in order between two cores",
        "is_ordered &= (rows.rows == 0) | (rows.start >= written)",
        "pass",
        "targets/test_work_list.py::test_two_cores_write_each_row_without_a_race[eager]",
    ),
    Mutant(
        "targets/pallas/support/block_scheduler.py",
        "treats every block as full",
        "are_all_full > 0, 0, NEEDS_MASK)",
        "are_all_full > 0, 0, 0)",
        "examples/test_ragged_paged_attention.py::test_unwritten_slots_in_the_last_page[interpret]",
    ),
    Mutant(
        "targets/pallas/paged_kernel.py",
        "stores the out-of-bounds rows of a partial score tile",
        "value = BoundaryMask(value, 0, fill.value)",
        "pass",
        f"{_PAGES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/pages.py",
        "fetches rows outside the array",
        "lax.clamp(0, hbm_units - hbm_unit, unit_count)",
        "unit_count",
        f"{_PAGES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/pages.py",
        "does not zero rows outside the array",
        "self.vmem[slot, column, unit] = jnp.zeros(",
        "_ = jnp.zeros(",
        f"{_ROWS}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/row_scatter.py",
        "copies rows outside the array",
        "lax.min(destination, target.shape[0] - row_count) + row_count",
        "destination + row_count",
        f"{_SCATTERS}[interpret]",
    ),
]

_TRITON = [
    Mutant(
        "targets/triton/device_code.py",
        "leaves the partial tile of a sum reduction unmasked",
        "return self._mask_padding(value, axis, fill)\n",
        'return Code("{}", [value], needs=[ATOM])\n',
        f"{_TAILS}[untransposed-triton]",
    ),
    Mutant(
        "targets/triton/device_code.py",
        "sums the padding of a feature axis",
        'return "{}" if is_tile else',
        'return "{}" if True else',
        f"{_TAILS}[untransposed-triton]",
    ),
    Mutant(
        "targets/triton/device_code.py",
        "loads the out-of-bounds rows of a partial tile",
        "masking if mask.template else ''",
        "''",
        f"{_TAILS}[untransposed-triton]",
    ),
    Mutant(
        "targets/triton/kernel.py",
        "stores the out-of-bounds rows of a partial tile",
        "*filter(None, [mask])]",
        "*filter(None, [mask.replace(' < ', ' <= ', 1)])]",
        f"{_TAILS}[untransposed-triton]",
    ),
    Mutant(
        "targets/triton/device_code.py",
        "ignores the mask of an access",
        "if access.mask is None:",
        "if True:",
        f"{_TILES}[triton]",
    ),
    Mutant(
        "targets/triton/bounds.py",
        "does not clamp a loop range to the array bounds",
        "if (is_block_access or is_clamped) and",
        "if is_clamped and",
        f"{_RANGES}[triton]",
    ),
    Mutant(
        "targets/triton/bounds.py",
        "keeps the compiled size as the bound of a loop",
        "if (is_block_access or is_clamped) and",
        "if is_block_access and",
        f"{_GRID}::test_a_shared_program_clamps_loops_to_the_sizes_of_the_call",
    ),
    Mutant(
        "targets/triton/bounds.py",
        "accesses elements past an array's end",
        "return lower >= 0, upper < size",
        "return lower >= 0, True",
        f"{_OUTSIDE}[triton]",
    ),
    Mutant(
        "targets/triton/bounds.py",
        "accesses elements before an array's start",
        "return lower >= 0, upper < size",
        "return True, upper < size",
        f"{_OUTSIDE}[triton]",
    ),
    Mutant(
        "targets/triton/fill.py",
        "leaves an output unfilled that stores do not cover",
        "return index_count * group_size == math.prod(scalar_sizes)",
        "return True",
        f"{_GRID}::test_an_output_is_filled_unless_stores_cover_it",
    ),
    Mutant(
        "targets/triton/support/work_list.py",
        "fills no gap inside a chunk of sequences",
        "is_last | (ends != next_begins)",
        "is_last",
        f"{_GRID}::test_chunks_of_sequences_are_scheduled_and_filled_independently",
    ),
]

_DIRECT = [
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "accesses elements past a tile's end",
        "(positions < stop - origin)",
        "(positions <= stop - origin)",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "accesses elements before a tile's start",
        "(positions >= first - origin) & ",
        "",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "accesses elements past an array's end",
        "axis_slice.start + axis_slice.rows, array_shape[axis]",
        "axis_slice.start + axis_slice.rows, 2**30",
        f"{_OUTSIDE}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "stores a whole chunk without its bounds mask",
        "write(jnp.where(is_inside,",
        "write(jnp.where(True,",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/block_buffers.py",
        "ignores the mask of a load",
        "        if mask is not None:",
        "        if False:",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "ignores the mask of a store",
        "new if mask is None else",
        "new if True else",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/vmem_access.py",
        "scatters the out-of-bounds rows of a partial tile",
        "first, count_rows(dim), body",
        "first, get_dim_size(dim), body",
        f"{_TAIL_SCATTER}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/loop_drivers.py",
        "treats every tile as full",
        "        if not is_full:",
        "        if False:",
        f"{_TILES}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/block_buffers.py",
        "reads entries outside a table",
        "(indices[axis] >= 0) & (indices[axis] < self.shape[axis])",
        "indices[axis] < self.shape[axis]",
        f"{_OUTSIDE}[interpret]",
    ),
    Mutant(
        "targets/pallas/support/block_buffers.py",
        "overwrites the end of the previous sequence",
        "make_iota(old.shape, row_axis) < masked_rows",
        "make_iota(old.shape, row_axis) < 0",
        _BLOCKS,
    ),
    Mutant(
        "targets/pallas/support/write_back.py",
        "loses the rows that share an aligned row group with a block",
        "(positions >= start) & (positions < stop)",
        "positions < stop",
        _BLOCKS,
    ),
    Mutant(
        "targets/pallas/support/write_back.py",
        "leaves the rows after the last block unfilled",
        "if self.fill is not None else 0",
        "* 0",
        _BLOCKS,
    ),
    Mutant(
        "targets/pallas/support/cache.py",
        "copies a whole cache line at an array's end",
        "if length % size:",
        "if False:",
        "targets/test_cache.py::test_the_last_line_ends_with_the_array[interpret-on_wait]",
    ),
    Mutant(
        "targets/pallas/support/cache.py",
        "requests cache lines outside an array",
        "lax.div(jnp.clip(axis_slice.start, 0, length - 1), size)",
        "lax.div(axis_slice.start, size)",
        "targets/test_cache.py::test_no_line_outside_the_array_is_requested",
    ),
]

MASKS = [*_XLA, *_PALLAS, *_TRITON, *_DIRECT]
