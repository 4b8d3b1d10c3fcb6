"""Load and save the tuned settings. `python -m benchmarks.helion_peer` regenerates them."""

import json
from dataclasses import astuple
from pathlib import Path

from benchmarks.baselines.helion_tpu.settings import Setting

_FILE = Path(__file__).with_suffix(".json")

type Case = tuple[str, str, str, str]  # Chip, kernel, direction and length mix.


def load_settings() -> dict[Case, list[Setting]]:
    rows = json.loads(_FILE.read_bytes())
    return {tuple(case): [Setting(*x) for x in settings] for case, settings in rows}


def save_settings(best: dict[Case, list[Setting]]) -> None:
    rows = (json.dumps([case, [*map(astuple, settings)]]) for case, settings in best.items())
    _FILE.write_text("[\n" + ",\n".join(rows) + "\n]\n")
