"""PrivateTrainer in real loops: resumed, validated, misused, and shared among ranks."""

import copy
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from test_trainer import NO_NOISE, rows, trainer
from torch import nn
from torch.utils.data import TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError, OptionError, PrivacyError
from declearn_torchdata.privacy.core.accounting.gaussian import delta_of
from declearn_torchdata.privacy.core.ledger import entries_of
from declearn_torchdata.privacy.sgd import trainer as trainer_module


def is_right(output, y):
    return output.argmax(dim=1) == y


def test_a_saved_state_resumes_the_budget_and_opens_by_default(tmp_path):
    first = trainer()
    list(first.gradients(3))
    first.evaluate(rows(), is_right, epsilon=1)
    torch.save({"state": first.state_dict(), "spent": first.spent()}, tmp_path / "saved.pt")
    assert b"declearn_torchdata" not in (tmp_path / "saved.pt").read_bytes()
    saved, second = torch.load(tmp_path / "saved.pt"), trainer()
    assert (*saved["spent"].tolist(), saved["spent"].unit) == (*first.spent(), "row")
    assert pickle.loads(pickle.dumps(first.spent())) == copy.deepcopy(first.spent())
    second.load_state_dict(saved["state"])
    assert second.spent() == first.spent() and list(second.gradients()) == [1, 2]
    second.load_state_dict(saved["state"])
    assert second.steps_left == 0


@pytest.mark.real_entropy
def test_a_state_holds_nothing_of_the_draws_and_a_resumed_run_draws_afresh():
    def gradient(state=None):
        with pytest.warns(UserWarning, match="has a seed"):
            one = trainer(model, dt.TorchDataset(data, seed=1), epsilon=None, **NO_NOISE)
        if state:
            one.load_state_dict(state)
        next(one.gradients())
        return one.state_dict(), model.weight.grad

    model, data = nn.Linear(4, 3), rows()
    state, first = gradient()
    assert state.keys() == {"format", "version", "run", "ledger"}
    assert torch.allclose(gradient()[1], first) and not torch.allclose(gradient(state)[1], first)


def test_a_state_of_another_plan_or_run_is_refused(tmp_path):
    state = trainer().state_dict()
    with pytest.raises(PrivacyError, match="other settings .*steps"):
        trainer(steps=6).load_state_dict(state)
    with pytest.raises(OptionError, match="Pass that name"):
        trainer(ledger=tmp_path / "ledger.json", run="mine").load_state_dict(state)
    with pytest.raises(DataError, match="damaged"):
        trainer().load_state_dict(state | {"ledger": "{"})


def test_a_person_moves_a_validation_sum_by_a_half_at_most(monkeypatch):
    monkeypatch.setattr(trainer_module, "rounded_gaussian", lambda *_: [0])

    def served(values, persons):
        table = {"x": torch.zeros(len(values), 4), "y": torch.tensor(values), "id": persons}
        return dt.TorchDataset(table, x="x", y="y", person="id")

    one = trainer(nn.Linear(4, 1), served([0.0] * 20, [*range(20)]), lambda out, y: out.sum())
    mean = one.evaluate(served([1.0, 0, 0, 0, 1], [1, 1, 1, 1, 2]), lambda _, y: y, epsilon=1)
    assert mean == pytest.approx((0.25 + 1) / 2)
    with pytest.warns(UserWarning, match="clipped"):
        assert one.evaluate(
            served([1e9, 1e9, 0], [1, 1, 2]), lambda _, y: y, epsilon=1
        ) == pytest.approx(0.5)


def test_a_validation_figure_has_the_noise_that_the_ledger_records(monkeypatch):
    ledger, drawn, real = dt.Ledger(None), [], trainer_module.rounded_gaussian
    monkeypatch.setattr(
        trainer_module,
        "rounded_gaussian",
        lambda *a: drawn.append((a[1] / a[2], *(v := real(*a)))) or v,
    )
    one, valid = trainer(ledger=ledger, max_budget=(3, 1e-5)), rows(1000)
    figure = one.evaluate(valid, lambda output, y: y * 0 + 0.25, epsilon=0.3)
    ((noise, value),), entry = drawn, [*entries_of(ledger).values()][-1]
    assert figure == pytest.approx(0.25 + value / 2**35 / 1000) and value
    assert (entry.kind, entry.history) == ("evaluation", (pytest.approx(noise), 1, 1))
    assert 0.9e-5 < delta_of(1 / noise, 0.3) < 1e-5
    with pytest.raises(PrivacyError, match="max_budget"):
        one.evaluate(valid, is_right, epsilon=4)
    with pytest.raises(OptionError, match="made-up row with IndexError"):
        one.evaluate(valid, lambda output, y: output[:, 7], epsilon=0.1)
    assert sum(entry.steps for entry in entries_of(ledger).values()) == 1


@pytest.mark.parametrize("clears", [False, True])
def test_a_stray_backward_is_stopped_before_the_weights_move(clears):
    model, (x, _) = nn.Linear(4, 3), rows().tensors
    optimizer, one = torch.optim.SGD(model.parameters(), lr=1), trainer(model)
    for _ in one.gradients(2):
        torch.autograd.grad(model.weight.square().sum(), model.weight)
        optimizer.step()
        model(x).sum().backward()
    before, _ = model.weight.clone(), next(one.gradients(1))
    if clears:
        optimizer.zero_grad()
    model(x).sum().backward()
    with pytest.raises(PrivacyError, match="raw gradients"):
        optimizer.step()
    assert torch.equal(model.weight, before)
    with pytest.raises(PrivacyError, match="raw gradients"):
        for _ in one.gradients():
            model(x).sum().backward()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_is_refused_before_the_step_and_not_after(set_to_none):
    model = nn.Linear(4, 3)
    optimizer, one = torch.optim.SGD(model.parameters(), lr=1), trainer(model)
    for _ in one.gradients(2):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    with pytest.raises(OptionError, match="thrown away"):
        for _ in one.gradients():
            optimizer.zero_grad(set_to_none)
            optimizer.step()
    assert one.steps_left == 2


def test_a_loop_that_was_left_does_not_stop_ordinary_training():
    model = nn.Linear(4, 3)
    optimizer, one = torch.optim.SGD(model.parameters(), lr=1), trainer(model)
    for _ in one.gradients():
        break
    before = model.bias.detach().clone()
    optimizer.zero_grad()
    model(torch.zeros(1, 4)).sum().backward()
    optimizer.step()
    assert torch.allclose(model.bias, before - 1)


def test_a_trainer_can_be_pickled_after_its_steps():
    one = trainer(loss=nn.CrossEntropyLoss())
    list(one.gradients())
    assert pickle.loads(pickle.dumps(one)).spent() == one.spent()


def persons():
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(30, 4, generator=draws)
    table = {"x": x, "y": x[:, :3].argmax(1), "id": torch.arange(30) // 3}
    return dt.TorchDataset(table, x="x", y="y", person="id")


def as_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    found, model = {}, nn.Linear(4, 3)
    whole = trainer(model, persons(), epsilon=None, distributed=True, **NO_NOISE)
    next(whole.gradients())
    found["whole"] = copy.deepcopy(model), model.weight.grad

    wrapped = nn.parallel.DistributedDataParallel(model)
    one = trainer(wrapped, persons(), batch_size=1, steps=12, ledger=folder / "ledger.json")
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=1)
    for _ in one.gradients():  # most of these draws leave a rank with nobody
        optimizer.step()
    figure = one.evaluate(persons(), is_right, epsilon=8)
    found["trained"] = model.weight.tolist(), figure, tuple(one.spent())

    wide, blank = nn.Linear(5000, 3), TensorDataset(torch.zeros(1, 5000), torch.zeros(1).long())
    options = {"batch_size": 1, "epsilon": None, "noise_multiplier": 2, "distributed": True}
    next(trainer(wide, blank, **options).gradients())
    found["noise"] = wide.weight.grad

    with pytest.raises(OptionError, match="differ in: data"):
        trainer(data=dt.Pipe(rows()).map(lambda row: row), distributed=True)
    with pytest.raises(OptionError, match="Take that wrapper off"):
        trainer(nn.Sequential(wrapped))
    first, resumed = (trainer(data=persons(), distributed=True) for _ in range(2))
    list(first.gradients(3))
    if not rank:
        resumed.load_state_dict(first.state_dict())
    assert list(resumed.gradients()) == [1, 2] and resumed.spent()[0] > 2.9
    with pytest.raises(PrivacyError if rank == 0 else RuntimeError, match="max_budget|Another"):
        trainer(data=persons(), distributed=True, max_budget=(1, 1e-5))

    dying = trainer(model := nn.Linear(4, 3), persons(), distributed=True)
    torch.save(found, folder / f"{rank}.pt")
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError):
        next(dying.gradients())
    assert model.weight.grad is None


def test_two_ranks_take_one_step_together(tmp_path):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=as_rank, args=(n, tmp_path), daemon=True) for n in range(2)]
    for process in ranks:
        process.start()
    assert [process.join(120) or process.exitcode for process in ranks] == [0, 0]
    one, other = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    model = one["whole"][0]
    next(trainer(model, persons(), epsilon=None, **NO_NOISE).gradients())
    assert torch.allclose(model.weight.grad, one["whole"][1], atol=1e-6)
    assert torch.equal(one["whole"][1], other["whole"][1]) and one["trained"] == other["trained"]
    steps = [entry.steps for entry in entries_of(dt.Ledger(tmp_path / "ledger.json")).values()]
    assert steps == [12, 1] and one["trained"][2][0] > 8
    assert np.std(one["noise"].numpy()) == pytest.approx(2, rel=0.03)
