"""Flash attention over sequences of different lengths, forward and backward.

    q             [query tokens, heads, head_dim]
    k             [key tokens, kv_heads, head_dim]
    v             [key tokens, kv_heads, value_head_dim]
    cu_seqlens_q  [sequences + 1]; sequence b is rows cu_seqlens[b] to cu_seqlens[b + 1]
    cu_seqlens_k  [sequences + 1]
    out           [query tokens, heads, value_head_dim]
    lse           [heads, query tokens], float32

Masks are aligned bottom-right: the last query has the position of the last key. The loops below
visit every key, and the compiler derives from `make_attention_mask` which tiles to skip.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import dropout, harness, kvcache_attention
from helion_pallas.examples import flash_options as flash
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    require_attention_shapes,
    require_offsets,
    require_shapes,
    resolve_offsets,
)
from helion_pallas.examples.arrays import make_range
from helion_pallas.examples.flash_scores import add_alibi_bias, make_attention_mask
from helion_pallas.examples.online_softmax import load_sink, update_statistics


@helion.kernel(static_shapes=True)
def varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    window_left: hl.constexpr,
    window_right: hl.constexpr,
    softcap: hl.constexpr,
    seed: Tensor | None = None,
    dropout_p: hl.constexpr = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`, with the shapes in the module's docstring.

    `alibi_slopes` is `[1 or sequences, heads]`, `sinks` is `[heads]`, and `scale` is positive.
    """
    head_count, group_size = q.size(1), q.size(1) // k.size(1)
    out = q.new_zeros([q.size(0), head_count, v.size(2)])
    lse = q.new_zeros([q.size(0), head_count], dtype=torch.float32)
    for b, h in hl.grid([cu_seqlens_q.size(0) - 1, head_count]):
        q_begin, q_end = cu_seqlens_q[b], cu_seqlens_q[b + 1]
        k_begin, k_end = cu_seqlens_k[b], cu_seqlens_k[b + 1]
        logit_scale = softmax.get_logit_scale(scale, softcap)
        causal_offset = k_end - q_end  # Query row r is at key row r + causal_offset.
        if window_left is not None:  # Keys before the first window may be NaN.
            k_begin = torch.maximum(k_begin, q_begin + causal_offset - window_left)
        for tq in hl.tile(q_begin, q_end):
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(k_begin, k_end):
                relative_position = tk.index[None, :] - (tq.index + causal_offset)[:, None]
                s = hl.dot(q[tq, h, :], k[tk, h // group_size, :].T, out_dtype=torch.float32)
                s = softmax.apply_softcap(s, scale, softcap)
                s = add_alibi_bias(s, alibi_slopes, b, h, relative_position, logit_scale)
                mask = make_attention_mask(relative_position, window_left, window_right)
                s = softmax.apply_mask(s, mask, float("-inf"))
                counters = dropout.get_counters(tq.index, tk.index, h, head_count)
                keep = dropout.compute_keep_factors(counters, seed, dropout_p)
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v[tk, h // group_size, :], logit_scale, keep
                )
            sink = load_sink(sinks, h)
            out_tile, lse_tile = softmax.normalize_output(row_max, row_sum, acc, logit_scale, sink)
            out[tq, h, :] = out_tile.to(out.dtype)
            lse[tq, h] = lse_tile
    return out, lse.T


@helion.kernel(static_shapes=True)
def varlen_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    window_left: hl.constexpr,
    window_right: hl.constexpr,
    softcap: hl.constexpr,
) -> tuple[Tensor, ...]:
    """Return the gradients of `q`, `k` and `v`, and of `sinks` unless that is None.

    The first loop computes `dq` for each query tile, and the second computes `dk` and `dv` for each
    key tile, so neither needs atomics. The second loop's scores are transposed: `[keys, queries]`.
    A large `lse` loses log(row_sum) to rounding, so the first loop recomputes the statistics of the
    softmax, and stores them for the second.
    """
    sequence_count, group_size = cu_seqlens_q.size(0) - 1, q.size(1) // k.size(1)
    grad_lse_by_token = grad_lse.T.contiguous()
    dq, dk, dv = q.new_zeros(q.size()), k.new_zeros(k.size()), v.new_zeros(v.size())
    statistics = lse.new_zeros([q.size(0), 3 * q.size(1)])
    for b, h in hl.grid([sequence_count, q.size(1)]):
        q_begin, q_end = cu_seqlens_q[b], cu_seqlens_q[b + 1]
        k_begin, k_end = cu_seqlens_k[b], cu_seqlens_k[b + 1]
        logit_scale = softmax.get_logit_scale(scale, softcap)
        causal_offset = k_end - q_end
        if window_left is not None:
            k_begin = torch.maximum(k_begin, q_begin + causal_offset - window_left)
        for tq in hl.tile(q_begin, q_end):
            grad_tile = grad_out[tq, h, :]
            delta = (grad_tile.float() * out[tq, h, :].float()).sum(1) - grad_lse_by_token[tq, h]
            row_max, row_sum, dq_acc = softmax.make_initial_state(tq, q.size(2))
            for tk in hl.tile(k_begin, k_end):
                relative_position = tk.index[None, :] - (tq.index + causal_offset)[:, None]
                k_tile = k[tk, h // group_size, :]
                s = hl.dot(q[tq, h, :], k_tile.T, out_dtype=torch.float32)
                capped = softmax.apply_softcap(s, scale, softcap)
                mask = make_attention_mask(relative_position, window_left, window_right)
                s = add_alibi_bias(capped, alibi_slopes, b, h, relative_position, logit_scale)
                s = softmax.apply_mask(s, mask, float("-inf"))
                row_max, row_sum, alpha, p = update_statistics(row_max, row_sum, s, logit_scale)
                dp = hl.dot(grad_tile, v[tk, h // group_size, :].T, out_dtype=torch.float32)
                ds = softmax.compute_logit_grad(p, dp, delta[:, None], capped, softcap, mask)
                dq_acc = hl.dot(ds.to(k.dtype), k_tile, acc=dq_acc * alpha[:, None])
            sink = load_sink(sinks, h)
            normalizer, _ = softmax.compute_normalizer(row_max, row_sum, logit_scale, sink)
            dq[tq, h, :] = (dq_acc * (normalizer * scale)[:, None]).to(dq.dtype)
            softmax.store_statistics(statistics, tq, h, delta, row_max, normalizer)
    hl.barrier()
    for b, kv_head in hl.grid([sequence_count, k.size(1)]):
        logit_scale = softmax.get_logit_scale(scale, softcap)
        causal_offset = cu_seqlens_k[b + 1] - cu_seqlens_q[b + 1]
        for tk in hl.tile(cu_seqlens_k[b], cu_seqlens_k[b + 1]):
            dk_acc = hl.zeros([tk, k.size(2)], dtype=torch.float32)
            dv_acc = hl.zeros([tk, v.size(2)], dtype=torch.float32)
            for tq in hl.tile(cu_seqlens_q[b], cu_seqlens_q[b + 1]):
                distance = tk.index[:, None] - (tq.index + causal_offset)[None, :]
                for g in hl.grid(group_size):
                    head = kv_head * group_size + g
                    q_tile, grad_tile = q[tq, head, :], grad_out[tq, head, :]
                    s = hl.dot(k[tk, kv_head, :], q_tile.T, out_dtype=torch.float32)
                    capped = softmax.apply_softcap(s, scale, softcap)
                    mask = make_attention_mask(distance, window_left, window_right)
                    s = add_alibi_bias(capped, alibi_slopes, b, head, distance, logit_scale)
                    delta, row_max, normalizer = softmax.load_statistics(statistics, tq, head)
                    p = softmax.recompute_probabilities(s, row_max, normalizer, logit_scale)
                    dp = hl.dot(v[tk, kv_head, :], grad_tile.T, out_dtype=torch.float32)
                    ds = softmax.compute_logit_grad(p, dp, delta[None, :], capped, softcap, mask)
                    p = softmax.apply_mask(p, mask, 0.0)
                    dv_acc = hl.dot(p.to(q.dtype), grad_tile, acc=dv_acc)
                    dk_acc = hl.dot(ds.to(q.dtype), q_tile, acc=dk_acc)
            dk[tk, kv_head, :] = (dk_acc * scale).to(dk.dtype)
            dv[tk, kv_head, :] = dv_acc.to(dv.dtype)
    return softmax.append_sink_gradient((dq, dk, dv), sinks, lse, statistics[:, ::3])


attention = hp.differentiable(varlen_forward, {("q", "k", "v"): varlen_backward}, ("out", "lse"))
attention_with_sinks = hp.differentiable(
    varlen_forward, {("q", "k", "v", "sinks"): varlen_backward}, ("out", "lse")
)


@hp.cache_calls
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    *,
    learnable_sink: Any = None,
    dropout_key: Any = None,
    target: str = "auto",
    config: hp.Config | None = None,
    **keywords: Any,
) -> Any:
    """Compute attention over packed sequences, as FlashAttention-2 does.

    It is differentiable in `q`, `k`, `v` and `learnable_sink`. The module's docstring has the
    shapes. `alibi_slopes` is `[heads]` or `[sequences, heads]`, and `learnable_sink` is `[heads]`.
    `max_seqlen_q`, `max_seqlen_k` and `deterministic` are ignored. Dropout follows torch's
    generator, or for JAX arrays `dropout_key`. `flash_options.py` lists the other `keywords`, which
    come from later versions, vLLM and SGLang.

    Returns `out`, or `(out, lse, None)` with `return_attn_probs`, or `(out, lse)` with
    `return_softmax_lse`. A row with no unmasked key is zero, and its lse is -inf, or its sink.
    """
    options = flash.parse_options(keywords, block_table=block_table, learnable_sink=learnable_sink)
    cu_seqlens_q = resolve_offsets("cu_seqlens_q", cu_seqlens_q, q=q)
    if options.block_table is None:
        cu_seqlens_k = resolve_offsets("cu_seqlens_k", cu_seqlens_k, k=k, v=v)
        k, v = apply_autocast(k, v)
    q, qv = apply_autocast(q, options.qv)
    needs_cache_kernel = options.block_table is not None or qv is not None or flash.is_fp8(k)
    if needs_cache_kernel:
        sizes = require_shapes(q=(q, "Tq H D"))
    else:
        sizes = require_attention_shapes(q, k, v)
    sequence_count = require_offsets("cu_seqlens_q", cu_seqlens_q) - 1
    scores = flash.parse_score_options(
        alibi_slopes, window_size, causal, softcap, sequence_count, sizes["H"]
    )
    flash.require_out_option(options, q, v)
    seed = dropout.draw_seed("dropout_p", dropout_p, q, dropout_key)
    if needs_cache_kernel:
        if seed is not None:
            raise NotImplementedError("`dropout_p` must be 0 with `block_table`, `qv` or fp8 keys")
        caches, key_ranges, options = kvcache_attention.resolve_packed_keys(
            k, v, cu_seqlens_k, sequence_count, options._replace(qv=qv)
        )
        arguments = kvcache_attention.prepare_arguments(
            q, caches, cu_seqlens_q, key_ranges, softmax_scale, scores, options
        )
        results = hp.compile(kvcache_attention.kvcache_forward, target, config)(*arguments.values())
        return flash.format_results(*results, options, return_attn_probs)

    require_offsets("cu_seqlens_k", cu_seqlens_k, sequence_count + 1)
    slopes, sinks = scores.alibi_slopes, options.learnable_sink
    if sinks is not None:
        require_shapes(q=(q, "Tq H D"), learnable_sink=(sinks, "H"))
    if options.seqused_q is not None or options.seqused_k is not None:
        cu_seqlens_q, cu_seqlens_k = flash.separate_unused_rows(
            q, cu_seqlens_q, cu_seqlens_k, options
        )
        if slopes is not None and len(slopes) > 1:
            slopes = slopes[make_range(slopes, 3 * sequence_count) // 3]
    q, scale = fold_scale_sign(q, sizes["D"] ** -0.5 if softmax_scale is None else softmax_scale)
    kernel = attention if sinks is None else attention_with_sinks
    # With dropout, the backward is derived from the forward kernel.
    out, lse = hp.compile(kernel if seed is None else varlen_forward, target, config)(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, slopes, sinks, scale),
        *(scores.window_left, scores.window_right, scores.softcap, seed, float(dropout_p)),
    )
    return flash.format_results(out, lse, options, return_attn_probs)


def flash_attn_split_keys(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    axis_name: Hashable,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    target: str = "auto",
    config: hp.Config | None = None,
) -> tuple[Any, Any]:
    """Return `(out, lse)` under `jax.shard_map`, for a context too long for one device.

    Every device on `axis_name` has all the queries, and its shard of the keys from `hp.split_keys`.
    """

    def attend_to_local_keys(q_offsets: Any, k_offsets: Any, causal: bool) -> tuple[Any, Any]:
        out, lse, _ = flash_attn_varlen_func(
            *(q, k, v, q_offsets, k_offsets),
            softmax_scale=softmax_scale,
            causal=causal,
            softcap=softcap,
            return_attn_probs=True,
            target=target,
            config=config,
        )
        return out, lse.T

    require_offsets("cu_seqlens_k", cu_seqlens_k, require_offsets("cu_seqlens_q", cu_seqlens_q))
    if causal:
        # Split each sequence's queries in two. Those up to this device's last key take the causal
        # mask, and later ones attend to every local key. In each call, only one part has keys.
        k_lengths = jax.lax.all_gather(jnp.diff(cu_seqlens_k), axis_name)
        is_later_device = jnp.arange(len(k_lengths))[:, None] > jax.lax.axis_index(axis_name)
        split_rows = jnp.maximum(
            cu_seqlens_q[1:] - (k_lengths * is_later_device).sum(0), cu_seqlens_q[:-1]
        )
        split_q_offsets = jnp.append(
            jnp.stack([cu_seqlens_q[:-1], split_rows], 1), cu_seqlens_q[-1]
        )
        doubled_k_offsets = jnp.repeat(cu_seqlens_k, 2)
        first_out, first_lse = attend_to_local_keys(split_q_offsets, doubled_k_offsets[1:], True)
        last_out, last_lse = attend_to_local_keys(split_q_offsets, doubled_k_offsets[:-1], False)
        out, lse = first_out + last_out, jnp.maximum(first_lse, last_lse)
    else:
        out, lse = attend_to_local_keys(cu_seqlens_q, cu_seqlens_k, False)
    out, lse = hp.merge_by_lse(out, lse, axis_name)
    rows = jnp.arange(len(q))
    return out, jnp.where((cu_seqlens_q[0] <= rows) & (rows < cu_seqlens_q[-1]), lse.T, 0)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    return_attn_probs: bool = False,
) -> Any:
    """Return the result of `flash_attn_varlen_func` in plain torch, in the dtype of the inputs."""
    head_count, group_size = q.size(1), q.size(1) // k.size(1)
    out = q.new_zeros(len(q), head_count, v.size(2))
    lse = q.new_zeros(head_count, len(q), dtype=torch.promote_types(q.dtype, torch.float32))
    window_left, window_right = window_size[0], 0 if causal else window_size[1]
    scale = q.size(2) ** -0.5 if softmax_scale is None else softmax_scale
    seed = dropout.draw_seed("dropout_p", dropout_p, q, None)
    q_slices = harness.get_sequence_slices(cu_seqlens_q)
    k_slices = harness.get_sequence_slices(cu_seqlens_k)
    for b, (q_rows, k_rows) in enumerate(zip(q_slices, k_slices, strict=True)):
        s = (
            torch.einsum("ihd,jhd->hij", q[q_rows], k[k_rows].repeat_interleave(group_size, 1))
            * scale
        )
        s = softcap * torch.tanh(s / softcap) if softcap else s
        _, q_length, k_length = s.shape
        relative_position = (
            torch.arange(k_length) - torch.arange(k_length - q_length, k_length)[:, None]
        )
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[b]
            s = s - (slopes[:, None, None] * relative_position.abs()).to(s.dtype)
        is_masked = ((window_left >= 0) & (relative_position < -window_left)) | (
            (window_right >= 0) & (relative_position > window_right)
        )
        p, lse[:, q_rows] = softmax.reference(s, ~is_masked, learnable_sink)
        if seed is not None:
            p = dropout.reference(p, q_rows, k_rows, dropout_p, int(seed))
        out[q_rows] = torch.einsum("hij,jhd->ihd", p, v[k_rows].repeat_interleave(group_size, 1))
    return (out, lse, None) if return_attn_probs else out


def make_demo(lengths: Sequence[int] = (37, 0, 700, 129, 5, 250)) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    offsets = harness.make_offsets(lengths)
    q, k, v = harness.make_random_tensors(
        *[(sum(lengths), head_count, 128) for head_count in (8, 2, 2)]
    )
    pair_count = sum(n * (n + 1) // 2 for n in lengths)
    min_cost = harness.CostEstimate(2 * (q.nbytes + k.nbytes), 4 * pair_count * 8 * 128)
    arguments = q, k, v, offsets, offsets
    kernel_call = attention, *arguments, None, None, 128**-0.5, None, 0, 0.0
    return harness.Demo(
        flash_attn_varlen_func,
        reference,
        arguments,
        {"causal": True},
        min_cost,
        kernel_call,
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
