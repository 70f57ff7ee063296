"""Stata, SAS and SPSS store a date as a count, and only its display format says of what.

Durations are left as they are stored, in seconds.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa

_SECOND, _DAY = 10**6, 86400 * 10**6  # in microseconds, as all times are here
_1582, _1960, _FIRST, _LAST = (
    np.datetime64(day, "us").astype(np.int64)
    for day in ("1582-10-14", "1960-01-01", "0001-01-01", "10000-01-01")
)
_ISO, _LANGUAGE = "(B|E|IS|ND)8601", "[A-Z]{3}DF"
_SAS = {
    "clock": f"TOD|TIMEAMPM|NLTIM(E|AP)|{_ISO}(T[MXZ]|LZ)",
    "seconds": f"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|NLDATM[A-Z]*"
    f"|{_ISO}(D[NTXZ]|LX)|{_LANGUAGE}DT",
    "days": "DATE|DAY|DOWNAME|JUL(DAY|IAN)|PDJUL[GI]|MON(NAME|TH|YY)|QTRR?|YEAR|YYMON|WEEKDAY"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQ[RZ]?)[BCDNPS]?|(YY)?WEEK[UVW]|(WEEK|WORD)DAT[EX]"
    f"|J?NENGO|MINGUO|H(EB)?DATE|NLDATE[A-Z]*|{_ISO}DA|{_LANGUAGE}(D[DEN]|DWN|M[NY]|W[DK]X)",
}
_SPSS = {"spss_time": "DATETIME|YMDHMS", "spss_date": "[AEJS]?DATE|(MO|Q|WK)YR"}
_STATA = {
    "days": "t?d",
    "milliseconds": "tc",
    "leaping": "tC",
    "weeks": "tw",
    "months": "tm",
    "quarters": "tq",
    "halves": "th",
}
_STEPS = {"days": _DAY, "milliseconds": 1000, "leaping": 1000}
_MONTHS = {"months": 1, "quarters": 3, "halves": 6}
_WITH_TIME = ("clock", "seconds", "spss_time", "milliseconds", "leaping")
_AFTER_LEAP_SECONDS = np.sort(
    np.array(
        [f"{year}-01" for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999)]
        + [f"{year}-07" for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997)]
        + ["2006-01", "2009-01", "2012-07", "2015-07", "2017-01"],
        "datetime64[us]",
    )
).astype(np.int64)


def with_dates(column: pa.Array, display: str | None, suffix: str) -> pa.Array | list[Any]:
    """A count that is no date of the years 1 to 9999 is a code, and stays as it is."""
    kind = _kind(display or "", suffix)
    if kind is None or column.type not in (pa.int64(), pa.float64()):
        return column
    counts = column.to_numpy(zero_copy_only=False).astype(float)
    is_date = np.abs(counts) * _STEPS.get(kind, _SECOND) < 2**62
    times = _times(np.where(is_date, counts, 0), kind)
    is_date &= (times >= _FIRST) & (times < _LAST)
    moments = pa.array(times, pa.timestamp("us"), mask=~is_date)
    if kind == "clock":  # such a format may also show a date's time
        short, fits = moments.cast(pa.time64("us")), (counts >= 0) & (counts < 86400)
    elif kind in _WITH_TIME:
        short, fits = moments, is_date
    else:  # such a format may hide a time
        short, fits = moments.cast(pa.date32()), is_date & (times % _DAY == 0)
    if not (odd := np.flatnonzero(~fits & ~np.isnan(counts))).size:
        return short
    cells = short.to_pylist()
    for row in odd:
        cells[row] = (moments if is_date[row] else column)[row].as_py()
    return cells


def _kind(display: str, suffix: str) -> str | None:
    if suffix == ".dta":
        return next((k for k, start in _STATA.items() if re.match(f"%-?{start}", display)), None)
    name, kinds = display.upper().rstrip("0123456789."), _SPSS if "sav" in suffix else _SAS
    return next((kind for kind, names in kinds.items() if re.fullmatch(names, name)), None)


def _times(counts: np.ndarray, kind: str) -> np.ndarray:
    """Return microseconds since 1970. A week, a month or a longer period gives its first day."""
    if kind == "weeks" or kind in _MONTHS:
        whole = np.floor(counts.clip(-(5 * 10**5), 5 * 10**5)).astype(np.int64)
        # Stata starts its 52 weeks anew each year.
        months, weeks = divmod(whole, 52) if kind == "weeks" else (whole, 0)
        starts = np.datetime64("1960-01") + months * _MONTHS.get(kind, 12)
        return starts.astype("datetime64[us]").astype(np.int64) + weeks * 7 * _DAY
    whole, part = np.divmod(counts, 1)
    step, origin = _STEPS.get(kind, _SECOND), _1582 if kind in _SPSS else _1960
    times = origin + whole.astype(np.int64) * step + np.rint(part * step).astype(np.int64)
    if kind == "leaping":
        leaps = _AFTER_LEAP_SECONDS + _SECOND * np.arange(len(_AFTER_LEAP_SECONDS))
        times -= _SECOND * leaps.searchsorted(times, side="right")
    return times
