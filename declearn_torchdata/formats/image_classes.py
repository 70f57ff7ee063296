"""Images labelled by the folder that they are in."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..columns.types import Columns, ObjectColumn
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, option, show, show_some, warn
from ..sources.arrays import ArraySource
from ..sources.base import Source
from ..sources.combine import View, Zip
from ..sources.files import FileSource
from ..sources.info import FieldInfo, LabelNames, SourceInfo
from .images import IMAGE_SUFFIXES, planes_of, upright_image

_CLUTTER = ("thumbs.db", "desktop.ini")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class _Decoded(Source):
    def __init__(self, files: Source, options: dict[str, Any]) -> None:
        self.children = (files,)
        self._options = options

    def __len__(self) -> int:
        return len(self.children[0])

    def _images(self, indices: np.ndarray) -> Iterator[Image.Image]:
        return (upright_image(file, **self._options) for file in self.children[0].rows(indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return [torch.from_numpy(planes_of(image)) for image in self._images(indices)]

    def take(self, indices: np.ndarray) -> Columns:
        """Decode straight into the batch, for as long as the images are of one size."""
        images = self._images(indices)
        first = next(images)
        batch = np.empty((len(indices), len(first.mode), first.height, first.width), np.uint8)
        for row, image in enumerate(itertools.chain([first], images)):
            if image.size != first.size:
                rest = map(planes_of, itertools.chain([image], images))
                return ObjectColumn(map(torch.from_numpy, [*batch[:row], *rest]))
            planes_of(image, batch[row])
        return torch.from_numpy(batch)

    def fingerprint(self) -> Iterator[Any]:
        size, value_range = self._options["size"], self._options["value_range"]
        yield self._options["mode"], size and list(size), value_range and list(value_range)


class ImageFolder(Zip):
    """Samples are `(image, class index)`."""

    def __init__(
        self, files: FileSource, classes: Sequence[Any] | str | None, options: dict[str, Any]
    ) -> None:
        paths = files.names.rows(np.arange(len(files)))
        images = [i for i, path in enumerate(paths) if path.lower().endswith(IMAGE_SUFFIXES)]
        if not images:
            raise DataError(
                f"There is no image among {show_some(paths, 3)}. A table is read from its own "
                "file, outside any archive."
            )
        listed = classes is not None and not (isinstance(classes, str) and classes == "infer")
        declared = Vocabulary(classes, "classes") if listed else None  # type: ignore[arg-type]
        depth = _class_depth([paths[i] for i in images], declared)
        _warn_of_other_files(paths, depth)
        folders = [_class_folder(paths[i], depth) for i in images]
        if declared is None and {folder.lower() for folder in set(folders)} <= _SPLITS:
            raise DataError(
                f"The folders {show_some(sorted(set(folders)))} look like splits, and not like "
                f"classes. Give one of them as the root, or else pass {option('classes', [...])}."
            )
        vocabulary = declared or Vocabulary(sorted(set(folders)), "classes")
        code_of = {folder: _code(folder, vocabulary) for folder in dict.fromkeys(folders)}
        labels = np.array([code_of[folder] for folder in folders], np.int64)
        decoded = _Decoded(View(files, np.array(images)), options)
        codes = ArraySource(labels, "python")
        how: Any = "declared" if listed else "guessed" if classes is None else "inferred"
        self._classes = LabelNames(tuple(map(str, vocabulary.values)), how)
        codes.info = SourceInfo(
            FieldInfo(dtype=torch.int64, shape=(), label_names=(self._classes,))
        )
        super().__init__([decoded, codes])

    def fingerprint(self) -> Iterator[Any]:
        yield "image_folder", list(self._classes.names), self._classes.how


def _class_depth(paths: list[str], declared: Vocabulary | None) -> int:
    """Count the folders that wrap everything, as the top folder of an archive does."""
    depth = 0
    while True:
        split = [path.split("/", depth + 2) for path in paths]
        if any(len(parts) < depth + 3 or parts[depth] != split[0][depth] for parts in split):
            return depth
        if declared and declared.candidates(split[0][depth]):
            return depth
        depth += 1


def _class_folder(path: str, depth: int) -> str:
    parts = path.split("/", depth + 1)
    if len(parts) < depth + 2:
        raise DataError(
            f"{show(path)} is in no class folder. Move it into one, or read images that have no "
            "class with list_files and decode_image."
        )
    return parts[depth]


def _code(folder: str, classes: Vocabulary) -> int:
    found = classes.candidates(folder)
    if len(found) != 1:
        raise DataError(
            f"The folder {show(folder)} is not exactly one of {option('classes', classes.values)}. "
            "Move it out, or declare it at every site."
        )
    return found[0]


def _warn_of_other_files(paths: list[str], depth: int) -> None:
    others = [
        path
        for path in paths
        if path.count("/") > depth and not path.lower().endswith(IMAGE_SUFFIXES + _CLUTTER)
    ]
    if others:
        warn(f"{len(others)} file(s) in class folders are not images: {show_some(others, 3)}.")
