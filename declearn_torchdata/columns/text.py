"""What a single value means: a number, or a missing value."""

import decimal
import math
import re
from typing import Any

import numpy as np

from .masked import is_missing_marker
from .names import loose

# In a column that otherwise holds numbers, these mean that a value is missing.
MISSING_WORDS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "null", "none", "-", "?", ".", "#n/a", "#div/0!", "#value!"]
    + ["\\n"]  # MySQL and PostgreSQL export NULL as \N
)
BOOLEANS = {"false": 0, "true": 1}
CURRENCY_SIGNS = "$€£¥"

# No two parts may match the same digits, or a long cell takes quadratic time.
PLAIN_NUMBER = re.compile(r"(?i:[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?)")
BOUND = r"^\s*(<=?|>=?|≤|≥)\s*"  # as in "<0.5", which a lab gives below what it can measure
ZERO_PADDED = re.compile(r"[+-]?0\d+|\d{19,}")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return loose(value) in MISSING_WORDS
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    return value.is_nan() if isinstance(value, decimal.Decimal) else is_missing_marker(value)


def spellings_of(number: float) -> set[float]:
    """A fraction that was stored in 32 bits is no longer quite the one that a user types."""
    is_fraction = abs(number) < 2**24 and number != int(number)
    return {number, float(np.float32(number))} if is_fraction else {number}


def as_number(value: Any) -> float | None:
    """Return the number that a value spells, if it spells one plainly."""
    if isinstance(value, str):
        text = value.strip()
        is_plain = PLAIN_NUMBER.fullmatch(text) and not ZERO_PADDED.fullmatch(text)
        return float(text) if is_plain else None
    return value if isinstance(value, int | float) else None
