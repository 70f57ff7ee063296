"""Every format gives the table that CSV gives, as it was stored, and within max_bytes."""

import contextlib
import datetime
import json
import lzma
import sqlite3
import struct
import sys
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pyreadstat
import pytest
import torch
from helpers import pack

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError, on_command_line
from declearn_torchdata.formats.tables import is_parquet_folder
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.run_folder import save_model

FRAME = pd.DataFrame(
    {
        "pid": ["007", "008", "010", "011"],
        "age": [61, 47, 0, 80],
        "dose": [0.1, None, 70.3, 2.0],
        "ward": ["é", "b", "b", "é"],
        "died": [0, 1, 1, 0],
    }
)
LONG_ID = 2**53 + 1


def to_sqlite(frame, path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        frame.to_sql(f"t{len(frame)}", database, index=False)


def to_stream(frame, path):
    table, options = pa.table(frame), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(path, table.schema, options=options) as writer:
        writer.write(table)


WRITERS = {
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.ndjson.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.parquet": pd.DataFrame.to_parquet,
    "t.feather": pd.DataFrame.to_feather,
    "polars.arrow": lambda frame, path: pl.from_pandas(frame).write_ipc(path, compression="zstd"),
    "stream.arrow": to_stream,
    "t.sqlite": to_sqlite,
    "t.dta": pyreadstat.write_dta,
    "t.xpt": pyreadstat.write_xport,
    "t.sav": pyreadstat.write_sav,
    "t.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
}


def columns(table):
    rows = list(table)
    return {key: [row[key] for row in rows] for key in rows[0]}


def batch(table):
    options = {"exclude": ["pid"], "categories": {"ward": ["é", "b"]}, "missing": -1}
    return next(dt.TorchDataset(table, y="died", **options).generate_batches(4))[:2]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.filterwarnings("ignore:Filled")
@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_what_csv_gives(tmp_path, name):
    FRAME.to_csv(csv := tmp_path / "t.csv", index=False)
    WRITERS[name](FRAME, path := tmp_path / name)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(path, name)
    for place in (path, dt.list_files(tmp_path / "all.zip")[0]):
        assert repr(list(dt.read_table(place))) == repr(list(dt.read_table(csv)))
    torch.testing.assert_close(
        batch(dt.read_table(path)), batch(dt.read_table(csv)), rtol=0, atol=0
    )
    row = dt.read_table(path, numeric=["pid"], text=["age", "dose"])[0]
    assert (row["pid"], row["age"], row["dose"]) == (7, "61", "0.1")
    with pytest.raises(ValueError, match=r"(Row 1|Line \d) of .*'ward' holds 'é'"):
        dt.read_table(path, numeric=["ward"])


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_keeps_to_max_bytes_and_names_damage(tmp_path, name):
    WRITERS[name](pd.DataFrame({"note": ["x" * 200] * 2000}), path := tmp_path / name)
    assert len(dt.read_table(path, max_bytes=2_000_000)) == 2000
    with pytest.raises(ValueError, match="max_bytes"):
        dt.read_table(path, max_bytes=300_000)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match=name):
        dt.read_table(path)


@pytest.mark.parametrize(
    "name", ["t.xlsx", "t.jsonl", "t.parquet", "t.feather", "t.sqlite", "t.sav"]
)
def test_a_format_is_predicted_from(tmp_path, name):
    schema = {"x": {"age": {"range": [0, 100]}}, "y": {"died": {"classes": [0, 1]}}}
    study = study_of({"name": "s", "sites": ["a"], "schema": schema, "privacy": {"epsilon": 1}})
    module = build_model(study)[0]
    torch.nn.init.ones_(module.linear.weight)
    save_model(run := tmp_path / "run", study, module)
    FRAME.to_csv(csv := tmp_path / "t.csv", index=False)
    WRITERS[name](FRAME, path := tmp_path / name)
    ours, expected = (dt.predict(run, place, keep=["pid", "age"]) for place in (path, csv))
    pd.testing.assert_frame_equal(ours, expected)


def test_stated_marks_read_stored_text(tmp_path):
    pq.write_table(pa.table({"dose": ["1,5"], "code": ["12"]}), path := tmp_path / "t.parquet")
    assert dt.read_table(path, decimal=",")[0] == {"dose": 1.5, "code": "12"}


def test_an_option_of_another_format(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    FRAME.to_parquet(tmp_path / "t.parquet")
    for name, option in [("t.csv", {"sheet": 0}), ("t.parquet", {"header": False})]:
        with pytest.raises(ValueError, match="does not apply"):
            dt.read_table(tmp_path / name, **option)
    with pytest.warns(UserWarning, match="skip_rows.*no effect"):
        assert len(dt.read_table(tmp_path / "t.parquet", skip_rows=1)) == 4


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("t.xlsx", "python_calamine", "excel"), ("t.sav", "pyreadstat", "stats")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"\[{extra}\]"):
        dt.read_table(tmp_path / name)


def test_sheets(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Lyon=[["a"], [1]], **{"2024": [["a"], [2]]})
    with pytest.raises(ValueError, match='sheet="Lyon"'):
        dt.read_table(path)
    found = [dt.read_table(path, sheet=s)[0]["a"] for s in ("lyon", 1, "1", 2, "2024", 2024)]
    assert found == [1, 1, 1, 2, 2, 2]
    with pytest.raises(ValueError, match="no sheet '9'"):
        dt.read_table(path, sheet=9)


def test_a_sheet_as_people_type_it(tmp_path):
    day = datetime.datetime(2020, 1, 2)
    rows = [[], ["Ward\nreport"], [], ["dose", "seen\non", "code"], [1.5, day, "007"], []]
    rows += [["2,5", day.replace(hour=9), 12], ["n/a", None, "a\nb"]]
    path = workbook(tmp_path / "t.xlsx", data=[[None, *row] for row in rows])
    with pytest.raises(ValueError, match="skip_rows=3"):
        dt.read_table(path)
    assert columns(dt.read_table(path, skip_rows=3, decimal=",")) == {
        "dose": [1.5, 2.5, None],
        "seen on": ["2020-01-02", "2020-01-02 09:00:00", None],
        "code": ["007", "12", "a\nb"],
    }
    with pytest.raises(ValueError, match="Line 8 of"):
        dt.read_table(path, skip_rows=3, numeric=["code"])


def test_a_sheet_with_no_header(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[[63, 1.5], [41, 2.5]])
    table = dt.read_table(path, header=False, names=["a", "b"])
    assert columns(table) == {"a": [63, 41], "b": [1.5, 2.5]}
    with pytest.warns(UserWarning, match="header"):
        dt.read_table(path)


def test_a_row_of_totals(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["id", "n"], ["a", 1], ["b", 2], ["Total", 3]])
    with pytest.warns(UserWarning, match="Line 4 .* 'Total'"):
        assert len(dt.read_table(path)) == 3


def test_a_small_workbook_that_expands(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", data=[["a"], [1]]))
    book["data"]["XFD1048576"].number_format = "0.0"  # a style alone takes no room
    book.save(path)
    assert len(dt.read_table(path)) == 1
    book["data"]["XFD1048576"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="column XFD and row 1048576"):
        dt.read_table(path)


def test_json_lines(tmp_path):
    def read(rows):
        (path := tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
        return columns(dt.read_table(path))

    usual = {"n": 1, "day": "2020-01-02", "code": "12"}
    assert read([usual] * 300) == {key: [value] * 300 for key, value in usual.items()}
    late = read([usual] * 300 + [{"new": True, "n": 0.5}])
    assert list(late) == [*usual, "new"] and late["new"][-2:] == [None, True]
    for values, expected in [
        ([1, "2.5", "NA"], [1.0, 2.5, None]),
        ([1, "high", True], ["1", "high", "True"]),
        ([LONG_ID, float("nan"), None], [LONG_ID, None, None]),
        ([0.5] * 300 + [LONG_ID], None),
        ([2**64, 1], None),
        ([{"a": 1}, {"b": 2}], None),
    ]:
        assert read({"v": value} for value in values)["v"] == (expected or values)
    assert [v.tolist() for v in read([{"v": [1, 2]}, {"v": [3]}])["v"]] == [[1, 2], [3]]


@pytest.mark.parametrize("line", ["[1]", "null", '{"a": 1', '{"a": 1, "a": 2}'])
def test_a_bad_json_line_is_named(tmp_path, line):
    (path := tmp_path / "t.jsonl").write_text('{"a": 1}\n' * 300 + line)
    with pytest.raises(ValueError, match="Line 301 of"):
        dt.read_table(path)


def test_json_keys_that_never_repeat(tmp_path):
    (path := tmp_path / "t.jsonl").write_text("".join(f'{{"k{i}": 1}}\n' for i in range(5000)))
    with pytest.raises(ValueError, match="max_bytes"):
        dt.read_table(path, max_bytes=10**6)


def test_sqlite_queries(tmp_path):
    to_sqlite(FRAME, path := tmp_path / "a ?#.db")
    to_sqlite(FRAME[:2].astype(str), path)
    with pytest.raises(ValueError, match="SELECT . FROM `t4`"):
        dt.read_table(path)
    assert columns(dt.read_table(path, query="SELECT age FROM `t2`")) == {"age": [61, 47]}
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    for query in (endless, "SELECT zeroblob(900000000)"):
        with pytest.raises(ValueError, match="max_bytes"):
            dt.read_table(path, query=query, max_bytes=10_000)


def test_sqlite_columns_of_mixed_types(tmp_path):
    to_sqlite(FRAME, path := tmp_path / "t.db")
    query = f"VALUES (1, 0.5, {LONG_ID}, 'a'), ('NA', {LONG_ID}, 0.5, x'00')"
    found = list(columns(dt.read_table(path, query=query)).values())
    assert found == [[1, None], [0.5, LONG_ID], [LONG_ID, 0.5], ["a", b"\0"]]


def test_sqlite_is_never_written(tmp_path):
    to_sqlite(FRAME, path := tmp_path / "t.db")
    before, other = path.read_bytes(), tmp_path / "other.db"
    writes = ["DELETE FROM t4 RETURNING *", "SELECT 1; DROP TABLE t4", "PRAGMA user_version = 3"]
    for place in (path, dt.list_files(tmp_path, "t.db")[0]):
        for query in [*writes, f"ATTACH '{other}' AS o", f"VACUUM INTO '{other}'"]:
            with pytest.raises(ValueError, match="read-only"):
                dt.read_table(place, query=query)
    assert path.read_bytes() == before and not other.exists()


def test_labels_stay_codes_and_declared_codes_are_missing(tmp_path):
    frame, labels = pd.DataFrame({"sex": [1, 2, 99]}), {"sex": {1: "m", 2: "f"}}
    pyreadstat.write_sav(
        frame, sav := tmp_path / "t.sav", variable_value_labels=labels, missing_ranges={"sex": [99]}
    )
    frame = pd.DataFrame({"sex": [1, 2, "a"]})
    pyreadstat.write_dta(frame, dta := tmp_path / "t.dta", missing_user_values={"sex": ["a"]})
    assert columns(dt.read_table(sav)) == columns(dt.read_table(dta)) == {"sex": [1, 2, None]}


def test_a_folder_of_parts(tmp_path):
    folders = ["site=a%2Fb/year=9", "site=a%2Fb/year=10", "site=c/year=__HIVE_DEFAULT_PARTITION__"]
    for number, (folder, kind) in enumerate(zip(folders, ["int8", "int64", "float"], strict=True)):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"n": pa.array([number], kind)}), tmp_path / folder / "000_0")
    for name in ("_SUCCESS", ".part.parquet.crc", "README.md"):
        (tmp_path / name).touch()
    assert is_parquet_folder(tmp_path)
    expected = {"n": [0, 1, 2], "site": ["a/b", "a/b", "c"], "year": [9, 10, None]}
    assert columns(dt.read_table(tmp_path)) == expected
    FRAME.to_parquet(tmp_path / "visits.parquet")
    with pytest.raises(ValueError, match="not parts of one table"):
        dt.read_table(tmp_path)
    (tmp_path / "cat.png").touch()
    assert not is_parquet_folder(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        dt.read_table(tmp_path)


def test_parts_share_max_bytes(tmp_path):
    for number in range(10):
        pq.write_table(pa.table({"n": np.zeros(1000)}), tmp_path / f"{number}.parquet")
    with pytest.raises(ValueError, match="max_bytes"):
        dt.read_table(tmp_path, max_bytes=50_000)


def test_parquet_checksums_and_far_dates(tmp_path):
    stored = {"a": [1.5, 2.5], "until": [datetime.datetime(y, 12, 31) for y in (1, 9999)]}
    how = {"write_page_checksum": True, "use_deprecated_int96_timestamps": True}
    pq.write_table(pa.table(stored), path := tmp_path / "t.parquet", compression="none", **how)
    assert columns(dt.read_table(path)) == stored
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", 2.5), struct.pack("<d", 40)))
    with pytest.raises(ValueError, match="checksum"):
        dt.read_table(path)


TEXTS = pa.array(["x" * 10_000] * 500)
BY_PREFIX = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.mark.parametrize(
    ("suffix", "column", "how"),
    [
        ("parquet", TEXTS, {}),
        ("parquet", TEXTS, BY_PREFIX),
        ("parquet", pa.ListArray.from_arrays([0, 500], TEXTS), {}),
        ("parquet", pa.StructArray.from_arrays([TEXTS], ["a.b"]), {}),
        ("parquet", pa.array([np.zeros(500_000)]), {}),
        ("feather", TEXTS.dictionary_encode(), {}),
        ("feather", pc.run_end_encode(TEXTS), {}),
        ("feather", pa.ListViewArray.from_arrays([0] * 500, [1] * 500, TEXTS[:1]), {}),
        ("feather", pa.nulls(5_000_000), {}),
    ],
    ids=range(9),
)
def test_repeats_count_in_full(tmp_path, suffix, column, how):
    write = pq.write_table if suffix == "parquet" else pyarrow.feather.write_feather
    write(pa.table({"a": column}), path := tmp_path / f"t.{suffix}", **how)
    assert path.stat().st_size < 100_000 and len(dt.read_table(path, max_bytes=10**7))
    with pytest.raises(ValueError, match="max_bytes"):
        dt.read_table(path, max_bytes=10**6)


def tensors(kind, values, **layout):
    storage = pa.array(values, pa.list_(kind, len(values[0])))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(kind, **layout), storage)


def test_arrow_columns_keep_their_values(tmp_path):
    lists = pa.array([[1], None, [2, 3]], pa.list_view(pa.int64()))
    cases = [
        (pa.array([b"a", None], pa.binary_view()), None),
        (pa.array([["a"], None], pa.large_list(pa.string_view())), None),
        (pa.array([{"a": "b"}, None], pa.struct({"a": pa.string_view()})), None),
        (pa.array(["a", None], pa.string_view()).dictionary_encode(), None),
        (pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())), None),
        (pa.array([[], []]), None),
        (pa.array([bytes(16)], pa.binary(16)), None),
        (lists, None),
        (lists.take([2, 0]), None),
        (pc.run_end_encode(pa.array([1, 1, None, LONG_ID]))[1:], None),
        (pa.array(np.float16([1.5, 2])), [1.5, 2.0]),
        (pa.array(np.float16([1.5, 2]), mask=np.array([False, True])), [1.5, None]),
        (pa.array([1, 0], pa.int8()).cast(pa.bool8()), [True, False]),
        (tensors(pa.bool_(), [[True, False]], shape=[2]), None),
        (tensors(pa.int8(), [[1, 2]], shape=[1, 2], permutation=[1, 0]), [[[1], [2]]]),
        (pa.array([Decimal("70.3"), 0], pa.decimal128(38, 18)), [70.3, 0.0]),
        (pa.array([3, None], pa.decimal128(10, 0)), [3, None]),
        (pa.array([LONG_ID, None], pa.decimal128(38, 10)), [LONG_ID, None]),
        (pa.array([10**20 + 1], pa.decimal128(38, 0)), [str(10**20 + 1)]),
        (pa.array([[Decimal("0.5")]]), [[0.5]]),
    ]
    for column, expected in cases:
        table = pa.table({"a": pa.chunked_array([column, column])})
        pyarrow.feather.write_feather(table, path := tmp_path / "t.feather")
        for pipe in (dt.Pipe(table), dt.read_table(path)):
            found = [v.tolist() if hasattr(v, "tolist") else v for v in columns(pipe)["a"]]
            assert repr(found) == repr((expected or column.to_pylist()) * 2), column.type


def test_long_ids_in_frames():
    wide = pl.DataFrame({"a": pl.Series([LONG_ID, None], dtype=pl.Int128)})
    for frame in (wide, pd.DataFrame({"a": [Decimal(LONG_ID), None]})):
        assert columns(dt.Pipe(frame)) == {"a": [LONG_ID, None]}


@pytest.mark.parametrize("version", [5, 8])
def test_an_xport_file_that_is_cut_short(tmp_path, version):
    frame = pd.DataFrame({"x": np.arange(1, 100) / 7, "note": "abc"})
    pyreadstat.write_xport(frame, path := tmp_path / "t.xpt", file_format_version=version)
    assert len(dt.read_table(path)) == 99
    content = path.read_bytes()
    for lost in (3, 80, 163):
        path.write_bytes(content[:-lost])
        with pytest.raises(DataError, match="cut short"):
            dt.read_table(path)


def test_a_listed_database_has_the_rows_of_its_log(tmp_path):
    to_sqlite(FRAME, path := tmp_path / "t.db")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("INSERT INTO t4 SELECT * FROM t4")
        database.commit()
        assert len(dt.read_table(dt.list_files(tmp_path, "t.db")[0])) == 8


def test_a_misspelt_column_in_double_quotes(tmp_path):
    to_sqlite(FRAME.rename(columns={"age": 'a"`ge'}), path := tmp_path / "t.db")
    query = """SELECT "a""`ge" /* "x" */, '"y"' AS [z"] FROM "t4" LIMIT 1 -- "w" """
    assert columns(dt.read_table(path, query=query)) == {'a"`ge': [61], 'z"': ['"y"']}
    for query in ('SELECT "dos" FROM t4', 'SELECT dose FROM t4 WHERE "dos" > 1'):
        with pytest.raises(DataError, match="no such column: dos.*single quotes"):
            dt.read_table(path, query=query)


@pytest.mark.parametrize("name", WRITERS)
def test_an_archived_table_is_measured_before_it_is_read(tmp_path, monkeypatch, name):
    WRITERS[name](FRAME, path := tmp_path / name)
    file = dt.list_files(pack(tmp_path, "zip", {name: path.read_bytes()}))[0]
    assert len(dt.read_table(file)) == 4
    monkeypatch.delattr(type(file), "read_bytes")
    with pytest.raises(DataError, match="max_bytes"):
        dt.read_table(file, max_bytes=20)


@pytest.mark.parametrize("name", ["x.parquet.gzip", "x.parq", "x.snappy", "x"])
def test_other_names_for_parquet(tmp_path, name):
    FRAME.to_parquet(tmp_path / name, compression="gzip")
    assert len(dt.read_table(tmp_path / name)) == len(dt.read_table(tmp_path)) == 4
    (tmp_path / "genes").write_text("PAR1\tPAR2\n1\t2\n")
    assert columns(dt.read_table(tmp_path / "genes")) == {"PAR1": [1], "PAR2": [2]}


def test_xz(tmp_path):
    (path := tmp_path / "a.csv.xz").write_bytes(content := lzma.compress(b"a,b\n1,2\n"))
    assert columns(dt.read_table(path)) == {"a": [1], "b": [2]}
    for damaged in (content[:-20], content[1:]):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match="xz. cannot be read"):
            dt.read_table(path)


def test_the_command_line_spells_max_bytes(tmp_path):
    workbook(path := tmp_path / "t.xlsx", a=[["a"], *[[]] * 500, [None] * 500 + [1]])
    token = on_command_line.set(True)
    try:
        for limit in (10, 10**6):
            with pytest.raises(DataError, match="--max-bytes"):
                dt.read_table(path, max_bytes=limit)
    finally:
        on_command_line.reset(token)


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_parts_of_which_one_stores_its_index(tmp_path, names):
    frame = FRAME[["age", "died"]]
    frame.to_parquet(tmp_path / f"{names[0]}.parquet")
    frame.iloc[[0, 1, 3]].to_parquet(tmp_path / f"{names[1]}.parquet")
    data = dt.TorchDataset(dt.read_table(tmp_path), y="died")
    assert next(iter(data.generate_batches(7)))[0].shape == (7, 1)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("latin-1", ["Orléans", "é"]), ("cp1255", ["זכר", "נקבה"]), ("mac_roman", ["é", "ü"])],
)
def test_encodings_have_the_names_of_python(tmp_path, encoding, words):
    marks = ["Q" * 8, "Z" * 8]
    for name in ("t.xpt", "t.sav", "t.dta"):
        WRITERS[name](pd.DataFrame({"a": marks}), path := tmp_path / name)
        for mark, word in zip(marks, words, strict=True):
            stored = word.encode(encoding).ljust(8)
            path.write_bytes(path.read_bytes().replace(mark.encode(), stored))
        assert [row["a"].strip() for row in dt.read_table(path, encoding=encoding)] == words
    with pytest.raises(DataError, match="another encoding"):
        dt.read_table(tmp_path / "t.xpt")


def test_a_file_that_says_it_is_in_hebrew(tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"a": ["QQQ", "ZZZ"]}), path := tmp_path / "t.sav")
    content = path.read_bytes().replace(struct.pack("<i", 65001), struct.pack("<i", 1255))
    content = content.replace(b"\5\0\0\0UTF-8", b"\14\0\0\0windows-1255")
    path.write_bytes(content.replace(b"QQQ", "זכר".encode("cp1255")))
    assert columns(dt.read_table(path)) == {"a": ["זכר", "ZZZ"]}


def test_text_in_old_stata(tmp_path):
    frame, path = pd.DataFrame({"a": ["XX", "Y"], "note": "XXZ"}), tmp_path / "t.dta"
    frame.to_stata(path, version=117, convert_strl=["note"], write_index=False)
    path.write_bytes(path.read_bytes().replace(b"XX", "я".encode()).replace(b"Y", b"\xe9"))
    assert columns(dt.read_table(path)) == {"a": ["я", "é"], "note": ["яZ"] * 2}
    path.write_bytes(path.read_bytes().replace(b"Z", b"\xe9"))
    with pytest.raises(DataError, match="strL.*unicode translate"):
        dt.read_table(path)


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_of_several_data_sets(tmp_path, version):
    pyreadstat.write_xport(FRAME, path := tmp_path / "t.xpt", file_format_version=version)
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(DataError, match="several data sets"):
        dt.read_table(path)


@pytest.mark.parametrize("log", ["metadata/v2.metadata.json", "_delta_log/0.json", ".hoodie/x"])
def test_a_table_that_keeps_deleted_rows(tmp_path, log):
    root = tmp_path / "lake" / "visits"
    (root / "data").mkdir(parents=True)
    FRAME.to_parquet(root / "data" / "0.parquet")
    (root / log).parent.mkdir()
    (root / log).touch()
    for folder in (root, root / "data", root.parent):
        with pytest.raises(DataError, match="since deleted"):
            dt.read_table(folder)


def test_reading_a_database_writes_nothing_beside_it(tmp_path):
    to_sqlite(FRAME, path := tmp_path / "t.db")
    assert len(dt.read_table(path)) == 4 and list(tmp_path.iterdir()) == [path]
    with pytest.raises(DataError, match="no such table.*lists the tables"):
        dt.read_table(path, query="SELECT * FROM visits")


@pytest.mark.parametrize("name", sorted(set(WRITERS) - {"t.jsonl", "stream.arrow"}))
def test_a_format_under_the_name_of_text(tmp_path, name):
    WRITERS[name](FRAME, path := tmp_path / name)
    for encoding in ("utf-8", "latin-1"):
        with pytest.raises(DataError, match="not a table in plain text"):
            path = path.rename(tmp_path / "t.csv")
            dt.read_table(path, encoding=encoding)
