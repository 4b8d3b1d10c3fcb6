"""MaxText's blocked attention on equal-length sequences, forward and backward.

    q            [batch, heads, queries, head_dim]; already scaled
    k            [batch, kv_heads, keys, head_dim]
    v            [batch, kv_heads, keys, value_head_dim]
    segment_ids  None, or .q [batch, queries] and .kv [batch, keys]; a pair must share its id
    mask         bool [queries, keys] or [batch, queries, keys], False where masked; or a
                 splash-attention mask object
    sinks        None, or [heads]; the logit of one more key, whose value is zero
    out          [batch, heads, queries, value_head_dim]

On the `xla` target this is flash attention in pure JAX.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import helion
import helion.language as hl
import jax
import numpy as np
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    require_attention_shapes,
    require_integer,
    require_integers,
    require_shapes,
    require_softcap,
)
from helion_pallas.examples.arrays import make_range
from helion_pallas.examples.online_softmax import compute_logit_grad, update_statistics

MASK_VALUE = 0.7 * softmax.FLOAT32_MIN


class SegmentIds(NamedTuple):
    """Integer `[batch, queries]` and `[batch, keys]` ids. Only pairs with equal ids attend."""

    q: Any
    kv: Any


def to_token_major(x: Tensor) -> Tensor:
    """Convert `[batch, heads, tokens, ...]` to `[batch * tokens, heads, ...]`."""
    return x.transpose(1, 2).reshape(x.size(0) * x.size(2), x.size(1), *x.shape[3:])


def to_head_major(x: Tensor, like: Tensor) -> Tensor:
    """Invert `to_token_major`, taking the batch size and token count from `like`."""
    return x.view(like.size(0), like.size(2), *x.shape[1:]).transpose(1, 2)


def zero_masked_keys(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return `to_token_major(x)`, with zeros for the keys that are masked for every query.

    Such keys may be NaN, which a probability of zero would not remove from a matmul.
    """
    if mask is None:
        return to_token_major(x)
    query_counts = mask.sum(0)[:, None] if mask.dim() == 2 else mask.sum(1)[:, None, :, None]
    return to_token_major(torch.where(query_counts > 0, x, 0.0))


def transpose_mask(mask: Tensor | None) -> Tensor | None:
    """Return the `[..., queries, keys]` mask as a contiguous `[..., keys, queries]`, or None."""
    return None if mask is None else mask.transpose(-2, -1).contiguous()


def load_tile_mask(
    causal_mask: Tensor, mask: Tensor | None, b: Any, rows: hl.Tile, columns: hl.Tile
) -> Tensor:
    """Return the `[rows, columns]` tile of sequence `b`'s mask, or `causal_mask` if it is None."""
    if mask is None:
        return causal_mask
    return hl.load(mask, [rows, columns] if mask.dim() == 2 else [b, rows, columns])


def compute_max_logit(
    row_max: Tensor, row_sum: Tensor, logit_scale: Tensor, sink: Tensor | None
) -> Tensor:
    """Return the largest of each row's unmasked logits and `sink`, or -inf if there is none."""
    max_logit = torch.where(row_sum > 0, row_max * logit_scale, float("-inf"))
    return max_logit if sink is None else torch.maximum(max_logit, sink)


def apply_segment_mask(
    tile_mask: Tensor, row_ids: Any, rows: Tensor, column_ids: Any, columns: Tensor
) -> Tensor:
    """Return `tile_mask`, made False where `row_ids[rows]` differs from `column_ids[columns]`.

    The ids are flat `[batch * tokens]` vectors, or None if there are no segments.
    """
    if row_ids is None:
        return tile_mask
    row_segments, column_segments = hl.load(row_ids, [rows]), hl.load(column_ids, [columns])
    return tile_mask & (row_segments.unsqueeze(1) == column_segments.unsqueeze(0))


@helion.kernel(static_shapes=True)
def blocked_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_segments: Tensor | None,
    kv_segments: Tensor | None,
    mask: Tensor | None,
    causal_offset: hl.constexpr,
    softcap: hl.constexpr,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `out`, and the float32 `[batch, heads, queries]` log-sum-exp and largest logit.

    If `mask` is None, query `i` attends to the keys up to `i + causal_offset`. Both statistics
    include the `[heads]` logits `sinks`.
    """
    q_length, kv_length, group_size = q.size(2), k.size(2), q.size(1) // k.size(1)
    kv_end = kv_length if mask is not None else max(min(kv_length, q_length + causal_offset), 0)
    q_rows, k_rows, v_rows = to_token_major(q), to_token_major(k), zero_masked_keys(v, mask)
    out = q.new_empty([q_rows.size(0), q.size(1), v.size(3)])
    lse = q.new_empty([q_rows.size(0), q.size(1)], dtype=torch.float32)
    max_logits = torch.empty_like(lse)
    for b, h in hl.grid([q.size(0), q.size(1)]):
        logit_scale = softmax.get_logit_scale(1.0, softcap)
        for tq in hl.tile(q_length):
            i = tq.index + b * q_length
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(3)], dtype=torch.float32)
            for tk in hl.tile(kv_end):
                j = tk.index + b * kv_length
                causal_mask = tk.index[None, :] <= tq.index[:, None] + causal_offset
                tile_mask = load_tile_mask(causal_mask, mask, b, tq, tk)
                tile_mask = apply_segment_mask(tile_mask, q_segments, i, kv_segments, j)
                s = hl.dot(
                    q_rows[i, h, :], k_rows[j, h // group_size, :].T, out_dtype=torch.float32
                )
                s = torch.where(tile_mask, softmax.apply_softcap(s, 1.0, softcap), float("-inf"))
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v_rows[j, h // group_size, :], logit_scale
                )
            sink = softmax.load_sink(sinks, h)
            out_tile, lse_tile = softmax.normalize_output(row_max, row_sum, acc, logit_scale, sink)
            out[i, h, :] = out_tile.to(out.dtype)
            lse[i, h] = lse_tile
            max_logits[i, h] = compute_max_logit(row_max, row_sum, logit_scale, sink)
    return to_head_major(out, q), to_head_major(lse, q), to_head_major(max_logits, q)


@helion.kernel(static_shapes=True)
def blocked_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    q_segments: Tensor | None,
    kv_segments: Tensor | None,
    mask: Tensor | None,
    causal_offset: hl.constexpr,
    softcap: hl.constexpr,
    sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the gradients of `q`, `k` and `v`, and of `sinks` unless that is None.

    The loops and `statistics` are those of `varlen_attention.varlen_backward`.
    """
    q_length, kv_length, group_size = q.size(2), k.size(2), q.size(1) // k.size(1)
    kv_end = kv_length if mask is not None else max(min(kv_length, q_length + causal_offset), 0)
    q_rows, k_rows, v_rows = to_token_major(q), zero_masked_keys(k, mask), to_token_major(v)
    grad_rows, transposed_mask = to_token_major(grad_out), transpose_mask(mask)
    deltas = to_token_major((grad_out.float() * out.float()).sum(3))
    statistics = deltas.new_empty([q_rows.size(0), 3 * q.size(1)])
    dq, dk, dv = q.new_empty(q_rows.size()), k.new_empty(k_rows.size()), v.new_empty(v_rows.size())
    for b, h in hl.grid([q.size(0), q.size(1)]):
        logit_scale = softmax.get_logit_scale(1.0, softcap)
        for tq in hl.tile(q_length):
            i = tq.index + b * q_length
            row_max, row_sum, dq_acc = softmax.make_initial_state(tq, q.size(3))
            for tk in hl.tile(kv_end):
                j, kv_head = tk.index + b * kv_length, h // group_size
                causal_mask = tk.index[None, :] <= tq.index[:, None] + causal_offset
                tile_mask = load_tile_mask(causal_mask, mask, b, tq, tk)
                tile_mask = apply_segment_mask(tile_mask, q_segments, i, kv_segments, j)
                s = hl.dot(q_rows[i, h, :], k_rows[j, kv_head, :].T, out_dtype=torch.float32)
                capped = softmax.apply_softcap(s, 1.0, softcap)
                s = torch.where(tile_mask, capped, float("-inf"))
                row_max, row_sum, alpha, p = update_statistics(row_max, row_sum, s, logit_scale)
                dp = hl.dot(grad_rows[i, h, :], v_rows[j, kv_head, :].T, out_dtype=torch.float32)
                ds = compute_logit_grad(p, dp, deltas[i, h][:, None], capped, softcap, tile_mask)
                dq_acc = hl.dot(ds.to(k.dtype), k_rows[j, kv_head, :], acc=dq_acc * alpha[:, None])
            sink = softmax.load_sink(sinks, h)
            normalizer, _ = softmax.compute_normalizer(row_max, row_sum, logit_scale, sink)
            dq[i, h, :] = (dq_acc * normalizer[:, None]).to(dq.dtype)
            softmax.store_statistics(statistics, i, h, deltas[i, h], row_max, normalizer)
    hl.barrier()
    for b, kv_head in hl.grid([q.size(0), k.size(1)]):
        logit_scale = softmax.get_logit_scale(1.0, softcap)
        for tk in hl.tile(kv_length):
            j = tk.index + b * kv_length
            dk_acc = hl.zeros([tk, k.size(3)], dtype=torch.float32)
            dv_acc = hl.zeros([tk, v.size(3)], dtype=torch.float32)
            for tq in hl.tile(q_length):
                i = tq.index + b * q_length
                causal_mask = tk.index[:, None] <= tq.index[None, :] + causal_offset
                tile_mask = load_tile_mask(causal_mask, transposed_mask, b, tk, tq)
                tile_mask = apply_segment_mask(tile_mask, kv_segments, j, q_segments, i)
                for g in hl.grid(group_size):
                    head = kv_head * group_size + g
                    q_tile, grad_tile = q_rows[i, head, :], grad_rows[i, head, :]
                    s = hl.dot(k_rows[j, kv_head, :], q_tile.T, out_dtype=torch.float32)
                    s = softmax.apply_softcap(s, 1.0, softcap)
                    dp = hl.dot(v_rows[j, kv_head, :], grad_tile.T, out_dtype=torch.float32)
                    delta, row_max, normalizer = softmax.load_statistics(statistics, i, head)
                    p = softmax.recompute_probabilities(s, row_max, normalizer, logit_scale)
                    ds = compute_logit_grad(p, dp, delta[None, :], s, softcap, tile_mask)
                    p = torch.where(tile_mask, p, 0.0)
                    dv_acc = hl.dot(p.to(q.dtype), grad_tile, acc=dv_acc)
                    dk_acc = hl.dot(ds.to(q.dtype), q_tile, acc=dk_acc)
            dk[j, kv_head, :] = dk_acc.to(dk.dtype)
            dv[j, kv_head, :] = dv_acc.to(dv.dtype)
    gradients = to_head_major(dq, q), to_head_major(dk, k), to_head_major(dv, v)
    return softmax.append_sink_gradient(gradients, sinks, to_token_major(lse).T, deltas)


RESULTS = "out", "lse", "max_logits"
blocked = hp.differentiable(blocked_forward, {("q", "k", "v"): blocked_backward}, RESULTS)
blocked_with_sinks = hp.differentiable(
    blocked_forward, {("q", "k", "v", "sinks"): blocked_backward}, RESULTS
)


@hp.cache_calls
def flash_attention_block_masked(
    q: Any,
    k: Any,
    v: Any,
    segment_ids: Any,
    block_kv: int,
    block_q: int,
    mask: Any,
    mask_value: float = MASK_VALUE,
    cap: float | None = None,
    save_residuals: bool = False,
    logits_dtype: Any = None,
    loop_unroll: int | bool = True,
    fuse_logits: bool = True,
    sinks: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Compute masked attention as MaxText does, differentiable in `q`, `k`, `v` and `sinks`.

    The module's docstring has the shapes. `block_q` and `block_kv` must divide the lengths, as
    upstream, but tile sizes come from `config`. Masked pairs have a probability of exactly zero, so
    a fully masked row is zero, with a logsumexp of -inf or of its sink. Logits are float32 for
    any `logits_dtype`, and the tuning hints `loop_unroll` and `fuse_logits` are ignored.

    Returns `out`. With `save_residuals` it also returns a dict of the `[batch, heads, queries]`
    arrays `logsumexp` and `max_logits`.
    """
    q, k, v = apply_autocast(q, k, v)
    sizes = require_attention_shapes(q, k, v, ("B H Tq D", "B Hkv Tk D", "B Hkv Tk Dv"))
    for name, block, length in (
        ("block_q", block_q, sizes["Tq"]),
        ("block_kv", block_kv, sizes["Tk"]),
    ):
        if length % require_integer(name, block, minimum=1):
            raise ValueError(f"`{name}` is {block}, which does not divide the length {length}")
    if not mask_value <= -1e4:
        raise ValueError(f"`mask_value` must be at most -1e4, to mask a score; got {mask_value}")
    cap = require_softcap("cap", cap, allows_zero=False)
    mask_shape = [sizes["B"], sizes["Tq"], sizes["Tk"]]
    if list(getattr(mask, "shape", ())) not in (mask_shape[1:], mask_shape):
        raise ValueError(
            f"`mask` must be an array or mask of shape {mask_shape[1:]} or {mask_shape}"
        )
    if sinks is not None:
        require_shapes(q=(q, "B H Tq D"), sinks=(sinks, "H"))
    causal_offset = 0
    # Compare class names, since MaxText and tokamax each define a copy of JAX's class.
    if type(mask).__name__ == CausalMask.__name__:
        mask, causal_offset = None, int(mask.offset)
    elif not hasattr(mask, "dtype"):
        mask = _evaluate_mask(mask, q)
    if mask is not None and "bool" not in str(mask.dtype):
        raise ValueError(f"`mask` must be boolean; got {mask.dtype}")
    segments = [None, None]
    if segment_ids is not None:
        require_integers("segment_ids.q", segment_ids.q, [sizes["B"], sizes["Tq"]])
        require_integers("segment_ids.kv", segment_ids.kv, [sizes["B"], sizes["Tk"]])
        segments = [segment_ids.q.reshape(-1), segment_ids.kv.reshape(-1)]
    out, *residuals = hp.compile(blocked if sinks is None else blocked_with_sinks, target, config)(
        q, k, v, *segments, mask, causal_offset, cap, sinks
    )
    if not save_residuals:
        return out
    stop_gradient: Any = Tensor.detach if isinstance(out, Tensor) else jax.lax.stop_gradient
    return out, dict(zip(("logsumexp", "max_logits"), map(stop_gradient, residuals), strict=True))


def _evaluate_mask(mask: Any, like: Any) -> Any:
    """Return the boolean array of a splash-attention mask object.

    A mask that is a function of positions is computed on the device of the tensor `like`.
    """
    class_name = type(mask).__name__
    if isinstance(like, Tensor) and class_name == "FullMask":
        return torch.ones(mask.shape, dtype=torch.bool, device=like.device)
    if isinstance(like, Tensor) and class_name in ("LocalMask", "ChunkedCausalMask"):
        rows, columns = (make_range(like, length) for length in mask.shape)
        return mask.mask_function(rows[:, None], columns[None, :])
    return np.asarray(mask[:, :])


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segment_ids: Any,
    block_kv: int,
    block_q: int,
    mask: Any,
    cap: float | None = None,
    save_residuals: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Return the result of `flash_attention_block_masked` in plain torch, in the inputs' dtype."""
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    s = q @ k.mT if cap is None else cap * torch.tanh(q @ k.mT / cap)
    tile_mask = torch.as_tensor(mask[:, :]).unsqueeze(-3)
    if segment_ids is not None:
        tile_mask = tile_mask & (
            segment_ids.q[:, None, :, None] == segment_ids.kv[:, None, None, :]
        )
    p, lse = softmax.reference(s, tile_mask, sinks)
    max_logits = s.masked_fill(~tile_mask, -torch.inf).amax(-1).to(lse.dtype)
    if sinks is not None:
        max_logits = torch.maximum(max_logits, sinks[:, None])
    if not save_residuals:
        return p @ v
    return (p @ v, {"logsumexp": lse, "max_logits": max_logits})


def make_demo(lengths: Sequence[int] = (1024,)) -> harness.Demo:
    """Return a causal call on random inputs, with every sequence padded to `max(lengths)`."""
    sequence_count, max_length = len(lengths), max(lengths)
    q, k, v = harness.make_random_tensors(*[(sequence_count, 4, max_length, 128)] * 3)
    min_cost = harness.CostEstimate(
        4 * q.nbytes, 4 * sequence_count * (max_length * (max_length + 1) // 2) * 4 * 128
    )
    arguments = q, k, v, None, 512, 512, CausalMask((max_length, max_length))
    kernel_call = blocked, q, k, v, None, None, None, 0, None
    return harness.Demo(
        flash_attention_block_masked, reference, arguments, {}, min_cost, kernel_call
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
