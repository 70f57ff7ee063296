"""A server's record of its run: the history, and the weights that are worth keeping."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from declearn.main.config import FLRunConfig
from declearn.model.api import Model, Vector
from declearn.optimizer import Optimizer

from ...errors import OptionError, show, warn
from .checkpoint import Arrays, Progress, Round
from .metrics import NAMES
from .protocol import LARGEST_MODEL_BYTES


class Journal:
    """With a checkpointer, it takes up the run that its folder holds, and saves every change."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        client_optimizer: Optimizer,
        config: FLRunConfig,
        checkpointer: Any,
    ) -> None:
        self._model, self._optimizer, self._config = model, optimizer, config
        self._folder = Path(checkpointer.folder) if checkpointer else None
        self._holds_best = checkpointer is not None
        weights = self._weights()
        if (size := sum(values.nbytes for values in weights.values())) > LARGEST_MODEL_BYTES:
            raise OptionError(
                f"The model's trainable weights take {size / 2**30:.2f} GiB, and at most "
                f"{LARGEST_MODEL_BYTES // 2**30} GiB can be sent. Freeze some layers."
            )
        parts = [config.training, config.privacy]
        settings: list[Any] = [
            _shapes(weights),
            optimizer.get_config(),
            client_optimizer.get_config(),
        ]
        settings += [part and dataclasses.asdict(part) for part in parts]
        digest = hashlib.sha256(json.dumps(settings, default=repr).encode()).hexdigest()
        self._progress = self._stored(digest, weights) or Progress(digest, weights=weights)
        self._progress.settings = digest
        self.run, self.history = self._progress.run, self._progress.history
        self.members = self._progress.members
        if self._progress.is_finished and not self.wants_another_round():
            folder = show(str(self._folder))
            warn(f"The run in {folder} is finished. To train anew, use another checkpoint folder.")
        self._mark("sent", None)
        self._mark("kept", self.history[-1] if self.history else None)
        self._save()

    @property
    def losses(self) -> list[float]:
        return [entry["loss"] for entry in self.history if entry["loss"] is not None]

    def _stored(self, settings: str, weights: Arrays) -> Progress | None:
        if not (self._folder and (stored := Progress.load(self._folder))):
            return None
        if stored.settings != settings and (stored.is_finished or not stored.history):
            stored.set_aside(self._folder)
            return None
        folder = show(str(self._folder))
        if stored.history:
            if _shapes(stored.weights) != _shapes(weights):
                raise OptionError(
                    f"{folder} holds an unfinished run of another model. Restore that model, or "
                    "use another checkpoint folder."
                )
            self._model.set_weights(self._vector(stored.weights), trainable=True)
            fresh = self._optimizer.get_state()["modules"]
            for at, module in enumerate(self._optimizer.modules):
                if module.aux_name:  # such as Scaffold's sum of states that the clients have lost
                    stored.optimizer["modules"][at] = fresh[at]
            self._optimizer.set_state(stored.optimizer)
        else:
            stored.weights = weights
        return stored

    def admit(self, clients: set[str]) -> None:
        self.members[:] = sorted({*self.members, *clients})
        self._save()

    def wants_another_round(self) -> bool:
        if self._config.early_stop is not None:
            stopper, loss = self._config.early_stop.instantiate(), None
            for entry in self.history:
                loss = loss if entry["loss"] is None else entry["loss"]
                if loss is not None and not stopper.update(loss):
                    return False
        return len(self.history) < self._config.rounds

    def add_round(self, clients: list[str]) -> bool:
        """Record a round, and return True. If its weights are not finite, undo it instead."""
        entry: Round = {"round": len(self.history) + 1, "clients": clients, "evaluated_by": []}
        entry |= dict.fromkeys(["loss", *NAMES]) | {"kept": False, "sent": False}
        weights = self._weights()
        if not all(np.isfinite(values).all() for values in weights.values()):
            self._model.set_weights(self._vector(self._progress.weights), trainable=True)
            self.history.append(entry | {"loss": math.nan})
            self._folder = None  # a new start, with a lower learning rate, redoes this round
            return False
        if self.history:
            self.history[-1]["kept"] = False
        self.history.append(entry | {"kept": True})
        self._progress.weights, self._progress.is_finished = weights, False
        self._save()
        return True

    def add_evaluation(self, loss: float, metrics: dict[str, float], clients: list[str]) -> None:
        self.history[-1] |= {"loss": loss, "evaluated_by": clients} | metrics
        if self._best() is self.history[-1]:
            self._progress.best = self._progress.weights
        self._save()

    def finish(self) -> tuple[Vector, float]:
        """Return the weights that the clients get, and their loss."""
        best = self._best()
        weights = self._vector(self._progress.best if best else self._progress.weights)
        self._mark("sent", best or next((e for e in self.history if e["kept"]), None))
        if self._holds_best and best:  # as in declearn, a checkpointing server ends on the best
            self._model.set_weights(weights, trainable=True)
            self._mark("kept", best)
        self._progress.is_finished = True
        self._save()
        return weights, best["loss"] if best else math.nan

    def _best(self) -> Round | None:
        scored = [e for e in self.history if e["loss"] is not None and math.isfinite(e["loss"])]
        return min(reversed(scored), key=lambda entry: entry["loss"], default=None)

    def _mark(self, key: str, chosen: Round | None) -> None:
        for entry in self.history:
            entry[key] = entry is chosen

    def _weights(self) -> Arrays:
        return {k: np.asarray(v) for k, v in self._model.get_weights(trainable=True).pack().items()}

    def _vector(self, arrays: Arrays) -> Vector:
        return type(self._model.get_weights(trainable=True)).unpack(dict(arrays))

    def _save(self) -> None:
        if self._folder:
            self._progress.optimizer = self._optimizer.get_state()
            self._progress.save(self._folder)


def _shapes(weights: Arrays) -> list[Any]:
    return sorted((name, values.shape) for name, values in weights.items())
