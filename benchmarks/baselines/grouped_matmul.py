"""Hand-written grouped matmuls: JAX's megablox, and tokamax's `gmm_v2` and `tgmm_v2`.

gmm maps `x[m, k]` and `weights[groups, k, n]` to `[m, n]`. tgmm, its weight gradient, maps
`x[m, k]` and `grad_out[m, n]` to `[groups, k, n]`. Results have the dtype of `x`.
"""

import functools
import importlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from benchmarks.baselines.baseline import Baseline, Call, Setting, make_doubling_range
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.workloads import grouped_matmul as workload
from helion_pallas.chips import Chip

# The package's attribute `gmm` is a function, which shadows this module.
_megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
_TILE_SIZES: dict[str, Sequence[int]] = {
    "tile_k": make_doubling_range(512, workload.IN_FEATURES),
    "tile_n": (512, 1024, 1792, 2048, 3584, 7168, 14_336),  # Divisors of `OUT_FEATURES`.
    "tile_m": make_doubling_range(128, 2048),
}

type Tiling = tuple[int, int, int]  # The tile sizes along m, k and n.


def run_megablox_gmm(x: Any, weights: Any, group_sizes: Any, tiling: Tiling) -> Any:
    return _megablox.gmm(x, weights, group_sizes, x.dtype, tiling)


def run_megablox_tgmm(x: Any, grad_out: Any, group_sizes: Any, tiling: Tiling) -> Any:
    # Megablox takes `x.T` and transposes it back before its kernel. XLA cancels the two transposes
    # and the cost model does not, so `x_transposed` cancels them while tracing.
    x_transposed = SimpleNamespace(
        shape=x.shape[::-1],
        ndim=x.ndim,
        dtype=x.dtype,
        size=x.size,
        itemsize=x.dtype.itemsize,
        swapaxes=lambda *_: x,
    )
    return _megablox.tgmm.__wrapped__(x_transposed, grad_out, group_sizes, x.dtype, tiling)


def run_gmm_v2(x: Any, weights: Any, group_sizes: Any, **options: Any) -> Any:
    """Call `gmm_v2` with `options`. Without `tile_info`, tokamax chooses the tile sizes."""
    kernel = import_tokamax_module("gmm_v2.gmm_v2")
    return kernel.gmm_v2(x, weights, group_sizes, preferred_element_type=x.dtype, **options)


def run_tgmm_v2(x: Any, grad_out: Any, group_sizes: Any, **options: Any) -> Any:
    """Call `tgmm_v2` with `options`. Without `tile_info`, tokamax chooses the tile sizes."""
    kernel = import_tokamax_module("gmm_v2.tgmm_v2")
    return kernel.tgmm_v2(
        x, grad_out, group_sizes, len(group_sizes), preferred_element_type=x.dtype, **options
    )


def make_tile_sizes(**fields: int) -> Any:
    """Return tokamax's `TileSizes(**fields)`, the `tile_info` of `gmm_v2` and `tgmm_v2`."""
    return import_tokamax_module("gmm_v2.gmm_v2").TileSizes(**fields)


class Megablox(Baseline):
    """JAX's kernels, whose tiles along m are aligned in `x` and not in each group."""

    cases = tuple(workload.CASES)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        function = run_megablox_gmm if workload.CASES[case][0] == "gmm" else run_megablox_tgmm
        tiling = setting["tile_m"], setting["tile_k"], setting["tile_n"]
        return Call(functools.partial(function, tiling=tiling), workload.make_arguments(case))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        """Return a common setting, since the default of 128 in each dimension is far slower."""
        return {"tile_k": 1024, "tile_n": 1024, "tile_m": 512}

    def get_initial_settings(self, case: str, chip: Chip) -> list[Setting]:
        """Return the default, and a setting with all of k in one tile, which stays in VMEM."""
        default = frozendict(self.get_default_setting(case, chip))
        return [default, default | {"tile_k": workload.IN_FEATURES, "tile_m": 256}]

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return _TILE_SIZES


class GmmV2(Baseline):
    """Tokamax's kernels. They compute a partial tile in multiples of `tile_m // bucket_count`."""

    cases = tuple(workload.CASES)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        function = run_gmm_v2 if workload.CASES[case][0] == "gmm" else run_tgmm_v2
        bucket_base = setting["tile_m"] // setting.pop("bucket_count")
        options = {
            "tile_info": make_tile_sizes(bucket_base=bucket_base, **setting),
            "vmem_limit_bytes": chip.info.vmem_capacity_bytes,
        }
        return Call(functools.partial(function, **options), workload.make_arguments(case))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        """Return a setting that fits every chip, with all of k in one tile as tokamax prefers."""
        tile_sizes = {"tile_k": workload.IN_FEATURES, "tile_n": 1024, "tile_m": 512}
        return tile_sizes | {"bucket_count": 4, "lhs_buffer_count": 2, "rhs_buffer_count": 3}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        buffer_counts = {"lhs_buffer_count": (2, 3), "rhs_buffer_count": (2, 3)}
        return _TILE_SIZES | {"bucket_count": (1, 2, 4)} | buffer_counts
