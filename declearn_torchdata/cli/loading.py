"""From DATA and its options to a dataset."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..batching.padding import Pad
from ..cache.folder import is_cache, open_cache
from ..columns.text import as_number
from ..errors import MissingFileError, OptionError, option, show, show_some
from ..formats.tables import is_parquet_folder
from ..pipes.pipe import Pipe
from ..pipes.readers import image_folder, read_table
from ..schema.options import HasOptions, Options
from ..sources.adapt import as_source
from ..sources.table import Table
from ..user_code import call
from .options import FILE_OPTIONS, DataOptions, FileOptions, warn_unused
from .output import check_output as check_output

if TYPE_CHECKING:
    from ..dataset import TorchDataset

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_NOT_A_TABLE = "unless DATA is a table file"
_FOR_IMAGES = ("mode", "size", "value_range")
_FOR_SERVING = ("exclude", "categories", "dtype", "missing", "pad", "length")


def load(data: str, options: DataOptions) -> "TorchDataset":
    from ..dataset import TorchDataset  # which loads declearn

    dataset = open_to_serve(data, options)
    if isinstance(dataset, TorchDataset):
        return dataset
    chosen = vars(serving_options(data, options))
    return TorchDataset(dataset, padding(options), num_workers=options.num_workers, **chosen)


def open_to_serve(data: str, options: DataOptions) -> Any:
    """Open DATA, and refuse options that say too much or too little about serving it."""
    dataset = _open(data, options)
    if isinstance(dataset, HasOptions):
        if options != DataOptions():
            raise OptionError(f"{data} returns a TorchDataset: set its options there.")
        return dataset
    source = as_source(dataset)
    if isinstance(source, Table) and not (options.x or options.y or options.w):
        example = option("y", source.keys[-1])
        numbers = [key for key in source.keys if as_number(key) is not None]
        if options.header is None and len(numbers) > len(source.keys) / 2:
            example = f"{option('y', f'column_{len(source.keys)}')} {option('header', False)}"
        raise OptionError(
            f"Say which column is the label, such as {example}. The others are then features, "
            f"unless --x lists them. The columns: {show_some(source.keys, 20)}."
        )
    return dataset


def to_look_at(data: str, options: DataOptions) -> Any:
    """Return the raw samples, unless the options say how to serve them."""
    served = options.x or options.y or options.w or options.classes
    if served:
        return load(data, options)
    warn_unused(
        options.given, _FOR_SERVING, "on raw samples. Pass --x or --y to see what is served"
    )
    return _open(data, options)


def padding(options: DataOptions) -> Pad | None:
    return Pad(length=options.length) if options.pad or options.length is not None else None


def serving_options(data: str, options: DataOptions) -> Options:
    inputs = [_one_or_several(group) for group in options.x or []]
    categories = dict(map(_category, options.categories or []))
    missing = as_number(options.missing)
    return Options(
        x=inputs[0] if len(inputs) == 1 else inputs or None,
        y=options.y and _one_or_several(options.y),
        w=options.w,
        exclude=items_of(options.exclude) or None,
        classes=None if _is_image_root(Path(data)) else _classes(options.classes),
        categories=categories or None,
        dtype=options.dtype and getattr(torch, options.dtype, options.dtype),  # type: ignore[arg-type]
        missing=options.missing if missing is None else missing,
    )


def _open(data: str, options: DataOptions) -> Any:
    path = Path(data)
    if not _is_image_root(path):
        warn_unused(options.given, _FOR_IMAGES, "unless DATA is an image folder or archive")
        return open_rows(data, options)
    warn_unused(options.given, FILE_OPTIONS, _NOT_A_TABLE)
    size = _pair("--size", options.size)
    return image_folder(
        path,
        classes=options.classes
        if options.classes in (None, "infer")
        else items_of(options.classes),
        mode=options.mode,
        size=size and (int(size[0]), int(size[1])),
        value_range=_pair("--value-range", options.value_range),
    )


def open_rows(data: str, options: FileOptions, read: Callable[..., Any] = read_table) -> Any:
    """Open a table file, a cache, or what a user's function returns."""
    path = Path(data)
    if path.exists() and not (path.is_dir() and is_cache(path)):
        return read(path, **read_options(options))
    warn_unused(options.given, FILE_OPTIONS, _NOT_A_TABLE)
    if path.exists():
        return Pipe(open_cache(path))
    if ":" in data:
        return call(data)
    raise MissingFileError(f"There is no file or folder {show(data)}.")


def read_options(options: FileOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in FILE_OPTIONS} | {
        "sep": "\t" if options.sep in ("\\t", "tab") else options.sep,
        "numeric": items_of(options.numeric),
        "text": items_of(options.text),
        "names": items_of(options.names) or None,
        "quote": None if options.quote.lower() == "none" else options.quote,
    }


def _is_image_root(path: Path) -> bool:
    if path.is_dir():
        return not (is_cache(path) or is_parquet_folder(path))
    return path.is_file() and path.name.lower().endswith(_ARCHIVES)


def items_of(text: str | None) -> list[str]:
    """Split at commas. An item with a comma in it goes in double quotes."""
    return next(csv.reader([text], skipinitialspace=True)) if text else []


def _one_or_several(text: str) -> str | list[str]:
    items = items_of(text)
    return items[0] if len(items) == 1 else items


def _classes(text: str | None) -> Any:
    if text in (None, "infer"):
        return text
    items = items_of(text)
    numbers = [number for number in map(as_number, items) if number is not None]
    if len(numbers) < len(items):
        return items
    return [int(number) if float(number).is_integer() else number for number in numbers]


def _category(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    if not values:
        raise OptionError(f"--categories takes name=a,b,c, not {show(text)}.")
    return name, items_of(values)


def _pair(flag: str, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    numbers = list(map(as_number, text.lower().replace("x", ",").split(",")))
    if len(numbers) != 2 or numbers[0] is None or numbers[1] is None:
        raise OptionError(f"{flag} takes two numbers, as in 64,64, not {show(text)}.")
    return numbers[0], numbers[1]
