"""Simulate sites: share a dataset's samples among clients."""

import math
from typing import Any

import numpy as np

from ..errors import DataError, OptionError, option, show, show_some, warn, whole_number
from ..sources.base import FIRST_ROW, Source
from .calls import codes_of, members_of
from .splitting import seeded

SCHEMES = ("iid", "dirichlet", "shards", "column")
_DIRICHLET_TRIES = 100
_SHARDS_PER_CLIENT = 2


def partition(
    source: Source, n_clients: int, scheme: str, by: Any, alpha: float, seed: int
) -> list[np.ndarray]:
    """Return each client's indices, in their original order."""
    n, clients, rng = len(source), whole_number("n_clients", n_clients), seeded(seed)
    if scheme not in SCHEMES:
        raise OptionError(f"scheme must be one of {show_some(SCHEMES)}, not {show(scheme)}.")
    if clients > n:
        raise OptionError(f"{n} samples cannot give each of {clients} clients one. Ask for fewer.")
    if scheme == "iid":
        if by is not None:
            warn("The iid scheme ignores by. For one client per value, choose the column scheme.")
        return members_of(rng.permutation(n) % clients, clients)
    if by is None:
        if scheme == "column" or not isinstance(source.rows(FIRST_ROW)[0], tuple):
            raise OptionError(f"The {scheme} scheme needs a field to go by: {option('by', ...)}.")
        by = 1
    codes, keys = codes_of(source, by, "partition")
    if all(isinstance(key, str) for key in keys) or all(isinstance(k, int | float) for k in keys):
        codes = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[codes]
    if scheme == "column":
        if len(keys) != clients:
            raise DataError(
                f"There are {len(keys)} sites ({show_some(keys)}), but {clients} clients were "
                f"asked for. Ask for {len(keys)}."
            )
        return members_of(codes, clients)
    order = rng.permutation(n)
    order = order[codes[order].argsort(kind="stable")]
    owners = np.empty(n, np.int64)
    if scheme == "shards":
        owners[order] = _shard_owners(n, clients, rng)
    else:
        owners[order] = _dirichlet_owners(np.bincount(codes), clients, alpha, rng)
    return members_of(owners, clients)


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
