"""The background task that aggregates report totals, adds matured quotes to the lift, and applies retention."""

import math
import time
from collections.abc import Callable
from functools import partial

from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.ledger.aggregation import MAX_BATCH_ROWS, Aggregator
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes.maturity import advance_maturity, has_maturing_quotes
from tldp_pricing.quotes.retention import delete_outdated_quotes, has_outdated_quotes
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.model_sync import MarketRuntime, ModelSync

_MAX_INTERVAL_SECONDS = 30
"""The interval between two passes over a market without a backlog, so that each write covers many quotes."""
_INTERVAL_FRACTION = 0.1
"""The interval is at most this fraction of the market's `outcome_horizon` and `retention`."""


class LedgerWorker:
    """Every replica runs one. The market locks serialize their writes, so no leader is needed."""

    def __init__(self, store: Store, writer: Writer, model_sync: ModelSync, can_expire: Callable[[int], bool]) -> None:
        """`can_expire` returns False during the grace period of a market id, in which no quote is deleted."""
        self._can_expire = can_expire
        self._store, self._writer, self._model_sync = store, writer, model_sync
        self.aggregator = Aggregator(store, writer)
        self._idle_since: dict[int, float] = {}
        self._aggregated_versions: dict[int, int] = {}

    def run_iteration(self) -> bool:
        """Run one step of each task for every market that is due, and return True if work remains."""
        has_pending_work = False
        for runtime in self._model_sync.by_id.values():
            if not self._is_due(runtime):
                continue
            # Set first, so that a market whose step raises an exception does not starve the others.
            self._idle_since[runtime.id] = time.monotonic()
            if self._run_steps(runtime):
                self._idle_since[runtime.id], has_pending_work = -math.inf, True
        return has_pending_work

    def process_all_markets(self) -> bool:
        """Block until no market has a quote that should have matured or been deleted. Return True if one had."""
        has_changes = False
        for runtime in self._model_sync.by_id.values():
            while self._advance_maturity(runtime) or self._apply_retention(runtime):
                has_changes = True
        return has_changes

    def _is_due(self, runtime: MarketRuntime) -> bool:
        state, market = runtime.state, runtime.model.market if runtime.model else None
        durations = (market.outcome_horizon, market.retention) if market else ()
        interval = min([_MAX_INTERVAL_SECONDS, *(_INTERVAL_FRACTION * seconds for seconds in durations if seconds)])
        has_backlog = state.quote_count - state.ledger.aggregated_ordinal >= MAX_BATCH_ROWS
        return has_backlog or time.monotonic() - self._idle_since.get(runtime.id, -math.inf) >= interval

    def _run_steps(self, runtime: MarketRuntime) -> bool:
        version, has_backlog = runtime.version, False
        if self._aggregated_versions.get(runtime.id) != version:
            has_backlog = self.aggregator.run_step(runtime.id)
            if not has_backlog:
                self._aggregated_versions[runtime.id] = version
        return any([has_backlog, self._advance_maturity(runtime), self._apply_retention(runtime)])

    def _advance_maturity(self, runtime: MarketRuntime) -> bool:
        """Run one step if a quote has matured, and return True in that case."""
        if runtime.state.ledger.maturity_ordinal is None:
            return False
        with self._store.begin_read() as connection:
            _, state = read_market_state(connection, runtime.id)
            definition = read_market_definition(connection, runtime.id, state)
            now = self._store.get_trusted_time(connection)
            is_due = has_maturing_quotes(connection, runtime.id, state, definition, now)
        if is_due:
            self._writer.run_transaction(partial(advance_maturity, market_id=runtime.id))
        return is_due

    def _apply_retention(self, runtime: MarketRuntime) -> bool:
        """Run one step if a quote is beyond the retention, and return True in that case."""
        if runtime.model is None or runtime.model.market.retention is None or not self._can_expire(runtime.id):
            return False
        with self._store.begin_read() as connection:
            _, state = read_market_state(connection, runtime.id)
            definition = read_market_definition(connection, runtime.id, state)
            now = self._store.get_trusted_time(connection)
            is_due = has_outdated_quotes(connection, runtime.id, state, definition, now)
        if is_due and not self.aggregator.run_step(runtime.id):
            self._writer.run_transaction(partial(delete_outdated_quotes, market_id=runtime.id, now=now))
        return is_due
