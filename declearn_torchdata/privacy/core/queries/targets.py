"""What a model is to predict. A label never decides how much a row may weigh in a gradient."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..rows import Rows
from ..sums import add_up
from .public import Public

_MAX_LOG = 30


def chances_of(outputs: np.ndarray) -> np.ndarray:
    """A single output is the logit of the second class."""
    logits = np.vstack([np.zeros_like(outputs), outputs]) if len(outputs) == 1 else outputs
    odds = np.exp(logits - logits.max(axis=0))
    return odds / add_up(odds)


def interpolated(
    values: np.ndarray, knots: np.ndarray, lines: np.ndarray, own: np.ndarray
) -> np.ndarray:
    """Read each value off its `own` line. NumPy's `interp` would recall the row before."""
    if not (lines.shape[1] == len(knots) > 1 and (np.diff(knots) > 0).all()):
        raise ValueError("a line needs a value at each of some rising knots")
    at = knots[1:-1].searchsorted(values)
    part = ((values - knots[at]) / np.diff(knots)[at]).clip(0, 1)
    return lines[own, at] * (1 - part) + lines[own, at + 1] * part


class Residuals(NamedTuple):
    values: np.ndarray
    worst: np.ndarray  # the largest norm that they could have, under any label
    curvature: np.ndarray


@dataclasses.dataclass(frozen=True)
class Censoring(Public):
    """Whoever is lost before the last of `times` is left out, and those who stay weigh for them.

    An event weighs its `worth`, which is read at its time. Whoever has none weighs `rest`.
    """

    time: str
    times: np.ndarray
    worth: np.ndarray
    rest: float

    def weights(self, rows: Rows, is_event: np.ndarray) -> np.ndarray:
        time = rows.numbers([self.time])[0]
        worth = interpolated(time, self.times, self.worth[None], np.zeros(len(rows), int))
        return np.where(is_event, worth, self.rest * (time >= self.times[-1]))


@dataclasses.dataclass(frozen=True)
class Classes(Public):
    """With `censoring`, the classes are having had an event by the horizon or not."""

    field: str
    weights: np.ndarray
    censoring: Censoring | None = None

    def row_weights(self, rows: Rows) -> np.ndarray:
        if self.censoring is None:
            return np.ones(len(rows))
        return self.censoring.weights(rows, rows.codes(self.field) == 1)

    def residuals(self, outputs: np.ndarray, rows: Rows) -> Residuals:
        labels, chances = rows.codes(self.field), chances_of(outputs)
        own = self.weights.take(labels, mode="clip") * self.row_weights(rows)
        errors = (labels == np.arange(len(chances))[:, None]) - chances
        squares = (1 - 2 * chances + add_up(chances**2)) * len(outputs) / len(chances)
        worst = np.sqrt((self.weights[:, None] ** 2 * squares).max(axis=0))
        kept = slice(-len(outputs), None)
        return Residuals(own * errors[kept], worst, own * (chances * (1 - chances))[kept])

    def errors(self, outputs: np.ndarray, rows: Rows) -> np.ndarray:
        """A wrong class is an error of 1. A risk by a horizon has its squared error."""
        labels, chances = rows.codes(self.field), chances_of(outputs)
        if self.censoring:
            return (labels - chances[-1]) ** 2
        return (chances.argmax(axis=0) != labels).astype(float)


class _Amount(Public):
    def row_weights(self, rows: Rows) -> np.ndarray:
        return np.ones(len(rows))

    def amounts(self, outputs: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return what is observed and what is predicted, in the outcome's own unit."""
        raise NotImplementedError

    def errors(self, outputs: np.ndarray, rows: Rows) -> np.ndarray:
        return np.abs(np.subtract(*self.amounts(outputs, rows)))


@dataclasses.dataclass(frozen=True)
class Quantity(_Amount):
    """An output is in units of `scale` from `centre`. A residual counts for at most `bound`."""

    field: str
    centre: float
    scale: float
    bound: float
    range: tuple[float, float]
    log: bool

    def residuals(self, outputs: np.ndarray, rows: Rows) -> Residuals:
        errors = (rows.numbers([self.field])[0] - self.centre) / self.scale - outputs
        kept = self.bound / np.maximum(np.abs(errors), self.bound)
        return Residuals(errors * kept, np.full(len(rows), self.bound), kept)

    def amounts(self, outputs: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        predicted = self.in_own_unit(outputs[0] * self.scale + self.centre)
        return self.in_own_unit(rows.numbers([self.field])[0]), predicted

    def in_own_unit(self, values: np.ndarray) -> np.ndarray:
        return (np.expm1(values) + self.range[0] if self.log else values).clip(*self.range)


@dataclasses.dataclass(frozen=True)
class Counts(_Amount):
    """An output is the log of a rate. Residuals are in units of the `mean` count.

    One counts for at most `bound`, or for more where a higher count is expected.
    """

    field: str
    exposure: str
    mean: float
    bound: float

    def residuals(self, outputs: np.ndarray, rows: Rows) -> Residuals:
        observed, expected = (part / self.mean for part in self.amounts(outputs, rows))
        worst = self.bound * expected.clip(0.3, 30) ** 0.75
        errors = (observed - expected)[None]
        kept = worst / np.maximum(np.abs(errors), worst)
        return Residuals(errors * kept, worst, expected * kept)

    def amounts(self, outputs: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        counts, exposures = rows.numbers([self.field, self.exposure])
        return counts, exposures * rates_of(outputs[0])


def rates_of(outputs: np.ndarray) -> np.ndarray:
    return np.exp(outputs.clip(-_MAX_LOG, _MAX_LOG))


Target = Classes | Quantity | Counts
