"""Find the user's source line of an equation, through the comments in a generated module."""

import enum
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from helion_pallas.errors import Location
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.perf.jax_internals import user_frame
from helion_pallas.targets.code import format_source_comment
from helion_pallas.targets.pallas.debug_info import PallasModule, find_module

# Prefixes of qualified names in `targets/pallas/support/`.
_GATHER_LOOP_FUNCTION = "VmemArray.loop_over_rows"
_PIPELINE_CLASSES = ("InputPipeline.", "OutputPipeline.", "ResidentPipeline.")
_CACHE_ACCESS_CLASS = "Cache."


class CodeKind(enum.Enum):
    """What a generated statement does for its source line."""

    EXPRESSION = enum.auto()  # It computes what the line says.
    CACHE_ACCESS = enum.auto()  # It is part of a load or a store through a cache.
    GATHER_LOOP = enum.auto()  # It is in the loop over the indices of a gather or a scatter.
    SCHEDULE = enum.auto()  # It belongs to no line but the top-level loop.


class Origin(NamedTuple):
    location: Location | None
    kind: CodeKind


class _Frame(NamedTuple):
    """A frame in a generated module. `is_entry` is true in the function that has the host code."""

    function: str
    is_entry: bool
    location: Location | None


class SourceMap:
    """Maps equations to source lines. It parses each generated module once."""

    def __init__(self) -> None:
        self._get_module_lines = functools.cache(_parse_module)
        self._get_generated_frames = functools.cache(self._list_generated_frames)
        self.get_origin = functools.cache(self._find_origin)

    def _find_origin(self, equations: tuple[JaxprEqn, ...]) -> Origin:
        """Return the line of the innermost frame that has one in the tracebacks of `equations`.

        Each equation encloses the previous one. Outside generated code, any frame that is not
        JAX's has a line.
        """
        kind, is_generated = CodeKind.EXPRESSION, False
        for frame in itertools.chain.from_iterable(map(self._get_generated_frames, equations)):
            is_generated = True
            if frame.location:
                is_launch = frame.is_entry and kind is CodeKind.EXPRESSION
                return Origin(frame.location, CodeKind.SCHEDULE if is_launch else kind)
            if frame.function.startswith(_GATHER_LOOP_FUNCTION):
                kind = CodeKind.GATHER_LOOP
            elif frame.function.startswith(_PIPELINE_CLASSES):
                kind = CodeKind.SCHEDULE
            elif kind is CodeKind.EXPRESSION and frame.function.startswith(_CACHE_ACCESS_CLASS):
                kind = CodeKind.CACHE_ACCESS
        if not is_generated:
            for eqn in equations:
                if user := user_frame(eqn.source_info.traceback):
                    return Origin(Location(user.file_name, user.start_line), kind)
        return Origin(None, CodeKind.SCHEDULE)

    def _list_generated_frames(self, eqn: JaxprEqn) -> list[_Frame]:
        traceback: Any = eqn.source_info.traceback
        frames = []
        for code, instruction in zip(*traceback.raw_frames(), strict=True) if traceback else ():
            if module_lines := self._get_module_lines(code.co_filename):
                entry, locations = module_lines
                location = locations.get(traceback.code_addr2line(code, instruction))
                frames.append(_Frame(code.co_qualname, code.co_qualname == entry, location))
        return frames


def _parse_module(file: str) -> tuple[str, dict[int, Location]] | None:
    """Return the entry of the generated module `file`, and the source line of each of its lines.

    A source comment applies until the next one, or until the end of its indented block.
    """
    if not file.startswith("<") or (module := find_module(file)) is None:
        return None
    locations_by_comment = {format_source_comment(x): x for x in _list_locations(module)}
    locations: dict[int, Location] = {}
    scopes: list[tuple[int, Location]] = []
    for line_number, line in enumerate(module.source.split("\n"), 1):
        if not (text := line.lstrip()):
            continue
        indentation = len(line) - len(text)
        while scopes and scopes[-1][0] > indentation:
            scopes.pop()
        if text in locations_by_comment:
            scopes.append((indentation, locations_by_comment[text]))
        if scopes:
            locations[line_number] = scopes[-1][1]
    return module.entry, locations


def _list_locations(module: PallasModule) -> set[Location]:
    nodes = list(walk_nodes(module.traced_program.results))
    kernels = [x.kernel for x in nodes if isinstance(x, Launch)]
    nodes += walk_nodes(effect for kernel in kernels for effect in kernel.effects)
    locations = {node.location for node in nodes if node.location}
    return locations | {kernel.location for kernel in kernels}


def format_location(location: Location) -> str:
    return f"{Path(location.file).name}:{location.line}"


def format_source_line(location: Location) -> str:
    return f"{format_location(location)}  {location.text}"
