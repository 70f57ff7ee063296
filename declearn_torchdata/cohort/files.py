"""A field whose column holds the path of an image or a volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..schema.rules import Rule
from ..sources.base import Source


class _Files(Source):
    def __init__(self, paths: Sequence[str | None], rule: Rule) -> None:
        self._paths, self._rule = paths, rule

    def __len__(self) -> int:
        return len(self._paths)

    def rows(self, indices: np.ndarray) -> list[Any]:
        from ..formats.images import decode_image

        size: Any = self._rule.size
        return [decode_image(self._paths[row], self._rule.mode, size) / 255 for row in indices]


def file_column(paths: Sequence[str | None], rule: Rule) -> Source:
    return _Files(paths, rule)
