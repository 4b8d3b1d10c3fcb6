"""`import helion_pallas` does not load `perf`, which depends on private JAX names."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
import helion_pallas as hp

assert "helion_pallas.perf" not in sys.modules
assert hp.count is sys.modules["helion_pallas.perf"].count
"""


@pytest.mark.slow
def test_perf_is_imported_on_first_use():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
