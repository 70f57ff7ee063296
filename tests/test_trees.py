"""Boosted trees: what they learn, what they spend, and that every form of them agrees."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit, softmax

import declearn_torchdata as dt
from declearn_torchdata.privacy.core.queries.forest import MAX_TREES, Cuts, Forest
from declearn_torchdata.privacy.core.rows import Rows
from declearn_torchdata.study.ask import Ask
from declearn_torchdata.study.export import Export, encode
from declearn_torchdata.study.file import MAX_ROUNDS, study_of
from declearn_torchdata.study.methods.outcome import with_outcome
from declearn_torchdata.study.methods.scaling import Scaling
from declearn_torchdata.study.methods.trees import TreeFit
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.pooled import PooledSites

pytestmark = pytest.mark.filterwarnings("ignore:.*Filled")

X = {
    "age": {"range": [0, 1000]},
    "marker": {"range": [0, 100], "missing": "flag", "log": True},
    "bmi": {"range": [0, 100], "missing": "fill"},
    "ward": {"categories": list("abc"), "missing": "fill"},
}
OUTCOMES = {
    "sick": {"classes": [0, 1]},
    "grade": {"classes": [0, 1, 2]},
    "stay": {"range": [-100, 100]},
    "death": {"time": "days", "event": [1], "horizon": 1},
    "visits": {"count": True, "range": [0, 100], "exposure": "years"},
}


def patients(count):
    """No line in age, and no weight for a ward, tells anything of the true `score`."""
    rng = np.random.default_rng(0)
    age, ward = rng.normal(60, 10, count), rng.choice(["a", "b", "c", None], count)
    marker, bmi = np.where(rng.random((2, count)) < 0.3, np.nan, rng.lognormal(2, 0.4, (2, count)))
    score = np.where((age > 60) ^ np.isin(ward, ["a", "c"]), 1, -1) + np.isnan(marker) - 0.3
    death, lost = rng.exponential(np.exp(-score)), rng.exponential(4, count)
    years = rng.uniform(1, 3, count)
    columns = {"age": age, "marker": marker, "bmi": bmi, "ward": ward, "years": years}
    return pd.DataFrame(columns).assign(
        score=score,
        sick=(score + rng.logistic(size=count) > 0) * 1,
        grade=(np.outer(score, [-1, 0, 1]) + rng.gumbel(size=(count, 3))).argmax(axis=1),
        stay=5 * score + rng.normal(0, 3, count),
        death=(death < lost) * 1,
        days=np.minimum(death, lost),
        visits=rng.poisson(years * np.exp(score / 2)),
    )


def content(y, rounds=2):
    return {
        "name": "trees",
        "sites": ["lyon"],
        "schema": {"x": X, "y": {y: OUTCOMES[y]}},
        "model": {"kind": "trees"},
        "training": {"rounds": rounds, "held_out": 0},
        "privacy": {"epsilon": 3},
    }


def rows_of(schema, table):
    columns = encode(schema, Export(table)).columns
    return Rows(columns, np.arange(len(table)), np.ones(len(table), int))


@pytest.mark.parametrize(
    ("y", "predicted", "true"),
    [
        ("sick", lambda outputs, _: expit(outputs[0]), expit),
        (
            "grade",
            lambda outputs, _: softmax(outputs, axis=0)[2],
            lambda score: softmax(np.outer([-1, 0, 1], score), axis=0)[2],
        ),
        ("stay", lambda outputs, y: y.centre + y.scale * outputs[0], lambda score: 5 * score),
        ("death", lambda outputs, _: expit(outputs[0]), lambda score: 1 - np.exp(-np.exp(score))),
        ("visits", lambda outputs, _: np.exp(outputs[0]), lambda score: np.exp(score / 2)),
    ],
)
def test_trees_find_an_interaction_within_their_budget(y, predicted, true):
    study, table = study_of(content(y)), patients(1000)
    rows = rows_of(study.schema, table)
    sites = PooledSites(study, rows.columns, np.random.default_rng(0), copies=20)
    statistics = Scaling(study.schema).run(ask := Ask(sites, 1))
    ask, statistics = with_outcome(ask.part(1 - statistics.share), statistics, y)
    fit = TreeFit(ask, study, statistics, study.rounds, None)
    assert [fit.round() for _ in range(study.rounds)] == [("lyon",)] * 2
    assert sites.spent == pytest.approx(1)
    found, truth = predicted(fit.model.outputs(rows), statistics.target(y)), true(table["score"])
    assert np.mean((found - truth) ** 2) < 0.45 * truth.var()  # an additive model leaves over 0.7
    assert abs(found.mean() - truth.mean()) < 0.15 * truth.std()


def test_saved_trees_give_the_same_forest_and_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = patients(400)
    Path("study.toml").write_text(tomli_w.dumps(content("grade")))
    fresh = dt.run_study("study.toml", {"lyon": table}, out="run").predict(table)
    run = dt.load_run("run")
    pd.testing.assert_frame_equal(run.predict(table), fresh)
    schema = run._study.schema
    outputs = run.module.forest(schema).outputs(rows_of(schema, table))
    assert pytest.approx(fresh.iloc[:, 1:].to_numpy(), abs=1e-5) == softmax(outputs, axis=0).T
    assert fresh["p_2"].std() > 0.02
    report = " ".join(Path("run/report.html").read_text().split())
    assert "300 boosted trees of depth 3" in report and "2 rounds of 15 steps" in report
    assert "A model of boosted trees" in report and "learning rate" not in report


def test_no_number_of_rounds_makes_a_forest_that_a_site_refuses():
    study = study_of(content("sick"))
    for rounds in (1, 29, 299, MAX_ROUNDS):
        module = build_model(dataclasses.replace(study, rounds=rounds))[0]
        assert 300 <= len(module.forest(study.schema).trees) <= MAX_TREES


@pytest.mark.parametrize(
    ("trees", "depth", "splits"), [(MAX_TREES + 1, 1, 1), (1, 9, 1), (1, 1, 2**13 + 1)]
)
def test_a_forest_past_a_limit_is_refused(trees, depth, splits):
    cuts = Cuts("x.age", np.zeros(splits), np.zeros(splits))
    with pytest.raises(ValueError, match="a forest has up to 2048 trees of depth 8"):
        Forest((cuts,), np.zeros((trees, depth)), np.zeros((1, trees << depth)))
