"""Go on with a run of format 1, which had five phases, each with an entry in a site's ledger."""

import itertools

import numpy as np

from ..privacy.core.accounting import epsilon_of, gaussian
from ..privacy.core.accounting.terms import Steps
from ..privacy.core.ledger_file import Entry
from .analyses.base import HeadStart
from .definition import Study
from .progress import Progress
from .results import Estimate, Figure, Round
from .sent_log import SentLog


def counts(progress: Progress, study: Study) -> dict[str, float]:
    """Return the counts that the sites had sent, which were exact."""
    steps = {site: f"joined-{number}" for number, site in enumerate(study.sites, 1)}
    return {
        s: float(progress.load(name)["persons"]) for s, name in steps.items() if progress.has(name)
    }


def head_start(progress: Progress, study: Study) -> HeadStart:
    def done(phase: str) -> list[str]:
        return list(itertools.takewhile(progress.has, (f"{phase}-{n}" for n in itertools.count(1))))

    def round_of(step: str) -> Round:
        there = itertools.compress(study.sites, progress.load(step)["took_part"])
        curve = step.replace("round", "curve")
        point = _figure(progress.load(curve)["figure"]) if progress.has(curve) else None
        return Round(tuple(there), point is not None, point)

    stages, rounds, table, cap = done("statistics"), done("round"), None, None
    if progress.has("outcome"):
        outcome, classes = progress.load("outcome"), len(study.target[1].class_names)
        names = {0: ["mae", "rmse"], 2: ["accuracy", "auc"]}.get(classes, ["accuracy"])
        figures = zip(names * bool(study.held_out), outcome["results"], strict=False)
        table = [Estimate(name, "", "all", _figure(row)) for name, row in figures]
        cap = float(outcome["cap"]) if table and not classes else None
    estimate = progress.load(stages[-1])["estimate"] if stages else None
    done_stages = len(stages) or 4 * bool(rounds)  # some schemas had none
    weights = progress.load(rounds[-1])["weights"].astype(float) if rounds else None
    return HeadStart(estimate, done_stages, weights, tuple(map(round_of, rounds)), table, cap)


def _figure(row: np.ndarray) -> Figure | None:
    return None if row[0] < 0 else Figure(*row.tolist())


def phases_of(entries: dict[str, Entry], run: str) -> list[Entry]:
    return [entry for name, entry in entries.items() if name.rpartition("/")[0] == run]


def left_unfinished(
    entries: dict[str, Entry], study_and_site: list[str], log: SentLog | None
) -> bool:
    """Say whether the site's last run of the study is of format 1, and never got its model."""
    runs = [n if e.account else n.rpartition("/")[0] for n, e in entries.items() if e.steps]
    own = [run for run in runs if run.rsplit("/", 2)[::2] == study_and_site]
    if not (own and log) or own[-1] in entries:
        return False
    return not any(log.replies_to(f"{own[-1]}/outcome"))


def share_left(phases: list[Entry], study: Study) -> float:
    """Return the share of the study's budget that fits beside what these phases have spent."""
    mu, history = study.mu, [entry.history for entry in phases]
    if all(rate == 1 or not steps for _, rate, steps in history):
        return max(1 - sum(steps / (noise * mu) ** 2 for noise, _, steps in history), 0)

    def fits(share: float) -> bool:
        rest = Steps(1 / (mu * share**0.5), 1.0, 1)
        return epsilon_of([*history, rest], study.delta - study.slack, "prv") <= study.epsilon

    return gaussian.boundary(fits, 0, 1, turns=10)
