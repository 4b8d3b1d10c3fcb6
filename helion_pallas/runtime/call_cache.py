"""Skip the Python code of a repeated call, including its checks, if one guard holds.

A call that repeats is recorded once, and later calls replay its tensor operations and launches. The
guard covers each tensor's shape, strides, dtype, device and `requires_grad`, every other argument,
torch's global state, and the Python values that the function and its kernels read. Checks of tables
on the host are steps of the replay, so they see each call's contents.
"""

import enum
import functools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import helion
import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from helion_pallas.runtime.arguments import copy_host_contents
from helion_pallas.runtime.bytecode import find_reads
from helion_pallas.runtime.cache import MAX_CACHED_PROGRAMS
from helion_pallas.runtime.recording import (
    PLAIN_TENSOR_TYPES,
    Recording,
    discard_recording,
    find_leaves,
    get_recording,
    record_check,
)
from helion_pallas.runtime.replay import GUARD_FAILED, compile_replay
from helion_pallas.runtime.snapshot import CONSTANT_TYPES, Guard, Snapshot, has_value_equality
from helion_pallas.torch_internals import (
    are_functorch_transforms_active,
    count_dispatch_modes,
    count_function_modes,
    get_eval_frame_callback,
)

# A call is recorded at this number of cache misses for its key. After that, another recording is
# attempted each time the number of misses doubles.
RECORDING_THRESHOLD = 3
_MAX_REPLAYS_PER_KEY = 8
_SCALAR_TYPES = CONSTANT_TYPES - {float, complex}

type ObjectKey = Callable[[Any], Hashable]

_cached_functions = weakref.WeakSet[Any]()


def cache_calls[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function`, which validates its arguments and calls kernels, to replay its calls.

    Its only effects must be those of torch operations and kernels. It should read tables on the
    host only inside a `cache_check`, since any other read of a tensor's contents keeps a call out
    of the cache.
    """
    wrapper = _wrap_function(function, _get_value_key)
    _cached_functions.add(wrapper)
    return wrapper


def clear_call_caches() -> None:
    """Discard the replays of every function that is decorated with `cache_calls`."""
    for function in _cached_functions:
        function.cache_clear()


def cache_calls_by_identity[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function` as `cache_calls` does, but compare its object arguments by identity.

    `function` itself must record guards on the contents of those objects.
    """
    return _wrap_function(function, id)


def cache_check[F: Callable[..., None]](check: F) -> F:
    """Decorate a check of tables on the host, which takes positional arguments and only raises.

    A replay repeats it when the contents of one of its CPU tensors have changed.
    """

    @functools.wraps(check)
    def run_check(*args: Any) -> None:
        if is_dynamo_compiling() or get_recording() is None:
            return check(*args)
        if _take_snapshot(check, args).get_arrays():
            discard_recording()  # A replay cannot pass a tensor that is in an object or a closure.
        # Only the contents of integer tensors that are not in a container are compared.
        is_comparable = not any(map(_is_container_or_float_tensor, args))
        return record_check(_skip_repeated_contents(check) if is_comparable else check, *args)

    return _copy_code(run_check)


def _is_container_or_float_tensor(value: object) -> bool:
    is_float_tensor = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float_tensor or isinstance(value, tuple | list | dict)


def _skip_repeated_contents(check: Callable[..., None]) -> Callable[..., None]:
    valid_contents: list[object] | None = None

    def check_contents(*args: Any) -> None:
        nonlocal valid_contents
        contents = [copy_host_contents(x) for x in args if type(x) in PLAIN_TENSOR_TYPES]
        if contents != valid_contents:
            check(*args)
            valid_contents = contents

    return check_contents


def _wrap_function(function: Callable[..., Any], get_object_key: ObjectKey) -> Any:
    replays: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
    miss_counts: dict[int, int] = {}  # By hash, so that no argument is kept alive.

    def clear_cache() -> None:
        replays.clear()
        miss_counts.clear()

    # Dynamo converts each value in this function's closure, so the closure must not contain the
    # cache.
    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or get_eval_frame_callback() or _is_intercepted():
            return function(*args, **kwargs)
        return replay_or_record(args, kwargs)

    def replay_or_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, tensors = (*args, *kwargs.values()), list[torch.Tensor]()
        try:
            key = _build_key([*kwargs], values, tensors, get_object_key)
            candidates = replays.get(key, ())
        except TypeError:  # An argument has no key.
            candidates, tensors = (), []
        for replay in candidates:
            if (result := replay(*tensors)) is not GUARD_FAILED:
                return result
        if not (tensors and _count_miss(miss_counts, hash(key))):
            return function(*args, **kwargs)

        recording = Recording(tensors)
        if get_object_key is id:  # Keep the objects alive, so that their ids stay unique.
            recording.references += _find_objects(values)
        else:
            _guard_python_state(recording, function, values)
        leaves = [*find_leaves(values)]
        try:
            result = recording.record_function(functools.partial(function, *args, **kwargs))
            # A replay would not repeat an update of a list argument.
            if recording.is_valid and _are_identical(leaves, [*find_leaves(values)]):
                if len(replays) >= MAX_CACHED_PROGRAMS:
                    clear_cache()
                replays[key] = (compile_replay(recording), *candidates)[:_MAX_REPLAYS_PER_KEY]
        finally:
            recording.release_tensors()
        return result

    vars(call_function)["cache_clear"] = clear_cache
    return _copy_code(call_function)


def _are_identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))


def _copy_code(wrapper: Any) -> Any:
    """Give `wrapper` its own code object, by which Dynamo counts recompilations."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=wrapper.__name__)
    return wrapper


def _is_intercepted() -> bool:
    """Return whether a torch mode, such as a recording, or a transform must see each operation."""
    return bool(
        count_function_modes()
        or count_dispatch_modes()
        or are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _build_key(
    key: list[Any],
    values: Iterable[Any],
    tensors: list[torch.Tensor],
    get_object_key: ObjectKey,
) -> Hashable:
    """Return `key` extended for `values`, and append their tensors to `tensors`."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSOR_TYPES:
            tensors.append(value)
            key.append(value.numel())  # The guard compares the shape, which is faster.
        elif value is None:
            key.append(None)
        elif kind in _SCALAR_TYPES:
            key.append((kind, value))
        elif kind is float:
            key.append((kind, value or repr(value)))  # -0.0 equals 0.0.
        elif kind is tuple or (get_object_key is not id and isinstance(value, tuple | list)):
            key.append((kind, _build_key([], value, tensors, get_object_key)))
        elif hasattr(kind, "__array__"):
            raise TypeError(f"{kind.__name__} is not a plain tensor")
        else:
            key.append((kind, get_object_key(value)))
    return tuple(key)


def _get_value_key(value: object) -> Hashable:
    if type(value) is object or isinstance(value, enum.Enum) or has_value_equality(value):
        return value
    raise TypeError(f"{type(value).__name__} has no value to compare")


def _find_objects(values: Iterable[Any]) -> Iterator[object]:
    for value in values:
        if type(value) is tuple:
            yield from _find_objects(value)
        elif type(value) not in PLAIN_TENSOR_TYPES:
            yield value


def _count_miss(miss_counts: dict[int, int], key_hash: int) -> bool:
    """Count a call that no replay has served, and return whether to record it."""
    if len(miss_counts) >= 8 * MAX_CACHED_PROGRAMS:
        miss_counts.clear()
    count = miss_counts[key_hash] = miss_counts.get(key_hash, 0) + 1
    multiple, remainder = divmod(count, RECORDING_THRESHOLD)
    return remainder == 0 and multiple.bit_count() == 1


def _guard_python_state(recording: Recording, function: object, values: Iterable[Any]) -> None:
    snapshot = _take_snapshot(function, values)
    recording.guards += [*snapshot.get_guards(), *_build_global_guards(function)]
    recording.is_valid &= not snapshot.get_arrays()  # The guards would keep captured arrays alive.
    if _select_user_value(function) is not None:
        recording.forbid_attributes()


def _take_snapshot(function: object, values: Iterable[Any]) -> Snapshot:
    """Capture the Python state that `function` can read, outside kernels and this package."""
    objects = [x for x in find_leaves(values) if not isinstance(x, torch.Tensor)]
    return Snapshot([function, *objects], substitute=_select_user_value)


def _select_user_value(value: Any) -> object:
    """Return `value` if it belongs to the user, or None for a kernel or a value of this package.

    A kernel guards its own reads, and this package's values are constant.
    """
    if type(value) is not types.FunctionType:
        module_name = type(value).__module__
    elif value.__globals__ is globals() and hasattr(value, "__wrapped__"):
        return _select_user_value(value.__wrapped__)
    else:
        module_name = value.__globals__.get("__name__", "")
    is_internal = module_name.partition(".")[0] == "helion_pallas"
    return None if is_internal or isinstance(value, helion.Kernel) else value


def _build_global_guards(function: Any) -> list[Guard]:
    """Guard the globals that `function` loads, directly or through its module's functions.

    A snapshot omits those of this package, such as an example's kernel, which a caller may replace.
    """
    if type(function) is not types.FunctionType:
        return []
    namespace, guards = function.__globals__, dict[tuple[int, str], Guard]()
    functions = [function]
    for member in functions:
        for is_global, name, accessors in find_reads(member.__code__).paths:
            if not (is_global and name in namespace):
                continue
            value = namespace[name]
            guards[id(namespace), name] = Guard(namespace.get, (name,), value)
            if isinstance(value, types.ModuleType) and accessors:
                attribute, attributes = accessors[0].key, vars(value)
                guard = Guard(attributes.get, (attribute,), attributes.get(attribute))
                guards[id(attributes), attribute] = guard
            value = getattr(value, "__wrapped__", value)
            if getattr(value, "__globals__", None) is namespace and value not in functions:
                functions.append(value)
    return [*guards.values()]
