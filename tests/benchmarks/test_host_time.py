"""The host time benchmark runs, and a new batch compiles neither a program nor a Triton binary."""

import pytest

from benchmarks import host_time
from benchmarks.inputs.example_calls import CALLS
from tests.serving import clear_compiled_kernels  # noqa: F401


@pytest.mark.triton
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "bf16_paged_mqa_logits")) for x in CALLS],
)
def test_a_new_batch_compiles_nothing(name):
    assert host_time.measure_new_batches(CALLS[name])[1:] == (0, 0)


@pytest.mark.slow
def test_each_table_has_a_row_for_the_function(capfd):
    host_time.main(["--functions", "jagged_softmax"])
    assert capfd.readouterr().out.count("| `jagged_softmax` |") == len(host_time.TABLES)
