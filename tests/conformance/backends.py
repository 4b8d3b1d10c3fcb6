"""Backends: functions of `(kernel, tile_size)` that return a callable on CPU tensors.

A `tile_size` of None selects the backend's default.
"""

import contextlib
import pkgutil
import warnings
from functools import partial
from unittest import mock

import helion
import torch

import helion_pallas as hp
from benchmarks.baselines.stock_helion import patch_libdevice_for_interpreter

TILE_SIZES = {"small": 16, "default": None}


def compile_with_helion_pallas(target, kernel, tile_size):
    return hp.compile(kernel, target, tile_size and hp.Config(block_sizes=(tile_size, tile_size)))


@contextlib.contextmanager
def patch_helion_for_cpu():
    # Eager `hl.dot` calls this overload, which torch has only for GPUs.
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    # A barrier makes the kernel persistent, and the interpreter runs one program at a time.
    single_program = mock.patch.object(helion.runtime, "get_num_sm", lambda *_, **__: 1)
    with (
        single_program,
        patch_libdevice_for_interpreter(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            library._destroy()


def compile_with_stock_helion(kernel, tile_size, *, config_overrides=None, **settings):
    """Return a callable that runs `kernel` on stock Helion with the Helion `settings`.

    `config_overrides` replaces entries of Helion's default config.
    """
    stock_kernel = helion.kernel(kernel.fn, static_shapes=True, autotune_effort="none", **settings)

    def call_kernel(*arguments):
        with patch_helion_for_cpu():
            if "ref_mode" in settings:
                return stock_kernel(*arguments)
            bound = stock_kernel.bind(arguments)
            config = {**bound.config_spec.default_config(), **(config_overrides or {})}
            if tile_size:
                config["block_sizes"] = [tile_size] * len(config["block_sizes"])
            return bound.compile_config(helion.Config(**config))(*arguments)

    return call_kernel


TARGET_BACKENDS = {
    target: partial(compile_with_helion_pallas, target) for target in ("interpret", "xla", "triton")
}
BACKENDS = TARGET_BACKENDS | {
    "helion-eager": partial(compile_with_stock_helion, ref_mode=helion.RefMode.EAGER),
    "helion-triton": partial(compile_with_stock_helion, backend="triton"),
    "helion-pallas": partial(compile_with_stock_helion, backend="pallas", pallas_interpret=True),
}


def get_backend(name):
    """Return the backend `name`, which is a key of `BACKENDS` or `module:function`."""
    if ":" in name:
        return pkgutil.resolve_name(name)
    if name not in BACKENDS:
        raise ValueError(f"a backend is one of {', '.join(BACKENDS)}, or module:function")
    return BACKENDS[name]
