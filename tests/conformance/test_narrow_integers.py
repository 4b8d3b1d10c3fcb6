"""Row indices beyond int16 and element offsets beyond int32, for every kernel that has rows."""

import pytest
import torch

import helion_pallas as hp
from tests.conformance.case import collect_tensors
from tests.conformance.corpus import CASES, EXTRAS
from tests.conformance.inputs import LARGE_OFFSETS, PATTERNS
from tests.conformance.sampling import sample_parameters
from tests.conformance.wide_arrays import (
    assert_never_flattened,
    copy_to_sparse_file,
    enlarge_arguments,
)

CORE_KERNELS = [name for name in CASES if name not in EXTRAS]
FLAT_INDEX_KERNELS = [name for name in CORE_KERNELS if "flattened indices" in CASES[name].tags]
# The shapes do not bound the column part of their flat indices, so the flat axis cannot be split.
LONG_AXIS_KERNELS = {"jagged_in_both_axes", "flat_ranges"}


@pytest.mark.parametrize(
    ("name", "backend"),
    sample_parameters(CORE_KERNELS, {("xla",): 25, ("triton",): 0, ("interpret",): 0}),
    indirect=["backend"],
)
def test_rows_past_32767(name, backend):
    CASES[name].check_results(hp.compile(CASES[name].kernel, backend), LARGE_OFFSETS)


@pytest.mark.parametrize(
    ("name", "chip"), sample_parameters(CORE_KERNELS, {("xla",): 25, ("tpu:v6e",): 35})
)
def test_jax_keeps_the_axes_of_an_array_past_2_to_the_31(name, chip):
    arguments = enlarge_arguments(CASES[name].make_arguments(LARGE_OFFSETS), {LARGE_OFFSETS.tokens})
    if arguments is None:
        pytest.skip("it has no jagged matrix")
    function = hp.compile(CASES[name].kernel, chip)
    if name in LONG_AXIS_KERNELS:
        with pytest.raises(hp.CompileError, match="can index an axis of size at most") as raised:
            assert_never_flattened(function, arguments)
        assert "flat[" in raised.value.location.text
    else:
        assert_never_flattened(function, arguments)


def _has_one_jagged_array(case):
    """Return whether only the first argument has a row per token, as a sparse file requires."""
    pattern = PATTERNS["unaligned"]._replace(tokens=97)
    arguments = case.make_arguments(pattern)
    jagged_arrays = [
        x for x in collect_tensors(case.reference, arguments) if pattern.tokens in x.shape
    ]
    return len(jagged_arrays) == 1 and jagged_arrays[0] is arguments[0] and arguments[0].ndim > 1


SPARSE_FILE_KERNELS = [
    name
    for name in CORE_KERNELS
    if name not in FLAT_INDEX_KERNELS and _has_one_jagged_array(CASES[name])
]


@pytest.mark.parametrize(
    ("name", "backend"),
    sample_parameters(SPARSE_FILE_KERNELS, {("triton",): 0}),
    indirect=["backend"],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the sparse file would be copied whole")
def test_triton_reads_elements_past_2_to_the_31(name, backend, tmp_path):
    case = CASES[name]
    # A scatter has a program for each tile of `x`, and the interpreter runs even the empty ones.
    min_row_stride = 2**18 if "scatters" in case.tags else 1

    def call_at_large_offset(x, offsets, *rest):
        sparse_rows, row_offset = copy_to_sparse_file(x, tmp_path / "rows", min_row_stride)
        return hp.compile(case.kernel, backend)(sparse_rows, offsets + row_offset, *rest)

    case.check_results(call_at_large_offset, PATTERNS["unaligned"])
    (tmp_path / "rows").unlink()
