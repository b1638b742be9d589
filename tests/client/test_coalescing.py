"""Concurrent quote requests share a batch, and each call keeps its own result."""

import asyncio
import json
import threading
import time

import pytest

from tests.client.conftest import API_KEY
from tests.harness import wait_until
from tldp_pricing.client import AsyncClient, Refused, coalescer
from tldp_pricing.client.worker_pool import WorkerPool

PRICES = list(range(10, 30))


@pytest.fixture
def run_concurrently(proxy, monkeypatch):
    """Returns a function that starts calls of a client, and blocks the workers until all of them are pending."""
    release_event, submit_task = threading.Event(), WorkerPool.submit_task
    monkeypatch.setattr(
        WorkerPool, "submit_task", lambda pool, task: submit_task(pool, lambda: release_event.wait(30) and task())
    )

    async def gather_calls(create_calls, before_send, after_send, options):
        async with AsyncClient(proxy.url, API_KEY, **{"timeout": 20, "fallback_after": 20} | options) as client:
            tasks = [asyncio.create_task(call) for call in create_calls(client)]
            await asyncio.sleep(0)
            await before_send(tasks)
            release_event.set()
            await after_send(tasks)
            return await asyncio.gather(*tasks, return_exceptions=True)

    def run_calls(create_calls, before_send=None, after_send=None, **options):
        hooks = [hook or (lambda _: asyncio.sleep(0)) for hook in (before_send, after_send)]
        return asyncio.run(gather_calls(create_calls, *hooks, options))

    return run_calls


def create_priced_calls(client, prices=PRICES):
    return [client.quote("shop", min_price=price, max_price=price) for price in prices]


def list_quote_requests(proxy):
    return [(path, json.loads(body)) for path, body in proxy.requests if path in ("/quote", "/quote/batch")]


def test_concurrent_calls_share_one_request(run_concurrently, proxy, server):
    quotes = run_concurrently(create_priced_calls)
    assert [quote.price for quote in quotes] == PRICES
    assert [path for path, _ in list_quote_requests(proxy)] == ["/quote/batch"]
    assert server.get_json(f"/quotes/{quotes[-1].quote_id}")["shown"]


def test_lone_call_does_not_wait(client_factory, proxy, monkeypatch):
    monkeypatch.setattr(coalescer, "MAX_DELAY_SECONDS", 3600)
    client = client_factory()
    assert [client.quote("shop", fallback_price=5).reason for _ in range(3)] == ["policy"] * 3
    assert [path for path, _ in list_quote_requests(proxy)] == ["/quote"] * 3


def test_stalled_request_does_not_block_later_call(proxy):
    async def request_quotes():
        async with AsyncClient(proxy.url, API_KEY, timeout=60, fallback_after=20) as client:
            stalled_task = asyncio.create_task(client.quote("shop"))
            await asyncio.to_thread(wait_until, lambda: proxy.responses)
            return await client.quote("shop", fallback_price=5), stalled_task.cancel()

    proxy.pending_faults.append("stall")
    quote, was_pending = asyncio.run(request_quotes())
    assert (quote.reason, was_pending) == ("policy", True)


def test_each_call_receives_its_own_error_or_fallback(run_concurrently, server):
    server.post_json("/markets/paused/pause")
    used_id = server.request_quote("shop")["quote_id"]
    paused_quote, *results = run_concurrently(
        lambda client: [
            client.quote("paused", fallback_price=5),
            client.quote("paused"),
            client.quote("shpo", fallback_price=5),
            client.quote("shop", {"baskte": 1}, fallback_price=5),
            client.quote("shop", {"basket": 1}, quote_id=used_id),
            client.quote("shop", {"basket": "x" * 300_000}),
            *create_priced_calls(client),
        ]
    )
    errors, quotes = results[: -len(PRICES)], results[-len(PRICES) :]
    assert (paused_quote.reason, paused_quote.price) == ("fallback", 5)
    assert all(isinstance(error, Refused) and "quotes[" not in error.detail for error in errors)
    expected_names = ["market-paused", "market-not-found", "invalid-request", "quote-id-reused", "payload-too-large"]
    assert [error.problem_name for error in errors] == expected_names
    assert [quote.price for quote in quotes] == PRICES


@pytest.mark.parametrize(
    "fault",
    [
        "drop",
        (503, {}),
        (413, {}),
        (404, {}),
        (200, {}, b"[]"),
        lambda body: {"quotes": body["quotes"][1:]},
        lambda body: {"quotes": body["quotes"][::-1]},
    ],
    ids=["lost_response", "503", "413", "404", "not_a_batch", "missing_quote", "wrong_order"],
)
def test_failed_batch_is_resent_without_duplicate_quotes(run_concurrently, proxy, server, fault):
    previous_count = server.get_counts("shop")["quotes"]
    proxy.pending_faults.append(fault)
    quotes = run_concurrently(lambda client: create_priced_calls(client, PRICES[:4]))
    assert [quote.price for quote in quotes] == PRICES[:4]
    first_batch = list_quote_requests(proxy)[0][1]["quotes"]
    assert [quote.quote_id for quote in quotes] == [request["quote_id"] for request in first_batch]
    assert server.get_counts("shop")["quotes"] == previous_count + 4


@pytest.mark.parametrize(("status_code", "market_count"), [(503, 1), (429, 2)])
def test_retry_after_applies_to_every_call_without_splitting(run_concurrently, proxy, status_code, market_count):
    proxy.persistent_fault = (status_code, {"Retry-After": "60"})
    quotes = run_concurrently(
        lambda client: [client.quote(f"market-{price % market_count}", fallback_price=price) for price in PRICES]
    )
    assert [(quote.reason, quote.price) for quote in quotes] == [("fallback", price) for price in PRICES]
    assert len(proxy.requests) == 1


def test_timeout_and_cancellation_affect_only_their_own_call(run_concurrently, proxy, server):
    response_event = threading.Event()
    proxy.pending_faults.append(lambda body: response_event.wait(30) and body)

    async def cancel_first_call(tasks):
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])

    async def cancel_second_call_and_respond(tasks):
        await asyncio.to_thread(wait_until, lambda: proxy.responses)
        tasks[1].cancel()
        await asyncio.wait(tasks[1:3])
        response_event.set()

    unsent_id = f"unsent-{time.time_ns()}"
    *cancellations, fallback_quote, quote = run_concurrently(
        lambda client: [
            client.quote("shop", quote_id=unsent_id),
            client.quote("shop"),
            client.quote("shop", fallback_price=5),
            client.quote("shop"),
        ],
        cancel_first_call,
        cancel_second_call_and_respond,
        fallback_after=0.3,
    )
    assert [type(result) for result in cancellations] == [asyncio.CancelledError] * 2
    assert (fallback_quote.reason, quote.reason) == ("fallback", "policy")
    ((_, batch),) = list_quote_requests(proxy)
    shown_flags = [server.get_json(f"/quotes/{request['quote_id']}")["shown"] for request in batch["quotes"]]
    assert (shown_flags[0], shown_flags[-1], sum(shown_flags)) == (False, True, 1)
    assert server.http.get(f"/quotes/{unsent_id}").status_code == 404
