"""Check the rules of a TPU that neither the interpreter nor an offline lowering enforces."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from helion_pallas.chips import DEFAULT_CHIP, Chip, get_chip
from helion_pallas.perf import hazards, tiling
from helion_pallas.perf.abstract_interpreter import interpret_function, trace_function
from helion_pallas.perf.scalar_program import (
    AssumeMultiple,
    Atom,
    Buffer,
    DmaStart,
    DmaWait,
    Event,
    Hook,
    Kernel,
    MemorySpace,
    Semaphore,
    SemaphoreRelease,
    SemaphoreSignal,
    SemaphoreWait,
    View,
    XlaOverhead,
    get_location,
)
from helion_pallas.perf.scalars import UNKNOWN, UnknownValueError

# Takes a rule's name and a description of the fault.
type Reporter = Callable[[str, str], None]


def check_hardware_rules(
    f: Callable[..., Any], *args: Any, chip: str = DEFAULT_CHIP, include_hazards: bool = False
) -> list[str]:
    """Return a message for each rule that the kernels in `f(*args)` would violate on `chip`.

    It checks that DMAs are tile-aligned and stay inside their arrays, that `pl.multiple_of` hints
    are true, that buffers fit VMEM and SMEM, and that semaphores balance. Offsets are checked at
    the values that these arguments give them. Each line of a kernel reports a fault only once.
    With `include_hazards`, it also reports the legal but slow constructs that `hazards` describes.
    Arguments and errors are those of `count`.
    """
    checker = _RuleChecker(get_chip(chip), include_hazards)
    interpret_function(trace_function(f, args, checker.chip), checker)
    return list(checker.faults.values())


def get_default_vmem_limit(chip: Chip) -> int:
    """Return the bytes of VMEM that XLA allows a kernel that sets no `vmem_limit_bytes`."""
    return (32 if chip.info.generation >= 6 else 16) << 20


class _RuleChecker:
    """The listener that collects a message in `faults` for each violated rule."""

    def __init__(self, chip: Chip, include_hazards: bool) -> None:
        self.chip = chip
        self.include_hazards = include_hazards
        self.faults: dict[tuple[object, str], str] = {}
        self._semaphores: defaultdict[Buffer, Counter[int]] = defaultdict(Counter)

    def on_xla_access(self, array: Any, fraction: float, *, written: bool) -> None:
        """Do nothing: no rule applies to XLA's traffic."""

    def on_xla_matmul(self, eqn: JaxprEqn) -> None:
        """Do nothing: no rule applies to XLA's matmuls."""

    def on_xla_overhead(self, overhead: XlaOverhead) -> None:
        if self.include_hazards and (hazard := hazards.describe_xla_hazard(overhead, self.chip)):
            location = f"at {get_location(overhead.eqn)}" if overhead.eqn else "for a result"
            self.faults[location, hazard] = f"outside kernels, {location}: {hazard}"

    def on_launch(self, kernel: Kernel) -> None:
        report = self._make_reporter(kernel, kernel.eqn, kernel.eqn)
        info, requested = self.chip.info, kernel.vmem_limit_bytes
        capacity = f"the {info.vmem_capacity_bytes:,} that {self.chip.name} has"
        usage = f"buffers take {kernel.vmem_bytes:,} bytes of VMEM, more than"
        if kernel.vmem_bytes > info.vmem_capacity_bytes:
            report("VMEM", f"{usage} {capacity}")
        elif requested is None and kernel.vmem_bytes > (limit := get_default_vmem_limit(self.chip)):
            report("VMEM", f"{usage} the default limit of {limit:,}; set vmem_limit_bytes")
        elif requested is not None and kernel.vmem_bytes > requested:
            report("VMEM", f"{usage} its vmem_limit_bytes of {requested:,}")
        if requested is not None and requested > info.vmem_capacity_bytes:
            report("VMEM limit", f"vmem_limit_bytes is {requested:,}, more than {capacity}")
        if kernel.smem_bytes > info.smem_capacity_bytes:
            report(
                "SMEM",
                f"buffers take {kernel.smem_bytes:,} bytes of SMEM, more than the"
                f" {info.smem_capacity_bytes:,} that {self.chip.name} has",
            )
        if self.include_hazards:
            for name, hazard in hazards.find_kernel_hazards(kernel, self.chip).items():
                report(name, hazard)

    def make_hook(self, kernel: Kernel, event: Event) -> Hook | None:
        if self.include_hazards:
            # A hazard is reported at the first statement of the kernel that has it.
            for name, hazard in hazards.find_event_hazards(kernel, event).items():
                self._make_reporter(kernel, event.eqn, kernel.eqn)(name, hazard)
        report = self._make_reporter(kernel, event.eqn, event)
        match event:
            case DmaStart():
                hook = self._make_dma_start_hook(event, report)
            # Each kernel's semaphores are counted separately, so shared ones are not checked.
            case DmaWait() if event.semaphore.buffer not in kernel.passed_semaphores:
                hook = self._make_dma_wait_hook(event, report)
            # Cores are run in sequence, so the signals between them arrive out of order.
            case SemaphoreSignal() | SemaphoreWait() if kernel.cores == 1:
                hook = self._make_semaphore_hook(event, report)
            case SemaphoreRelease():
                return Hook(lambda: self._check_released_semaphores(event.buffer, report))
            case AssumeMultiple():
                return _make_multiple_hook(event, report)
            case _:
                return None
        return _wrap_unknown_values(hook, report)

    def _make_reporter(self, kernel: Kernel, eqn: JaxprEqn, site: object) -> Reporter:
        def report_once(rule: str, fault: str) -> None:
            if (site, rule) not in self.faults:
                self.faults[site, rule] = f"kernel {kernel.name} at {get_location(eqn)}: {fault}"

        return report_once

    def _make_dma_start_hook(self, dma: DmaStart, report: Reporter) -> Hook:
        is_window = not dma.semaphores
        checks = []
        operands: list[Atom] = [semaphore.flat_index for semaphore in dma.semaphores]
        for view in (*_walk_parent_views(dma.source), *_walk_parent_views(dma.destination)):
            for axis, extent in enumerate(view.extents):
                if extent.start != 0 or extent.size != view.shape[axis]:
                    check = self._make_slice_check(view, axis, report, is_window=is_window)
                    checks.append((check, len(operands)))
                    operands += [extent.start, extent.size]
        first_size_index = len(operands)
        itemsize = tiling.get_itemsize(dma.destination.dtype)

        def on_start(*values: int) -> None:
            size = _count_bytes(values[first_size_index:], itemsize)
            for semaphore, flat_index in zip(dma.semaphores, values, strict=False):
                self._increment_semaphore(semaphore, flat_index, size, report)
            for check, operand_index in checks:
                check(values[operand_index], values[operand_index + 1])

        return Hook(on_start, (*operands, *dma.destination.sizes))

    def _make_slice_check(
        self, view: View, axis: int, report: Reporter, *, is_window: bool
    ) -> Callable[[int, int], None]:
        """Return a function that checks a DMA's offset and size on dimension `axis` of `view`."""
        length, extent = view.shape[axis], view.extents[axis]
        is_tiled = view.buffer.space is not MemorySpace.SMEM
        # Lowering checks the alignment of BlockSpecs itself.
        needs_alignment = is_tiled and not is_window
        offset_alignment, size_alignment, limit = 1, 1, length
        if needs_alignment:
            layout = self.chip, view.shape, view.dtype
            offset_alignment = tiling.get_offset_alignments(*layout)[axis]
            size_alignment = tiling.get_size_alignments(*layout)[axis]
            # An edge block may include the padding of the last tile, as in emit_pipeline.
            limit = tiling.get_padded_shape(*layout)[axis]
        has_run_time_length = len(view.shape) == 1 and isinstance(extent.size, str)
        array = f"{view.buffer.label} ({view.dtype}{list(view.shape)})"

        def report_fault(rule: str, start: int, size: int, message: str) -> None:
            slice_ = f"offset {start} and size {size} on dimension {axis} of {array}"
            report(f"{rule} {axis} {view.buffer.variable}", f"a DMA with {slice_} {message}")

        def check_slice(start: int, size: int) -> None:
            end = start + (size - 1) * extent.step + 1 if size else start
            if start < 0 or size < 0 or end > limit or (is_window and size == 0 < length):
                report_fault("bounds", start, size, "is out of bounds")
            elif start % offset_alignment or (size % size_alignment and size != length):
                report_fault(
                    "alignment", start, size, f"is not aligned to tiles of {offset_alignment}"
                )
            elif has_run_time_length and needs_alignment:
                report_fault(
                    "length", start, size, "has a run-time size, which a 1-D DMA cannot have"
                )

        return check_slice

    def _make_dma_wait_hook(self, wait: DmaWait, report: Reporter) -> Hook:
        itemsize = tiling.get_itemsize(wait.view.dtype)

        def on_wait(flat_index: int, *sizes: int) -> None:
            self._decrement_semaphore(
                wait.semaphore, flat_index, _count_bytes(sizes, itemsize), report
            )

        return Hook(on_wait, (wait.semaphore.flat_index, *wait.view.sizes))

    def _make_semaphore_hook(
        self, event: SemaphoreSignal | SemaphoreWait, report: Reporter
    ) -> Hook:
        def on_event(flat_index: int, amount: int) -> None:
            if isinstance(event, SemaphoreWait):
                self._decrement_semaphore(event.semaphore, flat_index, amount, report)
            if isinstance(event, SemaphoreSignal) or not event.decrement:
                self._increment_semaphore(event.semaphore, flat_index, amount, report)

        return Hook(on_event, (event.semaphore.flat_index, event.amount))

    def _increment_semaphore(
        self, semaphore: Semaphore, flat_index: int, amount: int, report: Reporter
    ) -> None:
        if not 0 <= flat_index < semaphore.buffer.size:
            report("semaphore index", f"{semaphore.buffer.label} has no semaphore {flat_index}")
        self._semaphores[semaphore.buffer][flat_index] += int(amount)

    def _decrement_semaphore(
        self, semaphore: Semaphore, flat_index: int, amount: int, report: Reporter
    ) -> None:
        count = self._semaphores[semaphore.buffer][int(flat_index)]
        if amount > count:
            name = _format_semaphore(semaphore.buffer, flat_index)
            report("wait", f"a wait for {amount:,} on {name}, which holds {count:,}, would hang")
        self._increment_semaphore(semaphore, flat_index, -min(amount, count), report)

    def _check_released_semaphores(self, buffer: Buffer, report: Reporter) -> None:
        for flat_index, count in self._semaphores.pop(buffer, Counter()).items():
            if count:
                name = _format_semaphore(buffer, flat_index)
                report("exit", f"{name} still holds {count:,} at exit; a wait is missing or short")


def _make_multiple_hook(hint: AssumeMultiple, report: Reporter) -> Hook:
    def check_multiple(_repeat_count: int, value: int) -> None:
        if value is not UNKNOWN and value % hint.multiple:
            report("hint", f"pl.multiple_of calls {value} a multiple of {hint.multiple}")

    return Hook(check_multiple, (hint.value,), is_additive=True)


def _wrap_unknown_values(hook: Hook, report: Reporter) -> Hook:
    def call_hook(*values: int) -> None:
        try:
            hook.callback(*values)
        except UnknownValueError:
            report("unknown", "a DMA or a semaphore depends on unknown data and is not checked")

    return hook._replace(callback=call_hook)


def _walk_parent_views(view: View | None) -> Iterator[View]:
    while view is not None:
        yield view
        view = view.parent


def _count_bytes(sizes: Sequence[int], itemsize: int) -> int:
    return int(math.prod(sizes) * itemsize)


def _format_semaphore(buffer: Buffer, flat_index: int) -> str:
    return (
        f"semaphore {flat_index} of {buffer.label}" if buffer.shape else f"semaphore {buffer.label}"
    )
