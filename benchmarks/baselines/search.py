"""Search for a baseline's setting that fits in memory and has the lowest modelled time."""

import functools
import math

import jax

import helion_pallas as hp
from benchmarks.baselines.baseline import Baseline, Call, Setting
from benchmarks.baselines.best_settings import SearchResult
from helion_pallas.chips import get_chip
from helion_pallas.perf import check_hardware_rules
from helion_pallas.perf.local_search import run_local_search


def find_memory_overflows(call: Call, chip: str) -> list[str]:
    """Return a message for each VMEM or SMEM overflow of `call`, ignoring other rules.

    A kernel that sets no `vmem_limit_bytes` may use all of VMEM, since its users raise the default
    limit with the flag `--xla_tpu_scoped_vmem_limit_kib`.
    """
    violations = check_hardware_rules(call.function, *call.arguments, chip=chip)
    messages = (violation.partition(": ")[2] for violation in violations)
    return [x for x in messages if x.startswith("buffers take") and "default limit" not in x]


class _Objective:
    """The cost function of one search. `errors` has the reason for each rejected setting."""

    def __init__(self, baseline: Baseline, case: str, chip: str) -> None:
        self.baseline, self.case, self.chip = baseline, case, chip
        self.min_seconds = math.inf
        self.errors: list[str] = []

    def estimate_seconds(self, setting: Setting) -> float:
        """Return the modelled time of the whole call, or infinity if `setting` is rejected.

        Memory is checked only if the time is the lowest so far, since no other setting is selected.
        """
        try:
            function, arguments = self.baseline.build_call(
                self.case, get_chip(self.chip), **setting
            )
            call = Call(jax.jit(function), arguments)  # The estimate and the check share one trace.
            seconds = hp.estimate(call.function, *arguments, chip=self.chip).seconds
        except ValueError as error:
            self.errors.append(str(error))
            return math.inf
        if seconds < self.min_seconds:
            if overflows := find_memory_overflows(call, self.chip):
                self.errors += overflows
                return math.inf
            self.min_seconds = seconds
        return seconds


def search_setting(
    baseline: Baseline, case: str, chip: str, saved: SearchResult | None = None
) -> SearchResult:
    """Return the best setting of `baseline` for `case` on `chip`, or the reason why none fits.

    The search is local. It starts from `saved` if that is a valid setting, and otherwise from each
    of the baseline's initial settings.
    """
    objective = _Objective(baseline, case, chip)
    get_cost = functools.cache(objective.estimate_seconds)
    if isinstance(saved, dict) and get_cost(frozendict(saved)) < math.inf:
        starts = [frozendict(saved)]
    else:
        starts = baseline.get_initial_settings(case, get_chip(chip))
    # An initial setting overflows SMEM only if the page table does, which no setting changes.
    if get_cost(starts[0]) == math.inf and "SMEM" in objective.errors[-1]:
        return objective.errors[-1]
    costs: dict[Setting, float] = {}
    for start in starts:
        costs |= run_local_search(
            [start], functools.partial(baseline.get_neighbors, case), get_cost
        )
    best_setting = min(costs, key=costs.__getitem__)
    return dict(best_setting) if costs[best_setting] < math.inf else objective.errors[0]
