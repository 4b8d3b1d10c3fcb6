"""Small kernels built with the IR constructors, so that a test needs no trace and no compile."""

from helion_pallas.errors import Location
from helion_pallas.ir.build import (
    apply,
    broadcast_to,
    cast_value,
    create_index_variable,
    make_const,
)
from helion_pallas.ir.direct import find_all_accesses, is_write
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Argument, Launch, LaunchResult, Program
from helion_pallas.ir.nodes import (
    Buffer,
    Dot,
    Iota,
    Kernel,
    Load,
    Loop,
    LoopResult,
    Permute,
    Reduce,
    Store,
    Tile,
    TileIndex,
    Type,
    Var,
)
from helion_pallas.ir.ops import DType

LOCATION = Location(__file__, 1)
SEQUENCE_COUNT = 2
TOKEN_COUNT = 64
HEAD_COUNT = 4
HEAD_DIM = 8


def build_buffer(name, shape=(TOKEN_COUNT, HEAD_COUNT, HEAD_DIM), dtype=DType.FLOAT32):
    return Buffer(Type(dtype, shape), name=name)


Q, K, V, OUT = (build_buffer(name) for name in ("q", "k", "v", "out"))
OFFSETS = build_buffer("offsets", (SEQUENCE_COUNT + 1,), DType.INT32)
SEQUENCE = create_index_variable("b")
HEAD = create_index_variable("h")
Q_TILE = Tile(name="tq")
KV_TILE = Tile(name="tk")
BEGIN = Load(OFFSETS, (SEQUENCE,), name="begin")
END = Load(OFFSETS, (apply("add", SEQUENCE, 1),), name="end")
Q_BLOCK_INDEX = (TileIndex(Q_TILE), HEAD, Iota(HEAD_DIM))


def load_block(buffer, tile, head=HEAD):
    return Load(buffer, (TileIndex(tile), head, Iota(HEAD_DIM)), name=f"{buffer.name}_block")


def view_as_column(vector):
    return Permute(vector, (0, None))


def view_as_row(vector):
    return Permute(vector, (None, 0))


def build_loop(index, begin, end, *effects):
    return Loop(
        index, cast_value(begin, DType.INT32), cast_value(end, DType.INT32), effects=effects
    )


def build_kernel(*effects):
    return Kernel("example", effects, LOCATION)


def build_tile_kernel(*effects):
    """Build a kernel that runs `effects` for each `Q_TILE` of `TOKEN_COUNT` rows."""
    return build_kernel(build_loop(Q_TILE, 0, TOKEN_COUNT, *effects))


def build_nest(value, index=Q_BLOCK_INDEX):
    """Build a canonical nest over sequences, query tiles and heads: `out[index] = value`."""
    head_loop = build_loop(HEAD, 0, HEAD_COUNT, Store(OUT, index, value))
    tile_loop = build_loop(Q_TILE, BEGIN, END, head_loop)
    return build_kernel(build_loop(SEQUENCE, 0, SEQUENCE_COUNT, tile_loop))


def build_state(name, *feature_sizes):
    """Build a float32 loop-carried variable with one row for each row of `Q_TILE`."""
    return Var(Type(DType.FLOAT32, (Q_TILE, *feature_sizes)), name=name)


def build_inner_loop(updates, tile=KV_TILE):
    """Build a loop of `tile` over the sequence, and return its results.

    `updates` maps each loop-carried variable to its initial number and its yielded value.
    """
    initial_values = []
    yielded_values = []
    for variable, (number, yielded_value) in updates.items():
        initial_values.append(broadcast_to(make_const(number, variable.dtype), variable.shape))
        yielded_values.append(yielded_value)
    loop = Loop(tile, BEGIN, END, tuple(updates), tuple(initial_values), tuple(yielded_values))
    return [LoopResult(loop, index, name=f"{x.name}_final") for index, x in enumerate(updates)]


def build_scores(queries=None, keys=None):
    queries = queries or load_block(Q, Q_TILE)
    keys = keys or load_block(K, KV_TILE)
    return Dot(queries, Permute(keys, (1, 0)), name="scores")


def build_causal_mask():
    query_indices = view_as_column(TileIndex(Q_TILE))
    key_indices = view_as_row(TileIndex(KV_TILE))
    return apply("greater_equal", query_indices, key_indices).replace(name="causal")


def build_attention(weights, values=None):
    """Build a nest that stores the sum of `weights @ values` over the KV tiles."""
    acc = build_state("acc", HEAD_DIM)
    product = Dot(weights, values or load_block(V, KV_TILE))
    (result,) = build_inner_loop({acc: (0.0, apply("add", acc, product))})
    return build_nest(result)


def build_online_softmax(initial_sum=0.0):
    """Build a nest with a running maximum and a sum of `exp2((scores - maximum) * 1.5)`."""

    def build_shifted_exponential(value, shift):
        return apply("exp2", apply("multiply", apply("subtract", value, shift), 1.5))

    scores = build_scores()
    row_max = build_state("row_max")
    row_sum = build_state("row_sum")
    new_max = apply("maximum", row_max, Reduce("max", scores, 1)).replace(name="new_max")
    alpha = build_shifted_exponential(row_max, new_max).replace(name="alpha")
    weights = build_shifted_exponential(scores, view_as_column(new_max)).replace(name="weights")
    new_sum = apply("add", apply("multiply", row_sum, alpha), Reduce("sum", weights, 1))
    _, result = build_inner_loop({row_max: (-1e30, new_max), row_sum: (initial_sum, new_sum)})
    return build_nest(broadcast_to(view_as_column(result), (Q_TILE, HEAD_DIM)))


def build_program(kernel, operands=None):
    """Build a program that launches `kernel` and returns the buffers that it writes.

    `operands` maps buffers to host values. Every other buffer gets an argument of its own.
    """
    accesses = find_all_accesses(kernel.effects)
    buffers = tuple(dict.fromkeys(access.buffer for access in accesses))
    values = {buffer: Argument(buffer.type, name=f"{buffer.name}_arg") for buffer in buffers}
    values |= operands or {}
    launch = Launch(kernel, buffers, tuple(values.values()))
    results = tuple(LaunchResult(launch, access.buffer) for access in accesses if is_write(access))
    arguments = tuple(find_nodes(Argument, results))
    return Program("example", arguments, results, returns_tuple=True, location=LOCATION, updated={})
