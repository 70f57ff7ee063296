"""Find out whom each sample belongs to."""

import collections
import contextlib
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..columns.names import NameIndex, loose
from ..columns.text import MISSING_WORDS, as_number, is_missing
from ..columns.types import Columns, ObjectColumn
from ..errors import DataError, show, warn
from ..sources.arrow_types import plain_array
from ..sources.base import Source, each_row, name_row
from ..sources.combine import Zip, unwrap_view
from ..sources.fields import as_arrow, column_as_written, column_of, dicts_of, find_field
from .calls import hashable, names_fields, values_of
from .rolling import Windows

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,100})(\.0*)?")
# A spreadsheet saves 6 digits of a long number to CSV, and holds 15 in a cell.
_ROUNDED = re.compile(r"\d{3,}0{6}|\d{15}0+|\d([.,]\d+)?e\+\d+")
_USUAL = r"^(0|[1-9][0-9]{0,99}|[A-Za-z][!-~]*)$"  # whose identity is their lower case
_ID_TYPES = [pa.string(), pa.large_string(), pa.float64(), pa.int64(), pa.int32(), pa.int16()]
_SCALARS = {str, int, float, type(None)}


def identity(value: Any) -> Hashable:
    """Return an id without its spelling: 7, 7.0 and "007" are one, and so are "p7" and "P7"."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        if isinstance(value, tuple):
            return tuple(map(identity, value))
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        elif isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
    text = loose(value)
    if text.isdecimal() and len(text) <= 100:
        return str(int(text))
    if text.isalnum() or text[:1].isalpha():  # a pseudonym such as 0e123456 is no power of ten
        return text
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return str(int(whole[1]))
    # R writes 100000 as 1e+05. But 12.1 and 12.10 may be a centre's first and tenth patient.
    number = as_number(text)
    return str(int(number)) if number and abs(number) < 2**53 and number.is_integer() else text


def identities(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the `identity` of each number or text, or null for a missing one."""
    with contextlib.suppress(pa.ArrowInvalid):
        cells = cells.cast(pa.int64()) if pa.types.is_floating(cells.type) else cells
    if pa.types.is_integer(cells.type):
        return plain_array(cells.cast(pa.large_string()))
    found = pc.ascii_lower((cells := plain_array(cells)).cast(pa.large_string()))
    is_usual = pc.match_substring_regex(found, _USUAL).fill_null(False)
    is_odd = pc.or_(pc.invert(is_usual), pc.is_in(found, pa.array(list(MISSING_WORDS), found.type)))
    odd = cells.filter(is_odd).to_pylist()
    known = {value: None if is_missing(value) else identity(value) for value in dict.fromkeys(odd)}
    return pc.replace_with_mask(found, is_odd, pa.array(map(known.get, odd), found.type))


def person_codes(
    source: Source, key: Any, step: str = "person"
) -> tuple[np.ndarray, list[Hashable]]:
    """Return the position of each sample's person in a list of ids, and that list."""
    windows, picked = unwrap_view(source)
    names = [key] if isinstance(key, str) else key if names_fields(source, key) else []
    if names and isinstance(windows, Windows):  # read each id once, and not once per window
        codes, ids = person_codes(windows.children[0], key, step)
        changes = np.concatenate([[0], (codes[1:] != codes[:-1]).cumsum()])
        first = windows.first_rows(picked)
        last = first + sum(windows.spans[-1]) - 1
        if len(mixed := np.flatnonzero(changes[last] != changes[first])):
            raise _several_persons(step, source, int(mixed[0]))
        return codes[first], ids
    path = find_field(source, key) if isinstance(key, str) else None
    cells = as_arrow(column_of(source, path)) if path else None
    if (
        cells is not None
        and cells.type in _ID_TYPES
        and not (found := identities(cells)).null_count
    ):
        coded = found.dictionary_encode()
        warn_if_rounded(ids := coded.dictionary.to_numpy(zero_copy_only=False).tolist(), step)
        return coded.indices.to_numpy().astype(np.int64), ids
    parts = [_ids(source, part, step) for part in names or [key]]
    code_of: dict[Hashable, int] = {}
    found = parts[0] if len(parts) == 1 else zip(*parts, strict=True)
    codes = np.array([code_of.setdefault(one, len(code_of)) for one in found], np.int64)
    for ids_of_part in [code_of] if len(parts) == 1 else map(dict.fromkeys, parts):
        warn_if_rounded(ids_of_part, step)
    return codes, list(code_of)


def warn_if_rounded(ids: Iterable[Hashable], step: str = "person") -> None:
    """Among distinct identities, a few end in zeros by chance, but not all those of one length."""
    long = [one for one in itertools.islice(ids, 10_000) if isinstance(one, str) and len(one) >= 7]
    rounded = collections.Counter(map(len, filter(_ROUNDED.fullmatch, long)))
    if rounded and rounded.items() & collections.Counter(map(len, long)).items():
        warn(
            f"{step}: the ids look rounded by a spreadsheet, as in 1.85034E+12, so that different "
            "persons share one id. Export them again as text, and do not save the file from a "
            "spreadsheet."
        )


def _ids(source: Source, key: Any, step: str) -> list[Hashable]:
    if isinstance(key, str) and (path := find_field(source, key)):
        copies = [list(each_row(column_as_written(source, path)))]
    else:
        copies = [values_of(source, key, step)]
    if source.info.windowed and isinstance(key, str):  # the horizon has an id too
        holders = ((path, keys, NameIndex(keys).matches(key)) for path, keys in dicts_of(source))
        paths = [(*path, keys[at[0]]) for path, keys, at in holders if at]
        copies += [list(each_row(column_of(source, path))) for path in paths[1:]]
    if len(copies) == 1 and set(map(type, copies[0])) <= _SCALARS:
        return _one_id_each(source, copies[0], step)
    return list(_shared_ids(source, copies, step))


def _one_id_each(source: Source, values: list[Any], step: str) -> list[Hashable]:
    """Look at each distinct value once, since a person often has many rows."""
    known = {value: identity(value) for value in dict.fromkeys(values)}
    for value, one in known.items():
        if (one in MISSING_WORDS or type(value) is float) and is_missing(value):
            index = next(at for at, other in enumerate(values) if other is value)
            raise _no_id(step, source, index, hashable(value))
    return list(map(known.__getitem__, values))


def _shared_ids(source: Source, copies: list[list[Any]], step: str) -> Iterator[Hashable]:
    """Yield the one id on which all of a sample's values agree."""
    known: dict[Any, Hashable] = {}
    for index, values in enumerate(zip(*copies, strict=True)):
        found = set()
        for value in map(hashable, _spread(values)):
            if value not in known:
                if any(map(is_missing, value if isinstance(value, tuple) else [value])):
                    raise _no_id(step, source, index, value)
                known[value] = identity(value)
            found.add(known[value])
        if len(found) != 1:
            raise _several_persons(step, source, index)
        yield found.pop()


def _spread(values: Sequence[Any]) -> Iterator[Any]:
    """A sample of several rows, such as a window, has an array of ids. A tuple is one id."""
    for value in values:
        if getattr(value, "ndim", 0):
            value = value.tolist()
        yield from _spread(value) if isinstance(value, list) else [value]


def _no_id(step: str, source: Source, index: int, value: Any) -> DataError:
    return DataError(
        f"{step}: {name_row(source, index)} has no id ({show(value)}). Fill it, or filter such "
        "samples out first."
    )


def _several_persons(step: str, source: Source, index: int) -> DataError:
    return DataError(
        f"{step}: {name_row(source, index)} is not of exactly one person. Cut windows with "
        "rolling(..., by=...), so that none spans two."
    )


def without_id(source: Source, position: int) -> Source:
    """Leave the person's entry out of tuple samples, where it would be served as x, y or w."""
    if isinstance(source, Zip) and source.container is tuple:
        return Zip(_dropped(source.children, position))
    return _WithoutEntry(source, position)


def _dropped(entries: Any, position: int) -> Any:
    if not isinstance(entries, tuple | list) or (len(entries) == 2 and position % 2 == 1):
        return entries  # in a pair, the second entry is the label, whatever else it is
    kept = [entry for at, entry in enumerate(entries) if at != position % len(entries)]
    return kept if isinstance(entries, list) else tuple(kept)


class _WithoutEntry(Source):
    def __init__(self, source: Source, position: int) -> None:
        self.children, self._position = (source,), position

    def __len__(self) -> int:
        return len(self.children[0])

    def rows(self, indices: np.ndarray) -> list[Any]:
        return [_dropped(row, self._position) for row in self.children[0].rows(indices)]

    def take(self, indices: np.ndarray) -> Columns:
        columns = self.children[0].take(indices)
        if isinstance(columns, ObjectColumn):
            return ObjectColumn(_dropped(row, self._position) for row in columns)
        return _dropped(columns, self._position)
