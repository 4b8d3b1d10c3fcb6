"""On a GPU, the gradient of a gather is a parallel loop over an inverted index."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import block_sparse_attention, embedding_bag, jagged_padding
from helion_pallas.runtime.executable import Executable
from tests.gradients.checks import assert_gradients_match
from tests.serving import make_int32, make_normal

pytestmark = [
    pytest.mark.triton,
    pytest.mark.usefixtures("move_inputs_to_cuda"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
TABLE_SHAPE = 130, 128  # Too large for a histogram.


def make_indices(*shape, limit=TABLE_SHAPE[0]):
    """Return random indices, of which about half are equal."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(-limit, limit, shape, generator=generator, dtype=torch.int32)
    return torch.where(indices < 0, limit - 1, indices)


@helion.kernel
def gather_and_project(table, indices, weights):
    out = table.new_empty([indices.size(0), weights.size(1)])
    for t in hl.tile(indices.size(0)):
        out[t, :] = table[indices[t], :] @ weights[:, :]
    return out


@helion.kernel
def gather_matrix(table, indices):
    out = table.new_empty(indices.size())
    for t in hl.tile(indices.size(0)):
        out[t, :] = table[indices[t, :]] ** 2
    return out


@helion.kernel
def repeat_rows(x):
    out = x.new_empty([3 * x.size(0), x.size(1)])
    for t in hl.tile(out.size(0)):
        out[t, :] = x[t.index // 3, :].sin()
    return out


@helion.kernel
def scale_chunks(x, scales, chunk_ids, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=16):
            out[t, :] = x[t, :] * scales[chunk_ids[t.begin], :][None, :]
    return out


def scale_chunks_reference(x, scales, chunk_ids, offsets):
    out = torch.zeros_like(x)
    for b in range(len(offsets) - 1):
        for begin in range(offsets[b], offsets[b + 1], 16):
            rows = slice(begin, min(begin + 16, offsets[b + 1]))
            out[rows] = x[rows] * scales[chunk_ids[begin]]
    return out


@helion.kernel
def scale_by_tile_sum(table, indices):
    out = table.new_empty([indices.size(0), table.size(1)])
    for t in hl.tile(indices.size(0), block_size=16):
        rows = table[indices[t], :]
        out[t, :] = rows * rows.sum(0)[None, :]
    return out


def scale_by_tile_sum_reference(table, indices):
    return torch.cat([x * x.sum(0) for x in table[indices].split(16)])


def make_bags(entry_count=90):
    offsets = make_int32([2, 70, 70, entry_count - 3])
    weights = make_normal(entry_count, seed=1)
    return make_normal(*TABLE_SHAPE, seed=0), make_indices(entry_count), offsets, weights, False


def make_block_sparse_arguments():
    q, k, v = (make_normal(40, heads, 16, seed=i) for i, heads in enumerate([2, 1, 1]))
    blocks = make_int32([[[0, -1], [0, 1], [2, 0]], [[0, 2], [1, -1], [1, 2]]])
    return q, k, v, blocks, 0.25, 16, True


# Each case has a kernel, its reference, its arguments, and the number of inverted indexes.
CASES = {
    "jagged rows": (
        embedding_bag.embedding_bag_kernel,
        lambda *x: embedding_bag.reference(*x[:3], "sum", x[3]),
        make_bags(),
        1,
    ),
    "masked rows of overlapping ranges": (
        jagged_padding.to_padded_kernel,
        lambda x, *_: torch.stack([x[2:10], x.new_zeros(8, 16), x[5:13], x.new_zeros(8, 16)] * 4),
        (make_normal(90, 16, seed=0), make_int32([2, 12, 5, 20] * 4 + [2]), 8, 0.0),
        1,
    ),
    "blocks of two arrays": (
        block_sparse_attention.block_sparse_kernel,
        block_sparse_attention.reference,
        make_block_sparse_arguments(),
        1,
    ),
    "rows of a matmul": (
        gather_and_project,
        lambda table, indices, weights: table[indices] @ weights,
        (make_normal(*TABLE_SHAPE, seed=0), make_indices(20), make_normal(128, 32, seed=1)),
        1,
    ),
    "a matrix of indices": (
        gather_matrix,
        lambda table, indices: table[indices] ** 2,
        (make_normal(1100, seed=0), make_indices(20, 5, limit=1100)),
        1,
    ),
    "repeated rows without a table": (
        repeat_rows,
        lambda x: x.repeat_interleave(3, 0).sin(),
        (make_normal(*TABLE_SHAPE, seed=0),),
        1,
    ),
    "jagged chunks": (
        scale_chunks,
        scale_chunks_reference,
        (
            *(make_normal(size, 16, seed=size) for size in (80, 3)),
            make_indices(80, limit=3),
            make_int32([1, 36, 40, 78]),
        ),
        1,
    ),
    "rows that depend on their tile": (
        scale_by_tile_sum,
        scale_by_tile_sum_reference,
        (make_normal(*TABLE_SHAPE, seed=0), make_indices(20)),
        0,
    ),
}


@pytest.mark.ci_only
@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_case
def test_gradients_match_the_reference(name):
    kernel, reference, arguments, index_count = CASES[name]
    function = hp.compile(kernel, "triton")
    assert_gradients_match(function, reference, arguments)
    pairs = zip(kernel.signature.parameters, arguments, strict=False)
    names = [name for name, x in pairs if torch.is_tensor(x) and x.is_floating_point()]
    source = hp.backward(kernel, names).source(*arguments, function(*arguments), target="triton")
    assert source.count("torch.searchsorted(") == index_count


@pytest.mark.slow
@pytest.mark.parametrize("offsets", [[0, 0], [0]], ids=["an empty bag", "no bag"])
def test_a_table_without_entries_has_a_zero_gradient(offsets):
    table = make_normal(*TABLE_SHAPE, seed=0).requires_grad_()
    out = embedding_bag.embedding_bag(table, make_indices(0), make_int32(offsets), target="triton")
    assert not torch.autograd.grad(out.sum(), table)[0].any()


@pytest.mark.slow
def test_new_entry_counts_share_a_backward(monkeypatch):
    kernel, reference, *_ = CASES["jagged rows"]
    function = hp.compile(kernel, "triton")
    for entry_count in (91, 92):
        assert_gradients_match(function, reference, make_bags(entry_count))
    monkeypatch.setattr(Executable, "__init__", None)
    assert_gradients_match(function, reference, make_bags(93))
