"""A site's raw rows, and the columns that its curator is given."""

import contextlib
import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cohort.shaping import Shaped, shape
from ..columns.types import bare
from ..errors import DataError
from ..formats.table_file import TableFile
from ..formats.table_options import TableOptions
from ..formats.tables import read_table_file
from ..pipes.pipe import Pipe
from ..privacy.core.rows import STAGE, Rows
from ..schema.coded import OneHot
from ..schema.declaration import cohort_of
from ..schema.declared import MissingFlag
from ..schema.findings import Findings
from ..schema.outcomes import Pair
from ..schema.rules import Rule
from ..schema.scan import NothingLeft, complete_rows, fetch
from ..schema.schema import Schema, rules_of
from ..sources.adapt import as_source
from ..sources.base import index_chunks
from ..sources.combine import View
from .definition import SITE

_SCALAR_ROWS, _OTHER_ROWS = 2**16, 256


@dataclasses.dataclass(frozen=True)
class Export:
    """The main table, the site's own names and spellings, and its linked tables."""

    rows: Any
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tables: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def shaped(self, schema: Schema) -> Shaped:
        """Single numbers are read as they are before any centre and scale."""
        if not len(whole := as_source(self.rows)):
            raise DataError("The dataset is empty: it has no data rows.")
        return shape(unscaled(schema), whole, self.columns, self.tables, torch.float64)


def read_export(path: str | os.PathLike[str], **options: Any) -> Pipe:
    """Read a table as `read_table` does, but so that no cell decides how another is read.

    Otherwise one person's "<5" would turn a column to text, and could change everybody's values.
    """
    file = TableFile(Path(path).expanduser())
    apart = TableOptions(**options, cell_by_cell=True, doubts_quotes="quote" not in options)
    return Pipe(read_table_file(file, apart))


def opened(rows: Any) -> Any:
    return read_export(rows) if isinstance(rows, str | os.PathLike) else rows


class Encoded(NamedTuple):
    """`columns` are as in `Rows`, such as `x.NAME` and `time.NAME`. They hold the rows `kept`.

    `stages` has, for each person of the export, how many of the steps in `flow_of` they passed.
    """

    columns: dict[str, np.ndarray]
    persons: np.ndarray | None
    ids: Sequence[Hashable]
    kept: np.ndarray
    stages: np.ndarray


def encode(schema: Schema, export: Export | Shaped) -> Encoded:
    bound, whole, picked, passed, values = (
        export.shaped(schema) if isinstance(export, Export) else export
    )
    source, kept, findings = whole, np.arange(len(whole)), Findings(bound.absent)
    if dropping := [field for field in bound.fields if field.missing == "drop"]:
        with contextlib.suppress(NothingLeft):  # which is then reported field by field
            source = View(whole, kept := complete_rows(whole, dropping)[0])
    is_light = source.info.columnar and not any(field.is_array for field in bound.fields)
    parts: dict[str, list[np.ndarray]] = {}
    for rows in index_chunks(len(source), _SCALAR_ROWS if is_light else _OTHER_ROWS):
        fetched = fetch(source, bound.fields, rows, findings)
        encoded = [field.encode(fetched) for field in bound.fields]
        if findings.errors or findings.problems:
            continue
        for field, cells in zip(bound.fields, encoded, strict=True):
            own = parts.setdefault(f"{field.role}.{field.name}", [])
            if isinstance(field, MissingFlag):
                own[-1] = np.where(_array(cells), np.nan, own[-1])
            else:
                own.append(cells.numpy(force=True) if isinstance(field, Pair) else _array(cells))
    findings.conclude()
    columns = {key: np.concatenate(parts.pop(key)) for key in list(parts)}
    for name, rule in rules_of(schema, "y").items():
        columns |= outcome_columns(name, rule, columns[f"y.{name}"])
    kept = kept if picked is None else picked[kept]
    passed[kept] += 1
    if bound.person is None:
        return Encoded(columns, None, (), kept, passed)
    np.maximum.at(
        stages := np.zeros(len(values.persons.ids), np.int16), values.persons.codes, passed
    )
    return Encoded(columns, values.persons.codes[kept], values.persons.ids, kept, stages)


def flow_of(schema: Schema) -> list[str]:
    """Return what a person must pass to be in the study, in order."""
    return [*cohort_of(schema)[0], "has every value that is needed"]


def outcome_columns(name: str, rule: Rule, served: np.ndarray) -> dict[str, np.ndarray]:
    """Return a curator's columns for one outcome, as it is served."""
    if rule.time or rule.exposure:
        first, second = served.reshape(-1, 2).T.copy()
        if rule.time:
            return {f"y.{name}": second.astype(np.int64), f"time.{name}": first}
        return {f"y.{name}": first, f"exposure.{name}": second}
    return {f"y.{name}": served} | (
        {f"exposure.{name}": np.ones(len(served))} if rule.count else {}
    )


def _array(values: Any) -> np.ndarray:
    if isinstance(values, OneHot):
        return values.codes.to(torch.int32).numpy(force=True)
    is_array = (values := bare(values)).ndim > 1 and values.is_floating_point()
    return (values.float() if is_array else values).numpy(force=True)


def unscaled(schema: Schema) -> Schema:
    table = schema.to_dict()
    for role in "xy":
        for name, rule in rules_of(schema, role).items():
            table[role][name].pop("weights", None)
            if rule.kind == "number":
                missing = "flag" if rule.missing == "fill" else rule.missing
                table[role][name] |= {"centre": 0, "scale": 1, "missing": missing}
    return Schema(table)


def no_rows(schema: Schema) -> Rows:
    """Return the columns with nothing in them, on which a query shows the size of its sum."""
    columns = {
        f"{role}.{name}": np.zeros((0, *(rule.shape or ())), float if rule.is_quantity else int)
        for role in "xy"
        for name, rule in rules_of(schema, role).items()
    }
    for name, rule in rules_of(schema, "y").items():
        columns |= {f"time.{name}": np.zeros(0), f"y.{name}": np.zeros(0, int)} if rule.time else {}
        columns |= {f"exposure.{name}": np.zeros(0)} if rule.count else {}
    columns[SITE] = columns[STAGE] = np.zeros(0, int)
    return Rows(columns, np.zeros(0, int), np.zeros(0, int), lambda *_: np.zeros((1, 0)))
