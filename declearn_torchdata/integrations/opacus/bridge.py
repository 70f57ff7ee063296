"""Hand our sampler to Opacus, and make its accounting describe that sampler."""

import math
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from torch import nn

from ...dataset import plan_of
from ...errors import OptionError, PrivacyError, warn, whole_number
from ...privacy.core.accounting import BOUNDING_ACCOUNTANTS, Budget
from ...privacy.sgd.calibration import calibrate
from ...privacy.sgd.noise import secret_generator
from ...privacy.sgd.sample_loss import Rows
from ...privacy.sgd.units import Units
from .clipping import check_clip_norms, guard_clipping
from .criterion import CriterionGuard
from .forward import guard_forward
from .ghost import GhostClipping, LossPerSample
from .trial import vet_for_opacus

_DISTRIBUTED = (DifferentiallyPrivateDistributedDataParallel, nn.parallel.DistributedDataParallel)
_NEGLIGIBLE = 1e-3
_DECIDED_HERE = {"data_loader", "noise_multiplier", "poisson_sampling"}


def make_private(
    engine: PrivacyEngine,
    *,
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Any,
    batch_size: int,
    epochs: int,
    target_epsilon: float,
    target_delta: float,
    max_grad_norm: float | list[float],
    drop_remainder: bool = True,
    pin_memory: bool = False,
    **opacus_options: Any,
) -> tuple[Any, ...]:
    """Do what Opacus's `engine.make_private_with_epsilon` does, with exact Poisson sampling.

    The noise, the accountant and the expected batch size all follow the real sampling rate,
    `batch_size / n`, and the real number of steps. The trained weights are (epsilon,
    delta)-differentially private at the values of `engine.get_epsilon`, for adding or removing one
    row, or one person if the data has `person` (Abadi et al., 2016, arXiv 1607.00133).

    That holds only if your loop takes one step on each batch, empty ones included, with a loss in
    which no sample affects another's term. docs/topics/privacy.md lists all the conditions.
    `PrivateTrainer` owns the step, and so does not depend on them.

    Parameters
    ----------
    engine:
        An Opacus `PrivacyEngine` with the `"rdp"` or `"prv"` accountant.
    module, optimizer:
        The model and its optimiser. A model in a distributed wrapper gets a loader that is shared
        among the ranks.
    data:
        A `TorchDataset`, or anything that one accepts.
    batch_size:
        The expected size of a batch, over all ranks.
    epochs, target_epsilon, target_delta:
        The noise is chosen so that this many epochs spend this budget. A loop that runs for longer
        spends more.
    max_grad_norm:
        The norm to which each sample's gradient is clipped, or a list of norms for per-layer
        clipping.
    drop_remainder, pin_memory:
        These are as in `TorchDataset.dataloader`.
    **opacus_options:
        These are passed to `engine.make_private`, such as `grad_sample_mode="ghost"`. Pass the
        loop's `criterion` in any mode, to have it checked.

    Returns
    -------
    The result is `(module, optimizer, loader)`. With ghost clipping, the criterion comes before the
    loader.

    Examples
    --------
    >>> import opacus
    >>> engine, model = opacus.PrivacyEngine(accountant="rdp"), torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> data = dt.TorchDataset({"x": torch.randn(500, 4), "y": torch.randn(500, 1)}, y="y")
    >>> plan = {"batch_size": 50, "epochs": 1, "target_epsilon": 3, "target_delta": 1e-5}
    >>> model, optimizer, loader = dt.make_private(
    ...     engine, module=model, optimizer=optimizer, data=data, max_grad_norm=1, **plan
    ... )
    >>> for x, y, w in loader:
    ...     optimizer.zero_grad()
    ...     torch.nn.functional.mse_loss(model(x), y).backward()
    ...     optimizer.step()
    >>> print(f"{engine.get_epsilon(1e-5):.1f}")
    3.0
    """
    accountant = engine.accountant.mechanism()
    _check_options(accountant, opacus_options)
    budget = Budget.parse((target_epsilon, target_delta), "(target_epsilon, target_delta)")
    epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
    check_clip_norms(max_grad_norm, optimizer, opacus_options.get("clipping", "flat"))
    units = Units(data)
    data = units.data
    plan_of(data).read(plan_of(data).probes)  # refuse now rows that cannot form one batch
    sharded = isinstance(module, _DISTRIBUTED)
    loader = data.dataloader(
        batch_size,
        drop_remainder=drop_remainder,
        poisson=True,
        distributed=sharded,
        pin_memory=pin_memory,
    )
    rate = batch_size / units.count
    if len(engine.accountant):
        warn("The engine has spent some budget already. target_epsilon comes on top of that.")
    if not engine.secure_mode and opacus_options.get("noise_generator") is None:
        # Opacus would draw from the global generator, which torch.manual_seed gives away.
        opacus_options["noise_generator"] = secret_generator(next(module.parameters()).device)
    steps = epochs * len(loader)
    ranks = torch.distributed.get_world_size() if sharded else 1
    mode = opacus_options.get("grad_sample_mode", "hooks")
    model = module.get_submodule("module") if sharded else module
    row = Rows.of(plan_of(data).synthetic_row, next(module.parameters()).device)
    own_loss = None if mode == "ghost" else opacus_options.get("criterion")
    loss_guard = CriterionGuard(own_loss, opacus_options.get("loss_reduction", "mean"), row.y)
    if opacus_options.get("batch_first", True):
        # The chance of any empty draw is at most this sum over steps and ranks.
        may_be_empty = steps * ranks * math.exp(-batch_size / ranks) > _NEGLIGIBLE
        vet_for_opacus(model, optimizer, row, mode, may_be_empty)
    loss = LossPerSample(opacus_options.pop("criterion", nn.CrossEntropyLoss()))
    private_module, private_optimizer, *criterion, _ = engine.make_private(
        module=module,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=calibrate(budget, rate, steps, accountant, as_opacus_reports=True),
        max_grad_norm=max_grad_norm,
        criterion=loss,
        poisson_sampling=False,  # or Opacus replaces the sampler with its own
        **opacus_options,
    )
    # Opacus assumed a rate of 1 / len(loader) for both of these.
    private_optimizer.attach_step_hook(engine.accountant.get_optimizer_hook_fn(sample_rate=rate))
    private_optimizer.expected_batch_size = batch_size / ranks if sharded else batch_size
    private_module.forbid_grad_accumulation()
    guard_forward(private_module, model)
    if criterion:
        GhostClipping(private_module, private_optimizer, *criterion)
    else:
        loss_guard.watch()
        guard_clipping(private_optimizer, loss_guard.check)
    return private_module, private_optimizer, *criterion, loader


def _check_options(accountant: str, options: dict[str, Any]) -> None:
    if accountant not in BOUNDING_ACCOUNTANTS:
        raise PrivacyError(
            f"The {accountant} accountant gives no upper bound on epsilon. Use rdp or prv."
        )
    if given := sorted(_DECIDED_HERE & options.keys()):
        raise OptionError(f"make_private sets {', '.join(given)} itself. Leave that out.")
    if options.get("clipping") == "adaptive" or "fsdp" in options.get("grad_sample_mode", ""):
        raise PrivacyError("The accounting here does not cover adaptive clipping or FSDP.")
