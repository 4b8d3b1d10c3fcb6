"""The entries that the `xla` target keeps in the disk cache, and their keys.

A module is keyed on the IR that it is generated from, so every process still traces the kernel,
and no change to its source or its globals can find a stale entry. An executable is keyed on its
module's source, which depends only on JAX. JAX's own persistent cache cannot be enabled for one
function, so executables are stored here, in JAX's format.
"""

import dataclasses
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

import helion_pallas
from helion_pallas.config import Config
from helion_pallas.errors import Location
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.nodes import Node
from helion_pallas.jax_internals import CompileOptions, get_topology_for_devices, get_trace_context
from helion_pallas.runtime import disk_cache
from helion_pallas.targets.module import Module

type EmissionResult = tuple[Program, tuple[Program, Module]]
"""A program with its schedules chosen, and its optimized form and module."""


def _hash_compiler() -> str:
    """Hash the package's source at import, since the files may change under a running process."""
    digest = hashlib.sha256()
    for path in sorted(Path(helion_pallas.__file__).parent.rglob("*.py")):
        if path.is_file():  # An editor's lock file is a dangling link.
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


_COMPILER_HASH = _hash_compiler()
_LIBRARY_VERSIONS = sys.version, jax.__version__, jaxlib.__version__, np.__version__


def load_or_emit_module(
    program: Program, config: Config, emit: Callable[[], EmissionResult]
) -> EmissionResult:
    """Return `emit()`, which compiles `program` for `xla`, or an earlier process's result."""
    if (directory := disk_cache.get_directory()) is None:
        return emit()
    # The order of a set of strings differs between processes.
    fields = program._asdict() | {"truncated_arguments": sorted(program.truncated_arguments)}
    locations = dict.fromkeys(x.location for x in _list_nodes([program]))
    comments = [x.text for x in locations if isinstance(x, Location)]
    identity = "module", _COMPILER_HASH, _LIBRARY_VERSIONS, repr(config), comments
    return disk_cache.load_or_compute(
        directory,
        _pickle_graph((repr(identity), fields), [program]),
        emit,
        lambda emitted: _pickle_graph(emitted, [emitted[0], emitted[1][0]]),
        lambda data: pickle.loads(data)[1],
    )


class _NodePickler(pickle.Pickler):
    """Pickles a node as the arguments of its constructor, which derives its other fields."""

    def reducer_override(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return NotImplemented
        fields = {x.name: getattr(node, x.name) for x in dataclasses.fields(node) if x.init}
        return _create_node, (type(node), fields)


def _create_node(kind: type[Node], fields: dict[str, Any]) -> Node:
    return kind(**fields)


def _list_nodes(programs: Sequence[Program]) -> list[Node]:
    """Return the host nodes and the kernel nodes of `programs`, operands first."""

    def get_children(node: Node) -> Sequence[Node]:
        effects = node.kernel.effects if isinstance(node, Launch) else ()
        return *node.get_operands(), *effects

    results = [result for program in programs for result in program.results]
    return [*walk_nodes(results, operands=get_children)]


def _pickle_graph(value: object, programs: Sequence[Program]) -> bytes:
    """Pickle the nodes of `programs`, operands first to bound the recursion, and then `value`."""
    with io.BytesIO() as file:
        _NodePickler(file).dump((_list_nodes(programs), value))
        return file.getvalue()


def load_or_compile_executable(
    module: Module, jitted: Any, donate_argnums: Sequence[int], arrays: Sequence[Any]
) -> Callable[..., Any] | None:
    """Return the executable of `jitted`, the function of `module`, for the NumPy `arrays`.

    Returns None if the disk cache does not apply.
    """
    is_applicable = jax.config.jax_enable_compilation_cache and jax.default_backend() == "cpu"
    if not is_applicable or (directory := disk_cache.get_directory()) is None:
        return None
    device = jax.config.jax_default_device or jax.local_devices()[0]
    if not isinstance(device, jax.Device) or not jax.sharding.get_abstract_mesh().empty:
        return None
    # Omit the axis environment: it is empty outside a trace, but its `repr` has an address.
    context = [x for x in get_trace_context() if " at 0x" not in repr(x)]
    identity = (
        *("executable", _LIBRARY_VERSIONS, module.source, donate_argnums),
        [(x.shape, x.dtype.name) for x in arrays],
        *(sorted(jax.config.values.items()), context),
        CompileOptions().SerializeAsString(),  # XLA parses `XLA_FLAGS` once, into these.
        device.id,
        get_topology_for_devices([device]).fingerprint(),  # It covers the CPU's features.
    )
    return disk_cache.load_or_compute(
        directory,
        repr(identity).encode(),
        lambda: jitted.lower(*arrays).compile(),
        _serialize_executable,
        functools.partial(_deserialize_executable, device),
    )


def _deserialize_executable(device: Any, data: bytes) -> Any:
    executable, argument_tree, result_tree = pickle.loads(data)
    return serialize_executable.deserialize_and_load(
        executable, argument_tree, result_tree, execution_devices=[device]
    )


def _serialize_executable(compiled: Any) -> bytes | None:
    if "callback" in compiled.as_text():  # A print calls a Python function of this process.
        return None
    try:
        return pickle.dumps(serialize_executable.serialize(compiled))
    except ValueError, RuntimeError:  # XLA cannot serialize every executable.
        return None
