"""A field whose column holds the path of an image or a volume, or a text for an encoder."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..columns.cells import Cells
from ..columns.tree import map_leaves
from ..columns.types import ErrorLocation
from ..encoders.embedding import embed
from ..errors import DataError, MissingFileError, show, show_some, warn
from ..schema.declared import Quantity
from ..schema.encode import NamedSchema
from ..schema.fields import Fetched
from ..schema.findings import Findings, Reading
from ..schema.rules import Rule
from ..schema.scan import fetch
from ..sources.base import Source, walk
from ..sources.rows import RowSource
from ..sources.table import Table
from .column import Column

_KEPT_BYTES = 2**29  # of one field's decoded files


def file_column(cells: Column, table: Source) -> Source:
    """Return whole paths, with None for an empty cell. Relative ones start at the table's file."""
    folders = set(filter(None, map(_folder_of, walk(table))))
    start, paths = next(iter(folders), Path.cwd()), list[str | None]()
    for row, (text, is_empty) in enumerate(
        zip(cells.texts().to_pylist(), cells.missing(), strict=True)
    ):
        path = None if is_empty else Path(text.strip().replace("\\", "/"))
        if path and len(folders) > 1 and not path.is_absolute():
            raise DataError(
                f"{cells.place(row)} holds {show(text)}, which could start at any of "
                f"{show_some(sorted(map(str, folders)))}. Write whole paths."
            )
        paths.append(str(start / path) if path else None)
    return RowSource(paths)


def text_column(cells: Column) -> Source:
    """Return texts as any system would have saved them, with None for an empty cell."""
    pairs = zip(cells.texts().to_pylist(), cells.missing(), strict=True)
    return RowSource([None if empty else "\n".join(t.strip().splitlines()) for t, empty in pairs])


def _folder_of(part: Source) -> Path | None:
    match part:
        case Table(stored_as=((str(file), _), *_)):
            return Path(file).parent
    return None


def read_file(path: Path, rule: Rule) -> torch.Tensor:
    """Return an image as uint8, or a volume as float32, in the rule's shape."""
    from ..formats.images import planes_of  # late, since Pillow is slow to import
    from ..formats.volumes.volume import decode_volume

    size: Any = rule.size
    window: Any = rule.window
    if rule.image:
        return torch.from_numpy(planes_of(_picture(rule, path)))
    if len(volume := decode_volume(_existing(path, rule), size, window=window)) > 1:
        raise DataError(f"{show(str(path))} has {len(volume)} channels. Save one as its own file.")
    if not volume.isfinite().all():
        raise DataError(f"{show(str(path))} has voxels that are NaN or infinite. Fill them.")
    return volume


def _existing(path: Path, rule: Rule) -> Path:
    if not (path.is_file() or (rule.volume and path.is_dir())):
        raise MissingFileError(f"There is no file at {show(str(path))}.")
    return path


def _picture(rule: Rule, path: str | Path) -> Any:
    from ..formats.picture import read_picture

    size: Any = rule.size
    window: Any = rule.window
    return read_picture(_existing(Path(path), rule), rule.mode, size, window)


class _Reader:
    """Remembers why a file cannot be read, and keeps the first files that can.

    With an encoder, `vectors` has what became of every cell.
    """

    def __init__(self, rule: Rule, vectors: Mapping[str, np.ndarray | Exception]) -> None:
        self.rule, self._vectors, self._kept = rule, vectors, dict[str, torch.Tensor]()
        self.faults: dict[str | None, str] = {None: "The cell is empty."}  # "" if there is none

    def __reduce__(self) -> Any:
        """A worker is sent no pixels."""
        return _Reader, (self.rule, self._vectors), {"faults": self.faults}

    def _load(self, cell: str) -> torch.Tensor:
        if not self.rule.encoder:
            return read_file(Path(cell), self.rule)
        if isinstance(found := self._vectors[cell], Exception):
            raise found
        return torch.tensor(found)

    def read(self, path: str | None) -> torch.Tensor | None:
        if path is None or self.faults.get(path):
            return None
        if path in self._kept:
            return self._kept[path]
        try:
            values, self.faults[path] = self._load(path), ""
        except (DataError, OSError) as error:
            cause = getattr(error, "strerror", None)  # the system's own error quotes a path whole
            self.faults[path] = f"{show(path)}: {cause}." if cause else str(error)
            return None
        if not self.rule.encoder and (len(self._kept) + 1) * values.nbytes <= _KEPT_BYTES:
            self._kept[path] = values
        return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileField(Quantity):
    reader: _Reader

    def missing_rows(self, fetched: Fetched) -> np.ndarray:
        paths, faults = fetched.get(self.path), self.reader.faults
        self._read(fetched, [row for row, path in enumerate(paths) if path not in faults])
        return np.flatnonzero([bool(faults[path]) for path in paths])

    def _read(self, fetched: Fetched, rows: Any, batch: torch.Tensor | None = None) -> None:
        paths, faults, new = fetched.get(self.path), self.reader.faults, []
        for row in rows:
            was_faulty = faults.get(paths[row])
            if (values := self.reader.read(paths[row])) is None:
                new += [row] * (not was_faulty)
            elif batch is not None:
                batch[row] = values
        if new and self.missing != "error":
            where = ErrorLocation(fetched.where.name_row, self.title)
            more = f" {len(new) - 1} more file(s) cannot be read either." * (len(new) > 1)
            warn(f"{where.at(new[0])} counts as missing. {faults[paths[new[0]]]}{more}")

    def read(self, fetched: Fetched) -> tuple[torch.Tensor, ErrorLocation]:
        """A row with no file is all NaN."""
        batch = torch.full((len(fetched.get(self.path)), *(self.rule.shape or ())), torch.nan)
        self._read(fetched, range(len(batch)), batch)
        where = ErrorLocation(fetched.where.name_row, self.title)
        are_pixels = self.reader.rule.image and not self.reader.rule.encoder
        return batch.div_(255) if are_pixels else batch, where

    def encode_or_raise(self, fetched: Fetched) -> Any:
        (batch, where), paths, findings = (
            self.read(fetched),
            fetched.get(self.path),
            fetched.findings,
        )
        faults = [self.reader.faults[path] for path in paths]
        missing = np.array(list(map(bool, faults)))
        batch[missing] = 0
        reading = Reading(Cells.of(batch, where), missing.repeat(batch[0].numel()), where, findings)
        findings.rows_read[self.title] += len(paths)
        if len(rows := np.flatnonzero(missing)) and self.missing == "fill":
            findings.filled[self.name] += len(rows)
        elif len(rows):
            case = f"has no file that can be read ({faults[rows[0]][:-1]})"
            case = "has no text" if self.reader.rule.text else case
            ways = '"drop"' if self.role == "y" else '"drop" or "fill"'
            fix = f"Correct it, or set missing to {ways} for {show(self.name)} in the schema"
            reading.note_rows("file", rows, lambda: (case, fix))
        return self.convert(reading)


def with_files(schema: NamedSchema, rules: Mapping[str, Rule], source: Source) -> NamedSchema:
    """Have each field that was bound to a column of paths read them. An encoder does so now."""

    def reading(field: Any) -> Any:
        if not isinstance(field, Quantity) or not rules.get(field.name, Rule()).is_file:
            return field
        rule, vectors = rules[field.name], {}
        if rule.encoder:
            cells = fetch(source, [field], np.arange(len(source)), Findings()).get(field.path)
            read = str if rule.text else functools.partial(_picture, rule)
            vectors = embed(field.name, rule, list(filter(None, dict.fromkeys(cells))), read)
        reader = _Reader(rule, vectors)
        return field.into(FileField, rule=field.rule, reader=reader, is_array=True)

    return dataclasses.replace(
        schema, x=map_leaves(reading, schema.x), y=map_leaves(reading, schema.y)
    )
