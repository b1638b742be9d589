"""Middleware for every request: authentication, body size limits, latency metrics and the fast checkout routes."""

import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, NamedTuple, cast

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tldp_pricing import schemas
from tldp_pricing.api import auth, error_handlers, routes
from tldp_pricing.api.metrics import Metrics
from tldp_pricing.api.request_body import MAX_BATCH_BODY_BYTES, MAX_BODY_BYTES, SMALL_BODY_BYTES, BodyReader
from tldp_pricing.errors import TldpError
from tldp_pricing.service import Service

_BATCH_PATHS = ("/quote/batch", "/feedback/batch", "/quotes/shown")
_HEALTH_PATHS = ("/healthz", "/readyz")
_STATUS_OK = HTTPStatus.OK.value


class _FastRoute(NamedTuple):
    request_model: type[BaseModel]
    endpoint: Callable[..., Awaitable[BaseModel]]


# POST routes by (path, query string). They bypass FastAPI, whose routing and parsing cost more than pricing does.
_FAST_ROUTES = {
    ("/quote", b""): _FastRoute(schemas.Ask, routes.create_quote),
    ("/quote/batch", b""): _FastRoute(schemas.Asks, routes.create_quote_batch),
    ("/quote/set", b""): _FastRoute(schemas.QuoteSetRequest, routes.create_quote_set),
    ("/quotes/shown", b""): _FastRoute(schemas.QuoteIds, routes.mark_quotes_shown),
    ("/feedback", b""): _FastRoute(schemas.Feedback, routes.record_feedback),
    ("/feedback", b"wait=true"): _FastRoute(schemas.Feedback, partial(routes.record_feedback, wait=True)),
    ("/feedback/batch", b""): _FastRoute(schemas.Feedbacks, routes.record_feedback_batch),
    ("/feedback/batch", b"wait=true"): _FastRoute(schemas.Feedbacks, partial(routes.record_feedback_batch, wait=True)),
}


class RequestMiddleware:
    """Wraps `app`, and authenticates its requests with `keys`. It stores the caller's role in `scope["role"]`."""

    def __init__(self, app: FastAPI, keys: auth.ApiKeys) -> None:
        self._app, self._keys, self._body_reader = app, keys, BodyReader()
        self._path_roots = {(route.path or "/").split("/")[1] for route in iter_route_contexts(app.routes)}

    # Cached, because every read of `app.state` raises and handles an AttributeError. The lifespan sets both.
    @cached_property
    def _service(self) -> Service:
        return cast(Service, self._app.state.service)

    @cached_property
    def _metrics(self) -> Metrics:
        return cast(Metrics, self._app.state.metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_at, method, path = time.perf_counter(), scope["method"], scope["path"]
        fast_route = _FAST_ROUTES.get((path, scope["query_string"])) if method == "POST" else None
        body = b""
        try:
            headers = dict(scope["headers"])
            if method == "GET" and self._is_unknown_page(path, headers):
                path = scope["path"] = "/dashboard/not-found"
            max_bytes = SMALL_BODY_BYTES  # A caller without a key cannot occupy the memory for large bodies.
            if path not in _HEALTH_PATHS:
                scope["role"] = auth.authenticate_request(self._keys, headers, scope["http_version"])
                # The dashboard also accepts a session cookie, so it authorizes its own requests.
                if not _is_dashboard_path(path):
                    auth.authorize_request(scope["role"], method, path)
                    is_batch = path in _BATCH_PATHS or path.endswith("/inventory")
                    max_bytes = MAX_BATCH_BODY_BYTES if is_batch else MAX_BODY_BYTES
            body = await self._body_reader.read_body(receive, headers, max_bytes)
            if fast_route:
                status_code = await self._serve_fast_route(fast_route, body, send)
            else:
                status_code = await self._forward_request(scope, body, receive, send)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = error_handlers.build_error_response(error)
            status_code = response.status_code
            await response(scope, receive, send)
        finally:
            self._body_reader.release_body(body)
        route_label = path if fast_route else getattr(scope.get("route"), "path", "other")
        histogram = self._metrics.get_latency_histogram(route_label, status_code)
        histogram.observe(time.perf_counter() - started_at)
        return None

    def _is_unknown_page(self, path: str, headers: dict[bytes, bytes]) -> bool:
        """Return True if a browser navigates to `path`, and no route starts with its first segment."""
        root = path.removeprefix("/").partition("/")[0]
        return root not in self._path_roots and headers.get(b"accept", b"").startswith(b"text/html")

    async def _serve_fast_route(self, route: _FastRoute, body: bytes, send: Send) -> int:
        """Validate `body`, call the endpoint directly and send its response. Return the status code."""
        try:
            request = route.request_model.__pydantic_validator__.validate_json(body)
        except ValidationError as error:
            raise error_handlers.convert_validation_error(error, route.request_model) from None
        response = await route.endpoint(request, self._service)
        content = response.__pydantic_serializer__.to_json(response)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": _STATUS_OK, "headers": headers})
        await send({"type": "http.response.body", "body": content})
        return _STATUS_OK

    async def _forward_request(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> int:
        """Pass the request and its buffered `body` to FastAPI. Return the status code."""
        if body and not _is_dashboard_path(scope["path"]):
            _validate_json(body)
            # As on the fast routes, the body is parsed as JSON regardless of its Content-Type.
            other_headers = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*other_headers, (b"content-type", b"application/json")]
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]
        response_start: dict[str, Any] = {}

        async def receive_message() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        async def send_message(message: Message) -> None:
            response_start.setdefault("status", message.get("status"))
            await send(message)

        try:
            await self._app(scope, receive_message, send_message)
        except Exception:
            # Starlette re-raises an exception after the error handler has logged it and sent the response.
            if not response_start:
                raise
        return int(response_start["status"])


def _is_dashboard_path(path: str) -> bool:
    return path in ("/", "/dashboard") or path.startswith("/dashboard/")


def _validate_json(body: bytes) -> None:
    """Reject deep nesting and unpaired surrogates, as the fast routes do. FastAPI's parser accepts both."""
    try:
        from_json(body)
    except ValueError as error:
        raise TldpError(f"the body: Invalid JSON: {error}") from None
