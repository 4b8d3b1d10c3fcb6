"""The private JAX names that the runtime uses. They have no public equivalent in JAX 0.12.

Those that only `perf` uses are in `perf.jax_internals`, which `import helion_pallas` does not load.
"""

from jax._src.config import _check_vma as check_vma
from jax._src.config import trace_context as get_trace_context
from jax._src.core import trace_state_clean as is_outside_traces
from jax._src.lib import _jax, xla_client

export_dlpack = _jax.buffer_to_dlpack_managed_tensor
"""The C++ export behind `Array.__dlpack__`, whose Python wrapper takes five times as long."""
CompileOptions = xla_client.CompileOptions
get_topology_for_devices = xla_client.get_topology_for_devices

__all__ = [
    "CompileOptions",
    "check_vma",
    "export_dlpack",
    "get_topology_for_devices",
    "get_trace_context",
    "is_outside_traces",
]
