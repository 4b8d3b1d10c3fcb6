"""The serving calls whose kernels are checked. They have no backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import helion_pallas as hp
from benchmarks.inputs import serving_calls as calls
from benchmarks.inputs.serving_calls import FP8, Call
from benchmarks.inputs.serving_mixes import MIXES, Mix
from helion_pallas.examples.extend_attention import PagedExtendAttention
from tools.mosaic.cases import Case

_DECODES = Mix(np.ones(2, np.int32), np.array([300, 77], np.int32))
_EVERY_TILE = Mix(np.array([1, 3, 40, 300], np.int32), np.array([700, 77, 40, 333], np.int32))


def _make_case(label: str, call: Call, **options: Any) -> Case:
    leaves, tree = jax.tree.flatten(call.arguments)
    array_indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def run_call(*arrays: Any, target: str) -> Any:
        arrays_by_index = dict(zip(array_indices, arrays, strict=True))
        arguments = jax.tree.unflatten(
            tree, [arrays_by_index.get(i, x) for i, x in enumerate(leaves)]
        )
        return call.function(*arguments, **options, target=target)

    return Case(label, run_call, [leaves[i] for i in array_indices], has_gradient=False)


def _make_slab_case() -> Case:
    layer = partial(
        PagedExtendAttention,
        transformer_block_count=3,
        transformer_block_index=1,
        attn_head_count=1,
        attn_head_dim=64,
    )

    def run_call(q: Any, k: Any, slab: Any, target: str) -> Any:
        state, starts = [slab], np.array([5, 16], np.int32)
        tables = {"seq_block_ids": np.array([[3, 1], [0, 2]], np.int32), "start_positions": starts}
        return layer(target=target).forward_prefill(
            q=q, k=k, v=k, cache_state=state, **tables
        ), state

    shapes = (2, 8, 3, 64), (2, 8, 1, 64), layer().slab_shape(4)
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    return Case("extend in a slab H=3/1 D=64", run_call, arrays, has_gradient=False)


def get_serving_cases(thorough: bool) -> Iterator[Case]:
    """Yield the serving cases, at realistic sizes if `thorough`.

    At those sizes a step batches many work items, each of which adds a copy of the same code.
    """
    decodes = MIXES["one long context"] if thorough else _DECODES
    small_batch_options = {} if thorough else {"config": hp.Config(lanes=2, scheduler="batched")}
    yield _make_case(
        "paged attention, every tile",
        calls.build_paged_attention(_EVERY_TILE),
        **small_batch_options,
    )
    options = {"sliding_window": 100, "soft_cap": 30.0, "q_scale": 2.0}
    yield _make_case(
        "paged attention fp8 window cap", calls.build_paged_attention(decodes, FP8), **options
    )
    yield _make_case("extend attention", calls.build_extend_attention(decodes))
    yield _make_slab_case()
    yield _make_case("dense MLA [640]", calls.build_dense_mla(decodes, (640,)))
    yield _make_case(
        "sparse MLA [4, 256]", calls.build_sparse_mla((4, 256)), config=hp.Config(lanes=1)
    )
    yield _make_case("logits fp8 pair", calls.build_mqa_logits(decodes, FP8, is_native=True))
    if thorough:
        for token in ((576,), (1, 576), (768,), (656,), (1, 656)):
            yield _make_case(f"dense MLA {list(token)}", calls.build_dense_mla(_DECODES, token))
        for token in ((2, 384), (2, 288), (4, 164)):
            yield _make_case(f"sparse MLA {list(token)}", calls.build_sparse_mla(token))
        for dtype, is_native in (("bfloat16", True), ("bfloat16", False), (FP8, False)):
            label = f"logits {dtype} {'native' if is_native else 'as on a GPU'}"
            yield _make_case(label, calls.build_mqa_logits(_DECODES, dtype, is_native))
