"""What each name in a schema stands for, in some rows of a site's main table."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.names import loose
from ..columns.text import as_number
from ..errors import OptionError, on_command_line, option, show, show_some
from ..pipes.persons import person_codes
from ..schema.declaration import Declaration, all_rules, person_of, rules_of
from ..schema.expression import names_in, parse
from ..schema.rules import Rule
from ..sources.adapt import as_source
from ..sources.base import Source
from .column import Column
from .evaluation import Evaluator, between
from .linked import Linked, Persons
from .local import Local
from .raw_table import RawTable


def beside_outcomes(schema: Declaration) -> dict[str, Rule]:
    """Return the times and exposures. A status of 9 may mean unknown, but a time of 9 is a time."""
    found: dict[str, Rule] = {}
    for rule in rules_of(schema, "y").values():
        codes = [c for c in rule.missing_codes if (number := as_number(c)) is None or number < 0]
        found |= {name: Rule(missing_codes=codes) for name in (rule.time, rule.exposure) if name}
    return found


class Values:
    """A name is a field or, failing that, a column. Within a field, its own name is the column."""

    def __init__(
        self,
        schema: Declaration,
        source: Source,
        entries: Mapping[str, Local],
        tables: Mapping[str, Any],
    ) -> None:
        self.main, self._person = RawTable(source, entries), person_of(schema)
        rules = beside_outcomes(schema) | all_rules(schema)
        self._rules = {loose(name): rule for name, rule in rules.items()}
        self._derived = set(map(loose, rules_of(schema, "derived")))
        self._entries, self._given = entries, {loose(name): rows for name, rows in tables.items()}
        self._tables: dict[str, RawTable] = {}
        self._linked: dict[str, Linked] = {}
        named = {loose(rule.table) for rule in self._rules.values() if rule.table}
        if unused := [name for name in tables if loose(name) not in named]:
            raise OptionError(
                f"The schema names no table {show_some(unused)}. It has: "
                f"{show_some(named) or 'none'}."
            )

    @functools.cached_property
    def persons(self) -> Persons:
        assert self._person
        return Persons(*person_codes(self.main.source, self.main.key(self._person)))

    def is_reworked(self, name: str) -> bool:
        """Whether it is other than a column's cells as they are."""
        names = [name, *(self._rules.get(loose(name), Rule()).days or ())]
        rules = [self._rules.get(loose(one), Rule()) for one in names]
        return any(rule.is_derived or rule.censored or rule.is_file for rule in rules) or any(
            loose(n) in self._derived or self.main.local(n).changes_cells for n in names
        )

    def of(self, name: str, rows: np.ndarray) -> Column:
        return self._once(name, rows, {})

    def _once(self, name: str, rows: np.ndarray, made: dict[str, Column]) -> Column:
        """However often fields name each other, each is worked out once."""
        if loose(name) not in made:
            made[loose(name)] = self._make(name, rows, made)
        return made[loose(name)]

    def _make(self, name: str, rows: np.ndarray, made: dict[str, Column]) -> Column:
        if (rule := self._rules.get(loose(name))) is None:
            return self.main.column(name).take(rows)

        def part(other: str) -> Column:
            if loose(other) == loose(name):
                return self.main.column(name).take(rows).under(rule)
            found = self._once(other, rows, made)
            return found.dated(rule.date_format)

        def date(other: str) -> Column:  # which no field is, so a field may bear its name
            return (
                part(other) if loose(other) in self._derived else self.main.column(other).take(rows)
            )

        if dates := rule.days or rule.years:
            start, end = (date(one).under(rule).dates(on_clock=not rule.days) for one in dates)
            return Column.of_numbers(between("days" if rule.days else "years", start, end))
        if rule.formula:
            # These come first, so that the depths of the formulas in a chain do not add up.
            parts = {one: part(one) for one in dict.fromkeys(names_in(parse(rule.formula)))}
            found = Evaluator(parts.__getitem__, len(rows)).column(parse(rule.formula)).under(rule)
        elif rule.table:
            of = date(rule.of).dated(rule.date_format).dates(on_clock=True) if rule.of else None
            found = self._linked_to(name, rule).values(self.persons.codes[rows], of)
        else:
            found = part(name)
        return found.listing(rule)

    def _linked_to(self, name: str, rule: Rule) -> Linked:
        assert rule.table and self._person
        if (key := loose(rule.table)) not in self._given:
            flag, file = ("table", "FILE") if on_command_line.get() else ("tables", ...)
            raise OptionError(
                f"The schema needs the table {show(rule.table)}. Pass "
                f"{option(flag, {rule.table: file})}, or name it under [tables] in the site's file."
            )
        if key not in self._tables:
            self._tables[key] = RawTable(as_source(self._given[key]), self._entries, rule.table)
        if loose(name) not in self._linked:
            local, table = self.main.local(name), self._tables[key]
            self._linked[loose(name)] = Linked(name, rule, local, table, self._person, self.persons)
        return self._linked[loose(name)]
