"""Tune only the serving baselines, with the options of `benchmarks.tune_baselines`."""

from benchmarks import tune_baselines
from benchmarks.baselines.registry import SERVING_BASELINES

if __name__ == "__main__":
    tune_baselines.main(SERVING_BASELINES)
