"""What leaves a site, whatever its server sends and whatever one person's rows hold."""

import dataclasses
import json
import pickle
import re
from pathlib import Path

import msgpack
import numpy as np
import pandas as pd
import pytest
import torch
from declearn import messaging
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from studies import (
    ask,
    conduct,
    content,
    export,
    killed_at,
    own_model,
    request,
    sent,
    site_of,
)
from test_study import ok, refused

import declearn_torchdata as dt
from declearn_torchdata.privacy.core import curator
from declearn_torchdata.privacy.core.budget import Code
from declearn_torchdata.privacy.core.curator import Step
from declearn_torchdata.privacy.core.ledger import entries_of
from declearn_torchdata.privacy.core.ledger_file import LedgerFile
from declearn_torchdata.privacy.core.queries import Count, Errors, RowsPerPerson, Spread
from declearn_torchdata.privacy.core.queries.model import OwnModel
from declearn_torchdata.privacy.core.queries.targets import Classes
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.privacy.sgd.noise import Noise
from declearn_torchdata.study.export import read_export
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.messages import End, LocalSteps, Open, Release, Reply, decode
from declearn_torchdata.study.methods.scaling import Scaling
from declearn_torchdata.study.own_model import outputs_per_row
from declearn_torchdata.study.sent_log import SentLog

STUDY = study_of(content())
ESTIMATE = Scaling(STUDY.schema).first_estimate()
SICK = Classes("y.sick", np.ones(2))
AGES = Spread(("x.age",), np.array([60.0]), np.array([10.0]), 1, ())


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(curator, "rounded_gaussian", lambda size, *_: np.zeros(size, int))
    monkeypatch.setattr(Noise, "sample", lambda _, shape: torch.zeros(shape, dtype=torch.float64))


def count(number=1, share=0.1, side="all"):
    return Release(Step(number, share, side), Count())


def steps(number=1, **changes):
    """Ask for 2 of 6 steps of a linear model of one's own."""
    asked = LocalSteps(OwnModel(ESTIMATE, np.zeros(6)), number, 0.5, 6, 160, 160, 1, (0.1, 0.1))
    return dataclasses.replace(asked, **changes)


def spent(delta=1e-5):
    return dt.Ledger("lyon.json").spent(delta).epsilon


def account():
    (entry,) = entries_of(dt.Ledger("lyon.json")).values()
    return entry.account


def refusal(site, body=None, **options):
    """Return the code, which must be all that the reply holds, and what the site alone sees."""
    reply = msgpack.unpackb(site.handle(request(body or Open(), **options)))
    assert (
        reply == {"left": 0, "values": None, "refusal": reply["refusal"], "tag": ""}
        and site.is_over
    )
    assert json.loads(site.log.path.read_text().splitlines()[-1])["message"] == {
        "kind": "refusal",
        "code": reply["refusal"],
        "left": 0,
    }
    return f"{Code(reply['refusal'])}: {site.error}"


class Trap:
    def __reduce__(self):
        return open, ("opened", "w")


@pytest.mark.parametrize(
    "payload",
    [
        pickle.dumps(Trap()),
        messaging.GenericMessage("init", {"model": pickle.dumps(Trap()).hex()}).serialize(),
        request(count())[:-3],
        request({"kind": "rows"}),
        request(count(side="lyon")),
        request(count(share=float("nan"))),
        request(Release(Step(1, 0.1), vars(Count()) | {"noise": 0})),
        b"",
    ],
    ids=range(8),
)
def test_what_is_no_request_is_refused_unopened(payload):
    for before in ([], [Open()]):
        site = site_of()
        assert not any(ask(site, body).refusal for body in before)
        assert decode(site.handle(payload), Reply).refusal == "bad_request"
        assert "refused unopened" in str(site.error)
    assert not Path("opened").exists() and spent() == 0


@pytest.mark.parametrize(
    "weights",
    ["gASV", [0.0] * 6, None, np.ones(1), np.zeros((6, 1)), np.full(6, np.nan), np.full(6, 1e300)],
)
def test_a_site_takes_only_the_numbers_that_it_expects(weights):
    study, model = study_of(content(model=own_model())), {"estimate": ESTIMATE, "weights": weights}
    for body in (steps(model=model), Release(Step(1, 0.1), Errors(model, SICK, 1))):
        assert refusal(site_of(study), body).startswith("bad_request")
    assert spent() == 0


def test_a_study_with_no_model_of_its_own_runs_none():
    for body in (steps(), Release(Step(1, 0.1), Errors(steps().model, SICK, 1))):
        assert refusal(site_of(), body).startswith("bad_request")
    assert spent() == 0


def test_the_id_cannot_be_asked_for():
    for field in ("pid", "x.pid", "x.stay"):
        query = dataclasses.replace(AGES, numbers=(field,))
        assert refusal(site_of(), Release(Step(1, 0.1), query)).startswith("bad_request")


def test_a_failure_leaves_as_a_code_alone(monkeypatch):
    def failing(*_):
        raise KeyError("p0-17")

    monkeypatch.setattr(curator, "exact_sum", failing)
    assert refusal(site_of(), count()) == "failed: 'p0-17'"


def test_a_greedy_server_gets_one_budget_for_each_side_and_all_of_it_is_logged():
    sides = ["all"] * 2 + ["trained"] * 12 + ["all"] + ["held_out"] * 12 + ["all"]
    site, replies = None, []
    for number, side in enumerate(sides):
        site = site_of() if number % 5 == 0 else site
        replies.append(ask(site, count(number, 0.1, side)))
    given = [side for side, reply in zip(sides, replies, strict=True) if reply.values is not None]
    assert given == ["all"] * 2 + ["trained"] * 8 + ["held_out"] * 8
    assert {reply.refusal for reply in replies} == {None, "spent"}
    assert [message.get("sums") for message in sent("lyon")] == [
        None if reply.refusal else (reply.values / GRID).tolist() for reply in replies
    ]
    oracle = PLDAccountant().compose(GaussianDpEvent(1 / (STUDY.mu * 0.1**0.5)), 10)
    assert 2.99 < spent() <= 3 and spent() == pytest.approx(oracle.get_epsilon(1e-5), abs=1e-3)


@pytest.mark.parametrize("share", [-1, 0, 1e-300, 1.001, 1e29])
def test_no_share_wins_budget_back_or_passes_the_whole(share):
    reply = ask(site_of(), count(share=share))
    assert (reply.refusal, reply.values, reply.left, spent()) == ("spent", None, 1, 0)


def test_a_run_that_has_ended_gets_no_second_budget():
    site = site_of()
    ask(site, count(share=0.9))
    ask(site, End(None))
    assert site.is_over and not account().is_open and ask(site, count(2)).values is None
    assert ask(site_of(), count(share=0.01)).refusal == "ended"


@pytest.mark.parametrize(("share", "side"), [(0.01, "all"), (0.9, "held_out")])
def test_a_release_has_the_noise_that_the_ledger_records(share, side):
    empty = RowsPerPerson(np.arange(10.0, 20_010))
    noise = ask(site_of(), Release(Step(1, share, side), empty)).values[1:] / GRID
    (entry,) = entries_of(dt.Ledger("lyon.json")).values()
    assert (entry.kind, entry.sample_rate, entry.steps) == ("study", 1, 1)
    assert noise.std() == pytest.approx(entry.noise_multiplier, rel=0.02)
    assert noise.std() == pytest.approx(1.3918 / share**0.5, rel=0.02)  # for ε=3 at δ=1e-5
    assert abs(noise.mean()) < 0.03 * noise.std()


def test_a_repeat_is_free_and_identical_even_after_a_restart():
    site, asked = site_of(), request(Release(Step(1, 0.1), AGES))
    first = site.handle(asked)
    assert site.handle(asked) == first == site_of(rows=export(200)[::-1]).handle(asked)
    assert account().used == 0.1


def test_any_other_request_is_charged_and_has_noise_of_its_own():
    site, first = site_of(), Release(Step(1, 0.1), AGES)
    others = [
        Release(Step(2, 0.1), AGES),
        Release(Step(2, 0.1, max_rows=0), AGES),
        Release(Step(2, 0.1, max_rows=0), dataclasses.replace(AGES, radius=1 + 1e-15)),
    ]
    values = [ask(site, body).values[0] / GRID for body in (first, *others)]
    assert np.diff(np.sort(values)).min() > 1e-3 and account().used == pytest.approx(0.4)
    ask(site, first)
    assert account().used == pytest.approx(0.5)


def test_two_sites_and_two_runs_share_no_noise():
    sites = site_of(), site_of(name="lille"), site_of(ledger=None), site_of(ledger=None)
    values = {ask(site, count()).values[0] for site in sites}
    with pytest.warns(UserWarning, match="adds to"):
        assert len(values | {ask(site_of(new_run=True), count(), run=8).values[0]}) == 5


def test_a_site_killed_between_the_charge_and_the_log_still_replies(monkeypatch):
    logged = []
    with killed_at(monkeypatch, SentLog, "add", lambda message, _: not logged.append(message)):
        ask(site_of(), count(share=1))
    assert account().used == 1 and not sent("lyon")
    assert (ask(site_of(), count(share=1)).values / GRID).tolist() == logged[0]["sums"]


def test_nothing_leaves_if_it_cannot_be_paid_for(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    ask(site := site_of(), Open())
    monkeypatch.setattr("os.replace", full_disk)
    assert refusal(site, count()).startswith("failed") and account().used == 0


def test_replies_on_neighbouring_exports_differ_only_in_their_noisy_values():
    bodies = [Open(), count(), Release(Step(2, 0.5, "held_out"), AGES), count(3, 0.9), End(None)]

    def without_values(rows):
        site = site_of(rows=rows, ledger=None)
        replies = [ask(site, body) for body in bodies]
        return [(reply.left, reply.refusal, np.shape(reply.values)) for reply in replies]

    assert without_values(export(1)) == without_values(export(2)) == without_values(export(300))


def test_no_exact_count_is_in_any_message_or_report():
    study, said = study_of(content(sites=["lyon"], epsilon=0.3)), []
    rows = export(4321)
    run = conduct(study, {"lyon": site_of(study, rows).handle}, say=said.append)
    (first,) = (message["sums"][0] for message in sent("lyon") if message["kind"] == "count")
    assert run.history["sites"][0]["persons"] == round(first) == pytest.approx(4321, abs=400)
    files = [Path("lyon-sent.jsonl"), Path("run/report.html"), Path("run/history.json")]
    for text in said + [file.read_text() for file in files]:
        exact = "|".join(f"{n}|{n:,}" for n in (4321, len(rows)))
        assert not re.search(rf"(?<![\w.])({exact})\b", text)


def sides_of(rows, study=STUDY, run=7, **options):
    """Return the ages on each side."""
    assert not ask(site := site_of(study, rows, **options), Open(), run=run).refusal
    return [sorted(site._cohort.side(side).columns["x.age"]) for side in ("trained", "held_out")]


def test_the_split_follows_from_each_id_and_a_secret_that_the_site_keeps():
    rows = export(400, visits=1).assign(
        pid=[f"-{i}.10" for i in range(400)], age=np.arange(400) / 4
    )

    def held_out(rows, **options):
        rows.to_csv("rows.csv", index=False)
        return set(sides_of(read_export("rows.csv"), **options)[1])

    before = held_out(rows)
    assert len(before) == pytest.approx(80, abs=24)
    changed = pd.concat([rows[:1].assign(pid="X9", age=111), rows[::-1], rows.assign(sex="f")])
    assert held_out(changed) - {111} == before
    assert held_out(rows, ledger=Path("other.json")) != before != held_out(rows, run=8)


def test_without_ids_a_rows_side_follows_from_its_content():
    study, rows = (
        study_of(content(person=None)),
        export(400, visits=1).assign(age=np.arange(400) / 4),
    )
    before = sides_of(rows, study)
    assert len(before[1]) == pytest.approx(80, abs=24)
    assert sides_of(rows[1:], study) == [[age for age in side if age] for side in before]
    ask(site_of(study, rows), count())
    assert sides_of(rows.sample(frac=1, random_state=0), study) == before


def test_equal_rows_are_split_and_one_more_moves_no_other():
    study, row = study_of(content(person=None)), export(1, visits=1)
    sizes = [list(map(len, sides_of(row.iloc[[0] * n], study))) for n in range(300, 312)]
    assert sizes[0][1] == pytest.approx(60, abs=21)
    assert {tuple(change) for change in np.diff(sizes, axis=0).tolist()} <= {(1, 0), (0, 1)}


def test_each_person_is_in_the_sums_of_one_side(no_noise):
    site, sides = site_of(rows=export(300, visits=5)), ("trained", "held_out", "all")
    trained, held_out, everyone = (ask(site, count(side=side)).values[0] for side in sides)
    assert trained + held_out == everyone == pytest.approx(300 * GRID)
    assert held_out / GRID == pytest.approx(round(held_out / GRID)) == pytest.approx(60, abs=21)


@pytest.mark.parametrize("person", ["pid", None])
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[1:],
        lambda rows: pd.concat([rows, rows[:1]]),
        lambda rows: rows.assign(sick=rows.sick.to_numpy()[::-1]),
        lambda rows: rows.assign(age=rows.age + 0.1 * (rows.pid == "p0-7")),
    ],
)
def test_a_run_does_not_go_on_with_another_export(person, change):
    study = study_of(content(person=person))
    ask(site_of(study), count())
    assert refusal(site_of(study, change(export(200))), count()).startswith("changed_export")
    assert account().used == 0.1 and not ask(site_of(study), count(2)).refusal


def test_other_ids_make_another_export_unless_nothing_was_spent():
    renamed = export(200).replace({"pid": {"p0-7": "new"}})
    ask(site_of(rows=renamed), Open())
    assert not ask(site_of(), count()).refusal
    assert refusal(site_of(rows=renamed)).startswith("changed_export")


def test_an_unfinished_run_is_not_given_up_unasked():
    ask(site := site_of(), count(share=1))
    assert "another run" in refusal(site, run=8)
    assert re.match("unfinished_run.*--new-run", refusal(site_of(), run=8))
    with pytest.warns(UserWarning, match="adds to"):
        assert ask(site_of(new_run=True), Open(), run=8).left == 1


def test_a_run_that_spent_nothing_is_no_way_back_from_an_unfinished_one():
    ask(site_of(), Open(), run=8)
    ask(site_of(), count())
    assert "--new-run" in refusal(site_of(), run=8)


def test_another_study_under_an_earlier_number_gets_none_of_its_replies():
    first, other = ask(site_of(), count()), study_of(content(held_out=0.5))
    assert "--new-run" in refusal(site_of(other), count())
    with pytest.warns(UserWarning, match="adds to"):
        assert ask(site_of(other, new_run=True), count()).values != first.values


def test_a_run_does_not_go_on_without_its_ledger_or_its_key():
    ask(site_of(), count())
    lost = refusal(site_of(ledger=Path("new.json")), has_joined=True)
    assert re.match("lost_files.*ledger has no record", lost)
    Path("lyon-key.json").unlink()
    assert re.match("lost_files.*-key.json", refusal(site_of()))
    assert not Path("lyon-key.json").exists()


def test_a_study_cannot_loosen_the_cap_by_its_delta():
    loose = study_of(content(more={"privacy": {"epsilon": 2, "delta": 0.01}}))
    assert re.match("over_cap.*over its cap", refusal(site_of(loose, max_epsilon=3)))


def test_of_two_studies_under_one_cap_the_second_is_refused_before_it_spends():
    first, second = (study_of(content(sites=["lyon"], epsilon=1) | {"name": n}) for n in "ab")
    site = site_of(first, max_epsilon=1.1)

    def meanwhile(asked):
        reply = site.handle(asked)
        if len(sent("lyon")) == 1:
            assert "--give-up" in refusal(site_of(second, max_epsilon=1.1), count())
        return reply

    assert conduct(first, {"lyon": meanwhile}).history["sites"][0]["rounds"] == 3
    assert account().used == pytest.approx(1) and 0.99 < spent() <= 1


def test_a_reservation_binds_a_trainer_until_it_is_given_up():
    ask(site := site_of(study_of(content(person=None))), count(share=0.01))
    rows = dt.TorchDataset({"x": [1.0] * 9, "y": [1.0] * 9}, y="y")
    plan = {"batch_size": 9, "max_grad_norm": 1, "steps": 1, "epsilon": 2, "ledger": "lyon.json"}

    def trainer():
        model = torch.nn.Linear(1, 1)
        return dt.PrivateTrainer(
            model, lambda out, _: out.sum(), rows, max_budget=(3.1, 1e-5), **plan
        )

    with pytest.raises(ValueError, match="max_budget"):
        trainer()
    (entry,), before = json.loads(ok("ledger", "lyon.json", "--json"))["runs"], spent()
    assert entry["reserved"] == pytest.approx(3, abs=0.01) and entry["epsilon"] == before < 0.3
    assert "reserves ε=3.00" in (shown := ok("ledger", "lyon.json"))
    assert account().export not in shown + ok("ledger", "lyon.json", "--json")
    assert entry["name"] in refused("ledger", "lyon.json", "--give-up", "trial")
    assert "reserves" not in ok("ledger", "lyon.json", "--give-up", entry["name"])
    assert spent() == before and "given up" in refusal(site, count(2))
    assert len(list(trainer().gradients())) == 1


def test_what_is_left_tells_nothing_of_the_ledgers_other_runs():
    ask(site_of(study_of(content() | {"name": "earlier"})), count(share=0.7))
    with pytest.warns(UserWarning, match="adds to"):
        assert ask(site_of(max_epsilon=9), count()).left == 0.9


def test_an_own_model_takes_its_planned_steps_and_no_more():
    study = study_of(content(model=own_model()))
    site, asked = site_of(study), request(steps())
    first = site.handle(asked)
    assert site.handle(asked) == first == site_of(study).handle(asked)
    assert (account().trained, account().held_out, account().local.steps) == (0.5, 0, 4)
    assert ask(site, steps(2, batch_size=16)).refusal == "spent"
    greedy = [ask(site, steps(n, planned=99, share=0.01)).refusal for n in range(2, 6)]
    assert greedy == [None, None, "spent", "spent"] and account().trained == 0.5


def test_an_own_models_step_has_the_noise_that_was_paid_for():
    study = study_of(
        content(model=own_model("nn.Sequential(nn.Linear(5, 900), nn.Linear(900, 1))"))
    )
    model = OwnModel(ESTIMATE, np.zeros(6301))
    asked = steps(model=model, planned=4, learning_rates=(1.0,))
    noise = ask(site_of(study), asked).values[:-1] * asked.batch_size
    assert noise.std() == pytest.approx((4 / 0.5) ** 0.5 / study.mu, rel=0.03)


@pytest.mark.parametrize("y", ["sick", "stay"])
def test_an_own_models_step_is_moved_by_the_clip_norm_at_most_and_by_no_held_out_person(
    no_noise, y
):
    study, rows = study_of(content(y, model=own_model())), export(50)
    narrowest = Scaling(study.schema).first_estimate() * 0
    asked = steps(model=OwnModel(narrowest, np.ones(6)), learning_rates=(160.0,))

    def after(rows):
        Path("lyon.json").unlink(missing_ok=True)
        Path("lyon-sent.jsonl").unlink(missing_ok=True)
        site = site_of(study, rows)
        return ask(site, asked).values, len(set(site._cohort.side("held_out").persons))

    (before, held_out), moved = after(rows), {0: [], 1: []}
    for number in range(12):
        extreme = export(4, number + 1, visits=1).assign(pid=f"new{number}", stay=[0, 1000] * 2)
        weights, now_held_out = after(pd.concat([extreme, rows]))
        moved[now_held_out - held_out].append(np.linalg.norm(weights - before))
    assert 0.1 < max(moved[0]) <= 1 + 1e-4 and max(moved[1]) < 1e-4


def test_an_own_model_draws_persons_at_the_rate_that_was_paid_for(no_noise):
    """At weights of 0, each drawn person moves the bias by a half."""
    study, rows = (
        study_of(content(model=own_model())),
        export(2500).assign(sick="yes", age=60, marker=50),
    )
    asked = steps(batch_size=16, planned=1, learning_rates=(16.0,))
    drawn = 2 * ask(site_of(study, rows), asked).values[-1]
    assert account().local.sample_rate == 0.1 and drawn == pytest.approx(200, abs=45)


@pytest.mark.parametrize("held_out", [0, 0.999999])
def test_an_own_model_does_not_give_away_that_a_side_is_empty(held_out):
    site = site_of(study_of(content(model=own_model(), held_out=held_out)), export(1))
    assert ask(site, steps()).values.std() > 0
    for side in ("trained", "held_out"):
        errors = Release(Step(1, 0.1, side), Errors(steps().model, SICK, 1))
        assert ask(site, errors).values.shape == (3,)


@pytest.mark.filterwarnings("ignore:vmap cannot run")
def test_a_model_that_raises_on_one_person_does_not_give_them_away():
    Path("picky.py").write_text(
        "import torch\n"
        "class Picky(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        assert (x[:, 0] < 1.1).all()\n"
        "        return super().forward(x)\n"
        "def make():\n"
        "    return Picky(5, 1)\n"
    )
    study = study_of(content(model={"factory": "picky.py:make"}))
    site = site_of(study, pd.concat([export(20), export(20, 1).assign(age=120)]))
    for body, size in [(steps(), 6), (Release(Step(1, 0.1), Errors(steps().model, SICK, 1)), 3)]:
        with pytest.warns(UserWarning, match="fails on some rows"):
            assert ask(site, body).values.shape == (size,)


def test_a_model_that_cannot_be_private_is_refused_before_anything_is_spent():
    model = own_model("nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1))")
    with pytest.raises(ValueError, match="batch norm"):
        site_of(study_of(content(model=model)))


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_model_that_mixes_rows_is_evaluated_on_one_at_a_time(recurrent):
    class Mixing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.seen = torch.nn.GRU(3, 3), torch.zeros(3)

        def forward(self, x):
            self.seen = self.seen + x.sum(0)
            return (self.rnn(x)[0] if recurrent else x) + self.seen

    module, x = Mixing(), torch.randn(5, 3)
    assert torch.allclose(outputs_per_row(module, [x])[1:], outputs_per_row(module, [x[1:]]))


def test_two_processes_with_different_exports_cannot_share_a_run():
    first, second = site_of(rows=export(50)), site_of(rows=export(50, 1))
    ask(first, Open()), ask(second, Open())
    assert ask(second, count()).values is not None
    assert ask(first, count(2)).refusal == "changed_export"


def test_a_reply_that_was_stored_and_not_paid_for_is_not_given_for_free(monkeypatch):
    site = site_of()
    paid = ask(site, count()).values
    with monkeypatch.context() as patch:
        patch.setattr(LedgerFile, "put", lambda *_: 1 / 0)
        assert ask(site, count(2)).refusal == "failed"
    assert ask(site_of(), count()).values != paid and account().used == pytest.approx(0.2)


def test_a_model_that_draws_does_not_tell_by_a_repeat_who_is_there():
    Path("drawing.py").write_text(
        "import torch\n"
        "class Drawing(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(torch.nn.functional.dropout(x))\n"
        "def make():\n"
        "    return Drawing(5, 1)\n"
    )
    site = site_of(study_of(content(model={"factory": "drawing.py:make"})), export(20))
    asked = Release(Step(1, 0.1), Errors(OwnModel(ESTIMATE, np.ones(6)), SICK, 1))
    assert len({ask(site, asked).values.tobytes() for _ in range(5)}) == 1
