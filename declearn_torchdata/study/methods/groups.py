"""The groups that an analysis's `by` makes."""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import show, show_some
from ...privacy.core.queries.counts import Groups
from ..definition import Study

MAX_GROUPS = 64


class Grouping(NamedTuple):
    """`names` are as in a result's `group` column, and `reference` is a position among them."""

    groups: Groups
    names: list[str]
    reference: int = 0


def grouping(study: Study, by: str | None) -> Grouping:
    if by is None:
        return Grouping(Groups(), ["all"])
    key, rule = study.fields[by]
    levels = rule.levels + ["missing"] * (rule.missing == "fill")
    reference = 0 if rule.reference is None else levels.index(str(rule.reference))
    return Grouping(Groups(key, len(levels)), [f"{by}={level}" for level in levels], reference)


def grouping_problems(study: Study, by: str | None) -> Iterator[str]:
    coded = [name for name, (_, rule) in study.fields.items() if rule.levels]
    if by is None:
        return
    if by not in study.fields:
        yield f"by is {show(by)}, which is no field. It may be one of {show_some(coded)}."
    elif by not in coded:
        yield (
            f"by needs categories or classes, and {show(by)} is a number. Add a field that groups "
            f"it, or choose one of {show_some(coded)}."
        )
    elif len(study.fields[by][1].levels) > MAX_GROUPS:
        yield f"by makes over {MAX_GROUPS} groups. Merge some categories of {show(by)}."
