"""Remake the stored parts of a source, where a row could depend on another or change its place."""

from typing import Any

import numpy as np

from ...cache.building import cache_in_memory
from ...cache.cached import Cached
from ...columns.tree import snapshot
from ...errors import PrivacyError, warn
from ...sampling.secret_rng import secret_globals
from ...sources.base import Source, over
from ...sources.info import SourceInfo
from ...sources.rows import RowSource


def refilled(source: Source, *, fix_order: bool) -> Source:
    """Return the source itself if nothing needs remaking.

    A cache that batch code filled is filled again, row by row. With `fix_order`, lists are copied,
    so that shuffling one in place cannot hand a person's rows to others.
    """
    if isinstance(source, Cached):
        return _refilled_cache(source) if source.filled_in_batches else source
    if fix_order and isinstance(source, RowSource) and type(source.dataset) is list:
        return RowSource(tuple(source.dataset))
    parts = [refilled(child, fix_order=fix_order) for child in source.children]
    same = all(new is old for new, old in zip(parts, source.children, strict=True))
    return source if same else over(source, parts)


def _refilled_cache(cache: Cached) -> Source:
    if cache.made_from is None:
        raise PrivacyError(
            "This cache was filled by a map_batches step, through which one record may have "
            "changed others. Put the step after cache(), or use map."
        )
    source = refilled(cache.made_from, fix_order=False)
    if cache.info.mapped:
        warn(
            "A cache on disk was filled by batch code, so private training reads its source row by "
            "row instead. For speed, put map_batches after cache(), or use map."
        )
        return source
    with secret_globals():
        return cache_in_memory(_RowByRow(source))


class _RowByRow(Source):
    def __init__(self, source: Source) -> None:
        self.children = (source,)
        self.info = SourceInfo.over([source.info], source.info.sample, batched=False)

    def __len__(self) -> int:
        return len(self.children[0])

    def rows(self, indices: np.ndarray) -> list[Any]:
        return [snapshot(self.children[0].rows(index)[0]) for index in indices[:, None]]
