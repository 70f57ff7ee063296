"""Fill in a template. Whatever is not marked as HTML is escaped."""

import importlib.metadata
import itertools
import math
from typing import Any

import jinja2
from markupsafe import Markup

from ...errors import printable
from ...schema.declaration import cohort_of, rules_of
from ..definition import Study
from ..results import curve_measure
from . import sharing, words


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": words.number, "decimal": words.decimal, "counted": words.count}
_TEMPLATES.globals |= {
    "words": words,
    "sharing": sharing,
    "exp": math.exp,
    "rules_of": rules_of,
    "cohort_of": cohort_of,
    "curve_measure": curve_measure,
}


def software() -> str:
    try:
        return f"declearn-torchdata {importlib.metadata.version('declearn-torchdata')}"
    except importlib.metadata.PackageNotFoundError:
        return "declearn-torchdata, run from its source"


def render(template: str, study: Study, **values: Any) -> str:
    counters = {"Table": itertools.count(1), "Figure": itertools.count(1)}

    def numbered(noun: str) -> str:
        return f"{noun} {next(counters[noun])}."

    page = _TEMPLATES.get_template(template)
    return page.render(study=study, software=software(), numbered=numbered, **values)
