"""What a prediction reports: each estimator against a library, and how often it covers."""

import warnings

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from coverage_trials import coverage
from pooled import PooledSites, run, study
from scipy.special import expit
from sklearn import metrics

from declearn_torchdata.privacy.core.queries.model import Features, Network
from declearn_torchdata.privacy.core.queries.predictors import Constant
from declearn_torchdata.study.ask import Ask
from declearn_torchdata.study.definition import SITE
from declearn_torchdata.study.methods.evaluation import Evaluation
from declearn_torchdata.study.methods.groups import grouping
from declearn_torchdata.study.methods.outcome import with_outcome
from declearn_torchdata.study.methods.scaling import Scaling

X = {"z": {"range": [-9, 9], "centre": 0, "scale": 1}, "sex": {"categories": ["f", "m"]}}
Y = {
    "classes": {"classes": [0, 1]},
    "time": {"time": "days", "event": [1], "horizon": 1},
    "count": {"count": True, "range": [0, 200], "exposure": "years"},
}
THRESHOLDS = [0.1, 0.3]


def patients(kind, persons, draws, base):
    """The model in `measured` is too extreme for these, and worse for men."""
    z, sex = draws.normal(size=persons), draws.integers(0, 2, persons)
    rows, true = pd.DataFrame({"z": z, "sex": sex}), base + (1.1 - 0.3 * sex) * z
    if kind == "classes":
        return rows.assign(y=(draws.random(persons) < expit(true)).astype(int))
    if kind == "count":
        years = draws.uniform(0.5, 2, persons)
        return rows.assign(years=years, y=draws.poisson(years * np.exp(true / 2 + 1)))
    due, lost = draws.exponential(np.exp(-true)), draws.uniform(0, 2.5, persons)
    days = np.minimum(np.minimum(due, lost), 1)
    return rows.assign(due=due, days=days, y=(due <= days).astype(int))


def outputs(kind, rows, base):
    return (base + 1.3 * rows.z) / 2 + 1 if kind == "count" else base + 1.3 * rows.z


def measured(kind, rows, base, epsilon, draws):
    agreed = study(X, {"y": Y[kind]}, epsilon, sites=3)
    names = {"z": "x.z", "sex": "x.sex", "y": "y.y", "days": "time.y", "years": "exposure.y"}
    columns = {key: rows[name].to_numpy() for name, key in names.items() if name in rows}
    columns["y.y"] = columns["y.y"].astype(float if kind == "count" else int)
    ask = Ask(sites := PooledSites(agreed, columns, draws), 1)
    statistics = Scaling(agreed.schema).run(ask)
    ask, statistics = with_outcome(ask.part(0.9), statistics, "y")
    ends = outputs(kind, pd.DataFrame({"z": [0, 1]}), base)
    features = Features(("x.z",), (), (), np.zeros(2), np.ones(2), np.full(2, 99.0))
    model = Network(features, (), np.array([[ends[0], ends[1] - ends[0]]]), np.zeros((1, 0)))
    found = Evaluation(ask, statistics, statistics.target("y"), model)
    found.run(1, [grouping(agreed, "sex")], THRESHOLDS * (kind != "count"))
    assert 0.99 < sites.spent < 1 + 1e-9
    return {row[:3]: row.figure for row in found.table if row.figure}


def truths(kind, rows, base):
    """Return what the libraries give, with nobody censored."""
    found = {}
    for group, own in {
        "all": rows,
        "sex=f": rows[rows.sex == 0],
        "sex=m": rows[rows.sex == 1],
    }.items():
        logits = outputs(kind, own, base)
        if kind == "count":
            expected = own.years * np.exp(logits)
            found["mae", "", group] = metrics.mean_absolute_error(own.y, expected)
            found["rmse", "", group] = metrics.root_mean_squared_error(own.y, expected)
            found["observed_expected", "", group] = own.y.sum() / expected.sum()
            continue
        y, risks = own.y if kind == "classes" else (own.due <= 1).astype(int), expit(logits)
        figures = {
            "auc": metrics.roc_auc_score(y, risks),
            "brier": metrics.brier_score_loss(y, risks),
            "baseline_brier": y.var(ddof=0),
            "prevalence": y.mean(),
            "observed_expected": y.sum() / risks.sum(),
            "calibration_slope": sm.Logit(y, sm.add_constant(logits)).fit(disp=0).params.iloc[1],
        }
        if kind == "time":
            due, some = own.due.clip(upper=1), slice(40_000)
            figures["c_index"] = lifelines.utils.concordance_index(due[some], -risks[some], y[some])
        else:
            figures["accuracy"] = metrics.accuracy_score(y, risks > 0.5)
            figures["baseline_accuracy"] = 1 - y.mean()
        found |= {(measure, "", group): value for measure, value in figures.items()}
        for cut in THRESHOLDS:
            (right, false), (missed, hit) = metrics.confusion_matrix(y, risks >= cut)
            found["sensitivity", str(cut), group] = hit / (hit + missed)
            found["specificity", str(cut), group] = right / (right + false)
            found["ppv", str(cut), group] = hit / (hit + false)
    return found


def trials(kind, persons, base, epsilon, runs, population=200_000):
    draws = np.random.default_rng(0)
    true = truths(kind, patients(kind, population, draws, base), base)
    for _ in range(runs):
        figures = measured(kind, patients(kind, persons, draws, base), base, epsilon, draws)
        yield figures, {key: value for key, value in true.items() if key in figures}


@pytest.mark.parametrize("kind", Y)
def test_with_little_noise_each_estimator_is_the_librarys(kind):
    rows = patients(kind, 40_000, draws := np.random.default_rng(1), -1.2)
    figures = measured(kind, rows, -1.2, 100, draws)
    for key, true in truths(kind, rows, -1.2).items():
        assert figures[key].value == pytest.approx(true, rel=0.01 if kind == "classes" else 0.03), (
            key
        )


@pytest.mark.parametrize(
    ("kind", "persons", "base", "epsilon"),
    [
        ("classes", 5000, -3, 2),
        ("classes", 1000, -1, 10),
        ("time", 4000, -1.5, 3),
        ("count", 3000, -1, 3),
    ],
)
def test_the_intervals_that_are_shown_cover(kind, persons, base, epsilon):
    held = coverage(trials(kind, persons, base, epsilon, 40, 100_000))
    assert min(held.values()) >= 0.9 and np.mean([*held.values()]) >= 0.94, held


def trained(kind, y=None, base=-1.2, out=None, **analysis):
    rows = patients(kind, 12_000, np.random.default_rng(2), base)
    rows["sex"] = np.array(["f", "m"])[rows.sex]
    tables = {"risk": {"kind": "prediction", **analysis}}
    agreed = study(X, {"y": y or Y[kind]}, analysis=tables, training={"rounds": 2})
    return run(agreed, rows, out), rows


def test_a_risk_by_a_horizon_allows_for_censoring(tmp_path):
    done, rows = trained("time", out=tmp_path, by=["sex", "site"], thresholds=[0.2])
    risks = done.predict(rows[["z", "sex"]])["prediction"]
    assert risks.mean() == pytest.approx((rows.due <= 1).mean(), abs=0.015) != rows.y.mean()
    table = done.results["risk"].set_index(["measure", "term", "group"])
    assert table.estimate["c_index", "", "all"] > 0.7 and ("ppv", "0.2", "site=s1") in table.index
    assert (tmp_path / "report.html").read_text().count('aria-label="Calibration plot"') == 3


def test_a_count_is_predicted_as_its_expected_value():
    done, rows = trained("count")
    found = done.predict(rows)
    for part in (rows.z < 0, rows.z > 0):
        assert found.prediction[part].sum() == pytest.approx(rows.y[part].sum(), rel=0.05)
    with pytest.warns(UserWarning, match="one unit"):
        assert done.predict(rows[["z", "sex"]]).prediction.equals(found.rate)


@pytest.mark.parametrize(
    ("kind", "y", "words"),
    [
        ("classes", {"classes": [0, 1], "weights": "balanced"}, "class weights"),
        ("count", {"range": [0, 200], "log": True}, "geometric mean"),
    ],
)
def test_the_report_and_predict_say_when_a_prediction_means_something_else(kind, y, words):
    done, rows = trained(kind, y)
    assert words in " ".join(done.history["notes"]["risk"])
    with pytest.warns(UserWarning, match=words):
        done.predict(rows[:2])


def test_a_model_of_pure_noise_is_called_useless(tmp_path):
    rows = patients("classes", 8000, draws := np.random.default_rng(3), -3.5)
    rows = rows.assign(z=draws.normal(size=len(rows)), sex="f")
    with warnings.catch_warnings(action="ignore"):
        results = run(study(X, {"y": Y["classes"]}), rows, tmp_path).history["results"]
    assert (
        results["baseline_accuracy"]["low"]
        < 1 - rows.y.mean()
        < results["baseline_accuracy"]["high"]
    )
    assert "not shown to beat" in (tmp_path / "report.html").read_text()


def test_a_site_that_left_has_no_figures_and_tiny_groups_get_no_budget():
    class WithoutOne(PooledSites):
        def sum(self, query, *more):
            asked.append(query.groups.field)
            return super().sum(query, *more)._replace(sites=("s0",))

    x = {"ward": {"categories": list(range(60))}}
    agreed, every, asked = study(x, {"y": {"classes": [0, 1, 2]}}), np.arange(900), []
    columns = {"x.ward": every % 60, "y.y": every % 3, SITE: every * 0}
    sites, scaling = WithoutOne(agreed, columns, np.random.default_rng(0)), Scaling(agreed.schema)
    statistics = scaling.statistics(scaling.first_estimate())
    found = Evaluation(Ask(sites, 1), statistics, statistics.target("y"), Constant(np.zeros(3)))
    found.run(1, [grouping(agreed, "ward"), grouping(agreed, "site")])
    assert {row.group for row in found.table if row.figure} == {"all", "site=s0"}
    assert len(found.table) == 2 * 63 and "x.ward" not in asked and sites.spent == pytest.approx(1)
