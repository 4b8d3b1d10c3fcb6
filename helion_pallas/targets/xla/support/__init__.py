"""The library whose definitions are copied into generated modules. It imports only JAX."""
