"""Kernels that are restructured to fill a GPU, or to fit its registers and shared memory."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from benchmarks.inputs.workloads import fused_backward
from helion_pallas.examples import jagged_dense_matmul, jagged_softmax
from tests.serving import make_normal
from tests.targets.test_triton_grid import count_programs, make_offsets

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("move_inputs_to_cuda"),
]
OFFSETS = make_offsets([21, 0, 9])
ROWS = [slice(0, 21), slice(21, 21), slice(21, 30)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@helion.kernel
def sum_centered_rows(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        acc = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            acc = acc + (x[t, :] - x[t, :].amax(1, keepdim=True)).sum(0)
        out[b, :] = acc
    return out


def test_columns_go_to_the_grid_unless_they_are_combined():
    x = make_normal(30, 300, seed=0)
    assert count_programs(jagged_softmax.jagged_softmax, x, OFFSETS, target="triton") == [3 * 3]
    out = jagged_softmax.jagged_softmax(x, OFFSETS, target="triton")
    assert_close(out, jagged_softmax.reference(x, OFFSETS))
    centered = hp.compile(sum_centered_rows, "triton")
    assert count_programs(centered, x, OFFSETS) == [3]
    expected = [(x[rows] - x[rows].amax(1, keepdim=True)).sum(0) for rows in ROWS]
    assert_close(centered(x, OFFSETS), torch.stack(expected))


@helion.kernel
def multiply_whole_matrices(x, offsets, weights, bias):
    out = x.new_zeros([x.size(0), weights.size(2)])
    for b in hl.grid(weights.size(0)):
        matrix = weights[b, :, :]
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = hl.dot(x[t, :], matrix, out_dtype=torch.float32) + bias[b, :][None, :]
    return out


def test_a_wide_matmul_is_tiled_along_its_columns_and_its_contraction():
    x, weights, bias = (make_normal(*x, seed=len(x)) for x in [(30, 530), (3, 530, 270), (3, 270)])
    run = hp.compile(multiply_whole_matrices, "triton")
    source = run.source(x, OFFSETS, weights, bias)
    assert "The grid is over b, t, h, columns." in source
    assert "for contracted_begin in" in source
    out = run(x, OFFSETS, weights, bias)
    assert_close(out, jagged_dense_matmul.reference(x, OFFSETS, weights, bias))


@helion.kernel
def scan_all_heads(k, v, offsets):
    """Return `k @ state` for each chunk of 16 tokens, where `state` sums the earlier `k.T @ v`."""
    out = torch.zeros_like(v)
    final_state = k.new_zeros([offsets.size(0) - 1, k.size(1), k.size(2), v.size(2)])
    for b in hl.grid(offsets.size(0) - 1):
        state = hl.zeros([k.size(1), k.size(2), v.size(2)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=16):
            keys, values = k[t, :, :].transpose(0, 1), v[t, :, :].transpose(0, 1)
            out[t, :, :] = hl.dot(keys, state).transpose(0, 1)
            state = hl.dot(keys.transpose(1, 2), values, acc=state)
        final_state[b, :, :, :] = state
    return out, final_state


def test_the_batch_axis_of_a_scan_goes_to_the_grid():
    k, v = make_normal(2, 30, 4, 4, seed=0)  # Heads and features have one size, and so one iota.
    scan = hp.compile(scan_all_heads, "triton")
    assert count_programs(scan, k, v, OFFSETS) == [3 * 4]
    expected = torch.zeros_like(v)
    expected[16:21] = torch.einsum("ihd,jhd,jhe->ihe", k[16:21], k[:16], v[:16])
    states = [torch.einsum("jhd,jhe->hde", k[rows], v[rows]) for rows in ROWS]
    assert_close(scan(k, v, OFFSETS), (expected, torch.stack(states)))


@helion.kernel
def multiply_large_tiles(x, y, is_shifted: hl.constexpr):
    out = x.new_zeros([x.size(0), y.size(1)])
    for tm, tn in hl.tile(out.size(), block_size=[256, 256]):
        product = hl.dot(x[tm, :], y[:, tn])
        out[tm, tn] = product - product.amax(0, keepdim=True) if is_shifted else product
    return out


def test_a_fixed_tile_shrinks_only_if_the_result_cannot_depend_on_it():
    x, y = make_normal(256, 16, seed=0), make_normal(16, 256, seed=1)
    multiply, product = hp.compile(multiply_large_tiles, "triton"), x @ y
    assert count_programs(multiply, x, y, False) > count_programs(multiply, x, y, True) > [1]
    assert_close(multiply(x, y, False), product)
    assert_close(multiply(x, y, True), product - product.amax(0))


@helion.kernel
def multiply_tiles_by_id(x, y, block_size: hl.constexpr):
    out = x.new_empty([x.size(0), y.size(2)])
    for t in hl.tile(x.size(0), block_size=block_size):
        out[t, :] = x[t, :] @ y[t.id, :, :]
    return out


@pytest.mark.ci_only
@pytest.mark.parametrize(("block_size", "shrinks"), [(512, True), (384, False)])
def test_the_parts_of_a_subdivided_tile_share_its_id(block_size, shrinks):
    x, y = make_normal(700, 16, seed=0), make_normal(2, 16, 128, seed=1)
    multiply = hp.compile(multiply_tiles_by_id, "triton")
    expected = torch.cat([x[:block_size] @ y[0], x[block_size:] @ y[1]])
    assert_close(multiply(x, y, block_size), expected)
    assert (f"t_begin + {block_size}" not in multiply.source(x, y, block_size)) == shrinks


@helion.kernel
def copy_transposed_rows(x, shift: hl.constexpr):
    rows = x.transpose(1, 2).reshape(-1, x.size(1), x.size(3))
    out = torch.zeros_like(rows)
    for b, h in hl.grid([x.size(0) - 1, x.size(1)]):
        for t in hl.tile(x.size(2)):
            out[t.index + b * x.size(2), h, :] = rows[t.index + (b * x.size(2) + shift), h, :]
    return out


@pytest.mark.ci_only
@pytest.mark.parametrize(("shift", "is_copied"), [(0, False), (20, False), (3, True)])
def test_a_transposed_operand_is_copied_only_if_a_tile_crosses_its_rows(shift, is_copied):
    x, copy = make_normal(3, 2, 20, 16, seed=0), hp.compile(copy_transposed_rows, "triton")
    assert torch.equal(copy(x, shift)[:40], x.transpose(1, 2).flatten(0, 1)[shift : shift + 40])
    assert (".reshape(" in copy.source(x, shift).partition("@triton.jit")[0]) == is_copied


@helion.kernel
def add_running_counts(x, offsets):
    out, counts = torch.zeros_like(x), torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for i in hl.tile(offsets[b], offsets[b + 1], block_size=16):
            count = hl.full([], 0.0)
            for j in hl.tile(offsets[b], offsets[b + 1], block_size=16):
                count = count + 1
                out[j] = out[j] + count * x[i].sum()
            counts[i] = x[i] * count
    return out, counts


def test_an_update_of_memory_gets_its_own_launch_unless_it_reads_state():
    arguments = *make_normal(4, 30, 2, 16, seed=0), OFFSETS
    fused = hp.compile(fused_backward.fused_backward, "triton", hp.Config(block_sizes=(16, 16)))
    assert count_programs(fused, *arguments) == [2 * 5] * 2
    assert_close(fused(*arguments), fused_backward.compute_reference(*arguments))
    x, offsets = make_normal(20, seed=0), make_offsets([20])
    running = hp.compile(add_running_counts, "triton")
    assert count_programs(running, x, offsets) == [1]
    assert_close(running(x, offsets), (x.sum() * (1 + torch.arange(20) // 16), 2 * x))
