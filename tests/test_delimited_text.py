"""Delimited text as sites have it: no header, odd separators, stray quotes and mixed marks."""

import re
import shutil
import warnings

import pyarrow as pa
import pytest
import torch
from helpers import assert_same, whole

import declearn_torchdata as dt
from declearn_torchdata.errors import on_command_line

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = "age,bmi,y\n50,21.5,0\n61,30.25,1\n"
ROWS = [{"age": 50, "bmi": 21.5, "y": 0}, {"age": 61, "bmi": 30.25, "y": 1}]
BARE = CLEAN.partition("\n")[2]
NAMES = ["age", "bmi", "y"]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.txt").write_bytes(content.encode())
        return dt.read_table(tmp_path / "t.txt", **options)

    return read


def lines(template, count=12):
    return "".join(template.format(i=i, odd=i % 2, age=50 + i) + "\n" for i in range(count))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("GZ", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4"), ("br", "brotli")],
)
def test_every_compression_is_read_and_bounded(tmp_path, suffix, codec):
    with pa.output_stream(path := tmp_path / f"t.csv.{suffix}", compression=codec) as stream:
        stream.write((CLEAN + "\n" * 5000).encode())
    assert list(dt.read_table(path)) == ROWS
    assert list(dt.list_files(tmp_path).map(dt.read_table)[0]) == ROWS
    with pytest.raises(ValueError, match="max_bytes"):
        dt.read_table(path, max_bytes=1000)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read"):
        dt.read_table(path)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (BARE, {}),
        ("\ufeff\n" + BARE.replace("\n", ",\r\n"), {}),
        (" " + BARE.replace(",", "   "), {}),
        (BARE.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (BARE.replace(",", ";").replace(".", ","), {"numeric": ["bmi"]}),
        ("Ward 7\n" + BARE, {"skip_rows": 1}),
        ("years,kg/m2,\n" + BARE, {"units_row": True}),
    ],
)
def test_a_table_without_a_header(read, content, options):
    assert_same(list(read(content, header=False, names=NAMES, **options)), ROWS)


def test_names(read):
    assert list(read(BARE, header=False)[0]) == ["column_1", "column_2", "column_3"]
    assert read(CLEAN, names=("a", "b", "c"))[0] == {"a": 50, "b": 21.5, "c": 0}
    assert read("1,2,\n", header=False, names=NAMES)[0] == {"age": 1, "bmi": 2, "y": ""}
    with pytest.warns(UserWarning, match="header=False"):  # names alone means no header in pandas
        read(BARE, names=NAMES)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"names": ["a", "b"]}, "3 columns, but names.* lists 2"),
        ({"names": [*NAMES, "d"], "header": False}, "3 columns, but names.* lists 4"),
        ({"names": "abc"}, "a list"),
        ({"names": ["a", "b", "a"]}, "more than once"),
        ({"header": 0}, "True or False"),
        ({"quote": ""}, "quote must"),
        ({"sep": "::"}, "whitespace"),
    ],
)
def test_bad_options(read, options, words):
    with pytest.raises(ValueError, match=words):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    "content",
    [
        "28,?,?,0\n" + lines("{age},{i}.5,{i},{odd}"),
        "?,?,?\n" + lines("{age},{i}.5,{odd}"),
        "50,ND,0\n" + lines("{age},{i}.5,{odd}"),
        "ND,ND,ND,0\n" + lines("{age},{i},{i}.5,{odd}"),
        "<5,>90\n" + lines("{age},{i}.5"),
        "1,1,1\n" + lines("{odd},{odd},{odd}"),
        "0,1,2\n2,0,1\n1,1,0\n",
        lines("{i},{age},1{age}"),
        lines("P{i},2024-01-1{odd}"),
        lines("00{i};{age},5"),
        lines("{i},age,{age}"),
        "rare,odd,7\n" + lines("a,b,{i}"),
        "vhigh,low,unacc\n" + "med,low,acc\n" * 200 + "vhigh,low,unacc\n",
        "Alice,Paris\nBob,Lyon\nCarl,Nice\n",
        "cat\ndog\nbird\n",
        "working class,first class,78\n" + lines("middle class,second class,{age}"),
        "question,why so\nanswer,just so\nquestion,how\n",
        "question,why so\n" + "answer,just so\n" * 200 + "question,how\n",
        "ham\tsend me a text\nspam\twin money now\nham\tok see you\n",
        "patient_a,M,yes\npatient_b,F,no\npatient_c,F,no\n",
        "0,20\n" + lines("{i}.05,2{i}.013"),
        "0,20,100\n" + lines("{i}.05,20.{i},100.{i}"),
        "it was a fine day\tpos\nwhat a bad film it is\tneg\n",
    ],
)
def test_a_first_row_of_data_never_vanishes_silently(read, content):
    with pytest.warns(UserWarning, match="header=False.*header=True"):
        read(content)
    assert len(read(content, header=False)) == content.count("\n")
    assert len(read(content, header=True)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        "x1,x2,Na\n" + lines("{age},{i}.5,{odd}"),
        "review,sentiment\ngreat film,pos\nbad film,neg\n",
        "place,1990,2000,2010\n" + lines("p{i},{age},{i},{odd}"),
        ",".join(map(str, range(10))) + "\n" + lines("{i},{odd}," * 4 + "3,3"),
        "smoker,bmi,chol,hr\n" + lines("smoker,{i},{age},{i}"),
        "buying,safety\n" + "low,high\nmed,low\n" * 6,
        "text\tlabel\nfine\tpos\nbad\tneg\n",
        "scan,taken\n" + lines("a/{i}.png,2024-01-1{odd}"),
        "who,town\nAlice,Paris\nBob,Lyon\n",
    ],
)
def test_a_real_header_is_not_warned_of(read, content):
    assert len(read(content)) == content.count("\n") - 1


@pytest.mark.parametrize("sep", [None, "whitespace", r"\s+"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", " "),
        "  age   bmi  y \r\n   50  21.5  0 \r\n\r\n   61 30.25  1\r\n",
        "age  bmi  y\n50   21.5\t0\n61  30.25\t1\n",
        '"age"  "bmi" "y"\n50   21.5\t0\n61  30.25\t"1"\n',
    ],
)
def test_runs_of_spaces(read, content, sep):
    assert_same(list(read(content, sep=sep)), ROWS)


def test_even_tabs_are_never_overruled(read):
    visits = read("visit date\tscore\n2020-01-01  10:00\t1\n")
    assert visits[0] == {"visit date": "2020-01-01  10:00", "score": 1}
    gaps = read("a\tb\tc\n1  2\t\t3\n4  5\t6\t\n")
    assert (gaps[0]["a"], gaps[0]["c"], gaps[1]["b"]) == ("1  2", 3, 6)


@pytest.mark.parametrize(
    ("content", "sep", "kept"),
    [
        ("Total cost\n1 200\n3 400\n", ",", {"Total cost": "1 200"}),
        ("Tumour stage\nStage 1\nStage 2\n", ",", {"Tumour stage": "Stage 1"}),
        ("age  bmi\ty\n50  21.5\t0\n61  30.25\t1\n", "\t", {"age  bmi": "50  21.5", "y": 0}),
    ],
)
def test_doubtful_spaces_split_only_on_request(read, content, sep, kept):
    with pytest.warns(UserWarning, match='sep="whitespace"'):
        assert read(content, header=True)[0] == kept
    assert read(content, header=True, sep=sep)[0] == kept
    assert list(read(content, sep="whitespace")[0]) == content.partition("\n")[0].split()


def test_spaces_inside_values(read):
    assert read('id car\n1 "ford,\tt"\n2 "a b"\n')[0] == {"id": 1, "car": "ford,\tt"}
    assert read("id  car\n1 a\tb\n", sep=" ")[0] == {"id": 1, "car": "a\tb"}
    assert read("full name\nAda King\nAl Gore\n")[0] == {"full name": "Ada King"}
    assert read("dose\n5 mg\n10 mg\n", header=True)[0] == {"dose": "5 mg"}


@pytest.mark.parametrize("sep", [" ", "\t", ",", ";"])
def test_row_names_from_r_are_no_feature(read, sep):
    content = '"age","bmi","y"\n"1",50,21.5,0\n"2",61,30.25,1\n'.replace(",", sep)
    assert read(content)[1] == {"row_names": 2, **ROWS[1]}
    assert list(read(content, names=["a", "b", "c"])[0]) == ["row_names", "a", "b", "c"]
    assert whole(dt.TorchDataset(read(content), y="y"))[0].tolist() == [[50, 21.5], [61, 30.25]]


def test_a_decimal_comma_is_not_taken_for_row_names(read):
    content = '"name","weight"\n"Ann",55,5\n"Bob",70,2\n'
    with pytest.raises(ValueError, match=r'names=\["id", "name", "weight"\].*needs quotes'):
        read(content)
    assert read(content, names=["id", "name", "weight"])[0]["id"] == "Ann"
    quoted = re.sub(r"(\d+,\d)", r'"\1"', content)
    assert read(quoted, decimal=",")[0] == {"name": "Ann", "weight": 55.5}


UNQUOTED_R = "age,bmi,y\ns1,50,21.5,0\ns2,61,30.25,1\n"
WITH_ID = {"names": ["id", *NAMES]}
NOTES = "age\tbmi\tnote\ty\n50\t21.5\t{}\t0\n61\t30.25\t{}\t1\n"
MIXED = 'age,bmi,y\n50.0,"21,5",0\n61.0,"30,25",1\n'


@pytest.mark.parametrize(
    ("content", "given", "fix", "flags"),
    [
        (BARE, {"names": NAMES}, {"header": False}, "--no-header"),
        (CLEAN, {"header": False}, {"header": True}, "--header"),
        (UNQUOTED_R, {}, WITH_ID, "--names id,age,bmi,y"),
        (UNQUOTED_R.replace(",", "\t"), {}, WITH_ID, "--names id,age,bmi,y"),
        ("Ward,7\n" + CLEAN, {}, {"skip_rows": 1}, "--skip-rows 1"),
        ("Ward 7\n" + BARE, {"header": False, "names": NAMES}, {"skip_rows": 1}, "--skip-rows 1"),
        (NOTES.format('"tall', 'is 6"'), {}, {"quote": None}, "--quote none"),
        (NOTES.format('"tall', "short"), {}, {"quote": None}, "--quote none"),
        (NOTES.format('"No" he said', "ok"), {}, {"quote": None}, "--quote none"),
        (NOTES.format('"a', 'b"').replace("\t", ","), {}, {"quote": None}, "--quote none"),
        (CLEAN.replace(",", "\t").replace("\t1", "\t\t1"), {}, {"sep": "whitespace"}, "--sep wh"),
        (MIXED, {}, {"numeric": ["bmi"]}, "--numeric bmi"),
        (MIXED, {"decimal": ","}, {"numeric": ["age"]}, "--numeric age"),
        (CLEAN.replace("21.5", '"21,5"'), {}, {"numeric": ["bmi"]}, "--numeric bmi"),
        (CLEAN.replace("21.5", "+0021.50"), {}, {"numeric": ["bmi"]}, "--numeric bmi"),
    ],
)
def test_following_the_advice_succeeds(read, content, given, fix, flags):
    def serve(**options):
        return whole(dt.TorchDataset(read(content, **options), x=["age", "bmi"], y="y"))

    ((name, value),) = fix.items()
    spelt = f"{name}={value!r}".replace("'", '"')
    with pytest.raises((ValueError, UserWarning), match=re.escape(spelt)):
        serve(**given)
    token = on_command_line.set(True)
    try:
        with pytest.raises((ValueError, UserWarning), match=flags):
            serve(**given)
    finally:
        on_command_line.reset(token)
    x, y = serve(**given | fix)[:2]
    assert x.tolist() == [[50, 21.5], [61, 30.25]] and y.tolist() == [0, 1]


@pytest.mark.parametrize("content", ["1,2,3\n", "1,,\n4,5,6\n7,8,9\n"])
def test_a_first_row_that_is_refused_can_be_kept(read, content):
    with pytest.raises(ValueError, match="header=False"):
        read(content)
    assert len(read(content, header=False)) == content.count("\n")


def test_quotes(read):
    assert read(NOTES.format('"a\nb"', '"c ""d"""'))[0]["note"] == "a\nb"
    assert read(NOTES.format(' "a', 'b"'), quote=None)[0]["note"] == '"a'
    assert read("id,note\n1,'a,\"b'\n", quote="'")[0]["note"] == 'a,"b'


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"hello\n' + lines("{i},plain") + '49,\n50,5 feet 2"\n51,x\n',
        'text,label\n"hello,a\nplain,b\n5 feet 2",a\n',
    ],
)
def test_stray_quotes_that_join_rows_of_two_columns(read, content):
    with pytest.warns(UserWarning, match="line 2 .* joins .*quote=None"):
        read(content)
    assert len(read(content, quote=None)) == content.count("\n") - 1
    assert len(read('id,text\n1,"Hello\nDear Al,\nThanks, Bob"\n2,x\n')) == 2


def test_a_mark_that_may_group_thousands_is_never_guessed(read):
    for cells in ["1,250\n2,500", "1,250\n2,5\n3.5"]:
        with pytest.raises(ValueError, match='decimal=",", or thousands=","'):
            read(f"a\n{cells}\n", sep=";", numeric=["a"])
    assert read("a\n1,250\n2,5\n", sep=";", numeric=["a"])[0] == {"a": 1.25}


@pytest.mark.parametrize("gap", ["NaN", "-nan", "NA", r"\N"])
def test_integers_beside_a_gap_stay_exact(read, gap):
    table = read(f"id,a,y\n123456789012345679,1.5,0\n{gap},2.5,{gap}\n")
    assert table[0]["id"] == 123456789012345679
    with warnings.catch_warnings(action="ignore"):
        assert whole(dt.TorchDataset(table, x="a", y="y", missing="drop"))[1].dtype == torch.int64


@pytest.mark.parametrize("decimal", ".,")
def test_decimals_as_databases_export_them(read, decimal):
    cells = ["1.50000", "0E-10", ".5", "-.5", "12.", "1.5E+001", "0." + "25".ljust(30, "0")]
    table = read("\n".join(["a", *cells]).replace(".", decimal), decimal=decimal)
    assert [row["a"] for row in table] == [1.5, 0, 0.5, -0.5, 12, 15, 0.25]


def test_a_long_cell_is_refused(read):
    """In quadratic time, this would take hours."""
    with pytest.raises(ValueError, match="which is text"):
        dt.TorchDataset(read("genotype,y\n" + lines("120" * 100_000 + "?2,{odd}", 2)), y="y")


def test_a_column_named_after_one_of_its_values(read):
    rows = "".join(f"{50 + i},{('alive', 'dead')[i % 2]}\n" for i in range(12))
    assert read("Alter,dead\n" + rows)[0] == {"Alter": 50, "dead": "alive"}


@pytest.mark.parametrize("content", ["sep=;\r\n" + CLEAN.replace(",", ";"), CLEAN + "\x1a"])
def test_marks_for_other_programs_are_no_rows(read, content):
    assert list(read(content)) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "Total,51.75,1\n", "Line 4 .* starts with 'Total'"),
        ("age\n50\n61\n\n(2 rows affected)\n", "Line 5 .* starts with"),
        (CLEAN + "\ufeff" + CLEAN, "Line 4 .* repeats the header"),
        ("age,bmi,y\n---,---,-\n" + BARE, "Line 2 .* dashes.*units_row"),
    ],
)
def test_lines_that_are_no_data_are_warned_of(read, content, words):
    with pytest.warns(UserWarning, match=words):
        read(content, header=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("age\n50\n61\n" + "\0" * 99, "Line 4 .* zero bytes"),
        ("<!DOCTYPE html>\n<p>Sign in</p>\n", "web page"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
    ],
)
def test_what_is_no_table_is_refused(read, content, words):
    with pytest.raises(ValueError, match=words):
        read(content)


def test_a_tar_archive_is_no_table(tmp_path):
    (tmp_path / "visits.csv").write_text(CLEAN)
    path = shutil.make_archive(tmp_path / "t", "gztar", tmp_path, "visits.csv")
    with pytest.raises(ValueError, match="tar archive"):
        dt.read_table(path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_encoding_that_is_advised_works(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes(CLEAN.encode(encoding))
    with pytest.raises(ValueError, match=f'encoding="{encoding}"'):
        dt.read_table(path)
    assert list(dt.read_table(path, encoding=encoding)) == ROWS
