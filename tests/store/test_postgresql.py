"""PostgreSQL URLs, encodings, database defaults and connection failures."""

import sqlite3
import uuid
from contextlib import ExitStack, closing

import psycopg
import pytest
import sqlalchemy as sa

from tests.releases.stores import load_release_store
from tldp_pricing.database_url import parse_database_url
from tldp_pricing.datasets.sql_connection import connect_read_only
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.store import customers, postgresql_connection
from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.customers import LastPrice
from tldp_pricing.store.database import Store
from tldp_pricing.store.tables import last_prices
from tldp_pricing.store.writer import Writer

ROW = LastPrice("é😀\x1f", 1, 0.1 + 0.2, 0, None)
postgresql_only = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def execute_as_superuser(postgres, statement):
    with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
        connection.execute(statement)


def create_encoded_database(postgres, encoding):
    name = f"test_{uuid.uuid4().hex}"
    execute_as_superuser(postgres, f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    return name


def save_row(writer, row=ROW):
    writer.run_transaction(lambda transaction: upsert_rows(transaction.connection, last_prices, [row]))


def read_rows(store):
    with store.begin_read() as connection:
        return list(customers.read_last_prices(connection, 1, {(ROW.customer_id, "")}).values())


@pytest.mark.parametrize(
    "url",
    [
        "postgres://user:p%40ss@host:5433/db?sslmode=require",
        "postgresql://user@a:5433,b:5434/db?target_session_attrs=primary",
        "postgresql://a,b/db",
        "postgresql://a,[::1]:5433/db",
        "postgresql://[::1]:5433/db",
        "postgresql://user:secret@%2Fvar%2Frun%2Fpostgresql:5433/db",
        "postgresql:///db?host=/var/run/postgresql",
        "postgresql:///db?host=a,b&port=5433,5434",
        "postgresql://host:5433/db?user=name@server",
        "postgresql://host",
    ],
)
def test_url_has_the_same_parameters_as_in_libpq(url):
    parsed_url = parse_database_url(url)
    _, parameters = parsed_url.get_dialect()().create_connect_args(parsed_url)
    assert {key: str(value) for key, value in parameters.items()} == psycopg.conninfo.conninfo_to_dict(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+psycopg://user:s/e?c#r:t@host/db", "user:***@host/db"),
        ("postgresql://user:secret@a:1,b:2/db?sslpassword=secret", "user:***@/db?host=a,b&port=1,2"),
        ("postgresql:///db?host=a,b&port=1&password=secret", "/db?host=a,b&port=1,1"),
        ("postgresql://user@/db?host=a:1&host=b:2", "user@/db?host=a:1&host=b:2"),
    ],
)
def test_display_url_has_hosts_but_no_password(url, expected):
    assert Store(url).display_url == f"postgresql+psycopg://{expected}"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:secret@secret@host/db",
        "postgresql://user:secret@secret/secret@host/db",
        "postgresql://user:secret@host:port/db",
        "postgresql://user:secret@/db?host=a,b,c&port=1,2",
        "host=localhost password=secret",
    ],
)
def test_invalid_url_is_rejected_without_its_password(url):
    with pytest.raises(TldpError, match="the database must be") as error_info:
        Store(url)
    assert "secret" not in str(error_info.value)


def test_old_sqlite_is_rejected_with_both_versions(monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(TldpError, match=r"SQLite 3\.35 or newer, but this Python uses 3\.34\.1"):
        Store(f"sqlite:///{tmp_path}/tldp.db")


def test_sql_ascii_database_with_rounded_floats_round_trips_over_socket(postgres, unreachable_port, monkeypatch):
    name = create_encoded_database(postgres, "SQL_ASCII")
    execute_as_superuser(postgres, f"ALTER DATABASE {name} SET extra_float_digits = 0")
    socket_directory = str(postgres.directory).replace("/", "%2F")
    url = f"postgresql://postgres@127.0.0.1:{unreachable_port},{socket_directory}:{postgres.port}/{name}"
    with closing(Store(url)) as store, closing(Writer(store)) as writer:
        store.migrate_schema()
        save_row(writer)
        assert read_rows(store) == [ROW]
    monkeypatch.setenv("SOURCE_URL", url)
    with connect_read_only("SOURCE_URL", 10) as connection:
        rows = connection.exec_driver_sql("SELECT customer_id, price FROM last_prices").all()
    assert rows == [(ROW.customer_id, ROW.price)]


def test_slow_connection_to_former_primary_does_not_undo_failover(postgres, monkeypatch):
    parameters = {"host": "127.0.0.1,127.0.0.1", "port": postgres.port, "user": "postgres"}
    connector, connect = postgresql_connection.Connector(parameters, 5), postgresql_connection.StoreConnection.connect

    def connect_during_failover(**options):
        connector.host_index = 1
        return connect(**options)

    monkeypatch.setattr(postgresql_connection.StoreConnection, "connect", connect_during_failover)
    with connector.open_connection() as connection:
        assert (connector.host_index, connection.is_superseded) == (1, True)


def test_latin1_database_is_rejected_unless_it_already_has_a_store(postgres, monkeypatch):
    with closing(Store(postgres.get_url(create_encoded_database(postgres, "LATIN1")))) as store:
        with pytest.raises(TldpError, match="encoding LATIN1"):
            store.migrate_schema()
        with monkeypatch.context() as patch:
            patch.setattr("tldp_pricing.store.migration._UNICODE_ENCODINGS", ["LATIN1"])
            load_release_store(store.engine, "0.1.0")
        store.migrate_schema()
        with closing(Writer(store)) as writer:
            with pytest.raises(TldpError, match="encoding lacks a character"):
                save_row(writer)
            save_row(writer, LastPrice("é", 1, 1.0, 0, None))


@postgresql_only
def test_connections_that_were_closed_while_idle_are_replaced_without_error(postgres, store, writer):
    writer.run_transaction(lambda _: None)
    assert read_rows(store) == []
    execute_as_superuser(
        postgres,
        f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{store.engine.url.database}'",
    )
    save_row(writer)
    assert read_rows(store) == [ROW]


@postgresql_only
def test_slow_statement_outlasts_the_timeout_while_its_backend_is_busy(store, monkeypatch):
    monkeypatch.setattr(postgresql_connection, "_PROBE_INTERVAL_SECONDS", 0.1)
    with store.begin_read() as connection:
        connection.connection.driver_connection.connector.timeout_seconds = 0.5
        assert connection.exec_driver_sql("SELECT 1 FROM pg_sleep(1)").scalar_one() == 1


@postgresql_only
def test_deferred_write_is_ordered_and_its_error_aborts_the_transaction(store, writer):
    def save_row_twice(transaction):
        connection = transaction.connection
        upsert_rows(connection, last_prices, [ROW])
        assert connection.execute(sa.select(last_prices.c.price)).scalar_one() == ROW.price
        upsert_rows(connection, last_prices, [ROW])

    with pytest.raises(sa.exc.IntegrityError):
        writer.run_transaction(save_row_twice)
    assert read_rows(store) == []
    save_row(writer)
    assert read_rows(store) == [ROW]


@postgresql_only
def test_readers_that_exhaust_the_pool_do_not_block_the_writer(store, writer, monkeypatch):
    writer.run_transaction(lambda _: None)
    monkeypatch.setattr(store.engine.pool, "_timeout", 0.01)
    with ExitStack() as stack:

        def occupy_pool():
            while True:
                stack.enter_context(store.begin_read())

        with pytest.raises(UnavailableError):
            occupy_pool()
        save_row(writer)
