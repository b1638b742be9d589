"""The service behind PgBouncer and HAProxy, and across failovers to a promoted standby."""

from contextlib import ExitStack, closing

import httpx
import psycopg
import pytest

from tests.conftest import require_program
from tests.faults.postgres_cluster import ClusterNode, find_system_program, run_haproxy, run_pgbouncer
from tests.faults.workload import (
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    execute_sql,
    wait_until_trained,
)
from tests.harness import PostgresServer, Server, run_cli, wait_until
from tests.releases.stores import load_release_store
from tldp_pricing.store.database import Store

CONFIG = build_market_config("shop")
POOL_SIZE = 4
SESSION_STATE_SQL = """SELECT (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name <> 'application_name'),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    (SELECT count(*) FROM pg_listening_channels())"""


def alter_database(database_url, assignment):
    name = database_url.rpartition("/")[2]
    execute_sql(database_url.removesuffix(name) + "postgres", f"ALTER DATABASE {name} SET {assignment}")


def test_replicas_migrate_and_serve_through_pgbouncer_with_repeatable_read_default(postgres, tmp_path):
    executable = require_program(find_system_program("pgbouncer"), "PgBouncer")
    database_url, config = postgres.create_database(), build_market_config("pooled")
    with closing(Store(database_url)) as store:
        load_release_store(store.engine, "0.1.0")
    alter_database(database_url, "default_transaction_isolation = 'repeatable read'")
    with run_pgbouncer(executable, postgres, POOL_SIZE) as port:
        pooled_url = database_url.replace(f":{postgres.port}/", f":{port}/")
        servers = [Server(tmp_path / name, config, "--database", pooled_url) for name in ("first", "second")]
        with ExitStack() as stack:
            for server in servers:
                stack.push(server.start_process())
            for server in servers:
                server.wait_until_ready()
            with CheckoutWorkload(database_url, "pooled", *servers, interval_seconds=0) as workload:
                workload.wait_for_checkouts(100)
            assert set(workload.statuses) == {200}
            assert wait_until_trained(servers[1], "pooled")["learned"] == len(workload.prices)
            servers[0].post_json("/customers/link", customer_id="c-1", previous_id="c-2")
            assert servers[1].post_json("/customers/erase", customer_id="c-1") == {"quotes": 2}
            assert all('"level": "error"' not in server.log for server in servers)
        run_cli(tmp_path, "export", "quotes.csv", "--market", "pooled", "--database", pooled_url).check_returncode()

        with ExitStack() as stack:  # Open transactions occupy every server connection of the pool.
            sessions = [stack.enter_context(psycopg.connect(pooled_url)) for _ in range(POOL_SIZE)]
            assert {session.execute(SESSION_STATE_SQL).fetchone() for session in sessions} == {(0, 0, 0, 0)}


def test_read_only_period_keeps_reads_available_behind_haproxy_and_ends_without_restart(
    postgres, tmp_path, unreachable_port
):
    executable = require_program(find_system_program("haproxy"), "HAProxy")
    database_url = postgres.create_database()
    with (
        Server(tmp_path, CONFIG, "--database", database_url) as server,
        run_haproxy(executable, tmp_path, [server.port, unreachable_port]) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        quote = http.post("/quote", json={"market": "shop"}).raise_for_status().json()
        alter_database(database_url, "default_transaction_read_only = on")
        execute_sql(
            postgres.get_url(),
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = :name",
            name=database_url.rpartition("/")[2],
        )
        wait_until(lambda: "'ready' has no server available" in (tmp_path / "haproxy.log").read_text())
        paths = "/readyz", "/metrics", "/markets", f"/quotes/{quote['quote_id']}"
        assert [http.get(path).status_code for path in paths] == [503, 200, 200, 200]
        assert "read-only transaction" in http.post("/quote", json={"market": "shop"}).json()["detail"]

        alter_database(database_url, "default_transaction_read_only = off")
        wait_until(lambda: http.get("/readyz").is_success)
        assert http.post("/feedback", json={"quote_id": quote["quote_id"], "revenue": 0}).json()["status"] == "recorded"


@pytest.fixture
def cluster(tmp_path):
    """A primary, its standby, and a server whose URL lists the standby first."""
    with ClusterNode() as primary, ClusterNode(primary) as standby:
        url = primary.get_url().replace("@", f"@127.0.0.1:{standby.port},")
        with Server(tmp_path, CONFIG, "--database", url) as server:
            yield primary, standby, server
            assert PostgresServer.PASSWORD not in server.log
            assert "a request failed" not in server.log


def test_failover_from_frozen_primary_to_synchronous_standby_loses_no_acknowledged_write(cluster):
    primary, standby, server = cluster
    primary.set_option("synchronous_standby_names", "*")
    wait_until(lambda: execute_sql(primary.get_url(), "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    with ExitStack() as stack, CheckoutWorkload(standby.get_url(), "shop", server, interval_seconds=0) as workload:
        workload.wait_for_checkouts(50)
        stack.enter_context(primary.freeze_processes())
        assert server.http.get("/markets").status_code == 503
        standby.promote_server()
        workload.wait_for_checkouts(50)
    # The former primary is running again, and accepts connections.
    server.send_feedback([server.request_quote("shop", quote_id="after-resume")], 0)
    assert execute_sql(standby.get_url(), "SELECT state FROM quotes WHERE id = 'after-resume'") == [("settled",)]
    assert wait_until_trained(server, "shop")["learned"] == len(workload.prices) + 1


def test_failover_to_lagging_standby_discards_observations_that_it_lacks(cluster):
    primary, standby, server = cluster
    server.send_feedback(server.request_quotes("shop", 5), 0)
    wait_until(lambda: execute_sql(standby.get_url(), "SELECT count(revenue) FROM quotes") == [(5,)])
    standby.stop_server()
    for _ in range(5):
        server.send_feedback(server.request_quotes("shop", 4), 0)
    primary.stop_server()
    standby.start_server()
    assert server.post_for_error("/quote", market="shop")[0] == 503
    standby.promote_server()

    wait_until(server.is_ready)
    assert wait_until_trained(server, "shop")["learned"] == 5
    assert "the store has lost committed writes" in server.log
    server.send_feedback(server.request_quotes("shop", 3), 0)
    assert wait_until_trained(server, "shop")["learned"] == 8
    assert_counters_match_rows(standby.get_url())
