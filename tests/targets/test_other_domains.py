"""Naturally written kernels from twelve domains other than attention match plain torch."""

import helion
import helion.language as hl
import jax
import pytest
import torch

import helion_pallas as hp
from benchmarks.inputs.workloads.other_domains import WORKLOAD_FACTORIES

SMALL_BLOCKS = hp.Config(block_sizes=(16, 16), fetch_sizes=(32, 32))
QUICK_NAMES = {
    "apply_rotary",
    "cross_entropy",
    "quantize_groups",
    "pool_sequences",
    "score_max_sim",
}


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(None, id="default"),
        pytest.param(SMALL_BLOCKS, id="small_blocks", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "name",
    [
        x if x in QUICK_NAMES else pytest.param(x, marks=pytest.mark.slow)
        for x in WORKLOAD_FACTORIES
    ],
)
@pytest.mark.parametrize(
    "target",
    [
        "xla",
        pytest.param("interpret", marks=pytest.mark.slow),
        pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow]),
    ],
    indirect=["target"],
)
def test_a_kernel_matches_its_reference(name, config, target):
    workload = WORKLOAD_FACTORIES[name]()
    arguments = workload.make_small_tensors()
    result = hp.compile(workload.kernel, target, config)(*arguments)
    torch.testing.assert_close(result, workload.compute_reference(*arguments), rtol=1e-4, atol=1e-4)


@helion.kernel
def scale_by_row_sums(x, matrix):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        total = hl.zeros([t])
        for columns in hl.tile(matrix.size(1)):
            total = total + matrix[t, columns].sum(1)
        out[t, 0, :] = x[t, 0, :] * total[:, None]
    return out


def test_an_inner_loop_that_reads_only_a_matrix_compiles():
    x, matrix = (jax.ShapeDtypeStruct(s, "float32") for s in [(2048, 1, 128), (2048, 32_768)])
    counts = hp.count(hp.compile(scale_by_row_sums, "tpu:v6e"), x, matrix)
    kernel_bytes = counts.read_bytes + counts.written_bytes - counts.outside_bytes
    assert kernel_bytes == 4 * (2 * x.size + matrix.size)
