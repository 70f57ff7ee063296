"""Any map-style dataset, read row by row; and streams, which only `cache` can read."""

import dataclasses
import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image

from ..columns.stacking import MAX_DEPTH
from ..errors import DataError, DataTypeError
from .arrays import raw_bits
from .base import Source
from .files import File
from .sharing import Shared, file_fingerprint
from .texts import TEXT_KINDS


class RowSource(Source):
    """Calls the dataset's own `__getitems__`, or else its `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.batched = _fetches_batches(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def runs_user_code(self) -> bool:
        return type(self.dataset) not in (list, tuple, range, np.ndarray)

    def rows(self, indices: np.ndarray) -> list[Any]:
        wanted = indices.tolist()
        if self.batched:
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

    def stamp(self) -> Iterator[Any]:
        yield len(self)
        if not self.runs_user_code:
            yield from map(_stamp_of, self.dataset)


def _fetches_batches(dataset: Any) -> bool:
    """Tell whether `__getitems__` exists, and no subclass has overridden `__getitem__` since."""
    for owner in (dataset, *type(dataset).__mro__):
        names = getattr(owner, "__dict__", {})
        if "__getitems__" in names:
            return callable(dataset.__getitems__)
        if "__getitem__" in names:
            break
    return False


def _stamp_of(value: Any, depth: int = 0) -> Any:
    """Identify values, and the files that they name."""
    if isinstance(value, str | os.PathLike):
        return str(value), os.path.isfile(value) and file_fingerprint(value)
    if isinstance(value, dict):
        value = list(value.items())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple) and depth < 2 * MAX_DEPTH:  # a dict takes two levels
        return [_stamp_of(entry, depth + 1) for entry in value]
    if isinstance(value, torch.Tensor):
        value = raw_bits(value)[0]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OMm":
        return Shared(np.asarray(value)).stamp()
    if isinstance(value, File):
        return value._stamp()
    if isinstance(value, Image.Image):
        return _stamp_of(np.asarray(value))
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
