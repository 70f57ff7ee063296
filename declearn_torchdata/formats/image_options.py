"""Checks on the options that images and volumes share."""

import math
import numbers
from typing import Any

import numpy as np

from ..errors import OptionError, show, whole_number

MAX_PIXELS = 80_000_000


def check_size(size: Any, sides: tuple[str, ...]) -> None:
    if size is None:
        return
    if not isinstance(size, tuple | list) or len(size) != len(sides):
        raise OptionError(f"size must be ({', '.join(sides)}), not {show(size)}.")
    for side in size:
        whole_number("Each side of size", side)


def check_range(name: str, bounds: Any) -> None:
    if bounds is None:
        return
    ends = np.array(bounds, object, ndmin=1).tolist()
    numeric = len(ends) == 2 and all(isinstance(end, numbers.Real) for end in ends)
    if not (numeric and 0 < float(ends[1]) - float(ends[0]) < math.inf):
        raise OptionError(f"{name} must be (low, high), finite and rising, not {show(bounds)}.")
