"""Count the Helion baseline at its best settings, on GDPA with no activation."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.baselines.helion_tpu import passes
from benchmarks.baselines.helion_tpu.launch import UnusableSettingError, count_setting
from benchmarks.baselines.helion_tpu.settings import COUNTED_SETTINGS, Setting
from helion_pallas.chips import DEFAULT_CHIP
from helion_pallas.perf import Counts


@dataclass(frozen=True)
class BaselineCounts:
    """The counts of a pass, with the best setting chosen for each of its kernels.

    Attributes:
        counts: The counts of `settings`.
        settings: For each kernel, the setting with the lowest counted time. Bytes break ties.
        min_hbm_bytes: The lowest HBM traffic of any settings, which may be slower ones.
    """

    counts: Counts
    settings: list[Setting]
    min_hbm_bytes: int


def count_best_settings(
    direction: passes.Direction,
    *arguments: Any,
    chip: str = DEFAULT_CHIP,
    settings: Sequence[Setting] = COUNTED_SETTINGS,
) -> BaselineCounts:
    """Count each of `settings` on abstract `(q, k, v, q_offsets, kv_offsets)`; return the best.

    Raises:
        ValueError: If no setting can run one of the kernels.
    """
    attention_pass = passes.describe_pass(passes.RAW_GDPA, direction, *arguments)
    reasons: list[str] = []

    def count_usable_settings(stage: passes.Stage) -> dict[Setting, Counts]:
        counts_by_setting = {}
        for setting in settings:
            if (setting.loop == "single tile") != (stage.outer == "both"):
                continue
            try:
                _, _, counts = count_setting(stage, setting, attention_pass, chip)
                counts_by_setting[setting] = counts
            except UnusableSettingError as error:
                reasons.append(f"\n  {stage.name} with {setting}: {error}")
        return counts_by_setting

    plans = []
    for stages in attention_pass.plans:
        plan = [count_usable_settings(stage) for stage in stages]
        if all(plan):
            plans.append(plan)
    if not plans:
        raise ValueError(f"no setting can run {direction} on {chip}:{''.join(reasons)}")
    counts, best = min(map(_select_fastest, plans), key=lambda pair: _get_sort_key(pair[0]))
    bytes_per_plan = (
        sum(min(x.hbm_bytes for x in counts_by_setting.values()) for counts_by_setting in plan)
        for plan in plans
    )
    return BaselineCounts(counts, best, min(bytes_per_plan))


def _select_fastest(plan: Sequence[dict[Setting, Counts]]) -> tuple[Counts, list[Setting]]:
    """Choose the fastest setting of each stage. Return the summed counts and those settings."""
    best = [
        min(counts_by_setting.items(), key=lambda item: _get_sort_key(item[1]))
        for counts_by_setting in plan
    ]
    total = functools.reduce(operator.add, (counts for _, counts in best))
    return total, [setting for setting, _ in best]


def _get_sort_key(counts: Counts) -> tuple[float, int]:
    return counts.seconds, counts.hbm_bytes
