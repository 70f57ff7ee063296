"""How tight the reported epsilon is, and what choosing the noise and keeping the ledger cost."""

import itertools
import json
import time

import numpy as np

from declearn_torchdata.privacy.core.accounting import Budget, Steps, epsilon_of
from declearn_torchdata.privacy.core.ledger import Ledger
from declearn_torchdata.privacy.sgd.accountant import RunAccountant
from declearn_torchdata.privacy.sgd.calibration import calibrate

from .harness import Result, Unavailable, seconds, status_bytes

PLANS = [(1.0, 1), (1.0, 300), (0.3, 16), (0.01, 1000), (0.004, 100_000), (0.0001, 100_000)]


def by_google(history, delta):
    try:
        import dp_accounting as dp
    except ImportError:
        raise Unavailable("install dp-accounting") from None
    accountant = dp.pld.PLDAccountant()
    for noise, rate, steps in history:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return accountant.get_epsilon(delta)


def against_google():
    singles = [
        [Steps(calibrate(Budget(epsilon, 1e-5), rate, steps, "prv"), rate, steps)]
        for epsilon, (rate, steps) in itertools.product([0.1, 1, 8], PLANS)
    ]
    random = np.random.default_rng(0)
    mixed = [[singles[i][0] for i in random.choice(len(singles), size)] for size in (2, 3, 5) * 2]
    cases = list(zip(singles + mixed, itertools.cycle([1e-5, 1e-8, 1e-5, 1e-3, 1e-6])))
    oracle = np.array([by_google(*case) for case in cases])
    for accountant, most in [("prv", 1.03), ("rdp", None)]:
        ratios = np.array([epsilon_of(*case, accountant) for case in cases]) / oracle
        work = f"{accountant}, {len(cases)} histories"
        yield Result(work, "lowest ε ÷ Google's PLD", float(ratios.min()), at_least=1)
        yield Result(work, "highest ε ÷ Google's PLD", float(ratios.max()), at_most=most)


def choosing_the_noise():
    before = status_bytes("VmRSS")
    for as_opacus, work in [(False, "choosing the noise"), (True, "the same for make_private")]:
        times = []
        for epsilon, (rate, steps) in itertools.product([0.1, 1, 8, 50], [*PLANS, (1.0, 100_000)]):
            start = time.perf_counter()
            calibrate(Budget(epsilon, 1e-5), rate, steps, "prv", as_opacus_reports=as_opacus)
            times.append(time.perf_counter() - start)
        yield Result(work, "median seconds", float(np.median(times)))
        yield Result(work, "most seconds", max(times), at_most=10)
        yield Result(work, "peak MB added", (status_bytes("VmHWM") - before) / 1e6, at_most=500)


def start_run(path, accountant):
    plan = {"rate": 0.01, "steps": 20_000, "delta": 1e-5, "epsilon": None, "noise_multiplier": 4.0}
    cap = Budget(50, 1e-5)
    return RunAccountant(Ledger(path), run=None, unit="row", accountant=accountant, cap=cap, **plan)


def one_round(spending, report):
    def job():
        spending.reserve(100)
        for _ in range(100):
            spending.take_step()
        if report:
            spending.spent()

    return job


def bookkeeping(folder):
    for accountant in ("prv", "rdp"):
        runs = {}
        for count in (2, 200):
            entries = {
                str(i): {"noise_multiplier": 2 + i / 100, "sample_rate": 0.01, "steps": 1000}
                for i in range(count)
            }
            path = folder / f"{accountant}-{count}.json"
            header = {"format": "declearn-torchdata/ledger", "version": 1}
            path.write_text(json.dumps(header | {"runs": entries}))
            start = time.perf_counter()
            runs[count] = start_run(path, accountant)
        work = f"{accountant}, 200 distinct runs in the ledger"
        yield Result(work, "seconds to start a run", time.perf_counter() - start)
        for report, what in [(False, "a round"), (True, "a round and spent()")]:
            best = seconds({count: one_round(run, report) for count, run in runs.items()}, 20)
            yield Result(work, f"ms for {what}", 1e3 * best[200])
            yield Result(work, f"{what} ÷ with 2 runs", best[200] / best[2], at_most=1.25)
    spending = start_run(None, "prv")
    best = seconds({"steps": lambda: [spending.take_step() for _ in range(1000)]})
    yield Result("a ledger in memory", "µs a step", 1e3 * best["steps"])


BENCHMARKS = [against_google, choosing_the_noise, bookkeeping]
