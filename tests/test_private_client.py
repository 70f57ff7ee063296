"""PrivateClient against an unmodified declearn server, judged by what that server receives."""

import functools
import json
import multiprocessing
import os
import signal
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from declearn import messaging
from declearn.aggregator import AveragingAggregator
from declearn.dataset import InMemoryDataset
from declearn.dataset.torch import TorchDataset as DeclearnDataset
from declearn.fairness.fairgrad import FairgradControllerServer
from declearn.main import FederatedClient, FederatedServer
from declearn.model.torch import TorchModel
from declearn.optimizer import Optimizer
from declearn.secagg.masking import MaskingSecaggConfigClient, MaskingSecaggConfigServer
from declearn.secagg.utils import IdentityKeys
from declearn.training import TrainingManager
from helpers import ByRow, pack, png
from loopback import client_network, federate
from opacus.accountants import create_accountant
from scipy import stats
from torch import nn
from torch.utils.data import Subset, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.privacy.sgd import noise

pytestmark = pytest.mark.filterwarnings("ignore:The training data has a seed")
PRIVACY = {"budget": (3.0, 1e-5), "sclip_norm": 1.0}


def rows(n=100, width=4):
    return TensorDataset(torch.randn(n, width), torch.randint(2, (n,)))


def private(train=None, valid=None, **options):
    train = dt.TorchDataset(rows()) if train is None else train
    valid = valid or dt.TorchDataset(rows(9, train.get_data_specs().features_shape[0]))
    return lambda network: dt.PrivateClient(network, train, valid, verbose=False, **options)


def run(client, module=None, **config):
    config = {"training": {"batch_size": 10}, "privacy": PRIVACY} | config
    return federate(module or nn.Linear(4, 2), {"site": client}, **config)


def received(result, round_=0):
    """Return the sum of the round's steps, as one vector."""
    updates = result.replies[round_]["site"].updates
    return torch.cat([t.flatten() for t in updates.updates.coefs.values()]) / updates.weights


@pytest.mark.real_entropy
@pytest.mark.parametrize("use_csprng", [False, True])
def test_the_noise_is_sigma_times_clip_over_the_expected_batch_size(use_csprng, monkeypatch):
    keys = []
    monkeypatch.setattr(noise, "secret_key", lambda: keys.append(1) or os.urandom(32))
    blank = dt.TorchDataset(TensorDataset(torch.zeros(100, 20_000), torch.zeros(100).long()))
    privacy = PRIVACY | {"sclip_norm": 0.5, "use_csprng": use_csprng, "seed": 0}
    training = {"batch_size": 1, "n_steps": 9}  # a third of these draws are empty
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(
            run(private(blank), nn.Linear(20_000, 2, False), privacy=privacy, training=training)
        )
    one, other = map(received, results)
    sigma = results[0].clients["site"].trainmanager.get_noise_multiplier()
    assert results[0].replies[0]["site"].n_steps == 9 and bool(keys) == use_csprng
    assert one.std() / (sigma * 0.5 * 3) == pytest.approx(1, abs=0.025)
    assert stats.kstest(one / one.std(), "norm").statistic < 0.02
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.04  # neither seed fixed it


def test_one_norm_over_all_parameters_and_the_expected_size_divides(monkeypatch):
    monkeypatch.setattr(noise.Noise, "sample", lambda self, shape: torch.zeros(shape))
    alike = TensorDataset(torch.full((50, 4), 9.0), torch.zeros(50).long(), torch.full((50,), 1e4))
    module = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    drawn = len(next(dt.TorchDataset(alike, seed=1).generate_batches(10, poisson=True))[0])
    privacy, training = PRIVACY | {"sclip_norm": 0.25}, {"batch_size": 10, "n_steps": 1}
    result = run(
        private(dt.TorchDataset(alike, seed=1)), module, privacy=privacy, training=training
    )
    assert drawn != 10 and received(result).norm() == pytest.approx(0.25 * drawn / 10, rel=1e-4)


@pytest.mark.parametrize(
    ("training", "steps", "accountant"),
    [
        ({"batch_size": 30}, 3, "rdp"),
        ({"batch_size": 30, "drop_remainder": False, "n_epoch": 2}, 8, "prv"),
        ({"batch_size": 30, "n_epoch": None, "n_steps": 7}, 7, "gdp"),
    ],
)
def test_the_budget_is_spent_exactly(training, steps, accountant):
    result = run(
        private(), rounds=2, training=training, privacy=PRIVACY | {"accountant": accountant}
    )
    assert result.ok and [replies["site"].n_steps for replies in result.replies] == [steps] * 2
    manager = result.clients["site"].trainmanager
    reference = create_accountant(accountant.replace("gdp", "rdp"))
    reference.history = [(manager.get_noise_multiplier(), 0.3, 2 * steps)]
    assert manager.get_privacy_spent() == (reference.get_epsilon(1e-5), 1e-5)
    assert 2.98 < manager.get_privacy_spent()[0] <= 3


def prepared(client, module=None, batch_size=10, n_steps=5, loss=None, **privacy):
    """Return the client's manager, set up without a network."""
    client = client(client_network())
    model = TorchModel(module or nn.Linear(4, 2), loss or nn.CrossEntropyLoss())
    client.trainmanager = TrainingManager(
        model,
        Optimizer(1.0),
        AveragingAggregator(),
        client.train_data,
        client.valid_data,
        verbose=False,
    )
    batches = {"batch_size": batch_size, "poisson": True}
    settings = (
        PRIVACY | {"accountant": "rdp", "use_csprng": False, "seed": None, "rounds": 1} | privacy
    )
    client.make_private(
        messaging.PrivacyRequest(**settings, batches=batches, n_epoch=None, n_steps=n_steps)
    )
    return client.trainmanager


def request(n_steps, **batches):
    batches = {"batch_size": 10, "poisson": True} | batches
    return messaging.TrainRequest(1, None, {}, batches, None, n_steps)


def test_a_server_cannot_get_more_than_it_announced():
    manager = prepared(private())
    assert manager.get_privacy_spent() == (0, 1e-5)
    assert "differs" in manager.training_round(request(1, batch_size=50)).message
    assert "poisson" in manager.training_round(request(1, poisson=False)).message
    assert [manager.training_round(request(3)).n_steps for _ in range(2)] == [3, 2]
    assert "is spent" in manager.training_round(request(1)).message
    assert manager.get_privacy_spent()[0] <= 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"privacy": None}, "no privacy section"),
        ({"training": {"batch_size": 10, "poisson": False}}, "poisson=False"),
        ({"privacy": PRIVACY | {"budget": (5.0, 1e-5)}}, "max_budget"),
        ({"privacy": PRIVACY | {"budget": (1.0, 1e-3)}}, "max_budget"),
        ({"training": {"batch_size": 10, "n_epoch": None, "timeout": 5}}, "timeout alone"),
        ({"training": {"batch_size": 101}}, "only 100 samples"),
        ({"module": nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))}, "batch norm"),
        (
            {
                "optim": {
                    "client_opt": {"lrate": 1.0},
                    "fairness": FairgradControllerServer("accuracy_parity"),
                }
            },
            "Fairness",
        ),
    ],
)
def test_refusals_reach_both_sides(change, words):
    result = run(private(max_budget=(4, 1e-5)), **change)
    assert words in str(result.server_error) and words in str(result.errors["site"])
    assert not result.replies


def test_error_text_for_the_server_holds_no_data():
    class Failing(ByRow):
        def __getitem__(self, index):
            if index == 50:
                raise KeyError("Jane Doe")
            return self.rows[index]

    result = run(private(dt.TorchDataset(Failing(rows()))), training={"batch_size": 100})
    assert "own log" in str(result.server_error) and "Jane" not in str(result.server_error)
    assert "Jane Doe" in str(result.errors["site"])


def test_validation_on_training_rows_is_refused():
    base = rows()
    train, rest = dt.Pipe(base).split([0.8, 0.2])
    same = [
        base,
        dt.Pipe(base).map(tuple),
        TensorDataset(*base[90:]),
        Subset(base, range(50)) + rows(),
    ]
    for valid in [
        None,
        DeclearnDataset(base),
        InMemoryDataset(base.tensors[0].numpy()),
        *map(dt.TorchDataset, same),
    ]:
        with pytest.raises(ValueError, match="other records"):
            dt.PrivateClient(client_network(), dt.TorchDataset(train), valid)
    assert dt.PrivateClient(client_network(), dt.TorchDataset(train), dt.TorchDataset(rest))
    with pytest.raises(TypeError, match="declearn_torchdata.TorchDataset"):
        dt.PrivateClient(client_network(), DeclearnDataset(rows()), dt.TorchDataset(rest))


def frame_with_text_first():
    return pd.DataFrame({"id": list("abcdefghij"), "a": np.arange(10.0), "y": np.arange(10) % 2})


def load_row(index):
    return torch.ones(2) * index, 0


def opened_twice(kind, folder):
    """Return a function that opens the same ten stored rows anew."""
    if kind == "table file":
        frame_with_text_first().to_csv(folder / "t.csv", index=False)
        return lambda: dt.read_table(folder / "t.csv").map(lambda row: (row["a"], row["y"]))
    root = pack(folder, "dir", {f"a/{i}.png": png(np.zeros((2, 2), "u1")) for i in range(10)})
    arrow = pa.table({"a": np.arange(10.0)})
    if kind == "memmap":
        np.save(folder / "x.npy", np.ones((10, 2)))
        return lambda: dt.Pipe(np.load(folder / "x.npy", mmap_mode="r"))
    series, samples = torch.randn(40), list(map(load_row, range(10)))
    return {
        "images": lambda: dt.image_folder(root, classes=["a"]),
        "paths": lambda: dt.Pipe(sorted(map(str, root.glob("a/*")))).map(dt.decode_image),
        "arrow": lambda: dt.Pipe(arrow.slice(0)).map(lambda row: row["a"]),
        "cache": lambda: dt.Pipe(samples).cache(folder / "cache"),
        "windows": lambda: dt.Pipe(series).rolling(4, 4),
        "list": lambda: dt.Pipe(samples[:]),
        "range": lambda: dt.Pipe(range(10)).map(load_row),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["table file", "images", "paths", "arrow", "memmap", "cache", "windows", "list", "range"],
)
def test_shared_rows_are_found_in_data_that_was_opened_twice(kind, tmp_path):
    opened = opened_twice(kind, tmp_path)
    train = dt.TorchDataset(opened()[:7])
    with pytest.raises(ValueError, match="other records"):
        dt.PrivateClient(client_network(), train, dt.TorchDataset(opened()[6:]))
    assert dt.PrivateClient(client_network(), train, dt.TorchDataset(opened()[7:]))


def test_windows_may_share_no_reading_with_validation():
    def client(*parts):
        return dt.PrivateClient(client_network(), *map(dt.TorchDataset, parts))

    series = dt.Pipe(torch.randn(100))
    train = series[:80].rolling(4, 5, horizon=1)
    with pytest.raises(ValueError, match="before rolling"):
        client(train, series[79:].rolling(4, 5, horizon=1))
    assert client(train, series[80:].rolling(4, 5, horizon=1))


@pytest.mark.filterwarnings("error::UserWarning")
def test_batch_code_that_treats_rows_apart_is_accepted():
    def by_first_feature(samples):
        return torch.utils.data.default_collate(sorted(samples, key=lambda row: row[0][0]))

    frozen = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512)).requires_grad_(False)
    embedded = dt.Pipe(rows()).map_batches(lambda batch: (frozen(batch[0]), batch[1]))
    for data in (dt.TorchDataset(rows(), by_first_feature), dt.TorchDataset(embedded)):
        assert private(data)(client_network())


def test_shared_rows_are_judged_by_the_features():
    def client(train, valid):
        parts = (dt.TorchDataset(part, x=["a"], y="y") for part in (train, valid))
        return dt.PrivateClient(client_network(), *parts)

    frame, ids = frame_with_text_first(), np.arange(4)
    with pytest.raises(ValueError, match="other records"):
        client(frame.iloc[:7], frame.iloc[6:])
    assert client(frame.iloc[:7], frame.iloc[7:])
    assert client(*({"id": ids, "a": np.ones(4), "y": ids % 2} for _ in range(2)))
    numbers = dt.Pipe(range(4))
    parts = numbers.map(load_row), numbers.map(lambda index: load_row(index + 4))
    assert dt.PrivateClient(client_network(), *map(dt.TorchDataset, parts))


def test_inferred_classes_are_refused():
    with pytest.raises(ValueError, match="one record"):
        private(dt.TorchDataset(rows(), classes="infer"))(client_network())


def test_warnings_under_dp(recwarn):
    def warnings_for(*arguments, **options):
        recwarn.clear()
        warnings.simplefilter("always")
        private(dt.TorchDataset(*arguments, **options), dt.TorchDataset(rows()))(client_network())
        return " ".join(str(w.message) for w in recwarn if w.category is UserWarning)

    signals = [(torch.ones(n), 0) for n in range(1, 9)]
    assert not warnings_for(signals, dt.collate_with_padding)
    assert not warnings_for(signals, lambda samples: dt.Pad()(samples))
    assert "factor of 3" in warnings_for(dt.Pipe(torch.ones(30)).rolling(4, 2, horizon=1).cache())
    assert "seed" in warnings_for(rows(), seed=0)
    assert not warnings_for(signals, dt.Pad(length=8))
    assert not warnings_for(
        dt.Pipe(rows()).map_batches(lambda b: (b[0] + torch.rand_like(b[0]), b[1]))
    )


def test_plugins_and_secure_aggregation_run_after_the_noise():
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    keys = [Ed25519PrivateKey.generate() for _ in range(2)]
    trusted = [key.public_key() for key in keys]
    clients = {
        str(i): private(secagg=MaskingSecaggConfigClient(IdentityKeys(key, trusted)))
        for i, key in enumerate(keys)
    }
    module = nn.Linear(4, 2)
    before = module.weight.detach().clone()
    result = federate(
        module,
        clients,
        server=functools.partial(FederatedServer, secagg=MaskingSecaggConfigServer(64, 1e4)),
        optim={
            "client_opt": {"lrate": 1.0, "modules": [("l2-global-clipping", {"max_norm": 1e-3})]}
        },
        training={"batch_size": 10},
        privacy=PRIVACY,
    )
    assert result.ok and list(result.replies[0]) == ["aggregated"]
    assert 0 < (module.weight - before).norm() < 10 * 1e-3  # the plug-in bounded the noise too


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 1)

    def forward(self, scalars, ecg, ppg, ecg_real, ppg_real):
        means = [ecg.sum(1) / ecg_real.sum(1), ppg.sum(1) / ppg_real.sum(1)]
        return self.head(torch.column_stack([scalars, *means]))[:, 0]


@pytest.mark.parametrize("is_private", [False, True])
def test_a_ragged_dataframe_trains_with_no_collation_code(is_private):
    def site(n):
        rng = np.random.default_rng(n)
        frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
        frame["ecg"] = [rng.normal(a, 1, rng.choice([153, 256])) for a in rng.normal(size=n)]
        frame["ppg"] = [rng.normal(size=len(ecg)) for ecg in frame.ecg]
        frame["target"] = frame.a + frame.ecg.map(np.mean)
        pad = dt.Pad(mask=["ecg", "ppg"], length=256 if is_private else None)
        return dt.TorchDataset(frame, pad, x=[["a", "b", "c"], "ecg", "ppg"], y="target")

    kind = dt.PrivateClient if is_private else FederatedClient
    result = run(
        lambda network: kind(network, site(600), site(99), verbose=False),
        Signals(),
        loss=nn.MSELoss(),
        rounds=3,
        optim={"client_opt": {"lrate": 0.2}},
        training={"batch_size": 60},
        privacy=PRIVACY if is_private else None,
    )
    assert result.ok and result.server._losses[-1] < 0.3  # guessing the mean gives 2


def test_a_second_run_counts_the_first(tmp_path):
    def client():
        return private(ledger=tmp_path / "ledger.json", max_budget=(4, 1e-5))

    first, second, third = (run(client()) for _ in range(3))
    assert first.ok and second.ok and "ledger" in str(third.server_error)
    assert 3.5 < second.clients["site"].trainmanager.get_privacy_spent()[0] <= 4


def test_a_ledger_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    prepared(private(ledger="~/ledger.json")).training_round(request(1))
    assert (tmp_path / "ledger.json").is_file()


def test_one_client_object_remembers_without_a_ledger():
    client = private(max_budget=(3, 1e-5))(client_network())
    prepared(lambda _: client).training_round(request(5))
    with pytest.raises(ValueError, match="spent already"):
        prepared(lambda _: client)


def test_spending_is_on_disk_before_an_update_is_sent(tmp_path):
    make = private(ledger=tmp_path / "ledger.json", max_budget=(3, 1e-5))

    def killed_while_sending(network):
        client = make(network)
        send = client.netwk.send_message

        async def send_or_die(message):
            if isinstance(message, messaging.TrainReply):
                os.kill(os.getpid(), signal.SIGKILL)
            await send(message)

        client.netwk.send_message = send_or_die
        return client

    process = multiprocessing.get_context("fork").Process(target=run, args=[killed_while_sending])
    process.start()
    process.join(60)
    (entry,) = json.loads((tmp_path / "ledger.json").read_text())["runs"].values()
    assert process.exitcode == -signal.SIGKILL and (entry["steps"], entry["sample_rate"]) == (
        10,
        0.1,
    )
    assert "max_budget" in str(run(make).errors["site"])


def test_clients_that_share_a_ledger_cannot_pass_it_together(tmp_path):
    one, other = (prepared(private(ledger=tmp_path / "l", max_budget=(3, 1e-5))) for _ in range(2))
    assert one.training_round(request(5)).n_steps == 5
    assert "max_budget" in other.training_round(request(5)).message


@pytest.mark.real_entropy
def test_a_restart_never_replays_seeded_draws(tmp_path):
    source, reads = ByRow(rows()), []
    for _ in range(2):
        manager = prepared(private(dt.TorchDataset(source, seed=0), ledger=tmp_path / "l"))
        manager.train_data.get_data_specs()
        source.read.clear()
        manager.training_round(request(5))
        reads.append(list(source.read))
    assert reads[0] != reads[1]


@pytest.mark.parametrize(
    "content", ["", "{}", '{"format": "declearn-torchdata/ledger", "version": 1}']
)
def test_a_damaged_ledger_is_refused(tmp_path, content):
    (tmp_path / "l").write_text(content)
    with pytest.raises(ValueError, match="ledger|JSON"):
        private(ledger=tmp_path / "l")(client_network())


class Dot(nn.Module):
    def forward(self, output, y):
        return -output[:, 0] * y


@pytest.mark.parametrize("noise_left", [1, 0.1])
def test_an_audit_with_planted_records(noise_left, monkeypatch):
    """Each planted record has a weight of its own, so one run holds many independent trials."""
    trials, rng = 1500, np.random.default_rng(0)

    def sample(self, shape):
        self._rng = rng
        return original(self, shape) * noise_left

    original = noise.Noise.sample
    monkeypatch.setattr(noise.Noise, "sample", sample)
    planted = torch.arange(2 * trials) % 2 == 0
    # The large weight would escape a step that weighted after clipping.
    records = TensorDataset(
        torch.arange(2 * trials), planted.float(), torch.full((2 * trials,), 50.0)
    )
    valid = dt.TorchDataset(TensorDataset(*(t[:2].clone() for t in records.tensors)))
    result = run(
        private(dt.TorchDataset(records, seed=0), valid),
        nn.Embedding(2 * trials, 1),
        loss=Dot(),
        training={"batch_size": trials, "n_epoch": 4},
        privacy={"budget": (2.0, 1e-5), "sclip_norm": 1.0},
    )
    reported, delta = result.clients["site"].trainmanager.get_privacy_spent()
    guessed = -received(result) * trials > 2  # half of what 8 draws at rate 0.5 add
    hits, false_alarms = int(guessed[planted].sum()), int(guessed[~planted].sum())
    least_hit_rate = stats.beta.ppf(0.025, hits, trials - hits + 1)
    most_false_rate = stats.beta.ppf(0.975, false_alarms + 1, trials - false_alarms)
    lower_bound = np.log((least_hit_rate - delta) / most_false_rate)
    assert 0 < lower_bound < reported if noise_left == 1 else lower_bound > reported
