"""Apply a finished study's model to a raw export, row for row."""

import collections
import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch
from torch import nn

from ..cohort.local import local_of
from ..cohort.shaping import shape
from ..cohort.values import Values
from ..columns.names import as_names, loose
from ..columns.tree import leaves
from ..errors import DataError, OptionError, show, show_some, warn
from ..formats.typed_cells import spell
from ..privacy.core.queries.targets import Quantity, chances_of, rates_of
from ..schema.catalogue import Catalogue
from ..schema.declaration import Declaration
from ..schema.encode import NamedSchema
from ..schema.findings import Findings, per_field
from ..schema.rules import Rule
from ..schema.scan import fetch
from ..schema.schema import rules_of
from ..sources.adapt import as_source
from ..sources.base import Source, index_chunks, locate, name_row
from ..sources.fields import column_as_written
from .analyses.measured import meaning_notes
from .definition import Study
from .export import read_export
from .run_folder import load_model
from .site_file import SiteFile, read_site_file

NO_MODEL = 'The study has no model. Give it an analysis of kind = "prediction".'
_SCALAR_ROWS, _ARRAY_ROWS, _ROWS_NAMED = 2**15, 128, 5
_NEEDED = ("error", "drop")  # the model never saw a row without such a field
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # in their wide forms too
_SIGNED_NUMBER = re.compile(r"[+-][.,]?\d[\d.,]*(e[+-]?\d+)?", re.I)


def predict(
    run_folder: str | os.PathLike[str],
    data: Any,
    *,
    keep: Sequence[str] = (),
    columns: Mapping[str, Any] | None = None,
    tables: Mapping[str, Any] | None = None,
    site_file: str | os.PathLike[str] | None = None,
    **read_options: Any,
) -> pd.DataFrame:
    """Apply a finished study's model to raw data, which needs no label or person column.

    Nothing is sent and no budget is spent, but a prediction is as private as the row that it is
    made from. If the study has a model of its own, that code is run, so trust the folder as you
    would a script.

    Parameters
    ----------
    run_folder:
        The folder that the command `serve` or `simulate` wrote. docs/topics/study.md describes it.
    data:
        The path of a table, or any data of named fields that `TorchDataset` accepts.
    keep:
        The columns to copy into the result, such as an id. Those of a file are given as text.
    columns, tables:
        The data's names for the schema's fields, and its linked tables, as in `TorchDataset`. A
        table may be a path too.
    site_file:
        The path of this site's own file, which docs/topics/cohort.md describes. The other
        arguments win over it.
    **read_options:
        The options of `read_table`, if `data` is a path.

    Returns
    -------
    The result is a DataFrame with one row for each row of `data`, in the same order. It has the
    kept columns, `prediction`, and `p_CLASS` for each class. A prediction is a class, a quantity in
    its own unit, the risk of an event by the horizon, or an expected count. A count with an
    exposure also has its `rate`. A row that lacks a field whose `missing` is `"error"` or `"drop"`
    stays, with an empty prediction and a warning.

    Examples
    --------
    >>> import pathlib
    >>> _ = pathlib.Path("study.toml").write_text('''
    ... name = "pilot"
    ... sites = ["lyon"]
    ... schema.x.age = { range = [0, 100] }
    ... schema.y.ill = { classes = ["no", "yes"] }
    ... training.rounds = 1
    ... privacy.epsilon = 3
    ... ''')
    >>> rows = {"age": [*range(100)] * 20, "ill": (["no"] * 50 + ["yes"] * 50) * 20}
    >>> _ = dt.run_study("study.toml", {"lyon": rows}, out="run")
    >>> scores = dt.predict("run", {"id": ["a", "b"], "age": [20, 80]}, keep=["id"])
    >>> list(scores.columns), list(scores["prediction"])
    (['id', 'prediction', 'p_no', 'p_yes'], ['no', 'yes'])
    """
    study, module = load_model(run_folder)
    site = read_site_file(site_file, study.schema)
    return score(study, module, data, keep, columns, tables, read_options, site)


def score(
    study: Study,
    module: nn.Module | None,
    data: Any,
    keep: Sequence[str],
    columns: Mapping[str, Any] | None,
    tables: Mapping[str, Any] | None,
    options: dict[str, Any],
    site: SiteFile | None = None,
) -> pd.DataFrame:
    if module is None:
        raise OptionError(NO_MODEL)
    if options and not isinstance(data, str | os.PathLike):
        raise OptionError(
            f"The options {show_some(options)} are for reading a file. Pass a path, or remove them."
        )
    site = (site or SiteFile()).under(options, tables, columns)
    read_options = dict(site.read)
    keep, columns, target = as_names(keep), site.columns, study.target[1]
    made = [
        "prediction",
        *(f"p_{name}" for name in target.class_names),
        *["rate"] * bool(target.exposure),
    ]
    headers = collections.Counter(map(loose, [*keep, *made]))
    if clashes := [name for name in keep if headers[loose(name)] > 1]:
        raise OptionError(
            f"The result would have two columns named {show(clashes[0])}. Leave it out of keep, or "
            "rename it in the data."
        )
    own_names = {loose(name): local_of(name, own).column for name, own in columns.items()}
    kept = {name: own_names.get(loose(name)) or name for name in keep}
    source = _open(data, read_options)
    decimal = read_options.get("decimal", ".") if isinstance(data, str | os.PathLike) else None
    # A column that `numeric` lists has lost its spelling.
    is_respelt = kept and read_options.pop("numeric", None)
    as_written = _open(data, read_options) if is_respelt else source
    result = {name: _copied(as_written, own, decimal) for name, own in kept.items()}

    linked = {name: site.linked(name) for name in site.tables}
    bound, source, *_, values = shape(study.schema, source, columns, linked, None, _features(study))
    lacking = _check(study, bound, source)
    answers = _answers(_outputs(study, module, bound, source, lacking), target, lacking)
    if target.exposure:
        answers.insert(0, answers[0] * _exposures(values, target.exposure))
    for note in meaning_notes(*study.target):
        warn(note)
    result |= zip(made, answers, strict=True)
    frame = pd.DataFrame(result)
    return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame


def write_csv(frame: pd.DataFrame, file: TextIO) -> None:
    """Write a table, with an apostrophe before any text that a spreadsheet would run."""
    header = texts = list(map(_inert, frame.columns))
    safe = frame.set_axis(range(len(header)), axis=1)
    for position in safe.select_dtypes(exclude="number"):
        cells = list(map(_inert, safe[position]))
        safe[position], texts = pd.Series(cells, safe.index, object), texts + cells
    # Python leaves a lone carriage return unquoted, and a spreadsheet would start a row there.
    has_return = any(isinstance(text, str) and "\r" in text for text in texts)
    quoting = csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
    safe.to_csv(file, header=header, index=False, lineterminator="\n", quoting=quoting)


def _inert(cell: Any) -> Any:
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def as_typed(cell: str) -> str:
    """Undo what `write_csv` did to a text."""
    return cell[1:] if cell[:1] == "'" and _inert(cell[1:]) == cell else cell


def _open(data: Any, options: dict[str, Any]) -> Source:
    if isinstance(data, str | os.PathLike):
        return as_source(read_export(data, **options))
    if not len(source := as_source(data)):
        raise DataError("The data has no rows to predict from.")
    return source


def _copied(source: Source, name: str, decimal: str | None) -> pd.Series:
    """Numbers are spelt out if there is a `decimal` mark, as for a file."""
    catalogue = Catalogue(source)
    path = catalogue.field(name, catalogue.find(name), "x", None).path
    values = column_as_written(source, path).rows(np.arange(len(source)))
    if decimal:
        values = [spell(v, decimal) if type(v) in (int, float) else v for v in values]
    # Beside a gap or a float, pandas would round a long integer.
    return pd.Series(values, dtype=object if len(set(map(type, values))) > 1 else None)


def _features(study: Study) -> Declaration:
    """Leave out all but the features, and fill what training would not: every row stays."""
    features = study.schema.to_dict()["x"]
    for entry in features.values():
        if entry.get("missing", "error") in _NEEDED:
            entry["missing"] = "fill"
    return Declaration({"x": features})


def _check(study: Study, bound: NamedSchema, source: Source) -> np.ndarray:
    """Refuse data that does not fit. Return which rows lack a field that the model needs."""
    findings, lacking = Findings(bound.absent), np.zeros(len(source), bool)
    rules = rules_of(study.schema, "x")
    for rows in _chunks(bound, source):
        fetched = fetch(source, bound.fields, rows, findings)
        for field in bound.fields:
            if field.encode(fetched) is not None and rules[field.name].missing in _NEEDED:
                lacking[rows[field.missing_rows(fetched)]] = True
    needed = [name for name, rule in rules.items() if rule.missing in _NEEDED]
    counts: Any = {name: count for name in needed if (count := findings.filled.pop(name, 0))}
    findings.conclude()
    if len(rows := np.flatnonzero(lacking)):
        named = ", ".join(name_row(source, int(row)) for row in rows[:_ROWS_NAMED])
        warn(
            f"{len(rows)} of {len(source)} rows have no prediction, for missing values "
            f"({per_field(counts)}): {named}{' and more' * (len(rows) > _ROWS_NAMED)}."
        )
    return lacking


def _exposures(values: Values, name: str) -> np.ndarray:
    try:
        column = values.of(name, np.arange(len(values.main)))
    except DataError:
        warn(f"The data has no {show(name)}, so each count is predicted for one unit of it.")
        return np.ones(len(values.main))
    return column.numbers()


def _chunks(bound: NamedSchema, source: Source) -> Iterator[np.ndarray]:
    has_arrays = any(field.is_array for field in bound.fields)
    return index_chunks(len(source), _ARRAY_ROWS if has_arrays else _SCALAR_ROWS)


def _outputs(
    study: Study, module: nn.Module, bound: NamedSchema, source: Source, lacking: np.ndarray
) -> torch.Tensor:
    """Rows that are `lacking` are not served: a gap would turn token ids to floats."""
    selected, parts = source.select(bound.selectors), []
    for chunk in _chunks(bound, source):
        if len(rows := chunk[~lacking[chunk]]):
            (x,) = bound.encode(selected.take(rows), locate(source, rows))
            parts.append(outputs_of(module, list(leaves(x))))
    found = torch.cat(parts or [torch.zeros(0, len(study.target[1].class_names) or 1).double()])
    outputs = found.new_zeros(len(source), found.shape[1])
    outputs[torch.from_numpy(~lacking)] = found
    return outputs


def outputs_of(module: nn.Module, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a row of outputs for each row. Floats have 32 bits, as they had in training."""
    with torch.no_grad():
        outputs = module(*(x.float() if x.is_floating_point() else x for x in inputs))
    return outputs.reshape(len(inputs[0]), -1).double()


def _answers(outputs: torch.Tensor, target: Rule, lacking: np.ndarray) -> list[Any]:
    """Return the predictions, then the probabilities of each class."""
    values = outputs.numpy().T
    if target.time or target.count:
        return [
            np.where(lacking, np.nan, chances_of(values)[1] if target.time else rates_of(values[0]))
        ]
    if target.classes is None:
        assert target.range
        (centre, scale), (low, high) = target.scaling, target.range
        own = Quantity("", centre, scale, 1, (low, high), target.log)
        return [np.where(lacking, np.nan, own.in_own_unit(values[0] * scale + centre))]
    chances = np.where(lacking, np.nan, chances_of(values)).T
    likeliest = np.where(np.isnan(chances).any(axis=1), -1, chances.argmax(axis=1))
    return [pd.array(list(target.classes)).take(likeliest, allow_fill=True), *chances.T]
