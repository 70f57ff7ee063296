"""What about a dataset could make the reported epsilon untrue."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..collate.columns import Ragged, leaves
from ..collate.padding import per_axis
from ..dataset import TorchDataset
from ..errors import PrivacyError, warn
from ..pipes.mapping import MapBatches
from ..sampling.global_rng import seeded_globals
from ..serving.reader import Reader
from ..sources.base import walk
from .overlap import most_copies

_FEWEST_TURNS = 3


def vet_training_data(data: TorchDataset) -> None:
    """Refuse data that breaks the guarantee, and warn of data that may weaken it."""
    reader = data._reader
    folders = reader.folder_classes
    if data._selection.infers_classes or (folders and folders.how == "inferred"):
        raise PrivacyError(
            'classes="infer" reads the classes from the training data, outside the privacy '
            "budget, and lets one record change the others' labels. List the classes."
        )
    effects = _batch_code_effects(reader)
    if effects.mixes:
        raise PrivacyError(
            "A map_batches step or the collate_fn lets one record affect several rows of a batch, "
            "so clipping would not bound its influence. Make one row of each, on its own."
        )
    for caveat in _caveats(data, reader, effects):
        warn(caveat)


def _caveats(data: TorchDataset, reader: Reader, effects: "_Effects") -> Iterator[str]:
    if data.seed is not None:
        yield (
            "The training data has a seed. Whoever knows it knows which records each batch holds, "
            "and epsilon does not hold against them. Leave the seed out."
        )
    if effects.unknown:
        yield (
            "A map_batches step or the collate_fn is random in a way that "
            "could not be checked. Epsilon holds only if it treats each row on its own."
        )
    if (copies := most_copies(data)) > 1:
        yield f"One record is in the training data {copies} times, and epsilon is per row."
    if effects.pads or _pads_to_longest(reader):
        yield (
            "Padding to the longest row of a batch lets one record change the others' gradients, "
            "unless the model and the loss both mask the padding. Pad to a fixed length with "
            "Pad(length=..., truncate=True)."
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


class _Effects(NamedTuple):
    """What the user's batch-level code does to a row, depending on the rows beside it."""

    mixes: bool = False
    pads: bool = False
    unknown: bool = False


def _batch_code_effects(reader: Reader) -> _Effects:
    """Swap each of a few rows out of a batch, and see whether more than that one row changes."""
    batched = any(isinstance(part, MapBatches) for part in walk(reader.source))
    if not (batched or reader.collator.user_fn) or len(reader) < 3:
        return _Effects()
    probes, substitute = reader.probes[:-1], reader.probes[-1]
    if not all(map(_close, _read(reader, probes, 0)[0], _read(reader, probes, 0)[0])):
        return _Effects(unknown=True)
    unknown = False
    for turn in range(max(len(probes), _FEWEST_TURNS)):
        # The swapped row goes last, so that the others get the same random transforms.
        rows = np.roll(probes, turn)
        ours, our_draws = _read(reader, rows, turn)
        theirs, their_draws = _read(reader, np.append(rows[:-1], substitute), turn)
        if any(_rows_changed(*pair, len(rows)) > 1 for pair in zip(ours, theirs, strict=False)):
            if our_draws == their_draws:
                return _Effects(mixes=True)
            unknown = True  # the two rows left different random numbers for a later step
    alone = (reader.read_seeded(np.array([index]), 0) for index in reader.probes)
    shapes = {tuple(getattr(leaf, "shape", None) for leaf in leaves(batch)) for batch in alone}
    return _Effects(pads=len(shapes) > 1 and reader.collator.user_fn is not None, unknown=unknown)


def _read(reader: Reader, rows: np.ndarray, seed: int) -> tuple[list[torch.Tensor], object]:
    """Return a batch's tensors, and a mark of how many random numbers it took."""
    with seeded_globals(seed):
        tensors = [leaf for leaf in leaves(reader.read(rows)) if torch.is_tensor(leaf)]
        return tensors, (torch.rand((), device="cpu").item(), np.random.rand(), random.random())


def _rows_changed(ours: torch.Tensor, theirs: torch.Tensor, count: int) -> int:
    if ours.shape != theirs.shape or not ours.ndim or len(ours) % count:
        return 0
    # Rows may have been sorted, so look for each anywhere in the other batch.
    return sum(not any(_close(a, b) for b in theirs) for a in ours)


def _close(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-6, equal_nan=True)
