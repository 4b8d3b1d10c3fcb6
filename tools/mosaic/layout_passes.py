"""Run Mosaic's layout passes on the module given on stdin, and print the result.

This script runs under jaxlib 0.8.1, the last release that ships the passes.
Usage: layout_passes.py GENERATION MXU_WIDTH
"""

import sys

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu


def build_pass_pipeline(generation: str, mxu_width: str) -> list[str]:
    hardware = f"hardware-generation={generation} sublane-count=8 lane-count=128"
    mxu = (
        f"mxu-contracting-size={mxu_width} mxu-noncontracting-size={mxu_width} "
        "max-sublanes-in-scratch=72"
    )

    def format_function_pass(name: str, options: str = "") -> str:
        return f"func.func({name}{{{hardware} {options}}})"

    cleanup_passes = ["canonicalize", "cse"]
    return [
        "mosaic-serde{serialize=false}",
        format_function_pass("tpu-infer-memref-layout"),
        *cleanup_passes,
        format_function_pass("pre-canonicalization-optimization"),
        format_function_pass("tpu-canonicalize-mosaic"),
        *cleanup_passes,
        format_function_pass("tpu-infer-vector-layout"),
        format_function_pass("tpu-relayout-insertion"),
        format_function_pass("tpu-apply-vector-layout", mxu),
        *cleanup_passes,
    ]


def main() -> None:
    dialects = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(dialects)  # Importing JAX for this would triple the start-up.
    with ir.Context() as context:
        context.enable_multithreading(False)
        context.append_dialect_registry(dialects)
        context.load_all_available_dialects()
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(sys.stdin.read())
            for pass_name in build_pass_pipeline(*sys.argv[1:]):
                PassManager.parse(f"builtin.module({pass_name})").run(module.operation)
        except ir.MLIRError as rejection:
            sys.exit(str(rejection))
        print(module.operation.get_asm(print_generic_op_form=True, large_elements_limit=8))


if __name__ == "__main__":
    main()
