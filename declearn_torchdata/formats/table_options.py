"""The options of `read_table`."""

import codecs
import dataclasses
from collections.abc import Sequence

from ..errors import DataError, OptionError, show, whole_number


@dataclasses.dataclass(frozen=True)
class TableOptions:
    sep: str | None
    decimal: str
    encoding: str
    skip_rows: int
    thousands: str | None
    units_row: bool
    numeric: Sequence[str]
    text: Sequence[str]
    max_bytes: int
    header: bool | None = None
    names: Sequence[str] | None = None
    quote: str | None = '"'
    sheet: str | int | None = None
    query: str | None = None

    def __post_init__(self) -> None:
        whole_number("skip_rows", self.skip_rows, least=0)
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (
                not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'
            ):
                raise OptionError(f"{name} must be one character, not {show(mark)}.")
        if self.sep is not None and not self.sep.isascii():
            raise OptionError(f"sep must be an ASCII character, not {show(self.sep)}.")
        if self.thousands == self.decimal:
            raise OptionError(f"thousands and decimal are both {show(self.decimal)}: set both.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise OptionError(f"{show(self.encoding)} is not an encoding.") from None

    def check_size(self, size: int, name: str) -> None:
        if size > self.max_bytes:
            raise DataError(
                f"{name} expands to more than {self.max_bytes} bytes. If that is expected, "
                "raise read_table's max_bytes."
            )
