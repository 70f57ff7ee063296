"""Frozen batch norm, a loss that cannot take its labels, and the generators during the checks."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from test_dp_gradients import CLIP, plain_loop
from test_trainer import NO_NOISE, clipped_sum, rows, trainer
from torch import nn
from torch.distributions import OneHotCategorical
from torch.utils.data import TensorDataset

import declearn_torchdata as dt


def pretrained():
    norm = nn.BatchNorm1d(5)
    norm(3 * torch.randn(20, 5) + 1)
    return nn.Sequential(nn.Linear(4, 5), norm.requires_grad_(False).eval(), nn.Linear(5, 3))


@pytest.mark.filterwarnings("error:.*(vmap|one after another)")
def test_a_frozen_batch_norm_is_a_fixed_map_even_after_train():
    model, data = pretrained(), rows(8)
    original, (x, y) = copy.deepcopy(model), data.tensors
    expected = plain_loop(original, F.cross_entropy, [x], y, torch.ones(8))
    for _ in range(2):
        found = clipped_sum(model, F.cross_entropy, data, CLIP)
        torch.testing.assert_close(found, torch.cat([g.flatten() for g in expected.values()]))
        for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(one.train()(x), original(x))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    del model[1].train
    assert model.train()[1].training


def test_a_frozen_batch_norm_stays_so_in_an_opacus_loop():
    model = pretrained()
    before = copy.deepcopy(model[1].state_dict())
    settings = {"epochs": 1, "target_epsilon": 3, "target_delta": 1e-5, "max_grad_norm": 1}
    settings |= {"optimizer": torch.optim.SGD(model.parameters(), 1), "batch_size": 20}
    private, optimizer, loader = dt.make_private(
        PrivacyEngine(accountant="rdp"), module=model, data=rows(20), **settings
    )
    ((x, y, _),) = loader
    F.cross_entropy(private.train()(x), y).backward()
    optimizer.step()
    torch.testing.assert_close(model[1].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d(4).eval(),
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.BatchNorm1d(4, track_running_stats=False).requires_grad_(False).eval(),
    ],
)
def test_a_batch_norm_that_is_not_wholly_frozen_is_refused(norm):
    with pytest.raises(ValueError, match=r"requires_grad_\(False\).eval\(\)"):
        trainer(nn.Sequential(norm, nn.Linear(4, 3)))


def test_a_loss_that_cannot_take_the_labels_fails_before_anything_is_spent(tmp_path):
    data = TensorDataset(torch.randn(40, 4), torch.randint(2, (40, 3)))
    with pytest.raises(ValueError, match=r"(?s)can't be cast.*int64 of shape \(3,\)") as caught:
        trainer(data=data, loss=nn.BCEWithLogitsLoss(), ledger=tmp_path / "ledger.json")
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert dt.Ledger(tmp_path / "ledger.json").spent(1e-5).epsilon == 0


@pytest.mark.filterwarnings("ignore:vmap cannot", "error:.*made-up rows")
def test_a_loss_that_takes_only_positive_labels_is_accepted():
    def loss(output, y):
        return -torch.distributions.LogNormal(output, 1).log_prob(y).mean()

    data = TensorDataset(torch.randn(40, 4), torch.rand(40, 3) + 1)
    assert next(trainer(data=data, loss=loss).gradients()) == 1


def test_a_model_that_fails_on_made_up_rows_is_warned_of_with_the_cause():
    with pytest.warns(UserWarning, match="made-up rows.*shapes cannot be multiplied"):
        trainer(nn.Linear(2, 3))


def test_the_checks_seed_no_device_that_the_model_is_not_on(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    torch.manual_seed(1234)
    trainer()
    assert seeds == [1234]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_checks_leave_the_gpus_generators_as_they_were(device):
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)).to(device)
    torch.manual_seed(1234)
    before = torch.cuda.get_rng_state_all()
    trainer(model)
    assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (torch.tensor([3, 5]), lambda out, y: F.cross_entropy(out, y - 3)),
        (torch.tensor([2, 4]), lambda out, y: F.cross_entropy(out, y // 2 - 1)),
        (torch.eye(3)[:2], lambda out, y: -OneHotCategorical(logits=out).log_prob(y)),
    ],
)
def test_a_loss_that_takes_none_of_the_made_up_labels_still_trains(labels, loss):
    model, data = nn.Linear(4, 3), TensorDataset(torch.randn(20, 4), torch.cat([labels] * 10))
    with pytest.warns(UserWarning, match="does not run on made-up rows"):
        one = trainer(model, data, loss, epsilon=None, **NO_NOISE)
    assert next(one.gradients()) == 1 and model.weight.grad.abs().max() > 0.01
