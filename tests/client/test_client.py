import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime
from pathlib import Path

import numpy as np
import pytest

from tests.client.conftest import ADMIN_KEY, API_KEY, CONFIG, BlockingAdapter
from tests.harness import BASE_ENV, Server, wait_until
from tldp_pricing.client import Ask, Client, Feedback, Refused, Unavailable

PROJECT_ROOT = Path(__file__).parents[2]
SERVICE_UNAVAILABLE = (503, {})


def get_record(server, quote_id):
    return server.http.get(f"/quotes/{quote_id}").json()


def run_python(service_url, *arguments):
    env = BASE_ENV | {"TLDP_API_KEY": API_KEY, "SERVICE_URL": service_url}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=120)


def test_quote_feedback_and_amendment_are_stored(client_factory):
    client = client_factory()
    quote = client.quote("shop", {"basket": np.int64(30)}, min_price=Decimal("19.99"), max_price=Decimal("19.99"))
    assert (quote.price, quote.reason) == (19.99, "policy")
    assert client.feedback(quote.quote_id, Decimal("19.99"), wait=True).status == "recorded"
    assert client.feedback(quote.quote_id, 0, amend=True).status == "amended"
    record = client.record(quote.quote_id)
    assert (record.covariates, record.revenue) == ({"basket": 30}, 0)


@pytest.mark.parametrize("quote_id", ["a/b?c#d %41", "..", "é/void"])
def test_quote_id_is_percent_encoded_in_path(server, quote_id):
    with Client(server.url, API_KEY) as client:
        client.quote("shop", quote_id=quote_id)
        assert client.record(quote_id).quote_id == quote_id
        assert client.void(quote_id).state == "void"


def test_batch_above_size_limit_preserves_order(client_factory):
    client = client_factory()
    prices = [round(10 + index / 100, 2) for index in range(1001)]
    quotes = client.quote_batch([Ask(market="shop", min_price=price, max_price=price) for price in prices])
    assert [quote.price for quote in quotes] == pytest.approx(prices)
    assert quotes[0].quote_id < quotes[500].quote_id < quotes[-1].quote_id
    quote_ids = ["fallback:1", *(quote.quote_id for quote in quotes), "unknown-id"]
    receipts = client.feedback_batch([Feedback(quote_id=quote_id, revenue=0) for quote_id in quote_ids])
    assert [receipt.quote_id for receipt in receipts] == quote_ids
    assert [receipt.status for receipt in receipts] == ["skipped", *["recorded"] * 1001, "unknown"]
    assert client.quote_batch([]) == client.feedback_batch([]) == []


def test_retry_is_idempotent(client_factory, proxy):
    proxy.pending_faults.extend(["drop", SERVICE_UNAVAILABLE, (200, {})])
    quote = client_factory().quote("shop")
    assert len(set(proxy.requests[:4])) == 1
    assert (quote.quote_id, quote.price) == (proxy.responses[0]["quote_id"], proxy.responses[0]["price"])


@pytest.mark.parametrize("is_http_date", [False, True])
def test_retry_after_header_sets_retry_delay(proxy, monkeypatch, is_http_date):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    retry_after = format_datetime(datetime.now(UTC) + timedelta(seconds=60), usegmt=True) if is_http_date else "60"
    proxy.pending_faults.extend([(503, {"Retry-After": retry_after})] * 2)
    with Client(proxy.url, API_KEY, timeout=200, fallback_after=20) as client:
        assert client.quote("shop", fallback_price=5).reason == "fallback"
        assert (delays, len(proxy.requests)) == ([], 1)
        assert client.quote("shop").reason == "policy"
        assert 45 < delays[0] < 61


def test_quote_not_marked_shown_is_voided_instead_of_expired(client_factory, proxy, server):
    client = client_factory()
    shown_id, prefetched_id, shown_later_id = (
        client.quote("short-window", shown=shown).quote_id for shown in (True, False, False)
    )
    client.shown(shown_later_id)
    client.flush()
    proxy.pending_faults.append("stall")
    fallback = client_factory(fallback_after=0.3).quote("short-window", fallback_price=Decimal("24.5"))
    assert (fallback.price, fallback.reason) == (24.5, "fallback")
    timed_out_id = wait_until(lambda: proxy.responses[-1].get("quote_id"))
    assert client.feedback(fallback.quote_id, 24.5).status == "skipped"
    assert client.void(fallback.quote_id) is None
    wait_until(lambda: get_record(server, timed_out_id)["state"] != "open")
    quote_ids = (shown_id, shown_later_id, prefetched_id, timed_out_id)
    assert [get_record(server, quote_id)["state"] for quote_id in quote_ids] == ["expired", "expired", "void", "void"]


def test_timeout_of_repeated_request_does_not_void_held_quote(client_factory, proxy, server):
    client, customer_id = client_factory(), str(time.time_ns())
    proxy.pending_faults.append("stall")
    client_factory(fallback_after=0.3).quote("shop", customer_id=customer_id, fallback_price=20)
    first_quote_id = wait_until(lambda: proxy.responses)[0]["quote_id"]
    assert not get_record(server, first_quote_id)["shown"]
    assert client.quote("shop", customer_id=customer_id).reason == "held"
    client.flush()
    proxy.pending_faults.append("stall")
    quote = client_factory(fallback_after=0.3).quote("shop", customer_id=customer_id, fallback_price=20)
    assert quote.reason == "fallback"
    record = get_record(server, first_quote_id)
    assert (record["shown"], record["state"]) == (True, "open")


def test_circuit_breaker_opens_after_failure_and_recovers(client_factory, proxy):
    client = client_factory(fallback_after=1)
    proxy.pending_faults.append((503, {"Retry-After": "2"}))
    quotes = client.quote_batch([Ask(market="shop")] * 2, fallback_prices=[5, 6])
    assert [quote.price for quote in quotes] == [5, 6]
    assert client.quote("shop", fallback_price=5).reason == "fallback"
    assert len(proxy.requests) == 1
    wait_until(lambda: client.quote("shop", fallback_price=5).reason == "policy")


def test_paused_market_returns_fallback_and_invalid_request_raises(client_factory, server):
    client = client_factory()
    server.http.post("/markets/paused/pause").raise_for_status()
    assert client.quote("paused", fallback_price=5).reason == "fallback"
    for send_request, expected_status, message_pattern in [
        (lambda: client.quote("shpo", fallback_price=5), 404, "shop"),
        (lambda: client.quote("shop", {"basket": float("inf")}, fallback_price=5), 422, "finite|JSON"),
        (lambda: client.quote("shop", {"basket": datetime.now(UTC)}), 422, "datetime"),
        (lambda: client.quote("shop", quote_id="order-1", fallback_price=5), 422, "omit quote_id"),
        (lambda: client.quote("shop", fallback_price=float("nan")), 422, "finite"),
        (lambda: client.quote_batch([Ask(market="shop")] * 3, fallback_prices=[5, 6]), 422, "2 values but asks has 3"),
        (lambda: client.feedback_later("order-1", float("nan")), 422, "revenue"),
        (lambda: client.market("shop"), 403, "(?i)admin"),
        (lambda: client_factory("invalid-key").quote("shop", fallback_price=5), 401, "(?i)key"),
    ]:
        with pytest.raises(Refused, match=message_pattern) as error:
            send_request()
        assert error.value.status == expected_status


def test_queued_feedback_is_delivered_after_outage(client_factory, proxy, server):
    sold_quote, other_quote = client_factory().quote_batch([Ask(market="shop", shown=False)] * 2)
    client = client_factory(timeout=0.5)
    proxy.persistent_fault = SERVICE_UNAVAILABLE
    with pytest.raises(Unavailable):
        client.feedback(sold_quote.quote_id, 12)
    client.feedback_later(other_quote.quote_id, -1)  # An invalid revenue must not block the valid item.
    client.feedback_later(sold_quote.quote_id, 12)
    with pytest.raises(Unavailable):
        client.flush()
    proxy.persistent_fault = None
    wait_until(lambda: get_record(server, sold_quote.quote_id)["revenue"] == 12)


def test_close_logs_undelivered_feedback_as_json(client_factory, proxy, caplog):
    client = client_factory(timeout=0.1)
    proxy.persistent_fault = SERVICE_UNAVAILABLE
    client.feedback_later("order-17", 12)
    client.close()
    assert '"quote_id":"order-17","revenue":12.0' in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        client.shown("order-17")
    client.close = lambda: None  # The fixture's teardown cannot reuse the adapter's closed event loop.


def test_clock_is_advanced_and_read(tmp_path):
    now = datetime(2027, 3, 1, tzinfo=UTC)
    with Server(tmp_path, CONFIG, "--test-clock", now.isoformat()) as server:
        for client in (Client(server.url, timeout=60), BlockingAdapter(server.url, timeout=60)):
            now += timedelta(days=1)
            assert client.set_clock(now).now == client.get_clock().now == now
            with pytest.raises(Refused, match="timezone"):
                client.set_clock(now.replace(tzinfo=None))
            with pytest.raises(Refused) as error:
                client.set_clock(now - timedelta(days=1))
            assert error.value.problem_name == "time-in-past"
            client.close()


def test_acknowledge_alarm_returns_status_or_raises_without_alarm(client_factory, proxy, server):
    client = client_factory(ADMIN_KEY)
    with pytest.raises(Refused, match="sales_drop") as error:
        client.acknowledge_alarm("shop", "sales_drop")
    assert error.value.problem_name == "alarm-not-found"
    proxy.pending_faults.append((200, {}, json.dumps(server.get_market("shop")).encode()))
    assert client.acknowledge_alarm("shop", "sales_drop").name == "shop"


def test_client_is_thread_safe(server):
    with Client(server.url, API_KEY) as client, ThreadPoolExecutor(8) as pool:
        quotes = list(pool.map(lambda price: client.quote("shop", min_price=price, max_price=price), range(10, 41)))
    assert [quote.price for quote in quotes] == list(range(10, 41))
    assert all(get_record(server, quote.quote_id)["shown"] for quote in quotes)


def test_import_loads_no_numerical_or_server_packages():
    script = "import sys, tldp_pricing.client; print(*sys.modules)"
    module_names = set(subprocess.check_output([sys.executable, "-c", script], env=BASE_ENV, text=True).split())
    assert "tldp_pricing.client" in module_names
    assert not {"numpy", "numba", "polars", "fastapi", "sqlalchemy"} & module_names


def test_forked_processes_flush_at_exit_without_close(server):
    script = """
import os
from tldp_pricing.client import Client
client = Client(os.environ["SERVICE_URL"])
client.quote("shop", shown=False)
child_pid = os.fork()
for price in range(10, 25) if child_pid else range(25, 40):
    quote = client.quote("shop", min_price=price, max_price=price)
    assert quote.price == price
os.write(1, f"{quote.quote_id} ".encode())
"""
    result = run_python(server.url, "-c", script)
    assert [get_record(server, quote_id)["shown"] for quote_id in result.stdout.split()] == [True, True], result.stderr


def test_invalid_api_key_error_omits_key_value():
    with pytest.raises(ValueError, match="API key") as error:
        Client("http://127.0.0.1:8000", "secret\nkey")
    assert "secret" not in str(error.value)


def test_checkout_example_and_documentation_snippets_succeed(server):
    result = run_python(server.url, PROJECT_ROOT / "examples" / "checkout.py", server.url, "shop")
    assert re.search(r"\d+ of 200 shoppers bought; 0 got the fallback price", result.stdout), result.stderr
    markdown = (PROJECT_ROOT / "docs" / "client.md").read_text(encoding="utf-8")
    script = "\n".join(re.findall(r"```python\n(.*?)```", markdown, re.DOTALL))
    result = run_python(server.url, "-c", script.replace("http://127.0.0.1:8000", server.url))
    assert (result.returncode, result.stderr) == (0, "")
