"""The pricing service of one process: the operations that routes call, and the threads of its background tasks."""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from tldp_core.observations import OutcomeType
from tldp_pricing.errors import ClockDisabledError, FeedbackConflictError, TldpError, UnavailableError
from tldp_pricing.markets import phases
from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes import acknowledgement, linking, quoting
from tldp_pricing.quotes import feedback as feedback_handlers
from tldp_pricing.quotes.erasure_queue import ErasureQueue
from tldp_pricing.quotes.expiry_worker import ExpiryWorker
from tldp_pricing.quotes.feedback import FeedbackResult
from tldp_pricing.quotes.inventory.counts import save_counts
from tldp_pricing.quotes.inventory.preparation import MAX_UNPREPARED_REQUESTS, PlanPreparer
from tldp_pricing.quotes.ledger_worker import LedgerWorker
from tldp_pricing.quotes.set_requests import expand_set_request
from tldp_pricing.reporting.records import build_record, find_record
from tldp_pricing.schemas import (
    AlarmKind,
    Ask,
    Feedback,
    InventoryCount,
    LinkRequest,
    LinkResult,
    Quote,
    QuoteSetRequest,
    Receipt,
    Record,
    Shown,
)
from tldp_pricing.store import blobs, frozen_clock
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.model_sync import MarketRuntime, ModelSync
from tldp_pricing.training.scheduler import TrainingScheduler

POLL_INTERVAL_SECONDS = 0.2
"""The delay between two runs of a background task that has no pending work."""
_MAX_WAITING_REQUESTS = 32
_MAX_AWAITED_SNAPSHOTS = 2
"""Bounds a synchronization under continuous traffic: one job may have started before it, and the next covers it."""

log = logging.getLogger(__name__)


class Service:
    """Serves the markets in `store`. The constructor returns once every active market can quote.

    An operation raises UnavailableError if the store is unreachable, and NotFoundError for an unknown market name.

    On a test clock, no background task expires quotes or trains, so results do not depend on thread timing.
    """

    def __init__(self, store: Store, writer: Writer) -> None:
        self.store = store
        self.writer = writer
        self.has_test_clock = isinstance(store.clock, frozen_clock.FrozenClock)
        self.markets = ModelSync(store, has_online_updates=not self.has_test_clock)
        self.expiry_worker = ExpiryWorker(store, writer, self.markets, has_test_clock=self.has_test_clock)
        self.scheduler = TrainingScheduler(store, writer, self.markets, has_test_clock=self.has_test_clock)
        self.ledger_worker = LedgerWorker(store, writer, self.markets, self.expiry_worker.can_expire)
        self.erasure_queue = ErasureQueue(store, writer, self.scheduler, self.synchronize_markets)
        self._plan_preparer = PlanPreparer(store)
        # Not the event loop's default executor, whose few threads other requests need.
        self._wait_executor = ThreadPoolExecutor(_MAX_WAITING_REQUESTS, thread_name_prefix="feedback-wait")
        self._stop_event = threading.Event()
        self.markets.run_iteration()
        for runtime in self.markets.list_active_markets():
            if runtime.model is None:
                self._process_pending_work(runtime)
        self.expiry_worker.start_grace_period()
        tasks = [self.markets.run_iteration, self.expiry_worker.run_iteration, self._delete_unused_chunk]
        if not self.has_test_clock:
            tasks += [self.scheduler.run_iteration, self.ledger_worker.run_iteration]
        self._task_threads = [
            threading.Thread(target=self._run_task_loop, args=(task,), name=task.__qualname__, daemon=True)
            for task in tasks
        ]
        for thread in self._task_threads:
            thread.start()

    @property
    def is_ready(self) -> bool:
        """True if the store accepts reads and writes."""
        return self.writer.is_healthy and self.expiry_worker.is_store_reachable

    def close(self) -> None:
        """Stop the background tasks."""
        self._stop_event.set()
        self.scheduler.close()
        self._wait_executor.shutdown(wait=False, cancel_futures=True)

    def join_tasks(self) -> None:
        """After `close`, wait for the tasks' current iterations, which may still open the store."""
        for thread in self._task_threads:
            thread.join()

    async def create_quotes(self, requests: Sequence[Ask]) -> list[Quote]:
        """Return one committed quote per item of `requests`. Raises TldpError if a request is invalid."""
        await self.sync_test_replica()
        call = [(request, self.markets.get_market(request.market).get_model()) for request in requests]
        if len(call) > MAX_UNPREPARED_REQUESTS and any(
            map(self._has_inventory, {model.market_id for _, model in call})
        ):
            async with self._plan_preparer.prepare_plans(call):
                return await self.writer.submit_job(quoting.create_quotes, call, len(call))
        return await self.writer.submit_job(quoting.create_quotes, call, len(call))

    async def create_quote_set(self, request: QuoteSetRequest) -> list[Quote]:
        """Return one committed quote per item of `request`, priced jointly. Raises TldpError if it is invalid."""
        await self.sync_test_replica()
        model = self.markets.get_market(request.market).get_model()
        call = [(member, model) for member in expand_set_request(request, model.market)]
        return await self.writer.submit_job(quoting.create_quotes, call, len(call))

    async def record_feedback_batch(self, feedback_items: list[Feedback], *, wait: bool) -> list[Receipt]:
        """Return one receipt per item of `feedback_items`. With `wait`, return after the models are updated."""
        results = await self._submit_feedback(feedback_items, wait)
        return [
            Receipt(quote_id=feedback.quote_id, status=result.status, warnings=list(result.warnings))
            for feedback, result in zip(feedback_items, results, strict=True)
        ]

    async def record_feedback(self, feedback: Feedback, *, wait: bool) -> Receipt:
        """Record `feedback`. Raises NotFoundError or ConflictError where a batch reports `unknown` or `conflict`."""
        ((status, row, warnings),) = await self._submit_feedback([feedback], wait)
        if row is None:
            raise feedback_handlers.build_unknown_quote_error(feedback.quote_id)
        if status == "conflict" and feedback.event_id is not None:
            raise FeedbackConflictError(warnings[0])
        if status == "conflict":
            raise feedback_handlers.build_conflict_error(feedback.quote_id, row)
        return Receipt(quote_id=feedback.quote_id, status=status, warnings=list(warnings))

    async def mark_quotes_shown(self, quote_ids: list[str]) -> Shown:
        """Record that the quotes in `quote_ids` were displayed to their customers."""
        return await self.writer.submit_job(feedback_handlers.mark_quotes_shown, quote_ids, len(quote_ids))

    async def void_quote(self, quote_id: str) -> Record:
        """Void the quote and return its record. Raises NotFoundError if `quote_id` is unknown."""
        row = await self.writer.submit_job(feedback_handlers.void_quotes, quote_id, 1)
        if row.event_revenue is not None and (record := await asyncio.to_thread(find_record, self.store, quote_id)):
            return record
        return build_record(row, self.get_market_name(row.market_id))

    def set_inventory(self, market_name: str, counts: Sequence[InventoryCount]) -> int:
        """Replace the units on hand in `market_name`, and return its id. Raises TldpError if a count is invalid."""
        market_id = self.markets.get_market(market_name).id
        if error := self.writer.run_transaction(partial(save_counts, market_id=market_id, counts=counts)):
            raise error
        if not self._has_inventory(market_id):
            self.markets.sync_market(self.markets.by_id[market_id])
        return market_id

    def set_paused(self, market_name: str, *, paused: bool) -> None:
        """Pause or resume `market_name`. A change of state releases the market's held prices."""
        market_id = self.markets.get_market(market_name).id
        self.writer.run_transaction(partial(_write_paused_flag, market_id=market_id, is_paused=paused))
        log.info("paused" if paused else "resumed", extra={"market": market_name})

    def acknowledge_alarm(self, market_name: str, kind: AlarmKind) -> None:
        """Accept the change that raised the alarms of `kind`. Raises NotFoundError if none is active."""
        market_id = self.markets.get_market(market_name).id
        self.writer.run_transaction(partial(acknowledgement.acknowledge_alarm, market_id=market_id, kind=kind))
        log.info("alarm %s was acknowledged", kind, extra={"market": market_name})
        self.synchronize_markets([market_id])

    async def link_customer(self, request: LinkRequest) -> LinkResult:
        """Make the two ids of `request` one customer. Raises ConflictError if the customer would have too many ids."""
        return await self.writer.submit_job(linking.link_customers, request, 1)

    def read_test_clock(self) -> datetime:
        """Return the time of the test clock. Raises NotFoundError on the real clock."""
        self._require_test_clock()
        with self.store.begin_read() as connection:
            return datetime.fromtimestamp(self.store.get_time(connection), UTC)

    def advance_clock(self, now: datetime) -> None:
        """Set the test clock to the aware time `now`, and block until expiry and training have caught up.

        Raises NotFoundError on the real clock, and ConflictError if `now` is before the clock's time.
        """
        self._require_test_clock()
        self.writer.run_transaction(partial(frozen_clock.set_time, timestamp=frozen_clock.to_timestamp(now, "now")))
        self._advance_all_watermarks()  # Before any training, because a market may use another as a source.
        for runtime in self.markets.by_id.values():
            self._run_due_jobs(runtime)

    async def sync_test_replica(self) -> None:
        """On a test clock, load the models that other replicas have trained, without waiting for the next poll."""
        if self.has_test_clock and self.store.is_postgresql:
            await asyncio.to_thread(self.markets.run_iteration)

    def synchronize_markets(self, market_ids: Collection[int]) -> None:
        """Block until the models of `market_ids`, and of the markets that use them as sources, are up to date."""
        if self.has_test_clock:
            self._advance_all_watermarks()
        runtimes = [runtime for market_id in market_ids if (runtime := self.markets.by_id.get(market_id))]
        names = {runtime.name for runtime in runtimes}
        dependent_runtimes = [
            runtime
            for runtime in self.markets.by_id.values()
            if runtime.model
            and any(source.origin and source.origin.market in names for source in runtime.model.sources)
        ]
        for runtime in (*runtimes, *dependent_runtimes):
            self._process_pending_work(runtime)

    def get_market_name(self, market_id: int) -> str:
        """Return the name of `market_id`, from the store if this process has not loaded the market yet."""
        if runtime := self.markets.by_id.get(market_id):
            return runtime.name
        with self.store.begin_read() as connection:
            return read_market_state(connection, market_id)[0]

    def _has_inventory(self, market_id: int) -> bool:
        runtime = self.markets.by_id.get(market_id)
        return runtime is not None and runtime.state.inventory is not None

    def _delete_unused_chunk(self) -> bool:
        return blobs.delete_next_chunk(self.store, self.writer)

    def _require_test_clock(self) -> None:
        if not self.has_test_clock:
            raise ClockDisabledError("the service uses the real clock; /clock requires `tldp serve --test-clock TIME`")

    def _advance_all_watermarks(self) -> None:
        """Do the work of the expiry and ledger tasks, which are idle on a test clock, and reload the market states."""
        self.markets.run_iteration()
        self.expiry_worker.process_all_markets()
        self.markets.run_iteration()
        if self.ledger_worker.process_all_markets():
            self.markets.run_iteration()

    async def _submit_feedback(self, feedback_items: list[Feedback], wait: bool) -> list[FeedbackResult]:
        results = await self.writer.submit_job(self._write_feedback, feedback_items, len(feedback_items))
        if wait:
            market_ids = {result.row.market_id for result in results if result.row}
            await asyncio.wrap_future(self._wait_executor.submit(self.synchronize_markets, market_ids))
        return results

    def _write_feedback(
        self, transaction: Transaction, calls: list[list[Feedback]]
    ) -> list[list[FeedbackResult] | TldpError]:
        def get_outcome_type(market_id: int) -> OutcomeType:
            if (runtime := self.markets.by_id.get(market_id)) and runtime.model:
                return runtime.model.market.outcome
            # Another replica may have quoted in a market that this process has not loaded yet.
            _, state = read_market_state(transaction.connection, market_id)
            return read_market_definition(transaction.connection, market_id, state).outcome

        return feedback_handlers.record_feedback(transaction, calls, get_outcome_type, self.expiry_worker.can_expire)

    def _process_pending_work(self, runtime: MarketRuntime) -> None:
        """Advance the watermark of `runtime`, update its policy, and run its due training jobs."""
        self.markets.sync_market(runtime)
        while runtime.state.has_backlog:
            self.expiry_worker.process_markets([runtime.id])
            self.markets.sync_market(runtime)
        target_watermark = runtime.state.watermark
        while runtime.is_stale and runtime.get_model().watermark < target_watermark:
            self.markets.sync_market(runtime)
        self._run_due_jobs(runtime)

    def _run_due_jobs(self, runtime: MarketRuntime) -> None:
        target_version = runtime.state.snapshot_version + _MAX_AWAITED_SNAPSHOTS
        while runtime.state.snapshot_version < target_version and self.scheduler.run_due_job(runtime, is_urgent=True):
            continue

    def _run_task_loop(self, task: Callable[[], bool]) -> None:
        has_pending_work = False
        while not self._stop_event.wait(0 if has_pending_work else POLL_INTERVAL_SECONDS):
            try:
                has_pending_work = task()
            except Exception as error:
                has_pending_work = False
                if not isinstance(error, UnavailableError) and not self._stop_event.is_set():
                    log.exception("%s failed", task.__qualname__)


def _write_paused_flag(transaction: Transaction, *, market_id: int, is_paused: bool) -> None:
    with lock_markets(transaction, [market_id]) as locked_markets:
        phases.set_paused(locked_markets[market_id], is_paused=is_paused)
