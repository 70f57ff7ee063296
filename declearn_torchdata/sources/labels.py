"""Tell whether the names of an image folder's classes still fit the labels after a user's steps."""

import numpy as np
import torch

from ..columns.stacking import Stacker
from ..columns.types import Path, bare
from ..errors import DataError
from ..sampling.global_rng import seeded_globals
from .base import Source, locate, over
from .fields import column_of
from .info import LabelNames


class OneToOne(Source):
    """A step that makes sample `i` from sample `i` of its source, by the user's code."""

    def __len__(self) -> int:
        return len(self.children[0])


def folder_names_at(
    source: Source, path: Path, numbered: Source | None = None
) -> LabelNames | None:
    """Return the folder's classes, if a sample of each still has its own label at `path`.

    `numbered` has the same samples with the folder's labels. By default it is the source less the
    user's steps.
    """
    found = source.info.sample.at(path).folder_classes
    if numbered is None and (found is None or found.certain):
        return found
    numbered = _without_steps(source if numbered is None else numbered)
    for at, field in numbered.info.sample.fields():
        if (found := field.folder_classes) is not None and found.certain:
            codes = column_of(numbered, at).take(np.arange(len(numbered)))
            if torch.is_tensor(codes) and codes.ndim == 1:
                rows = np.unique(codes.numpy(), return_index=True)[1]
                if all(_label(source, path, row) == int(codes[row]) for row in rows):
                    return found
    return None


def _label(source: Source, path: Path, row: int) -> object:
    indices = np.array([row])
    try:
        with seeded_globals(0):
            labels = column_of(source, path).take(indices)
    except DataError:  # the step left no label there
        return None
    labels = bare(Stacker("array")(labels, locate(source, indices), 1))
    return labels.item() if torch.is_tensor(labels) and labels.numel() == 1 else None


def _without_steps(source: Source) -> Source:
    if isinstance(source, OneToOne):
        return _without_steps(source.children[0])
    if not source.info.runs_user_code or not source.children:
        return source
    return over(source, list(map(_without_steps, source.children)))
