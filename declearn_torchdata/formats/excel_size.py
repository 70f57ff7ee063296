"""Measure an .xlsx sheet before calamine loads it, since running out of memory there is fatal."""

import functools
import io
import re
import zipfile
from xml.etree import ElementTree

from ..errors import DataError, option
from .table_options import TableOptions

_CELL_BYTES = 32  # calamine holds every cell of the rectangle around the values, empty or not
_NEAR_CELLS = 702 * 99_999  # up to ZZ99999
_FAR = re.compile(rb"r=.[A-Z](?:[A-Z]{2}|[A-Z]?\d{6})")
_FILLED = re.compile(rb"""\sr=["']([A-Z]+)(\d+)["'][^<>]*(?<!/)>""")
_SHARED = re.compile(rb"""t=["']s["'][^<>]*>\s*<[\w:]+>(\d+)<""")


class WorkbookSize:
    def __init__(self, content: bytes, title: str, options: TableOptions) -> None:
        self._title, self._options = title, options
        self._parts: dict[str, str] = {}
        if zipfile.is_zipfile(io.BytesIO(content)):  # an .xls is not, and its grid is small
            self._zip = zipfile.ZipFile(io.BytesIO(content))
            options.check_size(sum(part.file_size for part in self._zip.infolist()), title)
            self._parts = {name.lower(): name for name in self._zip.namelist()}

    def check_sheet(self, name: str) -> None:
        if not self._parts:
            return
        xml, limit = self._read(self._paths[name]), self._options.max_bytes
        if limit < _NEAR_CELLS * _CELL_BYTES or _FAR.search(xml):
            self._check_extent(xml)
        # Each cell gets its own copy of a shared string.
        sizes = list(map(len, re.split(rb"</(?:\w+:)?si>", self._read("xl/sharedStrings.xml"))))
        if max(sizes) * len(xml) // len('<c t="s"><v>0</v></c>') > limit:
            used = (int(found[1]) for found in _SHARED.finditer(xml))
            self._options.check_size(sum(sizes[i] for i in used if i < len(sizes)), self._title)

    def _check_extent(self, xml: bytes) -> None:
        rows, letters = 0, b"A"
        for found in _FILLED.finditer(xml):
            rows = max(rows, int(found[2]))
            if (len(found[1]), found[1]) > (len(letters), letters):
                letters = found[1]
        columns = functools.reduce(lambda total, letter: 26 * total + letter - 64, letters, 0)
        if rows * columns * _CELL_BYTES > self._options.max_bytes:
            raise DataError(
                f"{self._title} expands to more than {self._options.max_bytes} bytes, as its cells "
                f"reach column {letters.decode()} and row {rows}. Delete any stray cell far from "
                f"the table. Otherwise, a larger {option('max_bytes', ...)} allows it."
            )

    def _read(self, path: str) -> bytes:
        return self._zip.read(self._parts[path.lower()]) if path.lower() in self._parts else b""

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        """The part that holds each sheet."""
        try:
            links = ElementTree.fromstring(self._read("xl/_rels/workbook.xml.rels"))
            targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
            return {
                sheet.attrib["name"]: "xl/" + targets[link].lstrip("/").removeprefix("xl/")
                for sheet in ElementTree.fromstring(self._read("xl/workbook.xml")).iterfind(
                    ".//{*}sheet"
                )
                for key, link in sheet.items()
                if key.endswith("}id")
            }
        except (ElementTree.ParseError, KeyError):
            raise DataError(f"{self._title} is not an Excel workbook. Save it as .xlsx.") from None
