"""tpu-inference's ragged paged attention for a `head_dim` of 64, which has attention sinks.

The shapes are those of `ragged_paged_attention.py`, except that a slot of the cache holds a head's
key and then its value, so that no lane is padding.
"""

from typing import Any

import helion_pallas as hp
from helion_pallas.examples.ragged_paged_attention import (
    get_fused_cache_shape,
    ragged_paged_attention,
)

get_kv_cache_shape = get_fused_cache_shape


@hp.cache_calls
def ragged_paged_attention_hd64(
    queries: Any,
    keys: Any,
    values: Any,
    kv_cache: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    distribution: Any,
    attention_sink: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return `(out, kv_cache)`, as `ragged_paged_attention` does with the same `options`.

    `attention_sink`, `[heads]`, is the logit of one more key, whose value is zero.
    """
    arrays = queries, keys, values, kv_cache, kv_lens, page_indices, cu_q_lens, distribution
    return ragged_paged_attention(
        *arrays, attention_sink=attention_sink, fused_layout=True, **options
    )
