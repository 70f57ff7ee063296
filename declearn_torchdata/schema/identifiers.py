"""Notice a feature that looks like an id, from which a model can learn nothing general."""

import re

import numpy as np
import torch

from ..columns.types import bare
from ..sources.base import Source
from ..sources.fields import column_of
from .fields import Field

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "identifier", "mrn", "pid", "eid", "idx", "nbr"}
_ID_NAMES = {"index", "row", "key", "patient", "subject", "patientid", "subjectid", "seqn"}
_FEWEST_ROWS, _MAX_ROWS = 30, 10_000


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def looks_like_an_id(field: Field, source: Source) -> bool:
    if field.is_array or type(field) is not Field:
        return False
    words = words_of(str(field.name))
    if _ID_WORDS & {*words[:1], *words[-1:]} or "".join(words) in _ID_NAMES:
        return True
    if not source.info.columnar or len(source) < _FEWEST_ROWS:
        return False
    column = column_of(source, field.path)
    return all(_are_ids(column, rows) for rows in (_FEWEST_ROWS, _MAX_ROWS))


def _are_ids(column: Source, most: int) -> bool:
    """Ids are integers that never repeat, and that count up or all have many digits."""
    values = bare(column.take(np.arange(min(len(column), most))))
    if not torch.is_tensor(values) or values.dtype not in (torch.int32, torch.int64):
        return False
    numbers = values.cpu().numpy()
    if len(set(numbers.tolist())) < len(numbers):
        return False
    low, high = int(numbers.min()), int(numbers.max())
    counts_up = (np.diff(numbers) > 0).all() or high - low < 2 * len(column)
    return bool(counts_up or (low >= 10**4 and len(str(low)) == len(str(high))))
