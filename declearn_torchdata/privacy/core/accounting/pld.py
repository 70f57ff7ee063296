"""A tight upper bound on epsilon, from the distribution of the privacy loss.

Each step's loss is put on a grid in a way that can only overstate it ("connect the dots",
arXiv 2207.04380), and steps are composed by FFT. Opacus rounds to the nearest point instead,
and so needs a grid up to a thousand times finer.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads each of its slow parts on first use

from . import gaussian
from .terms import Steps

# Every grid is a subset of dp-accounting's default one, so an audit with it never finds more.
_FINEST = 1e-4
_MAX_POINTS = 2**21
_LEAST_NOISE = 0.04  # below it, exp(loss) nears overflow
_REACH = 9  # standard deviations of noise that the grid covers
_TAIL = 1e-15  # probability that a step may lose to a cut tail, or to rounding


class _Loss(NamedTuple):
    """The loss is `(start + i) * spacing` with probability `mass[i]`, or else infinite."""

    start: int
    mass: np.ndarray
    infinite: float


def epsilon(history: tuple[Steps, ...], delta: float) -> float | None:
    """Return the bound, or None where it would take too much memory or precision."""
    spacing = _spacing(history)
    if spacing is None:
        return None
    losses = _of_steps(history[-1], spacing)
    if history[:-1]:  # only the last entry changes from round to round
        losses = _both(losses, _of_history(history[:-1], spacing), history[-1].steps)
    if max(loss.infinite for loss in losses) > delta / 4:
        return None
    return 1.0001 * max(_epsilon(loss, spacing, delta) for loss in losses)  # room for rounding


def is_within_gaussian(entry: Steps, mu: float, slack: float) -> bool:
    """Say whether, at every epsilon, the steps' delta is at most that of μ-GDP plus `slack`."""
    if (spacing := _spacing((entry,))) is None:
        return False
    for loss in _of_steps(entry, spacing):
        mass = np.pad(loss.mass, (max(loss.start, 0), 0))[max(-loss.start, 0) :][::-1]
        deltas = mass.cumsum() + loss.infinite - _discounted(mass, spacing)
        # Both curves fall, so each point is held to the Gaussian's next one.
        allowed = gaussian.delta_of(mu, np.arange(len(mass), 0, -1) * spacing) + slack / 2
        if loss.infinite > slack / 2 or (deltas > allowed).any():
            return False
    return True


def _spacing(history: tuple[Steps, ...]) -> float | None:
    """Choose a grid that overstates epsilon by about 0.1%. Any grid gives a bound."""
    noise, rate, steps = np.array(history, float).T
    if noise.min() < _LEAST_NOISE:
        return None
    shift = noise**-2
    variance = np.minimum(rate**2 * np.expm1(shift), rate * (shift + (1 - rate) * shift**2 / 4))
    spread = math.sqrt(steps @ variance)
    coarseness = 0.05 if len(history) < 10 else 0.2  # a long history trades 0.3% for speed
    wanted = max(_FINEST, spread * min(0.002, coarseness / math.sqrt(steps.sum())))
    spacing = _FINEST * 2 ** math.floor(math.log2(wanted / _FINEST))
    width = 2 * _REACH * (spread + 1 / noise.min()) + shift.max()
    return spacing if width / spacing <= _MAX_POINTS else None


@functools.lru_cache(maxsize=8)
def _of_history(history: tuple[Steps, ...], spacing: float, live: int = 4) -> list[_Loss]:
    """Compose a history, and remember it without its last entries, which may still be growing."""
    if not live or len(history) == 1:
        return _by_halves(history, spacing)
    earlier = _of_history(history[:-1], spacing, live - 1)
    return _both(earlier, _of_steps(history[-1], spacing), history[-1].steps)


def _by_halves(history: tuple[Steps, ...], spacing: float) -> list[_Loss]:
    if len(history) == 1:
        return _of_steps(history[0], spacing)
    middle = len(history) // 2
    halves = _by_halves(history[:middle], spacing), _by_halves(history[middle:], spacing)
    return _both(*halves, sum(entry.steps for entry in history))


def _of_steps(entry: Steps, spacing: float) -> list[_Loss]:
    """Return the loss when a unit is removed, and when one is added."""
    noise, rate, steps = entry
    ends = (0.5 + _REACH * noise) / noise**2 * np.array([-1, 1])
    with np.errstate(divide="ignore"):
        low, high = np.logaddexp(np.log1p(-rate), math.log(rate) + ends) / spacing
        first, last = math.floor(low) - 1, math.ceil(high) + 1
        grid = np.arange(first, last + 1) * spacing
        ratio = grid if rate == 1 else np.log(np.maximum(np.expm1(grid) + rate, 0) / rate)
    outputs = noise**2 * ratio + 0.5  # the noisy sums at which the loss crosses the grid
    absent = _normal_between(outputs / noise)
    present = (1 - rate) * absent + rate * _normal_between((outputs - 1) / noise)
    removed = _on_grid(first, spacing, present, absent)
    added = _on_grid(-last, spacing, absent[::-1], present[::-1])
    return [_repeated(removed, steps), _repeated(added, steps)]


def _normal_between(cuts: np.ndarray) -> np.ndarray:
    """Return the normal mass below, between and above the cuts, precise in both tails."""
    cuts = np.concatenate([[-np.inf], cuts, [np.inf]])
    above = cuts > 0
    tail = scipy.special.ndtr(-np.abs(cuts))
    return np.maximum(np.diff(np.where(above, -tail, tail)) + np.diff(above), 0)


def _on_grid(start: int, spacing: float, p: np.ndarray, q: np.ndarray) -> _Loss:
    """Share each interval between its two ends, keeping its mass under both `p` and `q`."""
    inner = p[1:-1]
    lower_ends = (start + np.arange(len(inner))) * spacing
    up = np.clip((inner - q[1:-1] * np.exp(lower_ends)) / -math.expm1(-spacing), 0, inner)
    return _Loss(start, np.append(inner - up, 0) + np.append(p[0], up), p[-1])


def _repeated(loss: _Loss, steps: int) -> _Loss:
    points = np.flatnonzero(loss.mass)
    mass = loss.mass[points]
    low, high = -_furthest(-points, mass, steps), _furthest(points, mass, steps)
    size = scipy.fft.next_fast_len(high - low + 1, real=True)
    spectrum = scipy.fft.rfft(np.bincount(points % size, mass, size))
    total = np.roll(scipy.fft.irfft(spectrum**steps, size), -(low % size))
    infinite = steps * loss.infinite + (steps + 10) * _TAIL
    return _Loss(steps * loss.start + low, np.maximum(total, 0), infinite)


def _furthest(points: np.ndarray, mass: np.ndarray, steps: int) -> int:
    """Return what a sum of `steps` draws passes with probability `_TAIL` at most (Chernoff)."""
    variance = (mass * (points - (mass * points).sum()) ** 2).sum()
    slope = math.sqrt(-2 * math.log(_TAIL) / (steps * variance + 1))
    log_mass, best = np.log(mass), math.inf
    while True:  # from the slope that suits a normal law, down to one that suits a long tail
        terms = log_mass + slope * points
        moment = terms.max() + math.log(np.exp(terms - terms.max()).sum())
        bound = (steps * moment - math.log(_TAIL)) / slope
        if bound >= best:
            return min(math.ceil(best), steps * int(points.max()))
        best, slope = bound, slope / 2


def _both(ones: list[_Loss], others: list[_Loss], steps: int) -> list[_Loss]:
    """Compose two histories, and cut the tails that hold only the rounding of `steps` steps."""
    totals, cut = [], (steps + 10) * _TAIL
    for one, other in zip(ones, others, strict=True):
        mass = np.maximum(scipy.signal.fftconvolve(one.mass, other.mass), 0)
        low, high = (int(np.searchsorted(side.cumsum(), cut)) for side in (mass, mass[::-1]))
        mass[low] += mass[:low].sum()  # both tails move up, which can only overstate
        infinite = one.infinite + other.infinite + cut
        totals.append(_Loss(one.start + other.start + low, mass[low : len(mass) - high], infinite))
    return totals


def _epsilon(loss: _Loss, spacing: float, delta: float) -> float:
    """Solve delta = E[max(0, 1 - exp(epsilon - loss))], from the largest loss downwards."""
    mass = loss.mass[::-1]
    excess = mass.cumsum() + loss.infinite - delta
    discounted = _discounted(mass, spacing)
    passed = np.flatnonzero(excess > discounted)
    at = int(passed[0] if len(passed) else len(mass)) - 1
    point = (loss.start + len(mass) - 1 - at) * spacing
    return max(0.0, point + (math.log(excess[at] / discounted[at]) if excess[at] > 0 else 0))


def _discounted(mass: np.ndarray, spacing: float) -> np.ndarray:
    return scipy.signal.lfilter([1], [1, -math.exp(-spacing)], mass)
