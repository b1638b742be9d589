"""A child process for slow jobs. In a thread, a job would contend for the GIL and a crash would end the service."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from tldp_pricing.clock import Clock
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.logs import configure_logging
from tldp_pricing.store import blobs
from tldp_pricing.store.database import CorruptStoreError, Store
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.result_transfer import ExportedResult, export_result, import_result, read_next_chunk

ResultT = TypeVar("ResultT")

_HEARTBEAT_INTERVAL_SECONDS = 1
_NICE_INCREMENT = 5
"""Lowers the child's scheduling priority, so that quotes take precedence over jobs."""

log = logging.getLogger(__name__)


class WorkerProcess:
    """A child process that starts with the first job and exits with its parent, even after SIGKILL."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self._blob_ids: list[str] = []
        self._pool: ProcessPoolExecutor | None = None
        # Nothing is sent. The child reads end-of-file when the parent closes its end or exits.
        self._child_pipe_end, self._parent_pipe_end = multiprocessing.Pipe(duplex=False)

    def run_job(
        self, job: Callable[[Store, Any], ResultT], argument: Any, *, on_heartbeat: Callable[[], object]
    ) -> ResultT:
        """Return `job(store, argument)`, computed in the child. `on_heartbeat` is called once a second until then.

        Large values of the result are uploaded as blobs, so call `release_blobs` after saving or discarding it.
        Raises the job's exception, or BrokenExecutor if the child exits; the next job then starts a new child.
        """
        if self._pool is None:
            self._pool = _create_pool(1, self._child_pipe_end)
        try:
            with _block_signals():
                future = self._pool.submit(_execute_and_export, job, self._store.url, self._store.clock, argument)
            while not wait([future], timeout=_HEARTBEAT_INTERVAL_SECONDS).done:
                on_heartbeat()
            exported = future.result()
            if exported.chunk_counts:
                self._upload_blobs(self._pool, exported.chunk_counts, on_heartbeat)
            return cast(ResultT, import_result(exported))
        except CorruptStoreError as error:
            self._store.corruption_message = str(error)
            raise
        except BrokenExecutor:
            self._pool = None
            raise

    def release_blobs(self) -> None:
        """Schedule the uploaded blobs that were not attached for deletion. If that fails, their leases expire."""
        blob_ids, self._blob_ids = self._blob_ids, []
        if blob_ids:
            with contextlib.suppress(UnavailableError):
                self._writer.run_transaction(partial(blobs.release_leases, blob_ids=blob_ids))

    def close(self) -> None:
        """Terminate the child, abandoning any running job."""
        self._parent_pipe_end.close()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _upload_blobs(
        self, pool: ProcessPoolExecutor, chunk_counts: Mapping[str, int], on_heartbeat: Callable[[], object]
    ) -> None:
        self._blob_ids = list(chunk_counts)
        self._writer.run_transaction(partial(blobs.create_blobs, blob_ids=self._blob_ids))
        heartbeat_at = time.monotonic()
        for blob_id, chunk_count in chunk_counts.items():
            for chunk_index in range(chunk_count):
                data = pool.submit(read_next_chunk, blob_id).result()
                self._writer.run_transaction(
                    partial(blobs.insert_chunk, blob_id=blob_id, chunk_index=chunk_index, data=data)
                )
                if time.monotonic() - heartbeat_at >= _HEARTBEAT_INTERVAL_SECONDS:
                    self._writer.run_transaction(partial(blobs.renew_leases, blob_ids=self._blob_ids))
                    on_heartbeat()
                    heartbeat_at = time.monotonic()


def map_in_processes(
    job: Callable[[Store, Any], ResultT], store: Store, arguments: Sequence[Any], process_count: int
) -> list[ResultT]:
    """Return `job(store, argument)` for each of `arguments`, computed in `process_count` temporary child processes.

    Raises the first exception of a job, or BrokenExecutor if a child exits.
    """
    child_pipe_end, parent_pipe_end = multiprocessing.Pipe(duplex=False)
    # The pipe closes first, so that an exception does not wait for the remaining jobs.
    with _create_pool(process_count, child_pipe_end) as pool, parent_pipe_end:
        with _block_signals():
            futures = [pool.submit(_execute_job, job, store.url, store.clock, argument) for argument in arguments]
        results = [future.result() for future in futures]
        pool.shutdown()
    return cast(list[ResultT], results)


def _create_pool(process_count: int, child_pipe_end: Connection) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(process_count, context, initializer=_initialize_child, initargs=(child_pipe_end,))


@contextlib.contextmanager
def _block_signals() -> Iterator[None]:
    """Block SIGINT and SIGHUP. A child spawned here inherits the mask, which protects it until it ignores both."""
    if os.name != "posix":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_child(parent_pipe: Connection) -> None:
    def exit_on_pipe_close() -> None:
        with contextlib.suppress(EOFError):
            parent_pipe.recv()
        os._exit(0)

    configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.nice(_NICE_INCREMENT)
    threading.Thread(target=exit_on_pipe_close, daemon=True).start()


_get_store = cache(Store)


def _execute_and_export(*job_arguments: Any) -> ExportedResult:
    return export_result(_execute_job(*job_arguments))


def _execute_job(job: Callable[[Store, Any], object], database_url: str, clock: Clock, argument: Any) -> object:
    store = _get_store(database_url, clock)
    try:
        return job(store, argument)
    except TldpError:
        raise
    except Exception:
        log.exception("%s failed", job.__name__)  # The pickled exception reaches the parent without its stack frames.
        raise
    finally:
        store.engine.dispose()  # The server may close an idle connection before the next job.
