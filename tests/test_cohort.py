"""Cohorts, derived fields and linked tables, against pandas and against neighbouring exports."""

import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tomli_w
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import declearn_torchdata as dt
from declearn_torchdata.columns.text import is_missing
from declearn_torchdata.errors import DataError, OptionError
from declearn_torchdata.pipes.persons import identities, identity
from declearn_torchdata.study.export import Export, encode, read_export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAN = np.nan
NUMBER = {"centre": 0, "scale": 1, "missing": "flag"}
TAKES = ["first", "last", "min", "max", "mean", "count", "any"]


def schema_of(x, **more):
    x = {name: entry if "categories" in entry else NUMBER | entry for name, entry in x.items()}
    return dt.Schema({"x": x, **more})


def found(rows, entry, columns=None, tables=None, **more):
    export = Export(rows, columns or {}, tables or {})
    return encode(schema_of({"it": entry}, **more), export).columns["x.it"]


ROWS = {
    "a": [6, None, -3],
    "b": [0, 2, 2],
    "ward": [" ICU", "med", None],
    "Weight (µg)": ["1.5", "007", "n/a"],
    "born": ["2002-03-01", "2000-02-29", "2002-03-02"],
    "seen": ["2020-03-01", "2001-02-28 12:00", "2020-03-01T23:00"],
}


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a / b", [NAN, NAN, -1.5]),
        ("a // b + a % b", [NAN, NAN, -1]),
        ("-b ** 2 + abs(A)", [6, NAN, -1]),
        ("a ** 0", [1, NAN, 1]),
        ("9 ** 9 ** 9 ** 9", [NAN] * 3),
        ("log(b) + sqrt(a)", [NAN] * 3),
        ("min(a, b, 1) + max(a, b)", [6, NAN, -1]),
        ("round(b / 4) + floor(b / 4)", [0, 1, 1]),
        ("coalesce(a, b)", [6, 2, -3]),
        ("missing(a) + missing(ward)", [0, 1, 1]),
        ("0 < b <= 2", [0, 1, 1]),
        ("a > 0 or b > 0", [1, 1, 1]),
        ("a > 0 and b > 0", [0, NAN, 0]),
        ("not a > 0", [0, NAN, 1]),
        ("ward == 'icu'", [1, 0, NAN]),
        ("ward not in ['ICU', 'ccu']", [0, 1, NAN]),
        ("a in (-3, 5)", [0, NAN, 1]),
        ("a == b + 6", [1, NAN, 0]),
        ("a if b == 0 else b", [6, 2, 2]),
        ("2 * `Weight (µg)`", [3, 14, NAN]),
        ("floor(years(born, seen))", [18, 0, 17]),
        ("days(born, '2002-03-03')", [2, 733, 1]),
        ("year(seen)", [2020, 2001, 2020]),
        ("seen <= '2020-03-01'", [1, 1, 1]),
        ("seen > '2020-03-01 12:00'", [0, 0, 1]),
    ],
)
def test_a_formula(formula, expected):
    for rows in (ROWS, pd.DataFrame(ROWS), pd.DataFrame(ROWS).to_dict("records")):
        np.testing.assert_allclose(found(rows, {"formula": formula}), expected)


def test_a_formula_makes_categories_and_reads_fields_in_the_studys_terms():
    x = {
        "a": {"missing_codes": [6], "range": [0, 1]},
        "ward": {"categories": {"acute": ["icu"], "other": ["med"]}, "missing": "flag"},
        "sign": {
            "formula": "'low' if a < 0 else 'high'",
            "categories": ["high", "low"],
            "missing": "fill",
        },
        "both": {"formula": "(ward == 'acute') + (ward == 'ICU')"},
    }
    columns = encode(schema_of(x), Export(ROWS, {"a": {"factor": 2}})).columns
    assert columns["x.sign"].tolist() == [-1, -1, 1]
    np.testing.assert_equal(columns["x.both"], [2, 0, NAN])


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("__import__('os').system('true')", "unknown function"),
        ("a.real", "cannot hold"),
        ("[a for a in b]", "cannot hold"),
        ("a[0]", "cannot hold"),
        ("a & b", "cannot hold"),
        ("a = 1", "cannot be read"),
        ("'a' * 10", "computes with a text"),
        ("log(a, 2)", "needs 1"),
        ("a in b", "needs a list"),
        ("-" * 50 + "a", "levels deep"),
        ("(" * 900 + "a" + ")" * 900, "cannot be read"),
        ("a + " * 600 + "a", "characters"),
        ("other + 1", "made of each other"),
        ("y + 1", "an outcome"),
        ("id % 2", "the person's id"),
    ],
)
def test_a_wrong_formula_is_refused_with_the_schema(formula, words):
    x = {"it": {"formula": formula}, "other": {"formula": "it"}}
    with pytest.raises(OptionError, match=words):
        schema_of(x, y={"y": {"classes": [0, 1]}}, person="id")


def test_censored_cells_count_as_their_bound_only_if_declared(tmp_path):
    (path := tmp_path / "a.csv").write_text("it;b\n<0,5;1\n> 89;1\n≥3;1\n7,5;1\n;1\n")
    rows = read_export(path, decimal=",")
    np.testing.assert_equal(found(rows, {"censored": True}), [0.5, 89, 3, 7.5, NAN])
    for entry in ({}, {"formula": "it + 1"}):
        with pytest.raises(DataError, match="line 2 .*censored = true"):
            found(rows, entry)


def test_two_sites_with_their_own_spellings_serve_the_same_batch(tmp_path):
    schema = schema_of(
        {
            "sex": {"categories": ["f", "m"]},
            "heat": {"missing_codes": [999]},
            "stay": {"days": ["in", "out"], "date_format": "%m/%d/%Y"},
        }
    )
    clean = {
        "sex": ["m", "f"],
        "heat": [35, None],
        "in": ["01/02/2020"] * 2,
        "out": ["2020-01-05"] * 2,
    }
    (path := tmp_path / "a.csv").write_text(
        "SEXE;F;E;out\nh;95,0;02.01.2020;2020-01-05\nF;999;2.1.2020;2020-01-05\n"
    )
    columns = {
        "sex": {"column": "SEXE", "values": {"H": "m"}},
        "heat": {"column": "F", "factor": 5 / 9, "offset": -160 / 9},
        "in": {"column": "E", "date_format": "%d.%m.%Y"},
    }
    ours = dt.TorchDataset(dt.read_table(path, decimal=","), schema=schema, columns=columns)
    theirs = dt.TorchDataset(clean, schema=schema)
    np.testing.assert_allclose(*(next(data.generate_batches(2))[0] for data in (ours, theirs)))
    assert dt.compare_specs({"a": ours.get_data_specs(), "b": theirs.get_data_specs()}).ok


def hospital(seed, persons=40):
    rng, day = np.random.default_rng(seed), pd.Timestamp("2020-01-01")
    stays = pd.DataFrame({"id": rng.integers(0, persons, 2 * persons)})
    stays["admitted"] = day + pd.to_timedelta(rng.integers(0, 40 * 24, len(stays)), "h")
    stays["ward"] = rng.choice(["ICU", "med"], len(stays))
    labs = pd.DataFrame({"id": rng.integers(0, persons + 5, 12 * persons)})
    labs["test"] = rng.choice(["crea", "urea"], len(labs))
    labs["value"] = np.where(rng.random(len(labs)) < 0.1, NAN, rng.lognormal(0, 9, len(labs)))
    labs["taken"] = day + pd.to_timedelta(rng.integers(0, 40 * 24, len(labs)), "h")
    return stays, labs


def linked(take, **more):
    entry = {"table": "labs", "column": "value", "where": "test == 'crea'", "order": "taken"}
    return entry | {"take": take, **more}


WINDOW = {"within": [-7, 0], "of": "admitted"}
COHORT = {"keep": ["ward != 'ICU'", "n >= 1"], "row": {"first": "admitted"}}


@pytest.mark.parametrize("window", [{}, WINDOW])
@pytest.mark.parametrize("as_file", [False, True])
def test_linked_fields_are_what_pandas_gives(window, as_file, tmp_path):
    stays, labs = hospital(0)
    pairs = stays.reset_index().merge(labs.query("test == 'crea'").dropna(), on="id")
    days = (pairs.taken.dt.normalize() - pairs.admitted.dt.normalize()).dt.days
    pairs = pairs[days.between(-7, 0)] if window else pairs
    values = pairs.sort_values("taken", kind="stable").groupby("index")["value"]
    expected = values.agg(TAKES[:-1]).reindex(stays.index).fillna({"count": 0})
    expected["any"] = expected["count"] > 0
    columns = {}
    if as_file:
        labs = labs.assign(id=labs.id.map("{:04}".format), test=labs.test.str[0])
        labs.rename(columns={"id": "IPP"}).to_csv(tmp_path / "a.csv", date_format="%d.%m.%Y %H:%M")
        labs = read_export(tmp_path / "a.csv")
        columns = {"labs.id": "IPP", "test": {"values": {"c": "crea"}}}
        columns["taken"] = {"date_format": "%d.%m.%Y %H:%M"}
    schema = schema_of({take: linked(take, **window) for take in TAKES}, person="id")
    ours = encode(schema, Export(stays, columns, {"labs": labs})).columns
    for take in TAKES:
        np.testing.assert_allclose(ours[f"x.{take}"], expected[take].astype(float), rtol=1e-12)


def test_a_cohort_is_what_pandas_gives_and_counts_its_flow():
    stays, labs = hospital(1)
    derived = {"n": linked("count", **WINDOW)}
    schema = schema_of({"it": linked("last")}, person="id", cohort=COHORT, derived=derived)
    counts = found(stays, derived["n"], tables={"labs": labs}, person="id")
    wards = stays[stays.ward != "ICU"]
    left = stays[(stays.ward != "ICU") & (counts >= 1)]
    firsts = left.sort_values("admitted", kind="stable").drop_duplicates("id")
    ours = encode(schema, Export(stays, {}, {"labs": labs}))
    assert ours.kept.tolist() == sorted(firsts.index)
    reached = [(ours.stages >= stage).sum() for stage in range(4)]
    assert reached == [frame.id.nunique() for frame in (stays, wards, left, left)]
    data = dt.TorchDataset(stays, schema=schema, tables={"labs": labs})
    served = next(data.generate_batches(data.get_data_specs().n_samples))[0]
    np.testing.assert_allclose(served[:, 0], ours.columns["x.it"], rtol=1e-6)
    assert schema.fit(data).to_dict()["x"]["it"]["centre"] == pytest.approx(served[:, 0].mean())


def test_rows_that_a_rule_leaves_out_may_hold_anything():
    labs = {
        "id": [1, 1],
        "test": ["crea", "culture"],
        "value": ["2", "sterile"],
        "taken": [1, "?!"],
    }
    entry = linked("first", where="test == 'crea' and value > 1")
    assert found({"id": [1]}, entry, tables={"labs": labs}, person="id") == [2]
    with pytest.raises(
        DataError, match="sample 1, column 'value' of the table 'labs' holds 'sterile'"
    ):
        found({"id": [1]}, linked("max", where="1", order=None), tables={"labs": labs}, person="id")


def test_a_missing_table_and_an_open_rule_are_told():
    with pytest.raises(OptionError, match="needs the table 'labs'"):
        found({"id": [1]}, linked("any"), person="id")
    with pytest.warns(UserWarning, match="Left out 1 row"):
        assert found(ROWS, {"formula": "b"}, cohort={"keep": ["a > 0"]}) == [0]


ODD_NUMBERS = ["", "1e308", "-1e308", "<5", "007", "inf", "0.1", "True", "1e-320"]
ODD_DATES = [
    "",
    "0001-01-01",
    "9999-12-31",
    "2020-01-09T10:00+05:00",
    "2020-01-10 00:00:00.123456789",
]


@settings(max_examples=25)
@given(
    st.sampled_from(["new", "-1", "999", "1e3"]),
    st.lists(
        st.tuples(st.sampled_from(ODD_DATES), st.sampled_from(["ICU", "med", "", "7"])), max_size=3
    ),
    st.lists(st.tuples(st.sampled_from(ODD_NUMBERS), st.sampled_from(ODD_DATES)), max_size=4),
    st.integers(0, 20),
)
def test_one_persons_rows_never_change_what_another_contributes(
    tmp_path_factory, who, visits, results, at
):
    x = {f"{t}{len(w)}": linked(t, censored=True, **w) for t in TAKES for w in ({}, WINDOW)}
    x["mix"] = {"formula": "log(mean0) / exp(count2) + years('1950-01-01', admitted)"}
    schema = schema_of(x, person="id", cohort=COHORT, derived={"n": linked("count")})
    folder = tmp_path_factory.mktemp("export")

    def contributions(*added):
        for name, frame, rows in zip(["stays", "labs"], hospital(2, 12), added, strict=True):
            lines = frame.to_csv(index=False).splitlines()
            lines[at + 1 : at + 1] = [",".join([who, *row]) for row in rows]
            (folder / f"{name}.csv").write_text("\n".join(lines))
        with warnings.catch_warnings(action="ignore"):
            export = Export(
                read_export(folder / "stays.csv"), {}, {"labs": read_export(folder / "labs.csv")}
            )
            one = encode(schema, export)
        table = np.column_stack(list(one.columns.values()))
        rows = {
            one.ids[person]: row.tobytes() for person, row in zip(one.persons, table, strict=True)
        }
        return {id: (stage, rows.get(id)) for id, stage in zip(one.ids, one.stages, strict=True)}

    before, after = (
        contributions([], []),
        contributions(visits, [("crea", *row) for row in results]),
    )
    assert {id: after[id] for id in before} == before


def test_a_study_reports_its_flow_and_pays_for_it_on_both_sides(tmp_path):
    stays, labs = hospital(3, 900)
    stays["died"] = stays.index % 2
    x = {"it": linked("last", range=[0, 9], missing="drop")}
    schema = {"person": "id", "x": x, "y": {"died": {"classes": [0, 1]}}, "cohort": COHORT}
    study = {
        "name": "a",
        "sites": ["a"],
        "schema": schema | {"derived": {"n": linked("count", **WINDOW)}},
    }
    (path := tmp_path / "study.toml").write_text(
        tomli_w.dumps(study | {"privacy": {"epsilon": 20}})
    )
    run = dt.run_study(path, {"a": stays}, out := tmp_path / "run", tables={"a": {"labs": labs}})
    stages = encode(dt.Schema.load(path), Export(stays, {}, {"labs": labs})).stages
    left = [row for row in run.history["flow"] if row["measure"] != "removed"]
    assert [row["value"] for row in left] == pytest.approx(
        [(stages >= n).sum() for n in range(4)], abs=12
    )
    log = [
        json.loads(line)["message"]
        for line in (out / "sites/a-sent.jsonl").read_text().splitlines()
    ]
    for side in ("trained", "held_out"):
        paid = [m["share"] for m in log if m.get("side") in ("all", "screened", side)]
        assert sum(paid) == pytest.approx(1 - log[-1]["left"], abs=0.01) and sum(paid) < 1 + 1e-9
    page = (out / "report.html").read_text()
    assert "n &gt;= 1" in page and "-7 to 0 days from admitted" in " ".join(page.split())
    assert len(dt.predict(out, stays[["id"]], tables={"labs": labs})) == len(stays)


@given(st.lists(st.text("07aZ.e+- ß", max_size=4) | st.sampled_from(["NA", "None"]), min_size=1))
def test_ids_are_read_at_once_as_they_are_one_by_one(texts):
    for ids in (texts, [1.0, -0.0, 2**60], [0.5, 7.0, NAN]):
        expected = [None if is_missing(one) else identity(one) for one in ids]
        assert identities(pa.array(np.array(ids))).to_pylist() == expected


def test_private_training_takes_a_cohort():
    stays, labs = hospital(4)
    y = {"long": {"formula": "ward == 'med'", "classes": [0, 1]}}
    schema = schema_of({"it": linked("count")}, y=y, person="id", cohort={"row": COHORT["row"]})
    data = dt.TorchDataset(stays, schema=schema, tables={"labs": labs})
    model, plan = torch.nn.Linear(2, 2), {"steps": 2, "noise_multiplier": 1, "max_grad_norm": 1}
    trainer = dt.PrivateTrainer(model, torch.nn.CrossEntropyLoss(), data, batch_size=8, **plan)
    assert list(trainer.gradients()) == [1, 2] and trainer.spent().unit == "person"
    assert data.get_data_specs().n_samples == stays.id.nunique()


PARIS = pd.to_datetime(["2021-01-01 00:30"]).tz_localize("Europe/Paris")
SENTINELS = pd.to_datetime(["1900-01-01", "2020-01-01"])
SMOKES = {"categories": ["none", "some"]}


@pytest.mark.parametrize(
    ("cells", "entry", "local", "expected"),
    [
        (np.float32([1.2, 0.7]), {"formula": "(it == 1.2) + (0.7 <= it <= 1.2)"}, {}, [2, 1]),
        (["01", "1", "x"], {"formula": "(it == 1) + (it == '01')"}, {}, [2, 1, 0]),
        (["> 89", "88"], {"formula": "it == 89", "censored": True}, {}, [1, 0]),
        (["0999", "−1", "2"], {"missing_codes": [999, -1]}, {"factor": 2}, [NAN, NAN, 4]),
        (SENTINELS, {"formula": "missing(it)", "missing_codes": ["1900-01-01"]}, {}, [1, 0]),
        (SENTINELS, {"formula": "year(it)"}, {"values": {"1900-01-01": ""}}, [NAN, 2020]),
        (["1.1.2020"], {"formula": "it in ['2020-01-01']"}, {"date_format": "%d.%m.%Y"}, [1]),
        (PARIS, {"formula": "year(it) + (it == '2021-01-01')"}, {}, [2022]),
        (PARIS.astype(str), {"formula": "floor(years('2003-01-01', it))"}, {}, [18]),
    ],
)
def test_a_cell_means_the_same_however_it_is_stored(cells, entry, local, expected):
    np.testing.assert_equal(found(pd.DataFrame({"it": cells}), entry, {"it": local}), expected)


def test_equality_and_a_sites_values_follow_the_files_marks(tmp_path):
    (path := tmp_path / "a.csv").write_text("it;b\n1.000;1\n1;1\n9,9;1\n")
    rows, local = read_export(path, decimal=",", thousands="."), {"values": {"9,9": ""}}
    np.testing.assert_equal(found(rows, {"formula": "it == 1"}, {"it": local}), [0, 1, NAN])


def of_labs(labs, entry, stays=None):
    entry, tables = {"table": "labs", "column": "value"} | entry, {"labs": pd.DataFrame(labs)}
    return found(stays or {"id": [1]}, entry, tables=tables, person="id").tolist()


def test_a_linked_row_counts_whatever_the_type_that_others_give_its_column():
    for other in (1.0, "<5"):
        assert of_labs({"id": [1, 1, 2], "value": [np.inf, 2, other]}, {"take": "count"}) == [1]
    for other in (2, 2.5):
        labs = {"id": np.float32([123456792, other]), "value": [1, 1]}
        assert of_labs(labs, {"take": "count"}, {"id": [123456792]}) == [1]
    assert of_labs({"id": [b"p1"], "value": [1]}, {"take": "count"}, {"id": [b"p1"]}) == [1]


def test_a_window_counts_the_days_of_the_local_calendar():
    entry = {"take": "count", "order": "value", "within": [0, 0], "of": "admitted"}
    for taken in (PARIS, PARIS.astype(str)):
        stays = {"id": [1], "admitted": ["2021-01-01"]}
        assert of_labs({"id": [1], "value": taken}, entry, stays) == [1]


def test_a_listed_category_is_never_a_missing_word():
    assert of_labs({"id": [1, 1], "value": ["none", "some"]}, {"take": "first"} | SMOKES) == [0]
    keep = ["it != 'some'", "not missing(it)"]
    assert found({"it": ["none", "some"]}, SMOKES, cohort={"keep": keep}).tolist() == [0]


def test_an_open_ended_timestamp_goes_with_missing_codes():
    rows = pa.table({"it": pa.array([2**62, 0], pa.timestamp("us"))})
    entry = {"formula": "missing(it)", "missing_codes": ["1970-01-01"]}
    assert found(rows, entry).tolist() == [0, 1]


def test_the_work_grows_with_the_length_of_the_schema():
    derived = {"f0": {"formula": "a"}}
    for n in range(1, 10):
        derived[f"f{n}"] = {"formula": "1 == (" * 30 + f"max(f{n - 1}, " * 5 + "1" + ")" * 35}
    nested = "0 < (" * 35 + "f9" + ") < 2" * 35
    assert found({"a": [1]}, {"formula": nested}, derived=derived) == [1]


def test_slips_that_would_pick_other_rows_are_refused():
    for slip in ["a in ['x' 'y']", "a > 1  # adults\nand b > 1", "a == 1 or 2", "missing('a')"]:
        with pytest.raises(OptionError):
            schema_of({"a": {}}, cohort={"keep": [slip]})
    with pytest.raises(OptionError, match="made of each other"):
        schema_of({"a": {}}, derived={"b": {"days": ["c", "d"]}, "c": {"formula": "b"}})
    with pytest.raises(OptionError, match="is worked out"):
        found(ROWS, {"formula": "b"}, {"it": {"factor": 2}}, cohort={"keep": ["it > 0"]})
    with pytest.raises(DataError, match='take = "first"'):
        of_labs({"id": [1], "value": ["2020-01-01"]}, {"take": "min"})


@pytest.mark.parametrize(("made", "factor"), [({}, 7), ({"formula": "dead"}, 1)])
def test_a_time_keeps_its_outcomes_missing_codes(made, factor):
    y = {"time": "t", "event": [1], "horizon": 99, "missing_codes": [-1, "lost"], "missing": "drop"}
    rows = {"a": [1, 2, 3], "dead": [1, 1, 1], "t": [-1, "lost", 2]}
    export = Export(rows, {"t": {"factor": factor}})
    assert encode(schema_of({"a": {}}, y={"dead": y | made}), export).columns["time.dead"] == [
        2 * factor
    ]


def test_a_field_that_bears_a_dates_name_does_not_hide_it():
    x = {"born": {"formula": "year(born)"}, "it": {"days": ["born", "seen"]}}
    assert encode(schema_of(x), Export(ROWS)).columns["x.it"][1] == 365.5
