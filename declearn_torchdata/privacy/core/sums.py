"""Exact sums of one vector per row, to which a person adds a norm of at most 1.

A row's vector is its blocks laid end to end. Every array has the rows along its last axis.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

GRID = 2**34  # whole steps in a norm of 1
MAX_CHUNK = 2**18  # rows whose steps a float64 adds exactly
MAX_ROWS = 2**27  # rows whose steps, with the noise, an int64 holds
_RIGHT_GRID = 2**14
_ROOM = 1 + 1e-9  # for the rounding of a norm
_TINY = 1e-200  # a square that underflows is below it


def add_up(values: np.ndarray) -> np.ndarray:
    """Sum over the first axis in a fixed order. NumPy's own order depends on the count of rows."""
    return functools.reduce(np.add, values, np.zeros(values.shape[1:]))


def squares(values: np.ndarray) -> np.ndarray:
    return add_up(values * values) + _TINY


def _steps(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Round towards zero, which never lengthens a vector. A factor of 0 also erases a NaN."""
    steps = np.trunc(values * factors)
    steps[:, factors == 0] = 0
    return steps


class Dense(NamedTuple):
    values: np.ndarray

    def squared_norms(self) -> np.ndarray:
        return squares(self.values)

    def total(self, factors: np.ndarray) -> np.ndarray:
        return _steps(self.values, factors).sum(axis=1)


class OneHot(NamedTuple):
    """A table of `size` columns, with a row's `values` in its cell, unless that is outside."""

    cells: np.ndarray
    size: int
    values: np.ndarray

    def squared_norms(self) -> np.ndarray:
        return squares(self.values) * self._is_inside()

    def total(self, factors: np.ndarray) -> np.ndarray:
        inside = self._is_inside()
        parts = _steps(self.values, factors * inside)
        return np.ravel([np.bincount(self.cells * inside, part, self.size) for part in parts])

    def _is_inside(self) -> np.ndarray:
        return (self.cells >= 0) & (self.cells < self.size)


class Outer(NamedTuple):
    """The matrix `left × right`. Its factors are rounded, so that one matrix product adds it up."""

    left: np.ndarray
    right: np.ndarray

    def squared_norms(self) -> np.ndarray:
        return squares(self.left) * squares(self.right)

    def total(self, factors: np.ndarray) -> np.ndarray:
        counted, lengths = factors > 0, np.sqrt(squares(self.right)) / _RIGHT_GRID
        left = _steps(self.left, np.where(counted, factors * lengths, 0))
        return (left @ _steps(self.right, np.where(counted, 1 / lengths, 0)).T).ravel()


Block = Dense | OneHot | Outer


def size_of(block: Block) -> int:
    if isinstance(block, Outer):
        return len(block.left) * len(block.right)
    return len(block.values) * (block.size if isinstance(block, OneHot) else 1)


def bounded_sum(blocks: Sequence[Block], weights: np.ndarray) -> np.ndarray:
    """Cut each row's vector to a norm of 1, and return their weighted sum, in steps of the grid.

    A vector that is not finite counts as zero.
    """
    assert len(weights) <= MAX_CHUNK
    norms = np.sqrt(sum(block.squared_norms() for block in blocks))
    factors = np.where(np.isfinite(norms), weights * GRID / (np.maximum(norms, 1) * _ROOM), 0)
    return np.concatenate([block.total(factors) for block in blocks]).astype(np.int64)
