"""`kind = "prediction"`: train a model on some persons, and measure it on the others."""

import dataclasses
from collections.abc import Iterator

from ...schema.schema import rules_of
from ..ask import Ask
from ..definition import Study
from ..methods.evaluation import Evaluation
from ..methods.local_training import LocalTraining
from ..methods.network_fit import NetworkFit
from ..methods.outcome import with_outcome
from ..methods.rows_per_person import rows_in_words
from ..methods.trees import TreeFit
from ..results import Figure, Result, Round, Training, curve_measure
from .base import Context, share_of
from .measured import Measured, meaning_notes

_CURVE_SHARE = 0.08
_MODELS = {
    "linear": "A linear model",
    "mlp": "A small neural network",
    "trees": "A model of boosted trees with random splits",
}
_POINTS = {
    "accuracy": "accuracy about {:.0%}",
    "brier": "Brier score about {:.3f}",
    "mae": "error about {:.3g}",
}
_RESUMED_NOTE = "An earlier release began this run. The steps and the shares given are of the rest."
_POSITION_NOTE = (
    "It held rows out by their position, so some that are measured here were trained on then, and "
    "the results may flatter the model."
)


class Prediction(Measured):
    title = "Prediction"
    share: float = share_of(3)

    def method(self, study: Study) -> str:
        model = _MODELS.get(study.kind or "")
        measured = f", and measured on the other {study.held_out:.0%}" * bool(study.held_out)
        name, rule = study.target
        if rule.time:
            name = f"the risk of {name} by a time of {rule.horizon:g}, allowing for censoring,"
        return (
            f"{model or 'A custom model'} that predicts {'the expected count of ' * rule.count}"
            f"{name} was trained on about {1 - study.held_out:.0%} of the persons{measured}."
        )

    def problems(self, study: Study) -> Iterator[str]:
        yield from (wrong := list(super().problems(study)))
        if sum(table["kind"] == self.kind for table in study.analyses.values()) > 1:
            yield "a study has one prediction at most. Keep one."
        elif not wrong and study.factory and study.target[1].kind in ("time", "count"):
            yield "a model of your own predicts classes or a number. Change [model], or y."

    def run(self, ask: Ask, context: Context) -> Result:
        study, start, y = context.study, context.head_start, context.study.target[0]
        rounds, budget = list(start.rounds), ask.budget
        ask, statistics = with_outcome(ask, context.statistics, y)
        method = (
            LocalTraining if study.factory else TreeFit if study.kind == "trees" else NetworkFit
        )
        trained = ask.of_side("trained", 1 - study.held_out)
        fit = method(trained, study, statistics, study.rounds - len(rounds), start.weights)
        held_out, target = ask.of_side("held_out", study.held_out), statistics.target(y)
        # An own model runs row by row.
        points = min(3 if study.factory else 10, study.rounds) * bool(study.held_out)
        curve = [-(-study.rounds * point // points) for point in range(1, points + 1)]
        for number in range(len(rounds) + 1, study.rounds + 1):
            ask.sites.begin(f"Round {number}/{study.rounds}")
            rounds.append(Round(sites := fit.round()))
            if number in curve:  # a site that is missing from the point is missing from the round
                evaluation = Evaluation(held_out, statistics, target, fit.model)
                point, measured = evaluation.point(_CURVE_SHARE / points)
                rounds[-1] = Round(tuple(site for site in sites if site in measured), True, point)
            absent = set(study.sites) - set(rounds[-1].sites)
            ask.sites.end(_in_words(study, rounds[-1].figure), _without(study, absent))
        table, cap, notes = start.table, start.error_cap, [_RESUMED_NOTE] * bool(start.rounds)
        curves = []
        if table is None and study.held_out:
            ask.sites.begin("Evaluation")
            held_out = dataclasses.replace(held_out, absent=set())
            found = self.measure(held_out, 1 - _CURVE_SHARE, study, statistics, target, fit.model)
            table, cap, curves = found.table, found.cap, found.curves
            ask.sites.end(without := _without(study, held_out.absent))
            notes += [f"These results are wholly or partly {without}."] * bool(without)
            notes += [_POSITION_NOTE] * (bool(start.rounds) and study.unit == "row")
        notes += meaning_notes(y, rules_of(statistics.schema, "y")[y], statistics)
        if study.unit == "person":
            notes.append(rows_in_words(ask.max_rows))
        shares = {
            "statistics_share": statistics.share + budget - ask.budget,
            "training_share": ask.budget,
            "evaluation_share": ask.budget * bool(study.held_out),
        }
        training = Training(fit.state(), rounds, shares | fit.plan, fit.batch_sizes, cap)
        return Result(table or [], notes, training, curves)


def _in_words(study: Study, point: Figure | None) -> str:
    return (
        f"held-out {_POINTS[curve_measure(study.target[1])].format(point.value)}" if point else ""
    )


def _without(study: Study, absent: set[str]) -> str:
    return f"without {', '.join(site for site in study.sites if site in absent)}" * bool(absent)
