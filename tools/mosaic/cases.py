"""The training calls whose forward and backward kernels are checked."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask, LocalMask

from helion_pallas.examples.blocked_attention import SegmentIds, flash_attention_block_masked
from helion_pallas.examples.hstu_attention import delta_hstu_mha, hstu_mha
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func


class Batch(NamedTuple):
    """A ragged batch: its token count, and the `int32[sequences + 1]` offsets of q and of k, v."""

    tokens: int
    q_offsets: np.ndarray
    kv_offsets: np.ndarray

    def make_qkv_shapes(self, heads: int, kv_heads: int, head_dim: int, dtype: str) -> list[Any]:
        shapes = [(self.tokens, n, head_dim) for n in (heads, kv_heads, kv_heads)]
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _make_offsets(*entries: int) -> np.ndarray:
    return np.array(entries, np.int32)


# A long batch has every tile size, and so five times the code of the others.
LONG = Batch(
    3000, _make_offsets(3, 40, 40, 1500, 1633, 2900), _make_offsets(0, 77, 90, 2500, 2500, 2999)
)
ONE_TILE = Batch(128, _make_offsets(3, 120), _make_offsets(0, 127))
TOO_SHORT_TO_TRANSPOSE = Batch(128, _make_offsets(3, 50, 120), _make_offsets(0, 64, 127))


class Case(NamedTuple):
    """One call to check, whose array arguments have the types in `arrays`."""

    label: str
    function: Callable[..., Any]
    """Called as `function(*arrays, target=target)`."""
    arrays: list[jax.ShapeDtypeStruct]
    has_gradient: bool = True

    def make_function(self, target: str) -> Callable[..., Any]:
        """Return `function` for `target`, followed by its backward pass if it has a gradient."""

        def run_forward_and_backward(*arrays: Any) -> Any:
            out, vjp_function = jax.vjp(partial(self.function, target=target), *arrays)
            return vjp_function(out), out

        return (
            run_forward_and_backward if self.has_gradient else partial(self.function, target=target)
        )


def _get_gdpa_cases(batch: Batch, quick: bool) -> Iterator[Case]:
    """Yield every shape in both dtypes, or in one if `quick`. The options are used in rotation."""
    settings: list[dict[str, Any]] = [
        {"activation": "fast_gelu"},
        {"window_size": 100},
        {"activation": "gelu", "broadcast_q": True},
        {"activation": "gelu", "window_size": 7},
        {},
    ]
    shapes = [(h, h, d) for h in (1, 3, 8) for d in (48, 128, 256)] + [(8, 2, 128)]
    dtypes = "bfloat16", "float32"
    cases = (
        zip(shapes[::-1], itertools.cycle(dtypes)) if quick else itertools.product(shapes, dtypes)
    )
    for ((heads, kv_heads, head_dim), dtype), options in zip(cases, itertools.cycle(settings)):
        case_batch = (
            LONG if (heads, kv_heads, head_dim, dtype) == (8, 8, 128, "bfloat16") else batch
        )
        q_offsets = (
            case_batch.q_offsets[[0, -1]] if "broadcast_q" in options else case_batch.q_offsets
        )
        names = " ".join(value if name == "activation" else name for name, value in options.items())
        yield Case(
            f"GDPA H={heads}/{kv_heads} D={head_dim} {dtype} {names}",
            partial(jagged_gdpa, q_offsets=q_offsets, kv_offsets=case_batch.kv_offsets, **options),
            case_batch.make_qkv_shapes(heads, kv_heads, head_dim, dtype),
        )


def _get_varlen_cases(batch: Batch) -> Iterator[Case]:
    per_head = np.ones(3, np.float32)
    extras = {"alibi_slopes": per_head, "learnable_sink": per_head, "softcap": 30.0}
    cases: list[tuple[str, Batch, tuple[int, int, int, str], dict[str, Any]]] = [
        ("causal", LONG, (8, 2, 128, "bfloat16"), {"causal": True}),
        ("short sequences", TOO_SHORT_TO_TRANSPOSE, (2, 2, 128, "bfloat16"), {}),
        (
            "window ALiBi sinks cap",
            batch,
            (3, 3, 48, "float32"),
            {"window_size": (30, 9), **extras},
        ),
    ]
    for label, case_batch, shape, options in cases:
        offsets = {"cu_seqlens_q": case_batch.q_offsets, "cu_seqlens_k": case_batch.kv_offsets}
        yield Case(
            "varlen H={}/{} D={} {} {}".format(*shape, label),
            partial(flash_attn_varlen_func, **offsets, **options),
            case_batch.make_qkv_shapes(*shape),
        )


def _get_hstu_cases(batch: Batch) -> Iterator[Case]:
    options: dict[str, Any] = {
        "seq_offsets": batch.kv_offsets,
        "num_targets": np.zeros(len(batch.kv_offsets) - 1, np.int32),
        "max_attn_len": 50,
        "contextual_seq_len": 4,
    }
    scales = np.ones(batch.tokens, np.float32)
    yield Case(
        "HSTU H=4 D=128 bfloat16 every option",
        partial(hstu_mha, 3000, 0.1, attn_scale=scales, min_full_attn_seq_len=9, **options),
        batch.make_qkv_shapes(4, 4, 128, "bfloat16"),
    )
    _, k, v = batch.make_qkv_shapes(2, 2, 64, "float32")
    yield Case(
        "HSTU delta H=2 D=64 float32",
        partial(delta_hstu_mha, 3000, 0.1, **options),
        [jax.ShapeDtypeStruct((50, 2, 64), "float32"), k, v],
    )


def _get_blocked_cases(batch: Batch) -> Iterator[Case]:
    shape = (batch.tokens, batch.tokens)
    ids = np.zeros((2, shape[0]), np.int32)
    for label, mask, segments, dtype in (
        ("bfloat16 causal", CausalMask(shape), None, "bfloat16"),
        (
            "float32 mask table, segments",
            LocalMask(shape, (20, 0), 0),
            SegmentIds(ids, ids),
            "float32",
        ),
    ):
        options: dict[str, Any] = {
            "segment_ids": segments,
            "block_kv": 8,
            "block_q": 8,
            "mask": mask,
        }
        arrays = [
            jax.ShapeDtypeStruct((2, 2, shape[0], head_dim), dtype) for head_dim in (192, 192, 128)
        ]
        yield Case(
            f"blocked H=2 D=192/128 {label}",
            partial(flash_attention_block_masked, **options),
            arrays,
        )


def get_training_cases(thorough: bool, quick: bool) -> Iterator[Case]:
    batch = LONG if thorough else ONE_TILE
    return itertools.chain(
        _get_gdpa_cases(batch, quick),
        _get_varlen_cases(batch),
        _get_hstu_cases(batch),
        _get_blocked_cases(batch),
    )
