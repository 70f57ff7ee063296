"""Cut a dataset into disjoint parts of given sizes, such as training and validation."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import OptionError, show, warn, whole_number
from ..sampling.entropy import points_of
from ..sources.base import Source
from .calls import codes_of, members_of
from .persons import person_codes


def seeded(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, least=0))


def split(
    source: Source, fractions: Sequence[float], seed: int, stratify: Any, group: Any
) -> list[np.ndarray]:
    """Return each part's indices, in their original order."""
    n, rng = len(source), seeded(seed)
    sizes = _sizes(fractions, n)
    strata = np.zeros(n, np.int64)
    if stratify is not None:
        strata = codes_of(source, stratify, "stratify")[0]
    if group is not None:
        groups = codes_of(source, group, "group")[0]
        return members_of(_place_groups(groups, strata, sizes, rng)[groups], len(sizes))
    order = rng.permutation(n)
    order = order[rng.permutation(strata.max() + 1)[strata[order]].argsort(kind="stable")]
    # Deal along the strata at each part's own even pace, so each gets its share of each.
    turns = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    parts = np.empty(n, np.int64)
    parts[order] = np.arange(len(sizes)).repeat(sizes)[turns.argsort(kind="stable")]
    return members_of(parts, len(sizes))


def folds(
    source: Source, k: int, seed: int, stratify: Any, group: Any
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices to train on and to validate on, for each fold."""
    if whole_number("k", k, least=2) > (n := len(source)):
        raise OptionError(f"{n} samples cannot fill {k} folds. Ask for fewer.")
    sizes = [n // k + (fold < n % k) for fold in range(k)]
    parts = split(source, sizes, seed, stratify, group)
    return [(np.delete(np.arange(n), part), part) for part in parts]


def split_by_key(source: Source, fractions: Any, seed: int, key: Any) -> list[np.ndarray]:
    """Place each sample by a hash of its key and the seed, whatever other samples there are."""
    shares, seed = (
        list(fractions) if np.iterable(fractions) else [],
        whole_number("seed", seed, least=0),
    )
    positive = all(isinstance(share, numbers.Real) and float(share) > 0 for share in shares)
    if not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise OptionError(
            f"With key, fractions must be positive shares that sum to 1, not {show(fractions)}."
        )
    codes, ids = person_codes(source, key, "key")
    points = points_of(ids, seed)
    parts = members_of(np.cumsum(shares)[:-1].searchsorted(points, "right")[codes], len(shares))
    if not all(map(len, parts)):
        warn(f"With so few keys, the fractions {shares} leave a part empty.")
    return parts


def _sizes(fractions: Any, n: int) -> np.ndarray:
    shares = list(fractions) if np.iterable(fractions) else []
    positive = bool(shares) and all(
        isinstance(s, numbers.Real) and 0 < float(s) <= n for s in shares
    )
    if positive and all(isinstance(s, numbers.Integral) for s in shares) and sum(shares) == n:
        return np.array(shares, dtype=np.int64)
    if not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise OptionError(
            f"fractions must be a list of positive shares that sum to 1, or of counts that sum to "
            f"{n}, not {show(fractions)}."
        )
    exact = np.array(shares, dtype=np.float64) / sum(shares) * n
    sizes = np.floor(exact).astype(np.int64)
    sizes[(sizes - exact).argsort(kind="stable")[: n - sizes.sum()]] += 1
    if not sizes.all():
        raise OptionError(f"With {n} samples, the fractions {shares} leave a part empty.")
    return sizes


def _place_groups(
    groups: np.ndarray, strata: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Give each group, large ones mostly first, to the part least full in its strata."""
    count = int(groups.max()) + 1
    if count < len(sizes):
        raise OptionError(f"{count} group(s) cannot fill {len(sizes)} parts. Ask for fewer parts.")
    members = members_of(groups, count)
    order = (-np.bincount(groups) * rng.uniform(0.1, 1, count)).argsort(kind="stable")
    targets = np.outer(sizes / sizes.sum(), np.bincount(strata))
    filled = np.zeros_like(targets)
    empty = np.ones(len(sizes), bool)
    parts = np.empty(count, np.int64)
    for done, group in enumerate(order.tolist()):
        present, counts = np.unique(strata[members[group]], return_counts=True)
        fullness = ((filled[:, present] + counts / 2) / targets[:, present]) @ counts
        if count - done == empty.sum():  # the last groups go to the parts that have none
            fullness[~empty] = np.inf
        part = parts[group] = fullness.argmin()
        filled[part, present] += counts
        empty[part] = False
    return parts
