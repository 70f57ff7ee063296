"""Try a user's `collate_fn` and `map_batches` steps, to see if one record affects other rows."""

import random
from typing import NamedTuple

import numpy as np
import torch

from ..batching.plan import BatchPlan
from ..columns.tree import leaves
from ..pipes.mapping import MapBatches
from ..sampling.global_rng import seeded_globals
from ..sources.base import walk

_FEWEST_TURNS = 3


class Effects(NamedTuple):
    """What the user's batch-level code does to a row, depending on the rows beside it."""

    mixes: bool = False
    pads: bool = False
    unknown: bool = False


class _Reading(NamedTuple):
    rows: int
    tensors: list[torch.Tensor]
    next_draws: tuple[float, ...]  # tells how many random numbers were taken


def batch_code_effects(plan: BatchPlan) -> Effects:
    batched = any(isinstance(part, MapBatches) for part in walk(plan.source))
    if not (batched or plan.collator.user_fn) or len(plan) < 3:
        return Effects()
    probes = plan.probes
    together = _read(plan, probes, 0)
    if _rows_missing(together, _read(plan, probes, 0)):
        return Effects(unknown=True)
    alone = [_read(plan, index, 0) for index in probes[:, None]]
    with seeded_globals(0):
        untouched = _draw()
    if together.next_draws == untouched and any(_rows_missing(row, together) for row in alone):
        return Effects(mixes=True)
    shapes = {tuple(tensor.shape for tensor in row.tensors) for row in alone}
    pads = len(shapes) > 1 and plan.collator.user_fn is not None
    return _swap_each_row(plan)._replace(pads=pads)


def _swap_each_row(plan: BatchPlan) -> Effects:
    """Swap one row of a batch for another, and see whether more than that one row changes."""
    probes, substitute, unknown = plan.probes[:-1], plan.probes[-1], False
    for turn in range(max(len(probes), _FEWEST_TURNS)):
        # The swapped row goes last, so that the others get the same random transforms.
        rows = np.roll(probes, turn)
        ours = _read(plan, rows, turn)
        theirs = _read(plan, np.append(rows[:-1], substitute), turn)
        if _rows_missing(ours, theirs) > 1:
            if ours.next_draws == theirs.next_draws:
                return Effects(mixes=True)
            unknown = True  # the two rows left different random numbers for a later step
    return Effects(unknown=unknown)


def _read(plan: BatchPlan, rows: np.ndarray, seed: int) -> _Reading:
    with seeded_globals(seed):
        tensors = [leaf.to_dense() for leaf in leaves(plan.read(rows)) if torch.is_tensor(leaf)]
        return _Reading(len(rows), tensors, _draw())


def _draw() -> tuple[float, ...]:
    return torch.rand((), device="cpu").item(), np.random.rand(), random.random()


def _rows_missing(ours: _Reading, theirs: _Reading) -> int:
    """Count our rows that are nowhere in the other batch, which may have been sorted."""
    by_length: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for one, other in zip(ours.tensors, theirs.tensors, strict=False):
        if one.ndim and other.ndim and len(one) and one.shape[1:] == other.shape[1:]:
            if len(one) % ours.rows == 0 and len(one) * theirs.rows == len(other) * ours.rows:
                by_length.setdefault(len(one), []).append((one, other))

    def missing(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> int:
        matches = torch.stack([_matching_rows(one, other).cpu() for one, other in pairs]).all(dim=0)
        return int((~matches.any(dim=1)).sum())

    return max(map(missing, by_length.values()), default=0)


def _matching_rows(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return, for each row of `one` and each of `other`, whether they are the same."""
    slack = 0.0
    if other.numel() and (other.is_floating_point() or other.is_complex()):
        # A matrix product rounds differently at each batch size.
        share = max(1e-4, 4 * torch.finfo(other.dtype).eps)
        slack = share * float(other.detach().abs().nan_to_num(0, 0).max())
    same = (torch.isclose(row, other, 0, slack, equal_nan=True) for row in one.to(other.dtype))
    return torch.stack([close.unsqueeze(-1).flatten(1).all(dim=1) for close in same])
