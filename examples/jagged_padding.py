"""Convert between jagged rows and a batch that is padded to one length.

values   [tokens, width]
offsets  [sequences + 1]; sequence b is rows offsets[b] to offsets[b + 1]
padded   [sequences, max_length, width]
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
    require_floats,
    require_integer,
    require_offsets,
    require_range,
    require_shapes,
)


@helion.kernel(static_shapes=True)
def to_padded_kernel(
    values: Tensor, offsets: Tensor, max_length: hl.constexpr, padding_value: float
) -> Tensor:
    out = values.new_empty([offsets.size(0) - 1, max_length, values.size(1)])
    for b in hl.grid(out.size(0)):
        begin, length = offsets[b], offsets[b + 1] - offsets[b]
        for t in hl.tile(max_length):
            is_valid = (t.index < length)[:, None]
            rows = hl.load(values, [begin + t.index, slice(None)], extra_mask=is_valid)
            out[b, t, :] = torch.where(is_valid, rows, padding_value)
    return out


@helion.kernel(static_shapes=True)
def to_jagged_kernel(padded: Tensor, offsets: Tensor, token_count: hl.constexpr) -> Tensor:
    out = padded.new_zeros([token_count, padded.size(2)])
    for b in hl.grid(padded.size(0)):
        for t in hl.tile((offsets[b + 1] - offsets[b]).clamp(max=padded.size(1))):
            out[t.index + offsets[b], :] = padded[b, t, :]
    return out


@hp.cache_check
def _check_order(offsets: Any) -> None:
    """Require `offsets` not to decrease, which the kernels' loop bounds do not imply."""
    if (entries := hp.on_host(offsets)) is None:
        return
    if (decreases := entries[1:] < entries[:-1]).any():
        i = decreases.argmax() + 1
        raise ValueError(f"`offsets[{i}]` must be at least {entries[i - 1]}; got {entries[i]}")


@hp.cache_calls
def jagged_to_padded(
    values: Any,
    offsets: Any,
    max_length: int,
    padding_value: float = 0.0,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return each sequence truncated to `max_length` rows, or extended with `padding_value`."""
    require_floats(values=values)
    token_count = require_shapes(values=(values, "tokens width"))["tokens"]
    max_length = require_integer("max_length", max_length)
    require_offsets("offsets", offsets)
    require_range("offsets", offsets, 0, token_count)
    _check_order(offsets)
    kernel = hp.compile(to_padded_kernel, target, config)
    return kernel(values, offsets, max_length, float(padding_value))


@hp.cache_calls
def padded_to_jagged(
    padded: Any,
    offsets: Any,
    token_count: int,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return the `[token_count, width]` rows of the sequences. Rows that `padded` lacks are 0."""
    require_floats(padded=padded)
    sizes = require_shapes(padded=(padded, "sequences max_length width"))
    token_count = require_integer("token_count", token_count)
    require_offsets("offsets", offsets, entry_count=sizes["sequences"] + 1)
    require_range("offsets", offsets, 0, token_count)
    _check_order(offsets)
    return hp.compile(to_jagged_kernel, target, config)(padded, offsets, token_count)


def compute_padded_reference(
    values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0
) -> Tensor:
    """Return the result of `jagged_to_padded` in plain torch."""
    out = values.new_full([len(offsets) - 1, max_length, values.size(1)], padding_value)
    for b, rows in enumerate(harness.get_sequence_slices(offsets)):
        sequence = values[rows][:max_length]
        out[b, : len(sequence)] = sequence
    return out


def compute_jagged_reference(padded: Tensor, offsets: Tensor, token_count: int) -> Tensor:
    """Return the result of `padded_to_jagged` in plain torch."""
    out = padded.new_zeros(token_count, padded.size(2))
    for b, rows in enumerate(harness.get_sequence_slices(offsets)):
        sequence = padded[b, : rows.stop - rows.start]
        out[rows.start : rows.start + len(sequence)] = sequence
    return out


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call of `jagged_to_padded`, with one random sequence for each of `lengths`."""
    values, offsets = harness.make_jagged_rows(256, lengths)
    arguments = values, offsets, max(lengths), 0.0
    row_count = len(values) + len(lengths) * max(lengths)
    return harness.Demo(
        jagged_to_padded,
        compute_padded_reference,
        arguments,
        {},
        harness.CostEstimate(row_count * values.size(1) * values.itemsize, 0),
        (to_padded_kernel, *arguments),
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
