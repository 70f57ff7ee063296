"""Centres, scales and class weights, from a few noisy sums.

A quantity is seen through a window, which is a guess of its centre and spread, and is projected on
the unit circle. The mean point says where to move the window and how far to zoom: this is the fixed
point of the Cauchy likelihood (McCullagh, 1996, "Möbius transformation and Cauchy parameter
estimation"). Each stage zooms only as far as its noise allows, and the next can undo a wrong move.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..privacy.statistics import NoisySum
from ..schema.rules import Rule
from ..schema.schema import Schema, rules_of

_STAGES = 4
_NARROWEST = 1e-6  # of half the range, which is about what float32 tells apart
_DEVIATION = 1.63  # of a normal variable, in units of the window that it settles on
_MARGIN = 1.5  # deviations of the noise by which a zoom holds back
_SURE = 2.5  # deviations of the noise beyond which a spread is taken as proven
_BOLDEST = 0.98  # radius, which makes a stage zoom a hundredfold
_TAIL = 1.5  # makes up for the part of a target's tail that the circle hides
_SHARE_WEIGHT = 0.4  # against 1 for a quantity: shares need no zoom, so their stages add up
_CLASSES_PART = 0.15  # of the features' budget, which the shares of the classes get
_SHARES_SPREAD = 0.2  # how far a class's share is expected to be from an equal one
_FARTHEST = 4.0  # scales from the centre, at which the built-in models cap a feature


class _Estimate(NamedTuple):
    """The first three have an entry for each quantity, in units where its range is [-1, 1]."""

    centres: np.ndarray
    windows: np.ndarray
    floors: np.ndarray  # below which the standard deviation is known not to be
    shares: np.ndarray  # of each 0/1 feature, and then of each class
    doubt: np.ndarray  # the deviation of the noise on a class's share


class _Quantity(NamedTuple):
    role: str
    name: str
    column: int  # the target stands after the features
    flag: int | None  # the position of its share of missing values


def site_weights(sizes: Sequence[int], drowned: float) -> np.ndarray:
    """Weigh sites' means by size, but less where a site is both small and noisy.

    Every site adds the same noise to its sum, and `drowned` persons are what it takes to bear it.
    """
    persons = np.array(sizes, np.float64)
    weights = persons * np.minimum(1, persons / min(persons.mean(), max(drowned, 1)))
    return weights / weights.sum()


class Scaling:
    """What sites measure at each stage, and what the server makes of it.

    An estimate is a flat vector. Any finite one is safe to use, since it may come from anyone.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema, table = schema, schema.to_dict()
        self._quantities: list[_Quantity] = []
        self._indicators: list[int] = []  # the columns that hold 0 or 1
        self._served: list[int] = []  # the columns that the fitted schema has too
        weights: list[float] = []
        squares = 0.0
        column = 0
        for name, rule in rules_of(schema, "x").items():
            if rule.shape:
                continue
            width = len(rule.feature_names(name))
            self._served += range(column, column + width)
            if _is_open(rule):
                if flagged := rule.missing in ("fill", "flag"):
                    table["x"][name]["missing"], width = "flag", 2
                flag = len(self._indicators) if flagged else None
                self._quantities.append(_Quantity("x", name, column, flag))
            ones = range(column + rule.is_quantity, column + width)
            self._indicators += ones
            # A missing quantity is not on the circle, so its flag has that room for free.
            weight = 1.0 if _is_open(rule) else _SHARE_WEIGHT
            weights += [weight] * len(ones)
            squares += weight**2 * (_is_open(rule) or bool(ones))
            column += width
        self._width = column
        self._target, rule = next(iter(rules_of(schema, "y").items()))
        self._balanced, self._classes = rule.weights == "balanced", len(rule.class_names)
        if _is_open(rule):
            self._quantities.append(_Quantity("y", self._target, column, None))
            squares += 1
        self.stages = _STAGES if self._quantities else int(bool(squares or self._balanced))
        if self._classes:
            weight = math.sqrt(_CLASSES_PART * squares) or 1.0
            weights += [weight] * self._classes
            squares += weight**2
        self._unit = 1 / math.sqrt(squares or 1)
        self._share_weights = np.array(weights) * self._unit
        self.size = 2 * len(self._quantities) + len(weights)  # of a row's contribution
        table["y"][self._target].pop("weights", None)
        for role, name, *_ in self._quantities:
            table[role][name] |= {"centre": None, "scale": None}
        self.measuring = Schema(table)

    def first_estimate(self) -> np.ndarray:
        count = len(self._quantities)
        shares = [0.0] * len(self._indicators) + [1 / max(self._classes, 1)] * self._classes
        return np.concatenate([np.zeros(count), np.full(count, 0.5), np.zeros(count), shares, [1]])

    def contributions(self, estimate: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a vector of norm at most 1 for each row, as `measuring` serves it."""
        known, y = self._read(estimate), np.asarray(y).reshape(-1, 1)
        columns = np.concatenate([x, y], axis=1, dtype=np.float32)
        values = columns[:, [quantity.column for quantity in self._quantities]]
        seen = (values - known.centres.astype(np.float32)) / known.windows.astype(np.float32)
        present = np.full_like(seen, self._unit)
        for at, quantity in enumerate(self._quantities):
            if quantity.flag is not None:
                present[:, at] *= 1 - columns[:, quantity.column + 1]
        height = 2 * present / (1 + seen * seen)
        ones = np.concatenate([columns[:, self._indicators], y == np.arange(self._classes)], axis=1)
        parts = [height - present, height * seen, ones * self._share_weights.astype(np.float32)]
        return np.concatenate(parts, axis=1)

    def refined(self, estimate: np.ndarray, sums: list[NoisySum]) -> np.ndarray:
        known, count = self._read(estimate), len(self._quantities)
        if not (sums := [one for one in sums if one.persons > 0]):
            return np.concatenate(known)
        mean, noise = _weighted_mean(sums, self._unit)
        # Shares are averaged over the stages, by precision. A doubt of 1 means none was measured.
        doubt = min(noise / (self._share_weights[-1] if self._classes else self._unit), 0.99)
        before = float(known.doubt[0])
        gain = 1.0 if before == 1 else before**2 / (before**2 + doubt**2)
        shares = known.shares + gain * (mean[2 * count :] / self._share_weights - known.shares)
        absent = np.array([0 if q.flag is None else shares[q.flag] for q in self._quantities])
        present = np.clip(1 - absent, 1e-3, 1) * self._unit
        points = (mean[:count] + 1j * mean[count : 2 * count]) / present
        is_target = np.array([quantity.role == "y" for quantity in self._quantities], bool)
        zoomed = _zoomed(known, points, noise / present, is_target)
        return np.concatenate(self._read(np.concatenate([*zoomed, shares, [doubt * gain**0.5]])))

    def fitted(self, estimate: np.ndarray) -> Schema:
        """Return the schema with the centres, scales and class weights that it left open."""
        known, table = self._read(estimate), self._schema.to_dict()
        spreads = np.clip(np.maximum(_DEVIATION * known.windows, known.floors), 0, 1)
        for (role, name, *_), centre, spread in zip(
            self._quantities, known.centres.tolist(), spreads.tolist(), strict=True
        ):
            entry: dict[str, Any] = table[role][name]
            middle, half = Rule(range=entry["range"], log=entry.get("log", False)).scaling
            found = middle + half * centre
            off_centre = min(abs(entry.setdefault("centre", found) - found), half)
            entry.setdefault("scale", min(math.hypot(half * spread, off_centre), half))
        if self._balanced:
            shares = self.class_shares(estimate)
            table["y"][self._target]["weights"] = (shares.min() / shares).tolist()
        return Schema(table)

    def class_shares(self, estimate: np.ndarray) -> np.ndarray:
        """Noisy shares lean towards equal ones, and none is rarer than the noise can show."""
        known = self._read(estimate)
        shares, doubt = known.shares[len(self._indicators) :], float(known.doubt[0])
        unsure = doubt**2 / (doubt**2 + _SHARES_SPREAD**2)
        shares = (shares + unsure * (1 / len(shares) - shares)).clip(max(doubt, 1e-4), 1)
        return shares / shares.sum()

    def feature_means(self, estimate: np.ndarray) -> np.ndarray:
        """Return the mean of each feature that the fitted schema serves."""
        means = np.zeros(self._width)
        means[self._indicators] = self._read(estimate).shares[: len(self._indicators)].clip(0, 1)
        return means[self._served]

    def feature_limits(self) -> np.ndarray:
        """Return how far from 0 each feature is trusted. A scale that was given sets no limit."""
        limits, rules = np.full(self._width, np.finfo(np.float32).max), rules_of(self._schema, "x")
        for role, name, column, _ in self._quantities:
            if role == "x" and rules[name].scale is None and rules[name].centre is None:
                limits[column] = _FARTHEST
        return limits[self._served]

    def _read(self, estimate: np.ndarray) -> _Estimate:
        count = len(self._quantities)
        parts = np.split(np.nan_to_num(estimate), [count, 2 * count, 3 * count, len(estimate) - 1])
        bounds = [(-1, 1), (_NARROWEST, 1), (0, 1), (-1, 2), (1e-9, 1)]
        return _Estimate(*(part.clip(*ends) for part, ends in zip(parts, bounds, strict=True)))


def _is_open(rule: Rule) -> bool:
    return rule.is_quantity and bool(rule.range) and None in (rule.centre, rule.scale)


def _weighted_mean(sums: list[NoisySum], unit: float) -> tuple[np.ndarray, float]:
    """Return the mean contribution, and the deviation of its noise."""
    persons = [one.persons for one in sums]
    deviations = np.array([one.deviation for one in sums])
    factors = site_weights(persons, 20 * deviations.max() / unit) / persons
    means = sum(f * one.values.clip(-1e15, 1e15) for f, one in zip(factors, sums, strict=True))
    return np.asarray(means), max(float(np.linalg.norm(factors * deviations)), 1e-9)


def _zoomed(
    known: _Estimate, points: np.ndarray, noise: np.ndarray, is_target: np.ndarray
) -> list[np.ndarray]:
    """Move each window to where its mean point on the unit disc says that the values are.

    A window closes in on the bulk of the values, which suits a feature. A target's tail is what is
    to be predicted, as in a cost that is mostly 0, so its window keeps to the standard deviation.
    """
    radius = np.abs(points)
    # The circle squeezes values together, the more so the further they are from the centre.
    squeeze = np.where(is_target, 2 / np.maximum(1 + np.cos(np.angle(points)), 0.4), 1)

    def deviation(radius: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(1 - radius**2, 0)) * squeeze * known.windows / 2

    proven = deviation(radius + _SURE * noise) * np.where(is_target, _TAIL, 1)
    possible = deviation(np.minimum(radius, 1 - _MARGIN * noise).clip(0, 0.995))
    trusted = np.minimum(radius / (1 + 4 * noise**2), np.clip(1 - _MARGIN * noise, 0, _BOLDEST))
    points = points * trusted / np.maximum(radius, 1e-12)
    moved = known.windows * (1 - points) / (1 + points)
    windows = np.maximum(moved.real, is_target * possible / _DEVIATION)
    return [known.centres - moved.imag, windows, np.maximum(known.floors, proven)]
