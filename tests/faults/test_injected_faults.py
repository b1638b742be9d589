"""Training failures and clock steps: the last valid model keeps serving, and the market recovers automatically."""

import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.faults.workload import (
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    compute_revenue,
    wait_until_trained,
)
from tests.harness import Server, wait_until

# Each name is both a marker file of fault_injection.py and the market in which that fault is tested.
TRAINING_FAULTS = ["refit-raises", "refit-crashes", "refit-returns-nan", "update-raises"]
FAULT_INJECTION_COMMAND = [sys.executable, Path(__file__).with_name("fault_injection.py")]
CONFIG = "".join(
    [
        *(build_market_config(name, policy="guided") for name in [*TRAINING_FAULTS, "refit-hangs"]),
        *(build_market_config(name, 'window = "3s"') for name in ("clock-forward", "clock-backward", "suspended")),
    ]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("injected_faults"), CONFIG, command=FAULT_INJECTION_COMMAND) as server:
        yield server


@pytest.fixture(scope="module")
def store_url(server):
    return f"sqlite:///{server.directory}/tldp.db"


@contextmanager
def inject_fault(server, marker_name):
    (server.directory / marker_name).touch()
    try:
        yield
    finally:
        (server.directory / marker_name).unlink()


def get_snapshot_version(server, market_name):
    return int(server.get_market(market_name)["model_version"].split(".")[1])


def test_training_failure_raises_alarm_and_recovers(server, store_url):
    last_valid_versions = {}
    for name in TRAINING_FAULTS:
        server.send_feedback(server.request_quotes(name, 100), compute_revenue)
        curve = server.post_json(f"/markets/{name}/curve")
        last_valid_versions[name] = get_snapshot_version(server, name)
        with inject_fault(server, name), CheckoutWorkload(store_url, name, server) as workload:
            wait_until(lambda name=name: server.get_alarm_kinds(name) == ["model"])
            workload.wait_for_checkouts()
            assert server.post_json(f"/markets/{name}/curve") == curve
            assert f'tldp_alarm{{kind="model",market="{name}"}} 1.0' in server.http.get("/metrics").text

    def has_recovered(name):
        return get_snapshot_version(server, name) > last_valid_versions[name] and not server.get_alarm_kinds(name)

    for name in TRAINING_FAULTS:
        wait_until(lambda name=name: has_recovered(name), 60)
        wait_until_trained(server, name)
    assert '"error": "ArithmeticError"' in server.log
    # An exception's message may contain covariates, so only its type is logged.
    assert "singular" not in server.log
    assert "partial update" not in server.log


def test_hung_refit_does_not_block_quotes_and_is_retried_after_sigkill(server, store_url):
    initial_version = get_snapshot_version(server, "refit-hangs")
    with CheckoutWorkload(store_url, "refit-hangs", server) as workload:
        with inject_fault(server, "refit-hangs"):
            wait_until((server.directory / "refit-started").exists, 60)
            workload.wait_for_checkouts()
            server.kill_process()
        server.start_process().wait_until_ready()
    wait_until(lambda: get_snapshot_version(server, "refit-hangs") > initial_version)
    wait_until_trained(server, "refit-hangs")


def test_forward_clock_step_does_not_expire_quotes_early(server, store_url):
    quotes = server.request_quotes("clock-forward", 2)
    with inject_fault(server, "clock=3600"):
        wait_until(lambda: "stepped by 3600 s" in server.log)
        assert server.send_feedback(quotes[:1], 20, wait=False) == ["recorded"]
        assert wait_until_trained(server, "clock-forward")["expired"] == 1
    wait_until(lambda: "stepped by -3600 s" in server.log)
    assert_counters_match_rows(store_url)


def test_backward_clock_step_does_not_stall_training(server, store_url):
    quotes = server.request_quotes("clock-backward", 2)
    with inject_fault(server, "clock=-86400"):
        quote_after_step = server.request_quote("clock-backward")
        assert server.send_feedback([quotes[0], quote_after_step], 20, wait=False) == ["recorded"] * 2
        counts = wait_until_trained(server, "clock-backward")
    assert (counts["settled"], counts["expired"]) == (2, 1)
    assert_counters_match_rows(store_url)


def test_resumed_process_delays_expiry_for_feedback_retries(server):
    time.sleep(3.5)  # Lets the grace period of an earlier start or clock step end.
    quotes = server.request_quotes("suspended", 2)
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(5.5)
    server.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert server.send_feedback(quotes[:1], 20, wait=False) == ["recorded"]
    assert wait_until_trained(server, "suspended")["expired"] == 1
