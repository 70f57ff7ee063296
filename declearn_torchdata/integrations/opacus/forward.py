"""Guard the forward pass of a module that Opacus has made private."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from opacus.layers.dp_rnn import DPRNNBase
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ...errors import PrivacyError, printable
from ...sampling.secret_rng import secret_globals


def guard_forward(private: Any, model: nn.Module) -> None:
    """The guards go on `model`, which a loop may call too, and come off with Opacus's hooks."""
    guards = [_SecretForward(model), *refuse_packed_sequences(model)]
    if hasattr(private, "autograd_grad_sample_hooks"):
        private.autograd_grad_sample_hooks.extend(guards)
    else:
        private.remove_hooks = functools.partial(_remove, guards)


def _remove(guards: list[Any]) -> None:
    while guards:
        guards.pop().remove()


def describe(name: str, layer: nn.Module) -> str:
    return type(layer).__name__ + (f" at '{printable(name)}'" if name else " (the model itself)")


def refuse_packed_sequences(model: nn.Module) -> list[Any]:
    """Packing sorts the rows, so Opacus would clip parts of different samples as one gradient."""
    return [
        layer.register_forward_pre_hook(
            functools.partial(_refuse_packed, describe(name, layer)), with_kwargs=True
        )
        for name, layer in model.named_modules()
        if isinstance(layer, DPRNNBase)
    ]


def _refuse_packed(where: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
    packed = any(isinstance(x, PackedSequence) for x in (*args, *kwargs.values()))
    learns = layer.training and any(p.requires_grad for p in layer.parameters())
    if packed and learns and torch.is_grad_enabled():
        raise PrivacyError(
            f"The layer {where} gets a PackedSequence, on which Opacus mixes the samples' "
            "gradients. Give it the padded tensor and pick each row's last output, or use "
            "PrivateTrainer."
        )


class _SecretForward:
    """Replaces `forward`. A pair of hooks would not restore the generators after Ctrl-C."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._replaced = model, vars(model).get("forward")
        vars(model)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # the name by which `inspect` finds the signature
        return self._replaced or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(layer.training for layer in self._model.modules()):
            return self.__wrapped__(*args, **kwargs)
        if torch._C._current_graph_task_id() != -1:  # in a backward pass
            raise PrivacyError(
                "A checkpoint around the whole private model cannot replay its secret random "
                "draws. Put the checkpoints inside the model's forward."
            )
        with secret_globals(p.device for p in self._model.parameters()):
            return self.__wrapped__(*args, **kwargs)

    def remove(self) -> None:
        vars(self._model).pop("forward", None)
        if self._replaced is not None:
            vars(self._model)["forward"] = self._replaced
