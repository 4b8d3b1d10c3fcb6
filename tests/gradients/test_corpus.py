"""The derived gradients of the corpus and of random kernels match torch autograd."""

import functools

import pytest

import helion_pallas as hp
from tests.conformance import plain_helion
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS, PLAIN
from tests.conformance.test_random_kernels import load_kernel
from tests.gradients.checks import assert_gradients_match, compute_gradients, is_float_tensor

CONFIG = hp.Config(block_sizes=(16, 16))
DIFFERENTIABLE = [
    name for name, case in CASES.items() if any(map(is_float_tensor, case.make_arguments(PLAIN)))
]
QUICK = ("cross_attention", "running_sums")
# Torch cannot differentiate the atomics in the references of the excluded seeds.
SEEDS = [seed for seed in range(40) if seed not in (7, 26, 38)]


def mark_case(name):
    marks = [pytest.mark.slow_on("interpret")] if name in QUICK else [pytest.mark.slow]
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [*map(mark_case, DIFFERENTIABLE)])
def test_gradients_match_the_reference(name, target):
    case = CASES[name]
    function = hp.compile(case.kernel, target, CONFIG)
    for pattern in PATTERNS.values():
        assert_gradients_match(function, case.reference, case.make_arguments(pattern))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_of_a_random_kernel_match_plain_torch(
    seed, target, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(plain_helion, "BLOCK_SIZE", 2**20)  # One `amax` then sees all its ties.
    generated, kernel, _ = load_kernel(seed, tmp_path_factory.getbasetemp())
    arguments = [*generated.arguments.values()]
    actual = compute_gradients(hp.compile(kernel, target, generated.config), arguments)
    expected = compute_gradients(functools.partial(plain_helion.run_kernel, kernel.fn), arguments)
    for gradient, reference in zip(actual, expected, strict=True):
        # The reference rounds the cotangent of each bfloat16 value.
        assert (gradient - reference).abs().max() <= 0.02 * reference.abs().max()
