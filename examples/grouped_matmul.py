"""The grouped matmul of a mixture-of-experts layer, with the signature of megablox's `gmm`.

lhs          [tokens, in_features], sorted by group
rhs          [groups, in_features, out_features]
group_sizes  [groups]; the row count of each group
out          [tokens, out_features]
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, jagged_dense_matmul
from helion_pallas.examples.arguments import (
    FLOAT_DTYPES,
    apply_autocast,
    get_dtype_name,
    require_between,
    require_dtype,
    require_floats,
    require_integers,
    require_shapes,
)
from helion_pallas.examples.arrays import convert_like, get_array_module, make_range


@helion.kernel(static_shapes=True)
def gmm_kernel(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    existing_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    is_transposed: hl.constexpr = False,
) -> Tensor:
    out_features = weights.size(1) if is_transposed else weights.size(2)
    if existing_out is None:
        out = x.new_zeros([x.size(0), out_features], dtype=out_dtype)
    else:
        out = existing_out.clone()
    for e in hl.grid(weights.size(0)):
        for tm in hl.tile(offsets[e], offsets[e + 1]):
            for tn in hl.tile(out_features):
                acc = hl.zeros([tm, tn], dtype=torch.float32)
                for tk in hl.tile(x.size(1)):
                    if is_transposed:
                        acc = hl.dot(x[tm, tk], weights[e, tn, tk].T, acc=acc)
                    else:
                        acc = hl.dot(x[tm, tk], weights[e, tk, tn], acc=acc)
                out[tm, tn] = acc.to(out.dtype)
    return out


@hp.cache_check
def _check_groups(
    group_sizes: Any, group_offset: Any, token_count: int, local_group_count: int
) -> None:
    """Require the groups to fit in `lhs`, and the groups of `rhs` to be among them."""
    sizes = hp.on_host(group_sizes)
    require_between("group_sizes", sizes, 0, token_count)
    if sizes is not None and sizes.sum() > token_count:
        raise ValueError(f"`group_sizes` sums to {sizes.sum()}, but `lhs` has {token_count} rows")
    first_group = group_offset if isinstance(group_offset, int) else hp.on_host(group_offset)
    if first_group is not None and not 0 <= first_group <= len(group_sizes) - local_group_count:
        raise ValueError(
            f"`rhs` has {local_group_count} groups from `group_offset` = {first_group}, "
            f"but `group_sizes` has {len(group_sizes)}"
        )


def _compute_offsets(group_sizes: Any, group_offset: Any, local_group_count: int) -> Any:
    """Return the `[local_group_count + 1]` row offsets of the groups from `group_offset`."""
    module = np if isinstance(group_sizes, np.ndarray) else get_array_module(group_sizes)
    offsets = module.concatenate([make_range(group_sizes, 1), group_sizes.cumsum(0)])
    if isinstance(group_offset, int):
        return offsets[group_offset : group_offset + local_group_count + 1]
    if module is np:
        offsets = convert_like(offsets, group_offset)
    return offsets[make_range(offsets, local_group_count + 1) + group_offset]


@hp.cache_calls
def gmm(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    preferred_element_type: Any = torch.float32,
    tiling: Any = None,
    group_offset: Any = None,
    existing_out: Any = None,
    transpose_rhs: bool = False,
    interpret: bool = False,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return `lhs[rows of group_offset + i] @ rhs[i]` for each `i`, as `preferred_element_type`.

    Other rows are those of `existing_out`, which is not changed, or else zero. With
    `transpose_rhs`, `rhs` is `[groups, out_features, in_features]`. `tiling` and `interpret` are
    ignored: `config` and `target` replace them.
    """
    lhs, rhs = apply_autocast(lhs, rhs)
    require_floats(lhs=lhs, rhs=rhs)
    dtype_name = get_dtype_name(preferred_element_type)
    if dtype_name not in FLOAT_DTYPES:
        raise ValueError(
            f"`preferred_element_type` must be {' or '.join(FLOAT_DTYPES)}; got {dtype_name}"
        )
    layouts = {"lhs": (lhs, "M K"), "rhs": (rhs, "G N K" if transpose_rhs else "G K N")}
    if existing_out is not None:
        require_dtype("existing_out", existing_out, dtype_name)
        layouts["existing_out"] = existing_out, "M N"
    sizes = require_shapes(**layouts)
    require_integers("group_sizes", group_sizes, [None])
    if group_offset is None or isinstance(group_offset, int | np.integer):
        group_offset = int(group_offset or 0)
    else:
        require_integers("group_offset", group_offset, [])
    _check_groups(group_sizes, group_offset, sizes["M"], sizes["G"])
    offsets = _compute_offsets(group_sizes, group_offset, sizes["G"])
    return hp.compile(gmm_kernel, target, config)(
        lhs, rhs, offsets, existing_out, getattr(torch, dtype_name), bool(transpose_rhs)
    )


def reference(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    group_offset: int | Tensor = 0,
    existing_out: Tensor | None = None,
    transpose_rhs: bool = False,
) -> Tensor:
    """Return the result of `gmm` in plain torch, in the dtype of the inputs."""
    weights = rhs.mT if transpose_rhs else rhs
    out = lhs.new_zeros(len(lhs), weights.size(2)) if existing_out is None else existing_out.clone()
    slices = harness.get_sequence_slices(harness.make_offsets(group_sizes))
    for i, matrix in enumerate(weights):
        rows = slices[group_offset + i]
        out[rows] = lhs[rows] @ matrix
    return out


def make_demo(lengths: Sequence[int] = harness.LENGTHS) -> harness.Demo:
    """Return a call on random inputs, with one group for each of `lengths`."""
    lhs, offsets = harness.make_jagged_rows(256, lengths)
    (rhs,) = harness.make_random_tensors((len(lengths), 256, 512))
    return harness.Demo(
        gmm,
        lambda *arguments, preferred_element_type: reference(*arguments),
        (lhs, rhs, offsets.diff()),
        {"preferred_element_type": lhs.dtype},
        jagged_dense_matmul.compute_min_cost(lhs, rhs),
        (gmm_kernel, lhs, rhs, offsets),
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
