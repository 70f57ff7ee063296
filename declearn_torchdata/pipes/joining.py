"""Pair the samples of two sources by key."""

from typing import Any

import numpy as np

from ..errors import DataError, OptionError, show, show_some, warn
from ..sources.base import Source, name_row
from ..sources.combine import View, Zip
from .calls import keys_of


def join(left: Source, right: Source, key: Any, other_key: Any, unmatched: str) -> Source:
    if unmatched not in ("error", "drop"):
        raise OptionError(f'unmatched must be "error" or "drop", not {show(unmatched)}.')
    left_keys = keys_of(left, key, "join")
    position_of: dict[Any, int] = {}
    for position, value in enumerate(keys_of(right, other_key, "join")):
        if position_of.setdefault(value, position) != position:
            raise DataError(
                f"join: the key {show(value)} is a duplicate on the right, in "
                f"{name_row(right, position_of[value])} and {name_row(right, position)}. "
                "Use a key that tells them apart, or filter one out."
            )
    partners = np.array([position_of.get(value, -1) for value in left_keys], dtype=np.int64)
    lonely = np.flatnonzero(partners < 0).tolist()
    if lonely:
        found = (
            f"join: {len(lonely)} key(s) on the left are unmatched: "
            f"{show_some(left_keys[i] for i in lonely)}, the first in {name_row(left, lonely[0])}."
        )
        if unmatched == "error":
            raise DataError(
                f"{found} Keys on the right look like {show_some(position_of, 3)}. Correct the "
                'keys, or pass unmatched="drop".'
            )
        warn(f"{found} They are left out.")
        left = View(left, np.flatnonzero(partners >= 0))
    used = set(left_keys)
    if unused := [value for value in position_of if value not in used]:
        warn(f"join: {len(unused)} key(s) on the right are unmatched: {show_some(unused)}.")
    return Zip([left, View(right, partners[partners >= 0])])
