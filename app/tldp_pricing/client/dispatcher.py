"""Sending of a request within its deadline, from a thread or from any event loop.

httpx applies a timeout to each socket operation, and none to name resolution, so it cannot limit a whole request. The
I/O therefore runs in worker threads. The async client uses them too, so its connections are not bound to an event loop.
"""

import asyncio
import ssl
import time

import httpx

from tldp_pricing.client.coalescer import Coalescer
from tldp_pricing.client.connection_pool import TIMEOUT_MESSAGE, Attempt, ConnectionPool, SendResult
from tldp_pricing.client.worker_pool import WorkerPool


class Dispatcher:
    """Owns the worker threads and the connections of one client in one process."""

    def __init__(self, ssl_context: ssl.SSLContext, proxy: httpx.Proxy | None) -> None:
        self._workers, self._connections = WorkerPool(), ConnectionPool(ssl_context, proxy)
        self._coalescer = Coalescer(self._workers, self._connections)

    @property
    def is_closed(self) -> bool:
        return self._connections.is_closed

    def send_request(self, attempt: Attempt) -> SendResult:
        """Return the response or the exception that prevented one, no later than `attempt.deadline`."""
        future = self._coalescer.submit_attempt(attempt)
        try:
            return future.result(attempt.deadline - time.monotonic())
        except TimeoutError:
            future.cancel()
            return TimeoutError(TIMEOUT_MESSAGE)

    async def send_request_async(self, attempt: Attempt) -> SendResult:
        """Like `send_request`, without blocking the event loop."""
        future = self._coalescer.submit_attempt(attempt)
        try:
            async with asyncio.timeout(attempt.deadline - time.monotonic()):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            # The response may have arrived in time while other code blocked the event loop.
            return future.result() if future.done() and not future.cancelled() else TimeoutError(TIMEOUT_MESSAGE)

    def close(self) -> None:
        """Close the idle connections and stop the workers."""
        self._connections.close()
        self._workers.close()
