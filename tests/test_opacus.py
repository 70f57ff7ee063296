import copy
import functools
import math
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, numbered
from opacus import PrivacyEngine
from opacus.accountants import create_accountant
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.layers import DPGRU, DPLSTM, DPRNN
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from test_dp_gradients import Net
from test_poisson import assert_law, membership
from torch import nn
from torch.nn.functional import dropout
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.privacy.sgd.noise import secret_generator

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


@pytest.mark.filterwarnings("error:Opacus's clipping of this model")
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


MODES = {
    **{mode: {"grad_sample_mode": mode} for mode in ("hooks", "functorch", "ew", "ghost")},
    "per_layer": {"clipping": "per_layer"},
}


def prepared(module, data, mode="hooks", clip=0.1, **options):
    """Return what make_private does, for steps that leave the weights as they are."""
    count = len(list(module.parameters()))
    settings = {"epochs": 1, "target_epsilon": 3.0, "target_delta": 1e-5, "batch_size": len(data)}
    settings["max_grad_norm"] = [clip / count**0.5] * count if mode == "per_layer" else clip
    module, optimizer, *criterion, _ = dt.make_private(
        PrivacyEngine(accountant="rdp"),
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), lr=0),
        data=data,
        **settings | MODES[mode] | options,
    )
    loss = criterion[0] if criterion else options.get("criterion", nn.CrossEntropyLoss())
    return module, optimizer, loss


def clipped_sum(parts, x, y, pieces=1):
    module, optimizer, loss = parts
    for i, (inputs, labels) in enumerate(zip(x.chunk(pieces), y.chunk(pieces), strict=True)):
        optimizer.signal_skip_step(i < pieces - 1)  # as BatchMemoryManager does
        optimizer.zero_grad()
        loss(module(inputs), labels).backward()
        optimizer.step()
    return torch.cat([p.summed_grad.flatten() for p in optimizer.params])


@pytest.fixture
def any_noise(monkeypatch):
    monkeypatch.setattr(
        "declearn_torchdata.integrations.opacus.bridge.calibrate", lambda *_, **__: 1.0
    )


quick = pytest.mark.usefixtures("any_noise")


@quick
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
def test_a_sample_whose_gradient_is_not_finite_counts_as_zero(mode, value):
    module = Net(  # at zero the loss is finite, and so are the later layers' gradients
        lambda m, x: m.c(m.b(m.a(x).abs().sqrt())),
        a=nn.Linear(4, 3, bias=False),
        b=nn.LayerNorm(3),
        c=nn.Linear(3, 2),
    )
    data = rows(12)
    parts, (x, y) = prepared(module, data, mode), data.tensors
    expected = clipped_sum(parts, x[1:], y[1:])
    x[0] = value
    for pieces in (1, 3):
        torch.testing.assert_close(clipped_sum(parts, x, y, pieces), expected)
    assert not clipped_sum(parts, x[:1], y[:1]).any()
    assert all(p.isfinite().all() for p in module.parameters())


@quick
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ghost_clipping_drops_a_bad_label_in_every_kind_of_layer(reduction):
    module = Net(
        lambda m, ids: m.out(m.gru(m.conv(m.embed(ids)))[0][:, -1]),
        embed=nn.Embedding(5, 4, padding_idx=0),
        conv=nn.Conv1d(3, 3, 2),
        gru=DPGRU(3, 2, batch_first=True),
        out=nn.Linear(2, 1),
    )
    x, y = torch.randint(5, (12, 3)), torch.randn(12, 1)
    options = {"criterion": nn.MSELoss(reduction=reduction), "loss_reduction": reduction}
    parts = prepared(module, TensorDataset(x, y), "ghost", clip=2.0, **options)
    expected = clipped_sum(parts, x[:-1], y[:-1])
    y[-1] = math.nan
    torch.testing.assert_close(clipped_sum(parts, x, y), expected)


WEIGHT = torch.tensor([1.0, 100.0])


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(WEIGHT),
        nn.NLLLoss(WEIGHT),
        nn.CrossEntropyLoss(ignore_index=0),
        Net(lambda m, x, y: m.inner(x, y), inner=nn.NLLLoss(ignore_index=0)),
        functools.partial(nn.functional.cross_entropy, weight=WEIGHT),
        nn.CrossEntropyLoss(reduction="sum"),
    ],
)
def test_a_criterion_that_scales_by_the_batch_is_refused(criterion):
    with pytest.raises(ValueError, match='loss_reduction="sum"'):
        prepared(nn.Linear(4, 2), rows(12), criterion=criterion)


@quick
def test_an_ignored_target_is_refused_in_the_private_step_only():
    data, criterion = rows(12), nn.CrossEntropyLoss()
    parts, (x, y) = prepared(nn.Linear(4, 2), data, criterion=criterion), data.tensors
    clipped_sum(parts, x, y)
    y[0] = -100
    with pytest.raises(ValueError, match="PrivateTrainer"):
        clipped_sum(parts, x, y)
    pickle.loads(pickle.dumps(criterion))(nn.Linear(4, 2)(x), y).backward()


@quick
@pytest.mark.parametrize(("mode", "reduction"), [("hooks", "sum"), ("ghost", "mean")])
def test_class_weights_that_are_accepted_move_the_sum_by_one_norm(mode, reduction):
    x, y = torch.randn(1, 4).repeat(40, 1), (torch.arange(40) == 0).long()
    options = {"criterion": nn.CrossEntropyLoss(WEIGHT, reduction=reduction)}
    parts = prepared(
        nn.Linear(4, 2), TensorDataset(x, y), mode, 5.0, loss_reduction=reduction, **options
    )
    moved = clipped_sum(parts, x, y) - clipped_sum(parts, x[1:], y[1:])
    assert moved.norm() == pytest.approx(5, rel=1e-3)


@quick
@pytest.mark.parametrize("kind", [DPRNN, DPGRU, DPLSTM])
def test_a_packed_sequence_is_refused_in_the_trial_and_in_the_loop(kind):
    def pack(x):
        return pack_padded_sequence(x, [3] * len(x), batch_first=True, enforce_sorted=False)

    x = torch.randn(12, 3, 4)
    with pytest.raises(ValueError, match="'rnn' gets a PackedSequence"):
        prepared(Net(lambda m, x: m.rnn(pack(x))[0].data.view(3, -1, 2)[-1], rnn=kind(4, 2)), x)
    module, *_ = prepared(kind(4, 2, batch_first=True), x)
    with pytest.raises(ValueError, match="PackedSequence"):
        module(input=pack(x))
    module.eval()(pack(x))
    module.to_standard_module().train()(pack(x))


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda m, x: m.a(x) + m.odd(torch.arange(1)), nn.Embedding(1, 2)),
        (lambda m, x: m.odd(m.a(x)), nn.ReLU(inplace=True)),
        (lambda m, x: m.a(x), nn.Linear(2, 2)),
        (lambda m, x: m.odd(m.a(x)[:, None])[0], nn.GRU(2, 2, batch_first=True)),
    ],
)
def test_a_failed_trial_step_is_refused_with_the_layers_name(mode, function, layer):
    module = Net(function, odd=layer, a=nn.Linear(4, 2))
    with pytest.raises(ValueError, match=f"(?s){type(layer).__name__} at 'odd'.*PrivateTrainer"):
        prepared(module, rows(12), mode)


@quick
def test_a_model_that_opacus_can_train_is_not_refused_for_the_trials_sake():
    with pytest.warns(UserWarning, match="does not run on made-up rows"):
        prepared(nn.Linear(2, 2), rows(12))
    module = Net(lambda m, x: m.a(x), a=nn.Linear(4, 2), unused=nn.Linear(2, 2))
    settings = {"epochs": 1, "target_epsilon": 3, "target_delta": 1e-5, "max_grad_norm": 1}
    optimizer = torch.optim.SGD(module.a.parameters(), 1)
    dt.make_private(
        PrivacyEngine(), module=module, optimizer=optimizer, data=rows(12), batch_size=6, **settings
    )


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "1", None])
def test_every_number_is_checked_before_the_model_is_touched(value):
    module, data = nn.Linear(4, 2), rows(12)
    for name in ("max_grad_norm", "epochs", "batch_size", "target_epsilon", "target_delta"):
        with pytest.raises(ValueError, match=name):
            prepared(module, data, **{name: value})
    for norms in ([1.0, value], [1.0], value):
        with pytest.raises(ValueError, match="max_grad_norm"):
            prepared(module, data, "per_layer", max_grad_norm=norms)
    assert not hasattr(module.weight, "grad_sample")


@quick
@pytest.mark.parametrize("mode", ["hooks", "ghost", "per_layer"])
def test_the_clipping_follows_a_scheduler(mode):
    data = rows(12)
    parts, (x, y) = prepared(nn.Linear(4, 2), data, mode, clip=0.01), data.tensors
    scheduler = ExponentialGradClip(parts[1], gamma=0.5)
    for norm in (0.01, 0.005, 0.0025):
        assert clipped_sum(parts, x[:1], y[:1]).norm() == pytest.approx(norm, rel=1e-3)
        scheduler.step()
    module, optimizer, loss = parts
    optimizer.signal_skip_step()
    optimizer.zero_grad(), loss(module(x), y).backward(), optimizer.step(), scheduler.step()
    with pytest.raises(ValueError, match="larger norm than its noise"):
        clipped_sum(parts, x, y)
    optimizer.max_grad_norm = 0
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        clipped_sum(parts, x, y)


@quick
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_a_noise_scheduler_is_accounted_at_the_noise_that_it_adds(mode):
    module, data = nn.Linear(5000, 2), TensorDataset(torch.zeros(10, 5000), torch.zeros(10).long())
    engine, optimizer, _, step = private(module, data, batch_size=10, grad_sample_mode=mode)
    scheduler = ExponentialNoise(optimizer, gamma=0.5)
    for sigma in (1, 0.5, 0.25):
        step(data.tensors), scheduler.step()
        assert engine.accountant.history[-1] == (sigma, 1, 1)
        assert module.weight.grad.std() * 10 == pytest.approx(sigma, rel=0.05)


def global_draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def seed_globals():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)


@quick
@pytest.mark.parametrize(
    "options", [{"mode": "hooks"}, {"mode": "ew"}, {"mode": "ghost"}, {"wrap_model": False}]
)
def test_draws_in_forward_are_secret_and_leave_the_generators_alone(options):
    drawn, errors, data = [], [], rows(12)

    def forward(m, x):
        drawn.append(global_draws())
        if errors:
            raise errors.pop()
        return m.a(x)

    model = Net(forward, a=nn.Linear(4, 2))
    wrapper, *_ = prepared(model, data, **options)
    module, x = wrapper if callable(wrapper) else model, data.tensors[0]
    seed_globals()
    known = global_draws()
    seed_globals(), drawn.clear()
    with torch.no_grad():
        module(x), module(x)
    for error in (RuntimeError, KeyboardInterrupt):
        errors.append(error)
        with pytest.raises(error):
            module(x)
    assert global_draws() == known and len({*np.ravel(drawn), *known}) == 15
    seed_globals(), model.eval()(x)
    assert drawn[-1] == known
    wrapper.cleanup(), seed_globals(), model.train()(x)
    assert drawn[-1] == known


@quick
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_a_checkpoint_replays_the_secret_dropout(mode):
    masks, data = [], rows(12)

    def build(**options):
        def forward(m, x):
            def block(h):
                masks.append(m.drop(torch.ones_like(h)))
                return m.b(h * masks[-1])

            return checkpoint(block, m.a(x), use_reentrant=True, **options)

        return Net(forward, a=nn.Linear(4, 8), drop=nn.Dropout(), b=nn.Linear(8, 2))

    parts, (x, y) = prepared(build(), data, mode), data.tensors
    masks.clear()
    before = torch.get_rng_state()
    clipped_sum(parts, x, y)
    assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="around the whole"):
        checkpoint(parts[0], x.clone().requires_grad_(), use_reentrant=True).sum().backward()
    with pytest.raises(ValueError, match="preserve_rng_state"):
        prepared(build(preserve_rng_state=False), data, mode)


@quick
@pytest.mark.parametrize("mode", ["hooks", "ew", "ghost"])
def test_a_private_module_can_be_copied_and_saved(mode):
    module, *_ = prepared(nn.Sequential(nn.Linear(4, 2)), rows(12), mode)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with torch.no_grad():
            for parameter in twin.parameters():
                parameter.zero_()
            assert not twin(torch.ones(1, 4)).any() and module(torch.ones(1, 4)).any()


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
    for mode in ("hooks", "ghost", "per_layer"):
        module = nn.Linear(5000, 2, bias=False)
        wrapped = DifferentiallyPrivateDistributedDataParallel(module)
        start, blank = (
            module.weight.clone(),
            TensorDataset(torch.zeros(20, 5000), torch.zeros(20).long()),
        )
        blank.tensors[0][::2, 0] = math.nan
        engine, _, loader, step = private(
            wrapped,
            blank,
            batch_size=2,
            epochs=1,
            max_grad_norm=[1.0] if mode == "per_layer" else 1.0,
            **MODES[mode],
        )
        for batch in loader:
            step(batch)
        found[mode] = (module.weight - start).detach(), engine.accountant.history
    torch.save(found, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.real_entropy  # or the forked ranks would draw the same secrets
def test_two_gloo_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_job, args=(r, tmp_path), daemon=True) for r in range(2)]
    for process in ranks:
        process.start()
    assert [process.join(120) or process.exitcode for process in ranks] == [0, 0]
    one, other = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    unions = [a + b for a, b in zip(one["poisson"], other["poisson"], strict=True)]
    assert [] in one["poisson"] and all(len(set(union)) == len(union) for union in unions)
    assert_law(membership(unions, 5).tolist(), 5, 0.4)
    assert list(map(len, other["shuffled"])) == [2, 2, 0]
    assert sorted(sum(one["shuffled"] + other["shuffled"], [])) == list(range(9))
    for mode in ("hooks", "ghost", "per_layer"):
        assert_same(one[mode], other[mode])
        accountant = create_accountant("rdp")
        update, accountant.history = one[mode]
        ((sigma, rate, steps),) = accountant.history
        assert (rate, steps) == (0.1, 10) and 2.98 < accountant.get_epsilon(1e-5) <= 3
        assert update.std() == pytest.approx(sigma * 10**0.5 / 2, rel=0.05)
