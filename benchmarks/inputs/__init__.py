"""The workloads of the benchmarks: sequence lengths, kernels and their calls."""
