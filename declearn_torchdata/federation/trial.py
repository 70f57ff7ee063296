"""Choose the sites and the settings of a trial run on one dataset."""

import dataclasses

import numpy as np

from ..dataset import TorchDataset, persons_of, subset
from ..errors import OptionError
from ..pipes.calls import members_of
from ..pipes.partitioning import partition
from ..sources.adapt import as_source
from ..sources.combine import View
from .simulation import VALIDATION_SHARE
from .task import Task

Shares = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass
class Sites:
    clients: int
    scheme: str = "iid"
    by: str | None = None
    alpha: float = 0.5
    seed: int = 0


@dataclasses.dataclass
class Training:
    rounds: int
    batch_size: int | None
    learning_rate: float | None
    epsilon: float | None
    delta: float = 1e-5
    max_grad_norm: float = 1.0


def make_clients(
    task: Task, parts: Shares, training: Training
) -> dict[str, tuple[TorchDataset, ...]]:
    """Return each client's datasets, and fill in the settings that `training` leaves open."""
    private = training.epsilon is not None
    units = _units(task)
    smallest = min(len(np.unique(units[train])) for train, _ in parts.values())
    # Larger batches drown less in noise.
    usual = max(32, min(smallest // 5, 512)) if private else 32
    training.batch_size = training.batch_size or min(usual, smallest)
    if training.learning_rate is None:
        # Squared error has no bound on its gradient, and can diverge where cross-entropy does not.
        plain_rate, private_rate = (0.1, 0.5) if task.classifies else (0.03, 0.2)
        training.learning_rate = private_rate if private else plain_rate
    return {
        name: tuple(subset(task.data, indices) for indices in pair) for name, pair in parts.items()
    }


def _units(task: Task) -> np.ndarray:
    persons = persons_of(task.data)
    return persons.codes if persons else np.arange(len(task.rows))


def share_out(task: Task, sites: Sites) -> Shares:
    """Return each client's training and validation rows."""
    if sites.scheme == "column" and sites.by is None:
        raise OptionError("--partition column needs --by, the field that names each row's site.")
    # A person goes whole to one client and to one side, by the first of their rows.
    units = _units(task)
    firsts = np.unique(units, return_index=True)[1]
    source = View(as_source(task.rows), firsts)
    by = task.codes[firsts] if sites.by is None and sites.scheme != "iid" else sites.by
    shares = partition(source, sites.clients, sites.scheme, by, sites.alpha, sites.seed)
    members, parts = members_of(units, len(firsts)), {}

    def rows_of(chosen: np.ndarray) -> np.ndarray:
        return np.concatenate([members[unit] for unit in chosen.tolist()])

    for number, share in enumerate(shares, start=1):
        if len(share) < 2:
            raise OptionError(
                f"client-{number} has one sample, and needs two. Lower --clients, or raise --alpha."
            )
        held = max(1, round(len(share) * VALIDATION_SHARE))
        share = np.random.default_rng(sites.seed).permutation(share)
        parts[f"client-{number}"] = rows_of(share[held:]), rows_of(share[:held])
    return parts
