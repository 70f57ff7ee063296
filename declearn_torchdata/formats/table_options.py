"""The options of `read_table`."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from ..errors import DataError, OptionError, option, show, show_some, whole_number

MAX_TABLE_BYTES = 8 * 2**30
WHITESPACE = ("whitespace", r"\s+")  # as a separator: any run of spaces and tabs


@dataclasses.dataclass(frozen=True)
class TableOptions:
    sep: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    skip_rows: int = 0
    thousands: str | None = None
    units_row: bool = False
    numeric: Sequence[str] = ()
    text: Sequence[str] = ()
    max_bytes: int = MAX_TABLE_BYTES
    header: bool | None = None
    names: Sequence[str] | None = None
    quote: str | None = '"'
    sheet: str | int | None = None
    query: str | None = None
    cell_by_cell: bool = False  # infer no type for a column, and keep its text for a schema
    doubts_quotes: bool = False  # refuse a quoted cell whose lines look like rows

    def __post_init__(self) -> None:
        whole_number("skip_rows", self.skip_rows, least=0)
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is None or (name == "sep" and mark in WHITESPACE):
                continue
            if not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n':
                word = ' or "whitespace"' * (name == "sep")
                raise OptionError(f"{name} must be one character{word}, not {show(mark)}.")
        if self.quote not in ('"', "'", None) or (self.quote and self.quote == self.sep):
            raise OptionError(
                f"quote must be \", ' or None, and not the separator: not {show(self.quote)}."
            )
        if not isinstance(self.header, bool | None):
            raise OptionError(
                f"header must be True or False, not {show(self.header)}. To skip lines above the "
                "header, pass skip_rows."
            )
        if self.names is not None:
            object.__setattr__(self, "names", _column_names(self.names))
        if self.sep is not None and not self.sep.isascii():
            raise OptionError(f"sep must be an ASCII character, not {show(self.sep)}.")
        if self.thousands == self.decimal:
            raise OptionError(f"thousands and decimal are both {show(self.decimal)}: set both.")
        try:
            "".encode(self.encoding)  # which also refuses a codec that is not for text, such as zip
        except LookupError:
            raise OptionError(f"{show(self.encoding)} is not an encoding.") from None

    def check_size(self, size: int, name: str) -> None:
        if size > self.max_bytes:
            raise DataError(
                f"{name} expands to more than {self.max_bytes} bytes. If that is expected, "
                f"a larger {option('max_bytes', ...)} allows it."
            )


def _column_names(given: Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f"names must be a list of column names, not {show(given)}.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise OptionError(f"names lists {show_some(repeated)} more than once.")
    return list(map(str, names))
