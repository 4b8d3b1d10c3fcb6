"""Capture the Python values that tracing a kernel can read, as a cache key with guards.

A traversal starts at the kernel's function and its object arguments. From a function it follows
defaults, and the globals and closure cells that the bytecode loads. A constant access path, such as
`config.scale`, contributes only its final value. Any other container contributes all its items, and
any other object the attributes whose names occur in the reachable bytecode.

The fingerprint compares by value, so restoring an earlier value finds the earlier program. The
guards repeat each read and compare by identity, which is the only cost of a cached call.
"""

import abc
import array
import collections
import contextvars
import functools
import gc
import importlib.util
import inspect
import operator
import os
import sys
import sysconfig
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import helion
import jax
import numpy as np
import torch

from helion_pallas.runtime.bytecode import Accessor, CodeReads, find_reads

_MISSING = object()
_FRAMEWORKS = frozenset({"helion", "jax", "jaxlib", "numpy", "sympy", "torch", "triton"})
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
CONSTANT_TYPES = frozenset({types.NoneType, bool, int, float, complex, str, bytes, torch.dtype})
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
# An instance of a user class with only these library bases has no state but attributes and items.
_TRANSPARENT_BASES = frozenset(
    {object, abc.ABC, typing.Generic, typing.Protocol, torch.nn.Module, dict, *_COLLECTIONS}
)
# The attributes that hold the whole state of these types.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    helion.Kernel: ("fn",),
}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Special methods that are not followed. The others are, since operators call them implicitly.
_UNCALLED_SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in (
        *("new", "init", "post_init", "init_subclass", "del", "repr", "dir", "annotate_func"),
        *("setattr", "delattr", "getstate", "setstate", "reduce", "reduce_ex", "replace"),
    )
)


class Guard(NamedTuple):
    """The condition `function(*args) is expected`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    expected: object


@dataclass(frozen=True)
class _Identity:
    """A key that compares `value` by its `address`. The reference prevents the address's reuse."""

    address: int
    value: object = field(compare=False)


@dataclass(frozen=True)
class Fingerprint:
    """A cache key for a `Snapshot`, which is equal for values that give the same trace.

    For example, two lambdas from one expression are equal, but 1 and 1.0 are not.
    """

    parent: Fingerprint | None
    structure: tuple[Hashable, ...]
    constants: tuple[str, ...]
    """The `repr` of each number, string and dtype, which is the same in every process."""

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.parent, self.structure, self.constants))

    def __hash__(self) -> int:
        return self._hash

    def get_all_constants(self) -> tuple[str, ...]:
        return (*(self.parent.get_all_constants() if self.parent else ()), *self.constants)


class Snapshot:
    """The values reachable from `roots`, in addition to those that `parent` has captured.

    The traversal visits `substitute(value)` in place of each value.
    """

    def __init__(
        self,
        roots: Iterable[object],
        parent: Snapshot | None = None,
        substitute: Callable[[Any], object] = lambda value: value,
    ) -> None:
        self._roots, self._parent, self._substitute = tuple(roots), parent, substitute
        self._traversal: _Traversal = _Traversal(parent._traversal if parent else None, substitute)
        inherited = parent.fingerprint if parent else None
        self.fingerprint: Fingerprint = self._traversal.compute_fingerprint(self._roots, inherited)
        self._readers, self._expected = self._traversal.readers, self._traversal.expected

    def is_current(self) -> bool:
        """Return whether each captured read still gives the identical object.

        `has_current_values` also accepts an object that is equal but not identical.
        """
        try:
            actual = map(operator.call, self._readers)
            is_unchanged = all(map(operator.is_, actual, self._expected, strict=True))
        except Exception:  # An attribute, an item or the contents of a cell was deleted.
            return False
        return is_unchanged and (self._parent is None or self._parent.is_current())

    def get_guards(self) -> Iterator[Guard]:
        """Yield the conditions of `is_current`."""
        for reader, expected in zip(self._readers, self._expected, strict=True):
            yield Guard(reader.func, reader.args, expected)
        if self._parent is not None:
            yield from self._parent.get_guards()

    def has_current_values(self) -> bool:
        """Return whether a snapshot taken now would have the same fingerprint."""
        return self.is_current() or self.refresh_values().fingerprint == self.fingerprint

    def refresh_values(self) -> Snapshot:
        """Return a snapshot of the same roots with their current values."""
        if self.is_current():
            return self
        parent = self._parent.refresh_values() if self._parent else None
        return Snapshot(self._roots, parent, self._substitute)

    def get_locations(self) -> list[tuple[object, Accessor | None]]:
        """Return `(object, accessor)` for each read. An accessor of None stands for all items."""
        inherited = self._parent.get_locations() if self._parent else []
        return [*inherited, *self._traversal.get_locations()]

    def get_arrays(self) -> list[object]:
        """Return the reachable tensors and JAX arrays. Their contents are not in the key."""
        return self._traversal.arrays


class _Traversal:
    """Visits the values that a kernel can read, and records a fingerprint and guards for them.

    It is breadth first, so that cycles and long chains of objects need no recursion.
    """

    def __init__(self, parent: _Traversal | None, substitute: Callable[[Any], object]) -> None:
        self._substitute = substitute
        self.readers: list[functools.partial[Any]] = []
        self.expected: list[object] = []
        self._locations: dict[Hashable, tuple[object, Accessor | None]] = {}
        self.arrays: list[object] = [*parent.arrays] if parent else []
        self._functions: list[types.FunctionType] = []
        self._function_referents: list[object] = []
        self._structure: list[Any] = []
        self._constants: list[str] = []
        self._queue: collections.deque[object] = collections.deque()
        # By id: the visit number of each object, and the object, which keeps the id in use.
        self._visited: dict[int, tuple[int, object]] = dict(parent._visited) if parent else {}
        # By id: each object whose attributes are selected by name, and the names captured so far.
        self._owners: dict[int, tuple[Any, frozenset[str]]] = dict(parent._owners) if parent else {}
        self._attribute_names: set[str] = set(parent._attribute_names) if parent else set()
        self._reads_any_attribute: bool = parent._reads_any_attribute if parent else False
        if parent is None:
            # Tensor factories read the default dtype when they get no `dtype`.
            self._structure.append(self._add_guard(torch.get_default_dtype))

    def compute_fingerprint(
        self, roots: Iterable[object], parent: Fingerprint | None
    ) -> Fingerprint:
        self._queue.extend(roots)
        while self._queue:
            while self._queue:
                self._visit_value(self._substitute(self._queue.popleft()))
            # A function that was visited later can name more attributes of an earlier object.
            for index, (owner, captured_names) in enumerate([*self._owners.values()]):
                self._capture_attributes(index, owner, captured_names)
        if "tolist" in self._attribute_names or "numpy" in self._attribute_names:
            # Only these methods let tracing read a tensor's contents.
            for tensor in self.arrays:
                self._capture_contents(tensor)
        if self._functions:
            self.readers.append(
                functools.partial(_has_referents, self._functions, self._function_referents)
            )
            self.expected.append(True)
        return Fingerprint(parent, tuple(self._structure), tuple(self._constants))

    def get_locations(self) -> list[tuple[object, Accessor | None]]:
        """Return the locations that were read, and the named attributes that do not exist yet."""
        accessors = [Accessor(True, name) for name in self._attribute_names]
        attributes = [(owner, x) for owner, _ in self._owners.values() for x in accessors]
        return [*self._locations.values(), *attributes]

    def _add_guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, and add a guard that later calls return the same object."""
        value = function(*args)
        self.readers.append(functools.partial(function, *args))
        self.expected.append(value)
        return value

    def _read_location(self, owner: Any, accessor: Accessor, *reader: Any) -> Any:
        """Return the value of `accessor` on `owner`, adding a guard on the first read of it.

        `reader` is the function that reads the value, followed by its arguments.
        """
        if (location := (id(owner), accessor)) in self._locations:
            return reader[0](*reader[1:])
        self._locations[location] = owner, accessor
        return self._add_guard(*reader)

    def _read_attribute(self, owner: object, name: str) -> Any:
        return self._read_location(owner, Accessor(True, name), getattr, owner, name, _MISSING)

    def _read_entry(self, mapping: Mapping[Any, Any], key: Hashable) -> Any:
        return self._read_location(mapping, Accessor(False, key), mapping.get, key, _MISSING)

    def _visit_value(self, value: Any) -> None:
        kind = type(value)
        if kind in CONSTANT_TYPES or isinstance(value, np.generic):
            self._structure.append(kind)
            self._constants.append(repr(value))
        elif kind is tuple:
            self._visit_items(value)
        elif id(value) in self._visited:
            self._structure.append(self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind in _WRAPPER_ATTRIBUTES:
            self._structure.append(kind)
            self._queue.extend(getattr(value, name) for name in _WRAPPER_ATTRIBUTES[kind])
        elif kind is types.BuiltinMethodType and not _is_module_or_none(value.__self__):
            self._structure.append(value.__qualname__)
            self._queue.append(value.__self__)
        elif kind in _MAPPINGS or kind in _COLLECTIONS:
            self._visit_items(value)
        elif isinstance(value, torch.Tensor | jax.Array):
            self.arrays.append(value)
            self._structure.append((kind, str(value.dtype), str(value.shape)))
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self._structure.append(kind)
            self._capture_contents(value)
        elif isinstance(value, types.ModuleType | type):
            self._visit_module_or_class(value)
        else:
            self._visit_instance(value)

    def _capture_contents(self, buffer: object) -> None:
        contents = _get_contents(buffer)
        self._add_guard(lambda: _get_contents(buffer) == contents)
        self._structure.append(contents)

    def _visit_items(self, container: Any) -> None:
        items = _get_items(container)
        self._structure.append((type(container), len(items)))
        self._queue.extend(items)
        if not isinstance(container, tuple | frozenset):
            self._locations[id(container), None] = container, None
            self._add_guard(_has_items, container, items)

    def _visit_module_or_class(self, value: Any) -> None:
        self._structure.append(_Identity(id(value), value))
        if _is_library_object(value):
            return
        self._add_owner(value)
        if isinstance(value, type):
            self._queue.extend(self._read_attribute(value, name) for name in _CONSTRUCTORS)

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        library_bases = [base for base in kind.__mro__ if _is_library_object(base)]
        if kind not in library_bases and _TRANSPARENT_BASES.issuperset(library_bases):
            self._structure.append(kind)
        elif kind in library_bases and has_value_equality(value):
            self._structure.append((kind, value))
            return
        else:
            self._structure.append(_Identity(id(value), value))
        if isinstance(value, _MAPPINGS + _COLLECTIONS):
            self._visit_items(value)
        elif isinstance(value, contextvars.ContextVar):
            self._queue.append(self._add_guard(_get_context_value, value))
        self._add_owner(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, is_library = function.__code__, _is_library_namespace(function.__globals__)
        reads = find_reads(code)
        self._attribute_names.update(reads.attribute_names)
        if function is os.getenv:
            self._queue.append(os.environ)
        if is_library and function.__closure__ is None:
            self._structure.append(function)
            return
        self._guard_function(function)
        self._structure.append(code)
        self._queue.append(self._read_attribute(function, "__defaults__") or ())
        if code.co_kwonlyargcount:
            self._queue.append(self._read_attribute(function, "__kwdefaults__"))
        if self._add_guard(bool, vars(function)):
            self._add_owner(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # `super()` uses it. Base classes are visited via the instance.
        cells.pop("__class__", None)
        for is_global, variable, accessors in reads.paths:
            if is_global and not is_library:
                self._follow_accessors(self._read_entry(function.__globals__, variable), accessors)
            elif not is_global and variable in cells:
                cell = cells[variable]
                contents = self._read_location(
                    cell, Accessor(True, "cell_contents"), get_cell_value, cell
                )
                self._follow_accessors(contents, accessors)
        if not is_library:
            self._visit_dynamic_reads(function.__globals__, reads)

    def _guard_function(self, function: types.FunctionType) -> None:
        """Guard `__code__`, and `__defaults__` if it is None, for all functions with one call.

        Each read of those attributes runs the audit hooks, of which torch's imports install one.
        """
        vars(function)  # The first read creates the dict, which is a referent.
        self._functions.append(function)
        self._function_referents += gc.get_referents(function)
        for name in ("__code__",) if function.__defaults__ else ("__code__", "__defaults__"):
            self._locations[id(function), Accessor(True, name)] = function, Accessor(True, name)

    def _visit_dynamic_reads(self, namespace: dict[str, Any], reads: CodeReads) -> None:
        self._reads_any_attribute |= reads.reads_any_attribute
        if reads.reads_any_global:
            self._add_guard(operator.eq, namespace.keys(), set(namespace))
            for name, value in [*namespace.items()]:
                if name.isidentifier() and name[:2] != "__" and not inspect.ismodule(value):
                    self._queue.append((name, self._read_entry(namespace, name)))
        for name in reads.imports:
            absolute = importlib.util.resolve_name(name, namespace.get("__package__"))
            for module_name in (absolute, absolute.partition(".")[0]):
                self._queue.append(self._read_entry(sys.modules, module_name))

    def _follow_accessors(self, value: Any, accessors: tuple[Accessor, ...]) -> None:
        """Apply the accessors that read a stored value, and visit the last value reached."""
        depth = 0
        for accessor in accessors:
            if (child := _get_stored_value(value, accessor)) is _MISSING:
                break
            if not _is_library_definition(value, child):
                getter = getattr if accessor.is_attribute else operator.getitem
                child = self._read_location(value, accessor, getter, value, accessor.key)
            elif child is not os.getenv and not isinstance(child, types.ModuleType):
                self._structure.append(value)
                return
            value, depth = child, depth + 1
        self._structure.append(depth)
        self._queue.append(value)

    def _add_owner(self, owner: Any) -> None:
        """Capture the attributes of `owner` and of its classes, as their names are found."""
        classes = [*owner.__mro__] if isinstance(owner, type) else []
        for member in (owner, *classes, *type(owner).__mro__):
            if id(member) in self._owners or _is_builtin_class(member):
                continue
            self._owners[id(member)] = member, frozenset()
            if isinstance(member, type) and _is_library_object(member):
                continue
            if not isinstance(member, type):
                self._add_guard(type, member)
                self._read_attribute(member, "__dict__")
            for namespace in _get_namespaces(member):
                self._add_guard(operator.eq, namespace.keys(), set(namespace))

    def _capture_attributes(self, index: int, owner: Any, captured_names: frozenset[str]) -> None:
        values = {name: x for space in _get_namespaces(owner) for name, x in space.items()}
        is_class = isinstance(owner, type)
        if not is_class:
            values |= dict.fromkeys(_get_slot_names(type(owner)))
        names = [
            name
            for name, value in values.items()
            if name not in captured_names and self._can_read(owner, name, value)
        ]
        if not names:
            return
        self._owners[id(owner)] = owner, captured_names.union(names)
        self._structure.append((index, *names))
        for name in names:
            if not is_class:
                self._queue.append(self._read_attribute(owner, name))
            elif _is_library_object(owner):
                self._queue.append(values[name])
            else:  # `getattr` would bind a descriptor.
                self._queue.append(self._add_guard(vars(owner).get, name, _MISSING))

    def _can_read(self, owner: object, name: str, value: object) -> bool:
        if value is torch.nn.Module.__getattr__:  # `_get_namespaces` covers what it reads.
            return False
        if name.startswith("__"):
            return callable(value) and name not in _UNCALLED_SPECIAL_METHODS
        if name in self._attribute_names:
            return True
        return self._reads_any_attribute and _is_reflection_target(owner, value)


def _is_reflection_target(owner: object, value: object) -> bool:
    """Return whether a name computed at run time is assumed to select `value` from `owner`.

    Following every imported module, or every definition in an installed package, would reach most
    of the process.
    """
    if isinstance(value, types.ModuleType):
        return False
    if not isinstance(owner, types.ModuleType | type):
        return True
    if _is_library_object(owner):
        return False
    is_definition = callable(value) or hasattr(type(value), "__get__")
    return not (is_definition and _is_installed(_get_module_globals(owner)))


def _get_stored_value(owner: Any, accessor: Accessor) -> Any:
    """Return the value of `accessor` on `owner`, or `_MISSING` if two reads are not identical.

    A method or a property may return a new object on each read.
    """
    if not accessor.is_attribute and type(owner) not in (dict, list, tuple):
        return _MISSING
    getter: Any = getattr if accessor.is_attribute else operator.getitem
    try:
        value = getter(owner, accessor.key)
        return value if getter(owner, accessor.key) is value else _MISSING
    except Exception:  # Tracing reports the error, if it executes that branch.
        return _MISSING


def get_cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _get_context_value(variable: contextvars.ContextVar[object]) -> object:
    return variable.get(_MISSING)


def _get_contents(buffer: Any) -> Hashable:
    if isinstance(buffer, torch.Tensor):
        return repr(buffer.tolist())
    values = np.asarray(buffer)
    return values.shape, values.dtype, values.tobytes()


def _get_items(container: Any) -> list[object]:
    if isinstance(container, _MAPPINGS):
        return [*container.keys(), *container.values()]
    return [*container]


def _has_items(container: Any, expected: list[object]) -> bool:
    actual = _get_items(container)
    return len(actual) == len(expected) and all(map(operator.is_, actual, expected, strict=True))


def _has_referents(objects: list[Any], expected: list[object]) -> bool:
    return gc.get_referents(*objects) == expected


def _get_namespaces(owner: Any) -> list[Mapping[str, Any]]:
    """Return the dictionaries that store the attributes of `owner`, excluding its classes."""
    if isinstance(owner, torch.nn.Module):
        return [vars(owner), owner._modules, owner._parameters, owner._buffers]
    return [vars(owner)] if hasattr(owner, "__dict__") else []


def _get_slot_names(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [item for base in classes for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def has_value_equality(value: object) -> bool:
    """Return whether `value` is an immutable value, such as a `range` or a `torch.device`."""
    if type(value).__eq__ is object.__eq__:
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_module_or_none(value: object) -> bool:
    return value is None or isinstance(value, types.ModuleType)


def _is_builtin_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "builtins"


def _is_library_definition(owner: object, value: object) -> bool:
    """Return whether `value`, an attribute of `owner`, is a constant of a library.

    Helion patches some of those while any thread traces.
    """
    is_definition = callable(value) or isinstance(value, types.ModuleType | torch.dtype)
    return is_definition and isinstance(owner, types.ModuleType) and _is_library_object(owner)


def _get_module_globals(value: types.ModuleType | type) -> Mapping[str, Any]:
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return getattr(module, "__dict__", {})


def _is_library_object(value: types.ModuleType | type) -> bool:
    return _is_library_namespace(_get_module_globals(value))


def _is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether `namespace` belongs to this compiler, a framework or the standard library."""
    package, _, submodule = namespace.get("__name__", "").partition(".")
    if package in sys.stdlib_module_names:  # A user's file can have the same name.
        return (namespace.get("__file__") or _STDLIB_DIRECTORY).startswith(_STDLIB_DIRECTORY)
    if package == "helion_pallas":
        return not submodule.startswith("examples")
    return package in _FRAMEWORKS


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    return "site-packages" in (namespace.get("__file__") or "")
