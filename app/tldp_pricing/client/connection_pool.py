"""Reusable HTTP connections. httpcore's own pool has a cost per request that grows with the concurrent requests."""

import ssl
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import lru_cache
from typing import NamedTuple

import httpx

# Below uvicorn's 5 seconds, so a connection is never reused while the service is closing it.
_KEEPALIVE_SECONDS = 4.0
_CONNECTION_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=_KEEPALIVE_SECONDS)
TIMEOUT_MESSAGE = "the request did not complete before the timeout"

_parse_url = lru_cache(maxsize=32)(httpx.URL)


class HttpResponse(NamedTuple):
    status_code: int
    headers: httpx.Headers
    content: bytes


SendResult = HttpResponse | Exception


class Attempt(NamedTuple):
    """A request, and the value of `time.monotonic()` at which it is abandoned."""

    method: str
    url: str
    headers: Mapping[str, str]
    content: str | None
    deadline: float
    quote_market: str | None = None
    """The market of a `POST /quote` request, which can be sent as an item of `POST /quote/batch`."""


class ConnectionPool:
    """A thread-safe pool with one connection per concurrent request."""

    def __init__(self, ssl_context: ssl.SSLContext, proxy: httpx.Proxy | None) -> None:
        self._ssl_context, self._proxy = ssl_context, proxy
        # The first connection is created now, so that importing httpcore does not count against a request's timeout.
        self._idle_connections = deque([self._create_connection()])
        self.is_closed = False

    def perform_attempt(self, attempt: Attempt) -> SendResult:
        """Return the response, or the exception that prevented one. This can block beyond `attempt.deadline`."""
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = self._create_connection()
        try:
            return _fetch_response(connection, attempt)
        except Exception as error:  # httpx does not wrap every error of the resolver, of TLS or of a proxy.
            return error
        finally:
            self._idle_connections.append(connection)
            if self.is_closed:
                self.close()

    def close(self) -> None:
        """Close the idle connections. A request in progress closes its own connection."""
        self.is_closed = True
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    def _create_connection(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(verify=self._ssl_context, proxy=self._proxy, limits=_CONNECTION_LIMITS)


def _fetch_response(connection: httpx.HTTPTransport, attempt: Attempt) -> HttpResponse:
    remaining_seconds = attempt.deadline - time.monotonic()
    if remaining_seconds <= 0:
        raise TimeoutError(TIMEOUT_MESSAGE)
    request = httpx.Request(
        attempt.method,
        _parse_url(attempt.url),
        content=attempt.content,
        headers=attempt.headers,
        extensions={"timeout": httpx.Timeout(remaining_seconds).as_dict()},
    )
    chunks = []
    with closing(connection.handle_request(request)) as response:
        for chunk in response.iter_bytes():
            if time.monotonic() > attempt.deadline:
                raise TimeoutError(TIMEOUT_MESSAGE)
            chunks.append(chunk)
    return HttpResponse(response.status_code, response.headers, b"".join(chunks))
