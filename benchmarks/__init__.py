"""Benchmarks. Each top-level module, and `calibration`, runs as `python -m benchmarks.NAME`.

The other packages support them: `inputs` defines the workloads, `baselines` the implementations to
compare with, `cpu` and `gpu` the timed cases, and `common` the code that they share.
"""
