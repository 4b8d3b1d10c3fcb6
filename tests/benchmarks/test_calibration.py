"""The timings that calibrate the cost model, and the fit with one family held out."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration import fit
from benchmarks.calibration.timings import OPERATORS, load_timings, sample_timings
from helion_pallas.perf.model import MACHINES, simulate_function

OPERATORS_BY_NAME = {operator.name: operator for operator in OPERATORS}


def compute_median_error(timings):
    modelled = [simulate_function(x.trace_call(), MACHINES[x.chip]).seconds for x in timings]
    return np.median(abs(np.divide(modelled, [x.seconds for x in timings]) - 1))


def make_rows(family, parameters):
    """Return rows of `family` whose measured times are the modelled ones at `parameters`."""
    difference = parameters - fit.get_parameters(MACHINES["v6e"])
    gradients = np.random.default_rng(0).uniform(size=(8, 3)) * [0.3, 1e-4, 0.1]
    return [fit.Row("", family, "v6e", 1 + x @ difference, 1, x) for x in gradients]


def test_fit_recovers_the_parameters():
    expected = np.array([0.3, 200, 1.25])
    assert fit.fit_parameters(make_rows("a", expected)) == pytest.approx(expected, rel=1e-3)


def test_held_out_family_does_not_affect_its_own_parameters():
    first, second = np.array([0.1, 80, 1.1]), np.array([0.9, 400, 1.3])
    rows = make_rows("a", first) + make_rows("b", second)
    expected = [row.predict_ratio(second if row.family == "a" else first) for row in rows]
    assert fit.predict_held_out_ratios(rows) == pytest.approx(expected, rel=1e-3)


def test_tangent_predicts_a_simulation_with_other_constants():
    timing = sample_timings(OPERATORS_BY_NAME["splash forward"], "v6e")[0]
    row, parameters = fit.simulate_timing(timing), np.array([0.7, 150, 1.5])
    predicted_seconds = row.predict_ratio(parameters) * timing.seconds
    machine = replace(MACHINES["v6e"], **fit.convert_to_constants(parameters))
    expected = simulate_function(timing.trace_call(), machine).seconds
    assert predicted_seconds == pytest.approx(expected, rel=0.01)


def test_lengths_come_from_the_benchmark_with_the_same_key():
    timings = load_timings(OPERATORS_BY_NAME["batched RPA"], "v6e")
    assert len(timings) > 50
    for timing in timings:
        assert timing.arguments["cu_q_lens"][-1] == timing.arguments["queries"].shape[0]


@pytest.mark.parametrize("name", ["splash forward", "cross-entropy forward"])
def test_modelled_times_are_within_20_percent(name):
    assert compute_median_error(sample_timings(OPERATORS_BY_NAME[name], "v5p")[:3]) <= 0.2


# The gated delta rule is not within 20%. docs/cost-model.md gives its error and the causes.
@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["splash attention", "ragged dot", "paged attention", "linear cross-entropy"]
)
def test_family_is_within_20_percent_on_7x(family):
    operators = [operator for operator in OPERATORS if operator.family == family]
    timings = [timing for operator in operators for timing in sample_timings(operator, "7x")]
    assert compute_median_error(timings) <= 0.2
