"""Exact counts of the pipelined schedule's memory traffic and FLOPs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import helion_pallas as hp
from benchmarks.gdpa_counts import count_gdpa
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from helion_pallas.chips import CHIPS
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.jagged_gdpa import compute_min_cost, gdpa_forward, jagged_gdpa
from helion_pallas.perf import check_hardware_rules

ROW_BYTES = 8 * 128 * 2
TABLE_DMAS = 3  # Two arrays of offsets, and the scale.


def make_batch(q_lengths, kv_lengths):
    return make_abstract_arguments(
        make_offsets(q_lengths).numpy(), make_offsets(kv_lengths).numpy()
    )


def count_gdpa_call(arguments, **options):
    return hp.count(functools.partial(jagged_gdpa, target="tpu:v6e", **options), *arguments)


def count_rows_read(counts):
    return (counts.read_bytes - counts.table_bytes) / ROW_BYTES


@pytest.mark.parametrize("mix", make_length_mixes())
@pytest.mark.parametrize("seed", [0, 1])
def test_default_config_is_near_the_roofline_bound(mix, seed):
    arguments = make_abstract_arguments(*make_length_mixes(seed)[mix])
    min_cost = compute_min_cost(arguments[0], *arguments[3:])
    counts = count_gdpa("forward", arguments, "v6e")
    assert counts.hbm_bytes - counts.table_bytes == min_cost.bytes
    assert counts.seconds <= 1.2 * min_cost.compute_roofline_seconds("v6e")
    assert counts.outside_bytes == 0


@pytest.mark.ci_only
def test_backward_moves_each_row_once_for_each_kernel():
    counts = count_gdpa("backward", make_batch([100, 3000], [2000, 7]), "v6e")
    # With no activation, dq needs no q. Both kernels read grad_out, k and v.
    assert count_rows_read(counts) == 3 * 3100 + 4 * 2007
    assert (counts.written_bytes, counts.outside_bytes, counts.kernels) == (
        (3100 + 2 * 2007) * ROW_BYTES,
        0,
        2,
    )


def test_short_sequences_share_their_dmas():
    assert count_gdpa_call(make_batch([10] * 204, [10] * 204)).dmas == TABLE_DMAS + 2 * 4


def test_keys_of_a_sequence_without_queries_are_not_read():
    assert count_rows_read(count_gdpa_call(make_batch([10, 0, 10], [20, 500, 30]))) == 20 + 2 * 50


@pytest.mark.parametrize(
    ("resident", "key_rows"), [(4096, 4000), (3072, 4000 + 2 * (1024 + 928)), (1024, 3 * 4000)]
)
def test_only_keys_evicted_from_vmem_are_read_again(resident, key_rows):
    counts = count_gdpa_call(make_batch([3000], [4000]), config=hp.Config(resident_rows=resident))
    assert count_rows_read(counts) == 3000 + 2 * key_rows


@pytest.mark.parametrize(("transpose", "rows"), [(False, 256 + 64), (True, 256 + 128)])
def test_tails_use_small_tiles(transpose, rows):
    counts = count_gdpa_call(
        make_batch([256 + 30], [512 + 129]), config=hp.Config(transpose=transpose)
    )
    assert counts.issued_flops == 4 * 8 * 128 * rows * (512 + 256)


def test_only_rows_outside_every_sequence_are_filled():
    q, k, v, _, kv_offsets = make_batch([1000], [10, 10])
    counts = count_gdpa_call([q, k, v, np.array([100, 400, 700], np.int32), kv_offsets])
    assert (counts.written_bytes, counts.outside_bytes) == (1000 * ROW_BYTES, 0)


@pytest.mark.parametrize(
    ("lengths", "chip"),
    [(np.random.default_rng(0).integers(0, 300, 20_000), "v6e"), ([200_000], "7x")],
    ids=["many", "long"],
)
@pytest.mark.slow
def test_large_batches_export_and_fit(lengths, chip):
    arguments = make_batch(lengths, lengths)

    def run_forward_and_backward(q, k, v, *starts):
        forward = functools.partial(jagged_gdpa, activation="gelu", target=f"tpu:{chip}")
        out, pull_back = jax.vjp(lambda *qkv: forward(*qkv, *starts), q, k, v)
        return pull_back(out)

    module = jax.export.export(jax.jit(run_forward_and_backward), platforms=["tpu"])(
        *arguments
    ).mlir_module()
    assert module.count("@tpu_custom_call") == 3
    assert check_hardware_rules(run_forward_and_backward, *arguments, chip=chip) == []
    counts = hp.count(run_forward_and_backward, *arguments, chip=chip)
    assert counts.written_bytes == 4 * sum(lengths) * ROW_BYTES
    assert counts.vmem_bytes < CHIPS[chip].info.vmem_capacity_bytes
    assert counts.smem_bytes < CHIPS[chip].info.smem_capacity_bytes


@pytest.mark.parametrize("chip", ["v6e", "7x"])
@pytest.mark.parametrize(("heads", "head_dim"), [(128, 128), (32, 512), (5, 200)])
@pytest.mark.one_case
@pytest.mark.ci_only
def test_default_config_fits_wide_rows(heads, head_dim, chip):
    x = jax.ShapeDtypeStruct((9000, heads, head_dim), jnp.float32)
    starts = make_offsets([10, 8990]).numpy()
    run = functools.partial(jagged_gdpa, target=f"tpu:{chip}")
    assert check_hardware_rules(run, x, x, x, starts, starts, chip=chip) == []


def test_heads_share_their_masks_and_gelu_scales_after_the_matmul():
    text = hp.compile(gdpa_forward, "tpu:v6e").source(
        *make_batch([900], [900]), 1.0, "gelu", 50, False
    )
    shared, each_head = (
        text.split("def run_partial_tile(")[1].split("\n    def ")[0].split("@pl.loop")
    )
    assert ".make_positions(" in shared
    assert ".make_positions(" not in each_head
    assert each_head.count("jnp.where(") == 2  # One for the weights, and one for the values.
    assert re.search(r"matmul\(.*\) \* 0\.5|product \* 0\.5", each_head)


def generate_source(arguments, config=None):
    return hp.compile(gdpa_forward, "tpu:v6e", config).source(*arguments, 1.0, "raw", None, False)


def test_a_config_that_exceeds_vmem_is_rejected_with_byte_counts():
    with pytest.raises(
        hp.CompileError, match=r"needs \d+\.\d MiB of VMEM, and v6e has 128.0 MiB: .* q 48.5"
    ):
        generate_source(make_batch([50_000], [50_000]), hp.Config(fetch_sizes=(8192, 8192)))


def test_offsets_that_exceed_smem_are_rejected_with_byte_counts():
    with pytest.raises(hp.CompileError, match=r"1,600,012 bytes of SMEM.* q_offsets 800,004"):
        generate_source(make_batch([1] * 200_000, [1] * 200_000))


@pytest.mark.parametrize(
    "config",
    [hp.Config(block_sizes=(8, 128)), hp.Config(block_sizes=(64, 128), fetch_sizes=(96, 128))],
)
def test_misaligned_sizes_are_rejected(config):
    with pytest.raises(hp.CompileError, match="`tq` has block size"):
        generate_source(make_batch([100], [100]), config)


@pytest.mark.parametrize(
    "fields",
    [
        {"block_sizes": 64},
        {"block_sizes": (64,)},
        {"fetch_sizes": (0, 8)},
        {"block_sizes": (12, 8)},
        {"resident_rows": 0},
        {"matmul_precision": "tf32"},
    ],
    ids=str,
)
def test_a_malformed_config_names_its_field(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        hp.Config(**fields)


@pytest.mark.parametrize(
    ("heads", "head_dim", "dtype", "strided"),
    [
        (8, 128, "bfloat16", True),
        (2, 256, "bfloat16", True),
        (1, 128, "float32", True),
        (1, 128, "bfloat16", False),
        (6, 128, "float32", False),
        (8, 64, "float32", False),
    ],
)
def test_heads_are_separated_by_strided_loads_where_rows_are_unpadded(
    heads, head_dim, dtype, strided
):
    x, starts = jax.ShapeDtypeStruct((100, heads, head_dim), dtype), make_offsets([100])
    assert generate_source([x, x, x, starts, starts]).count(f"strided={strided}") == 4
