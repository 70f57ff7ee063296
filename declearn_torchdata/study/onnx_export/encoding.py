"""A schema's encoding as ONNX nodes, from a field's raw values to what the module takes."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto

from ...columns.names import loose
from ...columns.text import BOOLEANS, MISSING_WORDS, as_number, spellings_of
from ...schema.rules import Rule
from ..factory import is_served_as_stored
from .graph import ML, Graph

_SPACES = r"[\s\p{Z}]*"
_UNKNOWN = -1


def encode_field(op: Graph, name: str, rule: Rule, kind: int) -> tuple[str, list[str]]:
    """Return the field's features, of type `kind`, and the masks of rows that get no prediction."""
    is_needed = rule.missing in ("error", "drop")
    if rule.categories:
        features, missing, unknown = _categories(op, name, rule)
        return op("Cast", features, to=kind), [unknown, *[missing] * is_needed]
    raw = kind if rule.shape else TensorProto.DOUBLE
    given = op.input(name, raw, list(rule.shape or ()), _meaning(rule))
    values = op("Cast", given, to=TensorProto.DOUBLE)
    values = values if rule.shape else op("Unsqueeze", values, [1])
    missing = missing_numbers(op, values, _codes(rule))
    if not is_served_as_stored(rule):
        if rule.range:
            low, high = map(float, rule.range)
            values = op("Clip", values, low, high)
            values = op("Log", op("Add", op("Sub", values, low), 1.0)) if rule.log else values
        centre, scale = map(float, rule.scaling)
        values = op("Div", op("Sub", values, centre), scale)
    values, flags = op("Where", missing, 0.0, values), op("Cast", missing, to=TensorProto.DOUBLE)
    if rule.missing == "flag":
        values = op("Concat", values, flags, axis=1)
    if not is_needed:
        return op("Cast", values, to=kind), []
    gaps = op("ReduceSum", op("Flatten", flags), [1], keepdims=0)
    return op("Cast", values, to=kind), [op("Greater", gaps, 0.0)]


def missing_numbers(op: Graph, values: str, codes: Iterable[Any]) -> str:
    numbers = [number for code in codes if (number := as_number(code)) is not None]
    coded = [op("Equal", values, float(one)) for number in numbers for one in spellings_of(number)]
    return op.any([op("IsNaN", values), op("IsInf", values), *coded])


def _codes(rule: Rule) -> list[Any]:
    """Those of a derived field are for the cells that it is made of."""
    return [] if rule.is_derived or rule.days else list(rule.missing_codes)


def _categories(op: Graph, name: str, rule: Rule) -> tuple[str, str, str]:
    """An exact spelling wins. Any other text must be a loose spelling of just one category."""
    text, spellings = op.input(name, TensorProto.STRING, [], _meaning(rule)), rule.spellings()
    listed, exact = len(rule.categories or ()), {str(value): code for value, code in spellings}
    each = [_matches(op, text, [v for v, own in spellings if own == at]) for at in range(listed)]
    hits = op("Concat", *(op("Unsqueeze", one, [1]) for one in each), axis=1)
    hits = op("Cast", hits, to=TensorProto.INT32)
    count = op("Cast", op("ReduceSum", hits, [1], keepdims=0), to=TensorProto.INT64)
    is_unlisted = op("Equal", count, 0)
    missing = op("And", is_unlisted, _matches(op, text, [*sorted(MISSING_WORDS), *_codes(rule)]))
    codes = op("Where", is_unlisted, listed if rule.other else _UNKNOWN, _UNKNOWN)
    codes = op("Where", op("Equal", count, 1), op("ArgMax", hits, axis=1, keepdims=0), codes)
    # Without a flag, a missing value's code lies past the last feature.
    codes = op("Where", missing, listed + rule.other, codes)
    table: dict[str, Any] = {"keys_strings": list(exact), "values_int64s": list(exact.values())}
    found = op("LabelEncoder", text, domain=ML, default_int64=_UNKNOWN, **table)
    codes = op("Where", op("Equal", found, _UNKNOWN), codes, found)
    features = op("Equal", op("Unsqueeze", codes, [1]), np.arange(len(rule.levels)))
    return features, missing, op("Equal", codes, _UNKNOWN)


def _matches(op: Graph, text: str, values: list[Any]) -> str:
    """Letter case and outer spaces do not count, and nor do zeros after a decimal point."""
    forms: list[str] = []
    for value in values:
        words = [str(value).strip(), loose(value), unicodedata.normalize("NFD", loose(value))]
        if (number := as_number(value)) is not None:
            words += [word for word, meant in BOOLEANS.items() if meant == number]
            digits = np.format_float_positional(float(number), trim="-")
            forms.append(re.escape(digits) + ("0*" if "." in digits else r"(\.0*)?"))
        forms += map(re.escape, words)
    pattern = f"(?i){_SPACES}({'|'.join(dict.fromkeys(forms))}){_SPACES}"
    return op("RegexFullMatch", text, pattern=pattern)


def _meaning(rule: Rule) -> str:
    if rule.categories:
        others = ", or any other text" * rule.other
        said = f'One of {", ".join(map(str, rule.categories))}{others}. "" is missing.'
    elif rule.encoder:
        said = f"The vector that the caller makes with the encoder {rule.encoder}."
    elif rule.is_file:
        said = "The array that the caller decodes from the file, as the schema says."
    else:
        unit = f" in {rule.unit}" if rule.unit else ""
        said = f"{'An array' if rule.shape else 'A number'}{unit}. NaN is missing."
    if rule.is_derived or rule.days:
        said += " The caller derives it, as the schema says."
    return said
