"""The clip norm bounds a unit's pull on the sum in floating point, whatever its magnitudes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_dp_gradients import Net, tied
from torch import nn

from declearn_torchdata.privacy.sgd import gradients
from declearn_torchdata.privacy.sgd.clipping import ClippedSum, Method
from declearn_torchdata.privacy.sgd.gradients import Full, LinearFactors, clip_and_sum
from declearn_torchdata.privacy.sgd.sample_loss import Rows, SampleLoss

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OTHERS = 12


class Pull(nn.Module):
    """The gradient at each of a row's two positions is that position's label, times a pattern."""

    def forward(self, output, y):
        by_position = output.reshape(*y.shape, -1)
        pattern = torch.linspace(0.3, 1, by_position.shape[2], device=y.device)
        return (by_position * pattern * y[..., None]).sum(dim=(1, 2))


def on_each(layer, call=lambda layer, x: layer(x)):
    """Apply a layer to a row's two positions alike."""
    return Net(lambda m, x: call(m.layer, x.flatten(0, 1)), layer=layer)


def tied_by_position():
    model = tied()
    model.function = lambda m, ids: m.out(m.embed(ids))
    return model


RULES = {
    "linear in full": (lambda: nn.Linear(2, 2), [2]),
    "linear as factors": (lambda: nn.Linear(16, 16), [16]),
    "addmm": (
        lambda: on_each(nn.Linear(16, 16), lambda a, x: torch.addmm(a.bias, x, a.weight)),
        [16],
    ),
    "convolution in full": (lambda: on_each(nn.Conv2d(2, 2, 2)), [2, 7, 7]),
    "convolution as factors": (lambda: on_each(nn.Conv1d(16, 32, 3)), [16, 4]),
    "convolution of patches": (lambda: on_each(nn.Conv1d(8, 64, 3)), [8, 3]),
    "grouped convolution": (lambda: on_each(nn.Conv3d(2, 2, 2, groups=2)), [2, 3, 3, 3]),
    "transposed convolution": (lambda: on_each(nn.ConvTranspose2d(32, 16, 2, 2)), [32, 1, 1]),
    "embedding": (lambda: nn.Embedding(3, 4), None),
    "tied": (tied_by_position, None),
    "group norm": (lambda: on_each(nn.GroupNorm(2, 4)), [4, 3]),
    "layer norm": (lambda: nn.LayerNorm(4), [4]),
    "lstm": (lambda: on_each(nn.LSTM(16, 16, batch_first=True), lambda r, x: r(x)[0]), [2, 16]),
    "gru": (lambda: on_each(nn.GRU(16, 16, batch_first=True), lambda r, x: r(x)[0]), [2, 16]),
    "cell": (lambda: on_each(nn.RNNCell(16, 16)), [16]),
    "attention": (
        lambda: on_each(nn.MultiheadAttention(16, 2, batch_first=True), lambda a, x: a(x, x, x)[0]),
        [2, 16],
    ),
    "no rule": (lambda: on_each(nn.PReLU()), [4]),
}
# A clip norm, the size of the inputs, and the labels of the hostile person's rows.
HOSTILE = {
    "rows cancel": (1, 1, [[1e7, 1e7], [-1e7, -1e7]]),
    "rows nearly cancel": (1, 1, [[1e7, 0], [-1e7 + 1, 0], [1e-3, 0]]),
    "positions cancel": (1, 1, [[1e7, -1e7]]),
    "positions nearly cancel": (1, 1, [[3e3, -3e3 + 1]]),
    "huge": (1, 1, [[1e30, 1e25]]),
    "subnormal scale": (1e-8, 1, [[3e35, 0]]),
    "subnormal factor": (1e-9, 1e36, [[1, 0]]),
    "subnormal clip norm": (7.9e-44, 1, [[1, 2]]),
}


def flat(total):
    return torch.cat([part.flatten() for part in total.values()]).double()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
def test_the_pull_of_a_hostile_person(rule, device):
    build, shape = RULES[rule]
    loss, pulls = SampleLoss(build().to(device), Pull()), {}
    for case, (clip, size, labels) in HOSTILE.items():
        own = len(labels)
        x = torch.randn(own + OTHERS, 2, *shape) if shape else torch.randint(3, (own + OTHERS, 2))
        x[:own] = x[0, 0] * (size if shape else 1)
        y = torch.cat([torch.tensor(labels), torch.rand(OTHERS, 2) * clip])
        rows, sizes = Rows.of((x, y, None), device), np.array([own] + [1] * OTHERS)
        fast = ClippedSum(loss, clip, Method.TAPPED)
        every, alone, others = (
            flat(fast.vectorised(rows.pick(some), sizes[units]))
            for some, units in [
                (slice(None), slice(None)),
                (slice(own), slice(1)),
                (slice(own, None), slice(1, None)),
            ]
        )
        pulls[case] = float(torch.stack([every - others, alone]).norm(dim=1).max()) / clip
    assert all(pull <= 1.0001 for pull in pulls.values()), pulls
    assert pulls["huge"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("by", ["rows", "positions"])
@pytest.mark.parametrize("count", [1000, 50_000])
def test_terms_that_cancel_round_nobody_away(by, count):
    hostile = [[1e7, 0], [-1e7, 0]] if by == "rows" else [[1e7, -1e7]]
    backprops = torch.cat([torch.tensor(hostile), torch.full((count, 2), 0.007)])[..., None]
    units = gradients.UnitRows(np.array([len(hostile)] + [1] * count), backprops.device)
    total = clip_and_sum({"w": LinearFactors(torch.ones_like(backprops), backprops)}, 1, units)
    assert float(total["w"]) == pytest.approx(0.014 * count, rel=3e-5)


def test_a_person_whose_rows_nearly_cancel_keeps_their_mean():
    rows = torch.tensor([[2.0**20, 0.5], [1 - 2.0**20, 0], [3, 4]])
    total = clip_and_sum({"w": Full(rows)}, 1, gradients.UnitRows(np.array([2, 1]), rows.device))
    torch.testing.assert_close(total["w"], torch.tensor([0.5 + 0.6, 0.25 + 0.8]))


def test_small_entries_count_beside_large_ones():
    row = torch.full((1, 2**21), 1.7e-4)
    row[0, :64] = 1
    assert flat(clip_and_sum({"w": Full(row)}, 1)).norm() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-30), (torch.float64, 1e-200)])
def test_a_gradient_whose_square_underflows_is_clipped(dtype, size):
    total = clip_and_sum({"w": Full(torch.full((1, 4), size, dtype=dtype))}, size / 10)
    assert (flat(total) / size).tolist() == pytest.approx([0.05] * 4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_lower_precision_for_products_does_not_reach_the_sum(device):
    seen = []

    class Watched(LinearFactors):
        def weighted_sum(self, scales, rows):
            kernels = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
            is_new = kernels[1] is not None
            seen.extend([k.fp32_precision != "ieee" for k in kernels] if is_new else [])
            seen.append(torch.backends.cudnn.enabled or (not is_new and kernels[0].allow_tf32))
            return super().weighted_sum(scales, rows)

    part = Watched(*torch.randn(2, 64, 4, 128, device=device))
    expected = clip_and_sum({"w": LinearFactors(part.activations, part.backprops)}, 1)
    torch.set_float32_matmul_precision("medium")
    try:
        found = clip_and_sum({"w": part}, 1)
        assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.enabled
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen and not any(seen) and found["w"].equal(expected["w"])


@pytest.mark.parametrize("method", Method)
def test_autocast_sees_each_update_of_the_weights(method):
    model, rows = nn.Linear(4, 2), Rows([torch.randn(5, 4)], torch.randn(5, 2), None)
    loss = Net(lambda _, output, y: F.mse_loss(output, y))
    clipped_sum = ClippedSum(SampleLoss(model, loss), 100, method)
    with torch.autocast("cpu"):
        clipped_sum(rows), model(*rows.inputs)
        with torch.no_grad():
            model.weight += 1
        found = clipped_sum(rows)
        assert torch.is_autocast_cache_enabled()
    with torch.autocast("cpu"):
        torch.testing.assert_close(found, clipped_sum(rows), rtol=0, atol=0)
