"""The source lines of a random kernel, its open loops, and the values in scope."""

import contextlib
import itertools
from dataclasses import dataclass

from tests.conformance.plain_helion import MAX_SEQUENCE_COUNT
from tests.conformance.random_arrays import ArrayBuilder, IndexSpace

# Integers up to this are exact in bfloat16, and sums of their products are exact in float32.
MAX_EXACT_VALUE = 60


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop, or a static range of an array. Every axis except a grid loop is a value dimension."""

    space: IndexSpace
    index: str
    positions: str
    size: str = ""
    """The code of its size in a shape, or an empty string for a grid loop."""
    parent: Axis | None = None
    """The loop over sequences, whose offset `index` already includes."""

    @property
    def is_tile(self):
        return self.size.isidentifier()

    @property
    def dims(self):
        """The dimensions that this axis adds to the shape of an access."""
        return tuple(x for x in (self.parent, self) if x and x.size)

    @property
    def rows(self):
        """The code of this axis's integer indices."""
        if ":" in self.index:
            return f"({self.positions} + {self.index.partition(':')[0] or 0})"
        return f"{self.index}.index" if self.index == self.size else f"({self.index})"


@dataclass(frozen=True)
class Value:
    """A float32 expression with integer values of magnitude at most `bound`."""

    text: str
    dims: tuple[Axis, ...]
    bound: float

    def align_to(self, dims):
        """Return the code of this value, permuted and expanded to broadcast against `dims`."""
        order = [self.dims.index(x) for x in dims if x in self.dims]
        text = self.text if order == sorted(order) else f"{self.text}.permute({order})"
        if len(order) in (0, len(dims)):
            return text
        return f"{text}[{', '.join(':' if x in self.dims else 'None' for x in dims)}]"


class LoopBuilder:
    def __init__(self, rng, is_attention_nest, max_length):
        self.rng, self.is_attention_nest, self.max_length = rng, is_attention_nest, max_length
        self.arrays = ArrayBuilder(rng, is_attention_nest)
        self.lines, self.open_loops, self.values_in_scope = [], [], []
        self._depth, self._name_counter = 1, itertools.count()
        self._batch = IndexSpace.from_size(rng.randint(2, MAX_SEQUENCE_COUNT))
        self._heads = IndexSpace.from_size(rng.choice([1, 2, 3, 4]))
        self._groups = IndexSpace.from_size((len(self._heads.valid_mask) + 1) // 2)
        self._static_spaces = [
            IndexSpace.from_size(n) for n in rng.sample([1, 3, 8, 24, 128, 130], 2)
        ]
        self._layouts = {}

    def create_name(self, prefix):
        return f"{prefix}{next(self._name_counter)}"

    def emit_line(self, line):
        self.lines.append("    " * self._depth + line)

    def emit_assignment(self, prefix, text):
        name = self.create_name(prefix)
        self.emit_line(f"{name} = {text}")
        return name

    def bind_value(self, text, dims, bound):
        """Assign `text` to a new variable, and return it as a `Value`.

        If `bound` exceeds `MAX_EXACT_VALUE`, a remainder reduces it while preserving errors.
        """
        if bound > MAX_EXACT_VALUE:
            text, bound = f"({text}) % 11 {self.rng.choice(['- 5', '- 5', '- 12', '+ 1'])}", 12
        self.values_in_scope.append(Value(self.emit_assignment("v", text), dims, bound))
        return self.values_in_scope[-1]

    @contextlib.contextmanager
    def open_block(self, header):
        self.emit_line(header)
        loops, values = len(self.open_loops), len(self.values_in_scope)
        self._depth += 1
        yield
        self._depth -= 1
        del self.open_loops[loops:], self.values_in_scope[values:]

    def choose_static_axis(self):
        """Return a static axis: a whole dimension of an array, or a slice of one."""
        space = self.rng.choice(self._static_spaces)
        size = len(space.valid_mask)
        if self.is_attention_nest or self.rng.random() < 0.8:
            return Axis(space, ":", f"hl.arange({size})", str(size))
        enclosing_space = IndexSpace.from_size(size + 5, slice(2, size + 2))
        return Axis(enclosing_space, f"2:{size + 2}", f"hl.arange({size})", str(size))

    def choose_head_grouping(self, axis):
        """Return `axis`, or for the head loop sometimes an axis that pairs of heads share."""
        if axis.space is self._heads and self.rng.random() < 0.3:
            return Axis(self._groups, f"{axis.index} // 2", axis.positions)
        return axis

    def get_sequence_loop(self):
        return next((x for x in self.open_loops if x.space is self._batch), None)

    def get_loop_kinds(self):
        """Return the kinds of loop that may be opened here. Repeats raise the probability."""
        can_add_tile = sum(x.is_tile for x in self.open_loops) < 2
        if self.is_attention_nest:
            return ["jagged"] * can_add_tile
        if len(self.open_loops) > 2:
            return []
        kinds = ["heads"] * all(x.space is not self._heads for x in self.open_loops)
        if not (sequences := self.get_sequence_loop()):
            return kinds + ["sequences"] * 3 + ["static"] * can_add_tile
        if sum(bool(x.parent) for x in self.open_loops) == 0 and not sequences.is_tile:
            kinds.append("tokens")
        return kinds + ["jagged", "jagged", "jagged", "static"] * can_add_tile

    @contextlib.contextmanager
    def open_loop(self, *kinds):
        """Open one `for` statement over all of `kinds`, and yield its last axis."""
        if kinds[0] in ("jagged", "tokens"):
            with self._open_jagged_loop(is_tile=kinds[0] == "jagged") as axis:
                self.open_loops.append(axis)
                yield axis
            return
        axes, bounds = zip(
            *(self._build_static_loop(x, len(kinds) == 1) for x in kinds), strict=True
        )
        names, function = ", ".join(x.index for x in axes), "tile" if axes[0].is_tile else "grid"
        arguments = f"[{', '.join(bounds)}]" if len(kinds) > 1 else bounds[0]
        with self.open_block(f"for {names} in hl.{function}({arguments}):"):
            self.open_loops += axes
            yield axes[-1]

    def _build_static_loop(self, kind, is_alone):
        if kind in ("sequences", "heads"):
            space = self._batch if kind == "sequences" else self._heads
            name = self.create_name("b" if kind == "sequences" else "h")
            return Axis(space, name, name), str(len(space.valid_mask))
        name, space = self.create_name("s"), self._batch
        bounds = str(len(space.valid_mask))
        if kind == "static":
            begin = self.rng.choice([0, 0, 3]) * is_alone
            end = begin + self.rng.choice([2, 16, 21, self.max_length])
            space = IndexSpace.from_size(end + self.rng.choice([0, 0, 4]), slice(begin, end))
            bounds = f"{begin}, {end}" if begin else str(end)
            bounds += self.rng.choice(["", "", "", ", block_size=16"]) * is_alone
        return Axis(space, name, f"{name}.index", name), bounds

    def _choose_sequence_layout(self, is_packed):
        layouts = ["offsets", "offsets", "starts"]
        if not is_packed:
            layouts += ["paged"] + ["padded"] * all(x.parent is None for x in self.open_loops)
        key = len(layouts), self.rng.randrange(2)
        if key not in self._layouts:
            count = len(self._batch.valid_mask)
            self._layouts[key] = self.arrays.add_sequences(count, self.max_length, layouts)
        return self._layouts[key]

    @contextlib.contextmanager
    def _open_jagged_loop(self, is_tile):
        parent = self.get_sequence_loop()
        is_inner = any(x.is_tile for x in self.open_loops)
        may_be_paged = not self.is_attention_nest or (is_inner and self.rng.random() < 0.5)
        rows = self._choose_sequence_layout(is_packed=parent.is_tile or not may_be_paged)
        name, b = self.create_name("t"), parent.positions
        function, position, size = (
            ("tile", f"{name}.index", name) if is_tile else ("grid", name, "")
        )
        start = rows.start and self.emit_assignment("start", rows.start.format(b=b))
        if start and not parent.is_tile and self.rng.random() < 0.6:
            with self.open_block(f"for {name} in hl.{function}({start}, {rows.end.format(b=b)}):"):
                yield Axis(rows.space, name, f"({position} - {start})", size, parent)
            return
        function = "jagged_tile" if parent.is_tile else function
        length = self.emit_assignment("length", rows.length.format(b=b))
        with self.open_block(f"for {name} in hl.{function}({length}):"):
            if parent.is_tile:
                index = self.emit_assignment("rows", f"{start}[:, None] + {position}[None, :]")
            elif rows.slot:
                index = self.emit_assignment("slots", rows.slot.format(b=b, position=position))
            else:
                index = f"{position} + {start}" if start else f"{b}, {name}"
            yield Axis(rows.space, index, position, size, parent)
