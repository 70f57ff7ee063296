"""Read a study file, and list all that is wrong with it before anything is spent."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from .. import storage
from ..encoders.folder import pinned
from ..errors import OptionError, show
from ..schema.rules import ANY_LENGTH, unknown_key
from ..schema.schema import Schema, rules_of, schema_problems
from .analyses import KINDS, analyses_of
from .analyses.base import Table
from .definition import ONE_PREDICTION, STUDY, WEIGHTS, FinishedModel, Study
from .finished_model import finished_model

MAX_SITES, MAX_ROUNDS, MAX_ANALYSES = 64, 1000, 50
_MAX_PROBLEMS, _MAX_VECTOR = 50, 8192
_NAME = re.compile(r"\w([\w .'-]{0,62}\w)?")  # of a site or an analysis, and so of its files
_SPELLING = "letters, digits, spaces and - _ ."


def _named_apart(names: Any) -> Any:
    if len({name.casefold() for name in names if _NAME.fullmatch(name)}) < len(names):
        raise ValueError
    return names


def _count(default: int | None, most: int) -> Any:
    return Field(default, ge=1, le=most, description=f"a whole number from 1 to {most:,}")


class _Model(Table):
    kind: Literal["linear", "mlp", "trees"] = Field(
        "linear", description='"linear", "mlp" or "trees"'
    )
    factory: str | None = Field(
        None,
        pattern=r"\.py:[^\W\d]\w*$",
        description='a file and its function, such as "models.py:make"',
    )


class _Training(Table):
    rounds: int = _count(10, MAX_ROUNDS)
    held_out: float = Field(0.2, ge=0, lt=1, description="a share from 0 to below 1")
    min_sites: int | None = _count(None, MAX_SITES)
    patience: float = Field(600, gt=0, lt=10**7, description="a number of seconds above 0")
    rows_per_person: int | None = _count(None, 10**6)


class _Privacy(Table):
    epsilon: float = Field(
        ge=0.01, le=100, description="a number from 0.01 to 100", examples=["epsilon = 3.0"]
    )
    delta: float = Field(1e-5, ge=1e-12, le=0.01, description="a number from 1e-12 to 0.01")
    min_persons: int | None = _count(None, 10**9)
    honest_sites: int | None = _count(None, MAX_SITES)


_SECTIONS: dict[str, type[Table]] = {"model": _Model, "training": _Training, "privacy": _Privacy}
_AnyTable = Annotated[dict[str, Any], Field(description="a [table]")]


class _File(Table):
    name: str = Field(
        pattern=r"\S",
        max_length=200,
        description='a short text, such as "liver"',
        examples=['name = "my study"'],
    )
    sites: Annotated[list[str], AfterValidator(_named_apart)] = Field(
        min_length=1,
        max_length=MAX_SITES,
        description=f"a list of up to {MAX_SITES} different names, each of {_SPELLING}",
        examples=['sites = ["lyon", "lille"]'],
    )
    fields: _AnyTable = Field(
        alias="schema", examples=["[schema.x] with the features, and [schema.y] with the target"]
    )
    analysis: Annotated[dict[str, _AnyTable], AfterValidator(_named_apart)] = Field(
        {},
        min_length=1,
        max_length=MAX_ANALYSES,
        description=f"up to {MAX_ANALYSES} tables [analysis.NAME], with names of {_SPELLING}",
    )
    model: _AnyTable = {}
    training: _AnyTable = {}
    privacy: _AnyTable = Field(examples=["[privacy], and under it epsilon = 3.0"])
    keys: dict[str, str] = Field({}, description="a table with the lines that keygen prints")
    format: Any = None
    version: Any = None


_HOMES = {key: f"under [{name}]" for name, keys in _SECTIONS.items() for key in keys.model_fields}
_HOMES |= dict.fromkeys(["name", "sites"], "above the first [table]") | {"person": "under [schema]"}


def read_study(path: str | os.PathLike[str], *, is_finished: bool = False) -> Study:
    """A study that `is_finished` no longer needs the models that it validated."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"A study must be the path of its file, not a {type(path).__name__}.")
    content, name = storage.read_toml(path, "study"), show(os.fspath(path))
    storage.check_header(storage.header("study") | content, "study", name)
    return study_of(content, Path(path).expanduser().absolute().parent, name, is_finished)


def study_of(
    content: dict[str, Any],
    folder: Path = Path(),
    name: str = "The study",
    is_finished: bool = False,
) -> Study:
    if not (problems := list(_problems(content))):
        values: dict[str, Any] = {}
        for section, keys in _SECTIONS.items():  # as typed, since 3 and 3.0 name different runs
            defaults = {key: field.default for key, field in keys.model_fields.items()}
            values |= defaults | content.get(section, {})
        values["min_sites"] = values["min_sites"] or len(content["sites"])
        values["kind"] = None if values["factory"] else values["kind"]
        study = Study(
            name=content["name"],
            sites=content["sites"],
            schema=Schema(pinned(content["schema"], folder)),
            analyses=content.get("analysis", ONE_PREDICTION),
            keys=content.get("keys", {}),
            folder=folder,
            **values,
        )
        study = study if is_finished else _with_models(study)
        problems += _sharing_problems(study)
        for title, analysis in ({} if is_finished else analyses_of(study)).items():
            problems += (f"[analysis.{title}] {problem}" for problem in analysis.problems(study))
        if study.analyses != ONE_PREDICTION:
            both = rules_of(study.schema, "x").keys() & study.outcomes
            problems += (
                f"[schema] {show(n)} is in both x and y. Rename one." for n in sorted(both)
            )
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems[:_MAX_PROBLEMS])
        raise OptionError(f"{name} has {len(problems)} problem(s):{listed}")
    return study


def _with_models(study: Study) -> Study:
    """Read the model of each validation, whose outcome is then the model's by default."""
    models, analyses = dict[str, FinishedModel](), dict(study.analyses)
    for name, table in study.analyses.items():
        if table["kind"] != "validation":
            continue
        folder = study.folder / os.path.expanduser(table["model"])
        place = f"[analysis.{name}] {show(str(folder))}"
        if not os.path.isfile(folder / WEIGHTS):
            raise OptionError(
                f"{place} holds no finished run: it has no {WEIGHTS}. Copy the run's folder "
                "there, or change model, which is a path from the study file."
            )
        if not (trained := read_study(folder / STUDY, is_finished=True)).prediction:
            raise OptionError(f"{place} has no model. Name a run that has a prediction.")
        models[table["model"]] = finished_model(trained, storage.read_arrays(folder / WEIGHTS))
        analyses[name] = {"y": trained.target[0]} | table
    return dataclasses.replace(study, models=models, analyses=analyses)


def _problems(content: dict[str, Any]) -> Iterator[str]:
    yield from _wrong_keys(content, _File, "")
    tables = {key: value for key, value in content.items() if isinstance(value, dict)}
    for section in (section for section in _SECTIONS if section in tables):
        yield from _wrong_keys(tables[section], _SECTIONS[section], f"[{section}] ")
    for name, table in tables.get("analysis", {}).items():
        if isinstance(table, dict) and (kind := KINDS.get(str(table.get("kind")))):
            yield from _wrong_keys(table, kind, f"[analysis.{name}] ")
        elif isinstance(table, dict):
            yield f"[analysis.{name}] kind must be one of: {', '.join(KINDS)}."
    if tables.get("model", {}).keys() >= {"kind", "factory"}:
        yield "[model] has both kind and factory. Keep one of the two."
    least, sites = tables.get("training", {}).get("min_sites"), content.get("sites")
    if type(least) is int and isinstance(sites, list) and least > len(sites):
        yield f"[training] min_sites is {least}, but there are {len(sites)} sites. Lower it."
    if "schema" in tables:
        found = schema_problems(tables["schema"])
        kinds = [t.get("kind") for t in tables.get("analysis", {}).values() if isinstance(t, dict)]
        only_validates = "validation" in kinds and "prediction" not in kinds
        own_model = only_validates or "factory" in tables.get("model", {})
        built_in = None if own_model else str(tables.get("model", {}).get("kind", "linear"))
        yield from (f"[schema] {p}" for p in found or _unfit(Schema(tables["schema"]), built_in))


def _sharing_problems(study: Study) -> Iterator[str]:
    sites, honest = len(study.sites), study.honest_sites
    for name in sorted(study.keys.keys() - study.sites):
        yield f"[keys] {show(name)} is no site. Use the names in sites."
    if honest and honest >= sites:
        yield (
            f"[privacy] honest_sites must be below the number of sites, {sites}, since a site "
            "knows its own noise. Lower it, or remove it."
        )
    elif honest and study.min_sites <= sites - honest:
        yield (
            f"[training] min_sites must be at least {sites - honest + 1}, so that one of those "
            "present is sure to be honest. Raise it, or raise honest_sites."
        )


def _wrong_keys(table: dict[str, Any], model: type[Table], place: str) -> Iterator[str]:
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    try:
        model.model_validate(table)
    except ValidationError as error:
        for key in dict.fromkeys(str(found["loc"][0]) for found in error.errors()):
            if key not in fields:
                moved = key in _HOMES and f"{key} belongs {_HOMES[key]}. Move it there."
                yield place + (moved or unknown_key(key, list(fields)))
            elif key not in table:
                yield f"{place}{key} is missing. Add {(fields[key].examples or [key])[0]}."
            else:
                yield f"{place}{key} must be {fields[key].description}, not {show(table[key])}."


def _unfit(schema: Schema, kind: str | None) -> Iterator[str]:
    """Yield what a study with this `kind` of built-in model asks of a schema."""
    if not rules_of(schema, "y"):
        yield "y is missing. Add [schema.y], with an outcome."
    for role in "xy":
        for name, rule in rules_of(schema, role).items():
            place = f"{role}.{show(name)}:"
            is_scaled = role == "x" and None not in (rule.centre, rule.scale)
            if rule.shape and role == "y":
                yield f"{place} a study predicts one class or one number. Remove shape."
            elif rule.kind == "array" and kind == "trees":
                yield f'{place} trees take single values. Set kind = "linear" or "mlp" in [model].'
            elif rule.shape and ANY_LENGTH in rule.shape:
                yield f"{place} a study needs a fixed shape. Cut or pad the arrays to one size."
            elif rule.shape and kind and (rule.shape[1:] or not 1 < rule.shape[0] <= _MAX_VECTOR):
                yield (
                    f"{place} a built-in model takes a vector of 2 to {_MAX_VECTOR:,} values. Give "
                    "an image an encoder or, for your own model, set factory in [model]."
                )
            elif rule.kind in ("number", "count") and not (rule.range or is_scaled):
                yield f"{place} add public bounds, such as range = [0, 100], or list its values."
