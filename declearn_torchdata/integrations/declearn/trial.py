"""Choose the sites and the settings of a trial run on one dataset."""

import dataclasses
from typing import Any

import numpy as np

from ...dataset import TorchDataset, persons_of, subset
from ...errors import OptionError, show_some
from ...pipes.calls import codes_of, members_of
from ...pipes.partitioning import partition
from ...sources.adapt import as_source
from ...sources.combine import View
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
    most_clients: int | None = None


@dataclasses.dataclass
class Training:
    rounds: int
    batch_size: int | None
    learning_rate: float | None
    epsilon: float | None
    delta: float = 1e-5
    max_grad_norm: float = 1.0
    weighting: str | None = None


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
    unit = "person" if persons_of(task.data) else "sample"
    if sites.scheme == "column":
        _check_column(*codes_of(source, by, "partition"), sites, unit)
    elif (most := len(source) // 2) < sites.clients:
        fix = f"Lower --clients to {most}." if most else "Use more data."
        raise OptionError(f"Each client needs two {unit}s, and the data has {len(source)}. {fix}")
    shares = partition(source, sites.clients, sites.scheme, by, sites.alpha, sites.seed)
    members, parts = members_of(units, len(firsts)), {}

    def rows_of(chosen: np.ndarray) -> np.ndarray:
        return np.concatenate([members[unit] for unit in chosen.tolist()])

    for number, share in enumerate(shares, start=1):
        if len(share) < 2:  # which only a Dirichlet draw can still give
            raise OptionError(
                f"client-{number} has one {unit}, and needs two. Lower --clients, or raise --alpha."
            )
        held = max(1, round(len(share) * VALIDATION_SHARE))
        share = np.random.default_rng(sites.seed).permutation(share)
        parts[f"client-{number}"] = rows_of(share[held:]), rows_of(share[:held])
    return parts


def _check_column(codes: np.ndarray, keys: list[Any], sites: Sites, unit: str) -> None:
    """The data sets the number of clients, so advise that number only if it would work."""
    if sites.most_clients and len(keys) > sites.most_clients:
        raise OptionError(
            f"--by gives {len(keys)} sites, and at most {sites.most_clients} can be simulated. "
            "Choose a field with fewer values, or another --partition."
        )
    if small := [key for key, size in zip(keys, np.bincount(codes), strict=True) if size < 2]:
        raise OptionError(
            f"Each site needs two {unit}s, and these have one: {show_some(small)}. Remove their "
            "rows, merge them into another site, or choose another --by or --partition."
        )
    if len(keys) != sites.clients:
        raise OptionError(
            f"--by gives {len(keys)} sites ({show_some(keys)}). Pass --clients {len(keys)}."
        )
