"""The parts of an .xlsx file, which hold what calamine does not tell."""

import io
import posixpath
import re
import zipfile
from collections.abc import Mapping
from xml.etree import ElementTree

from ..errors import DataError

# The built-in number formats that stand for each kind of cell.
NUMBER, CLOCK, DATE, ELAPSED = 0, 21, 22, 46
_BUILT_IN = {
    **dict.fromkeys([*range(14, 18), 22, *range(27, 37), *range(50, 59), *range(71, 82)], DATE),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47, 75, 76, 78, 80], CLOCK),
    **dict.fromkeys([46, 79], ELAPSED),
}
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?!h+\]|m+\]|s+\])[^]]*\]|am/pm|a/p|general|standard')
_FORMULA = re.compile(
    rb"<(?:\w+:)?c(\s[^<>]*)?>\s*<(?:\w+:)?f(?:\s[^<>]*)?(?:/>|(?<!/)>[^<]*</[\w:]+>)"
    rb"\s*(?:<(?:\w+:)?(v|is)\b[^<>]*>([^<]*))?"
)
_ANY_FORMULA = re.compile(rb"f[\s/>](?<=[<:]f.)", re.S)  # a plain first letter is found fastest


class WorkbookParts:
    def __init__(self, content: bytes, title: str) -> None:
        self._content, self._title = content, title
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        self._parts = {_plain(part.filename): part for part in self._zip.infolist()}
        self.size = sum(part.file_size for part in self._zip.infolist())

    def read(self, path: str) -> bytes:
        """Return a part, by a path from the workbook's folder. One that is absent is empty."""
        return self._read(posixpath.join(posixpath.dirname(self._book()), path))

    def sheet(self, name: str) -> bytes:
        links = self._parse(self.read(f"_rels/{posixpath.basename(self._book())}.rels"))
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        for sheet in self._parse(self._read(self._book())).iterfind(".//{*}sheet"):
            for key, link in sheet.items():
                if sheet.get("name") == name and key.endswith("}id"):
                    target = targets.get(link, "")
                    if xml := self.read(target) or self._read(target):
                        return xml
        raise self._no_workbook()

    def restyled(self, kinds: Mapping[int, int]) -> bytes:
        """Return the file with one plain format for each kind of cell, swapped as `kinds` says."""
        if not (xml := self.read("styles.xml")):
            return self._content
        styles = self._parse(xml)
        known = {str(number): kind for number, kind in _BUILT_IN.items()}
        for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
            known[custom.get("numFmtId", "")] = _kind(custom.get("formatCode", ""))
        found = (known.get(s.get("numFmtId", ""), NUMBER) for s in styles.iterfind("{*}cellXfs/*"))
        plain = "".join(f'<xf numFmtId="{kinds.get(kind, kind)}"/>' for kind in found)
        path = _plain(posixpath.join(posixpath.dirname(self._book()), "styles.xml"))
        with zipfile.ZipFile(copy := io.BytesIO(self._content), "a") as book:
            old = book.getinfo(self._parts[path].filename)
            book.filelist.remove(book.NameToInfo.pop(old.filename))  # nothing else is packed again
            book.writestr(old.filename, f"<styleSheet><cellXfs>{plain}</cellXfs></styleSheet>")
        return copy.getvalue()

    def check_formulas(self, xml: bytes, skip_rows: int) -> None:
        """Refuse formulas that no spreadsheet has worked out, which calamine gives as empty."""
        zero, computed = None, False
        for found in _FORMULA.finditer(xml) if _ANY_FORMULA.search(xml) else ():
            attributes, saved, result = found.groups(b"")
            place = re.search(rb"""\sr=["']([A-Z]+(\d+))""", attributes)
            if place and int(place[2]) <= skip_rows:
                continue
            cell = f"Cell {place[1].decode()}" if place else "A cell"
            is_text = saved and re.search(rb"""\st=["'](?:str|inlineStr)""", attributes)
            if not result.strip() and not is_text:
                raise self._no_result(cell)
            zero, computed = zero or cell, computed or result != b"0"
        # XlsxWriter saves 0 for every result, and asks Excel to work them out on opening.
        stale = re.search(rb"fullCalcOnLoad=.(?:1|true)", self._read(self._book()))
        if zero and stale and not computed:
            raise self._no_result(zero)

    def _book(self) -> str:
        for link in self._parse(self._read("_rels/.rels") or b"<none/>"):
            if link.get("Type", "").endswith("/officeDocument"):
                return _plain(link.get("Target", ""))
        return "xl/workbook.xml"

    def _read(self, path: str) -> bytes:
        return self._zip.read(part) if (part := self._parts.get(_plain(path))) else b""

    def _parse(self, xml: bytes) -> ElementTree.Element:
        try:
            return ElementTree.fromstring(xml)
        except ElementTree.ParseError:
            raise self._no_workbook() from None

    def _no_workbook(self) -> DataError:
        return DataError(f"{self._title} is not an Excel workbook. Save it as .xlsx.")

    def _no_result(self, cell: str) -> DataError:
        return DataError(
            f"{cell} of {self._title} has a formula with no saved result, as when a program wrote "
            "the file. Open it in Excel, and save it again."
        )


def _plain(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/")).lstrip("/").lower()


def _kind(code: str) -> int:
    """What a number format shows. Letters beside digits are a unit, as in `0.0 mmHg`."""
    code = _LITERAL.sub("", code.lower())
    if re.search(r"\[[hms]", code):
        return ELAPSED
    for section in re.sub(r"s[.,]0+", "s", code).split(";"):
        if re.search("[0#?]", section):
            continue
        if re.search("[hs]", section) and not re.search("[yde]|mmm", section):
            return CLOCK
        if re.search("[ymde]", section):
            return DATE
    return NUMBER
