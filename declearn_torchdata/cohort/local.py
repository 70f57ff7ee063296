"""How one site names and spells what the schema asks for."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ..columns.names import loose
from ..errors import OptionError, show
from ..schema.rules import is_date_format, unknown_key


@dataclasses.dataclass(frozen=True)
class Local:
    """A number in the study's unit is the cell times `factor`, plus `offset`."""

    column: Any = None
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    factor: float = 1
    offset: float = 0
    date_format: str | None = None

    @property
    def changes_cells(self) -> bool:
        return self != Local(self.column)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_values(values: Any) -> bool:
    is_plain = isinstance(values, Mapping) and all(
        isinstance(value, str | int | float) for value in values.values()
    )
    return is_plain and len(set(map(loose, values))) == len(values)


_KEYS = {
    "column": (lambda value: isinstance(value, str | int), "the name of a column"),
    "values": (_is_values, 'a table that names each spelling once, as in { H = "m" }'),
    "factor": (lambda value: _is_number(value) and value != 0, "a number other than 0"),
    "offset": (_is_number, "a number"),
    "date_format": (is_date_format, 'a format such as "%d.%m.%Y"'),
}


def local_of(name: str, entry: Any) -> Local:
    """An entry is a column's name, or a table as under `[fields]` of a site's file."""
    if not isinstance(entry, Mapping):
        return Local(entry)
    for key, value in entry.items():
        if key not in _KEYS:
            raise OptionError(f"For the field {show(name)}, {unknown_key(key, list(_KEYS))}")
        if not _KEYS[key][0](value):
            raise OptionError(f"For the field {show(name)}, {key} must be {_KEYS[key][1]}.")
    return Local(**entry)
