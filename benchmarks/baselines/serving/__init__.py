"""Hand-written TPU kernels for serving: paged attention, latent attention and the indexer."""
