"""What our code assumes of declearn, Opacus and torch, so that an upgrade fails loudly."""

import inspect
from unittest.mock import Mock

import pytest
import torch
from declearn import messaging
from declearn.aggregator import AveragingAggregator
from declearn.main import FederatedServer
from declearn.model.torch import TorchModel
from declearn.optimizer import Optimizer
from declearn.training import TrainingManager
from helpers import ByRow, numbered
from opacus import PrivacyEngine
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import nn
from torch.utils.data import DataLoader

import declearn_torchdata as dt


def manager(dataset):
    model = TorchModel(nn.Linear(2, 9), nn.CrossEntropyLoss())
    return TrainingManager(
        model, Optimizer(1.0), AveragingAggregator(), dt.TorchDataset(dataset), verbose=False
    )


def test_declearn_sends_the_repr_of_an_error():
    request = messaging.TrainRequest(1, None, {}, {"batch_size": 2}, 1)
    reply = manager(ByRow([(torch.ones(2), "secret")] * 2)).training_round(request)
    assert reply.message.startswith("DataTypeError(") and "secret" not in reply.message


def test_declearn_evaluates_on_the_training_data_without_other_data():
    request = messaging.EvaluationRequest(1, None, {"batch_size": 2}, None, None)
    assert manager(numbered(8)).evaluation_round(request).n_steps == 4


def test_a_row_of_weight_zero_gives_declearn_a_zero_gradient():
    batch = torch.ones(1, 2), torch.tensor([0]), torch.zeros(1)
    gradients = manager(numbered(8)).model.compute_batch_gradients(batch, max_norm=1.0)
    assert all((gradient == 0).all() for gradient in gradients.coefs.values())


def test_the_private_names_of_declearn_that_we_use():
    assert "_require_and_process_data_info" in inspect.getsource(FederatedServer.initialization)
    model = manager(numbered(8)).model
    assert model.get_weights(True).coefs.keys() == dict(model._raw_model.named_parameters()).keys()
    assert model._loss_fn.module.reduction == "none"


def test_opacus_keeps_our_loader_and_one_step_hook():
    module, loader = nn.Linear(2, 2), DataLoader(numbered(10), 3)
    engine = PrivacyEngine()
    module, optimizer, kept = engine.make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 1),
        data_loader=loader,
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
    )
    optimizer.attach_step_hook(engine.accountant.get_optimizer_hook_fn(sample_rate=0.3))
    module(torch.ones(3, 2)).sum().backward(), optimizer.step()
    assert kept is loader and engine.accountant.history == [(1, 0.3, 1)]


def test_ghost_clipping_asks_three_things_of_the_module_in_this_order():
    module = Mock(**{"get_clipping_coef.return_value": torch.ones(2)})
    DPTensorFastGradientClipping(module, Mock(), torch.ones(2, requires_grad=True)).backward()
    asked = [name for name, *_ in module.method_calls]
    assert asked == ["get_clipping_coef", "disable_hooks", "enable_hooks"]


def test_torch_tells_whether_a_backward_pass_is_running():
    x, tasks = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: tasks.append(torch._C._current_graph_task_id()))
    x.sum().backward()
    assert tasks[0] != -1 and torch._C._current_graph_task_id() == -1


@pytest.mark.parametrize("n", [1, 2, 1000, 100_003])
def test_randperm_uses_one_word_per_swap(n):
    one, other = (torch.Generator().manual_seed(1) for _ in range(2))
    torch.randperm(n, generator=one), torch.empty(n - 1, dtype=torch.int32).random_(generator=other)
    assert torch.equal(one.get_state(), other.get_state())


def test_the_layout_of_torchs_generator_state():
    words = torch.Generator().manual_seed(2**40 + 7).get_state().numpy()[24:].view("<u8")
    assert words[:2].tolist() == [7, (1812433253 * 7 + 1) % 2**32]
    assert words[623] and not words[624]


def test_a_worker_is_never_more_than_its_prefetch_ahead():
    data = dt.TorchDataset(numbered(600), num_workers=2)
    batches = data.generate_batches(3)
    held = [next(batches) for _ in range(200)]  # each was copied out of a reused slot
    assert torch.cat([y for _, y, _ in held]).tolist() == list(range(600))
    assert data._pool._loader._iterator._prefetch_factor == 2
