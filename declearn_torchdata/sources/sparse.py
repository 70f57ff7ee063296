"""A SciPy sparse matrix, of which only the rows of a batch are ever made dense."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from .arrays import ArraySource
from .base import Lineage, Source
from .info import FieldInfo, SourceInfo
from .sharing import Shared


def sparse_source(matrix: Any) -> Source:
    if matrix.ndim > 2:
        raise DataError(
            f"A sparse array of shape {matrix.shape} has too many axes. Give it one row per "
            f"sample, with .reshape({matrix.shape[0]}, -1)."
        )
    if matrix.ndim == 1:  # one number per sample
        return ArraySource(matrix.toarray())
    rows = matrix.tocsr()
    return SparseSource(rows.data, rows.indices, rows.indptr, rows.shape[1], given=matrix)


class SparseSource(Source):
    """The three arrays of a CSR matrix. Single rows stay sparse, so a cache of them does too."""

    def __init__(
        self,
        data: np.ndarray,
        indices: np.ndarray,
        indptr: np.ndarray,
        width: int,
        given: Any = None,
    ) -> None:
        self._arrays, self._width = (Shared(data), Shared(indices), Shared(indptr)), width
        self._given = given
        dtype = torch.from_numpy(np.empty(0, data.dtype)).dtype
        self.info = SourceInfo(FieldInfo(dtype=dtype, shape=(width,)))

    def __len__(self) -> int:
        return len(self._arrays[2]) - 1

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the shared arrays, and no matrix that would copy them."""
        return {key: v for key, v in vars(self).items() if key != "matrix"} | {"_given": None}

    @functools.cached_property
    def matrix(self) -> Any:
        from scipy import sparse

        arrays = tuple(shared.array for shared in self._arrays)
        return sparse.csr_array(arrays, shape=(len(self), self._width))

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.matrix.data).all())

    def take(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.matrix[indices].toarray())

    def rows(self, indices: np.ndarray) -> list[Any]:
        picked = self.matrix[indices]
        values, columns = (np.split(a, picked.indptr[1:-1]) for a in (picked.data, picked.indices))
        return [
            type(picked)((row, at, [0, len(row)]), shape=(self._width,), copy=True)
            for row, at in zip(values, columns, strict=True)
        ]

    def lineage(self, indices: np.ndarray) -> Lineage:
        return iter([(id(self if self._given is None else self._given), indices)])

    def fingerprint(self) -> Iterator[Any]:
        yield self._width, [shared.fingerprint() for shared in self._arrays]
