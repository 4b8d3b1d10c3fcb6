"""Lower the gradient of a gather, whose indices may repeat, to deterministic additions."""

import functools
import math

from helion_pallas.ir import build
from helion_pallas.ir.affine import build_affine_sum, decompose_affine, get_varying_axes
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Bind, Gather, Scatter, expand_to_rank
from helion_pallas.ir.nodes import Effect, Iota, LoopResult, Type, Value, Var
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.cotangents import Cotangent, build_zeros, permute_array
from helion_pallas.transforms.autodiff.scopes import build_grid_loop, get_grid_index

_MAX_HISTOGRAM_BINS = 1024
_MAX_HISTOGRAM_ELEMENTS = 2**14


def sum_repeated_elements(access: Gather, cotangent: Cotangent) -> tuple[Gather, Cotangent]:
    """Sum `cotangent` along the axes on which neither the index nor the mask of `access` varies."""
    index = tuple(build_affine_sum(decompose_affine(x)) for x in access.index)
    indexed_axes = set().union(*map(get_varying_axes, (*index, *filter(None, [access.mask]))))
    dims = tuple(dim if axis in indexed_axes else 1 for axis, dim in enumerate(access.dims))
    if dims == access.dims:
        return access, cotangent
    return access.replace(index=index, dims=dims), cotangent.sum_to_shape(access.dims, dims)


def build_histogram(
    access: Gather, cotangent: Cotangent, duplicated_axes: list[int], is_parallel: bool
) -> tuple[Gather, Cotangent] | None:
    """Return an access to the whole of a small table, and the sum of `cotangent` for each entry.

    `access` may read an entry repeatedly along `duplicated_axes`. Returns None if the table is
    large, or if a target that is not parallel can add whole rows one at a time.
    """
    table_axes = [i for i, x in enumerate(access.index) if get_varying_axes(x) & {*duplicated_axes}]
    kept_axes = [axis for axis in range(len(access.dims)) if axis not in duplicated_axes]
    bin_counts = [access.buffer.type.static_shape[axis] for axis in table_axes]
    kept_dims = [access.dims[axis] for axis in kept_axes]
    element_count = math.prod(x for x in (*bin_counts, *kept_dims) if isinstance(x, int))
    if (
        not 0 < math.prod(bin_counts) <= _MAX_HISTOGRAM_BINS
        or element_count > _MAX_HISTOGRAM_ELEMENTS
    ):
        return None
    if not is_parallel and len(duplicated_axes) == 1 and any(dim != 1 for dim in kept_dims):
        return None

    loop = build_grid_loop("bin", math.prod(bin_counts))
    dims = (*bin_counts, *kept_dims)
    new_axes = [*[None] * len(table_axes), *kept_axes]
    index = [
        permute_array(x, new_axes) if i not in table_axes else x for i, x in enumerate(access.index)
    ]
    selected = cotangent.add_mask(access.mask) if access.mask else cotangent
    is_current_bin = []
    for position, axis in enumerate(table_axes):
        stride = math.prod(bin_counts[position + 1 :])
        entry = apply("floor_divide", get_grid_index(loop), stride)
        entry = apply("remainder", entry, bin_counts[position]) if position else entry
        selected = selected.add_mask(apply("equal", access.index[axis], entry))
        index[axis] = expand_to_rank(Iota(bin_counts[position]), position, len(dims))
        is_current_bin.append(apply("equal", index[axis], entry))
    total = selected.sum_axes(access.dims, duplicated_axes).apply_masks()
    total = total.insert_axes(len(dims), range(len(table_axes)))
    histogram = Var(Type(DType.FLOAT32, dims), name="histogram")
    is_current = functools.reduce(functools.partial(apply, "bitwise_and"), is_current_bin)
    loop = loop.replace(
        iter_args=(histogram,),
        init_args=(build_zeros(dims),),
        yields=(apply("where", is_current, total.value, histogram),),
    )
    return Gather(access.buffer, tuple(index), None, dims), total.replace_value(LoopResult(loop, 0))


def build_addition(
    access: Gather, value: Value, duplicated_axes: list[int], is_parallel: bool
) -> tuple[Effect, ...]:
    """Return effects that add `value` to the elements of `access`, in a fixed order.

    The atomics of a parallel target have no fixed order, so there each of the `duplicated_axes`
    becomes a loop.
    """
    if not duplicated_axes:
        old_value = Var(access.type, name=access.buffer.name)
        total = apply("add", old_value, value)
        return Bind(old_value, access), Scatter(access.buffer, access.index, access.mask, total)
    if not is_parallel:
        return (Scatter(access.buffer, access.index, access.mask, value, "add"),)
    axis, *other_axes = duplicated_axes
    loop = build_grid_loop("row", build.get_extent(access.dims[axis]))
    positions = expand_to_rank(
        build.build_local_positions(access.dims[axis]), axis, len(access.dims)
    )
    mask = apply("equal", positions, get_grid_index(loop))
    row = access.replace(mask=apply("bitwise_and", mask, access.mask) if access.mask else mask)
    return (loop.replace(effects=build_addition(row, value, other_axes, is_parallel)),)
