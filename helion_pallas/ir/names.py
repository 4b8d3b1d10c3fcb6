"""Generation of unique identifiers from the names in the user's source."""

import keyword
from collections import Counter
from collections.abc import Iterable


class Names:
    """The identifiers in use in one scope."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._used = set(reserved)
        self._last_suffixes = Counter[str]()
        self.local_names: set[str] = set()
        """The names created in this scope, excluding those of enclosing scopes."""

    def create_name(self, name_hint: str) -> str:
        """Reserve and return `name_hint`, with a numeric suffix if it is in use or a keyword."""
        if not name_hint.isidentifier():
            name_hint = "value"
        name = name_hint
        while name in self._used or keyword.iskeyword(name):
            self._last_suffixes[name_hint] += 1
            name = f"{name_hint}_{self._last_suffixes[name_hint]}"
        self._used.add(name)
        self.local_names.add(name)
        return name

    def create_scope(self) -> Names:
        """Return a nested scope, whose new names do not shadow the current names of this one."""
        scope = Names(self._used)
        scope._last_suffixes = self._last_suffixes.copy()
        return scope
