"""Fit a built-in model by Newton's steps on noisy gradients, and average the later steps.

Two things follow the noise, and vanish with it: how far unusual rows are weighed down, and how far
weights are pulled towards 0. So with little noise a linear model is the pooled likelihood's maximum.
"""

import math
import os

import numpy as np

from ...privacy.core.queries.fitting import Curvature, Gradient
from ...privacy.core.queries.model import Classes, Network
from ..ask import Ask
from ..definition import Study
from ..models import HIDDEN
from .design import Design
from .scaling import Statistics

T = dict(
    steps=30,
    mom=0.4,
    hs=0.1,
    prior=3.0,
    loose=0.5,
    top=3.0,
    floor=0.5,
    ramp=0.3,
    late=0.3,
    lr=1.0,
    damp=1.0,
    hthr=1.0,
    pr=0.3,
)
T.update(eval(os.environ.get("TUNE", "{}")))
_MLP_STEPS, _MLP_MOMENTUM = 150, 0.8
_CURVATURE_STEPS = (0, 2, 5, 9, 14)
_MAX_CURVED = 512  # features, beyond which a Hessian costs more than it saves
_LONGEST_STEP = 1.5  # in logits, or in the target's scales


class NetworkFit:
    def __init__(
        self, ask: Ask, study: Study, statistics: Statistics, rounds: int, start: np.ndarray | None
    ) -> None:
        self._ask, hidden = ask, HIDDEN * (study.kind == "mlp")
        self._set_bounds(statistics)
        outputs, width = len(self._offset), len(self._design.stretch)
        draws = np.random.default_rng(0)
        self._weights = np.zeros((outputs + hidden, width))
        self._weights[outputs:] = draws.normal(0, 1 / self._length, (hidden, width))
        self._weights /= self._design.stretch
        self._last = draws.normal(0, 0.3 / math.sqrt(HIDDEN), (outputs, hidden))
        if start is not None:
            self._take(start)
        self._weights[:outputs, 0] += self._offset
        self._now = self._mean = np.append(self._weights, self._last)
        self._velocity, self._averaged, self._step = np.zeros_like(self._now), 0.0, 0
        self._steps = math.ceil((_MLP_STEPS if hidden else T["steps"]) / max(rounds, 1))
        self._total = self._steps * max(rounds, 1)
        self._plan_curvature(hidden)
        self.plan = {
            "steps_per_round": self._steps,
            "clip_norm": self._radius,
            "learning_rate": self._rate,
        }
        self.batch_sizes = {s: round(n * (1 - study.held_out)) for s, n in ask.sites.sizes.items()}

    def _set_bounds(self, statistics: Statistics) -> None:
        """Choose the bounds by the ratio of the privacy noise to the sampling noise."""
        ask, target = self._ask, statistics.target()
        self._offset, information, worst, bend = np.zeros(1), 1.0, 1.0, 1.0
        if isinstance(target, Classes):
            masses = statistics.class_shares * target.weights.clip(1e-9)
            chances, logits = masses / masses.sum(), np.log(masses)
            self._offset = np.diff(logits) if len(logits) == 2 else logits - logits.max()
            bend = masses.sum() * (chances * (1 - chances)).max()
            information, worst = masses.sum() * bend, (target.weights * (1 - chances)).max()
        length = math.sqrt(Design(statistics, 0).variances.sum())
        ratio = ask.noise_std() * length * worst / math.sqrt(ask.weight * information)
        self._design = Design(statistics, 1 / (1 + (ratio / T["pr"])))
        self._length, self._fields = math.sqrt(self._design.variances.sum()), length**2
        looseness = float(np.clip(T["loose"] / math.sqrt(ratio), T["floor"], 16))
        if not isinstance(target, Classes):
            worst = float(np.clip(2 * looseness, 0.75, 16))
            target, looseness = statistics.target(worst), min(looseness, 3)
        self._target, self._radius = target, looseness * worst * self._length
        self._reach = (
            self._length
            * min(3 * bend / worst, 1 / worst if worst > 1 else 0.5)
            * max(looseness, 1)
        )
        # The curvature along a feature of variance 1, in the units of the sums.
        self._bend = ask.weight * bend / (max(looseness, 1) * worst * self._length)

    def _plan_curvature(self, hidden: int) -> None:
        dense, outputs = self._design.dense, len(self._offset)
        noise = self._ask.noise_std(T["hs"] / len(_CURVATURE_STEPS)) * self._reach * outputs**0.5
        is_worth_it = noise * math.sqrt(2 * dense) < T["hthr"] * T["top"] * self._bend
        fits = dense <= _MAX_CURVED and outputs * dense**2 < 2**21
        self._curvature_share = T["hs"] * (is_worth_it and fits and not hidden)
        self._momentum = _MLP_MOMENTUM if hidden else T["mom"]
        self._rate = T["lr"] / (1 + (len(self._design.splits) + (outputs > 1)) / 2)
        # Each step's noise is smaller than the last, and only the later ones are averaged.
        ramp = np.minimum(np.arange(1, self._total + 1) / self._total / T["ramp"], 1)
        self._shares = ramp / ramp.sum() * (1 - self._curvature_share)
        self._bends = np.tile(self._bend * self._design.variances, (outputs + hidden, 1))
        self._inverses = np.zeros((0, 0, 0))
        self._set_ridge(0)
        self._gains = 1 / (T["top"] * self._bend * self._design.stretch**0 + self._ridge)

    def _set_ridge(self, noise: float) -> None:
        """The pull that a normal prior implies, for the noise on the mean of all gradients."""
        prior = T["prior"] / self._fields / self._design.stretch**2
        doubt = self._ask.noise_std(0.7) ** 2 / prior
        self._ridge = doubt / np.maximum(self._bends + noise, np.sqrt(doubt))
        self._ridge[:, 0] = 0

    def round(self) -> tuple[str, ...]:
        sites = [self._take_step() for _ in range(self._steps)]
        return tuple(site for site in sites[0] if all(site in others for others in sites))

    def _take_step(self) -> tuple[str, ...]:
        design, model, weights = self._design, self._network(self._now), self._split(self._now)[0]
        if self._curvature_share and self._step in _CURVATURE_STEPS:
            self._measure_curvature(model)
        found = self._ask(Gradient(model, self._target, self._radius), self._shares[self._step])
        units, size = len(weights), weights.size
        parts = np.split(found.values[:size], design.splits * units)
        slope = np.hstack([part.reshape(units, -1) for part in parts]) - self._ridge * weights
        move = slope * self._gains
        for unit, inverse in enumerate(self._inverses):
            move[unit, : design.dense] = inverse @ slope[unit, : design.dense]
        move = self._rate * np.append(move, found.values[size:] / (T["top"] * self._bend))
        self._velocity = self._momentum * self._velocity + move
        changes = self._velocity[:size].reshape(units, -1)[: len(self._offset)]
        longest = max(
            np.abs(changes * design.stretch).max(), np.sqrt(changes**2 @ design.variances).max()
        )
        self._velocity /= max(longest / _LONGEST_STEP, 1)
        self._now, self._step = self._now + self._velocity, self._step + 1
        self._averaged += self._step > T["late"] * self._total
        self._mean = self._mean + (self._now - self._mean) / max(self._averaged, 1)
        return found.sites

    def _measure_curvature(self, model: Network) -> None:
        dense, outputs = self._design.dense, len(self._offset)
        reach = self._reach * outputs**0.5
        query = Curvature(model, self._target, self._radius, reach)
        found = self._ask(query, self._curvature_share / len(_CURVATURE_STEPS))
        values, noise = found.values * reach, found.noise_std * reach
        blocks = values[: outputs * dense**2].reshape(outputs, dense, dense)
        bends, axes = np.linalg.eigh((blocks + blocks.transpose(0, 2, 1)) / 2)
        hessians = (axes * bends.clip(0)[:, None]) @ axes.transpose(0, 2, 1)
        wide = np.split(values[blocks.size :], (self._design.splits[1:] - dense) * outputs)
        diagonals = [hessians.diagonal(0, 1, 2), *(part.reshape(outputs, -1) for part in wide)]
        self._bends = np.hstack(diagonals).clip(0)
        self._set_ridge(0)
        damping = self._ridge + T["damp"] * noise * math.sqrt(2 * dense) + 1e-4 * self._bend
        self._inverses = np.linalg.inv(hessians + damping[:, :dense, None] * np.eye(dense))
        self._gains = 1 / (self._bends + damping)

    def _take(self, weights: np.ndarray) -> None:
        """Go on from the weights of a `TableModel`, in the order of its parameters."""
        (outputs, hidden), width = self._last.shape, self._weights.shape[1] - 1
        ends = np.cumsum([outputs * width, outputs, hidden * width, hidden])
        linear, bias, inner, inner_bias, last = np.split(weights, ends)
        layers = np.append(linear, inner).reshape(-1, width)
        self._weights = self._design.from_served(layers, np.append(bias, inner_bias))
        self._last = last.reshape(outputs, hidden)

    def _split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights, last = np.split(flat, [self._weights.size])
        return weights.reshape(self._weights.shape), last.reshape(self._last.shape)

    def _network(self, flat: np.ndarray) -> Network:
        return self._design.network(*self._split(flat))

    @property
    def model(self) -> Network:
        return self._network(self._mean)

    def state(self) -> dict[str, np.ndarray]:
        return self._design.state(*self._split(self._mean))
