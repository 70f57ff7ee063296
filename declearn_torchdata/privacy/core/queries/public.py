"""The base of every query, and of its parts."""

from typing import ClassVar

import numpy as np


class Public:
    """Its arrays are vectors of floats, or matrices where it says so.

    With other axes they could line up with the rows, and so mix them or fail by their number.
    """

    matrices: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            axes = 2 if name in self.matrices else 1
            if isinstance(value, np.ndarray) and (value.ndim, value.dtype) != (axes, np.float64):
                raise ValueError(f"{name} must be floats along {axes} axes")

    @property
    def widest(self) -> int:
        """The most values that one of its arrays has for a row, on the way to the blocks."""
        parts = (part for part in vars(self).values() if isinstance(part, Public))
        return max((part.widest for part in parts), default=0)
