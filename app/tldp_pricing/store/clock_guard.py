"""Detection of a forward step of the store's clock, which would make recent quotes appear old."""

import logging
import threading

MAX_STEP_SECONDS = 60
SUSPENSION_SECONDS = 86_400
"""A step that has lasted this long is accepted as a correction of the clock."""

logger = logging.getLogger(__name__)


class ClockGuard:
    """Compares the store's clock with monotonic time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trusted_offset: float | None = None
        self._stepped_at: float | None = None

    def measure_step(self, real_time: float, monotonic_time: float) -> float:
        """Return the seconds that `real_time` is ahead of the earlier readings, for at most `SUSPENSION_SECONDS`."""
        with self._lock:
            return self._update_offset(real_time - monotonic_time, monotonic_time)

    def _update_offset(self, offset: float, monotonic_time: float) -> float:
        if self._trusted_offset is not None and (step_seconds := offset - self._trusted_offset) > MAX_STEP_SECONDS:
            if self._stepped_at is None:
                self._stepped_at = monotonic_time
                logger.warning(
                    "the store's clock stepped forward by %.0f s; retention and outcome_horizon ignore the step "
                    "for %d s",
                    step_seconds,
                    SUSPENSION_SECONDS,
                )
            if monotonic_time - self._stepped_at < SUSPENSION_SECONDS:
                return step_seconds
        self._trusted_offset, self._stepped_at = offset, None
        return 0.0
