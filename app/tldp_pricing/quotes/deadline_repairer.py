"""Incremental repair of the deadlines of open quotes, after a start, a config change or a clock step."""

import threading
from functools import partial

from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.store import deadline_repair
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.model_sync import ModelSync

_MAX_QUOTES_PER_STEP = 5000


class DeadlineRepairer:
    """Scans a market's open quotes once per definition that this process loads, and again after `reset_progress`.

    The scan runs in the writer's queue, so it also covers queued quotes that use the previous definition.
    """

    def __init__(self, writer: Writer, model_sync: ModelSync) -> None:
        self._writer, self._model_sync = writer, model_sync
        self._lock = threading.Lock()
        self._definition_versions: dict[int, int] = {}
        self._next_ordinals: dict[int, int] = {}

    def reset_progress(self) -> None:
        """Schedule a new scan of every market."""
        with self._lock:
            self._definition_versions.clear()

    def run_iteration(self) -> bool:
        """Run one step of each unfinished scan, and return True if another step is needed."""
        with self._lock:
            for runtime in self._model_sync.by_id.values():
                if (model := runtime.model) and self._definition_versions.get(runtime.id) != model.definition_version:
                    self._definition_versions[runtime.id] = model.definition_version
                    self._next_ordinals[runtime.id] = 0
            for market_id, start in list(self._next_ordinals.items()):
                next_ordinal = self._writer.run_transaction(partial(_repair_range, market_id=market_id, start=start))
                if next_ordinal is None:
                    del self._next_ordinals[market_id]
                else:
                    self._next_ordinals[market_id] = next_ordinal
            return bool(self._next_ordinals)


def _repair_range(transaction: Transaction, *, market_id: int, start: int) -> int | None:
    """Repair one range of quotes from the ordinal `start`. Return the next range's start, or None after the last."""
    connection = transaction.connection
    _, state = read_market_state(connection, market_id)
    start = max(start, state.watermark)
    if ordinals := range(start, min(start + _MAX_QUOTES_PER_STEP, state.quote_count)):
        window_seconds = read_market_definition(connection, market_id, state).window
        if deadline_repair.has_excessive_deadline(connection, market_id, ordinals, transaction.now, window_seconds):
            with lock_markets(transaction, [market_id]):
                deadline_repair.limit_deadlines(connection, market_id, ordinals, transaction.now, window_seconds)
    return ordinals.stop if ordinals.stop < state.quote_count else None
