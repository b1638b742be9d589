"""Deadlines, concurrency, body sizes, proxies and credentials."""

import asyncio
import os
import socket
import threading
import time
from importlib.util import find_spec

import httpx
import pytest

from tests.client.conftest import API_KEY
from tldp_pricing.client import Ask, AsyncClient, Client
from tldp_pricing.client.circuit_breaker import CircuitBreaker
from tldp_pricing.client.encoding import MAX_BATCH_BYTES, split_by_size
from tldp_pricing.client.proxies import select_proxy


@pytest.fixture
def proxy_environment(monkeypatch):
    """Removes the developer's proxy variables, and returns the function that sets one."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize(
    "prefix",
    [b"HTTP/1.1 200 OK\r\nX-Padding: a", b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n"],
    ids=["headers", "body"],
)
def test_fallback_is_returned_during_endless_response(client_factory, proxy, prefix):
    proxy.persistent_fault = prefix
    assert client_factory(fallback_after=0.2).quote("shop", fallback_price=5).reason == "fallback"


@pytest.mark.parametrize("is_async", [False, True])
def test_fallback_is_returned_while_resolver_blocks(monkeypatch, is_async):
    release_event, lookup_end_event = threading.Event(), threading.Event()

    def block_lookup(*_, **__):
        release_event.wait(30)
        lookup_end_event.set()
        raise socket.gaierror

    async def request_quote():
        async with AsyncClient("http://localhost:1", fallback_after=0.2) as client:
            return await client.quote("shop", fallback_price=5)

    monkeypatch.setattr(socket, "getaddrinfo", block_lookup)
    if is_async:
        quote = asyncio.run(request_quote())
    else:
        with Client("http://localhost:1", fallback_after=0.2) as client:
            quote = client.quote("shop", fallback_price=5)
    assert (quote.reason, lookup_end_event.is_set()) == ("fallback", False)
    release_event.set()
    assert lookup_end_event.wait(30)


def test_unexpected_resolver_error_returns_fallback(client_factory, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: b"\xff".decode())
    assert client_factory(fallback_after=0.1).quote("shop", fallback_price=5).reason == "fallback"


def test_async_client_serves_concurrent_calls_in_successive_event_loops(server):
    client, prices = AsyncClient(server.url, API_KEY, fallback_after=60), [10 + index % 30 for index in range(300)]

    async def request_prices(prices):
        calls = (client.quote("shop", min_price=price, max_price=price, fallback_price=5) for price in prices)
        return [quote.price for quote in await asyncio.gather(*calls)]

    for expected_prices in (prices[:1], prices[:1], prices):
        assert asyncio.run(request_prices(expected_prices)) == expected_prices
    asyncio.run(client.aclose())


def test_timeout_opens_circuit_only_if_no_other_request_succeeded():
    breaker, start_time = CircuitBreaker(1), time.monotonic()
    breaker.record_response()
    breaker.record_failure(start_time, 0)
    assert breaker.allow_request()
    breaker.record_failure(time.monotonic() + 1, 0)
    assert not breaker.allow_request()


def test_batch_above_service_body_limit_is_split_in_advance(proxy):
    requests = [Ask(market="shop", covariates={"note": "x" * 9000})] * 1000
    proxy.persistent_fault = (308, {})
    with Client(proxy.url, API_KEY, fallback_after=60) as client:
        assert {quote.price for quote in client.quote_batch(requests, fallback_prices=[5] * 1000)} == {5}
    assert 0.9 * MAX_BATCH_BYTES < len(proxy.requests[0][1]) < 2**20


def test_split_by_size_covers_every_item_in_order():
    items = ["x" * size for size in (MAX_BATCH_BYTES + 1, 10, MAX_BATCH_BYTES // 2, MAX_BATCH_BYTES // 2, 10)]
    assert list(split_by_size(items)) == [slice(0, 1), slice(1, 3), slice(3, 5)]
    assert list(split_by_size(["x"] * 1001)) == [slice(0, 1000), slice(1000, 1001)]


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("http://10.1.2.3:8000", "fd00::/8, 10.0.0.0/8", True),
        ("http://11.1.2.3:8000", "fd00::/8,10.0.0.0/8", False),
        ("http://[fd00::5]:8000", "fd00::/8", True),
        ("http://[fd00::5]:8000", "[fd00::5]:8000", True),
        ("http://10.1.2.3:8000", "10.1.2.3:8000", True),
        ("http://127.0.0.2", "", True),
        ("http://pricing.shop.test", "fd00::/8,[,:,.", False),
        ("http://pricing.shop.test", "*.SHOP.test", True),
        ("http://pricing.shop.test", "http://shop.test:80", True),
        ("http://pricing.shop.test", "shop.test:81,hop.test,https://shop.test", False),
        ("http://pricing.shop.test", "other.test,*", True),
    ],
)
def test_no_proxy_selects_direct_connection(proxy_environment, url, no_proxy, is_direct):
    proxy_environment("HTTP_PROXY", "127.0.0.1:1")
    proxy_environment("NO_PROXY", no_proxy)
    assert (select_proxy(httpx.URL(url)) is None) == is_direct


def test_request_is_sent_through_configured_proxy(proxy_environment, proxy):
    proxy_environment("HTTP_PROXY", proxy.url)
    proxy_environment("NO_PROXY", "fd00::/8")
    proxy.persistent_fault = (308, {})
    with Client("http://pricing.shop.test", API_KEY, fallback_after=20) as client:
        client.quote("shop", fallback_price=5)
    assert proxy.requests[0][0] == "http://pricing.shop.test/quote"


@pytest.mark.parametrize("scheme", ["socks5", "socks4"])
def test_unsupported_proxy_is_ignored_without_logging_its_password(proxy_environment, caplog, scheme):
    if scheme == "socks5" and find_spec("socksio"):
        pytest.skip("socksio is installed, so socks5 is supported")
    proxy_environment("ALL_PROXY", f"{scheme}://user:secret@127.0.0.1:1")
    Client("http://pricing.shop.test").close()
    assert "ALL_PROXY is ignored" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("api_key", "expected_header"), [(API_KEY, f"Bearer {API_KEY}"), ("", "Basic YTpi")])
def test_userinfo_does_not_replace_api_key(proxy, api_key, expected_header):
    proxy.persistent_fault = (308, {})
    with Client(proxy.url.replace("://", "://a:b@"), api_key, fallback_after=20) as client:
        client.quote("shop", fallback_price=5)
    headers = proxy.request_headers[0]
    assert (headers["Authorization"], headers["User-Agent"]) == (expected_header, "tldp-pricing-client")
