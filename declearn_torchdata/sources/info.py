"""What a source declares of its samples, and how a step derives its own declaration."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ..columns.tree import children, is_branch
from ..columns.types import Columns, Path

Marks = tuple[str, str | None]  # the decimal and the thousands mark
PLAIN_MARKS: Marks = (".", None)
MIXED_MARKS: Marks = ("", None)


class LabelNames(NamedTuple):
    """The names behind integer labels: stored with a table, or an image folder's classes."""

    names: tuple[str, ...]
    how: Literal["stored", "declared", "inferred", "guessed"]
    certain: bool = True  # no step could have changed the labels since they were numbered


@dataclasses.dataclass(frozen=True)
class FieldInfo:
    """A sample, or a field of one. None stands for what only reading can tell."""

    container: type | None = None  # dict, tuple or list
    parts: Mapping[Hashable, "FieldInfo"] = dataclasses.field(default_factory=dict)
    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    untyped: bool = False  # Python's numbers, whose dtype is yet to be chosen
    label_names: tuple[LabelNames, ...] = ()
    tabular: bool = False  # from a table, so its features are finite and float32 by default
    is_index: bool = False  # a DataFrame's saved index
    marks: Marks = PLAIN_MARKS  # of the numbers that a file left as text
    words_lost: bool = False  # a file's words, such as "none", were read as missing values

    @classmethod
    def holding(cls, container: type, parts: Mapping[Hashable, "FieldInfo"]) -> "FieldInfo":
        return cls(container, parts, tabular=any(part.tabular for part in parts.values()))

    @classmethod
    def of_tensors(cls, columns: Columns) -> "FieldInfo":
        if not is_branch(columns):
            return cls(dtype=columns.dtype, shape=tuple(columns.shape[1:]))
        container = next(kind for kind in (dict, tuple, list) if isinstance(columns, kind))
        return cls.holding(container, {key: cls.of_tensors(c) for key, c in children(columns)})

    @classmethod
    def made_from(cls, samples: Sequence["FieldInfo"]) -> "FieldInfo":
        """Declare what unknown code makes of samples: no structure, dtype or shape.

        Where each name came from is remembered, so that a field that keeps its name keeps its
        default dtype. Label names are kept only as a doubt.
        """
        named: dict[Hashable, FieldInfo] = {}
        unnamed: tuple[LabelNames, ...] = ()
        for sample in samples:
            for path, field in sample.fields():
                doubts = tuple(names._replace(certain=False) for names in field.label_names)
                unnamed += tuple(d for d in doubts if d.how != "stored" and d not in unnamed)
                own = {path[-1]: field} if path and isinstance(path[-1], str) else field.parts
                for key, part in own.items():
                    seen = named.get(key, part)
                    doubts = tuple(names._replace(certain=False) for names in part.label_names)
                    earlier = seen.label_names if key in named else ()
                    named[key] = cls(
                        label_names=tuple(dict.fromkeys(earlier + doubts)),
                        tabular=seen.tabular,
                        is_index=seen.is_index,
                        marks=part.marks if part.marks == seen.marks else MIXED_MARKS,
                        words_lost=seen.words_lost or part.words_lost,
                    )
        return cls(None, named, label_names=unnamed, tabular=any(s.tabular for s in samples))

    def at(self, path: Path) -> "FieldInfo":
        if not path:
            return self
        if self.container is not None and path[0] in self.parts:
            return self.parts[path[0]].at(path[1:])
        known = self.parts.get(path[-1], FieldInfo(tabular=self.tabular))
        return dataclasses.replace(known, label_names=known.label_names or self.label_names)

    def fields(self, path: Path = ()) -> Iterator[tuple[Path, "FieldInfo"]]:
        if self.container is None:
            yield path, self
            return
        for key, part in self.parts.items():
            yield from part.fields((*path, key))

    def map(
        self, change: Callable[[Path, "FieldInfo"], "FieldInfo"], path: Path = ()
    ) -> "FieldInfo":
        if self.container is None:
            return change(path, self)
        parts = {key: part.map(change, (*path, key)) for key, part in self.parts.items()}
        return FieldInfo.holding(self.container, parts)

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether every field is numbers of one shape."""
        return all(f.shape is not None and None not in f.shape for _, f in self.fields())

    @property
    def folder_classes(self) -> LabelNames | None:
        found = (names for _, field in self.fields() for names in field.label_names)
        return next((names for names in found if names.how != "stored"), None)


@dataclasses.dataclass(frozen=True)
class SourceInfo:
    sample: FieldInfo = dataclasses.field(default_factory=FieldInfo)
    columnar: bool = False  # a table or a cache, whose rows are there to stay
    mapped: bool = False  # read from a file that may be larger than memory
    runs_user_code: bool = False
    batched: bool = False  # runs the user's code on a whole batch at once
    lists_vary: bool = False  # samples hold lists of items, and not of inputs
    windowed: bool = False
    overlap: int = 1  # the most samples that windows put one reading in
    depth: int = 0  # how many steps lie below

    @classmethod
    def over(cls, below: Sequence["SourceInfo"], sample: FieldInfo, **own: Any) -> "SourceInfo":
        """Declare a step's samples. What holds for any source below it holds for the step."""
        traits = ("mapped", "runs_user_code", "batched", "lists_vary", "windowed")
        inherited: dict[str, Any] = {
            name: any(getattr(info, name) for info in below) for name in traits
        }
        step = cls(
            sample,
            columnar=bool(below) and all(info.columnar for info in below),
            overlap=max((info.overlap for info in below), default=1),
            depth=max((info.depth + 1 for info in below), default=0),
        )
        return dataclasses.replace(step, **inherited | own)

    @functools.cached_property
    def dense(self) -> bool:
        """Whether `take` gives nothing but tensors."""
        return self.sample.is_fixed and not any(field.untyped for _, field in self.sample.fields())
