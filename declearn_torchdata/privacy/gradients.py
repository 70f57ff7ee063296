"""One parameter's per-sample gradients, in full or as factors, and their clipped sum."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

import torch


class PerSample(Protocol):
    def squared_norms(self) -> torch.Tensor:
        """Return, in float64, each sample's squared norm or slightly more."""

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return the sum of the gradients of `rows`, each times its scale."""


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

    def squared_norms(self) -> torch.Tensor:
        return _norms(self.gradients.reshape(len(self.gradients), -1)).square()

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

    def squared_norms(self) -> torch.Tensor:
        terms = _norms(self.activations) * _norms(self.backprops)
        if terms.shape[1] == 1:
            return terms[:, 0].square()
        activations, backprops = self.activations.double(), self.backprops.double()
        squared = ((activations @ activations.mT) * (backprops @ backprops.mT)).sum(dim=(1, 2))
        return _with_rounding(squared, terms)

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

    def squared_norms(self) -> torch.Tensor:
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


def clip_and_sum(parts: Mapping[str, PerSample], clip_norm: float) -> dict[str, torch.Tensor]:
    """Clip each sample by one norm over all parameters. A non-finite one counts as zero."""
    norms = torch.stack([part.squared_norms() for part in parts.values()]).sum(dim=0).sqrt()
    finite = norms.isfinite()
    rows = slice(None) if finite.all() else finite
    scales = (clip_norm / norms[rows]).clamp(max=1)
    return {name: part.weighted_sum(scales, rows) for name, part in parts.items()}
