"""The argument patterns with which vLLM, SGLang and other users call FlashAttention."""

import functools

import pytest
import torch

from helion_pallas.examples.flash_attention import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.varlen_attention import reference
from tests.batches import TINY, assert_accurate, check_against
from tests.serving import (
    FP8,
    assert_identical,
    copy_to_jax,
    copy_to_torch,
    get_valid_slots,
    make_int32,
    make_normal,
    make_page_table,
    poison_unused_rows,
)

Q_LENGTHS, KV_LENGTHS, PAGE_SIZE, PAGE_COUNT = [1, 5, 2, 0], [19, 5, 0, 3], 4, 12
Q_OFFSETS, KV_OFFSETS = make_offsets(Q_LENGTHS), make_offsets(KV_LENGTHS)
TABLE = make_page_table(KV_LENGTHS, PAGE_SIZE, PAGE_COUNT, (4, 6))
SLOTS = get_valid_slots(TABLE, KV_LENGTHS, PAGE_SIZE)
Q, SINKS = make_normal(8, 4, 16, seed=0), torch.tensor([0.5, -1.0, 2.0, 0.0])
DESCALES = [make_normal(4, 2, seed=seed).abs() + 0.5 for seed in range(3)]


def make_paged_cache(seed, head_count=2, head_dim=16):
    """Return a `[pages, page_size, heads, head_dim]` cache, NaN in unused slots, and its rows."""
    rows = make_normal(PAGE_COUNT * PAGE_SIZE, head_count, head_dim, seed=seed)
    return poison_unused_rows(rows, SLOTS).unflatten(0, (PAGE_COUNT, PAGE_SIZE)), rows[SLOTS]


def compute_expected(q, k, v, q_offsets=Q_OFFSETS, k_offsets=KV_OFFSETS, **options):
    return reference(q, k, v, q_offsets, k_offsets, return_attn_probs=True, **options)[:2]


@pytest.mark.slow_on("interpret")
def test_vllm_paged_attention(target):
    cache, rows = make_paged_cache(1, head_dim=32)
    key_cache, value_cache = cache.split(16, -1)  # vLLM passes strided views of one buffer.
    out = torch.full_like(Q, torch.nan)
    result = flash_attn_varlen_func(
        **{"q": Q, "k": key_cache, "v": value_cache, "out": out, "block_table": TABLE},
        **{"cu_seqlens_q": Q_OFFSETS, "max_seqlen_q": 5},
        **{"seqused_k": make_int32(KV_LENGTHS), "max_seqlen_k": 19},
        **{"softmax_scale": 0.3, "causal": True, "window_size": [6, 0], "softcap": 0},
        **{"alibi_slopes": None, "s_aux": SINKS, "fa_version": 3, "num_splits": 0},
        **{"q_descale": DESCALES[0], "k_descale": DESCALES[1], "v_descale": DESCALES[2]},
        **dict.fromkeys(["scheduler_metadata", "dynamic_causal", "mask_mod", "aux_tensors"]),
        target=target,
    )
    options = {"softmax_scale": 0.3, "window_size": (6, 0), "learnable_sink": SINKS}
    assert result is out
    torch.testing.assert_close(out, compute_expected(Q, *rows.split(16, -1), **options)[0])


def check_vllm_fp8_attention(is_paged, target):
    (k_cache, k), (v_cache, v) = make_paged_cache(1), make_paged_cache(2)
    arrays = [x.to(FP8) for x in ((Q, k_cache, v_cache) if is_paged else (Q, k, v))]
    paging = {"block_table": TABLE, "seqused_k": make_int32(KV_LENGTHS)}
    out = flash_attn_varlen_func(
        *arrays,
        cu_seqlens_q=Q_OFFSETS,
        **paging if is_paged else {"cu_seqlens_k": KV_OFFSETS},
        **dict(zip(["q_descale", "k_descale", "v_descale"], DESCALES, strict=True)),
        window_size=None,
        target=target,
    )
    q_scales = DESCALES[0].repeat_interleave(make_int32(Q_LENGTHS), 0).repeat_interleave(2, 1)
    kv_scales = (x.repeat_interleave(make_int32(KV_LENGTHS), 0) for x in DESCALES[1:])
    qkv = [
        x.to(FP8).double() * scales[..., None]
        for x, scales in zip((Q, k, v), (q_scales, *kv_scales), strict=True)
    ]
    naive, _ = compute_expected(*(x.bfloat16() for x in qkv))
    assert_accurate(out, compute_expected(*qkv)[0], naive)


@pytest.mark.parametrize("fa_version", [None, 2, 3])
def test_the_lse_of_a_row_without_keys_follows_fa_version(fa_version):
    (_, k), (_, v) = make_paged_cache(1), make_paged_cache(2)
    arguments = Q, k, v, Q_OFFSETS, KV_OFFSETS, 5, 19
    options = {"fa_version": fa_version, "window_size": (-3, -100)}
    out, lse = flash_attn_varlen_func(*arguments, return_softmax_lse=True, **options)
    expected_out, expected_lse = compute_expected(Q, k, v)
    expected_lse[:, 6:] = torch.inf if fa_version == 2 else -torch.inf
    torch.testing.assert_close((out, lse), (expected_out, expected_lse))
    assert_identical(flash_attn_varlen_func(*arguments, return_lse=True, **options)[1], lse)


def check_gradients_with_used_lengths(target):
    q_rows, k_rows = [0, 1, 2, 3, 6], [*range(9), *range(19, 24)]
    used_q, used_k = [1, 3, 1, 0], [9, 5, 0, 0]
    slopes = make_normal(4, 4, seed=5).abs()

    def run_reference(q, k, v):
        arrays = q[q_rows], k[k_rows], v[k_rows], make_offsets(used_q), make_offsets(used_k)
        out = reference(*arrays, causal=True, alibi_slopes=slopes)
        return torch.zeros_like(q).index_copy(0, torch.tensor(q_rows), out)

    run_kernel = functools.partial(
        flash_attn_varlen_func,
        **{"cu_seqlens_q": Q_OFFSETS, "cu_seqlens_k": KV_OFFSETS, "causal": True},
        **{"seqused_q": make_int32(used_q), "seqused_k": make_int32(used_k)},
        alibi_slopes=slopes,
    )
    k, v = (poison_unused_rows(make_paged_cache(seed)[1], k_rows) for seed in (1, 2))
    check_against(
        run_reference, run_kernel, [Q, k, v], grad_out=Q.flip(0), compiled={"target": target}
    )


@pytest.mark.ci_only
def test_flash_attn_func():
    q, k, v = (make_normal(4, n, heads, 16, seed=n) for n, heads in ((2, 4), (7, 2), (7, 2)))
    out, lse, _ = flash_attn_func(q, k, -v, 0.0, None, False, return_attn_probs=True)
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) / 4
    expected = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), -v.repeat_interleave(2, 2))
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))


def check_sglang_paged_attention(is_mla, target):
    (k_cache, k), (v_cache, v) = make_paged_cache(1, 1), make_paged_cache(2, 1, 32)
    qv = make_normal(8, 4, 32, seed=3)
    out, lse, *_ = flash_attn_with_kvcache(
        **{"q": Q, "k_cache": k_cache, "v_cache": v_cache, "page_table": TABLE},
        **{"cache_seqlens": make_int32(KV_LENGTHS), "max_seqlen_q": 5},
        **{"cu_seqlens_q": Q_OFFSETS, "cu_seqlens_k_new": KV_OFFSETS},
        **{"softmax_scale": 0.2, "causal": True, "window_size": (-1, -1), "softcap": 2.0},
        **{"k_descale": None, "v_descale": None, "out": None, "scheduler_metadata": None},
        **{"return_softmax_lse": True, "num_splits": 0, "ver": 3},
        **{"qv": qv} if is_mla else {"sinks": SINKS},
        target=target,
        config=TINY,
    )
    q, k = (torch.cat([Q, qv], 2), torch.cat([k, v], 2)) if is_mla else (Q, k)
    options = {"softmax_scale": 0.2, "causal": True, "softcap": 2.0}
    expected = compute_expected(q, k, v, **options, learnable_sink=None if is_mla else SINKS)
    torch.testing.assert_close((out, lse), expected)


def rotate_pairs(x, angles, is_interleaved):
    """Rotate the first 8 channels of `[batch, tokens, heads, 16]` by `[batch, tokens, 4]`."""
    channels = torch.arange(8).view(4, 2).T if is_interleaved else torch.arange(8).view(2, 4)
    pairs = torch.complex(x[..., channels[0]], x[..., channels[1]])
    pairs = pairs * torch.polar(torch.ones(()), angles[:, :, None])
    rotated = x.clone()
    rotated[..., channels[0]], rotated[..., channels[1]] = pairs.real, pairs.imag
    return rotated


def check_append_without_pages(causal, framework, target):
    if (framework, target) == ("jax", "triton"):
        pytest.skip("the triton target takes torch tensors")
    q, k, v = (make_normal(2, 3, heads, 16, seed=i) for i, heads in enumerate((4, 2, 2)))
    caches = [make_normal(3, 24, 2, 16, seed=seed) for seed in (3, 4)]
    lengths, rows, begins = make_int32([17, 2]), make_int32([2, 0]), make_int32([3, 0])
    angles, slopes = make_normal(24, 4, seed=5), make_normal(4, seed=6).abs()
    positions = lengths[:, None] + torch.arange(3)
    expected_caches = [x.clone() for x in caches]
    expected_caches[0][rows[:, None], positions] = rotate_pairs(k, angles[positions], causal)
    expected_caches[1][rows[:, None], positions] = v
    rotated_q = rotate_pairs(q, angles[positions if causal else positions[:, :1]], causal)
    expected_out, expected_lse = compute_expected(
        rotated_q.flatten(0, 1),
        *(torch.cat([x[2, 3:20], x[0, :5]]) for x in expected_caches),
        *(make_offsets([3, 3]), make_offsets([17, 5])),
        causal=causal,
        alibi_slopes=slopes,
    )
    arguments = q, *caches, k, v, angles.cos(), angles.sin(), lengths, rows, begins
    options = {"causal": causal, "rotary_interleaved": causal, "return_softmax_lse": True}
    run = functools.partial(flash_attn_with_kvcache, **options, target=target)
    if framework == "jax":
        results = run(*copy_to_jax(arguments), alibi_slopes=copy_to_jax(slopes))
        out, lse, *caches = copy_to_torch(results)
    else:
        out, lse = run(*arguments, alibi_slopes=slopes)
    torch.testing.assert_close(caches, expected_caches)
    torch.testing.assert_close(out, expected_out.view(q.shape))
    torch.testing.assert_close(lse, expected_lse.view(4, 2, 3).transpose(0, 1))


CHECKS = {
    "append": functools.partial(check_append_without_pages, True, "torch"),
    "append jax": functools.partial(check_append_without_pages, False, "jax"),
    "sglang": functools.partial(check_sglang_paged_attention, False),
    "sglang mla": functools.partial(check_sglang_paged_attention, True),
    "vllm fp8 paged": functools.partial(check_vllm_fp8_attention, True),
    "vllm fp8 encoder": functools.partial(check_vllm_fp8_attention, False),
    "used lengths": check_gradients_with_used_lengths,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_calls_match_the_reference(name, target):
    CHECKS[name](target)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_table": make_int32([[9, 1]])}, ValueError, r"`block_table\[0, 0\]` must be at"),
        ({"cache_seqlens": 8}, ValueError, r"new tokens\)\[0\]` must be at most 8; got 9"),
        ({"cache_batch_idx": make_int32([0])}, ValueError, "`cache_batch_idx` is for a cache"),
        ({"rotary_cos": torch.ones(8, 4)}, ValueError, "`rotary_cos` and `rotary_sin` need"),
        ({"out": torch.ones(1, 1, 2, 8)}, ValueError, r"`out` must have shape \[1, 1, 2, 16\]"),
        ({"sinks": SINKS}, ValueError, "`learnable_sink` must have shape"),
        ({"page_table": make_int32([[0, 1]])}, TypeError, "`block_table` is given twice"),
        ({"attention_chunk": 4}, NotImplementedError, "`attention_chunk` is not supported"),
        ({"mask_mod": print}, NotImplementedError, "`mask_mod` is not supported"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_calls_leave_the_cache_unchanged(change, error, message):
    x, k_cache, v_cache = torch.ones(1, 1, 2, 16), *torch.zeros(2, 3, 4, 2, 16)
    options = {"cache_seqlens": 5, "block_table": make_int32([[0, 1]])} | change
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(x, k_cache, v_cache, x, x, **options)
    assert not k_cache.any() and not v_cache.any()
