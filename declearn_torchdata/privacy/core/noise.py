"""Gaussian noise on whole numbers. README.md says how close it is to the ideal."""

import math

import numpy as np

from ...sampling.entropy import KeyStream

MAX_NOISE = 2**23  # times a person's pull, at which the values still fit an int64
REACH = 12  # standard deviations, which leave out a probability of 4e-33
_STAGE = 4.0  # no test passes with a chance below exp(-4), so 52 random bits resolve each
_MAX_PROPOSALS = 2**18


def rounded_gaussian(size: int, std: float, sensitivity: int, stream: KeyStream) -> np.ndarray:
    """Draw by rejection, so that even the rarest value has its true chance, to 12 digits.

    The inverse of the distribution function would skip values in the tails. Such a value, if it is
    possible with a person and impossible without, counts in full towards δ.
    """
    bound = math.ceil(REACH * std) + sensitivity
    bits, variance = (2 * bound).bit_length(), std**2 + 1 / 12  # rounding adds that twelfth
    found, lacking = [np.zeros(0, np.int64)], size
    while lacking > 0:
        count = min(int((lacking + 8) * 2**bits / (2 * std)), _MAX_PROPOSALS)
        values = (stream.words(count) >> np.uint64(64 - bits)).view(np.int64) - bound
        values = values[values <= bound]
        found.append(values[_with_chance_exp(values.astype(float) ** 2 / (2 * variance), stream)])
        lacking -= len(found[-1])
    return np.concatenate(found)[:size]


def _with_chance_exp(exponents: np.ndarray, stream: KeyStream) -> np.ndarray:
    """Return true with the chance exp(-exponent), as a series of likelier tests."""
    passed, pending = np.ones(len(exponents), bool), np.arange(len(exponents))
    while len(pending):
        survives = stream.uniform(len(pending)) < np.exp(-np.minimum(exponents, _STAGE))
        passed[pending[~survives]] = False
        survives &= exponents > _STAGE
        pending, exponents = pending[survives], exponents[survives] - _STAGE
    return passed
