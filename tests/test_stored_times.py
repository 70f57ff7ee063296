"""Dates, times and durations keep their values, under any display format."""

from datetime import UTC, date, datetime, time, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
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


def test_times_that_python_cannot_hold(tmp_path):
    last, never = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC), "294247-01-10T04:00:54.775807"
    cases = [
        (pa.timestamp("us", "Europe/Paris"), int(last.timestamp()) * 10**6, last),
        (pa.timestamp("us", "Nowhere/Known"), 0, datetime(1970, 1, 1, tzinfo=UTC)),
        (pa.timestamp("us"), 2**63 - 1, never),
        (pa.list_(pa.timestamp("us")), [2**63 - 1], [never]),
        (pa.struct({"to": pa.timestamp("us")}), {"to": 2**63 - 1}, {"to": never}),
        (pa.date32(), 2**31 - 1, "5881580-07-11"),
        (pa.time64("us"), 3600 * 10**6, time(1)),
        (pa.time64("us"), 30 * 3600 * 10**6, timedelta(hours=30)),
        (pa.duration("s"), -3600, timedelta(hours=-1)),
    ]
    for kind, stored, expected in cases:
        pq.write_table(pa.table({"a": pa.array([stored, None], kind)}), tmp_path / "t.parquet")
        assert [row["a"] for row in dt.read_table(tmp_path / "t.parquet")] == [expected, None]
