"""Read every sample once, in bounded memory, with a progress bar."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tqdm

from ..columns.tree import snapshot
from ..columns.types import ErrorLocation
from ..errors import DataError
from ..sources.base import Source, name_row
from ..sources.rows import StreamSource
from .cached import Cached
from .layout import build_columns
from .writers import FieldWriter, Layout, Store

_CHUNK_BYTES = 2**24
_MAX_CHUNK_ROWS = 1024


def cache_in_memory(source: Source) -> Source:
    layout, _ = write_samples(source, Store(None))
    return Cached.of(source, build_columns(layout, np.asarray))


def write_samples(source: Source, store: Store) -> tuple[Layout, int]:
    """Return the layout of what was written, and the number of samples."""
    read, total = _chunk_reader(source)
    writer, size = FieldWriter(store, lists_vary=source.info.lists_vary), 1
    with tqdm.tqdm(desc="Caching", total=total, unit=" samples", delay=0.5) as progress:
        while samples := read(done := writer.count, size):
            before = store.bytes_written
            writer.append(samples, ErrorLocation(lambda row: name_row(source, done + row)))
            progress.update(len(samples))
            row_bytes = (store.bytes_written - before) // len(samples) + 1
            size = max(1, min(2 * size, _CHUNK_BYTES // row_bytes, _MAX_CHUNK_ROWS))
    if not writer.count:
        hint = " A generator can be read only once." * isinstance(source, StreamSource)
        raise DataError(f"There are no samples to cache.{hint}")
    return writer.finish(), writer.count


def _chunk_reader(source: Source) -> tuple[Callable[[int, int], list[Any]], int | None]:
    # The user's code may fill and return the same buffer each time, so samples are copied at once.
    if isinstance(source, StreamSource):
        samples = map(snapshot, source.stream)
        total = operator.length_hint(source.stream) or None
        return lambda first, size: list(itertools.islice(samples, size)), total

    one_by_one = source.info.runs_user_code and not source.info.batched

    def read(first: int, size: int) -> list[Any]:
        indices = np.arange(first, min(first + size, len(source)))
        if one_by_one:
            return [snapshot(source.rows(index)[0]) for index in indices[:, None]]
        return source.rows(indices) if len(indices) else []

    return read, len(source)
