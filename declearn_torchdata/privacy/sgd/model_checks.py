"""Refuse models through which a record could act outside its own clipped gradient."""

import copy

import torch
from torch import nn

from ...columns.tree import leaves, map_leaves, snapshot
from ...errors import PrivacyError, printable, warn
from ...sampling.global_rng import seeded_globals
from .sample_loss import Rows, SampleLoss

_TRIAL_ROWS = 7  # tells a batch axis from others, such as the layers of an RNN's state
_KEPT = 3  # with rows on both sides, since a recurrence looks only one way


def vet_model(module: nn.Module, loss: nn.Module, row: Rows) -> tuple[SampleLoss, Rows | None]:
    """Return the model's loss for one sample, and made-up rows that it runs on, if any do.

    `row` is a synthetic batch: nothing here depends on a record. The model is run as a copy.
    """
    _refuse_known_layers(module)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trainable or any(parameter.is_complex() for parameter in trainable):
        raise PrivacyError("The model needs trainable parameters, all of them real numbers.")
    for vary_integers in (True, False):
        trial, other = (_made_up(row, seed, vary_integers) for seed in (0, 1))
        try:
            squeezes = _refuse_behaviour(pair := nn.ModuleList([module, loss]), trial, other)
            sums = squeezes and _loss_sums(copy.deepcopy(pair), trial)
        except PrivacyError:
            raise
        except Exception:  # the made-up values may be invalid for this model
            continue
        return SampleLoss(module, loss, 2 if squeezes else 1, sums), trial
    warn(
        "The model does not run on made-up rows shaped like the data, so it could not be checked "
        "for layers that mix samples or keep statistics."
    )
    return SampleLoss(module, loss), None


def _refuse_known_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        where = f"{type(layer).__name__} at '{printable(name.removeprefix('module.'))}'"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise PrivacyError(
                f"The layer {where} is a batch norm, which mixes samples. "
                "Use GroupNorm or LayerNorm."
            )
        if getattr(layer, "track_running_stats", False):
            raise PrivacyError(
                f"The layer {where} keeps statistics of the data. Set track_running_stats=False."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise PrivacyError(
                f"The layer {where} rescales the rows that the data looks up. Remove max_norm."
            )


def _made_up(row: Rows, seed: int, vary_integers: bool) -> Rows:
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
    with seeded_globals(0), torch.random.fork_rng(_gpus(module)):
        torch.manual_seed(0)
        output = module(*inputs)
        results = [output, loss(output, y)]
    return [tensor.detach() for tensor in leaves(results) if torch.is_tensor(tensor)]


def _gpus(module: nn.Module) -> list[int]:
    on_gpu = any(parameter.is_cuda for parameter in module.parameters())
    return list(range(torch.cuda.device_count())) if on_gpu else []


def _kept_rows(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor[_KEPT] for tensor in tensors if tensor.shape[:1] == (_TRIAL_ROWS,)]


def _close(ones: list[torch.Tensor], others: list[torch.Tensor], tolerance: float = 1e-5) -> bool:
    return len(ones) == len(others) and all(
        one.shape == other.shape
        and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )
