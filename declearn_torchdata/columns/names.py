"""Match names and declared values the way people type them."""

import difflib
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ..errors import DataError, show, show_some


def loose(name: Any) -> str:
    """Drop the differences that people do not see: letter case and outer spaces."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def as_names(names: str | Iterable[str]) -> list[str]:
    """Take one name for a list of one, and not for its letters."""
    return [names] if isinstance(names, str) else list(names)


class NameIndex:
    """Finds a name among candidates: exactly, or else loosely where that is unambiguous."""

    def __init__(self, names: Iterable[Hashable], noun: str = "field") -> None:
        self.names = list(names)
        self._noun = noun
        self._by_loose_name: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._by_loose_name.setdefault(loose(name), []).append(position)

    def matches(self, wanted: Any) -> list[int]:
        near = self._by_loose_name.get(loose(wanted), [])
        return [position for position in near if self.names[position] == wanted] or near

    def find(self, wanted: Any, hint: str = "") -> int:
        found = self.matches(wanted)
        if len(found) == 1:
            return found[0]
        if found:
            candidates = show_some(self.names[position] for position in found)
            raise DataError(
                f"{show(wanted)} is ambiguous: it matches each {self._noun} of {candidates}. "
                "Rename one of them."
            )
        raise DataError(f"There is no {self._noun} {show(wanted)}. {hint or self._offer(wanted)}")

    def _offer(self, wanted: Any) -> str:
        close: Sequence[str] = difflib.get_close_matches(loose(wanted), self._by_loose_name)
        if not close:
            return f"Choose among: {show_some(self.names, 12)}."
        names = [self.names[self._by_loose_name[name][0]] for name in close]
        return f"The closest names are: {show_some(names)}."
