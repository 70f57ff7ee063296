"""Declared classes and categories: the same code for the same value at every site."""

import collections
from collections.abc import Iterable
from typing import Any

from ..errors import DataError, OptionError, show_some
from .names import NameIndex, loose
from .text import BOOLEANS, as_number, spellings_of
from .types import plain


class Vocabulary:
    """An ordered list of values, matched whatever their letter case or outer spaces."""

    def __init__(self, values: Iterable[Any], noun: str) -> None:
        if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
            raise OptionError(f"{noun} must be an ordered list, not a {type(values).__name__}.")
        self.values = [plain(value) for value in values]
        self.noun = noun
        if not self.values or not all(isinstance(v, str | int | float) for v in self.values):
            raise DataError(f"{noun} must list at least one value, each a text or a number.")
        if repeated := [v for v, count in collections.Counter(self.values).items() if count > 1]:
            raise DataError(f"{noun} lists {show_some(repeated)} more than once.")
        self.are_names = any(isinstance(value, str) for value in self.values)
        self._names = NameIndex(self.values, "declared value")
        self._by_number: dict[float, list[int]] = {}
        for position, value in enumerate(self.values):
            if (number := as_number(value)) is not None:
                for spelling in spellings_of(number):
                    self._by_number.setdefault(spelling, []).append(position)

    @property
    def spells_numbers(self) -> bool:
        return bool(self._by_number)

    def candidates(self, value: Any) -> list[int]:
        """Return the positions that a value could mean."""
        if (value := plain(value)) is None:
            return []
        number = BOOLEANS.get(loose(value), as_number(value))
        by_number = [] if number is None else self._by_number.get(number, [])
        if isinstance(value, str):
            return self._names.matches(value) or by_number
        # A number has lost its spelling, so "250" and "250.0" are both candidates for it.
        return by_number or self._names.matches(value)

    def position(self, value: Any) -> int:
        """Return a value's position, or -1 if it has none or several."""
        found = self.candidates(value)
        return found[0] if len(found) == 1 else -1
