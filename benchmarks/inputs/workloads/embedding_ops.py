"""The sizes of the embedding bag, and of the conversions to and from padded rows."""

from typing import Any

import numpy as np

from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array

HIDDEN_SIZE, TABLE_ROWS, EMBEDDING_DIM = 256, 1_000_000, 128
BAG_SIZES = np.random.default_rng(0).integers(1, 100, 1024).astype(np.int32)


def make_bag_arguments() -> tuple[Any, ...]:
    """Return the arguments of `embedding_bag_kernel`, with an abstract float32 table."""
    indices = np.random.default_rng(1).integers(0, TABLE_ROWS, BAG_SIZES.sum(), np.int32)
    table = make_abstract_array(TABLE_ROWS, EMBEDDING_DIM, dtype="float32")
    return table, indices, compute_offsets(BAG_SIZES)
