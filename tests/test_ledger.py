"""No plan and no cap is passed, whoever shares the ledger and however often a run restarts."""

import contextlib
import datetime
import json
import math
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from declearn_torchdata.errors import DataError, OptionError, PrivacyError
from declearn_torchdata.privacy.core import ledger_file
from declearn_torchdata.privacy.core.accounting import Budget, Steps, epsilon_of
from declearn_torchdata.privacy.core.budget import Code, Refusal, StudyBudget, charged, close
from declearn_torchdata.privacy.core.ledger import Ledger
from declearn_torchdata.privacy.sgd import accountant as run_accountant
from declearn_torchdata.privacy.sgd.accountant import RunAccountant

STORED = Path(__file__).parent / "stored"
CAP = Budget(3, 1e-5)
DEFAULTS = {"run": None, "unit": "row", "rate": 0.1, "steps": 10, "delta": 1e-5, "cap": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


def start(ledger=None, **options):
    noise = None if "epsilon" in options else 2.0
    settings = DEFAULTS | {"accountant": "prv", "epsilon": None, "noise_multiplier": noise}
    return RunAccountant(
        ledger if isinstance(ledger, Ledger) else Ledger(ledger), **settings | options
    )


def finish(run):
    """Take steps until one is refused, and return how many were not."""
    taken = 0
    with contextlib.suppress(PrivacyError):
        while taken < 10_000:
            run.take_step()
            taken += 1
    return taken


def runs(path):
    return json.loads(path.read_text())["runs"]


def epsilon(steps, noise=2.0, accountant="prv"):
    return epsilon_of([Steps(noise, 0.1, steps)], 1e-5, accountant)


@pytest.mark.parametrize("name", ["rate", "steps", "delta", "epsilon", "noise_multiplier", "cap"])
def test_every_number_is_checked(name, path):
    for bad in [math.nan, math.inf, 0, -1, True, "1", [1]]:
        with pytest.raises((PrivacyError, OptionError)):
            start(path, **{name: (bad, 1e-5) if name == "cap" else bad})
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 1.01},
        {"delta": 1},
        {"steps": 2.5},
        {"noise_multiplier": None},
        {"noise_multiplier": 1, "epsilon": 1},
        {"accountant": "gdp"},
        {"unit": "patient"},
        {"run": ""},
        {"run": 3},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises((PrivacyError, OptionError), match=next(iter(options))):
        start(**options)


def test_almost_no_noise_is_accepted():
    run = start(noise_multiplier=1e-9, rate=1)
    assert run.spent() == (0, 1e-5) and finish(run) == 10 and run.spent().epsilon > 1e6


def test_steps_are_on_disk_before_they_are_taken(path):
    run = start(path, run="a", unit="person")
    assert not run.has_history
    run.take_step()
    assert runs(path)["a"]["steps"] == 1 and run.has_history
    run.reserve(4)
    run.take_step()
    entry = runs(path)["a"]
    assert (entry["steps"], entry["unit"], entry["kind"]) == (5, "person", "training")
    assert datetime.datetime.fromisoformat(entry["time"]).tzinfo
    assert (run.steps_left, run.spent().epsilon, run.spent().unit) == (8, epsilon(2), "person")
    assert Ledger(path).spent() == (epsilon(5), 1e-5) and Ledger(path).spent().unit == "person"
    run.reserve(99)
    assert finish(run) == 8 and runs(path)["a"]["steps"] == 10 and run.steps_left == 0
    assert path.stat().st_mode & 0o077 == 0


def test_no_step_is_taken_if_it_cannot_be_recorded(path, monkeypatch):
    run = start(path)

    def full_disk(*_):
        raise OSError

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", full_disk)
        run.take_step()
    assert finish(run) == 10 == sum(entry["steps"] for entry in runs(path).values())


def test_a_named_run_goes_on_where_it_stopped(path, monkeypatch):
    options = {"run": "a", "epsilon": 3, "cap": CAP}
    first = start(path, **options)
    first.reserve(4)  # a crash may have hidden that these were taken
    monkeypatch.delattr(run_accountant, "calibrate")
    second = start(path, **options)
    assert (second.noise_multiplier, second.steps_left) == (first.noise_multiplier, 6)
    assert second.spent().epsilon == epsilon(4, first.noise_multiplier)
    assert finish(second) == 6 and 2.98 < second.spent().epsilon <= 3
    assert finish(start(path, **options)) == 0 and list(runs(path)) == ["a"]


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 11},
        {"rate": 0.2},
        {"delta": 1e-6},
        {"epsilon": 1},
        {"noise_multiplier": 3},
        {"unit": "person"},
        {"accountant": "rdp"},
    ],
)
def test_a_name_cannot_be_used_with_other_settings(path, change):
    start(path, run="a").take_step()
    before = path.read_bytes()
    with pytest.raises(PrivacyError, match=f"other settings .*{next(iter(change))}"):
        start(path, run="a", **change)
    assert path.read_bytes() == before


def test_a_budget_over_the_cap_is_refused():
    for over in [{"epsilon": 3.1}, {"epsilon": 1, "delta": 1e-4}]:
        with pytest.raises(PrivacyError, match="max_budget"):
            start(cap=CAP, **over)
    ledger = Ledger(None)
    finish(start(ledger, epsilon=3, cap=CAP))
    with pytest.raises(PrivacyError, match="ledger.*spent already.*max_budget"):
        start(ledger, epsilon=3, cap=CAP)


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_a_plan_with_given_noise_is_cut_to_the_cap(path, accountant):
    options = {"steps": 500, "cap": CAP, "accountant": accountant}
    with pytest.warns(UserWarning, match="of the 500 steps"):
        run = start(path, **options)
    steps = run.steps_left
    run.reserve(500)
    assert finish(run) == steps
    assert epsilon(steps, 2.0, accountant) <= 3 < epsilon(steps + 1, 2.0, accountant)
    with pytest.raises(PrivacyError, match="max_budget"):
        start(path, **options)


def test_the_cap_is_checked_again_when_another_run_spends(path):
    one, other = (start(path, epsilon=3, cap=CAP) for _ in range(2))
    one.reserve(10)
    with pytest.raises(PrivacyError, match="max_budget"):
        other.reserve(5)
    assert finish(other) == 0 and other.spent() == Ledger(path).spent()


def race(path, options):
    with contextlib.suppress(PrivacyError):
        return finish(start(path, accountant="rdp", **options))
    return 0


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize("in_processes", [False, True])
def test_racing_runs_pass_neither_a_cap_nor_a_plan(tmp_path, in_processes):
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(3, fork) if in_processes else ThreadPoolExecutor(3) as pool:
        capped = sum(pool.map(race, [tmp_path / "a"] * 3, [{"steps": 100, "cap": CAP}] * 3))
        twins = sum(pool.map(race, [tmp_path / "b"] * 3, [{"steps": 100, "run": "x"}] * 3))
    assert epsilon(capped, 2.0, "rdp") <= 3 < epsilon(capped + 1, 2.0, "rdp")
    assert capped == sum(entry["steps"] for entry in runs(tmp_path / "a").values())
    assert twins == 100 == runs(tmp_path / "b")["x"]["steps"]


def test_two_copies_of_a_run_share_its_plan(path):
    one, other = start(path, run="a"), start(path, run="a")
    one.reserve(7)
    other.reserve(7)
    assert (finish(other), finish(one)) == (3, 7)


def test_a_round_neither_accounts_nor_parses_again(path, monkeypatch):
    finish(start(path))
    run = start(path, cap=CAP)
    monkeypatch.delattr(run_accountant, "epsilon_of")
    monkeypatch.delattr(ledger_file, "parse")
    run.reserve(3)
    assert finish(run) == 10


def test_rows_and_persons_are_never_added(path):
    ledger, capped = Ledger(path), start(path, unit="person", cap=CAP)
    finish(start(path))
    for refused in [
        lambda: ledger.spent(unit="person"),
        lambda: ledger.remaining(CAP, unit="person"),
        lambda: start(path, unit="person", cap=CAP),
        capped.take_step,
    ]:
        with pytest.raises(ValueError, match="no total per person"):
            refused()
    with pytest.warns(UserWarning, match="only the runs per person"):
        run = start(path, unit="person", steps=3)
    assert run.has_history and finish(run) == 3 and run.spent().epsilon == epsilon(3)
    for refused in [
        ledger.spent,
        lambda: ledger.remaining(CAP, unit="row"),
        lambda: start(path, cap=CAP),
    ]:
        with pytest.raises(ValueError, match="no total per person"):
            refused()
    with pytest.warns(UserWarning, match="leaves out"):
        assert ledger.spent(unit="row").epsilon == epsilon(10)


@pytest.mark.parametrize(("rate", "steps"), [(1, 1), (0.01, 300)])
def test_a_run_that_spends_what_remains_stays_within_the_budget(path, rate, steps):
    ledger = Ledger(path)
    assert ledger.spent() == (0, 1e-5) and ledger.remaining(CAP) == CAP and not path.exists()
    finish(start(path))
    left = ledger.remaining(CAP)
    assert left == (3 - ledger.spent(5e-6).epsilon, 5e-6)
    run = start(path, epsilon=left.epsilon, delta=left.delta, rate=rate, steps=steps, cap=CAP)
    assert finish(run) == steps and ledger.spent().epsilon <= 3
    assert ledger.remaining((0.1, 1e-5)).epsilon == 0


def test_version_1_is_migrated_whole(path):
    shutil.copy(STORED / "ledger-1.json", path)
    ((name, old),) = runs(path).items()
    before = Ledger(path).spent()
    assert before == (epsilon(5, old["noise_multiplier"]), 1e-5) and before.unit == "row"
    assert path.read_bytes() == (STORED / "ledger-1.json").read_bytes()
    start(path)
    assert json.loads(path.read_text())["version"] == 3 and Ledger(path).spent() == before
    assert runs(path)[name] == old | {"unit": "row", "kind": "training"} | dict.fromkeys(
        ["time", "plan", "account"]
    )
    with pytest.raises(PrivacyError, match="other settings"):
        start(path, run=name)


def test_version_2_opens(path):
    shutil.copy(STORED / "ledger-2.json", path)
    run = start(path, run="baseline", unit="person", epsilon=3)
    history = [Steps(8.0, 1.0, 1), Steps(runs(path)["baseline"]["noise_multiplier"], 0.1, 4)]
    assert run.steps_left == 6
    assert run.spent() == Ledger(path).spent() == (epsilon_of(history, 1e-5, "prv"), 1e-5)


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        ("\n}}", ""),
        ('"version": 2', '"version": 3'),
        ('"version": 2', '"version": 99'),
        ('"runs"', '"rnus"'),
        ('"steps": 4', '"steps": -4'),
        ('"steps": 4', '"steps": 11'),
        ('"steps": 4', '"steps": true'),
        ('"counts"', '"baseline"'),
        ("8.0", "NaN"),
        ('"sample_rate": 0.1', '"sample_rate": 1.1'),
        ('"unit": "person", ', ""),
        ('"person"', '"persons"'),
        ('"statistics"', "[]"),
        ('"accountant"', '"acountant"'),
    ],
)
def test_a_damaged_ledger_is_refused(path, sound, damaged):
    run, text = start(path), (STORED / "ledger-2.json").read_text()
    assert sound in text
    path.write_text(text.replace(sound, damaged))
    for use in [lambda: Ledger(path), run.take_step]:
        with pytest.raises(DataError, match="ledger"):
            use()


def admitted(path, run="study", epsilon=2, cap=CAP, unit="row"):
    budget = StudyBudget(Ledger(path), run, unit, Budget(epsilon, 1e-5), cap, 0)
    budget.reserve("export", 1)
    return budget


def charge(budget, share, side="all"):
    budget.spend(side, lambda account: (charged(account, share, side)[0], np.zeros(1)))


def test_a_trainers_cap_counts_what_a_study_has_reserved(path):
    charge(admitted(path, epsilon=2.9), 0.01)
    assert Ledger(path).spent().epsilon < 0.3
    with pytest.raises(PrivacyError, match="max_budget"):
        start(path, epsilon=2, cap=CAP)
    close(Ledger(path), "study")
    assert finish(start(path, epsilon=2, cap=CAP)) == 10
    with pytest.raises(Refusal, match="over its cap"):
        admitted(path, "next", epsilon=2.9)


def test_a_trainer_that_began_first_cannot_take_a_studys_reservation(path):
    run = start(path, epsilon=2.9, cap=CAP)
    study = admitted(path, epsilon=2.9)
    assert finish(run) == 0
    charge(study, 1)
    assert Ledger(path).spent().epsilon == pytest.approx(2.9, abs=0.005)


def is_admitted(path, run):
    with contextlib.suppress(Refusal):
        return bool(admitted(path, run, epsilon=2.5))
    return False


def test_of_racing_studies_only_one_is_admitted_under_a_cap(path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        assert sum(pool.map(is_admitted, [path] * 6, "abcdef")) == 1 == len(runs(path))


def test_two_copies_of_a_study_share_its_budget(path):
    one, other = admitted(path), admitted(path)
    charge(one, 0.6)
    with pytest.raises(Refusal) as refusal:
        charge(other, 0.6, "trained")
    assert refusal.value.code == Code.SPENT


def test_a_cap_admits_no_study_beside_runs_of_another_unit(path):
    finish(start(path))
    with pytest.raises(Refusal, match="no total per person"):
        admitted(path, unit="person")


@pytest.mark.parametrize(
    "change", [{"trained": -0.5}, {"held_out": "0"}, {"mu": 0}, {"limit": math.nan}, {"more": 1}]
)
def test_a_damaged_account_is_refused(path, change):
    charge(admitted(path), 0.5)
    content = json.loads(path.read_text())
    content["runs"]["study"]["account"] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(DataError, match="damaged"):
        Ledger(path)
