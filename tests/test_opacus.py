import multiprocessing

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, numbered
from opacus import PrivacyEngine
from opacus.accountants import create_accountant
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.layers import DPGRU
from opacus.utils.batch_memory_manager import BatchMemoryManager
from test_dp_gradients import Net
from test_poisson import assert_law, membership
from torch import nn
from torch.nn.functional import dropout
from torch.utils.data import DataLoader, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.privacy.noise import secret_generator

pytestmark = pytest.mark.filterwarnings("ignore:The training data has a seed")


def private(module, data, accountant="rdp", **options):
    engine = PrivacyEngine(accountant=accountant)
    settings = {"epochs": 2, "target_epsilon": 3.0, "target_delta": 1e-5, "max_grad_norm": 1.0}
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    module, optimizer, *criterion, loader = dt.make_private(
        engine, module=module, optimizer=optimizer, data=data, **settings | options
    )
    loss = criterion[0] if criterion else options.get("criterion", nn.CrossEntropyLoss())

    def step(batch):
        optimizer.zero_grad()
        loss(module(batch[0]), batch[1]).backward()
        optimizer.step()

    return engine, optimizer, loader, step


def rows(n):
    return TensorDataset(torch.randn(n, 4), torch.randint(2, (n,)))


def test_the_loader_is_a_real_one_with_the_same_batches():
    loader = dt.TorchDataset(numbered(10), seed=0).dataloader(4, True, False)
    twin = dt.TorchDataset(numbered(10), seed=0)
    assert type(loader) is DataLoader and (len(loader), len(loader.dataset)) == (3, 10)
    for _ in range(2):
        assert_same(list(loader), list(twin.generate_batches(4, True, False)))
    assert_same(loader.collate_fn([loader.dataset[0]]), next(twin.generate_batches(1)))


@pytest.mark.parametrize(
    ("accountant", "mode", "physical"),
    [("rdp", "hooks", None), ("prv", "hooks", 64), ("rdp", "ghost", None), ("rdp", "ghost", 64)],
)
def test_it_samples_and_accounts_at_the_real_rate(accountant, mode, physical):
    data = dt.TorchDataset(rows(1000), seed=0)
    engine, optimizer, loader, step = private(
        nn.Linear(4, 2), data, accountant, batch_size=300, epochs=10, grad_sample_mode=mode
    )
    if physical:
        manager = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=physical, optimizer=optimizer
        )
        loader = manager.__enter__()
    sizes = [step(batch) or len(batch[0]) for _ in range(10) for batch in loader]
    assert sum(sizes) / 30 == pytest.approx(300, abs=10) and max(sizes) <= (physical or 400)
    assert engine.accountant.history == [(optimizer.noise_multiplier, 0.3, 30)]
    assert optimizer.expected_batch_size == 300 and 2.98 < engine.get_epsilon(1e-5) <= 3


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_empty_draws_are_counted_noise_only_steps(mode):
    module = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 2, 2), nn.Flatten(), nn.Linear(6, 2))
    data = dt.TorchDataset(TensorDataset(torch.randint(5, (20, 3)), torch.zeros(20).long()), seed=0)
    engine, _, loader, step = private(module, data, batch_size=1, grad_sample_mode=mode)
    sizes = []
    for batch in loader:
        before = module[3].weight.clone()
        step(batch)
        sizes.append(len(batch[0]))
        assert module[3].weight.isfinite().all() and (module[3].weight != before).all()
    assert 0 in sizes and engine.accountant.history[0][2] == 20


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_an_embedding_with_a_padding_row_is_clipped(mode):
    module = nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))
    data = TensorDataset(torch.tensor([[1, 0, 0]] * 20), torch.zeros(20).long())
    _, optimizer, _, step = private(
        module, data, batch_size=20, max_grad_norm=0.01, grad_sample_mode=mode
    )
    optimizer.noise_multiplier = 0
    step(data.tensors)
    assert 0.005 < torch.cat([p.grad.flatten() for p in module.parameters()]).norm() <= 0.01


@pytest.mark.filterwarnings("error:The model does not run")
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_model_may_return_its_recurrent_state(layers):
    module = DPGRU(4, 2, layers, batch_first=True)
    assert private(module, torch.randn(40, 5, 4), batch_size=20)


def test_ghost_clipping_bounds_a_loss_with_an_axis():
    module = nn.Linear(4, 1, bias=False)
    x = torch.cat([torch.full((1, 4), 100.0), torch.zeros(19, 4)])
    data = TensorDataset(x, torch.full((20, 1), 1e3))
    _, optimizer, _, step = private(
        module, data, batch_size=20, grad_sample_mode="ghost", criterion=nn.MSELoss()
    )
    optimizer.noise_multiplier = 0
    step(data.tensors)
    assert module.weight.grad.norm() * 20 == pytest.approx(1, rel=1e-4)
    with pytest.raises(ValueError, match="criterion that make_private returned"):
        optimizer.zero_grad(), module(x).sum().backward(), optimizer.step()


@pytest.mark.real_entropy
def test_the_global_seed_does_not_fix_the_noise():
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        module, data = nn.Linear(4, 2), rows(10)
        private(module, data, batch_size=10)[3](data.tensors)
        weights.append(module.weight)
    assert not torch.allclose(*weights)
    generator = secret_generator(torch.device("cpu"))
    from_seed_alone = torch.Generator().manual_seed(generator.initial_seed())
    assert torch.rand(1, generator=generator) != torch.rand(1, generator=from_seed_alone)
    assert torch.randn(10**5, generator=generator).std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda m, x: m.a(x.view(-1, 2)).view(len(x), -1), {}, "does not clip"),
        (lambda m, x: m.a(x[:, :2]) @ m.a.weight, {"grad_sample_mode": "ghost"}, "does not clip"),
        (lambda m, x: dropout(m.a(x.view(-1, 2)), 0.1).view(len(x), -1), {}, "does not clip"),
        (lambda m, x: m.a(x.view(-1, 2)).view(len(x), -1).sum(1).squeeze(), {}, "does not clip"),
        (lambda m, x: m.a(x[:, :2] - x.mean()), {}, "mixes samples"),
        (lambda m, x: m.a(x.view(len(x), -1)[:, :2]), {"batch_size": 1}, "zero rows"),
        (None, {"accountant": "gdp"}, "no upper bound"),
        (None, {"poisson_sampling": True}, "poisson_sampling"),
        (None, {"target_delta": 0}, "delta"),
    ],
)
def test_what_would_make_epsilon_untrue_is_refused(function, options, words):
    with pytest.raises(ValueError, match=words):
        private(Net(function, a=nn.Linear(2, 2)), rows(50), **{"batch_size": 25} | options)


@pytest.mark.filterwarnings("error:A trial step failed")
@pytest.mark.parametrize("mode", ["hooks", "ghost", "functorch"])
def test_a_random_model_that_squeezes_is_accepted(mode):
    module = Net(lambda m, x: m.a(dropout(x, 0.1)).squeeze(), a=nn.Linear(4, 1))
    assert private(module, rows(50), batch_size=25, grad_sample_mode=mode)


def test_gradient_accumulation_is_refused():
    module, data = nn.Linear(4, 2), rows(20)
    private(module, data, batch_size=20)
    with pytest.raises(ValueError, match="accumulation"):
        for _ in range(2):
            module(data.tensors[0]).sum().backward()


def rank_job(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)

    def epochs(data, count, *arguments, **options):
        loader = data.dataloader(*arguments, distributed=True, **options)
        return [y.tolist() for _ in range(count) for _, y, _ in loader]

    found = {
        "poisson": epochs(dt.TorchDataset(numbered(5), seed=3), 2000, 2, poisson=True),
        "shuffled": epochs(dt.TorchDataset(numbered(9)), 1, 4, True, False),
    }
    with pytest.raises(ValueError, match="Every rank"):
        epochs(dt.TorchDataset(numbered(5 + rank)), 1, 2)
    for mode in ("hooks", "ghost"):
        module = nn.Linear(5000, 2, bias=False)
        wrapped = DifferentiallyPrivateDistributedDataParallel(module)
        start, blank = (
            module.weight.clone(),
            TensorDataset(torch.zeros(20, 5000), torch.zeros(20).long()),
        )
        engine, _, loader, step = private(
            wrapped, blank, batch_size=2, epochs=1, grad_sample_mode=mode
        )
        for batch in loader:
            step(batch)
        found[mode] = (module.weight - start).detach(), engine.accountant.history
    torch.save(found, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_two_gloo_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=rank_job, args=(r, tmp_path), daemon=True) for r in range(2)]
    for process in ranks:
        process.start()
    assert [process.join(120) or process.exitcode for process in ranks] == [0, 0]
    one, other = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    unions = [a + b for a, b in zip(one["poisson"], other["poisson"], strict=True)]
    assert [] in one["poisson"] and all(len(set(union)) == len(union) for union in unions)
    assert_law(membership(unions, 5).tolist(), 5, 0.4)
    assert list(map(len, other["shuffled"])) == [2, 2, 0]
    assert sorted(sum(one["shuffled"] + other["shuffled"], [])) == list(range(9))
    for mode in ("hooks", "ghost"):
        assert_same(one[mode], other[mode])
        accountant = create_accountant("rdp")
        update, accountant.history = one[mode]
        ((sigma, rate, steps),) = accountant.history
        assert (rate, steps) == (0.1, 10) and 2.98 < accountant.get_epsilon(1e-5) <= 3
        assert update.std() == pytest.approx(sigma * 10**0.5 / 2, rel=0.05)
