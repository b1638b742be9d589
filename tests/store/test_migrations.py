"""Schema migrations, on SQLite and PostgreSQL stores with the contents of release 0.1.0."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.releases.stores import load_release_store, read_tables
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import markets, snapshots
from tldp_pricing.store.migration import SCHEMA_REVISION, begin_migration, check_foreign_keys, read_revision
from tldp_pricing.store.tables import metadata
from tldp_pricing.training.sources import SourceMetadata

PROJECT_ROOT = Path(__file__).parents[2]
JSON_COLUMNS = {"ledger", "about", "state_json", "metadata_json"}
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

KILL_DURING_MIGRATION_SCRIPT = """
import os, signal, sys
import sqlalchemy as sa
from tldp_pricing.store.database import Store

def kill_process(connection, cursor, statement, *_):
    if statement.lstrip().startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

store = Store(sys.argv[1])
sa.event.listen(store.engine, "after_cursor_execute", kill_process)
store.migrate_schema()
"""


@pytest.fixture
def old_store(empty_store):
    load_release_store(empty_store.engine, "0.1.0")
    return empty_store


@pytest.fixture
def checkout_directory(tmp_path):
    """A copy of the Alembic config and scripts, so that generated revisions stay out of the repository."""
    shutil.copy(PROJECT_ROOT / "alembic.ini", tmp_path)
    shutil.copytree(PROJECT_ROOT / "migrations", tmp_path / "migrations")
    return tmp_path


def dump_store(store):
    with store.begin_read() as connection:
        return read_revision(connection), read_tables(connection)


def execute_statement(store, statement, **parameters):
    with begin_migration(store.engine) as connection:
        connection.execute(sa.text(statement), parameters)


def strip_keys(value):
    """Replace each dict in `value` with the list of its values, and each scalar with its exact `repr`."""
    if isinstance(value, dict):
        return [strip_keys(json.loads(item) if key in JSON_COLUMNS else item) for key, item in value.items()]
    return [strip_keys(item) for item in value] if isinstance(value, list) else repr(value)


def assert_contains(actual, expected):
    """Assert that the JSON value `actual` equals `expected`, apart from additional keys at any depth."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_contains(actual[key], item)
    elif isinstance(expected, list):
        for actual_item, item in zip(actual, expected, strict=True):
            assert_contains(actual_item, item)
    else:
        assert actual == expected


def assert_schema_matches_tables(store):
    with store.begin_read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert read_revision(connection) == SCHEMA_REVISION
        # Alembic compares neither column order, primary keys nor the predicates of partial indexes.
        inspector = sa.inspect(connection)
        for table in metadata.sorted_tables:
            assert [column["name"] for column in inspector.get_columns(table.name)] == table.columns.keys()
            assert inspector.get_pk_constraint(table.name)["constrained_columns"] == table.primary_key.columns.keys()
        (index,) = [index for index in inspector.get_indexes("quotes") if index["name"] == "quotes_held"]
        predicate = str(index["dialect_options"][f"{connection.dialect.name}_where"])
        assert "request_key IS NOT NULL" in predicate.replace('"', "")


def run_alembic(directory, *arguments):
    command = [sys.executable, "-m", "alembic", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)


def test_new_store_schema_matches_tables(store):
    assert_schema_matches_tables(store)


def test_migrated_store_schema_matches_tables(old_store):
    old_store.migrate_schema()
    assert_schema_matches_tables(old_store)


def test_migration_preserves_every_value(old_store):
    _, old_tables = dump_store(old_store)
    old_store.migrate_schema()
    _, new_tables = dump_store(old_store)
    old_tables["experiment_units"] = old_tables.pop("members")
    assert {row.pop("item_id") for row in new_tables["last_prices"]} == {""}  # An added primary key column.
    sales = [row for row in old_tables["quotes"] if row["state"] == "settled" and row["revenue"]]
    assert sorted(row["revenue"] for row in new_tables.pop("ledger_entries")) == sorted(row["revenue"] for row in sales)
    assert all(not new_tables[table_name] for table_name in new_tables.keys() - old_tables.keys())
    for table_name, old_rows in old_tables.items():
        assert old_rows, table_name
        # Added columns follow the existing ones, and are null in existing rows.
        expected_rows = [row + ["None"] * (len(new_tables[table_name][0]) - len(row)) for row in strip_keys(old_rows)]
        assert strip_keys(new_tables[table_name]) == expected_rows, table_name


def test_migration_splits_large_source_rows_into_chunks(old_store):
    data = bytes(range(251)) * 3000
    execute_statement(old_store, "INSERT INTO histories VALUES ('large', :data)", data=data)
    old_store.migrate_schema()
    assert len(dump_store(old_store)[1]["blob_chunks"]) == 3
    with old_store.begin_read() as connection:
        assert snapshots.read_history(connection, "large") == data


def test_migrated_json_keys_match_field_names(old_store):
    old_store.migrate_schema()
    _, tables = dump_store(old_store)
    for document in (row["state_json"] for row in tables["markets"]):
        assert_contains(json.loads(MarketState.from_json(document).to_json()), json.loads(document))
    for document in (row["metadata_json"] for row in tables["sources"]):
        assert_contains(SourceMetadata.model_validate_json(document).model_dump(), json.loads(document))


def test_migration_preserves_large_integers_floats_and_unicode(old_store):
    _, tables = dump_store(old_store)
    state, source = json.loads(tables["markets"][0]["ledger"]), json.loads(tables["sources"][0]["about"])
    cube_sum, late_fraction, source_name = -(10**90) - 1, 0.1 + 0.2, "é😀 \"'\\ %s :frontier"
    state["trial"]["priced"]["cubes"], state["pipe"]["late_share"] = cube_sum, late_fraction
    source |= {"name": source_name, "skips": [{"reason": "no price", "rows": 2, "first_lines": [3, 9]}]}
    execute_statement(old_store, "UPDATE markets SET ledger = :document WHERE id = 1", document=json.dumps(state))
    execute_statement(old_store, "UPDATE sources SET about = :document", document=json.dumps(source))
    old_store.migrate_schema()
    _, tables = dump_store(old_store)
    new_state = MarketState.from_json(tables["markets"][0]["state_json"])
    assert new_state.experiment.treatment.profit_cube_sum == cube_sum
    assert new_state.feedback_monitor.late_fraction == late_fraction
    new_source = SourceMetadata.model_validate_json(tables["sources"][0]["metadata_json"]).model_dump()
    assert (new_source["name"], new_source["skips"]) == (source_name, source["skips"])


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("UPDATE markets SET ledger = replace(ledger, 'frontier', 'extra')", "markets.*'shop'.*unknown key 'extra'"),
        ("UPDATE markets SET ledger = replace(ledger, 'alarm_at', 'extra')", "'silent'.*unknown key 'pipe.gaps.extra'"),
        ("UPDATE sources SET about = replace(about, 'learned', 'extra')", "sources.*unknown key 'origin.extra'"),
        ("UPDATE markets SET ledger = substr(ledger, 1, 50)", "invalid JSON document in table markets"),
    ],
)
def test_invalid_document_aborts_migration_without_changes(old_store, statement, expected_message):
    execute_statement(old_store, statement)
    expected_dump = dump_store(old_store)
    with pytest.raises(TldpError, match=expected_message):
        old_store.migrate_schema()
    assert dump_store(old_store) == expected_dump


@pytest.mark.parametrize(
    "last_statement",
    ["UPDATE sources", "DROP TABLE last_prices", f"UPDATE alembic_version SET version_num='{SCHEMA_REVISION}'"],
)
def test_sigkill_during_migration_leaves_store_unchanged(old_store, last_statement):
    expected_dump = dump_store(old_store)
    command = [sys.executable, "-c", KILL_DURING_MIGRATION_SCRIPT, old_store.url, last_statement]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    assert dump_store(old_store) == expected_dump
    old_store.migrate_schema()
    assert_schema_matches_tables(old_store)


def test_concurrent_migrations_all_succeed(old_store):
    with ThreadPoolExecutor(3) as executor:
        for future in [executor.submit(old_store.migrate_schema) for _ in range(3)]:
            future.result()
    assert_schema_matches_tables(old_store)


def test_snapshots_of_release_0_1_0_are_ignored(old_store):
    old_store.migrate_schema()
    with old_store.begin_read() as connection:
        market_rows = markets.read_all_markets(connection)
        assert [snapshots.read_snapshot(connection, row.id) for row in market_rows] == [None, None]


@sqlite_only
def test_batch_alter_table_recreates_referenced_table(old_store):
    expected_dump = dump_store(old_store)
    with begin_migration(old_store.engine) as connection:
        with Operations(MigrationContext.configure(connection)).batch_alter_table(
            "markets", recreate="always"
        ) as batch:
            batch.alter_column("version", nullable=True)
        check_foreign_keys(connection)
    assert dump_store(old_store) == expected_dump


@sqlite_only
def test_foreign_key_violation_aborts_migration_without_changes(old_store):
    execute_statement(old_store, "DELETE FROM histories")
    expected_dump = dump_store(old_store)
    with pytest.raises(TldpError, match="table sources references a missing row of table histories"):
        old_store.migrate_schema()
    assert dump_store(old_store) == expected_dump


@pytest.mark.parametrize("should_fail", [False, True])
def test_foreign_keys_are_enforced_after_migration(old_store, should_fail):
    if should_fail:
        with pytest.raises(sa.exc.DBAPIError):
            execute_statement(old_store, "DELETE FROM missing_table")
    else:
        old_store.migrate_schema()
    with old_store.engine.connect() as connection, pytest.raises(sa.exc.IntegrityError):
        connection.exec_driver_sql("DELETE FROM markets")


def test_alembic_command_upgrades_and_checks_selected_database(old_store):
    for arguments in (("upgrade", "head"), ("check",)):
        result = run_alembic(PROJECT_ROOT, "-x", f"database={old_store.url}", *arguments)
        assert result.returncode == 0, result.stderr
    assert_schema_matches_tables(old_store)


def test_alembic_generates_sequential_revisions_and_detects_schema_drift(checkout_directory):
    def create_revision(offset, *flags):
        result = run_alembic(checkout_directory, "revision", "-m", "Change schema", *flags)
        assert result.returncode == 0, result.stderr
        return checkout_directory / "migrations" / "versions" / f"{int(SCHEMA_REVISION) + offset:04d}_change_schema.py"

    manual_path = create_revision(1)
    assert f'down_revision = "{SCHEMA_REVISION}"' in manual_path.read_text()
    add_column = 'op.add_column("markets", sa.Column("extra", sa.Text()))'
    manual_path.write_text(manual_path.read_text().replace("pass", add_column))
    result = run_alembic(checkout_directory, "check")
    assert result.returncode != 0
    assert "remove_column" in result.stdout + result.stderr

    assert 'drop_column("extra")' in create_revision(2, "--autogenerate").read_text()
    assert run_alembic(checkout_directory, "check").returncode == 0
