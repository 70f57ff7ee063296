"""Walk delimited text record by record, knowing where each one stands in the file."""

import contextlib
import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from ...errors import DataError, option

RECORDS_TO_JUDGE_BY = 30


class Record(NamedTuple):
    line: int
    cells: list[str]
    raw: list[str]  # its lines, as written
    end: int  # offset in the file

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones at the end."""
        width = len(self.cells)
        while not self.cells[width - 1].strip():
            width -= 1
        return width


@dataclasses.dataclass(frozen=True)
class Delimited:
    """A file's text, and one way to split it. A space as `sep` stands for any run of them."""

    data: bytearray
    name: str
    sep: str
    quote: str | None
    skip_rows: int

    def records(self) -> Iterator[Record]:
        """Yield the records that are not blank."""
        end, raw = 0, list[str]()

        def lines() -> Iterator[str]:
            nonlocal end
            text = io.TextIOWrapper(pa.BufferReader(self.data), "utf-8", newline="")
            for number, line in enumerate(text):
                end += len(line.encode())
                if number >= self.skip_rows:
                    raw.append(line)
                    yield line

        dialect: dict[str, Any] = {"delimiter": self.sep, "skipinitialspace": True}
        dialect |= {"quotechar": self.quote} if self.quote else {"quoting": csv.QUOTE_NONE}
        line = self.skip_rows + 1
        try:
            for cells in csv.reader(lines(), **dialect):
                if len(raw) > 1 or cells and cells[-1].endswith(("\n", "\r")):
                    # A stray quote can swallow the rows below it, so these quotes must be exact.
                    next(csv.reader(raw, strict=True, **dialect))
                if any(map(str.strip, cells)):
                    yield Record(line, cells, raw, end)
                line, raw = line + len(raw), []
        except csv.Error as error:
            raise DataError(
                f"Line {line} of {self.name} cannot be split ({error}). If its quotes are part of "
                f"the text, pass {option('quote', None)}. Otherwise correct them, or check the "
                f"separator: {option('sep', ...)}."
            ) from None

    def readable_head(self) -> list[Record]:
        """The first records, up to any that cannot be split."""
        head: list[Record] = []
        with contextlib.suppress(DataError):
            head += itertools.islice(self.records(), RECORDS_TO_JUDGE_BY)
        return head

    def starts_quoted(self, record: Record) -> bool:
        return record.raw[0].lstrip()[:1] == self.quote

    def at_whitespace(self) -> "Delimited":
        """Split at runs of spaces and tabs, outside quotes."""
        mark = (self.quote or "").encode()
        if mark and mark in self.data:
            parts = self.data.split(mark)
            parts[::2] = [part.replace(b"\t", b" ") for part in parts[::2]]
            data = bytearray(mark).join(parts)
        else:  # single spaces let Arrow parse the text as it is
            data = bytearray(b"\n").join(b" ".join(line.split()) for line in self.data.splitlines())
        return dataclasses.replace(self, data=data, sep=" ")
