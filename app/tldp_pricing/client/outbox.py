"""In-memory queues of feedback and shown quote ids, which a background thread sends in batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tldp_pricing import schemas
from tldp_pricing.client.dispatcher import Dispatcher
from tldp_pricing.client.exceptions import Refused, Unavailable
from tldp_pricing.client.responses import FeedbackBatchResponse, Receipt
from tldp_pricing.client.transport import Operation, Transport, run_operation

MAX_QUEUE_SIZE = 200_000
_FLUSH_INTERVAL_SECONDS = 0.1
_MIN_RETRY_DELAY_SECONDS = 0.5
_STORED_STATUSES = ("recorded", "duplicate", "late", "amended")

logger = logging.getLogger("tldp_pricing.client")


def send_feedback_batch(
    transport: Transport, batch: Sequence[schemas.Feedback], timeout_seconds: float, *, wait: bool = False
) -> Operation[list[Receipt]]:
    """Return one receipt per item of `batch`. A response without a receipt for each item counts as a failure."""

    def matches_items(response: FeedbackBatchResponse, items: Sequence[schemas.Feedback]) -> bool:
        return [receipt.quote_id for receipt in response.results] == [item.quote_id for item in items]

    path, deadline = "/feedback/batch" + "?wait=true" * wait, time.monotonic() + timeout_seconds
    responses = yield from transport.send_batch(path, "feedback", batch, FeedbackBatchResponse, deadline, matches_items)
    return [receipt for response in responses for receipt in response.results]


class Outbox:
    """Retains each queued item until the service returns its receipt or rejects that item as invalid.

    The sender thread runs only while a queue is not empty. It makes one final attempt after the main thread exits.
    """

    def __init__(self, transport: Transport, dispatcher: Dispatcher, timeout_seconds: float) -> None:
        self._transport, self._dispatcher, self._timeout_seconds = transport, dispatcher, timeout_seconds
        self._shown_queue: deque[str] = deque()
        self._feedback_queue: deque[schemas.Feedback] = deque()
        self._thread_lock, self._send_lock = threading.Lock(), threading.Lock()
        self._is_thread_running = False
        self._close_event = threading.Event()

    def enqueue_shown_ids(self, quote_ids: Iterable[str]) -> None:
        """Queue `quote_ids` to be marked as shown. Ids beyond `MAX_QUEUE_SIZE` are dropped with a warning."""
        self._shown_queue.extend(islice(quote_ids, max(MAX_QUEUE_SIZE - len(self._shown_queue), 0)))
        if len(self._shown_queue) >= MAX_QUEUE_SIZE:
            logger.warning("the queue of shown quotes is full (%d ids); further quotes will be voided", MAX_QUEUE_SIZE)
        self._ensure_thread_running()

    def enqueue_feedback(self, feedback: schemas.Feedback) -> None:
        """Queue `feedback`. Raises `Unavailable` if the queue already has `MAX_QUEUE_SIZE` items."""
        if len(self._feedback_queue) >= MAX_QUEUE_SIZE:
            raise Unavailable(f"the feedback queue is full ({MAX_QUEUE_SIZE:,} items); retry when the service is up")
        self._feedback_queue.append(feedback)
        self._ensure_thread_running()

    def flush_queues(self) -> None:
        """Send the queued items. On `Unavailable`, unsent items stay queued."""
        with self._send_lock:
            # Feedback is sent first, because a shown quote without feedback would expire as no sale.
            for queue in (self._feedback_queue, self._shown_queue):
                # The batch count is fixed in advance, so the loop ends even while other threads enqueue.
                for _ in range(0, len(queue), schemas.MAX_BATCH_SIZE):
                    self._send_first_items(queue, min(len(queue), schemas.MAX_BATCH_SIZE))

    def close(self) -> None:
        """Send the queued items, and log those that cannot be delivered."""
        self._close_event.set()
        try:
            self.flush_queues()
        except Unavailable as error:
            self._discard_undelivered_items(error)

    def _ensure_thread_running(self) -> None:
        with self._thread_lock:
            if not self._is_thread_running and (self._feedback_queue or self._shown_queue):
                # If no thread can start, the items stay queued for the next call, `flush_queues` or `close`.
                with suppress(RuntimeError):
                    threading.Thread(target=self._run_sender_loop, name="tldp-outbox", daemon=False).start()
                    self._is_thread_running = True

    def _run_sender_loop(self) -> None:
        delay_seconds, is_failing = _FLUSH_INTERVAL_SECONDS, False
        while not self._close_event.wait(delay_seconds):
            is_exiting = not threading.main_thread().is_alive()
            try:
                self.flush_queues()
                delay_seconds, is_failing = _FLUSH_INTERVAL_SECONDS, False
            except Unavailable as error:
                if not is_failing:
                    logger.warning("background delivery failed and will be retried: %s", error)
                delay_seconds = max(min(error.retry_after, self._timeout_seconds), _MIN_RETRY_DELAY_SECONDS)
                is_failing = True
                if is_exiting:
                    self._discard_undelivered_items(error)
            with self._thread_lock:
                if not (self._feedback_queue or self._shown_queue):
                    self._is_thread_running = False
                    return

    def _send_first_items(self, queue: deque[Any], item_count: int) -> None:
        """Send the first `item_count` items of `queue`, and remove those that were delivered or are invalid."""
        batch = [queue[index] for index in range(item_count)]
        try:
            if queue is self._shown_queue:
                self._send_shown_ids(batch)
            else:
                self._send_feedback(batch)
        except Refused as error:
            if error.problem_name != "invalid-request":
                # The cause is not in the items, and may end: for example, a key during its rotation.
                raise Unavailable(f"the queued items were not accepted: {error}") from error
            if item_count > 1:
                # One invalid item fails the whole batch, so bisect it to deliver the valid items.
                self._send_first_items(queue, item_count // 2)
                self._send_first_items(queue, item_count - item_count // 2)
                return
            if queue is self._shown_queue:
                logger.error("quote %r could not be marked as shown: %s", batch[0], error)
            else:
                logger.error("feedback was rejected: %s: %s", error, batch[0].model_dump_json())
        for _ in batch:
            queue.popleft()

    def _send_shown_ids(self, quote_ids: list[str]) -> None:
        operation = self._transport.send_batch(
            "/quotes/shown",
            "quote_ids",
            quote_ids,
            schemas.Shown,
            time.monotonic() + self._timeout_seconds,
            lambda response, items: response.shown + len(response.unknown) == len(items),
        )
        run_operation(operation, self._dispatcher)

    def _send_feedback(self, batch: list[schemas.Feedback]) -> None:
        receipts = run_operation(send_feedback_batch(self._transport, batch, self._timeout_seconds), self._dispatcher)
        for feedback, receipt in zip(batch, receipts, strict=True):
            if receipt.status not in _STORED_STATUSES:
                logger.error("feedback received status %r: %s", receipt.status, feedback.model_dump_json())
            for warning in receipt.warnings:
                logger.warning("feedback on quote %r: %s", receipt.quote_id, warning)

    def _discard_undelivered_items(self, error: Unavailable) -> None:
        with self._send_lock:
            # Items are removed one at a time, because other threads may still enqueue.
            while self._feedback_queue:
                feedback = self._feedback_queue.popleft()
                logger.error("feedback was never delivered; send it again: %s", feedback.model_dump_json())
            if self._shown_queue:
                logger.warning(
                    "%d quotes were not marked as shown and will be voided: %s", len(self._shown_queue), error
                )
            self._shown_queue.clear()
