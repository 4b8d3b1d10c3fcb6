"""`jagged_gdpa` with the signature of GDPA's Triton version, in ads_model_kernel_library."""

from typing import Any

import numpy as np

import helion_pallas as hp
from helion_pallas.examples.arguments import reject_options, require_between, require_integers
from helion_pallas.examples.arrays import (
    compute_positions,
    convert_like,
    get_array_module,
    make_range,
)
from helion_pallas.examples.jagged_gdpa import jagged_gdpa

TUNING_HINTS = ("enable_persistent", "enable_tma", "enable_ws", "use_dq_atomic_add", "bwd_opt_tech")
UNSUPPORTED_OPTIONS = (
    *("total_num_objects", "ensemble_activation_list", "pos_emb_params", "pos_emb_bucket_values"),
    *("ts_encoding_params", "ts_encoding_bucket_values"),
    *("ts_event_request_even_params", "ts_event_request_even_bucket_values"),
    *("ts_event_request_log_params", "ts_event_request_log_bucket_values"),
    *("ts_adjacent_event_log_params", "ts_adjacent_event_log_bucket_values"),
)


@hp.cache_calls
def generalized_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    query_offset: Any,
    key_offset: Any,
    max_seq_len_q: int,
    max_seq_len_kv: int,
    ad_to_request_offset: Any = None,
    attn_mask: Any = None,
    attn_offset: Any = None,
    is_causal: bool = False,
    qk_scale: float | None = None,
    seq_index: Any = None,
    allow_tf32: bool = True,
    output_offset: Any = None,
    use_start_end_offsets: bool = False,
    window_size: int | None = None,
    broadcast_q: bool = False,
    activation: str = "raw",
    *,
    target: str = "auto",
    config: hp.Config | None = None,
    **keywords: Any,
) -> Any:
    """Return `jagged_gdpa` of the arguments, with its shapes.

    Sequence `b` of the result begins at row `output_offset[b]`, if given, at the cost of a copy.
    The maximum lengths, `seq_index`, `allow_tf32` and `TUNING_HINTS` are ignored.
    """
    for name, option in keywords.items():
        if name in UNSUPPORTED_OPTIONS:
            reject_options(**{name: option is not None})
        elif name not in TUNING_HINTS:
            raise TypeError(f"got an unexpected keyword argument '{name}'")
    reject_options(
        ad_to_request_offset=ad_to_request_offset is not None,
        attn_mask=attn_mask is not None,
        attn_offset=attn_offset is not None,
        use_start_end_offsets=use_start_end_offsets,
    )
    if key is None or value is None:
        raise NotImplementedError("fused inputs are not supported; pass both `key` and `value`")
    out = jagged_gdpa(
        *(query, key, value, query_offset, key_offset),
        qk_scale=1.0 if qk_scale is None else qk_scale,
        activation=activation,
        window_size=window_size,
        broadcast_q=broadcast_q,
        is_causal=is_causal,
        target=target,
        config=config,
    )
    if output_offset is None or (output_offset is query_offset and not broadcast_q):
        return out
    sequence_count = len(key_offset) - 1
    require_integers("output_offset", output_offset, [None])
    if len(output_offset) < sequence_count:
        raise ValueError(
            f"`output_offset` must have at least {sequence_count} entries; got {len(output_offset)}"
        )
    query_offset = convert_like(query_offset, out)
    shifts = convert_like(make_range(out, sequence_count, len(query) if broadcast_q else 0), out)
    row_ranges = query_offset[:-1] + shifts, query_offset[1:] + shifts
    return _move_sequences(out, *row_ranges, output_offset[:sequence_count])


def _move_sequences(x: Any, begins: Any, ends: Any, destinations: Any) -> Any:
    """Return `x` with rows `begins[b]` to `ends[b]` moved to `destinations[b]`; the rest are 0."""
    _check_destinations(destinations, ends - begins, len(x))
    if not len(destinations):
        return x
    rows = compute_positions(x, destinations, begins)
    row_begins, row_ends = (compute_positions(x, destinations, y, step=0) for y in (begins, ends))
    is_valid = (row_begins <= rows) & (rows < row_ends)
    return get_array_module(x).where(is_valid[:, None, None], x[rows * is_valid], 0)


@hp.cache_check
def _check_destinations(destinations: Any, lengths: Any, row_count: int) -> None:
    """Require the output sequences to be in order, disjoint and within `row_count` rows."""
    destinations, lengths = hp.on_host(destinations), hp.on_host(lengths)
    if destinations is not None and lengths is not None:
        previous_ends = np.r_[0, destinations + lengths][:-1]
        require_between("output_offset", destinations, previous_ends, row_count - lengths)
