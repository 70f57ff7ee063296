"""What about a dataset could make the reported epsilon untrue."""

from collections.abc import Iterator

from ..batching.padding import per_axis
from ..batching.plan import BatchPlan
from ..columns.tree import leaves
from ..columns.types import Ragged
from ..dataset import TorchDataset, options_of, plan_of
from ..errors import PrivacyError, warn
from .batch_code import Effects, batch_code_effects
from .overlap import most_copies


def vet_training_data(data: TorchDataset) -> None:
    """Refuse data that breaks the guarantee, and warn of data that may weaken it."""
    plan = plan_of(data)
    folders = plan.info.sample.folder_classes
    if options_of(data).infers_classes or (folders and folders.how == "inferred"):
        raise PrivacyError(
            'classes="infer" reads the classes from the training data, outside the privacy '
            "budget, and lets one record change the others' labels. List the classes."
        )
    effects = batch_code_effects(plan)
    if effects.mixes:
        raise PrivacyError(
            "A map_batches step or the collate_fn lets one record affect several rows of a batch, "
            "so clipping would not bound its influence. Make one row of each, on its own."
        )
    for caveat in _caveats(data, plan, effects):
        warn(caveat)


def _caveats(data: TorchDataset, plan: BatchPlan, effects: Effects) -> Iterator[str]:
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
    if effects.pads or _pads_to_longest(plan):
        yield (
            "Padding to the longest row of a batch lets one record change the others' gradients, "
            "unless the model and the loss both mask the padding. Pad to a fixed length with "
            "Pad(length=..., truncate=True)."
        )
    if (overlap := plan.info.overlap) > 1:
        yield (
            f"Windows overlap, so one reading is in up to {overlap} samples. Epsilon is per "
            f"window: for a reading it is weaker by a factor of {overlap} or more. Use a "
            "step of size + horizon for windows that do not overlap."
        )
    if (folders := plan.info.sample.folder_classes) and folders.how == "guessed":
        yield (
            "Class indices come from the folders that this site has, which epsilon treats as "
            "public. Pass classes to image_folder."
        )


def _pads_to_longest(plan: BatchPlan) -> bool:
    collator = plan.collator
    if collator.pad is None or plan.source.info.dense:
        return False
    if collator.padder is None:
        return True
    x, *targets = plan.encoded(plan.probes)
    fixed = [collator.padder.lengths.get(position) for position, _ in enumerate(leaves(x))]
    fixed += [collator.padder.label_length for _ in leaves(targets)]
    for column, length in zip(leaves([x, targets]), fixed, strict=True):
        sizes = dict(enumerate(per_axis(length)))
        varying = column.varying if isinstance(column, Ragged) else ()
        if any(varies and sizes.get(axis) is None for axis, varies in enumerate(varying)):
            return True
    return False
