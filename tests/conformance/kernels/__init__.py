"""The corpus, with one module per topic. The `case` decorator adds a kernel to it."""
