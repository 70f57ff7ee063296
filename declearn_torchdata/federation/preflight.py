"""Find what is wrong with a model before `simulate` starts any process."""

import io
from typing import Any

import torch
from torch import nn

from ..dataset import TorchDataset, plan_of
from ..errors import OptionError, warn
from ..privacy.sample_loss import Rows
from .default_model import ClassError

_BROADCASTING_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def check_model(module: nn.Module, loss: nn.Module, data: TorchDataset, private: bool) -> bool:
    """Return whether the model gives a score per class, so that accuracy means something."""
    _as_sent(nn.ModuleList([module, loss]))
    if not private and any(getattr(m, "track_running_stats", False) for m in module.modules()):
        warn(
            "declearn does not average running statistics, such as batch norm's, so the module "
            "will keep its untrained ones. Use GroupNorm or LayerNorm."
        )
    row = Rows.of(plan_of(data).synthetic_row, torch.device("cpu"))
    if not isinstance(row.y, torch.Tensor):
        raise OptionError("simulate needs one tensor of labels, to evaluate each round.")
    if isinstance(loss, nn.BCEWithLogitsLoss | ClassError):
        return True
    broadcasts = isinstance(loss, _BROADCASTING_LOSSES)
    if row.y.is_floating_point() and not broadcasts:
        return False
    output = trial_output(module, data)
    if not torch.is_tensor(output):
        return False
    if broadcasts and output.shape[1:] != row.y.shape[1:]:
        raise OptionError(
            f"Per sample, the model's output has shape {tuple(output.shape[1:])} and the label "
            f"{tuple(row.y.shape[1:])}. {type(loss).__name__} would broadcast one against the "
            "other. Give them one shape, as by ending the model with nn.Flatten(0)."
        )
    return bool(output.numel() > 2 * row.y.numel())


def trial_output(module: nn.Module, data: TorchDataset) -> Any:
    """Run a copy of the model on two synthetic rows."""
    row = Rows.of(plan_of(data).synthetic_row, torch.device("cpu"))
    with torch.no_grad():
        return _as_sent(module).eval()(*(torch.cat([x, x]) for x in row.inputs))


def _as_sent(module: nn.Module) -> nn.Module:
    sent = io.BytesIO()
    try:
        torch.save([module], sent)
    except Exception as error:
        raise OptionError(
            "declearn sends the model and the loss by pickling them, which failed. Define their "
            f"classes at the top of a module, without lambdas or TorchScript. The cause: {error}"
        ) from error
    sent.seek(0)
    return torch.load(sent, map_location="cpu", weights_only=False)[0]
