"""What a schema declares, for the code that serves data through one."""

import hashlib
import json
from typing import Any

from ..columns.names import loose
from .expression import names_in, parse
from .rules import Rule


class Declaration:
    """A valid table. `Schema` adds the checks, and `fit`, which needs the code that serves data."""

    def __init__(self, table: dict[str, Any]) -> None:
        self._table = table


def rules_of(schema: Declaration, role: str) -> dict[str, Rule]:
    return {name: Rule(**entry) for name, entry in schema._table.get(role, {}).items()}


def all_rules(schema: Declaration) -> dict[str, Rule]:
    return rules_of(schema, "derived") | rules_of(schema, "y") | rules_of(schema, "x")


def cohort_of(schema: Declaration) -> tuple[list[str], dict[str, str]]:
    """Return its `keep` and its `row`."""
    cohort = schema._table.get("cohort", {})
    return cohort.get("keep", []), cohort.get("row", {})


def names_of(schema: Declaration) -> list[str]:
    """Return all that a site may have its own name or spelling for, also as TABLE.COLUMN."""
    (keep, row), person = cohort_of(schema), [*filter(None, [person_of(schema)])]
    names = [*person, *row.values(), *(name for rule in keep for name in names_in(parse(rule)))]
    for name, rule in all_rules(schema).items():
        is_computed = rule.years or rule.formula
        names += rule.columns(name)[bool(is_computed) :] + rule.inputs + rule.linked_inputs
        names += [f"{rule.table}.{one}" for one in [*rule.linked_inputs, *person] if rule.table]
    return list({loose(name): name for name in names}.values())


def person_of(schema: Declaration) -> str | None:
    return schema._table.get("person")


def meaning_of(schema: Declaration) -> list[Any]:
    """Return the person, then `[role, name, keys]` for each field, without its defaults."""
    defaults: dict[str, Any] = vars(Rule()) | {"missing_codes": []}
    meaning: list[Any] = [person_of(schema)]
    for role in ("x", "y", "derived"):
        for name, entry in schema._table.get(role, {}).items():
            stated = {key: entry[key] for key in sorted(entry) if entry[key] != defaults[key]}
            if "sha256" in stated:  # which says what the encoder is, wherever a site keeps it
                del stated["encoder"]
            meaning.append([role, name, stated])
    keep, row = cohort_of(schema)
    return meaning + [["cohort", "rules", {"keep": keep, "row": row}]] * bool(keep or row)


def fingerprint_of(schema: Declaration) -> str:
    """Hash what a schema means: 1 and 1.0 are alike, and so are a default and its absence."""
    as_floats = json.loads(json.dumps(meaning_of(schema)), parse_int=float)
    return hashlib.sha256(json.dumps(as_floats).encode()).hexdigest()[:16]
