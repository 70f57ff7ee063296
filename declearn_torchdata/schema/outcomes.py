"""Outcomes that are neither a class nor a scaled number: a time to an event, and a count."""

import dataclasses
from typing import Any

import numpy as np
import torch

from ..columns.types import Path
from ..errors import show
from .coded import Coded
from .declared import Declared, Quantity
from .fields import Fetched, Field
from .findings import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amount(Quantity):
    """A `noun`, which is a time, a count or an exposure, in its own unit."""

    noun: str

    def check(self, values: torch.Tensor, reading: Reading) -> None:
        bad, needed = values < 0, "a time must be 0 or more"
        if self.noun == "count":
            bad, needed = bad | (values % 1 != 0), "a count must be a whole number of 0 or more"
        elif self.noun == "exposure":
            bad, needed = values <= 0, "an exposure must be above 0"
        fix = 'Correct it, or leave the cell empty and set missing = "drop" in the schema'
        found = bad.cpu().numpy() & ~reading.missing
        reading.note("amount", found, lambda value: (f"holds {show(value)}, but {needed}", fix))

    def text_fix(self, texts: list[Any]) -> str:
        return f"Correct it, or list it in the missing_codes of {show(self.name)} in the schema"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event(Declared, Coded):
    """True for a listed value. Any other that is not missing means censored."""

    def convert(self, reading: Reading) -> Any:
        listed = reading.cells.map(self.vocabulary.position, np.int64) >= 0
        self.note_unknown(~listed & reading.cells.map(self.is_declared, bool), reading)
        return reading.cells.fold(torch.from_numpy(listed))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pair(Field):
    """An outcome that is read from two columns, and served as two numbers on a last axis."""

    first: Declared
    second: Declared

    @property
    def selectors(self) -> list[Path]:
        return self.first.selectors + self.second.selectors

    def missing_rows(self, fetched: Fetched) -> np.ndarray:
        return np.union1d(self.first.missing_rows(fetched), self.second.missing_rows(fetched))

    def encode_or_raise(self, fetched: Fetched) -> Any:
        first, second = self.first.encode(fetched), self.second.encode(fetched)
        if not (torch.is_tensor(first) and torch.is_tensor(second) and first.shape == second.shape):
            return None  # each part has noted what is wrong with it
        return self.cast(torch.stack(self.settle(first, second.to(first)), dim=-1), fetched.where)

    def settle(self, first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
        return [first, second]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimeToEvent(Pair):
    """(time, event). Whoever is followed beyond the horizon is censored there."""

    horizon: float

    def settle(self, first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
        return [first.clamp(max=self.horizon), second * (first <= self.horizon)]
