"""The checks on a schema's cohort, and on how its fields derive from each other."""

import graphlib
from collections.abc import Iterator
from typing import Any

from ..columns.names import loose
from ..errors import OptionError, show, show_some
from .declaration import Declaration, all_rules, person_of, rules_of
from .expression import parse
from .rules import unknown_key

MAX_KEEP_RULES, MAX_CHAIN = 50, 12


def cohort_problems(cohort: Any, has_person: bool) -> Iterator[str]:
    if not isinstance(cohort, dict):
        yield "it must be a table with keep, row or both."
        return
    yield from (
        unknown_key(key, ["keep", "row"]) for key in sorted(cohort.keys() - {"keep", "row"})
    )
    keep, row = cohort.get("keep", []), cohort.get("row")
    if not (isinstance(keep, list) and all(isinstance(rule, str) for rule in keep)):
        yield 'keep must be a list of rules, such as ["age >= 18"].'
    elif len(keep) > MAX_KEEP_RULES:
        yield f"keep has over {MAX_KEEP_RULES} rules. Join some with and."
    else:
        for rule in keep:
            try:
                parse(rule)
            except OptionError as error:
                yield f"the rule {show(rule)} {error}"
    picks = [(key, type(name)) for key, name in row.items()] if isinstance(row, dict) else None
    if row is not None and picks not in ([("first", str)], [("last", str)]):
        yield 'row must be as { first = "admitted" } or { last = "admitted" }.'
    elif row and not has_person:
        yield "row picks one row of each person, so the schema needs person."


def derivation_problems(schema: Declaration) -> Iterator[str]:
    """Yield what is wrong between fields that are each right on their own."""
    rules, person = all_rules(schema), person_of(schema)
    served = set(map(loose, [*rules_of(schema, "x"), *rules_of(schema, "y")]))
    if both := [
        name for name in rules_of(schema, "derived") if loose(name) in {*served, loose(person)}
    ]:
        yield f"derived: {show_some(both)} is also a field or the person. Rename it."
    if (linked := [name for name, rule in rules.items() if rule.table]) and not person:
        yield f"person is missing, and {show(linked[0])} needs it to find its linked rows."
    inputs = {
        loose(name): set(map(loose, rule.inputs)) - {loose(name)}
        for name, rule in rules.items()
        if rule.is_derived
    }
    derived = set(map(loose, rules_of(schema, "derived")))
    for name, rule in rules.items():  # any other date is a column
        if dates := derived & set(map(loose, rule.days or ())) - {loose(name)}:
            inputs[loose(name)] = dates
    depths, secrets = dict[str, int](), {loose(person): "the person's id"} if person else {}
    for name, rule in rules_of(schema, "y").items():
        secrets |= dict.fromkeys(map(loose, filter(None, [name, rule.time])), "an outcome")
    try:
        for name in graphlib.TopologicalSorter(inputs).static_order():
            depths[name] = 1 + max((depths[one] for one in inputs.get(name, ())), default=0)
            for one in inputs.get(name, set()) & secrets.keys():
                secrets[name] = secrets[one]
    except graphlib.CycleError as error:
        yield f"{show_some(error.args[1][1:])} are made of each other. Break the circle."
    if max(depths.values(), default=0) > MAX_CHAIN:
        yield f"a field is made through over {MAX_CHAIN} others in a row. Shorten that chain."
    for name in rules_of(schema, "x"):
        if loose(name) in inputs and loose(name) in secrets:
            yield f"x.{show(name)}: it is made of {secrets[loose(name)]}, which no feature may be."
