"""The study file: what every party agrees on, checked before anything is spent."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomli_w

from .. import storage
from ..errors import MissingFileError, OptionError, show
from ..privacy.core.accounting.terms import is_between
from ..schema.rules import ANY_LENGTH, Rule, unknown_key
from ..schema.schema import Schema, meaning_of, person_of, rules_of, schema_problems

MAX_SITES, MAX_ROUNDS = 64, 1000
_MAX_PROBLEMS = 50
_NAME = re.compile(r"\w([\w .'-]{0,62}\w)?")  # a site's name is also that of its files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """A factory's file is looked for from `folder`. docs/study.md explains the rest."""

    name: str
    sites: list[str]
    schema: Schema
    epsilon: float
    delta: float = 1e-5
    kind: str | None = "linear"
    factory: str | None = None
    rounds: int = 10
    held_out: float = 0.2
    min_sites: int
    patience: float = 600
    folder: Path = Path()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Study":
        content, file = storage.read_toml(path, "study"), Path(path).expanduser()
        storage.check_header(storage.header("study") | content, "study", show(os.fspath(path)))
        return cls.of(content, file.absolute().parent, show(os.fspath(path)))

    @classmethod
    def of(cls, content: dict[str, Any], folder: Path = Path(), name: str = "The study") -> "Study":
        if problems := list(_problems(content)):
            listed = "".join(f"\n- {problem}" for problem in problems[:_MAX_PROBLEMS])
            raise OptionError(f"{name} has {len(problems)} problem(s):{listed}")
        values = {"min_sites": len(content["sites"])}
        for section in _SECTIONS:
            values |= content.get(section, {})
        return cls(
            name=content["name"],
            sites=content["sites"],
            schema=Schema(content["schema"]),
            folder=folder,
            **values | dict.fromkeys(["kind"] * ("factory" in values)),  # type: ignore[arg-type]
        )

    @property
    def target(self) -> tuple[str, Rule]:
        return next(iter(rules_of(self.schema, "y").items()))

    @property
    def unit(self) -> str:
        return "person" if person_of(self.schema) else "row"

    @property
    def factory_file(self) -> Path | None:
        if self.factory is None:
            return None
        if not (file := self.folder / self.factory.rpartition(":")[0]).is_file():
            raise MissingFileError(
                f"There is no file {show(str(file))}. Put the model's file beside the study."
            )
        return file

    def to_dict(self) -> dict[str, Any]:
        """Spell out every default, so that a later release reads the same study."""
        content = {"name": self.name, "sites": self.sites, "schema": self.schema.to_dict()}
        for section, keys in _SECTIONS.items():
            values = {key: getattr(self, key) for key in keys}
            content[section] = {key: value for key, value in values.items() if value is not None}
        return content

    def to_toml(self) -> str:
        return tomli_w.dumps(storage.header("study") | self.to_dict())

    def terms(self) -> dict[str, Any]:
        """Return what the study means, by key. Two parties agree if their terms are equal."""
        terms: dict[str, Any] = {"name": self.name, "sites": self.sites}
        terms |= {f"{s}.{key}": getattr(self, key) for s, keys in _SECTIONS.items() for key in keys}
        if file := self.factory_file:
            code = b"\n".join(file.read_bytes().splitlines())
            terms["model.factory (the code in its file)"] = hashlib.sha256(code).hexdigest()
        person, *fields = meaning_of(self.schema)
        terms["schema.person"] = person
        for role, name, stated in fields:
            terms.setdefault(f"schema.{role} (its fields, in order)", []).append(name)
            for key, value in stated.items():
                ordered = list(map(list, value.items())) if isinstance(value, dict) else value
                terms[f"schema.{role}.{name}.{key}"] = ordered
        return terms


def differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and len(value) <= 200


def _are_sites(value: Any) -> bool:
    if not (isinstance(value, list) and 0 < len(value) <= MAX_SITES):
        return False
    valid = {name.casefold() for name in value if isinstance(name, str) and _NAME.fullmatch(name)}
    return len(valid) == len(value)


def _is_factory(value: Any) -> bool:
    file, _, function = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return file.endswith(".py") and function.isidentifier()


def _count_up_to(most: int) -> "_Check":
    return lambda v: type(v) is int and 0 < v <= most, f"a whole number from 1 to {most}"


_Check = tuple[Callable[[Any], bool], str]
_SECTIONS: dict[str, dict[str, _Check]] = {
    "model": {
        "kind": (lambda value: value in ("linear", "mlp"), '"linear" or "mlp"'),
        "factory": (_is_factory, 'a file and its function, such as "models.py:make"'),
    },
    "training": {
        "rounds": _count_up_to(MAX_ROUNDS),
        "held_out": (lambda v: is_between(v, -1, 1) and v >= 0, "a share from 0 to below 1"),
        "min_sites": _count_up_to(MAX_SITES),
        "patience": (lambda value: is_between(value, 0, 10**7), "a number of seconds above 0"),
    },
    "privacy": {
        "epsilon": (lambda v: is_between(v) and 0.01 <= v <= 100, "a number from 0.01 to 100"),
        "delta": (lambda v: is_between(v) and 1e-12 <= v <= 0.01, "a number from 1e-12 to 0.01"),
    },
}
_TOP: dict[str, _Check] = {
    "name": (_is_name, 'a short text, such as "liver"'),
    "sites": (
        _are_sites,
        f"a list of up to {MAX_SITES} different names, each of letters, digits, spaces and - _ .",
    ),
    **dict.fromkeys(["schema", *_SECTIONS], (lambda v: isinstance(v, dict), "a [table]")),
    **dict.fromkeys(["format", "version"], (lambda _: True, "")),
}
_HOMES = {key: f"under [{section}]" for section, keys in _SECTIONS.items() for key in keys}
_HOMES |= {"name": "above the first [table]", "sites": "above the first [table]"}
_HOMES |= {"person": "under [schema]"}
_REQUIRED = {
    "name": 'name = "my study"',
    "sites": 'sites = ["lyon", "lille"]',
    "schema": "[schema.x] with the features, and [schema.y] with the target",
    "privacy": "[privacy], and under it epsilon = 3.0",
}


def _problems(content: dict[str, Any]) -> Iterator[str]:
    yield from _wrong_keys(content, _TOP, "")
    yield from (
        f"{key} is missing. Add {fix}." for key, fix in _REQUIRED.items() if key not in content
    )
    tables = {key: value for key, value in content.items() if isinstance(value, dict)}
    for section, keys in _SECTIONS.items():
        yield from _wrong_keys(tables.get(section, {}), keys, f"[{section}] ")
    if "epsilon" not in tables.get("privacy", {"epsilon"}):
        yield "[privacy] epsilon is missing. Add a line such as epsilon = 3.0."
    if tables.get("model", {}).keys() >= {"kind", "factory"}:
        yield "[model] has both kind and factory. Keep one of the two."
    least, sites = tables.get("training", {}).get("min_sites"), content.get("sites")
    if type(least) is int and isinstance(sites, list) and least > len(sites):
        yield f"[training] min_sites is {least}, but there are {len(sites)} sites. Lower it."
    if "schema" in tables:
        found = schema_problems(tables["schema"])
        own_model = "factory" in tables.get("model", {})
        yield from (f"[schema] {p}" for p in found or _unfit(Schema(tables["schema"]), own_model))


def _wrong_keys(table: dict[str, Any], checks: dict[str, _Check], place: str) -> Iterator[str]:
    for key, value in table.items():
        if key not in checks:
            moved = key in _HOMES and f"{key} belongs {_HOMES[key]}. Move it there."
            yield place + (moved or unknown_key(key, list(checks)))
        elif not checks[key][0](value):
            yield f"{place}{key} must be {checks[key][1]}, not {show(value)}."


def _unfit(schema: Schema, own_model: bool) -> Iterator[str]:
    """Yield what a study asks of a schema, beyond what any schema must be."""
    if not rules_of(schema, "y"):
        yield "y is missing. Add [schema.y], with the column to predict."
    for role in "xy":
        for name, rule in rules_of(schema, role).items():
            place = f"{role}.{show(name)}:"
            is_scaled = role == "x" and None not in (rule.centre, rule.scale)
            if rule.shape and role == "y":
                yield f"{place} a study predicts one class or one number. Remove shape."
            elif rule.shape and not own_model:
                yield f"{place} a field with a shape needs your own model. Set factory in [model]."
            elif rule.shape and ANY_LENGTH in rule.shape:
                yield f"{place} a study needs a fixed shape. Cut or pad the arrays to one size."
            elif rule.is_quantity and not (rule.range or rule.shape or is_scaled):
                yield f"{place} add public bounds, such as range = [0, 100], or list its values."
