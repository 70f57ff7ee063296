import copy
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch
from helpers import numbered
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import declearn_torchdata as dt


def test_it_trains_in_place_and_shows_a_clients_own_error():
    module, loss = nn.Linear(2, 9), nn.CrossEntropyLoss()
    before = module.weight.detach().clone()
    history = dt.simulate(module, loss, {"a": (numbered(9), numbered(3))}, rounds=2, batch_size=9)
    assert [entry["round"] for entry in history] == [1, 2] and history[0]["epsilon"] is None
    assert not torch.equal(module.weight, before)
    with pytest.raises(RuntimeError, match="b failed.*out of bounds"):
        dt.simulate(module, loss, {"a": numbered(9), "b": numbered(30)}, batch_size=4)
    assert not [p for p in multiprocessing.active_children() if p.name in ("a", "b", "The server")]


@pytest.mark.real_entropy
@pytest.mark.parametrize("epsilon", [None, 3])
def test_the_global_seed_repeats_a_run_unless_it_is_private(epsilon):
    def trained():
        torch.manual_seed(1)
        clients = [TensorDataset(torch.randn(100, 4), torch.arange(100) % 2) for _ in range(2)]
        module = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
        dt.simulate(module, nn.CrossEntropyLoss(), clients, rounds=2, epsilon=epsilon)
        return module[1].weight

    assert torch.allclose(trained(), trained(), atol=1e-6) == (epsilon is None)


def test_a_loss_that_would_broadcast_is_refused():
    data = TensorDataset(torch.randn(50, 2), torch.randn(50))
    with pytest.raises(ValueError, match="broadcast"):
        dt.simulate(nn.Linear(2, 1), nn.MSELoss(), [data])
    flat = nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))
    assert dt.simulate(flat, nn.MSELoss(), [data], rounds=1)[0]["accuracy"] is None


class TwoHeads(nn.Linear):
    def forward(self, x):
        return super().forward(x).split([2, 1], dim=1)


def two_tasks(output, y):
    kind, size = y.values() if isinstance(y, dict) else y
    return F.cross_entropy(output[0], kind) + F.mse_loss(output[1][:, 0], size)


@pytest.mark.parametrize(("epsilon", "by_name"), [(None, True), (8, False)])
def test_a_loss_function_with_several_labels_and_outputs(epsilon, by_name):
    x, module = torch.randn(200, 4), TwoHeads(4, 3)
    y = (x[:, 0] > 0).long(), x[:, 1]
    labels = [{"kind": a, "size": b} if by_name else (a, b) for a, b in zip(*y, strict=True)]
    data = list(zip(x, labels, strict=True))
    site, before = [(data[:150], data[150:])], two_tasks(module(x), y).item()
    (entry,) = dt.simulate(module, two_tasks, site, rounds=1, epochs=3, epsilon=epsilon)
    held_out = two_tasks(module(x[150:]), [part[150:] for part in y]).item()
    assert entry["loss"] == pytest.approx(held_out, rel=1e-5) and held_out < before
    assert entry["accuracy"] is entry["mae"] is None
    with pytest.raises(ValueError, match="a loss of your own"):
        dt.simulate(module, F.cross_entropy, site)


@pytest.mark.parametrize(
    ("loss", "words"),
    [(F.mse_loss, "broadcast"), (nn.MSELoss, "parentheses"), (lambda a, b: a - b, "lambdas")],
)
def test_a_loss_function_is_checked_first(loss, words):
    with pytest.raises(ValueError, match=words):
        dt.simulate(nn.Linear(2, 1), loss, [TensorDataset(torch.randn(50, 2), torch.randn(50))])


def test_a_run_that_diverges_names_the_fix():
    data = TensorDataset(torch.randn(200, 2) * 1e6, torch.randn(200, 1))
    with pytest.warns(UserWarning, match="Lower the learning rate from 0.1"):
        dt.simulate(nn.Linear(2, 1), nn.MSELoss(), [data], rounds=2)


def test_a_model_that_cannot_be_sent_is_refused():
    class Local(nn.Linear):
        pass

    with pytest.raises(ValueError, match="top of a module"):
        dt.simulate(Local(2, 50), nn.CrossEntropyLoss(), [numbered(50)])


def test_running_statistics_are_warned_of():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 40))
    with pytest.warns(UserWarning, match="running statistics"):
        dt.simulate(module, nn.CrossEntropyLoss(), [numbered(40)], rounds=1)


def test_inferred_classes_mean_the_same_in_training_and_validation():
    def served(rows):
        return dt.TorchDataset(rows, x=["a"], y="y", classes="infer")

    for rare in range(40):  # find a table whose first class is never held out
        table = dt.Pipe({"a": [1.0] * 40, "y": ["a" if i == rare else "b" for i in range(40)]})
        parts = table.split([0.8, 0.2])
        if all(row["y"] == "b" for row in parts[1]):
            break
    module, loss = nn.Linear(1, 2), nn.CrossEntropyLoss()
    assert dt.simulate(module, loss, [served(table)], learning_rate=1)[-1]["accuracy"] == 1
    with pytest.raises(ValueError, match="differently"):
        dt.simulate(module, loss, [tuple(map(served, parts))])


class Breaking(nn.Linear):
    """Calls `fault` in the third round's training."""

    evaluations = 0

    def forward(self, x):
        self.evaluations += not self.training
        if self.training and self.evaluations == 2:
            self.fault()
        return super().forward(x)


def fail():
    raise KeyError("third")


def interrupt():
    time.sleep(0.5)  # for the parent to read the second round
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)


@pytest.mark.parametrize(("fault", "kind"), [(fail, RuntimeError), (interrupt, KeyboardInterrupt)])
def test_a_run_that_stops_keeps_its_last_finished_round(fault, kind):
    def train(rounds):
        torch.manual_seed(0)
        modules.append(Breaking(2, 9))
        modules[-1].fault = fault
        return dt.simulate(
            modules[-1], nn.CrossEntropyLoss(), [(numbered(9),) * 2], rounds=rounds, batch_size=9
        )

    modules, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(kind) as caught:
        train(5)
    signal.signal(signal.SIGINT, handler)
    assert caught.value.history == train(2) and torch.equal(modules[0].weight, modules[1].weight)
    assert not [p for p in multiprocessing.active_children() if p.name.startswith("client")]


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, nodes, edges, graph):
        nodes = nodes.index_add(0, edges[1], nodes[edges[0]])
        return self.used(torch.zeros(int(graph.max()) + 1, 4).index_add(0, graph, nodes))


def join_graphs(samples):
    numbers = torch.arange(len(samples))
    inputs = [torch.cat([x for x, _ in samples]), torch.stack([3 * numbers, 3 * numbers + 1])]
    return [*inputs, numbers.repeat_interleave(3)], torch.tensor([y for _, y in samples])


def test_graph_batches_an_unused_layer_and_a_numpy_batch_size():
    module, graphs = Graphs(), [(torch.rand(3, 4), number % 2) for number in range(400)]
    before = copy.deepcopy(module)
    data = dt.TorchDataset(graphs, join_graphs)
    dt.simulate(module, nn.CrossEntropyLoss(), [data], rounds=1, batch_size=np.int64(300))
    assert torch.equal(module.spare.weight, before.spare.weight)
    assert not torch.equal(module.used.weight, before.used.weight)


def test_a_pair_from_split_and_options_without_effect(capsys):
    pair = dt.Pipe(numbered(100)).split([0.7, 0.3])
    with pytest.warns(UserWarning, match="nothing is private"):
        dt.simulate(nn.Linear(2, 100), nn.CrossEntropyLoss(), [pair], rounds=1, delta=1e-6)
    assert "client-1  70" in capsys.readouterr().out


class Recomputing(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_model_that_recomputes_a_layer():
    module = Recomputing(nn.Linear(2, 3), nn.Linear(3, 40))
    before = module[1].weight.detach().clone()
    dt.simulate(module, nn.CrossEntropyLoss(), [numbered(40)], rounds=1)
    assert not torch.equal(module[1].weight, before)
