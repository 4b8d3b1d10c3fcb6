"""Shard a ragged batch across devices for `jax.shard_map`, by whole sequences or by keys."""

import heapq
import itertools
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from helion_pallas.chips import round_up
from helion_pallas.runtime import on_host

_PADDING_ROW = np.iinfo(np.int32).max
_IMBALANCE_TOLERANCE = 1.01


class Shards(NamedTuple):
    """The assignment of an array's rows to devices. It is a pytree, so `jax.jit` accepts it.

    Both fields concatenate the devices' parts along axis 0, which is the axis that `shard_map`
    splits.
    """

    offsets: Any
    """`int32[devices * (sequence_capacity + 1)]`: each device's offsets into its own rows."""
    sources: Any
    """`int32[devices * row_capacity]`: the index of each sharded row in the unsharded array."""

    def deal(self, array: Any) -> Any:
        """Gather the rows of `array`, `[rows, ...]`, into `[devices * row_capacity, ...]`.

        Each device's rows are contiguous and padded with zeros. A NumPy array stays on the host.
        """
        is_used = self._check_row_count(len(array))
        if isinstance(array, np.ndarray) and isinstance(self.sources, np.ndarray):
            sharded = np.zeros((len(is_used), *array.shape[1:]), array.dtype)
            sharded[is_used] = array[self.sources[is_used]]
            return sharded
        return jnp.take(_replicate_first_axis(array), self.sources, 0, mode="fill", fill_value=0)

    def collect(self, dealt: Any, rows: int) -> jax.Array:
        """Invert `deal`: scatter `dealt`, `[devices * row_capacity, ...]`, into `[rows, ...]`.

        Rows that belong to no sequence are zero.
        """
        if len(dealt) != len(self.sources):
            raise ValueError(f"the devices hold {len(self.sources)} rows; got {len(dealt)}")
        self._check_row_count(rows)
        dealt = _replicate_first_axis(dealt)
        unsharded = jnp.zeros_like(dealt, shape=(rows, *dealt.shape[1:]))
        return unsharded.at[self.sources].set(dealt, mode="drop")

    def _check_row_count(self, rows: int) -> Any:
        """Check that `sources` is within `rows`. Return its non-padding mask, or None if traced."""
        if (sources := on_host(self.sources)) is None:
            return None
        is_used = sources != _PADDING_ROW
        if (required := sources[is_used].max(initial=-1) + 1) > rows:
            raise ValueError(f"the offsets reach row {required}, but the array has {rows}")
        return is_used


class Balance(NamedTuple):
    """The assignment of whole sequences to devices that `balance` returns."""

    rows: tuple[Shards, ...]
    """The sharding of token rows, for each array of offsets that was given."""
    sequences: Shards
    """The sharding of arrays that have one row for each sequence."""
    work: np.ndarray
    """`float[devices]`: the total work of each device."""


def balance(
    *offsets: Any,
    devices: int,
    work: Any = None,
    max_rows: int | None = None,
    max_sequences: int | None = None,
) -> Balance:
    """Assign whole sequences to devices, so as to minimise the maximum work of a device.

    Args:
        offsets: `int[sequences + 1]` offsets of the queries, and then of the keys if they differ.
        devices: The number of devices.
        work: `float[sequences]`, the cost of each sequence. The default is its query length times
            its key length.
        max_rows, max_sequences: The capacity of each device, which fixes the shapes. The default is
            what this batch needs, rounded up by at most a quarter so that shapes recur.
    """
    _check_positive_int("devices", devices)
    offset_arrays = [
        _validate_offsets(f"offsets[{i}]", offset_array) for i, offset_array in enumerate(offsets)
    ]
    if len({len(offset_array) for offset_array in offset_arrays}) != 1:
        raise ValueError(f"offsets must be tables of one length; got {[*map(len, offset_arrays)]}")
    sequence_count = len(offset_arrays[0]) - 1
    work = np.asarray(
        np.diff(offset_arrays[0]) * np.diff(offset_arrays[-1]) if work is None else work, float
    )
    if work.shape != (sequence_count,) or not (np.isfinite(work) & (work >= 0)).all():
        raise ValueError(
            f"`work` must be {sequence_count} finite numbers, none negative; got {work}"
        )

    device_indices = _assign_longest_first(work, devices)
    _improve_by_swaps(device_indices, work, devices)
    device_sequences = [np.flatnonzero(device_indices == device) for device in range(devices)]
    sequence_capacity = _get_capacity(
        "max_sequences", max(map(len, device_sequences)), max_sequences
    )

    def build_row_shards(offset_array: np.ndarray, row_limit: int | None) -> Shards:
        return _build_shards(
            [(offset_array[x], offset_array[x + 1]) for x in device_sequences],
            sequence_capacity,
            row_limit,
        )

    rows = tuple(build_row_shards(offset_array, max_rows) for offset_array in offset_arrays)
    return Balance(
        rows,
        build_row_shards(np.arange(sequence_count + 1), sequence_capacity),
        np.bincount(device_indices, work, devices),
    )


def split_keys(offsets: Any, *, devices: int, max_rows: int | None = None) -> Shards:
    """Split every sequence into `devices` contiguous parts of near-equal length, in device order.

    `offsets` is `int[sequences + 1]`. `max_rows` is each device's capacity, as for `balance`.
    """
    _check_positive_int("devices", devices)
    offset_array = _validate_offsets("offsets", offsets)
    split_points = (
        offset_array[:-1] + np.diff(offset_array) * np.arange(devices + 1)[:, None] // devices
    )
    return _build_shards([*itertools.pairwise(split_points)], len(offset_array) - 1, max_rows)


def merge_by_lse(
    out: jax.Array, lse: jax.Array, axis_name: Hashable
) -> tuple[jax.Array, jax.Array]:
    """Under `shard_map`, merge each device's partial attention into attention over all keys.

    Args:
        out: `[..., head_dim]`, the attention output over this device's keys.
        lse: `[...]`, the natural log-sum-exp of each row. Either infinity marks a row with no key.
        axis_name: The mesh axis that the keys are split over.

    Returns:
        The merged `out` and `lse`. A row with no key on any device is zero, with an lse of -inf.
    """
    if lse.shape != out.shape[:-1]:
        raise ValueError(f"`lse` must have shape {list(out.shape[:-1])}; got {list(lse.shape)}")
    lse = jnp.where(jnp.isinf(lse), -jnp.inf, lse.astype(jnp.float32))
    # The maximum cancels, so it needs no gradient. Clipping it avoids -inf minus -inf.
    max_lse = jax.lax.pmax(jax.lax.stop_gradient(lse), axis_name).clip(jnp.finfo(jnp.float32).min)
    weight = jnp.exp(lse - max_lse)
    weight_sum, weighted_sum = jax.lax.psum((weight, out * weight[..., None]), axis_name)
    divisor = jnp.where(weight_sum == 0, 1, weight_sum)
    merged_lse = jnp.where(weight_sum == 0, -jnp.inf, max_lse + jnp.log(divisor))
    return (weighted_sum / divisor[..., None]).astype(out.dtype), merged_lse


def _assign_longest_first(work: np.ndarray, devices: int) -> np.ndarray:
    """Return each sequence's device, by the longest-processing-time-first heuristic.

    In decreasing order of `work`, each sequence goes to the least loaded device. Sequences with no
    work are assigned round-robin.
    """
    device_indices = np.arange(len(work)) % devices
    loads = [(0.0, device) for device in range(devices)]
    for sequence in np.argsort(-work, kind="stable")[: np.count_nonzero(work)]:
        load, device_indices[sequence] = loads[0]
        heapq.heapreplace(loads, (load + work[sequence], loads[0][1]))
    return device_indices


def _improve_by_swaps(device_indices: np.ndarray, work: np.ndarray, devices: int) -> None:
    """Update `device_indices` in place, by swaps that reduce the most loaded device's work."""
    lower_bound = max(work.sum() / devices, work.max(initial=0))
    # Each device has one extra candidate with no work. A swap with that is a plain move.
    candidate_work = np.concatenate([work, np.zeros(devices)])
    while True:
        loads = np.bincount(device_indices, work, devices)
        busiest = loads.argmax()
        if loads[busiest] <= _IMBALANCE_TOLERANCE * lower_bound:
            return
        candidate_devices = np.concatenate([device_indices, np.arange(devices)])
        busiest_sequences = np.flatnonzero(device_indices == busiest)
        moved_work = work[busiest_sequences, None] - candidate_work
        new_max = np.maximum(loads[busiest] - moved_work, loads[candidate_devices] + moved_work)
        outgoing, incoming = np.unravel_index(new_max.argmin(), new_max.shape)
        if new_max[outgoing, incoming] >= loads[busiest] * (1 - 1e-9):  # Ignore rounding error.
            return
        device_indices[busiest_sequences[outgoing]] = candidate_devices[incoming]
        if incoming < len(work):
            device_indices[incoming] = busiest


def _build_shards(
    row_ranges: Sequence[tuple[np.ndarray, np.ndarray]], sequence_count: int, max_rows: int | None
) -> Shards:
    """Return the `Shards` for `row_ranges`, the begins and ends of each device's sequences."""
    row_capacity = _get_capacity(
        "max_rows", max(int((ends - begins).sum()) for begins, ends in row_ranges), max_rows
    )
    offsets = np.zeros((len(row_ranges), sequence_count + 1), np.int32)
    sources = np.full((len(row_ranges), row_capacity), _PADDING_ROW, np.int32)
    for device_offsets, device_sources, (begins, ends) in zip(
        offsets, sources, row_ranges, strict=True
    ):
        lengths = ends - begins
        device_offsets[1:] = np.pad(lengths, (0, sequence_count - len(lengths))).cumsum()
        device_sources[: device_offsets[-1]] = np.arange(device_offsets[-1]) + np.repeat(
            begins - device_offsets[: len(begins)], lengths
        )
    return Shards(offsets.ravel(), sources.ravel())


def _get_capacity(name: str, required: int, requested: int | None) -> int:
    """Return `requested`, or if it is None, `required` rounded up by at most a quarter."""
    if requested is None:
        step = 1 << max(required.bit_length() - 3, 0)
        return max(round_up(required, step), 1)
    _check_positive_int(name, requested)
    if required > requested:
        raise ValueError(f"`{name}` is {requested}, but one device needs {required}")
    return requested


def _check_positive_int(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive int; got {value!r}")


def _validate_offsets(name: str, offsets: Any) -> np.ndarray:
    if isinstance(offsets, jax.core.Tracer):
        raise ValueError(f"`{name}` is traced, but its values decide shapes; plan outside jax.jit")
    offset_array = np.asarray(offsets)
    if offset_array.ndim != 1 or not offset_array.size or offset_array.dtype.kind not in "iu":
        raise ValueError(f"`{name}` must be [sequences + 1] integers; got {offset_array!r}")
    offset_array = offset_array.astype(np.int64)
    is_invalid = (np.diff(offset_array, prepend=0) < 0) | (offset_array >= _PADDING_ROW)
    if is_invalid.any():
        position = is_invalid.argmax()
        raise ValueError(
            f"`{name}` must be non-negative, non-decreasing and within 32 bits, but has "
            f"{offset_array[position]} at position {position}"
        )
    return offset_array


def _replicate_first_axis(array: Any) -> jax.Array:
    """Return `array` with axis 0 replicated: JAX cannot index an explicitly sharded axis."""
    array = jnp.asarray(array)
    sharding = jax.typeof(array).sharding
    if sharding.spec[0] is None:
        return array
    return jax.reshard(array, jax.P(None, *sharding.spec[1:]))
