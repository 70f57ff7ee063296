"""Hand large arrays to worker processes without a copy for each."""

import hashlib
import mmap
import multiprocessing.context
import os
import warnings
from typing import Any

import numpy as np
import torch

_WORTH_SHARING = 2**18  # bytes


class Shared:
    """An array that pickles as a path if it maps a file, and as shared memory for a worker."""

    def __init__(self, array: np.ndarray) -> None:
        self.file = _mapped_file(array)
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

    def stamp(self) -> Any:
        array = self.array
        layout = (array.dtype.str, array.shape)
        if self.file is not None:
            return (*layout, array.strides, self.file[1], file_fingerprint(self.file[0]))
        return (*layout, hashlib.sha256(np.ascontiguousarray(array).data).hexdigest())

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        if self.file is not None:
            return _map_again, (*self.file, array.dtype, array.shape, array.strides)
        if multiprocessing.context.get_spawning_popen() is None or array.nbytes < _WORTH_SHARING:
            return Shared, (array,)
        if self._in_shared_memory is None:
            self._in_shared_memory = torch.empty(array.nbytes, dtype=torch.uint8).share_memory_()
        # Copied anew each time, as the array may have been written to since the last worker.
        _view(self._in_shared_memory, array.dtype, array.shape)[...] = array
        return _attach, (self._in_shared_memory, array.dtype, array.shape)


def file_fingerprint(path: str | os.PathLike[str]) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped_file(array: np.ndarray) -> tuple[str, int] | None:
    """Return the path and the byte offset of an array that mirrors a file."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode == "c" or not array.size:  # copy-on-write changes are not in the file
        return None
    return os.fspath(root.filename), root.offset + array.ctypes.data - root.ctypes.data


def _map_again(path: str, offset: int, dtype: np.dtype, shape: Any, strides: Any) -> Shared:
    return Shared(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))


def _view(memory: torch.Tensor, dtype: np.dtype, shape: Any) -> np.ndarray:
    return memory.numpy().view(dtype).reshape(shape)


def _attach(memory: torch.Tensor, dtype: np.dtype, shape: Any) -> Shared:
    return Shared(_view(memory, dtype, shape))
