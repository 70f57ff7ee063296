"""Put fields of one shape side by side. Categories stay codes until a batch is wanted."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..columns.types import ErrorLocation, Ragged, bare
from ..errors import DataError
from ..sources.arrays import TensorSource
from ..sources.base import Source
from ..sources.info import FieldInfo, SourceInfo
from .coded import OneHot
from .dtypes import matrix_dtype
from .fields import Field

_BLOCK = 64  # columns transposed into a matrix at a time, to stay within the CPU's cache
_EXPANDED_BYTES = 2**25
_EXPANDED_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class Matrix:
    fields: tuple[Field, ...]

    def assemble(self, blocks: Sequence[Any], where: ErrorLocation) -> "CodedMatrix":
        """Join what each field was encoded to."""
        columns = [block.codes if isinstance(block, OneHot) else bare(block) for block in blocks]
        for field, column in zip(self.fields, columns, strict=True):
            if isinstance(column, Ragged) or column.shape != columns[0].shape:
                raise DataError(
                    f"{where.name_row(0)}, {field.title} differs in shape from its neighbours in "
                    "one list of fields, or from row to row. List it on its own, outside the inner "
                    "list."
                )
        numeric = [block for block in blocks if not isinstance(block, OneHot)]
        dtype = matrix_dtype(numeric, (field.dtypes for field in self.fields), self.fields[0].role)
        numbers = _empty((*columns[0].shape, len(numeric)), dtype, columns[0].device)
        for first in range(0, len(numeric), _BLOCK):
            block = torch.stack([bare(n).to(dtype) for n in numeric[first : first + _BLOCK]])
            numbers[..., first : first + _BLOCK] = block.movedim(0, -1)
        widths = (block.width if isinstance(block, OneHot) else 1 for block in blocks)
        *starts, width = itertools.accumulate(widths, initial=0)
        positions, hot = [], []
        for start, block in zip(starts, blocks, strict=True):
            if isinstance(block, OneHot):
                hot.append(torch.where(block.codes < 0, -1, block.codes + start))
            else:
                positions.append(start)
        codes = torch.stack(hot, dim=-1).to(numbers.device) if hot else None
        return CodedMatrix(
            numbers, torch.tensor(positions).to(numbers.device, torch.int64), codes, width
        )


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """NumPy asks for huge pages, which halves the time that filling a large matrix takes."""
    if device.type == "cpu" and dtype == torch.float32:
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=dtype, device=device)


class CodedMatrix(Source):
    """`numbers` go to the features at `positions`, and a one to each feature in `hot`."""

    def __init__(
        self, numbers: torch.Tensor, positions: torch.Tensor, hot: torch.Tensor | None, width: int
    ) -> None:
        self._numbers, self._positions, self._hot, self._width = numbers, positions, hot, width
        self.info = SourceInfo(FieldInfo(dtype=numbers.dtype, shape=(*numbers.shape[1:-1], width)))

    def __len__(self) -> int:
        return len(self._numbers)

    def expand(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        numbers = self._numbers[rows]
        if self._hot is None:
            return numbers
        hot, matrix = self._hot[rows], numbers.new_zeros((*numbers.shape[:-1], self._width))
        matrix.index_copy_(-1, self._positions, numbers)
        return matrix.scatter_add_(-1, hot.clamp(min=0), (hot >= 0).to(matrix.dtype))

    def take(self, indices: np.ndarray) -> torch.Tensor:
        return self.expand(torch.from_numpy(indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return list(self.take(indices).unbind())

    def stored(self) -> Source:
        """Expand once, so that a batch is a plain gather, unless that takes far more memory."""
        compact = self._numbers.nbytes + (0 if self._hot is None else self._hot.nbytes)
        expanded = self._numbers.shape[:-1].numel() * self._width * self._numbers.element_size()
        small = expanded <= max(_EXPANDED_BYTES, _EXPANDED_GROWTH * compact)
        return TensorSource(self.expand()) if small else self
