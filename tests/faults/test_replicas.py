"""Two replicas on one PostgreSQL database behave as a single service."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import pytest

from tests.faults.workload import (
    NO_RESPONSE,
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    compute_revenue,
    execute_sql,
    wait_until_trained,
)
from tests.harness import Server, wait_until

CONFIG = "".join(
    [
        build_market_config("shared", policy="guided"),
        build_market_config("concurrent"),
        build_market_config("held", 'hold = "1h"', "baseline_price = 19.5"),
        build_market_config("unseeded"),
        build_market_config("seeded", "seed = 7", policy="guided"),
        build_market_config("suspended"),
        build_market_config("killed"),
        build_market_config("stocked", policy="guided"),
        build_market_config("expiry", 'window = "1s"'),
    ]
)
RACE_COUNT = 15


@pytest.fixture(scope="module")
def store_url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def replicas(store_url, tmp_path_factory):
    servers = [
        Server(tmp_path_factory.mktemp("replica"), CONFIG, "--database", store_url).start_process() for _ in range(2)
    ]
    try:
        yield [server.wait_until_ready() for server in servers]
        assert_counters_match_rows(store_url)
    finally:
        for server in servers:
            server.kill_process()


def call_concurrently(functions):
    """Call each of `functions` in its own thread, and return the results in order."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def test_concurrent_startup_migrates_and_defines_markets_once(replicas, store_url):
    assert len(execute_sql(store_url, "SELECT * FROM alembic_version")) == 1
    definition_counts = execute_sql(store_url, "SELECT version, count(*) FROM definitions GROUP BY version")
    assert definition_counts == [(1, CONFIG.count("[markets."))]
    assert not any('"level": "error"' in server.log for server in replicas)


def test_replicas_train_each_outcome_once_and_converge_to_same_model(replicas, store_url):
    with CheckoutWorkload(store_url, "shared", *replicas) as workload:
        workload.wait_for_checkouts(200)
    assert set(workload.statuses) <= {200, NO_RESPONSE}
    replicas[0].send_feedback(replicas[1].request_quotes("shared", 1), compute_revenue)

    def get_version_and_curve(server):
        version = server.get_market("shared")["model_version"]
        return version, server.post_json("/markets/shared/curve", covariates={"visits": 9})

    for server in replicas:
        assert wait_until_trained(server, "shared")["learned"] == len(workload.prices) + 1
    wait_until(lambda: get_version_and_curve(replicas[0]) == get_version_and_curve(replicas[1]))


def test_concurrent_requests_with_same_id_create_one_quote_and_outcome(replicas):
    for index in range(RACE_COUNT):
        quotes = call_concurrently(
            [partial(server.request_quote, "concurrent", quote_id=f"race-{index}") for server in replicas * 2]
        )
        assert all(quote == quotes[0] for quote in quotes)
        statuses = call_concurrently(
            [partial(server.send_feedback, quotes[:1], 12, wait=False) for server in replicas * 2]
        )
        assert sorted(statuses) == [["duplicate"]] * 3 + [["recorded"]]
    assert wait_until_trained(replicas[0], "concurrent")["quotes"] == RACE_COUNT
    assert replicas[1].get_market("concurrent")["revenue"] == RACE_COUNT * 12


def test_concurrent_use_of_same_id_in_two_markets_returns_one_conflict(replicas):
    for index in range(RACE_COUNT):
        responses = call_concurrently(
            [
                partial(server.http.post, "/quote", json={"market": market_name, "quote_id": f"either-{index}"})
                for server, market_name in zip(replicas, ("concurrent", "unseeded"), strict=True)
            ]
        )
        assert sorted(response.status_code for response in responses) == [200, 409]


def test_held_price_is_consistent_across_replicas(replicas):
    for index in range(RACE_COUNT):
        customer_id = f"c{index}"
        quotes = call_concurrently(
            [partial(server.request_quote, "held", customer_id=customer_id) for server in replicas]
        )
        assert len({(quote["quote_id"], quote["price"]) for quote in quotes}) == 1
        replicas[0].send_feedback(quotes[:1], 0, wait=False)
        held_quote = replicas[1].request_quote("held", customer_id=customer_id)
        assert (held_quote["price"], held_quote["reason"]) == (quotes[0]["price"], "held")


def test_pause_applies_to_next_quote_on_other_replica(replicas):
    first_replica, second_replica = replicas
    first_replica.post_json("/markets/held/pause")
    quote = second_replica.request_quote("held")
    assert (quote["price"], quote["reason"]) == (19.5, "paused")
    second_replica.post_json("/markets/held/resume")
    assert first_replica.request_quote("held")["reason"] == "policy"


@pytest.mark.parametrize("market_name", ["unseeded", "seeded"])
def test_replicas_draw_different_random_prices(replicas, market_name):
    first_prices, second_prices = (
        [quote["price"] for quote in server.request_quotes(market_name, 50)] for server in replicas
    )
    assert len(set(first_prices)) > 10
    assert sum(first == second for first, second in zip(first_prices, second_prices, strict=True)) < 10


def test_market_lock_of_suspended_replica_times_out(replicas, store_url):
    suspended_replica, active_replica = replicas
    idle_writer_query = """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'idle in transaction' AND backend_xid IS NOT NULL
        AND state_change < clock_timestamp() - interval '50 ms'"""

    def try_suspend_in_transaction():
        os.kill(suspended_replica.process.pid, signal.SIGCONT)
        workload.wait_for_checkouts(2)
        os.kill(suspended_replica.process.pid, signal.SIGSTOP)
        execute_sql(store_url, "SELECT pg_sleep(0.1)")
        return execute_sql(store_url, idle_writer_query) == [(1,)]

    with CheckoutWorkload(store_url, "suspended", suspended_replica, interval_seconds=0) as workload:
        try:
            wait_until(try_suspend_in_transaction, 60)
            assert active_replica.http.post("/feedback/batch", json={"feedback": []}).status_code == 200
            active_replica.post_json("/markets/suspended/resume")  # Requires the market's lock.
        finally:
            os.kill(suspended_replica.process.pid, signal.SIGCONT)
        workload.wait_for_checkouts()
    wait_until_trained(active_replica, "suspended")


def test_sales_on_two_replicas_and_across_a_kill_decrement_inventory_once(replicas):
    sale_count, path = 60, "/markets/stocked/inventory"
    replicas[0].post_json(path, inventory=[{"units": 100, "expires_at": "2099-01-01T00:00:00Z"}])
    quotes = replicas[1].request_quotes("stocked", sale_count)

    def get_units():
        return replicas[1].get_json(path)["inventory"][0]["units"]

    def send_sales(server, ordered_quotes):
        with suppress(httpx.TransportError):
            for quote in ordered_quotes:
                server.send_feedback([quote], 20, wait=False)

    def kill_after_first_sales():
        wait_until(lambda: get_units() < 95)
        replicas[0].kill_process()

    senders = [partial(send_sales, server, quotes[::step]) for server in replicas for step in (1, -1)]
    call_concurrently([*senders, kill_after_first_sales])
    assert get_units() == 100 - sale_count
    replicas[0].start_process().wait_until_ready()
    assert set(replicas[0].send_feedback(quotes, 20, wait=False)) == {"duplicate"}
    assert replicas[0].get_json(path)["inventory"][0]["units"] == 100 - sale_count


def test_killing_either_replica_during_quoting_and_expiry_loses_no_data(replicas, store_url):
    with CheckoutWorkload(store_url, "killed", *replicas) as workload:
        for killed_replica, survivor in (replicas, replicas[::-1]):
            workload.wait_for_checkouts()
            expired_count = survivor.get_counts("expiry")["expired"]
            for _ in range(4):
                killed_replica.send_feedback(killed_replica.request_quotes("expiry", 1000)[::10], 20, wait=False)
            wait_until(lambda server=survivor, count=expired_count: server.get_counts("expiry")["expired"] > count)
            killed_replica.kill_process()
            workload.wait_for_checkouts()
            wait_until(lambda server=survivor: server.get_counts("expiry")["open"] == 0)
            if killed_replica is replicas[0]:
                killed_replica.start_process().wait_until_ready()
    assert wait_until_trained(replicas[0], "killed")["learned"] == len(workload.prices)
    counts = replicas[0].get_counts("expiry")
    assert (counts["quotes"], counts["settled"], counts["expired"]) == (8000, 800, 7200)
