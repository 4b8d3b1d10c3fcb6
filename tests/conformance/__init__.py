"""Small Helion kernels with inputs and references, for any backend. See docs/conformance.md."""
