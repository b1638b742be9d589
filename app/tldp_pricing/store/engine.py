"""Database URL validation and connection settings for SQLite and PostgreSQL."""

import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tldp_pricing.database_url import parse_database_url
from tldp_pricing.errors import TldpError
from tldp_pricing.store.sqlite_file import connect_read_only

STORE_TIMEOUT_SECONDS = 5
"""Timeout for a connection, a lock or a queued write. When it elapses, the request fails with 503."""

_URL_HINT = (
    "the database must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME, "
    "with any @ in the user or password written as %40"
)
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": STORE_TIMEOUT_SECONDS,
    "tcp_user_timeout": 2 * STORE_TIMEOUT_SECONDS * 1000,  # milliseconds
    "keepalives_idle": STORE_TIMEOUT_SECONDS,
    "keepalives_interval": 1,
    "fallback_application_name": "tldp",
}
_READ_ONLY_STATE = "25006"
_UNTRANSLATABLE_CHARACTER_STATE = "22P05"
_MIN_SQLITE_VERSION = (3, 35)
"""The first version with RETURNING."""
_SQLITE_CONNECT_ARGUMENTS = {"timeout": STORE_TIMEOUT_SECONDS, "isolation_level": None, "cached_statements": 512}
_SQLITE_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, fsync alone does not flush the drive's cache.
    "foreign_keys = ON",
    "secure_delete = ON",
    "cache_size = -32000",  # KiB
    "journal_size_limit = 67108864",  # 64 MiB
)
_WAL_RETRY_INTERVAL_SECONDS = 0.01


def create_engine(database_url: str, *, is_read_only: bool = False) -> sa.Engine:
    """Return an engine for `database_url`, without connecting. With `is_read_only`, a SQLite file is never modified.

    Raises `TldpError` unless the URL names a SQLite file or a PostgreSQL database. The message omits the URL, which
    may contain a password.
    """
    try:
        url = parse_database_url(database_url)
    except ValueError:
        raise TldpError(_URL_HINT) from None
    if url.get_backend_name() == "postgresql":
        return _create_postgresql_engine(url, is_read_only=is_read_only)
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise TldpError(_URL_HINT)
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        raise TldpError(
            f"the store needs SQLite {'.'.join(map(str, _MIN_SQLITE_VERSION))} or newer, but this Python uses "
            f"{sqlite3.sqlite_version}. Install a Python with a newer SQLite, or use --database postgresql://..."
        )
    if is_read_only:
        path = Path(url.database or "").resolve()
        return sa.create_engine(
            url, creator=lambda: connect_read_only(path, STORE_TIMEOUT_SECONDS), hide_parameters=True
        )
    engine = sa.create_engine(
        url, connect_args=_SQLITE_CONNECT_ARGUMENTS, pool_timeout=STORE_TIMEOUT_SECONDS, hide_parameters=True
    )
    sa.event.listen(engine, "connect", _configure_sqlite_connection)
    return engine


def _create_postgresql_engine(url: sa.URL, *, is_read_only: bool) -> sa.Engine:
    from tldp_pricing.store.postgresql_connection import Connector  # Importing psycopg would slow a start on SQLite.

    _, url_parameters = url.get_dialect()().create_connect_args(url)
    parameters: dict[str, Any] = {**_POSTGRESQL_DEFAULTS, **url_parameters, "client_encoding": "UTF8"}
    if not is_read_only and any("," in parameters.get(key, "") for key in ("host", "hostaddr")):
        parameters.setdefault("target_session_attrs", "read-write")
    engine = sa.create_engine(
        url,
        creator=Connector(parameters, STORE_TIMEOUT_SECONDS).open_connection,
        pool_timeout=STORE_TIMEOUT_SECONDS,
        hide_parameters=True,
        use_native_hstore=False,
    )
    sa.event.listen(engine, "handle_error", _classify_postgresql_error)
    return engine


def _classify_postgresql_error(context: sa.engine.ExceptionContext) -> TldpError | None:
    """Discard the pool after a read-only error, and return the exception that replaces an encoding error."""
    sqlstate = getattr(context.original_exception, "sqlstate", None)
    if sqlstate == _READ_ONLY_STATE:
        # The session may stay read-only, and a new connection may reach the new primary.
        context.is_disconnect = True
    elif sqlstate == _UNTRANSLATABLE_CHARACTER_STATE:
        return TldpError("the database's encoding lacks a character of this text; convert the database to UTF8")
    return None


def _configure_sqlite_connection(connection: sqlite3.Connection, _: Any) -> None:
    _enable_wal(connection)
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _enable_wal(connection: sqlite3.Connection) -> None:
    """Retry on SQLITE_BUSY: this pragma ignores the busy timeout when processes open a new file concurrently."""
    deadline = time.monotonic() + STORE_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_WAL_RETRY_INTERVAL_SECONDS)
