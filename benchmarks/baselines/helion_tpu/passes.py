"""The kernel launches of each forward or backward pass, with their operands and results."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.helion_tpu import gdpa, hstu, single_tile, varlen

type Direction = Literal["forward", "backward"]
# A pass's arrays or their shapes, under the names of the kernels' parameters.
type Arrays = dict[str, Any]

KERNELS = ("gdpa", "hstu", "varlen")
RAW_GDPA = "raw gdpa"
_DQ_AS_FORWARD_OPERANDS = {"q": "grad_out", "k": "v", "v": "k"}


@dataclass(frozen=True)
class Stage:
    """One kernel launch.

    Attributes:
        results: The names of what the kernel returns.
        constants: Compile-time arguments by parameter name. The kernel may take only some.
        outer: The rows that the outer loop iterates over; `both` if there is no inner loop.
        renamed: Maps a parameter to the name of its array, where the two differ.
    """

    kernel: Callable[..., Any]
    results: tuple[str, ...]
    constants: Mapping[str, Any]
    outer: Literal["queries", "keys", "both"]
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " and ".join(name for name in self.results if name != "deltas")

    def select_arguments(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `named` that the kernel takes, in parameter order."""
        names = (self.renamed.get(x, x) for x in inspect.signature(self.kernel).parameters)
        return {name: named[name] for name in names if name in named}


@dataclass(frozen=True)
class Pass:
    """A kernel's forward or backward pass on one batch.

    Attributes:
        arguments: Abstract arrays by name, and the concrete offsets.
        prepare: Converts `arguments`, abstract or traced, to the operands of the stages.
        plans: Alternative sequences of stages. The first uses inner loops. Self-attention has a
            second, which is one single-tile stage.
    """

    kernel: str
    arguments: Arrays
    prepare: Callable[[Arrays], Arrays]
    plans: tuple[tuple[Stage, ...], ...]
    results: tuple[str, ...]

    @functools.cached_property
    def operands(self) -> Arrays:
        """The abstract arrays that the stages read, by name."""
        return self.prepare(self.arguments) | {
            "deltas": make_abstract_statistics(self.arguments["q"])
        }


def describe_pass(
    kernel: str,
    direction: str,
    q: jax.ShapeDtypeStruct,
    k: jax.ShapeDtypeStruct,
    v: jax.ShapeDtypeStruct,
    q_offsets: np.ndarray,
    kv_offsets: np.ndarray,
) -> Pass:
    """Return the stages and operands of pass `direction` of `kernel` on the given batch."""
    if kernel not in (*KERNELS, RAW_GDPA):
        raise ValueError(f"kernel must be one of {KERNELS}, not {kernel!r}")
    if direction not in ("forward", "backward"):
        raise ValueError(f"direction must be 'forward' or 'backward', not {direction!r}")
    if not q.shape[1:] == k.shape[1:] == v.shape[1:]:
        raise ValueError("q, k and v must have the same heads and head_dim")
    if kernel == "hstu":
        k, v, kv_offsets = q, q, q_offsets
    arrays = {"q": q, "k": k, "v": v}
    if direction == "backward":
        arrays["grad_out"] = q
    prepare: Callable[[Arrays], Arrays] = dict
    if kernel == "varlen":
        if np.any(kv_offsets > q_offsets):
            raise ValueError("the varlen baseline requires kv_offsets <= q_offsets")
        if np.any(np.diff(q_offsets) > np.diff(kv_offsets)):
            prepare = _split_fully_masked_queries
        if direction == "backward":
            arrays |= {"out": q, "lse": make_abstract_statistics(q)}
    looped_stages, single_tile_stage = _build_stages(kernel, direction)
    is_self_attention = q.shape == k.shape and np.array_equal(q_offsets, kv_offsets)
    return Pass(
        kernel,
        arrays | {"q_offsets": q_offsets, "kv_offsets": kv_offsets},
        prepare,
        (looped_stages, (single_tile_stage,)) if is_self_attention else (looped_stages,),
        single_tile_stage.results,
    )


def make_abstract_statistics(q: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Return the abstract float32 `[tokens, 1, heads]` array that holds lse or delta for `q`."""
    return jax.ShapeDtypeStruct((q.shape[0], 1, q.shape[1]), jnp.float32)


def _build_stages(kernel: str, direction: str) -> tuple[tuple[Stage, ...], Stage]:
    """Return the stages with inner loops, and the single-tile stage that can replace them."""
    is_softmax = kernel == "varlen"
    module = {"hstu": hstu, "varlen": varlen}.get(kernel, gdpa)
    constants = {
        "activation": {"gdpa": "gelu", "hstu": "silu"}.get(kernel, "raw"),
        "causal": module is not gdpa,
    }
    if direction == "forward":
        results = ("out", "lse") if is_softmax else ("out",)
        single_tile_kernel = single_tile.softmax_forward if is_softmax else single_tile.forward
        looped_stage = Stage(module.forward, results, constants, "queries")
        return (looped_stage,), Stage(single_tile_kernel, results, constants, "both")
    dq = Stage(
        module.backward_dq, ("dq", "deltas") if is_softmax else ("dq",), constants, "queries"
    )
    if kernel == RAW_GDPA:  # Here dq does not depend on q, which Helion would fetch anyway.
        dq = Stage(gdpa.forward, ("dq",), constants, "queries", _DQ_AS_FORWARD_OPERANDS)
    dk_dv = Stage(module.backward_dk_dv, ("dk", "dv"), constants, "keys")
    fused = single_tile.softmax_backward if is_softmax else single_tile.backward
    return (dq, dk_dv), Stage(fused, ("dq", "dk", "dv"), constants, "both")


def _split_fully_masked_queries(arrays: Arrays) -> Arrays:
    """Move each sequence's fully masked queries into a separate sequence with no keys."""
    q_offsets, kv_offsets = arrays["q_offsets"], arrays["kv_offsets"]
    first_unmasked = jnp.maximum(q_offsets[:-1], q_offsets[1:] - jnp.diff(kv_offsets))
    return arrays | {
        "q_offsets": jnp.repeat(q_offsets, 2)[:-1].at[1::2].set(first_unmasked),
        "kv_offsets": jnp.repeat(kv_offsets, 2)[:-1],
    }
