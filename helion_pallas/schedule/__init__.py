"""The schedule of any loop nest, as data: block maps, tile sizes and the order of loops."""
