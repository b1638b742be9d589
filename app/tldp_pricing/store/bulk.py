"""Multi-row statements. Each statement releases the GIL, and reacquiring it is the dominant cost under load."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, compress
from operator import attrgetter
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic_core import to_json

T = TypeVar("T")

_SQLITE_ROWS_PER_STATEMENT = 64
"""Small enough that the statements for every row count fit in the driver's statement cache."""
_MAX_CACHED_STATEMENTS = 1024
_DEFAULT_CHUNK_SIZE = 2000
"""Below the bound-parameter limits of SQLite and PostgreSQL."""


class DeferredParameter(bytes):
    """The value of `$1` in a PostgreSQL statement without a result, which the driver may send with a later one."""


def upsert_rows(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[Any],
    update_columns: tuple[str, ...] = (),
    *,
    is_increment: bool = False,
) -> None:
    """Insert `rows`, which are dataclasses with one field per column of `table`.

    On a primary key conflict, update `update_columns`, or raise `IntegrityError` if it is empty. With
    `is_increment`, the new values are added to the stored ones. On PostgreSQL, a later statement or the commit may
    raise the error instead.
    """
    if not rows:
        return
    column_names, get_values = _describe_columns(table)
    if connection.dialect.name == "postgresql":
        statement = _build_statement(table, column_names, update_columns, None, is_increment)
        connection.exec_driver_sql(statement, (DeferredParameter(to_json(rows)),))
        return
    for chunk in split_into_chunks(rows, _SQLITE_ROWS_PER_STATEMENT):
        # The driver binds None several times slower than a value, so a column without any value is omitted.
        columns, null_column = list(zip(*map(get_values, chunk), strict=True)), (None,) * len(chunk)
        has_values = [column != null_column for column in columns]
        statement = _build_statement(
            table, tuple(compress(column_names, has_values)), update_columns, len(chunk), is_increment
        )
        connection.exec_driver_sql(
            statement, tuple(chain.from_iterable(zip(*compress(columns, has_values), strict=True)))
        )


def split_into_chunks(items: Collection[T], chunk_size: int = _DEFAULT_CHUNK_SIZE) -> Iterator[list[T]]:
    """Yield `items` in order, in lists of at most `chunk_size`."""
    item_list = list(items)
    return (item_list[start : start + chunk_size] for start in range(0, len(item_list), chunk_size))


@cache
def _describe_columns(table: sa.Table) -> tuple[tuple[str, ...], Callable[[Any], tuple[Any, ...]]]:
    """Return the column names of `table`, and a function that returns those attributes of a row."""
    column_names = tuple(table.columns.keys())
    return column_names, attrgetter(*column_names)


@lru_cache(maxsize=_MAX_CACHED_STATEMENTS)
def _build_statement(
    table: sa.Table,
    column_names: tuple[str, ...],
    update_columns: tuple[str, ...],
    row_count: int | None,
    is_increment: bool,
) -> str:
    """Return an INSERT for `row_count` rows on SQLite, or for one JSON array on PostgreSQL if it is None."""
    columns = ", ".join(column_names)
    if row_count is None:
        row_source = f"SELECT {columns} FROM json_populate_recordset(NULL::{table.name}, $1::json)"
    else:
        row_source = "VALUES " + ", ".join([f"({', '.join('?' * len(column_names))})"] * row_count)
    statement = f"INSERT INTO {table.name} ({columns}) {row_source}"
    if not update_columns:
        return statement
    primary_key = ", ".join(table.primary_key.columns.keys())
    assignments = ", ".join(
        f"{column} = excluded.{column}" + (f" + {table.name}.{column}" if is_increment else "")
        for column in update_columns
    )
    return f"{statement} ON CONFLICT ({primary_key}) DO UPDATE SET {assignments}"
