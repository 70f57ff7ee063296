"""Pick a schema's cohort, add its derived columns, and bind the schema to the result."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..columns.names import NameIndex, loose
from ..encoders.folder import pinned
from ..errors import DataError, OptionError, show, show_some, warn
from ..schema.binding import bind
from ..schema.declaration import Declaration, all_rules, cohort_of, names_of, person_of, rules_of
from ..schema.encode import NamedSchema
from ..schema.expression import parse
from ..schema.rules import DERIVING, Rule
from ..sources.adapt import as_source
from ..sources.base import Source
from ..sources.combine import View, Zip
from ..sources.table import Table
from .files import file_column, text_column, with_files
from .linked import ranking
from .local import Local, local_of
from .raw_table import passing
from .values import Values, beside_outcomes


class Shaped(NamedTuple):
    """`source` has the main table's `rows`. `passed` counts the keep rules that each row passed."""

    schema: NamedSchema
    source: Source
    rows: np.ndarray | None
    passed: np.ndarray
    values: Values


def shape(
    schema: Declaration,
    source: Source,
    columns: Mapping[str, Any] | None,
    tables: Mapping[str, Any] | None,
    dtype: torch.dtype | None,
    served: Declaration | None = None,
) -> Shaped:
    """`served` is a part of the schema, or a variant of it, to bind in its place."""
    entries, served = _entries(schema, columns or {}), served or schema
    if any(rule.encoder for rule in rules_of(served, "x").values()):
        served = type(served)(pinned(served._table))
    values, (keep, row) = Values(schema, source, entries, tables or {}), cohort_of(served)
    table, rules = copy.deepcopy(served._table), _read_by(served)
    reworked = {name: rule for name, rule in rules.items() if values.is_reworked(name)}
    passed = np.zeros(len(source), np.int16)
    if not (keep or row or reworked):  # the usual case, in which each column is read as it is
        return Shaped(_bind(table, entries, dtype, source, served), source, None, passed, values)
    if source.info.windowed:
        raise OptionError(
            "A cohort and derived fields are made of rows, so they cannot follow rolling."
        )
    rows = _cohort(values, keep, row, passed)
    parts, errors = [], dict[str, Exception]()
    taken = {loose(local.column) for local in entries.values()}
    for name, rule in reworked.items():
        key = f"{name} (derived)" if loose(name) in taken else name
        try:
            parts.append(_column(key, name, rule, values, rows, tables or {}))
            entries = {**entries, loose(name): Local(key)}
        except DataError as error:
            errors[str(error)] = error
            _leave_out(table, name)
        for entry in (table[role][name] for role in "xy" if name in table.get(role, {})):
            _settle(entry, rule)
    whole = Zip([*parts, View(source, rows)])
    bound = with_files(_bind(table, entries, dtype, whole, served), rules, whole)
    return Shaped(
        dataclasses.replace(bound, absent={**errors, **bound.absent}, is_shaped=True),
        whole,
        rows,
        passed,
        values,
    )


def _entries(schema: Declaration, columns: Mapping[str, Any]) -> dict[str, Local]:
    index, entries = NameIndex(names_of(schema), "field"), {}
    for name, entry in columns.items():
        try:
            entries[loose(index.names[index.find(name)])] = local_of(name, entry)
        except DataError as error:
            raise OptionError(
                f"columns goes from the schema's names to the data's. {error}"
            ) from None
    rules = all_rules(schema)
    read = {n for r in rules.values() for n in (*(r.days or r.years or ()), r.of, *r.linked_inputs)}
    for name, rule in rules.items():
        is_column = loose(name) in map(loose, [*filter(None, read), *rule.inputs])
        if (rule.days or rule.years or rule.formula) and loose(name) in entries and not is_column:
            raise OptionError(
                f"{show(name)} is worked out by the schema, so a site has no entry for it. Give "
                f"the entry for what it is made of: {show_some(dict.fromkeys(rule.inputs))}."
            )
    return entries


def _read_by(schema: Declaration) -> dict[str, Rule]:
    """Return the fields, and the times and exposures beside the outcomes."""
    return beside_outcomes(schema) | rules_of(schema, "x") | rules_of(schema, "y")


def _cohort(
    values: Values, keep: list[str], row: Mapping[str, str], passed: np.ndarray
) -> np.ndarray:
    rows = np.arange(len(passed))
    for rule in keep:
        rows, unknown = passing(parse(rule), rows, values.of)
        passed[rows] += 1
        if not len(rows):
            raise DataError(
                f"No row is left after the rule {show(rule)}. Check its spellings and units."
            )
        if len(unknown):
            warn(f"Left out {len(unknown)} row(s) that lack a value for the rule {show(rule)}.")
    for which, name in row.items():
        persons = values.persons.codes[rows]
        ranked = ranking(persons, values.of(name, rows).order(), which == "last")
        edge = {"prepend" if which == "first" else "append": -1}
        rows = np.sort(rows[ranked[np.diff(persons[ranked], **edge) != 0]])
    return rows


def _column(
    key: str, name: str, rule: Rule, values: Values, rows: np.ndarray, tables: Mapping[str, Any]
) -> Source:
    column = values.of(name, rows)
    if rule.text:
        return Zip([text_column(column)], dict, [key])
    if rule.is_file:
        linked = [tables[own] for own in tables if rule.table and loose(own) == loose(rule.table)]
        table = as_source(linked[0]) if linked else values.main.source
        return Zip([file_column(column, table)], dict, [key])
    if rule.is_quantity and not rule.event:
        return Table([key], [column.numbers()])
    if (column.local.factor, column.local.offset) != (1, 0):
        raise OptionError(f"{show(name)} is no number, so a site gives it values, and no factor.")
    return Table([key], [column.texts()], marks=column.marks)


def _settle(entry: dict[str, Any], rule: Rule) -> None:
    """Leave only what remains to be done with the field's column."""
    for key in (*DERIVING, "days", "date_format"):
        entry.pop(key, None)
    if not (rule.time or rule.exposure):  # whose column has the same codes
        entry.pop("missing_codes", None)
    entry |= {"shape": rule.shape} if rule.is_file else {}


def _leave_out(table: dict[str, Any], name: str) -> None:
    for fields in (table.get(role, {}) for role in "xy"):
        for field, entry in list(fields.items()):
            if name in (field, entry.get("time"), entry.get("exposure")):
                del fields[field]


def _bind(
    table: dict[str, Any],
    entries: Mapping[str, Local],
    dtype: torch.dtype | None,
    source: Source,
    declared: Declaration,
) -> NamedSchema:
    plain = Declaration(table)
    rules = [*rules_of(plain, "x").items(), *rules_of(plain, "y").items()]
    names = [person_of(plain), *(column for name, rule in rules for column in rule.columns(name))]
    own = {name: entries.get(loose(name), Local()).column for name in names if name}
    columns = {name: column for name, column in own.items() if column is not None}
    return dataclasses.replace(bind(plain, columns, dtype, source), declared=declared)
