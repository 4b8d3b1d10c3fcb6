"""The manual's Python snippets run, and its links resolve."""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SLOW_PAGES = {"kernels", "serving"}  # They compile whole examples, which have tests of their own.
SNIPPETS = [
    pytest.param(
        textwrap.dedent(code), id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES)
    )
    for page in PAGES
    if page.stem != "tutorial"  # Its blocks build on each other: see test_tutorial.py.
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet_runs_and_checks_its_result(code, tmp_path):
    assert "assert " in code
    script = tmp_path / "snippet.py"  # Helion reads a kernel's source from its file.
    script.write_text(code, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("snippet", script)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        destination = page.parent / path if path else page
        assert destination.exists(), link
        assert not anchor or anchor in list_anchors(destination), link


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name}) |" not in readme] == []
