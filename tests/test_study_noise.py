"""The noise on a study's sums, and the ε that it buys."""

import math

import mpmath
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as oracle
from scipy import stats
from studies import content

from declearn_torchdata.privacy.core.accounting import Budget, gaussian
from declearn_torchdata.privacy.core.budget import MIN_SHARE, StudyBudget, charged, charged_steps
from declearn_torchdata.privacy.core.ledger import Ledger
from declearn_torchdata.privacy.core.noise import _with_chance_exp, rounded_gaussian
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.sampling.entropy import KeyStream
from declearn_torchdata.study.file import study_of


def stream():
    return KeyStream(bytes(32))


class Chosen:
    """A stream that proposes these positions, counted from the lowest value, and passes all."""

    def __init__(self, positions, bits):
        self._words = np.array(positions, np.uint64) << np.uint64(64 - bits)

    def words(self, count):
        return self._words

    def uniform(self, count):
        return np.full(count, 2.0**-53)


def true_delta(mu, epsilon):
    """Theorem 8 of Balle and Wang, 2018, with 60 digits."""
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        present, absent = (mpmath.ncdf(sign * mu / 2 - epsilon / mu) for sign in (1, -1))
        return float(present - mpmath.exp(epsilon) * absent)


def test_the_noise_is_a_rounded_gaussian():
    draws, cuts = rounded_gaussian(400_000, 5, 1, stream()), np.arange(-18.5, 19)
    chances = np.diff([0, *stats.norm.cdf(cuts / 5), 1])
    assert stats.chisquare(np.bincount(cuts.searchsorted(draws)), 400_000 * chances).pvalue > 0.01


@pytest.mark.parametrize("epsilon, delta, share", [(100, 0.01, 1), (0.01, 1e-12, MIN_SHARE)])
def test_the_least_and_the_most_noise_are_gaussian_to_the_last_bit(epsilon, delta, share):
    std = GRID / (gaussian.mu_of(epsilon, delta) * share**0.5)
    draws = rounded_gaussian(50_000, std, GRID, stream())
    assert stats.kstest(draws / std, "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(draws % 64)).pvalue > 0.01
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("deviations", [-12, -9, -6, 7, 12])
def test_the_far_tails_have_no_gaps(deviations):
    std = 1000 * GRID
    bound = 12 * std + GRID
    wanted = deviations * std + int(math.copysign(GRID - 500, deviations)) + np.arange(-500, 501)
    chosen = Chosen(wanted + bound, (2 * bound).bit_length())
    assert (rounded_gaussian(len(wanted), std, GRID, chosen) == wanted).all()


@pytest.mark.parametrize("exponent", [0.3, 4, 9.5, 72])
def test_a_rare_value_is_kept_with_its_true_chance(exponent):
    """Each test is a threshold on a uniform number, so the chance is the product of those."""

    class Uniforms:
        def __init__(self, position, value):
            self.values, self.taken = {position: value}, 0

        def uniform(self, count):
            self.taken += 1
            return np.full(count, self.values.get(self.taken - 1, 0.0))

    def threshold(position):
        def passes(value):
            return _with_chance_exp(np.array([float(exponent)]), Uniforms(position, value))[0]

        return gaussian.boundary(passes, 0, 1, turns=60)

    assert _with_chance_exp(np.array([float(exponent)]), counted := Uniforms(0, 0))
    thresholds = list(map(threshold, range(counted.taken)))
    assert min(thresholds) > 0.01 and np.log(thresholds).sum() == pytest.approx(-exponent, 1e-12)


@pytest.mark.parametrize("delta", [0.01, 1e-5, 1e-9, 1e-12])
@pytest.mark.parametrize("epsilon", [0.01, 1, 3, 100])
def test_the_whole_budget_meets_the_studys_epsilon_and_delta(epsilon, delta):
    study = study_of(content(more={"privacy": {"epsilon": epsilon, "delta": delta}}))
    budget = StudyBudget(ledger := Ledger(None), "run", "row", study.budget, None, study.slack)
    budget.reserve("export", 1)

    def noise_of(share):
        account, noise = charged(budget.account, share, "all")
        return budget.spend(str(share), lambda _: (account, np.array(noise)))

    noises = list(map(noise_of, (0.5, 0.3, 0.2)))
    mu = math.hypot(*(1 / noise for noise in noises))
    assert true_delta(mu, epsilon) < delta < true_delta(mu, 0.998 * epsilon)
    assert true_delta(mu, ledger.spent(delta).epsilon) == pytest.approx(delta, rel=1e-6, abs=0)
    assert study.epsilon_at(0) == pytest.approx(ledger.spent(delta).epsilon)


@pytest.mark.parametrize(
    "epsilon, rate, steps, slack",
    [(3, 0.02, 100, 1e-10), (1, 0.4, 50, 1e-10), (3, 1, 50, 0)],
)
def test_an_own_models_steps_reveal_no_more_than_their_share(epsilon, rate, steps, slack):
    budget = StudyBudget(Ledger(None), "run", "row", Budget(epsilon, 1e-5), None, slack)
    budget.reserve("export", 1)
    account, (noise, *_) = charged_steps(budget.account, 0.8, rate, steps, 1)
    mu = budget.mu * 0.8**0.5
    assert (account.trained, account.held_out) == (0.8, 0)
    epsilons = np.linspace(0, 2 * epsilon, 25)
    allowed = np.array([true_delta(mu, one) for one in epsilons])

    def deltas(noise):
        one = oracle.from_gaussian_mechanism(noise, sampling_prob=rate)
        return one.self_compose(steps).get_delta_for_epsilon(epsilons)

    assert (deltas(noise) <= allowed * 1.001 + 1e-10).all()
    assert (deltas(0.95 * noise) > allowed * 1.001 + 1e-10).any()


def test_sampling_earns_no_credit_without_slack():
    budget = StudyBudget(Ledger(None), "run", "row", Budget(3, 1e-12), None, 0)
    budget.reserve("export", 1)
    assert charged_steps(budget.account, 1, 0.01, 100, 1)[1][0] == pytest.approx(10 / budget.mu)
