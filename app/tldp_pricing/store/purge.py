"""Removal of the bytes of deleted values from a SQLite store's files.

`VACUUM` would block every write while it rewrites the file. Instead, the unallocated space of the few affected pages
is overwritten with zeros. SQLite assigns no meaning to those bytes, so neither a reader nor a crash can observe it.
"""

import logging
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import sqlalchemy as sa

from tldp_pricing.errors import UnavailableError
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store
from tldp_pricing.store.page_scan import PAGE_HEADER, find_stale_pages, find_unallocated_range
from tldp_pricing.store.writer import Writer, vacuum_file

_MAX_SCANS = 3
_PAGES_PER_STEP = 64
_MAX_PAGE_COUNT = 2**25
"""An overflow page starts with a page number, whose first byte can equal a b-tree page type from this number on."""

_descriptors: dict[tuple[int, int], int] = {}
"""By device and inode. They stay open, because closing one would release SQLite's POSIX locks on the file."""

logger = logging.getLogger(__name__)


def purge_values(store: Store, writer: Writer, values: Collection[str]) -> None:
    """Remove the deleted `values` from the database file and the write-ahead log. Does nothing on PostgreSQL.

    Idempotent. Raises `UnavailableError` if a copy may remain.
    """
    if store.is_postgresql:
        return
    with store.begin_read() as connection:
        page_size = _read_pragma(connection, "page_size")
    try:
        for _ in range(_MAX_SCANS):
            writer.truncate_wal()
            if not (page_offsets := find_stale_pages(store.path, page_size, values)):
                return
            for chunk in split_into_chunks(page_offsets, _PAGES_PER_STEP):
                writer.truncate_wal(partial(_clear_pages, path=store.path, page_offsets=chunk))
    except (CalledProcessError, OSError):
        logger.exception("the removal of an erased customer_id from the store's file failed")
    raise UnavailableError("the erasure could not be verified. Retry the same request shortly.")


def _clear_pages(connection: sa.Connection, *, path: Path, page_offsets: Collection[int]) -> bool:
    """Zero the unallocated space of the pages at `page_offsets`. Return False if the write-ahead log is not empty."""
    page_size = _read_pragma(connection, "page_size")
    # With auto_vacuum, the file has pointer map pages, which cannot be distinguished from b-tree pages either.
    if (
        os.name != "posix"
        or _read_pragma(connection, "auto_vacuum")
        or _read_pragma(connection, "page_count") >= _MAX_PAGE_COUNT
    ):
        logger.warning("running VACUUM to remove a stale copy of an erased customer_id; writes wait until it ends")
        vacuum_file(connection)
        return True
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    # With the write lock and an empty log, the file has the current pages, and no checkpoint can change them.
    if Path(f"{path}-wal").stat().st_size:
        return False
    descriptor = _open_descriptor(path)
    for page_offset in page_offsets:
        page_header = os.pread(descriptor, PAGE_HEADER.size, page_offset)
        offsets = find_unallocated_range(page_header) if len(page_header) == PAGE_HEADER.size else range(0)
        if offsets and offsets.stop <= page_size:
            os.pwrite(descriptor, bytes(len(offsets)), page_offset + offsets.start)
    os.fsync(descriptor)
    # A cached page would restore the bytes at its next write. A commit invalidates the caches of other connections.
    connection.exec_driver_sql(f"PRAGMA user_version = {_read_pragma(connection, 'user_version')}").close()
    connection.commit()
    connection.exec_driver_sql("PRAGMA shrink_memory").close()
    return True


def _read_pragma(connection: sa.Connection, name: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _open_descriptor(path: Path) -> int:
    status = path.stat()
    if (key := (status.st_dev, status.st_ino)) not in _descriptors:
        _descriptors[key] = os.open(path, os.O_RDWR)
    return _descriptors[key]
