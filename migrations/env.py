"""Alembic's entry point, for both `Store.migrate_schema` and the `alembic` command."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa
from alembic import context
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.operations.ops import MigrationScript

from tldp_pricing.store.engine import create_engine
from tldp_pricing.store.migration import begin_migration, check_foreign_keys
from tldp_pricing.store.tables import metadata


def assign_revision_id(_context: MigrationContext, _revision: object, scripts: list[MigrationScript]) -> None:
    """Number a new migration sequentially, instead of with Alembic's random id."""
    scripts[0].rev_id = f"{int(context.script.get_current_head() or 0) + 1:04d}"


def create_head_schema(connection: sa.Connection) -> None:
    """Apply every migration to an empty database. `alembic.command.upgrade` is not reentrant, so it cannot be used."""
    migration_context = MigrationContext.configure(connection)
    with Operations.context(migration_context):
        for migration in reversed(list(context.script.walk_revisions())):
            migration.module.upgrade()
    migration_context.stamp(context.script, "head")


@contextmanager
def open_connection() -> Iterator[sa.Connection]:
    """Yield the caller's connection, or else one to `-x database=URL`, or else one to a temporary SQLite store."""
    if connection := context.config.attributes.get("connection"):
        yield connection
        return
    database_url = context.get_x_argument(as_dictionary=True).get("database")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        engine = create_engine(database_url or f"sqlite:///{directory}/tldp.db")
        stack.callback(engine.dispose)
        connection = stack.enter_context(begin_migration(engine))
        if not database_url:
            context.config.print_stdout("Using a temporary SQLite store; select another with -x database=URL.")
            create_head_schema(connection)
        yield connection


def run_migrations() -> None:
    """Run the Alembic command in the transaction of `begin_migration`, which commits all revisions or none."""
    with open_connection() as connection:
        context.configure(
            connection=connection,
            target_metadata=metadata,
            render_as_batch=True,
            process_revision_directives=assign_revision_id,
        )
        context.run_migrations()
        check_foreign_keys(connection)


run_migrations()
