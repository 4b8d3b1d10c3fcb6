"""Generate kernels of a given size, to measure how compile time scales."""

import runpy
from collections.abc import Callable
from pathlib import Path

import torch

_HEADER = """import helion
import helion.language as hl
import torch


@helion.kernel
def kernel(x, offsets):
    out = torch.zeros_like(x)
"""
_SEQUENCES = """\
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
"""
_ROWS = f"""{_SEQUENCES}\
        for t in hl.tile(begin, end):
            y = x[t, 0, :]
"""
_OPERATION = """\
            y = y * y + {i}
"""
_INNER_LOOP = """\
            acc = hl.zeros([t, x.size(2)])
            for u{i} in hl.tile(begin, end):
                acc = acc + y @ x[u{i}, 0, :].T @ x[u{i}, 0, :]
            y = acc + {i}
"""
_STORE = """\
            out[t, 0, :] = y
"""
_STORING_LOOP = """\
        for t{i} in hl.tile(begin, end):
            out[t{i}, 0, :] = x[t{i}, 0, :] * {i}
"""
_TOP_LEVEL_LOOP = """\
    for b{i} in hl.grid(offsets.size(0) - 1):
        for t{i} in hl.tile(offsets[b{i}], offsets[b{i} + 1]):
            out[t{i}, 0, :] = x[t{i}, 0, :] * {i}
"""


def _repeat_template(template: str, count: int) -> str:
    """Concatenate `count` copies of `template`, each with a different `{i}`."""
    return "".join(template.format(i=i) for i in range(2, count + 2))


BODIES: dict[str, Callable[[int], str]] = {
    "operations": lambda n: _ROWS + _repeat_template(_OPERATION, 4 * n) + _STORE,
    "inner loops": lambda n: _ROWS + _repeat_template(_INNER_LOOP, n) + _STORE,
    "storing loops": lambda n: _SEQUENCES + _repeat_template(_STORING_LOOP, n),
    "top-level loops": lambda n: _repeat_template(_TOP_LEVEL_LOOP, n),
}
"""Maps a structure to a function of `n` that returns a body of `n` loops or `8 * n` operations."""

ARGUMENTS = torch.zeros(1000, 1, 128), torch.tensor([0, 400, 1000], dtype=torch.int32)


def generate_kernel(structure: str, size: int, directory: Path) -> object:
    """Write the kernel `BODIES[structure](size)` to a file in `directory`, and import it."""
    file = directory / f"{structure} {size}.py"  # Helion reads a kernel's source from its file.
    file.write_text(f"{_HEADER}{BODIES[structure](size)}    return out\n", encoding="utf-8")
    return runpy.run_path(str(file))["kernel"]
