"""Foreign, truncated, corrupt and outdated databases, as seen by `serve`, `export` and `backup`."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.releases.stores import load_release_store
from tldp_pricing.errors import TldpError
from tldp_pricing.reporting.export import export_quotes
from tldp_pricing.store.backup import create_backup
from tldp_pricing.store.database import CorruptStoreError, Store
from tldp_pricing.store.migration import SCHEMA_REVISION

RELEASE_STORE_PATH = Path(__file__).parents[1] / "releases" / "0.1.0" / "tldp.db"
postgresql_only = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def migrate_store(path):
    with closing(Store(f"sqlite:///{path}")) as store:
        store.migrate_schema()


def export_store(path):
    with closing(sqlite3.connect(f"{RELEASE_STORE_PATH.as_uri()}?immutable=1", uri=True)) as connection:
        market_name = connection.execute("SELECT name FROM markets ORDER BY id").fetchone()[0]
    return export_quotes(f"sqlite:///{path}", market_name, path.with_name("out.csv")).quotes


def back_up_store(path):
    with closing(Store(f"sqlite:///{path}", is_read_only=True)) as store:
        return create_backup(store, path.with_name("out.db"))


def read_files(directory):
    """Return the contents of every file but SQLite's shared memory index, which readers update."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.endswith("-shm")}


def run_script(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def create_corrupt_store(path):
    shutil.copy(RELEASE_STORE_PATH, path)
    with closing(sqlite3.connect(path)) as connection:
        ((page_number,),) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = 'quotes'")
        ((page_size,),) = connection.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(bytes(page_size))


def create_newer_store(path):
    migrate_store(path)
    run_script(path, "UPDATE alembic_version SET version_num = '9999'")


FOREIGN_ALEMBIC_SCRIPT = (
    f"CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('{SCHEMA_REVISION}')"
)


@pytest.mark.parametrize("operation", [migrate_store, export_store, back_up_store])
@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        (lambda path: run_script(path, "CREATE TABLE orders (id)"), "another program .'orders'"),
        (lambda path: run_script(path, "PRAGMA journal_mode = WAL; CREATE TABLE quotes (id)"), "another program"),
        (lambda path: run_script(path, FOREIGN_ALEMBIC_SCRIPT), "another program"),
        (lambda path: path.write_text("price,sold\n" * 100), "not a database"),
        (Path.touch, "has 0 bytes"),
        (lambda path: path.write_bytes(RELEASE_STORE_PATH.read_bytes()[:20_000]), "is corrupt"),
        (create_corrupt_store, "is corrupt"),
        (lambda path: Path(f"{path}-wal").write_text("frames"), "is missing|there is no store"),
    ],
)
def test_invalid_file_is_rejected_and_unchanged(tmp_path, operation, create_file, expected_message):
    create_file(tmp_path / "tldp.db")
    expected_files = read_files(tmp_path)
    with pytest.raises(TldpError, match=expected_message) as error:
        operation(tmp_path / "tldp.db")
    assert "\n" not in str(error.value)
    assert read_files(tmp_path) == expected_files


def test_export_rejects_newer_store(tmp_path):
    create_newer_store(tmp_path / "tldp.db")
    with pytest.raises(TldpError, match="newer release"):
        export_store(tmp_path / "tldp.db")


@pytest.mark.parametrize("operation", [export_store, back_up_store])
@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("journal_state", ["backup", "closed", "crashed"])
def test_read_commands_do_not_modify_the_store(tmp_path, operation, is_migrated, journal_state):
    source_path, directory = Path(shutil.copy(RELEASE_STORE_PATH, tmp_path)), tmp_path / "100% é #1"
    if is_migrated:
        migrate_store(source_path)
    directory.mkdir()
    with closing(sqlite3.connect(source_path, isolation_level=None)) as connection:
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if journal_state == 'backup' else 'WAL'}").fetchall()
        if journal_state == "crashed":
            connection.execute("PRAGMA user_version = 1")
            shutil.copy(f"{source_path}-wal", directory)
        shutil.copy(source_path, directory)
    expected_files = read_files(directory)
    assert operation(directory / "tldp.db") > 0
    (output_path,) = directory.glob("out.*")
    assert output_path.stat().st_mode & 0o777 == 0o600
    output_path.unlink()
    assert read_files(directory) == expected_files


@postgresql_only
def test_export_does_not_create_or_migrate_postgresql_schema(empty_store, tmp_path):
    with pytest.raises(TldpError, match="not a tldp store"):
        export_quotes(empty_store.url, None, tmp_path / "out.csv")
    load_release_store(empty_store.engine, "0.1.0")
    with pytest.raises(TldpError, match=r"revision 0001.*tldp serve"):
        export_quotes(empty_store.url, None, tmp_path / "out.csv")
    assert empty_store.read_revision() == "0001"


@postgresql_only
def test_postgresql_database_is_shared_unless_table_names_collide(empty_store):
    with empty_store.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id int); CREATE TABLE quotes (id int)")
    with pytest.raises(TldpError, match=r"another program \('quotes'\)"):
        empty_store.migrate_schema()
    with empty_store.engine.begin() as connection:
        assert sorted(sa.inspect(connection).get_table_names()) == ["orders", "quotes"]
        connection.exec_driver_sql("DROP TABLE quotes")
    empty_store.migrate_schema()
    assert empty_store.read_revision() == SCHEMA_REVISION


@postgresql_only
def test_postgresql_corruption_error_stops_writes(store, writer):
    with pytest.raises(CorruptStoreError), store.begin_read() as connection:
        connection.exec_driver_sql("DO $$ BEGIN RAISE 'invalid page' USING ERRCODE = 'data_corrupted'; END $$")
    assert not writer.is_healthy
    with pytest.raises(CorruptStoreError, match="invalid page"):
        writer.run_transaction(lambda _: None)
