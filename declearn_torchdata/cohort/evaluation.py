"""Work an expression out for every row, element by element. NaN stands for missing or unknown."""

import ast
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns.dates import SECONDS_A_DAY, seconds_of
from ..columns.text import is_missing
from ..errors import OptionError, show
from ..schema.expression import is_text
from .column import Column, key_of

_OPERATIONS: dict[Any, Callable[..., np.ndarray]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.Pow: np.power},
    **{ast.USub: np.negative, ast.UAdd: np.positive, ast.Not: lambda value: value == 0},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
    **{"abs": np.abs, "exp": np.exp, "floor": np.floor, "log": np.log, "sqrt": np.sqrt},
    "round": lambda value: np.copysign(np.floor(np.abs(value) + 0.5), value),
    **{"min": np.minimum, "max": np.maximum},
    "days": lambda start, end: (end - start) / SECONDS_A_DAY,
    "years": lambda start, end: _years(start, end),
    "year": lambda date: _stamps(date).astype("M8[Y]").astype(float) + 1970,
}


class Evaluator:
    """`column_of` gives what a name stands for, in `size` rows.

    Whether a name is read as text, as a date or as a number follows from the expression alone.
    """

    def __init__(self, column_of: Callable[[str], Column], size: int) -> None:
        self._column_of, self._size = functools.cache(column_of), size
        self._held: dict[ast.expr, Column] = {}

    def column(self, node: ast.expr) -> Column:
        match node:
            case _ if node in self._held:
                return self._held[node]
            case ast.Name(name):
                return self._column_of(name)
            case ast.Constant(str() as text):
                return Column(pa.repeat(text, self._size))
            case ast.IfExp(test, yes, no) if is_text(node):
                holds, parts = self.number(test), [self.column(p).texts() for p in (yes, no)]
                both = Column(pa.concat_arrays([part.cast(pa.large_string()) for part in parts]))
                rows = np.arange(self._size) + self._size * (holds == 0)
                return both.take(np.where(np.isnan(holds), -1, rows))
        return Column.of_numbers(self.number(node))

    def number(self, node: ast.expr) -> np.ndarray:
        match node:
            case _ if node in self._held:
                pass
            case ast.Constant(int() | float() as value):
                return np.full(self._size, float(value))
            case ast.BinOp(left, sign, right):
                return _apply(type(sign), self.number(left), self.number(right))
            case ast.UnaryOp(sign, operand):
                return _apply(type(sign), self.number(operand))
            case ast.BoolOp(sign, parts):
                return _decided(map(self.number, parts), by=isinstance(sign, ast.Or))
            case ast.Compare(
                left, [ast.In() | ast.NotIn() as sign], [ast.List(items) | ast.Tuple(items)]
            ):
                found = _decided(self._matches(left, items), by=True)
                return found if isinstance(sign, ast.In) else 1 - found
            case ast.Compare(left, signs, others):
                return _decided(self._chain(left, signs, others), by=False)
            case ast.IfExp(test, yes, no) if not is_text(node):
                holds = self.number(test)
                chosen = np.where(holds == 0, self.number(no), self.number(yes))
                return np.where(np.isnan(holds), np.nan, chosen)
            case ast.Call(ast.Name("missing"), [part]):
                return self.column(part).missing().astype(float)
            case ast.Call(ast.Name("coalesce"), parts):
                values = map(self.number, parts)
                return functools.reduce(lambda a, b: np.where(np.isnan(a), b, a), values)
            case ast.Call(ast.Name("days" | "years" | "year" as name), parts):
                return _apply(name, *(self._date(one, on_clock=name != "days") for one in parts))
            case ast.Call(ast.Name("min" | "max" as name), parts):
                return functools.reduce(functools.partial(_apply, name), map(self.number, parts))
            case ast.Call(ast.Name(name), parts):
                return _apply(name, *map(self.number, parts))
        return self.column(node).numbers()

    def _chain(
        self, left: ast.expr, signs: list[ast.cmpop], others: list[ast.expr]
    ) -> Iterator[np.ndarray]:
        """The b of a < b < c is worked out once, or each level of nesting would double the work."""
        for sign, right in zip(signs, others, strict=True):
            if right is not others[-1]:
                self._held[right] = self.column(right)
            yield self._compare(sign, left, right)
            self._held.pop(left, None)
            left = right

    def _date(self, node: ast.expr, *, on_clock: bool = True) -> np.ndarray:
        if not isinstance(node, ast.Constant):
            return self.column(node).dates(on_clock=on_clock)
        if not _is_date(node):
            raise OptionError(
                f"In the schema, write {show(node.value)} as a date like '2020-12-31'."
            )
        return np.full(self._size, seconds_of(node.value, None, on_clock=on_clock))

    def _compare(self, sign: ast.cmpop, left: ast.expr, right: ast.expr) -> np.ndarray:
        is_equality = isinstance(sign, ast.Eq | ast.NotEq)
        if (
            _is_date(left)
            or _is_date(right)
            or (not is_equality and any(map(is_text, [left, right])))
        ):
            # A date with no time stands for its whole day.
            is_day = any(
                isinstance(p, ast.Constant) and ":" not in str(p.value) for p in (left, right)
            )
            dates = [self._date(part) for part in (left, right)]
            return _apply(type(sign), *(d // SECONDS_A_DAY if is_day else d for d in dates))
        if is_equality:
            left, right = (right, left) if isinstance(left, ast.Constant) else (left, right)
            found = _decided(self._matches(left, [right]), by=True)
            return found if isinstance(sign, ast.Eq) else 1 - found
        return _apply(type(sign), self.number(left), self.number(right))

    def _matches(self, node: ast.expr, items: list[ast.expr]) -> Iterator[np.ndarray]:
        """Codes may be numbers in one row and words in the next, so equality takes both."""
        column = self.column(node)
        yield np.zeros(self._size)
        values = [i.value for i in items if isinstance(i, ast.Constant) and not _is_date(i)]
        if listed := {column.merged.get(key, key) for key in map(key_of, values)}:
            yield column.map(functools.partial(_is_listed, listed, column), float)
        if numbers := [v for v in values if isinstance(v, int | float) and abs(v) < 2**53]:
            yield np.isin(column.numbers_and_words()[0], numbers).astype(float)  # also 01 or <1
        if dates := list(filter(_is_date, items)):
            self._held[stand_in := ast.Name("")] = column
            yield from (self._compare(ast.Eq(), stand_in, date) for date in dates)
            del self._held[stand_in]
        for item in (item for item in items if not isinstance(item, ast.Constant)):
            other = self.column(item)
            ours, theirs = (
                one.map(functools.partial(_key, one), object) for one in (column, other)
            )
            yield np.where(column.missing() | other.missing(), np.nan, ours == theirs)


def between(unit: str, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return _apply(unit, start, end)


def _key(column: Column, text: str | None) -> Hashable:
    if text is None or (is_missing(text) and key_of(text) not in column.merged):
        return None
    key = column.key(text)
    key = key * column.local.factor + column.local.offset if isinstance(key, int | float) else key
    return column.merged.get(key, key)


def _is_listed(listed: set[Hashable], column: Column, text: str | None) -> float:
    if (
        text is not None
        and is_missing(text)
        and column.merged.get(key_of(text), key_of(text)) in listed
    ):
        return 1  # such as 'none', where that is an answer
    return np.nan if (key := _key(column, text)) is None else key in listed


def _is_date(node: ast.expr) -> bool:
    return (
        is_text(node) and isinstance(node, ast.Constant) and seconds_of(node.value, None) > -np.inf
    )


def _apply(operation: Any, *operands: np.ndarray) -> np.ndarray:
    """A missing operand gives a missing result, and so does a division by zero."""
    with np.errstate(all="ignore"):
        values = _OPERATIONS[operation](*operands)
    is_known = functools.reduce(np.logical_and, map(np.isfinite, [values, *operands]))
    return np.where(is_known, values, np.nan)


def _decided(parts: Iterable[np.ndarray], *, by: bool) -> np.ndarray:
    """One true part decides an `or`, and one false part an `and`, even beside an unknown one."""
    decides: Any = False
    unknown: Any = False
    for part in parts:
        decides = decides | (np.abs(part) > 0 if by else part == 0)
        unknown = unknown | np.isnan(part)
    return np.where(decides, by, np.where(unknown, np.nan, not by))


def _stamps(seconds: np.ndarray) -> np.ndarray:
    return np.nan_to_num(seconds).astype(np.int64).astype("M8[s]")


def _years(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Count by anniversaries, so that a person is exactly 18 on their 18th birthday."""
    month = _stamps(start).astype("M8[M]")
    into_month = start - month.astype("M8[s]").astype(float)

    def anniversary(years: np.ndarray) -> np.ndarray:
        return (month + 12 * years).astype("M8[s]").astype(float) + into_month

    whole = (_stamps(end).astype("M8[Y]") - month.astype("M8[Y]")).astype(int)
    whole -= anniversary(whole) > end
    last = anniversary(whole)
    return whole + (end - last) / (anniversary(whole + 1) - last)
