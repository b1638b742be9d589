"""Rolling deployment and rollback of a config, and serving with several worker processes."""

import os
import re
import signal
import time

from tests.faults.workload import CheckoutWorkload, build_market_config, execute_sql, wait_until_trained
from tests.harness import PostgresServer, Server, run_cli, wait_until

OLD_CONFIG = build_market_config("shop")
NEW_CONFIG = build_market_config("shop", price="min = 50, max = 60")


def is_serving_new_config(server):
    return server.post_json("/markets/shop/curve")["prices"][0] == 50


def count_definitions(database_url):
    return len(execute_sql(database_url, "SELECT version FROM definitions"))


def get_worker_pid(server):
    """Return the process id of whichever worker handles the request."""
    return int(re.search(r'worker="[^"]*:(\d+)"', server.http.get("/metrics").text)[1])


def count_worker_starts(server):
    return server.log.count('"ready; ')


def test_rolling_deployment_applies_new_config_once_and_supports_rollback(tmp_path, postgres):
    database_url = postgres.create_database()
    old_server = Server(tmp_path / "old", OLD_CONFIG, "--database", database_url)
    new_server = Server(tmp_path / "new", NEW_CONFIG, "--database", database_url)
    workload = CheckoutWorkload(database_url, "shop", old_server, thread_count=1, interval_seconds=0.1)
    with old_server, workload:
        workload.wait_for_checkouts(5)
        with new_server:
            wait_until(lambda: is_serving_new_config(old_server))
            old_server.kill_process()
            old_server.write_config(OLD_CONFIG)  # A container platform writes a new copy for each start.
            old_server.start_process().wait_until_ready()
            assert is_serving_new_config(old_server)

            # A database outage makes the new replica's heartbeat stale, which must not trigger a rollback.
            os.kill(new_server.process.pid, signal.SIGSTOP)
            postgres.stop_server()
            time.sleep(6)
            postgres.start_server()
            workload.wait_for_checkouts(5)
            time.sleep(1)
            os.kill(new_server.process.pid, signal.SIGCONT)
            workload.wait_for_checkouts(30)  # At least 3 s, in which both replicas poll the heartbeats.
            assert count_definitions(database_url) == 2
        wait_until(lambda: not is_serving_new_config(old_server), 60)
    assert count_definitions(database_url) == 3
    with new_server:  # With no other replica running, an earlier config is applied before the first request.
        assert is_serving_new_config(new_server)


def test_killed_worker_is_replaced_and_workers_exit_with_parent(tmp_path, postgres):
    database_url = postgres.create_database()
    with Server(tmp_path, OLD_CONFIG, "--database", database_url, "--workers", "2") as server:
        wait_until(lambda: count_worker_starts(server) == 2, 60)
        with CheckoutWorkload(database_url, "shop", server, interval_seconds=0.05) as workload:
            workload.wait_for_checkouts()
            # The replacement worker starts while the database is down, and must wait for it.
            postgres.stop_server()
            try:
                os.kill(get_worker_pid(server), signal.SIGKILL)
                wait_until(lambda: "waiting for the store" in server.log, 60)
            finally:
                postgres.start_server()
            wait_until(lambda: count_worker_starts(server) == 3, 60)
            assert server.reload_config(NEW_CONFIG) == "the config was reloaded"
            wait_until(lambda: is_serving_new_config(server))
            workload.wait_for_checkouts()
        assert count_worker_starts(server) == 3
        assert wait_until_trained(server, "shop")["learned"] == len(workload.prices)

        server.process.kill()
        wait_until(lambda: server.log.count('"stopped"') == 2)
        assert PostgresServer.PASSWORD not in server.log


def test_multiple_workers_on_sqlite_are_rejected(tmp_path):
    (tmp_path / "tldp.toml").write_text(OLD_CONFIG)
    result = run_cli(tmp_path, "serve", "--workers", 2, "--port", 0)
    assert result.returncode == 1
    assert "--workers needs PostgreSQL: SQLite takes one writer at a time" in result.stderr
