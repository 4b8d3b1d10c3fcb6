"""Random kernels are bitwise equal to plain torch on every target.

`--seeds 0:500` selects more seeds. A `CompileError` is a skip, except for the default seeds.
"""

import functools
import runpy

import pytest
import torch

import helion_pallas as hp
from tests.conformance import plain_helion
from tests.conformance.random_kernels import generate_kernel
from tests.conftest import on_every_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEFAULT_SEED_COUNT = 4


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    seeds = option.seeds or ("0:40" if option.thorough else f"0:{DEFAULT_SEED_COUNT}")
    metafunc.parametrize("seed", range(*map(int, seeds.split(":"))), scope="module")


@functools.lru_cache(1)
def load_kernel(seed, directory):
    """Return the `RandomKernel` of `seed`, its Helion kernel and the expected results.

    The result is cached, so that Helion traces the kernel once for all targets.
    """
    generated = generate_kernel(seed)
    file = directory / f"seed_{seed}.py"  # Helion reads a kernel's source from its file.
    file.write_text(generated.source, encoding="utf-8")
    kernel = runpy.run_path(file)["kernel"]
    return generated, kernel, plain_helion.run_kernel(kernel.fn, *generated.arguments.values())


@on_every_target
@pytest.mark.ci_only
def test_a_random_kernel_matches_plain_torch(seed, target, tmp_path_factory):
    generated, kernel, expected = load_kernel(seed, tmp_path_factory.getbasetemp())
    try:
        actual = hp.compile(kernel, target, generated.config)(*generated.arguments.values())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    except Exception as error:
        if isinstance(error, hp.CompileError) and seed >= DEFAULT_SEED_COUNT:
            pytest.skip(f"seed {seed} is rejected: {error}")
        error.add_note(f"Seed {seed}, on {target}, with {generated.config}:\n\n{generated.source}")
        raise
