"""The three jagged attention kernels, each with its CPU baselines."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from torch import Tensor

from benchmarks.baselines import cpu_attention
from benchmarks.baselines.cpu_attention import MAX_SEQ_LEN, SCALE, run_torch_loop
from benchmarks.cpu.timing import OURS_TORCH, TORCH_LOOP, TORCH_SDPA
from helion_pallas.examples.hstu_attention import hstu_mha
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func

# The values of `max_score_bytes` at which the torch loop runs. The fastest is reported.
SCORE_BYTE_LIMITS = (2**22, 2**24, math.inf)


class Kernel(NamedTuple):
    function: Callable[[Any, Any, Any, Any], Any]
    """Our implementation, which takes `(q, k, v, offsets)`."""
    attend_torch: cpu_attention.Attend
    """Plain torch on one sequence, for `run_torch_loop`."""
    compute_weights: Callable[[jax.Array, jax.Array], jax.Array]
    """The attention weights in JAX, for `run_padded_jax`."""
    attend_sdpa: cpu_attention.Attend | None = None
    """Torch's SDPA on one sequence, if it can express the kernel."""


KERNELS = {
    "GDPA, fast_gelu": Kernel(
        lambda q, k, v, offsets: jagged_gdpa(
            q, k, v, offsets, offsets, qk_scale=SCALE, activation="fast_gelu"
        ),
        cpu_attention.attend_gdpa,
        cpu_attention.compute_gdpa_weights,
    ),
    "HSTU": Kernel(
        functools.partial(hstu_mha, MAX_SEQ_LEN, SCALE),
        cpu_attention.attend_hstu,
        cpu_attention.compute_hstu_weights,
    ),
    "varlen, causal": Kernel(
        lambda q, k, v, offsets: flash_attn_varlen_func(
            q, k, v, offsets, offsets, softmax_scale=SCALE, causal=True
        ),
        cpu_attention.attend_causal_softmax,
        cpu_attention.compute_softmax_weights,
        cpu_attention.attend_causal_sdpa,
    ),
}


def get_torch_implementations(kernel: Kernel) -> dict[str, list[Callable[..., Tensor]]]:
    """Return the implementations that take torch tensors `(q, k, v, offsets)`, ours first."""
    implementations: dict[str, list[Callable[..., Tensor]]] = {OURS_TORCH: [kernel.function]}
    implementations[TORCH_LOOP] = [
        functools.partial(run_torch_loop, kernel.attend_torch, limit) for limit in SCORE_BYTE_LIMITS
    ]
    if kernel.attend_sdpa:
        sdpa_loop = functools.partial(run_torch_loop, kernel.attend_sdpa, math.inf)
        implementations[TORCH_SDPA] = [sdpa_loop]
    return implementations
