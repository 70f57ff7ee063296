"""Hand large arrays to worker processes without a copy for each."""

import contextlib
import hashlib
import mmap
import multiprocessing.context
import os
import warnings
from typing import Any

import numpy as np
import torch

from ..errors import DataError, show

_WORTH_SHARING = 2**18  # bytes
_HASHED_AT_ONCE = 2**24  # bytes

Shape = tuple[int, ...]


class Shared:
    """An array that pickles as a path if it maps a file, and as shared memory for a worker."""

    def __init__(self, array: np.ndarray) -> None:
        self._map = _map_behind(array)
        self.file = None if self._map is None else _place(array, self._map)
        self.array = array.view(np.ndarray)  # memmap's hooks slow down every gather
        self._in_shared_memory: torch.Tensor | None = None
        self._tensor: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.array)

    @property
    def tensor(self) -> torch.Tensor:
        """The same memory as a tensor, to read from."""
        if self._tensor is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                self._tensor = torch.from_numpy(self.array)
        return self._tensor

    def fingerprint(self) -> tuple[object, ...]:
        array = self.array
        layout = (array.dtype.str, array.shape)
        # A write through a map need not move the file's times, so those vouch only for a reader.
        if self._map is not None and self._map.mode == "r" and (file := self._current_file()):
            _write_back(file[0])
            return (*layout, array.strides, file[1], file_fingerprint(file[0]))
        return (*layout, _digest(array))

    def _current_file(self) -> tuple[str, int] | None:
        """Return `file`, unless its path has been replaced or removed since it was mapped."""
        if self._map is None or self.file is None:
            return None
        array = self.array
        with contextlib.suppress(OSError, TypeError, ValueError):  # gone, or now too short
            if (mapped := _path_now(self._map)) is not None:
                return self.file if os.path.samefile(mapped, self.file[0]) else None
            again = _map_again(*self.file, array.dtype, array.shape, array.strides)
            return self.file if _digest(again.array) == _digest(array) else None
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        for_worker = multiprocessing.context.get_spawning_popen() is not None
        if file := self._current_file():
            inode = os.stat(file[0]).st_ino if for_worker else None
            return _map_again, (*file, array.dtype, array.shape, array.strides, inode)
        if not for_worker or array.nbytes < _WORTH_SHARING:
            return Shared, (array,)
        if self._in_shared_memory is None:
            self._in_shared_memory = torch.empty(array.nbytes, dtype=torch.uint8).share_memory_()
        # Copied anew each time, as the array may have been written to since the last worker.
        _view(self._in_shared_memory, array.dtype, array.shape)[...] = array
        return _attach, (self._in_shared_memory, array.dtype, array.shape)


def file_fingerprint(path: str | os.PathLike[str]) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(array: np.ndarray) -> str:
    """Hash a few rows at a time, so that a strided array is never copied whole."""
    if array.flags.c_contiguous:
        return hashlib.sha256(array.data).hexdigest()
    digest, step = hashlib.sha256(), max(1, _HASHED_AT_ONCE * len(array) // array.nbytes)
    for first in range(0, len(array), step):
        digest.update(np.ascontiguousarray(array[first : first + step]).data)
    return digest.hexdigest()


def _write_back(path: str) -> None:
    """Flush other writers' pages: only a write to a clean page moves the file's times."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        os.fsync(file.fileno())


def _map_behind(array: np.ndarray) -> np.memmap | None:
    """Return the map of the file that `array` mirrors."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    # Copy-on-write changes are not in the file.
    return root if root.mode != "c" and array.size else None


def _place(array: np.ndarray, root: np.memmap) -> tuple[str, int]:
    """Return the path of an array's file, and its byte offset there."""
    return str(root.filename), root.offset + array.ctypes.data - root.ctypes.data


def _path_now(root: np.memmap) -> str | None:
    """Ask the system which file a map reads. None means that it cannot tell."""
    if os.name == "nt":  # where a mapped file cannot be replaced
        return root.filename
    start = root.ctypes.data - root.offset % mmap.ALLOCATIONGRANULARITY
    end = -(-(root.ctypes.data + root.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")
    return None


def _map_again(
    path: str, offset: int, dtype: np.dtype, shape: Shape, strides: Shape, inode: int | None = None
) -> Shared:
    with open(path, "rb") as file:
        if inode not in (None, os.fstat(file.fileno()).st_ino):
            raise DataError(f"{show(path)} was replaced while a worker started. Open it again.")
        return Shared(np.ndarray(shape, dtype, np.memmap(file, mode="r"), offset, strides))


def _view(memory: torch.Tensor, dtype: np.dtype, shape: Shape) -> np.ndarray:
    return memory.numpy().view(dtype).reshape(shape)


def _attach(memory: torch.Tensor, dtype: np.dtype, shape: Shape) -> Shared:
    return Shared(_view(memory, dtype, shape))
