"""New tokens attend to a cached prefix and to each other, as in SGLang and Wave.

    q_extend              [tokens, heads, head_dim]
    k_extend, v_extend    [tokens, kv_heads, head_dim], [tokens, kv_heads, value_head_dim]
    k_buffer, v_buffer    [rows, kv_heads, head_dim], [rows, kv_heads, value_head_dim]
    qo_indptr             [sequences + 1]; offsets of the new tokens
    kv_indptr             [sequences + 1]; offsets into the two lists of indices
    k_indices, v_indices  [prefix tokens]; each prefix token's row in its buffer

`PagedExtendAttention` keeps the prefix itself, in one slab for all of a model's layers.
"""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, paging
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    get_cache_dtypes,
    require_attention_shapes,
    require_dtype,
    require_integers,
    require_offsets,
    require_range,
    require_shapes,
    require_softcap,
    resolve_offsets,
)


@helion.kernel(static_shapes=True)
def extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    k_indices: Tensor,
    v_indices: Tensor,
    scale: float,
    causal: hl.constexpr,
    softcap: hl.constexpr,
) -> Tensor:
    """Return `[tokens, heads, value_head_dim]` attention over the prefix and the new tokens.

    The two inner loops share one softmax state. `scale` is positive.
    """
    head_count, group_size = q.size(1), q.size(1) // k.size(1)
    out = q.new_zeros([q.size(0), head_count, v.size(2)])
    for b, h in hl.grid([qo_indptr.size(0) - 1, head_count]):
        logit_scale = softmax.get_logit_scale(scale, softcap)
        begin, end = qo_indptr[b], qo_indptr[b + 1]
        for tq in hl.tile(begin, end):
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for t_prefix in hl.tile(kv_indptr[b], kv_indptr[b + 1]):
                k_tile = k_buffer[k_indices[t_prefix], h // group_size, :].to(q.dtype)
                s = softmax.apply_softcap(
                    hl.dot(q[tq, h, :], k_tile.T, out_dtype=torch.float32), scale, softcap
                )
                v_tile = v_buffer[v_indices[t_prefix], h // group_size, :].to(q.dtype)
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v_tile, logit_scale
                )
            for tk in hl.tile(begin, end):
                s = hl.dot(q[tq, h, :], k[tk, h // group_size, :].T, out_dtype=torch.float32)
                mask = tk.index[None, :] <= tq.index[:, None] if causal else None
                s = softmax.apply_mask(
                    softmax.apply_softcap(s, scale, softcap), mask, float("-inf")
                )
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v[tk, h // group_size, :], logit_scale
                )
            out_tile, _ = softmax.normalize_output(row_max, row_sum, acc, logit_scale)
            out[tq, h, :] = out_tile.to(out.dtype)
    return out


@hp.cache_calls
def extend_attention(
    q_extend: Any,
    k_extend: Any,
    v_extend: Any,
    k_buffer: Any,
    v_buffer: Any,
    qo_indptr: Any,
    kv_indptr: Any,
    k_indices: Any,
    v_indices: Any,
    *,
    causal: bool = True,
    scale: float | None = None,
    logit_cap: float = 0.0,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return the `[tokens, heads, value_head_dim]` attention output of the new tokens.

    Each query has one softmax over its sequence's cached prefix and new tokens. The module's
    docstring has the shapes. `k_buffer` and `v_buffer` are only read.
    """
    new_arrays = {"q_extend": q_extend, "k_extend": k_extend, "v_extend": v_extend}
    qo_indptr = resolve_offsets("qo_indptr", qo_indptr, **new_arrays)
    q_extend, k_extend, v_extend = apply_autocast(q_extend, k_extend, v_extend)
    sizes = require_attention_shapes(q_extend, k_extend, v_extend, ("T H D", "T Hkv D", "T Hkv Dv"))
    require_dtype("k_buffer", k_buffer, *get_cache_dtypes(q_extend))
    require_dtype("v_buffer", v_buffer, *get_cache_dtypes(q_extend))
    require_shapes(
        k_extend=(k_extend, "T Hkv D"),
        v_extend=(v_extend, "T Hkv Dv"),
        k_buffer=(k_buffer, "k_rows Hkv D"),
        v_buffer=(v_buffer, "v_rows Hkv Dv"),
    )
    require_offsets("kv_indptr", kv_indptr, require_offsets("qo_indptr", qo_indptr))
    for name, indices in (("k_indices", k_indices), ("v_indices", v_indices)):
        require_integers(name, indices, [None])
    cap = require_softcap("logit_cap", logit_cap)
    q_extend, scale = fold_scale_sign(q_extend, sizes["D"] ** -0.5 if scale is None else scale)
    arrays = q_extend, k_extend, v_extend, k_buffer, v_buffer
    return hp.compile(extend, target, config)(
        *arrays, qo_indptr, kv_indptr, k_indices, v_indices, scale, bool(causal), cap
    )


@helion.kernel(static_shapes=True)
def extend_in_slab(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slab: Tensor,
    seq_block_ids: Tensor,
    start_positions: Tensor,
    seq_lens: Tensor | None,
    layer_index: int,
    scale: float,
    layer_count: hl.constexpr,
    page_size: hl.constexpr,
    softcap: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Store `k` and `v` in the slab's pages, then attend causally. Returns `(out, slab)`.

    `q` and `out` are `[batch, tokens, heads, head_dim]`, and `k` and `v` have `kv_heads`. A page
    holds `page_size` keys and then `page_size` values, for each layer in turn.
    """
    batch_size, max_length, head_count, head_dim = q.size()
    token_count, kv_head_count = batch_size * max_length, k.size(2)
    group_size, page_stride = head_count // kv_head_count, layer_count * 2 * page_size
    cache = slab.view(-1, kv_head_count, head_dim)
    queries = q.reshape(token_count, head_count, head_dim)
    keys = k.reshape(token_count, kv_head_count, head_dim)
    values = v.reshape(token_count, kv_head_count, head_dim)
    out = torch.zeros_like(queries)
    for b in hl.grid(batch_size):
        for t in hl.tile(paging.load_length(seq_lens, b, max_length)):
            positions = t.index + start_positions[b]
            slots = (
                paging.compute_slots(seq_block_ids, b, positions, page_size, page_stride)
                + layer_index * 2 * page_size
            )
            cache[slots, :, :] = keys[t.index + b * max_length, :, :]
            cache[slots + page_size, :, :] = values[t.index + b * max_length, :, :]
    hl.barrier()
    for b, h in hl.grid([batch_size, head_count]):
        logit_scale = softmax.get_logit_scale(scale, softcap)
        new_length = paging.load_length(seq_lens, b, max_length)
        for tq in hl.tile(new_length):
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, head_dim], dtype=torch.float32)
            for tk in hl.tile(start_positions[b] + new_length):
                slots = paging.compute_slots(seq_block_ids, b, tk.index, page_size, page_stride)
                slots = slots + layer_index * 2 * page_size
                q_tile = queries[tq.index + b * max_length, h, :]
                s = hl.dot(
                    q_tile, cache[slots, h // group_size, :].to(q.dtype).T, out_dtype=torch.float32
                )
                mask = tk.index[None, :] <= (tq.index + start_positions[b])[:, None]
                s = softmax.apply_mask(
                    softmax.apply_softcap(s, scale, softcap), mask, float("-inf")
                )
                v_tile = cache[slots + page_size, h // group_size, :].to(q.dtype)
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v_tile, logit_scale
                )
            out_tile, _ = softmax.normalize_output(row_max, row_sum, acc, logit_scale)
            out[tq.index + b * max_length, h, :] = out_tile.to(out.dtype)
    return out.view(q.size()), slab


@dataclass(frozen=True, kw_only=True)
class PagedExtendAttention:
    """Causal attention for one layer, which also stores its new keys and values.

    `cache_state` is a list that holds the slab: `[pages, flat]`, or `slab_shape(pages)`, which a
    TPU can use without a copy. A torch slab is changed in place; a JAX one is replaced in the list.
    """

    transformer_block_count: int
    transformer_block_index: int
    attn_head_count: int
    """The number of KV heads."""
    attn_head_dim: int
    block_seq_stride: int = 16
    target: str = "auto"
    config: hp.Config | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.transformer_block_index < self.transformer_block_count:
            raise ValueError(
                f"`transformer_block_index` must be from 0 to {self.transformer_block_count - 1}; "
                f"got {self.transformer_block_index}"
            )

    def slab_shape(self, pages: int) -> tuple[int, ...]:
        """Return `(pages, layers, 2, page_size, kv_heads, head_dim)`, the shape of a slab."""
        token_shape = self.attn_head_count, self.attn_head_dim
        return pages, self.transformer_block_count, 2, self.block_seq_stride, *token_shape

    @hp.cache_calls
    def forward_prefill(
        self,
        *,
        q: Any,
        k: Any,
        v: Any,
        cache_state: MutableSequence[Any],
        seq_block_ids: Any,
        start_positions: Any = None,
        seq_lens: Any = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Any:
        """Store `k` and `v` in the cache, and return the attention output, in the shape of `q`.

        `q` is `[batch, tokens, heads, head_dim]`, and `seq_block_ids` is the `[batch, pages]` page
        table. Sequence `b` appends its first `seq_lens[b]` tokens, by default all, to a cached
        prefix of length `start_positions[b]`, by default 0.
        """
        q, k, v = apply_autocast(q, k, v)
        sizes = require_attention_shapes(q, k, v, ("B S H D", "B S Hkv D", "B S Hkv D"))
        require_integers("seq_block_ids", seq_block_ids, [sizes["B"], None])
        self._check_slab(cache_state, k)
        k, v = apply_autocast(k, v, cache=cache_state[0])
        if start_positions is None:
            start_positions = seq_block_ids.sum(1) * 0
        require_integers("start_positions", start_positions, [sizes["B"]])
        if seq_lens is not None:
            require_integers("seq_lens", seq_lens, [sizes["B"]])
            require_range("seq_lens", seq_lens, 0, sizes["S"])
        cap = require_softcap("softcap", softcap)
        q, scale = fold_scale_sign(q, sizes["D"] ** -0.5 if scale is None else scale)
        out, cache_state[0] = hp.compile(extend_in_slab, self.target, self.config)(
            *(q, k, v, cache_state[0], seq_block_ids, start_positions, seq_lens),
            *(self.transformer_block_index, scale),
            *(self.transformer_block_count, self.block_seq_stride, cap),
        )
        return out

    def forward_decode(self, *, start_positions: Any, **arguments: Any) -> Any:
        """Run `forward_prefill` on one token of each sequence, at `start_positions`."""
        if arguments["q"].shape[1:2] != (1,):
            raise ValueError(f"`q` must have one token; got shape {list(arguments['q'].shape)}")
        return self.forward_prefill(start_positions=start_positions, **arguments)

    def _check_slab(self, cache_state: Any, k: Any) -> None:
        if not isinstance(cache_state, MutableSequence) or len(cache_state) != 1:
            raise ValueError("`cache_state` must be a list that holds the slab alone")
        require_dtype("cache_state", cache_state[0], *get_cache_dtypes(k))
        actual_shape = tuple(cache_state[0].shape)
        page_count, *page_shape = expected_shape = self.slab_shape(
            actual_shape[0] if actual_shape else 0
        )
        if actual_shape not in (expected_shape, (page_count, torch.Size(page_shape).numel())):
            raise ValueError(
                f"the slab must be {list(expected_shape)}, or flat pages; got {list(actual_shape)}"
            )
        if tuple(k.shape[2:]) != expected_shape[-2:]:
            raise ValueError(
                f"`k` must end in {list(expected_shape[-2:])}; got shape {list(k.shape)}"
            )


def reference(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    k_indices: Tensor,
    v_indices: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    logit_cap: float = 0.0,
) -> Tensor:
    """Return the result of `extend_attention` in plain torch, in the dtype of the inputs."""
    out = q_extend.new_zeros(*q_extend.shape[:2], v_extend.size(2))
    scale = q_extend.size(2) ** -0.5 if scale is None else scale
    for b in range(len(qo_indptr) - 1):
        new_rows, prefix_rows = (slice(*x[b : b + 2].tolist()) for x in (qo_indptr, kv_indptr))
        k = torch.cat([k_buffer[k_indices[prefix_rows]], k_extend[new_rows]])
        v = torch.cat([v_buffer[v_indices[prefix_rows]], v_extend[new_rows]])
        q = q_extend[new_rows].unflatten(1, (k.size(1), -1))
        s = torch.einsum("ihgd,jhd->hgij", q, k) * scale
        s = logit_cap * torch.tanh(s / logit_cap) if logit_cap else s
        relative_position = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        p, _ = softmax.reference(s, (relative_position <= 0) | (not causal))
        out[new_rows] = torch.einsum("hgij,jhd->ihgd", p, v).flatten(1, 2)
    return out


def make_demo(
    prefixes: Sequence[int] = (300, 0, 130), new_lengths: Sequence[int] | None = None
) -> harness.Demo:
    """Return a call on random inputs, with `new_lengths` tokens after the cached `prefixes`.

    By default, each sequence has one new token.
    """
    new_lengths = new_lengths or [1] * len(prefixes)
    page_table, page_count = paging.make_shuffled_page_table(prefixes, page_size=16)
    slots = [
        paging.compute_reference_slots(page_ids, torch.arange(length), 16)
        for page_ids, length in zip(page_table, prefixes, strict=True)
    ]
    shapes = [(sum(new_lengths), head_count, 128) for head_count in (8, 2, 2)]
    q, k, v, k_buffer, v_buffer = harness.make_random_tensors(
        *shapes, *[(page_count * 16, 2, 128)] * 2
    )
    qo_indptr, kv_indptr = harness.make_offsets(new_lengths), harness.make_offsets(prefixes)
    indices = torch.cat(slots)
    arguments = q, k, v, k_buffer, v_buffer, qo_indptr, kv_indptr, indices, indices
    pair_count = sum(
        n * (2 * prefix + n + 1) // 2 for n, prefix in zip(new_lengths, prefixes, strict=True)
    )
    min_bytes = 2 * (q.nbytes + k.nbytes + sum(prefixes) * k[0].nbytes)
    min_cost = harness.CostEstimate(min_bytes, 4 * pair_count * 8 * 128)
    kernel_call = (extend, *arguments, 128**-0.5, True, 0.0)
    return harness.Demo(extend_attention, reference, arguments, {}, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(
        make_demo(new_lengths=[1, 40, 7]), harness.make_parser(__doc__).parse_args(argv)
    )


if __name__ == "__main__":
    main()
