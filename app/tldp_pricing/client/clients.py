"""The blocking and async clients, which wrap the methods of `Operations`."""

import asyncio
import os
import ssl
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self

import httpx

from tldp_pricing.client.dispatcher import Dispatcher
from tldp_pricing.client.operations import Operations
from tldp_pricing.client.outbox import Outbox
from tldp_pricing.client.proxies import select_proxy
from tldp_pricing.client.transport import Operation, T, Transport, run_operation, run_operation_async

P = ParamSpec("P")


def _wrap_nonblocking_method(
    method: Callable[Concatenate[Operations, P], T],
) -> Callable[Concatenate["_BaseClient", P], T]:
    @wraps(method)
    def call_method(self: "_BaseClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._get_operations(), *args, **kwargs)

    return call_method


def _wrap_blocking_method(
    method: Callable[Concatenate[Operations, P], Operation[T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call_method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_operation(method(self._get_operations(), *args, **kwargs), self._dispatcher)

    return call_method


def _wrap_async_method(
    method: Callable[Concatenate[Operations, P], Operation[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call_method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run_operation_async(method(self._get_operations(), *args, **kwargs), self._dispatcher)

    return call_method


class _BaseClient:
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 10.0,
        fallback_after: float = 1.0,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        """Create a client. No request is sent.

        Args:
            url: The base URL of the service.
            api_key: The bearer token. Defaults to the environment variable TLDP_API_KEY.
            timeout: The time limit of a request, including retries, in seconds.
            fallback_after: Replaces `timeout` for a request that has a fallback price.
            ssl_context: The TLS settings. Defaults to those of httpx.

        Raises:
            ValueError: If `url` or `api_key` is malformed.
        """
        self._transport = Transport(url, os.environ.get("TLDP_API_KEY") if api_key is None else api_key)
        self._timeout_seconds, self._fallback_timeout_seconds = timeout, fallback_after
        self._ssl_context = ssl_context or httpx.create_ssl_context()
        self._proxy = select_proxy(self._transport.url)
        self._initialize_process_state()

    def _initialize_process_state(self) -> None:
        self._dispatcher = Dispatcher(self._ssl_context, self._proxy)
        self._outbox = Outbox(self._transport, self._dispatcher, self._timeout_seconds)
        self._operations = Operations(
            self._transport, self._outbox, self._timeout_seconds, self._fallback_timeout_seconds
        )
        self._pid = os.getpid()

    def _get_operations(self) -> Operations:
        self._ensure_open()
        return self._operations

    def _get_outbox(self) -> Outbox:
        self._ensure_open()
        return self._outbox

    def _ensure_open(self) -> None:
        if self._dispatcher.is_closed:
            raise RuntimeError("the client is closed")
        if self._pid != os.getpid():
            # A forked process that shared its parent's sockets could read the response to another request.
            self._initialize_process_state()

    def _close_client(self) -> None:
        if not self._dispatcher.is_closed:
            self._get_outbox().close()
            self._dispatcher.close()

    feedback_later = _wrap_nonblocking_method(Operations.feedback_later)
    shown = _wrap_nonblocking_method(Operations.shown)


class Client(_BaseClient):
    """The blocking client. It is thread-safe and fork-safe, so one instance serves a whole program."""

    quote = _wrap_blocking_method(Operations.quote)
    quote_batch = _wrap_blocking_method(Operations.quote_batch)
    quote_set = _wrap_blocking_method(Operations.quote_set)
    list_items = _wrap_blocking_method(Operations.list_items)
    feedback = _wrap_blocking_method(Operations.feedback)
    feedback_batch = _wrap_blocking_method(Operations.feedback_batch)
    void = _wrap_blocking_method(Operations.void)
    record = _wrap_blocking_method(Operations.record)
    get_explanation = _wrap_blocking_method(Operations.get_explanation)
    get_audit = _wrap_blocking_method(Operations.get_audit)
    get_price_list = _wrap_blocking_method(Operations.get_price_list)
    market = _wrap_blocking_method(Operations.market)
    list_phases = _wrap_blocking_method(Operations.list_phases)
    link_customer = _wrap_blocking_method(Operations.link_customer)
    get_report = _wrap_blocking_method(Operations.get_report)
    acknowledge_alarm = _wrap_blocking_method(Operations.acknowledge_alarm)
    set_inventory = _wrap_blocking_method(Operations.set_inventory)
    list_inventory = _wrap_blocking_method(Operations.list_inventory)
    get_inventory_history = _wrap_blocking_method(Operations.get_inventory_history)
    get_clock = _wrap_blocking_method(Operations.get_clock)
    set_clock = _wrap_blocking_method(Operations.set_clock)

    def flush(self) -> None:
        """Send the queued feedback and shown quote ids. On `Unavailable`, unsent items stay queued."""
        self._get_outbox().flush_queues()

    def close(self) -> None:
        """Send the queued items, log those that cannot be delivered, and close the connections."""
        self._close_client()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """The asyncio client, usable from any event loop. `feedback_later` and `shown` are not coroutines."""

    quote = _wrap_async_method(Operations.quote)
    quote_batch = _wrap_async_method(Operations.quote_batch)
    quote_set = _wrap_async_method(Operations.quote_set)
    list_items = _wrap_async_method(Operations.list_items)
    feedback = _wrap_async_method(Operations.feedback)
    feedback_batch = _wrap_async_method(Operations.feedback_batch)
    void = _wrap_async_method(Operations.void)
    record = _wrap_async_method(Operations.record)
    get_explanation = _wrap_async_method(Operations.get_explanation)
    get_audit = _wrap_async_method(Operations.get_audit)
    get_price_list = _wrap_async_method(Operations.get_price_list)
    market = _wrap_async_method(Operations.market)
    list_phases = _wrap_async_method(Operations.list_phases)
    link_customer = _wrap_async_method(Operations.link_customer)
    get_report = _wrap_async_method(Operations.get_report)
    acknowledge_alarm = _wrap_async_method(Operations.acknowledge_alarm)
    set_inventory = _wrap_async_method(Operations.set_inventory)
    list_inventory = _wrap_async_method(Operations.list_inventory)
    get_inventory_history = _wrap_async_method(Operations.get_inventory_history)
    get_clock = _wrap_async_method(Operations.get_clock)
    set_clock = _wrap_async_method(Operations.set_clock)

    async def flush(self) -> None:
        """Send the queued feedback and shown quote ids. On `Unavailable`, unsent items stay queued."""
        await asyncio.to_thread(self._get_outbox().flush_queues)

    async def aclose(self) -> None:
        """Send the queued items, log those that cannot be delivered, and close the connections."""
        await asyncio.to_thread(self._close_client)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
