"""Private torch and JAX names are imported in dedicated modules only."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ALLOWED_MODULES = {
    "torch": {"helion_pallas/torch_internals.py"},
    "jax": {"helion_pallas/jax_internals.py", "helion_pallas/perf/jax_internals.py"},
}


def find_qualified_names(path):
    """Yield each name that `path` imports, and each dotted name such as `torch._C` that it uses."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def is_private_name(name, library):
    package, *attributes = name.split(".")
    return package == library and any(x.startswith("_") and x[1:2] != "_" for x in attributes)


@pytest.mark.parametrize("library", ALLOWED_MODULES)
def test_private_names_are_imported_in_dedicated_modules(library):
    paths = [*ROOT.glob("helion_pallas/**/*.py"), *ROOT.glob("examples/*.py")]
    importing_modules = {
        path.relative_to(ROOT).as_posix()
        for path in paths
        if any(is_private_name(name, library) for name in find_qualified_names(path))
    }
    assert importing_modules == ALLOWED_MODULES[library]
