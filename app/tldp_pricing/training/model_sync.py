"""Synchronization of this process's market states and policies with the store."""

import logging
import threading
import time
from dataclasses import dataclass, field

import sqlalchemy as sa

from tldp_pricing.errors import MarketNotFoundError, UnavailableError, format_suggestion
from tldp_pricing.logs import format_error
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.training.loaded_policy import LoadedPolicy, SnapshotUnavailableError, restore_policy

RETRY_DELAY_SECONDS = 10
"""The delay before a failed model update or training job is retried."""
_MAX_QUOTES_PER_SYNC = 2000
"""Limits one market's online update per pass, so that its backlog does not starve the other markets."""
_MAX_ECHOED_NAME_LENGTH = 200

log = logging.getLogger(__name__)


@dataclass(eq=False)
class MarketRuntime:
    """The in-process state of one market.

    Attributes:
        has_online_updates: If False, `model` changes only when a training job stores a snapshot.
        version: The version of the market's row from which `state` was read.
        model: The last policy that loaded successfully.
        failed_snapshot_version: The version of a snapshot that could not be restored or updated.
        error_message: The detail of the `model` alarm; None if there is no failure.
        failed_at: The Unix time of the first of the current failures.
        retry_at: The monotonic time before which no training job starts.
        rebuild_at: The monotonic time before which no rebuild starts, unless it is urgent.
        lock: Held during a synchronization.
    """

    id: int
    name: str
    state: MarketState
    has_online_updates: bool = True
    version: int = -1
    model: LoadedPolicy | None = None
    failed_snapshot_version: int | None = None
    error_message: str | None = None
    failed_at: float = 0.0
    retry_at: float = 0.0
    rebuild_at: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def needs_rebuild(self) -> bool:
        """True if the current snapshot is unusable."""
        return self.failed_snapshot_version == self.state.snapshot_version

    @property
    def is_stale(self) -> bool:
        """True if the store has a newer usable snapshot than `model`, or observations that `model` lacks."""
        if self.needs_rebuild:
            return False
        model, state = self.model, self.state
        if model is None or model.snapshot_version != state.snapshot_version:
            return True
        return self.has_online_updates and model.watermark < state.watermark

    def get_model(self) -> LoadedPolicy:
        """Return the policy that serves quotes. Raises UnavailableError if none is loaded."""
        if self.model is None:
            raise UnavailableError(f"market {self.name!r} has no model yet; it is being rebuilt. Retry shortly.")
        return self.model

    def record_failure(self, operation: str, error: Exception) -> None:
        """Log that `operation` raised `error`, set the `model` alarm and delay the next training job."""
        self.failed_at = self.failed_at if self.error_message else time.time()
        self.error_message = (
            f"{operation} failed ({format_error(error)}). "
            "The last good model is serving, and the operation will be retried."
        )
        self.retry_at = time.monotonic() + RETRY_DELAY_SECONDS
        log.error("%s failed", operation, exc_info=error, extra={"market": self.name})


class ModelSync:
    """The registry of `MarketRuntime` objects, and the background task that keeps them current."""

    def __init__(self, store: Store, *, has_online_updates: bool = True) -> None:
        self._store = store
        self._has_online_updates = has_online_updates
        self.by_id: dict[int, MarketRuntime] = {}
        self.by_name: dict[str, MarketRuntime] = {}
        self._compiled_variants: set[tuple[str, str, str | None]] = set()
        self._pass_lock = threading.Lock()

    def get_market(self, name: str) -> MarketRuntime:
        """Return the active market called `name`. Raises MarketNotFoundError if there is none."""
        runtime = self.by_name.get(name)
        if runtime is None or not runtime.state.is_active:
            suggestion = format_suggestion(name, [market.name for market in self.list_active_markets()])
            raise MarketNotFoundError(f"market: there is no market {name[:_MAX_ECHOED_NAME_LENGTH]!r}; {suggestion}")
        return runtime

    def list_active_markets(self) -> list[MarketRuntime]:
        """Return the markets that are in the applied config."""
        return [runtime for runtime in self.by_id.values() if runtime.state.is_active]

    def run_iteration(self) -> bool:
        """Synchronize each new or changed market once. Return True if any market is still stale."""
        with self._pass_lock:
            self._sync_changed_markets()
        return any(runtime.is_stale for runtime in self.by_id.values())

    def sync_market(self, runtime: MarketRuntime) -> None:
        """Reload the state of `runtime` and update its policy. A policy failure schedules a rebuild."""
        with runtime.lock, self._store.begin_read() as connection:
            (row,) = markets.read_markets(connection, [runtime.id])
            has_lost_writes = row.version < runtime.version
            if has_lost_writes:
                log.error(
                    "the store has lost committed writes, as after a failover to a lagging standby: "
                    "the market's version fell from %d to %d, so its model is reloaded",
                    runtime.version,
                    row.version,
                    extra={"market": row.name},
                )
            runtime.state, runtime.version = MarketState.from_json(row.state_json), row.version
            runtime.name = row.name
            try:
                if has_lost_writes:
                    self._reload_model(connection, runtime)
                elif runtime.is_stale:
                    self._update_model(connection, runtime)
            except sa.exc.SQLAlchemyError:
                raise
            except SnapshotUnavailableError:
                log.warning("there is no usable snapshot, so the model is rebuilt", extra={"market": runtime.name})
                runtime.failed_snapshot_version = runtime.state.snapshot_version
            except Exception as error:
                runtime.record_failure("model update", error)
                runtime.failed_snapshot_version = runtime.state.snapshot_version
                _revert_to_snapshot(connection, runtime)

    def _sync_changed_markets(self) -> None:
        with self._store.begin_read() as connection:
            versions = markets.read_versions(connection)
            new_rows = markets.read_markets(connection, versions.keys() - self.by_id.keys())
        runtimes = [runtime for runtime in self.by_id.values() if runtime.id in versions]
        runtimes += [
            MarketRuntime(row.id, row.name, MarketState.from_json(row.state_json), self._has_online_updates)
            for row in new_rows
        ]
        for runtime in runtimes:
            if runtime.version != versions[runtime.id] or runtime.is_stale:
                self.sync_market(runtime)
        # New dicts, because other threads may be iterating over the current ones.
        self.by_id = {runtime.id: runtime for runtime in runtimes}
        by_former_name = {
            name: runtime for runtime in runtimes if runtime.model for name in runtime.model.market.name_history
        }
        self.by_name = by_former_name | {runtime.name: runtime for runtime in runtimes}

    def _update_model(self, connection: sa.Connection, runtime: MarketRuntime) -> None:
        state, model = runtime.state, runtime.model
        if model and model.snapshot_version == state.snapshot_version:
            model.train_until(connection, state, min(state.watermark, model.watermark + _MAX_QUOTES_PER_SYNC))
        else:
            self._reload_model(connection, runtime)

    def _reload_model(self, connection: sa.Connection, runtime: MarketRuntime) -> None:
        model = restore_policy(connection, runtime.id, runtime.name, runtime.state)
        self._compile_kernels(connection, runtime, model)
        if runtime.has_online_updates:
            model.train_until(connection, runtime.state, runtime.state.watermark)
        runtime.model, runtime.error_message = model, None

    def _compile_kernels(self, connection: sa.Connection, runtime: MarketRuntime, model: LoadedPolicy) -> None:
        """Compile on a temporary copy: JIT compilation in the writer thread would block the quotes of every market."""
        variant = model.market.policy, model.market.outcome, model.market.price.relative_to
        if variant not in self._compiled_variants:
            self._compiled_variants.add(variant)
            restore_policy(connection, runtime.id, runtime.name, runtime.state).warm_up_kernels()


def _revert_to_snapshot(connection: sa.Connection, runtime: MarketRuntime) -> None:
    """Replace the policy of `runtime`, which a failed update may have left in an inconsistent state."""
    try:
        runtime.model = restore_policy(connection, runtime.id, runtime.name, runtime.state)
    except SnapshotUnavailableError:
        log.warning("there is no snapshot to revert the model to", extra={"market": runtime.name})
