"""The language of `formula`, `where` and `keep`. Python's parser reads it, and nothing runs it."""

import ast
import functools
import re
import warnings
from collections.abc import Iterator

from ..errors import OptionError, show

MAX_LENGTH, MAX_DEPTH = 2000, 40
# The least and the most arguments of each.
FUNCTIONS = dict.fromkeys(["abs", "exp", "floor", "log", "missing", "sqrt", "year"], (1, 1)) | {
    "round": (1, 1),
    "days": (2, 2),
    "years": (2, 2),
    "min": (2, MAX_LENGTH),
    "max": (2, MAX_LENGTH),
    "coalesce": (2, MAX_LENGTH),
}
OF_DATES = ("days", "years", "year")
_OPERATORS = (
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.USub, ast.UAdd),
    *(ast.And, ast.Or, ast.Not, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    *(ast.In, ast.NotIn, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.IfExp, ast.Load, ast.Name),
)
_TEXT_OR_NAME = re.compile(r"""'[^']*'|"[^"]*"|#|`([^`]+)`|[^\W\d]\w*(?<![\x00-\x7f])\w*""")
_HINT = "It may have + - * / ** == != < <= > >= in, and, or, not, and A if TEST else B."


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> ast.expr:
    """Return a tree of the allowed nodes alone. A name with spaces stands between backticks."""
    if len(text) > MAX_LENGTH:
        raise OptionError(f"is over {MAX_LENGTH} characters long. Split it into several fields.")
    names: dict[str, str] = {}

    def set_aside(found: re.Match[str]) -> str:  # Python would also respell a name such as µg
        if found[0][0] in "'\"":
            return f"({found[0][1:-1]!r})"  # or Python would join two that lack a comma
        if found[0] == "#":  # which would hide the rest
            raise SyntaxError
        names[stand_in := f"_name_{len(names)}_"] = found[1] or found[0]
        return f" {stand_in} "

    try:
        with warnings.catch_warnings(action="ignore"):
            line = _TEXT_OR_NAME.sub(set_aside, text).replace("\n", " ").strip()
            tree = ast.parse(line, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise OptionError(
            f"cannot be read. {_HINT} Put text in quotes, and a name with spaces in backticks."
        ) from None
    _check(tree, MAX_DEPTH)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return tree


def names_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from names_in(child)


def is_text(node: ast.AST) -> bool:
    if isinstance(node, ast.IfExp):
        return is_text(node.body) or is_text(node.orelse)
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _check(node: ast.AST, depth: int) -> None:
    if not depth:
        raise OptionError(f"nests over {MAX_DEPTH} levels deep. Split it into several fields.")
    parts: list[ast.AST] = list(ast.iter_child_nodes(node))
    match node:
        case ast.Constant(str()):
            pass
        case ast.Constant(int() | float() as number) if abs(number) < 1e300:
            pass
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            parts, (least, most) = [*arguments], FUNCTIONS[name]
            if not least <= len(parts) <= most:
                raise OptionError(f"gives {name} {len(parts)} argument(s), and it needs {least}.")
            if name in OF_DATES and not all(isinstance(p, ast.Name | ast.Constant) for p in parts):
                raise OptionError(f"must give {name} the names of dates, or dates in quotes.")
            if name not in OF_DATES and any(map(is_text, parts)):
                raise OptionError(f"gives {name} a text. Write a name without quotes.")
        case ast.Call(ast.Constant()):
            raise OptionError("lacks a comma or a sign between two values.")
        case ast.BoolOp(_, sides) if any(isinstance(side, ast.Constant) for side in sides):
            raise OptionError("has a bare value beside and or or. Write a in [1, 2] for a choice.")
        case ast.Call():
            raise OptionError(f"calls an unknown function. They are: {', '.join(FUNCTIONS)}.")
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.List(items) | ast.Tuple(items)]):
            parts = [left, *items]
        case ast.Compare(_, signs) if any(isinstance(s, ast.In | ast.NotIn) for s in signs):
            raise OptionError("needs a list after in, as in ward in ['ICU', 'CCU'].")
        case ast.Compare():
            pass
        case _ if not isinstance(node, _OPERATORS):
            raise OptionError(
                f"cannot hold {show(ast.unparse(node) or type(node).__name__)}. {_HINT}"
            )
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp) and any(map(is_text, parts)):
        raise OptionError("computes with a text. Compare it instead, as in ward == 'ICU'.")
    for part in parts:
        _check(part, depth - 1)
