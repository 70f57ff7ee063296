"""Centres, scales and class weights, from a few noisy sums.

A quantity is seen through a window, which is a guess of its centre and spread, and is projected on
the unit circle. The mean point says where to move the window and how far to zoom: this is the fixed
point of the Cauchy likelihood (McCullagh, 1996, "Möbius transformation and Cauchy parameter
estimation"). Each stage zooms only as far as its noise allows, and the next can undo a wrong move.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ...privacy.core.queries import Spread
from ...privacy.core.queries.targets import Classes, Counts, Quantity, Target
from ...schema.rules import Rule
from ...schema.schema import Schema, rules_of
from ..ask import Ask, NoisySum

SHARE = 0.1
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


class _Estimate(NamedTuple):
    """The first three have an entry for each quantity, in units where its range is [-1, 1]."""

    centres: np.ndarray
    windows: np.ndarray
    floors: np.ndarray  # below which the standard deviation is known not to be
    shares: np.ndarray  # of each 0/1 feature, and then of each class
    doubt: np.ndarray  # the standard deviation of the noise on a class's share


class Outcome(NamedTuple):
    """What was learnt of a time or a count. `weight` is what censoring leaves of a row's."""

    target: Classes | Counts
    shares: np.ndarray = np.ones(1)
    weight: float = 1
    doubt: float = 0  # of the events' weight, as a relative standard deviation
    middle: float = 0  # the median time of the events
    log_rate: float = 0


@dataclasses.dataclass(frozen=True)
class Statistics:
    """`schema` is the `declared` one, filled in. `shares` are of each field's 0/1 features."""

    declared: Schema
    schema: Schema
    estimate: np.ndarray
    shares: dict[str, np.ndarray]
    share_noise: float
    share: float  # of the study's budget, which they took
    outcome: Outcome | None = None  # for a prediction of a time or a count

    def target(self, name: str, bound: float = 1) -> Target:
        if self.outcome and isinstance(own := self.outcome.target, Counts):
            # A count's long tail is much of its mean, so it is cut later than a quantity's.
            return dataclasses.replace(own, bound=own.bound * max(2 * bound, 4))
        if self.outcome:
            return self.outcome.target
        if (rule := rules_of(self.schema, "y")[name]).classes:
            weights = rule.class_weights() if rule.weights else [1.0] * len(rule.classes)
            return Classes(f"y.{name}", np.array(weights))
        assert rule.range
        return Quantity(f"y.{name}", *rule.scaling, bound, (rule.range[0], rule.range[1]), rule.log)

    def class_shares(self, key: str) -> np.ndarray:
        if self.outcome:
            return self.outcome.shares
        return _class_shares(self.shares[key], self.share_noise)


class Scaling:
    """An estimate is a flat vector. It may come from anyone, so any finite one is safe to use."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._open: dict[str, Rule] = {}
        shares: dict[str, tuple[int, float]] = {}  # the count of categories or 0, and the weight
        squares = 0.0
        for name, rule in rules_of(schema, "x").items():
            if rule.kind == "array":
                continue
            if is_open := _is_open(rule):
                self._open[f"x.{name}"] = rule
            # A missing quantity is not on the circle, so its flag has that room for free.
            weight, size = 1.0 if is_open else _SHARE_WEIGHT, len(rule.feature_names(name))
            if rule.categories or rule.missing == "flag" or (is_open and rule.missing == "fill"):
                shares[f"x.{name}"] = 0 if rule.is_quantity else size, weight
            squares += weight**2 * (is_open or f"x.{name}" in shares)
        outcomes = {f"y.{name}": rule for name, rule in rules_of(schema, "y").items()}
        self._open |= (opened := {key: rule for key, rule in outcomes.items() if _is_open(rule)})
        self._stages, squares = _STAGES if self._open else 1, squares + len(opened)
        self._classes = {key: rule for key, rule in outcomes.items() if rule.classes}
        weight = math.sqrt(_CLASSES_PART * squares) or 1.0
        shares |= {key: (len(rule.levels), weight) for key, rule in self._classes.items()}
        squares += weight**2 * len(self._classes)
        self._radius = 1 / math.sqrt(squares or 1)
        self._shares = tuple((key, n, weight * self._radius) for key, (n, weight) in shares.items())
        self._sizes = [size or 1 for size, _ in shares.values()]
        self._share_weights = np.repeat([weight for *_, weight in self._shares], self._sizes)
        self._ranges = np.reshape([_unscaled(rule) for rule in self._open.values()], (-1, 2)).T

    def run(self, ask: Ask, estimate: np.ndarray | None = None, done: int = 0) -> Statistics:
        """Go on from an `estimate`, if that many stages are `done`."""
        estimate = self.first_estimate() if estimate is None else estimate
        left = max(self._stages - done, 0) * bool(self._open or self._shares)
        for _ in range(left):
            known, (middles, halves) = self._read(estimate), self._ranges
            windows = middles + halves * known.centres, halves * known.windows
            query = Spread(tuple(self._open), *windows, self._radius, self._shares)
            estimate = self._refined(estimate, ask(query, SHARE / self._stages))
        return self.statistics(estimate, ask.budget * SHARE * left / self._stages)

    def statistics(self, estimate: np.ndarray, share: float = 0) -> Statistics:
        known = self._read(estimate)
        found = self._by_field(known.shares), float(known.doubt[0]), share
        return Statistics(self._schema, self._fitted(known), np.concatenate(known), *found)

    def first_estimate(self) -> np.ndarray:
        count, shares = len(self._open), np.zeros(sum(self._sizes))
        for key, part in self._by_field(shares).items():
            part += (key in self._classes) / len(part)
        return np.concatenate([np.zeros(count), np.full(count, 0.5), np.zeros(count), shares, [1]])

    def _by_field(self, shares: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(shares, np.cumsum(self._sizes, dtype=int))
        return {key: part for (key, *_), part in zip(self._shares, parts, strict=False)}

    def _refined(self, estimate: np.ndarray, sums: NoisySum) -> np.ndarray:
        known, count, persons = self._read(estimate), len(self._open), max(sums.weight, 1)
        mean, noise = sums.values / persons, sums.noise_std / persons
        # Shares are averaged over the stages, by precision. A doubt of 1 means none was measured.
        doubt = min(noise / (self._share_weights[-1] if self._classes else self._radius), 0.99)
        before = float(known.doubt[0])
        gain = 1.0 if before == 1 else before**2 / (before**2 + doubt**2)
        shares = known.shares + gain * (mean[2 * count :] / self._share_weights - known.shares)
        absent = np.array([self._by_field(shares).get(key, [0])[0] for key in self._open])
        present = np.clip(1 - absent, 1e-3, 1) * self._radius
        points = (mean[:count] + 1j * mean[count : 2 * count]) / present
        is_target = np.array([key.startswith("y.") for key in self._open], bool)
        noises = np.hypot(noise / present, sums.weight_std / persons)  # the divisor has some too
        zoomed = _zoomed(known, points, noises, is_target)
        return np.concatenate(self._read(np.concatenate([*zoomed, shares, [doubt * gain**0.5]])))

    def _fitted(self, known: _Estimate) -> Schema:
        """Return the schema with the centres, scales and class weights that it left open."""
        table = self._schema.to_dict()
        spreads = np.clip(np.maximum(_DEVIATION * known.windows, known.floors), 0, 1)
        for (key, rule), centre, spread in zip(
            self._open.items(), known.centres.tolist(), spreads.tolist(), strict=True
        ):
            entry: dict[str, Any] = table[key[0]][key[2:]]
            middle, half = _unscaled(rule)
            found = middle + half * centre
            off_centre = min(abs(entry.setdefault("centre", found) - found), half)
            entry.setdefault("scale", min(math.hypot(half * spread, off_centre), half))
        for key, rule in self._classes.items():
            if rule.weights == "balanced":
                shares = _class_shares(self._by_field(known.shares)[key], float(known.doubt[0]))
                table["y"][key[2:]]["weights"] = (shares.min() / shares).tolist()
        return Schema(table)

    def _read(self, estimate: np.ndarray) -> _Estimate:
        count = len(self._open)
        if estimate.shape != (3 * count + sum(self._sizes) + 1,):
            raise ValueError("the statistics are not those of this schema")
        parts = np.split(np.nan_to_num(estimate), [count, 2 * count, 3 * count, len(estimate) - 1])
        bounds = [(-1, 1), (_NARROWEST, 1), (0, 1), (-1, 2), (1e-9, 1)]
        return _Estimate(*(part.clip(*ends) for part, ends in zip(parts, bounds, strict=True)))


def _class_shares(shares: np.ndarray, doubt: float) -> np.ndarray:
    """Noisy shares lean towards equal ones, and none is rarer than the noise can show."""
    unsure = doubt**2 / (doubt**2 + _SHARES_SPREAD**2)
    shares = (shares + unsure * (1 / len(shares) - shares)).clip(max(doubt, 1e-4), 1)
    return shares / shares.sum()


def _is_open(rule: Rule) -> bool:
    return rule.kind == "number" and bool(rule.range) and None in (rule.centre, rule.scale)


def _unscaled(rule: Rule) -> tuple[float, float]:
    """Return the middle of the range, and half of its width."""
    return Rule(range=rule.range, log=rule.log).scaling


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
