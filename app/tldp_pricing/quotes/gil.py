"""Keeps CPU-bound threads from delaying quotes.

A quote releases the GIL at every statement and system call, and then waits one switch interval to get it back from a
busy thread. A short interval would reduce throughput at other times, so it applies only while such a thread runs.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT_INTERVAL_SECONDS = 0.0001

_lock = threading.Lock()
_saved_intervals: list[float] = []
"""One entry per active block. The first is the interval to restore."""


@contextmanager
def shorten_switch_interval() -> Iterator[None]:
    """Use a short switch interval in this process until every concurrent block has ended."""
    with _lock:
        _saved_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SHORT_INTERVAL_SECONDS)
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_saved_intervals.pop())
