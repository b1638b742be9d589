"""Batching of concurrent erasures, which share their retraining and their scan of the store's file."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from tldp_pricing.quotes.erasure import erase_customer
from tldp_pricing.store.blobs import delete_unused_blobs
from tldp_pricing.store.database import Store
from tldp_pricing.store.purge import purge_values
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.scheduler import TrainingScheduler

_MAX_BATCH_SIZE = 1000


class ErasureQueue:
    """Runs one batch at a time, so waiting erasures occupy no thread. `retrain_markets` takes market ids."""

    def __init__(
        self,
        store: Store,
        writer: Writer,
        scheduler: TrainingScheduler,
        retrain_markets: Callable[[Collection[int]], None],
    ) -> None:
        self._store, self._writer, self._retrain_markets = store, writer, retrain_markets
        self._scheduler = scheduler
        self._pending_requests: deque[tuple[str, Future[int]]] = deque()
        self._lock = asyncio.Lock()

    async def erase_customer(self, customer_id: str) -> int:
        """Erase `customer_id` and its linked ids, retrain the models, and return the number of affected quotes."""
        future: Future[int] = Future()
        self._pending_requests.append((customer_id, future))
        async with self._lock:
            while not future.done():
                await asyncio.to_thread(self._process_batch)
        return future.result()

    def _process_batch(self) -> None:
        """Requests that arrive during the transactions join the batch."""
        erased_ids: set[str] = set()
        market_ids: set[int] = set()
        quote_counts: dict[Future[int], int] = {}
        with self._scheduler.suspend_jobs():
            while self._pending_requests and len(quote_counts) < _MAX_BATCH_SIZE:
                customer_id, future = self._pending_requests.popleft()
                try:
                    # One transaction each, so that quotes are served in between.
                    customer_ids, rows = self._writer.run_transaction(partial(erase_customer, customer_id=customer_id))
                except Exception as error:
                    future.set_exception(error)
                else:
                    erased_ids.update(customer_ids)
                    market_ids.update(row.market_id for row in rows)
                    quote_counts[future] = len(rows)
        try:
            if market_ids:
                self._retrain_markets(market_ids)
            # Also with no quotes: a retry after a crash finds none, but the files may still contain the data.
            if erased_ids:
                delete_unused_blobs(self._store, self._writer)
                purge_values(self._store, self._writer, erased_ids)
        except Exception as error:
            for future in quote_counts:
                future.set_exception(error)
        else:
            for future, quote_count in quote_counts.items():
                future.set_result(quote_count)
