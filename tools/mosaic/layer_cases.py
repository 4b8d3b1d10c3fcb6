"""Cases of grouped matmul, the delta rule, block-sparse attention, embeddings and padding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from helion_pallas.examples.block_sparse_attention import block_sparse_attention, select_blocks
from helion_pallas.examples.embedding_bag import embedding_bag
from helion_pallas.examples.gated_delta_rule import chunk_gated_delta_rule
from helion_pallas.examples.grouped_matmul import gmm
from helion_pallas.examples.jagged_padding import jagged_to_padded, padded_to_jagged
from tools.mosaic.cases import Case

TOKEN_COUNT = 384
OFFSETS = np.array([0, 70, 70, 380], np.int32)


def _make_case(label: str, function: Any, *shapes: tuple[int, ...], **options: Any) -> Case:
    arrays = [ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    return Case(f"layer {label}", partial(function, **options), arrays)


def get_layer_cases() -> Iterator[Case]:
    rows, heads = (TOKEN_COUNT, 256), (TOKEN_COUNT, 2, 128)
    yield _make_case("gmm", gmm, rows, (3, 256, 128), group_sizes=np.diff(OFFSETS))
    shapes = [(1, *heads)] * 3 + [(1, TOKEN_COUNT, 2)] * 2
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True, "cu_seqlens": OFFSETS}
    yield _make_case("delta rule", chunk_gated_delta_rule, *shapes, **options)
    blocks = select_blocks(TOKEN_COUNT, heads=2, top_k=2)
    yield _make_case("block-sparse", block_sparse_attention, *[heads] * 3, block_indices=blocks)
    indices = np.arange(TOKEN_COUNT, dtype=np.int32) * 5
    yield _make_case("embedding bag", embedding_bag, (2048, 256), indices=indices, offsets=OFFSETS)
    yield _make_case("to padded", jagged_to_padded, rows, offsets=OFFSETS, max_length=320)
    options = {"offsets": OFFSETS, "token_count": TOKEN_COUNT}
    yield _make_case("to jagged", padded_to_jagged, (3, 320, 256), **options)
