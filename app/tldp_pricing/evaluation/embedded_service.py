"""The real `Service` on SQLite and the test clock, called in this process without HTTP."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path

from tldp_pricing.config import load_config
from tldp_pricing.rollout.config_reloader import ConfigReloader
from tldp_pricing.schemas import MAX_BATCH_SIZE, Ask, Feedback, Quote
from tldp_pricing.service import Service
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store
from tldp_pricing.store.frozen_clock import FrozenClock, bind_clock
from tldp_pricing.store.writer import Writer


class EmbeddedService:
    """Starts as `tldp serve --test-clock` does, with the store beside `config_path`. Call `close` after use.

    Raises TldpError if the service refuses the config.
    """

    def __init__(self, config_path: Path, start_time: datetime) -> None:
        clock = FrozenClock(start_time.timestamp())
        with ExitStack() as resources:
            store = Store(f"sqlite:///{config_path.with_name('tldp.db')}", clock)
            resources.callback(store.engine.dispose)
            self._runner = resources.enter_context(asyncio.Runner())
            writer = resources.enter_context(closing(Writer(store)))
            store.migrate_schema()
            writer.run_transaction(partial(bind_clock, clock=clock))
            reloader = ConfigReloader(store, writer, partial(load_config, config_path))
            resources.callback(reloader.join_task)
            resources.callback(reloader.close)
            self.service = self._create_service(store, writer)
            resources.callback(self.service.join_tasks)
            resources.callback(self.service.close)
            self._resources = resources.pop_all()

    def close(self) -> None:
        """Stop the service, and close the store."""
        self._resources.close()

    def create_quotes(self, requests: Sequence[Ask]) -> list[Quote]:
        """Return one quote for each of any number of `requests`."""
        batches = split_into_chunks(requests, MAX_BATCH_SIZE)
        return [quote for batch in batches for quote in self._runner.run(self.service.create_quotes(batch))]

    def send_feedback(self, feedback_items: Sequence[Feedback]) -> None:
        """Record any number of `feedback_items`, without waiting for training."""
        for batch in split_into_chunks(feedback_items, MAX_BATCH_SIZE):
            self._runner.run(self.service.record_feedback_batch(list(batch), wait=False))

    def void_quotes(self, quote_ids: Sequence[str]) -> None:
        """Void `quote_ids` concurrently, so that they share transactions."""

        async def send_requests() -> None:
            await asyncio.gather(*map(self.service.void_quote, quote_ids))

        if quote_ids:
            self._runner.run(send_requests())

    def _create_service(self, store: Store, writer: Writer) -> Service:
        return Service(store, writer)
