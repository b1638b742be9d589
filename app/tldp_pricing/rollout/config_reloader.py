"""Application of a process's config at startup and on request, without oscillation during a rolling deploy."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from tldp_pricing.config import Config
from tldp_pricing.datasets import FileCache
from tldp_pricing.errors import UnavailableError
from tldp_pricing.logs import format_error
from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.config_plan import ConfigPlan, build_acceptance_plan, build_plan
from tldp_pricing.rollout.fingerprints import compute_config_fingerprint
from tldp_pricing.rollout.plan_commit import apply_plan, clear_acknowledged_rejections, record_rejection
from tldp_pricing.rollout.rollback_detection import RollbackDetector
from tldp_pricing.store import markets
from tldp_pricing.store.blobs import delete_next_chunk
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.migration import lock_schema
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.item_import import ItemImport, import_remaining_batches
from tldp_pricing.training.worker_process import WorkerProcess

_HEARTBEAT_INTERVAL_SECONDS = 1
_ACCEPTANCE_RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class ConfigReloader:
    """Migrates the store, applies the config, and starts the background task that reloads it.

    A config is superseded if it was applied earlier and running replicas have applied a newer one. A process with a
    superseded config serves the newer definitions. If those replicas all stop, the deploy was rolled back, and the
    process applies its own config.

    Args:
        load_config: Returns the config; called at startup and for each reload.

    Attributes:
        on_reload: Called before a reload is logged, so that the new definitions serve once the log line appears.
    """

    def __init__(self, store: Store, writer: Writer, load_config: Callable[[], Config]) -> None:
        self._store = store
        self._writer = writer
        self._load_config = load_config
        self._config = load_config()
        self.on_reload: Callable[[], object] = lambda: None
        self._reload_requested = threading.Event()
        self._is_closed = False
        self._worker: WorkerProcess | None = None
        self._fingerprint: str | None = None
        self._rollback_detector: RollbackDetector | None = None
        """Set while the config is superseded."""
        self._acceptance_retry_at = 0.0
        store.migrate_schema()
        while not self._try_startup():
            log.info("another replica applied a config during this startup, so the configs are compared again")
        self._thread = threading.Thread(target=self._run_until_closed, name="config-reloader", daemon=True)
        self._thread.start()

    def request_reload(self) -> None:
        """Schedule a reload in the background thread. Safe to call from a signal handler."""
        self._reload_requested.set()

    def run_iteration(self) -> None:
        """Apply a requested reload or a rollback, act on acknowledged alarms, and record a heartbeat."""
        if self._reload_requested.is_set():
            self._reload_requested.clear()
            self._reload_config(self._load_config)
        try:
            if self._rollback_detector and self._rollback_detector.is_rolled_back():
                self._rollback_detector.restart_timeout()
                self._reload_config(lambda: self._config)
            self._process_acknowledgements()
        except UnavailableError:
            if self._rollback_detector:
                self._rollback_detector.restart_timeout()
        self._record_heartbeat()

    def close(self) -> None:
        """Stop the background task, abandoning any reload in progress."""
        self._is_closed = True
        self._reload_requested.set()
        if self._worker:
            self._worker.close()

    def join_task(self) -> None:
        """After `close`, wait for the task's current iteration, which may still open the store."""
        self._thread.join()

    def _run_until_closed(self) -> None:
        while not self._is_closed:
            self._reload_requested.wait(_HEARTBEAT_INTERVAL_SECONDS)
            if self._is_closed:
                return
            try:
                self.run_iteration()
            except Exception:
                if not self._is_closed:
                    log.exception("the config reloader failed")

    def _try_startup(self) -> bool:
        """Apply the config unless it is superseded. Return False if another config was applied in the meantime."""
        with self._store.begin_read() as connection:
            base_fingerprint = markets.read_active_fingerprint(connection)
        if self._store.is_postgresql and base_fingerprint:
            self._fingerprint = compute_config_fingerprint(self._config, FileCache())
            detector = RollbackDetector(self._store, self._fingerprint)
            if detector.wait_for_newer_replica():
                self._rollback_detector = detector
                log.warning("running replicas have a newer config, which this one will serve; SIGHUP applies its own")
                return True
        plan = build_plan(self._store, self._config)
        self._fingerprint = plan.fingerprint

        def apply_if_current(transaction: Transaction) -> list[ItemImport] | None:
            lock_schema(transaction.connection)
            active_fingerprint = markets.read_active_fingerprint(transaction.connection)
            return apply_plan(transaction, plan) if active_fingerprint in (base_fingerprint, plan.fingerprint) else None

        item_imports = self._writer.run_transaction(apply_if_current)
        for item_import in item_imports or ():
            import_remaining_batches(self._writer, item_import)
        return item_imports is not None

    def _reload_config(self, load_config: Callable[[], Config]) -> None:
        try:
            config = load_config()
            plan = self._build_and_apply_plan(build_plan, config)
        except Exception as error:
            if not self._is_closed:
                with suppress(UnavailableError):
                    self._writer.run_transaction(partial(record_rejection, message=format_error(error)))
                    self.on_reload()
                log.error("the config was not reloaded, and nothing changed: %s", format_error(error))
        else:
            self._config, self._fingerprint, self._rollback_detector = config, plan.fingerprint, None
            log.info("the config was reloaded")

    def _process_acknowledgements(self) -> None:
        """Every replica polls, so an acknowledgement takes effect whichever process received it."""
        with self._store.begin_read() as connection:
            rows = markets.read_acknowledged_markets(connection)
        records = [record for row in rows for record in MarketState.from_json(row.state_json).alarms.records]
        kinds = {record.kind for record in records if record.is_acknowledged}
        if "config_rejected" in kinds:
            self._writer.run_transaction(partial(clear_acknowledged_rejections, market_ids=[row.id for row in rows]))
        if "source_invalid" in kinds and time.monotonic() >= self._acceptance_retry_at:
            try:
                self._build_and_apply_plan(build_acceptance_plan, self._config)
            except Exception as error:
                self._acceptance_retry_at = time.monotonic() + _ACCEPTANCE_RETRY_SECONDS
                if not self._is_closed:
                    log.error("an accepted source was not loaded, and will be retried: %s", format_error(error))

    def _build_and_apply_plan(self, plan_builder: Callable[[Store, Config], ConfigPlan], config: Config) -> ConfigPlan:
        with closing(WorkerProcess(self._store, self._writer)) as self._worker:
            try:
                plan = self._worker.run_job(plan_builder, config, on_heartbeat=self._record_heartbeat)
                item_imports = self._writer.run_transaction(partial(apply_plan, plan=plan))
            finally:
                if not self._is_closed:
                    self._worker.release_blobs()
        # The config is applied. If the store fails now, the background tasks complete these steps.
        with suppress(UnavailableError):
            for item_import in item_imports:
                import_remaining_batches(self._writer, item_import)
            self.on_reload()
            while not self._is_closed and delete_next_chunk(self._store, self._writer):
                self._record_heartbeat()
        return plan

    def _record_heartbeat(self) -> None:
        if self._store.is_postgresql and not self._is_closed and (fingerprint := self._fingerprint):
            with suppress(UnavailableError):
                self._writer.run_transaction(
                    lambda transaction: markets.record_heartbeat(
                        transaction.connection, fingerprint, transaction.real_time
                    )
                )
