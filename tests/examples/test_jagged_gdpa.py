"""Jagged GDPA against its reference, in the TPU interpreter and in pure JAX."""

import functools
import itertools
import random

import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.jagged_gdpa import ACTIVATIONS, jagged_gdpa, main, reference
from tests.batches import (
    TINY,
    TRANSPOSED,
    assert_accurate,
    make_constant_rows,
    make_ragged_rows,
    mark_slow_case,
    run_with_gradients,
    to_jax,
)

# Lengths that share a DMA, are zero on either side, stay resident in VMEM, and are streamed.
Q_LENGTHS = (3, 9, 0, 5, 36, 4, 33)
KV_LENGTHS = (5, 2, 6, 0, 20, 17, 50)


def check_gdpa(
    target,
    q_lengths,
    kv_lengths,
    heads=(2, 2),
    head_dims=(128, 128),
    dtype=torch.float32,
    poisoned=(),
    config=TINY,
    **options,
):
    """Compare the result and all gradients. Sequences in `poisoned` are NaN and must not spread."""
    q, q_offsets = make_ragged_rows(
        q_lengths, heads[0], head_dims[0], dtype, 1, pad_before=2, pad_after=3
    )
    k, kv_offsets = make_ragged_rows(
        kv_lengths, heads[1], head_dims[0], dtype, 2, pad_before=1, pad_after=5
    )
    v, _ = make_ragged_rows(kv_lengths, heads[1], head_dims[1], dtype, 3, pad_before=1, pad_after=5)
    grad_out, _ = make_ragged_rows(
        q_lengths, heads[0], head_dims[1], dtype, 4, pad_before=2, pad_after=3
    )
    if options.get("broadcast_q"):
        grad_out = grad_out.repeat(len(kv_lengths), 1, 1)
    clean_q, clean_kv = torch.ones(len(q), dtype=bool), torch.ones(len(k), dtype=bool)
    for b in poisoned:
        clean_q[q_offsets[b] : q_offsets[b + 1]] = clean_kv[kv_offsets[b] : kv_offsets[b + 1]] = (
            False
        )
        q[~clean_q] = grad_out[~clean_q] = k[~clean_kv] = v[~clean_kv] = torch.nan

    def run_function(function, dtype, **extra):
        inputs = [x.to(dtype) for x in (q, k, v)]
        all_results = run_with_gradients(
            function,
            inputs,
            q_offsets,
            kv_offsets,
            grad_out=grad_out,
            qk_scale=0.7,
            **options,
            **extra,
        )
        rows = (clean_q if poisoned else ..., clean_q, clean_kv, clean_kv)
        return [x[clean] for x, clean in zip(all_results, rows, strict=True)]

    actual = run_function(jagged_gdpa, dtype, config=config, target=target)
    for results in zip(
        actual, run_function(reference, torch.float64), run_function(reference, dtype), strict=True
    ):
        assert_accurate(*results)


DMA_MODES = {"interpret-eager", "interpret-on_wait"}


@pytest.mark.parametrize(("heads", "head_dim"), list(itertools.product((3, 1, 8), (48, 128, 256))))
@pytest.mark.slow_on("interpret-on_wait", "interpret-eager")
@pytest.mark.one_case
@pytest.mark.ci_only
def test_head_shapes(heads, head_dim, target_in_each_mode):
    activation = ACTIVATIONS[(heads + head_dim // 128) % 3]
    check_gdpa(
        target_in_each_mode,
        Q_LENGTHS,
        KV_LENGTHS,
        (heads, heads),
        (head_dim, head_dim),
        poisoned=[1, 5],
        config=TRANSPOSED if activation == "fast_gelu" else TINY,
        activation=activation,
    )


@pytest.mark.parametrize(
    ("heads", "head_dim"),
    [mark_slow_case(1, 128), mark_slow_case(3, 48), mark_slow_case(2, 256), (8, 128)],
)
@pytest.mark.one_case
@pytest.mark.ci_only
@pytest.mark.slow_on("interpret")
def test_bfloat16(heads, head_dim, target):
    check_gdpa(
        target,
        Q_LENGTHS,
        KV_LENGTHS,
        (heads, heads),
        (head_dim, head_dim),
        torch.bfloat16,
        [1, 5],
        TRANSPOSED if heads in (3, 8) else TINY,
        activation="fast_gelu",
    )


@pytest.mark.parametrize(
    "options",
    [
        {"heads": (4, 2), "activation": "gelu", "window_size": 2**40},
        {"heads": (3, 1), "head_dims": (48, 128), "window_size": 0},
        mark_slow_case({"window_size": 5, "activation": "fast_gelu"}),
    ],
    ids=str,
)
@pytest.mark.slow_on("interpret")
@pytest.mark.one_case
def test_options_match_the_reference(options, target):
    check_gdpa(target, Q_LENGTHS, KV_LENGTHS, poisoned=[1], **options)


@pytest.mark.parametrize(
    ("queries", "dtype"), [(5, torch.bfloat16), mark_slow_case(40, torch.float32)]
)
@pytest.mark.slow
def test_broadcast_q(queries, dtype, target):
    check_gdpa(
        target,
        [queries],
        KV_LENGTHS,
        (4, 2),
        dtype=dtype,
        broadcast_q=True,
        window_size=9,
        activation="gelu",
    )


@pytest.mark.slow
def test_default_config_uses_every_tile_size(target):
    lengths = (450, 64, 1100), (900, 129, 1030)
    check_gdpa(target, *lengths, dtype=torch.bfloat16, config=None, activation="gelu")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_on("interpret")
@pytest.mark.ci_only
def test_random_lengths(seed, target):
    """The total row count is fixed, so that every seed reuses one compiled program."""
    rng = random.Random(seed)

    def generate_lengths():
        cuts = sorted(rng.choice([rng.randrange(97), rng.randrange(0, 97, 16)]) for _ in range(6))
        return np.diff([0, *cuts, 96])

    check_gdpa(
        target,
        generate_lengths(),
        generate_lengths(),
        (1, 1),
        poisoned=rng.sample(range(7), 2),
        window_size=20,
    )


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths"), [((), ()), ((0, 0), (4, 1)), ((4, 1), (0, 0))], ids=str
)
@pytest.mark.parametrize("unused_rows", [0, 3])
@pytest.mark.slow_on("interpret")
@pytest.mark.one_case
def test_empty_queries_or_keys_give_zero_results_and_gradients(
    q_lengths, kv_lengths, unused_rows, target
):
    q, q_offsets = make_ragged_rows(q_lengths, 2, 48, pad_after=unused_rows)
    k, kv_offsets = make_ragged_rows(kv_lengths, 2, 48, pad_after=unused_rows)
    actual = run_with_gradients(
        jagged_gdpa, (q, k, k), q_offsets, kv_offsets, grad_out=q, target=target
    )
    for result, template in zip(actual, (q, q, k, k), strict=True):
        assert torch.equal(result, torch.zeros_like(template))


@pytest.mark.slow
def test_keys_beyond_every_window_may_be_nan(target):
    q, q_offsets = make_ragged_rows([6, 4], 2, 48)
    k, kv_offsets = make_ragged_rows([30, 5], 2, 48)
    run_function = functools.partial(
        run_with_gradients, jagged_gdpa, grad_out=q, window_size=2, target=target, config=TINY
    )
    expected = run_function((q, k, k), q_offsets, kv_offsets)
    k[8:30] = torch.nan
    torch.testing.assert_close(
        run_function((q, k, k), q_offsets, kv_offsets), expected, rtol=0, atol=0
    )


def test_the_scale_is_applied_after_the_activation():
    q = torch.full((1, 1, 8), -(8**-0.5))
    out = jagged_gdpa(
        q, -q, torch.ones_like(q), *[make_offsets([1])] * 2, qk_scale=3.0, activation="gelu"
    )
    torch.testing.assert_close(out, torch.full_like(q, 3 * -0.15865525))


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths", "values", "block", "expected"),
    [
        pytest.param(
            [1, 1], [3, 2], [1, 2, 3, 4, 5], 8, [6, 9], id="a tile reads into the next sequence"
        ),
        pytest.param(
            [13, 3], [13, 3], [1] * 16, 8, [13] * 13 + [3] * 3, id="the last tile leaves the array"
        ),
        pytest.param(
            [10, 3, 27],
            [10, 3, 27],
            [1] * 40,
            16,
            [10] * 10 + [3] * 3 + [27] * 27,
            id="a sequence starts between blocks",
        ),
    ],
)
@pytest.mark.slow_on(*DMA_MODES)
@pytest.mark.one_case
def test_tiles_that_cross_sequence_and_array_boundaries(
    q_lengths, kv_lengths, values, block, expected, target_in_each_mode
):
    """Every q . k is 1, so a row is the sum of its values. The interpreter checks each address."""

    rows = make_constant_rows
    config = hp.Config(block_sizes=(block, block), fetch_sizes=(2 * block, block))
    q, k = rows([1] * sum(q_lengths)), rows([1 / 128] * len(values))
    grad_out = rows([1 / 128] * len(q))
    arguments = (q, k, rows(values)), make_offsets(q_lengths), make_offsets(kv_lengths)
    actual = run_with_gradients(
        jagged_gdpa, *arguments, grad_out=grad_out, target=target_in_each_mode, config=config
    )
    assert torch.equal(actual[0], rows(expected))
    torch.testing.assert_close(actual, run_with_gradients(reference, *arguments, grad_out=grad_out))


@pytest.mark.jax
@pytest.mark.slow_on("interpret")
@pytest.mark.ci_only
def test_jax_grad_under_jit_matches_torch(target):
    q, q_offsets = make_ragged_rows(Q_LENGTHS, 2, 128)
    k, kv_offsets = make_ragged_rows(KV_LENGTHS, 1, 128, seed=1)
    options = {"qk_scale": 0.5, "activation": "gelu"}
    expected = run_with_gradients(
        reference, (q, k, -k), q_offsets, kv_offsets, grad_out=q, **options
    )

    def compute_loss(*arrays):
        out = jagged_gdpa(*arrays, **options, target=target, config=TINY)
        return (out * to_jax(q)).sum(), out

    gradient = jax.jit(jax.grad(compute_loss, argnums=(0, 1, 2), has_aux=True))
    gradients, out = gradient(*map(to_jax, (q, k, -k, q_offsets, kv_offsets)))
    for actual, expected_value in zip((out, *gradients), expected, strict=True):
        assert isinstance(actual, jax.Array)
        np.testing.assert_allclose(actual, expected_value, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    "invalid_offsets",
    [[0, 50, 9, 40], [-7, 3, 20, 99], [2**31 - 1, -(2**31), 2**31 - 1, 0], [90, 91, 92, 93]],
    ids=str,
)
@pytest.mark.jax
@pytest.mark.one_case
def test_traced_offsets_are_clamped(invalid_offsets, target):
    """The interpreter raises on any access outside an array."""
    x = to_jax(make_ragged_rows([40], 1, 128)[0])
    run_function = jax.jit(
        functools.partial(jagged_gdpa, window_size=3, target=target, config=TINY)
    )
    valid_offsets = np.array([0, 10, 13, 40], np.int32)
    for pair in (
        (np.int32(invalid_offsets), valid_offsets),
        (valid_offsets, np.int32(invalid_offsets)),
    ):
        assert np.isfinite(run_function(x, x, x, *pair)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(9, 4)}, r"`q` must have shape \[Tq, H, D\]"),
        ({"q": torch.zeros(9, 3, 8)}, "`q` has 3 heads, not a multiple of the 2 of `k`"),
        ({"k": torch.zeros(7, 2, 16)}, "`k` must .* D = 8, as in `q`"),
        ({"v": torch.zeros(6, 2, 8)}, "`v` must .* Tk = 7, as in `k`"),
        ({"v": torch.zeros(7, 2, 8).bfloat16()}, "`v` is bfloat16, but `q` is float32"),
        ({"q": torch.zeros(9, 4, 8).double()}, "`q` must be float32, bfloat16 or float16"),
        ({"q": jax.numpy.zeros((9, 4, 8))}, "`k` is a torch tensor but `q` is a JAX array"),
        ({"q_offsets": [0, 4, 9]}, "`q_offsets` must be a tensor or an array"),
        ({"q_offsets": torch.tensor([0.0, 4, 9])}, "`q_offsets` must be int32 or int64"),
        ({"q_offsets": torch.tensor([0, 9])}, r"`q_offsets` must have shape \[3\]"),
        ({"broadcast_q": True}, r"`q_offsets` must have shape \[2\]"),
        ({"q_offsets": torch.tensor([0, 5, 4])}, r"q_offsets\[2\] = 4 follows q_offsets\[1\] = 5"),
        ({"q_offsets": torch.tensor([-1, 4, 9])}, r"q_offsets\[0\] = -1 .* outside the 9 rows"),
        (
            {"q_offsets": torch.tensor([0, 4, 2**32 + 9])},
            r"q_offsets\[2\] = 4294967305 .* outside the 9 rows",
        ),
        ({"kv_offsets": torch.tensor([0, 3, 8])}, r"kv_offsets\[2\] = 8 .* the 7 rows of `k`"),
        ({"kv_offsets": torch.tensor([0, 3, 99]), "window_size": 0}, r"kv_offsets\[2\] = 99"),
        ({"activation": "softplus"}, "`activation` must be one of"),
        ({"window_size": -1}, "`window_size` must be an int of at least 0"),
        ({"qk_scale": "big"}, "`qk_scale` must be a number"),
        ({"target": "gpu"}, "target must be one of"),
        ({"target": "tpu"}, "found no TPU"),
        ({"target": "tpu:v5e"}, "no TPU is attached"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_input_is_reported(change, message):
    arguments = {
        "q": torch.zeros(9, 4, 8),
        "k": torch.zeros(7, 2, 8),
        "v": torch.zeros(7, 2, 8),
        "q_offsets": torch.tensor([0, 4, 9]),
        "kv_offsets": torch.tensor([0, 3, 7]),
    }
    with pytest.raises(ValueError, match=message):
        jagged_gdpa(**arguments | change)


@pytest.mark.slow
def test_script_checks_lowers_and_counts(capfd):
    main(["--target", "tpu:v5e", "--activation", "gelu"])
    printed = capfd.readouterr().out
    for expected in (
        "runs in the interpreter",
        "matches the reference",
        "Lowered for TPU v5e",
        "1.00x the compulsory",
    ):
        assert expected in printed


def test_script_prints_the_source(capfd):
    main(["--source"])
    assert "def gdpa_forward_kernel(" in capfd.readouterr().out
