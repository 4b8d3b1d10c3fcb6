"""Implementations from other projects that the benchmarks compare with.

`registry` lists the hand-written TPU kernels. Each is a `Baseline`, which `search` tunes.
"""
