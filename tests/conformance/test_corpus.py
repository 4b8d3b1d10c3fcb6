"""Each kernel gives its reference's result on each pattern of lengths."""

import pytest

import helion_pallas as hp
from tests.conformance.backends import TARGET_BACKENDS, TILE_SIZES, get_backend
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS, PLAIN
from tests.conformance.outcomes import is_expected_compile_error
from tests.conformance.sampling import sample_parameters

# Without --backend or --thorough, every nth kernel runs.
SAMPLE_STRIDES = {("xla", "small"): 1, ("triton", "small"): 20, ("interpret", "small"): 16}


def pytest_generate_tests(metafunc):
    requested_backends = metafunc.config.option.backend
    strides = {
        (x, tiles): SAMPLE_STRIDES.get((x, tiles), 0)
        for x in requested_backends or TARGET_BACKENDS
        for tiles in TILE_SIZES
    }
    parameters = sample_parameters(CASES, strides, select_all=bool(requested_backends))
    metafunc.parametrize(("name", "backend", "tiles"), parameters, indirect=["backend"])


def test_kernel_matches_its_reference(name, backend, tiles):
    case = CASES[name]
    function = get_backend(backend)(case.kernel, TILE_SIZES[tiles])
    if is_expected_compile_error(name, backend):
        with pytest.raises(hp.CompileError) as error:
            function(*case.make_arguments(PLAIN))
        assert error.value.location.file == case.kernel.fn.__code__.co_filename
        return
    for pattern in PATTERNS.values():
        case.check_results(function, pattern)
