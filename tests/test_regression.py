"""A regression's effects, against statsmodels, lifelines and the truth."""

import numpy as np
import pandas as pd
import pooled
import pytest

from benchmarks.known_effects import EFFECTS, X, Y, on_linear_scale, patients, schema_of
from declearn_torchdata.study.analyses.base import HeadStart
from declearn_torchdata.study.ask import Ask
from declearn_torchdata.study.conduct import conduct
from declearn_torchdata.study.export import Export, encode


def study_of(kind="odds", epsilon=3, sites=4, fields=X, y=None, **keys):
    analysis, person = {"e": {"kind": "regression"} | keys}, schema_of(kind).get("person")
    return pooled.study(fields, y or {"y": Y[kind]}, epsilon, sites, person, analysis=analysis)


def effects(study, rows):
    return pooled.run(study, rows).results["e"].set_index("term", drop=False)


@pytest.mark.parametrize("kind", Y)
def test_with_little_noise_it_is_the_pooled_fit(kind):
    sm, lifelines = pytest.importorskip("statsmodels.api"), pytest.importorskip("lifelines")
    rows = patients(kind, 3000, np.random.default_rng(0))
    x = (
        pd.get_dummies(rows[list(X)].assign(age=rows.age / 10), columns=["stage"], drop_first=True)
        * 1.0
    )
    if kind == "hazards":
        data = x.assign(days=rows.days.clip(0, 1800), y=rows.y * (rows.days <= 1800))
        fit = lifelines.CoxPHFitter().fit(data, "days", "y")
        exact, errors = fit.params_.to_numpy(), fit.standard_errors_.to_numpy()
    else:
        family = {"odds": sm.families.Binomial, "rates": sm.families.Poisson}
        family = family.get(kind.split()[-1], sm.families.Gaussian)()
        model = sm.GLM(rows.y, sm.add_constant(x), family, exposure=rows.get("days"))
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": rows.id})
        exact, errors = fit.params.to_numpy()[1:], fit.bse.to_numpy()[1:]
    table = effects(study_of(kind, 100, 1), rows)
    value, low, high = on_linear_scale(table)
    assert list(table.term) == ["age", "lab", "sex=1", "stage=1", "stage=2", "stage=3"]
    assert np.median(np.abs(value - exact) / errors) < 0.5
    # Cutting a long tail makes an estimate more precise than the pooled one.
    least = 0.6 if kind.startswith(("skewed", "overdispersed")) else 0.85
    assert least < np.median((high - low) / 3.92 / errors) < 1.15


@pytest.mark.filterwarnings("ignore:With about")
@pytest.mark.parametrize(("persons", "epsilon"), [(2000, 100), (2000, 3), (500, 3)])
@pytest.mark.parametrize("kind", Y)
def test_intervals_with_ends_cover_the_truth(kind, persons, epsilon):
    draws, study, covers, has_ends = np.random.default_rng(0), study_of(kind, epsilon), [], []
    for _ in range(40 if epsilon == 100 else 20):  # sampling error moves the terms together
        found = encode(study.schema, Export(patients(kind, persons, draws)))
        sites = pooled.PooledSites(study, found.columns, draws, found.persons)
        table = conduct(study, Ask(sites, 1), HeadStart())[1]["e"].table
        frame = pd.DataFrame(
            [(row.measure, *row.figure) for row in table],
            columns=["measure", "estimate", "low", "high"],
        )
        _, low, high = on_linear_scale(frame)
        covers += [*(low <= EFFECTS) & (high >= EFFECTS)]
        has_ends += [*np.isfinite(high)]
    misses = sum(has_ends) - np.array(covers)[has_ends].sum()
    assert misses <= 0.08 * sum(has_ends) + 1 and (np.mean(has_ends) > 0.75 or persons == 500)


def test_references_sites_interactions_and_doublings():
    draws, count = np.random.default_rng(0), 8000
    rows = pd.DataFrame(
        {"age": draws.normal(60, 10, count), "sex": draws.choice(["f", "m"], count)}
    )
    rows["crp"] = np.exp(draws.normal(2, 1, count)) + 1
    rows["y"] = 3 * (rows.index % 2) + 2 * np.log2(rows.crp) + draws.normal(size=count)
    rows["y"] += (rows.sex == "f") * (1 + 0.05 * (rows.age - 60))
    fields = {
        "age": X["age"],
        "sex": {"categories": ["f", "m"], "reference": "m"},
        "crp": {"range": [1, 1000], "log": True, "missing": "flag"},
    }
    study = study_of("skewed differences", 30, 2, fields, x=["age*sex", "crp", "site"])
    run = pooled.run(study, rows)
    found = dict(zip(run.results["e"].term, run.results["e"].estimate, strict=True))
    expected = {
        "age": 0,
        "sex=f": 1,
        "crp": 2,
        "site=s1": 3,
        "age:sex=f": 0.5,
        "crp=missing": np.nan,
    }
    assert found == pytest.approx(expected, abs=0.08, nan_ok=True)
    notes = " ".join(run.history["notes"]["e"])
    assert "at age = 60" in notes and "doubling" in notes and "cannot support crp=missing" in notes


@pytest.mark.parametrize("epsilon", [3, 100])
@pytest.mark.parametrize("fault", ["separation", "an empty level", "a copy"])
def test_a_term_that_the_data_cannot_support_is_never_confidently_wrong(fault, epsilon):
    rows = patients("odds", 6000, np.random.default_rng(0))
    if fault == "separation":
        rows.loc[rows.stage == 3, "y"] = 0
    elif fault == "an empty level":
        rows = rows[rows.stage != 3]
    else:
        rows["sex"] = (rows.stage == 3) * 1
    table = effects(study_of(epsilon=epsilon), rows)
    odd, age = table.loc["stage=3"], table.loc["age"]
    assert odd.low < 0.03 and (fault == "separation" or odd.high > 30)
    assert age.low < np.exp(0.4) < age.high < 2.5


@pytest.mark.parametrize(
    ("persons", "zeros", "with_ends"),
    [(4000, 0, 26), (4000, 0.75, 26), (12_000, 0.9, 26), (4000, 0.97, 0)],
)
def test_a_skewed_outcomes_difference_is_one_of_means(persons, zeros, with_ends):
    draws, covers = np.random.default_rng(0), []
    study = study_of(fields={"sex": X["sex"]}, y={"y": {"range": [0, 10**5]}})
    for _ in range(30):
        sex = draws.integers(0, 2, persons)
        cost = draws.exponential(1000 * (1 + sex)) * (draws.random(persons) >= zeros)
        sites = pooled.PooledSites(study, {"x.sex": sex, "y.y": cost}, draws)
        ((*_, figure),) = conduct(study, Ask(sites, 1), HeadStart())[1]["e"].table
        covers += [figure.low < 1000 * (1 - zeros) < figure.high] * (figure.high < np.inf)
    assert len(covers) >= with_ends and len(covers) - sum(covers) <= 3


def test_no_level_is_compared_with_an_empty_reference():
    draws = np.random.default_rng(0)
    rows = pd.DataFrame({"ward": draws.integers(1, 20, 8000), "y": draws.normal(size=8000)})
    study = study_of("skewed differences", 10, fields={"ward": {"categories": [*range(20)]}})
    assert (effects(study, rows).high == np.inf).all()


def test_a_site_with_no_event_changes_no_other_effect():
    rows = patients("hazards", 8000, np.random.default_rng(0))
    rows.loc[rows.index % 4 == 3, "y"] = 0
    table = effects(study_of("hazards", 8, x=[*X, "site"]), rows)
    assert effects(study_of("hazards", 8, x=["site"]), rows).low["site=s3"] < 0.03
    assert table.low["site=s3"] < 0.03 and table.low["age"] < np.exp(0.4) < table.high["age"] < 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"x": ["aeg"]}, "not one of 'site', 'age'"),
        ({"x": ["age*sex*lab"]}, "two fields"),
        ({"x": "age"}, "a list of fields"),
        ({"y": {"y": {"classes": [0, 1, 2]}}}, "need two classes"),
        ({"y": {"y": Y["odds"], "z": Y["odds"]}}, "y is missing"),
        ({"fields": {"crp": {"range": [0, 9], "log": True, "per": 2}}}, "per doubling"),
        ({"fields": {"code": {"categories": [*range(300)]}}}, "299 terms"),
    ],
)
def test_a_bad_regression_is_refused_with_its_fix(keys, said):
    with pytest.raises(ValueError, match=said):
        study_of(**keys)
