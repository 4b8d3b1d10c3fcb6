"""The argument patterns with which tpu-inference and vLLM call the serving kernels."""

import pytest
import torch

from helion_pallas.examples import mla_decode, mqa_logits, varlen_attention
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples import ragged_paged_attention_hd64 as hd64
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.microscaled_logits import fp8_fp4_paged_mqa_logits
from tests.batches import assert_accurate
from tests.serving import (
    FP8,
    assert_identical,
    get_valid_slots,
    make_int32,
    make_normal,
    make_page_table,
    make_permutation,
    make_serving_step,
)

E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Only the logits are rounded to bfloat16, so they may differ by one unit in the last place.
RTOL = {torch.float32: 1e-5, torch.bfloat16: 2**-7}


def make_microscaled_rows(shape, head_dim, is_fp4, has_fp8_scales=False):
    """Return random value and scale bytes for `[*shape, head_dim]`, and their float64 values."""
    generator = torch.Generator().manual_seed(len(shape) + head_dim)
    if is_fp4:
        codes = torch.randint(16, (*shape, head_dim), generator=generator, dtype=torch.uint8)
        value_bytes, values = codes[..., ::2] | codes[..., 1::2] << 4, E2M1_VALUES[codes.long()]
    else:
        values = torch.randn(*shape, head_dim, generator=generator).to(FP8)
        value_bytes = values.view(torch.uint8)
    group_size = 16 if has_fp8_scales else 32
    scales = torch.rand(*shape, head_dim // group_size, generator=generator)
    scales = scales.to(FP8 if has_fp8_scales else torch.float8_e8m0fnu)
    factors = scales.double().repeat_interleave(group_size, -1)
    return value_bytes, scales.view(torch.uint8), values.double() * factors


@pytest.mark.ci_only
def test_ragged_paged_attention_ignores_tuning_keywords():
    step, sizes = make_serving_step(), (16, 256, 8, 128)
    options = {"sm_scale": 0.5, "sliding_window": None, "soft_cap": None, "use_causal_mask": True}
    out, _ = rpa.ragged_paged_attention(
        *step.copy(),
        **options | dict.fromkeys(["q_scale", "k_scale", "v_scale"]),
        **dict.fromkeys(["d_block_sizes", "p_block_sizes", "m_block_sizes"], sizes),
        **{"vmem_limit_bytes": 2**26, "debug_mode": False, "update_kv_cache": True},
        **{"disable_bounds_checks": True, "disable_semaphore_checks": True},
    )
    torch.testing.assert_close(out, rpa.reference(*step, **options)[0])
    with pytest.raises(TypeError, match="unexpected keyword argument 'block_sizes'"):
        rpa.ragged_paged_attention(*step, block_sizes=sizes)
    with pytest.raises(NotImplementedError, match="`debug_mode` is not supported"):
        rpa.ragged_paged_attention(*step, debug_mode=True)


@pytest.mark.slow
def test_ragged_paged_attention_hd64(target):
    step, sinks = make_serving_step(head_dim=64), torch.tensor([0.5, -1.0, 2.0, 0.0])

    def fuse_cache(step):
        shape = hd64.get_kv_cache_shape(40, 4, 2, 64, torch.float32)
        return step.tokens[..., :64].reshape(shape)

    arrays = step._replace(kv_cache=fuse_cache(step))
    options = {"sm_scale": 0.5, "sliding_window": 6, "soft_cap": None}
    out, cache = hd64.ragged_paged_attention_hd64(*arrays, sinks, **options, target=target)
    rpa.reference(*step)  # Stores the new tokens.
    rows = step.tokens[torch.cat([step.get_slots(b) for b in range(4)]), :, :64]
    expected = varlen_attention.reference(
        *(step.queries, rows[:, ::2], rows[:, 1::2]),
        *(step.cu_q_lens[:5], make_offsets(step.kv_lens[:4])),
        **{"softmax_scale": 0.5, "window_size": (5, 0), "learnable_sink": sinks},
    )
    torch.testing.assert_close(out, expected)
    assert_identical(cache, fuse_cache(step))


def check_microscaled_mla(function, **options):
    """Check FlashMLA's current call: 528-byte tokens, with an extra cache of 288-byte tokens."""
    q, sinks = make_normal(2, 1, 8, 512, seed=0, dtype=torch.bfloat16), make_normal(8, seed=1)
    *fp8_fields, fp8_keys = make_microscaled_rows((3, 8, 1), 512, is_fp4=False)
    *fp4_fields, fp4_keys = make_microscaled_rows((2, 4, 1), 512, is_fp4=True, has_fp8_scales=True)
    indices = (make_permutation(20) - 3).clamp(min=-1).view(2, 1, 10)
    extra_indices = make_int32([[[7, -1, 2]], [[0, 5, 6]]])
    cache, out = torch.cat(fp8_fields, -1).view(FP8), torch.empty_like(q)
    cache[2, 1:] = torch.nan
    result, lse = function(
        **{"q": q, "k_cache": cache, "block_table": None, "cache_seqlens": None},
        **{"head_dim_v": 512, "tile_scheduler_metadata": mla_decode.get_mla_metadata()[0]},
        **{"indices": indices, "topk_length": make_int32([10, 6]), "attn_sink": sinks},
        **{"extra_k_cache": torch.cat(fp4_fields, -1).view(torch.int8), "out": out},
        **{"extra_indices_in_kvcache": extra_indices, "enable_batch_invariant": False},
        **options,
    )
    indices[1, :, 6:] = -1
    all_indices = torch.cat([indices, extra_indices + 24 * (extra_indices >= 0)], -1)
    keys = torch.cat([fp8_keys.flatten(0, 1), fp4_keys.flatten(0, 1)])[None]
    exact, naive = (
        mla_decode.reference(
            q.to(dtype), keys, None, None, 512, indices=all_indices, attn_sink=sinks
        )
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert result is out
    assert_accurate(out, exact[0], naive[0])
    assert_accurate(lse, exact[1], naive[1])


@pytest.mark.slow
def test_mla_with_microscaled_tokens(target):
    check_microscaled_mla(mla_decode.flash_mla_with_kvcache, target=target)


def test_batch_invariant_mla_is_reported():
    with pytest.raises(NotImplementedError, match="`enable_batch_invariant` is not supported"):
        mla_decode.flash_mla_with_kvcache(None, None, None, None, 512, enable_batch_invariant=True)


def check_paged_logits(function, format_name, **options):
    """Check DeepGEMM's call with one token for each row, and `indices` that group the rows."""
    lengths, is_fp4 = [35, 36, 3], format_name == "mxfp4"
    table = make_page_table(lengths[1:], 32, 4, (2, 2))[[0, 0, 1]]
    weights, context_lens = make_normal(3, 8, seed=0), make_int32(lengths)[:, None]
    if format_name == "fp8":
        q = make_normal(3, 1, 8, 128, seed=1).to(FP8)
        q_pair, keys = (q, None), mqa_logits.quantize_cache(make_normal(4, 32, 1, 128, seed=2))
        cache = keys
    else:
        q_bytes, q_scales, q = make_microscaled_rows((3, 1, 8), 128, is_fp4)
        key_bytes, key_scales, keys = make_microscaled_rows((4, 32, 1), 128, is_fp4)
        is_used = torch.isin(torch.arange(128), get_valid_slots(table, lengths, 32))
        key_scales[~is_used.view(4, 32)] = 255  # NaN
        q_pair = q_bytes.view(torch.int8 if is_fp4 else FP8), q_scales.view(torch.int32)[..., 0]
        cache = torch.cat([key_bytes.flatten(1), key_scales.flatten(1)], 1).view(4, 32, 1, -1)
        weights = weights.bfloat16()
    tables = context_lens, table, None, 40
    logits = function(q_pair, cache, weights, *tables, indices=make_int32([0, 0, 1]), **options)
    expected = mqa_logits.reference(q.double(), keys, weights.double(), *tables)
    assert logits.dtype == weights.dtype
    torch.testing.assert_close(
        logits, expected.to(weights.dtype), atol=2e-5, rtol=RTOL[logits.dtype]
    )


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["mxfp4", "mxfp8", "fp8"])
def test_deep_gemm_logits(format_name, target):
    check_paged_logits(fp8_fp4_paged_mqa_logits, format_name, target=target)
