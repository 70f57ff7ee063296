"""One parameter's per-sample gradients, in full or as factors, and their clipped sum."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch


class UnitRows:
    """Says which consecutive rows of a chunk make one unit, from the number that each has."""

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        self.sizes = torch.from_numpy(sizes).to(device)
        self.owners = torch.arange(len(sizes), device=device).repeat_interleave(self.sizes)
        # Units of about one size are laid out together, so that padding stays under a half.
        self._layouts, starts, classes = [], sizes.cumsum() - sizes, np.ceil(np.log2(sizes))
        classes *= len(sizes) * sizes.max() > 2 * sizes.sum()
        for units in (np.flatnonzero(classes == size) for size in np.unique(classes)):
            within = np.arange(sizes[units].max())
            real = within < sizes[units, None]
            layout = units, starts[units, None] + within * real, real
            self._layouts.append([torch.from_numpy(part).to(device) for part in layout])

    def total(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(len(self.sizes), *rows.shape[1:]).index_add_(0, self.owners, rows)

    def as_positions(
        self, norms: Callable[..., torch.Tensor], *pairs: torch.Tensor
    ) -> torch.Tensor:
        """Take squared norms with each unit's rows lined up as further positions of one sample.

        `pairs` are inputs and backprops in turn.
        """
        squared = pairs[0].new_empty(len(self.sizes), dtype=torch.float64)
        for units, slots, real in self._layouts:
            lined = [tensor.index_select(0, slots.flatten()) for tensor in pairs]
            for backprops in lined[1::2]:
                backprops.masked_fill_(~real.view(-1, 1, 1), 0)
            squared[units] = norms(*(t.reshape(len(units), -1, *t.shape[2:]) for t in lined))
        return squared


class PerSample(Protocol):
    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        """Return, in float64, the squared norm of each row or unit's sum, or slightly more."""

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return the sum of the gradients of `rows`, each times its scale."""

    def dense(self) -> torch.Tensor:
        """Return each row's gradient in full."""


def keeps_factors(positions: int, inner: int, outer: int) -> bool:
    """Tell whether two factors are smaller than the matrix that they make."""
    return positions * (inner + outer) <= inner * outer


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _norms(rows: torch.Tensor) -> torch.Tensor:
    """Return norms over the last axis, redone in float64 where float32 squares do not fit."""
    norms = torch.linalg.vector_norm(_wide(rows), dim=-1).double()
    unsure = ~((norms > 1e-15) & (norms < 1e18))
    if unsure.any():
        norms[unsure] = torch.linalg.vector_norm(rows[unsure].double(), dim=-1)
    return norms


@dataclasses.dataclass
class Full:
    gradients: torch.Tensor  # (batch, *parameter)

    def dense(self) -> torch.Tensor:
        return self.gradients

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        flat = self.gradients.reshape(len(self.gradients), -1)
        if units is None:
            return _norms(flat).square()
        return _with_rounding(
            _norms(units.total(_wide(flat))).square(), units.total(_norms(flat))[:, None]
        )

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        gradients = _wide(self.gradients[rows])
        return torch.tensordot(scales.to(gradients.dtype), gradients, dims=1)


def _with_rounding(squared: torch.Tensor, term_norms: torch.Tensor) -> torch.Tensor:
    """Add what a float32 sum of large terms that cancel could be off by."""
    return (squared.clamp(min=0).sqrt() + 2.0**-21 * term_norms.sum(dim=1)).square()


@dataclasses.dataclass
class LinearFactors:
    """A linear layer's gradient is the sum over positions of `backprop ⊗ activation`."""

    activations: torch.Tensor  # (batch, positions, in)
    backprops: torch.Tensor  # (batch, positions, out)

    def cheapest(self) -> PerSample:
        (positions, inner), outer = self.activations.shape[1:], self.backprops.shape[2]
        pays = positions == 1 or keeps_factors(positions, inner, outer)
        return self if pays else Full(self.dense())

    def dense(self) -> torch.Tensor:
        return _wide(self.backprops).mT @ _wide(self.activations)

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        if units is not None:
            return units.as_positions(
                lambda *factors: LinearFactors(*factors).squared_norms(),
                self.activations,
                self.backprops,
            )
        (positions, inner), outer = self.activations.shape[1:], self.backprops.shape[2]
        if positions == 1:
            return (_norms(self.activations) * _norms(self.backprops))[:, 0].square()
        activations, backprops = self.activations.double(), self.backprops.double()
        if not keeps_factors(positions, inner, outer):
            terms = _norms(activations) * _norms(backprops)
            return _with_rounding((backprops.mT @ activations).square().sum(dim=(1, 2)), terms)
        products = (activations @ activations.mT) * (backprops @ backprops.mT)
        return _with_rounding(products.sum(dim=(1, 2)), products.diagonal(0, 1, 2).sqrt())

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        activations = _wide(self.activations[rows])
        scaled = (self.backprops[rows] * scales[:, None, None]).to(activations.dtype)
        return scaled.flatten(0, 1).T @ activations.flatten(0, 1)


@dataclasses.dataclass
class EmbeddingFactors:
    """An embedding's gradient is each position's backprop, added to the row of its id."""

    ids: torch.Tensor  # (batch, positions)
    backprops: torch.Tensor  # (batch, positions, width)
    vocabulary: int

    def dense(self) -> torch.Tensor:
        backprops = _wide(self.backprops)
        zeros = backprops.new_zeros(len(self.ids), self.vocabulary, backprops.shape[2])
        return zeros.scatter_add_(1, self.ids[..., None].expand_as(backprops), backprops)

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        if units is not None:
            return units.as_positions(
                lambda ids, back: EmbeddingFactors(ids, back, self.vocabulary).squared_norms(),
                self.ids,
                self.backprops,
            )
        samples = torch.arange(len(self.ids), device=self.ids.device)[:, None]
        pairs, slots = (samples * self.vocabulary + self.ids).flatten().unique(return_inverse=True)
        backprops = self.backprops.flatten(0, 1).double()
        summed = backprops.new_zeros(len(pairs), backprops.shape[1]).index_add_(0, slots, backprops)
        squared = summed.new_zeros(len(self.ids))
        squared.index_add_(0, pairs // self.vocabulary, summed.square().sum(dim=1))
        return _with_rounding(squared, _norms(self.backprops))

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        backprops = _wide(self.backprops[rows])
        scaled = (backprops * scales[:, None, None]).to(backprops.dtype).flatten(0, 1)
        total = scaled.new_zeros(self.vocabulary, scaled.shape[1])
        return total.index_add_(0, self.ids[rows].flatten(), scaled)


@dataclasses.dataclass
class Tied:
    """One weight that serves both as an embedding and as a linear layer."""

    embedded: EmbeddingFactors
    mapped: LinearFactors

    def dense(self) -> torch.Tensor:
        return self.embedded.dense() + self.mapped.dense()

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        embedded, mapped = self.embedded, self.mapped
        if units is not None:
            return units.as_positions(
                lambda ids, back, *factors: Tied(
                    EmbeddingFactors(ids, back, embedded.vocabulary), LinearFactors(*factors)
                ).squared_norms(),
                *(embedded.ids, embedded.backprops, mapped.activations, mapped.backprops),
            )
        each = torch.stack([embedded.squared_norms(), mapped.squared_norms()], dim=1)
        at_ids = mapped.backprops.gather(
            2, embedded.ids[:, None].expand(-1, mapped.backprops.shape[1], -1)
        )
        shared = at_ids * (mapped.activations.double() @ embedded.backprops.double().mT)
        return (each.sum(dim=1) + 2 * shared.sum(dim=(1, 2))).clamp(min=0)

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        return self.embedded.weighted_sum(scales, rows).add_(self.mapped.weighted_sum(scales, rows))


def combined(uses: Sequence[PerSample]) -> PerSample:
    """Return the sum of a weight's uses. Those of one kind line up as further positions."""
    if len(uses) == 1:
        return uses[0]
    maps = [use for use in uses if isinstance(use, LinearFactors)]
    lookups = [use for use in uses if isinstance(use, EmbeddingFactors)]
    if len(maps) + len(lookups) < len(uses):
        return Full(functools.reduce(torch.add, (use.dense() for use in uses)))

    def lined_up(parts: Sequence[Any], name: str) -> torch.Tensor:
        return torch.cat([getattr(part, name) for part in parts], dim=1)

    if maps:
        mapped = LinearFactors(lined_up(maps, "activations"), lined_up(maps, "backprops"))
        if not lookups:
            return mapped.cheapest()
    ids, backprops = lined_up(lookups, "ids"), lined_up(lookups, "backprops")
    embedded = EmbeddingFactors(ids, backprops, lookups[0].vocabulary)
    return Tied(embedded, mapped) if maps else embedded


def clip_and_sum(
    parts: Mapping[str, PerSample], clip_norm: float, units: UnitRows | None = None
) -> dict[str, torch.Tensor]:
    """Clip each row, or each unit's mean, by one norm over all parameters.

    One that is not finite counts as zero.
    """
    if not parts:
        return {}
    # Under a caller's autocast, rounding the sum could move it by many clip norms.
    with torch._C._DisableAutocast():
        norms = (
            torch.stack([part.squared_norms(units) for part in parts.values()]).sum(dim=0).sqrt()
        )
        scales = (clip_norm / norms).clamp(max=1)
        if units is not None:
            scales = torch.minimum(scales, 1 / units.sizes.double())[units.owners]
            norms = norms[units.owners]
        finite = norms.isfinite()
        rows = slice(None) if finite.all() else finite
        return {name: part.weighted_sum(scales[rows], rows) for name, part in parts.items()}
