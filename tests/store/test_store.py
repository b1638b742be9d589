"""The store, its clock and the writer, on SQLite and PostgreSQL."""

import asyncio
import time
from random import Random

import pytest
import sqlalchemy as sa

from tldp_pricing.errors import TldpError
from tldp_pricing.store import customers
from tldp_pricing.store.customers import LastPrice
from tldp_pricing.store.database import Store


class FixedClock:
    TIMESTAMP = 1000.0

    def get_time(self, connection, real_time):
        return self.TIMESTAMP


def execute_statement(writer, statement):
    writer.run_transaction(lambda transaction: transaction.connection.exec_driver_sql(statement).close())


def test_new_sqlite_files_have_owner_only_permissions(tmp_path):
    store = Store(f"sqlite:///{tmp_path}/tldp.db")
    store.migrate_schema()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 3
    store.engine.dispose()


def test_unknown_schema_revision_is_rejected(store, writer):
    execute_statement(writer, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(TldpError, match=r"'9999'.*newer release"):
        store.migrate_schema()


def test_writer_commits_synchronously_regardless_of_database_default(store, writer):
    if store.is_postgresql:
        execute_statement(writer, "SET synchronous_commit = off")
    query, expected = ("SHOW synchronous_commit", "on") if store.is_postgresql else ("PRAGMA synchronous", 2)
    assert (
        writer.run_transaction(lambda transaction: transaction.connection.exec_driver_sql(query).scalar()) == expected
    )


def test_default_clock_returns_real_time_without_extra_statement(store):
    statements = []
    with store.engine.connect() as connection:
        sa.event.listen(connection, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
        time_before = time.time()
        transaction = store.begin_write(connection)
        assert len(statements) == 1
        assert transaction.now == transaction.real_time
        assert time_before <= transaction.now <= store.get_time(connection) <= time.time()


def test_default_clock_uses_server_time_on_postgresql_and_system_time_on_sqlite(store, monkeypatch):
    with store.engine.connect() as connection, monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.0)
        timestamps = store.begin_write(connection).now, store.get_time(connection)
    assert [timestamp == 1.0 for timestamp in timestamps] == [not store.is_postgresql] * 2


def test_injected_clock_sets_domain_time_but_not_real_time(database_url):
    store = Store(database_url, FixedClock())
    time_before = time.time()
    with store.engine.connect() as connection:
        transaction = store.begin_write(connection)
        assert transaction.now == store.get_time(connection) == FixedClock.TIMESTAMP
        assert time_before <= transaction.real_time <= store.get_real_time(connection) <= time.time()
    store.engine.dispose()


def test_upserted_rows_round_trip_exactly(store, writer):
    rng = Random(0)
    rows = [
        LastPrice(f"{index} '\"\\%s?:x é😀", 1, rng.random() * 10.0 ** rng.randint(-300, 15), rng.getrandbits(63), None)
        for index in range(2500)
    ]
    for _ in range(2):
        writer.run_transaction(lambda transaction: customers.save_last_prices(transaction.connection, rows))
        with store.begin_read() as connection:
            stored_rows = customers.read_last_prices(connection, 1, {(row.customer_id, "") for row in rows})
        assert stored_rows == {(row.customer_id, ""): row for row in rows}
        rows[7].held_since = 1.5


def test_queued_jobs_are_batched_and_exception_fails_only_its_job(store, writer):
    customer_ids = [str(index) for index in range(50)]
    batch_sizes = []

    def save_batch(transaction, batch):
        batch_sizes.append(len(batch))
        rows = [LastPrice(customer_id, 1, 1.0, 0, None) for customer_id in batch]
        customers.save_last_prices(transaction.connection, rows)
        if "13" in batch:
            raise ValueError
        return batch

    async def submit_jobs():
        futures = [writer.submit_job(save_batch, customer_id, 1) for customer_id in customer_ids]
        return await asyncio.gather(*futures, return_exceptions=True)

    results = asyncio.run(submit_jobs())
    assert isinstance(results.pop(13), ValueError)
    with store.begin_read() as connection:
        stored_ids = {
            key[0] for key in customers.read_last_prices(connection, 1, {(each, "") for each in customer_ids})
        }
    assert stored_ids == set(results) == set(customer_ids) - {"13"}
    assert max(batch_sizes) > 1
