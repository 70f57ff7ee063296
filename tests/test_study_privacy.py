"""What leaves a site, whatever its server sends and whatever one person's rows hold."""

import contextlib
import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from declearn import messaging
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from opacus.accountants import PRVAccountant
from sklearn.metrics import roc_auc_score
from studies import Parties, content, export, sent, wait_until, write_study
from websockets.exceptions import ConnectionClosed
from websockets.headers import build_authorization_basic
from websockets.sync.client import connect
from websockets.sync.server import serve

import declearn_torchdata as dt
from declearn_torchdata.privacy import statistics
from declearn_torchdata.privacy.core.ledger import entries_of
from declearn_torchdata.privacy.sgd.noise import Noise
from declearn_torchdata.privacy.statistics import NoisySum
from declearn_torchdata.study import figures
from declearn_torchdata.study.allowance import Plan
from declearn_torchdata.study.cohort import Cohort
from declearn_torchdata.study.export import Export, read_export
from declearn_torchdata.study.file import Study
from declearn_torchdata.study.membership import Membership
from declearn_torchdata.study.messages import Message
from declearn_torchdata.study.outputs import outputs_apart
from declearn_torchdata.study.party import Party
from declearn_torchdata.study.site import Site

STUDY = Study.of(content())
SETUP = Message.of("setup", run=7, sizes=[200, 200, 200], had=0)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request(kind, **more):
    party = Party(STUDY)
    numbers = {"estimate": party.scaling.first_estimate(), "weights": party.weights()}
    return Message.of(kind, **numbers | more)


def converse(requests, rows=None, study=STUDY, **options):
    """Have a server of our own send these. Return what the site sent, and how it ended."""
    received, ended = [], threading.Event()

    def handle(connection):
        with contextlib.suppress(ConnectionClosed):
            received.append(Message.parse(connection.recv()))
            for one in requests:
                connection.send(one.text if isinstance(one, Message) else one)
                received.append(Message.parse(connection.recv()))
            connection.close(4000, "Enough.")
        ended.set()

    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        own = Membership(
            study=study, name="lyon", server=address, ledger=Path("lyon.json"), **options
        )
        with pytest.raises((RuntimeError, ValueError)) as ending:
            Site(own, Export(export(200) if rows is None else rows), lambda _: None).run()
    assert ended.wait(30)
    return received, ending.value


class Trap:
    def __reduce__(self):
        return open, ("opened", "w")


PICKLES = [
    pickle.dumps(Trap()),
    messaging.GenericMessage("init", {"model": pickle.dumps(Trap()).hex()}).serialize(),
]


@pytest.mark.parametrize("payload", PICKLES)
def test_a_site_refuses_a_pickle_unopened(payload):
    for before in ([], [SETUP]):
        assert "refused unopened" in str(converse([*before, payload])[1])
    assert not Path("opened").exists() and dt.Ledger("lyon.json").spent()[0] == 0


def test_the_server_refuses_a_pickle_unopened():
    write_study()
    parties = Parties()
    try:
        server = parties.serve()
        wait_until(lambda: "Serving" in server.output)
        identity = {"Authorization": build_authorization_basic("lyon", "")}
        with connect(f"ws://127.0.0.1:{parties.port}", additional_headers=identity) as connection:
            connection.send(PICKLES[0])
            assert "refused unopened" in connection.recv()
    finally:
        parties.stop()
    assert not Path("opened").exists()


@pytest.mark.parametrize(
    "weights", ["gASV", [1.0], None, [[0.0]] * 6, ["1"] * 6, [float("nan")] * 6, [10**400] * 6]
)
def test_a_site_takes_only_the_numbers_that_it_expects(weights):
    received, ending = converse([SETUP, request("training", round=1, weights=weights)])
    assert "finite number" in str(ending) and received[-1].kind == "refusal"
    assert dt.Ledger("lyon.json").spent()[0] == 0


def test_a_greedy_server_gets_one_budget_and_all_of_it_is_logged():
    stages, size = Party(STUDY).scaling.stages, len(Party(STUDY).weights())
    asked = [SETUP]
    for kind, more in [
        ("statistics", {"stage": 0}),
        ("training", {"round": 1}),
        ("curve", {"cap": 1}),
        ("histogram", {"bins": 2, "edges": [0]}),
        ("score", {"cap": 1}),
    ]:
        asked += [
            request(kind, **more, weights=np.full(size, turn / 9)) for turn in range(stages + 4)
        ]
    received, _ = converse(asked)
    kinds = [message.kind for message in received]
    counts = [
        kinds.count(kind) for kind in ("statistics", "training", "curve", "histogram", "score")
    ]
    assert counts == [stages, 3, 3, 1, 1]
    assert sent("lyon") == [{"kind": message.kind} | message.content for message in received]
    assert {key for message in received for key in message.content} == {
        *("protocol", "study", "persons", "epsilon", "sums", "weights")
    }
    accountant = PRVAccountant()
    accountant.history = [tuple(e.history) for e in entries_of(dt.Ledger("lyon.json")).values()]
    with np.errstate(divide="ignore"):
        assert 2.97 < accountant.get_epsilon(1e-5) < 3.02  # Opacus adds 0.01


def without_noise(monkeypatch, asked, rows, folder):
    Path(folder).mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(Membership, "split_key", lambda *_: b"key")
        patch.setattr(Noise, "sample", lambda _, shape: torch.zeros(shape, dtype=torch.float64))
        replies = converse([SETUP, *asked], rows)[0][2:]
    return [np.array(m.content.get("sums", m.content.get("weights"))) for m in replies]


def test_one_person_moves_each_release_by_at_most_one(monkeypatch):
    weights = np.linspace(-1, 1, len(Party(STUDY).weights()))
    asked = [request("statistics", stage=stage) for stage in range(Party(STUDY).scaling.stages)]
    asked += [request(kind, weights=weights, cap=1) for kind in ("curve", "score")]
    asked += [request("histogram", weights=weights, bins=3, edges=[-1, 1])]
    rows, moved = export(100, visits=1), []
    before = without_noise(monkeypatch, asked, rows, "before")
    for number in range(8):
        extreme = export(300, 5).assign(pid=f"new{number}", age=1e9, marker=100.0)
        after = without_noise(monkeypatch, asked, pd.concat([extreme, rows]), str(number))
        moved.append([np.linalg.norm(a - b) for a, b in zip(after, before, strict=True)])
    assert (np.max(moved, axis=0) <= 1).all() and (np.max(moved, axis=0) > 0.1).all()


def test_a_release_has_the_noise_that_the_ledger_records(monkeypatch):
    asked = [request("histogram", bins=100, edges=np.linspace(-1, 1, 99))]
    monkeypatch.setattr(Membership, "split_key", lambda *_: b"key")
    (exact,) = without_noise(monkeypatch, asked, export(100, visits=1), "exact")
    noisy = converse([SETUP, *asked], export(100, visits=1))[0][-1].content["sums"]
    (entry,) = (e for e in entries_of(dt.Ledger("lyon.json")).values() if e.steps)
    assert np.std(noisy - exact) == pytest.approx(entry.noise_multiplier, rel=0.15)


@given(arrays(np.float64, st.tuples(st.integers(1, 9), st.integers(1, 9))))
def test_any_rows_of_one_person_sum_to_a_norm_of_at_most_one(rows):
    total = statistics.bounded_sum(rows, len(rows))
    assert sum(int(value) ** 2 for value in total) <= statistics._GRID**2


def test_the_split_follows_from_each_id_and_a_secret_that_the_site_keeps():
    rows = export(400, visits=1).assign(pid=[f"-{i}.10" for i in range(400)])

    def held_out(rows, ledger="a.json", run="1"):
        rows.to_csv("rows.csv", index=False)
        own = Membership(study=STUDY, name="lyon", server="ws://localhost", ledger=Path(ledger))
        cohort = Cohort(STUDY, Export(read_export("rows.csv")), STUDY.schema)
        cohort.hold_out(own.split_key(run))
        return set(
            rows.pid[(next(cohort.for_training().generate_batches(len(rows)))[2] == 0).numpy()]
        )

    before = held_out(rows)
    assert len(before) == pytest.approx(80, abs=24)
    assert held_out(pd.concat([rows[:1].assign(pid="X9"), rows[::-1]])) - {"X9"} == before
    assert held_out(rows, "b.json") != before != held_out(rows, run="2")


def test_a_model_that_raises_on_one_person_does_not_give_them_away():
    Path("picky.py").write_text(
        "import torch\n"
        "class Picky(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        assert (x[:, 0] < 0.9).all()\n"
        "        return super().forward(x)\n"
        "def make():\n"
        "    return Picky(5, 1)\n"
    )
    study = Study.of(content(model={"factory": "picky.py:make"}))
    rows = pd.concat([export(20), export(20, 1).assign(age=120)])
    asked = [SETUP, request("training", round=1), request("curve", cap=1), request("score", cap=1)]
    with pytest.warns(UserWarning, match="fails on some rows"):
        received, _ = converse(asked, rows, study)
    assert [message.kind for message in received[2:]] == ["training", "curve", "score"]


def test_a_model_that_cannot_be_private_is_refused_before_anything_is_spent():
    Path("normed.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1))\n"
    )
    with pytest.raises(ValueError, match="batch norm"):
        Party(Study.of(content(model={"factory": "normed.py:make"})))


def test_an_unfinished_run_is_not_given_up_or_changed_unasked():
    converse([SETUP, request("statistics", stage=0)])
    again, other = (
        Message("setup", SETUP.content | change) for change in ({"had": 200}, {"run": 8})
    )
    assert "now has 199" in str(converse([again], export(199))[1])
    assert "--new-run" in str(converse([other])[1])
    with pytest.warns(UserWarning, match="adds to"):
        assert converse([other], new_run=True)[0][-1].kind == "ready"


def setup(run):
    return Message("setup", SETUP.content | {"run": run})


def test_a_run_is_unfinished_until_its_model_is_saved():
    converse([SETUP, request("score", cap=1)])
    assert "--new-run" in str(converse([setup(8)])[1])


def test_a_run_that_spent_nothing_is_no_way_back_from_an_unfinished_one():
    converse([setup(8)])
    converse([SETUP, request("statistics", stage=0)])
    assert "--new-run" in str(converse([setup(8)])[1])


def test_another_study_under_an_earlier_number_gets_none_of_its_replies():
    asked = [SETUP, request("statistics", stage=0)]
    first = converse(asked)[0][-1]
    assert converse(asked)[0][-1].content == first.content
    other = Study.of(content(y="sick", held_out=0.5))
    assert "--new-run" in str(converse(asked, study=other)[1])
    with pytest.warns(UserWarning, match="adds to"):
        assert converse(asked, study=other, new_run=True)[0][-1].content != first.content


def test_a_run_does_not_go_on_with_another_split():
    converse([SETUP, request("training", round=1)])
    Path("lyon-key.json").unlink()
    assert "-key.json" in str(converse([SETUP])[1]) and not Path("lyon-key.json").exists()


def test_a_study_cannot_loosen_the_cap_by_its_delta():
    loose = Study.of(content() | {"privacy": {"epsilon": 2, "delta": 0.01}})
    assert "over its cap" in str(converse([SETUP], study=loose, max_epsilon=3)[1])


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
    assert torch.allclose(outputs_apart(module, [x])[1:], outputs_apart(module, [x[1:]]))


@pytest.mark.parametrize("persons", [30, 10**6])
def test_the_plan_spends_the_budget_at_any_size(persons):
    accountant = PRVAccountant()
    accountant.history = list(map(tuple, Plan.of(STUDY, [persons, 500]).phases(persons).values()))
    with np.errstate(divide="ignore"):
        assert 2.97 < accountant.get_epsilon(1e-5) < 3.02


def test_intervals_cover_the_truth():
    rng, hits = np.random.default_rng(0), []

    def population(count):
        y = rng.random(count) < 0.3
        return y, rng.normal(1.5 * y - 1), rng.exponential(0.15, count).clip(0, 1)

    def noisy(counts):
        return NoisySum(np.array(counts) + rng.normal(0, 8, len(counts)), 8, 0)

    y, score, error = population(400_000)
    truth = [
        ((score > 0) == y).mean(),
        roc_auc_score(y, score),
        error.mean(),
        (error**2).mean() ** 0.5,
    ]
    for _ in range(200):
        y, score, error = population(1500)
        right, cells = ((score > 0) == y).sum(), np.digitize(score, np.linspace(-2, 1, 11)) + 12 * y
        found = [
            figures.accuracy(noisy([right, 1500 - right])),
            figures.auc(noisy(np.bincount(cells, minlength=24))),
            *figures.errors(
                noisy([part.sum() for part in (error**2, error - error**2, 1 - error)]), 1
            ),
        ]
        hits.append([f.low <= t <= f.high for f, t in zip(found, truth, strict=True)])
    assert (np.mean(hits, axis=0) >= 0.92).all()
    assert figures.accuracy(noisy([20, 5])) is figures.auc(noisy([5] * 8)) is None
