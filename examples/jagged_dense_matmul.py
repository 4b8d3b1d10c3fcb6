"""Multiply each sequence by its own weight matrix, which is loaded once, outside the tile loop.

x        [tokens, hidden_size]
offsets  [sequences + 1]; sequence b is rows offsets[b] to offsets[b + 1]
weights  [sequences, hidden_size, out_features]
bias     [sequences, out_features], or None
out      [tokens, out_features]
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples.arguments import (
    apply_autocast,
    require_floats,
    require_offsets,
    require_shapes,
    resolve_offsets,
)


@helion.kernel(static_shapes=True)
def matmul_kernel(x: Tensor, offsets: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    out_features = hl.specialize(weights.size(2))
    out = x.new_zeros([x.size(0), out_features])
    # A narrow matrix is one tile. The compiler tiles a wide one, which may not fit on the chip.
    block_size = helion.next_power_of_2(out_features) if out_features <= 256 else None
    for b in hl.grid(weights.size(0)):
        for tn in hl.tile(out_features, block_size=block_size):
            matrix = weights[b, :, tn]
            for t in hl.tile(offsets[b], offsets[b + 1]):
                out_tile = hl.dot(x[t, :], matrix, out_dtype=torch.float32)
                if bias is not None:  # Decided when the kernel is compiled.
                    out_tile = out_tile + bias[b, tn][None, :]
                out[t, tn] = out_tile.to(out.dtype)
    return out


@hp.cache_calls
def jagged_dense_matmul(
    x: Any,
    offsets: Any,
    weights: Any,
    bias: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return `x[rows of b] @ weights[b] + bias[b]` for each sequence `b`. Other rows are zero."""
    offsets = resolve_offsets("offsets", offsets, x=x)
    x, weights, bias = apply_autocast(x, weights, bias)
    layouts = {"x": (x, "T D"), "weights": (weights, "B D N")}
    if bias is not None:
        layouts["bias"] = bias, "B N"
    require_floats(**{name: array for name, (array, _) in layouts.items()})
    require_offsets("offsets", offsets, entry_count=require_shapes(**layouts)["B"] + 1)
    return hp.compile(matmul_kernel, target, config)(x, offsets, weights, bias)


def reference(x: Tensor, offsets: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the result of `jagged_dense_matmul` in plain torch, in the dtype of the inputs."""
    out = x.new_zeros(len(x), weights.size(2))
    for b, rows in enumerate(harness.get_sequence_slices(offsets)):
        out[rows] = x[rows] @ weights[b] + (0 if bias is None else bias[b])
    return out


def compute_min_cost(x: Any, weights: Any) -> harness.CostEstimate:
    """Return the cost of moving each row, matrix and bias once, and of the matmuls."""
    token_count, (sequence_count, hidden_size, out_features) = x.shape[0], weights.shape
    element_count = (
        token_count * (hidden_size + out_features)
        + sequence_count * (hidden_size + 1) * out_features
    )
    return harness.CostEstimate(
        element_count * x.dtype.itemsize, 2 * token_count * hidden_size * out_features
    )


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    x, offsets = harness.make_jagged_rows(256, lengths)
    weights, bias = harness.make_random_tensors(
        (len(offsets) - 1, 256, 128), (len(offsets) - 1, 128)
    )
    arguments, min_cost = (x, offsets, weights, bias), compute_min_cost(x, weights)
    return harness.Demo(
        jagged_dense_matmul, reference, arguments, {}, min_cost, (matmul_kernel, *arguments)
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
