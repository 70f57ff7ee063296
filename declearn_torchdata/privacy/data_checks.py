"""What about a dataset could make the reported epsilon untrue."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..collate.columns import Ragged, leaves
from ..collate.padding import per_axis
from ..dataset import TorchDataset
from ..errors import PrivacyError, warn
from ..pipes.mapping import MapBatches, Transform
from ..serving.reader import Reader
from ..sources.adapt import HasSource, is_stock
from ..sources.base import walk
from ..sources.combine import View
from ..sources.rows import RowSource


def vet_training_data(data: TorchDataset) -> None:
    """Refuse data that breaks the guarantee, and warn of data that may weaken it."""
    reader = data._reader
    folders = reader.folder_classes
    if data._selection.infers_classes or (folders and folders.how == "inferred"):
        raise PrivacyError(
            'classes="infer" reads the classes from the training data, outside the privacy '
            "budget, and lets one record change the others' labels. List the classes."
        )
    mixes, pads = _batch_code_effects(reader)
    if mixes:
        raise PrivacyError(
            "A map_batches step or the collate_fn makes one sample depend on the others in its "
            "batch, so clipping would not bound a record's influence. Treat each row on its own."
        )
    for caveat in _caveats(data, reader, pads or _pads_to_longest(reader)):
        warn(caveat)


def _caveats(data: TorchDataset, reader: Reader, pads_to_longest: bool) -> Iterator[str]:
    if data.seed is not None:
        yield (
            "The training data has a seed. Whoever knows it knows which records each batch holds, "
            "and epsilon does not hold against them. Leave the seed out."
        )
    if pads_to_longest:
        yield (
            "Padding to the longest row of a batch lets one record change the others' gradients, "
            "unless the model masks the padding. Pad to a fixed length with Pad(length=...)."
        )
    if reader.overlap > 1:
        yield (
            f"Windows overlap, so one reading is in up to {reader.overlap} samples. Epsilon is per "
            f"window: for a reading it is weaker by a factor of {reader.overlap} or more. Use a "
            "step of size + horizon for windows that do not overlap."
        )
    if reader.folder_classes and reader.folder_classes.how == "guessed":
        yield (
            "Class indices come from the folders that this site has, which epsilon treats as "
            "public. Pass classes to image_folder."
        )


def _pads_to_longest(reader: Reader) -> bool:
    collator = reader.collator
    if collator.pad is None or reader.source.dense:
        return False
    if collator.padder is None:
        return True
    x, *targets = reader.arranged_probes()
    fixed = [collator.padder.lengths.get(position) for position, _ in enumerate(leaves(x))]
    fixed += [collator.padder.label_length for _ in leaves(targets)]
    for column, length in zip(leaves([x, targets]), fixed, strict=True):
        sizes = dict(enumerate(per_axis(length)))
        varying = column.varying if isinstance(column, Ragged) else ()
        if any(varies and sizes.get(axis) is None for axis, varies in enumerate(varying)):
            return True
    return False


def _batch_code_effects(reader: Reader) -> tuple[bool, bool]:
    """Tell whether the user's batch-level code changes a row's values, or its shape, by company."""
    batched = any(isinstance(part, MapBatches) for part in walk(reader.source))
    if not (batched or reader.collator.user_fn) or len(reader) < 3:
        return False, False

    def read(*indices: int) -> list[torch.Tensor]:
        batch = reader.read_seeded(np.array(indices), 0)
        return [t for t in leaves(batch) if torch.is_tensor(t) and t.shape[:1] == (len(indices),)]

    first, second, *others = reader.probes.tolist()
    pair = read(first, second)
    # Randomness that a seed does not fix, or that is spent unevenly, would look like mixing.
    repeatable = all(map(_close, pair, read(first, second)))
    mixes = pads = False
    for other in others:
        for ours, theirs in zip(pair, read(first, other), strict=False):
            if ours.shape != theirs.shape:
                pads = pads or reader.collator.pad is None
            elif repeatable and not any(_close(a, b) for a in ours for b in theirs):
                mixes = True
    return mixes, pads


def _close(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-6, equal_nan=True)


def share_rows(one: Any, other: Any) -> bool:
    """Tell whether two datasets are, or are overlapping views of, the same object."""
    (base, rows), (other_base, other_rows) = _root(one), _root(other)
    if base is not other_base:
        return False
    return rows is None or other_rows is None or bool(np.intersect1d(rows, other_rows).size)


def _root(data: Any) -> tuple[Any, np.ndarray | None]:
    rows = None
    while True:
        picked = None
        if isinstance(data, TorchDataset):
            data = data.dataset
        elif isinstance(data, HasSource):
            data = data._source
        elif isinstance(data, Transform):
            data = data.children[0]
        elif isinstance(data, View):
            data, picked = data.base, data.indices
        elif is_stock(data, torch.utils.data.Subset):
            data, picked = data.dataset, np.asarray(data.indices)
        elif isinstance(data, RowSource):
            data = data.dataset
        else:
            return data, rows
        if picked is not None:
            rows = picked if rows is None else picked[rows]
