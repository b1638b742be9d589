"""Loading a release's SQLite fixture into a store on either backend."""

from pathlib import Path

import sqlalchemy as sa

from tldp_pricing.store.migration import begin_migration, read_revision, upgrade_schema


def reflect_tables(connection):
    """Return the tables in foreign key order, without Alembic's version table."""
    metadata = sa.MetaData()
    metadata.reflect(connection, only=lambda name, _: name != "alembic_version")
    return metadata.sorted_tables


def read_tables(connection):
    """Return every row as a dict, by table name, in primary key order."""
    return {
        table.name: [row._asdict() for row in connection.execute(sa.select(table).order_by(*table.primary_key))]
        for table in reflect_tables(connection)
    }


def load_release_store(engine, release):
    """Create the schema of `release` in the empty database `engine`, and insert the rows of that release's fixture."""
    fixture_path = Path(__file__).with_name(release) / "tldp.db"
    fixture_engine = sa.create_engine(f"sqlite:///{fixture_path.as_uri()}?immutable=1&uri=true", poolclass=sa.NullPool)
    with fixture_engine.connect() as connection:
        revision, rows_by_table = read_revision(connection), read_tables(connection)
    with begin_migration(engine) as connection:
        upgrade_schema(connection, revision)
        for table in reflect_tables(connection):
            connection.execute(sa.insert(table), rows_by_table[table.name])
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SELECT setval('markets_id_seq', max(id)) FROM markets")
