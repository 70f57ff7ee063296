"""Models that share state, write in place or draw at random get the clipped sum of a plain loop."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_dp_gradients import Net
from test_layer_rules import Loss, check, chosen_for
from test_trainer import trainer
from torch import nn
from torch.utils.data import TensorDataset

from declearn_torchdata.privacy.sgd.clipping import ClippedSum, Method
from declearn_torchdata.privacy.sgd.sample_loss import Rows, SampleLoss

pytestmark = pytest.mark.filterwarnings("ignore:On some samples", "ignore:.*torch.jit")


def assert_as_a_loop(model, x):
    """Return the method that was chosen."""
    chosen, y, expected = chosen_for(model, x), torch.ones(len(x)), 0
    found = torch.cat([part.flatten() for part in chosen(Rows([x], y, None)).values()])
    for row in x.clone().split(1):
        parts = torch.autograd.grad(Loss()(model(row), y[:1]).sum(), list(model.parameters()))
        gradient = torch.cat([part.flatten() for part in parts])
        expected += gradient * (chosen._clip_norm / gradient.norm()).clamp(max=1)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)
    return chosen.method


class Statistics:
    pass


@pytest.mark.parametrize("way", ["namespace", "object", "number", "closure", "in place"])
def test_a_looped_layer_that_is_called_twice_gets_its_own_samples_state(way):
    outside = SimpleNamespace(scale=torch.ones(1, 1))

    def scaling(m, x, undo=False):
        kept = outside if way in ("closure", "in place") else m.kept
        if x.isnan().any():
            x = x.nan_to_num()
        if undo:
            return x * kept.scale
        scale = 1 + (x.abs().max() - 1).relu()  # 1 on every made-up row
        if way == "in place":
            kept.scale[:] = scale
        else:
            kept.scale = float(scale) if way == "number" else scale
        return x / scale

    layer = Net(scaling, kept=SimpleNamespace() if way == "namespace" else Statistics())
    model = Net(lambda m, x: m.layer(m.a(m.layer(x)), True), layer=layer, a=nn.Linear(4, 2))
    assert_as_a_loop(model, torch.randn(6, 4) * torch.tensor([[0.1]] * 5 + [[100]]))


@pytest.mark.parametrize("holder", [np.ones(1), collections.deque([1.0]), [1.0]])
@pytest.mark.parametrize("in_closure", [True, False])
def test_a_looped_layer_leaves_no_number_for_other_samples(holder, in_closure):
    def scaling(m, x):
        (holder if in_closure else m.holder)[0] = float(1 + (x.abs().max() - 1).relu())
        return x

    def forward(m, x):
        return m.a(m.layer(x)) / (holder if in_closure else m.layer.holder)[0]

    model = Net(forward, layer=Net(scaling, holder=copy.copy(holder)), a=nn.Linear(4, 2))
    assert_as_a_loop(model, torch.randn(6, 4) * torch.tensor([[0.1]] * 5 + [[100]]))


def test_a_looped_layers_write_into_its_input_is_seen_by_the_next():
    def impute(_, x):
        if x.isnan().any():
            x[x.isnan()] = 0
        return x

    layers = {"deep": nn.Sequential(Net(impute), nn.Linear(4, 2)), "wide": nn.Linear(4, 2)}
    (x := torch.randn(6, 4))[::2, 0] = torch.nan
    assert_as_a_loop(Net(lambda m, x: m.deep(x) + m.wide(x), **layers), x)


def test_a_looped_layers_write_into_a_list_is_seen_by_its_caller():
    def penalise(_, x, penalties):
        if (x > 3).any():
            penalties.append(x.sum())
        return x

    def forward(m, x):
        return m.gate(m.a(x), penalties := []) + sum(penalties)

    assert_as_a_loop(Net(forward, a=nn.Linear(4, 2), gate=Net(penalise)), 20 * torch.randn(6, 4))


def test_layers_go_on_sharing_a_list():
    stack = []
    push = Net(lambda m, x: m.stack.append(x) or x, stack=stack)
    pop = Net(lambda m, x: x + m.stack.pop(), stack=stack)
    model = nn.Sequential(nn.Linear(4, 4), push, nn.Tanh(), pop)
    assert assert_as_a_loop(model, torch.randn(6, 4)) is Method.TAPPED and stack == []


def test_a_weight_that_a_closure_holds_gets_its_gradient():
    layer = nn.Linear(4, 2)
    weight, start = layer.weight, layer.weight.detach().clone()
    model = Net(lambda m, x: m.a(x) + (weight - start).square().sum(), a=layer)
    assert chosen_for(model, torch.randn(6, 4)).method is Method.LOOP  # the term is 0 so far
    start += 1
    assert_as_a_loop(model, torch.randn(6, 4))


@pytest.mark.parametrize("padding", [3, -1])
def test_the_padding_of_a_computed_table_has_no_gradient(padding):
    model = Net(
        lambda m, ids: F.embedding(ids, 2 * m.table.weight, padding), table=nn.Embedding(5, 3)
    )
    check(model, torch.tensor([[3, 4, 0]] * 6))


@pytest.mark.parametrize("part", ["activation", "frozen", "trained"])
def test_torchscript(part):
    script = torch.jit.script(nn.GELU() if part == "activation" else nn.Linear(4, 4).eval())
    model = nn.Sequential(torch.jit.freeze(script) if part == "frozen" else script, nn.Linear(4, 2))
    method = assert_as_a_loop(model, torch.randn(6, 4))
    assert method is (Method.LOOP if part == "trained" else Method.TAPPED)


def test_running_samples_again_favours_no_draw():
    crop = Net(lambda _, x: x[..., :1] if torch.rand(()) < 0.1 else x)
    model = nn.Sequential(crop, nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[2].weight)
    x = torch.tensor([0.0, 2000]).expand(500, 1, 2)  # a cropped row has no gradient
    fast = ClippedSum(SampleLoss(model, Loss()), 1, Method.TAPPED, [crop])
    (total,) = fast(Rows([x], torch.zeros(500), None)).values()
    assert float(total) == pytest.approx(450, abs=20)


@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_acts_on_a_change_of_mode_is_left_as_it_was(training):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(4, 4), nn.Dropout(0.5)).train(training)
    chosen_for(model, torch.randn(6, 4))
    assert (model[0].training, model[0].merged) == (training, not training)


def test_rare_dropout_keeps_the_fast_method():
    for width in range(2, 12):
        model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.02))
        assert chosen_for(model, torch.randn(6, 4)).method is Method.TAPPED


def test_a_gradient_is_laid_out_as_its_weight():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(20, 3, 3, 3), torch.zeros(20).long())
    next(trainer(model, data).gradients())
    assert model[0].weight.grad.stride() == model[0].weight.stride()
