"""What every analysis has."""

import abc
import dataclasses
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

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


class Analysis(Table, abc.ABC):
    """It is made from one `[analysis.NAME]` table, and never sees a row."""

    kind: str
    share: float = Field(1, ge=0.01, le=100, description="a number from 0.01 to 100")

    @abc.abstractmethod
    def problems(self, study: Study) -> Iterator[str]:
        """Yield each way in which it does not fit the study, with the fix."""

    @abc.abstractmethod
    def run(self, ask: Ask, context: Context) -> Result:
        """Given the same sums it must ask the same questions, since that is how a run resumes."""
