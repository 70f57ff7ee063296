"""A Schema's keys, its file, its errors, and what sites can tell from its specs."""

import csv
import datetime
import functools
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from declearn.main import FederatedClient
from helpers import ByRow, assert_same, whole
from hypothesis import given
from hypothesis import strategies as st
from loopback import federate
from torch.utils.data import ConcatDataset

import declearn_torchdata as dt

pytestmark = pytest.mark.filterwarnings("ignore:.*lie outside", "ignore:Filled")

EXPORT = """\
pid,AGE_YRS,bili,chol,sex,ward,admitted,discharged,outcome
a,18,0,0,f,A,01/02/2024,03/02/2024,0
b,59,50,1000,M,,28/02/2024,01/03/2024,3
c,120,6,?,m,ICU,01/01/2024,11/01/2024,1
d,100,0,500,f,b,01/01/2024,01/01/2024,0
"""
TABLE = {
    "person": "pid",
    "x": {
        "age": {"range": [18, 100], "unit": "years"},
        "bili": {"range": [0, 50], "log": True},
        "chol": {"range": [0, 2000], "missing": "flag", "missing_codes": [0, -999]},
        "sex": {"categories": ["f", "m"]},
        "ward": {"categories": ["A", "B"], "missing": "flag", "other": True},
        "stay": {"days": ["admitted", "discharged"], "date_format": "%d/%m/%Y", "range": [0, 8]},
    },
    "y": {"outcome": {"classes": {"no": [0], "yes": [1, 2, 3, 4]}, "weights": [1, 4]}},
}
COLUMNS = {"age": "AGE_YRS"}
BILI = 2 * math.log(7) / math.log(51) - 1
EXPECTED = (
    torch.tensor(
        [
            [-1, -1, 0, 1, 1, 0, 1, 0, 0, 0, -0.5],
            [0, 1, 0, 0, 0, 1, 0, 0, 0, 1, -0.5],
            [1, BILI, 0, 1, 0, 1, 0, 0, 1, 0, 1],
            [1, -1, -0.5, 0, 1, 0, 0, 1, 0, 0, -1],
        ]
    ),
    torch.tensor([0, 1, 1, 0]),
    torch.tensor([0.25, 1, 1, 0.25]),
)


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export.csv").write_text(EXPORT)
    return tmp_path / "export.csv"


def served(data, table=TABLE, **options):
    columns = COLUMNS if table is TABLE else None
    return dt.TorchDataset(data, schema=dt.Schema(table), columns=columns, **options)


def with_dates(path):
    dates = {"parse_dates": ["admitted", "discharged"], "dayfirst": True}
    return pd.read_csv(path, na_values="?", **dates)


CONTAINERS = {
    "file": dt.read_table,
    "frame of text": pd.read_csv,
    "frame of dates": with_dates,
    "dicts of text": lambda path: list(csv.DictReader(path.read_text().splitlines())),
    "records": lambda path: with_dates(path).to_dict("records"),
    "class": lambda path: ByRow(list(dt.read_table(path))),
    "map": lambda path: dt.read_table(path).map(dict),
    "map_batches": lambda path: dt.read_table(path).map_batches(dict),
    "cache": lambda path: dt.read_table(path).cache(path.parent / "cache"),
    "cached records": lambda path: dt.Pipe(with_dates(path).to_dict("records")).cache(),
    "halves": lambda path: ConcatDataset([dt.read_table(path)[:1], with_dates(path)[1:]]),
    "join": lambda path: dt.Pipe(pd.read_csv(path).iloc[:, :4]).join(
        pd.read_csv(path).drop(columns=["bili", "chol"])[::-1], "pid"
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_tensors(container, export):
    data = served(CONTAINERS[container](export))
    assert_same(whole(data), EXPECTED)
    assert data.get_data_specs() == served(dt.read_table(export)).get_data_specs()


@pytest.mark.parametrize("container", ["file", "records", "cache"])
def test_windows_hold_the_same_rows(container, export):
    windows = dt.Pipe(CONTAINERS[container](export)).rolling(2, horizon=1)
    impersonal = {key: rule for key, rule in TABLE.items() if key != "person"}
    for data in (windows, windows.cache() if container == "records" else windows.map(tuple)):
        with pytest.raises(ValueError, match="not of exactly one person"):
            served(data)
        x, y, w = whole(
            dt.TorchDataset(data, schema=dt.Schema(impersonal), columns={"age": "AGE_YRS"})
        )
        assert_same(x, torch.stack([EXPECTED[0][:2], EXPECTED[0][1:3]]))
        assert_same((y, w), (EXPECTED[1][2:, None], EXPECTED[2][2:, None]))


def test_names_in_the_specs(export):
    specs = served(dt.read_table(export)).get_data_specs()
    assert specs.feature_names[2:4] == ["chol", "chol (missing)"]
    assert specs.feature_names[6:] == ["ward=A", "ward=B", "ward (other)", "ward (missing)", "stay"]
    assert (specs.class_names, specs.classes) == (["no", "yes"], {0, 1})
    assert (specs.target_name, specs.target_kind) == ("outcome", "classes")
    assert (
        specs.schema_fingerprint == "128ebb88f767e882"
    )  # sites on other releases must agree on it


VALUES = st.one_of(st.none(), st.integers(-9, 9), st.floats(-9, 9), st.sampled_from(["?", "3"]))


@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=6))
def test_a_row_is_encoded_alike_in_any_company(values):
    quantity = {"range": [-5, 5], "log": True, "missing": "flag", "missing_codes": [0]}
    table = {"x": {"a": quantity, "b": {"categories": [1, 3], "other": True, "missing": "fill"}}}
    rows = [{"a": a, "b": b} for a, b in values]
    alone = torch.cat([whole(served([row], table))[0] for row in rows])
    assert_same(whole(served(rows, table))[0], alone)
    assert_same(whole(served(ByRow(rows), table))[0], alone)


def test_centre_scale_fill_drop_and_a_quantity():
    table = {
        "x": {"a": {"centre": 2, "scale": 4, "missing": "fill"}, "b": {"missing": "drop"}},
        "y": {"t": {"range": [0, 100]}},
    }
    with pytest.warns(UserWarning, match="Dropped 1 of 3"):
        data = served({"a": [6, None, 0], "b": [7, 8, None], "t": [75, 0, 1]}, table)
    assert_same(whole(data), (torch.tensor([[1.0, 7], [0, 8]]), torch.tensor([0.5, -1]), None))
    assert data.get_data_specs().target_kind == "quantity"


@pytest.mark.parametrize(
    ("classes", "labels"),
    [([4, 2], [2, 4]), (["b", "a"], ["A ", "b"]), ({"n": ["<=50K", "<=50K."], "y": [1]}, [1, "N"])],
)
def test_labels_are_positions(classes, labels):
    data = served({"a": [0, 0], "y": labels}, {"x": {"a": {}}, "y": {"y": {"classes": classes}}})
    assert_same(whole(data)[1], torch.tensor([1, 0]))


@pytest.mark.parametrize("labels", [[1, 0], [1.0, 0.0], ["1", " 0"], ["1", "alive"]])
def test_a_tables_numbers_are_not_taken_for_named_classes_silently(labels):
    table = {"x": {"a": {}}, "y": {"y": {"classes": ["alive", "dead"]}}}
    with pytest.warns(UserWarning, match=r"0 means 'alive'.*'dead' = \[1\]"):
        assert_same(whole(served({"a": [0, 0], "y": labels}, table))[1], torch.tensor([1, 0]))


@pytest.mark.parametrize("cells", [[2, float("inf")], ["2", "Inf"], ["2", "-1e999"]])
def test_infinity_is_missing_however_it_is_stored(cells):
    table = {"x": {"a": {"range": [0, 2], "missing": "flag"}}}
    assert_same(whole(served({"a": cells}, table))[0], torch.tensor([[1.0, 0], [0, 1]]))


@pytest.mark.parametrize("spelt", ["%d/%d/%Y", "%Q", "dd/mm/yyyy", 3])
def test_a_date_format_that_reads_no_date_is_refused(spelt):
    with pytest.raises(ValueError, match="a format such as"):
        dt.Schema({"x": {"stay": {"days": ["in", "out"], "date_format": spelt}}})


def test_shapes_are_inputs_of_their_own():
    table = {
        "x": {
            "image": {"shape": [1, 2], "range": [0, 255], "missing": "fill"},
            "age": {},
            "ids": {"shape": [-1]},
            "bmi": {},
        }
    }
    rows = [
        {"image": np.uint8([[0, 255]]), "age": 1, "bmi": 2, "ids": [5, 6]},
        {"image": None, "age": 3, "bmi": 4, "ids": [7]},
    ]
    for data in (rows, ByRow(rows), pd.DataFrame(rows)):
        assert_same(
            whole(served(data, table, collate_fn=dt.Pad()))[0],
            [
                torch.tensor([[[-1.0, 1]], [[0, 0]]]),
                torch.tensor([[1.0, 2], [3, 4]]),
                torch.tensor([[5, 6], [7, 0]]),
            ],
        )
    with pytest.raises(ValueError, match=r"sample 0, field 'ids' has shape \[2\].*1 of 2 rows"):
        served(rows, {"x": {"ids": {"shape": [1]}}})
    with pytest.raises(ValueError, match="declares single values"):
        served(rows, {"x": {"ids": {}}})


def test_dates_are_never_guessed():
    def days(start, end, **keys):
        table = {"x": {"d": {"days": ["s", "e"], **keys}}}
        return whole(served({"s": [start], "e": [end]}, table))[0].tolist()

    assert days("2024-01-01", datetime.datetime(2024, 1, 2, 12)) == [[1.5]]
    assert days("2024-01-01T01:00+01:00", np.datetime64("2024-01-03", "ns")) == [[2]]
    assert days(20240101, 20240111, date_format="%Y%m%d") == [[10]]
    assert days("01/02/2024", "2024-02-03", date_format="%d/%m/%Y") == [[2]]
    assert days("2024-01-01", "", missing="flag") == [[0, 1]]
    with pytest.raises(ValueError, match="'01/02/2024', which is not a date.*date_format"):
        days("01/02/2024", "2024-02-03")


@pytest.mark.parametrize("step", [lambda pipe: pipe, lambda pipe: pipe.map(dict)])
def test_one_error_lists_every_way_in_which_data_does_not_fit(step, tmp_path):
    lines = ["age,sex,y"] + ["50,f,0"] * 200 + ["old,x,0", ",f,7", "old,f,0", "50,,0"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    x = {"age": {"range": [0, 99]}, "sex": {"categories": ["f", "m"]}, "bmi": {}}
    with pytest.raises(ValueError) as caught:
        served(step(dt.read_table(tmp_path / "t.csv")), {"x": x, "y": {"y": {"classes": [0, 1]}}})
    for problem in [
        "has 6 problems",
        "no column 'bmi'.*columns=",
        "line 202 .*'age' holds 'old'.*2 of 204 rows",
        "line 203 .*'age' has a missing.*1 of 204 rows",
        "line 202 .*'sex' holds 'x'.*1 of 204 rows",
        "line 205 .*'sex' has a missing",
        "line 203 .*'y' holds 7",
    ]:
        assert re.search(problem, str(caught.value)), problem
    assert "old" not in repr(caught.value)


def test_a_wrong_unit_shows_as_values_outside_the_range():
    with pytest.warns(UserWarning, match=r"2 of 3 values of column 'h' lie outside \[0, 3\] m"):
        served({"h": [170, 1.8, 165]}, {"x": {"h": {"range": [0, 3], "unit": "m"}}})


def test_one_error_lists_every_fault_of_a_schema():
    x = {
        "a": {"rnage": [0, 1]},
        "b": {"range": [1, 1], "scale": 0},
        "c": {"log": True},
        "d": {"categories": [1, 1]},
        "e": {"categories": [1], "range": [0, 1]},
        "f": [0, 1],
        "pid": {"range": [0, math.inf]},
    }
    y = {"y": {"classes": ["a", "b"], "weights": [1], "missing": "fill"}}
    with pytest.raises(ValueError) as caught:
        dt.Schema({"x": x, "y": y, "person": "pid", "persons": 1})
    for words in [
        "has 12 problem",
        "Did you mean 'range'",
        "Did you mean 'person'",
        "low < high",
        "scale must be",
        "log needs range",
        "more than once",
        "cannot go with range",
        "x.'f': it must be a table",
        "never made up",
        "one number to each",
        "must not be a feature",
    ]:
        assert words in str(caught.value), words


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": dt.Schema(TABLE), "y": "a", "missing": 0}, "leave out y, missing"),
        ({"schema": "schema.toml"}, "Schema.load"),
        ({"columns": COLUMNS}, "goes with a schema"),
        ({"schema": dt.Schema(TABLE), "columns": {"AGE_YRS": "age"}}, "from the schema's names"),
    ],
)
def test_options_that_do_not_go_together(options, words, export):
    with pytest.raises(ValueError, match=words):
        dt.TorchDataset(dt.read_table(export), **options)


def test_save_and_load(tmp_path):
    table = TABLE | {
        "x": {'odd "name".\n': {"centre": 0.1, "missing_codes": [1, "x"]}} | TABLE["x"]
    }
    dt.Schema(table).save(path := tmp_path / "schema.toml")
    loaded = dt.Schema.load(path)
    assert loaded == dt.Schema(table) and list(loaded.to_dict()["x"].items()) == [
        *table["x"].items()
    ]
    path.write_text(path.read_text().replace("version = 1", "version = 2"))
    with pytest.raises(ValueError, match="version 2.*Upgrade"):
        dt.Schema.load(path)
    path.write_text("\ufeffname = 'study'\n[schema.x]\nage = { range = [0, 1] }\n")
    assert dt.Schema.load(path) == dt.Schema({"x": {"age": {"range": (0.0, 1.0), "log": False}}})
    path.write_text("[schema.x]\nage = {")
    with pytest.raises(ValueError, match="schema.toml' is not TOML"):
        dt.Schema.load(path)


def test_fit_gives_exact_centres_scales_and_weights():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(0, 9, 400), "b": rng.exponential(size=400), "c": 5})
    frame["y"] = np.arange(400) % 4 == 0
    x = {
        "a": {"missing": "flag", "missing_codes": [0]},
        "b": {"range": [0, 3], "log": True},
        "c": {},
    }
    schema = dt.Schema({"x": x, "y": {"y": {"classes": [False, True], "weights": "balanced"}}})
    with pytest.warns(UserWarning, match="all weights are 1"):
        site = dt.TorchDataset(
            frame[9:].rename(columns={"a": "A1"}), schema=schema, columns={"a": "A1"}
        )
    fitted = schema.fit(frame[:9], site)
    values, y, w = whole(dt.TorchDataset(frame, schema=fitted))
    for feature in (values[values[:, 1] == 0, 0], values[:, 2]):
        assert [feature.mean(), feature.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)
    assert not values[:, 3].any() and w[y == 0].sum() == pytest.approx(w[y == 1].sum()) == 100
    assert schema.to_dict()["x"] == x and "public data" in dt.Schema.fit.__doc__


def test_many_categories_stay_codes():
    table = {"x": {"a": {}, "code": {"categories": range(5000), "missing": "fill"}, "b": {}}}
    codes = [None, *range(1, 4000)]
    data = served({"a": [7] * 4000, "code": codes, "b": [8] * 4000}, table)
    x, _, _ = next(data.generate_batches(3))
    assert x.nonzero().tolist() == [
        [0, 0],
        [0, 5001],
        [1, 0],
        [1, 2],
        [1, 5001],
        [2, 0],
        [2, 3],
        [2, 5001],
    ]
    assert type(data._plan.source.children[0]).__name__ == "CodedMatrix"


def sites_that_differ():
    table = {"a": [1.0, 2.0] * 20, "died": [0, 1] * 20, "cured": [1, 0] * 20}

    def site(high=9, target="died"):
        schema = {"x": {"a": {"range": [0, high]}}, "y": {target: {"classes": [0, 1]}}}
        return served(dict(table), schema)

    return table, site


def test_specs_tell_sites_that_scale_or_predict_differently():
    table, site = sites_that_differ()

    def problems(one, other):
        return str(
            dt.compare_specs({"a": one.get_data_specs(), "b": other.get_data_specs()}).problems
        )

    assert problems(site(), site(9.0)) == "[]"
    assert "scale or encode differently" in problems(site(), site(high=10))
    assert "predict other columns" in problems(site(), site(target="cured"))
    died, cured = (dt.TorchDataset(table, x=["a"], y=y) for y in ("died", "cured"))
    assert "predict other columns" in problems(died, cured)
    assert "scale or encode differently" in problems(site(), died)


@pytest.mark.parametrize("private", [False, True])
def test_a_server_stops_sites_that_scale_differently(private):
    _, site = sites_that_differ()
    kind = dt.PrivateClient if private else FederatedClient
    result = federate(
        torch.nn.Linear(1, 2),
        {
            str(n): lambda network, n=n: kind(network, site(n), site(n), verbose=False)
            for n in (9, 10)
        },
        server=functools.partial(dt.InspectingServer, details=private or "all", verbose=False),
        training={"batch_size": 4},
    )
    assert "schema_fingerprint" in str(result.server_error) and not result.replies


@pytest.mark.parametrize("word", ["7", "ND"])
@pytest.mark.parametrize("step", [lambda pipe: pipe, lambda pipe: pipe.map(dict).cache()])
def test_a_word_in_a_column_leaves_its_numbers_alone(word, step, tmp_path):
    (tmp_path / "t.csv").write_text(f"a;b\n1.200;1,5\n0,5;2\n{word};{word}\n")
    table = step(dt.read_table(tmp_path / "t.csv", decimal=",", thousands="."))
    x = {
        "a": {"missing": "fill", "missing_codes": ["ND"]},
        "b": {"categories": [1.5], "other": True},
    }
    assert whole(served(table, {"x": x}))[0][:2].tolist() == [[1200, 1, 0], [0.5, 0, 1]]


@pytest.mark.parametrize(
    ("columns", "rule", "expected"),
    [
        ({"a": np.float32([999.9])}, {"missing": "flag", "missing_codes": [999.9]}, [0, 1]),
        ({"a": np.float32([0.1])}, {"categories": [0.1], "other": True}, [1, 0]),
        ({"a": ["True"]}, {"categories": [0, 1], "other": True}, [0, 1, 0]),
        ({"s": [1112020], "e": [11112020]}, {"days": ["s", "e"], "date_format": "%d%m%Y"}, [10]),
        (
            {"s": [pd.Timestamp("1900-01-01")], "e": ["2020-01-01"]},
            {"days": ["s", "e"], "missing": "flag", "missing_codes": ["1900-01-01"]},
            [0, 1],
        ),
        (
            {"s": ["2020-01-01"], "e": ["2020-01-01"]},
            {"days": ["s", "e"], "missing": "flag", "missing_codes": [0]},
            [0, 0],
        ),
    ],
)
def test_values_mean_the_same_however_they_are_stored(columns, rule, expected):
    assert whole(served(columns, {"x": {"a": rule}}))[0].tolist() == [expected]


def test_what_could_be_misread_is_refused(tmp_path):
    def labelled(labels, classes):
        return served({"a": [0], "y": labels}, {"x": {"a": {}}, "y": {"y": {"classes": classes}}})

    (tmp_path / "t.csv").write_text("a,b\nnone,1\n2,1\n")
    words = {"x": {"a": {"categories": ["none", "2"], "missing": "flag"}}}
    assert whole(served(dt.read_table(tmp_path / "t.csv"), words))[0][0].tolist() == [1, 0, 0]
    for action, message in [
        (lambda: served(dt.read_table(tmp_path / "t.csv").map(dict), words), "text="),
        (lambda: labelled([True], ["yes", "no"]), "not in classes"),
        (lambda: labelled([0], {"yes": ["Y"], "no": ["N"]}), "not in classes"),
        (lambda: served({"a": np.array([1], "m8[ns]")}, {"x": {"a": {}}}), "no number"),
        (lambda: served({"y": [1]}, {"x": {"y": {}}, "y": {"y": {}}}), "column of the target"),
        (lambda: served({"a": [None]}, {"x": {"a": {"missing": "drop"}, "b": {}}}), "2 problems"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_categories_merge_spellings():
    sex = {"categories": {"F": ["W", 2], "M": ["M", 1]}}
    rows = {"sex": ["f", "w", "2", "M", "x", None]}
    schema = dt.Schema({"x": {"sex": sex | {"other": True, "missing": "flag"}}})
    x = next(dt.TorchDataset(rows, schema=schema).generate_batches(6))[0]
    assert x.tolist() == torch.eye(4)[[0, 0, 0, 1, 2, 3]].tolist()
    with pytest.raises(ValueError, match="holds 'x'.*merges spellings"):
        dt.TorchDataset(rows, schema=dt.Schema({"x": {"sex": sex}}))
    with pytest.raises(ValueError, match="'W' more than once"):
        dt.Schema({"x": {"sex": {"categories": {"F": ["W"], "M": ["W"]}}}})
