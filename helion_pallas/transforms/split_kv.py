"""Split a reduction loop over parallel programs, and combine their states in a second launch.

For the KV loop of attention this is Flash-Decoding, and for a matmul it is split-K. Each split
starts its sums from zero, and the second launch adds the kernel's own initial values once.
"""

import dataclasses
from collections.abc import Sequence

from helion_pallas.analysis.combiners import Combiner, infer_combiner
from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Gather, Scatter, expand_to_rank
from helion_pallas.ir.graph import find_nodes, replace_effects, substitute_nodes
from helion_pallas.ir.host import Launch, LaunchResult, Uninitialized
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nest import get_tile
from helion_pallas.ir.nodes import (
    Buffer,
    Effect,
    Iota,
    Load,
    Loop,
    LoopResult,
    Store,
    Tile,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.transforms.fission_inner_loops import build_scratch_load
from helion_pallas.transforms.simplify import simplify

# The length of a split is a multiple of this, so that only the last split has a partial tile.
_SPLIT_ALIGNMENT = 256
_FLOAT32_MIN = -3.4028234663852886e38


def split_kv(launch: Launch, loop: Loop, outer_loops: Sequence[Loop], num_splits: int) -> Launch:
    """Return the launch that combines the states of `num_splits` splits of the tile loop `loop`.

    `outer_loops` are the outermost loops of `launch`. They are parallel, and bind the variables of
    `loop`. Returns `launch` itself if the state has no combiner or no layout in scratch arrays.
    """
    combiner = None if loop.effects else infer_combiner(loop)
    if combiner is None or _SPLIT_ALIGNMENT % (get_tile(loop).fixed_size or 1):
        return launch
    split_index = build.create_index_variable("split")
    split_loop = build.build_loop(split_index, num_splits, location=loop.location)
    states = _build_partial_states(loop, combiner, split_index, num_splits)
    scratch_loads: dict[Var, Load | Gather] = {}
    effects: list[Effect] = []
    for variable in (*combiner.running_maxima, *combiner.sums):
        if load := _build_row_load(launch, variable, outer_loops, (split_index, num_splits)):
            scratch_loads[variable] = load
            effects.append(Store(load.buffer, load.index, states[variable]))
        elif gather := _build_dense_load(variable, [*outer_loops, split_loop]):
            scratch_loads[variable] = gather
            effects.append(Scatter(gather.buffer, gather.index, None, states[variable]))
        else:
            return launch

    producer_loops = outer_loops[0], split_loop, *outer_loops[1:]
    for outer_loop in reversed(producer_loops):
        effects = [outer_loop.replace(effects=tuple(effects))]
    kernel = dataclasses.replace(
        launch.kernel, effects=tuple(effects), grid_rank=len(producer_loops)
    )
    scratch = [load.buffer for load in scratch_loads.values()]
    producer = launch.replace(
        kernel=simplify(kernel),
        buffers=(*launch.buffers, *scratch),
        inputs=(*launch.inputs, *(Uninitialized(buffer.type) for buffer in scratch)),
    )

    combined_state = combiner.combine_states(scratch_loads)
    combine_loop = split_loop.replace(
        iter_args=loop.iter_args,
        init_args=loop.init_args,
        yields=tuple(combined_state.get(variable, variable) for variable in loop.iter_args),
    )
    results = [x for x in find_nodes(LoopResult, launch.kernel.effects) if x.loop is loop]
    replacements = {result: result.replace(loop=combine_loop) for result in results}
    kernel = replace_effects(launch.kernel, substitute_nodes(launch.kernel.effects, replacements))
    partial_states = (LaunchResult(producer, buffer) for buffer in scratch)
    return producer.replace(kernel=simplify(kernel), inputs=(*launch.inputs, *partial_states))


def _build_row_load(
    launch: Launch, variable: Var, loops: Sequence[Loop], split_axis: tuple[Value, int]
) -> Load | None:
    """Return a load of `variable` from scratch with a row for each output row, or None.

    It is None unless `loops` are those of a canonical nest.
    """
    if type(launch) is not Launch:
        return None
    sequence_loop, outer, head_loop = loops
    return build_scratch_load(variable, sequence_loop, outer, head_loop, split_axis)


def _build_dense_load(variable: Var, loops: Sequence[Loop]) -> Gather | None:
    """Load `variable` from scratch with an axis for each of `loops`, if their ranges are static."""
    dims = variable.shape
    indices, sizes = [], []
    for loop in loops:
        span, index = get_static_range(loop), loop.index
        if not span or (isinstance(index, Tile) and dims.count(index) != 1):
            return None
        if isinstance(index, Tile):
            position = expand_to_rank(TileIndex(index), dims.index(index), len(dims))
        else:
            position = index
        indices.append(apply("subtract", position, span.start))
        sizes.append(len(span))
    for axis, size in enumerate(dims):
        if isinstance(size, int):
            indices.append(expand_to_rank(Iota(size), axis, len(dims)))
            sizes.append(size)
    buffer = Buffer(Type(variable.dtype, tuple(sizes)), name=f"{variable.name}_partial")
    return Gather(buffer, tuple(indices), None, dims, name=variable.name)


def _build_partial_states(
    loop: Loop, combiner: Combiner, split_index: Value, num_splits: int
) -> dict[Var, Value]:
    """Return the state of `loop` after only split `split_index`, with sums starting from zero."""
    last_row = apply("subtract", apply("subtract", loop.end, loop.begin), 1)
    block_count = apply("add", apply("floor_divide", last_row, num_splits * _SPLIT_ALIGNMENT), 1)
    split_length = apply("multiply", block_count, _SPLIT_ALIGNMENT)
    begin = apply("add", loop.begin, apply("multiply", split_length, split_index))
    end = apply("minimum", loop.end, apply("add", begin, split_length))

    initial_values = dict(zip(loop.iter_args, loop.init_args, strict=True))
    for variable in combiner.sums:
        zero = build.make_const(0, variable.dtype)
        initial_values[variable] = build.broadcast_to(zero, variable.shape)
    # A split may start with a fully masked row, whose maximum must be finite: -inf - -inf is NaN.
    shifts = {scale.maximum for scale in combiner.sums.values() if scale}
    maxima = [x for x, new_maximum in combiner.running_maxima.items() if new_maximum in shifts]
    for variable in maxima:
        initial_values[variable] = apply("maximum", initial_values[variable], _FLOAT32_MIN)

    split_loop = loop.replace(begin=begin, end=end, init_args=tuple(initial_values.values()))
    states: dict[Var, Value] = {x: LoopResult(split_loop, i) for i, x in enumerate(loop.iter_args)}
    for variable in maxima:
        is_unchanged = apply("equal", states[variable], _FLOAT32_MIN)
        initial_value = loop.init_args[loop.iter_args.index(variable)]
        states[variable] = apply("where", is_unchanged, initial_value, states[variable])
    return states
