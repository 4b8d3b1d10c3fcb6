"""The description of a work-list schedule, for `hp.explain`."""

from collections.abc import Iterable, Iterator

from helion_pallas.ir.nest import get_trip_count
from helion_pallas.ir.nodes import Loop
from helion_pallas.targets.pallas.describe import describe_block_skipping, format_count
from helion_pallas.targets.pallas.memory import RowAccess
from helion_pallas.targets.pallas.plan import LoopSizes, WorkListPlan


def describe_work_list(plan: WorkListPlan) -> Iterator[str]:
    """Yield the sentences that describe `plan`."""
    nest, memory = plan.nest, plan.memory
    sequences = format_count(get_trip_count(nest.sequences), "sequence")
    yield (
        f"Work list: one flat pipeline over {sequences}. Each step is computed while the next "
        "one's inputs are copied in, and the previous one's outputs are copied out."
    )
    yield "A DMA moves exact rows along dimension -3, and adjacent short sequences share one."
    if plan.chip.cores > 1:
        yield "Each TensorCore runs about half of the work, if the sequences are stored in order."
    yield _describe_tile_loop(nest.outer, plan.outer)
    if nest.inner:
        yield _describe_tile_loop(nest.inner, plan.inner)
        if names := _format_names(memory.list_row_accesses(nest.inner.index)):
            yield (
                f"Up to {plan.cache_slots * plan.inner.dma_block_size:,} rows of {names} stay in "
                "VMEM, so a sequence no longer than that is read once."
            )
    yield from describe_block_skipping(nest)
    multi_head = [x for x in memory.row_accesses.values() if x.row_shape[0] > 1]
    for method, is_strided in (("strided loads", True), ("`swapaxes`, which is slower", False)):
        accesses = [x for x in multi_head if plan.get_buffer_options(x)["strided"] == is_strided]
        if accesses:
            names = _format_names(accesses)
            yield f"The heads of {names} share DMAs, and are made head-major by {method}."
    if plan.transposed:
        yield f"Tiles are transposed, with the rows of `{nest.outer.index.name}` along the lanes."


def _describe_tile_loop(loop: Loop, sizes: LoopSizes) -> str:
    tile_sizes = _format_list([str(size) for size in sizes.tile_sizes], "or")
    return (
        f"`{loop.index.name}` moves up to {sizes.dma_block_size:,} rows at a time, and computes on "
        f"tiles of {tile_sizes}."
    )


def _format_names(accesses: Iterable[RowAccess]) -> str:
    return _format_list(sorted({f"`{access.buffer.name}`" for access in accesses}), "and")


def _format_list(items: list[str], conjunction: str) -> str:
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
