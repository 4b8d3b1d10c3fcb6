"""The introductory examples' functions and counts. Their kernels are in the conformance suite."""

from functools import partial

import pytest
import torch

import helion_pallas as hp
from benchmarks import ladder_counts
from benchmarks.inputs.serving_mixes import make_abstract_array
from helion_pallas.examples import jagged_dense_matmul as matmul
from helion_pallas.examples import jagged_layer_norm as layer_norm
from helion_pallas.examples import jagged_softmax as softmax
from helion_pallas.examples import jagged_sum, recovered_tokens
from helion_pallas.examples.harness import make_offsets
from tests.batches import TINY
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS
from tests.serving import make_int32, make_normal

EXAMPLES = jagged_sum, softmax, layer_norm, matmul, recovered_tokens
FIRST_MIX, *OTHER_MIXES = ladder_counts.make_offsets_by_mix()


@pytest.mark.parametrize(
    "mix", [FIRST_MIX, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_MIXES)]
)
@pytest.mark.parametrize("kernel", ladder_counts.KERNELS)
def test_traffic_is_near_the_compulsory_bytes(kernel, mix):
    offsets = ladder_counts.make_offsets_by_mix()[mix]
    assert 0.99 <= ladder_counts.compute_traffic_ratio(kernel, offsets) <= 1.1


@pytest.mark.ci_only
def test_vmem_does_not_grow_with_the_vocabulary():
    """Small vocabularies keep whole rows in VMEM. These take less than one row of the smaller."""
    small, large = (
        ladder_counts.count_recovered_tokens(size)[1] for size in (16_000_000, 32_000_000)
    )
    assert large <= small < 16_000_000 * 4


@pytest.mark.slow_on("interpret")
def test_a_matmul_without_bias(target):
    with_bias = CASES["matmul_kernel"]
    case = with_bias._replace(inputs=lambda generator: with_bias.inputs(generator)[:3])
    case.check_results(partial(matmul.jagged_dense_matmul, target=target), PATTERNS["unaligned"])


@pytest.mark.slow_on("interpret")
def test_softmax_ignores_leading_rows_of_minus_infinity(target):
    x = torch.cat([torch.full((40, 8), -torch.inf), make_normal(5, 8, seed=0)])
    out = softmax.jagged_softmax(x, make_offsets([45]), target=target, config=TINY)
    torch.testing.assert_close(out, x.softmax(0))


@pytest.mark.slow_on("interpret")
def test_recovered_tokens_match_precomputed_values(target):
    """Noise selects the first token, a tie the second, and the third has no probability left."""
    probs = torch.tensor([[0.5, 0.3, 0.2], [0.25, 0.25, 0.5], [0.0, 1.0, 0.0]])
    noise = torch.tensor([[1.0, 4.0, 1.0], [1.0, 1.0, 1.0]])
    arguments = probs, None, make_int32([0, 2, 1]), noise, make_offsets([1, 2])
    assert recovered_tokens.sample_recovered_tokens(*arguments, target=target).tolist() == [2, 0, 0]


X, OFFSETS = torch.ones(4, 8), make_offsets([1, 3])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jagged_sum.jagged_sum, (X[0], OFFSETS), r"`x` must have shape \[tokens, hidden_size\]"),
        (softmax.jagged_softmax, (X.int(), OFFSETS), "`x` must be float32, bfloat16 or float16"),
        (layer_norm.jagged_layer_norm, (X, make_offsets([1, 4])), r"offsets\[2\] = 5"),
        (matmul.jagged_dense_matmul, (X, OFFSETS, torch.ones(3, 8, 8)), r"`offsets` .* \[4\]"),
        (recovered_tokens.sample_recovered_tokens, (X, X, OFFSETS, X[:2], OFFSETS), "`draft_ids`"),
    ],
)
def test_invalid_arguments_are_reported(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda x: x.__name__.rpartition(".")[2])
def test_script(example, capfd):
    example.main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out


@pytest.mark.parametrize("chip", ["v6e", pytest.param("7x", marks=pytest.mark.slow)])
def test_a_matrix_may_exceed_vmem(chip):
    x, weights = make_abstract_array(1024, 4096), make_abstract_array(2, 4096, 14_336)
    function = partial(matmul.jagged_dense_matmul, target=f"tpu:{chip}")
    counts = hp.count(function, x, make_offsets([512, 512]).numpy(), weights, chip=chip)
    assert counts.flops == matmul.compute_min_cost(x, weights).flops
