"""What a prediction and a validation share: the subgroups and thresholds to measure at."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from ...privacy.core.queries.predictors import Predictor
from ...privacy.core.queries.targets import Target
from ...schema.rules import Rule
from ..ask import Ask
from ..definition import Study
from ..methods.evaluation import Evaluation
from ..methods.groups import grouping, grouping_problems
from ..methods.scaling import Statistics
from .base import OUTCOME, Analysis, outcome_of, outcome_problems

_MAX_LISTED = 8
_FEW_FOLLOWED = 0.15


class Measured(Analysis):
    weighs_rows = True
    y: str | None = OUTCOME
    by: str | Annotated[list[str], Field(max_length=_MAX_LISTED)] = Field(
        [], description=f'a list of up to {_MAX_LISTED} fields with categories, or "site"'
    )
    thresholds: list[Annotated[float, Field(ge=1e-6, le=1 - 1e-6)]] = Field(
        [],
        max_length=_MAX_LISTED,
        description=f"a list of up to {_MAX_LISTED} risks between 0 and 1",
    )

    @property
    def subgroups(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else list(dict.fromkeys(self.by))

    def problems(self, study: Study) -> Iterator[str]:
        if wrong := list(outcome_problems(study, self.y, ("classes", "number", "time", "count"))):
            yield from wrong
            return
        name, rule = outcome_of(study, self.y)
        for by in self.subgroups:
            yield from grouping_problems(study, by)
        if name in self.subgroups:
            yield "by cannot be the outcome that is predicted. Remove it."
        if self.thresholds and len(rule.levels) != 2:
            yield "thresholds are for two classes, or a time to an event. Remove them."

    def measure(
        self,
        ask: Ask,
        share: float,
        study: Study,
        statistics: Statistics,
        target: Target,
        model: Predictor,
    ) -> Evaluation:
        evaluation = Evaluation(ask, statistics, target, model)
        groupings = [grouping(study, by) for by in self.subgroups]
        evaluation.run(share, groupings, sorted(set(self.thresholds)))
        return evaluation


def meaning_notes(name: str, rule: Rule, statistics: Statistics | None = None) -> list[str]:
    """Say where a prediction is not what a reader would take it for. `rule` is the model's."""
    notes, outcome = [], statistics and statistics.outcome
    if rule.weights and len(set(rule.class_weights())) > 1:
        notes.append(
            f"The model was trained with class weights for {name}, so its probabilities are not "
            "risks: those of a class with more weight are too high. For risks, remove weights."
        )
    if rule.log:
        notes.append(
            f"The model was trained on the log of {name}, so it predicts a typical value (a "
            "geometric mean), which lies below the expected value. Totals and differences come out "
            "too small. To predict an expected count, declare count = true."
        )
    if rule.time and outcome:
        notes.append(
            "Those who were followed stand in for those who were censored, which holds if "
            "censoring is unrelated to risk and alike in all subgroups."
        )
        if outcome.weight < _FEW_FOLLOWED:
            notes.append("Few persons were followed up to the horizon. Choose an earlier one.")
    return notes
