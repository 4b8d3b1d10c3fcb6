"""Pool the rows of an embedding table that each bag lists, as `torch.nn.EmbeddingBag` does.

table               [rows, width]
indices             [entries]
offsets             [bags + 1]; bag b is entries offsets[b] to offsets[b + 1]
per_sample_weights  [entries], or None
out                 [bags, width]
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
    require_integers,
    require_offsets,
    require_shapes,
)


@helion.kernel(static_shapes=True)
def embedding_bag_kernel(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None = None,
    is_mean: hl.constexpr = False,
) -> Tensor:
    out = table.new_empty([offsets.size(0) - 1, table.size(1)])
    for b in hl.grid(out.size(0)):
        acc = hl.zeros([table.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = table[indices[t], :].float()
            if weights is not None:
                rows = rows * weights[t][:, None]
            acc = acc + rows.sum(0)
        if is_mean:
            acc = acc / (offsets[b + 1] - offsets[b]).clamp(min=1)
        out[b, :] = acc.to(out.dtype)
    return out


@hp.cache_calls
def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any,
    mode: str = "sum",
    per_sample_weights: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return each bag's `"sum"` or `"mean"` of weighted rows of `table`. An empty bag is zero."""
    if mode not in ("sum", "mean"):
        raise ValueError(f'`mode` must be "sum" or "mean"; got {mode!r}')
    require_floats(table=table)
    require_integers("indices", indices, [None])
    layouts = {"table": (table, "rows width"), "indices": (indices, "entries")}
    if per_sample_weights is not None:
        require_floats(per_sample_weights=per_sample_weights)
        layouts["per_sample_weights"] = per_sample_weights, "entries"
    require_shapes(**layouts)
    require_offsets("offsets", offsets)
    return hp.compile(embedding_bag_kernel, target, config)(
        table, indices, offsets, per_sample_weights, mode == "mean"
    )


def reference(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: str = "sum",
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    """Return the result of `embedding_bag` in plain torch, in the dtype of the inputs."""
    bags = []
    for entries in harness.get_sequence_slices(offsets):
        rows = table[indices[entries]]
        if per_sample_weights is not None:
            rows = rows * per_sample_weights[entries, None]
        bags.append(rows.mean(0) if mode == "mean" and len(rows) else rows.sum(0))
    return torch.stack(bags)


def compute_min_cost(table: Any, indices: Any, offsets: Any) -> harness.CostEstimate:
    """Return the cost of reading a row for each of `indices`, and writing one for each bag."""
    row_count = len(indices) + len(offsets) - 1
    return harness.CostEstimate(row_count * table.shape[1] * table.dtype.itemsize, 0)


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one bag for each of `lengths`."""
    (table,) = harness.make_random_tensors((4096, 256))
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(len(table), [sum(lengths)], generator=generator, dtype=torch.int32)
    arguments = table, indices, harness.make_offsets(lengths)
    min_cost = compute_min_cost(*arguments)
    return harness.Demo(
        embedding_bag, reference, arguments, {}, min_cost, (embedding_bag_kernel, *arguments)
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
