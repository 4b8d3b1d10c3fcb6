"""Translate Helion's symbolic integers, floats and booleans to IR."""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from helion._compiler import variable_origin as origins

from helion_pallas.frontend.aten import Unsupported
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.direct import TileSize
from helion_pallas.ir.indices import evaluate_scalar
from helion_pallas.ir.nodes import Tile, TileBound, Value
from helion_pallas.ir.ops import DType

SYMBOLIC_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# The keys are class names, since torch defines many SymPy functions in a private module.
_FUNCTIONS = {
    "Add": "add",
    "Mul": "multiply",
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "IntTrueDiv": "divide",
    "FloatTrueDiv": "divide",
    "FloatPow": "power",
    "Min": "minimum",
    "Max": "maximum",
    "Abs": "abs",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "Equality": "equal",
    "Unequality": "not_equal",
    "StrictLessThan": "less",
    "LessThan": "less_equal",
    "StrictGreaterThan": "greater",
    "GreaterThan": "greater_equal",
    "And": "bitwise_and",
    "Or": "bitwise_or",
    "Not": "invert",
    "BitwiseFn_bitwise_and": "bitwise_and",
    "BitwiseFn_bitwise_or": "bitwise_or",
    "BitwiseFn_bitwise_xor": "bitwise_xor",
}
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.USub: "negative",
}


class Symbols:
    """Resolves each symbol by the origin that Helion records for it, not by its name."""

    def __init__(
        self,
        bound_kernel: Any,
        namespace: dict[str, Any],
        convert_host_scalar: Callable[[Any], Operand],
    ) -> None:
        """Create the symbol table for Helion's `bound_kernel`.

        `namespace` has the local variables of the host code. `convert_host_scalar` converts one of
        its scalars to an operand of device code.
        """
        host_function = bound_kernel.host_function
        tunables = bound_kernel.env.config_spec.user_defined_tunables
        self.loop_indices: dict[int | sympy.Expr, Tile | Value] = {}
        """The index of each enclosing loop, by block id. A merged tile's key is its size."""
        self.bounds: dict[Tile, tuple[Value, Value]] = {}
        self.registered_sizes: dict[int, int] = {}
        self.forced_unit_tiles: set[Tile] = set()
        """The tiles whose size was forced to 1, although the kernel requests a larger size."""
        self._origins = host_function.expr_to_origin
        self._convert_host_scalar = convert_host_scalar
        self._tunable_values = {
            symbolic._sympy_(): tunables[name].default()
            for (name, _), symbolic in bound_kernel.env.tunable_values.items()
        }
        self._reduction_sizes = {
            x.block_id: x.size for x in bound_kernel.env.block_sizes if x.reduction
        }
        self._namespace = {
            **{item.alias: item.value for item in host_function.global_imports.values()},
            "_source_module": sys.modules.get(host_function.fn.__module__),
            **namespace,
        }

    def get_host_value(self, path: str) -> Any:
        """Evaluate `path`, Helion's expression for a host object, such as `args[0]`."""
        return eval(path, self._namespace)

    def is_grid(self, block_id: int) -> bool:
        """Return whether loop `block_id` is over `hl.grid`, with a scalar index, not `hl.tile`."""
        return origins.GridOrigin(block_id) in (entry.origin for entry in self._origins.values())

    def get_block_ids(self, expr: sympy.Basic) -> set[int]:
        """Return the ids of the tiles whose sizes occur in `expr`."""
        symbol_origins = map(self._get_origin, expr.free_symbols)
        block_ids = {x.block_id for x in symbol_origins if isinstance(x, origins.BlockSizeOrigin)}
        return block_ids - self._reduction_sizes.keys()

    def get_symbolic_shape(self, tensor: torch.Tensor) -> list[sympy.Expr]:
        """Return the shape, with each of Helion's reduction dimensions replaced by its size."""
        shape = []
        for size in map(sympy.sympify, tensor.shape):
            block_id = getattr(self._get_origin(size), "block_id", -1)
            shape.append(sympy.sympify(self._reduction_sizes.get(block_id, size)))
        return shape

    def resolve_symbolic(self, symbolic: Any) -> Operand | Tile:
        """Return `resolve_expression` of a `torch.SymInt`, `SymFloat` or `SymBool`."""
        return self.resolve_expression(symbolic._sympy_())

    def resolve_expression(self, expr: sympy.Basic) -> Operand | Tile:
        """Return the `Tile` whose size is `expr`, or else a Python number or a scalar `Value`."""
        origin = self._get_origin(expr)
        key = origin.block_id if isinstance(origin, origins.BlockSizeOrigin) else expr
        if not expr.is_number and isinstance(tile := self.loop_indices.get(key), Tile):
            return tile
        value = self._translate_scalar(expr)
        constant = evaluate_scalar(value, {}) if isinstance(value, Value) else None
        return value if constant is None else constant.item()

    def get_tile_size(self, tile: Tile) -> Operand:
        """Return the block size of `tile`: an integer if it is fixed, else a `TileSize`."""
        self._check_requested_size(tile)
        return tile.fixed_size or TileSize(tile)

    def _check_requested_size(self, tile: Tile) -> None:
        if tile in self.forced_unit_tiles:
            raise Unsupported(
                f"`{tile.name}` is the parent of an `hl.jagged_tile`, so its size is forced to 1, "
                "and its size and bounds differ from those that `block_size` gives.",
                "Use `tile.index`, or leave out `block_size`.",
            )

    def _resolve_tile_attribute(self, tile: Tile, origin: Any) -> Operand:
        """Return the attribute of `tile` that `origin` denotes, such as `tile.begin`."""
        self._check_requested_size(tile)
        match origin:
            case origins.TileBeginOrigin():
                return TileBound(tile, "begin")
            case origins.TileEndOrigin():
                return TileBound(tile, "end")
            case origins.TileExtentOrigin():
                return build.get_extent(tile)
            case origins.TileIdOrigin():
                return apply("floor_divide", TileBound(tile, "begin"), self.get_tile_size(tile))
            case origins.TileCountOrigin():
                begin, end = self.bounds[tile]
                return build.ceil_divide(apply("subtract", end, begin), self.get_tile_size(tile))
        return self.get_tile_size(tile)

    def _get_origin(self, expr: sympy.Basic) -> Any:
        return self._origins[expr].origin if expr in self._origins else None

    def _translate_scalar(self, expr: sympy.Basic) -> Operand:
        if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
            return bool(expr)
        if isinstance(expr, sympy.Number):
            return int(expr) if expr.is_Integer else float(expr)
        if expr in self._tunable_values:
            return self._tunable_values[expr]
        if isinstance(expr, sympy.Symbol):
            return self._resolve_symbol(self._get_origin(expr))
        if isinstance(expr, sympy.Piecewise):
            return self._build_piecewise(expr)
        function = type(expr).__name__
        args = [self._translate_scalar(arg) for arg in expr.args]
        if function in ("Add", "Mul"):  # Put constants last, since SymPy writes `1 + b`.
            args.sort(key=lambda arg: isinstance(arg, int | float))
        match function, args:
            case "ToFloat", [operand]:
                return build.cast_value(operand, DType.FLOAT32)
            case "PowByNatural", [2, exponent]:
                return apply("left_shift", 1, _widen_integer(exponent))
            case "Pow", [base, int(exponent)] if exponent > 0:
                function, args = "Mul", [base] * exponent
        if function not in _FUNCTIONS:
            raise Unsupported(
                f"`{function}` on a Python number is not supported in a device loop.",
                "Compute the number in host code, before the loop.",
            )
        if function == "Mul":
            args = [*map(_widen_integer, args)]
        operation = functools.partial(apply, _FUNCTIONS[function])
        return functools.reduce(operation, args) if len(args) > 1 else operation(*args)

    def _build_piecewise(self, expr: sympy.Piecewise) -> Operand:
        *cases, (default, _) = (map(self._translate_scalar, pair.args) for pair in expr.args)
        for value, condition in reversed(cases):
            default = apply("where", condition, value, default)
        return default

    def _resolve_symbol(self, origin: Any) -> Operand:
        """Return the value of the symbol that has `origin`."""
        if isinstance(origin, bool | int | float):
            return origin
        if isinstance(origin, origins.ScalarArithmeticOrigin):
            operands = [self._resolve_symbol(operand) for operand in origin.operands]
            return operands[0] if origin.op is ast.UAdd else apply(_OPERATORS[origin.op], *operands)
        block_id = getattr(origin, "block_id", -1)
        index = self.loop_indices.get(block_id)
        if isinstance(index, Tile):
            return self._resolve_tile_attribute(index, origin)
        if index and type(origin) is origins.GridOrigin:
            return index
        if type(origin) is origins.BlockSizeOrigin and block_id in self.registered_sizes:
            return self.registered_sizes[block_id]
        if block_id in self._reduction_sizes:
            return self._translate_scalar(sympy.sympify(self._reduction_sizes[block_id]))
        if origin is None or hasattr(origin, "block_id") or not origin.is_host():
            raise Unsupported(
                "This number has no value here: it belongs to a loop that has ended, or is read "
                "from a tensor.",
                "Keep it in a tensor of no dimensions, such as `hl.zeros([], dtype=torch.int32)`.",
            )
        return self._convert_host_scalar(self.get_host_value(origin.host_str()))


def _widen_integer(operand: Operand) -> Operand:
    """Return an int32 value as int64, since a product of Python integers does not wrap."""
    is_int32 = isinstance(operand, Value) and operand.dtype is DType.INT32
    return build.cast_value(operand, DType.INT64) if is_int32 else operand
