"""The examples are ordinary Helion: they give their references' results without this compiler."""

import functools

import helion
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask

from benchmarks.baselines.stock_helion import wrap_with_stock_helion
from helion_pallas.examples import blocked_attention as blocked
from helion_pallas.examples import extend_attention as extend
from helion_pallas.examples import hstu_attention as hstu
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import mla_decode as mla
from helion_pallas.examples import mqa_logits as mqa
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.flash_attention import flash_attn_with_kvcache
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.microscaled_logits import fp8_fp4_paged_mqa_logits
from helion_pallas.examples.paging import make_shuffled_page_table
from helion_pallas.runtime.compiled import CompiledKernel
from tests.batches import assert_accurate, check_against, make_ragged_rows
from tests.examples.layer_cases import LAYER_CASES
from tests.examples.test_serving_calls import check_microscaled_mla, check_paged_logits
from tests.serving import (
    FP8,
    assert_identical,
    make_int32,
    make_normal,
    make_permutation,
    make_serving_step,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MODES = {"eager": {"ref_mode": helion.RefMode.EAGER}, "Triton": {"autotune_effort": "none"}}


def pytest_generate_tests(metafunc):
    # Helion's Triton backend is stricter than eager mode, but takes seconds for each kernel.
    is_selected = metafunc.config.option.thorough or metafunc.function is test_extend
    is_interpreted = not torch.cuda.is_available()
    metafunc.parametrize("mode", list(MODES) if is_selected and is_interpreted else ["eager"])


@pytest.fixture
def wrap_function(mode):
    return functools.partial(wrap_with_stock_helion, **MODES[mode])


@pytest.fixture(autouse=True)
def disable_helion_pallas(monkeypatch):
    monkeypatch.delattr(CompiledKernel, "__call__")
    # A barrier makes the kernel persistent, and the interpreter runs one program at a time.
    monkeypatch.setattr(helion.runtime, "get_num_sm", lambda *_, **__: 1)
    # Eager `hl.dot` calls this overload, which torch has only for GPUs.
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    yield
    library._destroy()


def check_training(wrap_function, reference, function, inputs, *rest, **options):
    grad_out = make_normal(*reference(*inputs, *rest, **options).shape, seed=9)
    options |= {"grad_out": grad_out, "compiled": {}}
    check_against(reference, wrap_function(function), inputs, *rest, **options)


def make_jagged_batch():
    q, q_offsets = make_ragged_rows([19, 0, 3], 2, 16, pad_before=2, pad_after=1)
    k, kv_offsets = make_ragged_rows([21, 4, 0], 1, 16, seed=1, pad_before=1, pad_after=2)
    return [q, k, k.flip(2)], q_offsets, kv_offsets


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "fast_gelu"},
        {"activation": "gelu", "window_size": 5},
        {"activation": "hardswish", "is_causal": True},
    ],
)
def test_gdpa(wrap_function, options):
    check_training(wrap_function, gdpa.reference, gdpa.jagged_gdpa, *make_jagged_batch(), **options)


def test_gdpa_with_shared_queries(wrap_function):
    (q, k, v), _, kv_offsets = make_jagged_batch()
    batch = [q[2:7], k, v], make_offsets([5]), kv_offsets
    check_training(wrap_function, gdpa.reference, gdpa.jagged_gdpa, *batch, broadcast_q=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_targets": make_int32([4, 0, 1]), "max_attn_len": 6, "contextual_seq_len": 2}],
    ids=["plain", "masked"],
)
def test_hstu(wrap_function, options):
    x, starts = make_ragged_rows([21, 0, 5], 2, 16)
    functions = (functools.partial(f, 21, 0.5) for f in (hstu.reference, hstu.hstu_mha))
    check_training(wrap_function, *functions, [x, -x, x.flip(0)], starts, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {
            "window_size": (6, 2),
            "softcap": 2.0,
            "alibi_slopes": torch.tensor([0.1, 0.2]),
            "learnable_sink": torch.tensor([0.5, -1.0]),
        },
    ],
    ids=["causal", "every option"],
)
def test_varlen(wrap_function, options):
    check_training(
        wrap_function,
        varlen.reference,
        varlen.flash_attn_varlen_func,
        *make_jagged_batch(),
        **options,
    )


@pytest.mark.parametrize("is_causal", [True, False])
def test_blocked(wrap_function, is_causal):
    qkv = [make_normal(2, heads, 20, 16, seed=i) / 2 for i, heads in enumerate((2, 1, 1))]
    ids = (torch.arange(40).view(2, 20) // 12).int()
    segments = None if is_causal else blocked.SegmentIds(ids, ids)
    mask = CausalMask((20, 20)) if is_causal else make_normal(20, 20, seed=3) > 0
    functions = blocked.reference, blocked.flash_attention_block_masked
    check_training(wrap_function, *functions, qkv, segments, 1, 1, mask)


@pytest.mark.parametrize("window", [None, 5])
def test_ragged_paged_attention(wrap_function, window):
    step = make_serving_step(head_dim=16, window=window)
    out, cache = wrap_function(rpa.ragged_paged_attention)(*step.copy(), sliding_window=window)
    exact, expected_cache = rpa.reference(step.queries.double(), *step[1:], sliding_window=window)
    assert_accurate(out, exact, exact.float())
    assert_identical(cache, expected_cache)


def test_extend(wrap_function):
    floats = [
        make_normal(n, h, 16, seed=n + h) for n, h in ((22, 2), (22, 1), (22, 1), (40, 1), (41, 1))
    ]
    rest = (
        make_offsets([1, 18, 3]),
        make_offsets([19, 0, 4]),
        make_permutation(40)[:23],
        make_permutation(41)[:23],
    )
    exact = extend.reference(*(x.double() for x in floats), *rest)
    assert_accurate(wrap_function(extend.extend_attention)(*floats, *rest), exact, exact.float())


def test_extend_in_slab(wrap_function):
    layer = extend.PagedExtendAttention(
        transformer_block_count=2,
        transformer_block_index=1,
        attn_head_count=1,
        attn_head_dim=16,
        block_seq_stride=4,
    )
    qkv = {x: make_normal(2, 10, 2 if x == "q" else 1, 16, seed=i) for i, x in enumerate("qkv")}
    state, prefill = (
        [torch.full(layer.slab_shape(7), torch.nan)],
        wrap_function(layer.forward_prefill),
    )
    halves = [
        prefill(
            **{name: x[:, start : start + 5] for name, x in qkv.items()},
            cache_state=state,
            seq_block_ids=make_permutation(7)[:6].view(2, 3),
            start_positions=make_int32([start, start]),
        )
        for start in (0, 5)
    ]
    rows = [x.flatten(0, 1).double() for x in qkv.values()]
    exact = extend.reference(
        *rows, *rows[1:], make_offsets([10, 10]), make_offsets([0, 0]), *[make_int32([])] * 2
    )
    assert_accurate(torch.cat(halves, 1).flatten(0, 1), exact, exact.float())


@pytest.mark.parametrize("is_fp8", [False, True], ids=["float32", "fp8"])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_mla(wrap_function, is_sparse, is_fp8):
    lengths = [19, 0, 3]
    table, pages = make_shuffled_page_table(lengths, 4)
    q, cache = make_normal(3, 2, 2, 576, seed=0), make_normal(pages, 4, 1, 576, seed=1)
    rest = mla.quantize_cache(cache) if is_fp8 else cache, table, make_int32(lengths), 512
    options = {"is_fp8_kvcache": is_fp8, "causal": not is_sparse}
    if is_sparse:
        options["indices"] = (make_permutation(36) - 4).clamp(min=-1).view(3, 2, 6)
        options |= {"attn_sink": make_normal(2, seed=2), "topk_length": make_int32([6, 0, 3])}
    results = wrap_function(mla.flash_mla_with_kvcache)(q, *rest, **options)
    for actual, exact in zip(results, mla.reference(q.double(), *rest, **options), strict=True):
        assert_accurate(actual, exact, exact.float())


@pytest.mark.parametrize("is_fp8", [False, True], ids=["float32", "fp8"])
def test_mqa_logits(wrap_function, mode, is_fp8):
    if is_fp8 and mode == "Triton":
        pytest.skip("Triton's interpreter multiplies bfloat16 as if it were integers")
    lengths = [19, 0, 3]
    table, pages = make_shuffled_page_table(lengths, 4)
    q, cache = make_normal(3, 2, 4, 16, seed=0), make_normal(pages, 4, 1, 16, seed=1)
    if is_fp8:
        q, cache = q.to(FP8), mqa.quantize_cache(cache)
    rest = cache, make_normal(6, 4, seed=2), make_int32(lengths), table, None, 24
    function = mqa.fp8_paged_mqa_logits if is_fp8 else mqa.bf16_paged_mqa_logits
    exact = mqa.reference(q.double(), *rest).double()
    assert_accurate(wrap_function(function)(q, *rest), exact, exact.float())


def test_kvcache_attention(wrap_function):
    q, k, v = (make_normal(2, 3, heads, 16, seed=i) for i, heads in enumerate((2, 1, 1)))
    cache = make_normal(2, 2, 24, 1, 16, seed=3)
    options = {"window_size": (6, 0), "learnable_sink": torch.tensor([0.5, -1.0])}
    rows = [
        torch.cat([old[0, :17], new[0], old[1, :2], new[1]]).double()
        for old, new in zip(cache, (k, v), strict=True)
    ]
    offsets = make_offsets([3, 3]), make_offsets([20, 5])
    exact = varlen.reference(q.flatten(0, 1).double(), *rows, *offsets, **options)
    caches = [x.clone() for x in cache]
    out = wrap_function(flash_attn_with_kvcache)(
        q, *caches, k, v, cache_seqlens=make_int32([17, 2]), **options
    )
    assert_accurate(out.flatten(0, 1), exact, exact.float())


def test_hstu_softmax(wrap_function):
    x, starts = make_ragged_rows([21, 0, 5], 2, 16)
    options = {"num_targets": make_int32([4, 0, 1]), "num_softmax_heads": 2}
    out = wrap_function(hstu.hstu_mha)(21, 0.5, x, -x, x, starts, **options)
    exact = hstu.reference(21, 0.5, x.double(), -x.double(), x.double(), starts, **options)
    assert_accurate(out, exact, exact.float())


def test_microscaled_formats(wrap_function, mode):
    if mode == "Triton":
        pytest.skip("Triton's interpreter multiplies bfloat16 as if it were integers")
    check_microscaled_mla(wrap_function(mla.flash_mla_with_kvcache))
    check_paged_logits(wrap_function(fp8_fp4_paged_mqa_logits), "mxfp4")


@pytest.mark.parametrize("name", LAYER_CASES)
def test_model_layers(wrap_function, name):
    function, reference, inputs = LAYER_CASES[name]
    exact = reference(*(x.double() for x in inputs))
    assert_accurate(wrap_function(function)(*inputs), exact, exact.float())
