"""A site's persons: their rows as tensors, and which of them are held out."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from ..columns.names import loose
from ..dataset import TorchDataset, persons_of, plan_of
from ..pipes.pipe import Pipe
from ..pipes.splitting import points_of
from ..sampling.by_person import Persons
from ..sampling.entropy import KeyStream, secret_key
from ..schema.matrix import Matrix
from ..schema.schema import Schema
from ..sources.adapt import as_source
from ..sources.combine import Zip
from .export import Export
from .file import Study

_VALUES_AT_ONCE = 2**21


class Cohort:
    """All that it holds is private, apart from `len`, the count of persons."""

    def __init__(self, study: Study, export: Export, schema: Schema) -> None:
        self._study, self._export = study, export
        persons = persons_of(self._serve(schema))
        self._has_ids = persons is not None
        self._persons = persons or Persons(np.arange(len(self.y)), range(len(self.y)))

    def __len__(self) -> int:
        return len(self._persons)

    def _serve(self, schema: Schema) -> TorchDataset:
        data = TorchDataset(self._export.rows, schema=schema, columns=self._export.columns)
        plan = plan_of(data)
        x, self.y, self._w = plan.read(np.arange(len(plan)))
        self.inputs = x if isinstance(x, list) else [x]
        layout = plan.schema.x if isinstance(plan.schema.x, list) else [plan.schema.x]
        matrices = (
            part for part, entry in zip(self.inputs, layout, strict=True) if type(entry) is Matrix
        )
        self._matrix = next(matrices, torch.empty(len(plan), 0))
        return data

    def hold_out(self, key: bytes) -> None:
        """Under a secret key, each person's side is a coin of their own, whoever else is there."""
        self._is_held_out = points_of(self._persons.ids, key) < self._study.held_out

    def rescale(self, schema: Schema) -> None:
        """Serve the same rows by the fitted schema."""
        table = schema.to_dict()
        person = table.pop("person", None)  # found once is enough
        columns = {k: v for k, v in self._export.columns.items() if loose(k) != loose(person)}
        self._export = Export(self._export.rows, columns)
        self._serve(Schema(table))

    def chunks(self, width: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield every row's scalar fields and target, with how many rows its person has."""
        step = max(1, _VALUES_AT_ONCE // max(width, self._matrix.shape[1], 1))
        for start in range(0, len(self.y), step):
            rows = slice(start, start + step)
            yield self._matrix[rows].numpy(), self.y[rows].numpy(), self._rows_of_person[rows]

    @functools.cached_property
    def _rows_of_person(self) -> np.ndarray:
        return np.bincount(self._persons.codes)[self._persons.codes]

    def for_training(self) -> TorchDataset:
        """Held-out persons stay in, at weight 0, so that only the public count shapes a step."""
        codes = self._persons.codes
        weights = torch.from_numpy(~self._is_held_out[codes]).float()
        x = Zip(list(map(as_source, self.inputs)), list)
        y, w = as_source(self.y), as_source(weights if self._w is None else weights * self._w)
        return TorchDataset(Pipe(Zip([x, y, w])), person=codes if self._has_ids else None)

    def draw(self, rate: float, *, held_out: bool) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Take each person of one side with probability `rate`, and one random row of each."""
        stream = KeyStream(secret_key())
        drawn = (self._is_held_out == held_out) & (stream.uniform(len(self)) < rate)
        rows = torch.from_numpy(self._persons.draw_rows(np.flatnonzero(drawn), 1, stream))
        return [part[rows] for part in self.inputs], self.y[rows]
