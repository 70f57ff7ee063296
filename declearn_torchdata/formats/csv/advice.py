"""Explain why a column that should hold numbers holds text, and which option reads it."""

import re
from typing import Any

import numpy as np

from ...columns.names import loose
from ...columns.text import CURRENCY_SIGNS, ZERO_PADDED, as_number
from ...errors import on_command_line, option

_CURRENCY = re.compile(rf"[+-]?[{CURRENCY_SIGNS}] ?[+-]?[\d.,]+|[+-]?[\d.,]+\s?[{CURRENCY_SIGNS}]")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.I)
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.' \u00a0\u202f])\d{3}(?:\1\d{3})*([.,]\d+)?")


def units_hint() -> str:
    reader = "" if on_command_line.get() else " to read_table"
    return f"; or, if that row gives units, pass {option('units_row', True)}{reader}"


def explain_text(text: str, is_text: np.ndarray, name: Any, declare: str) -> tuple[str, str]:
    """Return what `text` is, and the fix. `is_text` marks such values among those present."""
    text, words = text.strip(), int(is_text.sum())
    from_file = "Pass" if on_command_line.get() else "In read_table, pass"
    numeric, grouped = option("numeric", [name]), _GROUPED.fullmatch(text)
    if as_number(text) is not None:
        fix = _either_mark(".") if grouped else numeric
        return "a number stored as text", f"{from_file} {fix}; or convert the column"
    if _CURRENCY.fullmatch(text):
        return "a number with a currency sign", f"{from_file} {numeric} to read the number alone"
    if ZERO_PADDED.fullmatch(text):
        return "which is kept as text, like an id", f"{declare}. If it is a quantity: {numeric}"
    if _DECIMAL_COMMA.fullmatch(text):
        mixed = f"{option('decimal', ',')}, or {numeric} if the file has decimal points too"
        fix = _either_mark(",") if grouped else mixed
        return "a number with a decimal comma", f"{from_file} {fix}"
    if grouped:
        return "a number with grouped digits", f"{from_file} {_grouping(grouped)}"
    if is_text[0] and words == 1 < len(is_text):
        return "above numbers", f"Correct that value{units_hint()}"
    if 2 * words < len(is_text):
        return "which is not a number, though most of the column is", "Correct that value"
    return "which is text", declare


def how_to_read(text: str) -> str:
    """Return the fix for a cell that `numeric` could not read."""
    if not (grouped := _GROUPED.fullmatch(text.strip(f"{CURRENCY_SIGNS} "))):
        return f"Correct it, or check {option('decimal', ...)} and {option('thousands', ...)}"
    one_mark = grouped[1] in ".," and grouped[0].count(grouped[1]) == 1 and not grouped[2]
    return f"Pass {_either_mark(grouped[1]) if one_mark else _grouping(grouped)}"


def _either_mark(mark: str) -> str:
    return f"{option('decimal', mark)}, or {option('thousands', mark)} if it groups thousands"


def _grouping(grouped: re.Match[str]) -> str:
    comma = grouped[1] == "." or (grouped[2] or "").startswith(",")
    return option("thousands", grouped[1]) + f" and {option('decimal', ',')}" * comma


def how_to_declare(texts: list[str], name: Any, role: str) -> str:
    distinct = sorted({loose(text): text.strip() for text in reversed(texts)}.values())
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
