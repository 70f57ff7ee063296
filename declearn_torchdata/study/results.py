"""The end of a study as plain data, from which each party writes its own run folder."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from ..schema.rules import Rule

_Unbounded = Annotated[float, Field(allow_inf_nan=True)]


class Figure(NamedTuple):
    """An estimate, and the ends of its 95% interval. An end may be infinite."""

    value: _Unbounded
    low: _Unbounded
    high: _Unbounded


class Estimate(NamedTuple):
    """A row of a result. It has no figure if the counts and the noise leave nothing to tell."""

    measure: str
    term: str
    group: str
    figure: Figure | None


class Round(NamedTuple):
    sites: tuple[str, ...]
    is_measured: bool = False
    figure: Figure | None = None


def curve_measure(target: Rule) -> str:
    """Return what a round's figure is."""
    return "brier" if target.time else "mae" if target.is_quantity else "accuracy"


@dataclasses.dataclass(frozen=True)
class Training:
    """`state` has a built-in model's whole state, or an own model's trainable weights."""

    state: dict[str, np.ndarray]
    rounds: list[Round]
    plan: dict[str, int | float]
    batch_sizes: dict[str, int]
    error_cap: float | None


@dataclasses.dataclass(frozen=True)
class Result:
    """What one analysis found. `notes` are what a reader must know beside the table."""

    table: list[Estimate]
    notes: list[str]
    training: Training | None = None
    curves: list[Estimate] = dataclasses.field(default_factory=list)  # finer points, to be drawn


@dataclasses.dataclass(frozen=True)
class StudyResult:
    """`persons` has the noisy count of each site that joined, and `estimate` the statistics."""

    persons: dict[str, int]
    epsilons: dict[str, float]
    estimate: np.ndarray
    results: dict[str, Result]
    flow: list[Estimate] = dataclasses.field(default_factory=list)

    @property
    def prediction(self) -> Result | None:
        return next((result for result in self.results.values() if result.training), None)
