"""Load and save the tuned settings. `python -m benchmarks.tune_baselines` regenerates them."""

import json
from pathlib import Path
from typing import Any

_FILE = Path(__file__).with_suffix(".json")

type Key = tuple[str, str, str]  # Baseline, case and chip.
type SearchResult = dict[str, Any] | str  # The best setting, or why there is none.


def load_settings() -> dict[Key, SearchResult]:
    return {tuple(key): result for key, result in json.loads(_FILE.read_bytes())}


def save_settings(results: dict[Key, SearchResult]) -> None:
    lines = map(json.dumps, sorted(results.items()))
    _FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")
