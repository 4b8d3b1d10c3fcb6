"""Load a user's kernel file or an example, and get a sample call from it."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from helion_pallas.perf.trial import get_helion_kernel
from helion_pallas.runtime import CompiledKernel

SAMPLE_FUNCTION = "sample"
_EXAMPLES_PACKAGE = "helion_pallas.examples"


class Call(NamedTuple):
    """A kernel, or a function that calls kernels, and the positional arguments to call it with."""

    function: Any
    arguments: Sequence[Any]


def load_call(file: Path, name: str, lengths: Sequence[list[int]]) -> Call:
    """Return the call that the function `name` in `file` builds, given each list in `lengths`.

    `file` is the path of a `.py` file, or the name of an example.
    """
    module = _load_example(file.name) if str(file).isidentifier() else _load_file(file)
    sample_function = getattr(module, name, None)
    if not callable(sample_function) or get_helion_kernel(sample_function):
        raise ValueError(
            f"{file} needs a plain function `{name}` that returns a kernel and its arguments:\n"
            f"    def {name}(lengths):\n"
            "        ...\n"
            "        return my_kernel, q, k, v, offsets"
        )
    signature = inspect.signature(sample_function)
    try:
        signature.bind(*lengths)
    except TypeError as error:
        raise ValueError(
            f"`{name}({', '.join(signature.parameters)})` in {file} takes one list from each "
            f"--lengths, and got {len(lengths)}: {error}"
        ) from None
    call = sample_function(*lengths)
    if not (isinstance(call, tuple | list) and call and _is_uncompiled_function(call[0])):
        raise ValueError(
            f"`{name}` in {file} must return the kernel, uncompiled, and then its arguments, as in "
            "`return my_kernel, q, k, v, offsets`"
        )
    return Call(call[0], call[1:])


def _is_uncompiled_function(function: Any) -> bool:
    """Return whether `function` is a kernel or a callable whose target is not already fixed."""
    is_plain = callable(function) and not isinstance(function, CompiledKernel)
    return is_plain or get_helion_kernel(function) is not None


def _load_example(name: str) -> ModuleType:
    directories = importlib.import_module(_EXAMPLES_PACKAGE).__path__
    # Search the source text, since importing an example may need optional libraries.
    examples = [
        x.name
        for x in pkgutil.iter_modules(directories)
        if f"\n{SAMPLE_FUNCTION} = "
        in Path(directories[0], f"{x.name}.py").read_text(encoding="utf-8")
    ]
    if name not in examples:
        raise ValueError(f"{name!r} is neither a .py file nor one of {', '.join(examples)}")
    return importlib.import_module(f"{_EXAMPLES_PACKAGE}.{name}")


def _load_file(file: Path) -> ModuleType:
    """Import `file` with its directory on `sys.path`, and with a name other than `__main__`."""
    path = file.resolve()
    spec = importlib.util.spec_from_file_location("kernel_file", path)
    if not (path.is_file() and path.suffix == ".py" and spec and spec.loader):
        raise ValueError(f"{file} is not a .py file" if path.exists() else f"{file} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


@contextmanager
def filter_traceback(file: Path) -> Iterator[None]:
    """Re-raise an error from `file` as a `ValueError` that shows only that file's frames."""
    try:
        yield
    except Exception as error:
        exception = traceback.TracebackException.from_exception(error)
        exception.stack[:] = [x for x in exception.stack if Path(x.filename) == file.resolve()]
        if not (exception.stack or isinstance(error, SyntaxError)):
            raise
        lines = [*exception.stack.format(), *exception.format_exception_only()]
        raise ValueError(f"{file} failed:\n{''.join(lines).rstrip()}") from error
