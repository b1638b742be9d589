"""The `Store`: transactions and time, with the differences between SQLite and PostgreSQL."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from tldp_pricing.clock import Clock, RealTimeClock
from tldp_pricing.database_url import format_database_url
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.store import migration, sqlite_file
from tldp_pricing.store.clock_guard import ClockGuard
from tldp_pricing.store.engine import create_engine
from tldp_pricing.store.postgresql_transactions import (
    BEGIN_READ_SQL,
    BEGIN_WRITE_SQL,
    SERVER_TIME_SQL,
    begin_transaction,
)

STORE_ERRORS = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)
"""Exceptions that indicate an unavailable store rather than an invalid statement."""

_MAX_STARTUP_CHECK_BYTES = 128 * 2**20
"""A larger SQLite file is not checked for corruption at startup, because the check reads every page."""
_MAX_LISTED_TABLES = 3
_SQLITE_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SQLITE_SPACE_ERRORS = ("SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_WRITE")
"""SQLite describes these only as an I/O error."""
_POSTGRESQL_CORRUPTION_STATES = ("XX001", "XX002")  # data_corrupted, index_corrupted


class CorruptStoreError(UnavailableError):
    """The database reported that its files are corrupt."""


class Transaction(NamedTuple):
    """An open write transaction, with its start time in Unix seconds."""

    connection: sa.Connection
    now: float
    """Domain time from the store's `Clock`, for quote timestamps, expiry, price holds and checkpoints."""
    real_time: float
    """Wall-clock time, for leases and replica heartbeats."""
    trusted_now: float
    """`now` without a recent forward step of the clock, for decisions about a quote's age that cannot be undone."""


class Store:
    """A SQLite or PostgreSQL database at `url`. `clock` supplies domain time, and defaults to real time.

    The constructor does not connect. It raises `TldpError` if `url` is invalid.
    """

    def __init__(self, url: str, clock: Clock | None = None, *, is_read_only: bool = False) -> None:
        self.url = url
        self.clock = clock or RealTimeClock()
        self._clock_guard = ClockGuard()
        self.engine = create_engine(url, is_read_only=is_read_only)
        self.is_postgresql = self.engine.dialect.name == "postgresql"
        self.display_url = format_database_url(self.engine.url)
        """The URL without its password and options, for messages."""
        self.corruption_message: str | None = None
        """Set once corruption is detected. Writes then fail, because a restore from a backup would discard them."""
        sa.event.listen(self.engine, "handle_error", self._detect_corruption)

    @property
    def path(self) -> Path:
        """The absolute path of a SQLite store's file."""
        return Path(self.engine.url.database or "").resolve()

    def close(self) -> None:
        """Close the pooled connections."""
        self.engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection]:
        """Yield a connection with snapshot isolation. Raises `UnavailableError` if the store fails."""
        try:
            with self.engine.connect() as connection:
                if self.is_postgresql:
                    begin_transaction(connection, BEGIN_READ_SQL)
                else:
                    connection.exec_driver_sql("BEGIN")
                yield connection
        except STORE_ERRORS as error:
            raise to_unavailable_error(error) from None

    def begin_write(self, connection: sa.Connection) -> Transaction:
        """Start a transaction with a durable commit on `connection`. One statement also reads the server's time."""
        if self.corruption_message:
            raise CorruptStoreError(self.corruption_message)
        if self.is_postgresql:
            real_time = begin_transaction(connection, BEGIN_WRITE_SQL)
        else:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            real_time = time.time()
        now = self.clock.get_time(connection, real_time)
        return Transaction(connection, now, real_time, self._remove_clock_step(now, real_time))

    def get_time(self, connection: sa.Connection) -> float:
        """Return the domain time in Unix seconds."""
        return self.clock.get_time(connection, self.get_real_time(connection))

    def get_trusted_time(self, connection: sa.Connection) -> float:
        """Return the domain time in Unix seconds, without a recent forward step of the clock."""
        real_time = self.get_real_time(connection)
        return self._remove_clock_step(self.clock.get_time(connection, real_time), real_time)

    def get_real_time(self, connection: sa.Connection) -> float:
        """Return the wall-clock time in Unix seconds: the server's on PostgreSQL, the system's on SQLite."""
        if self.is_postgresql:
            return float(connection.exec_driver_sql(f"SELECT {SERVER_TIME_SQL}").scalar_one())
        return time.time()

    def migrate_schema(self) -> None:
        """Create or upgrade the schema in one transaction. Concurrent callers wait for the first to finish.

        Raises `TldpError` if the store cannot be opened or migrated, is corrupt, or is another program's database.
        """
        with self._convert_open_errors():
            if not self.is_postgresql:
                sqlite_file.create_if_missing(self.path)
                # A writable connection would switch the file to WAL mode before it is known to be a store.
                with closing(Store(self.url, is_read_only=True)) as read_only_store:
                    read_only_store._check_sqlite_file()
            with migration.begin_migration(self.engine) as connection:
                self._reject_foreign_tables(connection)
                migration.upgrade_schema(connection)

    def read_revision(self) -> str:
        """Return the schema revision. Raises `TldpError` if the database is missing, unreadable or not a store."""
        self.check_exists()
        with self._convert_open_errors(), self.engine.connect() as connection:
            self._reject_foreign_tables(connection)
            if revision := migration.read_revision(connection):
                return revision
        raise TldpError(f"{self.display_url} is not a tldp store. Specify one with --database or TLDP_DATABASE_URL.")

    def check_exists(self) -> None:
        """Raise `TldpError` if a SQLite store's file is missing or has zero bytes."""
        if self.is_postgresql:
            return
        if not self.path.is_file():
            raise TldpError(
                f"there is no store at {self.display_url}. Specify one with --config, --database or TLDP_DATABASE_URL."
            )
        sqlite_file.check_not_truncated(self.path)

    def check_integrity(self) -> None:
        """Read every page of a SQLite store, and raise `CorruptStoreError` if one is invalid."""
        if not self.is_postgresql:
            with self.begin_read() as connection:
                check_result = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
            if check_result != "ok":
                raise self.build_corruption_error(check_result.splitlines()[-1])

    def build_corruption_error(self, cause: str) -> CorruptStoreError:
        """Return the error for corruption that the database describes as `cause`."""
        return CorruptStoreError(
            f"the store {self.display_url} is corrupt ({cause}). Stop the service and restore the store from a backup."
        )

    def _remove_clock_step(self, now: float, real_time: float) -> float:
        # A test clock is independent of `real_time`, so a step of the system clock does not affect it.
        return now - self._clock_guard.measure_step(real_time, time.monotonic()) if now == real_time else now

    def _check_sqlite_file(self) -> None:
        self.check_exists()
        with self.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            self._reject_foreign_tables(connection)
        if self.path.stat().st_size <= _MAX_STARTUP_CHECK_BYTES:
            self.check_integrity()

    def _reject_foreign_tables(self, connection: sa.Connection) -> None:
        if table_names := migration.find_foreign_tables(connection):
            listed_names = ", ".join(map(repr, table_names[:_MAX_LISTED_TABLES]))
            raise TldpError(
                f"{self.display_url} is not a tldp store: it contains tables of another program ({listed_names}). "
                "Specify another database with --database or TLDP_DATABASE_URL."
            )

    @contextmanager
    def _convert_open_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sqlite3.Error, OSError) as error:
            cause = _format_cause(error)
            raise TldpError(f"cannot open the store {self.display_url}: {cause}. Check --database.") from None

    def _detect_corruption(self, context: sa.engine.ExceptionContext) -> CorruptStoreError | None:
        """Return the exception that replaces a driver error about corruption, from any statement on the engine."""
        driver_error = context.original_exception
        is_corrupt = (
            getattr(driver_error, "sqlite_errorname", "").startswith(_SQLITE_CORRUPTION_ERRORS)
            or getattr(driver_error, "sqlstate", None) in _POSTGRESQL_CORRUPTION_STATES
        )
        if not is_corrupt:
            return None
        error = self.build_corruption_error(_format_cause(driver_error))
        self.corruption_message = str(error)
        return error


def to_unavailable_error(error: Exception) -> UnavailableError:
    """Convert a database `error` to an `UnavailableError` whose message contains no row data."""
    if isinstance(error, CorruptStoreError):
        return CorruptStoreError(str(error))
    return UnavailableError(f"the store is not available ({_format_cause(error)}). Retry the same request shortly.")


def _format_cause(error: BaseException) -> str:
    """Return the first line of the driver's message. Later lines, and SQLAlchemy's message, may contain row data."""
    driver_error = getattr(error, "orig", error)
    message = str(driver_error).partition("\n")[0]
    if getattr(driver_error, "sqlite_errorname", "") in _SQLITE_SPACE_ERRORS:
        return f"{message}, probably because the disk is full or a quota is exceeded"
    return message
