"""Normalize all the elements of each sequence together, with scalar loop-carried sums.

x, out   [tokens, hidden_size]
offsets  [sequences + 1]; sequence b is rows offsets[b] to offsets[b + 1]
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples.arguments import apply_autocast, require_jagged_rows


@helion.kernel(static_shapes=True)
def layer_norm_kernel(x: Tensor, offsets: Tensor, eps: float) -> Tensor:
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        element_count = (end - begin).to(torch.float32) * x.size(1)
        element_sum = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(begin, end):
            element_sum = element_sum + x[t, :].to(torch.float32).sum(1).sum(0)
        mean = element_sum / element_count
        # A separate pass, since mean(x * x) - mean**2 cancels when the mean is large.
        square_sum = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(begin, end):
            square_sum = square_sum + ((x[t, :].to(torch.float32) - mean) ** 2).sum(1).sum(0)
        inverse_std = torch.rsqrt(square_sum / element_count + eps)
        for t in hl.tile(begin, end):
            out[t, :] = ((x[t, :].to(torch.float32) - mean) * inverse_std).to(out.dtype)
    return out


@hp.cache_calls
def jagged_layer_norm(
    x: Any,
    offsets: Any = None,
    eps: float = 1e-5,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return `x` with each sequence at mean 0 and variance 1. Rows in no sequence are zero."""
    (x,) = apply_autocast(x)
    offsets = require_jagged_rows(x, offsets)
    return hp.compile(layer_norm_kernel, target, config)(x, offsets, float(eps))


def reference(x: Tensor, offsets: Tensor, eps: float = 1e-5) -> Tensor:
    """Return the result of `jagged_layer_norm` in plain torch, in the dtype of the inputs."""
    out = torch.zeros_like(x)
    for rows in harness.get_sequence_slices(offsets):
        out[rows] = torch.nn.functional.layer_norm(x[rows], x[rows].shape, eps=eps)
    return out


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    x, offsets = harness.make_jagged_rows(256, lengths)
    arguments = x, offsets, 1e-5
    kernel_call = layer_norm_kernel, *arguments
    return harness.Demo(
        jagged_layer_norm,
        reference,
        arguments,
        {},
        harness.compute_copy_cost(x),
        kernel_call,
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
