"""The circuit breaker of requests that have a fallback price."""

import math
import threading
import time

_MIN_OPEN_SECONDS = 1.0
"""The minimum time after a failure during which no request is sent."""


class CircuitBreaker:
    """Rejects requests while the circuit is open. Afterwards, one caller at a time probes the service."""

    def __init__(self, probe_timeout_seconds: float) -> None:
        self._probe_timeout_seconds = probe_timeout_seconds
        self._lock = threading.Lock()
        self._open_until: float | None = None
        self._last_response_time = -math.inf

    def allow_request(self) -> bool:
        """Return whether the caller may send a request, whose result it must then record."""
        with self._lock:
            if self._open_until is None:
                return True
            if time.monotonic() < self._open_until:
                return False
            self._open_until = time.monotonic() + self._probe_timeout_seconds + _MIN_OPEN_SECONDS
            return True

    def record_response(self) -> None:
        """Close the circuit, because the service responded."""
        with self._lock:
            self._open_until, self._last_response_time = None, time.monotonic()

    def record_failure(self, start_time: float, retry_after_seconds: float) -> None:
        """Open the circuit after the failure of a request that began at `start_time`.

        If the service has responded to another request since then, the cause was a burst of requests and not an
        outage, so only a `Retry-After` header opens the circuit.
        """
        with self._lock:
            if retry_after_seconds or self._last_response_time < start_time:
                self._open_until = time.monotonic() + max(retry_after_seconds, _MIN_OPEN_SECONDS)
