"""The models that a query may carry, and what they predict."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..rows import Rows
from ..sums import squares
from .public import Public

MAX_FEATURE = 2.0**10
_RESOLUTION = 2.0**12
_SPARE_BITS = 53 - 22  # of a float64, beside a value that `snap` has rounded


def snap(values: np.ndarray) -> np.ndarray:
    """Round values in place to 22 bits, for `product`. NaN becomes 0."""
    np.clip(values, -MAX_FEATURE, MAX_FEATURE, out=values)
    values[np.isnan(values)] = 0
    values *= _RESOLUTION
    np.rint(values, out=values)
    values /= _RESOLUTION
    return values


def product(matrix: np.ndarray, snapped: np.ndarray) -> np.ndarray:
    """Multiply with no rounding at all, after rounding `matrix` to as few bits as that takes.

    Otherwise a row's result would depend on where it stands, and so on who else is there.
    """
    exponents = np.frexp(np.abs(matrix).max(axis=1, keepdims=True, initial=1e-100))[1]
    step = np.ldexp(1.0, exponents - _SPARE_BITS + len(snapped).bit_length())
    return (np.rint(matrix / step) * step) @ snapped


@dataclasses.dataclass(frozen=True)
class Vector(Public):
    """A field of many numbers, of which only the direction counts. One of zeros is missing."""

    field: str
    centre: np.ndarray

    def offsets(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's direction less the centre, and whether it has one."""
        values = rows.vectors(self.field)
        is_there = (values != 0).any(axis=0)
        return (values / np.sqrt(squares(values)) - self.centre[:, None]) * is_there, is_there

    def of(self, rows: Rows) -> np.ndarray:
        offsets = self.offsets(rows)[0]
        return offsets / np.sqrt(squares(offsets))


@dataclasses.dataclass(frozen=True)
class Features(Public):
    """A constant, the numbers, their flags for "is missing", the levels, and then the vectors.

    Each is served as `(value - centre) / scale`, within ± its limit.
    """

    numbers: tuple[str, ...]
    flags: tuple[str, ...]
    categories: tuple[tuple[str, int], ...]
    centres: np.ndarray
    scales: np.ndarray
    limits: np.ndarray
    vectors: tuple[Vector, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(abs(size) for _, size in self.categories) > len(self.centres):
            raise ValueError("each level needs a centre")

    @property
    def widest(self) -> int:
        return len(self.centres)

    def of(self, rows: Rows) -> np.ndarray:
        levels = (rows.codes(field) == np.arange(size)[:, None] for field, size in self.categories)
        flags = np.isnan(rows.numbers(self.flags))
        rest = *levels, *(vector.of(rows) for vector in self.vectors)
        values = np.vstack([np.ones(len(rows)), rows.numbers(self.numbers), flags, *rest])
        values -= self.centres[:, None]
        values /= self.scales[:, None]
        return snap(np.clip(values, -self.limits[:, None], self.limits[:, None], out=values))


@dataclasses.dataclass(frozen=True)
class Lookup(Public):
    """A category of many levels. A row's level is worth its gain, and has a column of weights."""

    field: str
    gains: np.ndarray
    weights: np.ndarray
    matrices = ("weights",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.gains) == self.weights.shape[1]:
            raise ValueError("a lookup needs a gain and weights for each level")


class Forward(NamedTuple):
    features: np.ndarray
    lookups: list[tuple[np.ndarray, np.ndarray]]  # each row's level, and its gain
    hidden: np.ndarray
    outputs: np.ndarray


@dataclasses.dataclass(frozen=True)
class Network(Public):
    """A linear model, with a hidden layer beside it if `last` has any column.

    The rows of `first` give the outputs, and then the hidden units.
    """

    features: Features
    lookups: tuple[Lookup, ...]
    first: np.ndarray
    last: np.ndarray
    matrices = ("first", "last")

    @property
    def widest(self) -> int:
        return max(*self.first.shape, len(self.last))

    def forward(self, rows: Rows) -> Forward:
        features, lookups = self.features.of(rows), []
        units = product(self.first, features)
        for lookup in self.lookups:
            levels = rows.codes(lookup.field)
            gains = lookup.gains.take(levels, mode="clip") * (levels >= 0)
            units += lookup.weights.take(levels, axis=1, mode="clip") * gains
            lookups.append((levels, gains))
        outputs, hidden = np.split(units, [len(self.last)])
        if len(hidden):
            outputs = outputs + product(self.last, snap(np.maximum(hidden, 0, out=hidden)))
        return Forward(features, lookups, hidden, outputs)

    def outputs(self, rows: Rows) -> np.ndarray:
        return self.forward(rows).outputs


@dataclasses.dataclass(frozen=True)
class OwnModel(Public):
    """The weights of a study's own torch model, and the statistics that scale its inputs."""

    estimate: np.ndarray
    weights: np.ndarray

    def outputs(self, rows: Rows) -> np.ndarray:
        if rows.own_model is None:
            raise ValueError("the study has no model of its own")
        return rows.own_model(self, rows)
