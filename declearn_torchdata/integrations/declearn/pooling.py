"""Prepare the clients' replies, so that declearn's sums of them come out right."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from declearn.aggregator import ModelUpdates

from .declearn_hooks import Replies
from .metrics import NAMES, HeldOutMetrics, Loss, metrics_of

_DECLEARN_NAMES = {"auc": "roc_auc"}


def weighted_by_size(replies: Replies, sizes: Mapping[str, int]) -> Replies:
    def reweighted(shared: ModelUpdates, size: int) -> ModelUpdates:
        return ModelUpdates(shared.updates * (size / shared.weights), size)

    return {
        name: dataclasses.replace(reply, updates=reweighted(reply.updates, sizes[name]))
        for name, reply in replies.items()
    }


def with_true_loss(reply: Any, batch_size: int, losses_per_row: int, is_stock: bool) -> Any:
    """Return a reply whose loss is a sum over a count of its terms, and that has no metrics."""
    states = {name: state for name, state in reply.metrics.items() if name != HeldOutMetrics.name}
    if Loss.name not in states:  # a client that shares only its mean counts by its batches
        count = reply.n_steps * batch_size * (1 if is_stock else losses_per_row)
        states[Loss.name] = Loss.state_cls(reply.loss * count, count)
    if is_stock:  # which counts rows, however many terms each has
        loss = states[Loss.name]
        states[Loss.name] = Loss.state_cls(loss.num_sum, loss.divisor * losses_per_row)
    return dataclasses.replace(reply, metrics=states)


def decrypted(replies: Replies, secagg: Any, clients: int) -> Replies:
    """Undo what secure aggregation does to a reply: it adds up means, rounds, and clips."""
    ((name, reply),) = replies.items()

    def known(sums: Any) -> Any:
        # Of either sign, since 64-bit masking wraps a sum round if every term was clipped.
        return np.where(np.abs(sums) < 0.999 * secagg.clipval, sums, np.nan)[()]

    states = {
        key: Loss.state_cls(known(state.num_sum), known(state.divisor))
        if type(state) is Loss.state_cls
        else state
        for key, state in reply.metrics.items()
    }
    if state := states.get(HeldOutMetrics.name):
        rounding = clients * secagg.clipval * 2.0 ** (4 - min(secagg.bitsize, 52))
        sums: Any = state.num_sum
        sums[np.abs(sums) < rounding] = 0
    if (loss := states.get(Loss.name)) and np.isnan(loss.num_sum + loss.divisor):
        del states[Loss.name]  # the clients' means are smaller, and may still be known
    mean = float(known(reply.loss)) / clients
    return {name: dataclasses.replace(reply, loss=mean, metrics=states)}


def pooled_metrics(replies: Replies) -> dict[str, float]:
    """Return the metrics over all of these clients' rows, or none if some client gave none."""
    states = [reply.metrics.get(HeldOutMetrics.name) for reply in replies.values()]
    return metrics_of(sum(np.asarray(s.num_sum) for s in states)) if all(states) else {}  # type: ignore[arg-type]


def from_declearn(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Pick the metrics that the server's own `metrics` give, which stock clients can compute."""
    found = {name: metrics.get(_DECLEARN_NAMES.get(name, name)) for name in NAMES}
    return {k: float(v) for k, v in found.items() if isinstance(v, float) and not np.isnan(v)}
