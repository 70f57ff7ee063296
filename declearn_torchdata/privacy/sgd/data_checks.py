"""What about a dataset could make the reported epsilon untrue."""

from collections.abc import Iterator

from ...batching.per_row import PerRowPlan
from ...columns.tree import leaves
from ...dataset import TorchDataset, options_of, persons_of, plan_of
from ...errors import PrivacyError, warn
from .overlap import repeats_rows


def vet_training_data(data: TorchDataset) -> None:
    """Refuse data that breaks the guarantee, and warn of data that may weaken it."""
    folders = plan_of(data).info.sample.folder_classes
    if options_of(data).infers_classes or (folders and folders.how == "inferred"):
        raise PrivacyError(
            'classes="infer" reads the classes from the training data, outside the privacy '
            "budget, and lets one record change the others' labels. List the classes."
        )
    if repeats_rows(data):
        unit = "persons" if persons_of(data) else "samples"
        raise PrivacyError(
            f"One stored row is repeated in several {unit} of the training data, so it could move "
            "a step by several clip norms. Keep one of each, and weigh it with w; or pass person, "
            "so that all copies belong to one person."
        )
    for caveat in _caveats(data):
        warn(caveat)


def _caveats(data: TorchDataset) -> Iterator[str]:
    plan = PerRowPlan.of(plan_of(data))
    if data.seed is not None:
        yield (
            "The training data has a seed. Whoever knows it knows which records each batch holds, "
            "and epsilon does not hold against them. Leave the seed out."
        )
    if (overlap := plan.info.overlap) > 1 and not persons_of(data):
        yield (
            f"Windows overlap, so one reading is in up to {overlap} samples. Epsilon is per "
            f"window: for a reading it is weaker by a factor of {overlap} or more. Pass person, "
            "or use a step of size + horizon for windows that do not overlap."
        )
    if (folders := plan.info.sample.folder_classes) and folders.how == "guessed":
        yield (
            "Class indices come from the folders that this site has, which epsilon treats as "
            "public. Pass classes to image_folder."
        )
    if (plan.info.batched or plan.collator.user_fn) and _is_blank_alone(plan):
        yield (
            "Under privacy, map_batches and collate_fn get one row at a time, and the inputs then "
            "come out as zeros or NaN. Scale by public constants, and not by a batch's statistics."
        )


def _is_blank_alone(plan: PerRowPlan) -> bool:
    inputs = [leaf for group in plan.groups(plan.probes) for leaf in leaves(group.batch[0])]
    return not any(leaf.to_dense().nan_to_num(0, 0, 0).any() for leaf in inputs)
