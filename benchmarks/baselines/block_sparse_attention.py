"""The attention kernel of tokamax's `moba`, without the routing that selects its blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.baselines.baseline import Baseline, Call, make_doubling_range
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.serving_mixes import make_abstract_array
from benchmarks.inputs.workloads import block_sparse_attention as workload
from helion_pallas.chips import Chip


def run_moba(q: Any, k: Any, v: Any, selected: Any) -> Any:
    """Run MoBA on `[1, heads, tokens, head_dim]` arrays, with blocks from `select_blocks`."""
    kernel = import_tokamax_module("experimental.moba.pallas_mosaic_tpu_kernel")
    earlier_blocks = selected[None, :, :, 1:]  # The kernel adds the diagonal block itself.
    return kernel._flash_moba_pallas(
        q, k, v, earlier_blocks, workload.SCALE, workload.BLOCK_SIZE, interpret=False
    )


class Moba(Baseline):
    """Tokamax's `moba`, in float32. A launch takes as many heads as SMEM has indices for."""

    cases = (workload.CASE,)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        q = make_abstract_array(1, setting["heads"], workload.TOKEN_COUNT, workload.HEAD_DIM)
        head_groups = np.split(workload.select_blocks(), workload.HEADS // setting["heads"])

        def run_head_groups(*launches: Any) -> list[Any]:
            return [run_moba(*arguments) for arguments in launches]

        return Call(run_head_groups, tuple((q, q, q, selected) for selected in head_groups))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"heads": workload.HEADS // 2}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"heads": make_doubling_range(1, workload.HEADS)}
