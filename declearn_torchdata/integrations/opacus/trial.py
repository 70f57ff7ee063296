"""Trial steps that find the models on which Opacus fails, or clips wrongly without saying so."""

import contextlib
import copy
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader

from ...columns.tree import leaves, snapshot
from ...errors import PrivacyError, warn
from ...privacy.sgd.clipping import ClippedSum, Method
from ...privacy.sgd.method_choice import agree
from ...privacy.sgd.model_checks import vet_model
from ...privacy.sgd.sample_loss import Rows, SampleLoss
from ...sampling.global_rng import seeded_globals
from .forward import describe, refuse_packed_sequences
from .ghost import survive_empty_draws

_TRIAL_CLIP_NORM = 1e-3


class _Probe(nn.Module):
    """A loss per sample for any output. The first call decides which tensors have a batch axis."""

    def __init__(self) -> None:
        super().__init__()
        self._batched: list[int] = []

    def forward(self, output: Any, _: Any = None) -> torch.Tensor:
        tensors = [tensor for tensor in leaves(output) if torch.is_tensor(tensor)]
        self._batched = self._batched or [
            i for i, tensor in enumerate(tensors) if tensor.shape[:1] == tensors[0].shape[:1]
        ]
        terms = [(tensors[i] + 1).sin().unsqueeze(-1).flatten(1).sum(1) for i in self._batched]
        return torch.stack(terms).sum(0)


class _FirstSampleProbe(_Probe):
    def forward(self, output: Any, _: Any = None) -> torch.Tensor:
        losses = super().forward(output)
        return losses * (torch.arange(len(losses), device=losses.device) == 0)


def vet_for_opacus(
    module: nn.Module, optimizer: torch.optim.Optimizer, row: Rows, mode: str, may_be_empty: bool
) -> None:
    """Take trial steps with Opacus on made-up rows, and see whether it clips each sample."""
    sample_loss, trial = vet_model(module, _Probe(), row)
    if trial is None:
        return
    if mode == "no_op":
        warn('With grad_sample_mode="no_op", the gradients that your loop computes are unchecked.')
        return
    stepped = {p for group in optimizer.param_groups for p in group["params"]}
    original, module = module, copy.deepcopy(module).train()
    if mode != "ghost" and stepped & set(sample_loss.trainable.values()):
        for theirs, ours in zip(original.parameters(), module.parameters(), strict=True):
            ours.requires_grad_(
                theirs.requires_grad and theirs in stepped
            )  # Opacus clips only these
    with _quietly():
        bounded = _bounds_one_sample(module, trial, mode)
    for layer in module.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
        elif isinstance(layer, nn.Embedding):
            layer.padding_idx = None  # Opacus counts that row's gradient too, within the clip norm
    if not bounded or _differs_from_loop(
        SampleLoss(module, _Probe(), sample_loss.copies), trial, mode
    ):
        raise PrivacyError(
            f"With grad_sample_mode={mode!r}, Opacus does not clip this model per sample. Keep "
            "the batch axis first at every trainable layer, and use weights only by calling "
            "their layer, or try another mode, or use PrivateTrainer."
        )
    try:
        if may_be_empty:
            with _quietly():
                _opacus_sum(module, trial.pick(slice(0)), mode, _Probe())
    except PrivacyError as error:
        raise PrivacyError(
            f"At this batch size some draws are empty, and this model fails on zero rows with "
            f"grad_sample_mode={mode!r}. Raise batch_size, try another mode, or use PrivateTrainer."
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with seeded_globals(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _bounds_one_sample(module: nn.Module, trial: Rows, mode: str) -> bool:
    """Unlike a comparison with the loop, this works on a model that is random."""
    gradients = _opacus_sum(module, trial, mode, _FirstSampleProbe()).values()
    norm = torch.stack([gradient.double().norm() for gradient in gradients]).norm()
    return not norm > 1.01 * _TRIAL_CLIP_NORM


def _differs_from_loop(sample_loss: SampleLoss, trial: Rows, mode: str) -> bool:
    loop = ClippedSum(sample_loss, _TRIAL_CLIP_NORM, Method.LOOP)
    try:
        with _quietly():
            sample_loss.loss(sample_loss.module(*snapshot(trial.inputs)))  # a whole batch first
            expected, again = loop(trial), loop(trial)
    except Exception as error:  # no fault of Opacus's step, as with a reentrant checkpoint
        warn(f"Opacus's clipping of this model could not be compared with a plain loop: {error}")
        return False
    if not agree(expected, again):  # the model is random
        return False
    with _quietly():
        return not agree(expected, _opacus_sum(sample_loss.module, trial, mode, _Probe()))


def _opacus_sum(module: nn.Module, rows: Rows, mode: str, loss: _Probe) -> dict[str, torch.Tensor]:
    module = copy.deepcopy(module)
    try:
        return _step(module, rows, mode, loss)
    except PrivacyError:
        raise
    except Exception as error:
        raise PrivacyError(
            f"With grad_sample_mode={mode!r}, a trial step of Opacus fails in the layer "
            f"{_culprit(module, error, len(rows.inputs[0]))}: {error}\nOpacus needs each trainable "
            "layer to be called on the whole batch, with no change in place to its output. Change "
            "or freeze that layer, or use PrivateTrainer, which has no such limits."
        ) from error


def _step(module: nn.Module, rows: Rows, mode: str, loss: _Probe) -> dict[str, torch.Tensor]:
    trainable = SampleLoss(module, loss).trainable
    private, optimizer, *criterion, _ = PrivacyEngine(accountant="rdp").make_private(
        module=module,
        optimizer=torch.optim.SGD(trainable.values(), lr=0),
        criterion=loss,
        data_loader=DataLoader([0]),  # type: ignore[arg-type]
        noise_multiplier=0,
        max_grad_norm=_TRIAL_CLIP_NORM,
        loss_reduction="sum",
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    survive_empty_draws(private)
    refuse_packed_sequences(module)
    output = private(*snapshot(rows.inputs))
    before = torch.get_rng_state()
    (criterion[0](output) if criterion else loss(output).sum()).backward()
    if not torch.equal(before, torch.get_rng_state()):
        raise PrivacyError(
            "The model draws random numbers in its backward pass, where they are not secret. "
            "Leave preserve_rng_state=True in its checkpoints, or use PrivateTrainer."
        )
    optimizer.step()
    return {name: p.grad for name, p in trainable.items() if p.grad is not None}


def _culprit(module: nn.Module, error: Exception, count: int) -> str:
    """Name the layer that Opacus rejects, that was running, or that lacks a result per sample."""
    names = {id(layer): describe(name, layer) for name, layer in module.named_modules()}
    rejected = [layer for layer in module.modules() if not ModuleValidator.is_valid(layer)]
    running = [
        frame.f_locals[name]
        for frame, _ in traceback.walk_tb(error.__traceback__)
        for name in ("self", "module")  # a layer's own method, or one of Opacus's hooks
        if "self" in frame.f_locals and id(frame.f_locals.get(name)) in names
    ]
    lacking = [
        layer
        for layer in module.modules()
        for p in layer.parameters(recurse=False)
        if hasattr(p, "grad_sample")
        and getattr(getattr(p, "_norm_sample", p.grad_sample), "shape", ())[:1] != (count,)
    ]
    return names[id((rejected or running or lacking or [module])[-1])]
