"""Stored names change only together with the format version.

Renaming a key in stored JSON or in an .npz archive can silently reset its value in an existing store. If a test here
fails, add a migration (or, for a snapshot, increment the snapshot format) and record the new version's expected file.
"""

import io
import json
import re
import sqlite3
import zipfile
from contextlib import closing

import pytest

from tests.public_interface.pins import assert_unchanged, describe_json_keys
from tests.public_interface.scenario import POLICIES


@pytest.fixture
def connection(server):
    with closing(sqlite3.connect(server.directory / "tldp.db")) as connection:
        connection.row_factory = sqlite3.Row
        yield connection


def list_array_names(archive_bytes):
    """Return the keys of an .npz archive, with each number replaced by N because counts depend on the data."""
    with zipfile.ZipFile(io.BytesIO(archive_bytes)) as archive:
        return [re.sub(r"\d+", "N", name.removesuffix(".npy")) for name in archive.namelist()]


def read_row(connection, row):
    """Return `row` as a dict, with `data` read from its blob if it has one."""
    values = dict(row)
    if blob_id := values.get("blob_id"):
        chunks = connection.execute("SELECT data FROM blob_chunks WHERE blob_id = ? ORDER BY chunk_index", [blob_id])
        values["data"] = b"".join(chunk for (chunk,) in chunks)
    return values


def describe_cell(label, value):
    if isinstance(value, bytes):
        yield from (f"{label}: array {name}" for name in list_array_names(value))
    elif isinstance(value, str) and value.startswith("{"):
        document = json.loads(value)
        if detectors := document.get("detectors"):
            # Segment names are data: they depend on the covariates and on the time of day.
            detectors["segments"] = list(detectors["segments"].values())
        yield from describe_json_keys(document, label)
    elif isinstance(value, str) and value.startswith("["):
        # The request options are positional. The scenario gives each a distinct value, which identifies its index.
        yield f"{label}: {value}"


def test_columns_and_stored_keys_match_schema_revision(connection):
    lines = set()
    for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        cursor = connection.execute(f"SELECT * FROM {table}")
        columns = [column for column, *_ in cursor.description]
        lines.update(f"{table}: {column}" for column in columns)
        # Snapshots have their own version, and the per-policy markets hold another test's quotes.
        # Report totals are written by a background task, and their values are data.
        for stored_row in () if table in ("snapshots", "report_totals", "blob_chunks") else cursor:
            row = read_row(connection, stored_row)
            if table != "quotes" or row["id"] == "original":
                lines.update(line for column in columns for line in describe_cell(f"{table}.{column}", row[column]))
    (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    assert_unchanged(f"store_{revision}.txt", sorted(lines))


def test_snapshot_keys_match_snapshot_format(connection):
    query = "SELECT name, format, data, blob_id FROM snapshots JOIN markets ON markets.id = market_id"
    rows = [read_row(connection, row) for row in connection.execute(query) if row["name"] in POLICIES]
    (snapshot_format,) = {row["format"] for row in rows}
    lines = sorted(f"{row['name']}: {name}" for row in rows for name in list_array_names(row["data"]))
    assert_unchanged(f"snapshot_{snapshot_format}.txt", lines)
