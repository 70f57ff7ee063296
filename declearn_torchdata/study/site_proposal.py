"""Propose a site's file for an export that does not fit. What is not certain is left to fill in."""

import ast
import collections
import contextlib
import dataclasses
import difflib
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..cohort.column import Column, key_of
from ..cohort.local import Local, local_of
from ..cohort.raw_table import RawTable
from ..cohort.values import Values
from ..columns.dates import seconds_of
from ..columns.names import loose
from ..columns.text import is_missing
from ..columns.vocabulary import Vocabulary
from ..errors import OWN_ERRORS, DataError, show, show_some
from ..schema.catalogue import Catalogue
from ..schema.declaration import Declaration, all_rules, cohort_of, person_of
from ..schema.expression import OF_DATES, is_text, names_in, parse
from ..schema.rules import Rule
from ..sources.adapt import as_source
from .draft.columns import DATE_FORMATS
from .draft.file import as_comment, as_toml
from .site_file import SiteFile

_BLANK = "FILL IN"  # which is refused if it is left, where an empty text would count as missing
_MAX_SPELLINGS, _MAX_CELLS, _MAX_DATES = 30, 10_000, 300
_FORMATS = [*DATE_FORMATS, "%d.%m.%y", "%Y%m%d"]
_ADVICE = re.compile(r"--(encoding) ([\w-]+)|--(skip-rows) (\d+)")


@dataclasses.dataclass
class _Need:
    """A column that the schema reads, and the texts that it is compared with."""

    is_date: bool = False
    date_format: str | None = None
    texts: list[str] = dataclasses.field(default_factory=list)


def proposal(schema: Declaration, rows: Any, site: SiteFile) -> str:
    """Return `site` with what it seems to lack, as TOML, or nothing if no more can be said."""
    draft = _Draft(schema, rows, site)
    with warnings.catch_warnings(action="ignore"):
        for table, needs in _needs(schema).items():
            with contextlib.suppress(*OWN_ERRORS):
                draft.look_at(table, needs)
        for name, rule in all_rules(schema).items():
            with contextlib.suppress(*OWN_ERRORS):
                draft.check(name, rule)
    return draft.text() if draft.notes else ""


def _needs(schema: Declaration) -> dict[str, dict[str, _Need]]:
    """Return them by table. The main one has no name."""
    needs = collections.defaultdict[str, Any](lambda: collections.defaultdict(_Need))
    rules, (keep, row), person = all_rules(schema), cohort_of(schema), person_of(schema)
    made = {loose(name) for name, rule in rules.items() if rule.is_derived or rule.days}

    def note(table: str, *names: str | None, dated: Rule | None = None) -> None:
        for name in filter(None, names):
            need = needs[table][name]
            if dated:
                need.is_date, need.date_format = True, need.date_format or dated.date_format

    def read(table: str, text: str, rule: Rule, own: str = "") -> None:
        def columns(node: ast.AST) -> list[str]:
            return [n for n in names_in(node) if table or loose(n) not in made - {loose(own)}]

        note(table, *columns(parse(text)))
        for node in ast.walk(parse(text)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in OF_DATES:
                note(table, *columns(node), dated=rule)
            elif isinstance(node, ast.Compare) and len(names := columns(node)) == 1:
                texts = [str(n.value) for n in ast.walk(node) if is_text(n) and hasattr(n, "value")]
                if any(seconds_of(one, None) > -np.inf for one in texts):
                    note(table, *names, dated=rule)
                else:
                    needs[table][names[0]].texts += texts

    note("", person)
    for name, rule in rules.items():
        note("", *(one for one in (name, rule.time, rule.exposure) if loose(one) not in made))
        note("", *(rule.days or rule.years or ()), rule.of, dated=rule)
        if rule.formula:
            read("", rule.formula, rule, name)
        if rule.table:
            note(rule.table, person, rule.column)
            note(rule.table, rule.order, dated=rule)
            read(rule.table, rule.where or "1", rule)
        elif loose(name) not in made:
            needs[""][name].texts += rule.listed_texts
    for test in keep:
        read("", test, Rule())
    note("", *(name for name in row.values() if loose(name) not in made), dated=Rule())
    return dict(sorted(needs.items()))


class _Draft:
    def __init__(self, schema: Declaration, rows: Any, site: SiteFile) -> None:
        self._schema, self._rows, self._site = schema, rows, site
        self._opened: dict[str, Any] = {}
        self._hidden: dict[str, dict[str, Any]] = {}
        self.notes = collections.defaultdict[tuple[str, str], list[str]](list)

    def look_at(self, table: str, needs: Mapping[str, _Need]) -> None:
        given = next((name for name in self._site.tables if loose(name) == loose(table)), "")
        if table and not given:
            return self.notes["tables", table].append(f'Name its file: {_key(table)} = "FILE"')
        self._opened[given] = source = self._open(given)
        raw, found = RawTable(source, self._entries(), table), {}
        for name in needs:
            with contextlib.suppress(DataError):
                found[name] = raw.key(name)
        free = [key for key in Catalogue(source).keys if key not in found.values()]
        lacking = {name: need for name, need in needs.items() if name not in found}
        prefix = f"{table}." * bool(table)
        # A stay's id looks much like a person's, and ε would then cover one stay.
        guessable = {n: need for n, need in lacking.items() if n != person_of(self._schema)}
        for name, key in _likely(raw, guessable, free).items():
            self._set(prefix + name, "The column is a guess: check it.", column=key)
            found[name] = key
            free.remove(key)
        for at, name in enumerate(name for name in lacking if name not in found):
            said = self.notes["fields", prefix + name]
            if not at:
                said.append(
                    f"Fill these in, and remove the #. Columns left: {show_some(free, 40)}."
                )
            said.append(f'{_key(prefix + name)} = "{_BLANK}"')
        cells = {name: _cells(raw.column(name, Local(key))) for name, key in found.items()}
        if _has_decimal_commas([cell for own in cells.values() for cell in own]):
            marks = raw.column("", Local(next(iter(found.values())))).marks
            if marks[0] != "," and self._set_reading(given, "decimal", ","):
                self._opened[given] = self._open(given)
        for name, own in cells.items():
            local = RawTable(source, self._entries(), table).local(name)
            entry = prefix + name
            if table and loose(entry) not in self._entries():  # it will hide the shared entry
                self._hidden[entry] = {
                    k: v for k, v in vars(local).items() if v != vars(Local())[k]
                }
            if needs[name].is_date:
                self._date(entry, own, local.date_format or needs[name].date_format)
            elif loose(name) not in map(loose, all_rules(self._schema)) or table:
                self._compared(entry, own, needs[name].texts, local)

    def check(self, name: str, rule: Rule) -> None:
        """Look at a field's values, as they are with what is proposed so far."""
        if "" not in self._opened or rule.formula or rule.days or rule.years or rule.shape:
            return
        tables = {table: rows for table, rows in self._opened.items() if table}
        values = Values(self._schema, self._opened[""], self._entries(), tables)
        column = values.of(name, np.arange(len(values.main)))
        if (rule.categories or rule.classes) and not rule.other:
            known = Vocabulary([value for value, _ in rule.spellings()], rule.listing)
            cells = {key_of(cell): cell for cell in _cells(column) if not known.candidates(cell)}
            levels = show_some(rule.categories or rule.classes or (), _MAX_SPELLINGS)
            if len(cells) > _MAX_SPELLINGS:
                self.notes["fields", name].append(f"Its column holds little like {levels}.")
            elif cells:
                blanks = {cell: _BLANK for cell in cells.values() if cell != _BLANK}
                why = f"Replace each {_BLANK} by one of {levels}."
                self._set(name, why, values={**column.local.values, **blanks})
        elif rule.range and not np.isnan(numbers := column.numbers()).all():
            if not rule.range[0] <= (median := np.nanmedian(numbers)) <= rule.range[1]:
                bounds = f"{list(rule.range)} {rule.unit or ''}".strip()
                self.notes["fields", name].append(
                    f"The median of {name} is {median:g}, outside {bounds}. If the unit differs, "
                    f"convert it, as in {_key(name)} = {{ factor = 0.1 }}."
                )

    def _open(self, table: str) -> Any:
        """Follow the reader's own advice, as long as it is new."""
        while True:
            try:
                return as_source(self._site.linked(table) if table else self._site.main(self._rows))
            except DataError as error:
                advice = _ADVICE.search(str(error))
                key, value = filter(None, advice.groups()) if advice else ("", "")
                typed = int(value) if key == "skip-rows" else value
                if not (key and self._set_reading(table, key.replace("-", "_"), typed)):
                    raise

    def _set_reading(self, table: str, key: str, value: Any) -> bool:
        site = self._site
        own = site.tables[table] if table else site.read
        if key in own or not isinstance(own.get("file", self._rows), str | os.PathLike):
            return False
        tables = {**site.tables, table: {**own, key: value}}
        self._site = dataclasses.replace(site, tables=tables) if table else site.under({key: value})
        place = ("tables", table) if table else ("read", key)
        self.notes[place].append(f"{key} is a guess: check it.")
        return True

    def _date(self, name: str, cells: list[str], stated: str | None) -> None:
        unread = [cell for cell in cells[:_MAX_DATES] if np.isnan(seconds_of(cell, stated))]
        cells = cells[:_MAX_DATES] if unread else []
        fitting = [f for f in _FORMATS if all(seconds_of(cell, f) > -np.inf for cell in cells)]
        if not (cells and fitting):
            return
        if len(fitting) == 1 and "%y" not in fitting[0]:  # two digits leave the century open
            return self._set(name, f"It has dates like {show(unread[0])}.", date_format=fitting[0])
        choices = " or ".join(f'{{ date_format = "{spelt}" }}' for spelt in fitting)
        self.notes["fields", name].append(
            f"Dates like {show(unread[0])} are ambiguous. If you know which it is, write "
            f"{_key(name)} = {choices}."
        )

    def _compared(self, name: str, cells: list[str], texts: list[str], local: Local) -> None:
        held = set(map(key_of, [*cells, *local.values.values()]))
        if absent := [text for text in dict.fromkeys(texts) if key_of(text) not in held]:
            self.notes["fields", name].append(
                f"The study asks for {show_some(absent)}, and the column has {show_some(cells)}. "
                f"If it is spelt otherwise, write {_key(name)} = {{ values = {{ SPELLING = "
                f"{as_toml(absent[0])} }} }}."
            )

    def _entries(self) -> dict[str, Local]:
        return {loose(name): local_of(name, own) for name, own in self._site.columns.items()}

    def _set(self, name: str, why: str, **entry: Any) -> None:
        self._site = self._site.under(columns={name: self._hidden.pop(name, {}) | entry})
        self.notes["fields", name].append(why)

    def text(self) -> str:
        lines = ["# A first file for this site. Save it in this folder, check it, and pass it with"]
        lines += ["# --site-file. It quotes your data, and is never sent.", "version = 1"]
        for section, entries in vars(self._site).items():
            notes = {
                loose(n): (n, said) for (part, n), said in self.notes.items() if part == section
            }
            names = {key: name for key, (name, _) in notes.items()} | {loose(n): n for n in entries}
            lines += ["", f"[{section}]"] * bool(names)
            for key, name in names.items():
                lines += map(as_comment, notes.get(key, ("", []))[1])
                lines += [f"{_key(name)} = {_value(entries[name])}"] if name in entries else []
        return "\n".join(lines) + "\n"


def _cells(column: Column) -> list[str]:
    distinct = column.texts().unique()[:_MAX_CELLS].to_pylist()
    return [cell.strip() for cell in distinct if cell and not is_missing(cell)]


def _likely(raw: RawTable, lacking: Mapping[str, _Need], free: list[Any]) -> dict[str, Any]:
    """Pair names with columns, the likeliest first, by their letters or by the texts they hold."""
    scores = []
    for key in free if lacking else ():
        held: set[str] = set()
        with contextlib.suppress(DataError):
            held = set(map(loose, _cells(raw.column("", Local(key)))))
        for name, need in lacking.items():
            holds = len(held & set(map(loose, need.texts))) >= min(2, len(need.texts)) > 0
            scores.append((_likeness(name, key) + 0.6 * holds, name, key))
    chosen: dict[str, Any] = {}
    for score, name, key in sorted(scores, key=lambda one: -one[0]):
        if score >= 0.7 and name not in chosen and key not in chosen.values():
            chosen[name] = key
    return chosen


def _likeness(name: str, key: Any) -> float:
    """Words that both have, as in visit_concept_id and gender_concept_id, prove nothing."""
    ours, theirs = (re.findall(r"[^\W_]+", loose(one)) for one in (name, key))
    if {*ours} - {*theirs} and {*theirs} - {*ours}:
        ours, theirs = [w for w in ours if w not in theirs], [w for w in theirs if w not in ours]
    pairs = (sorted((a, b), key=len) for a in ours for b in theirs)
    is_part = any(len(short) > 2 and long.startswith(short) for short, long in pairs)
    return difflib.SequenceMatcher(None, "".join(ours), "".join(theirs)).ratio() + 0.3 * is_part


def _has_decimal_commas(cells: list[str]) -> bool:
    """1,250 could have grouped digits, so it is no evidence."""
    has_commas = any(re.fullmatch(r"[<>-]?\d+,(\d\d?|\d{4,})", cell) for cell in cells)
    return has_commas and not any(re.fullmatch(r"-?\d+\.(\d\d?|\d{4,})", cell) for cell in cells)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)?", name, re.A) else as_toml(name)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        if [*value] == ["file"]:
            return _value(value["file"])
        spelt = [(as_toml(k) if "." in k else _key(k), _value(own)) for k, own in value.items()]
        return "{ " + ", ".join(map(" = ".join, spelt)) + " }"
    if isinstance(value, os.PathLike):
        return as_toml(os.fspath(value))
    return as_toml("none" if value is None else value)
