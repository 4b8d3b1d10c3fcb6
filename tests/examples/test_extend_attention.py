"""Extend attention against its reference and torch's own, with every unused row NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from helion_pallas.examples.extend_attention import (
    PagedExtendAttention,
    extend_attention,
    main,
    reference,
)
from helion_pallas.examples.harness import make_offsets
from helion_pallas.perf import check_hardware_rules
from tests.batches import assert_accurate, make_ragged_rows, mark_slow_case
from tests.conformance.wide_arrays import iterate_axis_sizes
from tests.serving import (
    INVALID_INDICES,
    assert_identical,
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    copy_to_torch,
    make_int32,
    make_normal,
    make_page_table,
    make_permutation,
    poison_unused_rows,
    slow_on_interpret,
    thorough,
)

ROW_COUNT = 90


def make_batch(
    new=(1, 3, 0, 2),
    prefixes=(41, 0, 5, 9),
    heads=(4, 2),
    head_dims=(128, 128),
    dtype=torch.float32,
    unused_count=3,
):
    """Return keyword arguments. Each prefix starts with adjacent rows, which can share a DMA."""
    shapes = (heads[0], head_dims[0]), (heads[1], head_dims[0]), (heads[1], head_dims[1])
    trailing_rows, cached = max(7 - sum(new), 1), sum(prefixes)
    q, k, v = (
        make_ragged_rows(new, *x, dtype, i, pad_before=1, pad_after=trailing_rows)[0]
        for i, x in enumerate(shapes)
    )
    k_rows = torch.cat([torch.arange(20), 20 + make_permutation(ROW_COUNT - 20)])[:cached].int()
    v_rows = ROW_COUNT - 1 - k_rows
    invalid_indices = make_int32((INVALID_INDICES * unused_count)[:unused_count])
    return {
        "q_extend": q * 3,
        "k_extend": k * 3,
        "v_extend": v,
        "k_buffer": poison_unused_rows(
            make_normal(ROW_COUNT, *shapes[1], seed=3, dtype=dtype), k_rows
        ),
        "v_buffer": poison_unused_rows(
            make_normal(ROW_COUNT, *shapes[2], seed=4, dtype=dtype), v_rows
        ),
        "qo_indptr": make_offsets(new) + 1,
        "kv_indptr": make_offsets(prefixes),
        "k_indices": torch.cat([k_rows, invalid_indices]),
        "v_indices": torch.cat([v_rows, invalid_indices]),
    }


def run_float64_reference(arrays, **options):
    float64_arrays = {
        name: x.double() if x.is_floating_point() else x for name, x in arrays.items()
    }
    return reference(**float64_arrays, **options)


def check_attention(arrays, target, config=None, **options):
    originals = {name: x.clone() for name, x in arrays.items()}
    out = extend_attention(**arrays, **options, target=target, config=config)
    assert_accurate(
        out, run_float64_reference(originals, **options), reference(**originals, **options)
    )
    for name, x in arrays.items():
        assert_identical(x, originals[name])


@pytest.mark.parametrize(
    "lengths",
    [
        {},
        mark_slow_case({"prefixes": (0, 0, 0, 0), "unused_count": 58}),
        mark_slow_case({"new": (0, 0, 0, 0)}),
        mark_slow_case({"new": (0, 0, 6, 0), "prefixes": (0, 0, 58, 0), "unused_count": 0}),
    ],
    ids=["mixed", "every prefix empty", "every extension empty", "one sequence has everything"],
)
def test_any_lengths_match_the_reference(lengths, target):
    check_attention(make_batch(**lengths), target)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        mark_slow_case(
            {"heads": (3, 1), "head_dims": (48, 64), "dtype": torch.bfloat16},
            {"causal": False, "logit_cap": 1.5, "scale": 0.4},
        ),
        mark_slow_case({"prefixes": (0, 0, 0, 0), "unused_count": 0}, {}),
        pytest.param(
            {"new": (1, 37, 0, 9), "heads": (2, 2), "head_dims": (192, 128)},
            {"config": hp.Config(block_sizes=(16, 16))},
            marks=thorough,
        ),
    ],
    ids=["bfloat16 not causal cap odd sizes", "no prefix tokens at all", "several tiles"],
)
@pytest.mark.one_case
def test_options_match_the_reference(shape, options, target):
    check_attention(make_batch(**shape), target, **options)


def run_sdpa(q, k, v):
    """Return torch's causal attention on `[..., tokens, heads, head_dim]` tensors."""
    by_head = (x.transpose(-3, -2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return out.transpose(-3, -2)


def test_the_reference_equals_the_last_rows_of_causal_attention():
    q, k, v = (make_normal(9, heads, 16, seed=i).double() for i, heads in enumerate((4, 2, 2)))
    rows = make_permutation(6)
    buffers = k[rows.argsort()], v[:6].flip(0)
    indices = rows, torch.arange(5, -1, -1)
    out = reference(q[6:], k[6:], v[6:], *buffers, make_offsets([3]), make_offsets([6]), *indices)
    torch.testing.assert_close(out, run_sdpa(q, k, v)[6:])


# The array, the index and its invalid value. Each affects only the last sequence.
INVALID_ENTRIES = [
    ("k_indices", 50, -1),
    ("v_indices", 54, ROW_COUNT),
    ("k_indices", 46, 2**31 - 1),
    ("kv_indptr", 4, 59),
    ("kv_indptr", 4, 45),
    ("qo_indptr", 4, 9),
    ("qo_indptr", 4, 4),
]


@pytest.mark.parametrize(("name", "position", "value"), INVALID_ENTRIES)
def test_invalid_indices_are_reported(name, position, value, target):
    arrays = make_batch()
    arrays[name][position] = value
    with pytest.raises(ValueError, match=rf"{name}\[{position}\] = {value}"):
        extend_attention(**arrays, target=target)


@pytest.mark.jax
@slow_on_interpret
def test_traced_invalid_indices_affect_no_other_sequence(target):
    run, exact = (
        jax.jit(functools.partial(extend_attention, target=target)),
        run_float64_reference(make_batch()),
    )
    for name, position, value in INVALID_ENTRIES:
        arrays = make_batch()
        arrays[name][position] = value
        assert_accurate(
            copy_to_torch(run(**copy_to_jax(arrays)))[:5], exact[:5], arrays["q_extend"]
        )


@pytest.mark.slow
def test_element_offsets_past_2_to_the_31():
    """Row 131,072 begins at element 2**31. Indices are int32, so nothing may flatten the array."""
    row = 131_072
    floats = [jax.ShapeDtypeStruct((row + 1, 128, 128), jnp.bfloat16)] * 5
    tables = copy_to_jax(
        [make_int32([row, row + 1]), make_int32([0, 1]), make_int32([row]), make_int32([row])]
    )
    for target in ("xla", "tpu:v6e"):
        run = functools.partial(
            extend_attention, target=target, config=hp.Config(block_sizes=(8, 16))
        )
        assert max(iterate_axis_sizes(jax.make_jaxpr(run)(*floats, *tables).jaxpr)) < 2**31
    assert check_hardware_rules(run, *floats, *tables, chip="v6e") == []


LAYERS, LAYER, STRIDE, PAGES = 3, 1, 4, 9
LAYOUT = PagedExtendAttention(
    transformer_block_count=LAYERS,
    transformer_block_index=LAYER,
    attn_head_count=2,
    attn_head_dim=128,
    block_seq_stride=STRIDE,
)
TOTAL_LENGTHS = (12, 8, 5)


def make_slab_inputs(dtype=torch.float32):
    """Return q, k and v of three sequences, their page table, and a slab with other layers."""
    qkv = [make_normal(3, 12, heads, 128, seed=i, dtype=dtype) for i, heads in enumerate((4, 2, 2))]
    slab = make_normal(*LAYOUT.slab_shape(PAGES), seed=3, dtype=dtype)
    slab[:, LAYER] = torch.nan
    return qkv, make_page_table(TOTAL_LENGTHS, STRIDE, PAGES, (3, 4)), slab


def make_step_inputs(qkv, starts, counts, max_length=6):
    """Return the next `counts` tokens of each sequence, padded with NaN."""
    padded = [torch.full_like(x[:, :max_length], torch.nan) for x in qkv]
    for b, (start, count) in enumerate(zip(starts, counts, strict=True)):
        for part, whole in zip(padded, qkv, strict=True):
            part[b, :count] = whole[b, start : start + count]
    lengths = {"start_positions": make_int32(starts), "seq_lens": make_int32(counts)}
    return dict(zip("qkv", padded, strict=True)) | lengths


def fill_slab(slab, qkv, ids, lengths):
    """Return a copy of `slab` with `lengths` tokens of each sequence in the pages `ids`."""
    slab = slab.clone()
    for b, length in enumerate(lengths):
        positions = torch.arange(length)
        for part, x in enumerate(qkv[1:]):
            slab[ids[b, positions // STRIDE], LAYER, part, positions % STRIDE] = x[b, :length]
    return slab


def assert_step_output(out, qkv, starts, counts):
    whole = run_sdpa(*(x.double() for x in qkv)), run_sdpa(*qkv)
    exact, naive = (
        make_step_inputs([x] * 3, starts, counts, out.size(1))["q"].nan_to_num() for x in whole
    )
    assert_accurate(out, exact, naive)
    assert not out[exact == 0].any()


@slow_on_interpret
@pytest.mark.parametrize(
    ("is_flat", "dtype"),
    [(True, torch.float32), pytest.param(False, torch.bfloat16, marks=thorough)],
    ids=["flat", "shaped bfloat16"],
)
@pytest.mark.slow
def test_prefill_then_extend_then_decode(is_flat, dtype, target):
    layer, (qkv, ids, initial_slab) = (
        dataclasses.replace(LAYOUT, target=target),
        make_slab_inputs(dtype),
    )
    slab = initial_slab.clone()
    state = [original_slab := slab.flatten(1) if is_flat else slab]
    for starts, counts in (((0, 0, 0), (5, 6, 1)), ((5, 6, 1), (6, 0, 3))):
        out = layer.forward_prefill(
            **make_step_inputs(qkv, starts, counts), cache_state=state, seq_block_ids=ids
        )
        assert_step_output(out, qkv, starts, counts)
    assert_identical(slab, fill_slab(initial_slab, qkv, ids, (11, 6, 4)))
    last = make_step_inputs(qkv, (11, 6, 4), (1, 1, 1), max_length=1) | {"seq_lens": None}
    out = layer.forward_decode(**last, cache_state=state, seq_block_ids=ids)
    assert_step_output(out, qkv, (11, 6, 4), (1, 1, 1))
    assert state[0] is original_slab
    assert_identical(slab, fill_slab(initial_slab, qkv, ids, (12, 7, 5)))


@thorough
def test_prefill_defaults_to_all_tokens_from_position_zero(target):
    layer, (qkv, ids, slab) = dataclasses.replace(LAYOUT, target=target), make_slab_inputs()
    q, k, v = (x[:, :5] for x in qkv)
    stored = fill_slab(slab, qkv, ids, (5, 5, 5))
    options = {"cache_state": [slab], "seq_block_ids": ids, "scale": 0.2, "softcap": 1.5}
    out = layer.forward_prefill(q=q, k=k, v=v, **options)
    rows, no_indices = [x.flatten(0, 1).double() for x in (q, k, v)], make_int32([])
    lengths = make_offsets([5] * 3), make_offsets([0] * 3)
    exact = reference(*rows, *rows[1:], *lengths, no_indices, no_indices, scale=0.2, logit_cap=1.5)
    assert_accurate(out.flatten(0, 1), exact, q)
    assert_identical(slab, stored)


@pytest.mark.jax
@slow_on_interpret
def test_a_traced_slab_is_replaced_and_writes_through_invalid_pages_are_dropped(target):
    layer, (qkv, ids, initial_slab) = dataclasses.replace(LAYOUT, target=target), make_slab_inputs()

    @jax.jit
    def run_prefill(slab, ids, arguments):
        state = [slab]
        return layer.forward_prefill(**arguments, cache_state=state, seq_block_ids=ids), state[0]

    starts, counts = (5, 1, 0), (6, 3, 3)
    slab, arguments = (
        fill_slab(initial_slab, qkv, ids, starts),
        make_step_inputs(qkv, starts, counts),
    )
    out, stored = copy_to_torch(run_prefill(*copy_to_jax((slab, ids, arguments))))
    assert_step_output(out, qkv, starts, counts)
    assert_identical(stored, fill_slab(initial_slab, qkv, ids, (11, 4, 3)))
    # A page has 24 rows, so in int32 the last two would be pages 3 and 0.
    for page in (-1, PAGES, 2**28 + 3, 2**29 + 3, -(2**31)):
        ids[2, 0] = page
        actual, stored = copy_to_torch(run_prefill(*copy_to_jax((slab, ids, arguments))))
        assert torch.equal(actual[:2], out[:2])
        assert_identical(stored, fill_slab(initial_slab, qkv, ids, (11, 4, 0)))


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("seq_block_ids", (1, 1), -1, r"seq_block_ids\[1, 1\] = -1"),
        ("seq_block_ids", (0, 0), PAGES, r"seq_block_ids\[0, 0\] = 9"),
        ("seq_block_ids", (2, 0), 2**29 + 3, r"seq_block_ids\[2, 0\] = 536870915"),
        ("start_positions", 0, 11, r"start_positions\[0\] = 11"),
        ("start_positions", 1, -1, r"start_positions\[1\] = -1"),
        ("seq_lens", 2, 7, r"`seq_lens\[2\]` must be at most 6"),
        ("seq_lens", 2, -1, r"`seq_lens\[2\]` must be at least 0"),
    ],
    ids=lambda x: x if isinstance(x, str) and x.isidentifier() else "",
)
def test_an_invalid_step_is_reported_and_nothing_is_written(name, position, value, message):
    qkv, ids, slab = make_slab_inputs()
    arguments = make_step_inputs(qkv, (5, 2, 0), (6, 3, 3)) | {"seq_block_ids": ids}
    arguments[name][position] = value
    with pytest.raises(ValueError, match=message):
        LAYOUT.forward_prefill(**arguments, cache_state=[slab.flatten(1)])
    assert_identical(slab, make_slab_inputs()[2])


def test_invalid_layer_usage_is_reported():
    qkv, ids, slab = make_slab_inputs()
    arguments = make_step_inputs(qkv, (0, 0, 0), (1, 1, 1)) | {"seq_block_ids": ids}
    with pytest.raises(ValueError, match="`transformer_block_index` must be from 0 to 2; got 3"):
        dataclasses.replace(LAYOUT, transformer_block_index=3)
    with pytest.raises(ValueError, match="`cache_state` must be a list"):
        LAYOUT.forward_prefill(**arguments, cache_state=slab)
    with pytest.raises(ValueError, match=r"the slab must be \[9, 3, 2, 4, 2, 128\]"):
        LAYOUT.forward_prefill(**arguments, cache_state=[slab.transpose(3, 4)])
    with pytest.raises(ValueError, match="`q` must have one token"):
        LAYOUT.forward_decode(**arguments, cache_state=[slab])


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
