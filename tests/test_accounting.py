"""The reported epsilon is an upper bound, a tight one, and the noise is chosen to meet it."""

import math
import pickle

import pytest
from opacus.accountants import create_accountant
from opacus.accountants.utils import get_noise_multiplier
from scipy import optimize, stats

from declearn_torchdata.errors import PrivacyError
from declearn_torchdata.privacy.core.accounting import (
    Budget,
    Spent,
    Steps,
    epsilon_of,
    pld,
)
from declearn_torchdata.privacy.sgd.calibration import calibrate

# History, delta, and the epsilon of dp-accounting 0.6.0's PLDAccountant.
GOOGLE = [
    ([(1.0, 0.01, 1000)], 1e-5, 1.82824365),
    ([(30.7, 1.0, 1)], 1e-5, 0.10017694),
    ([(10.0, 0.01, 1000)], 1e-5, 0.09784097),
    ([(1.2, 0.0001, 100_000)], 1e-5, 0.10696934),
    ([(0.8, 0.004, 100_000)], 1e-6, 14.36140807),
    ([(0.6, 0.3, 16)], 1e-5, 20.74912048),
    ([(2.0, 0.5, 1)], 1e-2, 0.45061294),
    ([(5.0, 1.0, 100)], 1e-8, 12.74924673),
    ([(1.1, 0.02, 500), (8.0, 1.0, 1), (0.9, 0.005, 3000)], 1e-5, 3.00919989),
    ([(60.0, 1.0, 1), (12.0, 0.01, 700), (60.0, 1.0, 1)], 1e-5, 0.09948632),
]


def ours(history, delta=1e-5, accountant="prv"):
    return epsilon_of([Steps(*entry) for entry in history], delta, accountant)


def by_opacus(history, accountant="prv"):
    reference = create_accountant(accountant)
    reference.history = history
    return reference.get_epsilon(1e-5)


@pytest.mark.parametrize(("history", "delta", "google"), GOOGLE)
def test_never_below_googles_accountant_and_within_3_percent(history, delta, google):
    assert google <= ours(history, delta) <= 1.03 * google
    assert google <= ours(history, delta, "rdp")


@pytest.mark.parametrize(("history", "delta", "google"), GOOGLE)
def test_the_pinned_values_are_googles(history, delta, google):
    dp = pytest.importorskip("dp_accounting")
    accountant = dp.pld.PLDAccountant()
    for noise, rate, steps in history:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    assert accountant.get_epsilon(delta) == pytest.approx(google, rel=1e-4)


@pytest.mark.parametrize("delta", [1e-3, 1e-9])
@pytest.mark.parametrize(
    "history",
    [
        [(0.2, 1, 1)],
        [(40, 1, 1)],
        [(100, 1, 100_000)],
        [(10 + i, 1, 1 + i) for i in range(30)],
    ],
)
def test_full_batches_against_the_exact_gaussian_formula(history, delta):
    shift = math.sqrt(sum(steps / noise**2 for noise, _, steps in history))

    def exact_delta(epsilon):
        present, absent = stats.norm.sf([epsilon / shift + side * shift / 2 for side in (-1, 1)])
        return present - math.exp(epsilon) * absent

    exact = optimize.brentq(lambda epsilon: exact_delta(epsilon) - delta, 0, 100)
    assert exact <= ours(history, delta) <= 1.03 * exact


def test_opacus_figures_are_kept():
    small, mixed = [(2.0, 0.3, 16)], [(1.0, 0.1, 5), (2.0, 1.0, 1)]
    assert ours(small) == by_opacus(small)
    assert ours(mixed, accountant="rdp") == by_opacus(mixed, "rdp")
    assert calibrate(Budget(3, 1e-5), 0.1, 5, "rdp") == get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=0.1, steps=5
    )


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_like_runs_add_up_and_extremes_stay_bounds(accountant):
    def epsilon(*history):
        return ours(history, accountant=accountant)

    assert epsilon(*[(2.0, 0.01, 100)] * 200) == epsilon((2.0, 0.01, 20_000))
    assert epsilon() == epsilon((1e-9, 0.5, 0)) == 0
    assert epsilon((1e-9, 0.5, 1)) > epsilon((0.01, 0.5, 1)) > epsilon((0.1, 0.5, 1)) > 50
    assert 0 <= epsilon((1e300, 1, 1)) < 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("epsilon", [0.1, 0.4, 3, 50])
@pytest.mark.parametrize(("rate", "steps"), [(1.0, 1), (0.3, 16), (0.004, 100_000)])
def test_the_noise_spends_the_budget_and_no_more(epsilon, rate, steps):
    noise = calibrate(Budget(epsilon, 1e-5), rate, steps, "prv")
    assert max(epsilon - 0.011, 0.97 * epsilon) < ours([(noise, rate, steps)]) <= epsilon


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(0.1, 0.01, 500), (3, 0.1, 50), (20, 0.01, 6000)]
)
def test_the_noise_for_users_who_ask_opacus(epsilon, rate, steps):
    noise = calibrate(Budget(epsilon, 1e-5), rate, steps, "prv", as_opacus_reports=True)
    assert epsilon - min(0.03, 0.01 * epsilon) < by_opacus([(noise, rate, steps)]) <= epsilon


def test_a_looser_bound_comes_with_a_notice():
    with pytest.warns(UserWarning, match="looser rdp bound"):
        noise = calibrate(Budget(3, 1e-16), 0.01, 1000, "prv")
    assert 2.98 < ours([(noise, 0.01, 1000)], 1e-16, "rdp") <= 3


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_a_budget_out_of_reach_is_refused(accountant):
    with pytest.raises(PrivacyError, match="finds no noise"):
        calibrate(Budget(0.001, 1e-5), 1.0, 10, accountant, as_opacus_reports=True)


def test_old_runs_are_not_composed_again(monkeypatch):
    old = [(3 + i / 10, 0.01, 100) for i in range(20)]
    ours([*old, (2.0, 0.01, 10), (2.5, 0.01, 10)])
    composed, compose = [], pld._of_steps
    monkeypatch.setattr(pld, "_of_steps", lambda *args: composed.append(1) or compose(*args))
    ours([*old, (2.0, 0.01, 20), (2.5, 0.01, 20)])
    assert len(composed) == 2


def test_spent_is_a_pair_that_names_its_unit():
    spent = pickle.loads(pickle.dumps(Spent(1.5, 1e-5, "person")))
    assert spent == (1.5, 1e-5) == (spent.epsilon, spent.delta) and spent.unit == "person"
    assert repr(spent) == f"{spent}" == "(1.5, 1e-05) per person"
