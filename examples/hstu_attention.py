"""HSTU's jagged attention, forward and backward.

For each sequence and head:  out = (mask * silu(alpha * q @ k.T) / max_seq_len) @ v.

    q, k         [tokens, heads, head_dim]
    v, out       [tokens, heads, value_head_dim]
    seq_offsets  [sequences + 1]; sequence b is rows seq_offsets[b] to seq_offsets[b + 1]
    num_targets  [sequences]; how many of a sequence's last tokens are targets

A sequence is context, then history, then targets. `hstu_mask.py` defines the mask, and the
compiler derives from it which tiles to skip.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
import torch.nn.functional as F
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import dropout, harness
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    get_shape,
    require_floats,
    require_integer,
    require_integers,
    require_offsets,
    require_shapes,
    resolve_offsets,
)
from helion_pallas.examples.arrays import make_range
from helion_pallas.examples.hstu_mask import (
    compute_window_begin,
    load_target_count,
    make_attention_mask,
)
from helion_pallas.examples.hstu_softmax import hstu_softmax_forward


def load_row_scale(
    tq: hl.Tile, row_scales: Tensor | None, scale: float, new_axis: int
) -> Tensor | float:
    """Return the tile's `row_scales` with a unit axis at `new_axis`, or `scale` if it is None."""
    return scale if row_scales is None else row_scales[tq].unsqueeze(new_axis)


def apply_silu(s: Tensor, alpha: float) -> Tensor:
    """Return `silu(alpha * s)`, by one tanh, which is cheaper than exp and a division."""
    half = s * (0.5 * alpha)
    return half + half * torch.tanh(half)


def compute_silu_grad(s: Tensor, alpha: float) -> Tensor:
    """Return the derivative of SiLU at `alpha * s`."""
    half = s * (0.5 * alpha)
    tanh = torch.tanh(half)
    return (0.5 + 0.5 * tanh) * (1 + half - half * tanh)


@helion.kernel(static_shapes=True)
def hstu_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    row_scales: Tensor | None,
    alpha: float,
    scale: float,
    causal: hl.constexpr,
    window: hl.constexpr,
    context_length: hl.constexpr,
    full_attention_length: hl.constexpr,
    seed: Tensor | None = None,
    dropout_pr: hl.constexpr = 0.0,
) -> Tensor:
    """Return the `[query tokens, heads, value_head_dim]` output.

    The queries of sequence `b`, rows `q_offsets[b]` to `q_offsets[b + 1]`, are its last tokens.
    """
    out = q.new_zeros([q.size(0), q.size(1), v.size(2)])
    for b, h in hl.grid([seq_offsets.size(0) - 1, q.size(1)]):
        begin, end = seq_offsets[b], seq_offsets[b + 1]
        q_origin = q_offsets[b + 1] - (end - begin)  # The queries are the sequence's last tokens.
        targets_begin = end - begin - load_target_count(b, num_targets)
        k_begin = begin
        if window:
            k_begin = begin + compute_window_begin(
                q_offsets[b] - q_origin, targets_begin, window, context_length
            )
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(k_begin, end):
                i, j = (tq.index - q_origin)[:, None], (tk.index - begin)[None, :]
                mask = make_attention_mask(
                    i, j, targets_begin, causal, window, context_length, full_attention_length
                )
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                p = torch.where(mask, apply_silu(s, alpha), 0.0)
                counters = dropout.get_counters(tq.index, tk.index, h, q.size(1))
                p = dropout.drop_weights(p, counters, seed, dropout_pr)
                acc = hl.dot(p.to(v.dtype), v[tk, h, :], acc=acc)
            acc = acc * load_row_scale(tq, row_scales, scale, 1)
            out[tq, h, :] = acc.to(out.dtype)
    return out


@helion.kernel(static_shapes=True)
def hstu_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    row_scales: Tensor | None,
    alpha: float,
    scale: float,
    causal: hl.constexpr,
    window: hl.constexpr,
    context_length: hl.constexpr,
    full_attention_length: hl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. A separate loop computes `dq`."""
    dq, dk, dv = q.new_zeros(q.size()), k.new_zeros(k.size()), v.new_zeros(v.size())
    for b, h in hl.grid([seq_offsets.size(0) - 1, q.size(1)]):
        begin, end = seq_offsets[b], seq_offsets[b + 1]
        q_origin = q_offsets[b + 1] - (end - begin)
        targets_begin = end - begin - load_target_count(b, num_targets)
        k_begin = begin
        if window:
            k_begin = begin + compute_window_begin(
                q_offsets[b] - q_origin, targets_begin, window, context_length
            )
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            dq_acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
            for tk in hl.tile(k_begin, end):
                i, j = (tq.index - q_origin)[:, None], (tk.index - begin)[None, :]
                mask = make_attention_mask(
                    i, j, targets_begin, causal, window, context_length, full_attention_length
                )
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                dp = hl.dot(grad_out[tq, h, :], v[tk, h, :].T, out_dtype=torch.float32)
                ds = torch.where(mask, dp * compute_silu_grad(s, alpha), 0.0)
                dq_acc = hl.dot(ds.to(k.dtype), k[tk, h, :], acc=dq_acc)
            dq_acc = dq_acc * load_row_scale(tq, row_scales, scale, 1)
            dq[tq, h, :] = (dq_acc * alpha).to(dq.dtype)
    for b, h in hl.grid([seq_offsets.size(0) - 1, q.size(1)]):
        begin, end = seq_offsets[b], seq_offsets[b + 1]
        q_origin = q_offsets[b + 1] - (end - begin)
        targets_begin = end - begin - load_target_count(b, num_targets)
        # Keys are the outer loop here, so scores are transposed: [keys, queries].
        for tk in hl.tile(begin, end):
            dk_acc = hl.zeros([tk, k.size(2)], dtype=torch.float32)
            dv_acc = hl.zeros([tk, v.size(2)], dtype=torch.float32)
            for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
                i, j = (tq.index - q_origin)[None, :], (tk.index - begin)[:, None]
                mask = make_attention_mask(
                    i, j, targets_begin, causal, window, context_length, full_attention_length
                )
                s = hl.dot(k[tk, h, :], q[tq, h, :].T, out_dtype=torch.float32)
                dp = hl.dot(v[tk, h, :], grad_out[tq, h, :].T, out_dtype=torch.float32)
                row_scale = load_row_scale(tq, row_scales, scale, 0)
                p = torch.where(mask, apply_silu(s, alpha) * row_scale, 0.0)
                ds = torch.where(mask, dp * compute_silu_grad(s, alpha) * row_scale, 0.0)
                dv_acc = hl.dot(p.to(q.dtype), grad_out[tq, h, :], acc=dv_acc)
                dk_acc = hl.dot(ds.to(q.dtype), q[tq, h, :], acc=dk_acc)
            dk[tk, h, :] = (dk_acc * alpha).to(dk.dtype)
            dv[tk, h, :] = dv_acc.to(dv.dtype)
    return dq, dk, dv


hstu = hp.differentiable(hstu_forward, {("q", "k", "v"): hstu_backward})


@hp.cache_calls
def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Any,
    k: Any,
    v: Any,
    seq_offsets: Any = None,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Any = None,
    attn_scale: Any = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    num_softmax_heads: int = 0,
    sort_by_length: object = False,
    kernel: object = None,
    enable_tma: bool = False,
    *,
    dropout_key: Any = None,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Compute HSTU attention as generative-recommenders does, differentiable in `q`, `k` and `v`.

    `attn_scale`, one number or one for each row, replaces `1 / max_seq_len`. If `num_softmax_heads`
    is the head count, a softmax replaces both SiLU and that scale. `sort_by_length`, `kernel` and
    `enable_tma` choose among upstream's implementations, and change nothing here.
    Dropout follows torch's generator, or for JAX arrays `dropout_key`.
    """
    seq_offsets = resolve_offsets("seq_offsets", seq_offsets, q=q, k=k, v=v, attn_scale=attn_scale)
    q, k, v = apply_autocast(q, k, v)
    scale = _check_arguments(max_seq_len, ("q", q, "T"), k, v, seq_offsets, num_targets)
    row_scales = None
    if getattr(attn_scale, "ndim", 0):
        require_shapes(q=(q, "T H D"), attn_scale=(attn_scale, "T"))
        row_scales = attn_scale
    elif attn_scale is not None:
        scale = attn_scale
    window = require_integer("max_attn_len", max_attn_len)
    context_length = require_integer("contextual_seq_len", contextual_seq_len)
    full_attention_length = require_integer("min_full_attn_seq_len", min_full_attn_seq_len)
    tensors = q, k, v, seq_offsets, seq_offsets, num_targets, row_scales
    mask_options = bool(causal), window, context_length, full_attention_length
    dropout_pr = dropout_pr if training else 0.0
    seed = dropout.draw_seed("dropout_pr", dropout_pr, q, dropout_key)
    # A bool here is `sort_by_length`, which had this position in earlier upstream revisions.
    if num_softmax_heads and num_softmax_heads is not True:
        if num_softmax_heads != (head_count := get_shape(q)[1]):
            raise ValueError(
                f"`num_softmax_heads` must be 0 or {head_count}; got {num_softmax_heads!r}"
            )
        q, alpha = fold_scale_sign(q, alpha)
        return hp.compile(hstu_softmax_forward, target, config)(
            q, k, v, seq_offsets, num_targets, alpha, *mask_options, seed, float(dropout_pr)
        )
    # With dropout, the backward is derived from the forward kernel.
    compiled_kernel = hp.compile(hstu if seed is None else hstu_forward, target, config)
    return compiled_kernel(*tensors, alpha, scale, *mask_options, seed, float(dropout_pr))


@hp.cache_calls
def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Any,
    k: Any,
    v: Any,
    seq_offsets: Any = None,
    num_targets: Any = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return the last rows of each sequence's `hstu_mha`.

    `delta_q` is `[sequences * n, heads, head_dim]`: the last `n` queries of every sequence.
    """
    seq_offsets = resolve_offsets("seq_offsets", seq_offsets, k=k, v=v)
    delta_q, k, v = apply_autocast(delta_q, k, v)
    scale = _check_arguments(
        max_seq_len, ("delta_q", delta_q, "Tq"), k, v, seq_offsets, num_targets
    )
    sequence_count, row_count = seq_offsets.shape[0] - 1, get_shape(delta_q)[0]
    if row_count % sequence_count if sequence_count else row_count:
        raise ValueError(
            f"`delta_q` has {row_count} rows, not a multiple of the {sequence_count} sequences"
        )
    q_offsets = make_range(delta_q, sequence_count + 1, row_count // max(sequence_count, 1))
    resolve_offsets("arange(sequences + 1) * rows", q_offsets, delta_q=delta_q)
    window = require_integer("max_attn_len", max_attn_len)
    context_length = require_integer("contextual_seq_len", contextual_seq_len)
    tensors = delta_q, k, v, q_offsets, seq_offsets, num_targets, None
    mask_options = True, window, context_length, 0
    return hp.compile(hstu, target, config)(*tensors, alpha, scale, *mask_options, None, 0.0)


def _check_arguments(
    max_seq_len: int, queries: tuple[str, Any, str], k: Any, v: Any, offsets: Any, num_targets: Any
) -> float:
    """Validate the arguments of `hstu_mha` or `delta_hstu_mha`, and return `1 / max_seq_len`.

    `queries` is the name of the query argument, its value, and the name of its token dimension.
    """
    name, q, token_dim = queries
    require_floats(**{name: q}, k=k, v=v)
    require_shapes(**{name: (q, f"{token_dim} H D")}, k=(k, "T H D"), v=(v, "T H Dv"))
    offset_count = require_offsets("seq_offsets", offsets)
    if num_targets is not None:
        require_integers("num_targets", num_targets, [offset_count - 1])
    return 1 / require_integer("max_seq_len", max_seq_len, minimum=1)


def reference(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    dropout_pr: float = 0.0,
    num_softmax_heads: int = 0,
) -> Tensor:
    """Return the result of `hstu_mha` in plain torch, in the dtype of the inputs."""
    out = torch.zeros_like(v)
    seed = dropout.draw_seed("dropout_pr", dropout_pr, q, None)
    scales = torch.as_tensor(1 / max_seq_len if attn_scale is None else attn_scale, dtype=q.dtype)
    for b, (begin, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        ranks, target_rank = torch.arange(end - begin), end - begin
        if contextual_seq_len:
            ranks, target_rank = (
                (ranks - contextual_seq_len + 1).clamp(min=0),
                target_rank - contextual_seq_len + 1,
            )
        if num_targets is not None:
            target_rank -= int(num_targets[b])
            ranks = ranks.clamp(max=target_rank)
        distance = ranks[:, None] - ranks if causal else (ranks[:, None] - ranks).abs()
        mask = torch.eye(end - begin, dtype=torch.bool) | (distance > 0)
        if max_attn_len:
            has_full_attention = (ranks >= target_rank - min_full_attn_seq_len) & (
                min_full_attn_seq_len > 0
            )
            mask &= (distance <= max_attn_len) | has_full_attention[:, None]
        if contextual_seq_len:
            mask |= (ranks[:, None] == 0) & (ranks < target_rank)
        s = alpha * torch.einsum("ihd,jhd->hij", q[begin:end], k[begin:end])
        if num_softmax_heads:
            p = s.masked_fill(~mask, -torch.inf).softmax(-1)
        else:
            p = torch.where(mask, F.silu(s) * scales.expand(len(q))[begin:end, None], 0)
        if seed is not None:
            p = dropout.reference(p, slice(begin, end), slice(begin, end), dropout_pr, int(seed))
        out[begin:end] = torch.einsum("hij,jhd->ihd", p, v[begin:end])
    return out


def make_demo(lengths: Sequence[int] = (37, 0, 700, 129, 25, 250)) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    targets = [min(length, 20) for length in lengths]
    q, k, v = harness.make_random_tensors(*[(sum(lengths), 4, 128)] * 3)
    pair_count = sum(
        n * (n + 1) // 2 - t * (t - 1) // 2 for n, t in zip(lengths, targets, strict=True)
    )
    min_cost = harness.CostEstimate(4 * q.nbytes, 4 * pair_count * 4 * 128)
    options = {"num_targets": torch.tensor(targets, dtype=torch.int32)}
    offsets = harness.make_offsets(lengths)
    arguments = max(lengths), 128**-0.5, q, k, v, offsets
    kernel_call = hstu, q, k, v, offsets, offsets, *options.values(), None, 1.0, 1.0, True, 0, 0, 0
    return harness.Demo(hstu_mha, reference, arguments, options, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
