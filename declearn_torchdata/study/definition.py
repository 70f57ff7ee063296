"""What every party to a study agrees on."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from .. import storage
from ..errors import MissingFileError, show
from ..privacy.core.accounting import Budget, gaussian
from ..privacy.core.budget import mu_of, slack_of
from ..schema.rules import Rule
from ..schema.schema import Schema, meaning_of, person_of, rules_of

ONE_PREDICTION = {"model": {"kind": "prediction"}}
FREE_TO_CHANGE = ("training.patience", "training.min_sites")
FROZEN = "model.factory (its frozen weights)"
RUN_BITS = 48
SITE = "site"
STUDY, WEIGHTS = "study.toml", "weights.npz"  # in a run folder

_SECTIONS = {
    "model": ["kind", "factory"],
    "training": ["rounds", "held_out", "min_sites", "patience", "rows_per_person"],
    "privacy": ["epsilon", "delta", "min_persons", "honest_sites"],
}


class FinishedModel(NamedTuple):
    """Another run's model: its study with the fitted schema, its weights, and a hash of it all."""

    study: "Study"
    weights: dict[str, np.ndarray]
    digest: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """`file.py` makes one. A factory's file is looked for from `folder`.

    `models` has those to validate, by their folder as the file spells it.
    """

    name: str
    sites: list[str]
    schema: Schema
    analyses: dict[str, dict[str, Any]]
    kind: str | None
    factory: str | None
    rounds: int
    held_out: float
    min_sites: int
    patience: float
    rows_per_person: int | None
    epsilon: float
    delta: float
    min_persons: int | None
    honest_sites: int | None
    keys: dict[str, str]
    folder: Path
    models: dict[str, FinishedModel] = dataclasses.field(default_factory=dict)
    frozen: str | None = None  # the hash of an own model's frozen weights, once it has been tried

    @functools.cached_property
    def fields(self) -> dict[str, tuple[str, Rule]]:
        """Each field's column at a curator, and its rule. The site counts as a field."""
        fields = {SITE: (SITE, Rule(categories=self.sites))}
        for role in "xy":
            fields |= {n: (f"{role}.{n}", rule) for n, rule in rules_of(self.schema, role).items()}
        return fields

    @property
    def outcomes(self) -> dict[str, Rule]:
        return rules_of(self.schema, "y")

    @property
    def prediction(self) -> dict[str, Any] | None:
        return next((t for t in self.analyses.values() if t["kind"] == "prediction"), None)

    @property
    def target(self) -> tuple[str, Rule]:
        """The outcome that is predicted, or else the first."""
        name = (self.prediction or {}).get("y") or next(iter(self.outcomes))
        return name, self.outcomes[name]

    @property
    def unit(self) -> str:
        return "person" if person_of(self.schema) else "row"

    @property
    def budget(self) -> Budget:
        return Budget(self.epsilon, self.delta)

    @property
    def slack(self) -> float:
        return slack_of(self.budget, self.factory is not None)

    @property
    def mu(self) -> float:
        return mu_of(self.budget, self.slack)

    def epsilon_at(self, left: float) -> float:
        """Return the ε that is spent when this share of the budget is left."""
        return gaussian.epsilon_of(self.mu * max(1 - left, 0) ** 0.5, self.delta - self.slack)

    @property
    def epsilon_alone(self) -> float:
        """The ε that holds even if no other site adds its part of a shared noise."""
        if (self.honest_sites or 1) == 1:
            return self.epsilon
        return gaussian.epsilon_of(
            self.mu * (self.honest_sites or 1) ** 0.5, self.delta - self.slack
        )

    def noise_variance(self, sites: int, own_noise: bool = False) -> float:
        """Return that of a sum over so many sites, where one trusted curator's is 1."""
        if own_noise or not self.honest_sites:
            return max(sites, 1)
        return max(sites, 1) / max(sites - (len(self.sites) - self.honest_sites), 1)

    def factory_of(self, analysis: str) -> str | None:
        """Return the code that makes the model which this analysis trains or validates."""
        if (table := self.analyses[analysis])["kind"] == "validation":
            return self.models[table["model"]].study.factory
        return self.factory if table["kind"] == "prediction" else None

    def keeps_own_noise(self, analysis: str) -> bool:
        table = self.analyses[analysis]
        if table["kind"] in ("prediction", "validation"):  # of which only a part may be by site
            return bool(self.factory_of(analysis))
        return table.get("by") == SITE

    @property
    def factory_file(self) -> Path | None:
        if self.factory is None:
            return None
        if not (file := self.folder / self.factory.rpartition(":")[0]).is_file():
            raise MissingFileError(
                f"There is no file {show(str(file))}. Put the model's file beside the study."
            )
        return file

    def to_toml(self) -> str:
        """Spell out every default, so that a later release reads the same study."""
        content = {"name": self.name, "sites": self.sites, "schema": self.schema.to_dict()}
        content["analysis"] = self.analyses
        for section, keys in _SECTIONS.items():
            content[section] = {k: v for k in keys if (v := getattr(self, k)) is not None}
        content |= {"keys": self.keys} if self.keys else {}
        return tomli_w.dumps(storage.header("study") | content)

    def terms(self) -> dict[str, Any]:
        """Return what the study means, by key. Two parties agree if their terms are equal.

        A run is named after its terms. So a key that is not used must not appear, or the runs of
        earlier releases would lose their names. The two of `[model]` have always appeared.
        """
        terms: dict[str, Any] = {"name": self.name, "sites": self.sites}
        for section, keys in _SECTIONS.items():
            used = [key for key in keys if getattr(self, key) is not None or section == "model"]
            terms |= {f"{section}.{key}": getattr(self, key) for key in used}
        terms |= {f"keys.{site}": key.strip().lower() for site, key in self.keys.items()}
        if file := self.factory_file:
            code = b"\n".join(file.read_bytes().splitlines())
            terms["model.factory (the code in its file)"] = hashlib.sha256(code).hexdigest()
        terms |= {FROZEN: self.frozen} if self.frozen else {}
        person, *fields = meaning_of(self.schema)
        terms["schema.person"] = person
        for role, name, stated in fields:
            terms.setdefault(f"schema.{role} (its fields, in order)", []).append(name)
            for key, value in stated.items():
                ordered = list(map(list, value.items())) if isinstance(value, dict) else value
                terms[f"schema.{role}.{name}.{key}"] = ordered
        if self.analyses != ONE_PREDICTION:
            terms["analysis (its tables, in order)"] = list(self.analyses)
            for name, table in self.analyses.items():
                terms |= {f"analysis.{name}.{key}": value for key, value in table.items()}
                if table["kind"] == "validation":  # each party keeps the folder where it likes
                    terms[f"analysis.{name}.model"] = self.models[table["model"]].digest
        return terms

    def run_digest(self, number: int) -> bytes:
        """Under other terms it is another run, even if a server gives it the same number."""
        unnamed = (*FREE_TO_CHANGE, FROZEN)  # runs had names before frozen weights were compared
        terms = {key: value for key, value in self.terms().items() if key not in unnamed}
        return hashlib.sha256(json.dumps([number, terms], sort_keys=True).encode()).digest()

    def run_name(self, number: int) -> str:
        return self.run_digest(number).hex()[:12]
