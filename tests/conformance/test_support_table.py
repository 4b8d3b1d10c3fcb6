"""docs/conformance.md holds the tables that the corpus and the recorded outcomes give."""

import re
from pathlib import Path

from tests.conformance.support_table import format_tables

PAGE_PATH = Path(__file__).parents[2] / "docs" / "conformance.md"


def test_the_page_is_current(assert_golden):
    text = PAGE_PATH.read_text(encoding="utf-8")
    for name, table in format_tables().items():
        table_regex = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text, count = re.subn(table_regex, f"{table}\n\n", text, count=1, flags=re.DOTALL)
        assert count == 1
    assert_golden(PAGE_PATH, text)
