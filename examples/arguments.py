"""Validation of the examples' arguments, and their casts under `torch.autocast`.

Each `require_*` function raises a `ValueError` that names the argument. The values of offsets and
page ids are not checked here: `hp.compile` derives those checks from the kernel's loops.
"""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.compiler import is_compiling

import helion_pallas as hp
from helion_pallas.runtime.nested import NestedTensor, require_packed

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
_MAX_LENGTH = 2**29
# A larger soft cap changes no float32 logit below 1e26, and its reciprocal may underflow.
_MAX_SOFTCAP = 1e30
_TORCH_DTYPE_NAMES = {
    x: str(x).removeprefix("torch.") for x in vars(torch).values() if isinstance(x, torch.dtype)
}


def _get_array_dtype_name(name: str, array: Any) -> str:
    if (dtype := getattr(array, "dtype", None)) is None:
        raise ValueError(f"`{name}` must be a tensor or an array; got {type(array).__name__}")
    return get_dtype_name(dtype)


def get_dtype_name(dtype: Any) -> str:
    """Return the name of a torch, JAX or NumPy dtype, such as `"bfloat16"`."""
    return _TORCH_DTYPE_NAMES[dtype] if type(dtype) is torch.dtype else _get_numpy_dtype_name(dtype)


@functools.cache  # NumPy takes microseconds to name a dtype.
def _get_numpy_dtype_name(dtype: Any) -> str:
    return jnp.dtype(dtype).name


def get_bit_width(dtype: Any) -> int:
    """Return the number of bits in one element of a torch, JAX or NumPy dtype."""
    return 8 * (dtype if type(dtype) is torch.dtype else jnp.dtype(dtype)).itemsize


def require_dtype(name: str, array: Any, *allowed: str) -> str:
    """Require the dtype of `array` to have one of the `allowed` names, and return its name."""
    if (dtype := _get_array_dtype_name(name, array)) not in allowed:
        raise ValueError(f"`{name}` must be {' or '.join(allowed)}; got {dtype}")
    return dtype


def _require_integer_dtype(name: str, array: Any) -> list[int]:
    """Require `array` to be int32 or int64, and return its shape."""
    require_dtype(name, array, "int32", "int64")
    return [*get_shape(array)]


def require_floats(**arrays: Any) -> None:
    """Raise `ValueError` unless all of `arrays` have the same one of `FLOAT_DTYPES`."""
    dtypes = {name: _get_array_dtype_name(name, array) for name, array in arrays.items()}
    first_name, expected = next(iter(dtypes.items()))
    for name, dtype in dtypes.items():
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"`{name}` must be float32, bfloat16 or float16; got {dtype}")
        if dtype != expected:
            raise ValueError(f"`{name}` is {dtype}, but `{first_name}` is {expected}")


def get_autocast_dtype(array: Any) -> torch.dtype | None:
    """Return the dtype to which `torch.autocast` casts `array`, or None if it does not apply."""
    if not isinstance(array, torch.Tensor) or array.is_meta:
        return None
    device_type = array.device.type
    if (
        not torch.is_autocast_enabled(device_type)
        or get_dtype_name(array.dtype) not in FLOAT_DTYPES
    ):
        return None
    return torch.get_autocast_dtype(device_type)


def apply_autocast(*arrays: Any, cache: Any = None) -> list[Any]:
    """Cast `arrays` as `scaled_dot_product_attention` does under `torch.autocast`.

    Arrays that will be stored in `cache` are cast to its dtype instead. Outside autocast, and for
    JAX arrays, None and other dtypes than `FLOAT_DTYPES`, an argument is returned as it is.
    """
    results = []
    for array in arrays:
        dtype = get_autocast_dtype(array)
        if dtype is not None and cache is not None:
            dtype = None if get_autocast_dtype(cache) is None else cache.dtype
        results.append(array if dtype is None else array.to(dtype))
    return results


def get_cache_dtypes(q: Any) -> tuple[str, ...]:
    """Return the unquantized dtypes that a KV cache may have for the queries `q`.

    Autocast never copies a cache. The kernel converts the rows that it loads to the dtype of `q`.
    """
    return (get_dtype_name(q.dtype),) if get_autocast_dtype(q) is None else FLOAT_DTYPES


def require_shapes(**arrays: tuple[Any, str]) -> Mapping[str, int]:
    """Match each array to named dimensions, as in `q=(q, "T H D")`.

    A dimension must have the same size in every array. Returns the size of each, by name.
    """
    shapes = [(name, get_shape(x), layout) for name, (x, layout) in arrays.items()]
    if is_compiling():  # Dynamo does not trace through the cache.
        return _match_shapes.__wrapped__(*shapes)
    return _match_shapes(*shapes)


def get_shape(array: Any) -> tuple[int, ...]:
    """Return the shape of `array`. For a nested tensor, it is that of the packed values."""
    if type(array) is NestedTensor:
        return array.values().shape
    return array.shape


@functools.lru_cache
def _match_shapes(*shapes: tuple[str, tuple[int, ...], str]) -> Mapping[str, int]:
    sizes: dict[str, int] = {}
    first_arrays: dict[str, str] = {}
    for name, shape, layout in shapes:
        dims = layout.split()
        requirement = f"`{name}` must have shape [{', '.join(dims)}]"
        if len(shape) != len(dims):
            raise ValueError(f"{requirement}; got {list(shape)}")
        for dim, size in zip(dims, shape, strict=True):
            first_array = first_arrays.setdefault(dim, name)
            if sizes.setdefault(dim, size) != size:
                raise ValueError(
                    f"{requirement} with {dim} = {sizes[dim]}, as in `{first_array}`; "
                    f"got {list(shape)}"
                )
    return sizes


def require_page_shape(name: str, cache: Any, *slot_shapes: tuple[int, ...]) -> None:
    """Require `cache` to have shape `[pages, page_size, *slot]` for one of `slot_shapes`."""
    if tuple(cache.shape[2:]) not in slot_shapes:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(slot_shapes))
        raise ValueError(
            f"`{name}` must have shape [pages, page size] + {shapes}; got {list(cache.shape)}"
        )


def require_offsets(name: str, offsets: Any, entry_count: int | None = None) -> int:
    """Require an integer vector of shape `[sequences + 1]`, and return its length.

    The length must equal `entry_count`, if that is given.
    """
    shape = _require_integer_dtype(name, offsets)
    if len(shape) != 1 or shape[0] == 0 or entry_count not in (None, shape[0]):
        raise ValueError(
            f"`{name}` must have shape [{entry_count or 'sequences + 1'}]; got {shape}"
        )
    return shape[0]


def require_jagged_rows(x: Any, offsets: Any) -> Any:
    """Require a `[tokens, hidden_size]` float array and its offsets, and return the offsets."""
    offsets = resolve_offsets("offsets", offsets, x=x)
    require_floats(x=x)
    require_shapes(x=(x, "tokens hidden_size"))
    require_offsets("offsets", offsets)
    return offsets


def resolve_offsets(name: str, offsets: Any, **arrays: Any) -> Any:
    """Return `offsets`, or if it is None, the offsets of the nested tensors in `arrays`.

    All the nested tensors must have those same offsets.
    """
    if offsets is not None and NestedTensor not in map(type, arrays.values()):
        return offsets
    require_packed(**arrays)
    for array_name, array in arrays.items():
        if type(array) is not NestedTensor:
            continue
        if offsets is None:
            name, offsets = f"{array_name}.offsets()", array.offsets()
        expected, actual = hp.on_host(offsets), hp.on_host(array.offsets())
        if expected is not None and actual is not None and not np.array_equal(expected, actual):
            raise ValueError(f"`{array_name}.offsets()` differs from `{name}`")
    if offsets is None:
        raise ValueError(f"`{name}` is needed, unless `{next(iter(arrays))}` is a nested tensor")
    return offsets


def require_integers(name: str, array: Any, shape: Sequence[int | None]) -> None:
    """Require an int32 or int64 array of `shape`, in which None matches any size."""
    actual_shape = _require_integer_dtype(name, array)
    if len(actual_shape) != len(shape) or any(
        a not in (None, b) for a, b in zip(shape, actual_shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"`{name}` must have shape [{expected}]; got {actual_shape}")


def require_between(
    name: str, values: np.ndarray | None, minimum: Any, maximum: Any = None
) -> None:
    """Require `minimum <= values <= maximum`, for bounds that a kernel's loops do not imply.

    The bounds broadcast to `values`. If `values` is None, as `hp.on_host` returns for a traced or
    device array, nothing is checked.
    """
    if values is None:
        return
    limits = ("at least", minimum, np.less), ("at most", maximum, np.greater)
    for relation, limit, is_violation in limits:
        if limit is None:
            continue
        violations = is_violation(values, limit)
        if violations.any():
            index = tuple(np.argwhere(violations)[0].tolist())
            bound = np.broadcast_to(limit, violations.shape)[index]
            raise ValueError(
                f"`{name}{list(index)}` must be {relation} {bound}; got {values[index]}"
            )


@hp.cache_check
def require_range(name: str, array: Any, minimum: int, maximum: int | None = None) -> None:
    """Require `minimum <= array <= maximum`, if the integer `array` is on the host."""
    require_between(name, hp.on_host(array), minimum, maximum)


def require_integer(name: str, value: Any, minimum: int = 0) -> int:
    """Require an int of at least `minimum`, and return it clamped to 2**29.

    No sequence is that long, and a sum of such lengths fits in int32.
    """
    if not isinstance(value, int | numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an int of at least {minimum}; got {value!r}")
    return min(int(value), _MAX_LENGTH)


def require_softcap(name: str, softcap: float | None, allows_zero: bool = True) -> float | None:
    """Return `softcap` as a positive float, or None for no cap: None, infinity or an allowed 0."""
    if softcap is None or softcap > _MAX_SOFTCAP or (allows_zero and softcap == 0):
        return None
    if not softcap > 0:
        no_cap = "0" if allows_zero else "None"
        raise ValueError(f"`{name}` must be positive, or {no_cap} for no cap; got {softcap}")
    return float(softcap)


def fold_scale_sign(q: Any, scale: Any) -> tuple[Any, Any]:
    """Return queries and a positive scale whose product is `q * scale`, as online softmax needs.

    `q` is returned uncopied if `scale` is a positive number. `scale` may also be a scalar array.
    """
    if isinstance(scale, int | float | np.number) and scale > 0:
        return q, scale
    if isinstance(scale, np.generic | np.ndarray):
        scale = scale.item()
    sign = 1 * (scale > 0) - 1 * (scale < 0)
    return q * sign, abs(scale) + (scale == 0)


def require_attention_shapes(
    q: Any, k: Any, v: Any, layouts: Sequence[str] = ("Tq H D", "Tk Hkv D", "Tk Hkv Dv")
) -> Mapping[str, int]:
    """Require `q`, `k` and `v` to share a float dtype and to have the three `layouts`.

    The query head count `H` must be a multiple of the KV head count `Hkv`. Returns the size of each
    dimension, by name.
    """
    require_floats(q=q, k=k, v=v)
    sizes = require_shapes(q=(q, layouts[0]), k=(k, layouts[1]), v=(v, layouts[2]))
    if not sizes["Hkv"] or sizes["H"] % sizes["Hkv"]:
        raise ValueError(f"`q` has {sizes['H']} heads, not a multiple of the {sizes['Hkv']} of `k`")
    return sizes


def reject_options(**is_used: bool) -> None:
    """Raise `NotImplementedError` for the first option whose `is_used` flag is true."""
    for name, used in is_used.items():
        if used:
            raise NotImplementedError(f"`{name}` is not supported; leave it at its default")
