"""Dense and sparse MLA decoding against the reference, with every unused slot NaN."""

import struct

import jax
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from benchmarks.inputs.serving_calls import FP8_TOKEN_SHAPES
from helion_pallas.examples.mla_decode import (
    dequantize_cache,
    flash_mla_with_kvcache,
    get_mla_metadata,
    main,
    quantize_cache,
    reference,
)
from tests.batches import assert_accurate, mark_slow_case
from tests.serving import (
    FP8,
    INVALID_INDICES,
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    copy_to_torch,
    get_valid_slots,
    make_int32,
    make_normal,
    make_page_table,
    make_permutation,
    poison_unused_rows,
    slow_on_interpret,
    thorough,
)

BF16, PAGE_COUNT, PAGE_SIZE = torch.bfloat16, 10, 32


def make_cache(slots, token=(1, 576), dtype=BF16, pages=PAGE_COUNT, page_size=PAGE_SIZE, seed=1):
    """Return a cache. A token of bytes has four distinct scales, and any padding is NaN."""
    sizes = torch.tensor([1, 0.25, 2, 0.5, 1]).repeat_interleave(128)[:576]
    rows = poison_unused_rows(
        (make_normal(pages * page_size, 576, seed=seed) * sizes).to(dtype), slots
    )
    is_fp8 = token in FP8_TOKEN_SHAPES
    rows = quantize_cache(rows) if is_fp8 else rows
    padding = torch.Size(token).numel() - rows.size(1)
    return F.pad(rows, (0, padding), value=255 if is_fp8 else torch.nan).view(
        pages, page_size, *token
    )


def make_dense_arguments(
    lengths=(150, 0, 1, 33), queries=2, heads=8, dtype=BF16, page_size=PAGE_SIZE, **cache
):
    table = make_page_table(lengths, page_size, PAGE_COUNT, (len(lengths), 6))
    slots = get_valid_slots(table, lengths, page_size)
    k_cache = make_cache(slots, dtype=dtype, page_size=page_size, **cache)
    return {
        "q": make_normal(len(lengths), queries, heads, 576, seed=0, dtype=dtype),
        "k_cache": k_cache,
        "block_table": table,
        "cache_seqlens": make_int32(lengths),
        "head_dim_v": 512,
        "is_fp8_kvcache": k_cache.dtype is torch.uint8,
    }


def make_sparse_indices(count, lengths):
    """Return slot indices for 4 sequences of 2 queries, and the valid ones among them."""
    # The first and last slots are excluded, since a clamped or wrapped -1 would read them.
    indices = (
        (1 + make_permutation(PAGE_COUNT * PAGE_SIZE - 2)).repeat(4)[: 8 * count].view(4, 2, count)
    )
    indices[0, 0, ::3] = indices[0, 1, : count // 2] = indices[3, 1] = -1
    indices[3, 0, 1:4] = indices[3, 0, 0]
    is_counted = (torch.arange(count) < make_int32(lengths)[:, None, None]).expand_as(indices)
    return indices, indices[is_counted & (indices >= 0)]


def make_sparse_arguments(lengths=(20, 0, 3, 17), heads=8, dtype=BF16, **cache):
    """Return indices with gaps, duplicates, a row of -1, and stale entries past a length."""
    indices, slots = make_sparse_indices(max(lengths or [20]), lengths or [20] * 4)
    arguments = make_dense_arguments(heads=heads, dtype=dtype, **cache) | {
        "k_cache": make_cache(slots, dtype=dtype, **cache),
        "block_table": None,
        "cache_seqlens": None,
        "indices": indices,
    }
    if not lengths:
        return arguments
    indices[2, :, -2:] = make_int32(INVALID_INDICES)
    sinks = make_normal(heads, seed=2) * 3
    sinks[:2] = torch.tensor([-torch.inf, torch.inf])
    return arguments | {"topk_length": make_int32(lengths), "attn_sink": sinks}


def assert_matches_reference(actual, arguments):
    exact = reference(**arguments | {"q": arguments["q"].double()})
    for results in zip(actual, exact, reference(**arguments), strict=True):
        assert_accurate(*results)
    out, lse = actual
    assert not out[(lse == torch.inf).transpose(1, 2)].any()


def check_decode(arguments, target, config=None):
    actual = flash_mla_with_kvcache(**arguments, target=target, config=config)
    assert_matches_reference(actual, arguments)
    return actual


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"causal": True}),
        pytest.param({"token": (640,)}, {"causal": True}, marks=thorough),
        pytest.param({"token": (768,)}, {}, marks=thorough),
        mark_slow_case({"token": (1, 656), "queries": 1, "heads": 3}, {"softmax_scale": 0.1}),
        pytest.param({"token": (576,), "page_size": 64}, {}, marks=thorough),
        pytest.param({"token": (2, 288), "page_size": 25}, {"causal": True}, marks=thorough),
        pytest.param({"token": (656,)}, {"causal": True}, marks=thorough),
        pytest.param({"token": (4, 164)}, {}, marks=thorough),
        pytest.param({"dtype": torch.float32, "queries": 3}, {"causal": True}, marks=thorough),
    ],
    ids=["causal", "640", "768", "bytes", "576", "2 by 288", "656", "4 by 164", "float32"],
)
@pytest.mark.one_case
def test_dense_matches_the_reference(shape, options, target):
    _, lse = check_decode(make_dense_arguments(**shape) | options, target)
    assert (lse[1] == torch.inf).all()
    # One key and several queries: under a causal mask, only the last attends to it.
    assert (lse[2, :, 0] == torch.inf).all() == ("causal" in options)


def test_a_batch_with_no_keys_at_all(target):
    out, lse = check_decode(make_dense_arguments((0, 0, 0, 0)) | {"causal": True}, target)
    assert not out.any() and (lse == torch.inf).all()


@pytest.mark.parametrize(
    "shape",
    [
        mark_slow_case({"token": (4, 256)}),
        pytest.param({"token": (2, 384)}, marks=thorough),
        pytest.param({"token": (4, 164)}, marks=thorough),
        pytest.param({"lengths": None, "heads": 3}, marks=thorough),
        pytest.param({"token": (576,)}, marks=thorough),
        pytest.param({"token": (2, 288)}, marks=thorough),
        pytest.param({"token": (1, 656)}, marks=thorough),
        pytest.param({"token": (656,), "lengths": None}, marks=thorough),
        pytest.param({"dtype": torch.float32}, marks=thorough),
    ],
    ids=[
        "4 by 256",
        "2 by 384",
        "4 by 164",
        "no lengths or sinks",
        "576",
        "2 by 288",
        "1 by 656",
        "656",
        "float32",
    ],
)
def test_sparse_matches_the_reference(shape, target):
    out, lse = check_decode(arguments := make_sparse_arguments(**shape), target)
    assert (lse[3, :, 1] == torch.inf).all()
    if "attn_sink" in arguments:
        assert not out[:, :, 1].any()


@slow_on_interpret
@pytest.mark.parametrize("token", [(2, 288), pytest.param((1, 656), marks=thorough)], ids=str)
@pytest.mark.slow
def test_an_extra_cache_equals_a_concatenated_cache(token, target):
    arguments, extra_lengths = make_sparse_arguments(token=token), make_int32([9, 4, 0, 7])
    indices, slots = make_sparse_indices(9, extra_lengths.tolist())
    cache = make_cache(slots, token, pages=2 * PAGE_COUNT, page_size=PAGE_SIZE // 2, seed=5)
    actual = flash_mla_with_kvcache(
        **arguments,
        extra_k_cache=cache,
        extra_indices_in_kvcache=indices,
        extra_topk_length=extra_lengths,
        target=target,
    )

    def mask_indices(indices, lengths, first):
        is_counted = torch.arange(indices.size(2)) < lengths[:, None, None]
        return torch.where(is_counted & (indices >= 0), indices + first, -1)

    primary_indices = mask_indices(arguments["indices"], arguments.pop("topk_length"), 0)
    concatenated = {
        "k_cache": torch.cat([arguments["k_cache"], cache.view_as(arguments["k_cache"])]),
        "indices": torch.cat(
            [primary_indices, mask_indices(indices, extra_lengths, PAGE_COUNT * PAGE_SIZE)], 2
        ),
    }
    assert_matches_reference(actual, arguments | concatenated)


@pytest.mark.parametrize(
    ("batch", "heads"),
    [
        mark_slow_case(1, 16),
        pytest.param(1, 128, marks=thorough),
        pytest.param(65, 2, marks=thorough),
    ],
)
def test_stale_entries_after_the_valid_length(batch, heads, target):
    cache = torch.tensor([10, 20, 30, 40], dtype=BF16).view(1, 4, 1, 1).repeat(1, 1, 1, 576)
    out, _ = flash_mla_with_kvcache(
        *(torch.zeros(batch, 1, heads, 576, dtype=BF16), cache, None, None, 512),
        *get_mla_metadata(),
        indices=make_int32([2, 0, 3, 1]).repeat(batch, 1, 1),
        topk_length=make_int32([2] * batch),
        target=target,
    )
    assert torch.equal(out, torch.full((batch, 1, heads, 512), 20, dtype=BF16))


@thorough
@pytest.mark.parametrize("scheduler", ["batched", "stacked"])
@pytest.mark.parametrize(
    ("build", "block"), [(make_dense_arguments, 32), (make_sparse_arguments, 128)]
)
def test_sequences_that_span_several_kv_blocks(build, block, scheduler, target):
    config = hp.Config(scheduler=scheduler, lanes=2, block_sizes=(8, block))
    check_decode(build((135, 0, 1, 9)), target, config)


@thorough
def test_no_indices_at_all(target):
    out, lse = check_decode(
        make_sparse_arguments(None) | {"indices": make_int32([]).view(4, 2, 0)}, target
    )
    assert not out.any() and (lse == torch.inf).all()


def test_the_reference_matches_torch_sdpa():
    q, keys = make_normal(1, 1, 3, 576, seed=0).double(), make_normal(1, 4, 1, 576, seed=1).double()
    sinks, rows = torch.tensor([-torch.inf, 0.5, torch.inf]), keys[0, [2, 2, 0], 0]
    indices = make_int32([[[2, -1, 2, 0]]])
    out, lse = reference(q, keys, None, None, 512, indices=indices, attn_sink=sinks)
    plain = F.scaled_dot_product_attention(q[0, 0], rows, rows[:, :512])
    torch.testing.assert_close(lse[0, :, 0], (q[0, 0] @ rows.T / 24).logsumexp(1))
    torch.testing.assert_close(out[0, 0], plain * torch.sigmoid(lse[0] - sinks[:, None]))
    out, _ = reference(q, keys.view(2, 2, 576), make_int32([[1, 0]]), make_int32([3]), 512)
    rows = keys[0, [2, 3, 0], 0]
    plain = F.scaled_dot_product_attention(q[0, 0], rows, rows[:, :512])
    torch.testing.assert_close(out[0, 0], plain)


def test_a_quantized_token_has_the_specified_byte_layout():
    token = torch.tensor([448.0, 224, -896, 56, 1]).repeat_interleave(128)[:576].bfloat16()
    latent = torch.tensor([448.0, 448, -448, 448]).repeat_interleave(128).to(FP8)
    rest = struct.pack("<4f", 1, 0.5, 2, 0.125) + b"\x80\x3f" * 64
    assert quantize_cache(token).tolist() == [*latent.view(torch.uint8).tolist(), *rest]
    assert torch.equal(dequantize_cache(quantize_cache(token)), token)


def make_causal_arguments():
    return make_dense_arguments() | {"causal": True}


def make_folded_cache_arguments():
    return make_sparse_arguments(token=(4, 164))


# Each invalid entry affects only the first sequence.
INVALID_ENTRIES = [
    (make_causal_arguments, "block_table", (0, 4), -1, r"block_table\[0, 4\] = -1"),
    (make_causal_arguments, "block_table", (0, 0), PAGE_COUNT, r"block_table\[0, 0\] = 10"),
    (make_causal_arguments, "block_table", (0, 1), 2**28 + 3, r"block_table\[0, 1\] = 268435459"),
    (make_causal_arguments, "cache_seqlens", 0, 193, r"cache_seqlens\[0\] = 193"),
    (make_causal_arguments, "cache_seqlens", 0, -1, r"`cache_seqlens\[0\]` must be at least 0"),
    (
        make_folded_cache_arguments,
        "indices",
        (0, 1, 19),
        PAGE_COUNT * PAGE_SIZE,
        r"indices\[0, 1, 19\] = 320",
    ),
    (
        make_folded_cache_arguments,
        "indices",
        (0, 0, 1),
        2**31 - 1,
        r"indices\[0, 0, 1\] = 2147483647",
    ),
    (make_folded_cache_arguments, "topk_length", 0, -1, r"`topk_length\[0\]` must be at least 0"),
]


@pytest.mark.parametrize(
    ("build", "name", "position", "value", "message"),
    INVALID_ENTRIES,
    ids=[x[1] for x in INVALID_ENTRIES],
)
def test_invalid_indices_are_reported(build, name, position, value, message, target):
    arguments = build()
    arguments[name][position] = value
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**arguments, target=target)


@pytest.mark.jax
@pytest.mark.parametrize(
    "build",
    [
        mark_slow_case(make_causal_arguments),
        pytest.param(make_folded_cache_arguments, marks=thorough),
    ],
)
def test_traced_invalid_indices_affect_no_other_sequence(build, target):
    def extract_jax_arrays(arguments):
        return copy_to_jax(
            {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        )

    run = jax.jit(lambda traced: flash_mla_with_kvcache(**build() | traced, target=target))
    assert_matches_reference(clean := copy_to_torch(run(extract_jax_arrays(build()))), build())
    for _, name, position, value, _ in (entry for entry in INVALID_ENTRIES if entry[0] is build):
        arguments = build()
        arguments[name][position] = value
        for actual, expected in zip(
            copy_to_torch(run(extract_jax_arrays(arguments))), clean, strict=True
        ):
            assert torch.equal(actual[1:], expected[1:])


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (make_dense_arguments, {"head_dim_v": 577}, "`head_dim_v` must be at most the head_dim"),
        (make_dense_arguments, {"is_fp8_kvcache": True}, "`k_cache` must be uint8"),
        (
            make_dense_arguments,
            {"k_cache": torch.zeros(2, 4, 2, 576, dtype=BF16)},
            "`k_cache` must have shape",
        ),
        (
            make_dense_arguments,
            {"attn_sink": torch.zeros(8)},
            "`attn_sink` is for sparse attention",
        ),
        (make_dense_arguments, {"block_table": None}, "`block_table` must be a tensor"),
        (make_sparse_arguments, {"causal": True}, "`causal` must be False"),
        (make_sparse_arguments, {"attn_sink": torch.zeros(3)}, "`attn_sink` must .* H = 8"),
        (
            make_sparse_arguments,
            {"extra_topk_length": make_int32([1] * 4)},
            "`extra_k_cache` must be a tensor",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_arguments_are_reported(build, change, message):
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**build() | change)


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
