"""Coalescing of concurrent `POST /quote` requests into `POST /quote/batch`.

It operates on single attempts, below the retry loop. Each call therefore keeps its own quote id, deadline, retries and
fallback price, and receives a result of the same form as if its request had been sent alone.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from pydantic_core import from_json, to_json

from tldp_pricing.client.connection_pool import Attempt, ConnectionPool, HttpResponse, SendResult
from tldp_pricing.client.encoding import join_batch, split_by_size
from tldp_pricing.client.worker_pool import WorkerPool

MAX_DELAY_SECONDS = 0.002
"""A request waits for the preceding one to complete, until this long after that one was sent."""
_MAX_ITEM_BYTES = 16 * 2**10
"""A larger request is sent alone, so that the size limit of `POST /quote` applies regardless of concurrency."""
_SPLIT_PART_COUNT = 8
"""Isolates one invalid request among 1,000 in four round trips. If all are invalid, it adds few requests."""
_TRANSIENT_STATUS_CODES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.GATEWAY_TIMEOUT,
)
"""These never depend on a batch's items. Status 503 can: it is also the response for a market without a model."""


class Call(NamedTuple):
    """An attempt and its future, which the caller cancels when it stops waiting."""

    attempt: Attempt
    future: Future[SendResult]


class Coalescer:
    """Sends calls in worker threads. Quote requests that accumulate behind another one are sent as one batch."""

    def __init__(self, workers: WorkerPool, connections: ConnectionPool) -> None:
        self._workers, self._connections = workers, connections
        self._lock = threading.Lock()
        self._pending_calls: list[Call] = []
        self._previous_send_time, self._previous_completion = 0.0, threading.Event()
        self._previous_completion.set()

    def submit_attempt(self, attempt: Attempt) -> Future[SendResult]:
        """Return the future result of `attempt`. If the future is cancelled in time, the request is not sent."""
        call = Call(attempt, Future())
        if attempt.quote_market is None or len(attempt.content or "") > _MAX_ITEM_BYTES:
            self._submit_calls([call])
            return call.future
        with self._lock:
            self._pending_calls.append(call)
            is_first_call = len(self._pending_calls) == 1
        if is_first_call:
            self._workers.submit_task(self._send_pending_calls)
        return call.future

    def _send_pending_calls(self) -> None:
        self._previous_completion.wait(self._previous_send_time + MAX_DELAY_SECONDS - time.monotonic())
        completion = threading.Event()
        with self._lock:
            calls, self._pending_calls = self._pending_calls, []
            self._previous_send_time, self._previous_completion = time.monotonic(), completion
        first_span, *other_spans = split_by_size([call.attempt.content or "" for call in calls])
        for span in other_spans:
            self._submit_calls(calls[span])
        self._send_calls(calls[first_span], completion)

    def _submit_calls(self, calls: Sequence[Call]) -> None:
        self._workers.submit_task(partial(self._send_calls, calls))

    def _send_calls(self, calls: Sequence[Call], completion: threading.Event | None = None) -> None:
        """Send the calls that are not cancelled in one request, and set `completion` before any caller resumes."""
        calls = [call for call in calls if not call.future.cancelled()]
        result = self._connections.perform_attempt(_merge_attempts(calls)) if calls else None
        if completion:
            completion.set()
        if result is None:
            return
        if len(calls) == 1 or isinstance(result, Exception):
            _set_results(calls, [result] * len(calls))
        elif responses := _split_response(result, len(calls)):
            _set_results(calls, responses)
        elif groups := _partition_calls(calls, result.status_code):
            for group in groups:
                self._submit_calls(group)
        else:
            _set_results(calls, [result] * len(calls))


def _set_results(calls: Sequence[Call], results: Sequence[SendResult]) -> None:
    for call, result in zip(calls, results, strict=True):
        with suppress(InvalidStateError):  # The call was cancelled while its request was in flight.
            call.future.set_result(result)


def _merge_attempts(calls: Sequence[Call]) -> Attempt:
    first_attempt = calls[0].attempt
    if len(calls) == 1:
        return first_attempt
    return first_attempt._replace(
        url=f"{first_attempt.url}/batch",
        content=join_batch("quotes", (call.attempt.content or "" for call in calls)),
        deadline=max(call.attempt.deadline for call in calls),
    )


def _split_response(response: HttpResponse, quote_count: int) -> list[HttpResponse] | None:
    """Return one response per quote, or None unless `response` is a successful batch of `quote_count` quotes."""
    if response.status_code == HTTPStatus.OK:
        with suppress(ValueError, LookupError, TypeError):
            if len(quotes := from_json(response.content)["quotes"]) == quote_count:
                return [HttpResponse(response.status_code, response.headers, to_json(quote)) for quote in quotes]
    return None


def _partition_calls(calls: Sequence[Call], status_code: int) -> list[Sequence[Call]]:
    """Return the groups in which to resend a batch that failed with `status_code`, or none if it applies to each call.

    One market or one request can fail a whole batch. Resending is safe, because every request has a quote id.
    """
    if status_code in _TRANSIENT_STATUS_CODES:
        return []
    calls_by_market: dict[str | None, list[Call]] = {}
    for call in calls:
        calls_by_market.setdefault(call.attempt.quote_market, []).append(call)
    if len(calls_by_market) > 1:
        return list(calls_by_market.values())
    if status_code == HTTPStatus.SERVICE_UNAVAILABLE:
        return []
    return [calls[start::_SPLIT_PART_COUNT] for start in range(min(len(calls), _SPLIT_PART_COUNT))]
