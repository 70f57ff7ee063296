"""The end of a study as numbers alone, from which each party writes its own run folder."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from .. import storage
from . import run_folder
from .allowance import Plan
from .evaluation import Evaluation
from .figures import Figure
from .messages import Message
from .models import feature_names, linear_weights
from .party import Party
from .report import page as report

UNKNOWN = Figure(-1, -1, -1)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Sites are in the study's order. A figure is a row of three, and UNKNOWN if none is known."""

    estimate: np.ndarray
    weights: np.ndarray
    persons: np.ndarray
    epsilons: np.ndarray
    took_part: np.ndarray
    curve: np.ndarray
    results: np.ndarray
    cap: np.ndarray

    def message(self) -> Message:
        return Message.of("outcome", **vars(self))

    @classmethod
    def read(cls, message: Message, party: Party) -> "Outcome":
        sites, rounds = len(party.study.sites), party.study.rounds
        return cls(
            party.read_estimate(message),
            party.read_weights(message),
            message.numbers("persons", sites),
            message.numbers("epsilons", sites),
            message.numbers("took_part", rounds, sites),
            message.numbers("curve", rounds, 3),
            message.numbers("results", 2, 3),
            message.numbers("cap"),
        )

    def save(self, folder: Path, party: Party, plan: Plan, run: str) -> dict[str, Any]:
        """Write the run folder, and return its history."""
        party.fit(self.estimate)
        party.load(self.weights)
        history, linear = self._history(plan, run, party), linear_weights(party.module)
        run_folder.save_results(folder, history, party.fitted, party.module)
        page = report.page(
            party.fitted, history, linear and (feature_names(party.fitted.schema), *linear)
        )
        run_folder.write(folder / run_folder.REPORT, page.encode())
        return history

    def _history(self, plan: Plan, run: str, party: Party) -> dict[str, Any]:
        study, recipe, classes = plan.study, plan.recipe, len(plan.study.target[1].class_names)
        names = {0: ["mae", "rmse"], 2: ["accuracy", "auc"]}.get(classes, ["accuracy"])
        measured = Evaluation(study, plan.persons).curve_rounds
        sites = [
            {
                "name": name,
                "persons": int(persons) if persons > 0 else None,
                "rounds": int(rounds),
                "batch_size": recipe.batch_size(int(persons)) if persons >= 1 else None,
                "epsilon": float(epsilon),
            }
            for name, persons, rounds, epsilon in zip(
                study.sites, self.persons, self.took_part.sum(axis=0), self.epsilons, strict=True
            )
        ]
        rounds = [
            {"round": number, "sites": np.array(study.sites)[there != 0].tolist()}
            | ({names[0]: _figure(self.curve[number - 1])} if number in measured else {})
            for number, there in enumerate(self.took_part, 1)
        ]
        results = dict(zip(names, map(_figure, self.results), strict=False))
        return storage.header("run") | {
            "study": study.name,
            "run": run,
            "epsilon": study.epsilon,
            "delta": study.delta,
            "unit": study.unit,
            "sites": sites,
            "recipe": {
                "statistics_share": recipe.statistics_share,
                "training_share": 1 - recipe.statistics_share - recipe.evaluation_share,
                "evaluation_share": recipe.evaluation_share,
                "steps_per_round": recipe.steps_per_round,
                "clip_norm": recipe.clip_norm,
                "learning_rate": recipe.rate_for(party.module),
            },
            "rounds": rounds,
            "results": results if study.held_out else {},
            "error_cap": float(self.cap) if study.held_out and not classes else None,
        }


def _figure(row: np.ndarray) -> dict[str, float] | None:
    return None if row[0] < 0 else Figure(*row.tolist())._asdict()
