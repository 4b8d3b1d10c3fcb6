"""A uniform interface to the three jagged training kernels: GDPA, HSTU and varlen attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.baselines.helion_tpu.activations import ALPHA, MAX_SEQ_LEN, QK_SCALE
from benchmarks.common.backward import build_backward
from helion_pallas.examples import hstu_attention, jagged_gdpa, varlen_attention

DIRECTIONS = ("forward", "backward")
_MATMUL_COUNTS = {"forward": 2, "backward": 5}

type Call = tuple[Callable[..., Any], Sequence[Any]]


class Kernel(NamedTuple):
    title: str
    function: Callable[..., Any]
    """Takes `(q, k, v, q_offsets, kv_offsets)`, and the keywords `target` and `config`."""
    reference: Callable[..., Any]
    is_causal: bool
    is_self_attention: bool = False

    def build_call(self, direction: str, arguments: Sequence[Any], **options: Any) -> Call:
        """Return the forward or backward pass as a JAX function, with its arguments.

        `arguments` is `(q, k, v, q_offsets, kv_offsets)`. `options` are passed to `self.function`.
        """
        function = partial(self.function, **options)
        arguments = self._adapt_arguments(arguments)
        if direction == "forward":
            return function, arguments
        return build_backward(function, arguments[:3], *arguments[3:])

    def count_useful_flops(self, direction: str, arguments: Sequence[Any]) -> int:
        """Return the matmul FLOPs of the unmasked query-key pairs in pass `direction`."""
        q, _, _, *offsets = self._adapt_arguments(arguments)
        q_lens, kv_lens = (np.diff(x).astype(np.int64) for x in offsets)
        if self.is_causal:
            unmasked_rows = np.minimum(q_lens, kv_lens)
            pair_counts = unmasked_rows * kv_lens - unmasked_rows * (unmasked_rows - 1) // 2
        else:
            pair_counts = q_lens * kv_lens
        _, heads, head_dim = q.shape
        return 2 * _MATMUL_COUNTS[direction] * int(pair_counts.sum()) * heads * head_dim

    def _adapt_arguments(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """For self-attention, replace k, v and `kv_offsets` with q and `q_offsets`."""
        q, _, _, offsets, _ = arguments
        return (q, q, q, offsets, offsets) if self.is_self_attention else arguments


def _bind_gdpa_options(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(function, qk_scale=QK_SCALE, activation="fast_gelu")


def _bind_hstu_options(function: Callable[..., Any]) -> Callable[..., Any]:
    def call_hstu(q: Any, k: Any, v: Any, offsets: Any, _: Any, **options: Any) -> Any:
        return function(MAX_SEQ_LEN, ALPHA, q, k, v, offsets, **options)

    return call_hstu


KERNELS = {
    "gdpa": Kernel(
        "GDPA",
        _bind_gdpa_options(jagged_gdpa.jagged_gdpa),
        _bind_gdpa_options(jagged_gdpa.reference),
        is_causal=False,
    ),
    "hstu": Kernel(
        "HSTU",
        _bind_hstu_options(hstu_attention.hstu_mha),
        _bind_hstu_options(hstu_attention.reference),
        is_causal=True,
        is_self_attention=True,
    ),
    "varlen": Kernel(
        "varlen",
        partial(varlen_attention.flash_attn_varlen_func, causal=True),
        partial(varlen_attention.reference, causal=True),
        is_causal=True,
    ),
}
