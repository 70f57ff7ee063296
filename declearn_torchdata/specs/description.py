"""What specs hold, and the checks that make them safe to use and to send, without declearn."""

import dataclasses
import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import storage
from ..columns.types import loaded_class
from ..errors import DataError, printable, show_some

MAX_AXES = 32
MAX_NAMES = 200_000
MAX_NAME_LENGTH = 1000


@dataclasses.dataclass
class Description:
    """declearn's four fields, and those that a server gets only by asking for details.

    With several inputs, `features_shape` is None, and `input_shapes` and `input_types` have one
    entry for each.
    """

    n_samples: int
    features_shape: Any = None
    classes: Any = None
    data_type: str | None = None
    feature_names: list[str] | None = None
    class_names: list[str] | None = None
    input_shapes: list[tuple[int | None, ...]] | None = None
    input_types: list[str | None] | None = None
    target_name: str | None = None
    target_kind: str | None = None  # "classes", "quantity", "time to event" or "count", for each
    schema_fingerprint: str | None = None


FIELDS = [field.name for field in dataclasses.fields(Description)]
SCHEMA_FIELDS = ["target_name", "target_kind", "schema_fingerprint"]  # not in specs version 1
NO_SCHEMA = "none"


def as_dict(specs: Any) -> dict[str, Any]:
    if isinstance(specs, (Description, loaded_class("declearn.dataset", "DataSpecs"))):
        return {name: getattr(specs, name, None) for name in FIELDS}
    if not isinstance(specs, Mapping):
        raise DataError(f"Specs must be a dict or a DataSpecs, not a {type(specs).__name__}.")
    if unknown := [key for key in specs if key not in FIELDS]:
        raise DataError(
            f"Specs have no field {show_some(unknown)}. They have: {', '.join(FIELDS)}."
        )
    return dict(specs)


def description_of(specs: Any) -> Description:
    """Return specs in plain Python types, refusing any field of the wrong type or size."""
    fields = as_dict(specs)
    readers = {
        "n_samples": _count,
        "features_shape": _shape,
        "classes": lambda values: set(_list(values, _label, MAX_NAMES, ordered=False)),
        "data_type": _dtype_name,
        "feature_names": lambda values: _list(values, _text, MAX_NAMES),
        "class_names": lambda values: _list(values, _text, MAX_NAMES),
        "input_shapes": lambda values: _list(values, _shape, MAX_NAMES),
        "input_types": lambda values: _list(values, lambda v: v and _dtype_name(v), MAX_NAMES),
        **dict.fromkeys(SCHEMA_FIELDS, _text),
    }
    values: dict[str, Any] = {}
    for name, read in readers.items():
        value = fields.get(name)
        try:
            values[name] = None if value is None and name != "n_samples" else read(value)
        except ValueError as error:
            raise DataError(f"The specs' {name} is invalid: {error}.") from None
    return Description(**values)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _count(value: Any) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"expected a whole number, not a {type(value).__name__}")
    if not 0 <= int(value) < 2**63:
        raise ValueError("expected a number from 0 to 2**63")
    return int(value)


def _list(values: Any, read: Any, most: int, *, ordered: bool = True) -> list[Any]:
    values = _plain(values)
    if not isinstance(values, list | tuple | range) and (
        ordered or not isinstance(values, set | frozenset)
    ):
        raise ValueError(f"expected a list, not a {type(values).__name__}")
    if len(values) > most:
        raise ValueError(f"it has {len(values)} entries, over the limit of {most}")
    return list(map(read, values))


def _shape(value: Any) -> tuple[int | None, ...]:
    return tuple(_list(value, lambda size: None if size is None else _count(size), MAX_AXES))


def _text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"expected texts of at most {MAX_NAME_LENGTH} characters")
    return str(value)


def _label(value: Any) -> Any:
    value = _plain(value)
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return value if is_number else _text(value)


def _dtype_name(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, np.dtype) or type(value).__module__ == "torch":
        value = str(value)
    name = _text(value).removeprefix("torch.")
    return np.dtype(name).name if name in np.sctypeDict else name


def to_json(specs: Description) -> str:
    fields = as_dict(specs)
    if specs.classes is not None:
        fields["classes"] = sorted_labels(specs.classes)
    return json.dumps(storage.header("specs") | fields, indent=1)


def sorted_labels(labels: Any) -> list[Any]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def summary(specs: Description) -> dict[str, str]:
    """Return the specs as short, printable text."""
    shapes = [specs.features_shape] if specs.features_shape is not None else specs.input_shapes
    types = [specs.data_type] if specs.data_type else specs.input_types
    classes = specs.class_names or (specs.classes and sorted_labels(specs.classes))
    cells = {
        "n_samples": [specs.n_samples],
        "features_shape": shapes,
        "data_type": types,
        "classes": classes,
        "feature_names": specs.feature_names,
    }
    return {
        field: printable(", ".join(map(str, list(values)[:200]))) if values else "unknown"
        for field, values in cells.items()
    }
