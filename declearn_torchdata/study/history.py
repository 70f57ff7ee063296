"""`history.json`: what happened in a run, for programs."""

import math
from typing import Any

from .. import storage
from .definition import Study
from .report.words import headlines, rows_of
from .results import Figure, Result, StudyResult, Training, curve_measure


def history_of(study: Study, run: str, result: StudyResult) -> dict[str, Any]:
    prediction = result.prediction or Result([], [])
    training = prediction.training or Training({}, [], {}, {}, None)
    curve = curve_measure(study.target[1])
    sites = [
        {
            "name": site,
            "persons": result.persons.get(site),
            "rounds": sum(site in one.sites for one in training.rounds),
            "batch_size": training.batch_sizes.get(site),
            "epsilon": result.epsilons.get(site, 0.0),
        }
        for site in study.sites
    ]
    rounds = [
        {"round": number, "sites": list(one.sites)}
        | ({curve: _as_dict(one.figure)} if one.is_measured else {})
        for number, one in enumerate(training.rounds, 1)
    ]
    return storage.header("run") | {
        "study": study.name,
        "run": run,
        "epsilon": study.epsilon,
        "epsilon_alone": study.epsilon_alone,
        "honest_sites": study.honest_sites,
        "delta": study.delta,
        "unit": study.unit,
        "sites": sites,
        "flow": [
            {"measure": row.measure, "rule": row.term} | row.figure._asdict()
            for row in result.flow
            if row.figure
        ],
        "recipe": training.plan,
        "rounds": rounds,
        "results": {
            row.measure: _as_dict(row.figure)
            for row in prediction.table
            if (row.term, row.group) == ("", "all")
        },
        "error_cap": training.error_cap,
        "curves": {
            name: [[row.group, float(row.term), *row.figure] for row in curves if row.figure]
            for name in study.analyses
            if (curves := result.results[name].curves)
        },
        "notes": {name: result.results[name].notes for name in study.analyses},
        "summaries": {
            name: headlines(rows_of(result.results[name].table))
            for name in study.analyses
            if result.results[name] is not prediction
        },
    }


def _as_dict(figure: Figure | None) -> dict[str, float] | None:
    """JSON has no infinity, and an interval with no ends tells nothing."""
    return figure._asdict() if figure and all(map(math.isfinite, figure)) else None
