"""A baseline table agrees with pandas, and its intervals cover."""

import numpy as np
import pandas as pd
import pooled
import pytest
from coverage_trials import analysed, coverage
from scipy import stats

from declearn_torchdata.errors import OptionError

X = {
    "age": {"range": [0, 1000], "missing": "flag"},
    "cost": {"range": [0, 1000]},
    "crp": {"range": [-5, 1000], "log": True},
    "ward": {"categories": ["a", "b", "c"], "missing": "fill"},
}
Y = {"sick": {"classes": ["no", "yes"]}, "visits": {"count": True, "range": [0, 100]}}
LAWS = {
    "age": stats.norm(60, 12),
    "cost": stats.lognorm(0.8, scale=10),
    "crp": stats.gamma(1.5, scale=8),
    "visits": stats.nbinom(1, 0.4),
}
WARDS, ABSENT = [0.7, 0.28, 0.02], 0.1
QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
TRUTHS = {("share", f"ward={ward}"): share for ward, share in zip("abc", WARDS, strict=True)}
TRUTHS |= {("missing", "age"): ABSENT, ("missing", "ward"): ABSENT}
for name, law in LAWS.items():
    TRUTHS |= {("mean", name): law.mean(), ("sd", name): law.std()}
    TRUTHS |= {(measure, name): law.ppf(level) for measure, level in QUARTILES.items()}


def study(epsilon, fields=X, **keys):
    table = {"kind": "describe", "by": "sick"} | keys
    return pooled.study(fields, Y, epsilon, 4, analysis={"baseline": table})


def cohort(draws, persons):
    rows = {name: law.rvs(persons, draws).astype(float) for name, law in LAWS.items()}
    rows["age"][draws.random(persons) < ABSENT] = np.nan
    rows["ward"] = np.where(draws.random(persons) < ABSENT, -1, draws.choice(3, persons, p=WARDS))
    return rows | {"sick": (draws.random(persons) < 0.4).astype(int)}


def columns_of(rows):
    encoded = rows | {"crp": np.log1p(rows["crp"] + 5)}
    return {f"{'y' if name in Y else 'x'}.{name}": values for name, values in encoded.items()}


def test_with_little_noise_it_agrees_with_pandas():
    draws = np.random.default_rng(0)
    rows = cohort(draws, 20_000)
    rows["age"] += 10 * rows["sick"]
    _, found = analysed(study(100), columns_of(rows), draws)
    rows = pd.DataFrame(rows)
    groups = {"all": rows, "sick=no": rows[rows.sick == 0], "sick=yes": rows[rows.sick == 1]}
    for group, own in groups.items():
        expected = {("persons", ""): len(own), ("missing", "ward"): (own.ward < 0).mean()}
        shares = own.ward[own.ward >= 0].value_counts(normalize=True)
        expected |= {("share", f"ward={ward}"): shares[code] for code, ward in enumerate("abc")}
        for name in LAWS:
            expected |= {("mean", name): own[name].mean(), ("sd", name): own[name].std()}
            expected |= {(m, name): own[name].quantile(q) for m, q in QUARTILES.items()}
            expected["missing", name] = own[name].isna().mean()
        for key, value in expected.items():
            slack = 0.3 if key[0] in QUARTILES and key[1] == "visits" else 0.001
            assert found[*key, group].value == pytest.approx(value, 0.015, slack), key
    _, low, high = found["mean", "age", "all"]
    assert high - low == pytest.approx(2 * 1.96 * rows.age.sem(), 0.1)
    assert found["share", "sick=yes", "all"].value == pytest.approx(rows.sick.mean(), 0.01)


CASES = {"few": (1, 500, 1), "usual": (3, 3000, 1), "several rows": (100, 500, 3)}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_interval_covers(case, runs=50):
    epsilon, persons, most = CASES[case]
    planned, draws = study(epsilon), np.random.default_rng(1)

    def trial():
        rows = cohort(draws, persons)
        ids = np.repeat(np.arange(persons), draws.integers(1, most + 1, persons))
        columns = {name: values[ids] for name, values in columns_of(rows).items()}
        sizes = {
            "all": persons,
            "sick=yes": rows["sick"].sum(),
            "sick=no": (1 - rows["sick"]).sum(),
        }
        truths = {(*key, group): value for key, value in TRUTHS.items() for group in sizes}
        truths |= {("persons", "", group): size for group, size in sizes.items()}
        return analysed(planned, columns, draws, ids)[1], truths

    held = coverage(trial() for _ in range(runs))
    assert min(held.values()) >= 0.92, held


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_a_number_that_is_mostly_zero_keeps_its_tail(share):
    planned, draws = study(3, {"cost": X["cost"]}, x=["cost"]), np.random.default_rng(2)
    truths = {"mean": 50 * share, "sd": 50 * (2 * share - share**2) ** 0.5, "median": 0}

    def trial():
        cost = draws.exponential(50, 3000) * (draws.random(3000) < share)
        found = analysed(planned, {"x.cost": cost, "y.sick": np.arange(3000) % 2}, draws)[1]
        return found, {(measure, "cost", "all"): value for measure, value in truths.items()}

    held = coverage(trial() for _ in range(40))
    assert min(held.values()) >= 0.92, held


def test_an_empty_group_gets_open_intervals():
    draws = np.random.default_rng(3)
    rows = cohort(draws, 3000) | {"sick": np.zeros(3000, int)}
    _, found = analysed(study(3, x=["age", "ward"]), columns_of(rows), draws)
    assert {term for _, term, _ in found} == {"", "age", "ward", "ward=a", "ward=b", "ward=c"}
    assert found["persons", "", "sick=yes"].low == 0
    assert found["mean", "age", "sick=yes"][1:] == (0, 1000)
    assert found["share", "ward=a", "sick=yes"][1:] == (0, 1)
    assert found["mean", "age", "sick=no"].value == pytest.approx(60, abs=2)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"by": "age"}, "is a number"),
        ({"by": "sex"}, "no field"),
        ({"x": ["agee"]}, "no field"),
        ({"x": ["age", "age"]}, "twice"),
        ({"x": []}, "a list of the names"),
    ],
)
def test_a_bad_combination_is_refused_when_the_file_is_read(keys, said):
    with pytest.raises(OptionError, match=said):
        study(3, **keys)
