"""Tune the Helion TPU baseline with the cost model, and save its settings. Takes half an hour."""

import itertools
import multiprocessing

from benchmarks.baselines.helion_tpu import best_settings, passes
from benchmarks.baselines.helion_tpu.search import search_settings
from benchmarks.baselines.helion_tpu.settings import Setting
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes


def tune_case(case: best_settings.Case) -> list[Setting]:
    chip, kernel, direction, mix = case
    arguments = make_abstract_arguments(*make_length_mixes()[mix])
    settings = search_settings(passes.describe_pass(kernel, direction, *arguments), chip)
    print(*case, *settings, sep=" | ", flush=True)
    return settings


def main() -> None:
    directions = "forward", "backward"
    cases = [*itertools.product(("v6e", "7x"), passes.KERNELS, directions, make_length_mixes())]
    with multiprocessing.get_context("spawn").Pool() as pool:
        best_settings.save_settings(dict(zip(cases, pool.map(tune_case, cases, 1), strict=True)))


if __name__ == "__main__":
    main()
