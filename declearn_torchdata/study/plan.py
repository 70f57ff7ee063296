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
from .flow import flow_share
from .made_up import Guesses, MadeUp
from .models import vector_sizes
from .pooled import PooledSites
from .report.words import Row, rows_of
from .reserve import planned_reserve
from .results import Result

_RUNS, _MOST_ROWS = 5, 10_000
_MOST_VALUES = 16  # of a made-up vector, which predicts nothing however long it is
_NO_FIELD = "(no field)"  # for a schema that has nothing but arrays
_QUIET_MU = 200  # where ε = 100 is about 10


class Width(NamedTuple):
    """A median of high − low or, for a ratio, of its log. It is infinite if nothing is bounded."""

    measure: str
    term: str
    group: str
    width: float
    without_noise: float
    if_shared: float | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """`widths` are by analysis, and lack an own model's. The shares of `budget` add up to 1."""

    persons: dict[str, int]
    guesses: list[str]
    warnings: list[str]
    budget: dict[str, float]
    widths: dict[str, list[Width]]


class _Trial(NamedTuple):
    results: dict[str, Result]
    warnings: list[str]
    statistics: float  # their share of the budget


def plan_of(study: Study, guesses: Guesses) -> Plan:
    made_up, persons = MadeUp(study, guesses), sum(guesses.persons)
    tried, rows = _with_linear_model(study), min(persons, _MOST_ROWS)
    shared = with_shared_noise(study)
    ways = [(tried, _QUIET_MU), (tried, study.mu)]
    ways += [(_with_linear_model(shared), study.mu)] if shared else []
    runs: list[list[_Trial]] = [[] for _ in ways]
    for seed in range(_RUNS):
        columns = MadeUp(tried, guesses).columns(rows, draws := np.random.default_rng(seed))
        for found, (way, mu) in zip(runs, ways, strict=True):
            sites = PooledSites(way, columns, draws, copies=persons / rows, mu=mu)
            found.append(_trial(way, sites))
    _, said, statistics = runs[1][-1]
    if persons < (study.min_persons or 0):
        said.append(f"The study is likely to stop, since min_persons is {study.min_persons:,}.")
    widths = {}
    for name in study.analyses:
        if study.factory_of(name):
            said.append(f"The widths of {name!r} are not planned, since its model is your own.")
            continue
        quiet, noisy, *rest = (_medians(found, name) for found in runs)
        # Where sharing wins nothing, another trial's luck must not look like a gain.
        if_shared = noisy | ({} if study.keeps_own_noise(name) else rest[0]) if rest else {}
        widths[name] = [Width(*key, noisy[key], quiet[key], if_shared.get(key)) for key in noisy]
    sizes = dict(zip(study.sites, guesses.persons, strict=True))
    return Plan(sizes, list(made_up.in_words()), said, _budget(study, statistics), widths)


def with_shared_noise(study: Study) -> Study | None:
    """Return the study with all sites but one taken to be honest, if that would win anything."""
    sites = len(study.sites)
    if study.honest_sites or sites < 3 or all(map(study.keeps_own_noise, study.analyses)):
        return None
    return dataclasses.replace(study, honest_sites=sites - 1, min_sites=max(study.min_sites, 2))


def _trial(study: Study, sites: PooledSites) -> _Trial:
    ask = Ask(sites, 1 - COUNT_SHARE - planned_reserve(study) - flow_share(study))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        results = conduct(study, ask, HeadStart())[1]
    said = [str(one.message) for one in caught if one.category is UserWarning]
    return _Trial(results, said, sites.spent_by_stage[0])


def _with_linear_model(study: Study) -> Study:
    """It takes the share of an own model, whose code is not run and whose arrays are left out."""
    schema, rules = study.schema.to_dict(), rules_of(study.schema, "x")
    if not study.factory:
        for name, size in ({} if study.models else vector_sizes(study.schema)).items():
            schema["x"][name] = {"shape": [min(size, _MOST_VALUES)]}
        return dataclasses.replace(study, schema=Schema(schema))
    kept = {name: schema["x"][name] for name, rule in rules.items() if not rule.shape}
    schema["x"] = kept or {_NO_FIELD: {"range": [0, 1], "centre": 0.5, "scale": 1}}
    return dataclasses.replace(study, schema=Schema(schema), factory=None, kind="linear")


def _budget(study: Study, statistics: float) -> dict[str, float]:
    weights = {f"Analysis {name}": one.share for name, one in analyses_of(study).items()}
    fixed = {
        "Counts": COUNT_SHARE,
        "Flow of the cohort": flow_share(study),
        "Statistics": statistics,
    }
    fixed["Reserve for drop-outs"] = planned_reserve(study)
    each = (1 - sum(fixed.values())) / sum(weights.values())
    shares = fixed | {name: weight * each for name, weight in weights.items()}
    return {part: share for part, share in shares.items() if share}


def _medians(runs: list[_Trial], name: str) -> dict[tuple[str, str, str], float]:
    found: dict[tuple[str, str, str], list[float]] = {}
    for run in runs:
        for row in rows_of(run.results[name].table):
            if row.term != _NO_FIELD:
                found.setdefault(row[:3], []).append(width_of(row))
    return {key: float(np.median(widths)) for key, widths in found.items()}


def width_of(row: Row) -> float:
    with np.errstate(all="ignore"):
        low, high = np.log(row[4:]) if row.about.form == "ratio" else row[4:]
        return math.inf if math.isnan(width := high - low) else float(width)
