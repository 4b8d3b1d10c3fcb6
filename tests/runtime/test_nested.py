"""Torch's jagged nested tensors, in place of rows and their offsets."""

import helion
import helion.language as hl
import pytest
import torch
from torch.nested import nested_tensor, nested_tensor_from_jagged

import helion_pallas as hp
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from tests.calls import CALLS, OFFSETS, compute_cubic_loss, to_tuple
from tests.serving import clear_compiled_kernels, make_int32, make_normal  # noqa: F401

# For each call: which of its floats are nested, and which of its tables they replace.
JAGGED = {
    "gdpa": (range(3), 0),
    "varlen": (range(3), 0),
    "hstu": (range(3), 0),
    "delta_hstu": ([1, 2], 0),
    "paged": (range(3), 2),
    "extend": (range(3), 0),
    "sum": ([0], 0),
    "softmax": ([0], 0),
    "layer_norm": ([0], 0),
    "dense_matmul": ([0], 0),
    "recovered": ([0], 1),
}


@helion.kernel
def double_rows(x, y, offsets):
    rows, others = torch.zeros_like(x), torch.zeros_like(y)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows[t, :, :] = 2 * x[t, :, :]
    return rows, others, (offsets[1:] - offsets[:-1]).float()


def get_outputs(name, is_nested, compiled=False):
    call, (positions, table) = CALLS[name], JAGGED[name]
    leaves, tables = (
        [x.requires_grad_(call.has_gradients) for x in call.make_floats()],
        [*call.tables],
    )
    floats = [*leaves]
    if is_nested:
        for i in positions:
            floats[i] = nested_tensor_from_jagged(floats[i], call.tables[table])
        tables[table] = None
    run = call.bind_target("xla")
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    out, *rest = to_tuple(run(*floats, *tables))
    if floats[0].is_nested and name != "sum":
        assert out.size(1) == floats[0].size(1)  # The same symbol, so the two can be added.
        out = out.values()
    return (
        out,
        rest,
        call.has_gradients and torch.autograd.grad(compute_cubic_loss((out, *rest)), leaves),
    )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "varlen" else pytest.mark.slow) for x in JAGGED]
)
@pytest.mark.slow
def test_nested_equals_flat(name, compiled):
    torch.compiler.reset()
    torch.testing.assert_close(
        get_outputs(name, True, compiled), get_outputs(name, False), rtol=0, atol=0
    )


def test_only_results_with_the_rows_of_a_nested_argument_are_nested():
    """There are as many tokens as sequences, and `y` has as many rows."""
    x = nested_tensor([make_normal(n, 2, 32, seed=n) for n in (2, 0, 1)], layout=torch.jagged)
    rows, others, lengths = hp.compile(double_rows)(x, x.values(), x.offsets())
    assert rows.shape == x.shape and not others.is_nested and lengths.tolist() == [2, 0, 1]
    torch.testing.assert_close(rows.values(), 2 * x.values())
    y = nested_tensor_from_jagged(x.values(), make_int32([0, 3]))
    assert hp.compile(double_rows)(x, y, x.offsets())[1].shape == y.shape


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_unusable_nested_tensors_are_reported():
    rows = make_normal(21, 2, 32, seed=0)
    x = nested_tensor_from_jagged(rows, OFFSETS)
    for invalid, message in [
        (x.transpose(1, 2), "transpose it"),
        (nested_tensor_from_jagged(rows, OFFSETS, make_int32([1, 1, 1])), "has gaps"),
        (nested_tensor([rows[:2], rows[:3]]), "layout=torch.jagged"),
    ]:
        with pytest.raises(ValueError, match=f"`k` .*{message}"):
            jagged_gdpa(x, invalid, x)
        with pytest.raises(ValueError, match=f"`y` .*{message}"):
            hp.compile(double_rows)(rows, invalid, OFFSETS)
    with pytest.raises(ValueError, match=r"`v.offsets\(\)` differs from `k.offsets\(\)`"):
        jagged_gdpa(x, x, nested_tensor_from_jagged(rows, make_int32([0, 6, 9, 21])))
    with pytest.raises(ValueError, match="`kv_offsets` is needed"):
        jagged_gdpa(x, rows, rows)
