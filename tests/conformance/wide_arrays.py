"""Arrays of more than 2**31 elements that allocate no memory."""

import jax
import jax.extend
import torch

INT32_LIMIT = 2**31


def enlarge_arguments(arguments, sizes):
    """Replace the tensors in `arguments` by abstract arrays, or return None if none can grow.

    Each axis whose size is in `sizes` is scaled until a float array exceeds 2**31 elements.
    """
    floats = (x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point())
    max_element_count = max(
        (x.numel() for x in floats if x.ndim > 1 and set(x.shape) & sizes), default=0
    )
    if not max_element_count:
        return None
    factor = INT32_LIMIT // max_element_count + 1

    def enlarge_shape(x):
        shape = [size * factor if size in sizes else size for size in x.shape]
        dtype = str(x.dtype).removeprefix("torch.").replace("int64", "int32")
        return jax.ShapeDtypeStruct(shape, dtype)

    return [enlarge_shape(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def iterate_axis_sizes(jaxpr):
    for equation in jaxpr.eqns:
        yield from (size for x in equation.outvars for size in getattr(x.aval, "shape", ()))
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from iterate_axis_sizes(inner)


def bind_static_arguments(function, arguments):
    """Return `function` with its non-array `arguments` bound, and the list of the arrays."""
    arrays = {i: x for i, x in enumerate(arguments) if hasattr(x, "shape")}

    def call_with_arrays(*values):
        value_by_index = dict(zip(arrays, values, strict=True))
        return function(*(value_by_index.get(i, x) for i, x in enumerate(arguments)))

    return call_with_arrays, list(arrays.values())


def assert_never_flattened(function, arguments):
    """Assert that every axis in the jaxpr of `function` can be indexed by an int32."""
    call_with_arrays, shapes = bind_static_arguments(function, arguments)
    assert max(iterate_axis_sizes(jax.make_jaxpr(call_with_arrays)(*shapes).jaxpr)) < INT32_LIMIT


def copy_to_sparse_file(x, path, min_row_stride=1):
    """Return an array backed by a sparse file at `path`, and the row at which it holds `x`.

    Element 2**31 of the storage lies within the rows of `x`. Rows are at least `min_row_stride`
    elements apart.
    """
    row_size = x[0].numel()
    row_stride = max(row_size, min_row_stride)
    row_offset = INT32_LIMIT // row_stride - len(x) // 2
    row_count = row_offset + len(x)
    storage = torch.from_file(str(path), shared=True, size=row_count * row_stride, dtype=x.dtype)
    sparse_rows = storage.view(row_count, row_stride)[:, :row_size].unflatten(1, x.shape[1:])
    sparse_rows[row_offset:] = x
    return sparse_rows, row_offset
