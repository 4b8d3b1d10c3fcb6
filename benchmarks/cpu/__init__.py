"""The cases and the timing loop of the CPU benchmarks."""
