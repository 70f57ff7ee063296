"""Measure an .xlsx sheet before calamine loads it, since running out of memory there is fatal."""

import functools
import re

from ..errors import DataError, option
from .table_options import TableOptions

_CELL_BYTES = 32  # calamine holds every cell of the rectangle around the values, empty or not
_NEAR_CELLS = 702 * 99_999  # up to ZZ99999
_FAR = re.compile(rb"r=.[A-Z](?:[A-Z]{2}|[A-Z]?\d{6})")
_FILLED = re.compile(rb"""\sr=["']([A-Z]+)(\d+)["'][^<>]*(?<!/)>""")
_SHARED = re.compile(rb"""t=["']s["'][^<>]*>\s*<[\w:]+>(\d+)<""")


def check_sheet_size(xml: bytes, shared: bytes, title: str, options: TableOptions) -> None:
    if options.max_bytes < _NEAR_CELLS * _CELL_BYTES or _FAR.search(xml):
        _check_extent(xml, title, options.max_bytes)
    # Each cell gets its own copy of a shared string.
    sizes = list(map(len, re.split(rb"</(?:\w+:)?si>", shared)))
    if max(sizes) * len(xml) // len('<c t="s"><v>0</v></c>') > options.max_bytes:
        used = (int(found[1]) for found in _SHARED.finditer(xml))
        options.check_size(sum(sizes[i] for i in used if i < len(sizes)), title)


def _check_extent(xml: bytes, title: str, max_bytes: int) -> None:
    rows, letters = 0, b"A"
    for found in _FILLED.finditer(xml):
        rows = max(rows, int(found[2]))
        if (len(found[1]), found[1]) > (len(letters), letters):
            letters = found[1]
    columns = functools.reduce(lambda total, letter: 26 * total + letter - 64, letters, 0)
    if rows * columns * _CELL_BYTES > max_bytes:
        raise DataError(
            f"{title} expands to more than {max_bytes} bytes, as its cells reach column "
            f"{letters.decode()} and row {rows}. Delete any stray cell far from the table. "
            f"Otherwise, a larger {option('max_bytes', ...)} allows it."
        )
