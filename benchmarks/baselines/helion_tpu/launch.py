"""Run one stage on Helion's Pallas backend, and reject settings that would give wrong results."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import helion
import jax
import jax.numpy as jnp
import numpy as np
from helion.runtime.pallas import launcher

from benchmarks.baselines.helion_tpu.passes import Arrays, Pass, Stage
from benchmarks.baselines.helion_tpu.settings import Setting
from helion_pallas.chips import Chip, get_chip
from helion_pallas.perf import Counts, count


class UnusableSettingError(ValueError):
    """The baseline cannot run the given arguments with the given setting."""


class Lengths(NamedTuple):
    """The outer and inner loop extents of each sequence whose outer loop is not empty."""

    outer: np.ndarray
    inner: np.ndarray


def get_loop_lengths(stage: Stage, attention_pass: Pass) -> Lengths:
    q_lens = np.diff(attention_pass.operands["q_offsets"])
    kv_lens = np.diff(attention_pass.operands["kv_offsets"])
    outer, inner = (kv_lens, q_lens) if stage.outer == "keys" else (q_lens, kv_lens)
    return Lengths(outer[outer > 0], inner[outer > 0])


def count_setting(
    stage: Stage, setting: Setting, attention_pass: Pass, chip: str
) -> tuple[Callable[[Arrays], Arrays], Arrays, Counts]:
    """Return the stage's JAX function, its operands and its counts.

    Raise `UnusableSettingError` if Helion rejects `setting` or its buffers exceed VMEM.
    """
    function = build_stage_function(stage, setting, attention_pass, chip)
    operands = stage.select_arguments(attention_pass.operands)
    counts = count(function, operands, chip=chip)
    if counts.vmem_bytes > get_chip(chip).info.vmem_capacity_bytes:
        raise UnusableSettingError(f"the buffers take {counts.vmem_bytes:,} bytes of VMEM")
    return function, operands, counts


def build_stage_function(
    stage: Stage, setting: Setting, attention_pass: Pass, chip: str
) -> Callable[[Arrays], Arrays]:
    """Return a JAX function that maps the named operands of `stage` to its named results.

    Raises:
        UnusableSettingError: Here, or when the function is traced.
    """
    max_len = int(get_loop_lengths(stage, attention_pass).inner.max(initial=0))
    if setting.loop == "single tile" and max_len > setting.grouping * setting.outer_block:
        raise UnusableSettingError(f"{max_len} rows overflow the tile of {setting}")

    def run_stage(arrays: Arrays) -> Arrays:
        # Helion keeps state from one trace to the next, so each creates a new kernel. Fast
        # math lets it drop the masks that follow a matmul of masked operands.
        kernel = helion.kernel(
            stage.kernel,
            config=setting.config,
            static_shapes=True,
            backend="pallas",
            fast_math=True,
        )
        options = {
            "window_limiter": _make_window_limiter(setting, max_len),
            "block": setting.fixed_block,
        }
        arguments = stage.select_arguments(
            {**arrays, **stage.constants, **options, "transposed": setting.transposed}
        )
        with _configure_helion(get_chip(chip)) as windows:
            try:
                results = kernel.jax_fn(*arguments.values())
            except helion.exc.Base as error:
                raise UnusableSettingError(f"Helion rejects the setting: {error}") from error
        # Under a JAX trace Helion leaves this check to its caller, and would give wrong results.
        if setting.is_resident and max_len > (window := windows[-1]):
            raise UnusableSettingError(f"{max_len} rows overflow its resident window of {window}")
        return dict(zip(stage.results, jax.tree.leaves(results), strict=True))

    # `jax.jit` lets `count` and `estimate` share one trace.
    return jax.jit(run_stage)


def _make_window_limiter(setting: Setting, max_len: int) -> jax.Array | None:
    """Return zeros of length `max_len` that limit the resident window, or None if there is none.

    Helion fetches the whole window for every sequence and has no option for its size, but it caps
    the window at the length of the shortest array that the inner loop subscripts.
    """
    return jnp.zeros((max(max_len, 1), 1, 1)) if setting.is_resident else None


@contextmanager
def _configure_helion(chip: Chip) -> Iterator[list[int]]:
    """Make Helion compile for `chip`. Yield a list that records its resident window sizes."""
    windows: list[int] = []
    choose_window = launcher.compact_ordered_physical_window

    def record_window(*args: Any, **kwargs: Any) -> int:
        # Helion tries a window without a transposed copy, then with one, and keeps the last to fit.
        if window := choose_window(*args, **kwargs):
            windows.append(window)
        return window

    with (
        # Helion would otherwise keep the capacity of the first chip used in this process.
        mock.patch.object(launcher, "_CACHED_VMEM_LIMIT_BYTES", chip.info.vmem_capacity_bytes),
        mock.patch.object(launcher, "compact_ordered_physical_window", record_window),
        # Helion logs a traceback for each config that it rejects.
        mock.patch.object(logging.getLogger("helion.runtime.kernel"), "disabled", True),
        # Its generated code asks for int64, and uses a deprecated form of `emit_pipeline`.
        warnings.catch_warnings(action="ignore"),
    ):
        yield windows
