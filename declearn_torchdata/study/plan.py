"""The intervals to expect of a study, found by running it on made-up rows."""

import dataclasses
import math
import warnings
from typing import NamedTuple

import numpy as np

from ..schema.schema import Schema, rules_of
from .analyses import analyses_of
from .analyses.base import HeadStart
from .ask import COUNT_SHARE, Ask
from .conduct import conduct
from .definition import Study
from .made_up import Guesses, MadeUp
from .pooled import PooledSites
from .report.words import Row, rows_of
from .results import Result

_RUNS, _MOST_ROWS = 5, 10_000
_NO_FIELD = "(no field)"  # for a schema that has nothing but arrays
_QUIET_MU = 200  # where ε = 100 is about 10


class Width(NamedTuple):
    """A median of high − low or, for a ratio, of its log. It is infinite if nothing is bounded."""

    measure: str
    term: str
    group: str
    width: float
    without_noise: float


@dataclasses.dataclass(frozen=True)
class Plan:
    """`widths` are by analysis, and lack an own model's. The shares of `budget` add up to 1."""

    persons: dict[str, int]
    guesses: list[str]
    warnings: list[str]
    budget: dict[str, float]
    widths: dict[str, list[Width]]


def plan_of(study: Study, guesses: Guesses) -> Plan:
    made_up, persons = MadeUp(study, guesses), sum(guesses.persons)
    tried, rows = _with_linear_model(study), min(persons, _MOST_ROWS)
    noisy, quiet = list[dict[str, Result]](), list[dict[str, Result]]()
    for seed in range(_RUNS):
        columns = MadeUp(tried, guesses).columns(rows, draws := np.random.default_rng(seed))
        for found, mu in [(quiet, _QUIET_MU), (noisy, study.mu)]:
            sites = PooledSites(tried, columns, draws, copies=persons / rows, mu=mu)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                found.append(conduct(tried, Ask(sites, 1 - COUNT_SHARE), HeadStart())[1])
    said = [str(one.message) for one in caught if one.category is UserWarning]
    if persons < (study.min_persons or 0):
        said.append(f"The study is likely to stop, since min_persons is {study.min_persons:,}.")
    widths = {}
    for name, table in study.analyses.items():
        if study.factory and table is study.prediction:
            said.append(f"The widths of {name!r} are not planned, since its model is your own.")
            continue
        with_noise, without = _medians(noisy, name), _medians(quiet, name)
        widths[name] = [Width(*key, width, without[key]) for key, width in with_noise.items()]
    sizes = dict(zip(study.sites, guesses.persons, strict=True))
    budget = _budget(study, statistics=sites.spent_by_stage[0])
    return Plan(sizes, list(made_up.in_words()), said, budget, widths)


def _with_linear_model(study: Study) -> Study:
    """It takes the share of an own model, whose code is not run and whose arrays are left out."""
    if not study.factory:
        return study
    schema, rules = study.schema.to_dict(), rules_of(study.schema, "x")
    kept = {name: schema["x"][name] for name, rule in rules.items() if not rule.shape}
    schema["x"] = kept or {_NO_FIELD: {"range": [0, 1], "centre": 0.5, "scale": 1}}
    return dataclasses.replace(study, schema=Schema(schema), factory=None, kind="linear")


def _budget(study: Study, statistics: float) -> dict[str, float]:
    weights = {f"Analysis {name}": one.share for name, one in analyses_of(study).items()}
    each = (1 - COUNT_SHARE - statistics) / sum(weights.values())
    first = {"Counts": COUNT_SHARE} | ({"Statistics": statistics} if statistics else {})
    return first | {name: weight * each for name, weight in weights.items()}


def _medians(runs: list[dict[str, Result]], name: str) -> dict[tuple[str, str, str], float]:
    found: dict[tuple[str, str, str], list[float]] = {}
    for run in runs:
        for row in rows_of(run[name].table):
            if row.term != _NO_FIELD:
                found.setdefault(row[:3], []).append(width_of(row))
    return {key: float(np.median(widths)) for key, widths in found.items()}


def width_of(row: Row) -> float:
    with np.errstate(all="ignore"):
        low, high = np.log(row[4:]) if row.about.form == "ratio" else row[4:]
        return math.inf if math.isnan(width := high - low) else float(width)
