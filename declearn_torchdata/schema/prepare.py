"""Make a source ready to serve named fields: drop rows, then encode the rest once or check it."""

import contextlib
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..columns.tree import leaves, map_leaves
from ..sources.arrays import store_column
from ..sources.base import Source, walk
from ..sources.combine import View, Zip
from ..sources.rows import RowSource
from ..sources.sparse import SparseSource
from .encode import NamedSchema
from .fields import Field
from .findings import Findings
from .matrix import CodedMatrix
from .resolve import restore_integers
from .scan import NothingLeft, complete_rows, each_chunk, fetch

_MAX_MAPPED_VALUES = 2**26  # past this, a mapped file is served in place, batch by batch


class Prepared(NamedTuple):
    source: Source
    schema: NamedSchema
    kept: np.ndarray | None
    is_encoded: bool


def prepare(source: Source, schema: NamedSchema) -> Prepared:
    kept, findings = None, Findings(schema.absent)
    if has_sparse := bool(_sparse_parts(source, schema.fields)):
        schema = dataclasses.replace(schema, x=map_leaves(partial(_vetted, source), schema.x))
    if dropping := [field for field in schema.fields if field.missing == "drop"]:
        # Under a Schema, having no row left is reported field by field, with all else.
        with contextlib.suppress(*[NothingLeft] * (schema.declared is not None)):
            kept, had_missing = complete_rows(source, dropping)
            source, schema = View(source, kept), restore_integers(schema, had_missing)
    info, fields = source.info, schema.fields
    if is_encoded := not has_sparse and _worth_storing(source, schema):
        source = _store(schema.assemble(fetch(source, fields, np.arange(len(source)), findings)))
    else:
        asked = schema.declared is not None or any(field.missing != "error" for field in fields)
        if asked or (info.columnar and (info.windowed or has_sparse)):
            scanned = [f for f in fields if f.checked or not _sparse_parts(source, [f])]
            for field, fetched in each_chunk(source, scanned, findings):
                field.encode(fetched)
        source = source.select(schema.selectors)
    findings.conclude()
    return Prepared(source, schema, kept, is_encoded)


def _sparse_parts(source: Source, fields: list[Field]) -> list[SparseSource]:
    """Return the sparse matrices that these fields are gathered from."""
    if source.info.runs_user_code:
        return []
    chosen = source.select([path for field in fields for path in field.selectors])
    return [part for part in walk(chosen) if isinstance(part, SparseSource)]


def _vetted(source: Source, entry: Any) -> Any:
    """Check a sparse field's stored values once, instead of every zero of every batch."""
    if type(entry) is not Field or not _sparse_parts(source, [entry]):
        return entry
    stores = [part for part in walk(source.select(entry.selectors)) if not part.children]
    if all(isinstance(part, SparseSource) and part.is_finite() for part in stores):
        return dataclasses.replace(entry, checked=False, missing="error")
    return entry


def _worth_storing(source: Source, schema: NamedSchema) -> bool:
    """Windows would repeat each row, and images or a large file would be copied for no gain."""
    info, arrays = source.info, [field for field in schema.fields if field.is_array]
    # Without a Schema, a list of dicts is read as it is at each batch, since it may be edited.
    fixed = info.columnar or (schema.declared is not None and not info.runs_user_code)
    if not fixed or info.windowed:
        return False
    if info.mapped:
        return not arrays and len(source) * len(schema.fields) <= _MAX_MAPPED_VALUES
    return all(info.sample.at(field.path).tabular for field in arrays)


def _store(columns: Any) -> Source:
    if isinstance(columns, tuple | list):
        rows = len(next(leaves(columns)))
        parts = [RowSource([None] * rows) if part is None else _store(part) for part in columns]
        return Zip(parts, type(columns))
    return columns.stored() if isinstance(columns, CodedMatrix) else store_column(columns)
