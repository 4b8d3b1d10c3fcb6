"""The hand-written baselines and the workloads' Helion kernels match the plain torch references."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax._src.pallas.mosaic.interpret.interpret_pallas_call import remove_memory_space_p
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from benchmarks.baselines import chunked_scan, grouped_matmul, jagged_hstu, splash
from benchmarks.baselines.block_sparse_attention import run_moba
from benchmarks.inputs.training_kernels import KERNELS
from benchmarks.inputs.workloads import block_sparse_attention as sparse_workload
from benchmarks.inputs.workloads import chunked_scan as scan_workload
from benchmarks.inputs.workloads import grouped_matmul as gmm_workload
from helion_pallas.chips import get_chip
from helion_pallas.examples import block_sparse_attention as sparse
from helion_pallas.examples import gated_delta_rule
from helion_pallas.examples.harness import make_offsets
from tests.batches import make_ragged_rows, run_with_gradients, to_jax

# Tolerances are relative to the largest expected value. Bfloat16 has 8 significant bits.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-5, 2**-6
GROUP_SIZES = [70, 0, 3, 183]


def make_random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run_interpreted(function, *tensors, **options):
    """Run `function` in the Pallas interpreter, on and to torch tensors."""

    # The interpreter drops an operand's HBM constraint, but has no such rule for SMEM.
    def drop_memory_space(x):
        return jax.core.ShapedArray(x.shape, x.dtype), frozenset()

    with (
        mock.patch.object(remove_memory_space_p, "abstract_eval", drop_memory_space),
        pltpu.force_tpu_interpret_mode(),
        get_chip("v6e").as_default(),
    ):
        results = jax.jit(functools.partial(function, **options))(*map(to_jax, tensors))
    return jax.tree.map(lambda x: torch.tensor(np.asarray(x, np.float32)), results)


def assert_matches(actual, expected, tolerance=FLOAT32_TOLERANCE):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=tolerance * float(y.abs().max()))


def make_grouped_matmul_case(name):
    """Return the two operands of gmm or tgmm, and the expected result."""
    x = make_random(256, 256)
    y = make_random(*((4, 256) if name == "gmm" else (256,)), 256, seed=1)
    reference = getattr(gmm_workload, f"compute_{name}_reference")
    return x, y, reference(x, y, make_offsets(GROUP_SIZES))


def make_scan_arguments():
    """Return q, k, v, log_decay, initial_state and offsets for 2 sequences of 128 and 2 heads."""
    q, k, v = make_random(3, 256, 2, 128)
    log_decay = -torch.sigmoid(make_random(256, 2, seed=1) - 3)
    state = make_random(2, 2, 128, 128, seed=2)
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    return q, k, v, log_decay, state, make_offsets([128, 128])


def compute_delta_rule_reference(q, k, v, log_decay, state, offsets, beta):
    batches = (x[None] for x in (q, k, v, log_decay, beta))
    out, final_state = gated_delta_rule.reference(*batches, 1.0, state, cu_seqlens=offsets)
    return out[0], final_state


def make_block_sparse_arguments():
    selected = torch.from_numpy(sparse.select_blocks(512, heads=2, top_k=3))
    return *make_random(3, 512, 2, 128), selected, sparse_workload.SCALE


@pytest.mark.parametrize("name", ["gmm", "tgmm"])
@pytest.mark.slow
def test_megablox_matches_the_reference(name):
    x, y, expected = make_grouped_matmul_case(name)
    function = getattr(grouped_matmul, f"run_megablox_{name}")
    group_sizes = torch.tensor(GROUP_SIZES).int()
    assert_matches(run_interpreted(function, x, y, group_sizes, tiling=(128, 128, 128)), expected)


@pytest.mark.parametrize("name", ["gmm", "tgmm"])
def test_gmm_v2_has_the_shape_and_flops_of_the_reference(name):
    """Its values are not compared, since the interpreter cannot run a DMA on a reshaped ref."""
    x, y, expected = make_grouped_matmul_case(name)
    tile_info = grouped_matmul.make_tile_sizes(tile_m=128, tile_k=256, tile_n=128, bucket_base=64)
    run = functools.partial(getattr(grouped_matmul, f"run_{name}_v2"), tile_info=tile_info)
    arguments = to_jax(x), to_jax(y), np.array([64, 0, 128, 64], np.int32)
    with get_chip("v6e").as_default():
        assert jax.eval_shape(run, *arguments).shape == expected.shape
    assert hp.count(run, *arguments).flops == 2 * 256**3


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.slow
def test_jagged_hstu_matches_the_reference(direction):
    rows = [make_ragged_rows([5, 0, 140], 2, 128, torch.bfloat16, seed) for seed in range(4)]
    (q, k, v, grad_out), offsets = (x for x, _ in rows), rows[0][1].int()
    q = 8 * q  # The scores then span the nonlinear range of SiLU.
    out, *gradients = run_with_gradients(
        KERNELS["hstu"].reference,
        [x.float() for x in (q, k, v)],
        offsets,
        offsets,
        grad_out=grad_out.float(),
    )
    options = {"max_seq_len": 140, "block_q": 128, "block_k": 128}
    if direction == "forward":
        actual = run_interpreted(jagged_hstu.run_forward, q, k, v, offsets, **options)
    else:
        actual = run_interpreted(jagged_hstu.run_backward, grad_out, q, k, v, offsets, **options)
    assert_matches(actual, out if direction == "forward" else gradients, BFLOAT16_TOLERANCE)


@pytest.mark.slow
def test_splash_matches_the_reference():
    q, k, v = make_random(3, 256, 2, 128)
    offsets = make_offsets([256])
    attend = splash.build_attention(256, True, splash.BlockConfig(128, 128, 128))
    actual = run_interpreted(attend, q[None], k[None], v[None])
    assert_matches(actual[0], KERNELS["varlen"].reference(q, k, v, offsets, offsets))


@pytest.mark.slow
def test_ssd_scan_matches_the_reference():
    *rows, state, offsets = arguments = make_scan_arguments()
    chunks = (x.unflatten(0, (4, 64)).transpose(1, 2) for x in rows)
    out, final_state = run_interpreted(chunked_scan.run_ssd_scan, *chunks, state.mT, offsets // 64)
    actual = out.transpose(1, 2).flatten(0, 1), final_state.mT
    assert_matches(actual, scan_workload.compute_reference(*arguments))


@pytest.mark.slow
def test_gdn2_matches_the_reference():
    q, k, v, log_decay, state, _ = arguments = make_scan_arguments()
    beta = torch.sigmoid(make_random(256, 2, seed=3))
    gates = (x[..., None].expand_as(q) for x in (log_decay, beta))
    batches = (x.unflatten(0, (2, 128)) for x in (q, k, v, *gates))
    out, final_state = run_interpreted(chunked_scan.run_gdn2, *batches, state, chunk_size=64)
    expected = compute_delta_rule_reference(*arguments, beta)
    assert_matches((out.flatten(0, 1), final_state), expected)


@pytest.mark.slow
def test_kda_matches_the_reference():
    q, k, v, log_decay, state, _ = arguments = make_scan_arguments()
    beta = torch.sigmoid(make_random(256, 2, seed=3))
    gate = torch.logit(-log_decay)[..., None].expand_as(q)
    segment_ids = 1 + torch.arange(256, dtype=torch.int32)[None] // 128
    batches = (x[None].bfloat16() for x in (q, k, v, gate, beta))
    out, final_state = run_interpreted(chunked_scan.run_kda, *batches, state, segment_ids, heads=2)
    expected = compute_delta_rule_reference(*arguments, beta)
    assert_matches((out[0], final_state), expected, BFLOAT16_TOLERANCE)


@pytest.mark.slow
def test_moba_matches_the_reference():
    *rows, selected, _ = arguments = make_block_sparse_arguments()
    out = run_interpreted(run_moba, *(x.transpose(0, 1)[None] for x in rows), selected)
    assert_matches(out[0].transpose(0, 1), sparse.reference(*arguments))


@pytest.mark.parametrize("name", ["gmm", "tgmm"])
def test_our_grouped_matmul_matches_the_reference(name):
    x, y, expected = make_grouped_matmul_case(name)
    function = hp.compile(gmm_workload.KERNELS[name], target="xla")
    assert_matches(function(x, y, make_offsets(GROUP_SIZES)), expected)


@pytest.mark.slow
def test_our_ssd_scan_matches_the_reference():
    arguments = make_scan_arguments()
    actual = hp.compile(scan_workload.ssd_scan, target="xla")(*arguments)
    assert_matches(actual, scan_workload.compute_reference(*arguments))


@pytest.mark.slow
def test_our_block_sparse_attention_matches_the_reference():
    arguments = make_block_sparse_arguments()
    actual = hp.compile(sparse.block_sparse_kernel, target="xla")(*arguments)
    assert_matches(actual, sparse.reference(*arguments))
