"""Texts stored flat. Python strings would be copied into each worker as they are read."""

import datetime
import decimal
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .base import Source
from .sharing import Shared

# Kinds of value that text holds exactly: their type, and how to read one back.
TEXT_KINDS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "str": (str, str),
    "bytes": (bytes, str),
    "path": (pathlib.Path, pathlib.Path),
    "posix_path": (pathlib.PurePosixPath, pathlib.PurePosixPath),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


def encode_text(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode("utf-8", "surrogatepass")


class TextSource(Source):
    """Encoded texts end to end in `data`; text `i` stops at `ends[i]`."""

    def __init__(self, data: np.ndarray, ends: np.ndarray, kind: str = "str") -> None:
        self._data, self._ends, self._kind = Shared(data), Shared(ends), kind

    @classmethod
    def of(cls, texts: Iterable[str]) -> "TextSource":
        encoded = list(map(encode_text, texts))
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum()
        return cls(np.frombuffer(b"".join(encoded), np.uint8), ends)

    def __len__(self) -> int:
        return len(self._ends)

    def rows(self, indices: np.ndarray) -> list[Any]:
        ends, data = self._ends.array, self._data.array.data
        spans = zip(
            (ends[indices - 1] * (indices > 0)).tolist(), ends[indices].tolist(), strict=True
        )
        if self._kind == "bytes":
            return [bytes(data[start:end]) for start, end in spans]
        parse = TEXT_KINDS[self._kind][1]
        return [parse(str(data[start:end], "utf-8", "surrogatepass")) for start, end in spans]

    def fingerprint(self) -> Iterator[Any]:
        yield self._data.fingerprint(), self._ends.fingerprint()
