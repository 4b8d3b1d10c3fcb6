"""The kernel of tokamax's lightning indexer that computes MQA logits."""

from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import jax.numpy as jnp

from benchmarks.baselines.baseline import Call, make_doubling_range
from benchmarks.baselines.serving.baseline import ServingBaseline
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.serving_mixes import (
    DECODE_MIXES,
    MIXES,
    compute_offsets,
    make_abstract_array,
)
from helion_pallas.chips import LANES, Chip

HEADS, HEAD_DIM = 64, 128


class IndexerLogits(ServingBaseline):
    """MQA logits on float8 keys with per-token scales. Tokamax has no bfloat16 variant."""

    cases = DECODE_MIXES

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        # The faster layout, `seq_along_lane`, needs `page_size` to be a multiple of `LANES`.
        self.layout = "head_along_sublane" if page_size % LANES else "seq_along_lane"

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        indexer = import_tokamax_module("lightning_indexer.kernel.streamindex_topk")
        mix = MIXES[case]
        page_count, table = mix.make_page_table(self.page_size)
        token_count = len(table)

        def compute_logits(*arrays: Any) -> Any:
            # The logits are written to HBM before the SparseCore top-k, which is mocked out.
            with mock.patch.object(indexer, "sparsecore_topk") as select:
                select.return_value = jnp.zeros((token_count, 1), jnp.int32)
                indexer.streamindex_topk.__wrapped__(
                    *arrays,
                    k=1,
                    compression_ratio=1,
                    num_kv_pages_per_block=setting["pages"],
                    num_queries_per_block=1,
                    buffer_count=setting["buffers"],
                    decode_req_batch_size=setting["batch"],
                    kv_layout=self.layout,
                    vmem_limit_bytes=chip.info.vmem_capacity_bytes,
                )
            return select.call_args.args[0]

        q = make_abstract_array(token_count, HEADS, HEAD_DIM)
        weights = make_abstract_array(token_count, HEADS, dtype=jnp.float32)
        shape = indexer.get_kv_cache_shape(page_count, self.page_size, HEAD_DIM, self.layout)
        cache = make_abstract_array(*shape, dtype=jnp.uint8)
        tables = mix.kv_lens, table.ravel(), compute_offsets(mix.q_lens), mix.get_distribution()
        return Call(compute_logits, (q, weights, cache, *tables))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        keys = min(2048, int(MIXES[case].kv_lens.max()))
        return {"pages": -(-keys // self.page_size), "batch": 8, "buffers": 4}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {
            "pages": make_doubling_range(2, 128),
            "batch": make_doubling_range(1, 16),
            "buffers": (2, 4),
        }
