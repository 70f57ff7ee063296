"""Simulate sites: share a dataset's samples among clients."""

import math
from typing import Any

import numpy as np

from ..errors import DataError, OptionError, option, show, show_some, warn, whole_number
from ..sources.base import FIRST_ROW, Source, name_row
from .calls import codes_of, members_of
from .splitting import seeded

SCHEMES = ("iid", "dirichlet", "shards", "column")
_DIRICHLET_TRIES = 100
_SHARDS_PER_CLIENT = 2
_MAX_LOOSE_CLASSES = 20
_BINS = 10


def partition(
    source: Source, n_clients: int, scheme: str, by: Any, alpha: float, seed: int, group: Any = None
) -> list[np.ndarray]:
    """Return each client's indices, in their original order."""
    clients, rng = whole_number("n_clients", n_clients), seeded(seed)
    if scheme not in SCHEMES:
        raise OptionError(f"scheme must be one of {show_some(SCHEMES)}, not {show(scheme)}.")
    units = np.arange(len(source)) if group is None else codes_of(source, group, "group")[0]
    if clients > (n := int(units.max(initial=-1)) + 1):
        noun = "samples" if group is None else "groups"
        raise OptionError(f"{n} {noun} cannot give each of {clients} clients one. Ask for fewer.")
    if scheme == "iid":
        if by is not None:
            warn("The iid scheme ignores by. For one client per value, choose the column scheme.")
        return members_of((rng.permutation(n) % clients)[units], clients)
    if by is None:
        if scheme == "column" or not isinstance(source.rows(FIRST_ROW)[0], tuple):
            raise OptionError(f"The {scheme} scheme needs a field to go by: {option('by', ...)}.")
        by = 1
    codes, keys = codes_of(source, by, "partition")
    if is_quantity := scheme != "column" and _is_quantity(keys, len(source)):
        keys = [key[0] if isinstance(key, tuple) else key for key in keys]
    if all(isinstance(key, str) for key in keys) or all(isinstance(k, int | float) for k in keys):
        codes = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[codes]
    if is_quantity and scheme == "dirichlet":
        warn(f"The field to go by is a quantity, so it is cut into {_BINS} bins of equal counts.")
        counts = np.bincount(codes)
        codes = ((counts.cumsum() - counts) * _BINS // len(codes))[codes]
    of_units = codes if group is None else (_median if is_quantity else _commonest)(codes, units)
    if scheme != "column":
        return members_of(_owners(of_units, clients, scheme, alpha, rng)[units], clients)
    if len(keys) != clients:
        raise DataError(
            f"There are {len(keys)} sites ({show_some(keys)}), but {clients} clients were "
            f"asked for. Ask for {len(keys)}."
        )
    if len(apart := np.flatnonzero(of_units[units] != codes)):
        raise DataError(
            f"The group of {name_row(source, int(apart[0]))} is at several sites, so it cannot "
            "stay whole. Give each group one site, or leave out group."
        )
    return members_of(codes, clients)


def _is_quantity(keys: list[Any], samples: int) -> bool:
    """Many numbers are classes only if they are whole, count from 0 or 1, and repeat."""
    try:
        values = np.array(keys).reshape(len(keys), -1)
    except ValueError:
        return False
    if len(keys) <= _MAX_LOOSE_CLASSES or values.dtype.kind not in "iuf":
        return False
    are_whole = bool((values == values.round()).all())
    if values.shape[1] > 1 and not are_whole:
        raise OptionError(f"The field holds several quantities. Pick one with {option('by', ...)}.")
    count_up = values.min() >= 0 and values.max() < 1.25 * len(keys)
    return values.shape[1] == 1 and not (are_whole and count_up and samples >= 2 * len(keys))


def _median(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sizes = np.bincount(groups)
    return codes[np.lexsort((codes, groups))[sizes.cumsum() - sizes + sizes // 2]]


def _commonest(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the value that most of each group's samples have, or the first such."""
    pairs = groups * (codes.max() + 1) + codes
    _, first, counts = np.unique(pairs, return_index=True, return_counts=True)
    best = first[np.lexsort((first, -counts, groups[first]))]
    return codes[best[np.unique(groups[best], return_index=True)[1]]]


def _owners(
    codes: np.ndarray, clients: int, scheme: str, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    n = len(codes)
    order = rng.permutation(n)
    order = order[codes[order].argsort(kind="stable")]
    owners = np.empty(n, np.int64)
    if scheme == "shards":
        owners[order] = _shard_owners(n, clients, rng)
    else:
        owners[order] = _dirichlet_owners(np.bincount(codes), clients, alpha, rng)
    return owners


def _shard_owners(n: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    shards = min(_SHARDS_PER_CLIENT, n // clients) * clients
    return (rng.permutation(shards) % clients)[np.arange(n) * shards // n]


def _dirichlet_owners(
    class_sizes: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    if not 0 < alpha < math.inf:
        raise OptionError(f"alpha must be a positive number, not {show(alpha)}.")
    for _ in range(_DIRICHLET_TRIES):
        shares = rng.dirichlet(np.full(clients, alpha), size=len(class_sizes))
        counts = rng.multinomial(class_sizes, shares)
        if counts.sum(axis=0).all():
            return np.tile(np.arange(clients), len(class_sizes)).repeat(counts.ravel())
    raise OptionError(
        f"{_DIRICHLET_TRIES} draws with alpha={alpha} each left one of {clients} clients empty. "
        "Raise alpha, or ask for fewer clients."
    )
