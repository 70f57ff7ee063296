import csv
import io
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError, OptionError
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.run_folder import save_model
from declearn_torchdata.study.scoring import predict, write_csv

X = {"age": {"range": [0, 100], "missing": "drop"}, "sex": {"categories": ["f", "m"]}}
ROWS = {"age": [100, 25, 50], "sex": ["F", "m", "f"]}


def sigmoid(*logits):
    return pytest.approx([1 / (1 + math.exp(-logit)) for logit in logits], nan_ok=True)


@pytest.fixture
def run(tmp_path):
    """Save a linear model whose outputs are multiples of the first feature."""

    def save(y=None, x=X, slopes=(1.0,)):
        schema = {"person": "id", "x": x, "y": {"fate": y or {"classes": ["alive", "dead"]}}}
        study = study_of({"name": "s", "sites": ["a"], "schema": schema, "privacy": {"epsilon": 1}})
        module = build_model(study)[0]
        for values in module.parameters():
            torch.nn.init.zeros_(values)
        module.linear.weight.data[:, 0] = torch.tensor(slopes)
        save_model(tmp_path / "run", study, module)
        return tmp_path / "run"

    return save


@pytest.mark.parametrize(
    "kind", [dict, pd.DataFrame, dt.Pipe, lambda rows: pd.DataFrame(rows).to_dict("records")]
)
def test_any_table_is_predicted_without_a_label_or_a_person(run, kind):
    scores = predict(run(), kind(ROWS), keep=["age"])
    assert list(scores) == ["age", "prediction", "p_alive", "p_dead"]
    assert scores.age.tolist() == ROWS["age"]
    assert scores.prediction.tolist()[:2] == ["dead", "alive"]
    assert scores.p_dead.tolist() == sigmoid(1, -0.5, 0)


def test_a_frame_keeps_its_index_and_its_long_integers(run):
    frame = pd.DataFrame(ROWS | {"id": pd.array([2**60 + 1, None, 3])}, index=[7, 7, 2])
    scores = predict(run(), frame, keep="id")
    assert scores.index.tolist() == [7, 7, 2]
    write_csv(scores, file := io.StringIO())
    assert [row[0] for row in csv.reader(io.StringIO(file.getvalue()))][1:] == [
        str(2**60 + 1),
        "",
        "3",
    ]


def test_classes_are_spelt_as_in_the_study(run):
    numbered = predict(run({"classes": [4, 2, 9]}, slopes=[0, 1, -1]), ROWS)
    assert numbered.prediction.tolist()[:2] == [2, 9]
    assert numbered[["p_4", "p_2", "p_9"]].sum(axis=1).tolist() == pytest.approx([1] * 3)
    merged = predict(run({"classes": {"no": [0], "yes": [1, 2]}}), ROWS)
    assert merged.prediction.tolist()[:2] == ["yes", "no"]


def test_a_quantity_comes_back_in_its_unit_and_range(run):
    target = {"range": [1, 20], "log": True, "centre": 2, "scale": 2}
    scores = predict(run(target), ROWS)
    assert list(scores) == ["prediction"]
    assert scores.prediction.tolist() == pytest.approx([20, math.e, math.e**2])


@pytest.mark.parametrize("options", [{}, {"numeric": ["ANS"]}])
def test_kept_columns_are_as_written_whatever_their_names(run, tmp_path, options):
    (file := tmp_path / "new.csv").write_text(
        "IPP;ANS;Sex;dose\n007;100,0;f;1,50\n123456789012345678;25;m;NA\n"
    )
    columns = {"id": "ipp", "age": "ANS", "fate": "absent"}
    scores = predict(
        run(), file, keep=["ID", "age", "DOSE"], columns=columns, decimal=",", **options
    )
    assert scores[["ID", "age", "DOSE"]].to_numpy().tolist() == [
        ["007", "100,0", "1,50"],
        ["123456789012345678", "25", "NA"],
    ]
    assert scores.p_dead.tolist() == sigmoid(1, -0.5)


@pytest.mark.parametrize("ages, logits", [("100,,?", [1, np.nan, np.nan]), (",,", [np.nan] * 3)])
def test_a_row_that_training_would_drop_stays_empty(run, tmp_path, ages, logits):
    (file := tmp_path / "new.csv").write_text("age,sex\n" + ages.replace(",", ",f\n") + ",f\n")
    with pytest.warns(UserWarning, match=r"no prediction.*in 'age'.*line 3.*line 4") as caught:
        scores = predict(run(), file)
    assert len(caught) == 1
    assert scores.p_dead.tolist() == sigmoid(*logits)
    assert scores.prediction.isna().tolist() == np.isnan(logits).tolist()


def test_a_gap_that_training_would_refuse_empties_only_its_row(run):
    x = X | {"age": {"range": [0, 100]}}
    with pytest.warns(UserWarning, match="1 in 'age', 1 in 'sex'") as caught:
        scores = predict(run(x=x), {"age": [100, None, 50], "sex": ["f", "m", ""]})
    assert len(caught) == 1
    assert scores.p_dead.tolist() == sigmoid(1, np.nan, np.nan)


def test_missing_dates_and_categories_leave_rows_empty_too(run):
    x = {
        "stay": {"days": ["in", "out"], "range": [0, 10], "missing": "drop"},
        "sex": X["sex"] | {"missing": "drop"},
    }
    rows = {"in": ["2024-01-01"] * 3, "out": ["2024-01-11", "", "2024-01-02"], "sex": [*"ff", None]}
    with pytest.warns(UserWarning, match="1 in 'stay', 1 in 'sex'"):
        assert predict(run(x=x), rows).p_dead.tolist() == sigmoid(1, np.nan, np.nan)


def test_rows_keep_their_place_across_chunks(run):
    ages = np.random.default_rng(0).uniform(0, 100, 70_000)
    ages[69_000] = np.nan
    with pytest.warns(UserWarning, match="sample 69000"):
        scores = predict(run(x={"age": X["age"]}), {"age": ages})
    np.testing.assert_allclose(scores.p_dead, 1 / (1 + np.exp(1 - ages / 50)), atol=1e-6)


def test_a_model_of_ones_own_gets_each_input(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "class Make(torch.nn.Linear):\n"
        "    def forward(self, ecg, table): return ecg.sum(1, keepdim=True) + table\n"
        "def make(): return Make(1, 1)\n"
    )
    x = {"ecg": {"shape": [2], "range": [-1, 1], "missing": "drop"}, "age": X["age"]}
    content = {"name": "s", "sites": ["a"], "privacy": {"epsilon": 1}}
    content |= {"schema": {"x": x, "y": {"y": {"classes": [0, 1]}}}}
    study = study_of(content | {"model": {"factory": "own.py:make"}}, tmp_path)
    save_model(tmp_path / "run", study, build_model(study)[0])
    with pytest.warns(UserWarning, match="in 'ecg'"):
        scores = predict(tmp_path / "run", {"ecg": [[0.5, 0.25], None], "age": [100, 50]})
    assert scores.p_1.tolist() == sigmoid(1.75, np.nan)


@pytest.mark.parametrize(
    "rows, options, error, message",
    [
        (ROWS | {"P_dead": [0] * 3}, {"keep": ["P_dead"]}, OptionError, "two columns named"),
        (ROWS, {"keep": ["sexe"]}, DataError, "no column 'sexe'"),
        (ROWS, {"columns": {"aeg": "age"}}, OptionError, "'aeg'"),
        (ROWS, {"sep": ";"}, OptionError, "for reading a file"),
        ({"age": [1]}, {}, DataError, "The schema has 'sex'"),
        ({"age": [], "sex": []}, {}, DataError, "no rows"),
        ({"age": [None, 1], "sex": ["f", "x"]}, {}, DataError, "sample 1, column 'sex' holds 'x'"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(run, rows, options, error, message):
    with pytest.raises(error, match=message), warnings.catch_warnings(action="error"):
        predict(run(), rows, **options)


def test_a_spreadsheet_runs_nothing_in_the_csv():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1"]
    harmless = ["-1.50", "-1,5", "-2e-3", "007", 'a "b"\nc', "a\r=1", "a=b"]
    frame = pd.DataFrame({"=note": formulas + harmless, "change": -1.5})
    write_csv(frame, file := io.StringIO(newline=""))
    file.seek(0)
    assert list(csv.reader(file)) == [
        ["'=note", "change"],
        *([f"'{cell}", "-1.5"] for cell in formulas),
        *([cell, "-1.5"] for cell in harmless),
    ]
    assert frame["=note"][0] == "=1+1"
