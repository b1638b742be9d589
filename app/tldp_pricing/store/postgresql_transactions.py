"""The statements that begin a transaction on PostgreSQL."""

from typing import TYPE_CHECKING, cast

import sqlalchemy as sa

from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from tldp_pricing.store.postgresql_connection import StoreConnection

SERVER_TIME_SQL = "extract(epoch FROM clock_timestamp())::float8"

_IDLE_TRANSACTION_TIMEOUT_SECONDS = STORE_TIMEOUT_SECONDS - 2
"""Shorter than the lock timeout, so a stalled replica loses its locks before other replicas time out on them."""


def _build_begin_sql(mode: str, **settings: str) -> str:
    """Return statements that begin a transaction in `mode`, and select the server's time and process id.

    `settings` are SQL expressions. They are transaction-local, so they override the database's defaults without
    affecting other clients of a pooler.
    """
    settings["extra_float_digits"] = "'1'"  # A lower value rounds the floats in results.
    assignments = ", ".join(f"set_config('{name}', {value}, true)" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL {mode}; SELECT {SERVER_TIME_SQL}, pg_backend_pid(), {assignments}"


_DURABLE_COMMIT = "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')"
BEGIN_READ_SQL = _build_begin_sql("REPEATABLE READ READ ONLY", lock_timeout=f"'{STORE_TIMEOUT_SECONDS}s'")
# A writer must see the commits that preceded its lock, so its isolation level is not the database's default.
BEGIN_WRITE_SQL = _build_begin_sql(
    "READ COMMITTED",
    lock_timeout=f"'{STORE_TIMEOUT_SECONDS}s'",
    idle_in_transaction_session_timeout=f"'{_IDLE_TRANSACTION_TIMEOUT_SECONDS}s'",
    synchronous_commit=_DURABLE_COMMIT,
)
BEGIN_MIGRATION_SQL = _build_begin_sql(
    "READ COMMITTED",
    statement_timeout="'0'",
    idle_in_transaction_session_timeout="'0'",
    synchronous_commit=_DURABLE_COMMIT,
)


def begin_transaction(connection: sa.Connection, begin_sql: str) -> float:
    """Execute `begin_sql` in one round trip, and return the server's Unix time.

    Reconnects first if the server has closed the idle connection, or if another host has become the primary.
    """
    while (driver_connection := _get_driver_connection(connection)).is_superseded:
        connection.invalidate()
    try:
        return _execute_begin(connection, begin_sql)
    except sa.exc.DBAPIError as error:
        if not error.connection_invalidated or driver_connection.has_timed_out:
            raise
    connection.rollback()
    return _execute_begin(connection, begin_sql)


def _execute_begin(connection: sa.Connection, begin_sql: str) -> float:
    driver_connection = _get_driver_connection(connection)
    driver_connection.backend_pid = None
    server_time, driver_connection.backend_pid, *_ = connection.exec_driver_sql(begin_sql).one()
    return float(server_time)


def _get_driver_connection(connection: sa.Connection) -> "StoreConnection":
    return cast("StoreConnection", connection.connection.driver_connection)
