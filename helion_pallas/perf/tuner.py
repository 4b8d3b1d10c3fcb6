"""`hp.tune`: a local search for the config with the lowest modelled or measured time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from helion_pallas.config import Config
from helion_pallas.errors import CompileError
from helion_pallas.perf.local_search import run_local_search
from helion_pallas.perf.trial import Trial
from helion_pallas.perf.tuning import Tuning
from helion_pallas.perf.work_budget import WorkLimitError
from helion_pallas.targets import pallas, triton, xla

_MIN_BLOCK_SIZE = 32
_MAX_BLOCK_SIZE = 4096
_MAX_GPU_BLOCK_SIZE = 256


def tune(
    function: Any, *args: Any, target: str = "auto", config: Config | None = None, **kwargs: Any
) -> Tuning:
    """Search from `config` for the fastest config of `function(*args, **kwargs)` on `target`.

    `function` is a Helion kernel, or a function that takes `target` and `config` by keyword, as the
    examples do. Calls are timed if they can run on `target`. They are modelled if it names a TPU
    that is not attached, or if floats are given as `jax.ShapeDtypeStruct`. The search skips a
    config that does not compile or has too many iterations to simulate, unless it is `config`. On a
    GPU it also skips one whose results with TMA descriptors differ from those with pointers.
    """
    trial = Trial(function, args, kwargs, target)
    if trial.chip:
        get_target_neighbors = _get_tpu_neighbors
    elif trial.target == "triton":
        get_target_neighbors = _get_gpu_neighbors
    else:
        get_target_neighbors = _get_xla_neighbors
    initial_config = config or Config()

    def evaluate_config(config: Config) -> float:
        try:
            needs_check = config.tma and config is not initial_config and trial.target == "triton"
            if needs_check and not trial.have_equal_results(config, replace(config, tma=False)):
                return math.inf
            return trial.get_seconds(config)
        except CompileError, WorkLimitError:
            if config is initial_config:
                raise
            return math.inf
        finally:
            evaluated.add(config)
            progress_bar.update()

    def get_neighbors(config: Config) -> list[Config]:
        neighbors = [*get_target_neighbors(config)]
        progress_bar.total = len(evaluated.union(neighbors))
        return neighbors

    evaluated: set[Config] = set()
    title = f"Tuning {trial.name} for {trial.target}"
    with tqdm(desc=title, total=1, unit="config", disable=None) as progress_bar:
        costs = run_local_search([initial_config], get_neighbors, evaluate_config)
    best = min(costs, key=costs.__getitem__)
    return Tuning(trial.name, trial.target, trial.method, best, costs[best], costs[initial_config])


def _get_tpu_neighbors(config: Config) -> Iterator[Config]:
    for transpose in (True, False):
        yield replace(config, transpose=transpose)
    for sizes in _get_size_neighbors(config.block_sizes or pallas.DEFAULT_BLOCK_SIZES):
        yield replace(config, block_sizes=sizes)
    for sizes in _get_size_neighbors(config.fetch_sizes or pallas.DEFAULT_DMA_BLOCK_SIZES):
        yield replace(config, fetch_sizes=sizes)
    for scheduler in ("batched", "stacked"):
        yield replace(config, scheduler=scheduler)
    if config.scheduler:
        for lanes in (2, 4, 8, 16):
            yield replace(config, lanes=lanes)


def _get_xla_neighbors(config: Config) -> Iterator[Config]:
    for sizes in _get_size_neighbors(config.block_sizes or xla.DEFAULT_BLOCK_SIZES):
        yield replace(config, block_sizes=sizes)
    yield replace(config, constrain_layout=not config.constrain_layout)
    yield replace(config, force_fusion=not config.force_fusion)


def _get_gpu_neighbors(config: Config) -> Iterator[Config]:
    for sizes in _get_size_neighbors(config.block_sizes or triton.DEFAULT_BLOCK_SIZES):
        if max(sizes) <= _MAX_GPU_BLOCK_SIZE:
            yield replace(config, block_sizes=sizes)
    for warps in (4, 8):
        yield replace(config, num_warps=warps)
    for stages in (2, 3, 4):
        yield replace(config, num_stages=stages)
    for tma in (True, False):
        yield replace(config, tma=tma)


def _get_size_neighbors(sizes: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Yield `sizes`, and `sizes` with one or both entries doubled or halved."""
    factors = (1, 1), (2, 1), (1, 2), (2, 2), (0.5, 1), (1, 0.5), (0.5, 0.5)
    for outer_factor, inner_factor in factors:
        pair = int(sizes[0] * outer_factor), int(sizes[1] * inner_factor)
        if all(_MIN_BLOCK_SIZE <= size <= _MAX_BLOCK_SIZE and size % 8 == 0 for size in pair):
            yield pair
