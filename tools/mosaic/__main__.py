"""Check the examples and the corpus with Mosaic's layout passes and the hardware rules."""

import argparse
import gc
import itertools
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from helion_pallas.chips import CHIPS
from helion_pallas.perf import check_hardware_rules
from tools.mosaic.cases import Case, get_training_cases
from tools.mosaic.check import CheckResult, export_kernels, run_layout_passes
from tools.mosaic.corpus_cases import get_corpus_cases
from tools.mosaic.layer_cases import get_layer_cases
from tools.mosaic.serving_cases import get_serving_cases
from tools.mosaic.upstream_cases import get_upstream_option_cases

# The passes in jaxlib 0.8.1 are run for these; the other chips get export and the rules.
LAYOUT_CHIPS = ("v5e", "v6e")


class PendingCheck(NamedTuple):
    """The checks of one case. `layout_results` has a future for each kernel, by chip name."""

    label: str
    violations: list[str]
    layout_results: dict[str, list[Future[CheckResult]]]

    def print_report(self) -> bool:
        """Wait for the layout passes, print this case's row, and return whether it passed."""
        failures, columns = list(self.violations), []
        for chip, futures in self.layout_results.items():
            results = [future.result() for future in futures]
            failures += [
                f"{chip}: Mosaic rejects it: {r.rejection}" for r in results if r.rejection
            ]
            columns.append("".join(f"{r.vector_operations.total():>8,}" for r in results))
        row = f"{'FAIL' if failures else 'ok':<5}{self.label:<52}{'  '.join(columns)}"
        print(row, *failures, sep="\n  ", flush=True)
        return not failures


def start_check(
    case: Case, chip_names: Sequence[str], pool: ThreadPoolExecutor, include_hazards: bool
) -> PendingCheck:
    """Export `case` and check its hardware rules, then submit its layout passes to `pool`."""
    check = PendingCheck(case.label, [], {})
    for name in chip_names:
        chip, function = CHIPS[name], case.make_function(f"tpu:{name}")
        try:
            kernels = export_kernels(function, *case.arrays, chip=chip)
        except Exception as error:  # One kernel that does not lower must not hide the others.
            check.violations.append(f"{name}: it does not export: {error!r}")
            break
        try:
            rule_violations = check_hardware_rules(
                function, *case.arrays, chip=name, include_hazards=include_hazards
            )
        except ValueError as error:
            if "depends on unknown data" not in str(error):
                raise
            rule_violations, check = [], check._replace(label=f"{case.label} (rules unchecked)")
        check.violations.extend(f"{name}: {rule}" for rule in rule_violations)
        if name in LAYOUT_CHIPS:
            check.layout_results[name] = [
                pool.submit(run_layout_passes, kernel, chip) for kernel in kernels
            ]
    return check


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.mosaic", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="check only labels with this text")
    parser.add_argument("--thorough", action="store_true", help="every tile size at every shape")
    parser.add_argument("--quick", action="store_true", help="sample chips, dtypes and the corpus")
    parser.add_argument("--hazards", action="store_true", help="also fail on performance hazards")
    options = parser.parse_args()
    all_cases = [
        *get_training_cases(options.thorough, options.quick),
        *get_serving_cases(options.thorough),
    ]
    if not options.quick:
        all_cases += [*get_upstream_option_cases(), *get_layer_cases()]
    all_cases += get_corpus_cases(options.quick)
    if not (cases := [x for x in all_cases if options.only in x.label]):
        parser.error(f"no label contains {options.only!r}")
    gc.set_threshold(100_000)  # Each full collection walks all of torch and JAX.
    print("Counted vector operations in the text of each kernel, forward and then backward:")
    print("every tile size, and each loop body once.")
    print(f"{'':<57}{'  '.join(f'{chip:>24}' for chip in LAYOUT_CHIPS)}")
    sampled_chip_sets = [[*LAYOUT_CHIPS, name] for name in CHIPS if name not in LAYOUT_CHIPS]
    chip_sets = itertools.cycle(sampled_chip_sets if options.quick else [[*CHIPS]])
    # The passes run in subprocesses, while this one compiles the next case.
    with ThreadPoolExecutor(2) as pool:
        outcomes, running = [], start_check(cases[0], next(chip_sets), pool, options.hazards)
        for case in cases[1:]:
            finished, running = running, start_check(case, next(chip_sets), pool, options.hazards)
            outcomes.append(finished.print_report())
        outcomes.append(running.print_report())
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
