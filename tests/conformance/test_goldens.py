"""The generated code of a few kernels equals its golden file in `goldens/`.

A golden omits the support library that each module copies, the imports and source line numbers.
"""

import re
from pathlib import Path

import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape, paged_attention
from helion_pallas.examples.varlen_attention import varlen_forward
from tests.conformance.backends import TARGET_BACKENDS, TILE_SIZES
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS

GOLDEN_DIRECTORY = Path(__file__).with_name("goldens")
SUPPORT_LIBRARY_HEADER = "# The rest is the same for every kernel."
TOKEN_COUNT, Q_HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM = 256, 4, 2, 128
SEQUENCE_COUNT, PAGE_COUNT, PAGE_SIZE, PAGES_PER_SEQUENCE = 3, 32, 16, 8
TARGET_BY_LABEL = {"pallas": "tpu:v6e", "xla": "xla", "triton": "triton"}


def extract_kernel_code(source):
    """Return the part of the generated module `source` that a golden stores."""
    code, header, _ = source.partition(SUPPORT_LIBRARY_HEADER)
    assert header, f"the module lacks the comment {SUPPORT_LIBRARY_HEADER!r}"
    code = re.sub(r"(?m)^(?:(?:import|from) .*\n+)+", "", code)
    code = re.sub(r"(\bline |\.py:|# )\d+\b(?=[:)]|  )", r"\1N", code)
    return code.rstrip() + "\n"


def make_qkv():
    """Return bfloat16 `q`, `k` and `v` of shape `[TOKEN_COUNT, heads, HEAD_DIM]`."""
    head_counts = Q_HEAD_COUNT, KV_HEAD_COUNT, KV_HEAD_COUNT
    return [torch.zeros(TOKEN_COUNT, n, HEAD_DIM, dtype=torch.bfloat16) for n in head_counts]


def generate_causal_varlen_forward(target):
    offsets = torch.zeros(SEQUENCE_COUNT + 1, dtype=torch.int32)
    return hp.compile(varlen_forward, target).source(
        *make_qkv(),
        offsets,
        offsets,
        alibi_slopes=None,
        sinks=None,
        scale=1.0,
        window_left=None,
        window_right=0,
        softcap=0.0,
    )


def generate_ragged_paged_attention(target):
    cache_shape = get_kv_cache_shape(PAGE_COUNT, PAGE_SIZE, KV_HEAD_COUNT, HEAD_DIM, torch.bfloat16)
    kv_cache = torch.zeros(cache_shape, dtype=torch.bfloat16)
    kv_lens = torch.zeros(SEQUENCE_COUNT, dtype=torch.int32)
    page_indices = torch.zeros(SEQUENCE_COUNT * PAGES_PER_SEQUENCE, dtype=torch.int32)
    cu_q_lens = torch.zeros(SEQUENCE_COUNT + 1, dtype=torch.int32)
    distribution = torch.zeros(3, dtype=torch.int32)
    arrays = *make_qkv(), kv_cache, kv_lens, page_indices, cu_q_lens, distribution
    # Unit scales, a causal mask, no window, no soft cap, a cache update and a bfloat16 result.
    options = 1.0, 1.0, None, True, None, None, True, torch.bfloat16
    return hp.compile(paged_attention, target).source(*arrays, *options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("square_all_heads", "interpret"),
        ("softmax_kernel", "xla"),
        pytest.param("running_sums", "triton", marks=pytest.mark.triton),
    ],
    indirect=["backend"],
)
def test_corpus_kernel_is_correct_and_matches_its_golden(name, backend, assert_golden):
    case, pattern = CASES[name], PATTERNS["unaligned"]
    function = TARGET_BACKENDS[backend](case.kernel, TILE_SIZES["small"])
    case.check_results(function, pattern)
    source = function.source(*case.make_arguments(pattern))
    assert_golden(GOLDEN_DIRECTORY / f"{name}.{backend}.txt", extract_kernel_code(source))


@pytest.mark.parametrize("label", TARGET_BY_LABEL)
@pytest.mark.parametrize(
    "generate_source", [generate_causal_varlen_forward, generate_ragged_paged_attention]
)
def test_attention_kernel_matches_its_golden(generate_source, label, assert_golden):
    """The kernel is only compiled to source here. `tests/examples/` checks its results."""
    name = generate_source.__name__.removeprefix("generate_")
    code = extract_kernel_code(generate_source(TARGET_BY_LABEL[label]))
    assert_golden(GOLDEN_DIRECTORY / f"{name}.{label}.txt", code)
