"""Fit the cost model to published TPU timings, and evaluate it on held-out timings."""
