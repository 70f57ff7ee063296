"""What a schema declares, for the code that serves data through one."""

import hashlib
import json
from typing import Any

from .rules import Rule


class Declaration:
    """A valid table. `Schema` adds the checks, and `fit`, which needs the code that serves data."""

    def __init__(self, table: dict[str, Any]) -> None:
        self._table = table


def rules_of(schema: Declaration, role: str) -> dict[str, Rule]:
    return {name: Rule(**entry) for name, entry in schema._table.get(role, {}).items()}


def person_of(schema: Declaration) -> str | None:
    return schema._table.get("person")


def meaning_of(schema: Declaration) -> list[Any]:
    """Return the person, then `[role, name, keys]` for each field, without its defaults."""
    defaults: dict[str, Any] = vars(Rule()) | {"missing_codes": []}
    meaning: list[Any] = [person_of(schema)]
    for role in "xy":
        for name, entry in schema._table.get(role, {}).items():
            stated = {key: entry[key] for key in sorted(entry) if entry[key] != defaults[key]}
            meaning.append([role, name, stated])
    return meaning


def fingerprint_of(schema: Declaration) -> str:
    """Hash what a schema means: 1 and 1.0 are alike, and so are a default and its absence."""
    as_floats = json.loads(json.dumps(meaning_of(schema)), parse_int=float)
    return hashlib.sha256(json.dumps(as_floats).encode()).hexdigest()[:16]
