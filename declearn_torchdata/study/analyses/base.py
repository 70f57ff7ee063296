"""What every analysis has."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ...errors import show, show_some
from ...schema.rules import Rule
from ..ask import Ask
from ..definition import Study
from ..methods.scaling import Statistics
from ..results import Estimate, Result, Round


class Table(BaseModel):
    """A table of the study file. A field's description ends the sentence "it must be ..."."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


@dataclasses.dataclass(frozen=True)
class HeadStart:
    """What a run of format 1 had done when it stopped."""

    estimate: np.ndarray | None = None
    stages: int = 0
    weights: np.ndarray | None = None
    rounds: tuple[Round, ...] = ()
    table: list[Estimate] | None = None
    error_cap: float | None = None


@dataclasses.dataclass(frozen=True)
class Context:
    """What is known before any analysis begins."""

    study: Study
    statistics: Statistics
    head_start: HeadStart = HeadStart()


def share_of(default: float) -> Any:
    return Field(default, ge=0.01, le=100, description="a number from 0.01 to 100")


OUTCOME: Any = Field(None, description="the name of an outcome")
BY: Any = Field(None, description='the name of a field with categories or classes, or "site"')
_KINDS = {
    "classes": "classes",
    "number": "a range",
    "time": 'a time, as in { time = "days_followed", event = [1], horizon = 1825 }',
    "count": "count = true",
}


def outcome_of(study: Study, y: str | None) -> tuple[str, Rule]:
    name = y or next(iter(study.outcomes))
    return name, study.outcomes[name]


def outcome_problems(study: Study, y: str | None, kinds: tuple[str, ...]) -> Iterator[str]:
    if y not in study.outcomes and (y is not None or len(study.outcomes) != 1):
        found = f"y is {show(y)}, which is no outcome" if y else "y is missing"
        yield f"{found}. Set it to one of {show_some(study.outcomes)}."
    elif (outcome := outcome_of(study, y))[1].kind not in kinds:
        needed = " or ".join(_KINDS[kind] for kind in kinds)
        yield f"y needs {needed}, which {show(outcome[0])} lacks. Change y or kind."


class Analysis(Table, abc.ABC):
    """It is made from one `[analysis.NAME]` table, and never sees a row.

    If it `weighs_rows`, every row counts the same, and otherwise every person does.
    """

    title: ClassVar[str]
    needs_statistics: ClassVar[bool] = True
    weighs_rows: ClassVar[bool] = False
    kind: str
    share: float = share_of(1)

    @abc.abstractmethod
    def method(self, study: Study) -> str:
        """Return a sentence or two for a paper's methods: what is estimated, in whom, and how."""

    @abc.abstractmethod
    def problems(self, study: Study) -> Iterator[str]:
        """Yield each way in which it does not fit the study, with the fix."""

    @abc.abstractmethod
    def run(self, ask: Ask, context: Context) -> Result:
        """Given the same sums it must ask the same questions, since that is how a run resumes."""
