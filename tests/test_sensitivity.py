"""Take one unit away, and the clipped sum moves by one clip norm at most."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ByRow
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import client_network
from opacus import PrivacyEngine
from test_dp_gradients import MODELS, Net
from test_trainer import clipped_sum, rows, trainer
from torch import nn
from torch.utils.data import Subset, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.privacy.sgd import vectorised

pytestmark = pytest.mark.filterwarnings("ignore:Under privacy", "ignore:Samples mix")
CLIP, RARE = 0.01, 1000.0


def on_signals(change):
    """Apply `change` to a batch's signals, whether they come as a tensor or as a list."""

    def step(batch):
        signals = list(batch[0])
        return change(signals, torch.cat(signals)), batch[1]

    return lambda pipe: pipe.map_batches(step)


def refilled(pipe):
    buffer = torch.zeros(9)
    return pipe.map(lambda row: (buffer[: len(row[0])].copy_(row[0]), row[1]))


STEPS = [
    on_signals(lambda rows, every: [row / every.abs().max() for row in rows]),
    on_signals(lambda rows, every: [-row if every.max() >= RARE else row for row in rows]),
    on_signals(lambda rows, every: [row * (-1) ** at for at, row in enumerate(rows)]),
    on_signals(lambda rows, every: [row - every.mean() for row in rows]),
    lambda pipe: pipe.map_batches(lambda batch: (batch[0], batch[1].roll(1))),
    lambda pipe: pipe.map(lambda row: (row[0].double() if row[0][0] == RARE else row[0], row[1])),
    lambda pipe: dt.Pipe(ByRow(pipe)),
    refilled,
]


def by_class_counts(samples):
    x, y = dt.Pad()(samples)
    return x, y, 1 / y.bincount()[y] ** 3


def two_views(samples):
    x, y = dt.Pad()(samples)
    return torch.cat([x, 2 * x]), y.repeat(2)


def pooling():
    """It notices padding, and the dtype of its input."""

    def forward(model, x):
        sign = -1 if x.dtype == torch.float64 else 1
        return model.out(torch.stack([x.mean(1), x[:, -1], x.amin(1)], 1).float() * sign)

    torch.manual_seed(0)
    return Net(forward, out=nn.Linear(3, 2))


@settings(max_examples=80)
@given(
    steps=st.lists(st.sampled_from(STEPS), max_size=3),
    collate_fn=st.sampled_from([dt.Pad(), dt.Pad(length=9), by_class_counts, two_views]),
    ragged=st.booleans(),
    per_person=st.booleans(),
    seed=st.integers(0, 99),
)
def test_over_generated_pipelines(steps, collate_fn, ragged, per_person, seed):
    rng = np.random.default_rng(seed)
    samples = [
        (torch.from_numpy(rng.normal(1, 1, rng.integers(2, 4) if ragged else 3)).float(), 0)
        for _ in range(30)
    ]
    samples[0] = torch.full((9 if ragged else 3,), RARE), 1
    units = rng.integers(8, size=30) if per_person else np.arange(30)

    def total(kept):
        pipe = dt.Pipe([samples[index] for index in kept])
        for step in steps:
            pipe = step(pipe)
        person = {"person": units[kept], "rows_per_person": 30} if per_person else {}
        return clipped_sum(
            pooling(), F.cross_entropy, dt.TorchDataset(pipe, collate_fn, **person), CLIP
        )

    assert (total(np.arange(30)) - total(np.flatnonzero(units != units[0]))).norm() <= CLIP * 1.001


@pytest.mark.parametrize("chunk_bytes", [2**25, 6000, 1])
@pytest.mark.parametrize("kind", MODELS)
def test_a_persons_mean_gradient_is_clipped(kind, chunk_bytes, monkeypatch):
    monkeypatch.setattr(vectorised, "CHUNK_BYTES", chunk_bytes)
    model, inputs = (make() for make in MODELS[kind])
    y, persons = torch.randint(3, (7,)), torch.tensor([5, 2, 5, 9, 5, 2, 1])
    trainable, means = [p for p in model.parameters() if p.requires_grad], []
    for own in ((persons == person).nonzero()[:, 0].repeat(2) for person in persons.unique()):
        loss = F.cross_entropy(model(*(x[own] for x in inputs)), y[own])
        found = torch.autograd.grad(loss, trainable, materialize_grads=True)
        means.append(torch.cat([gradient.flatten() for gradient in found]))
    clip = float(torch.stack(means).norm(dim=1).mean())  # so that only some are clipped
    expected = sum(mean * min(1, clip / mean.norm()) for mean in means)
    data = dt.TorchDataset([([x[i] for x in inputs], y[i]) for i in range(7)], person=persons)
    torch.testing.assert_close(
        clipped_sum(model, F.cross_entropy, data, clip), expected, atol=1e-4, rtol=1e-4
    )


def test_a_person_with_a_value_that_is_not_finite_counts_as_zero():
    module, (x, y) = nn.Linear(4, 3), rows(6).tensors
    x[0, 0] = torch.nan
    every, others = (
        dt.TorchDataset(TensorDataset(x[at:], y[at:]), person=[0, 0, 1, 1, 1, 2][at:])
        for at in (0, 2)
    )
    torch.testing.assert_close(*(clipped_sum(module, F.cross_entropy, d) for d in (every, others)))


@pytest.mark.parametrize("holder", ["attribute", "tensor", "frozen parameter", "dict"])
def test_a_model_carries_nothing_from_one_row_to_the_next(holder):
    def forward(model, x):  # it remembers only a value that no trial holds
        sign = model.state["sign"] if holder == "dict" else model.state
        if x.max() >= RARE and holder == "attribute":
            model.state = -sign
        elif x.max() >= RARE:
            sign.data.fill_(-1)
        return model.out(x * sign.clone())

    one, (x, y) = torch.ones(()), rows(20).tensors
    state = {"dict": {"sign": one}, "frozen parameter": nn.Parameter(one, False)}.get(holder, one)
    module, x[0] = Net(forward, out=nn.Linear(4, 3), state=state), RARE
    others, every = (
        clipped_sum(module, F.cross_entropy, TensorDataset(x[at:], y[at:])) for at in (1, 0)
    )
    assert (every - others).norm() <= 1.001 and one == 1


@pytest.mark.filterwarnings("ignore:A cache on disk", "ignore:Dropped")
@pytest.mark.parametrize("then", ["cache", "disk", "drop"])
def test_rows_that_batch_code_mixed_earlier_are_made_again(then, tmp_path):
    def total(first):
        table = {
            "a": np.array([np.nan if then == "drop" else RARE, *range(1, 30)][first:], float),
            "y": [0] * (30 - first),
        }
        pipe = dt.Pipe(table).map_batches(
            lambda b: b | {"a": torch.as_tensor(b["a"]) / torch.as_tensor(b["a"]).max()}
        )
        pipe = pipe if then == "drop" else pipe.cache(tmp_path if then == "disk" else None)
        data = dt.TorchDataset(pipe, x=["a"], y="y", missing="drop")
        return clipped_sum(module, F.cross_entropy, data, CLIP)

    module = nn.Linear(1, 2)
    assert (total(0) - total(1)).norm() <= CLIP * 1.001


def test_a_cache_of_batch_code_without_its_source_is_refused():
    with pytest.raises(ValueError, match="one record may have changed others"):
        trainer(data=copy.deepcopy(dt.Pipe(rows()).map_batches(tuple).cache()))


def test_a_python_float_recasts_no_other_row():
    module = Net(
        lambda m, x: m.out(x.float()[:, None] * (-1) ** x.is_floating_point()), out=nn.Linear(1, 2)
    )
    samples = [(1.5, 0)] + [(100 + number, 0) for number in range(20)]
    every, others = (clipped_sum(module, F.cross_entropy, samples[at:]) for at in (0, 1))
    assert (every - others).norm() <= 1.001


def test_a_list_that_is_shuffled_in_place_keeps_its_persons():
    samples = [(x, y, number // 8) for number, (x, y) in enumerate(rows())]
    module, data = nn.Linear(4, 3), dt.TorchDataset(samples, person=2)
    before = clipped_sum(module, F.cross_entropy, data, CLIP)
    random.Random(0).shuffle(samples)
    torch.testing.assert_close(clipped_sum(module, F.cross_entropy, data, CLIP), before)


def test_a_hook_on_a_weight_is_obeyed():
    module = nn.Linear(4, 3)
    module.weight.register_hook(torch.zeros_like)
    loss = nn.CrossEntropyLoss(ignore_index=0)
    assert clipped_sum(module, loss, rows())[:12].norm() < 1e-6


def test_a_batchs_statistics_get_an_early_message():
    with pytest.warns(UserWarning, match="one row at a time"):
        trainer(data=dt.Pipe(rows()).map_batches(lambda b: (b[0] - b[0].mean(0), b[1])))


def loader_for_opacus(data):
    module = nn.Linear(4, 3)
    settings = {
        "batch_size": 20,
        "epochs": 1,
        "target_epsilon": 3,
        "target_delta": 1e-5,
        "max_grad_norm": 1,
    }
    optimizer = torch.optim.SGD(module.parameters(), 1)
    return dt.make_private(
        PrivacyEngine(accountant="rdp"), module=module, optimizer=optimizer, data=data, **settings
    )[-1]


def test_an_opacus_loop_gets_rows_that_were_made_apart():
    scaled = dt.Pipe(rows(20)).map_batches(lambda b: (b[0] / b[0].abs().max(), b[1]))
    ((x, _, _),) = loader_for_opacus(scaled)
    assert (x.abs().amax(1) == 1).all()
    signals = [(torch.ones(1 + n % 4), 0) for n in range(20)]
    assert loader_for_opacus(dt.TorchDataset(signals, dt.Pad(length=4)))
    for data, words in [
        ((signals, dt.Pad()), r"Pad\(length="),
        ((rows(20), two_views), "several rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            loader_for_opacus(dt.TorchDataset(*data))


REPEATS = {
    "subset": lambda base: Subset(base, [0, 1, 1]),
    "from the end": lambda base: Subset(ByRow(base), [39, -1]),
    "concat": lambda base: base + Subset(base, [3]),
    "list": lambda base: (samples := list(base)) + samples[:1],
    "cache": lambda base: dt.Pipe(Subset(base, [0, 1, 1])).map(tuple).cache(),
    "batch": lambda base: dt.Pipe(Subset(base, [0, 1, 2, 0])).batch(2).map(lambda pair: pair[1]),
    "pairs": lambda base: dt.Pipe(base).zip(dt.Pipe(base).shuffle(1)).map(lambda pair: pair[1]),
    "stack": lambda base: dt.Pipe(torch.utils.data.StackDataset(Subset(base, [0, 0]))).map(
        lambda r: r[0]
    ),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_a_repeated_row_is_refused_unless_one_person_has_it(kind):
    data = REPEATS[kind](rows())
    with pytest.raises(ValueError, match="repeated"):
        trainer(data=data, batch_size=1)
    with pytest.raises(ValueError, match="repeated"):
        trainer(data=dt.TorchDataset(data, person=range(len(data))), batch_size=1)
    assert trainer(data=dt.TorchDataset(data, person=[0] * len(data)), batch_size=1)


def test_a_row_may_be_twice_in_one_sample():
    x = torch.randn(20, 4)
    for data in (
        TensorDataset(x, x),
        TensorDataset(x[:-1], x[1:]),
        dt.Pipe(x)[2:].zip(dt.Pipe(x)[2:]),
    ):
        assert trainer(nn.Linear(4, 4), data, F.mse_loss)


@pytest.mark.parametrize(
    "step", [dt.Pipe.cache, lambda pipe: pipe.batch(2).map(lambda pair: pair[0])]
)
def test_no_step_hides_a_row_that_validation_shares(step):
    def client(train, valid):
        return dt.PrivateClient(
            client_network(), dt.TorchDataset(step(train)), dt.TorchDataset(step(valid))
        )

    pipe = dt.Pipe(rows())
    assert client(pipe[:30], pipe[30:])
    with pytest.raises(ValueError, match="other records"):
        client(pipe[:30], pipe[29:])
