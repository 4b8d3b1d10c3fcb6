"""Run Mosaic's layout passes on exported kernels, without a TPU."""
