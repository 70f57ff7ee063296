"""`kind = "prediction"`: train a model on some persons, and measure it on the others."""

from collections.abc import Iterator

from ..ask import Ask
from ..definition import Study
from ..methods.evaluation import Evaluation
from ..methods.local_training import LocalTraining
from ..methods.network_fit import NetworkFit
from ..methods.rows_per_person import rows_in_words
from ..results import Result, Round, Training
from .base import OUTCOME, Analysis, Context, outcome_problems, share_of

_RESUMED_NOTE = "An earlier release began this run. The steps and the shares given are of the rest."
_POSITION_NOTE = (
    "It held rows out by their position, so some that are measured here were trained on then, and "
    "the results may flatter the model."
)


class Prediction(Analysis):
    title = "Prediction"
    weighs_rows = True
    share: float = share_of(3)
    y: str | None = OUTCOME

    def method(self, study: Study) -> str:
        model = {"linear": "A linear model", "mlp": "A small neural network"}.get(study.kind or "")
        measured = f", and measured on the other {study.held_out:.0%}" * bool(study.held_out)
        return (
            f"{model or 'A custom model'} that predicts {study.target[0]} was trained on about "
            f"{1 - study.held_out:.0%} of the persons{measured}."
        )

    def problems(self, study: Study) -> Iterator[str]:
        yield from outcome_problems(study, self.y, ("classes", "number"))
        if sum(table["kind"] == self.kind for table in study.analyses.values()) > 1:
            yield "a study has one prediction at most. Keep one."

    def run(self, ask: Ask, context: Context) -> Result:
        study, statistics, start = context.study, context.statistics, context.head_start
        rounds = list(start.rounds)
        method = LocalTraining if study.factory else NetworkFit
        trained = ask.of_side("trained", 1 - study.held_out)
        fit = method(trained, study, statistics, study.rounds - len(rounds), start.weights)
        held_out = ask.of_side("held_out", study.held_out)
        points = (3 if study.factory else 10) * bool(study.held_out)  # an own model runs row by row
        evaluation = Evaluation(held_out, statistics, study.target[0], study.rounds, points)
        for number in range(len(rounds) + 1, study.rounds + 1):
            ask.sites.begin(f"Round {number}/{study.rounds}")
            rounds.append(Round(fit.round()))
            if number in evaluation.curve_rounds:
                rounds[-1] = evaluation.measured(rounds[-1], fit.model)
            ask.sites.end(evaluation.in_words(rounds[-1].figure), _without(study, rounds[-1].sites))
        table, cap, notes = start.table, start.error_cap, [_RESUMED_NOTE] * bool(start.rounds)
        if table is None and study.held_out:
            ask.sites.begin("Evaluation")
            table, cap, sites = evaluation.results(fit.model)
            ask.sites.end(absent := _without(study, sites))
            notes += [f"These results are {absent}, which did not reply to all."] * bool(absent)
            notes += [_POSITION_NOTE] * (bool(start.rounds) and study.unit == "row")
        if study.unit == "person":
            notes.append(rows_in_words(ask.max_rows))
        shares = {
            "statistics_share": statistics.share,
            "training_share": ask.budget,
            "evaluation_share": ask.budget * bool(study.held_out),
        }
        training = Training(fit.state(), rounds, shares | fit.plan, fit.batch_sizes, cap)
        return Result(table or [], notes, training)


def _without(study: Study, sites: tuple[str, ...]) -> str:
    absent = [site for site in study.sites if site not in sites]
    return f"without {', '.join(absent)}" * bool(absent)
