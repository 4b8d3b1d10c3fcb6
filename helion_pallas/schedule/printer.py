"""Formatting of a scheduled nest as text."""

from helion_pallas.analysis.dependences import infer_iterator_types
from helion_pallas.ir.nodes import Node, Tile
from helion_pallas.ir.printer import format_ir
from helion_pallas.schedule.nest import Allocation, NestSchedule


def format_schedule(schedule: NestSchedule) -> str:
    """Return the IR of `schedule`, with each loop's iterator type, tiling and block maps."""
    kernel = schedule.tree.kernel
    notes: dict[Node, list[str]] = {}
    for index, iterator_type in infer_iterator_types(kernel).items():
        notes[index] = [iterator_type.value]
        if isinstance(index, Tile):
            size, tail_step, _, alignment, is_versioned = schedule.tilings[index]
            notes[index][0] += f", size {size}, tail step {tail_step}"
            if alignment:
                notes[index][0] += f", aligned to {alignment.granularity}"
            if is_versioned:
                notes[index][0] += ", inlined if it has one tile"
    lines = []
    for allocation in schedule.allocations:
        text = _format_allocation(schedule, allocation)
        for level in allocation.block_map.levels:
            notes[level.index].append(text)
        if not allocation.block_map.levels:
            lines.append(f"# {text}\n")
    for name in dict.fromkeys(access.buffer.name for access in schedule.cached_accesses):
        lines.append(f"# cache {name}\n")
    return "".join(lines) + format_ir(kernel, notes)


def _format_allocation(schedule: NestSchedule, allocation: Allocation) -> str:
    block_map, slot_count, shape, _ = allocation
    text = f"{block_map.mode.value} {block_map.buffer.name}: {slot_count} x {list(shape)}"
    if block_map.is_segmented:
        tile = block_map.ranges[block_map.stream_axis].tile
        assert tile is not None
        text += f", in segments of {schedule.tilings[tile].segment_size}"
    return text
