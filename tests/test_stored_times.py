"""Dates, times and durations keep their values, under any display format."""

from datetime import date, datetime, time

import pandas as pd
import pyreadstat
import pytest

import declearn_torchdata as dt

DAY, NOON = date(2020, 1, 31), datetime(2020, 1, 31, 12, 0, 0, 250_000)
SAS_NOON = (NOON - datetime(1960, 1, 1)).total_seconds()
SPSS_DAY = (DAY - date(1582, 10, 14)).days * 86400
HOURS = {hours * 3600: hours * 3600 for hours in (6, 30, -1)}
STORED = {
    "xpt": {
        "DATE9. EURDFDD10. NLDATE20. WORDDATE18. MONYY7. YYQ6. E8601DA10. YYMMDDN8. YEAR4.": {
            21945: DAY,
            -1: date(1959, 12, 31),
            21945.5: datetime(2020, 1, 31, 12),
            99999999: 99999999.0,
            1e70: pytest.approx(1e70),
        },
        "DATETIME20.2 DTDATE9. E8601DN10. E8601DZ25. NLDATM30. DEUDFDT20.": {SAS_NOON: NOON},
        "TOD8. TIMEAMPM11.": {3600: time(1), SAS_NOON: NOON},
        "TIME8. HHMM5. MMSS5. HOUR2. BEST12. DAYSFMT.": HOURS,
    },
    "sav": {
        "DATE11 ADATE10 EDATE10 SDATE10 JDATE7 MOYR8 QYR8 WKYR10": {SPSS_DAY: DAY},
        "DATETIME23.2": {SPSS_DAY + 43200.25: NOON},
        "TIME8 DTIME11": HOURS,
        "MONTH9 WKDAY9": {3: 3},
    },
    "dta": {
        "%td %d %tdDD/NN/CCYY %-tdnn/dd/CCYY %dM_d,_CY": {21945: DAY, 99999999: 99999999},
        "%tc %tcHH:MM %tcDDmonCCYY": {SAS_NOON * 1000: NOON},
        "%tC": {(SAS_NOON + 27) * 1000: NOON, 0: datetime(1960, 1, 1)},
        "%tw": {60 * 52 + 1: date(2020, 1, 8), -1: date(1959, 12, 24), 10**9: 10**9},
        "%tm %tmCCYY-NN": {721: date(2020, 2, 1)},
        "%tq": {241: date(2020, 4, 1)},
        "%th": {121: date(2020, 7, 1)},
        "%ty %9.0g": {2020: 2020},
    },
}


def write(path, frame, formats):
    writer = getattr(pyreadstat, "write_" + path.suffix[1:].replace("xpt", "xport"))
    writer(frame, path, variable_format=formats)
    return path


@pytest.mark.parametrize("suffix", STORED)
def test_display_formats(tmp_path, suffix):
    for displays, expected in STORED[suffix].items():
        formats = {f"c{at}": display for at, display in enumerate(displays.split())}
        frame = pd.DataFrame(dict.fromkeys(formats, [None, *expected]), dtype=float)
        rows = list(dt.read_table(write(tmp_path / f"t.{suffix}", frame, formats)))
        for name, display in formats.items():
            assert [row[name] for row in rows] == [None, *expected.values()], display


def test_a_code_among_dates_can_be_declared_missing(tmp_path):
    frame = pd.DataFrame({"came": [21945.0, 21945.0], "left": [21950.0, 99999999.0]})
    table = dt.read_table(write(tmp_path / "t.xpt", frame, dict.fromkeys(frame, "MONYY7.")))
    rule = {"days": ["came", "left"], "range": [0, 20], "centre": 0, "scale": 1}
    with pytest.raises(ValueError, match="'left'.* holds 99999999"):
        next(dt.TorchDataset(table, schema=dt.Schema({"x": {"stay": rule}})).generate_batches(2))
    rule |= {"missing_codes": [99999999], "missing": "drop"}
    with pytest.warns(UserWarning):
        data = dt.TorchDataset(table, schema=dt.Schema({"x": {"stay": rule}}))
    assert next(data.generate_batches(1))[0].tolist() == [[5]]


def test_a_business_calendar_is_warned_of(tmp_path):
    path = write(tmp_path / "t.dta", pd.DataFrame({"day": [3.0]}), {"day": "%tbward"})
    with pytest.warns(UserWarning, match="'day'.*business calendar"):
        assert dt.read_table(path)[0] == {"day": 3}


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather"])
def test_periods(tmp_path, writer):
    frame = pd.DataFrame({"month": pd.PeriodIndex(["2020-02", None], freq="M")})
    getattr(frame, writer)(path := tmp_path / f"t.{writer[3:]}")
    assert [row["month"] for row in dt.read_table(path)] == [datetime(2020, 2, 1), None]
