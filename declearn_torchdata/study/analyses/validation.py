"""`kind = "validation"`: measure a finished run's model on all persons, and train nothing."""

import dataclasses
from collections.abc import Iterator

from pydantic import Field

from ...errors import show
from ..ask import Ask
from ..definition import Study
from ..finished_model import differences, predictor_of
from ..methods.outcome import with_outcome
from ..methods.rows_per_person import rows_in_words
from ..report.words import cap_in_words
from ..results import Result
from .base import Context, share_of
from .measured import Measured, meaning_notes


class Validation(Measured):
    title = "Validation"
    share: float = share_of(3)
    model: str = Field(
        pattern=r"^[^\x00]+$",
        description="the path of a run folder",
        examples=['model = "run", with the folder of the run that trained the model'],
    )

    def method(self, study: Study) -> str:
        model = study.models[self.model]
        return (
            f"The model of the study {show(model.study.name)} (SHA-256 {model.digest}), which "
            f"predicts {self.y}, was measured on all persons, with no further training."
        )

    def problems(self, study: Study) -> Iterator[str]:
        model = study.models[self.model]
        if self.y != (y := model.study.target[0]):
            yield f"y is {show(self.y)}, but the model predicts {show(y)}. Remove y."
        else:
            yield from list(differences(model.study, study)) or super().problems(study)
        try:
            predictor_of(model)
        except (LookupError, RuntimeError, TypeError, ValueError):
            yield f"the weights in {show(self.model)} do not fit its study. Restore the folder."

    def run(self, ask: Ask, context: Context) -> Result:
        study, model = context.study, context.study.models[self.model]
        y, rule = model.study.target
        ask, statistics = with_outcome(ask, context.statistics, y)
        # The outputs are in the units of the model's own centre and scale.
        target = dataclasses.replace(statistics, schema=model.study.schema).target(y)
        found = self.measure(ask, 1, study, statistics, target, predictor_of(model))
        notes = meaning_notes(y, rule, statistics) + cap_in_words(found.cap)
        notes += [rows_in_words(ask.max_rows)] * (study.unit == "person")
        return Result(found.table, notes, curves=found.curves)
