"""Guards against the cases in which Opacus fails, or clips wrongly without saying so."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader

from ..columns.tree import leaves, snapshot
from ..errors import PrivacyError, warn
from ..sampling.global_rng import seeded_globals
from .clipping import ClippedSum, Method, agree
from .model_checks import vet_model
from .sample_loss import Rows, SampleLoss

_TRIAL_CLIP_NORM = 1e-3


class LossPerSample(nn.Module):
    """Gives ghost clipping one loss per sample.

    Opacus multiplies the losses by a `(batch,)` vector of clip factors. Against a `(batch, 1)`
    loss that broadcasts to a square, and the gradients are no longer clipped.
    """

    def __init__(self, criterion: Any) -> None:
        super().__init__()
        self.criterion = criterion
        self.reduction = self._own_reduction = getattr(criterion, "reduction", "mean")
        self.ignore_index = getattr(criterion, "ignore_index", None)
        self._used = False

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.criterion.reduction = self.reduction
        try:
            loss = self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = self._own_reduction
        self._used = self._used or loss.requires_grad
        if self.reduction != "none" or loss.ndim == 1:
            return loss
        if loss.ndim == 0:
            raise PrivacyError('With reduction="none", the criterion must give a loss per sample.')
        return loss.flatten(1).sum(1) if self._own_reduction == "sum" else loss.flatten(1).mean(1)

    def guarding(self, step_hook: Callable[[Any], None]) -> Callable[[Any], None]:
        """Refuse a step whose loss bypassed this criterion, and so was never clipped."""

        def hook(optimizer: Any) -> None:
            if not self._used:
                raise PrivacyError(
                    "Ghost clipping happens in the criterion that make_private returned. Compute "
                    "the loss with that one."
                )
            self._used = False
            step_hook(optimizer)

        return hook


def survive_empty_draws(private_module: Any) -> None:
    """Some of ghost clipping's norm functions fail on zero rows."""
    if samplers := getattr(private_module, "NORM_SAMPLERS", None):
        private_module.NORM_SAMPLERS = {
            kind: functools.partial(_norms_or_none, sampler) for kind, sampler in samplers.items()
        }


def _norms_or_none(sampler: Any, layer: nn.Module, inputs: Any, backprops: torch.Tensor) -> Any:
    if len(backprops):
        return sampler(layer, inputs, backprops)
    return {p: backprops.new_zeros(0) for p in layer.parameters(recurse=False)}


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


def vet_for_opacus(module: nn.Module, row: Rows, mode: str, may_be_empty: bool) -> None:
    """Take trial steps with Opacus on made-up rows, and see whether it clips each sample."""
    sample_loss, trial = vet_model(module, _Probe(), row)
    if trial is None:
        return
    module = copy.deepcopy(module).train()
    for layer in module.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
        elif isinstance(layer, nn.Embedding):
            layer.padding_idx = None  # Opacus counts that row's gradient too, within the clip norm
    try:
        with _quietly():
            clips = _bounds_one_sample(module, trial, mode) and _equals_loop(
                SampleLoss(module, _Probe(), sample_loss.copies), trial, mode
            )
    except Exception as error:
        warn(f"A trial step failed, so Opacus's clipping of this model is unchecked: {error}")
        return
    if not clips:
        raise PrivacyError(
            f"With grad_sample_mode={mode!r}, Opacus does not clip this model per sample. Keep "
            "the batch axis first at every trainable layer, and use weights only by calling "
            "their layer, or try another mode."
        )
    try:
        if may_be_empty:
            with _quietly():
                _opacus_sum(module, trial.pick(slice(0)), mode, _Probe())
    except Exception as error:
        raise PrivacyError(
            f"At this batch size some draws are empty, and this model fails on zero rows with "
            f"grad_sample_mode={mode!r}. Raise batch_size, or try another mode."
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


def _equals_loop(sample_loss: SampleLoss, trial: Rows, mode: str) -> bool:
    sample_loss.loss(sample_loss.module(*snapshot(trial.inputs)))  # show it a whole batch first
    loop = ClippedSum(sample_loss, _TRIAL_CLIP_NORM, Method.LOOP)
    expected = loop(trial)
    if not agree(expected, loop(trial)):  # the model is random
        return True
    return agree(expected, _opacus_sum(sample_loss.module, trial, mode, _Probe()))


def _opacus_sum(module: nn.Module, rows: Rows, mode: str, loss: _Probe) -> dict[str, torch.Tensor]:
    module = copy.deepcopy(module)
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
    output = private(*rows.inputs)
    (criterion[0](output) if criterion else loss(output).sum()).backward()
    optimizer.step()
    return {name: p.grad for name, p in trainable.items() if p.grad is not None}
