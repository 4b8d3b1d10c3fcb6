"""Conformance cases, builders of their references, and the comparison of results."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tests.batches import assert_accurate
from tests.conformance.inputs import InputGenerator


class IncorrectResultError(AssertionError):
    pass


class Case(NamedTuple):
    name: str
    kernel: Any
    inputs: Callable[[InputGenerator], tuple]
    reference: Callable
    tags: tuple[str, ...]

    def make_arguments(self, pattern):
        return self.inputs(InputGenerator(pattern))

    def check_results(self, function, pattern):
        """Raise `IncorrectResultError` unless `function` matches the reference on `pattern`.

        Both the results and the arguments after the call are compared.
        """
        float64_arguments = [
            x.double() if _is_float(x) else x for x in self.make_arguments(pattern)
        ]
        tensor_lists = (
            collect_tensors(function, self.make_arguments(pattern)),
            collect_tensors(self.reference, float64_arguments),
            collect_tensors(self.reference, self.make_arguments(pattern)),
        )
        try:
            for actual, exact, naive in zip(*tensor_lists, strict=True):
                _assert_tensor_matches(actual, exact, naive, bool(pattern.poisoned))
        except AssertionError as error:
            raise IncorrectResultError(f"{self.name} on {pattern}: {error}") from error


def case(inputs, reference, *tags):
    """Return a decorator that turns a kernel into a `Case`.

    `inputs` maps an `InputGenerator` to the arguments. `tags` name the features that it covers.
    """
    return lambda kernel: Case(kernel.name, kernel, inputs, reference, tags)


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _to_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def collect_tensors(function, arguments):
    """Call `function`, and return the tensors among its results and then its `arguments`."""
    results = function(*arguments)
    return [x for x in (*_to_tuple(results), *arguments) if isinstance(x, torch.Tensor)]


def _assert_tensor_matches(actual, exact, naive, is_poisoned):
    """Compare `actual` with the references in float64 (`exact`) and in its own dtype (`naive`)."""
    assert (actual.dtype, actual.shape) == (naive.dtype, naive.shape)
    if not actual.is_floating_point():
        # Integer results that derive from NaN cannot be identified, so none is compared then.
        assert is_poisoned or torch.equal(actual, naive), f"{actual} is not {naive}"
        return
    is_finite = exact.isfinite()
    is_nonfinite = exact.isinf() if is_poisoned else ~is_finite
    torch.testing.assert_close(
        actual.double()[is_nonfinite], exact[is_nonfinite].double(), equal_nan=True
    )
    assert_accurate(actual[is_finite], exact[is_finite].double(), naive[is_finite])


class Span(NamedTuple):
    """The rows `begin:end` of sequence `b`."""

    b: int
    begin: int
    end: int

    @property
    def rows(self):
        return slice(self.begin, self.end)


def get_spans(offsets):
    return [Span(b, *pair) for b, pair in enumerate(itertools.pairwise(offsets.tolist()))]


def _build_reference(function, join_results):
    def reference(x, offsets, *rest):
        parts = [_to_tuple(function(x[span.rows], span, *rest)) for span in get_spans(offsets)]
        results = [
            join_results(sequence_results, len(x), offsets)
            for sequence_results in zip(*parts, strict=True)
        ]
        return results if len(results) > 1 else results[0]

    return reference


def stack_per_sequence(function):
    """Return a reference for `kernel(x, offsets, *rest)` with one result per sequence.

    It stacks `function(rows, span, *rest)` over the sequences.
    """
    return _build_reference(function, lambda sequence_results, *_: torch.stack(sequence_results))


def map_sequence_rows(function, fill_value=0):
    """Return a reference for `kernel(x, offsets, *rest)` with one result per row.

    Each sequence's rows get `function(rows, span, *rest)`, and all other rows get `fill_value`.
    """

    def join_results(sequence_results, row_count, offsets):
        out = sequence_results[0].new_full((row_count, *sequence_results[0].shape[1:]), fill_value)
        out[offsets[0] : offsets[-1]] = torch.cat(sequence_results)
        return out

    return _build_reference(function, join_results)


def append_row(x, value):
    """Append a row of `value` to `x`, so that reducing an empty `x` gives `value`."""
    return torch.cat([x, x.new_full((1, *x.shape[1:]), value)])


def get_positions(x):
    """Return the index of each row of `x`, shaped to broadcast against `x`."""
    return torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1))
