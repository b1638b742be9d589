"""Creation of a SQLite store's file, and the checks that precede a connection to an existing one."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from tldp_pricing.errors import TldpError
from tldp_pricing.files import write_atomically


def create_if_missing(path: Path) -> None:
    """Create an owner-only database without tables at `path`, unless the file exists.

    Creation is atomic, so neither a crash nor a concurrent process can observe a zero-byte file. Raises `TldpError`
    if only the write-ahead log exists, because SQLite would apply it to the new database.
    """
    wal_path = Path(f"{path}-wal")
    has_wal = wal_path.exists()  # Read first: a concurrent process creates the database before its log.
    if path.exists():
        return
    if has_wal:
        raise TldpError(
            f"{path} is missing, but its write-ahead log {wal_path} exists. Put the database file back, or delete the "
            "log to start with an empty store."
        )
    with (
        suppress(FileExistsError),
        write_atomically(path) as temporary_path,
        closing(sqlite3.connect(temporary_path)) as connection,
    ):
        connection.execute("PRAGMA journal_mode = WAL")


def check_not_truncated(path: Path) -> None:
    """Raise `TldpError` if `path` has zero bytes. SQLite would treat it as a new database, and delete its log."""
    if not path.stat().st_size:
        raise TldpError(
            f"{path} has 0 bytes, which indicates a failed copy or restore. Restore the store from a backup, or delete "
            "the file to start with an empty store."
        )


def connect_read_only(path: Path, timeout_seconds: float) -> sqlite3.Connection:
    """Return an autocommit connection that neither modifies the database at `path` nor leaves files next to it."""
    # On close, mode=rw would checkpoint an existing log, and mode=ro cannot delete the empty log that it creates.
    has_journal = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal"))
    uri = f"{path.as_uri()}?mode={'ro' if has_journal else 'rw'}"
    connection = sqlite3.connect(uri, timeout=timeout_seconds, isolation_level=None, uri=True)
    connection.execute("PRAGMA query_only = ON")
    return connection
