"""What each name in a schema stands for, in some rows of a site's main table."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.names import loose
from ..errors import OptionError, on_command_line, option, show, show_some
from ..pipes.persons import person_codes
from ..schema.declaration import Declaration, all_rules, person_of, rules_of
from ..schema.expression import parse
from ..schema.rules import Rule
from ..sources.adapt import as_source
from ..sources.base import Source
from .column import Column, key_of
from .evaluation import Evaluator, between
from .linked import Linked, Persons
from .local import Local
from .raw_table import RawTable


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
        self._rules = {loose(name): rule for name, rule in all_rules(schema).items()}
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
        rule = self._rules.get(loose(name), Rule())
        names = [name, *(rule.days or ())]
        is_ours = rule.is_derived or rule.censored or rule.is_file
        return is_ours or any(
            loose(n) in self._derived or self.main.local(n).changes_cells for n in names
        )

    def of(self, name: str, rows: np.ndarray) -> Column:
        if (rule := self._rules.get(loose(name))) is None:
            return self.main.column(name).take(rows)

        def part(other: str) -> Column:
            is_own = loose(other) == loose(name)
            found = (
                self.main.column(name).take(rows).under(rule) if is_own else self.of(other, rows)
            )
            return found.dated(rule.date_format)

        def date(other: str) -> Column:  # which no field is, so a field may bear its name
            return (
                part(other) if loose(other) in self._derived else self.main.column(other).take(rows)
            )

        if dates := rule.days or rule.years:
            start, end = (date(one).under(rule).dates() for one in dates)
            return Column.of_numbers(between("days" if rule.days else "years", start, end))
        if rule.formula:
            found = Evaluator(part, len(rows)).column(parse(rule.formula)).under(rule)
        elif rule.table:
            of = date(rule.of).dated(rule.date_format).dates() if rule.of else None
            found = self._linked_to(name, rule).values(self.persons.codes[rows], of)
        else:
            found = part(name)
        levels = list(rule.categories or rule.classes or ())
        merged = {key_of(value): key_of(levels[code]) for value, code in rule.spellings() if levels}
        return dataclasses.replace(found, merged=merged)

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
