"""Export a JAX function for a chip, and run Mosaic's layout passes on its kernels."""

import base64
import re
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from helion_pallas.chips import Chip

MOSAIC_PYTHON = Path(__file__).parents[2] / ".venv-mosaic" / "bin" / "python"
_LAYOUT_PASSES = Path(__file__).with_name("layout_passes.py")
_TIMEOUT_SECONDS = 120
_SERIALIZATION_VERSION = 8  # The serialisation version that jaxlib 0.8.1 reads.
_KERNEL_BODY = re.compile(r"\\22body\\22: \\22([A-Za-z0-9+/=]+)\\22")
_OPERATION = re.compile(r'"(\w+\.\w+)"\(')
# These take no instruction: they reinterpret registers, or group them for a matmul.
_FREE_OPERATIONS = {
    "arith.constant",
    "tpu.bitcast_vreg",
    "tpu.roll_vectors",
    "tpu.unroll_vectors",
    "vector.bitcast",
}


@dataclass(frozen=True)
class CheckResult:
    """The result of the layout passes on one kernel. `rejection` is their error message, if any."""

    rejection: str | None
    vector_operations: Counter[str]
    """Register-sized operations in the program text: a loop body counts once."""


def check_kernels(function: Callable[..., Any], *args: Any, chip: Chip) -> list[CheckResult]:
    """Return the result of the layout passes for each Pallas kernel in `function(*args)`."""
    return [
        run_layout_passes(kernel, chip) for kernel in export_kernels(function, *args, chip=chip)
    ]


def export_kernels(function: Callable[..., Any], *args: Any, chip: Chip) -> list[bytes]:
    """Return the serialised Mosaic module of each Pallas kernel in `function(*args)`."""
    with chip.as_default():
        exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*args)
    kernels = [base64.b64decode(body) for body in _KERNEL_BODY.findall(exported.mlir_module())]
    if not kernels:
        raise ValueError("the exported function holds no Pallas kernel")
    return kernels


def _downgrade_module(kernel: bytes) -> str:
    """Return the text of the module `kernel`, in the version that jaxlib 0.8.1 reads."""
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(kernel)
        for options in (
            "serialize=false",
            f"serialize=true target-version={_SERIALIZATION_VERSION}",
        ):
            PassManager.parse(f"builtin.module(mosaic-serde{{{options}}})").run(module.operation)
        text = str(module.operation.get_asm(print_generic_op_form=True))
    # The old parser rejects downgraded waits, and they have no layout to check.
    return "\n".join(line for line in text.splitlines() if "tpu.wait_dma" not in line)


def run_layout_passes(kernel: bytes, chip: Chip) -> CheckResult:
    """Run the layout passes on the serialised module `kernel`, in a subprocess."""
    chip_arguments = (str(chip.info.generation), str(chip.info.mxu_column_size))
    try:
        process = subprocess.run(
            [MOSAIC_PYTHON, _LAYOUT_PASSES, *chip_arguments],
            input=_downgrade_module(kernel),
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        message = f"timed out after {_TIMEOUT_SECONDS} s, which suggests a very large relayout"
        return CheckResult(message, Counter())
    if process.returncode:
        message = process.stderr.strip() or f"crashed with status {process.returncode}"
        return CheckResult(message, Counter())
    operations: Counter[str] = Counter()
    for line in process.stdout.splitlines():
        match = _OPERATION.search(line) if "vector<" in line else None
        if match and match[1] not in _FREE_OPERATIONS:
            operations[match[1]] += 1
    return CheckResult(None, operations)
