"""Reverse mode on a whole program: its forward with residuals, and its backward programs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from helion_pallas.ir import build
from helion_pallas.ir.direct import find_all_accesses
from helion_pallas.ir.graph import Rule, find_nodes, transform_nodes, walk_nodes
from helion_pallas.ir.host import Argument, Launch, LaunchResult, Program, Uninitialized
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import Buffer, Node, Type, Value, use_location
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.activity import find_active_nodes
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis, TargetOptions
from helion_pallas.transforms.autodiff.cotangents import Cotangent, add_cotangents, build_zeros
from helion_pallas.transforms.autodiff.host import HOST_RULES, build_array
from helion_pallas.transforms.autodiff.interchange import interchange_loops
from helion_pallas.transforms.autodiff.launches import LaunchBuilder
from helion_pallas.transforms.autodiff.normalize import remove_prints
from helion_pallas.transforms.autodiff.residuals import PrimalResolver
from helion_pallas.transforms.autodiff.reverse import ReverseSweep
from helion_pallas.transforms.autodiff.rules import get_differentiable_operands

type Output = tuple[Launch, Buffer]
"""An array that a forward launch writes."""


class Differentiation:
    """The derivative of `program` with respect to its arguments called `requested`.

    Attributes:
        fixed_sizes: The sizes of scratch arrays that suffice for any smaller arguments too.
    """

    def __init__(self, program: Program, requested: Sequence[str], options: TargetOptions) -> None:
        self._source_program, program = program, remove_prints(program)
        self._program, self._options = program, options
        arguments = {argument.name: argument for argument in program.arguments}
        self._requested = [arguments[name] for name in requested]
        self._active: set[Node] = set(self._requested)
        self._analyses: dict[Launch, KernelAnalysis] = {}
        self._residuals: list[Output] = []
        for node in walk_nodes(program.results):
            if isinstance(node, Launch):
                self._analyze_launch(node)
            elif isinstance(node, LaunchResult):
                if (node.launch, node.buffer) in self._active:
                    self._active.add(node)
            elif not self._active.isdisjoint(get_differentiable_operands(node).values()):
                self._active.add(node)

    def _analyze_launch(self, launch: Launch) -> None:
        inputs = [x for x in launch.buffers if launch.get_operand(x) in self._active]
        if inputs:
            self._analyses[launch] = KernelAnalysis(launch.kernel, inputs, self._options)
            active = find_active_nodes(launch.kernel.effects, inputs)
            self._active |= {(launch, x) for x in launch.buffers if x in active}  # type: ignore[misc]

    @property
    def fixed_sizes(self) -> set[int]:
        return set().union(*(x.allocator.fixed_sizes for x in self._analyses.values()))

    def build_forward(self) -> Program:
        """Return the program with its residuals as further results, or itself if it has none.

        A program that updates an argument saves none, as a later launch may overwrite them.
        Nor does one that prints, as the kernels that are differentiated have no prints.
        """
        program = self._program
        if program.updated or program is not self._source_program:
            return self._source_program
        indices = [i for i, result in enumerate(program.results) if result.dtype.is_float]
        self._residuals = self._find_outputs(
            self._build_gradients(self._declare_cotangents(indices))
        )
        if not self._residuals:
            return program
        residuals = (LaunchResult(*output, name=output[1].name) for output in self._residuals)
        results = self._link_forward([*program.results, *residuals], {})
        return program._replace(results=results, returns_tuple=True)

    def build_backward(self, cotangent_indices: Sequence[int], has_residuals: bool) -> Program:
        """Return the program that computes the requested gradients, each in its argument's dtype.

        Its arguments are those of the forward, then the residuals of `build_forward` if
        `has_residuals`, and then the cotangents of the results at `cotangent_indices`.
        """
        program = self._program
        names = Names(argument.name for argument in program.arguments)
        residuals = {
            output: Argument(output[1].type, name=names.create_name(output[1].name))
            for output in (self._residuals if has_residuals else ())
        }
        cotangents = self._declare_cotangents(cotangent_indices, names)
        return Program(
            f"{program.name}_backward",
            (*program.arguments, *residuals.values(), *cotangents.values()),
            self._link_forward(self._build_gradients(cotangents), residuals),
            True,
            program.location,
            {},
            truncated_arguments=program.truncated_arguments,
        )

    def _declare_cotangents(
        self, indices: Sequence[int], names: Names | None = None
    ) -> dict[int, Argument]:
        names = names or Names()
        results = {index: self._program.results[index] for index in indices}
        return {
            index: Argument(
                result.type if result.shape else Type(DType.FLOAT32),
                name=names.create_name(f"grad_{result.name or 'out'}"),
            )
            for index, result in results.items()
        }

    def _find_outputs(self, roots: Sequence[Value]) -> list[Output]:
        """Return the arrays from forward launches that `roots` use."""
        forward_launches = set(find_nodes(Launch, self._program.results))

        def is_output(node: Node) -> bool:
            return isinstance(node, LaunchResult) and node.launch in forward_launches

        outputs = filter(is_output, walk_nodes(roots, is_output))
        return [*dict.fromkeys((x.launch, x.buffer) for x in outputs)]  # type: ignore[attr-defined]

    def _link_forward(
        self, roots: Sequence[Value], residuals: Mapping[Output, Argument]
    ) -> tuple[Value, ...]:
        """Return `roots` with each forward output replaced by its residual, or else computed."""

        def is_residual(node: Node) -> bool:
            return isinstance(node, LaunchResult) and (node.launch, node.buffer) in residuals

        saved = {x.buffer for x in walk_nodes(roots, is_residual) if isinstance(x, LaunchResult)}

        def link_node(node: Node, get_rebuilt: Rule) -> Node:
            if isinstance(node, LaunchResult):
                if is_residual(node):
                    return residuals[node.launch, node.buffer]
                return node.map_operands(get_rebuilt).replace(in_place=False)
            rebuilt = node.map_operands(get_rebuilt)
            if not isinstance(rebuilt, Launch) or node not in self._analyses:
                return rebuilt
            kernel = self._analyses[node].residuals.build_forward_kernel(saved)
            accessed = dict.fromkeys(access.buffer for access in find_all_accesses(kernel.effects))
            scratch = [buffer for buffer in accessed if buffer not in rebuilt.buffers]
            return rebuilt.replace(
                kernel=kernel,
                buffers=(*rebuilt.buffers, *scratch),
                inputs=(*rebuilt.inputs, *(Uninitialized(buffer.type) for buffer in scratch)),
            )

        return transform_nodes(roots, link_node, is_residual)

    def _build_gradients(self, result_cotangents: Mapping[int, Value]) -> list[Value]:
        """Return the requested gradients, which refer to the launches of the original program."""
        program = self._program
        cotangents: dict[Node, list[Cotangent]] = defaultdict(list)
        outputs: dict[Launch, dict[Buffer, list[Cotangent]]] = defaultdict(dict)
        for index, value in result_cotangents.items():
            cotangents[program.results[index]].append(Cotangent(value))
        for node in reversed(list(walk_nodes(program.results))):
            with use_location(node.location or program.location):
                if isinstance(node, Launch) and node in outputs:
                    arrays = {
                        x: build_array(add_cotangents(y), x) for x, y in outputs[node].items()
                    }
                    for buffer, terms in self._differentiate_launch(node, arrays).items():
                        cotangents[node.get_operand(buffer)] += map(Cotangent, terms)
                elif node not in self._active or not cotangents[node]:
                    continue
                elif isinstance(node, LaunchResult):
                    outputs[node.launch].setdefault(node.buffer, []).extend(cotangents[node])
                else:
                    cotangent = add_cotangents(cotangents[node])
                    for index, operand in get_differentiable_operands(node).items():
                        if operand in self._active:
                            cotangents[operand].append(
                                HOST_RULES[type(node)](node, cotangent, index)
                            )
        gradients = []
        for argument in self._requested:
            zero = Cotangent(build_zeros(argument.shape, argument.dtype))
            array = build_array(add_cotangents(cotangents[argument] or [zero]), argument)
            gradients.append(build.cast_value(array, argument.dtype))
        return gradients

    def _differentiate_launch(
        self, launch: Launch, cotangents: Mapping[Buffer, Value]
    ) -> dict[Buffer, list[Value]]:
        """Return the terms of the cotangent of each operand, given those of the written buffers."""
        analysis = self._analyses[launch]
        ordered = analysis.find_ordered_buffers(cotangents)
        arrays = {buffer: cotangents[buffer] for buffer in cotangents if buffer not in ordered}
        for buffer in ordered:
            array = cotangents.get(buffer) or build_zeros(buffer.shape)
            arrays[buffer] = build.cast_value(array, DType.FLOAT32)
        buffers = {x: Buffer(array.type, name=f"grad_{x.name}") for x, array in arrays.items()}

        slots = analysis.residuals.slots
        sweep = ReverseSweep(analysis, PrimalResolver(analysis.kernel, slots), buffers, ordered)
        operands: dict[Buffer, Value] = dict(zip(launch.buffers, launch.inputs, strict=True))
        operands |= {buffers[buffer]: array for buffer, array in arrays.items()}
        operands |= {x.load.buffer: LaunchResult(launch, x.load.buffer) for x in slots.values()}
        builder = LaunchBuilder(analysis, operands, {buffer: buffers[buffer] for buffer in ordered})
        indexes, nests = interchange_loops(sweep.effects, analysis, ordered)
        for index in indexes:
            builder.add_inverted_index(index)
        builder.add_launches([*sweep.checkpoint_nests, *nests])
        initial_contents = {
            buffer: [builder.operands[cotangent_buffer]]
            for buffer, cotangent_buffer in buffers.items()
            if buffer in analysis.active_inputs
        }
        return builder.gradients | initial_contents
