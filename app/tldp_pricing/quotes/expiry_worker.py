"""The background task that expires quotes, with a grace period for client retries after downtime.

Deadlines are compared with the store's `Clock`. The grace period and stall detection use monotonic time.
"""

import logging
import time
from collections.abc import Collection
from functools import partial

from tldp_pricing.errors import UnavailableError
from tldp_pricing.quotes.deadline_repairer import DeadlineRepairer
from tldp_pricing.quotes.expiry import expire_overdue_quotes
from tldp_pricing.store import quotes
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store
from tldp_pricing.store.deadline_repair import CLOCK_TOLERANCE_SECONDS
from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.model_sync import ModelSync

GRACE_PERIOD_SECONDS = 60
"""Expiry is suspended for this long, or for the market's `window` if shorter, after downtime or a clock step."""
_MARKETS_PER_TRANSACTION = 10

logger = logging.getLogger(__name__)


class ExpiryWorker:
    """Expires overdue quotes. Every replica runs one; the market locks serialize them, so no leader is needed.

    With `has_test_clock` there is no grace period, and `run_iteration` only checks that the store is reachable.
    """

    def __init__(self, store: Store, writer: Writer, model_sync: ModelSync, *, has_test_clock: bool = False) -> None:
        self._has_test_clock = has_test_clock
        self._store, self._writer, self._model_sync = store, writer, model_sync
        self._grace_started_at = self._heartbeat_at = time.monotonic()
        self._clock_offset: float | None = None
        self._deadline_repairer = DeadlineRepairer(writer, model_sync)
        self.is_store_reachable = True

    def start_grace_period(self) -> None:
        """Suspend expiry in every market for the grace period, starting now."""
        self._grace_started_at = time.monotonic()

    def can_expire(self, market_id: int) -> bool:
        """Return True if the grace period of `market_id` has ended and the worker is not stalled."""
        if self._has_test_clock:
            return True
        runtime = self._model_sync.by_id.get(market_id)
        window_seconds = runtime.model.market.window if runtime and runtime.model else GRACE_PERIOD_SECONDS
        now = time.monotonic()
        has_grace_ended = now - self._grace_started_at >= min(GRACE_PERIOD_SECONDS, window_seconds)
        return has_grace_ended and now - self._heartbeat_at <= STORE_TIMEOUT_SECONDS

    def run_iteration(self) -> bool:
        """Run one step for each market with overdue quotes or a backlog, and return True if work remains.

        Raises `UnavailableError` if the store is unreachable.
        """
        try:
            if not self._writer.is_healthy:
                self._probe_writer()
            with self._store.begin_read() as connection:
                real_time = self._store.get_real_time(connection)
                self._detect_clock_step(real_time)
                overdue_ids = quotes.find_overdue_markets(connection, self._store.clock.get_time(connection, real_time))
            self._record_heartbeat()
            is_repair_pending = not self._has_test_clock and self._deadline_repairer.run_iteration()
        except UnavailableError:
            self.is_store_reachable = False
            self.start_grace_period()
            raise
        self.is_store_reachable = True
        if self._has_test_clock:
            return False
        return self.process_markets(self._select_due_markets(overdue_ids)) or is_repair_pending

    def process_all_markets(self) -> None:
        """Block until no market has an overdue quote or a backlog."""
        while self._deadline_repairer.run_iteration():
            continue
        with self._store.begin_read() as connection:
            overdue_ids = quotes.find_overdue_markets(connection, self._store.get_time(connection))
        market_ids = self._select_due_markets(overdue_ids)
        while self.process_markets(market_ids):
            continue

    def process_markets(self, market_ids: Collection[int]) -> bool:
        """Run one expiry step for each of `market_ids`, and return True if any of them needs another."""
        unfinished_ids: set[int] = set()
        for chunk in split_into_chunks(market_ids, _MARKETS_PER_TRANSACTION):
            operation = partial(expire_overdue_quotes, market_ids=chunk, can_expire=self.can_expire)
            unfinished_ids |= self._writer.run_transaction(operation)
            self._record_heartbeat()
        return bool(unfinished_ids)

    def _select_due_markets(self, overdue_ids: Collection[int]) -> list[int]:
        backlog_ids = {runtime.id for runtime in self._model_sync.by_id.values() if runtime.state.has_backlog}
        return sorted(backlog_ids.union(filter(self.can_expire, overdue_ids)))

    def _probe_writer(self) -> None:
        """Rewrite one market's state without expiring any quote, to test whether the store accepts writes again."""
        self.start_grace_period()
        market_ids = list(self._model_sync.by_id)[:1]
        self._writer.run_transaction(partial(expire_overdue_quotes, market_ids=market_ids, can_expire=lambda _: False))
        self.start_grace_period()

    def _record_heartbeat(self) -> None:
        """Start a grace period after a stall: a suspended process or a blocked store accepts no feedback."""
        now = time.monotonic()
        if now - self._heartbeat_at > STORE_TIMEOUT_SECONDS:
            self.start_grace_period()
        self._heartbeat_at = now

    def _detect_clock_step(self, real_time: float) -> None:
        """Start a grace period if `real_time` has stepped, because a forward step would expire quotes prematurely."""
        offset = real_time - time.monotonic()
        step_seconds = 0.0 if self._clock_offset is None else offset - self._clock_offset
        if abs(step_seconds) > CLOCK_TOLERANCE_SECONDS:
            logger.warning(
                "the store's clock stepped by %.0f s; expiry is suspended for the grace period", step_seconds
            )
            self.start_grace_period()
            self._deadline_repairer.reset_progress()
        self._clock_offset = offset
