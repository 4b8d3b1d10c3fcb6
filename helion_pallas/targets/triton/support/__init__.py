"""The library that generated Triton modules copy from."""
