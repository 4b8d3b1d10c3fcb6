"""Grouped matmul, the gated delta rule, block-sparse attention, embedding bag and padding."""

import itertools
from functools import partial

import pytest
import torch

from helion_pallas.examples import (
    block_sparse_attention,
    embedding_bag,
    gated_delta_rule,
    grouped_matmul,
    jagged_padding,
)
from tests.batches import check_against
from tests.examples.layer_cases import LAYER_CASES
from tests.serving import make_int32, make_normal

QUICK_CASES = ("gmm", "float32"), ("delta rule, strong decay", "float32")
CASES = [
    pytest.param(
        *x, marks=pytest.mark.slow_on("interpret") if x in QUICK_CASES else pytest.mark.slow
    )
    for x in itertools.product(LAYER_CASES, ("float32", "bfloat16"))
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_result_and_gradients_match_the_reference(name, dtype, target):
    function, reference, inputs = LAYER_CASES[name]
    inputs = [x.to(getattr(torch, dtype)) for x in inputs]
    grad_out = make_normal(*reference(*inputs).shape, seed=9)
    check_against(reference, function, inputs, grad_out=grad_out, compiled={"target": target})


ROWS, WEIGHTS, HEADS = torch.ones(4, 8), torch.ones(2, 8, 8), torch.ones(32, 1, 8)
GMM = partial(grouped_matmul.gmm, ROWS, WEIGHTS)
DELTA_RULE = partial(
    gated_delta_rule.chunk_gated_delta_rule, *[HEADS[None]] * 3, *[HEADS[None, :, :, 0]] * 2
)
SPARSE = partial(block_sparse_attention.block_sparse_attention, HEADS, HEADS, HEADS, block_size=16)
BAG = partial(embedding_bag.embedding_bag, ROWS, offsets=make_int32([0, 2]))
INVALID_CALLS = {
    r"`group_sizes\[1\]` must be at least 0": partial(GMM, make_int32([3, -1])),
    "`group_sizes` sums to 5": partial(GMM, make_int32([3, 2])),
    "from `group_offset` = 1": partial(GMM, make_int32([3, 1]), group_offset=1),
    "`preferred_element_type` must be": partial(GMM, make_int32([3, 1]), torch.int32),
    "`existing_out` must be float32": partial(GMM, make_int32([3, 1]), existing_out=ROWS.half()),
    "has 2 states for 1 sequences": partial(DELTA_RULE, initial_state=WEIGHTS[:, None]),
    "needs `A_log`": partial(DELTA_RULE, use_gate_in_kernel=True),
    "`cu_seqlens` must be int32": partial(DELTA_RULE, cu_seqlens=ROWS[0]),
    "must be at most 1; got 2": partial(SPARSE, make_int32([[[0], [2]]])),
    r"`block_indices\[0, 1\]` repeats block 1": partial(SPARSE, make_int32([[[0, 1], [1, 1]]])),
    "`mode` must be": partial(BAG, make_int32([0, 1]), mode="max"),
    r"indices\[1\] = 4": partial(BAG, make_int32([0, 4])),
    r"`offsets\[2\]` must be at least 3": partial(
        jagged_padding.jagged_to_padded, ROWS, make_int32([0, 3, 2]), 4
    ),
    r"`offsets\[2\]` must be at most 4": partial(
        jagged_padding.padded_to_jagged, WEIGHTS, make_int32([0, 3, 5]), 4
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_are_reported(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    "example",
    [grouped_matmul, gated_delta_rule, block_sparse_attention, embedding_bag, jagged_padding],
    ids=lambda x: x.__name__.rpartition(".")[2],
)
@pytest.mark.ci_only
@pytest.mark.ci_only
def test_script(example, capfd):
    example.main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
