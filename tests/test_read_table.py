import gzip
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from helpers import assert_same, whole

import declearn_torchdata as dt
from declearn_torchdata.formats import text

CLEAN = "id,age,bmi,class\n007,50,21.5,well\n012,61,30,sické\n"
ROWS = [
    {"id": "007", "age": 50, "bmi": 21.5, "class": "well"},
    {"id": "012", "age": 61, "bmi": 30.0, "class": "sické"},
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return dt.read_table(tmp_path / name, **options)

    return read


def serve(table):
    return whole(dt.TorchDataset(table, x=["age", "bmi"], y="class", classes=["well", "sické"]))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace("\n", end) for end in ["\r\n", "\r", ",\n", "\n\n", "\n,,,\n", "\n \n,\n"]),
        *(CLEAN.replace(",", sep) for sep in [";", "\t", "|", ", ", ";  "]),
        "\n,,,\n" + CLEAN,
        CLEAN.replace("well\n", "well,\n"),
        CLEAN.replace("class\n", "class,\n"),
        CLEAN.replace("age", "age ").replace("50", "50 "),
        *(
            "".join(f'"{line}"\n'.replace(",", s) for line in CLEAN.split())
            for s in ['","', '", "']
        ),
    ],
)
def test_untidy_files_equal_the_clean_one(read, content):
    assert_same(list(read(content)), ROWS)


def test_gzip_and_parquet(read, tmp_path):
    assert list(read(gzip.compress(CLEAN.replace(",", "\t").encode()), "t.TSV.gz")) == ROWS
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert list(dt.read_table(tmp_path / "t.parquet")) == ROWS


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        ("Ward 7\n\n" + CLEAN, "skip_rows=2", {"skip_rows": 2}),
        ("Ward 7,,,\n" + CLEAN, "skip_rows=1", {"skip_rows": 1}),
        ("Ward,7,May,2020\n" + CLEAN, "skip_rows=1", {"skip_rows": 1}),
        (CLEAN.replace("class\n", "class\n,years,kg/m2,\n"), "units_row=True", {"units_row": True}),
        (EUROPEAN, 'decimal=","', {"decimal": ","}),
        (CLEAN.replace("21.5", "$21.50"), r'numeric=\["bmi"\]', {"numeric": ["bmi"]}),
        (CLEAN.encode("cp1252"), 'encoding="cp1252"', {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), 'encoding="utf-16"', {"encoding": "utf-16"}),
    ],
)
def test_the_message_names_an_option_that_works(read, content, advice, options):
    with pytest.raises(ValueError, match=advice):
        serve(read(content))
    assert_same(serve(read(content, **options)), serve(read(CLEAN)))


def test_grouped_digits_are_never_guessed(read):
    content = "a;b\n1.234;1,234\n2.000,5;7\n"
    assert read(content)[0] == {"a": "1.234", "b": "1,234"}
    assert read(content, decimal=",")[0] == {"a": "1.234", "b": 1.234}
    assert read(content, decimal=",", thousands=".")[1]["a"] == 2000.5
    assert read(content, thousands=",")[0]["b"] == 1234


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "inf", "-Infinity", "3O"])
@pytest.mark.parametrize(("above", "line"), [("", 3), ('\n"a\nb",1,1,well\n', 6)])
def test_a_bad_number_is_named_by_line_and_column(read, cell, above, line):
    content = CLEAN.replace("012,61,30", f"{above}012,61,{cell}") + "1,1,1,well\n"
    with pytest.raises(ValueError, match=f"line {line} of 't.csv'\\), column 'bmi'"):
        serve(read(content))


def test_text_stays_as_written_and_types_hold_for_the_whole_file(read):
    table = read("a,b,c,d,e\n" + "1,1,NA,2020-01-02,1\n" * 5000 + f"x,1.5,true,0x1F,{10**20}\n")
    assert_same(table[0], {"a": "1", "b": 1.0, "c": "NA", "d": "2020-01-02", "e": "1"})
    assert read("a,b\n1,2\n" * 1 + "3,4\n" * 100 + "007,5\n")[0]["a"] == "1"


def test_declared_words_are_not_mistaken_for_gaps(read):
    table = read("stage,flag,y\nnone,TRUE,0\n2,false,1\n")
    data = dt.TorchDataset(table, y="y", categories={"stage": ["none", "1", "2"]})
    assert_same(whole(data)[0], torch.tensor([[1.0, 0, 0, 1], [0, 0, 1, 0]]))


def test_unused_columns_cannot_fail(read):
    table = read(f",note,note,age,bmi,class\n0,{'x' * 200_000},inf,1,2,well\n")
    assert serve(table)[0].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="no name"):
        dt.TorchDataset(table, y="class")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no data rows"),
        ("a,b\n,\n\n", "no data rows"),
        (CLEAN + "1,2\n", "Line 4 .* has 2 fields"),
        (CLEAN + "1,2,3,4,5\n", "Line 4 .* has 5 fields"),
        (CLEAN.replace("well", '"well'), "Line 2 .*quotes"),
        ("a,b;c\n1,2;3\n", "sep="),
    ],
)
def test_broken_files(read, content, words):
    with pytest.raises(ValueError, match=words):
        read(content)


def test_the_size_limit(read):
    with pytest.raises(ValueError, match="max_bytes"):
        read(gzip.compress(b"a,b\n" + b"1,2\n" * 10**5), "t.csv.gz", max_bytes=10**4)


def test_a_missing_header_is_warned_of(tmp_path):
    (path := tmp_path / "t.csv").write_text("5.1,3.5,4,cat\n4.9,3.0,2,dog\n")
    with pytest.warns(UserWarning, match="looks like data"):
        dt.read_table(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("header", ["0,1,2", "450,500,550", "label,7,3"])
def test_numbers_can_be_names(tmp_path, header):
    (path := tmp_path / "t.csv").write_text(f"{header}\n" + "1.5,2.5,3.5\n" * 5)
    assert list(dt.read_table(path)[0]) == header.split(",")


def test_another_format_is_refused(tmp_path):
    (path := tmp_path / "t.json").write_text('{"a": 1, "b": 2}\n' * 3)
    with pytest.raises(ValueError, match="not a CSV"):
        dt.read_table(path)


def test_a_plus_sign(tmp_path):
    (path := tmp_path / "t.csv").write_text("y,phone,z\n+1,+33612345678,+1\n-1,+33612345679,.5\n")
    assert repr(dt.read_table(path)[0]) == "{'y': 1, 'phone': '+33612345678', 'z': 1.0}"


def test_a_file_that_is_too_large_is_measured_and_not_held(read, monkeypatch):
    monkeypatch.setattr(text, "_READ_BYTES", 2**14)
    monkeypatch.setattr(text, "_MEASURE_FROM", 2**16)
    content = gzip.compress(b"a,b\n" + b"1,2\n" * 2**21)
    tracemalloc.start()
    with pytest.raises(ValueError, match="max_bytes"):
        read(content, "t.csv.gz", max_bytes=2**23)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21
    assert len(read(gzip.compress(b"a,b\n" + b"1,2\n" * 2**15), "t.csv.gz")) == 2**15
