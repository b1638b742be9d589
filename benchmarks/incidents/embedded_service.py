"""The in-process service, with the restarts and the hourly clock that the incident simulations need."""

import asyncio
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from benchmarks.incidents.deployment import CONFIG_FILE_NAME, START_TIME
from tldp_pricing.evaluation import embedded_service
from tldp_pricing.reporting.status import read_market_statuses
from tldp_pricing.schemas import MarketStatus, Quote, QuoteSetRequest
from tldp_pricing.service import Service
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.model_sync import ModelSync
from tldp_pricing.training.scheduler import SNAPSHOT_INTERVAL_QUOTES


class EmbeddedService(embedded_service.EmbeddedService):
    """Serves the config and the store in `directory`, starting `hour` hours after `START_TIME`."""

    def __init__(self, directory: Path, hour: float) -> None:
        self.directory = directory
        super().__init__(directory / CONFIG_FILE_NAME, START_TIME + timedelta(hours=hour))

    def restart(self, hour: float) -> None:
        """Stop the service and start it as `tldp serve` does. Raises `TldpError` if it refuses the config."""
        self.close()
        self.__init__(self.directory, hour)

    def advance_clock(self, hour: float) -> None:
        """Move the clock to `hour`, and return once expiry and training have caught up."""
        self.service.advance_clock(START_TIME + timedelta(hours=hour))
        self.service.synchronize_markets(self.service.markets.by_id.keys())

    def create_quote_sets(self, requests: list[QuoteSetRequest]) -> list[list[Quote]]:
        async def send_requests():
            return await asyncio.gather(*map(self.service.create_quote_set, requests))

        return self._runner.run(send_requests())

    def read_status(self, market_name: str) -> MarketStatus:
        return read_market_statuses(self.service.store, [self.service.markets.get_market(market_name)])[0]

    def _create_service(self, store: Store, writer: Writer) -> Service:
        """Return a service that stores snapshots only as often as it does on the real clock.

        On a test clock, the service otherwise stores a snapshot in every step, so that replicas agree. One
        process does not need that, and its CPU time would be significant at low traffic.
        """
        with patch("tldp_pricing.service.ModelSync", lambda store, **_: ModelSync(store)):
            service = Service(store, writer)
        service.scheduler._snapshot_interval_quotes = SNAPSHOT_INTERVAL_QUOTES
        return service
