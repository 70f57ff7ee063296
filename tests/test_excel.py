import datetime
import io
import struct
import zipfile

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.xlsx"


def save(path, rows, merged=(), shown=None, epoch=None):
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for cell in book.active["A"][1:] if shown else ():
        cell.number_format = "0" if isinstance(shown, int) else shown
        if isinstance(shown, int):  # a built-in format, which a file names by number alone
            cell._style.numFmtId = shown
    book.save(path)
    return path


def rewrite(path, *swaps, rename=str):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            text = old.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
            for before, after in swaps:
                text = text.replace(before, after, 1)
            new.writestr(rename(name), text)
    return path


def column(path, name="a", **options):
    return [row[name] for row in dt.read_table(path, **options)]


def save_xls(path, values, shown=0):
    """Write one column in BIFF8, with the zipped theme that Excel has added since 2007."""

    def record(kind, layout="", *fields, tail=b""):
        data = struct.pack("<" + layout, *fields) + tail
        return struct.pack("<HH", kind, len(data)) + data

    def entry(name, kind, child, start, size):
        name = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBB3i36xiQ", name, len(name), kind, 1, -1, -1, child, start, size)

    with zipfile.ZipFile(theme := io.BytesIO(), "w") as packed:
        packed.writestr("theme/theme1.xml", "<theme/>")
    book = (
        record(0x809, "HH12x", 0x600, 5) + record(0x42, "H", 1200) + record(0xE0, "2xH16x", shown)
    )
    book += record(0x896, "H14x", 0x896, tail=theme.getvalue())
    book += record(0x85, "I2xBx", len(book) + 17, 1, tail=b"S") + record(0xA)
    book += record(0x809, "HH12x", 0x600, 0x10) + record(0x204, "6xHx", 1, tail=b"a")
    book += b"".join(record(0x203, "H4xd", row, value) for row, value in enumerate(values, 1))
    book += record(0xA)
    head = struct.pack("<5H6x10i", 0x3E, 3, 0xFFFE, 9, 6, 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0)
    head = (bytes.fromhex("d0cf11e0a1b11ae1") + bytes(16) + head).ljust(512, b"\xff")
    chain = struct.pack("<10i", -3, -2, *range(3, 10), -2).ljust(512, b"\xff")
    entries = entry("Root Entry", 5, 1, -2, 0) + entry("Workbook", 2, -1, 2, 4096)
    path.write_bytes(head + chain + entries.ljust(512, b"\0") + book.ljust(4096, b"\0"))
    return path


@pytest.mark.filterwarnings("ignore:The first row")
def test_an_xls_with_a_theme(tmp_path):
    path = save_xls(tmp_path / "t.xls", [61, 47])
    assert zipfile.is_zipfile(path) and column(path) == [61, 47]
    assert column(save_xls(path, [45000], shown=14)) == ["2023-03-15"]
    assert column(save_xls(path, [0, 0.5], shown=20)) == ["00:00:00", "12:00:00"]
    assert column(save_xls(path, [1.5], shown=46)) == ["36:00:00"]
    for values, shown in [([45000, -99], 14), ([1.5, 0.5], 20)]:
        with pytest.raises(DataError, match="Line 3 .* as .xlsx"):
            column(save_xls(path, values, shown))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("/", "\\"),
        lambda name: name.replace("xl/", "report/"),
        lambda name: name.replace("xl/", ""),
        lambda name: name.replace("sharedStrings", "SharedStrings").replace("styles", "Styles"),
    ],
)
def test_parts_under_other_names(path, rename):
    save(path, [["a"], [45000], [-99]], shown="d.m.yy")
    links = ["xl/workbook.xml", "/xl/worksheets/sheet1.xml"]
    swaps = [(f'Target="{x}"', f'Target="{rename(x)}"'.replace("\\", "/")) for x in links]
    assert column(rewrite(path, *swaps, rename=rename)) == ["2023-03-15", "-99"]


DATES = ["2023-03-15", "2023-03-15 06:00:00"]


@pytest.mark.parametrize(
    ("formats", "values", "expected"),
    [
        (
            ["yyyy-mm-dd", "mmm-yy", "[$-F800]dddd", "[$-411]ggge", "[<1]0;yyyy", 14, 31, 71, 81],
            [45000, 45000.25, -99, 0, 99999999],
            [*DATES, "-99", "0", "99999999"],
        ),
        (
            ["h:mm", "mm:ss.0", "h:mm AM/PM", "[$-F400]h:mm:ss;@", 20, 45, 75],
            [45000, 45000.25, 0, 0.25, 1, 60.5, -99, -0.25],
            [*DATES, "00:00:00", "06:00:00", "24:00:00", "1452:00:00", "-99", "-6:00:00"],
        ),
        (
            ["[h]:mm", "[mm]:ss", 46, 79],
            [0.25, 1.5, 1.5 / 86400, -99],
            ["6:00:00", "36:00:00", "0:00:01.500000", "-99"],
        ),
        (
            ['0 "days"', "0.0 mmHg", "0 d", "Standard", "[Red]0.0", "0.00E+00", "0%", "@"],
            [0.5, 120, 45000, -99],
            [0.5, 120, 45000, -99],
        ),
    ],
)
def test_a_cell_under_any_display_format(path, formats, values, expected):
    for shown in formats:
        assert column(save(path, [["a"], *zip(values)], shown=shown)) == expected, shown


def test_a_workbook_that_counts_from_1904(path):
    rows = [["a"], [datetime.datetime(2023, 3, 15, 6)], [1.5]]
    assert column(save(path, rows, shown="h:mm", epoch=CALENDAR_MAC_1904)) == [DATES[1], "36:00:00"]


def test_cells_that_are_merged_down(path):
    rows = [["Ward 3"], ["a", "b"], [61, 1], [None, 2], [47, 3], [], [None, 4], [5, 5]]
    merged = ["B1:E1", "B3:B4", "B5:B6", "C5:C6", "B8:B90"]
    save(path, [[None, *row] for row in rows], merged)
    assert column(path, skip_rows=1) == [61, 61, 47, None, 5]


def test_cells_that_are_merged_across(path):
    with pytest.raises(DataError, match="Line 3 .* 'a', 'b'.* Unmerge"):
        column(save(path, [["a", "b"], [1, 2], [3]], ["A3:B3"]))
    save(path, [["a", None, "b"], [1, None, 2]], ["A1:B1", "A2:B2"])  # only to widen a column
    assert list(dt.read_table(path)) == [{"a": 1, "": None, "b": 2}]


@pytest.mark.filterwarnings("ignore:The first row")
def test_a_header_on_two_lines(path):
    save(path, [["a", "pressure"], [None, "high", "low"], [61, 120, 80]], ["A1:A2", "B1:C1"])
    with pytest.raises(DataError, match="skip_rows=1"):
        column(path)
    assert list(dt.read_table(path, skip_rows=1)) == [{"a": 61, "high": 120, "low": 80}]


def test_formulas(path):
    def results(*saved):
        save(path, [["=TODAY()"], ["n", "a"], [1, "=A3-1"], [2, "=A4-1"]])
        swaps = [(f"><f>A{n}-1</f><v></v>", text) for n, text in enumerate(saved, 3)]
        return column(rewrite(path, *swaps), skip_rows=1)

    zero, one = "><f>A3-1</f><v>0</v>", '><f t="shared" si="0"/><v>1</v>'
    assert results(zero, one) == [0, 1]
    assert results(' t="str"><f>""</f><v></v>', one) == [None, 1]
    for saved, cell in [((), "B3"), ((one, '><f t="shared" si="0"/>'), "B4"), ((zero, zero), "B3")]:
        with pytest.raises(DataError, match=f"Cell {cell} .* no saved result"):
            results(*saved)
