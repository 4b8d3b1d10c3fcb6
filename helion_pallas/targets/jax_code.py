"""Emit IR values as lines of JAX. A target subclasses `JaxBlock` to lower memory accesses."""

import math
from collections.abc import Sequence

from helion_pallas.ir.host import Concat, CumSum, Reshape, Slice, Uninitialized, strip_reshapes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Dot,
    Elementwise,
    Iota,
    Loop,
    Node,
    Permute,
    Reduce,
    Shape,
    Tile,
    Type,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import (
    ATOM,
    INFIX,
    PREFIX,
    Block,
    Code,
    build_method_call,
    format_function,
    format_targets,
    format_tuple,
)

_LAX_FUNCTIONS = {"rsqrt": "lax.rsqrt", "erf": "lax.erf", "sigmoid": "lax.logistic"}


class JaxBlock(Block):
    unrolled_trips = 0
    """An `hl.grid` loop of at most this many trips is unrolled."""

    def lower_node(self, node: Node) -> Code:
        match node:
            # The index of a loop with one iteration is a Python int, and `~True` would be -2.
            case Elementwise("invert", args) if node.type == Type(DType.BOOL):
                return Code("{} ^ True", args, INFIX["bitwise_xor"][1], [ATOM])
            case Elementwise("negative" | "invert" as op, args):
                return Code("-{}" if op == "negative" else "~{}", args, PREFIX, [ATOM])
            case Elementwise(op, args) if op not in INFIX:
                return Code(f"{get_jax_function(op)}({', '.join('{}' for _ in args)})", args)
            case Cast(Const() as value, to):
                return Code(f"{format_dtype(to)}({{}})", [value])
            case Cast(value, to):
                return build_method_call(value, f".astype({format_dtype(to)})")
            case Bitcast(value, to):
                return Code(f"bitcast_from_bytes({{}}, {format_dtype(to)})", [value])
            case Broadcast(value, dims) if not value.shape:
                return Code(
                    f"jnp.full({self.format_shape(dims)}, {{}}, {format_dtype(node.dtype)})",
                    [value],
                )
            case Broadcast(value, dims):
                return Code(f"jnp.broadcast_to({{}}, {self.format_shape(dims)})", [value])
            case Uninitialized():
                return Code(
                    f"jnp.zeros({self.format_shape(node.shape)}, {format_dtype(node.dtype)})"
                )
            case Iota():
                return Code(f"lax.iota(jnp.int32, {node.size})")
            case Permute(Iota(), axes) if 0 in axes:
                return Code(f"lax.broadcasted_iota(jnp.int32, {node.shape}, {axes.index(0)})")
            case Permute(value, axes):
                return build_method_call(value, _format_view_suffix(len(value.shape), axes))
            case Reduce(op, value, axis):
                return Code(f"jnp.{op}({{}}, axis={axis})", [value])
            case Dot(lhs, rhs):
                return Code("matmul({}, {})", [lhs, rhs])
            case Reshape(value, dims):
                return Code(f"jnp.reshape({{}}, {dims})", [strip_reshapes(value)])
            case Concat(parts, axis):
                return Code(f"jnp.concatenate([{', '.join('{}' for _ in parts)}], {axis})", parts)
            case CumSum(value, axis):
                return Code(f"jnp.cumsum({{}}, {axis})", [value])
            case Slice(value, axis, span):
                bounds = f"{span.start}:{span.stop}" + (f":{span.step}" if span.step != 1 else "")
                return build_method_call(value, f"[{':, ' * axis}{bounds}]")
        return super().lower_node(node)

    def format_literal(self, value: bool | int | float) -> str:
        return format_jax_literal(value)

    def format_shape(self, dims: Shape) -> str:
        return format_tuple(
            f"{self.get_text(d)}.height" if isinstance(d, Tile) else str(d) for d in dims
        )

    def _emit_loop(self, loop: Loop) -> None:
        """Emit an `hl.grid` loop that has loop-carried values and no effects."""
        function = self.names.create_name(f"{loop.index.name}_step")
        value_names: dict[Node, str] = {
            v: self.names.create_name(v.name) for v in (loop.index, *loop.iter_args)
        }
        index, *iter_args = value_names.values()
        state = self.names.create_name("carried")
        body = self.create_nested_block(value_names)
        body.add_statement(f"{format_targets(iter_args)} = {state}", None)
        body.add_statement(f"return {format_targets(body.emit_values(loop.yields))}", None)
        self.add_statement(
            "\n".join(format_function(function, [index, state], body.lines)), loop.location
        )
        begin, end, *init_args = (self.get_text(x) for x in (loop.begin, loop.end, *loop.init_args))
        is_short = 0 < len(get_static_range(loop) or ()) <= self.unrolled_trips
        options = ", unroll=True" if is_short else ""
        call = f"lax.fori_loop({begin}, {end}, {function}, {format_tuple(init_args)}{options})"
        self.add_statement(f"{format_targets(iter_args)} = {call}", loop.location)
        self._texts |= {node: (value_names[node], ATOM) for node in loop.iter_args} | {
            loop: ("", ATOM)
        }


def get_jax_function(op: str) -> str:
    return _LAX_FUNCTIONS.get(op, f"jnp.{op}")


def match_transpose(value: Value) -> Value | None:
    """Return `x` if `value` is `x` with its last two axes swapped, which a matmul can fuse."""
    *batch, rows, columns = range(len(value.shape))
    if isinstance(value, Permute) and len(value.value.shape) == len(value.shape):
        return value.value if value.axes == (*batch, columns, rows) else None
    return None


def _format_view_suffix(rank: int, axes: Sequence[int | None]) -> str:
    kept = [axis for axis in axes if axis is not None]
    order = tuple(sorted(kept).index(axis) for axis in kept)
    suffix = ""
    if len(kept) < rank:
        suffix += f".squeeze({tuple(axis for axis in range(rank) if axis not in kept)})"
    if kept != sorted(kept):
        suffix += ".T" if len(order) == 2 else f".transpose{order}"
    if None in axes:
        suffix += f"[{', '.join('None' if axis is None else ':' for axis in axes)}]"
    return suffix


def format_jax_literal(value: bool | int | float) -> str:
    return (
        repr(value)
        if math.isfinite(value)
        else repr(value).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
    )


def format_dtype(dtype: DType) -> str:
    return f"jnp.{dtype.value}"
