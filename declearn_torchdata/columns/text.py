"""What text in a numeric field means, and what to tell the user about it."""

import re
from typing import Any, NoReturn

from ..errors import DataError, on_command_line, option, show
from .names import loose
from .types import ErrorLocation, ObjectColumn

# In a column that otherwise holds numbers, these mean that a value is missing.
MISSING_WORDS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "null", "none", "-", "?", ".", "#n/a", "#div/0!", "#value!"]
)
CURRENCY_SIGNS = "$€£¥"

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.I)
_ZERO_PADDED = re.compile(r"[+-]?0\d+|\d{19,}")
_CURRENCY = re.compile(rf"[+-]?[{CURRENCY_SIGNS}] ?[+-]?[\d.,]+|[+-]?[\d.,]+\s?[{CURRENCY_SIGNS}]")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.I)
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.' \u00a0\u202f])\d{3}(?:\1\d{3})*([.,]\d+)?")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return loose(value) in MISSING_WORDS
    return value is None or (isinstance(value, float) and value != value)


def as_number(value: Any) -> float | None:
    """Return the number that a value spells, if it spells one plainly."""
    if isinstance(value, str):
        text = value.strip()
        return float(text) if _PLAIN.fullmatch(text) and not _ZERO_PADDED.fullmatch(text) else None
    return value if isinstance(value, int | float) else None


def units_hint() -> str:
    where = "" if on_command_line.get() else " to read_table"
    return f"; or, if that row gives units, pass {option('units_row', True)}{where}"


def refuse_text(values: ObjectColumn, name: Any, role: str, where: ErrorLocation) -> NoReturn:
    """Explain why a field of text cannot serve as `role`: x, y or w."""
    present = [(row, v.strip()) for row, v in enumerate(values) if isinstance(v, str)]
    present = [(row, text) for row, text in present if not is_missing(text)] or present
    words = [(row, text) for row, text in present if as_number(text) is None]
    numbers = sum(not is_missing(value) for value in values) - len(words)
    row, text = (words or present)[0]
    declare = _how_to_declare([text for _, text in present], name, role)
    from_file = "Pass" if on_command_line.get() else "In read_table, pass"
    numeric = option("numeric", [name])
    if not words:
        cause = (
            "a number stored as text. Convert the column, or check its marks: a point is either "
            f"{option('decimal', '.')} or {option('thousands', '.')}"
        )
    elif _CURRENCY.fullmatch(text):
        cause = f"a number with a currency sign. {from_file} {numeric} to read the number alone"
    elif _ZERO_PADDED.fullmatch(text):
        cause = f"which is kept as text, like an id. {declare}. If it is a quantity: {numeric}"
    elif _DECIMAL_COMMA.fullmatch(text):
        cause = f"a number with a decimal comma. {from_file} {option('decimal', ',')}"
        if _GROUPED.fullmatch(text):
            cause += f", or {option('thousands', ',')} if the comma groups thousands"
    elif grouped := _GROUPED.fullmatch(text):
        cause = f"a number with grouped digits. {from_file} {option('thousands', grouped[1])}"
        if grouped[1] == "." or (grouped[2] or "").startswith(","):
            cause += f" and {option('decimal', ',')}"
    elif row == 0 and len(words) == 1 and numbers:
        cause = f"above numbers. Correct that value{units_hint()}"
    elif numbers > len(words):
        cause = "which is not a number, though most of the column is. Correct that value"
    else:
        cause = f"which is text. {declare}"
    raise DataError(f"{where.at(row)} holds {show(text)}, {cause}.")


def _how_to_declare(texts: list[str], name: Any, role: str) -> str:
    distinct = sorted({loose(text): text for text in reversed(texts)}.values())
    listed: list[Any] = [text[:40] for text in distinct[:12]] + [...] * (len(distinct) > 12)
    if role == "y":
        return (
            f"Pass {option('classes', listed)}, the same at every site, or "
            f"{option('classes', 'infer')} to take them from this site's data"
        )
    if role == "x":
        return (
            f"To one-hot encode it, pass {option('categories', {name: listed})}, the same at "
            f"every site. To leave it out, list the features with {option('x', [...])}"
        )
    return "Weights must be numbers"
