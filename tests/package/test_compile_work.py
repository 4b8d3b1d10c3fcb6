"""The compiler's work grows linearly with the kernel. Calls are counted, since time is noisy."""

import sys
from pathlib import Path

import pytest

import helion_pallas as hp
from benchmarks.inputs.synthetic_kernels import ARGUMENTS, BODIES, generate_kernel

PACKAGE = str(Path(hp.__file__).parent)
TARGETS = "xla", "tpu:v6e", "triton"


def count_calls(function, *arguments):
    """Count the calls and resumptions of this package's functions. Helion's are excluded."""
    monitoring, count = sys.monitoring, 0
    tool, events = monitoring.PROFILER_ID, monitoring.events

    def record_call(code, offset):
        nonlocal count
        if not code.co_filename.startswith(PACKAGE):
            return monitoring.DISABLE
        count += 1
        return None

    monitoring.use_tool_id(tool, "calls")
    try:
        for event in (events.PY_START, events.PY_RESUME):
            monitoring.register_callback(tool, event, record_call)
        monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
        function(*arguments)
    finally:
        monitoring.free_tool_id(tool)
    return count


@pytest.mark.parametrize("shape", BODIES)
@pytest.mark.ci_only
@pytest.mark.one_case
def test_call_count_is_linear_in_kernel_size(shape, tmp_path):
    def count_compile_calls(size):
        kernel = generate_kernel(shape, size, tmp_path)
        return [count_calls(hp.compile(kernel, target).source, *ARGUMENTS) for target in TARGETS]

    count_compile_calls(4)  # Imports, and fills the caches.
    # Sizes start at 4, since a kernel with at most three inner loops gets a different schedule.
    for target, small, middle, large in zip(
        TARGETS, *map(count_compile_calls, (4, 7, 10)), strict=True
    ):
        assert large - middle <= 1.02 * (middle - small), (target, small, middle, large)
