"""Lower an ATen operation by its rule or, if it has none, by torch's decomposition of it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from helion_pallas.frontend import aten
from helion_pallas.frontend import elementwise as elementwise
from helion_pallas.frontend import reductions as reductions
from helion_pallas.ir.nodes import Dim, Tile, Type, Value
from helion_pallas.torch_internals import (
    TorchDispatchMode,
    decomposition_table,
    tree_leaves,
    tree_map_only,
)

type Translate = Callable[[str, Any, Sequence[Any], dict[str, Any]], Any]

# In a meta tensor, the axis of a tile has a placeholder size of at least this value.
_PLACEHOLDER_SIZE = 100_003
# The decompositions of these reductions do not read the size of the reduced axis.
_SIZE_INDEPENDENT_REDUCTIONS = {
    "logsumexp",
    "linalg_vector_norm",
    "norm",
    "nansum",
    "count_nonzero",
    "aminmax",
}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm"}


def decompose_baddbmm(
    input: torch.Tensor,
    batch1: torch.Tensor,
    batch2: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    """Compute `torch.baddbmm` with `out_dtype`, which torch's meta kernel misreads as `beta`."""
    product = torch.bmm(batch1, batch2, out_dtype)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else torch.add(product, input, alpha=beta)


def get_op_name(op: Any) -> str:
    """Return the name of `op` without its overload. An in-place variant has the functional name."""
    name = getattr(op, "__name__", str(op)).partition(".")[0]
    if name.startswith("__i") and name.endswith("__"):
        return "__" + name[3:]
    return name if name.endswith("__") else name.removesuffix("_")


def lower_operation(
    op: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any], translate: Translate
) -> Any:
    """Return the IR value or values of `op`, whose `Type` or types torch infers as `result`.

    `translate` applies the rules of host code or of device code.
    """
    name = get_op_name(op)
    if name in _MATMULS:  # `result` already has their `out_dtype`.
        args = [arg for arg in args if not isinstance(arg, torch.dtype)]
    try:
        return translate(name, result, args, kwargs)
    except aten.UnknownOperation:
        if op not in decomposition_table:
            raise
    input_tiles = _find_tiles((args, kwargs))
    if input_tiles != _find_tiles(result) and name not in _SIZE_INDEPENDENT_REDUCTIONS:
        raise aten.UnknownOperation(name)
    tracer = _DecompositionTracer(input_tiles, translate)
    args, kwargs = tree_map_only(Value, tracer.create_meta_tensor, (args, kwargs))
    try:
        with tracer:
            returned = decomposition_table[op](*args, **kwargs)
    except aten.UnknownOperation:
        raise aten.UnknownOperation(name) from None
    return tree_map_only(torch.Tensor, tracer.get_value, returned)


def _find_tiles(tree: Any) -> set[Tile]:
    """Return the tiles in the shapes of the values or types in the pytree `tree`."""
    shapes = (getattr(leaf, "shape", ()) for leaf in tree_leaves(tree))
    return {dim for shape in shapes for dim in shape if isinstance(dim, Tile)}


class _DecompositionTracer(TorchDispatchMode):
    """Translates each operation that a decomposition applies to meta tensors."""

    def __init__(self, tiles: set[Tile], translate: Translate) -> None:
        super().__init__()
        self._sizes: dict[Dim, int] = dict(zip(tiles, itertools.count(_PLACEHOLDER_SIZE, 2)))
        self._dims = {size: tile for tile, size in self._sizes.items()}
        self._values: dict[int, tuple[Value, torch.Tensor]] = {}
        self._translate = translate

    def create_meta_tensor(self, value: Value) -> torch.Tensor:
        """Return a meta tensor that represents `value`, with a placeholder size for each tile."""
        shape: Any = [self._sizes.get(dim, dim) for dim in value.shape]
        tensor = torch.empty(shape, dtype=getattr(torch, value.dtype.value), device="meta")
        self._values[id(tensor)] = value, tensor
        return tensor

    def get_value(self, tensor: torch.Tensor) -> Any:
        """Return the IR value of `tensor`, or its Python number if it is a constant."""
        return self._values[id(tensor)][0] if id(tensor) in self._values else tensor.item()

    def _get_type(self, tensor: torch.Tensor) -> Type:
        shape = tuple(self._dims.get(size, size) for size in tensor.shape)
        if self._dims and any(isinstance(x, int) and x >= _PLACEHOLDER_SIZE // 2 for x in shape):
            raise aten.UnknownOperation("a size that depends on a tile size")
        return Type(aten.convert_torch_dtype(tensor.dtype), shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if (composed := op.decompose(*args, **kwargs)) is not NotImplemented:
                return composed
        returned = op(*args, **kwargs)
        operands, options = tree_map_only(torch.Tensor, self.get_value, (args, kwargs))
        result = tree_map_only(torch.Tensor, self._get_type, returned)
        values = lower_operation(op, result, operands, options, self._translate)
        for tensor, value in zip(tree_leaves(returned), tree_leaves(values), strict=True):
            self._values[id(tensor)] = value, tensor
        return returned
