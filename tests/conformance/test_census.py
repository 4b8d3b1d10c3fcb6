"""The outcome of each kernel on each `--backend` equals its entry in `outcomes.csv`.

`--update-golden` first rewrites the entry. Without `--backend`, one kernel runs on `xla`.
"""

from tests.conformance.corpus import CASES
from tests.conformance.outcomes import evaluate_case, read_outcomes, record_outcome


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    if option.backend:
        names, backends = list(CASES), option.backend
    else:
        names, backends = list(CASES)[:1], ["xla"]
    if not option.update_golden:
        # A user's own backend has no column in the file.
        recorded_backends = read_outcomes()[names[0]]
        backends = [backend for backend in backends if backend in recorded_backends]
    metafunc.parametrize("name", names)
    metafunc.parametrize("backend", backends, indirect=True)


def test_outcome_matches_the_recorded_one(name, backend, request):
    outcome = evaluate_case(CASES[name], backend)
    if request.config.option.update_golden:
        record_outcome(name, backend, outcome)
    expected = read_outcomes().get(name, {}).get(backend)
    assert outcome == expected, "if the change is intended, --update-golden rewrites outcomes.csv"
