"""A site's raw rows."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..formats.table_file import TableFile
from ..formats.table_options import TableOptions
from ..formats.tables import read_table_file
from ..pipes.pipe import Pipe


@dataclasses.dataclass(frozen=True)
class Export:
    """The rows, and the site's own names for the schema's fields."""

    rows: Any
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)


def read_export(path: str | os.PathLike[str], **options: Any) -> Pipe:
    """Read a table as `read_table` does, but so that no cell decides how another is read.

    Otherwise one person's "<5" would turn a column to text, and could change everybody's values.
    """
    file = TableFile(Path(path).expanduser())
    return Pipe(read_table_file(file, TableOptions(**options, cell_by_cell=True)))
