"""Emit the host code that launches the kernel of a scheduled nest, and describe its schedule."""

import dataclasses
from collections.abc import Iterator

from helion_pallas.errors import Location
from helion_pallas.ir.host import DirectLaunch
from helion_pallas.ir.nodes import Buffer, Type, Value
from helion_pallas.schedule.block_maps import Mode
from helion_pallas.schedule.printer import format_schedule
from helion_pallas.targets.code import format_bracketed
from helion_pallas.targets.jax_code import format_dtype
from helion_pallas.targets.pallas.describe import format_count
from helion_pallas.targets.pallas.host import PallasHost
from helion_pallas.targets.pallas.scheduled_kernel import ScheduledKernelEmitter
from helion_pallas.targets.pallas.scheduled_plan import ScheduledPlan


def get_scheduled_inputs(emitter: ScheduledKernelEmitter) -> list[Value]:
    """Return the host values that the kernel of `emitter` reads."""
    plan = emitter.plan
    return [plan.launch.get_operand(x) for x in (*plan.tables, *plan.inputs, *emitter.preserved)]


def launch_scheduled(
    host: PallasHost, launch: DirectLaunch, name: str, emitter: ScheduledKernelEmitter
) -> None:
    """Add the kernel of `emitter` to `host`, as the function `name`, and the call that runs it."""
    plan = emitter.plan

    def format_operand(buffer: Buffer) -> str:
        text = host.get_operand_name(plan.launch, buffer)
        return _format_conversion(text, buffer.type, plan.get_operand_type(buffer))

    host.add_direct_kernel(launch, emitter.emit_function(name), list(_describe_schedule(plan)))
    host.schedules[-1] = dataclasses.replace(
        host.schedules[-1], ir=format_schedule(plan.schedule), warnings=list(_list_warnings(plan))
    )
    in_smem = [host.format_table(plan.launch, table) for table in plan.tables]
    in_hbm = [format_operand(buffer) for buffer in (*plan.inputs, *emitter.preserved)]
    types = {buffer: plan.get_operand_type(buffer) for buffer in plan.outputs}
    outputs = {buffer: (x.static_shape, x.dtype) for buffer, x in types.items()}
    allocations = [f"{name}={allocation}" for name, allocation in emitter.scratch_shapes.items()]
    options = [format_bracketed("scratch_shapes=dict(", allocations, ")")]
    arrays = [*plan.tables, *plan.inputs, *emitter.preserved, *plan.outputs]
    host.add_debug_info(plan.launch, name, arrays, ["fetch_sizes"], plan.caches)
    results = host.emit_pallas_call(
        launch, name, in_smem, in_hbm, outputs, emitter.preserved, options
    )
    for (buffer, operand), result in zip(types.items(), results, strict=True):
        if operand != buffer.type:
            host.add_statement(
                f"{result} = {_format_conversion(result, operand, buffer.type)}", None
            )


def _format_conversion(text: str, old: Type, new: Type) -> str:
    if old.shape != new.shape:
        text = f"jnp.reshape({text}, {new.shape})"
    return text if old.dtype is new.dtype else f"jnp.asarray({text}, {format_dtype(new.dtype)})"


def _list_warnings(plan: ScheduledPlan) -> Iterator[tuple[str, Location]]:
    for access in plan.cost.slow_accesses:
        message = (
            f"This access to `{access.buffer.name}` is made a row or an element at a time, and "
            f"takes much of the kernel's time on {plan.chip.name}. Index with tiles and scalars, "
            "gather whole rows as in `x[rows[t], :]`, or look up one axis of at most 2,048 entries."
        )
        yield message, access.location or plan.launch.location or plan.launch.kernel.location


def _describe_schedule(plan: ScheduledPlan) -> Iterator[str]:
    schedule = plan.schedule
    for tile, tiling in schedule.tilings.items():
        tail = (
            f", and its last tile a multiple of {tiling.tail_step}"
            if tiling.tail_step < tiling.size
            else ""
        )
        yield f"`{tile.name}` takes {format_count(tiling.size, 'row')} at a time{tail}."
        if schedule.tree.loops[tile].sparsity:
            yield f"Tiles of `{tile.name}` that are fully masked are skipped."
    for block_map, slot_count, shape, _ in schedule.allocations:
        if not block_map.levels:
            yield f"`{block_map.buffer.name}` stays in VMEM."
            continue
        verb = "prefetched" if block_map.mode is Mode.READ else "written back"
        name, level = block_map.buffer.name, block_map.levels[0].index.name
        slots = f"{slot_count} slots of {list(shape)}"
        yield f"`{name}` is {verb} in the loop over `{level}`, through {slots}."
    for buffer, cache in plan.caches.items():
        lines = f"{cache.slot_count} x {list(cache.line_shape)}"
        yield f"`{buffer.name}` goes through a cache of {lines} in VMEM."
