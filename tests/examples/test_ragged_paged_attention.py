"""Ragged paged attention against its reference and JAX's, with every unused slot NaN."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

import helion_pallas as hp
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.ragged_paged_attention import (
    get_kv_cache_shape,
    main,
    ragged_paged_attention,
    reference,
)
from helion_pallas.perf import check_hardware_rules
from helion_pallas.runtime.specialization import build_executable
from tests.batches import assert_accurate, make_constant_rows, make_ragged_rows, mark_slow_case
from tests.serving import (
    FP8,
    assert_identical,
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    copy_to_torch,
    make_int32,
    make_serving_step,
    only_on_interpret,
    slow_on_interpret,
    thorough,
)

BF16 = torch.bfloat16
SMALL = hp.Config(block_sizes=(8, 8))


def run_reference(step, dtype=torch.float64, q_scale=None, **options):
    """Return the reference's output and cache, without modifying `step`."""
    q = step.queries
    if q_scale:
        max_value = torch.finfo(step.kv_cache.dtype).max
        q = (q.float() / q_scale).clamp(-max_value, max_value).to(step.kv_cache.dtype)
        options["sm_scale"] = options.get("sm_scale", 1.0) * q_scale
    return reference(*step.copy()._replace(queries=q.to(dtype)), **options)


def check_attention(step, target, config=None, **options):
    """Run a copy of `step`, check the output and the cache, and return the output."""
    exact, stored = run_reference(step, **options)
    naive, _ = run_reference(step, step.queries.dtype, **options)
    step = step.copy()
    out, cache = ragged_paged_attention(*step, **options, target=target, config=config)
    assert cache is step.kv_cache
    assert_identical(cache, stored)
    assert_accurate(out, exact, naive)
    assert not out[step.cu_q_lens[step.distribution[2]] :].any()
    return out


@pytest.mark.parametrize(
    ("new", "lengths"),
    [
        ((1, 1, 2, 3), (21, 1, 10, 3)),
        mark_slow_case((1,) * 6, (4, 5, 8, 1, 36, 2)),
        mark_slow_case((8,), (8,)),
        mark_slow_case((1, 0, 4, 0, 3), (9, 0, 7, 6, 5)),
        ((), ()),
    ],
    ids=["mixed", "decodes", "one prefill", "idle sequences", "only padding"],
)
def test_any_mix_of_sequences_matches_the_reference(new, lengths, target):
    check_attention(make_serving_step(new, lengths), target)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        mark_slow_case(
            {"dtype": BF16, "heads": (3, 1), "head_dim": 48, "page_size": 6, "window": 9},
            {"sliding_window": 9, "soft_cap": 1.5, "sm_scale": 2.0},
        ),
        mark_slow_case(
            {"dtype": BF16, "cache_dtype": FP8, "heads": (6, 3), "head_dim": 64},
            {"q_scale": 0.0005, "k_scale": 0.7, "v_scale": 1.3},
        ),
        mark_slow_case(
            {"page_size": 1, "table": (6, 25), "is_stored": True},
            {"update_kv_cache": False, "use_causal_mask": False},
        ),
        pytest.param(
            {"heads": (3, 3), "head_dim": 192, "page_size": 5, "window": 2},
            {"use_causal_mask": False, "sliding_window": 2},
            marks=thorough,
        ),
        pytest.param(
            {"cache_dtype": torch.float8_e5m2, "heads": (1, 1), "page_size": 64, "window": 1},
            {"sliding_window": 1, "v_scale": 0.5},
            marks=thorough,
        ),
        pytest.param(
            {"new": (1, 3, 70), "lengths": (300, 45, 99), "tokens": 80, "page_size": 48},
            {},
            marks=thorough,
        ),
        mark_slow_case({"dtype": BF16, "heads": (4, 4)}, {}),
    ],
    ids=[
        "bfloat16 window cap odd sizes",
        "fp8 scales",
        "shared cache page 1 not causal",
        "wide window not causal",
        "e5m2 window 1",
        "long prefill",
        "rows padded against bank conflicts",
    ],
)
@pytest.mark.one_case
def test_options_match_the_reference(shape, options, target):
    check_attention(make_serving_step(**shape), target, **options)


@pytest.mark.slow
def test_out_dtype_keeps_the_float32_sums(target):
    step = make_serving_step((1,), (30,), tokens=1, dtype=BF16)
    (exact, _), (naive, _) = run_reference(step), run_reference(step, BF16)
    out, _ = ragged_paged_attention(*step, out_dtype=jnp.float32, target=target)
    assert out.dtype is torch.float32
    assert not torch.equal(out, out.bfloat16().float())
    assert_accurate(out.bfloat16(), exact, naive)


@slow_on_interpret
def test_a_later_call_reads_what_earlier_ones_stored(target):
    full_step = make_serving_step((8,), (8,))
    exact, stored = run_reference(full_step)
    for begin, end in ((0, 3), (3, 4), (4, 6), (6, 8)):
        step = make_serving_step((end - begin,), (end,))
        qkv = (x.roll(-begin, 0) for x in full_step[:3])
        arrays = *qkv, full_step.kv_cache, step.kv_lens, full_step.page_indices, *step[6:]
        out, _ = ragged_paged_attention(*arrays, target=target)
        assert_accurate(out[: end - begin], exact[begin:end], out)
    assert_identical(full_step.kv_cache, stored)


@slow_on_interpret
@pytest.mark.slow
def test_changing_token_counts_share_a_program(target):
    misses = []
    # Each has more tokens than sequences, since on Triton decodes have a program of their own.
    for new in ((1, 1, 2, 3), (1, 1, 9, 3), (1, 1, 30, 1), (1, 1, 2, 2)):
        check_attention(make_serving_step(new, (21, 1, 33, 3), tokens=sum(new) + 1), target)
        misses.append(build_executable.cache_info().misses)
    assert misses[1] == misses[-1]


def test_the_reference_matches_the_jax_reference():
    """The other tests use our reference, so it is validated against an independent one."""
    step = make_serving_step((3,) * 2, (33, 33), window=9)
    options = {"sm_scale": 2.0, "sliding_window": 9, "soft_cap": 1.5, "v_scale": 3.0}
    out, cache = run_reference(step, **options, k_scale=0.5)
    # JAX's reference adds its mask, so it needs finite input. It expects an updated cache.
    arrays = step.queries, cache.flatten(2, 3).nan_to_num(), step.kv_lens
    table = step.page_indices.view(6, -1).clamp(0, len(cache) - 1)
    arrays = *arrays, table, step.cu_q_lens, step.distribution[2:]
    jax_result = ref_ragged_paged_attention(*(x.numpy() for x in arrays), **options, k_scale=0.5)
    assert_accurate(copy_to_torch(jax_result), out[:6], step.queries)


def test_the_reference_interleaves_keys_and_values_in_the_cache():
    assert get_kv_cache_shape(7, 16, 3, 130, jnp.float32) == (7, 16, 6, 1, 256)
    assert get_kv_cache_shape(7, 16, 3, 128, "bfloat16") == (7, 16, 3, 2, 128)
    step = make_serving_step((1,), (6,), heads=(3, 3), head_dim=48, cache_dtype=FP8)
    assert step.kv_cache.shape == (40, 4, 2, 4, 128)
    token = torch.zeros(8, 128)
    token[0:6:2, :48], token[1:6:2, :48] = step.keys[0], step.values[0]
    _, cache = run_reference(step)
    step.kv_cache[step.page_indices[1], 1] = token.view(2, 4, 128)
    assert_identical(cache, step.kv_cache)


def make_step_with_values(numbers, new, ids=(), **shape):
    """Return one sequence with q = 0, so that a row is the mean of its unmasked values."""
    length = len(numbers)
    step = make_serving_step((new,), (length,), **shape)
    step.page_indices[: len(ids)] = make_int32(ids)
    rows = make_constant_rows(numbers).to(step.values.dtype)
    step.kv_cache.fill_(torch.nan)
    step.tokens[step.get_slots(0, 0, length - new)] = rows[:-new]
    step.queries[:new], step.values[:new] = 0, rows[-new:]
    return step


def assert_rows(out, numbers):
    torch.testing.assert_close(out.float(), make_constant_rows(numbers).expand_as(out))


def test_unwritten_slots_in_the_last_page(target):
    step = make_step_with_values([1, 2, 3, 4, 5], 1, ids=[2, 0])
    assert step.kv_cache[0, 1:].isnan().all()
    assert_rows(check_attention(step, target)[:1], [3])


@slow_on_interpret
@pytest.mark.parametrize("config", [SMALL, pytest.param(None, marks=thorough)], ids=str)
def test_a_window_edge_inside_a_block(config, target):
    step = make_step_with_values(range(10), 1, tokens=1)
    assert_rows(check_attention(step, target, config, sliding_window=3), [8])


@pytest.mark.parametrize(
    "config", [mark_slow_case(SMALL), pytest.param(None, marks=thorough)], ids=str
)
def test_skipped_blocks_do_not_skip_the_cache_write(config, target):
    step = make_serving_step((12,), (12,), tokens=12)
    expected_tokens = torch.full_like(step.tokens, torch.nan)
    expected_tokens[step.get_slots(0)] = torch.stack([step.keys, step.values], 2).flatten(1, 2)
    ragged_paged_attention(*step, sliding_window=2, target=target, config=config)
    assert_identical(step.tokens, expected_tokens)


@pytest.mark.slow
def test_positions_past_32767(target):
    shape = {"tokens": 2, "heads": (1, 1), "page_size": 128, "pages": 260, "table": (1, 257)}
    step = make_step_with_values([0] * 32_766 + [1] * 4, 2, dtype=BF16, **shape)
    assert_rows(ragged_paged_attention(*step, sliding_window=4, target=target)[0], [0.75, 1])


SMALL_SHAPE = {"heads": (2, 1), "page_size": 16}


def make_scheduler_config(scheduler, lanes):
    return hp.Config(scheduler=scheduler, lanes=lanes, block_sizes=(8, 32))


def check_scheduler(config, target):
    """Check sequences of one to three KV blocks, which begin and end within grid steps."""
    step = make_serving_step((1, 1, 1, 11, 2), (70, 5, 90, 75, 33), tokens=17, **SMALL_SHAPE)
    clean = check_attention(step, target, config)
    for affected_sequence in (0, 3):
        poisoned = step.copy()
        poisoned.tokens[step.get_slots(affected_sequence, 3, 4)] = torch.nan
        poisoned.values[step.get_rows(affected_sequence)] = torch.inf
        out, _ = ragged_paged_attention(*poisoned, target=target, config=config)
        assert out[step.get_rows(affected_sequence)].isnan().all()
        out[step.get_rows(affected_sequence)] = clean[step.get_rows(affected_sequence)]
        assert torch.equal(out, clean)


@pytest.mark.slow_on("interpret-eager", "interpret-on_wait")
def test_the_stacked_scheduler_is_correct_and_isolates_nan(target_in_each_mode):
    check_scheduler(make_scheduler_config("stacked", 2), target_in_each_mode)


@only_on_interpret
@slow_on_interpret
@pytest.mark.parametrize(("scheduler", "lanes"), [("batched", 2), ("batched", 4), ("stacked", 4)])
def test_other_scheduler_configs_are_correct_and_isolate_nan(scheduler, lanes, target):
    check_scheduler(make_scheduler_config(scheduler, lanes), target)


@only_on_interpret
@slow_on_interpret
@pytest.mark.parametrize("scheduler", ["batched", "stacked"])
def test_the_schedulers_support_a_kernel_without_pages(scheduler, target):
    q, q_offsets = make_ragged_rows((3, 19, 0, 5, 1), 2, 128, seed=1, pad_before=2, pad_after=3)
    (k, k_offsets), (v, _) = (
        make_ragged_rows((70, 40, 6, 0, 90), 1, 128, seed=seed, pad_before=1, pad_after=5)
        for seed in (2, 3)
    )
    options = {"causal": True, "target": target, "config": make_scheduler_config(scheduler, 2)}
    clean = varlen.flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, **options)
    exact = varlen.reference(q.double(), k.double(), v.double(), q_offsets, k_offsets, causal=True)
    assert_accurate(clean, exact, q)
    k[k_offsets[0]] = v[k_offsets[1] - 1] = torch.nan
    out = varlen.flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, **options)
    assert out[2:5].isnan().all()
    assert torch.equal(out[5:], clean[5:])


@only_on_interpret
@pytest.mark.parametrize(("longest", "page_size"), [(45, 12), mark_slow_case(1100, 1)])
@pytest.mark.slow
def test_a_page_table_too_large_for_smem_is_streamed(longest, page_size, target):
    shape = {"page_size": page_size, "pages": 50 + longest // page_size, "table": (3, 100_000)}
    step = make_serving_step(
        (1, 1, 1), (13, 1, longest), tokens=3, heads=(3, 1), head_dim=48, dtype=BF16, **shape
    )
    config = make_scheduler_config("batched", 2)
    check_attention(step, target, config)
    on_tpu = functools.partial(ragged_paged_attention, target="tpu:v6e", config=config)
    assert (
        hp.count(on_tpu, *copy_to_jax(step), chip="v6e").smem_bytes < step.page_indices.nbytes / 10
    )


# The array, the index and its invalid value; the affected sequence; the error message.
INVALID_ENTRIES = {
    "negative page": ("page_indices", 5, -1, 0, r"page_indices\[5\] = -1"),
    "page past the cache": ("page_indices", 20, 40, 2, r"page_indices\[20\] = 40"),
    "bad page that is only read": ("page_indices", 3, 40, 0, r"page_indices\[3\] = 40"),
    "huge page": ("page_indices", 27, 2**28 + 3, 3, r"page_indices\[27\] = 268435459"),
    "page that wraps": ("page_indices", 27, 2**30 + 3, 3, r"page_indices\[27\] = 1073741827"),
    "negative that wraps": ("page_indices", 9, 3 - 2**30, 1, r"page_indices\[9\] = -1073741821"),
    "length past the table": ("kv_lens", 0, 37, 0, r"kv_lens\[0\] = 37"),
    "largest length": ("kv_lens", 2, 2**31 - 1, 2, r"kv_lens\[2\] = 2147483647"),
    "smallest length": ("kv_lens", 2, -(2**31), 2, r"kv_lens\[2\].* -2147483648"),
    "fewer keys than queries": ("kv_lens", 3, 2, 3, r"kv_lens\[3\].* 2"),
    "negative offset": ("cu_q_lens", 0, -5, 0, r"cu_q_lens\[0\].* -5"),
    "decreasing offsets": ("cu_q_lens", 4, 3, 3, r"cu_q_lens\[4\].* 3"),
    "offset past the tokens": ("cu_q_lens", 4, 9, 3, r"cu_q_lens\[4\] = 9|kv_lens\[3\]"),
}


def make_invalid_step(entry_name):
    name, position, value, *_ = INVALID_ENTRIES[entry_name]
    step = make_serving_step()
    getattr(step, name)[position] = value
    return step


@pytest.mark.parametrize("entry_name", INVALID_ENTRIES)
def test_invalid_metadata_is_reported_and_nothing_is_written(entry_name, target):
    step = make_invalid_step(entry_name)
    with pytest.raises(ValueError, match=INVALID_ENTRIES[entry_name][-1]):
        ragged_paged_attention(*step, target=target)
    assert_identical(step.kv_cache, make_serving_step().kv_cache)


def test_invalid_metadata_does_not_donate_the_jax_cache():
    step = copy_to_jax(make_invalid_step("negative page"))
    with pytest.raises(ValueError, match=r"page_indices\[5\] = -1"):
        ragged_paged_attention(*step)
    assert_identical(copy_to_torch(step.kv_cache), make_serving_step().kv_cache)


def test_queries_past_the_last_token_are_reported():
    step = make_serving_step((1, 7), (5, 30))
    step.cu_q_lens[2] = 9
    with pytest.raises(ValueError, match=r"cu_q_lens\[2\] = 9.* 8 rows"):
        ragged_paged_attention(*step)


def test_a_page_id_is_not_truncated_to_32_bits():
    step = make_serving_step()
    step = step._replace(page_indices=step.page_indices.long())
    step.page_indices[27] += 2**32
    with pytest.raises(ValueError, match="page_indices"):
        ragged_paged_attention(*step)


@functools.cache
def get_jitted_attention(target):
    return jax.jit(functools.partial(ragged_paged_attention, target=target), donate_argnums=3)


@pytest.mark.jax
@slow_on_interpret
@pytest.mark.parametrize("is_traced", [True, pytest.param(False, marks=thorough)])
def test_a_jax_cache_is_returned(is_traced, target):
    step = make_serving_step()
    exact, stored = run_reference(step)
    run = (
        get_jitted_attention(target)
        if is_traced
        else functools.partial(ragged_paged_attention, target=target)
    )
    results = run(*copy_to_jax(step))
    assert all(isinstance(x, jax.Array) for x in results)
    out, cache = copy_to_torch(results)
    assert_accurate(out, exact, step.queries)
    assert_identical(cache, stored)


@pytest.mark.jax
@slow_on_interpret
@pytest.mark.parametrize("entry_name", INVALID_ENTRIES)
def test_traced_invalid_metadata_affects_no_other_sequence(entry_name, target):
    """The interpreter raises if an access leaves its array."""
    valid_step, (name, position, _, affected_sequence, _) = (
        make_serving_step(),
        INVALID_ENTRIES[entry_name],
    )
    exact, stored = run_reference(valid_step)
    out, cache = copy_to_torch(
        get_jitted_attention(target)(*copy_to_jax(make_invalid_step(entry_name)))
    )
    affected_rows = slice(
        valid_step.get_rows(affected_sequence).start,
        None if affected_sequence == 3 else valid_step.get_rows(affected_sequence).stop,
    )
    out[affected_rows] = exact[affected_rows]
    assert_accurate(out, exact, valid_step.queries)
    if name == "page_indices":  # Writes to the invalid page are dropped.
        page = valid_step.page_indices[position]
        stored[page] = valid_step.kv_cache[page]
    else:  # The slots that the sequence writes within its own pages are undefined.
        own_pages = valid_step.get_slots(affected_sequence) // valid_step.kv_cache.size(1)
        cache[own_pages] = stored[own_pages]
    assert_identical(cache, stored)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"soft_cap": 0.0}, "`soft_cap` must be positive"),
        ({"sliding_window": 0}, "`sliding_window` must be an int of at least 1"),
        ({"skip_kv_mask": True}, "`skip_kv_mask` needs"),
        ({"kv_cache": torch.zeros(40, 4, 1, 4, 128, dtype=torch.int8)}, "`kv_cache` must be float"),
        ({"kv_cache": torch.zeros(40, 4, 2, 2, 128)}, r"`kv_cache` must have shape \[40, 4, 4, 1,"),
        ({"keys": torch.zeros(8, 2, 128, dtype=BF16)}, "`keys` must be float32"),
        ({"queries": torch.zeros(8, 3, 128)}, "3 heads, not a multiple of 2"),
        ({"page_indices": make_int32([[0] * 9] * 6)}, "`page_indices` must be flat"),
        ({"distribution": make_int32([2, 2, 7])}, r"`distribution\[2\]` must be at most 6"),
        ({"distribution": make_int32([3, 2, 4])}, r"`distribution\[1\]` must be at least 3"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_arguments_are_reported(change, message):
    with pytest.raises(ValueError, match=message):
        ragged_paged_attention(**make_serving_step()._asdict() | change)


def test_tpu_dmas_stay_in_bounds():
    on_tpu = functools.partial(ragged_paged_attention, target="tpu:v6e")
    for step in (
        make_serving_step(),
        make_invalid_step("page that wraps"),
        make_invalid_step("largest length"),
    ):
        arrays = copy_to_jax(step)
        assert check_hardware_rules(jax.jit(on_tpu), *arrays, chip="v6e") == []


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
