import tomllib
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app
from declearn_torchdata.errors import DataError, OptionError
from declearn_torchdata.schema.schema import rules_of
from declearn_torchdata.study.draft.file import draft
from declearn_torchdata.study.export import Export, encode, no_rows
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.scoring import score

X = {"age": {"range": [0, 100]}}
DEATH = {"time": "days", "event": [1], "horizon": 10}
VISITS = {"count": True, "range": [0, 20], "exposure": "years"}
ALL = {"death": DEATH, "visits": VISITS, "falls": {"count": True, "range": [0, 9]}}
ALL["ill"] = {"classes": ["no", "yes"]}
ROWS = {
    "age": [20, 40, 60, 80],
    "death": [1, 1, 2, 0],
    "days": [10, 10 + 1e-9, 0, 30],
    "visits": [0, 9, 1, 2],
    "years": [1, 0.5, 2, 4],
    "falls": [3, 0, 0, 1],
    "ill": ["no", "yes", "yes", "yes"],
}


def schema_of(**y):
    return dt.Schema({"x": X, "y": y})


def labels(rows, schema, **options):
    data = dt.TorchDataset(rows, schema=schema, **options)
    return next(data.generate_batches(data.get_data_specs().n_samples))[1]


@pytest.mark.parametrize(
    "form", [dict, pd.DataFrame, lambda rows: dt.Pipe(rows).map(lambda row: row)]
)
def test_outcomes_are_served_in_the_schemas_order(form):
    death, visits, falls, ill = served = labels(form(ROWS), schema_of(**ALL))
    assert isinstance(served, list)
    assert death.tolist() == [[10, 1], [10, 0], [0, 0], [10, 0]]
    assert visits.tolist() == [[0, 1], [9, 0.5], [1, 2], [2, 4]]
    assert (falls.tolist(), ill.tolist()) == ([3, 0, 0, 1], [0, 1, 1, 1])
    assert [y.dtype for y in served] == [torch.float32] * 3 + [torch.int64]
    assert torch.equal(labels(form(ROWS), schema_of(death=DEATH)), death)


def test_a_curators_columns_follow_from_each_row_alone():
    rows = {name.upper() + "_": values for name, values in ROWS.items()}
    names, schema = {name: name.upper() + "_" for name in ROWS}, schema_of(**ALL)
    columns = encode(schema, Export(rows, names)).columns
    assert columns["y.death"].tolist() == [1, 0, 0, 0]
    assert columns["time.death"].tolist() == [10, 10, 0, 10]
    assert columns["y.visits"].tolist() == ROWS["visits"]
    assert columns["exposure.visits"].tolist() == ROWS["years"]
    assert columns["exposure.falls"].tolist() == [1] * 4
    empty = no_rows(schema).columns
    assert all(values.dtype == empty[key].dtype for key, values in columns.items())
    for at in range(4):
        alone = encode(schema, Export({k: v[at : at + 1] for k, v in rows.items()}, names)).columns
        assert {k: v[0] for k, v in alone.items()} == {k: v[at] for k, v in columns.items()}


def test_a_missing_status_or_time_is_not_censoring():
    rows = ROWS | {"death": [None, 9, 1, 1], "days": [1, 2, -1, 9]}
    with pytest.raises(DataError, match="'death'.* missing"):
        labels(rows, schema_of(death=DEATH))
    with pytest.warns(UserWarning, match="Dropped 3 of 4"):
        kept = labels(rows, schema_of(death=DEATH | {"missing": "drop", "missing_codes": [9, -1]}))
    assert kept.tolist() == [[9, 1]]


@pytest.mark.parametrize(
    ("column", "value", "said"),
    [
        ("days", -1, "a time must be 0 or more"),
        ("visits", -1, "a count must be a whole number"),
        ("falls", 0.5, "a count must be a whole number"),
        ("years", 0, "an exposure must be above 0"),
    ],
)
def test_an_impossible_amount_is_refused_with_its_row(column, value, said):
    rows = ROWS | {column: [1, 1, value, 1]}
    with pytest.raises(DataError, match=f"(?s) 2, .*'{column}'.*{said}.*Correct it"):
        encode(schema_of(**ALL), Export(rows))


@pytest.mark.parametrize(
    ("role", "entry", "said"),
    [
        ("y", {"time": "days"}, "time needs event and horizon"),
        ("y", {"event": [1]}, "event needs time and horizon"),
        ("y", {"exposure": "years"}, "exposure needs count"),
        ("y", DEATH | {"classes": [0, 1]}, "time cannot go with classes"),
        ("y", DEATH | {"count": True}, "time cannot go with count"),
        ("y", DEATH | {"missing_codes": [1]}, "both event and missing_codes"),
        ("y", DEATH | {"time": "age"}, "Remove that from x"),
        ("y", DEATH | {"time": "it"}, "a column of its own"),
        ("y", VISITS | {"log": True}, "count cannot go with log"),
        ("y", VISITS | {"range": [1, 5]}, "must start at 0"),
        ("y", {"range": [0, 1], "per": 2}, "a single number in x"),
        ("x", DEATH, "time is for an outcome"),
        ("x", {"categories": [0, 1], "per": 2}, "a single number in x"),
        ("x", {"categories": [0, 1], "reference": False}, "reference must be one of 0, 1"),
        ("x", {"categories": ["f", "m"], "reference": "F"}, "reference must be one of"),
        ("x", {"range": [0, 1], "reference": 1}, "reference needs categories or classes"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(role, entry, said):
    table = {"x": X, "y": {}}
    with pytest.raises(OptionError, match=said):
        dt.Schema(table | {role: table[role] | {"it": entry}})


def test_a_reference_is_found_among_the_levels():
    x = {"a": {"categories": [True, False], "reference": False}}
    x["b"] = {"categories": {"1": ["i"], "2": ["ii"]}, "reference": 2}
    for rule in rules_of(dt.Schema({"x": x}), "x").values():
        assert rule.levels.index(str(rule.reference)) == 1


def test_specs_and_fit_know_each_outcome():
    y = ALL | {"ill": ALL["ill"] | {"weights": "balanced"}, "sex": {"classes": ["f", "m"]}}
    rows = ROWS | {"sex": list("fffm")}
    fitted = schema_of(**y).fit(rows)
    assert fitted.to_dict()["y"] == y | {"ill": ALL["ill"] | {"weights": [1, 1 / 3]}}
    specs = dt.TorchDataset(rows, schema=fitted).get_data_specs()
    assert specs.classes is None
    assert specs.target_kind == "time to event, count, count, classes, classes"


def content():
    table = {"name": "s", "sites": ["a"], "schema": {"x": X, "y": ALL}, "privacy": {"epsilon": 3}}
    return table | {"analysis": {"risk": {"kind": "prediction", "y": "ill"}}}


def test_predicting_needs_no_outcomes_columns():
    names = {name: name.upper() for name in ROWS}
    scores = score(study_of(content()), torch.nn.Linear(1, 1), {"AGE": [1, 2]}, [], names, {}, {})
    assert scores.shape == (2, 3)


def served():
    return dt.TorchDataset(ROWS, schema=schema_of(**ALL))


@pytest.mark.parametrize("with_study", [True, False])
def test_inspect_counts_every_outcome(tmp_path, with_study):
    pd.DataFrame(ROWS).to_csv(data := tmp_path / "rows.csv", index=False)
    (study := tmp_path / "study.toml").write_text(study_of(content()).to_toml())
    words = [str(data), "--study", str(study)] if with_study else [f"{__name__}:served"]
    result = CliRunner().invoke(app, ["inspect", *words])
    for counts in ["no event: 3, event: 1", "12 in 4 rows and 7.5 years", "no: 1, yes: 3"]:
        assert counts in result.output


def cohort():
    rng = np.random.default_rng(0)
    return {
        "age": rng.normal(60, 10, 200).round(1),
        "death": rng.integers(0, 2, 200),
        "days_followed": rng.integers(1, 2000, 200),
        "visits": rng.poisson(2, 200),
        "person_years": rng.uniform(0.1, 5, 200),
        "ill": rng.choice(["no", "yes"], 200),
    }


def drafted(rows, y, **options):
    with warnings.catch_warnings(action="ignore"):
        found = tomllib.loads(draft(dt.Pipe(rows), y, name="test", **options))
        encode(dt.Schema(found["schema"]), Export(rows))
    return found


def test_a_draft_proposes_times_counts_and_their_analyses(tmp_path):
    pd.DataFrame(cohort()).to_csv(data := tmp_path / "rows.csv", index=False)
    result = CliRunner().invoke(app, ["draft", str(data), "--y", "death,visits", "--y", "ill"])
    found = tomllib.loads(result.stdout)
    assert list(found["schema"]["x"]) == ["age"]
    death, visits, _ = found["schema"]["y"].values()
    assert (death["time"], death["event"]) == ("days_followed", [1])
    assert (visits["count"], visits["exposure"]) == (True, "person_years")
    kinds = [table["kind"] for table in found["analysis"].values()]
    assert kinds == ["describe", "survival", *["regression"] * 3, "prediction"]


@pytest.mark.parametrize(
    ("name", "values", "event"),
    [("status", [1, 2], [2]), ("status", ["Alive", "Dead"], ["Dead"]), ("censored", [0, 1], [0])],
)
def test_a_draft_tells_which_value_is_the_event(name, values, event):
    rows = {"age": cohort()["age"], name: values * 100, "time": cohort()["days_followed"]}
    for y in (name, ["time", name]):
        ((_, entry),) = drafted(rows, y)["schema"]["y"].items()
        assert (entry["time"], entry["event"]) == ("time", event)


def test_a_plain_class_or_number_is_drafted_as_a_prediction():
    rows = cohort()
    for y, exclude in [("ill", []), ("age", []), ("death", ["days_followed", "person_years"])]:
        found = drafted(rows, y, exclude=exclude)
        assert "analysis" not in found and found["schema"]["y"][y].keys() <= {"classes", "range"}
