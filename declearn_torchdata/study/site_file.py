"""A site's own file: how its exports are read, named and spelt. It is never sent."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from .. import storage
from ..cohort.local import Local, local_of
from ..columns.names import NameIndex, loose
from ..errors import DataError, OptionError, show, show_some
from ..formats.table_options import TableOptions
from ..schema.declaration import Declaration, all_rules, names_of
from ..schema.rules import unknown_key
from .export import Export, read_export

_HEADER = storage.header("site")
_SECTIONS = ("read", "tables", "fields")
_OPTIONS = {
    key: kind
    for key, kind in get_type_hints(TableOptions).items()
    if key not in ("cell_by_cell", "doubts_quotes")
}
_INHERITED = ("sep", "decimal", "thousands", "quote", "encoding", "max_bytes")
_NONE = {("thousands", "none"): None, ("quote", "none"): None}  # which TOML lacks
_WORDS = _NONE | {("sep", "tab"): "\t", ("sep", "\\t"): "\t"}


@dataclasses.dataclass(frozen=True)
class SiteFile:
    """Each of `tables` has its `file`, which may be rows too, and its own reading options."""

    read: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def under(
        self,
        read: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> "SiteFile":
        """Let flags or arguments win, key by key."""
        return SiteFile(
            {**self.read, **(read or {})},
            _merged(self.tables, {name: {"file": rows} for name, rows in (tables or {}).items()}),
            _merged(self.fields, {n: _entry(own, "column") for n, own in (columns or {}).items()}),
        )

    @property
    def columns(self) -> dict[str, Any]:
        """As `Export` takes them. A column alone may be any key of the data, such as a tuple."""
        return {n: own["column"] if [*own] == ["column"] else own for n, own in self.fields.items()}

    def main(self, rows: Any) -> Any:
        return _opened(rows, self.read)

    def linked(self, name: str) -> Any:
        options = {key: self.read[key] for key in _INHERITED if key in self.read}
        options |= self.tables[name]
        try:
            return _opened(options.pop("file"), options)
        except DataError as error:  # whose advice names a flag, which is for the main table
            raise DataError(
                f"{error} Give a reading option for the table {show(name)} in the site's file, "
                'under [tables], as in { file = "labs.csv", skip_rows = 1 }.'
            ) from None

    def export(self, rows: Any) -> Export:
        return Export(self.main(rows), self.columns, {n: self.linked(n) for n in self.tables})


def _opened(rows: Any, options: Mapping[str, Any]) -> Any:
    return read_export(rows, **options) if isinstance(rows, str | os.PathLike) else rows


def _entry(value: Any, key: str) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {key: value}


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged, spelt = dict(below), {loose(name): name for name in below}
    for name, entry in above.items():
        name = spelt.get(loose(name), name)
        merged[name] = {**merged.get(name, {}), **entry}
    return merged


def read_site_file(path: str | os.PathLike[str] | None, schema: Declaration) -> SiteFile:
    if path is None:
        return SiteFile()
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"A site's file must be a path, not a {type(path).__name__}.")
    content, where = storage.read_toml(path, "site"), "its top"
    try:
        read, tables, fields = _sections(content)
        where = "[read]"
        site = SiteFile(_reading(read))
        for name, entry in tables.items():
            where = f"[tables], {show(name)}"
            own = _table(name, _entry(entry, "file"), Path(path).expanduser().parent, schema)
            site = dataclasses.replace(site, tables={**site.tables, name: own})
        where = "[fields]"
        return site.under(columns=_fields(fields, schema))
    except (OptionError, DataError) as error:  # a DataError, so that no spelling in it is sent
        raise DataError(f"In {show(os.fspath(path))}, at {where}: {error}") from None


def _sections(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key, value in content.items():
        if key in _HEADER and value != _HEADER[key]:
            raise OptionError(
                f"this release reads the {key} {show(_HEADER[key])}, and not {show(value)}. "
                "Check that it is a site's file, or upgrade declearn_torchdata."
            )
        if key in _SECTIONS and not isinstance(value, dict):
            raise OptionError(f"{key} must be a table, under the line [{key}].")
        if key not in (*_HEADER, *_SECTIONS):
            raise OptionError(unknown_key(key, _SECTIONS))
    return [content.get(key, {}) for key in _SECTIONS]


def _reading(given: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in given.items():
        if key not in _OPTIONS:
            raise OptionError(unknown_key(key, list(_OPTIONS)))
        try:
            TypeAdapter(_OPTIONS[key]).validate_python(value, strict=True)
        except ValidationError as error:
            kind = "a list of names" if key in ("numeric", "text", "names") else ""
            kind = kind or error.errors()[0]["msg"].removeprefix("Input should be ")
            raise OptionError(f"{key} must be {kind}, not {show(value)}.") from None
        options[key] = _WORDS.get((key, str(value).lower()), value)
    # A thousands mark is checked later, since the decimal mark may come from a flag or [read].
    TableOptions(**{key: value for key, value in options.items() if key != "thousands"})
    return options


def _table(name: str, entry: dict[str, Any], folder: Path, schema: Declaration) -> dict[str, Any]:
    known = {loose(rule.table) for rule in all_rules(schema).values() if rule.table}
    if loose(name) not in known:
        raise OptionError(f"the study has no such table. It has: {show_some(known) or 'none'}.")
    if not (isinstance(file := entry.pop("file", None), str) and file):
        raise OptionError('it must be a path in quotes, or { file = "labs.csv", sep = "," }.')
    return {"file": folder / Path(file).expanduser(), **_reading(entry)}


def _fields(given: Mapping[str, Any], schema: Declaration) -> dict[str, Any]:
    index, fields = NameIndex(names_of(schema), "field or column of the study named"), {}
    for typed, entry in _undotted(given, list(map(loose, index.names))):
        if (name := str(index.names[index.find(typed)])) in fields:
            raise OptionError(f"{show(name)} is given twice. Keep one entry.")
        local_of(typed, own := _entry(entry, "column"))
        fields[name] = own
    return fields


def _undotted(given: Mapping[str, Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """TOML nests `labs.value` as it does `sex.column`. The schema's names tell them apart."""
    for name, entry in given.items():
        if isinstance(entry, dict) and any(one.startswith(f"{loose(name)}.") for one in names):
            own = {k for k in entry.keys() & vars(Local()) if loose(f"{name}.{k}") not in names}
            yield from _undotted(
                {f"{name}.{k}": v for k, v in entry.items() if k not in own}, names
            )
            if not (entry := {key: entry[key] for key in own}):
                continue
        yield name, entry
