"""Pass torch's jagged nested tensors to a kernel as their packed values."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from helion_pallas import frontend
from helion_pallas.frontend import flatten_results
from helion_pallas.runtime.arguments import Arguments, StaticArgument, get_dispatch_key
from helion_pallas.runtime.meta_tensors import convert_to_meta, pack_results
from helion_pallas.torch_internals import (
    NestedTensor,
    disable_current_modes,
    nested_view_from_values_offsets,
)


def require_packed(**arguments: Any) -> None:
    """Raise `ValueError` unless each nested tensor is jagged on axis 1, without gaps."""
    for name, x in arguments.items():
        if not getattr(x, "is_nested", False):
            continue
        if x.layout is not torch.jagged:
            raise ValueError(f"`{name}` is nested, so it must have layout=torch.jagged")
        if x._ragged_idx != 1:
            raise ValueError(f"`{name}` must be [batch, jagged tokens, ...]; transpose it")
        if x.lengths() is not None:
            raise ValueError(f"`{name}` has gaps between its sequences; pass `{name}.contiguous()`")


def call_on_values(
    source: frontend.KernelSource, call: Callable[[Arguments], Any], arguments: Arguments
) -> Any:
    """Apply `call` to `arguments`, with each nested tensor replaced by its values.

    A result that has one row per row of a nested argument is nested with the same offsets.
    """
    nested = {name: x for name, x in arguments.items() if isinstance(x, NestedTensor)}
    require_packed(**nested)
    dense_arguments = {**arguments, **{name: x.values() for name, x in nested.items()}}
    returned = call(dense_arguments)
    with disable_current_modes():
        meta_arguments = convert_to_meta(dense_arguments)
        key = tuple(get_dispatch_key(source, name, x) for name, x in meta_arguments.items())
        source_arguments = _find_source_arguments(
            source, StaticArgument(meta_arguments, key), tuple(nested)
        )
    results = flatten_results(returned)
    for i, name in source_arguments.items():
        # The public constructor cannot be traced.
        results[i] = nested_view_from_values_offsets(results[i], nested[name].offsets())
    return pack_results(results, returned)


@functools.lru_cache
def _find_source_arguments(
    source: frontend.KernelSource, meta_arguments: StaticArgument, nested: Collection[str]
) -> dict[int, str]:
    """Map each result index to the nested argument that sets its row count, found by resizing."""
    arguments = meta_arguments.value
    row_counts = {name: len(x) for name, x in arguments.items() if getattr(x, "ndim", 0)}

    def get_leading_sizes(resized: Collection[str], extra_rows: int) -> list[Any]:
        shapes = {x: (row_counts[x] + extra_rows, *arguments[x].shape[1:]) for x in resized}
        resized_arguments = {x: arguments[x].new_empty(shape) for x, shape in shapes.items()}
        return [
            x.shape[:1]
            for x in flatten_results(
                frontend.infer_output_shapes(source, {**arguments, **resized_arguments})
            )
        ]

    source_arguments: dict[int, str] = {}
    original_sizes = get_leading_sizes([], 0)
    for name in nested:
        same_size = [x for x in row_counts if row_counts[x] == row_counts[name]]
        # Host code may need other arguments to be resized with this one.
        for resized in ([name], [x for x in same_size if x in nested], same_size):
            try:
                resized_sizes = get_leading_sizes(resized, 2)
            except RuntimeError, AssertionError, ValueError:
                continue
            for i, sizes in enumerate(zip(original_sizes, resized_sizes, strict=True)):
                if sizes == ((row_counts[name],), (row_counts[name] + 2,)):
                    source_arguments.setdefault(i, name)
            break
    return source_arguments
