"""Sum each sequence's rows, in an accumulator carried by a loop with run-time bounds.

x        [tokens, hidden_size]
offsets  [sequences + 1]; sequence b is rows offsets[b] to offsets[b + 1]
out      [sequences, hidden_size]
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
def sum_kernel(x: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        acc = hl.zeros([x.size(1)], dtype=torch.float32)
        # The last tile needs no mask: rows past the loop's end never reach a sum.
        for t in hl.tile(offsets[b], offsets[b + 1]):
            acc = acc + x[t, :].to(torch.float32).sum(0)
        out[b, :] = acc.to(out.dtype)
    return out


@hp.cache_calls
def jagged_sum(
    x: Any, offsets: Any = None, *, target: str = "auto", config: hp.Config | None = None
) -> Any:
    """Return the `[sequences, hidden_size]` sums of `x`. An empty sequence sums to zero."""
    (x,) = apply_autocast(x)
    offsets = require_jagged_rows(x, offsets)
    return hp.compile(sum_kernel, target, config)(x, offsets)


def reference(x: Tensor, offsets: Tensor) -> Tensor:
    """Return the result of `jagged_sum` in plain torch, in the dtype of the inputs."""
    return torch.stack([x[rows].sum(0) for rows in harness.get_sequence_slices(offsets)])


def compute_min_cost(x: Any, offsets: Any) -> harness.CostEstimate:
    """Return the cost of reading each row once and writing each sum once."""
    return harness.CostEstimate((x.shape[0] + len(offsets) - 1) * x.shape[1] * x.dtype.itemsize, 0)


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    arguments = harness.make_jagged_rows(256, lengths)
    return harness.Demo(
        jagged_sum,
        reference,
        arguments,
        {},
        compute_min_cost(*arguments),
        (sum_kernel, *arguments),
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
