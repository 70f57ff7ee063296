"""Any map-style dataset, read row by row; and streams, which only `cache` can read."""

import dataclasses
import hashlib
import numbers
import os
import pickle
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NoReturn

import numpy as np
import torch

from ..columns.masked import holds_masked
from ..columns.stacking import MAX_DEPTH
from ..columns.types import loaded_class
from ..errors import DataError, DataTypeError
from .arrays import raw_bits
from .base import Lineage, Source
from .files import File
from .info import FieldInfo, SourceInfo
from .sharing import Shared, file_fingerprint
from .texts import TEXT_KINDS

_SCALARS = (str, bytes, numbers.Number, np.generic, type(None))


class RowSource(Source):
    """Calls the dataset's own `__getitems__`, or else its `__getitem__`."""

    def __init__(self, dataset: Any, sample: FieldInfo | None = None) -> None:
        self.dataset = dataset
        self.info = SourceInfo(
            sample or FieldInfo(),
            runs_user_code=type(dataset) not in (list, tuple, range, np.ndarray),
            batched=_fetches_batches(dataset),
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, indices: np.ndarray) -> list[Any]:
        wanted = indices.tolist()
        if self.info.batched:
            samples = self.dataset.__getitems__(wanted)
            if isinstance(samples, dict) or len(samples) != len(wanted):
                raise DataError(
                    f"__getitems__ was asked for {len(wanted)} samples and returned a "
                    f"{type(samples).__name__} of {len(samples)}. Return one sample per index."
                )
            return list(samples)
        samples, dataset = [], self.dataset
        try:
            for index in wanted:
                samples.append(dataset[index])
        except Exception as error:
            error.add_note(f"Raised while reading sample {wanted[len(samples)]} of the dataset.")
            raise
        return samples

    def lineage(self, indices: np.ndarray) -> Lineage:
        if isinstance(subset := self.dataset, torch.utils.data.Subset):
            picked = np.asarray(subset.indices)[indices]  # which may count from the end
            if picked.dtype.kind in "iu" and isinstance(subset.dataset, Sized):
                yield from RowSource(subset.dataset).lineage(picked % len(subset.dataset))
                return
        items: Any = self.dataset if type(self.dataset) in (list, tuple) else [None]
        if all(isinstance(item, str | os.PathLike) for item in items) and os.path.exists(items[0]):
            yield "files", np.array([hash(os.path.abspath(items[i])) for i in indices.tolist()])
        elif any(isinstance(item, _SCALARS) for item in items):  # equal ones share an object
            yield id(self.dataset), indices
        else:
            yield "objects", np.array([id(items[index]) for index in indices.tolist()])

    def fingerprint(self) -> Iterator[Any]:
        yield len(self)
        if not self.info.runs_user_code:
            yield from map(_fingerprint_of, self.dataset)
        elif isinstance(self.dataset, torch.utils.data.Subset):
            yield _fingerprint_of(list(self.dataset.indices))
        elif isinstance(own := getattr(self.dataset, "_fingerprint", None), str):
            yield own  # Hugging Face's, which follows each selection and transform


def _fetches_batches(dataset: Any) -> bool:
    """Tell whether `__getitems__` exists, and no subclass has overridden `__getitem__` since."""
    for owner in (dataset, *type(dataset).__mro__):
        names = getattr(owner, "__dict__", {})
        if "__getitems__" in names:
            return callable(dataset.__getitems__)
        if "__getitem__" in names:
            break
    return False


def _fingerprint_of(value: Any, depth: int = 0) -> Any:
    """Identify values, and the files that they name."""
    if isinstance(value, str | os.PathLike):
        return str(value), os.path.isfile(value) and file_fingerprint(value)
    if isinstance(value, np.ma.MaskedArray) and holds_masked(value):
        value = [value.data, value.mask]
    if isinstance(value, dict):
        value = list(value.items())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple) and depth < 2 * MAX_DEPTH:  # a dict takes two levels
        return [_fingerprint_of(entry, depth + 1) for entry in value]
    if isinstance(value, torch.Tensor):
        value = raw_bits(value)[0]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OMm":
        return Shared(np.asarray(value)).fingerprint()
    if isinstance(value, File):
        return value._fingerprint()
    if isinstance(value, loaded_class("PIL.Image", "Image")):
        return _fingerprint_of(np.asarray(value))
    if isinstance(value, (int, float, type(None), *(holder for holder, _ in TEXT_KINDS.values()))):
        return value
    try:
        return hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
    except Exception:  # such as an open file, whose changes `version` must tell
        return None


class StreamSource(Source):
    """An iterable with no random access."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self.stream = stream

    def refuse(self) -> NoReturn:
        raise DataTypeError(
            f"A {type(self.stream).__name__} is a stream: it has no length (__len__) or no random "
            "access, which sampling needs. Materialise it once with Pipe(stream).cache()."
        )

    def __len__(self) -> int:
        self.refuse()

    def rows(self, indices: np.ndarray) -> list[Any]:
        self.refuse()
