"""The attention examples on the conformance suite's length patterns, and on large indices."""

from functools import partial

import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask

from helion_pallas.examples import blocked_attention as blocked
from helion_pallas.examples import extend_attention as extend
from helion_pallas.examples import hstu_attention as hstu
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import mla_decode as mla
from helion_pallas.examples import mqa_logits as mqa
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.harness import make_offsets
from tests.batches import TINY, make_constant_rows, run_with_gradients
from tests.conformance.case import Case
from tests.conformance.inputs import (
    LARGE_OFFSETS,
    PAGE_SIZE,
    PATTERNS,
    PLAIN,
    ROW_COUNT,
    SEQUENCE_COUNT,
    compute_slots,
)
from tests.conformance.wide_arrays import assert_never_flattened, enlarge_arguments
from tests.serving import make_int32, make_serving_step, thorough

LONG_LENGTH = 2**15 + 8


def make_case(name, function, reference, inputs, **options):
    return Case(name, partial(function, **options), inputs, partial(reference, **options), ())


def make_cross_attention_inputs(gen):
    keys = gen.make_other_batch()
    return (
        gen.make_rows(2, 16),
        keys.make_rows(1, 16),
        keys.make_rows(1, 16),
        gen.offsets,
        keys.offsets,
    )


def make_self_attention_inputs(gen):
    return gen.make_rows(2, 16), gen.make_rows(2, 16), gen.make_rows(2, 16), gen.offsets


def make_extend_inputs(gen):
    prefixes = gen.make_other_batch()
    cache, table = prefixes.make_paged_cache(1, 16)
    slots = compute_slots(table).int()
    is_used = torch.arange(slots.size(1)) < prefixes.lengths[:, None]
    rows = torch.cat([slots[is_used], slots[~is_used]])
    new = gen.make_rows(2, 16), gen.make_rows(1, 16), gen.make_rows(1, 16)
    return *new, cache, -cache, gen.offsets, make_offsets(prefixes.lengths), rows, rows


def make_paged_inputs(gen):
    lengths = (gen.lengths + gen.make_other_batch().lengths).tolist()
    step = make_serving_step(
        gen.lengths.tolist(), lengths, tokens=ROW_COUNT, pages=50, table=(6, 20), window=3
    )
    for b in gen.pattern.poisoned:
        step.queries[step.get_rows(b)] = step.tokens[step.get_slots(b)] = torch.nan
    return step


def make_mla_inputs(gen):
    cache, table = gen.make_paged_cache(576)
    return (
        gen.make_normal(SEQUENCE_COUNT, 2, 2, 576),
        cache.view(-1, PAGE_SIZE, 1, 576),
        table,
        gen.lengths,
        512,
    )


def make_indexer_inputs(gen):
    cache, table = gen.make_paged_cache(16)
    q, weights = gen.make_normal(SEQUENCE_COUNT, 2, 4, 16), gen.make_normal(2 * SEQUENCE_COUNT, 4)
    return q, cache.view(-1, PAGE_SIZE, 1, 16), weights, gen.lengths, table, None, ROW_COUNT


def bind_hstu_scales(function):
    return partial(function, 4, 0.8)


GDPA = "GDPA", gdpa.jagged_gdpa, gdpa.reference
VARLEN = "varlen", varlen.flash_attn_varlen_func, varlen.reference
HSTU = "HSTU", bind_hstu_scales(hstu.hstu_mha), bind_hstu_scales(hstu.reference)
EXTEND = "extend", extend.extend_attention, extend.reference
MLA = "MLA", mla.flash_mla_with_kvcache, mla.reference
MQA = "MQA", mqa.bf16_paged_mqa_logits, mqa.reference
BLOCKED = "blocked", blocked.flash_attention_block_masked, blocked.reference

TRAINING = [
    make_case(*GDPA, make_cross_attention_inputs, activation="gelu"),
    make_case(*VARLEN, make_cross_attention_inputs, causal=True, window_size=(2, 0)),
    make_case(*HSTU, make_self_attention_inputs, max_attn_len=2),
]
SERVING = [
    make_case(*EXTEND, make_extend_inputs),
    make_case(
        "paged", rpa.ragged_paged_attention, rpa.reference, make_paged_inputs, sliding_window=3
    ),
    make_case(*MLA, make_mla_inputs, causal=True),
    make_case(*MQA, make_indexer_inputs),
]


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda x: x.name)


def wrap_with_gradients(function):
    def run_function(q, k, v, *rest):
        return run_with_gradients(function, (q, k, v), *rest, grad_out=q.cos())

    return run_function


@thorough
@pytest.mark.timeout(1200)
@parametrize_cases(TRAINING)
def test_results_and_gradients_on_every_pattern(case, target):
    case = case._replace(reference=wrap_with_gradients(case.reference))
    for pattern in (*PATTERNS.values(), LARGE_OFFSETS):
        case.check_results(
            wrap_with_gradients(partial(case.kernel, target=target, config=TINY)), pattern
        )


@pytest.mark.slow_on("interpret")
@parametrize_cases(SERVING)
@pytest.mark.ci_only
@pytest.mark.one_case
def test_serving_on_every_pattern(case, target):
    for pattern in PATTERNS.values():
        case.check_results(partial(case.kernel, target=target), pattern)


def make_long_keys(gen, head_dim=16):
    """Return keys whose last rows are large, so that masking them wrongly changes the result."""
    keys = gen.make_normal(LONG_LENGTH, 1, head_dim) / 8
    keys[-16:] *= 24
    return keys


def make_long_cross_inputs(gen):
    return (
        gen.make_normal(16, 1, 16),
        make_long_keys(gen),
        make_long_keys(gen),
        make_offsets([16]),
        make_offsets([LONG_LENGTH]),
    )


def make_long_extend_inputs(gen):
    q, k, v, new, _ = make_long_cross_inputs(gen)
    rows = torch.arange(LONG_LENGTH - 16, dtype=torch.int32)
    return q, k[-16:], v[-16:], k, v, new, make_offsets([len(rows)]), rows, rows


def make_long_paged_cache(gen, head_dim):
    cache = make_long_keys(gen, head_dim).view(-1, 8, 1, head_dim)
    return cache, torch.arange(len(cache), dtype=torch.int32)[None], make_int32([LONG_LENGTH - 6])


def make_long_indexer_inputs(gen):
    cache, table, lengths = make_long_paged_cache(gen, 16)
    return (
        gen.make_normal(1, 4, 2, 16),
        cache,
        gen.make_normal(4, 2),
        lengths,
        table,
        None,
        LONG_LENGTH,
    )


def make_long_blocked_inputs(gen):
    qkv = (x.transpose(0, 1)[None] for x in make_long_cross_inputs(gen)[:3])
    return *qkv, None, 8, 8, CausalMask((16, LONG_LENGTH), offset=LONG_LENGTH - 16)


@thorough
@parametrize_cases(
    [
        make_case(*VARLEN, make_long_cross_inputs, causal=True, window_size=(3, 0)),
        make_case(*EXTEND, make_long_extend_inputs),
        make_case(
            *MLA,
            lambda gen: (gen.make_normal(1, 4, 1, 576), *make_long_paged_cache(gen, 576), 512),
            causal=True,
        ),
        make_case(*MQA, make_long_indexer_inputs),
        make_case(*BLOCKED, make_long_blocked_inputs),
    ]
)
def test_positions_past_32767(case, target):
    case.check_results(partial(case.kernel, target=target), PLAIN)


@thorough
def test_windows_from_the_start_past_32767(target):
    """The references are quadratic, so every score is 1 and each value is its position mod 7."""
    ones, values = make_constant_rows([1 / 4] * LONG_LENGTH, 16), torch.arange(LONG_LENGTH) % 7.0
    v, starts = make_constant_rows(values.tolist(), 16), make_offsets([LONG_LENGTH])
    previous_values, next_values = (torch.nn.functional.pad(values, (x, -x)) for x in (1, -1))
    out = gdpa.jagged_gdpa(ones, ones, v, starts, starts, window_size=1, target=target)
    torch.testing.assert_close(out[:, 0, 0], previous_values + values + next_values)
    out = hstu.hstu_mha(1, 1.0, ones, ones, v, starts, max_attn_len=1, target=target)
    torch.testing.assert_close(
        out[:, 0, 0], (previous_values + values) * torch.tensor(1.0).sigmoid()
    )


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["xla", "tpu:v6e"])
@parametrize_cases(TRAINING + SERVING[1:])
def test_element_offsets_past_2_to_the_31(case, chip):
    arguments = case.make_arguments(LARGE_OFFSETS)
    enlarged_array = arguments[3] if case.name == "paged" else arguments[1]
    assert_never_flattened(
        partial(case.kernel, target=chip), enlarge_arguments(arguments, {len(enlarged_array)})
    )
