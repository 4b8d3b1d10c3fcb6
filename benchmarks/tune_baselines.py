"""Tune the named hand-written baselines, or all of them, with the cost model; save the settings.

Each search starts from the saved setting.
"""

import argparse
import itertools
from collections.abc import Mapping

import jax

from benchmarks.baselines import best_settings
from benchmarks.baselines.baseline import Baseline
from benchmarks.baselines.registry import BASELINES, CHIPS
from benchmarks.baselines.search import search_setting


def main(baselines: Mapping[str, Baseline] = BASELINES) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(baselines))
    parser.add_argument("--missing", action="store_true", help="keep the settings already saved")
    parser.add_argument(
        "--restart", action="store_true", help="start from the initial settings, not the saved ones"
    )
    options = parser.parse_args()
    for name in options.names or baselines:
        for case, chip in itertools.product(baselines[name].cases, CHIPS):
            saved = best_settings.load_settings().get((name, case, chip))
            if options.missing and saved is not None:
                continue
            result = search_setting(baselines[name], case, chip, None if options.restart else saved)
            best_settings.save_settings(
                best_settings.load_settings() | {(name, case, chip): result}
            )
            jax.clear_caches()  # Each search caches large traces that the next does not reuse.
            status = "unchanged" if result == saved else "changed"
            print(name, case, chip, result, status, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
