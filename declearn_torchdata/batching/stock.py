"""The stock collators of Hugging Face and MONAI, which take dicts and return one.

They run first, and `x`, `y` and `w` are picked from what they return, so that a field which the
collator makes, such as `attention_mask`, can be named too.
"""

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..columns.stacking import NUMERIC_KINDS
from ..columns.tree import leaves, pick, snapshot, unstack
from ..columns.types import IN_BATCH, Columns, ObjectColumn, to_tensor
from ..errors import OptionError, option
from ..sampling.global_rng import seeded_globals
from ..schema.encode import ResolvedSchema, fields_of, refuse_dict
from ..schema.options import Options
from ..schema.resolve import resolve
from ..sources.base import FIRST_ROW, Source
from ..sources.info import FieldInfo, SourceInfo
from .collator import Batch, CollateFn, Collator


@dataclasses.dataclass(frozen=True)
class StockCollator:
    """A `collate_fn` from whole samples to `(X, y, w)`."""

    function: CollateFn
    library: str
    schema: ResolvedSchema | None = None

    def __call__(self, samples: list[Any]) -> Batch:
        assert self.schema is not None
        parts = self.schema.encode(self.columns([sample for (sample,) in samples]), IN_BATCH)
        return Collator(input_names=self.schema.input_names)(parts, len(samples), IN_BATCH, None)

    def columns(self, samples: list[Any]) -> dict[Hashable, Columns]:
        """Collate the fields that the library can take. The others, such as text, go round it."""
        rows = ObjectColumn(row for sample in samples for row in _dicts_of(sample))
        keys = [key for key in rows[0] if all(key in row for row in rows)]
        if self.schema is not None:
            named = [f.path[0] for f in fields_of([self.schema.x, self.schema.y, self.schema.w])]
            keys = keys if self.library == "transformers" else [k for k in keys if k in named]
        columns = {key: pick(rows, (key,), IN_BATCH) for key in keys}
        takes = _holds_numbers if self.library == "transformers" else _is_array
        if given := [key for key in keys if all(map(takes, columns[key]))]:
            # Copies, since some collators write into their samples.
            copies = [{key: snapshot(row[key]) for key in given} for row in rows]
            for key in given:  # Hugging Face would cut 2.5 to the type of a first row's 1
                if set(map(type, columns[key])) == {int, float}:
                    copies = [row | {key: float(row[key])} for row in copies]
            made = self.function(copies)
            columns |= {key: _plain(column) for key, column in made.items()}
            for key in {"label", "label_ids"}.intersection(given).difference(made):
                columns[key] = columns["labels"]  # as Hugging Face renames it
        return columns


class _Collated(Source):
    """What the collator makes of the samples, for the names to be resolved against."""

    def __init__(self, source: Source, collator: StockCollator) -> None:
        self.children, self._collator = (source,), collator
        sample = FieldInfo.made_from([source.info.sample])
        self.info = SourceInfo.over([source.info], sample, columnar=False, runs_user_code=True)

    def __len__(self) -> int:
        return len(self.children[0])

    def take(self, indices: np.ndarray) -> Columns:
        return self._collator.columns(self.children[0].rows(indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return [unstack(self.take(index), 1)[0] for index in indices[:, None]]


def stock_collator(function: Any, source: Source, options: Options) -> StockCollator | None:
    """Return None for any other function, and for samples that it must get as tuples."""
    library = _library_of(function)
    if library not in ("transformers", "monai") or options.schema or options.missing == "drop":
        return None
    with seeded_globals(0):
        dicts = _dicts_of(source.rows(FIRST_ROW)[0])
    if not (dicts and all(isinstance(row, Mapping) for row in dicts)):
        return None
    if not options.names_fields:
        if len(dicts[0]) > 1:  # the label would be served among the inputs
            refuse_dict(list(dicts[0]))
        return None
    if options.x is None and library == "transformers":
        raise OptionError(
            "A Hugging Face collator may add fields, labels among them, so name the inputs: "
            f"{option('x', ['input_ids', 'attention_mask'])}."
        )
    collator = StockCollator(function, library)
    return dataclasses.replace(collator, schema=resolve(options, _Collated(source, collator)))


def _library_of(function: Any) -> str:
    """A subclass is the user's own if it has its own `__call__`."""
    while isinstance(function, functools.partial):
        function = function.func
    code = function if hasattr(function, "__name__") else type(function).__call__
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def _dicts_of(sample: Any) -> Sequence[Any]:
    """MONAI's random crops make a list of dicts of one sample."""
    return sample if isinstance(sample, list) else [sample]


def _is_array(value: Any) -> bool:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS
    return (numeric or torch.is_tensor(value)) and value.ndim > 0


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _holds_numbers(next(leaves(value[:1]), None))
    return isinstance(value, numbers.Number | torch.Tensor) or _is_array(value)


def _plain(column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column.as_subclass(torch.Tensor)  # MONAI's MetaTensor would slow every operation
    if isinstance(column, np.ndarray):
        return to_tensor(column)
    return ObjectColumn(column) if isinstance(column, list) else column
