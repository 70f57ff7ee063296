"""From DATA and its options to a study's exports, for `inspect --study` and `simulate --study`."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from ..columns.names import loose
from ..errors import DataError, FederationError, OptionError, printable, show, show_some
from ..pipes.pipe import Pipe
from ..schema.catalogue import Catalogue
from ..schema.declaration import cohort_of
from ..schema.options import HasOptions
from ..sources.adapt import as_source
from ..sources.combine import Concat, View
from ..study.definition import Study
from ..study.export import Export, encode
from ..study.file import read_study
from ..study.overview import overview
from ..study.site_file import SiteFile, read_site_file
from .briefly import briefly
from .loading import items_of, open_rows, read_options
from .options import FILE_OPTIONS, FileOptions, warn_unused

_SHARING = ("partition", "by", "alpha", "seed")
_WITH_A_STUDY = {*FILE_OPTIONS, "data", "study", "columns", "json", "out", *_SHARING}
_WITH_A_STUDY |= {"site_option", "site_file", "table"}


class Sharing(NamedTuple):
    """How one table is dealt out to the sites, as in `Pipe.partition`."""

    scheme: str
    by: str | None
    alpha: float
    seed: int


def column_names(pairs: Sequence[str] | None) -> dict[str, str]:
    names = {}
    for pair in (pair for listed in pairs or () for pair in _pairs_of(listed)):
        field, _, column = pair.partition("=")
        if not (field and column):
            raise OptionError(f"--columns takes FIELD=COLUMN, as in age=AGE_YRS, not {show(pair)}.")
        names[field.strip()] = column
    return names


def _pairs_of(listed: str) -> list[str]:
    """A comma belongs to a column's name unless FIELD= follows it. Quotes settle any doubt."""
    if not listed or re.search(r'(^|,) *"', listed):
        return items_of(listed)
    return re.split(r",(?=[^,=]+=)", listed)


def site_of(
    study: Study,
    options: FileOptions,
    columns: Sequence[str] | None,
    site_file: str | Path | None,
    tables: Sequence[str] | None,
) -> SiteFile:
    """Return what the site's file says, but for the flags that were typed."""
    files = {}
    for pair in tables or ():
        name, _, file = pair.partition("=")
        if not (name and file):
            raise OptionError(f"--table takes NAME=FILE, as in labs=labs.csv, not {show(pair)}.")
        files[name.strip()] = file
    typed = {key: value for key, value in read_options(options).items() if key in options.given}
    return read_site_file(site_file, study.schema).under(typed, files, column_names(columns))


def rows_of(data: str, options: FileOptions) -> Any:
    """A table's path stays a path, which is then read as the site's file says."""
    return _raw(open_rows(data, options, lambda path, **_: path), data)


def export_of(data: str, options: FileOptions, site: SiteFile) -> Export:
    return site.export(rows_of(data, options))


def check_inputs(out: Path, site_file: Path | None, site: SiteFile) -> None:
    inputs = {f"the table {show(name)}": own["file"] for name, own in site.tables.items()}
    for noun, file in (inputs | {"the site's file": site_file or ""}).items():
        if out.exists() and (path := Path(file).expanduser()).exists() and out.samefile(path):
            raise OptionError(f"The output would overwrite {noun}. Choose another file.")


def _raw(rows: Any, data: str) -> Any:
    if isinstance(rows, HasOptions):
        raise OptionError(f"{show(data)} must return raw rows, since the study serves them.")
    return rows


def draft(
    data: list[str],
    options: FileOptions,
    columns: Sequence[str] | None,
    y: Sequence[str],
    person: str | None,
    no_person: bool,
    exclude: str | None,
    sites: str | None,
) -> str:
    from ..study.draft.file import draft as draft_study

    if person and no_person:
        raise OptionError("Give either --person or --no-person.")
    parts = [as_source(_raw(open_rows(file, options), file)) for file in data]
    names = [Catalogue(part).keys for part in parts]
    for file, own in zip(data, names, strict=True):
        if odd := sorted(set(own) ^ set(names[0]), key=str):
            raise OptionError(
                f"{show(file)} and {show(data[0])} differ in the columns {show_some(odd)}. Draft "
                "from one file, and check the others with inspect --study."
            )
    whole = set(map(loose, [*names[0], *column_names(columns)]))  # a name may hold a comma
    return draft_study(
        Pipe(Concat(parts) if len(parts) > 1 else parts[0]),
        [
            name
            for listed in y
            for name in ([listed] if loose(listed) in whole else items_of(listed))
        ],
        name=Path(data[0]).name.partition(".")[0] or "study",
        person=False if no_person else person,
        exclude=items_of(exclude),
        columns=column_names(columns),
        sites=items_of(sites) or _sites_named_by(data),
    )


def _sites_named_by(data: list[str]) -> list[str]:
    """Name the sites by the first part in which their files' names all differ."""
    for parts in zip(*(re.findall(r"[\w-]+", Path(file).name) for file in data), strict=False):
        if 1 < len(data) == len(set(map(loose, parts))):
            return [part.strip("-")[:64] for part in parts]
    return [f"site{number}" for number in range(1, max(len(data), 2) + 1)]


def _load(path: Path, options: FileOptions) -> Study:
    if unused := sorted("--" + name.replace("_", "-") for name in options.given - _WITH_A_STUDY):
        raise OptionError(f"With --study, the study file decides. Leave out {', '.join(unused)}.")
    return read_study(path)


def inspect(
    path: Path,
    data: str,
    options: FileOptions,
    columns: Sequence[str] | None,
    site_file: Path | None,
    tables: Sequence[str] | None,
    *,
    as_json: bool,
) -> None:
    study = _load(path, options)
    site, rows = site_of(study, options, columns, site_file, tables), rows_of(data, options)
    if as_json:
        from ..dataset import TorchDataset
        from ..specs.model import checked, to_json

        own = site.export(rows)
        served = TorchDataset(own.rows, schema=study.schema, columns=own.columns, tables=own.tables)
        return typer.echo(to_json(checked(served.get_data_specs())))
    if study.factory:
        from ..study.rehearsal import rehearsed

        rehearsed(study)
    try:
        typer.echo("\n".join(map(printable, overview(study, site.export(rows)))))
    except (DataError, OptionError):
        from ..study.site_proposal import proposal

        try:
            with briefly(lists=True):
                raise
        finally:  # after the error, and alone on the standard output, so that it can be saved
            typer.echo(proposal(study.schema, rows, site).encode(), nl=False)


def simulate(
    path: Path,
    data: list[str],
    options: FileOptions,
    columns: Sequence[str] | None,
    site_options: Sequence[str] | None,
    sharing: Sharing,
    out: Path,
    site_files: Sequence[str] | None = None,
    tables: Sequence[str] | None = None,
) -> None:
    from ..study import parties

    study = _load(path, options)
    exports: dict[str, Callable[[], Export]] = {}
    if len(data) == len(study.sites):
        warn_unused(options.given, _SHARING, "with one DATA for each site")
        for site, file in _files_by_site(study, data).items():
            own = _reading(options, _of_site(site_options, site, study))
            names, files, linked = (_of_site(s, site, study) for s in (columns, site_files, tables))
            settings = site_of(study, own, names, files[-1] if files else None, linked)
            exports[site] = functools.partial(export_of, file, own, settings)
            typer.echo(printable(f"{site} reads {file}"))
    elif len(data) == 1:
        warn_unused(options.given, ["site_option"], "with one DATA")
        for setting in [*(site_files or ()), *(tables or ())]:
            if (site := setting.partition(":")[0]) in study.sites and ":" in setting:
                raise OptionError(f"One DATA is read in one way for all. Leave out '{site}:'.")
        settings = site_of(study, options, columns, site_files[-1] if site_files else None, tables)
        whole = export_of(data[0], options, settings)
        for site, rows in zip(study.sites, _deal(study, whole, sharing), strict=True):
            exports[site] = functools.partial(Export, rows, whole.columns, whole.tables)
    else:
        raise OptionError(
            f"The study has {len(study.sites)} sites ({show_some(study.sites)}), and {len(data)} "
            "DATA were given. Give one for each site, in that order, or one to partition."
        )
    try:
        parties.simulate(study, exports, out, typer.echo)
    except FederationError as error:
        site = str(error).partition(" failed: ")[0]
        if len(data) > 1 and site in study.sites:
            pair = [shlex.quote(f"{site}:{word}") for word in ("encoding=cp1252", "FIELD=COLUMN")]
            error.args = (
                f"{error}\nTo give an option to {site} alone, put its name first, as in "
                f"--site-option {pair[0]} or --columns {pair[1]}. inspect --study proposes a "
                "file for --site-file.",
            )
        raise


def _files_by_site(study: Study, data: list[str]) -> dict[str, str]:
    """Files go to the sites in order, unless each is named after one."""
    named = dict(zip(map(loose, _sites_named_by(data)), data, strict=False))
    if named.keys() == set(map(loose, study.sites)):
        data = [named[loose(site)] for site in study.sites]
    return dict(zip(study.sites, data, strict=True))


def _of_site(settings: Sequence[str] | None, site: str, study: Study) -> list[str]:
    """Return the settings without a site's name before them, and then this site's own."""
    parts = [setting.partition(":") for setting in settings or ()]
    shared = ["".join(part) for part in parts if not (part[1] and part[0] in study.sites)]
    return shared + [rest for name, colon, rest in parts if colon and name == site]


def _reading(options: FileOptions, settings: Sequence[str]) -> FileOptions:
    changes: dict[str, Any] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        key = key.replace("-", "_")
        usual = getattr(FileOptions, key) if key in FILE_OPTIONS else ...
        if key in ("header", "units_row") and value.lower() in ("true", "false"):
            changes[key] = value.lower() == "true"
        elif type(usual) is int and value.isdecimal():
            changes[key] = int(value)
        elif isinstance(usual, str | None) and value:
            changes[key] = value
        else:
            raise OptionError(
                f"--site-option takes SITE:OPTION=VALUE, with a site of the study and one of "
                f"{', '.join(FILE_OPTIONS)}, and not {show(setting)}."
            )
    return dataclasses.replace(options, **changes, given=options.given | {*changes})


def _deal(study: Study, whole: Export, sharing: Sharing) -> list[Pipe]:
    found = encode(study.schema, whole)
    rows, group = Pipe(View(as_source(whole.rows), found.kept)), found.persons
    by: Any = sharing.by
    if by is None and sharing.scheme in ("dirichlet", "shards"):
        by = found.columns[f"y.{study.target[0]}"]
    elif cohort_of(study.schema)[0]:  # each site then has a flow to count
        rows = Pipe(as_source(whole.rows))
        group = None if group is None else whole.shaped(study.schema).values.persons.codes
    scheme, _, alpha, seed = sharing
    return rows.partition(len(study.sites), scheme, by=by, alpha=alpha, seed=seed, group=group)
