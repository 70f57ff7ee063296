"""Work out a dataset's specs from a few of its rows."""

from typing import Any

import numpy as np
import torch

from ..batching.padding import is_matrix, per_axis
from ..batching.plan import BatchPlan
from ..columns.tree import leaves
from ..columns.types import ObjectColumn, Ragged
from ..errors import DataError
from ..schema.declaration import fingerprint_of, rules_of
from ..schema.encode import fields_of
from .description import MAX_NAME_LENGTH, NO_SCHEMA, Description, as_dict, description_of

Shape = tuple[int | None, ...]

_KINDS = {"classes": "classes", "time": "time to event", "count": "count"}


def own_specs(dataset: Any, n_samples: int) -> dict[str, Any]:
    """Return the fields that a dataset's own `get_data_specs` states."""
    stated = dataset.get_data_specs() if hasattr(dataset, "get_data_specs") else None
    if stated is None:
        return {}
    fields = {name: value for name, value in as_dict(stated).items() if value is not None}
    count = description_of({"n_samples": n_samples} | fields).n_samples
    if count != n_samples:
        raise DataError(
            f"The dataset's get_data_specs gives n_samples={count}, but its length is {n_samples}. "
            "Privacy accounting relies on that count: correct it, or leave it out."
        )
    return fields


def describe(plan: BatchPlan) -> Description:
    inputs = _collated_inputs(plan) if plan.collator.user_fn else _stacked_inputs(plan)
    specs = Description(len(plan))
    if inputs:
        specs.input_shapes = [shape for shape, _ in inputs]
        specs.input_types = [dtype for _, dtype in inputs]
        specs.features_shape = inputs[0][0] if len(inputs) == 1 else None
        specs.data_type = inputs[0][1] if len(set(specs.input_types)) == 1 else None
    features, folders = fields_of(plan.schema.x), plan.info.sample.folder_classes
    specs.feature_names = [name for field in features for name in field.feature_names] or None
    if (label := plan.schema.label) is not None:
        specs.classes, specs.class_names = set(label.labels), list(label.class_names) or None
    elif folders is not None and folders.how != "guessed" and plan.class_names:
        specs.classes, specs.class_names = set(range(len(folders.names))), plan.class_names
    if features:
        declared = plan.schema.declared
        specs.schema_fingerprint = fingerprint_of(declared) if declared else NO_SCHEMA
    if features and (targets := fields_of(plan.schema.y)):
        specs.target_name = ", ".join(str(y.name).strip() for y in targets)[:MAX_NAME_LENGTH]
    if specs.classes is not None:
        specs.target_kind = "classes"
    elif plan.schema.declared is not None:
        kinds = (
            _KINDS.get(r.kind, "quantity") for r in rules_of(plan.schema.declared, "y").values()
        )
        specs.target_kind = ", ".join(kinds)[:MAX_NAME_LENGTH] or None
    elif features and _has_real_labels(plan):
        specs.target_kind = "quantity"
    return specs


def _has_real_labels(plan: BatchPlan) -> bool:
    """Integers with no classes could be either. Only a declared dtype is looked at."""
    path = plan.encoder.label_path
    dtype = plan.source.info.sample.at(path).dtype
    return plan.schema.y is not None and dtype is not None and dtype.is_floating_point


def _stacked_inputs(plan: BatchPlan) -> list[tuple[Shape, str | None]]:
    collator = plan.collator
    lengths = collator.padder.lengths if collator.padder else {}
    # Rows that are made on demand may differ anywhere, so a few alike prove nothing.
    on_demand = not plan.encoded_ahead and not plan.source.info.dense
    unseen_rows_may_vary = collator.pad is not None and on_demand
    inputs = []
    for position, column in enumerate(leaves(plan.encoded(plan.probes)[0])):
        if isinstance(column, ObjectColumn):
            return []
        shape: list[int | None]
        if isinstance(column, Ragged):
            sizes = zip(column.shapes[0].tolist(), column.varying, strict=True)
            shape = [None if varies else size for size, varies in sizes]
        else:
            shape = list(column.shape[1:])
            if shape and unseen_rows_may_vary and not is_matrix(collator.input_names, position):
                shape[0] = None
        for axis, size in enumerate(per_axis(lengths.get(position))[: len(shape)]):
            shape[axis] = size or shape[axis]
        inputs.append((tuple(shape), _numpy_name(column.dtype)))
    return inputs


def _collated_inputs(plan: BatchPlan) -> list[tuple[Shape, str | None]]:
    """Only the user's collate_fn knows its output: see what it makes of single rows."""
    rows = [list(leaves(plan.probe(i)[0])) for i in plan.probes]
    inputs = []
    for versions in zip(*rows, strict=False):
        if not all(
            isinstance(v, torch.Tensor | np.ndarray) and v.shape[:1] == (1,) for v in versions
        ):
            return []
        sizes = zip(*(version.shape[1:] for version in versions), strict=False)
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
        inputs.append((shape, _numpy_name(versions[0].dtype)))
    return inputs


def _numpy_name(dtype: Any) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return name if name in np.sctypeDict else None
