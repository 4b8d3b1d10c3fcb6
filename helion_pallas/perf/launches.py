"""Build the scalar program of a whole Pallas call: its operands, grid and BlockSpec windows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Jaxpr, JaxprEqn

from helion_pallas.chips import Chip
from helion_pallas.perf import scalars
from helion_pallas.perf.builder import (
    Builder,
    get_full_view,
    get_memory_space,
    make_unsupported_error,
)
from helion_pallas.perf.jax_internals import semaphore_dtype
from helion_pallas.perf.scalar_program import (
    Atom,
    Branch,
    Buffer,
    DmaStart,
    Extent,
    For,
    GridStep,
    Kernel,
    MemorySpace,
    View,
    is_integer,
)
from helion_pallas.perf.translate import Translator


def build_kernel(eqn: JaxprEqn, chip: Chip, smem_resident_operands: Collection[int] = ()) -> Kernel:
    """Return the `Kernel` of the `pallas_call` or `mpmd_map` equation `eqn`.

    `smem_resident_operands` has the indices of the operands that an earlier kernel left in SMEM.
    """
    if eqn.primitive.name == "pallas_call":
        return _build_grid_kernel(eqn, chip, smem_resident_operands)
    return _build_mesh_kernel(eqn, chip)


def get_smem_result_indices(eqn: JaxprEqn) -> list[int]:
    """Return the indices of the integer results that the launch `eqn` leaves in SMEM."""
    return [
        index
        for index, aval in enumerate(eqn.params.get("out_avals", ()))
        if str(aval.memory_space) == "smem" and is_integer(aval.dtype)
    ]


@dataclass
class _Window:
    """A BlockSpec window: the buffer `block`, which Pallas copies to or from a slice of `array`."""

    array: Buffer
    block: Buffer
    is_output: bool
    # The `BlockMapping`, or None if the block is the whole array.
    mapping: Any = None
    # Variables that hold the block index at the previous grid step.
    index: list[str] = field(default_factory=list)

    @property
    def buffer_count(self) -> int:
        if self.mapping is None:
            return 1
        mode = self.mapping.pipeline_mode
        return 2 if mode is None else mode.buffer_count


class _LaunchBuilder:
    """Binds the parameters of one kernel to buffers, in order, and emits its grid loop."""

    def __init__(self, eqn: JaxprEqn, jaxpr: Jaxpr, chip: Chip, cores: int = 1) -> None:
        self.eqn, self.jaxpr = eqn, jaxpr
        self.builder = Builder(chip)
        self.translator = Translator(self.builder, cores)
        self.refs: list[Buffer] = []
        self.windows: list[_Window] = []
        self.scratch: list[Buffer] = []
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        self.smem_operands: set[int] = set()
        self.smem_resident_operands: Collection[int] = ()

    def bind_arrays(
        self,
        first_operand: int,
        mappings: Sequence[Any],
        aliases: Mapping[int, int],
        default_space: MemorySpace,
    ) -> None:
        """Bind the operands from index `first_operand` onward, and then the results."""
        aliased_input = {result: operand for operand, result in aliases.items()}
        operands = range(first_operand, len(self.eqn.invars))
        for index, mapping in zip(operands, mappings[: len(operands)], strict=True):
            aval = self.eqn.invars[index].aval
            array_space = _get_array_space(
                aval, is_smem_resident=index in self.smem_resident_operands
            )
            self.inputs.append(
                self.builder.declare_buffer(self._get_next_label(), array_space, aval, index)
            )
            self._bind_array(self.inputs[-1], mapping, default_space, is_output=False)
            if self.refs[-1].space is MemorySpace.SMEM:
                self.smem_operands.add(index)
        for index, mapping in enumerate(mappings[len(operands) :]):
            if index in aliased_input:
                self.outputs.append(self.inputs[aliased_input[index]])
            else:
                aval = self.eqn.outvars[index].aval
                array_space = _get_array_space(
                    aval, is_smem_resident=index in get_smem_result_indices(self.eqn)
                )
                self.outputs.append(
                    self.builder.declare_buffer(self._get_next_label(), array_space, aval)
                )
            self._bind_array(self.outputs[-1], mapping, default_space, is_output=True)

    def bind_scratch(self) -> None:
        for variable in self.jaxpr.invars[len(self.refs) :]:
            buffer = self.builder.declare_buffer(
                self._get_next_label(), get_memory_space(variable.aval), variable.aval
            )
            self.scratch.append(buffer)
            self.refs.append(buffer)

    def _bind_array(
        self, array: Buffer, mapping: Any, default: MemorySpace, *, is_output: bool
    ) -> None:
        aval = self.jaxpr.invars[len(self.refs)].aval
        space = get_memory_space(aval, default)
        if space in (MemorySpace.HBM, MemorySpace.SEMAPHORE) or space is array.space:
            self.refs.append(array)
            return
        if mapping is not None and mapping.has_trivial_window():
            mapping = None
        mode = mapping and mapping.pipeline_mode
        if mode and mode.revisit is pl.RevisitMode.ANY:
            raise make_unsupported_error("an output window that is read back", self.eqn)
        block = self.builder.declare_buffer(self._get_next_label(), space, aval)
        self.windows.append(_Window(array, block, is_output, mapping))
        self.refs.append(block)

    def _get_next_label(self) -> str:
        names = self.jaxpr.debug_info.arg_names
        index = len(self.refs)
        return (names and names[index]) or f"argument {index}"

    def list_allocations(self) -> list[Buffer]:
        blocks = [w.block for w in self.windows for _ in range(w.buffer_count)]
        return blocks + self.scratch + self._list_arrays_in(MemorySpace.SMEM)

    def _list_arrays_in(self, space: MemorySpace) -> list[Buffer]:
        return [x for x in dict.fromkeys(self.inputs + self.outputs) if x.space is space]

    def emit_window_dma(self, window: _Window, index: Sequence[Atom] = ()) -> None:
        """Emit the DMA that fetches, or for an output writes back, the block at `index`."""
        hbm_view, block_view = get_full_view(window.array), get_full_view(window.block)
        if window.mapping is not None:
            hbm_view, block_view = self._emit_block_views(window, index)
        elif window.array.shape != window.block.shape:
            # The window spans the array, but squeezes dimensions of size one.
            block_view = View(
                window.block, hbm_view.shape, hbm_view.dtype, hbm_view.extents, block_view
            )
        source, destination = (block_view, hbm_view) if window.is_output else (hbm_view, block_view)
        self.builder.add_statement(DmaStart(self.eqn, source, destination, (), window.buffer_count))
        self.builder.emit_copy(source, destination, self.eqn)

    def _emit_block_views(self, window: _Window, index: Sequence[Atom]) -> tuple[View, View]:
        """Return the HBM view and the on-chip view of the block of `window` at `index`."""
        emit_expression = self.builder.emit_expression
        hbm_extents, block_extents = [], []
        for block_index, block, length in zip(
            index, window.mapping.block_shape, window.array.shape, strict=True
        ):
            if isinstance(block, pl.Squeezed):
                hbm_extents.append(Extent(block_index, 1, is_squeezed=True))
                continue
            if isinstance(block, pl.Blocked):
                start = unclamped_start = self.builder.emit_offset(0, block_index, block.block_size)
            elif isinstance(block, pl.Element):
                unclamped_start = emit_expression("{0} - {1}", block_index, block.padding[0])
                start = unclamped_start
                if block.padding[0]:
                    start = emit_expression(scalars.MAXIMUM, unclamped_start, 0)
            else:
                raise make_unsupported_error(f"a {block} window outside emit_pipeline", self.eqn)
            # A block at the edge moves only its part inside the array.
            unclamped_end = emit_expression("{0} + {1}", unclamped_start, block.block_size)
            end = emit_expression(scalars.MINIMUM, unclamped_end, length)
            size = emit_expression(scalars.MAXIMUM, emit_expression("{0} - {1}", end, start), 0)
            hbm_extents.append(Extent(start, size))
            block_extents.append(Extent(emit_expression("{0} - {1}", start, unclamped_start), size))
        return (
            replace(get_full_view(window.array), extents=tuple(hbm_extents)),
            replace(get_full_view(window.block), extents=tuple(block_extents)),
        )

    def emit_if(self, condition: Atom, emit_body: Callable[[], None]) -> None:
        with self.builder.open_block() as block:
            emit_body()
        self.builder.add_statement(Branch(condition, ([], block), self.eqn))

    def emit_loop_nest(
        self,
        sizes: Sequence[Atom],
        emit_step: Callable[[list[Atom]], None],
        carries: Sequence[str] = (),
    ) -> None:
        """Emit loops over `sizes` around `emit_step(indices)`, which may assign to `carries`."""
        if not sizes:
            emit_step([])
            return
        index = self.builder.emit_variable("0")
        with self.builder.open_block() as body:
            self.emit_loop_nest(sizes[1:], lambda inner: emit_step([index, *inner]), carries)
            self.builder.emit_assign(index, "{0} + 1", index)
        self.builder.add_statement(For(sizes[0], (index, *carries), body, self.eqn))

    def build_kernel(self) -> Kernel:
        first_input = len(self.eqn.invars) - len(self.inputs)
        return Kernel(
            name=self.eqn.params["name"] or self.jaxpr.debug_info.func_name,
            parameters=tuple(self.jaxpr.debug_info.arg_names or ()),
            eqn=self.eqn,
            body=self.builder.block,
            cores=self.translator.cores,
            vmem_bytes=self.builder.peak_bytes[MemorySpace.VMEM],
            smem_bytes=self.builder.peak_bytes[MemorySpace.SMEM],
            vmem_limit_bytes=getattr(self.eqn.params["compiler_params"], "vmem_limit_bytes", None),
            vmem_buffers=tuple(self.builder.peak_vmem),
            smem_operands=frozenset(self.smem_operands),
            overwritten_operands=frozenset(
                index
                for index, array in enumerate(self.inputs, first_input)
                if array in self.builder.overwritten
            ),
            scalar_results={
                index: array
                for index, array in enumerate(self.outputs)
                if array in self.builder.written_from_smem or array.space is MemorySpace.SMEM
            },
            passed_semaphores=frozenset(self._list_arrays_in(MemorySpace.SEMAPHORE)),
            origins=self.builder.origins,
        )


def _get_array_space(aval: Any, *, is_smem_resident: bool) -> MemorySpace:
    """Return the memory space that holds an array of type `aval` between kernels."""
    if jax.dtypes.issubdtype(aval.dtype, semaphore_dtype):
        return MemorySpace.SEMAPHORE
    return MemorySpace.SMEM if is_smem_resident else MemorySpace.HBM


def _build_grid_kernel(
    eqn: JaxprEqn, chip: Chip, smem_resident_operands: Collection[int]
) -> Kernel:
    jaxpr, grid = eqn.params["jaxpr"], eqn.params["grid_mapping"]
    if jaxpr.constvars:
        raise make_unsupported_error("a pallas_call that closes over refs", eqn)
    launch = _LaunchBuilder(eqn, jaxpr, chip)
    launch.smem_resident_operands = smem_resident_operands
    builder, translator = launch.builder, launch.translator
    dynamic_bound_operands = iter(range(grid.num_dynamic_grid_bounds))
    sizes: list[Atom] = []
    for size in grid.grid:
        if not isinstance(size, int):
            operand_index = next(dynamic_bound_operands)
            size = builder.emit_variable(
                f"load_element(create_buffer(budget, operands[{operand_index}], 1), 0)"
            )
        sizes.append(size)
    mappings = [*[None] * grid.num_index_operands, *grid.block_mappings]
    aliases = dict(eqn.params["input_output_aliases"])
    launch.bind_arrays(grid.num_dynamic_grid_bounds, mappings, aliases, MemorySpace.VMEM)
    launch.bind_scratch()
    prefetched = launch.refs[: grid.num_index_operands]
    blocked_windows = [window for window in launch.windows if window.mapping is not None]
    for window in blocked_windows:
        window.index = [builder.emit_variable("0") for _ in window.array.shape]
    has_started = builder.emit_variable("False")

    def emit_window_update(window: _Window, grid_index: list[Atom]) -> None:
        """Emit a DMA for `window` that runs if its block index differs from the last step's."""
        index = translator.inline_jaxpr(window.mapping.index_map_jaxpr, [*grid_index, *prefetched])
        has_changed: Atom = False
        for previous_index, current_index in zip(window.index, index, strict=True):
            has_changed = builder.emit_expression(
                "{0} | ({1} != {2})", has_changed, previous_index, current_index
            )
        if window.is_output:
            needs_dma = builder.emit_expression("{0} & {1}", has_changed, has_started)
            launch.emit_if(needs_dma, lambda: launch.emit_window_dma(window, window.index))
        else:
            needs_dma = builder.emit_expression("{0} | ({1} ^ True)", has_changed, has_started)
            launch.emit_if(needs_dma, lambda: launch.emit_window_dma(window, index))
        for previous_index, current_index in zip(window.index, index, strict=True):
            builder.emit_assign(previous_index, "{0}", current_index)

    def emit_step(grid_index: list[Atom]) -> None:
        unmapped_axes = [axis for axis in range(len(sizes)) if axis not in grid.vmapped_dims]
        translator.program_ids = [grid_index[axis] for axis in unmapped_axes]
        translator.grid_sizes = [sizes[axis] for axis in unmapped_axes]
        translator.named_axes = dict(zip(grid.grid_names or (), grid_index, strict=False))
        builder.add_statement(GridStep(eqn, _emit_core_index(eqn, builder, grid_index, sizes)))
        for window in blocked_windows:
            emit_window_update(window, grid_index)
        builder.emit_assign(has_started, "True")
        translator.inline_jaxpr(jaxpr, launch.refs)

    def emit_final_writebacks() -> None:
        for window in launch.windows:
            if window.is_output:
                launch.emit_window_dma(window, window.index)

    with builder.allocate_buffers(launch.list_allocations(), eqn):
        for window in launch.windows:
            if window.mapping is None and not window.is_output:
                launch.emit_window_dma(window)
        carries = [has_started]
        for window in blocked_windows:
            carries += window.index
        launch.emit_loop_nest(sizes, emit_step, carries)
        launch.emit_if(has_started, emit_final_writebacks)
    return launch.build_kernel()


def _emit_core_index(
    eqn: JaxprEqn, builder: Builder, grid_index: list[Atom], sizes: list[Atom]
) -> Atom:
    """Return the core, 0 or 1, that runs the step at `grid_index`.

    Each core runs half of the first parallel axis that has more than one step.
    """
    semantics = iter(getattr(eqn.params["compiler_params"], "dimension_semantics", None) or ())
    for axis, (index, size) in enumerate(zip(grid_index, sizes, strict=True)):
        is_vmapped = axis in eqn.params["grid_mapping"].vmapped_dims
        if (is_vmapped or "parallel" in str(next(semantics, "")).lower()) and size != 1:
            return builder.emit_expression("int(2 * {0} >= {1})", index, size)
    return 0


def _build_mesh_kernel(eqn: JaxprEqn, chip: Chip) -> Kernel:
    """Return the `Kernel` of a `pl.kernel` or a `core_map`, whose cores run in sequence."""
    meshes = eqn.params["meshes"]
    if len(meshes) != 1 or not isinstance(meshes[0], pltpu.TensorCoreMesh):
        raise make_unsupported_error("a kernel that does not run on TensorCores alone", eqn)
    (mesh,), (jaxpr,) = meshes, eqn.params["jaxprs"]
    launch = _LaunchBuilder(eqn, jaxpr, chip, mesh.num_cores)
    mappings = [None] * (len(eqn.invars) + len(eqn.outvars))
    launch.bind_arrays(0, mappings, eqn.params["input_output_aliases"], MemorySpace.HBM)

    def emit_core_body(grid_index: list[Atom]) -> None:
        launch.builder.add_statement(GridStep(eqn, grid_index[0]))
        launch.bind_scratch()
        launch.translator.named_axes = {mesh.axis_name: grid_index[0]}
        with launch.builder.allocate_buffers(launch.list_allocations(), eqn):
            for window in launch.windows:
                if not window.is_output:
                    launch.emit_window_dma(window)
            launch.translator.inline_jaxpr(jaxpr, launch.refs)
            for window in launch.windows:
                if window.is_output:
                    launch.emit_window_dma(window)

    launch.emit_loop_nest([mesh.num_cores], emit_core_body)
    return launch.build_kernel()
