"""HSTU attention against its reference."""

import functools

import pytest
import torch
import torch.nn.functional as F

from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.hstu_attention import delta_hstu_mha, hstu_mha, main, reference
from tests.batches import (
    TINY,
    TRANSPOSED,
    check_against,
    make_constant_rows,
    make_ragged_rows,
    mark_slow_case,
    run_with_gradients,
)

LENGTHS = (6, 0, 9, 70, 21)
TARGETS = torch.tensor([2, 0, 0, 20, 3])


def make_batch(dtype=torch.float32, lengths=LENGTHS, head_dims=(48, 48, 128, 128)):
    rows = [
        make_ragged_rows(lengths, 2, head_dim, dtype, seed, pad_before=2, pad_after=3)
        for seed, head_dim in enumerate(head_dims)
    ]
    return [x for x, _ in rows[:3]], rows[0][1], rows[3][0]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        mark_slow_case(torch.float32, {"attn_scale": torch.tensor(0.5)}),
        mark_slow_case(torch.bfloat16, {"num_targets": TARGETS, "max_attn_len": 10}),
        (
            torch.float32,
            {
                "num_targets": TARGETS,
                "max_attn_len": 4,
                "contextual_seq_len": 3,
                "min_full_attn_seq_len": 5,
                "attn_scale": torch.linspace(0.1, 1, sum(LENGTHS) + 5),
            },
        ),
        mark_slow_case(
            torch.float32, {"causal": False, "num_targets": TARGETS, "max_attn_len": 18}
        ),
    ],
    ids=["plain", "targets and window", "everything", "not causal"],
)
@pytest.mark.one_case
@pytest.mark.slow_on("interpret")
def test_matches_the_reference(dtype, options, target):
    qkv, starts, grad_out = make_batch(dtype)
    functions = (functools.partial(function, 4, 0.8) for function in (reference, hstu_mha))
    compiled = {"target": target, "config": TRANSPOSED if "attn_scale" in options else TINY}
    check_against(*functions, qkv, starts, grad_out=grad_out, compiled=compiled, **options)


@pytest.mark.slow
def test_the_delta_form_gives_the_last_rows(target):
    lengths, delta = (6, 70, 21), 5
    (q, k, v), starts, grad_out = make_batch(lengths=lengths)
    options = {"num_targets": torch.tensor([2, 5, 0]), "max_attn_len": 8, "contextual_seq_len": 2}
    rows = (starts[1:, None] - torch.arange(delta, 0, -1)).flatten()
    expected = run_with_gradients(
        lambda *x: reference(4, 0.8, *x, **options)[rows],
        (q, k, v),
        starts,
        grad_out=grad_out[rows],
    )
    # Before the window of the second sequence's first query, at position 65.
    k[starts[1] : starts[1] + 57] = v[starts[1] : starts[1] + 57] = torch.nan
    function = functools.partial(delta_hstu_mha, 4, 0.8, **options, target=target, config=TINY)
    actual = run_with_gradients(function, (q[rows], k, v), starts, grad_out=grad_out[rows])
    torch.testing.assert_close(actual, (expected[0], expected[1][rows], *expected[2:]))


@pytest.mark.parametrize(("causal", "sums"), [(False, [15, 15, 7, 11]), (True, [1, 3, 7, 11])])
@pytest.mark.one_case
def test_targets_attend_to_the_history_and_themselves(causal, sums, target):
    q, k, v = (
        make_constant_rows([1] * 4),
        make_constant_rows([1 / 128] * 4),
        make_constant_rows([1, 2, 4, 8]),
    )
    out = hstu_mha(
        10, 1.0, q, k, v, make_offsets([4]), causal, num_targets=torch.tensor([2]), target=target
    )
    torch.testing.assert_close(out, make_constant_rows(sums) * F.silu(torch.tensor(1.0)) / 10)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_pr": 1.5}, ValueError, "`dropout_pr` must be a number in"),
        ({"num_targets": TARGETS[1:]}, ValueError, r"`num_targets` must have shape \[5\]"),
        ({"attn_scale": torch.ones(3)}, ValueError, "`attn_scale` must .* T = 111"),
        ({"max_attn_len": -1}, ValueError, "`max_attn_len` must be an int of at least 0"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_options_are_reported(options, error, message):
    qkv, starts, _ = make_batch()
    with pytest.raises(error, match=message):
        hstu_mha(70, 1.0, *qkv, starts, **options)


def test_delta_rows_must_divide_evenly():
    (q, k, v), starts, _ = make_batch()
    with pytest.raises(ValueError, match="`delta_q` has 7 rows, not a multiple of the 5"):
        delta_hstu_mha(70, 1.0, q[:7], k, v, starts)


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
