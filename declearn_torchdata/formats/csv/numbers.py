"""Read the numbers in a column of text: all of its cells or none, or else each on its own."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...columns.text import CURRENCY_SIGNS, MISSING_WORDS, PLAIN_NUMBER

# Reading these as numbers would lose a leading zero, digits, or a phone number's plus.
_LOOKS_LIKE_AN_ID = r"^[+-]?(0[0-9xX]|[0-9]{19,}$)|^\+[0-9]{8,}$"
_NUMBER = f"^{PLAIN_NUMBER.pattern}$"
_ID_LOST_IN_A_FLOAT = r"^[+-]?(0\d|\d{16})"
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

    def parse_each(
        self, cells: pa.ChunkedArray, *, forced: bool, has_ids: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's number or NaN, and which cells hold other text than a missing word.

        Every step works on single cells, so what a cell gives does not depend on any other.
        """
        encoded = pc.dictionary_encode(cells).combine_chunks()  # most values occur many times
        cells, slots = pa.chunked_array([encoded.dictionary]), encoded.indices.to_numpy()
        if forced:
            with_mark = pc.replace_substring(cells, self._other_mark, self.decimal)
            cells = pc.if_else(self._may_be_grouped(cells), cells, with_mark)
        cells = self.respelt(cells, forced)
        is_word = pc.invert(pc.match_substring_regex(cells, _NUMBER))
        if has_ids and not forced:
            is_word = pc.or_(is_word, pc.match_substring_regex(cells, _ID_LOST_IN_A_FLOAT))
        numbers = pc.if_else(is_word, None, cells).cast(pa.float64())
        return numbers.to_numpy()[slots], is_word.fill_null(False).to_numpy()[slots]

    @property
    def _other_mark(self) -> str:
        return "." if self.decimal == "," else ","

    def _may_be_grouped(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        pattern = rf"^\D*[1-9]\d{{0,2}}([{self._other_mark}]\d{{3}})+(\D|$)"
        return pc.match_substring_regex(cells, pattern)

    def with_one_mark(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Take the other of point and comma as a decimal mark too, if it cannot group thousands."""
        other = self._other_mark
        grouped = self._may_be_grouped(cells.filter(pc.match_substring(cells, other)))
        # One 1,25 settles what 1,250 is, unless the column or the options say otherwise.
        contested = other == self.thousands or _any(pc.match_substring(cells, self.decimal))
        doubtful = _any(grouped) if contested else not _any(pc.invert(grouped))
        return cells if doubtful else pc.replace_substring(cells, other, self.decimal)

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
        if kind == pa.int64():
            return numbers
        if _any(pc.starts_with(cells, "+")):
            return _cast(pc.utf8_ltrim(cells, "+"), forced)  # Arrow reads +1 only as a float
        if _any(gaps := pc.is_nan(numbers)) and not pc.all(gaps).as_py():
            # A NaN is a gap, and must not make floats of labels, or round long ids.
            rest = _cast(pc.if_else(gaps, None, cells), forced)
            return numbers if rest is None or rest.type == kind else rest
        return numbers
    return None


def _has_ids(cells: pa.ChunkedArray, *, whole: bool) -> bool:
    if whole and not any(map(_may_be_zero_padded, cells.chunks)):
        return False
    return _any(pc.match_substring_regex(cells, _LOOKS_LIKE_AN_ID))


def _any(flags: pa.ChunkedArray) -> bool:
    return bool(pc.any(flags).as_py())


def _may_be_zero_padded(cells: pa.StringArray) -> bool:
    """Screen integers on their first byte, at a tenth of the cost of the regular expression."""
    if cells.null_count or not len(cells):
        return bool(len(cells))
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    first = np.frombuffer(data, np.uint8).take(starts[:-1])
    return bool(((first <= ord("0")) & (np.diff(starts) > 1)).any())
