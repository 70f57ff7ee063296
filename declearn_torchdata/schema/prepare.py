"""Make a source ready to serve named fields: drop rows, then encode the rest once or check it."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..columns.tree import leaves
from ..sources.arrays import store_column
from ..sources.base import Source
from ..sources.combine import View, Zip
from ..sources.rows import RowSource
from .encode import NamedSchema
from .findings import Findings
from .matrix import CodedMatrix
from .resolve import restore_integers
from .scan import NothingLeft, complete_rows, each_chunk, fetch

_MOST_MAPPED_VALUES = 2**26  # past this, a mapped file is served in place, batch by batch


class Prepared(NamedTuple):
    source: Source
    schema: NamedSchema
    kept: np.ndarray | None
    is_encoded: bool


def prepare(source: Source, schema: NamedSchema) -> Prepared:
    kept, findings = None, Findings(schema.absent)
    if dropping := [field for field in schema.fields if field.missing == "drop"]:
        # Under a Schema, having no row left is reported field by field, with all else.
        with contextlib.suppress(*[NothingLeft] * (schema.declared is not None)):
            kept, had_missing = complete_rows(source, dropping)
            source, schema = View(source, kept), restore_integers(schema, had_missing)
    info, fields = source.info, schema.fields
    if is_encoded := _worth_storing(source, schema):
        source = _store(schema.assemble(fetch(source, fields, np.arange(len(source)), findings)))
    else:
        asked = schema.declared is not None or any(field.missing != "error" for field in fields)
        if asked or (info.columnar and info.windowed):
            for field, fetched in each_chunk(source, fields, findings):
                field.encode(fetched)
        source = source.select(schema.selectors)
    findings.conclude()
    return Prepared(source, schema, kept, is_encoded)


def _worth_storing(source: Source, schema: NamedSchema) -> bool:
    """Windows would repeat each row, and images or a large file would be copied for no gain."""
    info, arrays = source.info, [field for field in schema.fields if field.is_array]
    # Without a Schema, a list of dicts is read as it is at each batch, since it may be edited.
    fixed = info.columnar or (schema.declared is not None and not info.runs_user_code)
    if not fixed or info.windowed:
        return False
    if info.mapped:
        return not arrays and len(source) * len(schema.fields) <= _MOST_MAPPED_VALUES
    return all(info.sample.at(field.path).tabular for field in arrays)


def _store(columns: Any) -> Source:
    if isinstance(columns, tuple | list):
        rows = len(next(leaves(columns)))
        parts = [RowSource([None] * rows) if part is None else _store(part) for part in columns]
        return Zip(parts, type(columns))
    return columns.stored() if isinstance(columns, CodedMatrix) else store_column(columns)
