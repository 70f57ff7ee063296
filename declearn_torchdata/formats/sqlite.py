"""Read a table or a query of an SQLite database into a `Table`, and never write to it."""

import contextlib
import marshal
import os
import re
import sqlite3
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..errors import DataError, OptionError, option, show, show_some
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions
from .typed_cells import cell_column, typed_table

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
_QUOTED = re.compile(r"""'[^']*'|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/|"((?:[^"]|"")*)\"""", re.S)
_FIXES = {
    "not a database": " It is encrypted, or another kind of file with SQLite's suffix.",
    "malformed": " It is damaged or cut short. Copy it again while no program has it open.",
    "locked": " Another program is writing to it. Try again when that has finished.",
    "unable to open": " Copy it, with any -wal file beside it, to a folder that you can write to.",
    "no such table": " This query lists the tables: SELECT name FROM sqlite_master.",
    "decode to UTF-8": " Correct that text, or leave its column out of the query.",
    "readonly|authoriz|one statement": " The query must be one SELECT: the database is read-only.",
}


def read_sqlite(file: TableFile, options: TableOptions) -> Table:
    if not isinstance(options.query, str | None):
        raise OptionError(f"query must be the text of a SELECT, not {show(options.query)}.")
    cells, size = list[Any](), 0
    try:
        with _connect(file) as database:
            query = _only_table(database, file) if options.query is None else options.query
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(options.max_bytes, 2**31 - 1))
            cursor = database.execute(query)
            _check_quoted_names(database, query, file)
            for row in cursor:  # a query can be endless, and any row can be huge
                cells += row
                if (size := size + len(marshal.dumps(row, 2))) > options.max_bytes:
                    options.check_size(size, file.title)
            names = [column[0] for column in cursor.description or ()]
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", None) == "SQLITE_TOOBIG":
            options.check_size(options.max_bytes + 1, file.title)
        fix = next((fix for words, fix in _FIXES.items() if re.search(words, str(error))), "")
        raise DataError(f"{file.title} cannot be read: {str(error).rstrip('.')}.{fix}") from None
    if not cells:
        raise DataError(f"{'The query on ' * bool(options.query)}{file.title} has no data rows.")
    columns = [_column(cells[i :: len(names)], options.decimal) for i in range(len(names))]
    # Any column may hold text, and a table that was imported from CSV holds nothing else.
    return typed_table(names, columns, file, options, untyped=range(len(names)))


def _column(values: list[Any], decimal: str) -> pa.Array | list[Any]:
    with contextlib.suppress(pa.ArrowException):  # which refuses to round, or to mix in text
        if (column := pa.array(values)).type in (pa.int64(), pa.float64()):
            return column
    return cell_column(values, decimal)


@contextlib.contextmanager
def _connect(file: TableFile) -> Iterator[sqlite3.Connection]:
    before, is_unlocked = file.identity, False
    if path := file.on_disk:  # where SQLite also finds the rows that are still in a -wal file
        path = path.resolve()
        with file.open() as stream:
            # In write-ahead mode, locks need files beside it. With no -wal, nobody has it open.
            is_unlocked = stream.read(20)[18:] == b"\2\2" and not os.path.exists(f"{path}-wal")
        database = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={is_unlocked:d}", uri=True)
    else:
        content = bytearray(file.place.read_bytes())
        content[18:20] = b"\1\1"  # a copy in memory cannot be in write-ahead mode
        database = sqlite3.connect(":memory:")
        database.deserialize(content)
    with contextlib.closing(database):
        database.execute("PRAGMA query_only = ON")
        database.set_authorizer(_authorize)
        yield database
    if is_unlocked and file.identity != before:
        raise DataError(f"{file.title} changed while it was read. Read it again.")


def _authorize(action: int, name: str | None, value: str | None, *_: str | None) -> int:
    """Refuse what read-only mode lets through: opening other files, and changing settings."""
    sets = action == sqlite3.SQLITE_PRAGMA and value is not None
    return sqlite3.SQLITE_DENY if sets or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def _check_quoted_names(database: sqlite3.Connection, query: str, file: TableFile) -> None:
    """SQLite takes an unknown "name" for text, but never an unknown `name`."""
    strict = _QUOTED.sub(
        lambda found: found[0] if found[1] is None else _as_name(found[1].replace('""', '"')), query
    )
    if strict != query:
        try:
            database.execute(f"EXPLAIN {strict}")
        except sqlite3.OperationalError as error:
            raise DataError(
                f"{file.title} cannot be read: {error}. Double quotes name a column: correct the "
                "name, or put text in single quotes."
            ) from None


def _as_name(text: str) -> str:
    return "`{}`".format(text.replace("`", "``"))


def _only_table(database: sqlite3.Connection, file: TableFile) -> str:
    tables = [name for (name,) in database.execute(_TABLES)]
    if not tables:
        raise DataError(f"{file.title} has no table.")
    query = f"SELECT * FROM {_as_name(tables[0])}"
    if len(tables) > 1:
        raise DataError(
            f"{file.title} has several tables: {show_some(tables, 12)}. Say what to read, such as "
            f"{option('query', query)}."
        )
    return query
