"""The host function of a Pallas module: the `pallas_call` that launches each kernel."""

from collections.abc import Container, Iterable, Mapping, Sequence

from helion_pallas.chips import Chip
from helion_pallas.config import Config
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.nodes import Buffer, Tile
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import format_bracketed, format_targets
from helion_pallas.targets.index_code import JaxHost
from helion_pallas.targets.jax_code import format_dtype
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.pallas.debug_info import KernelDebugInfo, find_array_use
from helion_pallas.targets.pallas.memory import get_word_dtype

# tpu-inference's ragged paged attention reports faults with pinned aliases on earlier chips.
_MIN_GENERATION_FOR_PINNED_ALIASES = 7


class PallasHost(JaxHost):
    """Emits the host statements that all Pallas kernel launches share."""

    def __init__(
        self, program: Program, helpers: SupportLibrary, chip: Chip, config: Config, interpret: bool
    ) -> None:
        super().__init__(program, helpers)
        self.chip, self.config, self.interpret = chip, config, interpret
        self.debug_infos: dict[str, KernelDebugInfo] = {}

    def add_debug_info(
        self,
        launch: Launch,
        name: str,
        arrays: Iterable[Buffer | None],
        options: Sequence[str] = (),
        cached: Container[Buffer] = (),
    ) -> None:
        """Record debug information for the last added schedule, whose parameters are `arrays`."""
        uses = [find_array_use(x, launch, x in cached) if x else None for x in arrays]
        fixed_sizes = [tile.fixed_size for tile in find_nodes(Tile, launch.kernel.effects)]
        if not all(fixed_sizes):
            options = [*options, "block_sizes"]
        self.debug_infos[name] = KernelDebugInfo(
            self.schedules[-1], uses, frozenset(options), any(fixed_sizes)
        )

    def emit_pallas_call(
        self,
        launch: Launch,
        name: str,
        in_smem: Sequence[str],
        in_hbm: Sequence[str],
        outputs: Mapping[Buffer, tuple[tuple[int, ...], DType]],
        preserved: Sequence[Buffer],
        more_options: Sequence[str] = (),
        core_count: int = 1,
    ) -> list[str]:
        """Emit the call of the kernel `name`, and return the variable of each of `outputs`.

        `in_hbm` ends with the initial contents of `preserved`, which alias their outputs.
        """
        input_count = len(in_hbm) - len(preserved)
        first_alias = len(in_smem) + input_count
        aliases = {i: [*outputs].index(x) for i, x in enumerate(preserved, first_alias)}
        # An aliased input gets the memory space of its output.
        if not self.interpret:
            in_hbm = [*(f"pin_to_hbm({x})" for x in in_hbm[:input_count]), *in_hbm[input_count:]]
        can_pin_aliases = self.chip.info.generation >= _MIN_GENERATION_FOR_PINNED_ALIASES
        shapes = []
        for buffer, (shape, dtype) in outputs.items():
            is_pinned = not self.interpret and (can_pin_aliases or buffer not in preserved)
            constructor = "pltpu.HBM" if is_pinned else "jax.ShapeDtypeStruct"
            shapes.append(f"{constructor}({shape}, {format_dtype(dtype)})")

        def format_specs(space: str, count: int) -> str:
            return f"[pl.BlockSpec(memory_space=pltpu.{space})] * {count}"

        options = [
            name,
            format_bracketed("out_shape=[", shapes, "]"),
            f"in_specs={format_specs('SMEM', len(in_smem))}\n+ {format_specs('HBM', len(in_hbm))}",
            f"out_specs={format_specs('HBM', len(shapes))}",
            *more_options,
        ]
        if aliases:
            options.append(f"input_output_aliases={aliases}")
        # Every offset is clamped to its array, so Mosaic's own checks would only take time.
        vmem_mebibytes = self.chip.info.vmem_capacity_bytes >> 20
        compiler_params = [
            f"vmem_limit_bytes={vmem_mebibytes} * 2**20",
            "disable_bounds_checks=True",
        ]
        interpret_params = ""
        if core_count > 1:
            options.append(f"grid=({core_count},)")
            compiler_params.append('dimension_semantics=["parallel"]')
            interpret_params = f"num_cores_or_threads={core_count}"
        options.append(
            format_bracketed("compiler_params=pltpu.CompilerParams(", compiler_params, ")")
        )
        if self.interpret:
            options.append(f"interpret=pltpu.InterpretParams({interpret_params})")
        options.append(f'name="{name}"')
        results = self.name_outputs(launch, [*outputs])
        call = format_bracketed(
            "pl.pallas_call(", options, format_bracketed(")(", [*in_smem, *in_hbm], ")")
        )
        self.add_statement(f"{format_targets(results)} = {call}", launch.location)
        return results

    def emit_conversion(self, helper: str, result: str, buffer: Buffer) -> None:
        self.add_statement(
            f"{result} = {helper}({result}, {buffer.shape}, {format_dtype(buffer.dtype)})", None
        )

    def get_operand_name(self, launch: Launch, buffer: Buffer) -> str:
        return self.get_text(launch.get_operand(buffer))

    def format_table(self, launch: Launch, table: Buffer) -> str:
        operand_name = self.get_operand_name(launch, table)
        if len(table.shape) == 1 and get_word_dtype(table.dtype) is table.dtype:
            return operand_name
        return f"jnp.asarray({operand_name}, {format_dtype(get_word_dtype(table.dtype))}).ravel()"
