"""Read-only connections to the database of a query source. No error message contains any part of the URL."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from tldp_pricing.database_url import parse_database_url
from tldp_pricing.errors import TldpError

CONNECT_TIMEOUT_SECONDS = 10
_SQLITE_READ_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_SQLITE_PROGRESS_INSTRUCTIONS = 100_000
_CONNECTION_FAILURE_CAUSES = {
    "password": "authentication failed",
    "does not exist": "the database or the role does not exist",
    "refused": "the connection was refused",
    "timeout": "the connection timed out",
    "resolve": "the host name cannot be resolved",
    "unable to open": "the file does not exist or is unreadable",
}
"""The reported cause for each substring of a driver's message, which itself names the host, user and database."""


@contextmanager
def connect_read_only(variable_name: str, timeout_seconds: float) -> Iterator[sa.Connection]:
    """Connect to the URL in the environment variable `variable_name`, so that the database rejects every write.

    The database cancels a statement after `timeout_seconds`. Raises TldpError if the connection fails.
    """
    url = _read_url(variable_name)
    try:
        connect = _connect_sqlite if url.get_backend_name() == "sqlite" else _connect_postgresql
        connection = connect(url, timeout_seconds)
    except (sa.exc.SQLAlchemyError, OSError, ValueError, TypeError) as error:
        causes = (cause for text, cause in _CONNECTION_FAILURE_CAUSES.items() if text in str(error))
        cause = next(causes, "check the URL, and that the server is running")
        raise TldpError(f"cannot connect to the database in {variable_name}: {cause}") from None
    with connection:
        yield connection


def _read_url(variable_name: str) -> sa.URL:
    if not (text := os.environ.get(variable_name, "").strip()):
        raise TldpError(f"the environment variable {variable_name} is not set; set it to the database URL")
    try:
        url = parse_database_url(text)
    except ValueError:
        raise TldpError(
            f"{variable_name} is not a database URL; write postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///PATH"
        ) from None
    if url.get_backend_name() not in ("postgresql", "sqlite"):
        raise TldpError(
            f"{variable_name} must be a postgresql:// or sqlite:// URL, because read-only access is enforced only "
            "for those databases; export the rows of another database as Parquet"
        )
    return url


def _connect_postgresql(url: sa.URL, timeout_seconds: float) -> sa.Connection:
    query = {"connect_timeout": str(CONNECT_TIMEOUT_SECONDS), **url.query, "client_encoding": "UTF8"}
    engine = sa.create_engine(url.set(query=query), poolclass=sa.NullPool)
    connection = engine.connect().execution_options(postgresql_readonly=True)
    settings = {"statement_timeout": str(round(timeout_seconds * 1000)), "extra_float_digits": "1"}
    # After this first query, PostgreSQL refuses to make the transaction writable.
    connection.execute(sa.select(*(sa.func.set_config(name, value, True) for name, value in settings.items())))
    # A server-side cursor accepts exactly one SELECT, so a query cannot commit and start another transaction.
    return connection.execution_options(stream_results=True)


def _connect_sqlite(url: sa.URL, timeout_seconds: float) -> sa.Connection:
    path = Path((url.database or "").removeprefix("file:")).absolute()
    deadline = time.monotonic() + timeout_seconds

    def create_connection() -> sqlite3.Connection:
        return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=CONNECT_TIMEOUT_SECONDS)

    connection = sa.create_engine("sqlite://", creator=create_connection, poolclass=sa.NullPool).connect()
    driver_connection = connection.connection.driver_connection
    assert driver_connection is not None
    # mode=ro protects only this file. ATTACH and VACUUM INTO could still write to others.
    driver_connection.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in _SQLITE_READ_ACTIONS else sqlite3.SQLITE_DENY
    )
    driver_connection.set_progress_handler(lambda: time.monotonic() > deadline, _SQLITE_PROGRESS_INSTRUCTIONS)
    return connection
