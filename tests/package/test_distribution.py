"""The distribution contains every package. An editable install hides one that is missing."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_setup_cfg_lists_every_package():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    directories = (x.parent.relative_to(ROOT) for x in ROOT.glob("helion_pallas/**/__init__.py"))
    expected = {"helion_pallas.examples", *(".".join(x.parts) for x in directories)}
    assert set(settings["options"]["packages"].split()) == expected
