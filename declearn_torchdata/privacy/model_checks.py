"""Refuse models through which a record could act outside its own clipped gradient."""

from typing import Any

import torch
from torch import nn

from ..collate.columns import leaves, map_leaves
from ..errors import PrivacyError, printable
from ..sampling.global_rng import seeded_globals
from .sample_loss import Rows, SampleLoss

_TRIAL_ROWS = 3


def vet_model(module: nn.Module, loss: nn.Module, row: Rows) -> tuple[SampleLoss, Rows | None]:
    """Return the model's loss for one sample, and made-up rows that it runs on, if any do.

    `row` is a synthetic batch: nothing here depends on a record.
    """
    _refuse_known_layers(module)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise PrivacyError("The model has no trainable parameter.")
    module.train()
    for vary_integers in (True, False):
        trial, other = (_made_up(row, seed, vary_integers) for seed in (0, 1))
        try:
            squeezes = _refuse_behaviour(module, trial, other)
        except PrivacyError:
            raise
        except Exception:  # the made-up values may be invalid for this model
            continue
        finally:
            module.train()
        return SampleLoss(module, loss, 2 if squeezes else 1), trial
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

    def repeat(tensor: Any) -> Any:
        return tensor if tensor is None else torch.cat([tensor] * _TRIAL_ROWS)

    def vary(tensor: Any) -> Any:
        if tensor is None or tensor.dtype == torch.bool:
            return tensor
        values = torch.rand(tensor.shape, generator=generator)
        if tensor.is_floating_point():
            return values.to(tensor)
        return values.round().to(tensor) if vary_integers else tensor

    inputs, y, _ = map_leaves(repeat, row)
    return Rows(map_leaves(vary, inputs), y, None)


def _refuse_behaviour(module: nn.Module, trial: Rows, other: Rows) -> bool:
    """Run the model to see if it remembers or mixes samples. Return whether it squeezes."""
    state = [tensor.clone() for tensor in (*module.parameters(), *module.buffers())]
    evaluated = _run(module, trial.inputs, training=False)
    output = _run(module, trial.inputs, training=True)
    same_first = [
        theirs if ours is None else torch.cat([ours[:1], theirs[1:]])
        for ours, theirs in zip(trial.inputs, other.inputs, strict=True)
    ]
    in_other_company = _run(module, same_first, training=True)
    remembers = not _close(state, [*module.parameters(), *module.buffers()], tolerance=0)
    if remembers or not _close(evaluated, _run(module, trial.inputs, training=False)):
        raise PrivacyError(
            "The model changes its own state as it runs, so it could keep a statistic of the "
            "data outside the privacy budget. Remove its running statistics."
        )
    if not _close(_first_rows(output), _first_rows(in_other_company)):
        raise PrivacyError(
            "The model mixes samples: its output for one depends on the others in the batch. "
            "Remove what works along the batch axis, and set batch_first=True where it exists."
        )
    alone = _run(module, trial.pick(slice(1)).inputs, training=True)
    return [tensor.ndim for tensor in alone] != [tensor.ndim for tensor in output]


def _run(module: nn.Module, inputs: list[Any], *, training: bool) -> list[torch.Tensor]:
    module.train(training)
    with seeded_globals(0), torch.random.fork_rng(_gpus(module)):
        torch.manual_seed(0)
        output = module(*map_leaves(lambda t: t if t is None else t.clone(), inputs))
    return [tensor.detach() for tensor in leaves(output) if torch.is_tensor(tensor)]


def _gpus(module: nn.Module) -> list[int]:
    on_gpu = any(parameter.is_cuda for parameter in module.parameters())
    return list(range(torch.cuda.device_count())) if on_gpu else []


def _first_rows(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor[0] for tensor in tensors if tensor.shape[:1] == (_TRIAL_ROWS,)]


def _close(ones: list[Any], others: list[Any], tolerance: float = 1e-5) -> bool:
    return len(ones) == len(others) and all(
        one.shape == other.shape
        and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )
