"""Generate a small kernel, its arguments and a config from a seed.

All values are small integers, so arithmetic is exact in any order and results must be bitwise
equal. A reduction over a tile only feeds a loop-carried value or an atomic, so no result depends on
block sizes. Each kernel samples a few constructs, so that rare ones occur together.
"""

import contextlib
import random
from typing import NamedTuple

import torch

import helion_pallas as hp
from tests.conformance.random_arrays import (
    MAX_MAGNITUDE,
    IndexSpace,
    KernelTooLargeError,
    compute_valid_mask,
)
from tests.conformance.random_loops import MAX_EXACT_VALUE, LoopBuilder, Value

MAX_LINE_COUNT = 32
ATTENTION_RULES = (
    "unary",
    "binary",
    "select",
    "reduction",
    "matmul",
    "reduction_loop",
    "reduction_loop",
    "branch",
)
OTHER_RULES = ("scan", "while_loop", "argmax_loop")
ACCESSES = ("gather", "extra_mask", "atomic", "cumsum_loop", "guard", "flat", "update")
UNARY = (
    "-{}",
    "{}.abs()",
    "torch.relu({})",
    "{}.clamp(-2, 3)",
    "({} * 0.5).floor()",
    "({}.to(torch.int32) // 3).float()",
    "{}.to(torch.bfloat16).float()",
)
REDUCTIONS = (
    "{}.sum({})",
    "{}.amax({})",
    "{}.amin({})",
    "torch.argmax({}, {}).float()",
    "torch.argmin({}, {}).float()",
    "({} > 2).any({}).float()",
    "({} > -4).all({}).float()",
    "torch.where({} > 0, 1.0, -1.0).prod({})",
)
TOP_LEVEL = (
    *[("sequences",), ("sequences", "heads")] * 2,
    ("sequence tiles",),
    ("static",),
    ("static", "static"),
)


class RandomKernel(NamedTuple):
    source: str
    """A module that defines `kernel`."""
    arguments: dict[str, torch.Tensor | float]
    config: hp.Config


def generate_kernel(seed):
    rng = random.Random(seed)
    while True:
        with contextlib.suppress(KernelTooLargeError):
            # One seed in three uses attention's loop nest, which has a pipelined schedule.
            return _build_kernel(rng, is_attention_nest=seed % 3 == 0)


def _build_kernel(rng, is_attention_nest):
    # The batched schedulers reject bfloat16 blocks of 8 rows.
    config = _generate_config(rng, min_block_size=16 if is_attention_nest else 8)
    writer = _KernelWriter(rng, is_attention_nest, max_length=45 if config.block_sizes else 150)
    for number in range(rng.choice([1, 1, 1, 2])):
        if number:
            writer.emit_line("hl.barrier()")
        writer.emit_top_level_loop()
    if len(writer.lines) > MAX_LINE_COUNT:
        raise KernelTooLargeError
    arrays = writer.arrays
    tensors = (name for name, x in arrays.arguments.items() if isinstance(x, torch.Tensor))
    first = next(tensors, None) or arrays.choose_input((writer.choose_static_axis().space,)).name
    lines = [
        "import helion\nimport helion.language as hl\nimport torch\n\n\n@helion.kernel",
        f"def kernel({', '.join(arrays.arguments)}):",
        f"    device = {first}.device",
        *(f"    {name} = {text}" for name, text in arrays.allocations.items()),
        *writer.lines,
        f"    return {', '.join(arrays.allocations)},\n",
    ]
    return RandomKernel("\n".join(lines), arrays.arguments, config)


def _generate_config(rng, min_block_size):
    if rng.random() < 0.2:
        return hp.Config()
    blocks = tuple(rng.choice([min_block_size, 16, 16, 32]) for _ in range(2))
    return hp.Config(
        block_sizes=blocks,
        fetch_sizes=rng.choice([None, blocks, (2 * blocks[0], blocks[1])]),
        resident_rows=rng.choice([None, 32]),
        transpose=rng.choice([None, False, True]),
        scheduler=rng.choice([None, None, None, "batched", "stacked"]),
        lanes=2,
    )


class _KernelWriter(LoopBuilder):
    """Emits the body of a random kernel.

    Each rule is a method `_emit_<rule>(dims, depth)`. It emits a value with exactly the dimensions
    `dims` and returns it, or returns None if it does not apply. `depth` limits the recursion.
    """

    def __init__(self, rng, is_attention_nest, max_length):
        super().__init__(rng, is_attention_nest, max_length)
        rules = ATTENTION_RULES if is_attention_nest else ATTENTION_RULES + OTHER_RULES
        self._rules = ["binary", "reduction_loop", *rng.sample(rules, 4)]
        self._accesses = () if is_attention_nest else rng.sample(ACCESSES, 3)

    def _should_use(self, access):
        return access in self._accesses and self.rng.random() < 0.5

    def emit_top_level_loop(self):
        with self.open_loop(
            *self.rng.choice(TOP_LEVEL[1:2] if self.is_attention_nest else TOP_LEVEL)
        ):
            self._emit_statements(depth=3)
        self.arrays.end_loop()

    def _emit_statements(self, depth):
        rng, kinds = self.rng, self.get_loop_kinds()
        tiles = sum(x.is_tile for x in self.open_loops)
        if kinds and rng.random() < (
            not tiles if self.is_attention_nest else 0.35 if tiles else 0.75
        ):
            if self._should_use("cumsum_loop") and (kind := self._choose_tile_kind()):
                self._emit_cumsum_loop(kind, depth - 1)
            else:
                with self.open_loop(rng.choice(kinds)):
                    self._emit_statements(depth)
        elif self._should_use("guard"):
            with self.open_block(f"if {self._generate_condition()}:"):
                self._emit_statements(depth - 1)
        elif self._should_use("atomic"):
            self._emit_atomic(depth)
        else:
            self._emit_store(
                self.generate_value(self._maybe_append_static_axis(self._get_open_dims()), depth)
            )
        if rng.random() < 0.25 and depth > 1 and (tiles or not self.is_attention_nest):
            self._emit_statements(depth - 1)

    # Dimensions

    def _get_open_dims(self):
        return tuple(x for x in self.open_loops if x.is_tile)

    def _maybe_append_static_axis(self, dims):
        if len(dims) < 3 and self.rng.random() < 0.7:
            return (*dims, self.choose_static_axis())
        return dims

    def _sample_dims(self, dims):
        """Return a random subset of `dims` that has the parent of each `jagged_tile` in it."""
        selected = {dim for x in dims if self.rng.random() < 0.6 for dim in x.dims}
        return tuple(x for x in dims if x in selected)

    def _choose_tile_kind(self):
        kinds = [x for x in self.get_loop_kinds() if x in ("jagged", "static")]
        return self.rng.choice(kinds) if kinds else None

    def _insert_axis(self, dims, axis):
        axis_index = self.rng.randint(min(len(dims), 1), len(dims))
        return (*dims[:axis_index], axis, *dims[axis_index:]), axis_index

    # Accesses

    def _order_axes(self, axes):
        """Return `axes` in the order of an access, without the parents of jagged axes."""
        axes = [x for x in axes if all(x is not other.parent for other in axes)]
        if self.is_attention_nest:
            axes.sort(key=lambda x: (not x.is_tile, bool(x.size)))
        elif self.rng.random() < 0.3:
            self.rng.shuffle(axes)
        return axes

    def _build_indices(self, axes, **options):
        """Return the indices and spaces of an access, which may gather a tile through a table.

        The third result is the validity mask of the gathered rows, or None.
        """
        indices, spaces, gathered = [x.index for x in axes], [x.space for x in axes], None
        tiles = [x for x in axes if x.is_tile]
        if tiles and all(len(x.dims) < 2 for x in axes) and self._should_use("gather"):
            axis_index = axes.index(tile := self.rng.choice(tiles))
            table, spaces[axis_index] = self.arrays.add_index_table(tile.space, **options)
            indices[axis_index] = self.emit_assignment("rows", f"{table}[{tile.index}]")
            gathered = Value(f"({indices[axis_index]} >= 0)", (tile,), 1)
        return indices, tuple(spaces), gathered

    def _emit_load(self, dims):
        scalars = [x for x in self.open_loops if not x.size]
        if self.is_attention_nest:
            if [x.is_tile for x in dims] not in ([], [True], [True, False]):
                return None
        else:
            scalars = [x for x in scalars if self.rng.random() < 0.5][: 4 - len(dims)]
        axes = self._order_axes([*scalars, *dims])
        axes = [self.choose_head_grouping(x) for x in axes]
        if not axes:
            return None
        shape = tuple(d for x in axes for d in x.dims)
        is_masked = dims and self._should_use("extra_mask")
        indices, spaces, gather_mask = self._build_indices(axes, has_gaps=is_masked)
        if (
            shape
            and not gather_mask
            and all(x.valid_mask.ndim == 1 for x in spaces)
            and self._should_use("flat")
        ):
            indices = [self.emit_assignment("elements", _format_flat_index(axes, shape))]
            spaces = (IndexSpace(compute_valid_mask(spaces).flatten()),)
        array = self.arrays.choose_input(spaces)
        text = f"{array.name}[{', '.join(indices)}]"
        if is_masked:
            mask = gather_mask.align_to(shape) if gather_mask else self._generate_mask(shape, 0)
            text = f"hl.load({array.name}, {_format_index_list(indices)}, extra_mask={mask})"
        loaded = self.bind_value(text + ".float()" * (array.dtype != "float32"), shape, array.bound)
        return Value(loaded.align_to(dims), dims, loaded.bound)

    def _emit_store(self, value):
        """Store `value`. The index uses every open loop, so no element is written twice."""
        axes = self._order_axes([*self.open_loops, *(x for x in value.dims if not x.is_tile)])
        shape = tuple(dim for x in axes for dim in x.dims)
        indices, spaces, _ = self._build_indices(axes)
        array = self.arrays.add_output(spaces)
        destination = f"{array.name}[{', '.join(indices)}]"
        text = value.align_to(shape) + f".to(torch.{array.dtype})" * (array.dtype != "float32")
        if shape and self._should_use("extra_mask"):
            mask = self._generate_mask(shape, 0)
            self.emit_line(
                f"hl.store({array.name}, {_format_index_list(indices)}, {text}, extra_mask={mask})"
            )
        else:
            self.emit_line(f"{destination} = {text}")
        if self._should_use("update"):
            self.emit_line(f"{destination} = {destination} + 1")

    def _emit_atomic(self, depth):
        selected = [x for x in self.open_loops if self.rng.random() < 0.5]
        axes = self._order_axes(
            self._maybe_append_static_axis(tuple(selected)) or [self.choose_static_axis()]
        )
        shape = tuple(dim for x in axes for dim in x.dims)
        summed = tuple(x for x in self._get_open_dims() if x not in shape)
        op, reduction = self.rng.choice([("add", "sum")] * 2 + [("max", "amax"), ("min", "amin")])
        text = self.generate_value((*shape, *summed), depth - 1).text + f".{reduction}(-1)" * len(
            summed
        )
        indices, spaces, _ = self._build_indices(axes, has_duplicates=True)
        array = self.arrays.add_output(spaces, is_summed=True)
        text += f".to(torch.{array.dtype})"
        self.emit_line(f"hl.atomic_{op}({array.name}, {_format_index_list(indices)}, {text})")

    # Masks and conditions

    def _get_positions(self, axis):
        return Value(axis.positions, (axis,) if axis.size else (), self.max_length + 4)

    def _generate_mask(self, dims, depth):
        """Return the code of a boolean mask that broadcasts to the nonempty `dims`."""
        rng = self.rng
        if rng.random() < 0.25:
            other = self._generate_mask(dims, depth - 1)
            return f"({self._generate_mask(dims, 0)} {rng.choice(['&', '|', '& ~'])} {other})"
        if depth > 0 and rng.random() < 0.4:
            operand = self.generate_value(self._sample_dims(dims) or dims, depth - 1)
            return f"({operand.align_to(dims)} > 0)"
        mask_axes = rng.sample(dims, min(len(dims), 2))
        distance = " - ".join(self._get_positions(x).align_to(dims) for x in mask_axes)
        template = rng.choice(["{} >= 0", "{} < 9", "({}).abs() <= 4", "({}) % 3 == 1", "{} > 17"])
        return f"({template.format(distance)})"

    def _generate_condition(self):
        """Return the code of a scalar condition."""
        grids = [x.positions for x in self.open_loops if not x.size]
        if grids and self.rng.random() < 0.5:
            return self.rng.choice(["{} % 2 == 0", "{} > 0"]).format(self.rng.choice(grids))
        return f"{self._generate_leaf(()).text} > 0"

    # Values

    def generate_value(self, dims, depth):
        for rule in self.rng.sample(self._rules, len(self._rules)) * (depth > 0):
            if value := getattr(self, f"_emit_{rule}")(dims, depth - 1):
                return value
        return self._generate_leaf(dims)

    def _generate_leaf(self, dims):
        rng = self.rng
        candidates = [x for x in self.values_in_scope if set(x.dims) == set(dims)]
        if candidates and rng.random() < 0.4:
            value = rng.choice(candidates)
            return Value(value.align_to(dims), dims, value.bound)
        if (len(dims) != 1 or len(dims[0].dims) > 1 or rng.random() < 0.8) and (
            value := self._emit_load(dims)
        ):
            return value
        if not dims:
            choose_static_axis = self.choose_static_axis()
            array, first = (
                self.arrays.choose_input((choose_static_axis.space,)),
                choose_static_axis.space.valid_mask.int().argmax(),
            )
            return self.bind_value(f"{array.name}[{int(first)}].float()", (), array.bound)
        if len(dims) == 1:
            return self.bind_value(f"{dims[0].positions}.float()", dims, MAX_EXACT_VALUE + 1)
        if len(dims) == 2 and all(x.is_tile for x in dims):
            return self._emit_matmul(dims, 0)
        return self._combine_values(
            self._generate_leaf(dims[:1]), self._generate_leaf(dims[1:]), dims
        )

    def _combine_values(self, a, b, dims):
        template, bound = self.rng.choice(
            [
                ("{} + {}", a.bound + b.bound),
                ("{} - {}", a.bound + b.bound),
                ("{} * {}", a.bound * b.bound),
                ("torch.maximum({}, {})", max(a.bound, b.bound)),
            ]
        )
        return self.bind_value(template.format(a.align_to(dims), b.align_to(dims)), dims, bound)

    def _emit_unary(self, dims, depth):
        x = self.generate_value(dims, depth)
        if self.rng.random() < 0.15:
            return self.bind_value(
                f"{x.text} * {self.arrays.add_scalar_argument()}", dims, x.bound * MAX_MAGNITUDE
            )
        return self.bind_value(self.rng.choice(UNARY).format(x.text), dims, x.bound)

    def _emit_binary(self, dims, depth):
        return self._combine_values(
            self.generate_value(dims, depth),
            self.generate_value(self._sample_dims(dims), depth - 1),
            dims,
        )

    def _emit_select(self, dims, depth):
        if dims:
            x, other = self.generate_value(dims, depth), self.rng.choice(["0.0", "0.0", "-3.0"])
            text = f"torch.where({self._generate_mask(dims, depth)}, {x.text}, {other})"
            return self.bind_value(text, dims, max(x.bound, 3))
        return None

    def _emit_reduction(self, dims, depth):
        if len(dims) > (1 if self.is_attention_nest else 2):
            return None
        extended_dims, axis_index = self._insert_axis(dims, self.choose_static_axis())
        x = self.generate_value(extended_dims, depth)
        template = self.rng.choice(REDUCTIONS[:3] if self.is_attention_nest else REDUCTIONS)
        return self.bind_value(template.format(x.text, axis_index), dims, MAX_EXACT_VALUE + 1)

    def _emit_scan(self, dims, depth):
        if static_indices := [axis_index for axis_index, x in enumerate(dims) if not x.is_tile]:
            operand = self.generate_value(dims, depth)
            text = f"torch.cumsum({operand.text}, {self.rng.choice(static_indices)})"
            return self.bind_value(text, dims, MAX_EXACT_VALUE + 1)
        return None

    def _generate_dot_operands(self, dims, contracted_axis, depth):
        """Return the code of the two operands of a matmul with result dimensions `dims`."""
        lhs = self.generate_value((dims[0], contracted_axis), depth)
        rhs = self.generate_value(
            (dims[1], contracted_axis) if dims[1].is_tile else (contracted_axis, dims[1]), 0
        )
        cast = self.rng.choice(["", ".to(torch.bfloat16)"])
        return f"{lhs.text}{cast}, {rhs.align_to((contracted_axis, dims[1]))}{cast}"

    def _emit_matmul(self, dims, depth):
        if (
            len(dims) == 3
            and _is_matrix(dims[:2])
            and _is_matrix(dims[1:])
            and not self.is_attention_nest
        ):
            contracted_axis = self.choose_static_axis()
            lhs, rhs = (
                self.generate_value((*dims[:2], contracted_axis), depth),
                self.generate_value((dims[0], contracted_axis, dims[2]), 0),
            )
            return self.bind_value(f"torch.bmm({lhs.text}, {rhs.text})", dims, MAX_EXACT_VALUE + 1)
        if not _is_matrix(dims) or (self.is_attention_nest and not dims[1].is_tile):
            return None
        operands = self._generate_dot_operands(dims, self.choose_static_axis(), depth)
        text = f"hl.dot({operands}, out_dtype=torch.float32)"
        return self.bind_value(text, dims, MAX_EXACT_VALUE + 1)

    def _emit_branch(self, dims, depth):
        first, condition = self.generate_value(dims, 0), self._generate_condition()
        name, bound = self.emit_assignment("branch_result", f"-{first.text}"), first.bound
        for header in [f"if {condition}:", "else:"][: self.rng.randint(1, 2)]:
            with self.open_block(header):
                x = self.generate_value(dims, 0 if self.is_attention_nest else depth)
                self.emit_line(f"{name} = {x.text} - {name}")
                bound += x.bound
            depth -= 1
        return self.bind_value(name, dims, bound)

    def _emit_while_loop(self, dims, depth):
        """Emit a `while` loop of up to four iterations."""
        remaining = self.emit_assignment(
            "remaining", f"{self._generate_leaf(()).text}.clamp(-1, 4)"
        )
        name = self.emit_assignment("state", f"-{self.generate_value(dims, 0).text}")
        with self.open_block(f"while {remaining} > 0:"):
            self.emit_line(
                f"{name} = {name} * 2 + {self.generate_value(dims, depth - 1).text} + {remaining}"
            )
            self.emit_line(f"{remaining} = {remaining} - 1")
        return self.bind_value(name, dims, MAX_EXACT_VALUE + 1)

    # Loops that carry values

    def _emit_initial_state(self, prefix, dims, first, dtype="float32"):
        shape = ", ".join(x.size for x in dims)
        return self.emit_assignment(prefix, f"hl.full([{shape}], {first}, dtype=torch.{dtype})")

    def _can_carry(self, dims, kind):
        sequences = self.get_sequence_loop()
        if self.is_attention_nest:
            return kind and dims[:1] == self._get_open_dims()
        return kind and len(dims) < 3 and not (kind == "jagged" and set(sequences.dims) - set(dims))

    def _emit_reduction_loop(self, dims, depth):
        rng = self.rng
        if not self._can_carry(dims, kind := rng.choice(self.get_loop_kinds() or [None])):
            return None
        op, dtype = rng.choice(["sum", "sum", "amax", "amin"]), rng.choice(["float32", "int32"])
        is_product = _is_matrix(dims) and (self.is_attention_nest or rng.random() < 0.5)
        op, dtype = ("sum", "float32") if is_product else (op, dtype)
        name = self._emit_initial_state("acc", dims, {"sum": 0, "amax": -99, "amin": 99}[op], dtype)
        with self.open_loop(kind) as axis:
            if is_product and axis.dims == (axis,):
                self.emit_line(
                    f"{name} = hl.dot({self._generate_dot_operands(dims, axis, depth)}, acc={name})"
                )
            else:
                extended_dims, axis_index = (
                    self._insert_axis(dims, axis) if axis.size else (dims, None)
                )
                x = self.generate_value(extended_dims, depth)
                # All values get one sign, so that unmasked zero padding would change the result.
                text = f"({x.text} {'+' if op == 'amin' else '-'} {x.bound}).to(torch.{dtype})"
                text += f".{op}({axis_index}).to(torch.{dtype})" * bool(axis.size)
                combiner = {"sum": "add", "amax": "maximum", "amin": "minimum"}[op]
                self.emit_line(f"{name} = torch.{combiner}({name}, {text})")
            if not self.is_attention_nest and rng.random() < 0.2:
                self._emit_store(
                    self.generate_value(
                        self._maybe_append_static_axis(self._get_open_dims()), depth - 1
                    )
                )
        return self.bind_value(f"{name}.float()", dims, MAX_EXACT_VALUE + 1)

    def _emit_argmax_loop(self, dims, depth):
        """Emit a loop that finds the index of the first maximum."""
        if not self._can_carry(dims, kind := self._choose_tile_kind()):
            return None
        running_max, argmax = (
            self._emit_initial_state("running_max", dims, -999),
            self._emit_initial_state("argmax", dims, -1, "int32"),
        )
        with self.open_loop(kind) as axis:
            extended_dims, axis_index = self._insert_axis(dims, axis)
            x = self.emit_assignment(
                "x", f"{self.generate_value(extended_dims, depth).text} - {MAX_EXACT_VALUE}"
            )
            tile_max = self.emit_assignment("tile_max", f"{x}.amax({axis_index})")
            gather_mask = f"(torch.argmax({x}, {axis_index}) + {axis.size}.begin).to(torch.int32)"
            self.emit_line(
                f"{argmax} = torch.where({tile_max} > {running_max}, {gather_mask}, {argmax})"
            )
            self.emit_line(f"{running_max} = torch.maximum({running_max}, {tile_max})")
        return self.bind_value(f"{argmax}.float()", dims, MAX_EXACT_VALUE + 1)

    def _emit_cumsum_loop(self, kind, depth):
        dims = self._maybe_append_static_axis(self._get_open_dims())[:2]
        total = self._emit_initial_state("total", dims, 0)
        with self.open_loop(kind) as axis:
            extended_dims, axis_index = self._insert_axis(dims, axis)
            x, carry = (
                self.generate_value(extended_dims, depth),
                Value(total, dims, 0).align_to(extended_dims),
            )
            self._emit_store(
                self.bind_value(
                    f"torch.cumsum({x.text}, {axis_index}) + {carry}",
                    extended_dims,
                    MAX_EXACT_VALUE + 1,
                )
            )
            self.emit_line(f"{total} = {total} + {x.text}.sum({axis_index})")


def _is_matrix(dims):
    return len(dims) == 2 and all(len(x.dims) == 1 for x in dims)


def _format_flat_index(axes, shape):
    text = ""
    for axis in axes:
        rows = Value(axis.rows, axis.dims, 0).align_to(shape)
        text = f"({text}) * {len(axis.space.valid_mask)} + {rows}" if text else rows
    return text


def _format_index_list(indices):
    """Return the code of `indices` as the list that `hl.load` takes."""

    def format_index(index):
        bounds = "None" if index == ":" else index.replace(":", ", ")
        return f"slice({bounds})" if ":" in index else index

    return f"[{', '.join(map(format_index, indices))}]"
