"""SIGKILL, a full disk, overload, client disconnects and concurrent access to the file, on SQLite."""

import json
import random
import re
import resource
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.faults.workload import (
    NO_RESPONSE,
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    execute_sql,
    wait_until_trained,
)
from tests.harness import Server, wait_until
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import MAX_PENDING_ROWS

CONFIG = build_market_config("shop") + build_market_config("overload") + build_market_config("disconnect")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("sqlite"), CONFIG) as server:
        yield server
        assert "a request failed" not in server.log


@pytest.fixture(scope="module")
def store_url(server):
    return f"sqlite:///{server.directory}/tldp.db"


@pytest.fixture
def blocking_connection(server):
    """A separate connection to the server's database, with which a test can hold the write lock."""
    with closing(sqlite3.connect(server.directory / "tldp.db", timeout=30)) as connection:
        yield connection


def test_sigkill_under_load_loses_no_acknowledged_write(server, store_url):
    rng = random.Random(1)
    with CheckoutWorkload(store_url, "shop", server, interval_seconds=0) as workload:
        for _ in range(3):
            workload.wait_for_checkouts()
            time.sleep(rng.uniform(0, 0.3))
            server.kill_process()
            server.start_process().wait_until_ready()
    assert workload.statuses[NO_RESPONSE]
    wait_until_trained(server, "shop")
    assert execute_sql(store_url, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="resource.prlimit requires Linux")
def test_full_disk_rejects_writes_until_space_is_available(server, store_url):
    def limit_file_size(max_bytes):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))

    with CheckoutWorkload(store_url, "shop", server) as workload:
        workload.wait_for_checkouts()
        limit_file_size(30_000)  # Large enough for the log file and for a partially written commit.
        try:
            wait_until(lambda: not server.is_ready())
            assert server.post_for_error("/quote/batch", quotes=[{"market": "shop"}] * 500)[0] == 503
            status_code, detail = server.post_for_error("/markets/shop/pause")
            assert (status_code, "the disk is full" in detail) == (503, True)
            assert server.get_counts("shop")["quotes"] >= 20
        finally:
            limit_file_size(resource.RLIM_INFINITY)
        workload.wait_for_checkouts()
    assert workload.statuses[503]
    wait_until(server.is_ready)
    wait_until_trained(server, "shop")
    assert execute_sql(store_url, "PRAGMA integrity_check") == [("ok",)]


def test_overload_returns_503_and_rejected_batches_are_not_stored(server, store_url, blocking_connection):
    body, request_count = json.dumps({"quotes": [{"market": "overload"}] * 1000}), MAX_PENDING_ROWS // 1000 + 10
    with ThreadPoolExecutor(request_count) as pool:
        blocking_connection.execute("BEGIN IMMEDIATE")
        futures = [pool.submit(server.http.post, "/quote/batch", content=body) for _ in range(request_count)]
        wait_until(lambda: sum(future.done() for future in futures) >= 10)
        blocking_connection.rollback()
        responses = [future.result() for future in futures]
    accepted_count = sum(response.status_code == 200 for response in responses)
    rejections = [response for response in responses if response.status_code == 503 and response.headers["retry-after"]]
    assert len(rejections) == request_count - accepted_count >= 10
    assert "too many writes" in rejections[-1].text
    server.request_quote("overload")
    assert server.get_counts("overload")["quotes"] == 1000 * accepted_count + 1
    assert_counters_match_rows(store_url)


def test_batch_is_atomic_when_client_disconnects(server, store_url):
    def send_batch_and_disconnect(id_prefix, unsent_bytes):
        quotes = [{"market": "disconnect", "quote_id": f"{id_prefix}-{index}"} for index in range(10)]
        body = json.dumps({"quotes": quotes})
        request = f"POST /quote/batch HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(request[: len(request) - unsent_bytes].encode())
            time.sleep(0.001)
        return body

    for index in range(10):
        send_batch_and_disconnect(f"partial{index}", 1 + 50 * index)
    for body in [send_batch_and_disconnect(f"complete{index}", 0) for index in range(20)]:
        assert server.get_counts("disconnect")["quotes"] % 10 == 0
        assert server.http.post("/quote/batch", content=body).status_code == 200
    assert server.get_counts("disconnect")["quotes"] == 200
    assert_counters_match_rows(store_url)


def test_sigterm_completes_in_flight_requests(server, blocking_connection):
    with ThreadPoolExecutor(1) as pool:
        blocking_connection.execute("BEGIN IMMEDIATE")
        future = pool.submit(server.request_quote, "shop", quote_id="last")
        wait_until(lambda: re.search(r"tldp_writes_waiting\S+ 1", server.http.get("/metrics").text))
        server.process.terminate()
        wait_until(lambda: not server.is_ready())
        blocking_connection.rollback()
        price = future.result()["price"]
    assert server.process.wait(30) == 0
    assert server.start_process().wait_until_ready().get_json("/quotes/last")["price"] == price


def test_two_servers_share_one_file_without_lock_errors(tmp_path):
    store_url, config = f"sqlite:///{tmp_path}/tldp.db", build_market_config("shop")
    servers = [Server(tmp_path / name, config, "--database", store_url).start_process() for name in ("first", "second")]
    try:
        for server in servers:
            server.wait_until_ready()
        with CheckoutWorkload(store_url, "shop", *servers, thread_count=8) as workload:
            for index in range(10):
                workload.wait_for_checkouts()
                servers[index % 2].get_json("/markets/shop/quotes")
        assert 503 not in workload.statuses
        assert wait_until_trained(servers[0], "shop")["learned"] == len(workload.prices)
    finally:
        for server in servers:
            server.kill_process()


def test_concurrent_migration_of_new_file_enables_wal(tmp_path):
    for index in range(30):
        stores = [Store(f"sqlite:///{tmp_path}/{index}.db") for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Store.migrate_schema, stores))
        assert execute_sql(stores[0].url, "PRAGMA journal_mode") == [("wal",)]
        for store in stores:
            store.engine.dispose()
