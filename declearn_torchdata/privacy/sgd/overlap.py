"""Tell by lineage when two samples hold the same stored row. Copies of a row cannot be told."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from declearn.dataset import InMemoryDataset
from declearn.dataset.torch import TorchDataset as DeclearnTorchDataset

from ...dataset import TorchDataset, options_of, persons_of, plan_of, served_rows
from ...errors import PrivacyError
from ...pipes.persons import person_codes
from ...schema.encode import NamedSchema
from ...sources.adapt import as_source
from ...sources.base import Source

Stores = dict[Hashable, np.ndarray]


def refuse_shared(train: TorchDataset, valid: Any) -> None:
    """Metrics on `valid` leave without noise, so it must hold nothing of what is trained on."""
    held_out = _source_of(valid)
    trained = _used_fields(train)  # kept alive, since some stores are known by their address
    same = getattr(valid, "dataset", None) is train.dataset
    if not valid or same or (held_out and _meet(_stores(trained), _stores(held_out))):
        raise PrivacyError(
            "valid_data must hold other records than train_data: declearn would report a loss "
            "on the training data, outside the privacy budget. Hold some out with Pipe.split; "
            "cut a series in two before rolling, so that no window spans both."
        )
    if not (persons := persons_of(train)):
        return
    ours, theirs = (
        {tuple(sorted(map(str, i))) if type(i) is tuple else i for i in ids}
        for ids in (persons.ids, _ids(train, valid))
    )
    if set(map(type, ours)) != set(map(type, theirs)):
        raise PrivacyError("train_data and valid_data name their persons differently. Use one key.")
    if not ours.isdisjoint(theirs):
        raise PrivacyError(
            "A person is in both train_data and valid_data, whose metrics leave without noise. "
            "Split by person, as in pipe.split([0.8, 0.2], key=...)."
        )


def _ids(train: TorchDataset, valid: Any) -> list[Hashable]:
    if isinstance(valid, TorchDataset) and (persons := persons_of(valid)):
        return persons.ids
    if not (isinstance(key := options_of(train).person, str) and isinstance(valid, TorchDataset)):
        raise PrivacyError(
            "train_data has persons, so valid_data must be a TorchDataset with person too. That is "
            "how a person on both sides is found."
        )
    return person_codes(as_source(valid.dataset), key)[1]


def repeats_rows(data: TorchDataset) -> bool:
    """Tell whether one stored row is in two units, which are persons or else samples.

    Without persons, the rows that overlapping windows share do not count.
    """
    source, persons = _used_fields(data), persons_of(data)
    repeated = any(len(np.unique(rows)) < len(rows) for rows in _stores(source).values())
    if not (repeated or (persons and source.info.overlap > 1)):
        return False
    # Two units differ in some bit of their numbers, so one of these halvings parts them.
    units = persons.codes if persons else np.arange(len(source))
    halves = (units >> bit & 1 == 1 for bit in range(int(units.max()).bit_length()))
    return any(_meet(_stores(source, half), _stores(source, ~half)) for half in halves)


def _source_of(valid: Any) -> Source | None:
    if isinstance(valid, TorchDataset):
        return _used_fields(valid)
    if isinstance(valid, DeclearnTorchDataset):
        return as_source(valid.dataset)
    in_memory = isinstance(valid, InMemoryDataset) and hasattr(valid.data, "__array__")
    return as_source(valid.data) if in_memory else None


def _used_fields(data: TorchDataset) -> Source:
    source, schema = as_source(served_rows(data)), plan_of(data).schema
    if isinstance(schema, NamedSchema):
        return source if schema.is_shaped else source.select(schema.selectors)
    return plan_of(data).source


def _stores(source: Source, among: np.ndarray | None = None) -> Stores:
    indices = np.arange(len(source)) if among is None else np.flatnonzero(among)
    found: dict[Hashable, list[np.ndarray]] = {}
    for store, rows in source.lineage(indices):
        found.setdefault(store, []).append(rows)
    return {store: np.concatenate(parts) for store, parts in found.items()}


def _meet(ours: Stores, theirs: Stores) -> bool:
    return any(np.isin(ours[store], theirs[store]).any() for store in ours.keys() & theirs.keys())
