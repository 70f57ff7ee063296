"""Refuse models through which a record could act outside its own clipped gradient."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from ...columns.tree import leaves, map_leaves, snapshot
from ...errors import OptionError, PrivacyError, printable, warn
from ...sampling.global_rng import seeded_globals
from .losses import GivenLoss
from .sample_loss import Rows, SampleLoss

_TRIAL_ROWS = 7  # tells a batch axis from others, such as the layers of an RNN's state
_LABELS = 0, 1, 0.5, 100  # a loss may take only some values, such as times above zero
_KEPT = 3  # with rows on both sides, since a recurrence looks only one way


def vet_model(module: nn.Module, loss: nn.Module, row: Rows) -> tuple[SampleLoss, Rows | None]:
    """Return the model's loss for one sample, and made-up rows that it runs on, if any do.

    `row` is a synthetic batch: nothing here depends on a record. The model is run as a copy.
    Its frozen batch norms stay in eval mode from now on, whoever calls `train()`.
    """
    _refuse_known_layers(module)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trainable or any(parameter.is_complex() for parameter in trainable):
        raise PrivacyError("The model needs trainable parameters, all of them real numbers.")
    for layer in filter(_is_frozen_norm, module.modules()):
        vars(layer)["train"] = functools.partial(_stay_in_eval_mode, layer)
    pair, trials, failures = nn.ModuleList([module, loss]), [], []
    for label, vary_integers in itertools.product(_LABELS, (True, False)):
        trial, other = (_made_up(row, seed, vary_integers, label) for seed in (0, 1))
        try:
            squeezes = _refuse_behaviour(pair, trial, other)
            sums = squeezes and _loss_sums(copy.deepcopy(pair), trial)
        except PrivacyError:
            raise
        except Exception as error:  # the made-up values may be invalid for this model
            trials.append(trial)
            failures.append(error)
            continue
        return SampleLoss(module, loss, 2 if squeezes else 1, sums), trial
    if isinstance(loss, GivenLoss):
        _refuse_failing_loss(pair, trials)
    warn(
        "The model does not run on made-up rows shaped like the data, so it could not be checked "
        f"for layers that mix samples or keep statistics. It raised {_in_words(failures[0])}"
    )
    return SampleLoss(module, loss), None


def _refuse_failing_loss(pair: nn.ModuleList, trials: list[Rows]) -> None:
    """Refuse a loss that fails on every output that the model gives, for a batch or for one row.

    An error that changes with the labels may be about their values, which are only made up.
    """
    (module, loss), failures = copy.deepcopy(pair).train().children(), []
    for trial, rows in itertools.product(trials, (slice(None), slice(1))):
        inputs, y, *_ = snapshot(tuple(trial.pick(rows)))
        with same_draws(module):
            try:
                output = module(*inputs)
            except Exception:
                continue
            try:
                loss(output, y)
            except Exception as error:
                failures.append((rows.stop, error))
            else:
                return
    if failures and len({(size, str(error)) for size, error in failures}) == len(dict(failures)):
        cause = failures[0][1]
        labels = [f"{y.dtype} of shape {tuple(y.shape[1:])}" for y in _tensors(trials[0].y)]
        raise OptionError(
            f"The loss fails on made-up rows shaped like the data, with {_in_words(cause)}\n"
            f"A row's labels are {' and '.join(labels) or 'missing'}. Change y, the model's output "
            "or the loss so that they fit, for example by calling y.float() in the loss."
        ) from cause


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _is_frozen_norm(layer: nn.Module) -> bool:
    """Such a layer is a fixed affine map."""
    return (
        isinstance(layer, nn.modules.batchnorm._NormBase)
        and not layer.training
        and layer.running_mean is not None
        and layer.running_var is not None
        and not any(weight.requires_grad for weight in layer.parameters())
    )


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    layer.training = mode and any(weight.requires_grad for weight in layer.parameters())
    return layer


def _refuse_known_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if _is_frozen_norm(layer):
            continue
        where = f"{type(layer).__name__} at '{printable(name.removeprefix('module.'))}'"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise PrivacyError(
                f"The layer {where} is a batch norm, which mixes samples. "
                "Use GroupNorm or LayerNorm. If it is pretrained, freeze it with "
                "layer.requires_grad_(False).eval()."
            )
        if getattr(layer, "track_running_stats", False):
            raise PrivacyError(
                f"The layer {where} keeps statistics of the data. Set track_running_stats=False."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise PrivacyError(
                f"The layer {where} rescales the rows that the data looks up. Remove max_norm."
            )


def _made_up(row: Rows, seed: int, vary_integers: bool, label: float) -> Rows:
    generator = torch.Generator().manual_seed(seed)

    def repeat(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return tensor if tensor is None else torch.cat([tensor] * _TRIAL_ROWS)

    def vary(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None or tensor.dtype == torch.bool:
            return tensor
        values = torch.rand(tensor.shape, generator=generator)
        if tensor.is_floating_point():
            return values.to(tensor)
        return values.round().to(tensor) if vary_integers else tensor

    inputs, y, *_ = map_leaves(repeat, row)
    y = map_leaves(lambda tensor: tensor if tensor is None else torch.full_like(tensor, label), y)
    return Rows(map_leaves(vary, inputs), y, None)


def _refuse_behaviour(pair: nn.ModuleList, trial: Rows, other: Rows) -> bool:
    """See if a model and its loss remember or mix samples. Return whether they squeeze."""
    one, twin = copy.deepcopy(pair), copy.deepcopy(pair)
    same_middle = [
        ours
        if ours is None
        else torch.cat([theirs[:_KEPT], ours[_KEPT, None], theirs[_KEPT + 1 :]])
        for ours, theirs in zip(trial.inputs, other.inputs, strict=True)
    ]
    output = _run(one, trial, training=True)
    in_other_company = _run(twin, Rows(same_middle, trial.y, None), training=True)
    states = [[*copied.parameters(), *copied.buffers()] for copied in (one, twin)]
    if not _close(states[0], states[1], tolerance=0) or not _close(
        _run(one, trial, training=False), _run(twin, trial, training=False)
    ):
        raise PrivacyError(
            "The model changes its own state with the data, so it could keep a statistic outside "
            "the privacy budget. Remove its running statistics, and draw any randomness from "
            "torch's global generator."
        )
    if not _close(list(pair[1].buffers()), list(one[1].buffers()), tolerance=0):
        raise PrivacyError("The loss changes its own state as it runs. Remove its statistics.")
    if not _close(_kept_rows(output), _kept_rows(in_other_company)):
        raise PrivacyError(
            "The model or the loss mixes samples: the result for one depends on the others in the "
            "batch. Remove what works along the batch axis, and set batch_first=True if it exists. "
            "Draw any randomness from torch's global generator."
        )
    if not output[-1].ndim and _loss_is_joint(one, trial):
        warn(
            "The loss of a batch is not the mean or the sum of its samples' losses. DP-SGD takes "
            "each sample alone, so it will minimise something else. Return a loss per sample."
        )
    try:
        alone = _run(one, trial.pick(slice(1)), training=True)
    except Exception:
        return True
    return [tensor.ndim for tensor in alone] != [tensor.ndim for tensor in output]


def _loss_sums(pair: nn.ModuleList, trial: Rows) -> bool:
    two, six = (_run(pair, trial.pick([0] * copies), training=False)[-1] for copies in (2, 6))
    return not two.ndim and bool(six.abs() > 2 * two.abs())


def _loss_is_joint(pair: nn.ModuleList, trial: Rows) -> bool:
    """Compare the loss of seven rows with that of each row in seven copies."""
    each = (trial.pick([row] * _TRIAL_ROWS) for row in range(_TRIAL_ROWS))
    whole, *apart = (_run(pair, rows, training=False)[-1] for rows in (trial, *each))
    return not _close([whole], [torch.stack(apart).mean()], tolerance=1e-3)


def _run(pair: nn.ModuleList, rows: Rows, *, training: bool) -> list[torch.Tensor]:
    """Return the model's outputs and the loss, with the same randomness every time."""
    module, loss = pair.train(training)
    inputs, y, *_ = snapshot(tuple(rows))
    with same_draws(module):
        output = module(*inputs)
        results = [output, loss(output, y)]
    return [tensor.detach() for tensor in _tensors(results)]


def _tensors(tree: object) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, leaves(tree)))


@contextlib.contextmanager
def same_draws(module: nn.Module) -> Iterator[None]:
    """Seed the generators of the CPU and of the module's devices, and put them back afterwards.

    `torch.manual_seed` would seed every other device too.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(0))
        for device in {weight.device for weight in module.parameters()}:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
                backend.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
        yield


def _kept_rows(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor[_KEPT] for tensor in tensors if tensor.shape[:1] == (_TRIAL_ROWS,)]


def _close(ones: list[torch.Tensor], others: list[torch.Tensor], tolerance: float = 1e-5) -> bool:
    return len(ones) == len(others) and all(
        one.shape == other.shape
        and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )
