"""Kernels as a Helion author naturally writes them, each with its reference and benchmark sizes."""
