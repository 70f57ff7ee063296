"""Decide, for a whole column of text at once, whether it holds numbers."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...columns.text import CURRENCY_SIGNS, MISSING_WORDS

# Reading these as numbers would lose a leading zero, digits, or a phone number's plus.
_LOOKS_LIKE_AN_ID = r"^[+-]?(0[0-9xX]|[0-9]{19,}$)|^\+[0-9]{8,}$"
_HEAD = 64


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    decimal: str
    thousands: str | None

    def parse(self, cells: pa.ChunkedArray, *, forced: bool) -> np.ndarray | pa.ChunkedArray | None:
        """Return the numbers: as Arrow's if some are missing. Return None for a column of text."""
        numbers = None
        if self.decimal == "." and self.thousands is None:
            numbers = _cast(cells, forced)
        if numbers is None:
            numbers = _cast(self.respelt(cells, forced), forced)
        if numbers is None or (numbers.null_count == len(numbers) and not forced):
            return None
        if numbers.null_count:
            return numbers
        values = numbers.to_numpy()
        if values.dtype.kind == "i":
            low, high = int(values.min()), int(values.max())
            for dtype in (np.uint8, np.int16, np.int32):
                if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                    return values.astype(dtype)
            return values.copy()  # Arrow's memory is read-only
        return values

    def first_failure(self, cells: pa.ChunkedArray) -> int:
        low, high = 0, len(cells) - 1
        while low < high:
            middle = (low + high) // 2
            if self.parse(cells.slice(low, middle - low + 1), forced=True) is None:
                high = middle
            else:
                low = middle + 1
        return low

    def respelt(self, cells: pa.ChunkedArray, forced: bool) -> pa.ChunkedArray:
        """Respell cells the way Arrow reads numbers, with nulls for the missing ones."""
        if forced:
            cells = pc.replace_substring_regex(cells, rf"\s*[{CURRENCY_SIGNS}]\s*", "")
        cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")
        missing = pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING_WORDS)))
        cells = pc.if_else(missing, None, cells)
        if self.thousands is not None:
            mark, point = (rf"\x{{{ord(char):x}}}" for char in (self.thousands, self.decimal))
            grouped = pc.match_substring_regex(
                cells, rf"^[+-]?\d{{1,3}}({mark}\d{{3}})+({point}|$)"
            )
            cells = pc.if_else(grouped, pc.replace_substring(cells, self.thousands, ""), cells)
        if self.decimal != ".":
            # A point here could be a decimal or a thousands mark, so it makes the cell no number.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "!"), self.decimal, ".")
        return cells


def _cast(cells: pa.ChunkedArray, forced: bool) -> pa.ChunkedArray | None:
    for kind in (pa.int64(), pa.float64()):
        try:
            cells.slice(0, _HEAD).cast(kind)  # a cast that fails is slow: find out early
            numbers = cells.cast(kind)
        except pa.ArrowInvalid:
            continue
        if not forced and _has_ids(cells, whole=kind == pa.int64()):
            return None
        if kind == pa.float64() and pc.any(pc.starts_with(cells, "+")).as_py():
            return _cast(pc.utf8_ltrim(cells, "+"), forced)  # Arrow reads +1 only as a float
        return numbers
    return None


def _has_ids(cells: pa.ChunkedArray, *, whole: bool) -> bool:
    if whole and not any(map(_may_be_zero_padded, cells.chunks)):
        return False
    return bool(pc.any(pc.match_substring_regex(cells, _LOOKS_LIKE_AN_ID)).as_py())


def _may_be_zero_padded(cells: pa.StringArray) -> bool:
    """Screen integers on their first byte, at a tenth of the cost of the regular expression."""
    if cells.null_count or not len(cells):
        return bool(len(cells))
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    first = np.frombuffer(data, np.uint8).take(starts[:-1])
    return bool(((first <= ord("0")) & (np.diff(starts) > 1)).any())
