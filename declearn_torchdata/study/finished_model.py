"""A finished run's model, for another study to measure. None of its code is run here."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import show
from ..privacy.core.queries.model import MAX_FEATURE, Features, Lookup, Network, Vector
from ..privacy.core.queries.predictors import HeldModel, Predictor
from ..schema.declaration import all_rules, meaning_of, rules_of
from ..schema.rules import DERIVING, Rule
from .definition import FinishedModel, Study
from .methods.trees import TreeModel
from .models import build_model, vector_sizes
from .weights import load_arrays

# These say how a cell is spelt, where an encoder is or how a result is shown: not what a value is.
_FREE = {"date_format", "encoder", "missing_codes", "per", "reference", "weights"}
_NEVER_MISSING = ("error", "drop")


def finished_model(study: Study, weights: dict[str, np.ndarray]) -> FinishedModel:
    """`study` has the fitted schema. Every party's copy of one run gives the same digest."""
    file, function = study.factory_file, str(study.factory).rpartition(":")[2]
    about = [study.kind, function, study.target[0], meaning_of(study.schema)]
    about += (
        [hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest()] if file else []
    )
    for name, values in sorted(weights.items()):
        content = hashlib.sha256(values.tobytes()).hexdigest()
        about.append([name, values.dtype.str, values.shape, content])
    return FinishedModel(study, weights, hashlib.sha256(json.dumps(about).encode()).hexdigest())


def differences(model: Study, study: Study) -> Iterator[str]:
    """Yield each way in which `study` would give the model other values than it was trained on."""
    y, rule = model.target
    fields = [("x", *field) for field in rules_of(model.schema, "x").items()] + [("y", y, rule)]
    for role, name, theirs in fields:
        if (ours := rules_of(study.schema, role).get(name)) is None:
            entry = model.schema.to_dict()[role][name]
            shown = ["encoder", *_meaning(theirs, theirs)]
            kept = {key: value for key, value in entry.items() if key in shown}
            yield f"the model needs {show(name)}. Add {name} = {_toml(kept)} to [schema.{role}]."
        else:
            yield from _differing(f"{role}.{name}", theirs, ours, _meaning(theirs, ours))
    old, new = all_rules(model.schema), all_rules(study.schema)
    inputs = [name for *_, rule in fields for name in rule.inputs]
    for name in inputs:  # which grows, with what those inputs are made of
        inputs += [one for one in old.get(name, Rule()).inputs if one not in inputs]
    for name in sorted(set(inputs) - {name for _, name, _ in fields}):
        rules = old.get(name, Rule()), new.get(name, Rule())
        yield from _differing(f"derived.{name}", *rules, [*DERIVING, "days"])


def _meaning(theirs: Rule, ours: Rule) -> list[str]:
    free = _FREE | ({"centre", "scale"} if theirs.kind == "number" else set())
    free |= {"missing"} if ours.missing in _NEVER_MISSING else set()
    return [key for key in vars(theirs) if key not in free]


def _differing(place: str, theirs: Rule, ours: Rule, keys: list[str]) -> Iterator[str]:
    for key in keys:
        wanted, found = getattr(theirs, key), getattr(ours, key)
        if wanted != found or (isinstance(wanted, dict) and list(wanted) != list(found)):
            fix = "Remove it" if wanted is None else f"Set {key} = {_toml(wanted)}"
            fix = f"Name its encoder, {show(theirs.encoder)}, or a copy" if key == "sha256" else fix
            has = f"no {key}" if found is None else f"{key} = {_toml(found)}"
            yield f"schema.{place} has {has}, unlike the model's. {fix}."


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{k if k.isidentifier() else _toml(k)} = {_toml(v)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)


def predictor_of(model: FinishedModel) -> Predictor:
    """Raise if the weights are not those of its study."""
    if model.study.factory:
        return HeldModel(model.digest)
    module = build_model(model.study)[0]
    load_arrays(module, {name: model.weights[name] for name in module.state_dict()})
    state = {name: values.double().numpy() for name, values in module.state_dict().items()}
    if not all(np.isfinite(values).all() for values in state.values()):
        raise ValueError
    if isinstance(module, TreeModel):
        return module.forest(model.study.schema)
    return _network(model.study, state)


def _network(study: Study, state: dict[str, np.ndarray]) -> Network:
    """Fold a `TableModel`'s own means and gains into its first layer."""
    weights, bias = state["linear.weight"], state["linear.bias"] + state["offset"]
    last = np.zeros((len(bias), 0))
    if study.kind == "mlp":
        weights, last = np.vstack([weights, state["hidden.0.weight"]]), state["hidden.2.weight"]
        bias = np.append(bias, state["hidden.0.bias"])
    weights, limits = weights * state["gain"], state["limit"].clip(0, MAX_FEATURE)
    numbers, flags, lookups, at = {}, dict[str, tuple[int, int, int]](), [], 0
    for name, rule in rules_of(study.schema, "x").items():
        if rule.shape:
            continue
        own, key = at + np.arange(len(rule.feature_names(name))), f"x.{name}"
        if rule.categories:
            lookups.append(Lookup(key, limits[own].clip(0, 1), weights[:, own]))
        else:
            numbers[key] = own[0], *rule.scaling
            flags |= {key: (own[1], 0, 1)} if rule.missing == "flag" else {}
        at += len(own)
    vectors, rest = [], state.get("centre", np.zeros(0))
    plain = [*flags.values(), *((at + one, 0, 1) for one in range(len(rest)))]
    for name, size in vector_sizes(study.schema).items():
        centre, rest = np.split(rest, [size])
        vectors.append(Vector(f"x.{name}", centre))
    columns, centres, scales = np.array([(-1, 0, 1), *numbers.values(), *plain], float).T
    dense = columns[1:].astype(int)
    scaling = centres, scales, np.append(1, limits[dense])
    features = Features((*numbers,), (*flags,), (), *scaling, tuple(vectors))
    first = np.column_stack([bias - weights @ state["mean"], weights[:, dense]])
    return Network(features, tuple(lookups), first, last)
