"""Slow work stays out of the writer and out of the thread pool that a pause needs."""

import asyncio
import sys
import threading
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tldp_pricing import service as service_module
from tldp_pricing.api import routes
from tldp_pricing.api.app import create_app
from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.api.metrics import Metrics
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.quotes.inventory import planning
from tldp_pricing.reporting.records import find_record
from tldp_pricing.schemas import Ask, InventoryCount

CONFIG = """
[defaults]
price = { min = 10, max = 40 }
baseline_price = 20
seed = 1

[markets]
prepared = {}
unprepared = {}
concurrent = {}
"""
START_TIME = datetime(2027, 3, 1, tzinfo=UTC)
ITEM_IDS = [str(index) for index in range(40)]


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("isolation") / "tldp.toml"
    config_path.write_text(CONFIG)
    with closing(EmbeddedService(config_path, START_TIME)) as embedded:
        yield embedded


@pytest.fixture
def writer_item_ids(monkeypatch):
    """The items whose plans are computed in the writer's thread."""
    item_ids, compute_chunk = [], planning._compute_chunk

    def record_chunk(model, inputs):
        item_ids.extend(each.item_id for each in inputs if threading.current_thread().name == "writer")
        return compute_chunk(model, inputs)

    monkeypatch.setattr(planning, "_compute_chunk", record_chunk)
    return item_ids


def set_units(embedded, market_name, units_by_id):
    fields = {"expires_at": START_TIME + timedelta(days=9), "expected_quote_count": 200}
    counts = [InventoryCount(item_id=item_id, units=units, **fields) for item_id, units in units_by_id.items()]
    embedded.service.set_inventory(market_name, counts)


def quote_items(embedded, market_name):
    """Return the price and the bid price of a batch with different costs and times, and with one repeated item."""
    set_units(embedded, market_name, {item_id: int(item_id) for item_id in ITEM_IDS})
    requests = [
        Ask(market=market_name, item_id=item_id, cost=index % 5, effective_at=START_TIME + timedelta(hours=index))
        for index, item_id in enumerate([*ITEM_IDS, "7"])
    ]
    records = [find_record(embedded.service.store, quote.quote_id) for quote in embedded.create_quotes(requests)]
    return [(record.price, record.bid_price) for record in records]


def test_large_batch_is_planned_outside_the_writer_with_the_same_prices(embedded, writer_item_ids, monkeypatch):
    prepared_prices = quote_items(embedded, "prepared")
    assert (writer_item_ids, embedded.service.markets.get_market("prepared").model.prepared_plans) == ([], {})
    monkeypatch.setattr(service_module, "MAX_UNPREPARED_REQUESTS", 1000)
    assert quote_items(embedded, "unprepared") == prepared_prices
    assert writer_item_ids == ITEM_IDS[1:]
    assert len({bid_price for _, bid_price in prepared_prices}) > 10


def test_item_that_changes_during_the_preparation_is_planned_again(embedded, writer_item_ids, monkeypatch):
    def prepare_and_change_units(model, inputs, prepare_plans=planning.prepare_plans):
        set_units(embedded, "concurrent", {"30": 3})
        return prepare_plans(model, inputs)

    monkeypatch.setattr(planning, "prepare_plans", prepare_and_change_units)
    quote_items(embedded, "concurrent")
    assert writer_item_ids == ["30"]


def test_pause_is_served_while_more_slow_requests_wait_than_the_pool_has_threads(embedded, monkeypatch):
    release_event, started_event, switch_interval = threading.Event(), threading.Event(), sys.getswitchinterval()

    def block_request(*_, **__):
        started_event.set()
        release_event.wait(60)
        raise TldpError("released")

    monkeypatch.setattr(routes, "compute_audit", block_request)
    monkeypatch.setattr(embedded.service, "acknowledge_alarm", block_request)
    app = create_app(nullcontext, ApiKeys())
    app._app.state.service, app._app.state.metrics = embedded.service, Metrics(embedded.service)

    async def send_requests():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            requests = [client.get("/markets/prepared/audit?group_by=x") for _ in range(45)]
            requests += [client.post("/markets/prepared/alarms/silence/acknowledge") for _ in range(45)]
            slow_responses = asyncio.gather(*requests)
            await asyncio.to_thread(started_event.wait)
            try:
                for action in ("pause", "resume"):
                    (await asyncio.wait_for(client.post(f"/markets/unprepared/{action}"), 30)).raise_for_status()
            finally:
                release_event.set()
            assert {response.status_code for response in await slow_responses} == {422}

    asyncio.run(send_requests())
    assert sys.getswitchinterval() == pytest.approx(switch_interval, abs=2e-6)
