"""Resolve a Schema against one site's data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..columns.text import as_number, is_missing
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, OptionError, on_command_line, option, show, show_some, warn
from ..sources.base import Source
from .catalogue import Catalogue, check_folder_order
from .declaration import Declaration, person_of, rules_of
from .declared import (
    ClassWeight,
    Date,
    Days,
    DeclaredCategory,
    DeclaredLabel,
    MissingFlag,
    Quantity,
)
from .dtypes import Dtypes
from .encode import NamedSchema, fields_of
from .fields import Field
from .matrix import Matrix
from .outcomes import Amount, Event, Pair, TimeToEvent
from .rules import Rule


def bind(
    schema: Declaration,
    columns: Mapping[str, Any],
    dtype: torch.dtype | None,
    source: Source,
) -> NamedSchema:
    """Fields that the data lacks are left out, and listed with its other problems later."""
    binder = _Binder(columns, dtype or torch.float32, source)
    inputs: list[Any] = []
    scalars: list[Field] = []
    for name, rule in rules_of(schema, "x").items():
        if (field := binder.field(name, rule, "x")) is None:
            continue
        if rule.shape:
            inputs.append(field)
            continue
        inputs += [scalars] * (not scalars)  # the matrix stands where its first field does
        scalars.append(field)
        if rule.missing == "flag" and rule.is_quantity:
            scalars.append(field.into(MissingFlag, of=field, missing="error"))
    inputs = [Matrix(tuple(entry)) if entry is scalars else entry for entry in inputs]
    outcomes: list[Any] = []
    w = None
    for name, rule in rules_of(schema, "y").items():
        if (y := binder.outcome(name, rule)) is None:
            continue
        outcomes.append(y)
        if rule.weights is not None:
            w = y.into(ClassWeight, of=y, rule=rule, missing="error")
        if rule.weights == "balanced":
            warn(
                'weights = "balanced" needs the share of each class, so all weights are 1 for now. '
                "List the weights, or fill them in from public data with Schema.fit."
            )
    person = (named := person_of(schema)) and binder.field(named, Rule(), "person")
    answers = [y.path for y in outcomes] + [y.first.path for y in outcomes if isinstance(y, Pair)]
    for field in fields_of(inputs):
        if field.path in answers or (person and field.path[-1] == person.path[-1]):
            raise OptionError(
                f"The feature {show(field.name)} reads the column of the target or of the person. "
                "Correct the schema, or columns."
            )
    x = inputs[0] if len(inputs) == 1 else inputs
    return NamedSchema(
        x=x,
        y=outcomes if len(outcomes) > 1 else next(iter(outcomes), None),
        w=w,
        dtype=dtype,
        declared=schema,
        person=person.path[-1] if person else None,
        absent=binder.absent,
    )


def _could_be_a_time(code: Any) -> bool:
    number = as_number(code) if isinstance(code, str) else code
    return number is not None and number >= 0


class _Binder:
    def __init__(self, columns: Mapping[str, Any], dtype: torch.dtype, source: Source) -> None:
        self._catalogue, self._source, self._dtype = Catalogue(source), source, dtype
        self.absent: dict[str, Exception] = {}
        self._columns = columns

    def outcome(self, name: str, rule: Rule) -> Field | None:
        if not (rule.time or rule.count):
            return self.field(name, rule, "y")
        own = self.field(name, rule, "y") if rule.time else self._amount(name, name, rule, "count")
        if not (column := rule.time or rule.exposure):
            return own and dataclasses.replace(own, dtypes=Dtypes(self._dtype))
        # A status of 9 may mean unknown, but a time of 9 is a time.
        codes = [code for code in rule.missing_codes if not _could_be_a_time(code)]
        beside = Rule(unit=rule.time and rule.unit, missing=rule.missing, missing_codes=codes)
        other = self._amount(name, column, beside, "time" if rule.time else "exposure")
        if own is None or other is None:
            return None
        dtypes = Dtypes(self._dtype)
        if rule.time:
            return own.into(
                TimeToEvent, first=other, second=own, horizon=rule.horizon, dtypes=dtypes
            )
        return own.into(Pair, first=own, second=other, dtypes=dtypes)

    def _amount(self, name: str, column: str, rule: Rule, noun: str) -> Field | None:
        """It is read in full precision, so that the dtype never moves a time over the horizon."""
        rule = dataclasses.replace(rule, centre=0, scale=1)
        if not isinstance(found := self.field(column, rule, "y"), Quantity):
            return None
        title = found.title + f" (the {noun} of {show(name)})" * (noun != "count")
        own: Any = vars(found) | {"name": name, "title": title, "dtypes": Dtypes(torch.float64)}
        return Amount(**own, noun=noun)

    def field(self, name: str, rule: Rule, role: str) -> Field | None:
        own: Any = {"rule": rule, "missing": rule.missing, "windowed": self._source.info.windowed}
        found = [self._locate(column, role) for column in rule.days or [name]]
        if found[0] is None or found[-1] is None:
            return None
        field = found[0].into(Field, dtypes=Dtypes(self._dtype))
        if rule.days:
            start, end = (
                date.into(Date, title=f"{date.title} of {show(name)}", **own)
                for date in (found[0], found[-1])
            )
            return field.into(
                Days, name=name, title=f"field {show(name)}", start=start, end=end, **own
            )
        info = self._catalogue.info(field.path)
        own["marks"] = info.marks
        if info.words_lost and (words := list(filter(is_missing, rule.listed_texts))):
            self.absent[field.title] = DataError(
                f"{field.title} was read as numbers, so a step or a cache has taken "
                f"{show_some(words)} for a missing value. In read_table, pass "
                f"{option('text', [field.path[-1]])}."
            )
        if rule.is_quantity and not rule.event:
            return field.into(Quantity, **own)
        try:
            return self._coded(field, rule, own)
        except DataError as error:
            self.absent[field.title] = error
            return None

    def _coded(self, field: Field, rule: Rule, own: dict[str, Any]) -> Field:
        values, codes = zip(*rule.spellings(), strict=True)
        vocabulary = Vocabulary(values, rule.listing)
        by_position = isinstance(rule.classes, list)
        names = self._catalogue.stored_names(field, vocabulary, partly=not by_position)
        if not rule.classes:
            kind = Event if rule.event else DeclaredCategory
            return field.into(kind, vocabulary=vocabulary, stored_names=names, **own)
        check_folder_order(self._source, field.path, Vocabulary(rule.class_names, "classes"))
        return field.into(
            DeclaredLabel,
            vocabulary=vocabulary,
            stored_names=names,
            labels=codes,
            class_names=rule.class_names,
            from_table=self._catalogue.info(field.path).tabular,
            **own,
        )

    def _locate(self, name: str, role: str) -> Field | None:
        column = self._columns.get(name, name)
        try:
            key = self._catalogue.find(column)
        except DataError as error:
            pair = {name: "COLUMN" if on_command_line.get() else ...}
            fix = f"If the data has another name for it, pass {option('columns', pair)}."
            self.absent[name] = DataError(f"The schema has {show(name)}. {error} {fix}")
            return None
        field = self._catalogue.field(column, key, role, self._dtype)
        renamed = f" (for {show(name)})" * (column != name)
        return field.into(Field, name=name, title=field.title + renamed)
