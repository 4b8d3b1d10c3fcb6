"""Tokamax's hand-written kernels for causal jagged HSTU attention, forward and backward."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.baseline import Baseline, Call, Setting
from benchmarks.baselines.helion_tpu.activations import ALPHA, MAX_SEQ_LEN
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from benchmarks.inputs.training_kernels import DIRECTIONS
from helion_pallas.chips import Chip

# The sizes 384 and 640 are omitted. They waste part of a 256-wide MXU, and would stop the local
# search.
_BLOCK_SIZES = (128, 256, 512, 768, 1024)


def run_forward(q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> Any:
    """Return `hstu_mha(MAX_SEQ_LEN, ALPHA, q, k, v, offsets)`.

    `options` are tokamax's. Its `max_seq_len` only bounds the lengths, and does not scale.
    """
    kernel = import_tokamax_module("experimental.jagged_hstu.fwd_kernel")
    num_targets = jnp.zeros(len(offsets) - 1, jnp.int32)
    return kernel.native_jagged_hstu_attention(
        q, k, v, offsets, num_targets, scale=ALPHA, inv_n=1 / MAX_SEQ_LEN, **options
    )


def run_backward(grad_out: Any, q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> Any:
    """Return the gradients of `run_forward` with respect to q, k and v."""
    kernel = import_tokamax_module("experimental.jagged_hstu.bwd_kernel")
    num_targets = jnp.zeros(len(offsets) - 1, jnp.int32)
    return kernel.native_jagged_hstu_attention_backward(
        grad_out, q, k, v, offsets, num_targets, 1 / MAX_SEQ_LEN, alpha=ALPHA, **options
    )


class JaggedHstu(Baseline):
    """Tokamax's HSTU, in our `[tokens, heads, head_dim]` layout, so XLA transposes nothing.

    It is given the batch's exact longest length and all of VMEM. The option `bf16_tanh_silu` is
    off, as by default, so both sides compute SiLU in float32.
    """

    cases = tuple(map(", ".join, itertools.product(DIRECTIONS, make_length_mixes())))

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        direction, offsets = _parse_case(case)
        q = make_abstract_arguments(offsets, offsets)[0]
        options = setting | {
            "max_seq_len": int(np.diff(offsets).max()),
            "vmem_limit_bytes": chip.info.vmem_capacity_bytes,
        }
        if direction == "forward":
            return Call(functools.partial(run_forward, **options), (q, q, q, offsets))
        return Call(functools.partial(run_backward, **options), (q, q, q, q, offsets))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        block_size = 128 if np.diff(_parse_case(case)[1]).max() < 256 else 512
        return {"block_q": block_size, "block_k": block_size}

    def get_initial_settings(self, case: str, chip: Chip) -> list[Setting]:
        """Return the base settings, and tokamax's blocks of 640 for long sequences."""
        return [*super().get_initial_settings(case, chip), frozendict(block_q=640, block_k=640)]

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"block_q": _BLOCK_SIZES, "block_k": _BLOCK_SIZES}


def _parse_case(case: str) -> tuple[str, np.ndarray]:
    """Return the direction and the offsets of `case`. Self-attention uses the query lengths."""
    direction, _, mix = case.partition(", ")
    return direction, make_length_mixes()[mix][0]
