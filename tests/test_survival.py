"""Survival curves agree with lifelines, and their intervals cover."""

import numpy as np
import pandas as pd
import pooled
import pytest
from coverage_trials import analysed, coverage
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import restricted_mean_survival_time

from declearn_torchdata.errors import OptionError

HORIZON, TIMES, RATIO = 10, [1, 4, 8], 1.6
X = {"arm": {"categories": ["a", "b"]}, "age": {"range": [0, 120]}}
Y = {"death": {"time": "years", "event": [1], "horizon": HORIZON}, "sick": {"classes": [0, 1]}}


def study(epsilon, x=X, **keys):
    table = {"kind": "survival", "y": "death", "by": "arm", "times": TIMES} | keys
    table = {key: value for key, value in table.items() if value is not None}
    return pooled.study(x, Y, epsilon, 4, analysis={"curves": table})


def cohort(draws, persons, shape=1.0, scale=8.0, ties=False):
    """Weibull times with proportional hazards. With ties, all is seen at the end of a year."""
    arm = draws.integers(0, 2, persons)
    death = scale * (draws.exponential(size=persons) / RATIO**arm) ** (1 / shape)
    left = draws.uniform(0, 25, persons)
    if ties:
        death, left = np.ceil(death), np.ceil(left)
    time = np.minimum(np.minimum(death, left), HORIZON)
    return {"x.arm": arm, "time.death": time, "y.death": (death == time).astype(int)}


def truths(at_start, shape=1.0, scale=8.0, ties=False):
    grid, found = np.linspace(0, HORIZON, 20001), {}
    for arm, group in enumerate(["arm=a", "arm=b"]):
        curve = np.exp(-(RATIO**arm) * ((np.floor(grid) if ties else grid) / scale) ** shape)
        median = grid[(curve <= 0.5).argmax()] if curve[-1] <= 0.5 else None
        found |= {("survival", str(t), group): curve[t * 2000] for t in TIMES}
        found |= {("at_risk", str(t), group): (at_start[arm] >= t).sum() for t in [0, *TIMES]}
        found |= {("median", "", group): median} if median else {}
        found["restricted_mean", "", group] = np.trapezoid(curve, grid)
    gain = found["restricted_mean", "", "arm=b"] - found["restricted_mean", "", "arm=a"]
    found["restricted_mean_difference", "", "arm=b"] = gain
    return found | {("hazard_ratio", "", "arm=b"): RATIO}


def test_with_little_noise_it_agrees_with_lifelines():
    draws = np.random.default_rng(0)
    columns = cohort(draws, 6000, shape=0.8)
    result, found = analysed(study(100), columns, draws)
    rows = pd.DataFrame(columns).set_axis(["arm", "time", "event"], axis=1)
    for group, (_, own) in zip(["arm=a", "arm=b"], rows.groupby("arm"), strict=True):
        fit = KaplanMeierFitter().fit(own.time, own.event)
        for time in TIMES:
            expected = fit.predict(time), *fit.confidence_interval_.asof(time)
            assert found["survival", str(time), group] == pytest.approx(expected, abs=0.003)
            at_risk = found["at_risk", str(time), group].value
            assert at_risk == pytest.approx((own.time >= time).sum(), abs=4)
        assert found["median", "", group].value == pytest.approx(fit.median_survival_time_, 0.02)
        area = restricted_mean_survival_time(fit, HORIZON)
        assert found["restricted_mean", "", group].value == pytest.approx(area, 0.002)
        curve = [row for row in result.curves if row.group == group]
        assert (curve[0].term, curve[0].figure, curve[-1].term) == ("0", (1, 1, 1), "10")
        assert (np.diff([row.figure for row in curve], axis=0) <= 0).all()
    cox = CoxPHFitter().fit(rows, "time", "event")
    expected = np.exp([cox.params_["arm"], *cox.confidence_intervals_.loc["arm"]])
    assert found["hazard_ratio", "", "arm=b"] == pytest.approx(expected, 0.01)


CASES = {
    "few": (1, 500, 1, {}),
    "few, skewed": (1, 500, 1, {"shape": 0.4, "scale": 3}),
    "ties": (3, 3000, 1, {"ties": True}),
    "rare": (100, 500, 1, {"scale": 300}),
    "all die": (3, 3000, 1, {"shape": 2, "scale": 2.5}),
    "several rows": (10, 500, 3, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_interval_covers(case, runs=100):
    epsilon, persons, rows, model = CASES[case]
    planned, draws = study(epsilon), np.random.default_rng(1)

    def trial():
        columns = cohort(draws, persons, **model)
        times = [columns["time.death"][columns["x.arm"] == arm] for arm in (0, 1)]
        ids = np.repeat(np.arange(persons), draws.integers(1, rows + 1, persons))
        repeated = {name: values[ids] for name, values in columns.items()}
        return analysed(planned, repeated, draws, ids)[1], truths(times, **model)

    held = coverage(trial() for _ in range(runs))
    assert min(held.values()) >= 0.92, held


def test_an_empty_group_gets_open_intervals_and_a_note():
    draws = np.random.default_rng(2)
    planned = study(3, {"arm": {"categories": ["a", "b", "c"], "reference": "b"}})
    result, found = analysed(planned, cohort(draws, 4000), draws)
    assert found["survival", "1", "arm=c"][1:] == (0, 1)
    assert found["restricted_mean", "", "arm=c"][1:] == (0, HORIZON)
    assert found["median", "", "arm=c"][1:] == found["hazard_ratio", "", "arm=c"][1:] == (0, np.inf)
    assert found["hazard_ratio", "", "arm=a"].value == pytest.approx(1 / RATIO, 0.15)
    assert ("hazard_ratio", "", "arm=b") not in found and "arm=c, too few" in result.notes[0]


def test_a_site_with_no_event_has_no_median_and_a_ratio_near_zero():
    draws = np.random.default_rng(3)
    columns = cohort(draws, 8000) | {"site": np.arange(8000) % 4}
    columns["y.death"] *= columns["site"] != 3
    _, found = analysed(study(3, by="site", times=None), columns, draws)
    assert [term for measure, term, _ in found if measure == "survival"][:5] == [*"2468", "10"]
    assert found["survival", "10", "site=s3"].high == 1
    assert found["median", "", "site=s3"] == (np.inf, HORIZON, np.inf)
    assert found["hazard_ratio", "", "site=s3"][1:] == pytest.approx((0, 0), abs=0.1)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"y": "sick"}, "y needs a time"),
        ({"y": None}, "y is missing"),
        ({"by": "age"}, "is a number"),
        ({"by": "death"}, "the outcome itself"),
        ({"times": [11]}, "beyond the horizon"),
        ({"times": [-1]}, "times above 0"),
    ],
)
def test_a_bad_combination_is_refused_when_the_file_is_read(keys, said):
    with pytest.raises(OptionError, match=said):
        study(3, **keys)
