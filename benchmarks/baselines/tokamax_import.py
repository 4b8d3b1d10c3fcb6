"""Import tokamax's kernels, although tokamax is installed without its dependencies."""

import importlib
import importlib.util
import logging
import sys
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import jax

OPS_PACKAGE = "tokamax._src.ops"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _QuantizedArray:
    """The fields of `qwix.QArray`, in which tokamax passes quantized operands to its kernels."""

    qvalue: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None = None
    qtype: jax.typing.DTypeLike | None = field(default=None, metadata={"static": True})

    shape = property(lambda self: self.qvalue.shape)
    ndim = property(lambda self: self.qvalue.ndim)
    dtype = property(lambda self: self.scale.dtype)


def import_tokamax_module(name: str) -> ModuleType:
    """Import `tokamax._src.ops.<name>` without running `tokamax/__init__.py`.

    That file fails to import with this version of JAX.
    """
    if "tokamax" not in sys.modules:
        spec = importlib.util.find_spec("tokamax")
        if spec is None:
            raise ModuleNotFoundError("tokamax is not installed; `make setup` installs it")
        sys.modules["tokamax"] = importlib.util.module_from_spec(spec)
        _replace_missing_dependencies()
    return importlib.import_module(f"{OPS_PACKAGE}.{name}")


def _replace_missing_dependencies() -> None:
    """Provide the names that tokamax imports from packages that are not installed."""

    def define_flag(name: str, default: Any, *_: Any, **__: Any) -> SimpleNamespace:
        return SimpleNamespace(name=name, value=default)

    definers = {f"DEFINE_{kind}": define_flag for kind in ("bool", "enum", "integer", "string")}
    replacements: dict[str, dict[str, Any]] = {
        "absl": {"logging": logging, "flags": mock.MagicMock(**definers)},
        "einshape.src.jax": {"jax_ops": None},
        "immutabledict": {"immutabledict": frozendict},
        "qwix": {"QArray": _QuantizedArray},
    }
    for name, attributes in replacements.items():
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(attributes)
