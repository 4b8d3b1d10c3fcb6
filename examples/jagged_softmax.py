"""Softmax over each sequence's rows, for each column, with one tile loop for each pass.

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

FLOAT32_MIN = torch.finfo(torch.float32).min


@helion.kernel(static_shapes=True)
def softmax_kernel(x: Tensor, offsets: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        # Finite, so that a tile of -inf does not give -inf - -inf.
        column_max = hl.full([x.size(1)], FLOAT32_MIN, dtype=torch.float32)
        column_sum = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(begin, end):
            rows = x[t, :].to(torch.float32)
            new_max = torch.maximum(column_max, rows.amax(0))
            alpha = torch.exp(column_max - new_max)
            column_sum = column_sum * alpha + torch.exp(rows - new_max[None, :]).sum(0)
            column_max = new_max
        for t in hl.tile(begin, end):
            p = torch.exp(x[t, :].to(torch.float32) - column_max[None, :])
            out[t, :] = (p / column_sum[None, :]).to(out.dtype)
    return out


@hp.cache_calls
def jagged_softmax(
    x: Any, offsets: Any = None, *, target: str = "auto", config: hp.Config | None = None
) -> Any:
    """Return the softmax of `x` over each sequence's rows. Rows in no sequence are zero."""
    (x,) = apply_autocast(x)
    offsets = require_jagged_rows(x, offsets)
    return hp.compile(softmax_kernel, target, config)(x, offsets)


def reference(x: Tensor, offsets: Tensor) -> Tensor:
    """Return the result of `jagged_softmax` in plain torch, in the dtype of the inputs."""
    out = torch.zeros_like(x)
    for rows in harness.get_sequence_slices(offsets):
        out[rows] = x[rows].softmax(0)
    return out


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    arguments = x, _ = harness.make_jagged_rows(256, lengths)
    kernel_call = softmax_kernel, *arguments
    return harness.Demo(
        jagged_softmax, reference, arguments, {}, harness.compute_copy_cost(x), kernel_call
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
