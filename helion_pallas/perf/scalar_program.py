"""The IR of a kernel's scalar program: its integer arithmetic, its control flow and its events.

The scalar program is the slice of a kernel that determines its DMAs and matmuls. `launches` builds
it from a traced Pallas call, `execute` runs it, and a `Listener` receives its events.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

# A constant, or the name of a variable in the Python function that `execute` generates.
type Atom = int | str

# The atom of every value that is not tracked: floats, and results computed from them.
OPAQUE: Atom = "UNKNOWN"

KERNEL_PRIMITIVES = ("pallas_call", "mpmd_map")


class MemorySpace(enum.Enum):
    HBM = enum.auto()
    VMEM = enum.auto()
    SMEM = enum.auto()
    SEMAPHORE = enum.auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation in a memory space.

    Attributes:
        variable: The generated variable that holds the buffer's elements, in row-major order.
        label: The name of the kernel parameter, for messages.
    """

    variable: str
    label: str
    space: MemorySpace
    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Extent(NamedTuple):
    """The slice of one dimension in a view. `is_squeezed` is true for an integer index."""

    start: Atom
    size: Atom
    step: int = 1
    is_squeezed: bool = False


@dataclass(frozen=True)
class View:
    """A slice of `buffer`, with one extent for each dimension of `shape`.

    `shape` and `dtype` are those of `buffer`, unless the ref was reshaped or bitcast.
    """

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: Any
    extents: tuple[Extent, ...]
    # The view that was reshaped or bitcast to give this one.
    parent: View | None = None

    @property
    def sizes(self) -> tuple[Atom, ...]:
        return tuple(extent.size for extent in self.extents)

    @property
    def starts(self) -> tuple[Atom, ...]:
        return tuple(extent.start for extent in self.extents)


class Semaphore(NamedTuple):
    """One semaphore, at `flat_index` in an array of semaphores."""

    buffer: Buffer
    flat_index: Atom


@dataclass(frozen=True, eq=False)
class Event:
    """A statement that a `Listener` can hook. `eqn` is the equation that it was translated from."""

    eqn: JaxprEqn


@dataclass(frozen=True, eq=False)
class VectorOp(Event):
    """A vector or matrix operation, loads and stores included."""

    # For each operand, the operation that produced it, or None for a scalar or a constant.
    inputs: tuple[VectorOp | None, ...]
    # The slice that a load or a store accesses.
    view: View | None = None


class VectorResult(str):
    """An atom that also records the `VectorOp` that produced it. A float one equals `OPAQUE`."""

    source: VectorOp

    def __new__(cls, source: VectorOp, name: Atom = OPAQUE) -> VectorResult:
        value = super().__new__(cls, name)
        value.source = source
        return value


@dataclass(frozen=True, eq=False)
class GridStep(Event):
    """The start of a grid step. `core` is the index of its TensorCore on a two-core chip."""

    core: Atom


@dataclass(frozen=True, eq=False)
class DmaStart(Event):
    """The start of a DMA. `semaphores` is empty for a BlockSpec window, which Pallas waits for."""

    source: View
    destination: View
    semaphores: tuple[Semaphore, ...]
    # The number of VMEM buffers of a BlockSpec window: 2 for double buffering.
    buffer_count: int = 1

    @property
    def is_input(self) -> bool:
        return self.source.buffer.space is MemorySpace.HBM

    @property
    def is_hbm_to_hbm(self) -> bool:
        return self.is_input and self.destination.buffer.space is MemorySpace.HBM

    @property
    def hbm_view(self) -> View:
        """The source if it is in HBM, and otherwise the destination."""
        return self.source if self.is_input else self.destination


@dataclass(frozen=True, eq=False)
class DmaWait(Event):
    """A wait until `semaphore` has been signalled for as many bytes as `view` holds."""

    view: View
    semaphore: Semaphore


@dataclass(frozen=True, eq=False)
class SemaphoreSignal(Event):
    """A `pl.semaphore_signal`, which adds `amount` to `semaphore`."""

    semaphore: Semaphore
    amount: Atom


@dataclass(frozen=True, eq=False)
class SemaphoreWait(Event):
    """A `pl.semaphore_wait` for `amount`, which is then subtracted if `decrement` is true."""

    semaphore: Semaphore
    amount: Atom
    decrement: bool


@dataclass(frozen=True, eq=False)
class SemaphoreRelease(Event):
    """The end of the scope that allocated an array of semaphores."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class AssumeMultiple(Event):
    """A `pl.multiple_of` hint that `multiple` divides `value`."""

    value: Atom
    multiple: int


@dataclass(frozen=True, eq=False)
class Assign:
    """The Python statement `target = expression`. `reads` lists the operands of `expression`."""

    target: str
    expression: str
    reads: tuple[Atom, ...]
    # False if it takes no scalar instruction: a declaration, a copy or a vector operation.
    is_arithmetic: bool
    # The function that `expression` calls as `<target>_function`, if any.
    function: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class Store:
    """A Python `call` that modifies the elements of `buffer`. `reads` lists its operands."""

    buffer: Buffer
    call: str
    reads: tuple[Atom, ...]
    eqn: JaxprEqn


@dataclass(frozen=True, eq=False)
class Branch:
    """A `lax.cond` or `lax.switch`, which runs `branches[index]`."""

    index: Atom
    branches: tuple[Block, ...]
    eqn: JaxprEqn


@dataclass(frozen=True, eq=False)
class For:
    """A counted loop. Only `carries` and memory pass from one iteration to the next."""

    trip_count: Atom
    carries: tuple[str, ...]
    body: Block
    eqn: JaxprEqn
    unroll: int = 1


@dataclass(frozen=True, eq=False)
class While:
    """A loop that runs `test`, and then `body` if `condition` is true."""

    test: Block
    condition: Atom
    body: Block
    eqn: JaxprEqn


type Statement = Assign | Store | Branch | For | While | Event
type Block = list[Statement]


@dataclass(frozen=True)
class Kernel:
    """One traced Pallas call: its scalar program in `body`, and its peak memory use."""

    name: str
    parameters: tuple[str, ...]
    eqn: JaxprEqn
    body: Block
    cores: int
    vmem_bytes: int
    smem_bytes: int
    vmem_limit_bytes: int | None
    # The buffers that `vmem_bytes` counts. A double-buffered one is listed twice.
    vmem_buffers: tuple[Buffer, ...]
    # The indices of the operands that are loaded into SMEM.
    smem_operands: frozenset[int]
    # The indices of the integer operands that DMAs write to.
    overwritten_operands: frozenset[int]
    # The results that scalar code writes, by index. Later kernels may branch on their values.
    scalar_results: dict[int, Buffer]
    # The semaphores among its operands and results, for DMAs that another kernel starts or awaits.
    passed_semaphores: frozenset[Buffer]
    # For each statement: its equation, and then those of the loops and branches around it, whose
    # tracebacks continue its own. A jitted call stands for its equations, since JAX caches them and
    # their tracebacks may be those of another call.
    origins: dict[Statement, tuple[JaxprEqn, ...]]

    @property
    def file(self) -> str:
        return get_location(self.eqn).rpartition(":")[0]

    @property
    def has_bounds_checks(self) -> bool:
        return not getattr(self.eqn.params["compiler_params"], "disable_bounds_checks", False)


class OverheadKind(enum.Enum):
    """A kind of `XlaOverhead`. The comment on each gives the unit of its `amount`."""

    INDEX_TRAFFIC = enum.auto()  # Bytes that one operation on integers reads and writes.
    INDEX_ELEMENTWISE = enum.auto()  # Elements.
    GATHER = enum.auto()  # Indices.
    SCATTER = enum.auto()  # Indices.
    SORT = enum.auto()  # Elements, times the stages of a sorting network.
    SCAN = enum.auto()  # Elements, or proportionally fewer along a short axis.
    TRANSPOSING_COPY = enum.auto()  # Bytes read and written.
    RETILING_COPY = enum.auto()  # Bytes read and written.


class XlaOverhead(NamedTuple):
    """Work of XLA outside kernels that is modelled, but is not in `Counts`.

    `array` is the type of the array that it produces, and `eqn` is the equation that causes it.
    """

    kind: OverheadKind
    amount: float
    array: Any
    eqn: JaxprEqn | None = None


class Hook(NamedTuple):
    """A request to call `callback(*operands)` each time that an event executes.

    If `is_additive` is true, the callback must not depend on the order of events. It then takes a
    repeat count before its operands, so that a loop with identical iterations executes only once.
    """

    callback: Callable[..., None]
    operands: tuple[Atom, ...] = ()
    is_additive: bool = False
    # The units of `WorkBudget` that a call takes in addition to those of the cost model's hooks.
    extra_work: int = 0


class Listener(Protocol):
    """The receiver of a function's events. Scalar code that no hook depends on is skipped."""

    def make_hook(self, kernel: Kernel, event: Event) -> Hook | None:
        """Return the hook for `event`, or None. Called once, before `kernel` first runs."""

    def on_launch(self, kernel: Kernel) -> None:
        """Handle a launch of `kernel`, before its events."""

    def on_xla_access(self, array: Any, fraction: float, *, written: bool) -> None:
        """Handle a read or write by XLA of `fraction` of `array`, which has a shape and a dtype."""

    def on_xla_matmul(self, eqn: JaxprEqn) -> None:
        """Handle the `dot_general` equation `eqn`, which XLA runs outside kernels."""

    def on_xla_overhead(self, overhead: XlaOverhead) -> None:
        """Handle index arithmetic or a layout copy that XLA runs outside kernels."""


def get_nested_blocks(statement: Statement) -> Sequence[Block]:
    """Return the blocks directly inside `statement`."""
    match statement:
        case Branch():
            return statement.branches
        case For():
            return [statement.body]
        case While():
            return [statement.test, statement.body]
    return []


def walk_statements(block: Block) -> Iterator[Statement]:
    """Yield the statements of `block` and of the blocks nested in it."""
    for statement in block:
        yield statement
        for inner in get_nested_blocks(statement):
            yield from walk_statements(inner)


def is_integer(dtype: Any) -> bool:
    """Return whether `dtype` is an integer or boolean type."""
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)


def get_location(eqn: JaxprEqn) -> str:
    """Return the `file:line` of `eqn`. For a launch, it is that of the kernel's definition."""
    if eqn.primitive.name in KERNEL_PRIMITIVES:
        kernel, *_ = eqn.params.get("jaxprs") or [eqn.params["jaxpr"]]
        return f"{kernel.debug_info.func_filename}:{kernel.debug_info.func_lineno}"
    return source_info_util.summarize(eqn.source_info) or "an unknown line"
