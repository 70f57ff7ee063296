"""The course of a study after its counts, and how its budget is split."""

import dataclasses

from ..errors import warn
from .analyses import analyses_of
from .analyses.base import Context, HeadStart
from .ask import Ask
from .definition import Study
from .methods.rows_per_person import weighing_rows
from .methods.scaling import Scaling, Statistics
from .results import Result

_FEWEST = 25  # persons for each unit of an analysis's noise, below which all of it is lost


def conduct(study: Study, ask: Ask, start: HeadStart) -> tuple[Statistics, dict[str, Result]]:
    analyses, scaling = analyses_of(study), Scaling(study.schema)
    whole = sum(analysis.share for analysis in analyses.values())
    for name, analysis in analyses.items():
        if ask.weight < (needed := _FEWEST * ask.noise_std(analysis.share / whole)):
            warn(
                f"With about {ask.weight:,.0f} {study.unit}s, the analysis {name!r} cannot give a "
                f"useful result: at this ε it needs {needed:,.0f} at the very least."
            )
    ask.sites.begin("Statistics")
    statistics = scaling.statistics(scaling.first_estimate())
    if any(analysis.needs_statistics for analysis in analyses.values()):
        statistics = scaling.run(ask, start.estimate, start.stages)
    by_row = ask = ask.part(1 - statistics.share / ask.budget)
    # Format 1 weighed persons alike.
    if (
        study.unit == "person"
        and any(a.weighs_rows for a in analyses.values())
        and not start.rounds
    ):
        by_row = weighing_rows(ask, study.rows_per_person)
        ask = dataclasses.replace(ask, budget=by_row.budget)
    ask.sites.end()
    context, results = Context(study, statistics, start), {}
    for name, analysis in analyses.items():
        own = (by_row if analysis.weighs_rows else ask).part(analysis.share / whole)
        own = dataclasses.replace(own, absent=set(), own_noise=study.keeps_own_noise(name))
        ask.sites.begin(name)
        results[name] = result = analysis.run(own, context)
        if not result.training:  # a prediction tells of each round, and of who is missing from it
            ask.sites.end()
            missing = f"These results lack some or all replies of {', '.join(sorted(own.absent))}."
            result.notes.extend([missing] * bool(own.absent))
        if dropping := [name for name, (_, rule) in study.fields.items() if rule.missing == "drop"]:
            result.notes.append(f"Rows that lack {' or '.join(dropping)} are left out.")
    return statistics, results
