"""Online backup of a SQLite store."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from tldp_pricing.errors import TldpError
from tldp_pricing.files import write_atomically
from tldp_pricing.store.database import Store
from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS
from tldp_pricing.store.sqlite_file import connect_read_only

# Python runs signal handlers only between these steps.
_PAGES_PER_STEP = 4096
_INSTRUCTIONS_PER_STEP = 100_000


def create_backup(store: Store, target_path: Path) -> int:
    """Write a consistent copy of the read-only `store` to the new file `target_path`, and return its quote count.

    The copy is verified and synced before it is renamed to `target_path`. The store is neither migrated nor modified.
    Raises `TldpError` if the store is PostgreSQL, missing or corrupt, or if `target_path` already exists.
    """
    if store.is_postgresql:
        raise TldpError(
            "tldp backup is for SQLite. Copy a live PostgreSQL store with `pg_dump --format=custom --file=FILE URL`, "
            "and restore it into an empty database with `pg_restore --no-owner --dbname=URL FILE`."
        )
    store.read_revision()
    _check_target_path(target_path)
    with write_atomically(target_path) as temporary_path:
        try:
            return _copy_database(store, temporary_path)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:
                raise store.build_corruption_error(str(error)) from None
            raise TldpError(f"cannot copy {store.path} to {target_path}: {error}. Nothing was written.") from None


def _check_target_path(target_path: Path) -> None:
    if not target_path.parent.is_dir():
        raise TldpError(f"the directory {target_path.parent} does not exist; create it first")
    # SQLite would apply a stale WAL or rollback journal to the copy.
    for path in (target_path, Path(f"{target_path}-wal"), Path(f"{target_path}-journal")):
        if os.path.lexists(path):
            raise TldpError(f"{path} exists, and a backup never overwrites a file; specify a new file name")


def _copy_database(store: Store, target_path: Path) -> int:
    with (
        closing(connect_read_only(store.path, STORE_TIMEOUT_SECONDS)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        # Without an open read transaction, the backup would restart at every concurrent commit.
        source.execute("BEGIN")
        source.execute("SELECT count(*) FROM sqlite_master").fetchall()
        target.execute("PRAGMA fullfsync = ON")
        source.backup(target, pages=_PAGES_PER_STEP, progress=lambda *_: None)
        source.rollback()
        target.execute("PRAGMA journal_mode = DELETE").fetchall()
        target.set_progress_handler(lambda: None, _INSTRUCTIONS_PER_STEP)
        ((integrity_result,),) = target.execute("PRAGMA integrity_check(1)").fetchall()
        if integrity_result != "ok":
            raise store.build_corruption_error(integrity_result.splitlines()[-1])
        return int(target.execute("SELECT count(*) FROM quotes").fetchone()[0])
