"""Flat arrays that grow at the end: in memory, or in a `.npy` file."""

import contextlib
import io
import os
from pathlib import Path

import numpy as np

_CONVERTED_AT_ONCE = 2**20


class Buffer:
    def __init__(self, dtype: np.dtype, path: Path | None) -> None:
        self.dtype, self.path, self.size = dtype, path, 0
        self._memory = io.BytesIO()
        if path is not None:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._start = 0 if path is None else len(self._header())

    def _header(self) -> bytes:
        """NumPy pads a header so that its length does not depend on the array's."""
        header = io.BytesIO()
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.size,)}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()

    def _write(self, position: int, content: bytes | memoryview) -> None:
        # No handle is kept: a wide table has more columns than a process has descriptors.
        with open(self.path, "r+b") if self.path else contextlib.nullcontext(self._memory) as file:
            file.seek(position)
            file.write(content)

    def append(self, values: np.ndarray) -> None:
        flat = np.ascontiguousarray(values, dtype=self.dtype).reshape(-1)
        self._write(self._start + self.size * self.dtype.itemsize, flat.data)
        self.size += len(flat)

    def integers_to_floats(self) -> None:
        """Turn the int64 values so far into float64, in place."""
        for first in range(0, self.size, _CONVERTED_AT_ONCE):
            count, position = min(_CONVERTED_AT_ONCE, self.size - first), self._start + 8 * first
            if self.path is None:
                integers = np.frombuffer(self._memory.getbuffer(), np.int64, count, position).copy()
            else:
                integers = np.fromfile(self.path, np.int64, count, offset=position)
            self._write(position, integers.astype(np.float64).data)
        self.dtype = np.dtype(np.float64)

    def finish(self) -> np.ndarray | dict[str, str | int]:
        """Return the array itself, or what a manifest says of its file."""
        if self.path is None:
            return np.frombuffer(self._memory.getvalue(), self.dtype)
        with open(self.path, "r+b") as file:
            file.write(self._header())
            file.flush()
            os.fsync(file.fileno())
        return {"file": self.path.name, "dtype": self.dtype.str, "size": self.size}
