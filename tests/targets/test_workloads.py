"""Naturally written kernels other than attention match plain torch, through small blocks."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from benchmarks.inputs.workloads import (
    block_sparse_attention,
    chunked_scan,
    fused_backward,
    grouped_matmul,
    time_bias,
    tree_attention,
)
from helion_pallas.examples import block_sparse_attention as sparse
from helion_pallas.examples import embedding_bag, jagged_padding
from helion_pallas.examples.harness import make_offsets

SMALL = hp.Config(block_sizes=(16, 32), fetch_sizes=(32, 64))
LENGTHS = [70, 0, 3, 37]
TOKEN_COUNT, OFFSETS = sum(LENGTHS), make_offsets(LENGTHS)


def make_heads(count, token_count=TOKEN_COUNT, heads=2, head_dim=64):
    return [*(torch.randn(count, token_count, heads, head_dim) / 4)]


def make_gmm_case():
    arguments = torch.randn(TOKEN_COUNT, 40), torch.randn(4, 40, 24), OFFSETS
    return grouped_matmul.KERNELS["gmm"], grouped_matmul.compute_gmm_reference, arguments


def make_tgmm_case():
    arguments = torch.randn(TOKEN_COUNT, 24), torch.randn(TOKEN_COUNT, 16), OFFSETS
    return grouped_matmul.tgmm, grouped_matmul.compute_tgmm_reference, arguments


def make_scan_case():
    log_decay, state = -torch.rand(TOKEN_COUNT, 2) / 10, torch.randn(4, 2, 64, 64)
    arguments = *make_heads(3), log_decay, state, OFFSETS
    return chunked_scan.ssd_scan, chunked_scan.compute_reference, arguments


def make_block_sparse_case():
    arguments = *make_heads(3, 384), torch.from_numpy(sparse.select_blocks(384, 2, 2)), 0.5
    return sparse.block_sparse_kernel, sparse.reference, arguments


def make_fused_backward_case():
    arguments = *make_heads(4), OFFSETS
    return fused_backward.fused_backward, fused_backward.compute_reference, arguments


def make_time_bias_case():
    timestamps = torch.randint(1, 5000, [TOKEN_COUNT]).cumsum(0).int()
    arguments = *make_heads(3), torch.randn(200), timestamps, OFFSETS, 0.5
    return time_bias.attention_with_time_bias, time_bias.compute_reference, arguments


def make_tree_case():
    mask = (torch.rand(3, 8, 8) < 0.5).tril() | torch.eye(8, dtype=torch.bool)
    offsets = make_offsets([5, 8, 1]), make_offsets([32, 8, 70])
    arguments = *make_heads(1, 14), *make_heads(2), mask, *offsets, 0.5
    return tree_attention.tree_attention, tree_attention.compute_reference, arguments


def make_to_padded_case():
    arguments = torch.randn(TOKEN_COUNT, 24), OFFSETS, 48, -1.0
    return jagged_padding.to_padded_kernel, jagged_padding.compute_padded_reference, arguments


def make_to_jagged_case():
    arguments = torch.randn(4, 72, 24), OFFSETS, TOKEN_COUNT
    return jagged_padding.to_jagged_kernel, jagged_padding.compute_jagged_reference, arguments


def make_bag_case():
    def compute_reference(table, indices, offsets):
        options = {"mode": "sum", "include_last_offset": True}
        return torch.nn.functional.embedding_bag(indices, table, offsets, **options)

    arguments = torch.randn(3000, 128), torch.randint(3000, [TOKEN_COUNT]), OFFSETS
    return embedding_bag.embedding_bag_kernel, compute_reference, arguments


def make_bfloat16_bag_case():
    kernel, compute_reference, (_, indices, offsets) = make_bag_case()
    return kernel, compute_reference, (torch.randint(3, (3000, 40)).bfloat16(), indices, offsets)


def make_page_table_case():
    module, (q, k, v, selected, scale) = block_sparse_attention, make_block_sparse_case()[2]
    kernel = module.block_sparse_attention_with_page_tables
    return kernel, sparse.reference, (q, k, v, selected, scale)


QUICK_CASES = [make_gmm_case, make_scan_case, make_time_bias_case]
SLOW_CASES = [
    make_tgmm_case,
    make_block_sparse_case,
    make_fused_backward_case,
    make_tree_case,
    make_to_padded_case,
    make_to_jagged_case,
    make_bag_case,
    make_bfloat16_bag_case,
    make_page_table_case,
]


@pytest.mark.slow_on("interpret-eager")
@pytest.mark.parametrize(
    "make_case", [*QUICK_CASES, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_CASES)]
)
def test_a_workload_matches_its_reference(make_case, target_in_each_mode):
    torch.manual_seed(0)
    kernel, compute_reference, arguments = make_case()
    result = hp.compile(kernel, target_in_each_mode, SMALL)(*arguments)
    torch.testing.assert_close(result, compute_reference(*arguments), rtol=1e-4, atol=1e-4)


@helion.kernel
def add_previous_head(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for h in hl.grid(1, x.size(1)):
            total = hl.zeros([x.size(2)])
            for t in hl.tile(offsets[b], offsets[b + 1]):
                total = total + x[t, h - 1, :].float().sum(0)
            for t in hl.tile(offsets[b], offsets[b + 1]):
                out[t, h, :] = (x[t, h, :] + total[None, :]).to(x.dtype)
    return out


@pytest.mark.parametrize(
    "row_shape", [(3, 200), pytest.param((16, 128), marks=pytest.mark.slow)], ids=str
)
def test_a_bfloat16_head_keeps_the_other_half_of_its_words(row_shape, target):
    x = torch.randint(-1, 2, (TOKEN_COUNT, *row_shape)).bfloat16()
    expected = [rows + rows.sum(0).roll(1, 0) for rows in x.split(LENGTHS)]
    expected = torch.cat(expected).index_fill(1, torch.tensor(0), 0)
    assert torch.equal(hp.compile(add_previous_head, target, SMALL)(x, OFFSETS), expected)
