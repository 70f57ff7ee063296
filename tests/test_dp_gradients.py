"""The clipped sum against a plain loop over samples, for each kind of model."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from declearn_torchdata.batching.empty import synthetic
from declearn_torchdata.privacy.sgd import vectorised
from declearn_torchdata.privacy.sgd.clipping import Method
from declearn_torchdata.privacy.sgd.method_choice import fastest_exact
from declearn_torchdata.privacy.sgd.model_checks import vet_model
from declearn_torchdata.privacy.sgd.sample_loss import Rows

B, CLIP = 7, 0.3


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def tied():
    embed, out = nn.Embedding(3, 8), nn.Linear(8, 3)
    out.weight = embed.weight
    return Net(lambda m, ids: m.out(m.embed(ids).mean(1)), embed=embed, out=out)


def frozen():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model[0].weight.requires_grad = model[2].bias.requires_grad = False
    return model


def reused():
    layer = nn.Linear(16, 16)
    return nn.Sequential(nn.Linear(4, 16), layer, nn.Tanh(), layer, nn.Linear(16, 3))


def floats(*shape):
    return lambda: [torch.randn(B, *shape) * 3]


def ids():
    return [torch.randint(3, (B, 5))]


def masked():
    return [torch.randn(B, 5, 8), torch.arange(5) < torch.randint(1, 6, (B, 1))]


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return Net(
        lambda m, x, real: m.out(m.encode(x, src_key_padding_mask=~real)[:, 0]),
        encode=nn.TransformerEncoder(layer, 1),
        out=nn.Linear(8, 3),
    )


MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 9), nn.ReLU(True), nn.Linear(9, 3)),
        floats(2, 4),
    ),
    "frozen": (frozen, floats(4)),
    "reused": (reused, floats(4)),
    "tied": (tied, ids),
    "attention": (attention, masked),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect", groups=2),
            nn.GroupNorm(2, 4),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 2, stride=2, dilation=1),
            nn.Flatten(2),
            nn.Conv1d(4, 3, 4),
            nn.Flatten(),
        ),
        floats(2, 8, 8),
    ),
    "embedding": (
        lambda: nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.Flatten(), nn.Linear(20, 3)),
        ids,
    ),
    "masked mean": (
        lambda: Net(
            lambda m, x, real: m.out((m.each(x) * real[..., None]).sum(1) / real.sum(1, True)),
            each=nn.Linear(8, 64),
            out=nn.Linear(64, 3),
        ),
        masked,
    ),
    "several inputs": (
        lambda: Net(
            lambda m, a, b: m.a(a) + m.b(b.mean(1)),
            a=nn.Linear(4, 3),
            b=nn.Linear(2, 3),
            idle=nn.Linear(1, 1),
        ),
        lambda: [torch.randn(B, 4), torch.randn(B, 6, 2)],
    ),
    "weight used outside its layer": (
        lambda: Net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.T)[:, :3], a=nn.Linear(4, 8)),
        floats(4),
    ),
    "squeeze": (
        lambda: Net(lambda m, x: m.a(x).squeeze().log_softmax(1), a=nn.Linear(4, 3)),
        floats(4),
    ),
    "lstm": (
        lambda: Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(2, 3, batch_first=True)),
        floats(5, 2),
    ),
    "branches on data": (
        lambda: Net(lambda m, x: m.a(x) * (2 if x.max() > 1e6 else 1), a=nn.Linear(4, 3)),
        floats(4),
    ),
}
NEED_THE_LOOP = {"branches on data"}


def plain_loop(model, loss, inputs, y, w):
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in trainable.items()}
    for i in range(len(y)):
        value = loss(model(*(x[[i, i]] for x in inputs)), y[[i, i]]).mean() * w[i]
        grads = torch.autograd.grad(value, list(trainable.values()), materialize_grads=True)
        norm = torch.cat([grad.flatten() for grad in grads]).double().norm()
        if norm.isfinite():
            for name, grad in zip(trainable, grads, strict=True):
                total[name] += grad * (CLIP / norm).clamp(max=1)
    return total


def clipper(model, loss, batch):
    row = Rows.of(synthetic(Rows.of(batch, "cpu").pick(slice(1))[:3]), "cpu")
    sample_loss, trial = vet_model(model, loss, row)
    return fastest_exact(sample_loss, CLIP, trial)


@pytest.mark.parametrize("chunk_bytes", [2**25, 1])
@pytest.mark.parametrize("kind", MODELS)
def test_the_clipped_sum_equals_a_plain_loop(kind, chunk_bytes, monkeypatch):
    monkeypatch.setattr(vectorised, "CHUNK_BYTES", chunk_bytes)
    model, inputs = (make() for make in MODELS[kind])
    loss, parameters = nn.CrossEntropyLoss(reduction="none"), list(model.parameters())
    batch = inputs, torch.randint(3, (B,)), torch.tensor([0, 0.01, 0.05, 1, 1, 5, 100])
    expected = plain_loop(copy.deepcopy(model), loss, *batch)
    clipped_sum = clipper(model, loss, batch)
    torch.testing.assert_close(clipped_sum(Rows.of(batch, "cpu")), expected, atol=1e-5, rtol=1e-4)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    if kind not in NEED_THE_LOOP:
        assert clipped_sum.method is Method.TAPPED
        found = clipped_sum.vectorised(Rows.of(batch, "cpu"))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", Method)
def test_extreme_samples(method):
    model, loss = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), nn.L1Loss(reduction="none")
    x = torch.randn(B, 4)
    x[0, 0], x[1, 0], x[2] = torch.nan, torch.inf, 1e25
    batch = [x], torch.randn(B, 1), torch.ones(B)
    clipped_sum = clipper(model, loss, batch)
    clipped_sum.method = method
    rows = Rows.of(batch, "cpu")
    torch.testing.assert_close(clipped_sum(rows), plain_loop(model, loss, *batch))
    norms = [
        torch.cat([g.flatten() for g in clipped_sum(rows.pick([i])).values()]).norm()
        for i in range(3)
    ]
    assert norms == pytest.approx([0, 0, CLIP], rel=1e-5)


def test_dropout_stays_fast_and_python_randomness_does_not():
    batch = [torch.ones(2, 4)], torch.zeros(2).long(), None
    loss = nn.CrossEntropyLoss(reduction="none")
    assert (
        clipper(nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), loss, batch).method is Method.TAPPED
    )
    skipping = Net(lambda m, x: m.a(x) * random.random(), a=nn.Linear(4, 3))
    assert clipper(skipping, loss, batch).method is Method.LOOP


def remembering(model, x):
    if model.training:
        model.seen = x.mean().item()
    return model.a(x) - (0 if model.training else model.seen)


class CountingLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(reduction="none")
        self.register_buffer("counts", torch.zeros(3))

    def forward(self, output, y):
        self.counts += y.bincount(minlength=3)
        return super().forward(output, y)


@pytest.mark.parametrize(
    ("model", "loss", "words"),
    [
        (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), None, "BatchNorm1d at '1'"),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), None, "statistics"),
        (nn.Embedding(3, 3, max_norm=1), None, "max_norm"),
        (Net(lambda m, x: m.a(x - x.mean(0)), a=nn.Linear(4, 3)), None, "mixes samples"),
        (Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 3)), None, "mixes samples"),
        (Net(remembering, a=nn.Linear(4, 3)), None, "own state"),
        (nn.Linear(4, 3), CountingLoss(), "loss changes"),
    ],
)
def test_models_that_would_leak_are_refused(model, loss, words):
    batch = [torch.ones(2, 4)], torch.zeros(2).long(), None
    with pytest.raises(ValueError, match=words):
        clipper(model, loss or nn.CrossEntropyLoss(reduction="none"), batch)


@pytest.mark.parametrize(
    ("function", "joint"),
    [
        (lambda _, scores, y: (scores.logcumsumexp(0) - scores).mean(), True),
        (lambda _, scores, y: scores.square().mean(), False),
        (lambda _, scores, y: scores.square().sum(), False),
    ],
)
def test_a_loss_of_the_whole_batch_is_warned_of(function, joint, recwarn):
    clipper(nn.Linear(4, 1), Net(function), ([torch.ones(2, 4)], torch.zeros(2), None))
    assert any("loss per sample" in str(warning.message) for warning in recwarn) == joint
