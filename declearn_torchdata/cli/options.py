"""The options that say what DATA is, shared by several commands. Nothing here imports torch."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from ..errors import warn

MAX_CLIENTS = 64
DATA_HELP = "A table file, an image folder or archive, a cache, or module:function."


def _option(panel: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=panel, show_default=False)


_fields = functools.partial(_option, "Fields")
_tables = functools.partial(_option, "Table files")
_images = functools.partial(_option, "Images")


@dataclasses.dataclass(kw_only=True)
class FileOptions:
    """How to read a table file: the options of `read_table`."""

    sep: Annotated[str | None, _tables("The separator: one character, \\t or whitespace.")] = None
    decimal: Annotated[str, _tables("The decimal mark.")] = "."
    thousands: Annotated[str | None, _tables("The mark that groups digits.")] = None
    encoding: Annotated[str, _tables("The text encoding.")] = "utf-8"
    skip_rows: Annotated[int, _tables("Lines to skip above the header.")] = 0
    units_row: Annotated[bool, _tables("Skip the row under the header.", "--units-row")] = False
    numeric: Annotated[
        str | None, _tables("Columns to read as numbers despite currency signs or leading zeros.")
    ] = None
    text: Annotated[str | None, _tables("Columns to keep as text, such as codes.")] = None
    header: Annotated[
        bool | None,
        _tables("Whether the first row names columns.", "--header/--no-header"),
    ] = None
    names: Annotated[str | None, _tables("The columns' names, as a,b,c.")] = None
    quote: Annotated[str, _tables("The character that quotes a cell, or none.")] = '"'
    sheet: Annotated[str | None, _tables("A workbook's sheet, by name.")] = None
    query: Annotated[str | None, _tables("The SELECT to run on a SQLite file.")] = None
    max_bytes: Annotated[int, _tables("Refuse a table that expands to more.")] = 8 * 2**30
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


@dataclasses.dataclass(kw_only=True)
class DataOptions(FileOptions):
    """How to serve the data, where no study says so."""

    x: Annotated[
        list[str] | None,
        _fields(
            "Features, as a,b,c. Repeat it for several inputs. Default: all the rest.", "--x", "-x"
        ),
    ] = None
    y: Annotated[str | None, _fields("The label.", "--y", "-y")] = None
    w: Annotated[str | None, _fields("The sample weight.", "--w", "-w")] = None
    exclude: Annotated[str | None, _fields("Fields to leave out of all the rest, as a,b.")] = None
    classes: Annotated[str | None, _fields("The classes in order, as a,b,c; or infer.")] = None
    categories: Annotated[
        list[str] | None, _fields("One-hot encode a feature: city=Lyon,Paris. Repeatable.")
    ] = None
    dtype: Annotated[str | None, _fields("The dtype of floating fields, such as float64.")] = None
    missing: Annotated[
        str, _fields("For missing values: error, drop, or a number to fill with.")
    ] = "error"
    pad: Annotated[bool, _fields("Pad rows of unequal length.", "--pad")] = False
    length: Annotated[int | None, _fields("Pad rows to this fixed length.")] = None
    num_workers: Annotated[int, _fields("Processes that read batches.")] = 0
    mode: Annotated[str, _images("RGB, L, RGBA, LA or CMYK.")] = "RGB"
    size: Annotated[str | None, _images("Resize to height,width.")] = None
    value_range: Annotated[str | None, _images("The low,high of 16-bit images.")] = None


FILE_OPTIONS = [field.name for field in dataclasses.fields(FileOptions) if field.name != "given"]
Data = Annotated[str, typer.Argument(help=DATA_HELP, metavar="DATA", show_default=False)]


def given_options(context: typer.Context) -> frozenset[str]:
    """Name the command's options that were typed, even if with their default value."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return frozenset(
        name for name, source in sources.items() if source and source.name != "DEFAULT"
    )


def warn_unused(given: Collection[str], names: Collection[str], why: str) -> None:
    if flags := ["--" + name.replace("_", "-") for name in names if name in given]:
        warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {why}.")


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a command's first parameter, a dataclass, in its place."""
    first, *own = inspect.signature(command).parameters.values()
    shared = dict(inspect.signature(first.annotation).parameters)
    del shared["given"]

    @functools.wraps(command)
    def wrapper(context: typer.Context, **values: Any) -> None:
        fields = {name: values.pop(name) for name in shared}
        command(first.annotation(**fields, given=given_options(context)), **values)

    context = inspect.Parameter("context", first.kind, annotation=typer.Context)
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in [context, *own, *shared.values()]]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
