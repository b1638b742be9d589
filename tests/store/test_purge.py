"""Removal of stale copies from the unallocated space of SQLite pages."""

import sqlite3
from contextlib import closing
from random import Random

import pytest

from tldp_pricing.errors import UnavailableError
from tldp_pricing.store import purge
from tldp_pricing.store.page_scan import find_stale_pages

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
PAGE_SIZE = 4096


def execute_statement(writer, statement, parameters=()):
    writer.run_transaction(lambda transaction: transaction.connection.exec_driver_sql(statement, parameters).close())


def read_rows(store, query):
    with store.begin_read() as connection:
        return connection.exec_driver_sql(query).all()


@pytest.fixture
def deleted_ids(store, writer):
    """Ids that were deleted from the table `notes`. Page splits have left stale copies of some."""
    rng = Random(0)
    rows = [(f"id-{rng.getrandbits(64):016x}", "x" * rng.choice([0, 20, 200, 6000])) for _ in range(3000)]
    execute_statement(writer, "CREATE TABLE notes (id TEXT PRIMARY KEY, body TEXT) WITHOUT ROWID")
    execute_statement(writer, "INSERT INTO notes VALUES (?, ?)", rows)
    execute_statement(writer, "DELETE FROM notes WHERE id = ?", [row[:1] for row in rows[:300]])
    writer.truncate_wal()
    deleted_ids = [row[0] for row in rows[:300]]
    assert find_stale_pages(store.path, PAGE_SIZE, deleted_ids)
    return deleted_ids


@pytest.mark.parametrize("uses_vacuum", [False, True])
def test_purge_removes_stale_copies_and_preserves_every_row(
    store, writer, deleted_ids, monkeypatch, caplog, uses_vacuum
):
    if uses_vacuum:
        monkeypatch.setattr(purge, "_MAX_PAGE_COUNT", 1)
    expected_rows = read_rows(store, "SELECT * FROM notes")
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other_connection:
        other_connection.execute("SELECT * FROM notes").fetchall()
        purge.purge_values(store, writer, [*deleted_ids, expected_rows[0].id])
        assert read_rows(store, "SELECT * FROM notes") == expected_rows
        assert read_rows(store, "PRAGMA integrity_check") == [("ok",)]
        assert ("VACUUM" in caplog.text) == uses_vacuum
        # Neither connection may write a cached page with its stale bytes again.
        other_connection.execute("UPDATE notes SET body = upper(body)")
    writer.truncate_wal()
    assert not find_stale_pages(store.path, PAGE_SIZE, deleted_ids)


def test_writer_does_not_restore_stale_copies_from_its_cache(store, writer, deleted_ids):
    purge.purge_values(store, writer, deleted_ids)
    execute_statement(writer, "UPDATE notes SET body = upper(body)")
    store.close()
    writer.close()
    content = b"".join(path.read_bytes() for path in store.path.parent.glob("tldp.db*"))
    assert [each for each in deleted_ids if each.encode() in content] == []


def test_pages_are_not_overwritten_while_the_log_has_newer_versions(store, writer, deleted_ids):
    page_offsets = find_stale_pages(store.path, PAGE_SIZE, deleted_ids)
    execute_statement(writer, "INSERT INTO notes VALUES ('new', '')")
    assert not writer.run_maintenance(lambda each: purge._clear_pages(each, path=store.path, page_offsets=page_offsets))
    assert find_stale_pages(store.path, PAGE_SIZE, deleted_ids) == page_offsets


def test_remaining_copy_is_an_error(store, writer, deleted_ids, monkeypatch):
    monkeypatch.setattr(purge, "_clear_pages", lambda *_, **__: True)
    with pytest.raises(UnavailableError, match="could not be verified"):
        purge.purge_values(store, writer, deleted_ids)
