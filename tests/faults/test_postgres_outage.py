"""PostgreSQL crashes, stalls, or disconnects during a commit."""

import time

import pytest

from tests.faults.proxy import FaultProxy
from tests.faults.workload import (
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    execute_sql,
    wait_until_trained,
)
from tests.harness import PostgresServer, Server, wait_until

CONFIG = build_market_config("shop") + build_market_config("retry") + build_market_config("expiry", 'window = "3s"')


@pytest.fixture(scope="module")
def store_url(postgres):
    url = postgres.create_database()
    execute_sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    return url


@pytest.fixture(scope="module")
def proxy(postgres):
    with FaultProxy(postgres.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def server(store_url, postgres, proxy, tmp_path_factory):
    proxied_url = store_url.replace(f":{postgres.port}/", f":{proxy.port}/")
    with Server(tmp_path_factory.mktemp("postgres_outage"), CONFIG, "--database", proxied_url) as server:
        yield server
        assert PostgresServer.PASSWORD not in server.log
        assert "a request failed" not in server.log


def assert_unavailable(server):
    """Assert that readiness and quotes fail with 503 while liveness and metrics still respond."""
    wait_until(lambda: not server.is_ready())
    response = server.http.post("/quote", json={"market": "shop"})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert PostgresServer.PASSWORD not in response.text
    assert server.get_json("/healthz")
    assert "tldp_ready{" in server.http.get("/metrics").text


def test_crash_loses_no_acknowledged_write_with_synchronous_commit_off(server, store_url, postgres):
    with CheckoutWorkload(store_url, "shop", server, interval_seconds=0) as workload:
        for _ in range(2):
            workload.wait_for_checkouts(50)
            postgres.stop_server()
            try:
                assert_unavailable(server)
                for path in ("/markets", "/quotes/any", "/markets/shop/quotes"):
                    assert server.http.get(path).status_code == 503
            finally:
                postgres.start_server()
        workload.wait_for_checkouts()
    assert workload.statuses[503]
    wait_until_trained(server, "shop")


def test_idle_server_recovers_and_delays_expiry_for_feedback_retries(server, postgres):
    quotes = server.request_quotes("expiry", 2)
    postgres.stop_server()
    time.sleep(3.5)
    postgres.start_server()
    wait_until(server.is_ready)
    assert server.send_feedback(quotes[:1], 20, wait=False) == ["recorded"]
    counts = wait_until_trained(server, "expiry")
    assert (counts["settled"], counts["expired"]) == (1, 1)


@pytest.mark.parametrize("is_committed", [False, True])
def test_disconnect_during_commit_returns_503_and_retry_is_idempotent(server, store_url, proxy, is_committed):
    quote_id, initial_count = f"disconnect-{is_committed}", server.get_counts("retry")["quotes"]

    def read_stored_rows():
        return execute_sql(store_url, "SELECT price, revenue FROM quotes WHERE id = :quote_id", quote_id=quote_id)

    proxy.schedule_disconnect(quote_id, after_commit=is_committed)
    assert server.post_for_error("/quote", market="retry", quote_id=quote_id)[0] == 503
    rows_before_retry = read_stored_rows()
    price = server.request_quote("retry", quote_id=quote_id)["price"]
    assert rows_before_retry == ([(price, None)] if is_committed else [])

    proxy.schedule_disconnect(quote_id, after_commit=is_committed)
    assert server.post_for_error("/feedback", quote_id=quote_id, revenue=9)[0] == 503
    receipt = server.post_json("/feedback", quote_id=quote_id, revenue=9)
    assert receipt["status"] == ("duplicate" if is_committed else "recorded")
    assert read_stored_rows() == [(price, 9)]
    assert wait_until_trained(server, "retry")["learned"] == initial_count + 1
    assert_counters_match_rows(store_url)


def test_store_timeout_returns_503_and_retry_is_idempotent(server, store_url, proxy):
    initial_count = server.get_counts("retry")["quotes"]
    proxy.schedule_stall("stalled")
    try:
        status_code, detail = server.post_for_error("/quote", market="retry", quote_id="stalled")
    finally:
        proxy.forwarding_enabled.set()
    assert (status_code, "did not respond" in detail) == (503, True)
    wait_until(server.is_ready)
    server.send_feedback([server.request_quote("retry", quote_id="stalled")], 9)
    assert wait_until_trained(server, "retry")["learned"] == initial_count + 1
    assert_counters_match_rows(store_url)


def test_stalled_store_is_reported_as_unavailable(server, store_url, proxy):
    with CheckoutWorkload(store_url, "shop", server) as workload:
        workload.wait_for_checkouts()
        proxy.forwarding_enabled.clear()
        try:
            assert_unavailable(server)
        finally:
            proxy.forwarding_enabled.set()
        workload.wait_for_checkouts()
    wait_until(server.is_ready)
    wait_until_trained(server, "shop")
