"""`Schema`: what a sample is, declared once for every site."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from .. import storage
from ..columns.names import loose
from ..errors import DataError, OptionError, show, show_some
from .declaration import Declaration, fingerprint_of
from .declaration import meaning_of as meaning_of
from .declaration import person_of as person_of
from .declaration import rules_of as rules_of
from .derivation import cohort_problems, derivation_problems
from .rules import problems_of, unknown_key

_MAX_NESTING = 5  # the schema, x or y, a field, its classes, one class's values
_MAX_PROBLEMS = 50
_PARTS = ("x", "y", "person", "cohort", "derived")


class Schema(Declaration):
    """Says what each field is, so that every site turns its own export into the same tensors.

    A row's numbers follow from that row and the schema alone, so serving through a schema is safe
    under differential privacy, as long as the schema itself holds nothing private. A wrong schema
    is refused with a list of its problems.

    Parameters
    ----------
    table:
        A dict. Its `"x"` has a dict for each feature, in the order in which they are served. Its
        `"y"` has one for each outcome. Its `"person"` may name the column that says whom a row
        belongs to. docs/topics/tables.md lists the keys of a field, and docs/topics/cohort.md
        has `"cohort"`, `"derived"` and the fields that are worked out.

    Examples
    --------
    >>> features = {"age": {"range": [20, 100]}, "sex": {"categories": ["f", "m"]}}
    >>> schema = dt.Schema({"x": features, "y": {"died": {"classes": [0, 1]}}})
    >>> export = {"AGE_YRS": [20, 80], "sex": ["m", "f"], "died": [0, 1]}
    >>> data = dt.TorchDataset(export, schema=schema, columns={"age": "AGE_YRS"})
    >>> next(data.generate_batches(2))[0].tolist()
    [[-1.0, 0.0, 1.0], [0.5, 1.0, 0.0]]
    """

    def __init__(self, table: Mapping[str, Any]) -> None:
        super().__init__(_plain(table, _MAX_NESTING))
        if problems := list(_problems(self._table)):
            listed = "".join(f"\n- {problem}" for problem in problems[:_MAX_PROBLEMS])
            raise OptionError(f"The schema has {len(problems)} problem(s):{listed}")

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the schema, as plain dicts and lists."""
        return copy.deepcopy(self._table)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the schema to `path` as TOML, under `[schema]`, with a format version."""
        text = tomli_w.dumps(storage.header("schema") | {"schema": self._table})
        Path(path).expanduser().write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schema":
        """Read the `[schema]` table of the TOML file at `path`.

        The file may come from `save`, be typed by hand, or be a study file.

        Examples
        --------
        >>> dt.Schema({"x": {"age": {"range": [20, 100]}}}).save("schema.toml")
        >>> dt.Schema.load("schema.toml").to_dict()
        {'x': {'age': {'range': [20, 100]}}}
        """
        content, name = storage.read_toml(path, "schema"), show(os.fspath(path))
        kind = "study" if content.get("format") == storage.header("study")["format"] else "schema"
        storage.check_header(storage.header(kind) | content, kind, name)
        if "schema" not in content:
            raise DataError(f"{name} has no [schema] table. Put the features under [schema.x].")
        try:
            return cls(content["schema"])
        except OptionError as error:
            raise OptionError(f"{name}: {error}") from None

    def fit(
        self,
        *datasets: Any,
        columns: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
    ) -> "Schema":
        """Return a new schema with the exact centres, scales and balanced weights of the data.

        **This is for public data, or for runs without privacy.** The result holds exact statistics
        that no epsilon covers, and through them one record changes how every other is served.

        Parameters
        ----------
        *datasets:
            One or more datasets of named fields, which are pooled. A `TorchDataset` brings its own
            `columns` and `tables`.
        columns, tables:
            The data's names for the schema's fields, and its linked tables, as in `TorchDataset`.

        Examples
        --------
        >>> dt.Schema({"x": {"age": {"range": [20, 100]}}}).fit({"age": [40, 60]})
        Schema({'x': {'age': {'range': [20, 100], 'centre': 50.0, 'scale': 10.0}}})
        """
        from .fitting import fitted  # which loads torch, and reading a schema does not

        return Schema(fitted(self._table, datasets, columns, tables))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and fingerprint_of(self) == fingerprint_of(other)

    def __hash__(self) -> int:
        return hash(fingerprint_of(self))

    def __repr__(self) -> str:
        return f"Schema({self._table!r})"


def schema_problems(table: Any) -> list[str]:
    return list(_problems(_plain(table, _MAX_NESTING)))


def _plain(value: Any, levels: int) -> Any:
    """Copy into the types that TOML has. None stands for a key that is left out."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Mapping | list | tuple | range):
        return value
    if not levels:
        raise OptionError(f"The schema nests more than {_MAX_NESTING} levels deep.")
    if isinstance(value, Mapping):
        return {str(k): _plain(v, levels - 1) for k, v in value.items() if v is not None}
    return [_plain(entry, levels - 1) for entry in value]


def _problems(table: Any) -> Iterator[str]:
    return iter(list(_own_problems(table)) or derivation_problems(Declaration(table)))


def _own_problems(table: Any) -> Iterator[str]:
    if not isinstance(table, dict):
        yield f"It must be a dict with x and y, not {show(table)}. Read a file with Schema.load."
        return
    for key in sorted(table.keys() - set(_PARTS)):
        yield f"schema: {unknown_key(key, _PARTS)}"
    x, y, person = table.get("x"), table.get("y", {}), table.get("person")
    if not (isinstance(x, dict) and x):
        yield "x: it must be a table with an entry for each feature."
    if not isinstance(y, dict):
        yield "y: it must be a table with an entry for each outcome."
    names = [] if person is None else [person]
    if not isinstance(person, str | None):
        yield f"person: it must be the name of a column, not {show(person)}."
    if not isinstance(derived := table.get("derived", {}), dict):
        yield "derived: it must be a table with an entry for each column that is worked out."
    yield from (
        f"cohort: {text}" for text in cohort_problems(table.get("cohort", {}), bool(person))
    )
    for role, fields in [("x", x), ("y", y), ("derived", derived)]:
        for name, entry in fields.items() if isinstance(fields, dict) else ():
            yield from (f"{role}.{show(name)}: {text}" for text in problems_of(entry, role))
    features = x if isinstance(x, dict) else {}
    if taken := [name for name in features if loose(name) in map(loose, names)]:
        yield f"x: {show_some(taken)} is the person's id, which must not be a feature."
    outcomes = {n: e for n, e in y.items() if isinstance(e, dict)} if isinstance(y, dict) else {}
    yield from _outcome_clashes(outcomes, set(map(loose, features)), set(map(loose, names)))


def _outcome_clashes(y: dict[str, Any], features: set[Any], persons: set[Any]) -> Iterator[str]:
    for name, entry in y.items():
        where = f"y.{show(name)}"
        for key in ("time", "exposure"):
            if not isinstance(column := entry.get(key), str):
                continue
            if loose(column) in {loose(name), *persons}:
                yield f"{where}: {key} must name a column of its own, and not {show(column)}."
            elif key == "time" and loose(column) in features:
                yield f"{where}: its time, {show(column)}, gives it away. Remove that from x."
    if len(weighted := [name for name, entry in y.items() if "weights" in entry]) > 1:
        yield f"y: a row has one weight, so keep weights in only one of {show_some(weighted)}."
