"""The description of a paged kernel's schedule, for `hp.explain`."""

from collections.abc import Iterator

from helion_pallas.ir.nest import get_trip_count
from helion_pallas.targets.pallas.describe import describe_block_skipping, format_count
from helion_pallas.targets.pallas.paged_plan import PagedPlan


def describe_paged_schedule(plan: PagedPlan) -> Iterator[str]:
    """Yield the sentences that describe `plan`."""
    nest = plan.nest
    outer_name, inner_name = nest.outer.index.name, plan.operands.block_loop.index.name
    yield (
        f"Paged pipeline over {format_count(get_trip_count(nest.sequences), 'sequence')}. A step "
        f"computes a batch of blocks of `{inner_name}`, while the DMAs of the next two steps run."
    )
    if plan.is_stacked:
        yield "The scheduler is stacked: a batch has consecutive blocks, even of one sequence."
    else:
        yield f"The scheduler is batched: each block of a batch has its own tile of `{outer_name}`."
    for config in plan.block_configs:
        batch = f"{format_count(config.batch_size, 'block')} of {config.block_size:,} rows"
        if plan.is_transposed(config):
            batch += ", transposed"
        if nest.inner:
            positions = format_count(config.tile_size, "position")
            yield f"For tiles of `{outer_name}` of up to {positions}, a batch has {batch}."
        else:
            yield f"A batch has {batch}."
    group_size = nest.outer.q_heads_per_kv_head
    if group_size > 1:
        yield f"Groups of {group_size} heads read the same rows, and share a matmul."
    for gather in plan.gathers:
        page_size = gather.index.page_size
        unit = f"pages of {page_size} rows" if page_size > 1 else "single rows"
        residency = "are streamed through" if gather.slot_words else "stay in"
        for operand in gather.operands:
            yield (
                f"`{operand.buffer.name}` is gathered in {unit}, and adjacent ones share a DMA. "
                f"The DMA descriptors {residency} SMEM."
            )
    yield from describe_block_skipping(nest)
