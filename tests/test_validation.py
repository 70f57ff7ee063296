"""A finished run's model, measured at new sites."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pooled import run, study
from scipy.special import expit
from sklearn import metrics
from test_cli import run as command

import declearn_torchdata as dt
from declearn_torchdata.errors import FederationError, OptionError
from declearn_torchdata.study.export import Export
from declearn_torchdata.study.finished_model import differences
from declearn_torchdata.study.made_up import Guesses
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.parties import simulate
from declearn_torchdata.study.plan import plan_of
from declearn_torchdata.study.run_folder import save_model

X = {
    "age": {"range": [0, 120]},
    "sex": {"categories": ["f", "m"]},
    "marker": {"range": [0, 100], "missing": "flag"},
}
Y = {
    "sick": {"classes": ["no", "yes"]},
    "grade": {"classes": [0, 1, 2]},
    "stay": {"range": [0, 100]},
    "visits": {"count": True, "range": [0, 100]},
    "death": {"time": "days", "event": [1], "horizon": 1},
}
STORED = Path(__file__).parent / "stored" / "run-1"
FACTORY = """
import torch
def make(features, outputs):
    return torch.nn.Sequential(torch.nn.Linear(features, outputs))
"""


def patients(persons, seed, age=60):
    draws = np.random.default_rng(seed)
    ages, sex = draws.normal(age, 10, persons), draws.choice(["f", "m"], persons)
    marker = np.where(draws.random(persons) < 0.1, np.nan, draws.exponential(1.5, persons))
    risk = (ages - 62) / 10 + 0.5 * (sex == "m") + np.nan_to_num(marker) / 3 - 1
    due = draws.exponential(np.exp(-risk))
    return pd.DataFrame({"age": ages, "sex": sex, "marker": marker}).assign(
        sick=np.where(draws.random(persons) < expit(risk), "yes", "no"),
        grade=np.digitize(risk + draws.normal(size=persons), [-1, 0.5]),
        stay=30 + 5 * risk + draws.normal(0, 2, persons),
        visits=draws.poisson(np.exp(1 + risk / 3)),
        days=due.clip(0, 1),
        death=(due < 1) * 1,
    )


def train(folder, y, kind):
    sections = {"model": {"kind": kind}, "training": {"rounds": 1, "held_out": 0}}
    done = run(study(X, {y: Y[y]}, 2, 1, **sections), patients(1000, 0))
    save_model(folder, done._study, done.module)  # without the report, which takes long to draw
    return done


def validating(folder, *models, x=X, y=Y, epsilon=100, more=None, **keys):
    tables = {Path(m).name: {"kind": "validation", "model": str(m), **keys} for m in models}
    return study(
        x, y, epsilon, 2, folder=folder, analysis=tables | (more or {}), training={"rounds": 1}
    )


def estimates(done, name):
    return done.results[name].set_index(["measure", "term", "group"]).estimate


def test_each_figure_is_that_of_scikit_learn_on_predict(tmp_path):
    """The new persons are older, so the new sites' centres and scales would give other figures."""
    kinds = {
        "sick": "mlp",
        "grade": "trees",
        "stay": "linear",
        "visits": "linear",
        "death": "linear",
    }
    rows = patients(8000, 1, age=68)
    found = {y: train(tmp_path / y, y, kind).predict(rows) for y, kind in kinds.items()}
    beside = {"own": {"kind": "prediction", "y": "stay", "share": 0.1}}
    done = run(validating(tmp_path, *kinds, more=beside), rows)
    is_sick, risk = rows.sick == "yes", found["sick"].p_yes
    for (y, measure), true in {
        ("sick", "auc"): metrics.roc_auc_score(is_sick, risk),
        ("sick", "brier"): metrics.brier_score_loss(is_sick, risk),
        ("sick", "observed_expected"): is_sick.sum() / risk.sum(),
        ("grade", "accuracy"): metrics.accuracy_score(rows.grade, found["grade"].prediction),
        ("stay", "mae"): metrics.mean_absolute_error(rows.stay, found["stay"].prediction),
        ("visits", "rmse"): metrics.root_mean_squared_error(
            rows.visits, found["visits"].prediction
        ),
        ("death", "auc"): metrics.roc_auc_score(rows.death, found["death"].prediction),
        ("death", "brier"): metrics.brier_score_loss(rows.death, found["death"].prediction),
    }.items():
        assert estimates(done, y)[measure, "", "all"] == pytest.approx(true, rel=0.02), (y, measure)


def test_a_run_of_format_1_under_shared_noise_and_after_its_folder_is_gone(tmp_path):
    shutil.copytree(STORED, tmp_path / "old")
    rows, keys = patients(6000, 2), {"by": "sex", "thresholds": [0.3]}
    analysis = {"new": {"kind": "validation", "model": "old", **keys}}
    privacy = {"epsilon": 100, "honest_sites": 2}
    agreed = study(X, Y, sites=3, folder=tmp_path, analysis=analysis, privacy=privacy)
    run(agreed, rows, tmp_path / "out")
    assert not agreed.keeps_own_noise("new")
    shutil.rmtree(tmp_path / "old")
    done, men = dt.load_run(tmp_path / "out"), rows[rows.sex == "m"]
    true = metrics.recall_score(men.sick == "yes", dt.predict(STORED, men).p_yes >= 0.3)
    assert estimates(done, "new")["sensitivity", "0.3", "sex=m"] == pytest.approx(true, abs=0.01)
    assert done.module is None
    assert agreed.models["old"].digest in (tmp_path / "out" / "report.html").read_text()


def test_the_parties_compare_the_model_and_not_its_files(tmp_path):
    def terms(folder):
        return validating(tmp_path, f"{folder}/model").terms()

    for copy in ("same", "zipped", "weights", "centre"):
        shutil.copytree(STORED, tmp_path / copy / "model")
    weights = dict(np.load(STORED / "weights.npz"))
    np.savez_compressed(tmp_path / "zipped/model/weights.npz", **dict(reversed(weights.items())))
    np.savez(tmp_path / "weights/model/weights.npz", **weights | {"offset": weights["offset"] * 2})
    text = (STORED / "study.toml").read_text()
    (tmp_path / "centre/model/study.toml").write_text(text.replace("59.47", "59.48"))
    assert terms("weights") != terms("same") == terms("zipped") != terms("centre")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"age": None}, "Add age = { range = [0, 120] } to [schema.x]"),
        ({"age": {"range": [0, 120], "log": True}}, "Set log = false"),
        ({"age": {"range": [0, 120], "unit": "months"}}, 'unit = "months", unlike'),
        ({"age": {"range": [0, 120], "missing": "fill"}}, 'Set missing = "error"'),
        ({"sex": {"categories": ["m", "f"]}}, 'Set categories = ["f", "m"]'),
    ],
)
def test_a_field_with_another_meaning_is_refused_with_its_fix(tmp_path, change, words):
    with pytest.raises(OptionError) as refused:
        validating(tmp_path, STORED, x={k: v for k, v in (X | change).items() if v})
    assert words in str(refused.value)


def test_what_a_field_is_made_of_must_be_the_same_too(tmp_path):
    def schema(formula):
        table = {"x": X | {"age": X["age"] | {"formula": "months / 12"}}, "y": Y}
        return table | {"derived": {"months": {"formula": formula}}}

    model = study(
        X, Y, analysis={"p": {"kind": "prediction", "y": "sick"}}, schema=schema("d / 30")
    )
    new = study(X, Y, analysis={"d": {"kind": "describe"}}, schema=schema("d / 7"))
    (found,) = differences(model, new)
    assert "derived.months" in found and 'Set formula = "d / 30"' in found


def test_a_vector_is_seen_as_predict_sees_it(tmp_path):
    def table(seed):
        rows, draws = patients(1000, seed), np.random.default_rng(seed)
        scans = 2 + draws.normal(size=(1000, 6)) + np.outer(rows.stay - 26, range(6)) / 9
        return {"scan": scans, **{name: rows[name].to_numpy() for name in [*X, "stay"]}}

    x, y, rows = {"scan": {"shape": [6]}} | X, {"stay": Y["stay"]}, table(1)
    first = study(x, y, 20, 1, training={"rounds": 1, "held_out": 0})
    found = simulate(first, {"s0": lambda: Export(table(0))}, tmp_path / "v").predict(rows)
    both = dict.fromkeys(["s0", "s1"], lambda: Export(rows))
    done = simulate(validating(tmp_path, "v", x=x, y=y), both)
    true = metrics.mean_absolute_error(rows["stay"], found.prediction)
    assert estimates(done, "v")["mae", "", "all"] == pytest.approx(true, rel=0.05)


def test_a_wrong_folder_outcome_or_weights_are_refused(tmp_path):
    with pytest.raises(OptionError, match="holds no finished run"):
        validating(tmp_path, "nowhere")
    with pytest.raises(OptionError, match="the model predicts 'sick'"):
        study(
            X,
            Y,
            folder=tmp_path,
            analysis={"v": {"kind": "validation", "model": str(STORED), "y": "stay"}},
        )
    shutil.copytree(STORED, tmp_path / "cut")
    np.savez(tmp_path / "cut" / "weights.npz", offset=np.zeros(1))
    with pytest.raises(OptionError, match="do not fit"):
        validating(tmp_path, "cut")


def test_a_model_that_is_code_runs_at_the_sites_with_their_own_noise(tmp_path):
    (tmp_path / "m.py").write_text(FACTORY)
    rows = patients(150, 3, age=68)
    x = X | {"age": X["age"] | {"centre": 40, "scale": 1}}
    y = {"stay": Y["stay"] | {"centre": 60, "scale": 2}}
    first = study(x, y, folder=tmp_path, model={"factory": "m.py:make"})
    save_model(tmp_path / "own", first, build_model(first)[0])
    found = dt.predict(tmp_path / "own", rows)
    agreed = validating(tmp_path, "own")
    with pytest.warns(UserWarning, match="is code"):
        done = run(agreed, rows)
    true = metrics.mean_absolute_error(rows.stay, found.prediction)
    assert estimates(done, "own")["mae", "", "all"] == pytest.approx(true, rel=0.1)
    assert agreed.keeps_own_noise("own")
    (tmp_path / "own" / "study_model.py").write_text("raise SystemExit")
    changed = validating(tmp_path, "own")
    assert changed.terms() != agreed.terms()
    assert "not planned" in " ".join(plan_of(changed, Guesses([300, 300])).warnings)


def test_plan_and_inspect(tmp_path):
    (file := tmp_path / "study.toml").write_text(validating(tmp_path, STORED, epsilon=3).to_toml())
    patients(50, 4).to_csv(export := tmp_path / "lyon.csv")
    said = command("plan", file, "--persons", "900,900").output
    assert "Calibration slope" in said and "age: a mean of 59.5 and an SD of 9.29" in said
    assert "The export fits" in command("inspect", export, "--study", file).output


@pytest.mark.filterwarnings("ignore:.*is code")
def test_an_own_model_that_fails_on_a_sites_types_is_refused_before_any_sum(tmp_path):
    (tmp_path / "m.py").write_text("import torch\nmake = lambda: torch.nn.Linear(3, 1)")
    x, y = {"v": {"shape": [3]}}, {"sick": Y["sick"]}
    first = study(x, y, folder=tmp_path, model={"factory": "m.py:make"})
    save_model(tmp_path / "own", first, build_model(first)[0])
    agreed, said = validating(tmp_path, "own", x=x, y=y), []
    export = Export({"v": np.ones((2, 3), int), "sick": ["no", "yes"]})
    with pytest.raises(FederationError, match="types of this export"):
        simulate(agreed, dict.fromkeys(agreed.sites, lambda: export), say=said.append)
    assert not any("spent" in line for line in said)
