"""What a run reports, keeps and checks beforehand, with a real server in this process."""

import asyncio
import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from declearn.fairness.core import FairnessInMemoryDataset
from declearn.main import FederatedClient, FederatedServer
from declearn.messaging import MetadataReply
from declearn.secagg.masking import MaskingSecaggConfigClient, MaskingSecaggConfigServer
from declearn.secagg.utils import IdentityKeys
from loopback import federate
from sklearn.metrics import roc_auc_score
from test_private_client import PRIVACY, private
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.integrations.declearn.client import Client
from declearn_torchdata.integrations.declearn.metrics import HeldOutMetrics
from declearn_torchdata.integrations.declearn.protocol import ANNOUNCEMENT
from declearn_torchdata.privacy.sgd.losses import ClassError

TRAINING = {"batch_size": 10}


def inspecting(**options):
    return functools.partial(dt.InspectingServer, verbose=False, **options)


def site(*columns, kind=Client, **options):
    data = dt.TorchDataset(TensorDataset(*columns))
    return lambda network: kind(network, data, data, verbose=False, **options)


def two_sites(*columns, **options):
    parts = {"a": slice(21), "b": slice(21, None)}
    return {name: site(*(c[at] for c in columns), **options) for name, at in parts.items()}


def labelled(rows=60):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] + x.flip(0)[:, 1] > 0).long()


def run(module, sites, *, server=None, lrate=0.1, **config):
    config = {"training": dict(TRAINING), "evaluate": dict(TRAINING)} | config
    optim = config.pop("optim", {"client_opt": {"lrate": lrate}})
    return federate(module, sites, server=server or inspecting(), optim=optim, **config)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_figures_of_two_classes_are_those_of_the_pooled_rows(outputs):
    (x, y), module = labelled(), nn.Linear(4, outputs)
    loss, target = [(nn.BCEWithLogitsLoss, y[:, None].float()), (nn.CrossEntropyLoss, y)][
        outputs - 1
    ]
    (entry,) = run(module, two_sites(x, target), loss=loss()).server.history
    output = module(x).detach()
    score = output[:, 0] if outputs == 1 else output[:, 1] - output[:, 0]
    assert entry["loss"] == pytest.approx(loss()(output, target).item())
    assert entry["accuracy"] == pytest.approx(((score > 0) == y).float().mean().item())
    assert entry["auc"] == pytest.approx(roc_auc_score(y, score), abs=0.003)
    assert entry["clients"] == entry["evaluated_by"] == ["a", "b"] and entry["mae"] is None


def test_the_loss_heeds_class_weights_and_ignored_labels():
    (x, y), module = labelled(), nn.Linear(4, 2)
    y[::7], weight = -100, torch.tensor([1.0, 5.0])
    (entry,) = run(module, two_sites(x, y), loss=nn.CrossEntropyLoss(weight)).server.history
    assert entry["loss"] == pytest.approx(F.cross_entropy(module(x), y, weight).item())
    assert entry["accuracy"] == pytest.approx((module(x).argmax(1) == y).sum().item() / 51)


@pytest.mark.parametrize("options", [{}, {"kind": FederatedClient}, {"share_metrics": False}])
def test_the_loss_of_several_outputs_is_their_mean(options):
    x, module = labelled()[0], nn.Linear(4, 3)
    sites = {"a": site(x[:20], x[:20, :3], **options), "b": site(x[20:], x[20:, :3])}
    (entry,) = run(module, sites, loss=nn.MSELoss()).server.history
    assert entry["loss"] == pytest.approx(F.mse_loss(module(x), x[:, :3]).item(), rel=1e-5)


def test_weighted_rows_with_several_outputs_and_a_last_batch_of_one():
    x, module, w = labelled()[0], nn.Linear(4, 3), torch.rand(60)
    (entry,) = run(module, two_sites(x, x[:, :3], w), loss=nn.MSELoss()).server.history
    expected = (module(x) - x[:, :3]).square().mean(1) @ w / w.sum()
    assert entry["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_error_of_a_quantity_is_in_its_own_unit():
    schema = dt.Schema({"x": {"age": {"range": [0, 100]}}, "y": {"stay": {"range": [0, 400]}}})
    table = {"age": np.arange(50.0), "stay": np.arange(50.0) * 8}
    data, module = (
        dt.TorchDataset(table, schema=schema),
        nn.Sequential(nn.Linear(1, 1), nn.Flatten(0)),
    )
    (entry,) = dt.simulate(module, nn.MSELoss(), [(data, data)], rounds=1, verbose=False)
    days = module(torch.arange(50.0)[:, None] / 50 - 1).detach().numpy().ravel() * 200 + 200
    assert entry["mae"] == pytest.approx(np.abs(days - table["stay"]).mean(), rel=1e-4)
    assert entry["rmse"] == pytest.approx(200 * math.sqrt(entry["loss"]), rel=1e-4)


def test_stock_clients_give_the_figures_of_the_servers_metrics():
    (x, y), module = labelled(), nn.Linear(4, 2)
    server = inspecting(metrics=[("multi-classif", {"labels": [0, 1]})])
    (entry,) = run(module, two_sites(x, y, kind=FederatedClient), server=server).server.history
    assert entry["accuracy"] == pytest.approx((module(x).argmax(1) == y).float().mean().item())


@pytest.mark.parametrize(("weighting", "share"), [("steps", 0.5), ("size", 21 / 60)])
def test_averaging_by_size(weighting, share):
    module = nn.Linear(4, 2)
    before = module.weight.detach().clone()
    server, training = inspecting(weighting=weighting), TRAINING | {"n_steps": 1}
    result = run(module, two_sites(*labelled()), server=server, training=training)
    a, b = (reply.updates.updates.coefs["module.weight"] for reply in result.replies[0].values())
    assert torch.allclose(before - module.weight, share * a + (1 - share) * b, atol=1e-6)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_history_says_whose_weights_each_party_gets(checkpoint, tmp_path):
    (x, y), module = labelled(), nn.Linear(4, 2)
    train, contrary = (dt.TorchDataset(TensorDataset(x, labels)) for labels in (y, 1 - y))
    sites = {"a": lambda network: Client(network, train, contrary, verbose=False)}
    server = inspecting(checkpoint=str(tmp_path) if checkpoint else None)
    result = run(module, sites, server=server, rounds=3)
    theirs = result.clients["a"].trainmanager.model._raw_model
    for key, holder, number in [("sent", theirs, 1), ("kept", module, 1 if checkpoint else 3)]:
        (entry,) = (entry for entry in result.server.history if entry[key])
        assert entry["round"] == number
        assert entry["loss"] == pytest.approx(F.cross_entropy(holder(x), 1 - y).item())


def test_a_late_reply_is_never_counted_in_another_round():
    late = asyncio.Event()

    class Slow(Client):
        async def training_round(self, message):
            if message.round_i == 1:
                await late.wait()
            self.trainmanager.aggrg.steps_weighted = False
            message.n_steps = message.round_i  # which marks the reply with its round
            await super().training_round(message)

    class Prompt(Client):
        async def training_round(self, message):
            if message.round_i == 2:
                late.set()
                await asyncio.sleep(0.5)
            await super().training_round(message)

    sites = {"a": site(*labelled(), kind=Prompt), "b": site(*labelled(), kind=Slow)}
    result = run(nn.Linear(4, 2), sites, server=inspecting(patience=3, min_clients=1), rounds=3)
    assert result.ok and "b" not in result.replies[0]
    assert [replies["b"].n_steps for replies in result.replies[1:]] == [2, 3]


@pytest.mark.parametrize("leaves", [False, True])
def test_secure_aggregation_needs_every_client(leaves):
    class Leaving(Client):
        async def training_round(self, message):
            if leaves:
                raise ValueError("gone")
            await super().training_round(message)

    (x, y), keys = labelled(), [Ed25519PrivateKey.generate() for _ in range(2)]
    trusted, module = [key.public_key() for key in keys], nn.Linear(4, 2)
    sites = {
        name: site(x, y, kind=kind, secagg=MaskingSecaggConfigClient(IdentityKeys(key, trusted)))
        for name, kind, key in zip("ab", (Client, Leaving), keys, strict=True)
    }
    server = inspecting(secagg=MaskingSecaggConfigServer(64, 1e4), min_clients=1)
    with pytest.warns(UserWarning, match="min_clients has no effect"):
        result = run(module, sites, server=server)
    if leaves:
        assert "'b' left" in str(result.server_error) and not result.replies
    else:
        accuracy = (module(x).argmax(1) == y).float().mean().item()
        assert result.server.history[0]["accuracy"] == pytest.approx(accuracy, abs=1e-4)


def encrypted(columns, clipval, bitsize=32, **options):
    keys = [Ed25519PrivateKey.generate() for _ in range(2)]
    trusted = [key.public_key() for key in keys]
    sites = {
        name: site(
            *columns, secagg=MaskingSecaggConfigClient(IdentityKeys(key, trusted)), **options
        )
        for name, key in zip("ab", keys, strict=True)
    }
    return sites, inspecting(
        secagg=MaskingSecaggConfigServer(bitsize, clipval), metrics=["mae"] * bool(options)
    )


@pytest.mark.filterwarnings("ignore:Disabling metrics")
@pytest.mark.parametrize(("bits", "options"), [(32, {}), (64, {}), (32, {"share_metrics": False})])
def test_a_figure_that_encryption_would_falsify_is_left_out(bits, options):
    x, y, module = labelled()[0], torch.full((60, 1), 200.0), nn.Linear(4, 1)
    sites, server = encrypted((x, y), 1e5, bits, **options)
    (entry,) = run(module, sites, server=server, loss=nn.L1Loss()).server.history
    error = F.l1_loss(module(x), y).item()
    assert entry["loss"] == pytest.approx(error, rel=1e-3)
    assert entry["mae"] == (None if options else pytest.approx(error, rel=1e-3))
    assert entry["rmse"] is entry["accuracy"] is entry["auc"] is None


@pytest.mark.parametrize(("label", "is_known"), [(1e4, True), (1e6, False)])
def test_a_loss_whose_sum_is_clipped_is_not_understated(label, is_known):
    x, y, module = labelled()[0], torch.full((60, 1), label), nn.Linear(4, 1)
    sites, server = encrypted((x, y), 1e5, 64, kind=Client)
    (entry,) = run(module, sites, server=server, loss=nn.L1Loss()).server.history
    expected = F.l1_loss(module(x), y).item() if is_known else math.nan
    assert entry["loss"] == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert entry["mae"] is entry["rmse"] is None


class OfVersionOne(Client):
    async def _send_specs(self, fields):
        answer = {field: getattr(self._specs(), field) for field in fields}
        await self.netwk.send_message(MetadataReply(answer | {ANNOUNCEMENT: 1}))


@pytest.mark.parametrize(("kind", "values"), [(Client, 965), (OfVersionOne, 8197)])
def test_few_values_are_encrypted_unless_a_client_is_older(kind, values):
    (x, y), module = labelled(), nn.Linear(4, 2)
    sites, server = encrypted((x, y), 1e8, 64)
    current = sites["b"]
    sites["b"] = lambda network: site(x, y, kind=kind, secagg=current(network).secagg)(network)
    result = run(module, sites, server=server)
    for client in result.clients.values():
        assert len(client.trainmanager.metrics.get_states()[HeldOutMetrics.name].num_sum) == values
    auc = roc_auc_score(y, module(x).detach().diff()[:, 0])
    assert result.server.history[0]["auc"] == pytest.approx(auc, abs=0.005)


class Brier(nn.Module):
    def forward(self, output, y):
        return (output.reshape(len(y), -1)[:, -1] - y).square()


def declared(x, y, classes):
    data = dt.TorchDataset({"x": x, "y": y}, x="x", y="y", classes=classes)
    return lambda network: Client(network, data, data, verbose=False)


@pytest.mark.parametrize("classes", [[0, 1], ["well", "sick"]])
@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid()])
def test_a_loss_of_ones_own_on_declared_classes_gives_accuracy_and_auc(end, classes):
    (x, y), module = labelled(), nn.Sequential(nn.Linear(4, 1), end, nn.Flatten(0))
    sites = {"a": declared(x, [classes[code] for code in y], classes)}
    (entry,) = run(module, sites, loss=Brier()).server.history
    logit = module[0](x).detach()[:, 0]
    assert entry["accuracy"] == pytest.approx(((logit > 0) == y).float().mean().item())
    assert entry["auc"] == pytest.approx(roc_auc_score(y, logit), abs=0.003)
    assert entry["mae"] is entry["rmse"] is None


@pytest.mark.parametrize("classes", [[1, 2], [0, 1, 2]])
def test_one_output_for_other_classes_is_not_guessed_at(classes):
    x, y = labelled()
    (entry,) = run(nn.Linear(4, 1), {"a": declared(x, y + 1, classes)}, loss=Brier()).server.history
    assert entry["accuracy"] is entry["auc"] is entry["mae"] is None


def test_no_figure_comes_from_only_some_of_the_sites():
    sites = {"a": declared(*labelled(), [0, 1]), "b": site(*labelled())}
    (entry,) = run(nn.Linear(4, 1), sites, loss=Brier()).server.history
    assert entry["accuracy"] is entry["auc"] is entry["mae"] is None


def test_a_client_with_no_ledger_cannot_repeat_even_the_first_round(tmp_path):
    class Crashing(dt.InspectingServer):
        def _to_average(self, replies):
            raise KeyError

    for kind in (Crashing, dt.InspectingServer):
        server = functools.partial(kind, checkpoint=str(tmp_path))
        result = run(nn.Linear(4, 2), {"a": private()}, server=server, privacy=PRIVACY)
    assert "no record of what it spent" in str(result.errors["a"]) and not result.replies


def test_a_fairness_round_runs_through_our_server():
    frame = pd.DataFrame(labelled(200)[0].numpy(), columns=list("abcd"))
    frame = frame.assign(y=(frame.a > 0).astype(int), sex=(frame.b > 0).astype(int))
    data = FairnessInMemoryDataset(frame, s_attr=["sex"], target="y", f_cols=list("abcd"))
    sites = dict.fromkeys("ab", lambda network: FederatedClient(network, data, verbose=False))
    optim = {
        "client_opt": {"lrate": 0.1},
        "fairness": {"algorithm": "fairgrad", "f_type": "accuracy_parity"},
    }
    module = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))
    result = run(module, sites, rounds=2, optim=optim, loss=ClassError())
    assert result.ok and result.server.history[-1]["clients"] == ["a", "b"]


def test_a_sampled_client_may_leave_while_enough_others_are_there():
    class Leaving(Client):
        async def training_round(self, message):
            raise ValueError("gone")

    sites = {name: site(*labelled(), kind=Leaving if name == "a" else Client) for name in "abc"}
    sampler = {"strategy": "uniform", "n_samples": 2, "seed": 0}
    result = run(
        nn.Linear(4, 2), sites, server=inspecting(min_clients=2, client_sampler=sampler), rounds=8
    )
    assert result.server_error is None and str(result.errors["a"]) == "gone"


def test_a_fault_in_the_server_is_not_blamed_on_a_client():
    class Faulty(dt.InspectingServer):
        async def evaluation_round(self, *_):
            raise KeyError("mine")

    result = run(nn.Linear(4, 2), two_sites(*labelled()), server=Faulty)
    assert isinstance(result.server_error, KeyError)
    assert all("The server failed: KeyError('mine')" in str(e) for e in result.errors.values())


def test_weights_that_turn_to_nan_end_the_run_and_a_lower_rate_goes_on(tmp_path):
    x, module = labelled()[0] * 30, nn.Linear(4, 1)
    settings = {"server": inspecting(checkpoint=str(tmp_path)), "loss": nn.MSELoss(), "rounds": 30}
    with pytest.warns(UserWarning, match="Lower the learning rate from 0.1"):
        history = run(module, two_sites(x, x[:, :1]), **settings).server.history
    assert module.weight.isfinite().all() and math.isnan(history[-1]["loss"])
    assert 1 < len(history) < 30 and not history[-1]["kept"]
    again = run(module, two_sites(x, x[:, :1]), lrate=1e-4, **settings).server.history
    assert len(again) == 30 and again[0]["loss"] == history[0]["loss"]


@pytest.mark.parametrize("modules", [["adam"], ["scaffold-server"]])
def test_a_finished_run_is_extended_or_set_aside(modules, tmp_path):
    def again(module, rounds):
        client = {"lrate": 0.1, "modules": ["scaffold-client"] * (modules != ["adam"])}
        optim = {"client_opt": client, "server_opt": {"lrate": 0.1, "modules": modules}}
        server = inspecting(checkpoint=str(tmp_path))
        result = run(module, two_sites(*labelled()), server=server, rounds=rounds, optim=optim)
        assert result.ok and len(getattr(result.server.optim.modules[0], "clients", [])) <= 2
        return len(result.replies)

    assert [again(nn.Linear(4, 2), rounds) for rounds in (2, 3)] == [2, 1]
    with pytest.warns(UserWarning, match="is finished"):
        assert again(nn.Linear(4, 2), 3) == 0
    assert again(nn.Linear(4, 5), 2) == 2 and len(list(tmp_path.glob("progress*.npz"))) == 2


def test_a_checkpoint_that_cannot_be_used_is_refused_first(tmp_path):
    def blocked(*arguments):
        server = dt.InspectingServer(*arguments, checkpoint=str(tmp_path / "run"))
        (tmp_path / "run").rmdir()
        (tmp_path / "run").touch()
        return server

    (tmp_path / "progress.npz").write_bytes(b"PK\3\4 cut short")
    for server, words in [(inspecting(checkpoint=str(tmp_path)), "damaged"), (blocked, "written")]:
        assert words in str(run(nn.Linear(4, 2), {}, server=server).server_error)


def test_a_model_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("declearn_torchdata.integrations.declearn.journal.LARGEST_MODEL_BYTES", 39)
    result = run(nn.Linear(4, 2), two_sites(*labelled()))
    assert all("Freeze some layers" in str(e) for e in [result.server_error, result.errors["a"]])


@pytest.mark.parametrize("server", [FederatedServer, inspecting()])
@pytest.mark.parametrize(
    ("role", "spoil", "words"),
    [
        ("train", lambda x, y: (x, y[:, None]), "without the axis of classes"),
        ("train", lambda x, y: (x, y.index_fill(0, torch.tensor(57), 2)), "sample 57 has a label"),
        ("valid", lambda x, y: (x, y.index_fill(0, torch.tensor(57), 2)), "sample 57 has a label"),
        ("valid", lambda x, y: (x[:, :3], y), "cannot be multiplied"),
    ],
)
def test_a_private_client_fails_before_it_spends(server, role, spoil, words, tmp_path):
    client = private(
        **{role: dt.TorchDataset(TensorDataset(*spoil(*labelled())))}, ledger=tmp_path / "ledger"
    )
    result = run(nn.Linear(4, 2), {"a": client}, server=server, privacy=PRIVACY)
    assert words in str(result.errors["a"]) and words not in str(result.server_error)
    assert dt.Ledger(tmp_path / "ledger").spent(1e-5).epsilon == 0
