"""The retry loop, written as a generator without I/O so that the blocking and async clients share it."""

import asyncio
import random
import time
from base64 import b64encode
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tldp_pricing.client.connection_pool import Attempt, HttpResponse, SendResult
from tldp_pricing.client.dispatcher import Dispatcher
from tldp_pricing.client.encoding import encode_json, join_batch, split_by_size
from tldp_pricing.client.exceptions import (
    ClientError,
    PermanentRedirectError,
    ProxyBodyLimitError,
    Unavailable,
    is_body_too_large,
)
from tldp_pricing.client.problems import convert_error_response

T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)
Operation = Generator[Attempt | float, SendResult | None, T]
"""A generator that yields either an attempt, and then receives its `SendResult`, or a delay in seconds."""

_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0


class Transport:
    """Builds, retries and parses requests to the service at `url`.

    Raises `ValueError` if `url` is not an HTTP URL or `api_key` is not valid in a header.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parsed_url = httpx.URL(url)
        except httpx.InvalidURL:
            parsed_url = httpx.URL()
        if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
            # The value is omitted because a URL can contain a password.
            raise ValueError("url must be an http or https URL with a host, such as http://127.0.0.1:8000")
        self.url = parsed_url.copy_with(userinfo=b"")
        self._base_url = str(self.url).rstrip("/")
        self._service_label = f"the pricing service at {self.url.netloc.decode()}"
        self._headers = {"Content-Type": "application/json", "User-Agent": "tldp-pricing-client"}
        if api_key := (api_key or "").strip():
            # httpx also rejects such a header, but its error message would contain the key.
            if not (api_key.isascii() and api_key.isprintable()):
                raise ValueError("api_key is invalid: an API key must contain only printable ASCII characters")
            self._headers["Authorization"] = f"Bearer {api_key}"
        elif parsed_url.userinfo:
            credentials = f"{parsed_url.username}:{parsed_url.password}".encode()
            self._headers["Authorization"] = f"Basic {b64encode(credentials).decode()}"

    def send_request(
        self,
        method: str,
        path: str,
        content: str | None,
        response_type: type[ModelT],
        deadline: float,
        matches_request: Callable[[ModelT], bool] = lambda _: True,
        quote_market: str | None = None,
    ) -> Operation[ModelT]:
        """Send the JSON text `content` and parse the response as `response_type`, retrying with exponential backoff.

        Retries are identical requests, which is safe because every route is idempotent. A response for which
        `matches_request` is false is retried too. `quote_market` permits coalescing; see `Attempt`.

        Raises:
            Unavailable: No attempt succeeded before `deadline`, which is a value of `time.monotonic()`.
            Refused: The service rejected the request.
        """
        attempt = Attempt(method, self._base_url + path, self._headers, content, deadline, quote_market)
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                response = self._parse_response((yield attempt), response_type)
                if not matches_request(response):
                    raise Unavailable(f"the response from {self._service_label} does not match the request; check url")
                return response
            except (PermanentRedirectError, ProxyBodyLimitError):
                raise
            except Unavailable as error:
                # Jitter desynchronizes clients. SystemRandom leaves the caller's seeded generator untouched.
                delay_seconds = error.retry_after + backoff_seconds * random.SystemRandom().uniform(0.5, 1)
                if time.monotonic() + delay_seconds >= deadline:
                    raise
            yield delay_seconds
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def send_batch(
        self,
        path: str,
        field_name: str,
        items: Sequence[T],
        response_type: type[ModelT],
        deadline: float,
        matches_items: Callable[[ModelT, Sequence[T]], bool],
    ) -> Operation[list[ModelT]]:
        """POST `items` in order as the array `field_name`, in as many requests as their size requires.

        A request that is rejected with status 413 is bisected. Returns one response per successful request.
        """
        encoded_items = [encode_json(item) for item in items]

        def send_slice(span: slice) -> Operation[list[ModelT]]:
            content = join_batch(field_name, encoded_items[span])
            try:
                response = yield from self.send_request(
                    "POST", path, content, response_type, deadline, lambda body: matches_items(body, items[span])
                )
                return [response]
            except ClientError as error:
                if not is_body_too_large(error) or span.stop - span.start == 1:
                    raise
            middle = (span.start + span.stop) // 2
            return (yield from send_slice(slice(span.start, middle))) + (
                yield from send_slice(slice(middle, span.stop))
            )

        responses = []
        for span in split_by_size(encoded_items):
            responses += yield from send_slice(span)
        return responses

    def _parse_response(self, response: SendResult | None, response_type: type[ModelT]) -> ModelT:
        if not isinstance(response, HttpResponse):
            raise Unavailable(f"no response from {self._service_label}: {response!r}") from response
        if not httpx.codes.is_success(response.status_code):
            raise convert_error_response(response, self._service_label)
        try:
            return response_type.model_validate_json(response.content)
        except ValidationError as error:
            raise Unavailable(f"invalid response body from {self._service_label}; check url") from error


def run_operation(operation: Operation[T], dispatcher: Dispatcher) -> T:
    """Perform the requests and delays of `operation` with `dispatcher`, and return its result."""
    send_result: SendResult | None = None
    while True:
        try:
            step = operation.send(send_result)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if isinstance(step, Attempt):
            send_result = dispatcher.send_request(step)
        else:
            time.sleep(step)


async def run_operation_async(operation: Operation[T], dispatcher: Dispatcher) -> T:
    """Await the requests and delays of `operation` with `dispatcher`, and return its result."""
    send_result: SendResult | None = None
    while True:
        try:
            step = operation.send(send_result)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if isinstance(step, Attempt):
            send_result = await dispatcher.send_request_async(step)
        else:
            await asyncio.sleep(step)
