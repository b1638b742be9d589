"""A condition that compares a column with a list of keys, which are sent as one parameter.

SQLAlchemy's expanding parameter is rendered again at every execution, which costs more than an indexed lookup.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler


class _KeyList(sa.types.UserDefinedType[Collection[object]]):
    """An array on PostgreSQL, and a JSON array on SQLite."""

    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], object]:
        return list if dialect.name == "postgresql" else lambda keys: to_json(list(keys)).decode()


class _InKeyList(sa.FunctionElement[bool]):
    inherit_cache = True


@compiles(_InKeyList)
def _compile_condition(element: _InKeyList, compiler: SQLCompiler, **options: Any) -> str:
    column, keys = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "postgresql":
        return f"{column} = ANY({keys})"
    return f"{column} IN (SELECT value FROM json_each({keys}))"


def match_keys(column: sa.ColumnElement[Any], parameter_name: str = "keys") -> sa.ColumnElement[bool]:
    """Return the condition that `column` equals one of the strings or integers in the parameter `parameter_name`."""
    return _InKeyList(column, sa.bindparam(parameter_name, type_=_KeyList()))


def select_by_keys(
    connection: sa.Connection, query: sa.Executable, keys: Collection[object], **parameters: object
) -> Sequence[Any]:
    """Return the rows of `query`, which uses `match_keys`, for `keys` and its other `parameters`."""
    return connection.execute(query, {"keys": keys, **parameters}).all() if keys else ()
