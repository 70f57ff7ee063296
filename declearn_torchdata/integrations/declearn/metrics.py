"""Held-out metrics, as sums that clients compute and a server adds up."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from declearn.dataset import DataSpecs
from declearn.metrics import MeanMetric
from declearn.model.api import Model
from declearn.model.torch import TorchModel
from torch import nn

from ...columns.tree import leaves, map_leaves
from ...dataset import TorchDataset, plan_of
from ...privacy.sgd.losses import ClassError, SquaredError
from ...privacy.sgd.sample_loss import Rows
from ...sampling.global_rng import seeded_globals
from ...schema.declared import Quantity
from .declearn_hooks import loss_of, module_of

NAMES = ("accuracy", "auc", "mae", "rmse")
_RIGHT, _JUDGED, _ABSOLUTE, _SQUARED, _MEASURED, _HISTOGRAMS = range(6)
_FINEST_SCORE, _LARGEST_SCORE = 1e-3, 100

_BY_CLASS_INDEX = (nn.CrossEntropyLoss, nn.NLLLoss)
_BY_ONE_SCORE = (nn.BCEWithLogitsLoss, nn.BCELoss, ClassError)
ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
ONE_TENSOR_LOSSES = (*_BY_CLASS_INDEX, *_BY_ONE_SCORE, *ELEMENTWISE_LOSSES, SquaredError)
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clamp")


def per_row(weights: Any, like: Any) -> Any:
    """Give weights the axes that `like` has beyond theirs."""
    if not like.ndim:
        return weights
    if weights.ndim > like.ndim:
        return weights.reshape(like.shape)
    return weights.reshape(*weights.shape, *[1] * (like.ndim - weights.ndim))


class Loss(MeanMetric, register=False):
    """The mean that the user's loss would give if all held-out rows were one batch."""

    name = "loss"

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self._loss = copy.deepcopy(loss).cpu()

    def metric_func(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._loss(*map_leaves(torch.from_numpy, (y_pred, y_true))).double().numpy()

    def update(self, y_true: np.ndarray, y_pred: np.ndarray, s_wght: Any = None) -> None:
        losses = self.metric_func(y_true, y_pred)
        if not losses.ndim:  # a loss of the user's own may average its batch
            losses = np.full(len(next(iter(leaves(y_true)))), losses)
        counts = np.ones_like(losses)
        if isinstance(self._loss, _BY_CLASS_INDEX) and y_true.dtype.kind != "f":
            counts = _counted(self._loss, y_true).reshape(losses.shape).astype(float)
            if self._loss.weight is not None:
                counts *= self._loss.weight.numpy()[np.where(counts, y_true, 0)]
        weights = 1 if s_wght is None else per_row(s_wght, losses)
        self._states.num_sum += float((weights * losses).sum())
        self._states.divisor += float((weights * counts).sum())


class HeldOutMetrics(MeanMetric, register=False):
    """Its state's `num_sum` is one vector of sums, from which `metrics_of` reads each metric."""

    name = "declearn-torchdata-figures"

    def __init__(self, model: TorchModel, data: Any, bins: int) -> None:
        self._bins = bins
        super().__init__()
        self._loss, self._in_own_unit = loss_of(model), _unscaler(data)
        # A loss of the user's own does not say what the labels are, but the data may.
        is_own = isinstance(data, TorchDataset) and not isinstance(self._loss, ONE_TENSOR_LOSSES)
        self._classes = set(data.get_data_specs().classes or ()) if is_own else set()
        is_binary = bool(self._classes) and (self._classes <= {0, 1} or self._classes == {-1, 1})
        self._by_one_score = is_binary or isinstance(self._loss, _BY_ONE_SCORE)
        self._gives_probability = isinstance(self._loss, nn.BCELoss) or (
            is_binary and _ends_in_sigmoid(module_of(model).module, data)
        )

    def build_initial_states(self) -> Any:
        return self.state_cls(np.zeros(_HISTOGRAMS + 2 * self._bins), 0.0)  # type: ignore[arg-type]

    def get_result(self) -> dict[str, Any]:
        return {}

    def metric_func(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def update(self, y_true: np.ndarray, y_pred: np.ndarray, s_wght: Any = None) -> None:
        if not (isinstance(y_true, np.ndarray) and isinstance(y_pred, np.ndarray)):
            return  # only the loss knows which output goes with which label
        sums: Any = self._states.num_sum
        weights = np.broadcast_to(1.0 if s_wght is None else per_row(s_wght, y_true), y_true.shape)
        one_score = y_pred.size == y_true.size
        if one_score and self._by_one_score:
            scores = y_pred.reshape(y_true.shape).astype(float)
            if self._gives_probability:
                scores = torch.logit(torch.from_numpy(scores)).numpy()
            _add_guesses(sums, scores > 0, y_true > 0.5, weights)
            if y_true.size == len(y_true):
                _add_scores(sums, scores, y_true > 0.5, weights)
        elif self._has_score_per_class(y_true, y_pred):
            weights = weights * _counted(self._loss, y_true)
            _add_guesses(sums, y_pred.argmax(axis=1).reshape(y_true.shape), y_true, weights)
            if y_pred.shape[1] == 2:
                _add_scores(sums, y_pred[:, 1].astype(float) - y_pred[:, 0], y_true == 1, weights)
        elif one_score and not (self._classes or isinstance(self._loss, _BY_CLASS_INDEX)):
            truth, guess = (self._in_own_unit(v.astype(float).ravel()) for v in (y_true, y_pred))
            errors, flat = np.abs(guess - truth), weights.ravel()
            sums[_ABSOLUTE:_HISTOGRAMS] += errors @ flat, errors**2 @ flat, flat.sum()

    def _has_score_per_class(self, y_true: np.ndarray, y_pred: np.ndarray) -> bool:
        are_classes = y_true.dtype.kind != "f" or isinstance(self._loss, ClassError)
        are_classes |= bool(self._classes)
        classes = y_pred.shape[1] if y_pred.ndim > 1 else 1
        return are_classes and classes > 1 and y_pred.size == classes * y_true.size


def _ends_in_sigmoid(module: nn.Module, data: TorchDataset) -> bool:
    """Tell a probability from a logit by the model's graph, so that every site decides alike."""
    rows = Rows.of(plan_of(data).read_seeded(np.zeros(2, np.int64), 0), torch.device("cpu"))
    with torch.enable_grad(), seeded_globals(0):
        node = getattr(copy.deepcopy(module).cpu().eval()(*rows.inputs), "grad_fn", None)
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _counted(loss: nn.Module, labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.int64) != getattr(loss, "ignore_index", -100)


def _add_guesses(sums: np.ndarray, guess: Any, truth: Any, weights: np.ndarray) -> None:
    sums[_RIGHT] += weights[guess == truth].sum()
    sums[_JUDGED] += weights.sum()


def _add_scores(sums: np.ndarray, scores: Any, is_positive: Any, weights: np.ndarray) -> None:
    """Count logits in bins whose width grows with their size, the same at every site."""
    count = len(sums[_HISTOGRAMS:]) // 2
    position = np.arcsinh(np.nan_to_num(scores.ravel()).clip(-1e9, 1e9) / _FINEST_SCORE)
    share = position / math.asinh(_LARGEST_SCORE / _FINEST_SCORE) / 2 + 0.5
    bins = (share * count).astype(int).clip(0, count - 1) + count * is_positive.ravel()
    sums[_HISTOGRAMS:] += np.bincount(bins, weights.ravel(), 2 * count)


def _unscaler(data: Any) -> Callable[[np.ndarray], np.ndarray]:
    target = plan_of(data).schema.y if isinstance(data, TorchDataset) else None
    if not isinstance(target, Quantity):
        return lambda values: values
    rule, (centre, scale) = target.rule, target.rule.scaling
    if rule.log and (bounds := rule.range):
        return lambda values: np.expm1(values * scale + centre) + bounds[0]
    return lambda values: values * scale + centre


def metrics_of(sums: np.ndarray) -> dict[str, float]:
    """Return those of `NAMES` that the sums can give."""
    if sums[_JUDGED] and sums[_MEASURED]:  # classes at some sites, and a quantity at others
        return {}
    found = {}
    if sums[_JUDGED]:
        found["accuracy"] = sums[_RIGHT] / sums[_JUDGED]
    negative, positive = sums[_HISTOGRAMS:].reshape(2, -1)
    if pairs := negative.sum() * positive.sum():
        found["auc"] = positive @ (negative.cumsum() - negative / 2) / pairs
    if measured := sums[_MEASURED]:
        found |= {"mae": sums[_ABSOLUTE] / measured, "rmse": np.sqrt(sums[_SQUARED] / measured)}
    return {name: float(value) for name, value in found.items() if not np.isnan(value)}


def losses_per_row(model: Model, specs: DataSpecs) -> int:
    """Return by what factor a stock client's loss is too high, or 1 if the specs do not tell."""
    shape: Any = specs.features_shape
    if not isinstance(model, TorchModel):
        return 1
    loss = loss_of(model)
    elementwise = isinstance(loss, (*ELEMENTWISE_LOSSES, nn.BCEWithLogitsLoss, nn.BCELoss))
    if not (elementwise or isinstance(loss, _BY_CLASS_INDEX)):
        return 1
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            trial = copy.deepcopy(module_of(model).module).cpu().eval()
            output = trial(next(trial.parameters()).new_zeros(2, *shape))
        return math.prod(output.shape[1 if elementwise else 2 :])
    except Exception:  # the model takes other inputs than one array of these features
        return 1
