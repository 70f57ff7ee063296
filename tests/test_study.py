"""A study's file and commands, on one machine."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from studies import SITES, content, export, history, own_model, write_exports, write_study
from test_cli import run

import declearn_torchdata as dt
from declearn_torchdata.cli.exports import column_names
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.transport import differing_keys

PREDICTION = {"kind": "prediction"}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ok(*words):
    result = run(*words)
    assert result.exit_code == 0, result.output
    return result.stdout


def refused(*words):
    result = run(*words)
    assert result.exit_code == 1 and "Traceback" not in result.output, result.output
    return result.output


def simulated(sizes=(2000, 1500, 30), **options):
    ok("simulate", *write_exports(sizes), "--study", write_study(**options))
    new = export(2000, seed=9, visits=1)
    return new, dt.predict("run", new[["age", "marker", "sex"]]), history()["results"]


def counts():
    return [site["persons"] for site in history()["sites"]]


def holds(figure, truth, slack):
    return figure["low"] - slack <= truth <= figure["high"] + slack


def test_two_classes_with_a_site_of_thirty():
    new, scores, results = simulated()
    auc = roc_auc_score(new.sick == "yes", scores.p_yes)
    assert auc > 0.85 and holds(results["auc"], auc, 0.01)
    assert holds(results["accuracy"], (scores.prediction == new.sick).mean(), 0.01)
    assert counts() == pytest.approx([2000, 1500, 30], abs=40)
    assert [site["rounds"] for site in history()["sites"]] == [3] * 3
    assert dt.Schema.load("run/study.toml").to_dict()["x"]["age"]["centre"] == pytest.approx(
        60, abs=3
    )
    for site in SITES:
        total = json.loads(ok("ledger", f"run/sites/{site}.json", "--json"))
        assert 2.97 < total["epsilon"] <= 3 and (total["delta"], total["unit"]) == (1e-5, "person")
        assert [(entry["kind"], entry["reserved"]) for entry in total["runs"]] == [("study", None)]
        assert history(f"run/sites/{site}") == history()
    assert "In all: ε=" in ok("ledger", "run/sites/lyon.json")
    assert "finished run" in refused("simulate", "lyon.csv", "--study", "study.toml")


def test_several_classes():
    new, scores, results = simulated(y="grade", model={"kind": "mlp"})
    accuracy = (scores.prediction == new.grade).mean()
    assert accuracy > 0.75 and list(results) == ["accuracy", "baseline_accuracy"]
    assert holds(results["accuracy"], accuracy, 0.01)


def test_a_quantity_that_fills_little_of_its_range():
    new, scores, results = simulated((6000, 6000, 6000), y="stay")
    error = (scores.prediction - new.stay).abs()
    assert error.mean() < 0.45 * new.stay.std() and holds(results["mae"], error.mean(), 0.1)
    assert "error_cap" in history()


def test_a_users_model_and_rows_as_the_unit():
    model = own_model("nn.Sequential(nn.Dropout(0.05), nn.Linear(features, 2))")
    new, scores, results = simulated((300, 200, 30), model=model, person=None, held_out=0)
    assert roc_auc_score(new.sick == "yes", scores.p_yes) > 0.85
    assert results == {} and history()["unit"] == "row"


def test_too_few_persons_to_tell():
    output = ok("simulate", *write_exports((30, 30, 1)), "--study", write_study(epsilon=1))
    assert "Accuracy: too few persons to tell" in output


def test_one_table_is_dealt_out_by_person():
    export(300).to_csv("all.csv", index=False)
    ok("simulate", "all.csv", "--study", write_study(epsilon=100), "--partition", "dirichlet")
    assert sum(counts()) == pytest.approx(300, abs=5)


def test_a_site_with_its_own_names_and_marks():
    write_exports((50, 60, 70))
    own = export(60).rename(columns={"age": "AGE_YRS", "pid": "IPP"})
    own.to_csv("lille.csv", index=False, sep=";", decimal=",")
    files = ["paris.csv", "lyon.csv", "lille.csv", "--study", write_study(epsilon=100)]
    output = refused("simulate", *files)
    assert "lille failed" in output and "--site-option lille:encoding=cp1252" in output
    names = ["--columns", "lille:age=AGE_YRS,pid=IPP", "--site-option", "lille:decimal=,"]
    ok("simulate", *files, *names)
    assert counts() == pytest.approx([50, 60, 70], abs=3)
    words = ["lille.csv", "--decimal", ",", "--columns", "age=AGE_YRS", "--keep", "IPP"]
    scores = pd.read_csv(io.StringIO(ok("predict", "run", *words)))
    assert list(scores) == ["IPP", "prediction", "p_no", "p_yes"] and list(scores.IPP) == list(
        own.IPP
    )


@pytest.mark.parametrize("listed", ["cd4=CD4, Basis, age=Alter", '"cd4=CD4, Basis",age=Alter'])
def test_a_column_may_have_a_comma_in_its_name(listed):
    assert column_names([listed]) == {"cd4": "CD4, Basis", "age": "Alter"}


def test_inspect_lists_every_misfit():
    rows = export(50).drop(columns="pid").assign(sex="x", age=np.nan)
    rows.to_csv("bad.csv", index=False)
    output = refused("inspect", "bad.csv", "--study", write_study())
    assert all(word in output for word in ("3 problems", "'pid'", "'sex'", "'age'"))
    assert "--columns pid=COLUMN" in output
    assert "of 50 persons" in ok("inspect", *write_exports((50,)), "--study", "study.toml")
    assert "Leave out --y" in refused("inspect", "lyon.csv", "--study", "study.toml", "--y", "age")


def test_inspect_shows_numbers_as_the_export_has_them():
    Path("own.csv").write_text("dose,y\n1.5,0\n-9,0\n3,1\n700,0\n,1\n")
    Path("own.toml").write_text(
        'name = "s"\nsites = ["a"]\nprivacy.epsilon = 1\nschema.y.y.classes = [0, 1]\n'
        'schema.x.dose = { range = [0, 50], log = true, missing = "flag", missing_codes = [-9] }'
    )
    output = ok("inspect", "own.csv", "--study", "own.toml")
    assert "0: 3, 1: 2." in output
    assert "dose: lowest 1.5, median 3, highest 700, 2 missing" in output


def test_a_draft_runs_as_it_is():
    files = write_exports((200, 200))
    Path("study.toml").write_text(ok("draft", files[0], "--y", "sick", "--sites", "lyon,lille"))
    ok("simulate", *files, "--study", "study.toml")
    assert history()["unit"] == "person"


def test_the_demo_can_be_run_again():
    Path("demo").mkdir()
    output = ok("demo", "--study")
    assert "p_dead" in output and output.endswith("Open demo-2/run/report.html in a browser.\n")
    assert history("demo-2/run")["results"]["auc"]["value"] > 0.75


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"trainig": {}}, "Did you mean 'training'"),
        ({"training": {"round": 3}}, "Did you mean 'rounds'"),
        ({"epsilon": 3}, r"belongs under \[privacy\]"),
        ({"privacy": {}}, "epsilon is missing"),
        ({"privacy": {"epsilon": "3"}}, "epsilon must be a number"),
        ({"privacy": {"epsilon": 1, "delta": 0}}, "delta must be"),
        ({"training": {"held_out": 1}}, "held_out must be"),
        ({"training": {"min_sites": 4}}, "there are 3 sites"),
        ({"sites": ["lyon", "Lyon"]}, "different names"),
        ({"sites": ["../lyon"]}, "different names"),
        ({"model": {"kind": "mlp", "factory": "m.py:make"}}, "Keep one"),
        ({"schema": {"x": {"age": {}}, "y": {"y": {"classes": [0, 1]}}}}, "add public bounds"),
        ({"schema": {"x": {"age": {"range": [0, 1]}}}}, "y is missing"),
        ({"privacy": {"epsilon": 1, "delta": 1e-13}}, "delta must be a number from 1e-12"),
        ({"privacy": {"epsilon": float("nan")}}, "epsilon must be a number"),
        ({"privacy": {"epsilon": 1, "min_persons": 0}}, "min_persons must be a whole number"),
        ({"training": {"min_persons": 9}}, r"belongs under \[privacy\]"),
        ({"training": {"rounds": True}}, "rounds must be a whole number"),
        ({"training": 3}, r"training must be a \[table\]"),
        ({"analysis": {}}, r"tables \[analysis.NAME\]"),
        ({"analysis": {"kind": "prediction"}}, r"tables \[analysis.NAME\]"),
        ({"analysis": {"../a": PREDICTION}}, "with names of letters"),
        ({"analysis": {"a": PREDICTION, "A": PREDICTION}}, "with names of letters"),
        ({"analysis": {"a": {}}}, r"\[analysis.a\] kind must be one of: .*prediction"),
        ({"analysis": {"a": {"kind": ["prediction"]}}}, "kind must be one of"),
        ({"analysis": {"a": PREDICTION | {"shar": 1}}}, r"\[analysis.a\] .*Did you mean 'share'"),
        ({"analysis": {"a": PREDICTION | {"share": 0}}}, "share must be a number from"),
        (
            {"analysis": {"a": PREDICTION | {"y": "age"}}},
            "which is no outcome. Set it to one of 'sick'",
        ),
        ({"analysis": {"a": PREDICTION, "b": PREDICTION}}, "one prediction at most"),
    ],
)
def test_a_wrong_study_names_its_fix(change, said):
    with pytest.raises(ValueError, match=said):
        study_of(content() | change)


def test_every_problem_is_listed_at_once():
    with pytest.raises(ValueError, match="3 problem"):
        study_of(content(rounds=0, epsilon=0, sites=[]))


def test_a_run_is_named_by_what_it_may_not_change():
    def name(**options):
        return study_of(content(**options)).run_name(7)

    free = {"analysis": {"model": PREDICTION}}
    assert name() == name(more=free, patience=1, min_sites=1)
    others = name(epsilon=2), name(rows_per_person=2), name(more={"analysis": {"a": PREDICTION}})
    assert len({name(), *others}) == 4


def test_studies_are_compared_by_meaning():
    spelt = content(held_out=0.2, epsilon=3)
    spelt["schema"]["x"]["age"] = {"missing": "error", "range": [0.0, 120.0]}
    terms = study_of(content()).terms()
    assert differing_keys(terms, json.loads(json.dumps(study_of(spelt).terms()))) == []
    spelt["schema"]["x"] = dict(reversed(spelt["schema"]["x"].items()))
    assert differing_keys(terms, study_of(spelt).terms()) == ["schema.x (its fields, in order)"]


def test_a_folder_with_other_files_is_not_written_over():
    before = Path(write_study()).read_text()
    assert "Choose another folder" in refused("serve", "study.toml", "--out", ".", "--port", 0)
    assert Path("study.toml").read_text() == before


def test_files_without_a_header_go_through_as_they_are():
    files = [f"processed.{site}.data" for site in SITES]
    for seed, file in enumerate(files):
        rows = export(150, seed, visits=1)[["age", "marker", "sex", "sick"]]
        rows.loc[::9, "age"] = np.nan if seed else 60
        rows.to_csv(file, index=False, header=False, na_rep="?")
    reading = ["--no-header", "--names", "age,marker,sex,sick"]
    Path("one.toml").write_text(ok("draft", files[0], *reading, "--y", "sick"))
    assert "150 rows" in ok("inspect", files[1], *reading, "--study", "one.toml")
    Path("study.toml").write_text(ok("draft", *files, *reading, "--y", "sick"))
    ok("simulate", *files, *reading, "--study", "study.toml")
    assert [site["name"] for site in history()["sites"]] == SITES
    assert counts() == pytest.approx([150] * 3, abs=40)


def test_a_ledger_of_two_units_shows_a_total_for_each():
    files = write_exports((50,))
    ok("simulate", *files, "--study", write_study(sites=["lyon"], rounds=1))
    rows = dt.TorchDataset({"x": [1.0] * 9, "y": [1.0] * 9}, y="y")
    plan = {"batch_size": 9, "max_grad_norm": 1, "steps": 1, "epsilon": 1}
    with pytest.warns(UserWarning, match="another unit"):
        model, ledger = torch.nn.Linear(1, 1), "run/sites/lyon.json"
        trainer = dt.PrivateTrainer(model, lambda out, _: out.sum(), rows, ledger=ledger, **plan)
    list(trainer.gradients())
    shown = json.loads(ok("ledger", ledger, "--json"))
    assert shown["epsilon"] is None
    assert shown["by_unit"] == pytest.approx({"person": 3, "row": 1}, abs=0.05)
    assert "never added" in ok("ledger", ledger)


def test_inspect_does_not_warn_of_weights_that_the_study_fills_in(recwarn):
    study = content()
    study["schema"]["y"] = {"sick": {"classes": ["no", "yes"], "weights": "balanced"}}
    Path("study.toml").write_text(study_of(study).to_toml())
    result = run("inspect", *write_exports((50,)), "--study", "study.toml")
    assert "median" in result.output
    assert "weights" not in result.output + str([str(caught.message) for caught in recwarn])
