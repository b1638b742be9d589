"""Schema migration: the schema lock, the migration transaction and the call to Alembic."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import sqlalchemy as sa

from tldp_pricing.errors import TldpError
from tldp_pricing.store.postgresql_transactions import BEGIN_MIGRATION_SQL, begin_transaction
from tldp_pricing.store.tables import metadata

SCHEMA_REVISION = "0003"
"""The head revision in `migrations/versions`. A constant, so that opening a current store does not import Alembic."""

_SCHEMA_LOCK_ID = int.from_bytes(b"tldp")
_IDENTIFYING_TABLES = frozenset({"alembic_version", "markets", "quotes", "snapshots"})
"""Present in every revision. Alembic's table alone may belong to another program."""
_RESERVED_TABLES = frozenset({*metadata.tables, "alembic_version", "members"})
"""Every table that a migration creates, including those that a later migration renames."""
_UNICODE_ENCODINGS = ("UTF8", "SQL_ASCII")
"""The PostgreSQL encodings that can store any text. SQL_ASCII stores the client's bytes without conversion."""


def lock_schema(connection: sa.Connection) -> None:
    """Block other migrations and config changes until the transaction ends. SQLite's write lock already does so."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")  # The lock holder may be storing a large config.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))


@contextmanager
def begin_migration(engine: sa.Engine) -> Iterator[sa.Connection]:
    """Yield a connection in one transaction that holds the schema lock. Commit on success; otherwise roll back.

    On SQLite, foreign keys are not enforced in the transaction, because `batch_alter_table` drops and recreates
    tables that other rows reference. Call `check_foreign_keys` after any change.
    """
    with engine.connect() as connection:
        is_sqlite = connection.dialect.name == "sqlite"
        try:
            if is_sqlite:
                connection.exec_driver_sql("PRAGMA foreign_keys = OFF")  # This pragma is a no-op in a transaction.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                begin_transaction(connection, BEGIN_MIGRATION_SQL)
            lock_schema(connection)
            yield connection
            connection.commit()
        finally:
            if is_sqlite:
                connection.rollback()
                connection.exec_driver_sql("PRAGMA foreign_keys = ON")


def check_foreign_keys(connection: sa.Connection) -> None:
    """Raise `TldpError` if a SQLite row references a missing row. PostgreSQL enforces foreign keys throughout."""
    if connection.dialect.name != "sqlite":
        return
    if violation := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
        raise TldpError(
            f"cannot migrate the store: a row of table {violation.table} references a missing row of table "
            f"{violation.parent}. The store is unchanged."
        )


def read_revision(connection: sa.Connection) -> str | None:
    """Return the store's schema revision, or None if the database has no schema yet."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def find_foreign_tables(connection: sa.Connection) -> list[str]:
    """Return the names of another program's tables and views that prevent the creation of a store in this database.

    A SQLite file belongs to one program. A PostgreSQL database can be shared, unless table names collide.
    """
    inspector = sa.inspect(connection)
    names = {*inspector.get_table_names(), *inspector.get_view_names()}
    if names >= _IDENTIFYING_TABLES:
        return []
    return sorted(names if connection.dialect.name == "sqlite" else names & _RESERVED_TABLES)


def build_unknown_revision_error(revision: str | None) -> TldpError:
    """Return the error for a store whose schema `revision` is not in this release."""
    return TldpError(
        f"the store has the unknown schema revision {revision!r}: it was written by a newer release. Upgrade tldp."
    )


def upgrade_schema(connection: sa.Connection, target_revision: str = SCHEMA_REVISION) -> None:
    """Apply the migrations up to `target_revision` on a `connection` from `begin_migration`.

    Raises `TldpError` if the store's revision is unknown, if a migration rejects the stored data, or if a new
    store's encoding cannot represent all text.
    """
    current_revision = read_revision(connection)
    if current_revision == target_revision:
        return
    if current_revision is None and connection.dialect.name == "postgresql":
        _check_encoding(connection)

    from alembic import command, config, script, util

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", str(_find_script_directory()).replace("%", "%%"))
    migrations = script.ScriptDirectory.from_config(alembic_config).walk_revisions()
    if current_revision not in (None, *(migration.revision for migration in migrations)):
        raise build_unknown_revision_error(current_revision)
    try:
        command.upgrade(alembic_config, target_revision)
    except util.CommandError as error:
        raise TldpError(f"cannot migrate the store: {error}. The store is unchanged.") from None


def _check_encoding(connection: sa.Connection) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar_one()
    if encoding not in _UNICODE_ENCODINGS:
        raise TldpError(
            f"the database has the encoding {encoding}, which cannot store every id and covariate. "
            "Create one with `createdb --encoding=UTF8 --template=template0 NAME`."
        )


def _find_script_directory() -> Path:
    package_directory = Path(str(files("tldp_pricing")))
    wheel_directory = package_directory / "_migrations"
    return wheel_directory if wheel_directory.is_dir() else package_directory.parents[1] / "migrations"
