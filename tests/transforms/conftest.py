from pathlib import Path

import pytest

from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.printer import format_ir
from helion_pallas.ir.verify import verify_kernel

GOLDEN_DIRECTORY = Path(__file__).with_name("goldens")


def verify_kernels(item):
    """Verify `item`, which is a kernel, or each kernel that it launches if it is a program."""
    if isinstance(item, Program):
        for launch in find_nodes(Launch, item.results):
            verify_kernel(launch.kernel)
    else:
        verify_kernel(item)


@pytest.fixture
def assert_rewrite(request, assert_golden):
    """Return a function that compares two versions of the IR with the test's golden file."""

    def compare_with_golden(before, after):
        verify_kernels(before)
        verify_kernels(after)
        assert format_ir(after) != format_ir(before), "the transform changed nothing"
        path = GOLDEN_DIRECTORY / f"{request.node.name.removeprefix('test_')}.txt"
        assert_golden(path, f"# Before\n{format_ir(before)}\n# After\n{format_ir(after)}")

    return compare_with_golden
