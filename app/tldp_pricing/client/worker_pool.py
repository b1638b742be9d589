"""The threads that perform the client's I/O, so that a caller can stop waiting at its deadline."""

import _thread
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

MAX_WORKER_COUNT = 100
_IDLE_TIMEOUT_SECONDS = 4.0


class WorkerPool:
    """Runs up to `MAX_WORKER_COUNT` tasks concurrently, and queues the others.

    `ThreadPoolExecutor` is unsuitable: it rejects tasks once the main thread has exited, which is when the outbox makes
    its final attempt, and a thread blocked in name resolution would delay the exit of the process.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._worker_count = self._unfinished_task_count = 0

    def submit_task(self, task: Callable[[], None]) -> None:
        """Run `task` with the caller's context variables, in a worker or, if none can start, in this thread."""
        with self._lock:
            if self._worker_count < min(self._unfinished_task_count + 1, MAX_WORKER_COUNT):
                # Starting a thread fails at the process's thread limit, and during interpreter shutdown.
                with suppress(RuntimeError):
                    # `Thread.start` would block the event loop until the operating system schedules the thread.
                    _thread.start_new_thread(self._run_worker, ())
                    self._worker_count += 1
            if self._worker_count:
                self._unfinished_task_count += 1
                self._tasks.put(partial(contextvars.copy_context().run, task))
                return
        task()

    def close(self) -> None:
        """Stop the workers once the submitted tasks have finished."""
        with self._lock:
            for _ in range(self._worker_count):
                self._tasks.put(None)

    def _run_worker(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except Empty:
                task = None
            if task:
                task()
            with self._lock:
                if task:
                    self._unfinished_task_count -= 1
                elif self._worker_count > self._unfinished_task_count:
                    self._worker_count -= 1
                    return
