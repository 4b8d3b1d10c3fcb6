"""Source locations, the compile errors that report them, and warnings."""

import linecache
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Location:
    """A line of the user's source: the path of the file and the 1-based line number."""

    file: str
    line: int

    @property
    def text(self) -> str:
        """The source text of the line, without surrounding whitespace."""
        return linecache.getline(self.file, self.line).strip()


class CompileError(Exception):
    """A kernel or config that cannot be compiled.

    `problem` is the message, `location` is the source line or None, and `instead` is a hint that
    says what to write.
    """

    def __init__(self, problem: str, location: Location | None, instead: str = "") -> None:
        super().__init__(problem, location, instead)
        self.problem = problem
        self.location = location
        self.instead = instead

    def __str__(self) -> str:
        lines = [self.problem]
        if self.location:
            lines.append(f'  File "{self.location.file}", line {self.location.line}')
            lines.append(f"    {self.location.text}")
        if self.instead:
            lines.append(self.instead)
        return "\n".join(lines)


class NotPipelinable(CompileError):
    """The reason why a loop cannot have a pipelined schedule.

    The compiler catches it and gives the loop the direct schedule. The generated module and
    `hp.explain` report the reason.
    """


class PerformanceWarning(UserWarning):
    """A call gives the right result, but by a slower path than the caller may expect."""
