"""The supported language, one construct at a time, against plain torch."""

import helion
import helion.language as hl
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from tests import kernels
from tests.batches import TINY, TRANSPOSED, assert_accurate, make_ragged_rows, mark_slow_case

LENGTHS = (3, 0, 40, 9)


@pytest.mark.parametrize("kernel", kernels.ATTENTION, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    ("heads", "dtype"), [mark_slow_case(1, torch.float32), (3, torch.float32), (2, torch.bfloat16)]
)
@pytest.mark.one_case
def test_attention_forms(kernel, heads, dtype, target):
    q, q_offsets = make_ragged_rows(LENGTHS, heads, 128, dtype, pad_before=1, pad_after=2)
    k, kv_offsets = make_ragged_rows((5, 4, 37, 0), heads, 128, dtype, seed=1, pad_after=2)
    arguments, rest = (q, k, k.flip(2)), (q_offsets, kv_offsets, 0.25)
    reference = kernels.ATTENTION[kernel]
    exact = reference(*(x.double() for x in arguments), *rest)
    assert_accurate(
        hp.compile(kernel, target, TRANSPOSED if heads == 3 else TINY)(*arguments, *rest),
        exact,
        reference(*arguments, *rest),
    )


@helion.kernel
def map_rows(x, offsets, function):
    out = torch.zeros_like(x)
    for b, h in hl.grid([offsets.size(0) - 1, x.size(1)]):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, h, :] = function(x[t, h, :])
    return out


ROW_FUNCTIONS = {
    "arithmetic": lambda x: (
        (1 - x) / (2 + x * x) - (-x) ** 3 + torch.add(x, x, alpha=2) - (x - (1 - x))
    ),
    "swapped operands": lambda x: (x * x - x) * (x - x * x),
    "transcendental": lambda x: (
        x.exp() + x.exp2() + x.abs().log1p() + (x * x + 1).log() + x.sin() * x.cos()
    ),
    "roots": lambda x: (
        (x * x + 1).rsqrt() + x.abs().sqrt() + (x * x + 1) ** 1.5 + (x * x + 1).reciprocal()
    ),
    "activations": lambda x: F.silu(x) + F.relu(x) + F.gelu(x) + x.sigmoid() + x.tanh() + x.erf(),
    "rounding": lambda x: (x * 4).floor() + (x * 4).ceil() + x.sign() + x.bfloat16().float(),
    "selection": lambda x: torch.where((x > 0.1) & ~(x >= 0.3) | (x < -0.2), x, -1.0).clamp(
        -0.5, 0.2
    ),
    "masks": lambda x: x.masked_fill(torch.logical_and(x != 0, x <= 0.1), 2) + (x > 0) * x,
    "integers": lambda x: (((x * 40).to(torch.int32) // 3) % 4).float(),
    "reductions": lambda x: (
        x.sum(1)[:, None] + x.amax(-1, keepdim=True) - x.amin(1).unsqueeze(1) + x
    ),
    "normalising": lambda x: (x - x.mean(-1, keepdim=True)) * (x > 0).sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.slow_on("interpret")
def test_operations(name, target):
    x, offsets = make_ragged_rows(LENGTHS, 2, 48)
    out = hp.compile(map_rows, target, config=TINY)(x, offsets, ROW_FUNCTIONS[name])
    torch.testing.assert_close(out, ROW_FUNCTIONS[name](x.view(-1, 48)).view_as(x))


def test_a_callable_is_compiled_with_its_closure_values(target):
    x, offsets = make_ragged_rows([5], 1, 48)
    for factor in (2.0, 3.0):
        out = hp.compile(map_rows, target)(x, offsets, (lambda c: lambda rows: rows * c)(factor))
        torch.testing.assert_close(out, x * factor)


def test_scalars_positions_and_branches(target):
    @helion.kernel
    def kernel(x, offsets, gains, bias: float, threshold: int):
        out = torch.empty_like(x)
        for b, h in hl.grid([offsets.size(0) - 1, x.size(1)]):
            for t in hl.tile(offsets[b], offsets[b + 1]):
                y = x[t, h, :] * gains[b, h] + bias * 2
                if b > threshold:
                    y = -y
                elif offsets[b] > 0:
                    y = y + hl.arange(x.size(2))[None, :]
                out[t, h, :] = y + (t.index - offsets[b])[:, None]
        return out

    x, offsets = make_ragged_rows(LENGTHS, 2, 48)
    gains = torch.arange(8.0).view(4, 2).bfloat16()

    def compute_expected(b, rows, _):
        y = x[rows] * gains[b, :, None] + 1.0
        y = -y if b > 2 else y + torch.arange(48) * (b > 0)
        return y + torch.arange(len(y))[:, None, None]

    out = hp.compile(kernel, target, config=TINY)(x, offsets, gains, 0.5, 2)
    torch.testing.assert_close(
        out, kernels.map_sequences(compute_expected, x.clone(), offsets, offsets)
    )


def test_host_code_may_reassign_a_number(target):
    @helion.kernel
    def kernel(x, scale: float, count: int):
        original = count
        count = hl.specialize(count + 1)
        scale = scale * 2
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t, :, :] = x[t, :, :] * scale + count * 10 + original
        return out

    x, _ = make_ragged_rows([5], 1, 48)
    torch.testing.assert_close(hp.compile(kernel, target)(x, 1.5, 2), x * 3 + 32)


def test_host_code_views_and_two_loops(target):
    @helion.kernel
    def kernel(x, offsets, repeats: int):
        rows = x.view(x.size(0), 1, -1)
        doubled = torch.full_like(x, 7.0)
        doubled_rows = doubled.view(rows.size())
        out = (rows * repeats).clone()
        inner = offsets[1:].to(torch.int32)
        for b in hl.grid(inner.size(0) - 1):
            for t in hl.tile(inner[b], inner[b + 1]):
                doubled_rows[t, :, :] = rows[t, :, :] * 2
        for t in hl.tile(2, 30):
            out[t, 0, :] = doubled_rows[t.index - 1, 0, :] + 1
        return doubled, out.squeeze(1).transpose(0, 1).sum(0)

    x, offsets = make_ragged_rows(LENGTHS, 1, 128)
    x = x[:, 0]
    doubled = torch.cat([torch.full((3, 128), 7.0), x[3:] * 2])
    out = torch.cat([x[:2] * 3, doubled[1:29] + 1, x[30:] * 3])
    actual = hp.compile(kernel, target, config=TINY)(x, offsets.long(), 3)
    torch.testing.assert_close(actual, (doubled, out.sum(1)))


def test_host_code_multiplies_matrices_and_makes_tensors(target):
    @helion.kernel
    def kernel(x, w):
        y = (x @ w + torch.arange(w.size(1))).view(x.size(0), 1, -1)
        out = torch.zeros(y.size())
        for t in hl.tile(x.size(0)):
            out[t, :, :] = y[t, :, :] + 1
        return out, out.sum(), x[1::2]

    x, w = make_ragged_rows([9], 1, 16)[0][:, 0], make_ragged_rows([16], 1, 16, seed=1)[0][:, 0]
    out = (x @ w + torch.arange(16))[:, None] + 1
    torch.testing.assert_close(hp.compile(kernel, target)(x, w), (out, out.sum(), x[1::2]))


def test_unwritten_rows_are_filled_for_unordered_sequences(target):
    @helion.kernel
    def kernel(x, starts, lengths):
        out = torch.ones_like(x)
        for b in hl.grid(starts.size(0)):
            for t in hl.tile(starts[b], starts[b] + lengths[b]):
                out[t, :, :] = x[t, :, :]
        return out

    x, _ = make_ragged_rows([120], 2, 128)
    starts, lengths = torch.tensor([70, 5, 60, 100]), torch.tensor([20, 40, 10, 3])
    expected = torch.ones_like(x)
    for start, length in zip(starts, lengths, strict=True):
        expected[start : start + length] = x[start : start + length]
    assert torch.equal(hp.compile(kernel, target, config=TINY)(x, starts, lengths), expected)


def test_grid_loops_with_nonzero_starts_are_collapsed(target):
    @helion.kernel
    def kernel(x, offsets):
        out = torch.zeros_like(x)
        for a, b in hl.grid([1, 2], [3, 5]):
            sequence = (a - 1) * 3 + b - 2
            for t in hl.tile(offsets[sequence], offsets[sequence + 1]):
                out[t, 0, :] = x[t, 0, :] + (10 * a + b)
        return out

    x, offsets = make_ragged_rows([1] * 6, 1, 48)
    expected = x + torch.tensor([12, 13, 14, 22, 23, 24])[:, None, None]
    assert torch.equal(hp.compile(kernel, target, config=TINY)(x, offsets), expected)


def test_tile_bounds_agree_before_in_and_after_the_inner_loop(target):
    @helion.kernel
    def kernel(x, offsets):
        out = torch.zeros_like(x)
        for b in hl.grid(offsets.size(0) - 1):
            for tq in hl.tile(offsets[b], offsets[b + 1]):
                acc = hl.zeros([tq], dtype=torch.int32) + tq.begin
                for tk in hl.tile(offsets[b], offsets[b + 1]):
                    acc = acc + (tk.end - tk.begin) * (1 + tq.end)
                length = offsets[b + 1] - offsets[b]
                out[tq, 0, :] = x[tq, 0, :] + (acc - tq.begin - length * tq.end)[:, None]
        return out

    x, offsets = make_ragged_rows([300, 70], 1, 128)
    lengths = offsets.diff().repeat_interleave(offsets.diff())
    torch.testing.assert_close(hp.compile(kernel, target)(x, offsets), x + lengths[:, None, None])


@pytest.mark.slow_on("interpret")
def test_matmul_precision_rounds_only_when_requested(target):
    ones = torch.ones(1, 1, 128)
    arguments = (ones * 0, ones, ones * (1 + 2**-12), *[torch.tensor([0, 1])] * 2, 1.0)
    for precision, expected in (("float32", 1 + 2**-12), ("bfloat16", 1.0)):
        run = hp.compile(kernels.all_heads, target, config=hp.Config(matmul_precision=precision))
        assert torch.equal(run(*arguments), ones * expected)


@helion.kernel
def store_by_negated_conditions(x):
    out = torch.zeros_like(x)
    for b in hl.grid(x.size(0)):
        for h in hl.grid(x.size(1)):
            if h >= 0:
                out[b, h, :] = x[b, h, :]
            else:
                out[b, h, :] = -x[b, h, :]
    return out


def test_an_else_branch_is_skipped_in_a_loop_with_one_iteration(target):
    x = torch.ones(2, 1, 8)
    assert torch.equal(hp.compile(store_by_negated_conditions, target)(x), x)
