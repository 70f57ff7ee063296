"""The table of docs/topics/federation.md, with real processes and real signals."""

import sys
from signal import SIGINT, SIGKILL

import pytest
from parties import SERVER, STAGES, STEPS, Study

import declearn_torchdata as dt

if sys.platform != "linux":
    pytest.skip("The parties are forked.", allow_module_level=True)

from signal import SIGCONT, SIGSTOP

BEFORE_THE_END = STAGES[:-1]


def assert_finished(study, *names):
    history = study.outcome(SERVER)["history"]
    outcomes = [study.outcome(name) for name in [SERVER, *(names or study.names)]]
    assert [outcome["error"] for outcome in outcomes] == [None] * len(outcomes)
    assert len({outcome["weights"] for outcome in outcomes}) == 1
    assert [entry["round"] for entry in history] == list(range(1, study.rounds + 1))
    assert len(set(study.noted("evaluated"))) == len(study.noted("evaluated"))
    assert_counted(study)
    return history


def assert_counted(study):
    for name in study.names if study.private else []:
        taken, recorded = study.steps(name)
        assert taken <= recorded <= study.rounds * study.options.get("steps", STEPS)
        assert len(set(study.noted(f"{name}.noise"))) <= 1
        if recorded:
            assert dt.Ledger(study.folder / f"{name}.ledger").spent(1e-5).epsilon <= 3


@pytest.mark.parametrize("stage", BEFORE_THE_END)
@pytest.mark.parametrize(("sent", "words"), [(SIGKILL, "died"), (SIGINT, "left: it was inter")])
def test_a_client_that_dies_or_leaves_is_named_to_everyone(stage, sent, words, tmp_path):
    with Study(tmp_path).start_all(b=(stage, sent)) as study:
        study.outcome("b")
        for name in (SERVER, "a"):
            assert f"'b' {words}" in study.outcome(name)["error"]
        assert_counted(study)


def test_a_stock_client_hears_who_died(tmp_path):
    with Study(tmp_path, private=False).start_all(b=("training", SIGKILL)) as study:
        assert "'b' died" in study.outcome("a")["error"]
        assert len(study.outcome(SERVER)["history"]) == 1


def test_a_client_that_dies_while_others_register_ends_the_wait(tmp_path):
    with Study(tmp_path) as study:
        study.start(SERVER, ("registration", SIGCONT))
        study.start("a")
        study.wait_for("struck")
        study.signal("a", SIGKILL)
        assert "'a' died" in study.outcome(SERVER)["error"]


@pytest.mark.parametrize(("victim", "words"), [("b", "'b' died"), (SERVER, "server at")])
def test_a_long_round_is_left_when_the_run_ends(victim, words, tmp_path):
    with Study(tmp_path, steps=10**6, rounds=1, rows=4000).start_all() as study:
        study.wait_for("a.steps")
        study.signal(victim, SIGKILL)
        assert words in study.outcome("a")["error"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("sent", "words"), [(SIGKILL, "server at"), (SIGINT, "was interrupted")])
def test_clients_end_with_their_server(stage, sent, words, tmp_path):
    with Study(tmp_path, "a").start_all(server=(stage, sent)) as study:
        study.outcome(SERVER)
        outcome = study.outcome("a")
        assert words in outcome["error"] if outcome["error"] else stage == "last message"
        assert_counted(study)


@pytest.mark.parametrize("stage", BEFORE_THE_END)
def test_patience_bounds_the_wait_for_a_frozen_client(stage, tmp_path):
    with Study(tmp_path, server={"patience": 3}).start_all(b=(stage, SIGSTOP)) as study:
        for name in (SERVER, "a"):
            assert "'b' gave no reply within 3" in study.outcome(name)["error"]
        study.signal("b", SIGCONT)
        assert "'b' gave no reply" in study.outcome("b")["error"]


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_client_gives_up_on_a_frozen_server(stage, tmp_path):
    with Study(tmp_path, "a", client={"patience": 2}).start_all(server=(stage, SIGSTOP)) as study:
        assert "gave no answer within 2" in study.outcome("a")["error"]


@pytest.mark.parametrize("stage", STAGES)
def test_with_min_clients_the_others_go_on(stage, tmp_path):
    with Study(tmp_path, server={"min_clients": 1}).start_all(b=(stage, SIGKILL)) as study:
        history = assert_finished(study, "a")
    with_b = {"registration": 0, "training": 1, "evaluation": 2, "last message": 3}[stage]
    assert [entry["clients"] for entry in history] == [["a", "b"]] * with_b + [["a"]] * (3 - with_b)


@pytest.mark.parametrize("min_clients", [None, 1])
def test_patience_bounds_the_wait_for_a_client_that_never_comes(min_clients, tmp_path):
    with Study(tmp_path, server={"patience": 3, "min_clients": min_clients}) as study:
        study.start(SERVER)
        study.start("a")
        if min_clients:
            assert_finished(study, "a")
        else:
            assert "Only 1 of 2 clients registered" in study.outcome("a")["error"]


def test_a_run_that_lost_its_last_message_sends_it_again(tmp_path):
    with Study(tmp_path).start_all(b=("last message", SIGKILL)) as study:
        assert_finished(study, "a")
        assert_finished(study.start_all())
        assert study.steps("b") == (3 * STEPS, 3 * STEPS)


def test_a_frozen_client_is_waited_for_once(tmp_path):
    options = {"min_clients": 1, "patience": 3}
    with Study(tmp_path, rounds=40, server=options).start_all(b=("training", SIGSTOP)) as study:
        history = assert_finished(study, "a")
        assert [entry["clients"] for entry in history[1:]] == [["a"]] * 39
        study.signal("b", SIGCONT)
        assert "The run is over" in study.outcome("b")["error"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_new_process_rejoins_with_its_ledger(stage, tmp_path):
    with Study(tmp_path, server={"patience": 60}).start_all(b=(stage, SIGKILL)) as study:
        assert study.outcome("b") is None
        study.start("b")
        history = assert_finished(study)
        assert study.steps("b")[1] == 3 * STEPS
    # A round that is trained twice is charged twice, so the budget ends one round early.
    assert history[-1]["clients"] == (["a"] if stage == "training" else ["a", "b"])


def test_a_client_that_lost_its_ledger_cannot_rejoin(tmp_path):
    with Study(tmp_path, server={"patience": 5}).start_all(b=("training", SIGKILL)) as study:
        study.outcome("b")
        (tmp_path / "b.ledger").unlink()
        study.start("b")
        assert "Pass the ledger that it had" in study.outcome("b")["error"]
        assert "'b' came back" in study.outcome(SERVER)["error"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_restarted_server_goes_on_with_clients_that_reconnect(stage, tmp_path):
    with Study(tmp_path, client={"reconnect": 60}).start_all(server=(stage, SIGKILL)) as study:
        assert study.outcome(SERVER) is None
        study.start(SERVER)
        assert_finished(study)


def test_a_server_that_lost_its_checkpoint_gets_no_second_budget(tmp_path):
    study = Study(tmp_path, "a", client={"reconnect": 60})
    with study.start_all(server=("evaluation", SIGKILL)):
        study.outcome(SERVER)
        (tmp_path / "run" / "progress.npz").unlink()
        study.start(SERVER)
        assert "second budget" in study.outcome("a")["error"]
        assert study.steps("a") == (2 * STEPS, 2 * STEPS)


@pytest.mark.parametrize("stage", ["training", "evaluation"])
def test_a_resumed_run_ends_on_the_weights_of_an_unbroken_one(stage, tmp_path):
    (tmp_path / "whole").mkdir()
    with Study(tmp_path / "whole", private=False, rounds=4).start_all() as unbroken:
        expected = assert_finished(unbroken), unbroken.outcome(SERVER)["weights"]
    with Study(tmp_path, private=False, rounds=4).start_all(server=(stage, SIGKILL)) as study:
        assert all(study.outcome(name)["error"] for name in study.names)
        study.start_all()
        assert (assert_finished(study), study.outcome(SERVER)["weights"]) == expected


def test_a_private_client_leaves_a_stock_server_that_died(tmp_path):
    with Study(tmp_path, stock_server=True).start_all(server=("training", SIGKILL)) as study:
        assert all("died" in study.outcome(name)["error"] for name in study.names)


def test_ten_million_weights_reach_every_party(tmp_path):
    with Study(tmp_path, private=False, rounds=1, steps=1, shape=(10**4, 10**3)) as study:
        assert_finished(study.start_all())
