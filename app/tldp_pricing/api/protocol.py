"""uvicorn's HTTP protocol, with limits on a request's duration and headers and on the number of connections."""

import asyncio
from itertools import chain
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tldp_pricing.api.error_handlers import build_error_response
from tldp_pricing.errors import HeadersTooLargeError, RequestTimeoutError, TldpError

MAX_HEADER_BYTES = 64 * 2**10
MAX_HEADER_COUNT = 200
MAX_CONNECTIONS = 10_000
REQUEST_TIMEOUT_SECONDS = 10
MIN_BODY_BYTES_PER_TIMEOUT = 100 * 2**10
"""An incomplete request gets another timeout if this many bytes of its body arrived during the previous one."""

_HEADER_SEPARATOR_BYTES = len(b": \r\n")


class LimitedHttpProtocol(HttpToolsProtocol):
    """These limits apply before authentication, so that no client can exhaust memory or file descriptors.

    A request that arrives in one read starts no timer.

    A request with an `Upgrade` header, such as `Upgrade: h2c`, is served over HTTP/1.1, as RFC 9110 permits. httptools
    skips the body of such a request, so the request is parsed again without that header.
    """

    max_connections: ClassVar[int] = MAX_CONNECTIONS
    _request_timers: ClassVar[dict["LimitedHttpProtocol", asyncio.TimerHandle]] = {}
    """The connections that owe a request or the rest of one, in order of their timeouts."""

    _header_byte_count = 0
    """The bytes received since the last body data or complete request, which the parser may be buffering."""
    _body_byte_count = 0
    """The body bytes received since the timer started."""
    _is_in_request = False
    _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self.max_connections:
            self._evict_connection()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_byte_count += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse_data(memoryview(data))
            if self._header_byte_count > MAX_HEADER_BYTES or (
                self._is_in_request and len(self.headers) > MAX_HEADER_COUNT
            ):
                raise _build_header_error()
        except HeadersTooLargeError as error:
            self._reject_request(error)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, HeadersTooLargeError):  # The parser wraps the exception of a callback.
                self._reject_request(error.__context__)
            else:
                self.send_400_response("Invalid HTTP request received.")
        else:
            # The parser skips blank lines between requests, so they are counted without starting a request.
            if (self._is_in_request or self._header_byte_count) and self not in self._request_timers:
                self._start_timer()

    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        header_count = len(self.headers)
        byte_count = len(self.url) + sum(map(len, chain(*self.headers))) + _HEADER_SEPARATOR_BYTES * header_count
        if byte_count > MAX_HEADER_BYTES or header_count > MAX_HEADER_COUNT:
            raise _build_header_error()
        self._header_byte_count = 0
        if not self.parser.should_upgrade():
            self._is_in_body = True
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        self._body_byte_count += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._header_byte_count, self._is_in_request, self._is_in_body = 0, False, False
        self._cancel_timer()
        if self.cycle.response_complete:  # The response preceded the body, whose arrival cancelled the idle timer.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        super().on_message_complete()

    def _parse_data(self, data: memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            self._restart_request_without_upgrade()

    def _restart_request_without_upgrade(self) -> None:
        method, http_version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # The parser treats this method as an upgrade, regardless of the headers.
            raise httptools.HttpParserError
        header_lines = b"".join(b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, http_version, header_lines))

    def _start_timer(self) -> None:
        self._body_byte_count = 0
        self._request_timers[self] = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._handle_timeout)

    def _cancel_timer(self) -> None:
        if timer := self._request_timers.pop(self, None):
            timer.cancel()

    def _handle_timeout(self) -> None:
        self._cancel_timer()
        if self._body_byte_count >= MIN_BODY_BYTES_PER_TIMEOUT or self._is_serving_request():
            self._start_timer()
        elif self._is_in_request:
            self._reject_request(
                RequestTimeoutError(
                    f"the request was incomplete after {REQUEST_TIMEOUT_SECONDS} s, and nothing was stored; retry it"
                )
            )
        else:
            self.transport.close()

    def _is_serving_request(self) -> bool:
        """Return True if a completely received request awaits its response."""
        if self._is_in_body:
            return bool(self.pipeline)
        return self.cycle is not None and not self.cycle.response_complete

    def _evict_connection(self) -> None:
        """Close the connection that has owed a request for longest, or else an idle one, or else this new one."""
        for connection in chain(self._request_timers, self.connections - {self}):
            assert isinstance(connection, LimitedHttpProtocol)
            if not connection.transport.is_closing() and not connection._is_serving_request():
                connection._cancel_timer()
                connection.transport.abort()
                return
        self.transport.abort()

    def _reject_request(self, error: TldpError) -> None:
        """Respond with `error`, unless the request already has a response, and close the connection."""
        if not (self._is_in_body and self.cycle.response_started) and not self._is_serving_request():
            response = build_error_response(error)
            header_lines = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            status_line = STATUS_LINE[response.status_code]
            self.transport.write(b"%s%sconnection: close\r\n\r\n%s" % (status_line, header_lines, response.body))
        self.transport.close()


def _build_header_error() -> HeadersTooLargeError:
    return HeadersTooLargeError(
        f"the URL and headers exceed the limit of {MAX_HEADER_BYTES // 1024} KiB or {MAX_HEADER_COUNT} headers"
    )
