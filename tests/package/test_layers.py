"""Each layer of the package imports only the layers before it in `LAYERS`."""

import ast
from pathlib import Path

import pytest

import helion_pallas

ROOT = Path(helion_pallas.__file__).parent
LAYERS = [
    "ir",
    "frontend",
    "analysis",
    "transforms",
    "pipelines",
    "schedule",
    "targets",
    "runtime",
    "perf",
    "command",
    "examples",
]


def find_imports(layer):
    """Yield the qualified names that `layer`, a package or a module, imports."""
    paths = [*ROOT.glob(f"{layer}/**/*.py"), *ROOT.glob(f"{layer}.py")]
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_no_later_layer(layer):
    forbidden = [f"helion_pallas.{x}" for x in LAYERS[LAYERS.index(layer) + 1 :]]
    if layer != "frontend":
        forbidden.append("helion._")
    assert [name for name in find_imports(layer) if name.startswith(tuple(forbidden))] == []
