"""PrivateTrainer as a user meets it: any loss, an ordinary model, a plan that ends."""

import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ByRow
from test_dp_gradients import Net
from torch import nn
from torch.utils.data import TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.dataset import persons_of, plan_of

NO_NOISE = {"noise_multiplier": 1e-12, "accountant": "rdp"}
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 3.0])


def rows(n=40):
    x = torch.randn(n, 4)
    return TensorDataset(x, x[:, :3].argmax(1))


def trainer(module=None, data=None, loss=F.cross_entropy, **options):
    settings = {
        "batch_size": 10,
        "max_grad_norm": 1.0,
        "steps": 5,
        "epsilon": 3,
        "accountant": "rdp",
    }
    data = rows() if data is None else data
    return dt.PrivateTrainer(module or nn.Linear(4, 3), loss, data, **settings | options)


def clipped_sum(module, loss, data, clip=1.0):
    """Take one step on every unit, with next to no noise."""
    data = data if isinstance(data, dt.TorchDataset) else dt.TorchDataset(data)
    count = len(persons_of(data) or plan_of(data))
    step = dt.PrivateTrainer(
        module, loss, data, batch_size=count, max_grad_norm=clip, steps=1, **NO_NOISE
    )
    assert list(step.gradients()) == [1]
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad]) * count


def test_it_learns_with_an_ordinary_optimiser_and_spends_its_budget():
    module, data = nn.Linear(4, 3), rows(2000)
    private = dt.PrivateTrainer(
        module, nn.CrossEntropyLoss(), data, batch_size=200, max_grad_norm=1, epochs=5, epsilon=3
    )
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    assert private.spent() == (0, 1e-5) and private.steps_left == 50
    for _ in private.gradients():
        optimizer.step()
    assert (module(data.tensors[0]).argmax(1) == data.tensors[1]).float().mean() > 0.9
    assert 2.9 < private.spent()[0] <= 3 and private.spent().unit == "row"
    assert vars(module).keys() == vars(nn.Linear(1, 1)).keys() and not module._forward_hooks


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="sum"),
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="none"),
        lambda output, y: F.cross_entropy(output, y, CLASS_WEIGHTS),
        lambda output, y: F.nll_loss(output.log_softmax(1), y, weight=CLASS_WEIGHTS),
    ],
)
@pytest.mark.parametrize("finish", [torch.clone, lambda scores: scores.squeeze().flip(1).flip(1)])
def test_class_weights_count_with_any_reduction(loss, finish):
    module, (x, y) = Net(lambda m, x: finish(m.a(x)), a=nn.Linear(4, 3)), rows(9).tensors
    total = F.cross_entropy(module(x), y, CLASS_WEIGHTS, reduction="sum")
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(total, module.parameters())])
    torch.testing.assert_close(clipped_sum(module, loss, TensorDataset(x, y), 1e3), expected)


def test_no_step_comes_past_the_plan_or_the_cap():
    private = trainer()
    assert [len(list(private.gradients(3))) for _ in range(2)] == [3, 2]
    with pytest.warns(UserWarning, match="all taken"):
        assert not list(private.gradients())
    with pytest.warns(UserWarning, match="max_budget"):
        capped = trainer(steps=1000, epsilon=None, noise_multiplier=2, max_budget=(2, 1e-5))
    assert 0 < len(list(capped.gradients())) < 1000 and 1.8 < capped.spent()[0] <= 2


def test_a_named_run_goes_on_where_it_stopped(tmp_path):
    first = trainer(ledger=tmp_path / "l", run="pilot")
    for taken in first.gradients():
        assert dt.Ledger(tmp_path / "l").spent(1e-5)[0] > 0
        if taken == 2:
            break
    again = trainer(ledger=dt.Ledger(tmp_path / "l"), run="pilot")
    assert again.noise_multiplier == first.noise_multiplier
    assert len(list(again.gradients())) == 3 and 2.98 < again.spent()[0] <= 3


@pytest.mark.parametrize(
    "options",
    [
        *({"max_grad_norm": value} for value in (0, -1, math.inf, math.nan, "1", True)),
        *({"epsilon": value} for value in (0, math.inf, math.nan, None)),
        *({"epsilon": None, "noise_multiplier": value} for value in (0, -1, math.nan, math.inf)),
        *({"delta": value} for value in (0, 1, math.nan)),
        *({"batch_size": value} for value in (0, 41, 2.5)),
        {"noise_multiplier": 1},
        {"epochs": 1},
        {"steps": None},
        {"steps": 0},
        {"accountant": "gdp"},
        {"max_budget": (1, 1e-5)},
        {"loss": nn.CrossEntropyLoss},
    ],
)
def test_every_number_is_checked_before_anything_is_spent(options, tmp_path):
    with pytest.raises(ValueError):
        trainer(ledger=tmp_path / "l", **options)
    assert dt.Ledger(tmp_path / "l").spent(1e-5)[0] == 0


def test_the_models_mode_and_frozen_layers_are_the_users():
    module = nn.Sequential(
        nn.Linear(4, 4).requires_grad_(False), nn.Dropout(), nn.Linear(4, 3)
    ).eval()
    steps = trainer(module).gradients()
    with torch.no_grad():
        next(steps)
    assert not module[1].training and module[0].weight.grad is None
    module[0].requires_grad_()
    next(steps)
    assert module[0].weight.grad.any()
    module[2].requires_grad_(False)
    next(steps)
    assert module[2].weight.grad is None


def test_data_that_changes_under_the_trainer_is_refused():
    private = trainer(data=(samples := list(rows())))
    samples.pop()
    with pytest.raises(ValueError, match="replaced or resized"):
        private.gradients()


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, row):
        return row[0] + self.rng.random(), row[1]


@pytest.mark.real_entropy
@pytest.mark.parametrize(
    "augment",
    [
        None,
        lambda: lambda row: (row[0] + torch.rand(4), row[1]),
        lambda: lambda row: (row[0] + np.random.rand(), row[1]),
        lambda: lambda row: (row[0] + random.random(), row[1]),
        Jitter,
    ],
)
@pytest.mark.parametrize("num_workers", [0, 1])
def test_dropout_and_augmentation_are_secret(augment, num_workers):
    sums = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        module = nn.Sequential(nn.Dropout(0 if augment else 0.5), nn.Linear(4, 3))
        pipe = dt.Pipe(rows()).map(augment() if augment else tuple)
        before = torch.get_rng_state(), random.getstate()
        data = dt.TorchDataset(pipe, num_workers=num_workers)
        sums.append(clipped_sum(module, F.cross_entropy, data))
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert (sums[0] - sums[1]).norm() > 1e-3


def test_a_generator_that_a_dataset_makes_later_is_secret_too():
    jitter, draws = Jitter(), []
    steps = trainer(data=dt.Pipe(rows()).map(jitter), batch_size=40).gradients()
    for _ in range(2):
        jitter.rng = np.random.default_rng(0)
        next(steps)
        draws.append(jitter.rng.random())
    assert draws[0] != draws[1]


def test_user_code_never_sees_two_rows():
    sizes = []

    def seen(batch):
        sizes.append(len(batch[0]) if isinstance(batch, tuple) else len(batch))
        return batch

    class Batched(ByRow):
        def __getitems__(self, indices):
            return [self[index] for index in seen(indices)]

    pipe = dt.Pipe(Batched(rows())).map_batches(seen)
    data = dt.TorchDataset(pipe, lambda samples: torch.utils.data.default_collate(seen(samples)))
    assert len(list(trainer(data=data).gradients())) == 5 and set(sizes) == {1}


def test_a_model_that_takes_keywords():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(5, 3)

        def forward(self, *, mask, ids):
            return SimpleNamespace(logits=(self.words(ids) * mask[..., None]).sum(1))

    table = {"ids": [[1, 2], [3]] * 4, "y": [0, 1] * 4}
    data, encoder = dt.TorchDataset(table, dt.Pad(mask=True), x="ids", y="y"), Encoder()
    module = dt.KeywordModule(encoder, ["ids", "mask"], output="logits")
    gradient = clipped_sum(module, F.cross_entropy, data).view(5, 3)
    assert (gradient.norm(dim=1) > 1e-3).tolist() == [False, True, True, True, False]
    with pytest.raises(ValueError, match="no output 'scores'"):
        dt.KeywordModule(copy.deepcopy(encoder), ["ids", "mask"], "scores")(
            *next(data.generate_batches(2))[0]
        )
