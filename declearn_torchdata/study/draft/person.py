"""Choose the column that tells whose each row is. A wrong guess would weaken epsilon."""

from collections.abc import Sequence

import numpy as np

from ...errors import DataError, option, show
from .columns import DraftColumn, Role
from .meanings import Meaning


def the_person(columns: Sequence[DraftColumn]) -> DraftColumn | None:
    """Return the id that surely is the patient's, or None if nothing hints at one. Else refuse."""
    ids = [column for column in columns if column.role is Role.ID]
    ids = [column for column in ids if column.meaning is not Meaning.PLACE or column.is_scattered]
    named = [column for column in ids if column.meaning is Meaning.PERSON]
    if not named and any(column.letters.startswith("redcap") for column in columns):
        named = [column for column in ids if column is columns[0]]  # REDCap puts its record first
    if len(ids) == 1 and ids[0].meaning is Meaning.ID and ids[0].repeats:
        named = ids  # as in a long table of each person's measurements
    rivals = [column for column in ids if column.meaning not in (Meaning.PLACE, Meaning.STAY)]
    rivals = [one for one in rivals if one.is_scattered or one.meaning is not Meaning.ID_OR_CODE]
    for column in named:
        is_whole = not column.has_gaps and (column.distinct > 2 or not column.repeats)
        holds_namesakes = all(_keeps_together(column, other) for other in named)
        if is_whole and holds_namesakes and not any(_is_wider(one, column) for one in rivals):
            return column
    if not (named or any(column.repeats or column.meaning is Meaning.STAY for column in ids)):
        return None
    listed = "".join(f"\n- {_described(column)}" for column in ids)
    raise DataError(
        "It is not clear which column identifies the patient, whose rows must be protected "
        f"together. These hold ids:{listed}\nName it with {option('person', ...)}, and add it to "
        "the export if it is not there. If each row is a different patient, say so with "
        f"{option('person', False)}."
    )


def _keeps_together(wide: DraftColumn, narrow: DraftColumn) -> bool:
    """Tell whether rows that share a value of `narrow` share one of `wide`, gaps aside."""
    both = wide.is_filled & narrow.is_filled
    inner, outer = narrow.codes[both], wide.codes[both]
    return len(np.unique(inner * len(wide.values) + outer)) == len(np.unique(inner))


def _is_wider(one: DraftColumn, other: DraftColumn) -> bool:
    return _keeps_together(one, other) and not _keeps_together(other, one)


def _described(column: DraftColumn) -> str:
    said = f"{show(column.name)}: {column.distinct:,} different in {len(column.codes):,} rows"
    said += ", with gaps that must be filled first" * column.has_gaps
    return said + ", and named like a stay's" * (column.meaning is Meaning.STAY)
