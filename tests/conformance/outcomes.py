"""The outcome of each kernel on each backend, and `outcomes.csv`, which records them."""

import csv
import enum
from functools import partial
from pathlib import Path

import torch
import triton
from helion import exc

from tests.conformance.backends import TARGET_BACKENDS, TILE_SIZES, get_backend
from tests.conformance.case import IncorrectResultError, collect_tensors
from tests.conformance.corpus import CASES, EXTRAS
from tests.conformance.inputs import PATTERNS, PLAIN

OUTCOMES_PATH = Path(__file__).with_name("outcomes.csv")


class Outcome(enum.StrEnum):
    """The result of running a kernel on a backend, ordered from best to worst."""

    CORRECT = "correct"
    INTERPRETER = "interpreter"
    PLAIN_ONLY = "plain only"
    REJECTED = "rejected"
    INCORRECT = "incorrect"


def evaluate_case(case, backend):
    """Return the `Outcome` of `case` on `backend`.

    This compiler's targets use small tiles, which cross more boundaries. Helion's Pallas backend
    gets the best outcome of its three loop types.
    """
    build = partial(get_backend(backend), case.kernel)
    if backend in TARGET_BACKENDS:
        return _classify_function(case, build(TILE_SIZES["small"]), backend)
    if backend != "helion-pallas":
        return _classify_function(case, build(None), backend)
    outcomes = []
    for loop_type in ("fori_loop", "emit_pipeline", "unroll"):
        outcomes.append(
            _classify_function(
                case, build(None, config_overrides={"pallas_loop_type": loop_type}), backend
            )
        )
        if Outcome.CORRECT in outcomes:
            break
    # Prefer the loop types that produced a result to those that raised an error.
    completed = [x for x in outcomes if x not in (Outcome.INTERPRETER, Outcome.REJECTED)]
    return min(completed or outcomes, key=_get_severity)


def _get_severity(outcome):
    return list(Outcome).index(outcome)


def _classify_function(case, function, backend):
    outcome = _check_patterns(case, function, backend, PATTERNS.values())
    if (
        outcome is Outcome.INCORRECT
        and _check_patterns(case, function, backend, [PLAIN]) is Outcome.CORRECT
    ):
        return Outcome.PLAIN_ONLY
    return outcome


def _check_patterns(case, function, backend, patterns):
    try:
        for pattern in patterns:
            case.check_results(function, pattern)
    except Exception as error:
        print(f"{case.name} on {backend}: {type(error).__name__}: {error}")
        if _may_be_interpreter_error(case, backend, error):
            return Outcome.INTERPRETER
        return Outcome.INCORRECT if isinstance(error, IncorrectResultError) else Outcome.REJECTED
    return Outcome.CORRECT


def _may_be_interpreter_error(case, backend, error):
    """Return whether an interpreter may have caused `error`. Never true on our targets."""
    is_triton = backend == "helion-triton" and triton.knobs.runtime.interpret
    if isinstance(error, IncorrectResultError):
        # Triton's interpreter truncates to bfloat16, and computes on it as if it were integers.
        tensors = collect_tensors(case.reference, case.make_arguments(PLAIN))
        return is_triton and any(x.dtype is torch.bfloat16 for x in tensors)
    return (is_triton or backend == "helion-pallas") and not isinstance(error, exc.Base)


def read_outcomes():
    """Return the contents of `outcomes.csv` as `{kernel: {backend: outcome}}`."""
    with OUTCOMES_PATH.open(encoding="utf-8") as file:
        return {row.pop("kernel"): row for row in csv.DictReader(file)}


def is_expected_compile_error(name, backend):
    """Return whether `name` is in `EXTRAS` and is recorded as rejected by our target `backend`."""
    is_optional = name in EXTRAS and backend in TARGET_BACKENDS
    return is_optional and read_outcomes().get(name, {}).get(backend) == Outcome.REJECTED


def record_outcome(name, backend, outcome):
    rows = read_outcomes()
    rows.setdefault(name, {})[backend] = outcome
    columns = ["kernel", *sorted({x for row in rows.values() for x in row})]
    with OUTCOMES_PATH.open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({"kernel": x, **rows[x]} for x in CASES if x in rows)
