"""The search for a hand-written baseline's best setting, and the settings that it saved."""

import itertools

import pytest

from benchmarks.baselines import best_settings
from benchmarks.baselines.registry import BASELINES, CHIPS, build_tuned_call
from benchmarks.baselines.search import find_memory_overflows, search_setting
from helion_pallas.chips import get_chip


def test_every_case_has_a_setting_or_an_unsupported_reason():
    keys = {
        (name, *key)
        for name, baseline in BASELINES.items()
        for key in itertools.product(baseline.cases, CHIPS)
    }
    assert best_settings.load_settings().keys() == keys


def test_search_skips_settings_that_overflow(monkeypatch):
    baseline, case = BASELINES["jax rpa"], "long decodes"
    monkeypatch.setattr(baseline, "get_default_setting", lambda *_: {"pages": 64, "queries": 1})
    monkeypatch.setattr(baseline, "get_search_space", lambda _: {"pages": (4, 16, 64)})
    assert find_memory_overflows(
        baseline.build_call(case, get_chip("7x"), pages=64, queries=1), "7x"
    )
    assert search_setting(baseline, case, "7x") == {"pages": 16, "queries": 1}


def test_search_starts_from_the_saved_setting(monkeypatch):
    baseline, case = BASELINES["megablox"], "gmm, 8 experts"
    monkeypatch.setattr(baseline, "get_search_space", lambda _: {"tile_m": (256, 512)})
    saved = {"tile_m": 256, "tile_k": 512, "tile_n": 512}
    assert search_setting(baseline, case, "v6e", saved) == saved | {"tile_m": 512}


def test_search_restarts_if_the_saved_setting_overflows(monkeypatch):
    baseline, case = BASELINES["megablox"], "gmm, 8 experts"
    monkeypatch.setattr(baseline, "get_search_space", lambda _: {})
    saved = {"tile_m": 512, "tile_k": 4096, "tile_n": 14_336}
    result = search_setting(baseline, case, "7x", saved)
    assert result in baseline.get_initial_settings(case, get_chip("7x"))


@pytest.mark.slow
@pytest.mark.parametrize("key", best_settings.load_settings(), ids=" | ".join)
def test_saved_setting_fits_in_memory(key):
    call = build_tuned_call(*key)
    if call is None:
        assert "SMEM" in best_settings.load_settings()[key]
    else:
        assert find_memory_overflows(call, key[-1]) == []
