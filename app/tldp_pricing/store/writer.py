"""Group commit: one thread performs all writes of a process, and batches queued jobs into one durable transaction."""

import asyncio
import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.store.database import STORE_ERRORS, CorruptStoreError, Store, Transaction, to_unavailable_error
from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS

T = TypeVar("T")
R = TypeVar("R")

MAX_PENDING_ROWS = 20_000
"""Limit on queued rows. A job that would exceed it is rejected with 503."""
_MAX_BATCH_ROWS = 2000
"""No further job is added to a batch once it has this many rows."""
_JOB_TIMEOUT_SECONDS = 2 * STORE_TIMEOUT_SECONDS
"""One store timeout in the queue plus one in the transaction."""
_TIMER_RESOLUTION_SECONDS = 1
"""Jobs submitted within this interval share one timeout timer."""
_MAX_IDLE_WAIT_SECONDS = 0.01
"""How long the next batch waits for the event loop to become idle."""
_IDLE_ITERATION_COUNT = 4
"""The event loop is idle after this many iterations without a new job: the number from a result to the next request."""
_CHECKPOINT_TIMEOUT_MILLISECONDS = 5
"""How long one checkpoint attempt waits for readers. Writes are blocked meanwhile."""
_CHECKPOINT_RETRY_INTERVAL_SECONDS = 0.02

logger = logging.getLogger(__name__)

BatchHandler = Callable[[Transaction, list[T]], Sequence[R | TldpError]]
"""Processes a batch of payloads, and returns one result or error each. A rejected payload must have no side effects."""


class _Job(NamedTuple):
    handler: BatchHandler[Any, Any]
    payload: Any
    row_count: int
    submitted_at: float
    """In `time.monotonic` seconds."""
    future: asyncio.Future[Any] | concurrent.futures.Future[Any]


class _MaintenanceJob(NamedTuple):
    """An operation that SQLite rejects inside a transaction."""

    operation: Callable[[sa.Connection], Any]
    future: concurrent.futures.Future[Any]


class Writer:
    """The write queue for `store`, and the thread that commits it. The constructor starts the thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: SimpleQueue[_Job | _MaintenanceJob | None] = SimpleQueue()
        self._connection: sa.Connection | None = None
        self._checkpoint_lock = threading.Lock()
        # Each counter is written by only one thread, so neither needs a lock.
        self._submitted_row_count = self._completed_row_count = 0
        self._pending_futures: dict[asyncio.Future[Any] | concurrent.futures.Future[Any], float] = {}
        """The submission time of each unresolved job of the event loop, which is the only thread that changes it."""
        self._timer_started_at = -math.inf
        self._batch_started_at: float | None = None
        self._has_failed = False
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._process_queue, name="writer", daemon=True)
        self._thread.start()

    @property
    def pending_row_count(self) -> int:
        return self._submitted_row_count - self._completed_row_count

    @property
    def is_stalled(self) -> bool:
        """Whether the current batch has exceeded the store timeout."""
        started_at = self._batch_started_at
        return started_at is not None and time.monotonic() - started_at > STORE_TIMEOUT_SECONDS

    @property
    def is_healthy(self) -> bool:
        return not self._has_failed and not self.is_stalled and not self._store.corruption_message

    def submit_job(self, handler: BatchHandler[T, R], payload: T, row_count: int) -> asyncio.Future[R]:
        """Queue `payload` for `handler`, and return a future that resolves after the commit. Event loop only.

        `row_count` counts towards `MAX_PENDING_ROWS`. Raises `UnavailableError` if the queue is full or stalled.
        """
        if self.pending_row_count + row_count > MAX_PENDING_ROWS or self.is_stalled:
            raise _build_overload_error()
        self._submitted_row_count += row_count
        self._event_loop = asyncio.get_running_loop()
        future = self._event_loop.create_future()
        self._queue.put(job := _Job(handler, payload, row_count, time.monotonic(), future))
        self._schedule_timeout(future, job.submitted_at)
        return future

    def run_transaction(self, operation: Callable[[Transaction], R]) -> R:
        """Run `operation` in its own transaction, and return its result after the commit.

        Blocks, so it must not be called from the event loop. Raises `UnavailableError` if the store fails.
        """
        future: concurrent.futures.Future[R] = concurrent.futures.Future()
        self._queue.put(_Job(lambda transaction, _: [operation(transaction)], None, 0, time.monotonic(), future))
        return future.result()

    def truncate_wal(self, on_truncated: Callable[[sa.Connection], bool] = lambda _: True) -> None:
        """Checkpoint SQLite's write-ahead log and truncate it, so that neither file retains overwritten pages.

        `on_truncated` runs before this process's next write, and returns False to have the checkpoint repeated.
        Blocks, and does nothing on PostgreSQL. Raises `UnavailableError` if the store fails, or if another
        connection's transaction blocks the checkpoint for the store timeout.
        """
        if self._store.is_postgresql:
            return
        deadline = time.monotonic() + STORE_TIMEOUT_SECONDS
        with self._checkpoint_lock:  # Concurrent retry loops would leave no time for writes.
            while time.monotonic() < deadline:
                if self.run_maintenance(lambda connection: _try_truncate_wal(connection) and on_truncated(connection)):
                    return
                time.sleep(_CHECKPOINT_RETRY_INTERVAL_SECONDS)
        raise UnavailableError(
            "the deleted data is still in the store's files, because another connection, such as a backup, has an "
            "open transaction. Retry the same request after it has finished."
        )

    def run_maintenance(self, operation: Callable[[sa.Connection], R]) -> R:
        """Like `run_transaction`, but run `operation` on the writer's connection outside a transaction."""
        future: concurrent.futures.Future[R] = concurrent.futures.Future()
        self._queue.put(_MaintenanceJob(operation, future))
        return future.result()

    def close(self) -> None:
        """Commit the queued jobs and stop the thread, waiting at most the job timeout."""
        self._queue.put(None)
        self._thread.join(_JOB_TIMEOUT_SECONDS)

    def _schedule_timeout(self, future: asyncio.Future[Any], submitted_at: float) -> None:
        """Fail `future` after the job timeout, so that a store that hangs in a transaction cannot block a request."""
        if submitted_at - self._timer_started_at > _TIMER_RESOLUTION_SECONDS:
            self._timer_started_at = submitted_at
            delay_seconds = _JOB_TIMEOUT_SECONDS + _TIMER_RESOLUTION_SECONDS
            future.get_loop().call_later(delay_seconds, self._fail_futures, submitted_at + _TIMER_RESOLUTION_SECONDS)
        self._pending_futures[future] = submitted_at

    def _fail_futures(self, max_submitted_at: float) -> None:
        message = f"the store did not respond within {_JOB_TIMEOUT_SECONDS} s. Retry the same request shortly."
        for future, submitted_at in self._pending_futures.items():
            if submitted_at <= max_submitted_at and not future.done():
                future.set_exception(UnavailableError(message))

    def _process_queue(self) -> None:
        is_stopping = False
        while not is_stopping:
            batches: dict[BatchHandler[Any, Any], list[_Job]] = {}
            maintenance_job, row_count = None, 0
            while not batches or (row_count < _MAX_BATCH_ROWS and not self._queue.empty()):
                if (job := self._queue.get()) is None:
                    is_stopping = True
                    break
                if isinstance(job, _MaintenanceJob):
                    maintenance_job = job
                    break
                row_count += job.row_count
                batches.setdefault(job.handler, []).append(job)
            # One transaction per handler: each acquires all its locks in one sorted step, which prevents deadlocks.
            for jobs in batches.values():
                self._process_batch(jobs)
            self._completed_row_count += row_count
            if maintenance_job:
                self._process_maintenance_job(maintenance_job)
            elif self._event_loop and row_count and (row_count > 1 or not self._queue.empty()):
                self._wait_for_idle_loop(self._event_loop)
        if self._connection:
            self._connection.close()

    def _wait_for_idle_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Block until `loop` has sent the responses of the last batch, and submitted the requests that have arrived.

        Both threads need the GIL, so running them concurrently would only make batches smaller and evict CPU caches.
        """
        is_idle = threading.Event()
        deadline = time.monotonic() + _MAX_IDLE_WAIT_SECONDS

        def check_idle(row_count: int, idle_count: int) -> None:
            idle_count = idle_count + 1 if row_count == self._submitted_row_count else 0
            if idle_count < _IDLE_ITERATION_COUNT and time.monotonic() < deadline:
                loop.call_soon(check_idle, self._submitted_row_count, idle_count)
            else:
                is_idle.set()

        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(check_idle, -1, 0)
            is_idle.wait(_MAX_IDLE_WAIT_SECONDS)

    @contextmanager
    def _acquire_connection(self) -> Iterator[sa.Connection]:
        """Yield the same connection until an operation fails, so that readers cannot exhaust the writer's pool.

        Before SQLite 3.51.3, a checkpoint that is concurrent with another connection's write can also corrupt the file.
        """
        connection = self._connection or self._open_connection()
        self._connection = None
        try:
            yield connection
        except BaseException:
            with closing(connection):
                connection.rollback()  # After a failed commit, `close` alone would skip the pool's rollback.
            raise
        self._connection = connection

    def _open_connection(self) -> sa.Connection:
        connection = self._store.engine.connect()
        if not self._store.is_postgresql:
            # A multi-row statement journals the pages that it changes, by default in a new temporary file.
            connection.exec_driver_sql("PRAGMA temp_store = MEMORY").close()
        return connection

    def _process_maintenance_job(self, job: _MaintenanceJob) -> None:
        self._batch_started_at = time.monotonic()
        try:
            with self._acquire_connection() as connection:
                result = job.operation(connection)
                connection.commit()
            job.future.set_result(result)
        except Exception as error:
            job.future.set_exception(to_unavailable_error(error) if isinstance(error, STORE_ERRORS) else error)
        self._batch_started_at = None

    def _process_batch(self, jobs: list[_Job]) -> None:
        self._batch_started_at = now = time.monotonic()
        if timed_out_jobs := [job for job in jobs if now - job.submitted_at > STORE_TIMEOUT_SECONDS]:
            self._deliver_results(timed_out_jobs, [_build_overload_error() for _ in timed_out_jobs])
            jobs = [job for job in jobs if now - job.submitted_at <= STORE_TIMEOUT_SECONDS]
        results = self._commit_batch(jobs) if jobs else []
        self._batch_started_at = None
        self._deliver_results(jobs, results)

    def _deliver_results(self, jobs: list[_Job], results: Sequence[Any]) -> None:
        """Resolve the futures of `jobs` with a single event loop wake-up."""

        def resolve_futures() -> None:
            for job, result in zip(jobs, results, strict=True):
                self._pending_futures.pop(job.future, None)
                if job.future.done():
                    continue
                if isinstance(result, Exception):
                    job.future.set_exception(result)
                else:
                    job.future.set_result(result)

        if jobs and isinstance(future := jobs[0].future, asyncio.Future):
            if not future.get_loop().is_closed():
                future.get_loop().call_soon_threadsafe(resolve_futures)
        else:
            resolve_futures()

    def _commit_batch(self, jobs: list[_Job], *, can_retry: bool = True) -> Sequence[Any]:
        try:
            with self._acquire_connection() as connection:
                results = jobs[0].handler(self._store.begin_write(connection), [job.payload for job in jobs])
                connection.commit()
        except (*STORE_ERRORS, CorruptStoreError) as error:
            if not self._has_failed:
                logger.error("a write failed: %s", to_unavailable_error(error))
            self._has_failed = True
            return [to_unavailable_error(error) for _ in jobs]
        except Exception as error:
            # Retry each job separately, so that one job's exception, or an id conflict with another replica,
            # does not fail the rest of the batch.
            if len(jobs) > 1 or (can_retry and isinstance(error, sa.exc.IntegrityError)):
                return [self._commit_batch([job], can_retry=len(jobs) > 1)[0] for job in jobs]
            return [error]
        self._has_failed = False
        return results


def _try_truncate_wal(connection: sa.Connection) -> bool:
    with _override_pragma(connection, "busy_timeout", _CHECKPOINT_TIMEOUT_MILLISECONDS):
        is_busy, _, _ = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()
    return not is_busy


def vacuum_file(connection: sa.Connection) -> None:
    """Rewrite a SQLite store's file. It must run as a maintenance operation."""
    # VACUUM writes a temporary copy of the whole database, which may not fit in memory.
    with _override_pragma(connection, "temp_store", "FILE"):
        connection.exec_driver_sql("VACUUM").close()


@contextmanager
def _override_pragma(connection: sa.Connection, name: str, value: int | str) -> Iterator[None]:
    previous_value = connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
    connection.exec_driver_sql(f"PRAGMA {name} = {value}").close()
    try:
        yield
    finally:
        connection.exec_driver_sql(f"PRAGMA {name} = {previous_value}").close()


def _build_overload_error() -> UnavailableError:
    return UnavailableError("too many writes are queued for the store. Retry the same request shortly.")
