"""Recognise SciPy's sparse values, without importing SciPy."""

import sys
from typing import Any

import numpy as np


def is_sparse_type(kind: type) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # whoever holds such a value has imported it
    return sparse is not None and issubclass(kind, sparse.sparray | sparse.spmatrix)


def is_sparse(value: Any) -> bool:
    return is_sparse_type(type(value))


def is_sparse_row(value: Any) -> bool:
    """A sparse matrix keeps two axes for one row, where a sparse array has one."""
    return is_sparse(value) and value.shape[:-1] in ((), (1,))


def densified(value: Any) -> np.ndarray:
    return value.toarray().reshape(-1) if is_sparse_row(value) else value.toarray()
