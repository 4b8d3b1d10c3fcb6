"""Translate a Helion kernel to IR. No other package imports Helion's internals."""

from helion_pallas.frontend.abstract_eval import infer_output_shapes
from helion_pallas.frontend.binding import can_lift_closure
from helion_pallas.frontend.captures import CapturedArrayError, captured_arrays
from helion_pallas.frontend.host import flatten_results, trace_kernel
from helion_pallas.frontend.host_trace import HostTrace, trace_host_code
from helion_pallas.frontend.isolation import treat_kernels_as_constants, use_tracing_context
from helion_pallas.frontend.source import ArraySpec, KernelSource, ScalarSpec
from helion_pallas.frontend.symbols import SYMBOLIC_SCALARS

__all__ = [
    "SYMBOLIC_SCALARS",
    "ArraySpec",
    "CapturedArrayError",
    "HostTrace",
    "KernelSource",
    "ScalarSpec",
    "can_lift_closure",
    "captured_arrays",
    "flatten_results",
    "infer_output_shapes",
    "trace_host_code",
    "trace_kernel",
    "treat_kernels_as_constants",
    "use_tracing_context",
]
