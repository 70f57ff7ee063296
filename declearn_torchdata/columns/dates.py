"""What a single cell means as a date."""

import contextlib
import datetime
import math
from typing import Any

import numpy as np

from .types import plain

EPOCH = datetime.datetime(1970, 1, 1)
SECONDS_A_DAY = 86400


def seconds_of(value: Any, date_format: str | None, *, on_clock: bool = False) -> float:
    """Return the seconds since 1970, or NaN if it is no date. `on_clock` ignores a time zone."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if not isinstance(value, datetime.date):
        value = _parse(plain(value), date_format or "")
    if value is None or value != value:
        return math.nan
    if not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    value = value.replace(tzinfo=None) if on_clock else value
    return (value - EPOCH.replace(tzinfo=value.tzinfo and datetime.UTC)).total_seconds()


def _parse(value: Any, spelt: str) -> datetime.datetime | None:
    text = f"{value:.0f}" if isinstance(value, float) else str(value).strip()
    if bare_digits := text.isdigit():  # read as a number, it may have lost a leading zero
        text = text.zfill(len(EPOCH.strftime(spelt)))
    with contextlib.suppress(ValueError):
        date = datetime.datetime.strptime(text, spelt)
        return None if not spelt or (bare_digits and date.strftime(spelt) != text) else date
    # ISO dates are unambiguous beside any format that does not put the day before the month.
    with contextlib.suppress(ValueError):
        if text[4:5] == "-" and not spelt.startswith("%Y-%d"):
            return datetime.datetime.fromisoformat(text)
    return None


def unread_date(column: str, date_format: str | None) -> tuple[str, str]:
    """Return what is wrong with such a cell, and the fix."""
    return (
        f"which is not a date like {date_format or '2024-12-31'!r}",
        "Correct it, list it in missing_codes, or give this site's own spelling under [fields] of "
        f'its --site-file or in columns, as in {column} = {{ date_format = "%d/%m/%Y" }}',
    )
