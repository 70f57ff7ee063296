"""One parameter's per-sample gradients, in full or as factors, and their clipped sum."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from .precision import full_precision

# docs/topics/privacy.md states the rounding that follows from these limits.
_ROUNDING = 2.0**-24  # of one operation in float32
_GRAM_ERROR = 2.0**-8  # the most, as a share of a squared norm, for which float32 is used
_LARGEST_TERMS = 128  # in clip norms, for a unit whose terms join those of others in one sum
_LEAST_NORM, _LEAST_SCALE = 2.0**-40, 2.0**-60  # far enough from float32's subnormal numbers
_ROWS_A_SUM, _ENTRIES_A_NORM = 1024, 4096  # in float32, whose error grows with their number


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
        squared = pairs[0].new_empty(len(self.sizes), 2, dtype=torch.float64)
        for units, slots, real in self._layouts:
            lined = [tensor.index_select(0, slots.flatten()) for tensor in pairs]
            for backprops in lined[1::2]:
                backprops.masked_fill_(~real.view(-1, 1, 1), 0)
            squared[units] = norms(*(t.reshape(len(units), -1, *t.shape[2:]) for t in lined))
        return squared


class PerSample(Protocol):
    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        """Return two columns in float64, with a line for each row or for each unit's sum.

        They are its squared norm, and what that would be if none of its terms cancelled.
        """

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
    wide, length = _wide(rows), rows.shape[-1]
    if length <= _ENTRIES_A_NORM:
        norms = torch.linalg.vector_norm(wide, dim=-1).double()
    else:  # small entries would be lost beside the running total
        whole = length - length % _ENTRIES_A_NORM
        blocks = wide[..., :whole].unflatten(-1, (-1, _ENTRIES_A_NORM)), wide[..., None, whole:]
        each = torch.cat([torch.linalg.vector_norm(part, dim=-1) for part in blocks], dim=-1)
        norms = torch.linalg.vector_norm(each.double(), dim=-1)
    if not (fitting := norms.clamp(1e-15, 1e18)).equal(norms):
        unsure = fitting != norms
        norms[unsure] = torch.linalg.vector_norm(rows[unsure].double(), dim=-1)
    return norms


def _with_terms(squared: torch.Tensor, term_norms: torch.Tensor) -> torch.Tensor:
    return torch.stack([squared.clamp(min=0), term_norms.sum(dim=1).square()], dim=1)


def _term_norms(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A factor has a least size, since a huge one would magnify the underflow of a tiny one."""
    return left.clamp(min=_LEAST_NORM) * right.clamp(min=_LEAST_NORM)


def _scaled(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    wide = _wide(rows)
    return (wide * scales.to(wide.dtype)[:, None, None]).flatten(0, 1)


@dataclasses.dataclass
class Full:
    gradients: torch.Tensor  # (batch, *parameter)

    def dense(self) -> torch.Tensor:
        return self.gradients

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        flat = self.gradients.reshape(len(self.gradients), -1)
        if units is None:
            return _norms(flat).square()[:, None].expand(-1, 2)
        norms = _norms(units.total(_wide(flat))), units.total(_norms(flat))
        return torch.stack(norms, dim=1).square()

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        gradients = _wide(self.gradients[rows])
        return torch.tensordot(scales.to(gradients.dtype), gradients, dims=1)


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
            left, right = _norms(self.activations), _norms(self.backprops)
            return torch.cat([left * right, _term_norms(left, right)], dim=1).square()
        activations, backprops = _wide(self.activations), _wide(self.backprops)
        if not keeps_factors(positions, inner, outer):
            squared = (backprops.double().mT @ activations.double()).square().sum(dim=(1, 2))
            return _with_terms(squared, _term_norms(_norms(activations), _norms(backprops)))
        # At worst, float32 is off by this share of the second column, which is about `positions`
        # times the first when the terms are unrelated.
        error = (inner + outer + positions) * _ROUNDING
        if 1.5 * positions * error > _GRAM_ERROR or activations.dtype == torch.float64:
            return _by_gram_matrices(activations.double(), backprops.double())
        found = _by_gram_matrices(activations, backprops)
        squared, uncancelled = found.unbind(dim=1)
        is_sure = (
            error * uncancelled + _LEAST_NORM**2 < _GRAM_ERROR * squared
        ) & squared.isfinite()
        if not is_sure.all():
            again = ~is_sure
            found[again] = _by_gram_matrices(activations[again].double(), backprops[again].double())
        return found

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        activations = _wide(self.activations[rows]).flatten(0, 1)
        return _scaled(self.backprops[rows], scales).to(activations.dtype).T @ activations


def _by_gram_matrices(activations: torch.Tensor, backprops: torch.Tensor) -> torch.Tensor:
    grams = activations @ activations.mT, backprops @ backprops.mT
    terms = _term_norms(*(gram.diagonal(0, 1, 2).double().sqrt() for gram in grams))
    return _with_terms(grams[0].mul_(grams[1]).sum(dim=2).double().sum(dim=1), terms)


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
        return _with_terms(squared, _norms(self.backprops))

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        scaled = _scaled(self.backprops[rows], scales)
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
        # The two uses may cancel each other, so each one's norm needs float64.
        mapped = LinearFactors(mapped.activations.double(), mapped.backprops)
        each = torch.stack([embedded.squared_norms(), mapped.squared_norms()], dim=1)
        at_ids = mapped.backprops.gather(
            2, embedded.ids[:, None].expand(-1, mapped.backprops.shape[1], -1)
        )
        shared = at_ids * (mapped.activations @ embedded.backprops.double().mT)
        return _with_terms(
            each[..., 0].sum(dim=1) + 2 * shared.sum(dim=(1, 2)), each[..., 1].sqrt()
        )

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

    One that is not finite counts as zero. One whose terms are so large that they would round other
    units away, or so small that they would underflow, is formed on its own and then measured.
    """
    if not parts:
        return {}
    with full_precision():
        squared = torch.stack([part.squared_norms(units) for part in parts.values()]).sum(dim=0)
        norms, terms = squared.sqrt().unbind(dim=1)
        scales = (clip_norm / norms).clamp(max=1 if units is None else 1 / units.sizes.double())
        largest = scales * terms.clamp(min=_LEAST_NORM)
        is_plain = (largest <= _LARGEST_TERMS * clip_norm) & (scales >= _LEAST_SCALE)
        owners = slice(None) if units is None else units.owners
        scales, joins = scales[owners], is_plain[owners]
        if len(joins) <= _ROWS_A_SUM and joins.all():
            return {name: part.weighted_sum(scales, slice(None)) for name, part in parts.items()}
        blocks = joins.nonzero()[:, 0].split(_ROWS_A_SUM)
        total = {name: _sum_in_blocks(part, scales, blocks) for name, part in parts.items()}
        for unit in (~is_plain & norms.isfinite()).nonzero():
            rows = unit if units is None else (units.owners == unit).nonzero()[:, 0]
            shares = scales.new_full(rows.shape, 1 / len(rows))
            mean = {name: part.weighted_sum(shares, rows) for name, part in parts.items()}
            for name, gradient in _clipped(mean, clip_norm).items():
                total[name] += gradient
        return total


def _sum_in_blocks(
    part: PerSample, scales: torch.Tensor, blocks: Sequence[torch.Tensor]
) -> torch.Tensor:
    sums = (part.weighted_sum(scales[rows], rows) for rows in blocks)
    first = next(sums)
    return functools.reduce(torch.Tensor.add_, sums, first.double()).to(first.dtype)


def _clipped(gradient: dict[str, torch.Tensor], clip_norm: float) -> dict[str, torch.Tensor]:
    """Clip one gradient of any magnitude. What would be subnormal is dropped, not rounded up."""
    flat = torch.cat([part.flatten().double() for part in gradient.values()])
    if not 0 < (peak := float(flat.abs().max())) < math.inf:
        return {}
    flat /= peak
    flat *= min(peak, clip_norm / float(flat.norm()))
    pieces = flat.split([part.numel() for part in gradient.values()])
    return {
        name: piece.where(piece.abs() >= torch.finfo(part.dtype).tiny, 0).to(part).view(part.shape)
        for (name, part), piece in zip(gradient.items(), pieces, strict=True)
    }
