"""The kernels of the conformance suite, on their own small inputs."""

from collections.abc import Iterator
from typing import Any

import jax

import helion_pallas as hp
from helion_pallas.examples.harness import to_abstract_arguments
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS
from tests.conformance.outcomes import is_expected_compile_error
from tools.mosaic.cases import Case

_QUICK_STRIDE = 12


def _make_case(name: str) -> Case:
    arguments = to_abstract_arguments(CASES[name].make_arguments(PATTERNS["to the last row"]))
    shapes = {i: x for i, x in enumerate(arguments) if isinstance(x, jax.ShapeDtypeStruct)}

    def run_kernel(*arrays: Any, target: str) -> Any:
        arrays_by_index = dict(zip(shapes, arrays, strict=True))
        kernel = hp.compile(CASES[name].kernel, target)
        return kernel(*(arrays_by_index.get(i, x) for i, x in enumerate(arguments)))

    return Case(f"corpus {name}", run_kernel, list(shapes.values()), has_gradient=False)


def get_corpus_cases(quick: bool) -> Iterator[Case]:
    """Return a case for each corpus kernel that compiles, or for a sample of them if `quick`."""
    names = [name for name in CASES if not is_expected_compile_error(name, "interpret")]
    return map(_make_case, names[:: _QUICK_STRIDE if quick else 1])
