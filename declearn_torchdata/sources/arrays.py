"""Numbers in memory or in a mapped file: tensors, arrays, and ragged rows stored flat."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from ..columns.types import Columns, Ragged, Untyped, bare, to_tensor
from .base import Lineage, Source
from .info import FieldInfo, SourceInfo
from .sharing import Shared

# What a single row is, so that a user's code gets what it would get from the original.
RowKind = Literal["tensor", "numpy", "python"]

# NumPy starts a gather faster, but torch can copy long rows on several threads.
_SHORT_ROW_BYTES = 512


class TensorSource(Source):
    """A tensor on any device. Rows are gathered where they are."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.info = SourceInfo(FieldInfo.of_tensors(tensor))
        self._address = self._array = None
        self._short = tensor[:1].numel() * tensor.element_size() <= _SHORT_ROW_BYTES
        plain = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if plain and tensor.is_cpu and tensor.is_contiguous() and has_numpy_dtype(tensor):
            self._array = np.from_dlpack(tensor)
            self._address = tensor.data_ptr()

    def __len__(self) -> int:
        return len(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSource, (self.tensor,)

    def take(self, indices: np.ndarray) -> torch.Tensor:
        tensor = self.tensor
        # Sharing a tensor with a worker moves it, and leaves the array pointing at freed memory.
        if self._array is not None and (self._short or torch.get_num_threads() == 1):
            if tensor.data_ptr() == self._address:
                return torch.from_numpy(self._array.take(indices, 0))
        positions = torch.from_numpy(indices)
        return tensor.index_select(0, positions if tensor.is_cpu else positions.to(tensor.device))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return list(self.take(indices).unbind())

    def lineage(self, indices: np.ndarray) -> Lineage:
        stride = self.tensor.stride(0) * self.tensor.element_size()
        if not stride:
            return super().lineage(indices)
        return iter([("memory", self.tensor.data_ptr() + stride * indices)])

    def fingerprint(self) -> Iterator[Any]:
        tensor = self.tensor.detach().cpu().contiguous()
        yield str(tensor.dtype), tuple(tensor.shape)
        yield Shared(tensor.reshape(-1).view(torch.uint8).numpy()).fingerprint()


class ArraySource(Source):
    """A NumPy array, memory-mapped or not. `dtype` is for numbers stored as their raw bits."""

    def __init__(
        self, array: np.ndarray, kind: RowKind = "numpy", dtype: torch.dtype | None = None
    ) -> None:
        self.store = Shared(array)
        self.kind = kind
        self._dtype = dtype
        self._untyped = kind == "python" and (array.dtype.kind == "f" or array.ndim > 1)
        no_rows = FieldInfo.of_tensors(bare(self.as_column(np.array(array[:0]))))
        sample = dataclasses.replace(no_rows, untyped=self._untyped)
        self.info = SourceInfo(sample, mapped=self.store.file is not None)

    def __len__(self) -> int:
        return len(self.store)

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        array = self.store.array
        # `take` is the faster, but would first copy the whole of a strided array.
        return array.take(indices, 0) if _packed(array) else array[indices]

    def take(self, indices: np.ndarray) -> Columns:
        return self.as_column(self._gather(indices))

    def as_column(self, gathered: np.ndarray) -> Columns:
        if self.kind == "python" and gathered.dtype.kind in "iuf":
            wide = np.float64 if gathered.dtype.kind == "f" else np.int64
            gathered = gathered.astype(wide, copy=False)
        column = to_tensor(gathered)
        if self._dtype is not None:
            column = column.view(self._dtype)
        return Untyped(column) if self._untyped else column

    def rows(self, indices: np.ndarray) -> list[Any]:
        if self.kind == "tensor":
            return list(self.take(indices).unbind())
        gathered = self._gather(indices)
        return gathered.tolist() if self.kind == "python" else list(gathered)

    def lineage(self, indices: np.ndarray) -> Lineage:
        array, file = self.store.array, self.store.file
        if not array.strides[0]:
            yield from super().lineage(indices)
            return
        yield "memory", array.ctypes.data + array.strides[0] * indices
        if file is not None:
            yield ("mapped", os.path.realpath(file[0])), file[1] + array.strides[0] * indices

    def fingerprint(self) -> Iterator[Any]:
        yield self.store.fingerprint()


class RaggedSource(Source):
    """Rows of unequal shape, end to end in one flat array."""

    def __init__(
        self,
        values: np.ndarray,
        shapes: np.ndarray,
        kind: RowKind = "numpy",
        dtype: torch.dtype | None = None,
    ) -> None:
        layout = Ragged.packed(torch.empty(0), shapes)
        self._values = Shared(values)
        self._starts, self._shapes = Shared(layout.starts), Shared(shapes)
        self._varying = layout.varying
        self._kind, self._dtype = kind, dtype
        sizes = zip(shapes.max(axis=0, initial=0).tolist(), layout.varying, strict=True)
        shape = tuple(None if varies else size for size, varies in sizes)
        # Even rows of one shape come as `Ragged`, so the first axis is never declared.
        sample = FieldInfo(
            dtype=dtype or to_tensor(values[:0]).dtype,
            shape=(None, *shape[1:]),
            untyped=kind == "python",
        )
        self.info = SourceInfo(sample, mapped=self._values.file is not None)

    def __len__(self) -> int:
        return len(self._starts)

    def _gather(self, indices: np.ndarray) -> Ragged:
        values = self._values.tensor
        if self._dtype is not None:
            values = values.view(self._dtype)
        starts, shapes = self._starts.array.take(indices), self._shapes.array.take(indices, 0)
        return Ragged(values, starts, shapes, self._varying)

    def take(self, indices: np.ndarray) -> Columns:
        column = self._gather(indices)
        return Untyped(column) if self._kind == "python" else column

    def rows(self, indices: np.ndarray) -> list[Any]:
        rows = self._gather(indices).unbind()
        if self._kind == "tensor":
            return rows
        return [row.tolist() if self._kind == "python" else row.numpy() for row in rows]

    def fingerprint(self) -> Iterator[Any]:
        yield self._values.fingerprint(), self._shapes.fingerprint()


def _packed(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


def has_numpy_dtype(tensor: torch.Tensor) -> bool:
    """Other libraries add bfloat16 to NumPy's names, though torch cannot hand it over."""
    kind = np.sctypeDict.get(str(tensor.dtype).removeprefix("torch."))
    return kind is not None and kind.__module__ == "numpy"


def raw_bits(tensor: torch.Tensor) -> tuple[np.ndarray, torch.dtype | None]:
    """Return a tensor as an array, and its dtype if NumPy has none for it (bfloat16)."""
    tensor = tensor.detach().cpu()
    if has_numpy_dtype(tensor):
        return tensor.numpy(force=True), None
    carrier = torch.int16 if tensor.element_size() == 2 else torch.uint8
    return tensor.contiguous().view(carrier).numpy(), tensor.dtype


def store_column(column: torch.Tensor | Ragged) -> Source:
    """Keep a whole stacked column, to gather from."""
    if isinstance(column, torch.Tensor):
        return TensorSource(column)
    values, dtype = raw_bits(column.compact().values)
    return RaggedSource(values, column.shapes, "tensor", dtype)
