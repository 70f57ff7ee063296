"""Noisy sums over persons, for the figures of a study that are not gradients."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .sgd.accountant import RunAccountant
from .sgd.noise import Noise

_GRID = 2**20  # steps in a contribution of 1
_ROUNDING_ROOM = 1 + 1e-9


class NoisySum(NamedTuple):
    """`deviation` is that of the noise on each value, and `persons` the public count."""

    values: np.ndarray
    deviation: float
    persons: int


def release(
    spending: RunAccountant, size: int, chunks: Iterable[tuple[np.ndarray, np.ndarray | int]]
) -> np.ndarray:
    """Record one step of `spending`, and return the sum of the contributions with its noise.

    A chunk has one contribution per row and, for each row, how many rows its person has in all.
    """
    spending.take_step()
    total = sum((bounded_sum(*chunk) for chunk in chunks), np.zeros(size, np.int64))
    noise = Noise(cryptographic=True).sample(torch.Size([size])).numpy()
    # Integers are added exactly, so this is a rounded Gaussian whose low bits tell nothing more.
    return (total + np.rint(noise * spending.noise_multiplier * _GRID).astype(np.int64)) / _GRID


def bounded_sum(contributions: np.ndarray, rows_of_person: np.ndarray | int) -> np.ndarray:
    """Sum in steps of the grid. Whatever the values, a person moves it by a norm of at most 1."""
    values = np.nan_to_num(np.array(contributions, np.float64), copy=False, posinf=0, neginf=0)
    values.clip(-1, 1, out=values)
    norms = np.sqrt(np.einsum("ij,ij->i", values, values)) * _ROUNDING_ROOM
    values *= (_GRID / np.maximum(norms, 1) / rows_of_person)[:, None]
    return values.astype(np.int64).sum(axis=0)  # the cast rounds towards zero


def pooled(sums: Sequence[NoisySum], size: int) -> NoisySum:
    return NoisySum(
        sum((part.values for part in sums), np.zeros(size)),
        float(np.linalg.norm([part.deviation for part in sums])),
        sum(part.persons for part in sums),
    )
