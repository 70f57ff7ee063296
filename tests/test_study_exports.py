"""In a file that types no column, one person's cells change nothing of how others' are read."""

import contextlib
import json
import sqlite3
import warnings
from functools import partial

import openpyxl
import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import declearn_torchdata as dt
from declearn_torchdata.dataset import persons_of
from declearn_torchdata.privacy.core.rows import Cohort
from declearn_torchdata.study.export import Export, encode, read_export

SCHEMA = dt.Schema(
    {
        "person": "pid",
        "x": {
            "crp": {"range": [-10, 2000], "missing": "flag", "missing_codes": ["<5"]},
            "dose": {"categories": ["1,5", "-2", "1", "true"], "other": True, "missing": "flag"},
        },
        "y": {"y": {"classes": ["no", "yes"]}},
    }
)
CELLS = {
    "pid": [7, "007", "1,000", 1000, 10**17 + 1, 10**17 + 2, "1.23E+17", 1.5, "1,5", "4e074085"],
    "crp": [3, 1.5, "1,5", "Inf", "1e999", "\N{MINUS SIGN}2", "NA", None, "<5", "1,250", "007"],
    "dose": [1, 1.5, "1,5", "1,50", "\N{MINUS SIGN}2", -2, True, None, "high"],
    "y": [0, 1, "no", "Yes"],
}
ROW = st.tuples(*map(st.sampled_from, CELLS.values()))
MARKS = [{}, {"decimal": ","}, {"thousands": ","}, {"decimal": ",", "numeric": ["crp"]}]


def write(path, rows):
    path.unlink(missing_ok=True)
    if path.suffix == ".csv":
        cells = (("" if cell is None else str(cell) for cell in row) for row in [CELLS, *rows])
        path.write_text("\n".join(map(";".join, cells)), "utf-8")
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(CELLS, row, strict=True))) for row in rows))
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [list(CELLS), *rows]:
            book.active.append(row)
        book.save(path)
    else:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE visits ({', '.join(CELLS)})")
            database.executemany("INSERT INTO visits VALUES (?, ?, ?, ?)", rows)


def served(path, rows, marks):
    """Return each row's person, features and label, or None if the file is refused."""
    write(path, rows)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        data = dt.TorchDataset(read_export(path, **marks), schema=SCHEMA)
        (x, y, _), persons = next(data.generate_batches(len(rows))), persons_of(data)
        return list(
            zip([persons.ids[c] for c in persons.codes], x.tolist(), y.tolist(), strict=True)
        )


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".db"])
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.lists(ROW, min_size=2, max_size=3), marks=st.sampled_from(MARKS))
@example(rows=[(1, "Inf", 1, 0), (2, "<5", 1, "no")], marks={})
@example(rows=[(1, 3, "1,5", 0), (2, 3, "high", 0)], marks={"decimal": ","})
@example(rows=[(1, 3, "\N{MINUS SIGN}2", 0), (2, 3, "high", 0)], marks={})
@example(rows=[(10**17 + 1, 3, 1, 0), ("1.23E+17", 3, 1, 0)], marks={})
@example(rows=[("1,000", 3, 1, 0), ("p1", 3, 1, 0)], marks={"thousands": ","})
def test_a_row_is_read_as_if_it_were_alone(tmp_path, suffix, rows, marks):
    path = tmp_path / f"export{suffix}"
    alone = [served(path, [row], marks) for row in rows]
    together = served(path, rows, marks)
    assert together == (None if None in alone else [row for (row,) in alone])


def test_cells_give_the_values_that_they_spell(tmp_path):
    rows = [(10**17 + 1, "Inf", "1,5", 0), (10**17 + 2, "995,0", "high", "yes")]
    assert served(tmp_path / "export.csv", rows, {"decimal": ","}) == [
        ("100000000000000001", [0, 1, 1, 0, 0, 0, 0, 0], 0),
        ("100000000000000002", [0, 0, 0, 0, 0, 0, 1, 0], 1),
    ]


def test_numeric_settles_a_doubtful_mark_by_no_other_cell(tmp_path):
    (file := tmp_path / "export.csv").write_text("a;b\n€ 1,25;1\n1.5;2\n")
    data = dt.TorchDataset(read_export(file, numeric=["a"]), x="a", dtype=torch.float64)
    assert next(data.generate_batches(2))[0].flatten().tolist() == [1.25, 1.5]
    file.write_text("a;b\n1,25;1\n1,250;2\n")
    with pytest.raises(ValueError, match="Line 3.*'1,250', not a number"):
        read_export(file, numeric=["a"])


def test_pseudonyms_that_look_like_powers_of_ten_are_persons_of_their_own(tmp_path):
    ids = ["4e074085", "5e074085", "0e123456", "0e654321", "ab12cd34"]
    rows = served(tmp_path / "export.csv", [(pid, 1, 1, 0) for pid in ids], {})
    assert [pid for pid, _, _ in rows] == ids


def test_a_category_that_numeric_lists_is_matched_by_its_number(tmp_path):
    (x,) = (x for _, x, _ in served(tmp_path / "a.csv", [(1, 1, "€ 1", 0)], {"numeric": ["dose"]}))
    assert x[2:] == [0, 0, 1, 0, 0, 0]


def test_a_date_that_looks_like_a_decimal_is_read_as_written(tmp_path):
    (file := tmp_path / "export.csv").write_text("in;out\n10.2020;11.2020\n")
    stay = {"days": ["in", "out"], "date_format": "%m.%Y", "centre": 0, "scale": 1}
    data = dt.TorchDataset(read_export(file), schema=dt.Schema({"x": {"stay": stay}}))
    assert next(data.generate_batches(1))[0].item() == 31


def test_one_persons_object_changes_no_other_cell(tmp_path):
    rows, marks = [(1, 1, 1.5, 0), (2, 1, {"other": "x"}, 0)], {"decimal": ","}
    file = tmp_path / "export.jsonl"
    assert served(file, rows, marks)[:1] == served(file, rows[:1], marks)
    assert served(file, rows, {"numeric": ["dose"]}) is None


@pytest.mark.parametrize(
    "rows",
    [
        '1,"a,0\n2,b,1\n3,c,0\n1,d",1\n4,e,0\n',
        '1,"fell, broke hip,0\n2,b,1\n3,c,0\n1,d",1\n',
        '1,"fell\n2,b,\n3,c,\n1,d",\n',
    ],
)
def test_one_persons_quotes_do_not_swallow_other_persons(tmp_path, rows):
    (file := tmp_path / "export.csv").write_text(f"id,note,y\n{rows}")
    with pytest.raises(ValueError, match="joins 4 lines.*one cell, pass quote='\"'"):
        read_export(file)
    with pytest.warns(UserWarning, match="joins 4 lines"):
        assert len(read_export(file, quote='"')) == rows.count("\n") - 3


def test_a_note_of_several_lines_is_one_cell(tmp_path):
    note = "Day 1, fever,\nDay 2, cough, and 1,200 ml\nof urine, at rest, twice"
    (file := tmp_path / "export.csv").write_text(f'id,note,y\n1,"{note}",0\n2,b,1\n')
    assert [row["note"] for row in read_export(file)] == [note, "b"]


def test_one_persons_extra_separator_shifts_no_column(tmp_path):
    rows = "id;age;note\nz;50;fell; broke hip;\np1;40;ok;\np2;41;ok;\n"
    (file := tmp_path / "export.csv").write_text(rows)
    with pytest.raises(ValueError, match="one more field than its header"):
        read_export(file)


def test_one_persons_empty_cell_recodes_no_false():
    rule = {"categories": ["true", "false"], "other": True, "missing": "flag"}
    rows = pa.table({"smokes": [None, False, True, False]})
    found = encode(dt.Schema({"x": {"smokes": rule}}), Export(rows))
    assert found.columns["x.smokes"][1:].tolist() == [1, 0, 1]


@pytest.mark.parametrize("read", [read_export, partial(dt.read_table, text=["pid"])])
@pytest.mark.parametrize("more", [[], ["p1"]])
def test_a_centres_first_and_tenth_patient_are_two_persons(tmp_path, read, more):
    ids = ["12.1", "12.10", *more]
    (file := tmp_path / "export.csv").write_text("pid,a\n" + "".join(f"{one},1\n" for one in ids))
    assert persons_of(dt.TorchDataset(read(file), x="a", person="pid")).ids == ids


def test_one_persons_fraction_changes_no_other_vector_or_side():
    def held_out(*more):
        vectors = [[2**24 + 1, number] for number in range(40)]
        found = encode(dt.Schema({"x": {"v": {"shape": [2]}}}), Export({"v": [*vectors, *more]}))
        cohort = Cohort(found.columns, found.persons, found.ids)
        cohort.hold_out(0.5, b"key")
        return set(map(tuple, cohort.side("held_out").vectors("x.v").T))

    assert held_out([0.5, 1]) - {(0.5, 1)} == held_out()
