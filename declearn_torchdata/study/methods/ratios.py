"""Intervals for noisy counts, and for their ratios."""

import math

from ..results import Figure

Z = 1.96


def figure(value: float, low: float, high: float, least: float, most: float) -> Figure:
    """Keep all three within what is possible, and the value within its interval."""
    ends = value, min(low, value), max(high, value)
    return Figure(*(float(min(max(end, least), most)) for end in ends))


def count(value: float, noise_std: float) -> Figure:
    """A count is a fact about the cohort, so its interval is of the noise alone."""
    return figure(value, value - Z * noise_std, value + Z * noise_std, 0, math.inf)


def fieller(
    top: float, bottom: float, variance: tuple[float, float, float], least: float, most: float
) -> Figure:
    """Keep each ratio r for which `top - r * bottom` is near 0.

    `variance` is that difference's, as the coefficients of 1, r and r².
    """
    value = top / max(bottom, 1e-9)
    a = bottom**2 - Z**2 * variance[2]
    b = top * bottom + Z**2 * variance[1] / 2
    c = top**2 - Z**2 * variance[0]
    if bottom <= 0 or a <= 0 or b * b < a * c:
        return figure(value, least, most, least, most)
    root = math.sqrt(b * b - a * c)
    low, high = (b - root) / a, (b + root) / a
    # An interval that noise pushed out of bounds must not shrink to a point.
    shift = min(max(value, least), most) - value
    return figure(value, min(low, low + shift), max(high, high + shift), least, most)


def proportion(part: float, whole: float, part_noise: float, rest_noise: float) -> Figure:
    """Wilson's interval, with the variances of the noise on the part and on the rest added."""
    persons = max(whole, 0)
    variance = part_noise, persons - 2 * part_noise, part_noise + rest_noise - persons
    return fieller(part, whole, variance, 0, 1)
