"""The gated delta rule in chunks, with the signature of flash-linear-attention's function.

Each sequence and value head has a state S, which each token decays, corrects and reads:

    S = exp(g) * S;  S = S + outer(k, beta * (v - k @ S));  out = scale * q @ S

q, k        [batch, tokens, heads, key_dim]
v, out      [batch, tokens, value_heads, value_dim]
g, beta     [batch, tokens, value_heads]
state       [sequences, value_heads, key_dim, value_dim], float32
cu_seqlens  [sequences + 1] if batch is 1, or None for one sequence in each batch entry
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import jax
import torch
import torch.nn.functional as F
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples.arguments import (
    FLOAT_DTYPES,
    apply_autocast,
    reject_options,
    require_dtype,
    require_floats,
    require_offsets,
    require_shapes,
)
from helion_pallas.examples.arrays import cast_array, get_array_module, make_range

LOG2_CHUNK_SIZE = 6
CHUNK_SIZE = 2**LOG2_CHUNK_SIZE
NORM_EPSILON = 1e-6


def normalize_rows(x: Tensor) -> Tensor:
    """Return `x` divided by its L2 norm along the last axis, computed in at least float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + NORM_EPSILON)).to(x.dtype)


def invert_unit_triangular(lower: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the inverse of `I + lower`, for a strictly lower triangular `[chunk, chunk]` matrix.

    This is Gaussian elimination on diagonal blocks that double in size, with one matmul in `dtype`
    for each size. A power series would cancel catastrophically when keys repeat, since the powers
    of `lower` then reach 1e17.
    """
    differing_bits = positions.unsqueeze(1) ^ positions.unsqueeze(0)
    # `entries` has the inverse inside diagonal blocks, and uneliminated entries below them.
    entries = -lower
    for level in range(LOG2_CHUNK_SIZE):
        multipliers = torch.where(differing_bits >> level == 1, entries, 0.0)
        entries = hl.dot(multipliers.to(dtype), entries.to(dtype), acc=entries)
    return torch.where(differing_bits == 0, 1.0, entries)


@helion.kernel(static_shapes=True)
def delta_rule_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    normalizes_qk: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    group_size = hl.specialize(v.size(1) // k.size(1))
    out = torch.zeros_like(v)
    state_shape = [cu_seqlens.size(0) - 1, v.size(1), k.size(2), v.size(2)]
    final_state = v.new_empty(state_shape, dtype=torch.float32)
    for b, h in hl.grid([cu_seqlens.size(0) - 1, v.size(1)]):
        if initial_state is None:
            state = hl.zeros([k.size(2), v.size(2)], dtype=torch.float32)
        else:
            state = initial_state[b, h, :, :].float()
        for t in hl.tile(cu_seqlens[b], cu_seqlens[b + 1], block_size=CHUNK_SIZE):
            q_tile, k_tile = q[t, h // group_size, :], k[t, h // group_size, :]
            if normalizes_qk:
                q_tile, k_tile = normalize_rows(q_tile), normalize_rows(k_tile)
            g_tile, beta_tile = g[t, h].float(), beta[t, h].float()[:, None]
            positions = t.index - t.begin
            is_later = positions[:, None] > positions[None, :]
            is_causal = positions[:, None] >= positions[None, :]
            # Each exponent is the sum of its own range of g. A difference of two prefix sums
            # would lose a weak decay that follows a strong one, and be NaN after a g of -inf.
            later_g = torch.where(is_later, g_tile[:, None], 0.0)
            decay = torch.exp(torch.cumsum(later_g, 0))
            decay_from_start = torch.exp(torch.cumsum(g_tile, 0))[:, None]
            decay_to_end = torch.exp(later_g.sum(0))[:, None]

            # The corrections of a chunk solve (I + lower) @ corrections = residuals.
            kk = hl.dot(k_tile, k_tile.T, out_dtype=torch.float32)
            lower = torch.where(is_later, beta_tile * kk * decay, 0.0)
            inverse = invert_unit_triangular(lower, positions, v.dtype).to(v.dtype)
            rounded_state = state.to(v.dtype)
            predictions = hl.dot(k_tile, rounded_state, out_dtype=torch.float32) * decay_from_start
            residuals = (beta_tile * (v[t, h, :] - predictions)).to(v.dtype)
            corrections = hl.dot(inverse, residuals, out_dtype=torch.float32).to(v.dtype)

            qk = hl.dot(q_tile, k_tile.T, out_dtype=torch.float32)
            scores = torch.where(is_causal, qk * decay, 0.0).to(v.dtype)
            acc = hl.dot(q_tile, rounded_state, out_dtype=torch.float32) * decay_from_start
            out[t, h, :] = (hl.dot(scores, corrections, acc=acc) * scale).to(out.dtype)
            decayed_k = (k_tile * decay_to_end).to(v.dtype)
            state = hl.dot(decayed_k.T, corrections, acc=state * torch.exp(g_tile.sum(0)))
        final_state[b, h, :, :] = state
    return out, final_state


def _compute_log_decay(g: Any, log_rate: Any, bias: Any) -> Any:
    """Return `-exp(log_rate) * softplus(g + bias)` in float32. `bias` may be None."""
    softplus = F.softplus if isinstance(g, Tensor) else jax.nn.softplus
    g = cast_array(g, "float32")
    rate = get_array_module(g).exp(cast_array(log_rate, "float32"))
    return -rate * softplus(g if bias is None else g + bias)


@hp.cache_calls
def chunk_gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Any = None,
    cu_seqlens_cpu: Any = None,
    chunk_indices: Any = None,
    cp_context: Any = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Any = None,
    dt_bias: Any = None,
    chunk_size: int = CHUNK_SIZE,
    target: str = "auto",
    config: hp.Config | None = None,
) -> tuple[Any, Any]:
    """Return the output, and the final state if `output_final_state` or else None.

    `cu_seqlens_cpu`, `chunk_indices` and `chunk_size` are ignored hints.
    """
    reject_options(cp_context=cp_context is not None)
    if use_gate_in_kernel and A_log is None:
        raise ValueError("`use_gate_in_kernel` needs `A_log`")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`")
    q, k, v = apply_autocast(q, k, v)
    require_floats(q=q, k=k, v=v)
    layouts = {"q": (q, "B T H K"), "k": (k, "B T H K"), "v": (v, "B T HV V")}
    layouts |= {"g": (g, "B T HV"), "beta": (beta, "B T HV")}
    for name, array, layout in (
        ("initial_state", initial_state, "N HV V K" if state_v_first else "N HV K V"),
        ("A_log", A_log, "HV"),
        ("dt_bias", dt_bias, "HV"),
    ):
        if array is not None:
            layouts[name] = array, layout
    for name, (array, _) in layouts.items():
        require_dtype(name, array, *FLOAT_DTYPES)
    sizes = require_shapes(**layouts)
    if not sizes["H"] or sizes["HV"] % sizes["H"]:
        raise ValueError(f"`v` has {sizes['HV']} heads, not a multiple of the {sizes['H']} of `k`")
    if cu_seqlens is None:
        cu_seqlens = make_range(q, sizes["B"] + 1, sizes["T"])
    elif sizes["B"] != 1:
        raise ValueError(f"`cu_seqlens` needs a batch size of 1; got {sizes['B']}")
    sequence_count = require_offsets("cu_seqlens", cu_seqlens) - 1
    if sizes.get("N", sequence_count) != sequence_count:
        raise ValueError(f"`initial_state` has {sizes['N']} states for {sequence_count} sequences")

    if use_gate_in_kernel:
        g = _compute_log_decay(g, A_log, dt_bias)
    if use_beta_sigmoid_in_kernel:
        sigmoid = torch.sigmoid if isinstance(beta, Tensor) else jax.nn.sigmoid
        beta = sigmoid(cast_array(beta, "float32")) * (2 if allow_neg_eigval else 1)
    if state_v_first and initial_state is not None:
        initial_state = initial_state.mT
    rows = [x.reshape(sizes["B"] * sizes["T"], *x.shape[2:]) for x in (q, k, v, g, beta)]
    scale = sizes["K"] ** -0.5 if scale is None else scale
    out, final_state = hp.compile(delta_rule_kernel, target, config)(
        *rows, initial_state, cu_seqlens, scale, bool(use_qk_l2norm_in_kernel)
    )
    if not output_final_state:
        return out.reshape(v.shape), None
    return out.reshape(v.shape), final_state.mT if state_v_first else final_state


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and final state in plain torch, token by token, in the dtype of `v`."""
    out_shape = v.shape
    if cu_seqlens is None:
        cu_seqlens = harness.make_offsets([v.size(1)] * v.size(0))
    q, k, v, g, beta = (x.flatten(0, 1).to(v.dtype) for x in (q, k, v, g, beta))
    q, k = (x.repeat_interleave(v.size(1) // x.size(1), 1) for x in (q, k))
    scale = k.size(2) ** -0.5 if scale is None else scale
    out, final_states = torch.zeros_like(v), []
    for b, rows in enumerate(harness.get_sequence_slices(cu_seqlens)):
        state = v.new_zeros(v.size(1), k.size(2), v.size(2))
        if initial_state is not None:
            state = initial_state[b].to(v.dtype)
        for i in range(rows.start, rows.stop):
            query, key = q[i], k[i]
            if use_qk_l2norm_in_kernel:
                query, key = normalize_rows(query), normalize_rows(key)
            state = state * g[i].exp()[:, None, None]
            correction = beta[i, :, None] * (v[i] - (key[:, :, None] * state).sum(1))
            state = state + key[:, :, None] * correction[:, None, :]
            out[i] = scale * (query[:, :, None] * state).sum(1)
        final_states.append(state)
    return out.view(out_shape), torch.stack(final_states)


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    offsets, heads, head_dim = harness.make_offsets(lengths), 2, 128
    shape = 1, int(offsets[-1]), heads
    q, k, v, g, beta = harness.make_random_tensors(*[(*shape, head_dim)] * 3, shape, shape)
    arguments = q, k, v, F.logsigmoid(g + 3), beta.sigmoid()
    state_size = heads * head_dim**2
    min_cost = harness.CostEstimate(
        2 * (4 * q.numel() + 2 * g.numel()) + 4 * len(lengths) * state_size,
        6 * shape[1] * state_size,  # Three products of a vector and the state for each token.
    )
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
    kernel_arguments = *(x[0] for x in arguments), None, offsets, head_dim**-0.5, True
    return harness.Demo(
        chunk_gated_delta_rule,
        reference,
        arguments,
        options,
        min_cost,
        (delta_rule_kernel, *kernel_arguments),
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
