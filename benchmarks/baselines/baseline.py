"""The interface through which the search builds and tunes a hand-written TPU baseline."""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from helion_pallas.chips import Chip
from helion_pallas.perf import Estimate

type Setting = frozendict[str, Any]


class Call(NamedTuple):
    """A function and its abstract arguments, for `hp.estimate(function, *arguments, chip=...)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def get_kernel_seconds(estimate: Estimate) -> float:
    """Return the modelled time without XLA's operations and without kernels that only schedule."""
    return sum(time for name, time in estimate.kernels.items() if not name.endswith("_schedule"))


class Baseline(abc.ABC):
    """A hand-written kernel with tunable settings. `cases` names the inputs that it supports."""

    cases: ClassVar[Sequence[str]]

    @abc.abstractmethod
    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        """Return the kernel's call on `case` with `setting`, in its preferred data layout."""

    @abc.abstractmethod
    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        """Return the setting that the kernel's own library would choose, or a similar one."""

    @abc.abstractmethod
    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        """Return the candidate values of each parameter of a setting, in ascending order."""

    def get_initial_settings(self, case: str, chip: Chip) -> list[Setting]:
        """Return the settings that a search starts from, if none is saved."""
        return [frozendict(self.get_default_setting(case, chip))]

    def get_neighbors(self, case: str, setting: Setting) -> Iterator[Setting]:
        """Yield `setting` with one parameter moved to an adjacent value.

        Then move the first two parameters together, since their optimal values depend on each
        other.
        """
        steps = []
        for name, choices in self.get_search_space(case).items():
            lower = [x for x in choices if x < setting[name]][-1:]
            higher = [x for x in choices if x > setting[name]][:1]
            steps.append([{name: value} for value in lower + higher])
        yield from (setting | step for step in itertools.chain(*steps))
        if len(steps) > 1:
            yield from (setting | one | other for one, other in itertools.product(*steps[:2]))


def make_doubling_range(first: int, last: int) -> list[int]:
    """Return `first`, `2 * first`, `4 * first` and so on, up to `last`."""
    return [first << n for n in range((last // first).bit_length())]
