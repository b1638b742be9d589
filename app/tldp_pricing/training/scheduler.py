"""Scheduling of training jobs. A lease in the market's state assigns each job to one replica."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tldp_pricing.errors import UnavailableError
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import LEASE_SECONDS, MarketState, read_market_state
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.snapshots import Snapshot, delete_unused_histories
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.item_import import ItemImport, import_remaining_batches
from tldp_pricing.training.jobs import TrainingResult, rebuild_model, refit_model, save_result
from tldp_pricing.training.loaded_policy import LoadedPolicy, SnapshotUnavailableError, serialize_model
from tldp_pricing.training.model_sync import MarketRuntime, ModelSync
from tldp_pricing.training.worker_process import WorkerProcess

SNAPSHOT_INTERVAL_QUOTES = 20_000
"""The maximum number of quotes between snapshots, which bounds the rows that a restart must read."""
_LEASE_RETRY_SECONDS = 0.05
_REBUILD_COOLDOWN_FACTOR = 5
"""The delay between a market's rebuilds is this multiple of the last one's duration, counted as at least 1 second."""

TrainingJob = Callable[[Store, int], TrainingResult]


@dataclass(frozen=True)
class _InMemoryUpdate:
    """A job that updates the serving `model` and exports it, which avoids restoring two snapshots per clock step."""

    model: LoadedPolicy

    def __call__(self, store: Store, market_id: int) -> TrainingResult:
        model = self.model
        with store.begin_read() as connection:
            _, state = read_market_state(connection, market_id)
            model.train_until(connection, state, state.watermark)
        with model.lock:
            data = serialize_model(model.policy, model.inventory_profile)
        return TrainingResult(model.snapshot_version, Snapshot(model.watermark, model.revision, data))

    def set_snapshot_version(self, *, is_saved: bool) -> None:
        """Mark `model` as equal to the saved snapshot, or else as stale, so that the stored one replaces it."""
        self.model.snapshot_version = self.model.snapshot_version + 1 if is_saved else -1
        self.model.snapshot_watermark = self.model.watermark


class TrainingScheduler:
    """The background task that runs due training jobs, one at a time, in a worker process.

    With `has_test_clock`, a job runs in the calling thread without a lease, and every advance of the watermark is
    stored as a snapshot. Replicas and restarted processes therefore serve identical models.
    """

    def __init__(self, store: Store, writer: Writer, model_sync: ModelSync, *, has_test_clock: bool = False) -> None:
        self._store = store
        self._has_test_clock = has_test_clock
        self._snapshot_interval_quotes = 1 if has_test_clock else SNAPSHOT_INTERVAL_QUOTES
        self._writer = writer
        self._model_sync = model_sync
        self._worker = WorkerProcess(store, writer)
        self._job_lock = threading.Lock()
        self._is_closed = self._is_suspended = False
        self.completed_job_count = 0
        self.failed_job_count = 0

    def run_iteration(self) -> bool:
        """Run at most one due job per market. Return False, because no job needs an immediate second pass."""
        for runtime in self._model_sync.by_id.values():
            if not self._is_suspended:
                self.run_due_job(runtime, is_urgent=False)
        return False

    @contextmanager
    def suspend_jobs(self) -> Iterator[None]:
        """Start no background job during the block, whose writes would make its result obsolete. Not reentrant."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def run_due_job(self, runtime: MarketRuntime, *, is_urgent: bool) -> bool:
        """Run the job that is due for `runtime`, unless another replica holds the lease. Return False if none is due.

        `is_urgent` skips the cooldown between rebuilds.
        """
        if self._find_due_job(runtime, is_urgent) is None:
            return False
        with self._job_lock:
            if job := self._find_due_job(runtime, is_urgent):
                snapshot_version = runtime.state.snapshot_version
                if self._has_test_clock or self._request_lease(runtime.id, snapshot_version, is_renewal=False):
                    try:
                        self._run_job(runtime, job)
                    finally:
                        self._worker.release_blobs()
                elif is_urgent:
                    time.sleep(_LEASE_RETRY_SECONDS)
                self._model_sync.sync_market(runtime)
        return True

    def close(self) -> None:
        """Terminate the worker process, abandoning any running job."""
        self._is_closed = True
        self._worker.close()

    def _find_due_job(self, runtime: MarketRuntime, is_urgent: bool) -> TrainingJob | None:
        now, model, state = time.monotonic(), runtime.model, runtime.state
        if self._is_closed or now < runtime.retry_at:
            return None
        if runtime.needs_rebuild:
            return rebuild_model
        if model is None or model.snapshot_version != state.snapshot_version:
            return None
        can_rebuild = is_urgent or now >= runtime.rebuild_at
        if can_rebuild and (
            model.revision != state.revision or state.has_pending_items or self._has_outdated_source(runtime)
        ):
            return rebuild_model
        is_refit_due = model.is_refit_due(state) or self._is_open_refit_due(model, state)
        is_snapshot_due = state.watermark - model.snapshot_watermark >= self._snapshot_interval_quotes
        if self._has_test_clock and is_snapshot_due and not is_refit_due:
            return _InMemoryUpdate(model)
        return refit_model if is_refit_due or is_snapshot_due else None

    def _is_open_refit_due(self, model: LoadedPolicy, state: MarketState) -> bool:
        if not model.has_new_reports(state):
            return False
        with self._store.begin_read() as connection:
            return model.is_open_refit_due(connection, state, self._store.get_time(connection))

    def _has_outdated_source(self, runtime: MarketRuntime) -> bool:
        origins = [metadata.origin for metadata in runtime.get_model().sources if metadata.origin]
        runtimes = self._model_sync.by_name
        return any(
            origin.market in runtimes and origin.is_outdated(runtimes[origin.market].state) for origin in origins
        )

    def _request_lease(self, market_id: int, snapshot_version: int, *, is_renewal: bool) -> bool:
        return self._writer.run_transaction(
            partial(
                _acquire_lease,
                store=self._store,
                market_id=market_id,
                snapshot_version=snapshot_version,
                is_renewal=is_renewal,
            )
        )

    def _run_job(self, runtime: MarketRuntime, job: TrainingJob) -> None:
        started_at, result = time.monotonic(), None
        renew_lease = partial(self._request_lease, runtime.id, runtime.state.snapshot_version, is_renewal=True)
        try:
            if self._has_test_clock:
                result = job(self._store, runtime.id)
            else:
                result = self._worker.run_job(job, runtime.id, on_heartbeat=renew_lease)
            self.completed_job_count += 1
        except UnavailableError:
            raise
        except SnapshotUnavailableError:
            runtime.failed_snapshot_version = runtime.state.snapshot_version
        except Exception as error:
            if self._is_closed:
                return
            self.failed_job_count += 1
            runtime.record_failure("model rebuild" if job is rebuild_model else "model refit", error)
        is_saved = self._writer.run_transaction(partial(_finish_job, market_id=runtime.id, result=result))
        if is_saved and result and result.source_update:
            batches = result.source_update.item_batches
            import_remaining_batches(self._writer, ItemImport(runtime.id, result.base_snapshot_version + 1, batches))
        if isinstance(job, _InMemoryUpdate):
            job.set_snapshot_version(is_saved=is_saved)
        if job is rebuild_model:
            duration_seconds = max(1, time.monotonic() - started_at)
            runtime.rebuild_at = time.monotonic() + _REBUILD_COOLDOWN_FACTOR * duration_seconds


def _acquire_lease(
    transaction: Transaction, *, store: Store, market_id: int, snapshot_version: int, is_renewal: bool
) -> bool:
    """Return True if the lease was granted. It is denied if `snapshot_version` is no longer current."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        state = locked_markets[market_id].state
        # Read after the lock, because another replica may have acquired the lease since this transaction began.
        real_time = store.get_real_time(transaction.connection)
        # An expiry more than LEASE_SECONDS ahead means that the system clock was set back, and is ignored.
        is_leased = real_time < state.lease_expires_at <= real_time + LEASE_SECONDS
        if is_granted := state.snapshot_version == snapshot_version and (is_renewal or not is_leased):
            state.lease_expires_at = real_time + LEASE_SECONDS
    return is_granted


def _finish_job(transaction: Transaction, *, market_id: int, result: TrainingResult | None) -> bool:
    """Release the lease, and save `result` unless it is obsolete. Return True if it was saved."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        market = locked_markets[market_id]
        market.state.lease_expires_at = 0.0
        if result and result.base_snapshot_version == market.state.snapshot_version:
            save_result(market, result)
            if result.source_update:
                delete_unused_histories(market.connection)
            return True
    return False
