"""Compare the specs of several sites, and name the odd one out."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..columns.names import loose
from ..errors import DataError, printable, show, show_some
from .description import sorted_labels, summary
from .model import Specs, checked

_CELL_WIDTH = 40
_Clash = Callable[[Any, Any], bool | str]  # false if two values fit; a text says how they differ


@dataclasses.dataclass(frozen=True)
class Report:
    """What `compare_specs` found. `str()` gives a table of the sites, then the findings.

    Attributes
    ----------
    problems:
        One sentence for each difference that would break or corrupt training.
    notes:
        Differences that training can live with, and what could not be compared.
    """

    specs: dict[str, Specs]
    problems: list[str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        findings = [f"Problem: {text}" for text in self.problems]
        findings += [f"Note: {text}" for text in self.notes]
        return "\n".join([_table(self.specs), *findings, *["No problem found."] * self.ok])


def compare_specs(specs: Mapping[str, Any]) -> Report:
    """Check that sites agree on shape, dtype, feature order, class order, target and schema.

    A difference that would break or corrupt training is a problem, and its sentence names the site
    that is the odd one out. A difference that training can live with is a note, and so is a field
    that could not be compared.

    Parameters
    ----------
    specs:
        A dict by site name. Each value is a `DataSpecs`, or a dict of its fields.

    Returns
    -------
    The result is a report. Its `problems` and `notes` are lists of sentences, its `ok` is true if
    there is no problem, and `str()` gives a table of the sites and the findings.

    Examples
    --------
    >>> lyon = dt.TorchDataset(torch.zeros(80, 4)).get_data_specs()
    >>> lille = dt.TorchDataset(torch.zeros(50, 5)).get_data_specs()
    >>> print(dt.compare_specs({"lyon": lyon, "lille": lille}))
    client  n_samples  features_shape  data_type  classes
    lyon    80         (4,)            float32    unknown
    lille   50         (5,)            float32    unknown
    Problem: 'lille' has features_shape (5,), but 'lyon' has (4,).
    """
    sites, problems, notes = {}, [], []
    for name, given in specs.items():
        try:
            sites[str(name)] = checked(given)
        except DataError as error:
            problems.append(f"{show(name)}: {error}")
    for field, clash in _CLASHES.items():
        values = {name: getattr(site, field) for name, site in sites.items()}
        known = {name: value for name, value in values.items() if value is not None}
        if field.startswith("input_") and all(len(value) == 1 for value in known.values()):
            continue  # for one input, these repeat features_shape and data_type
        problems += _odd_ones(field, known, clash)
        if known and (unknown := [name for name in values if name not in known]):
            notes.append(f"{field} is unknown for {show_some(unknown)}, and was not compared.")
    return Report(sites, problems, notes + list(_lacking_classes(sites)))


def _odd_ones(field: str, known: dict[str, Any], clash: _Clash) -> Iterator[str]:
    """Hold each site against those that agree so far, starting with the commonest value."""
    votes = collections.Counter(map(repr, known.values()))
    agreed: dict[str, tuple[str, Any]] = {}
    for name, value in sorted(known.items(), key=lambda item: -votes[repr(item[1])]):
        for other, usual in agreed.values():
            if difference := clash(value, usual):
                detail = "" if difference is True else f" ({difference})"
                yield (
                    f"{show(name)} has {field} {_brief(value)}, but {show(other)} has "
                    f"{_brief(usual)}{detail}."
                )
                break
        else:
            agreed.setdefault(repr(value), (name, value))


def _brief(value: Any) -> str:
    return f"[{show_some(value)}]" if isinstance(value, list) else printable(repr(value))


def _shapes_clash(one: Any, other: Any) -> bool:
    sizes = zip(one, other, strict=False)
    return len(one) != len(other) or any(a != b and None not in (a, b) for a, b in sizes)


def _names_clash(one: list[str], other: list[str], *, prefix_fits: bool = False) -> str:
    pairs = zip(one, other, strict=False) if prefix_fits else itertools.zip_longest(one, other)
    for position, (ours, theirs) in enumerate(pairs):
        if None in (ours, theirs) or loose(ours) != loose(theirs):
            reordered = sorted(map(loose, one)) == sorted(map(loose, other))
            ours, theirs = ("nothing" if name is None else show(name) for name in (ours, theirs))
            cause = "another order: " if reordered else ""
            return f"{cause}position {position} is {ours}, not {theirs}"
    return ""


_CLASHES: dict[str, _Clash] = {
    "features_shape": _shapes_clash,
    "data_type": lambda one, other: one != other,
    "input_shapes": lambda one, other: (
        len(one) != len(other) or any(map(_shapes_clash, one, other))
    ),
    "input_types": _shapes_clash,
    "feature_names": _names_clash,
    "class_names": lambda one, other: _names_clash(one, other, prefix_fits=True),
    "target_name": lambda one, other: loose(one) != loose(other) and "they predict other columns",
    "target_kind": lambda one, other: one != other,
    "schema_fingerprint": lambda one, other: (
        one != other and "they scale or encode differently: give every site the same schema"
    ),
}


def _lacking_classes(sites: dict[str, Specs]) -> Iterator[str]:
    named = all(site.class_names for site in sites.values() if site.classes)
    held = {n: (s.class_names if named else s.classes) or () for n, s in sites.items()}
    everywhere = {loose(label): label for labels in held.values() for label in labels}
    for name, labels in held.items():
        own = set(map(loose, labels))
        if labels and (lacking := [label for key, label in everywhere.items() if key not in own]):
            yield f"{show(name)} lacks the classes {show_some(sorted_labels(lacking))}."


def _table(sites: dict[str, Specs]) -> str:
    rows = [{"client": printable(name)} | summary(specs) for name, specs in sites.items()]
    if not rows:
        return "There are no specs to show."
    named = any(specs.feature_names for specs in sites.values())
    columns = [
        [field, *(_cut(row[field]) for row in rows)]
        for field in rows[0]
        if named or field != "feature_names"
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _cut(text: str) -> str:
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."
