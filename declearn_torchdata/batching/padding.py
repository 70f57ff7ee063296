"""Pad rows of unequal shape into one tensor, with masks if wanted."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..columns.dense import refuse_values
from ..columns.stacking import Stacker
from ..columns.tree import children, is_branch, leaves, map_leaves, rebuild
from ..columns.types import IN_BATCH, Columns, ErrorLocation, ObjectColumn, Ragged
from ..errors import DataError, DataTypeError, OptionError, show, show_some, whole_number
from ..schema.dtypes import cast_floats

Length = int | tuple[int | None, ...]
# What each model input was made from: a field's name, or a tuple of them for a matrix.
InputNames = Sequence[str | tuple[str, ...]]
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclasses.dataclass(frozen=True)
class Pad:
    """A `collate_fn` that pads every axis on which the rows of a batch differ.

    Padding goes after a row's own values, which are cut only if `truncate` asks for it.
    docs/topics/batches.md shows it in use.

    Parameters
    ----------
    value:
        The number that fills the padding. It must fit the dtype of each padded field. A dict gives
        one value per field name or position, where `"y"` and `"w"` mean the labels and the weights,
        and any other field gets 0.
    mask:
        If true, a boolean mask is appended to the inputs for each input that has an axis. It has
        that input's shape, and is true on the real positions. A list of field names or positions
        picks the inputs that get one.
    length:
        A fixed size for the first axis of each input, or a tuple with one size (or None) per axis.
        A dict gives one per field name or position, where `"y"` means the labels. Without a dict,
        labels that run in step with an input follow it, and a matrix of named scalar fields keeps
        its width.
    truncate:
        If true, a row that is longer than `length` is cut. Otherwise it is refused.

    Examples
    --------
    >>> samples = [(torch.tensor([5, 6, 7]), 0), (torch.tensor([8]), 1)]
    >>> data = dt.TorchDataset(samples, dt.Pad(mask=True))
    >>> (tokens, mask), y, w = next(data.generate_batches(2))
    >>> tokens.tolist(), mask.tolist()
    ([[5, 6, 7], [8, 0, 0]], [[True, True, True], [True, False, False]])
    """

    value: float | Mapping[str | int, float] = 0
    mask: bool | Sequence[str | int] = False
    length: Length | Mapping[str | int, Length] | None = None
    truncate: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for value in self.value.values() if isinstance(self.value, Mapping) else [self.value]:
            if not isinstance(value, int | float | np.number):
                raise OptionError(f"Pad's value must be a number, not a {type(value).__name__}.")
        if not isinstance(self.mask, bool | list | tuple):
            raise OptionError("Pad's mask must be True, False, or a list of names or positions.")
        lengths = self.length.values() if isinstance(self.length, Mapping) else [self.length]
        for length in lengths:
            for size in per_axis(length):
                if size is not None:
                    whole_number("Pad's length", size)
        if self.truncate and self.length is None:
            raise OptionError("Pad(truncate=True) needs a length to cut at.")

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, ...]:
        """Collate samples into a tuple with as many entries as each sample has."""
        if not len(samples):
            raise DataError("There are no samples to collate.")
        rows = ObjectColumn(s if isinstance(s, tuple) else (s,) for s in samples)
        parts = Stacker("sequence", "refuse")(rows, IN_BATCH)
        parts = map_leaves(lambda column: cast_floats(column, None), tuple(parts))
        return Padder(self, parts)(parts, IN_BATCH)


def collate_with_padding(samples: Sequence[Any]) -> tuple[Any, ...]:
    """Collate samples, padding each field with zeros to the longest row of the batch.

    This is `Pad()` as a function.

    Parameters
    ----------
    samples:
        A list of tuples. Each entry of a tuple is a tensor, an array, a list of numbers, a scalar
        or None, or a list of those.

    Returns
    -------
    The result is a tuple with the structure of a sample, and a batch axis first in each field.

    Examples
    --------
    >>> x, y = dt.collate_with_padding([(torch.ones(3), 0), (torch.ones(1), 1)])
    >>> x.tolist(), y.tolist()
    ([[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]], [0, 1])
    """
    return Pad()(samples)


class Padder:
    """A `Pad` fitted to one structure of batch: which input gets which length, and a mask."""

    def __init__(
        self, pad: Pad, example: tuple[Columns, ...], names: InputNames = (), label: Any = "y"
    ) -> None:
        self._pad = pad
        self._names = list(names)
        inputs = _inputs(example[0])
        self._count = len(inputs)
        with_axis = [i for i, column in enumerate(inputs) if _row_shapes(column) is not None]
        if isinstance(pad.mask, bool):
            self._masked = with_axis if pad.mask else []
        else:
            self._masked = [self._position(key, with_axis) for key in pad.mask]
        targets = {k: role for k, role in [("y", "y"), ("w", "w"), (label, "y")] if k not in names}
        given = pad.value if isinstance(pad.value, Mapping) else {}
        self._value = 0 if isinstance(pad.value, Mapping) else pad.value
        self._values = {targets.get(k) or self._position(k, with_axis): v for k, v in given.items()}
        self.label_length: Length | None = None
        self.lengths: dict[int, Length] = {}
        if isinstance(pad.length, Mapping):
            for key, length in pad.length.items():
                if targets.get(key) == "y":
                    self.label_length = length
                else:
                    self.lengths[self._position(key, with_axis)] = length
        elif pad.length is not None:
            self.lengths = {i: pad.length for i in with_axis if not is_matrix(names, i)}
            labels = example[1] if len(example) > 1 else None
            if any(_in_step(inputs[i], labels) for i in self.lengths) and not _is_one_hot(labels):
                self.label_length = per_axis(pad.length)[:1]

    def _position(self, key: str | int, with_axis: list[int]) -> int:
        position = self._names.index(key) if key in self._names else key
        if isinstance(position, int) and -self._count <= position < 0:
            position += self._count
        if not isinstance(position, int) or position not in with_axis:
            choices = [*with_axis, *(self._names[i] for i in with_axis if self._names)]
            raise DataError(
                f"Pad was given {show(key)}, which is not an input with an axis. "
                f"Choose among: {show_some(choices) or 'none'}."
            )
        return position

    def __call__(self, parts: tuple[Columns, ...], where: ErrorLocation) -> tuple[Any, ...]:
        x, *rest = parts
        several = isinstance(x, list | tuple) and is_branch(x)
        columns = _inputs(x)
        inputs = []
        for i, column in enumerate(columns):
            field = where.child(0).child(i) if several else where.child(0)
            if self._names:
                field = where.child(self._names[i])
            inputs.append(self._padded(column, self.lengths.get(i), i, field))
        inputs += [_mask(columns[i], inputs[i]) for i in self._masked]
        for i, column in enumerate(rest):
            in_step = i == 0 or _in_step(parts[1], column)  # weights per position follow labels
            length = self.label_length if in_step else None
            rest[i] = self._padded(column, length, "yw"[min(i, 1)], where.child(i + 1))
        return (inputs if several or self._masked else inputs[0], *rest)

    def free_sizes(self, parts: tuple[Columns, ...]) -> list[np.ndarray]:
        """Return each row's sizes on the axes that would be padded to the batch's longest."""
        x, *rest = parts
        fields = [(column, self.lengths.get(i)) for i, column in enumerate(_inputs(x))]
        fields += zip(rest, [self.label_length, None], strict=False)
        return [
            np.delete(
                leaf.shapes,
                [a for a, size in enumerate(per_axis(length)[: leaf.shapes.shape[1]]) if size],
                axis=1,
            )
            for column, length in fields
            for leaf in leaves(column)
            if isinstance(leaf, Ragged)
        ]

    def _padded(
        self, column: Columns, length: Length | None, key: str | int, where: ErrorLocation
    ) -> Any:
        if is_branch(column):
            parts = [
                self._padded(part, length, key, where.child(k)) for k, part in children(column)
            ]
            return parts if type(column) is tuple else rebuild(column, parts)
        if isinstance(column, ObjectColumn):
            refuse_values(column, where)
        if not isinstance(column, Ragged) and length is None:
            return column
        if (shapes := _row_shapes(column)) is None:
            return column
        target = self._target_shape(shapes, length, where)
        value = _fill_value(self._values.get(key, self._value), column.dtype, where)
        if isinstance(column, Ragged):
            return _pad_ragged(column, target, value)
        padded = column.new_full((len(column), *target), value)
        common = (slice(None), *map(slice, np.minimum(shapes[0], target)))
        padded[common] = column[common]
        return padded

    def _target_shape(
        self, shapes: np.ndarray, length: Length | None, where: ErrorLocation
    ) -> list[int]:
        target = shapes.max(axis=0).tolist()
        if len(per_axis(length)) > len(target):
            raise DataError(
                f"Pad's length {length} has more axes than {where.at(0)}, of shape "
                f"{tuple(shapes[0].tolist())}. Pass a dict with one length per input."
            )
        for axis, size in enumerate(per_axis(length)):
            if size is None:
                continue
            if target[axis] > size and not self._pad.truncate:
                raise DataError(
                    f"{where.at(int(shapes[:, axis].argmax()))} has length {target[axis]} on axis "
                    f"{axis}, over Pad's length of {size}. Raise length, or pass truncate=True."
                )
            target[axis] = size
        return target


def is_matrix(names: InputNames, position: int) -> bool:
    return position < len(names) and isinstance(names[position], tuple)


def per_axis(length: Any) -> tuple[Any, ...]:
    return tuple(length) if isinstance(length, tuple | list) else (length,)


def _inputs(x: Columns) -> list[Columns]:
    return list(x) if isinstance(x, list | tuple) and is_branch(x) else [x]


def _row_shapes(column: Columns) -> np.ndarray | None:
    """Return each row's shape, or None for a column without an axis."""
    if isinstance(column, Ragged):
        return column.shapes
    if isinstance(column, torch.Tensor) and column.ndim > 1:
        return np.broadcast_to(column.shape[1:], (len(column), column.ndim - 1))
    return None


def _in_step(one: Columns, other: Columns) -> bool:
    first, second = _row_shapes(one), _row_shapes(other)
    return first is not None and second is not None and np.array_equal(first[:, 0], second[:, 0])


def _is_one_hot(labels: Any) -> bool:
    """Such labels are as wide as an input is long by chance alone."""
    if not (torch.is_tensor(labels) and labels.ndim == 2 and labels.shape[1] > 1):
        return False
    return bool((labels.double().abs().sum(dim=1) - 1).abs().max() < 1e-3)


def _fill_value(value: float, dtype: torch.dtype, where: ErrorLocation) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float(value)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= value <= high and value == int(value)):
        raise DataTypeError(
            f"Pad's value {value} does not fit {where.field}, whose dtype is {dtype}. "
            "Choose another value, or cast that field."
        )
    return int(value)


@functools.lru_cache(maxsize=16)
def _prefix_masks(size: int, head: bool = True) -> np.ndarray:
    """Return a view in which row `k` has `head` in `size - k` places, then its opposite."""
    return np.lib.stride_tricks.sliding_window_view(np.repeat([head, not head], size), size)


def _real_positions(shapes: np.ndarray, target: Sequence[int]) -> np.ndarray:
    mask = None
    for axis, size in enumerate(target):
        along = _prefix_masks(size)[np.maximum(size - shapes[:, axis], 0)]
        if mask is None:
            mask = along
        else:
            mask = mask[..., None] & along.reshape(len(shapes), *[1] * axis, size)
    assert mask is not None
    return mask


def _mask(column: Columns, padded: torch.Tensor) -> torch.Tensor:
    shapes = _row_shapes(column)
    assert shapes is not None
    return torch.from_numpy(_real_positions(shapes, padded.shape[1:])).to(padded.device)


def _pad_ragged(column: Ragged, target: list[int], value: float) -> torch.Tensor:
    count, device, width = len(column), column.values.device, math.prod(target)
    inner_axes_fit = len(target) == 1 or (column.shapes[:, 1:] == target[1:]).all()
    if inner_axes_fit and width:
        # Each row is the head of a window of the store: gather windows, and blank their tails.
        if column.starts.max() + width > len(column.values):
            column = column.compact()
            column = dataclasses.replace(
                column, values=torch.cat([column.values, column.values.new_zeros(width)])
            )
        starts = torch.from_numpy(column.starts).to(device)
        padded = column.values.unfold(0, width, 1).index_select(0, starts)
        sizes = column.shapes[:, 0] * math.prod(target[1:])
        padding = _prefix_masks(width, False)[np.maximum(width - sizes, 0)]
        return _blank(padded, padding, value).view(count, *target)
    full = np.maximum(column.shapes.max(axis=0), target).tolist()
    padded = column.values.new_full((count, *full), value)
    real = torch.from_numpy(_real_positions(column.shapes, full)).to(device)
    carrier = _SIGNED.get(padded.dtype)  # torch cannot assign to wide unsigned integers
    if carrier is None:
        padded[real] = column.compact().values
    else:
        padded.view(carrier)[real] = column.compact().values.view(carrier)
    return padded[(slice(None), *map(slice, target))].contiguous()


def _blank(tensor: torch.Tensor, where: np.ndarray, value: float) -> torch.Tensor:
    if tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16:
        array = tensor.numpy()
        np.copyto(array, array.dtype.type(value), where=where)  # fills whole runs at a time
        return tensor
    return tensor.masked_fill(torch.from_numpy(where).to(tensor.device), value)
