"""Draft a study from one export. The draft may be shared, so its comments quote no count."""

import itertools
import re
import textwrap
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ... import storage
from ...columns.names import NameIndex, as_names, loose
from ...errors import DataError, OptionError, option, printable, show, warn
from ...pipes.persons import person_codes
from ...pipes.pipe import Pipe
from ...schema.catalogue import Catalogue
from ...sources.adapt import as_source
from ..file import study_of
from .columns import A_DATE, A_NOTE, AN_IMAGE, DraftColumn, Entry
from .meanings import Meaning
from .outcomes import analyses_for, as_outcome, follow_ups_of, repeats_outcome
from .person import the_person

_PRIVATE = (
    "The ranges, categories, classes and missing codes of this draft were read from the data. A "
    "study file is public, and no epsilon covers it: if the data is private, replace them with "
    "public ones (from the protocol, a data dictionary or a textbook) before you share it."
)
_START = re.compile("admi|entr|aufn|start|incl|index|enrol|intime|visit|baseline|debut")
_END = re.compile("death|died|dod|deces|tod|sterbe|disch|sortie|entlass|end|last")
_ENCODED: dict[str, Entry] = {
    AN_IMAGE: {"image": True, "encoder": "facebook/dinov2-small", "size": [224, 224]},
    A_NOTE: {"text": True, "encoder": "sentence-transformers/all-MiniLM-L6-v2"},
}
_ABOUT_ENCODERS = (
    "Images and notes are features through a pretrained encoder, which each site downloads. That "
    "needs declearn-torchdata[encoders]. Check that no note gives the outcome away."
)
_STUDY = """\
{private}
format = "{format}"
version = {version}

name = {name}
sites = {sites}  # every site that takes part

[schema]
{person}

# "fill" lets another site have gaps where this data has none. Remove it to refuse them.
[schema.x]
{x}

[schema.y]
{y}

{analyses}[privacy]
epsilon = 3.0  # for all that leaves a site; lower is more private
delta = 1e-5
"""
_PREDICTION = """\
[model]
kind = "linear"  # or "mlp", or "trees"

[training]
rounds = 10
held_out = 0.2  # the share of persons kept aside to measure the model

"""


def draft(
    rows: Pipe,
    y: str | Sequence[str],
    *,
    name: str,
    person: str | Literal[False] | None = None,
    exclude: Sequence[str] = (),
    sites: Sequence[str] = ("site1", "site2"),
    columns: Mapping[str, str] | None = None,
) -> str:
    """Return a commented study, as TOML, whose schema serves `rows`. Warn of what needs a look.

    `columns` goes from the names that the study is to have to those of the data. With
    `person=False`, each row is a person of its own.
    """
    if not len(source := as_source(rows)):
        raise DataError("The data has no rows to draft a study from.")
    catalogue = Catalogue(source)
    renamed = {catalogue.find(own): new for new, own in (columns or {}).items()}
    new_names, taken = NameIndex(renamed.values()), set(map(loose, renamed.values()))
    found = {
        key: DraftColumn(renamed.get(key, str(key)), key, source, catalogue)
        for key in catalogue.keys
        if key in renamed or loose(key) not in taken
    }

    def find(wanted: str) -> DraftColumn:
        at = new_names.matches(wanted)
        return found[list(renamed)[at[0]] if at else catalogue.find(wanted)]

    targets, excluded = dict.fromkeys(map(find, as_names(y))), set(map(find, as_names(exclude)))
    if not targets:
        raise OptionError(f"Name at least one outcome with {option('y', ...)}.")
    others = [column for column in found.values() if column not in targets]
    owner = find(person) if person else None if person is False else the_person(others)
    if owner in targets:
        raise OptionError(f"{show(person)} cannot be both the target and the person. Change one.")
    on_person = _about_person(owner, was_told=person is not None)
    persons = person_codes(source, owner.key)[0] if owner else np.arange(len(source))

    usable = [column for column in found.values() if column is not owner and column not in excluded]
    outcomes = {target: as_outcome(target, usable, persons) for target in targets}
    twins = [one for one in others if any(repeats_outcome(one, target) for target in targets)]
    follow_ups = {column for outcome in outcomes.values() for column in outcome.beside}
    follow_ups |= {column for twin in twins for column in follow_ups_of(twin, usable)}
    timed = [outcome for outcome in outcomes.values() if "classes" not in outcome.entry]
    in_use = {outcome.beside[0] for outcome in timed if outcome.beside}
    of_y = {column: outcome.entry for column, outcome in outcomes.items() if column not in in_use}
    unfit = dict.fromkeys(follow_ups, "a time followed, which would give an outcome away")
    unfit |= dict.fromkeys(twins, "an outcome under another name")
    unfit |= dict.fromkeys(excluded, "excluded")
    entries, left_out = {}, {}
    for column in (column for column in others if column is not owner and column not in in_use):
        entry = unfit.get(column) or column.as_feature(persons)
        if isinstance(entry, str):
            left_out[column] = entry
        else:
            entries[column] = entry | {"missing": entry.get("missing", "fill")}
    encoded = [column for column, why in left_out.items() if why in _ENCODED]
    examples = [_line(one, _ENCODED[left_out[one]] | {"missing": "drop"}) for one in encoded]
    if entries:  # which make a study that runs with no download
        examples = [f"# {line}" for line in examples]
    else:
        left_out = {column: why for column, why in left_out.items() if column not in encoded}
    reasons = {column: f"{show(column.name)}: {why}" for column, why in left_out.items()}
    dates = [column for column, why in left_out.items() if why == A_DATE]
    has_age = any(column.letters in ("age", "alter") for column in found.values())
    features = [] if has_age or "age" in taken else _age(dates)
    features += [_line(column, entry) for column, entry in entries.items()]
    features += [as_comment(_ABOUT_ENCODERS), *examples] * bool(examples)
    if not features:
        listed = "".join(f"\n- {reason}" for reason in reasons.values())
        raise DataError(f"No column can be a feature. Draft from a fuller export.{listed}")

    if left_out:
        features += ["\n# Left out:", *(as_comment(f"- {reason}") for reason in reasons.values())]
        features += _days_example([date for date in dates if date.meaning is not Meaning.BIRTH])
    text = _STUDY.format(
        **storage.header("study"),
        private=as_comment(f"WARNING. {_PRIVATE}"),
        name=as_toml(name),
        sites=as_toml(as_names(sites)),
        person=as_comment(on_person)
        + (f"\nperson = {as_toml(owner.name)}" if owner else '\n# person = "patient_id"'),
        x="\n".join(features),
        y="\n".join(_line(column, entry) for column, entry in of_y.items()),
        analyses=_analyses({column.name: entry for column, entry in of_y.items()}),
    )
    content = tomllib.loads(text)
    for entry in (entry for entry in content["schema"]["x"].values() if "encoder" in entry):
        entry |= {"shape": [2], "sha256": "0" * 64}  # so that the check downloads nothing
    study_of(content, name="The draft")
    if unasked := [reason for column, reason in reasons.items() if column not in excluded]:
        warn("Left out of the study:" + "".join(f"\n- {reason}" for reason in unasked))
    doubts = [
        f"{show(column.name)}: {doubt}" for column in of_y | entries for doubt in column.doubts
    ]
    for message in [*doubts, *[on_person] * (person is None), _PRIVATE]:
        warn(message)
    return text


def _analyses(outcomes: Mapping[str, Entry]) -> str:
    tables = dict(analyses_for(outcomes))
    text = (
        as_comment("All analyses share one budget: each that you remove sharpens the rest.") + "\n"
    )
    for name, table in tables.items():
        keys = "".join(f"{key} = {as_toml(value)}\n" for key, value in table.items())
        text += f"[analysis.{name}]\n{keys}\n"
    return text * bool(tables) + _PREDICTION


def _about_person(owner: DraftColumn | None, was_told: bool) -> str:
    if owner and was_told:
        return "All the rows of a person are protected together."
    if owner:
        return (
            f"{show(owner.name)} is taken for the patient's id, so that all the rows of a patient "
            "are protected together. Check that it is."
        )
    if was_told:
        return "Each row is protected as a person of its own. That must be true at every site."
    return (
        "NO PERSON IS SET, so epsilon protects one row, and a patient with several rows is "
        "protected less. Unless each patient has one row, set person to the patient's id, or "
        "draft again with --person COLUMN."
    )


def _age(dates: Sequence[DraftColumn]) -> list[str]:
    """Return the line of the age at the start. That at the end could give an outcome away."""
    # A year of two digits does not tell the century of a birth.
    births = [d for d in dates if d.meaning is Meaning.BIRTH and "%y" not in str(d.date_format)]
    later = [d for d in dates if d.meaning is not Meaning.BIRTH and not _END.search(d.letters)]
    later.sort(key=lambda date: (not _START.search(date.letters), date.has_gaps))
    for born, seen in itertools.product(births, later):
        if len(formats := {born.date_format, seen.date_format} - {""}) <= 1:
            entry: Entry = {"years": [born.name, seen.name]}
            entry |= {"date_format": formats.pop()} if formats else {}
            entry |= {
                "range": [0, 120],
                "missing": "flag" if born.has_gaps or seen.has_gaps else "fill",
            }
            return [f"age = {as_toml(entry)}"]
    return []


def _days_example(dates: Sequence[DraftColumn]) -> list[str]:
    if not dates:
        return []
    names = [column.name for column in dates[:2]] + ["another date"] * (len(dates) == 1)
    spelt = {"date_format": dates[0].date_format} if dates[0].date_format else {}
    entry = {"days": names, **spelt, "range": [0, 365], "missing": "flag"}
    return ["# The days from one date to another can be a feature:", f"# days = {as_toml(entry)}"]


def _line(column: DraftColumn, entry: Entry) -> str:
    is_bare = re.fullmatch(r"[\w-]+", column.name, re.ASCII)
    line = f"{column.name if is_bare else as_toml(column.name)} = {as_toml(entry)}"
    if "other" in entry:
        line += "  # rare values could identify a patient"
    return "\n".join(
        [*(as_comment(f"{show(column.name)}: {doubt}") for doubt in column.doubts), line]
    )


def as_comment(text: str) -> str:
    """Wrap between words, but keep whole a setting that may be copied."""
    lines = textwrap.wrap(printable(text).replace(" = ", "\0=\0"), 98, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines).replace("\0", " ")


def as_toml(value: Any) -> str:
    """Spell a value on one line, with nothing in it that a terminal would act on."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(part)}" for key, part in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    text = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text) + '"'
