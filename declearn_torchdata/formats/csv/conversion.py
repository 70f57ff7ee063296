"""Turn a table's columns of text into numbers, as `numeric`, `text` and the marks say."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...columns.names import NameIndex, as_names
from ...errors import DataError, show
from ...sources.info import FieldInfo
from ...sources.table import Table
from ...sources.table_columns import NumbersAndWords
from ..table_file import TableFile
from ..table_options import TableOptions
from .advice import how_to_read
from .numbers import NumberFormat


class Conversion:
    """`forced` has the positions of the `numeric` columns, and `kept` those of the `text` ones."""

    def __init__(
        self,
        names: Sequence[str],
        columns: list[Any],
        file: TableFile,
        options: TableOptions,
        lines: np.ndarray | None,
    ) -> None:
        self._names, self._columns, self._file, self._lines = names, columns, file, lines
        self._format = NumberFormat(options.decimal, options.thousands)
        self._cell_by_cell = options.cell_by_cell
        self._written: dict[int, pa.ChunkedArray] = {}
        index = NameIndex(names, "column")
        self.forced = set(map(index.find, as_names(options.numeric)))
        self.kept = set(map(index.find, as_names(options.text)))

    def convert(self, position: int, texts: pa.ChunkedArray) -> None:
        """Replace a column in place by the numbers that `texts` spells, if it spells numbers."""
        is_forced = position in self.forced
        if self._cell_by_cell:
            return self._convert_each(position, texts, is_forced)
        cells = self._format.with_one_mark(texts) if is_forced else texts
        if (numbers := self._format.parse(cells, forced=is_forced)) is not None:
            self._columns[position] = numbers
            if isinstance(numbers, pa.ChunkedArray):
                self._written[position] = texts
        elif is_forced:
            raise self._no_number(position, texts, self._format.first_failure(cells))

    def _convert_each(self, position: int, texts: pa.ChunkedArray, is_forced: bool) -> None:
        numbers, is_word = self._format.parse_each(texts, forced=is_forced)
        if is_forced and is_word.any():
            raise self._no_number(position, texts, int(is_word.argmax()))
        if not is_forced:
            self._written[position] = texts
        self._columns[position] = (
            NumbersAndWords(numbers, is_word, texts) if is_word.any() else numbers
        )

    def _no_number(self, position: int, texts: pa.ChunkedArray, row: int) -> DataError:
        text = texts[row].as_py()
        place = f"Row {row + 1}" if self._lines is None else f"Line {self._lines[row]}"
        return DataError(
            f"{place} of {self._file.title}, column {show(self._names[position])} holds "
            f"{show(text)}, not a number. {how_to_read(text.strip())}."
        )

    def table(self, notes: Mapping[Hashable, FieldInfo] | None) -> Table:
        return Table(
            self._names,
            self._columns,
            file=self._file.path.name,
            lines=self._lines,
            written=self._written,
            notes=notes,
            marks=(self._format.decimal, self._format.thousands),
        )
