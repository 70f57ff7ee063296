"""Fit a built-in model by damped Newton steps on noisy gradients, and average the later steps.

Two things follow the noise, and vanish with it: how far unusual rows are weighed down, and how soon
the steps stop short. So with little noise, a linear model is the pooled likelihood's maximum.
"""

import math

import numpy as np

from ...privacy.core.queries.fitting import Curvature, Gradient
from ...privacy.core.queries.model import Network
from ...privacy.core.queries.targets import Classes, Counts
from ..ask import Ask
from ..definition import Study
from ..models import HIDDEN, vector_sizes
from .centres import centred
from .design import Design
from .scaling import Statistics

_STEPS, _MOMENTUM = {"linear": 30, "mlp": 150}, {"linear": 0.4, "mlp": 0.8}
_MAX_LOOSENESS = {"linear": 16, "mlp": 1}  # noise wanders along a hidden layer's flat directions
_VECTOR_STEPS, _VECTOR_MOMENTUM = 100, 0.8
_CENTRES_SHARE = 0.04
_CURVATURE_SHARE = 0.06
_CURVATURE_TIMES = (0, 0.07, 0.17, 0.3, 0.47)  # in parts of the run
_MAX_CURVED = 512  # features, beyond which a Hessian costs more than it saves
_CORRELATION = 3  # the curvature that is assumed with no Hessian, over that along one feature
_LONGEST_STEP = 1.5  # in logits, or in the target's scales
_HALF_PRECISE = 0.1  # the ratio of privacy noise to sampling noise at which `Design` is half-way


class NetworkFit:
    """`start` is the weights of a `TableModel`, in the order of its parameters."""

    def __init__(
        self, ask: Ask, study: Study, statistics: Statistics, rounds: int, start: np.ndarray | None
    ) -> None:
        kind, rounds, sizes = str(study.kind), max(rounds, 1), vector_sizes(study.schema)
        self._vectors = [
            centred(ask.part(_CENTRES_SHARE / len(sizes)), f"x.{name}", size)
            for name, size in sizes.items()
        ]
        self._ask = ask = ask.part(1 - _CENTRES_SHARE * bool(sizes))
        offset = self._choose_bounds(statistics, study.target[0], _MAX_LOOSENESS[kind])
        self._weights, self._last = self._first_weights(
            len(offset), HIDDEN * (kind == "mlp"), start
        )
        self._weights[: len(offset), 0] += offset
        self._now = self._mean = np.append(self._weights, self._last)
        self._velocity, self._taken = np.zeros_like(self._now), 0
        steps, self._momentum = _STEPS[kind], _MOMENTUM[kind]
        if sizes:  # which are too wide for a Hessian
            steps, self._momentum = max(steps, _VECTOR_STEPS), _VECTOR_MOMENTUM
        self._per_round = math.ceil(steps * np.clip(self._looseness / 2, 1, 3) / rounds)
        self._steps = self._per_round * rounds
        # What a Hessian leaves out makes steps too long: lookups, other outputs, the hidden layer.
        self._rate = 2 / (2 + len(self._design.splits) + (len(offset) > 1) + 2 * (kind == "mlp"))
        self._plan_damping()
        self.plan = {
            "steps_per_round": self._per_round,
            "clip_norm": self._radius,
            "learning_rate": self._rate,
        }
        self.batch_sizes = {
            site: max(round(size * (1 - study.held_out)), 0)
            for site, size in ask.sites.sizes.items()
        }

    @property
    def model(self) -> Network:
        return self._design.network(*self._split(self._mean))

    def state(self) -> dict[str, np.ndarray]:
        return self._design.state(*self._split(self._mean))

    def round(self) -> tuple[str, ...]:
        """Return the sites that took part in every step."""
        sites = [self._take_step() for _ in range(self._per_round)]
        return tuple(site for site in sites[0] if all(site in others for others in sites))

    def _choose_bounds(self, statistics: Statistics, y: str, loosest: float) -> np.ndarray:
        """Go by the ratio of privacy noise to sampling noise. Return the outputs to start from."""
        ask, target = self._ask, statistics.target(y)
        offset, information, worst, bend, most_bend = np.zeros(1), 1.0, 1.0, 1.0, 1.0
        if isinstance(target, Classes):
            masses = statistics.class_shares(target.field) * target.weights.clip(1e-9)
            chances, logits = masses / masses.sum(), np.log(masses)
            offset = np.diff(logits) if len(logits) == 2 else logits - logits.max()
            bend, most_bend = masses.sum() * (chances * (1 - chances)).max(), 0.5
            information, worst = masses.sum() * bend, (target.weights * (1 - chances)).max()
        self._plain_length = Design(statistics, 0, self._vectors).length
        ratio = ask.noise_std() * self._plain_length * worst / math.sqrt(ask.weight * information)
        self._design = Design(statistics, 1 / (1 + ratio / _HALF_PRECISE), self._vectors)
        self._looseness = room = float(np.clip(0.5 / math.sqrt(ratio), 1, loosest))
        if not isinstance(target, Classes):  # a low bound would bias a skewed quantity's mean
            worst, room = float(np.clip(ratio**-0.5, 0.75, 2 + room)), min(room, 2)
            target = statistics.target(y, worst)
        if isinstance(target, Counts) and statistics.outcome:
            offset, worst, most_bend = offset + statistics.outcome.log_rate, target.bound, 3
        # Under heavy noise every row fills the radius. Otherwise only unusual rows reach it.
        length = self._design.length
        self._target, self._radius = target, worst * length * (room if room > 1 else 0.5)
        self._reach = length * min(3 * room * bend, most_bend) / worst * math.sqrt(len(offset))
        self._bend = ask.weight * bend / (room * worst * length)  # along one feature, in the sums
        return offset

    def _first_weights(
        self, outputs: int, hidden: int, start: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        design, draws = self._design, np.random.default_rng(0)
        width = len(design.stretch)
        if start is None:
            inner = draws.normal(0, 0.4 / self._plain_length, (hidden, width)) / design.stretch
            last = draws.normal(0, 0.5 / math.sqrt(HIDDEN), (outputs, hidden))
            return np.vstack([np.zeros((outputs, width)), inner]), last
        ends = np.cumsum([outputs * (width - 1), outputs, hidden * (width - 1), hidden])
        linear, bias, inner, inner_bias, last = np.split(start, ends)
        layers = np.append(linear, inner).reshape(-1, width - 1)
        return design.from_served(layers, np.append(bias, inner_bias)), last.reshape(outputs, -1)

    def _plan_damping(self) -> None:
        """Brake so that all steps together add no more noise to a weight than its likely size."""
        ask, design = self._ask, self._design
        reach = self._steps * self._rate / (1 - self._momentum)
        likely = self._looseness**2 / self._plain_length / design.stretch
        self._brake = reach * ask.noise_std() / likely
        self._brake[0] /= 3  # the intercept may be far from where it starts
        self._gains = 1 / (_CORRELATION * self._bend + self._brake)
        self._inverses = np.zeros((0, 0, 0))
        noise = ask.noise_std(_CURVATURE_SHARE / len(_CURVATURE_TIMES)) * self._reach
        shows = noise * math.sqrt(2 * design.dense) < _CORRELATION * self._bend
        fits = design.dense <= _MAX_CURVED and len(self._last) * design.dense**2 < 2**21
        times = (
            _CURVATURE_TIMES if shows and fits and not (self._last.size or self._vectors) else ()
        )
        self._curvature_steps = {int(time * self._steps) for time in times}

    def _take_step(self) -> tuple[str, ...]:
        design, (units, width) = self._design, self._weights.shape
        model = design.network(*self._split(self._now))
        if self._taken in self._curvature_steps:
            self._measure_curvature(model)
        share = (1 - _CURVATURE_SHARE * bool(self._curvature_steps)) / self._steps
        found = self._ask(Gradient(model, self._target, self._radius), share)
        *parts, last = np.split(found.values, np.append(design.splits, width) * units)
        slope = np.hstack([part.reshape(units, -1) for part in parts])
        move = slope * self._gains
        for unit, inverse in enumerate(self._inverses):
            move[unit, : design.dense] = inverse @ slope[unit, : design.dense]
        move = np.append(move, last * self._gains.min())
        self._velocity = self._momentum * self._velocity + self._rate * move
        changes = self._split(self._velocity)[0][: len(self._last)]
        longest = np.append(changes * design.stretch, np.sqrt(changes**2 @ design.variances))
        self._velocity /= max(np.abs(longest).max() / _LONGEST_STEP, 1)
        self._now, self._taken = self._now + self._velocity, self._taken + 1
        self._mean = self._mean + (self._now - self._mean) / max(self._taken - self._steps // 2, 1)
        return found.sites

    def _measure_curvature(self, model: Network) -> None:
        dense, outputs = self._design.dense, len(self._last)
        query = Curvature(model, self._target, self._radius, self._reach)
        found = self._ask(query, _CURVATURE_SHARE / len(self._curvature_steps))
        values, noise = found.values * self._reach, found.noise_std * self._reach
        blocks = values[: outputs * dense**2].reshape(outputs, dense, dense)
        bends, axes = np.linalg.eigh((blocks + blocks.transpose(0, 2, 1)) / 2)
        hessians = (axes * bends.clip(0)[:, None]) @ axes.transpose(0, 2, 1)
        wide = np.split(values[blocks.size :], (self._design.splits[1:] - dense) * outputs)
        diagonals = [hessians.diagonal(0, 1, 2), *(part.reshape(outputs, -1) for part in wide)]
        damping = self._brake + noise * math.sqrt(dense / 2) + 1e-4 * self._bend
        self._inverses = np.linalg.inv(hessians + np.diag(damping[:dense]))
        self._gains = 1 / (np.hstack(diagonals).clip(0) + damping)

    def _split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights, last = np.split(flat, [self._weights.size])
        return weights.reshape(self._weights.shape), last.reshape(self._last.shape)
