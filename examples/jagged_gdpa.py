"""Jagged generalized dot-product attention (GDPA), forward and backward.

For each sequence and head:  out = (qk_scale * activation(q @ k.T)) @ v.  There is no softmax.

    q           [query tokens, heads, head_dim]
    k           [key tokens, kv_heads, head_dim]
    v           [key tokens, kv_heads, value_head_dim]
    q_offsets   [sequences + 1]; with broadcast_q, [2]
    kv_offsets  [sequences + 1]; sequence b is rows offsets[b] to offsets[b + 1]
    out         [query tokens, heads, value_head_dim]

Run this file to compile the kernel, check it in the interpreter, and count its work on a TPU.
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples.activations import (
    ACTIVATIONS,
    ALIASES,
    TORCH_FUNCTIONS,
    apply_activation,
    compute_activation_grad,
)
from helion_pallas.examples.arguments import (
    apply_autocast,
    require_attention_shapes,
    require_integer,
    require_offsets,
    resolve_offsets,
)


def apply_window_mask(
    p: Tensor, row_positions: Tensor, column_positions: Tensor, window: int | None
) -> Tensor:
    """Zero the elements of `p` whose row and column positions differ by more than `window`."""
    if window is None:
        return p
    return torch.where(
        (row_positions.unsqueeze(1) - column_positions.unsqueeze(0)).abs() <= window, p, 0.0
    )


def apply_causal_mask(
    p: Tensor, q_rows: Tensor, k_rows: Tensor, q_end: Tensor, k_end: Tensor, causal: bool
) -> Tensor:
    """If `causal`, zero the elements of `p` whose key follows its query, aligned bottom-right.

    `q_rows` and `k_rows` broadcast to `p`, and `q_end` and `k_end` end their sequence.
    """
    return torch.where(k_rows <= q_rows + (k_end - q_end), p, 0.0) if causal else p


def clamp_key_end(k_begin: Tensor, k_end: Tensor, q_length: Tensor, window: int | None) -> Tensor:
    """Return `k_end`, clamped to the end of the last query's window. Later keys may be NaN."""
    return k_end if window is None else torch.minimum(k_end, k_begin + q_length + window)


@helion.kernel(static_shapes=True)
def gdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    qk_scale: float,
    activation: hl.constexpr,
    window: hl.constexpr,
    broadcast_q: hl.constexpr,
    causal: hl.constexpr = False,
) -> Tensor:
    """Return `out`, with the shape in the module's docstring."""
    sequence_count = kv_offsets.size(0) - 1
    head_count = q.size(1)
    group_size = q.size(1) // k.size(1)
    out_stride = q.size(0) if broadcast_q else 0
    out = q.new_zeros([q.size(0) * (sequence_count if broadcast_q else 1), head_count, v.size(2)])
    for b, h in hl.grid([sequence_count, head_count]):
        q_begin = q_offsets[0 if broadcast_q else b]
        q_end = q_offsets[1 if broadcast_q else b + 1]
        k_begin = kv_offsets[b]
        k_end = clamp_key_end(k_begin, kv_offsets[b + 1], q_end - q_begin, window)
        for tq in hl.tile(q_begin, q_end):
            q_tile = q[tq, h, :]
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(k_begin, k_end):
                s = hl.dot(q_tile, k[tk, h // group_size, :].T, out_dtype=torch.float32)
                i, j = tq.index - q_begin, tk.index - k_begin
                p = apply_window_mask(apply_activation(s, activation), i, j, window)
                q_rows, k_rows = tq.index[:, None], tk.index[None, :]
                p = apply_causal_mask(p, q_rows, k_rows, q_end, kv_offsets[b + 1], causal)
                acc = hl.dot(p.to(v.dtype), v[tk, h // group_size, :], acc=acc)
            out[tq.index + b * out_stride, h, :] = (acc * qk_scale).to(out.dtype)
    return out


@helion.kernel(static_shapes=True)
def gdpa_backward_q(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    qk_scale: float,
    activation: hl.constexpr,
    window: hl.constexpr,
    broadcast_q: hl.constexpr,
    causal: hl.constexpr = False,
) -> Tensor:
    """Return the gradient of `q`, given the gradient `grad_out` of the output."""
    sequence_count = kv_offsets.size(0) - 1
    head_count = q.size(1)
    group_size = q.size(1) // k.size(1)
    out_stride = q.size(0) if broadcast_q else 0
    # A shared query gets one gradient from each sequence, summed below in float32.
    dtype = torch.float32 if broadcast_q else q.dtype
    dq = q.new_zeros([grad_out.size(0), head_count, q.size(2)], dtype=dtype)
    for b, h in hl.grid([sequence_count, head_count]):
        q_begin = q_offsets[0 if broadcast_q else b]
        q_end = q_offsets[1 if broadcast_q else b + 1]
        k_begin = kv_offsets[b]
        k_end = clamp_key_end(k_begin, kv_offsets[b + 1], q_end - q_begin, window)
        for tq in hl.tile(q_begin, q_end):
            rows = tq.index + b * out_stride
            acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
            for tk in hl.tile(k_begin, k_end):
                k_tile = k[tk, h // group_size, :]
                s = hl.dot(q[tq, h, :], k_tile.T, out_dtype=torch.float32)
                dp = hl.dot(
                    grad_out[rows, h, :], v[tk, h // group_size, :].T, out_dtype=torch.float32
                )
                i, j = tq.index - q_begin, tk.index - k_begin
                ds = apply_window_mask(dp * compute_activation_grad(s, activation), i, j, window)
                q_rows, k_rows = tq.index[:, None], tk.index[None, :]
                ds = apply_causal_mask(ds, q_rows, k_rows, q_end, kv_offsets[b + 1], causal)
                acc = hl.dot(ds.to(k.dtype), k_tile, acc=acc)
            dq[rows, h, :] = (acc * qk_scale).to(dq.dtype)
    if broadcast_q:
        return dq.view(sequence_count, q.size(0), head_count, q.size(2)).sum(0).to(q.dtype)
    return dq


@helion.kernel(static_shapes=True)
def gdpa_backward_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    qk_scale: float,
    activation: hl.constexpr,
    window: hl.constexpr,
    broadcast_q: hl.constexpr,
    causal: hl.constexpr = False,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `k` and `v`, given the gradient `grad_out` of the output."""
    sequence_count = kv_offsets.size(0) - 1
    kv_head_count = k.size(1)
    group_size = q.size(1) // k.size(1)
    out_stride = q.size(0) if broadcast_q else 0
    dk, dv = k.new_zeros(k.size()), v.new_zeros(v.size())
    for b, h in hl.grid([sequence_count, kv_head_count]):
        q_begin = q_offsets[0 if broadcast_q else b]
        q_end = q_offsets[1 if broadcast_q else b + 1]
        k_begin = kv_offsets[b]
        # Keys are the outer loop here, so scores are transposed: [keys, queries].
        for tk in hl.tile(k_begin, kv_offsets[b + 1]):
            dk_acc = hl.zeros([tk, k.size(2)], dtype=torch.float32)
            dv_acc = hl.zeros([tk, v.size(2)], dtype=torch.float32)
            for tq in hl.tile(q_begin, q_end):
                j, i = tk.index - k_begin, tq.index - q_begin
                k_rows, q_rows = tk.index[:, None], tq.index[None, :]
                for g in hl.grid(group_size):
                    q_tile = q[tq, h * group_size + g, :]
                    grad_tile = grad_out[tq.index + b * out_stride, h * group_size + g, :]
                    s = hl.dot(k[tk, h, :], q_tile.T, out_dtype=torch.float32)
                    dp = hl.dot(v[tk, h, :], grad_tile.T, out_dtype=torch.float32)
                    p = apply_window_mask(apply_activation(s, activation), j, i, window)
                    ds = apply_window_mask(
                        dp * compute_activation_grad(s, activation), j, i, window
                    )
                    p = apply_causal_mask(p, q_rows, k_rows, q_end, kv_offsets[b + 1], causal)
                    ds = apply_causal_mask(ds, q_rows, k_rows, q_end, kv_offsets[b + 1], causal)
                    dv_acc = hl.dot(p.to(q.dtype), grad_tile, acc=dv_acc)
                    dk_acc = hl.dot(ds.to(q.dtype), q_tile, acc=dk_acc)
            dk[tk, h, :] = (dk_acc * qk_scale).to(dk.dtype)
            dv[tk, h, :] = (dv_acc * qk_scale).to(dv.dtype)
    return dk, dv


gdpa = hp.differentiable(gdpa_forward, {"q": gdpa_backward_q, ("k", "v"): gdpa_backward_kv})


@hp.cache_calls
def jagged_gdpa(
    q: Any,
    k: Any,
    v: Any,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    *,
    qk_scale: float = 1.0,
    activation: str = "raw",
    window_size: int | None = None,
    broadcast_q: bool = False,
    is_causal: bool = False,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Compute GDPA on torch tensors or JAX arrays, differentiable in `q`, `k` and `v`.

    `window_size=w` keeps the pairs with `|i - j| <= w`. With `broadcast_q`, every sequence uses
    the same queries, and sequence `b` fills the `b`-th `len(q)` rows of the result. Rows outside
    every sequence are zero. `is_causal` aligns the last query with the last key.
    """
    q_offsets = resolve_offsets("q_offsets", q_offsets, q=q)
    kv_offsets = resolve_offsets("kv_offsets", kv_offsets, k=k, v=v)
    q, k, v = apply_autocast(q, k, v)
    require_attention_shapes(q, k, v)
    offset_count = require_offsets("kv_offsets", kv_offsets)
    require_offsets("q_offsets", q_offsets, entry_count=2 if broadcast_q else offset_count)
    if activation not in ACTIVATIONS:
        raise ValueError(f"`activation` must be one of {ACTIVATIONS}; got {activation!r}")
    if window_size is not None:
        window_size = require_integer("window_size", window_size)
    return hp.compile(gdpa, target, config)(
        *(q, k, v, q_offsets, kv_offsets, qk_scale, ALIASES.get(activation, activation)),
        *(window_size, bool(broadcast_q), bool(is_causal)),
    )


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    qk_scale: float = 1.0,
    activation: str = "raw",
    window_size: int | None = None,
    broadcast_q: bool = False,
    is_causal: bool = False,
) -> Tensor:
    """Return the result of `jagged_gdpa` in plain torch, in the dtype of the inputs."""
    sequence_count, group_size = len(kv_offsets) - 1, q.size(1) // k.size(1)
    out = q.new_zeros(len(q) * (sequence_count if broadcast_q else 1), q.size(1), v.size(2))
    for b in range(sequence_count):
        begin, end = (q_offsets if broadcast_q else q_offsets[b : b + 2]).tolist()
        k_rows = slice(*kv_offsets[b : b + 2].tolist())
        s = torch.einsum("ihd,jhd->hij", q[begin:end], k[k_rows].repeat_interleave(group_size, 1))
        s = TORCH_FUNCTIONS[ALIASES.get(activation, activation)](s)
        if is_causal:
            s = s.tril(s.size(2) - s.size(1))
        if window_size is not None:
            s = s.tril(window_size).triu(-window_size)
        sequence_out = torch.einsum(
            "hij,jhd->ihd", qk_scale * s, v[k_rows].repeat_interleave(group_size, 1)
        )
        out_begin = begin + b * len(q) * broadcast_q
        out[out_begin : out_begin + len(sequence_out)] = sequence_out
    return out


def compute_min_cost(
    q: Any, q_offsets: Any, kv_offsets: Any, backward: bool = False
) -> harness.CostEstimate:
    """Return the cost of moving each row once and multiplying each query-key pair once.

    It assumes no window, and the same head count and `head_dim` for `q`, `k` and `v`.
    """
    q_lengths = np.diff(q_offsets).astype(np.int64)
    kv_lengths = np.diff(kv_offsets).astype(np.int64)
    row_size = q.shape[1] * q.shape[2]
    # Forward moves q, out and k, v. Backward moves q, grad_out, dq and k, v, dk, dv.
    tensors_per_query, tensors_per_key, matmul_count = (3, 4, 5) if backward else (2, 2, 2)
    row_count = tensors_per_query * q_lengths.sum() + tensors_per_key * kv_lengths.sum()
    return harness.CostEstimate(
        int(row_count) * row_size * q.dtype.itemsize,
        2 * matmul_count * int(q_lengths @ kv_lengths) * row_size,
    )


def make_demo_batch(
    q_lengths: Sequence[int] = (37, 0, 410, 129, 5, 64, 90, 250),
    kv_lengths: Sequence[int] = (52, 0, 333, 17, 140, 64, 1, 600),
) -> tuple[Tensor, ...]:
    """Return `q`, `k`, `v` and their offsets, for 8 heads with a `head_dim` of 128."""
    q, k, v = harness.make_random_tensors(
        *((sum(x), 8, 128) for x in (q_lengths, kv_lengths, kv_lengths))
    )
    return q, k, v, harness.make_offsets(q_lengths), harness.make_offsets(kv_lengths)


def make_demo(
    lengths: Sequence[int] = (), kv_lengths: Sequence[int] = (), *, activation: str = "fast_gelu"
) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    arguments = make_demo_batch(lengths, kv_lengths or lengths) if lengths else make_demo_batch()
    options = {"qk_scale": 0.125, "activation": activation}
    min_cost = compute_min_cost(arguments[0], arguments[3], arguments[4])
    kernel_call = (gdpa, *arguments, *options.values(), None, False)
    return harness.Demo(jagged_gdpa, reference, arguments, options, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="fast_gelu")
    options = parser.parse_args(argv)
    harness.run_demo(make_demo(activation=options.activation), options)


if __name__ == "__main__":
    main()
