"""Emit the host code that launches a kernel with a work list of contiguous rows."""

from helion_pallas.ir.host import Launch
from helion_pallas.ir.nodes import Buffer
from helion_pallas.targets.code import format_bracketed
from helion_pallas.targets.module import Schedule
from helion_pallas.targets.pallas.describe_work_list import describe_work_list
from helion_pallas.targets.pallas.host import PallasHost
from helion_pallas.targets.pallas.memory import get_operand_dtype, get_operand_shape
from helion_pallas.targets.pallas.work_list_kernel import WorkListEmitter


def get_work_list_inputs(emitter: WorkListEmitter) -> list[Buffer]:
    """Return the buffers whose initial contents the kernel of `emitter` needs."""
    memory = emitter.plan.memory
    return [*emitter.tables, *emitter.inputs, *memory.matrices, *memory.preserved]


def launch_work_list(host: PallasHost, launch: Launch, name: str, emitter: WorkListEmitter) -> None:
    """Add the statements that call the kernel `name` to `host`."""
    plan, memory = emitter.plan, emitter.plan.memory
    host.schedules.append(Schedule(launch.location, [*describe_work_list(plan)]))
    smem_buffers = [*emitter.tables, *emitter.mask_tables]
    hbm_buffers = [*emitter.inputs, *memory.matrices, *memory.preserved]
    settings = ["fetch_sizes", "resident_rows"] if plan.nest.inner else ["fetch_sizes"]
    host.add_debug_info(launch, name, [*smem_buffers, *hbm_buffers, *emitter.outputs], settings)

    def format_rows(buffer: Buffer) -> str:
        operand = host.get_operand_name(launch, buffer)
        return operand if len(buffer.shape) == 3 else f"pad_to_lanes({operand})"

    smem_operands = [host.format_table(launch, table) for table in emitter.tables]
    for mask in emitter.mask_tables:
        smem_operands.append(f"build_summed_area_table({host.get_operand_name(launch, mask)})")
    hbm_operands = [format_rows(buffer) for buffer in emitter.inputs]
    for matrix in memory.matrices:
        operand = host.get_operand_name(launch, matrix)
        hbm_operands.append(f"pad_to_blocks({operand}, {plan.block_shape})")
    hbm_operands += [format_rows(buffer) for buffer in memory.preserved]

    outputs = {x: (get_operand_shape(x), get_operand_dtype(x)) for x in emitter.outputs}
    scratch = [f"{key}={x}" for key, x in emitter.format_scratch_shapes(host.interpret).items()]
    options = [format_bracketed("scratch_shapes=dict(", scratch, ")")]
    results = host.emit_pallas_call(
        launch,
        name,
        smem_operands,
        hbm_operands,
        outputs,
        memory.preserved,
        options,
        host.chip.cores,
    )
    for buffer, result in zip(emitter.outputs, results, strict=True):
        if get_operand_shape(buffer) != buffer.shape:
            host.emit_conversion("unpad_lanes", result, buffer)
