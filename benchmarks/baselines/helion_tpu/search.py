"""Run a pass with given settings, and search for the settings with the lowest modelled time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import helion_pallas as hp
from benchmarks.baselines.helion_tpu.launch import (
    UnusableSettingError,
    build_stage_function,
    count_setting,
    get_loop_lengths,
)
from benchmarks.baselines.helion_tpu.passes import Pass, Stage
from benchmarks.baselines.helion_tpu.settings import Setting, get_initial_settings
from helion_pallas.perf.local_search import run_local_search


def build_pass_function(
    attention_pass: Pass, settings: Sequence[Setting], chip: str
) -> Callable[..., tuple[Any, ...]]:
    """Return a JAX function of `attention_pass.arguments`, given one setting per stage.

    It accepts other offsets only if the maximum lengths are unchanged, and if query and key offsets
    that were equal remain equal.
    """
    stages = attention_pass.plans[1 if settings[0].loop == "single tile" else 0]
    functions = [
        build_stage_function(stage, setting, attention_pass, chip)
        for stage, setting in zip(stages, settings, strict=True)
    ]

    def run_pass(*args: Any) -> tuple[Any, ...]:
        arrays = attention_pass.prepare(dict(zip(attention_pass.arguments, args, strict=True)))
        for stage, run_stage in zip(stages, functions, strict=True):
            arrays |= run_stage(stage.select_arguments(arrays))
        return tuple(arrays[name] for name in attention_pass.results)

    return run_pass


def search_settings(attention_pass: Pass, chip: str) -> list[Setting]:
    """Return one setting per stage of the plan with the lowest modelled time on `chip`."""

    def estimate_seconds(stage: Stage, setting: Setting) -> float:
        try:
            function, operands, _ = count_setting(stage, setting, attention_pass, chip)
        except UnusableSettingError:
            return math.inf
        return hp.estimate(function, operands, chip=chip).seconds

    def search_stage(stage: Stage) -> tuple[float, Setting | None]:
        initial_settings = get_initial_settings(
            *get_loop_lengths(stage, attention_pass), has_inner_loop=stage.outer != "both"
        )
        if not initial_settings:
            return math.inf, None
        costs = run_local_search(
            initial_settings, Setting.get_neighbors, functools.partial(estimate_seconds, stage)
        )
        best_setting = min(costs, key=costs.__getitem__)
        return costs[best_setting], best_setting

    plans = [[*map(search_stage, stages)] for stages in attention_pass.plans]
    best_plan = min(plans, key=lambda plan: sum(time for time, _ in plan))
    return [setting for _, setting in best_plan if setting]
