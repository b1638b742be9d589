"""Sources that are stored in chunks, and whose items are imported in several transactions."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
import sqlalchemy as sa

from tests.harness import Server
from tests.rollout.helpers import apply_config_text, open_store, read_stored_market
from tldp_pricing.config import load_config
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.rollout.config_plan import build_plan
from tldp_pricing.rollout.plan_commit import apply_plan
from tldp_pricing.schemas import Ask
from tldp_pricing.store import tables
from tldp_pricing.training import item_import
from tldp_pricing.training.sources import load_sources

START_TIME = datetime(2027, 3, 1, tzinfo=UTC)
CONFIG = """
[markets.shop]
price = { min = 0.2, max = 1.2, relative_to = "list_price" }
sources = [{ path = "past.csv", price = "price", sold = "sold", item_id = "item", list_price = "list" }]
"""


def write_history(directory, item_numbers, list_price, row_count=0):
    numbers = list(item_numbers)
    numbers *= max(row_count // len(numbers), 1)
    rows = "".join(
        f"i{number},{10 + index % 20},{index % 3 % 2},{list_price}\n" for index, number in enumerate(numbers)
    )
    (directory / "past.csv").write_text(f"item,price,sold,list\n{rows}")


def read_list_prices(store):
    with store.begin_read() as connection:
        return dict(connection.execute(sa.select(*tables.items.c["item_id", "source_list_price"])).all())


def test_reload_replaces_a_large_source_and_its_items(tmp_path):
    write_history(tmp_path, range(1200), 30, 12_000)
    with Server(tmp_path, CONFIG) as server, closing(open_store(tmp_path)) as store:
        server.request_quote("shop", item_id="i0", customer_id="c")
        write_history(tmp_path, range(600, 2000), 35, 14_000)
        assert server.reload_config(CONFIG) == "the config was reloaded"
        assert read_list_prices(store) == {"i0": None} | {f"i{number}": 35 for number in range(600, 2000)}
        assert server.post_json("/customers/erase", customer_id="c") == {"quotes": 1}
        state, _, source_metadata = read_stored_market(store, "shop")
        assert (state.item_count, state.has_pending_items) == (1401, False)
        with store.begin_read() as connection:
            assert len(load_sources(connection, source_metadata)[0].observations) == 14_000
            history_blob_id, snapshot_blob_id = (
                connection.scalars(sa.select(table.c.blob_id)).one() for table in (tables.histories, tables.snapshots)
            )
            assert history_blob_id
            assert set(connection.scalars(sa.select(tables.blobs.c.id))) == {history_blob_id, snapshot_blob_id} - {None}
    assert '"level": "error"' not in server.log


@pytest.fixture
def embedded(tmp_path):
    write_history(tmp_path, range(1000), 30)
    (tmp_path / "tldp.toml").write_text(CONFIG)
    with closing(EmbeddedService(tmp_path / "tldp.toml", START_TIME)) as embedded:
        yield embedded


def test_interrupted_item_import_is_completed_by_a_rebuild(tmp_path, embedded):
    service = embedded.service
    write_history(tmp_path, range(1200), 35)
    plan = build_plan(service.store, load_config(tmp_path / "tldp.toml"))
    service.writer.run_transaction(partial(apply_plan, plan=plan))
    assert set(read_list_prices(service.store).values()) == {30, 35}
    service.advance_clock(START_TIME)
    assert read_list_prices(service.store) == {f"i{number}": 35 for number in range(1200)}
    state, _, _ = read_stored_market(service.store, "shop")
    assert (state.item_count, state.has_pending_items) == (1200, False)


def test_concurrent_erasures_share_their_rebuilds(embedded):
    service, customer_ids = embedded.service, [f"customer-{index}" for index in range(50)]
    embedded.create_quotes([Ask(market="shop", item_id="i0", customer_id=customer_id) for customer_id in customer_ids])

    async def erase_customers():
        return await asyncio.gather(*map(service.erasure_queue.erase_customer, [*customer_ids, "unknown"]))

    assert asyncio.run(erase_customers()) == [1] * 50 + [0]
    assert service.scheduler.completed_job_count <= 2  # The first transaction can end before the second request.


def test_too_many_items_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(item_import, "MAX_ITEMS", 99)
    write_history(tmp_path, range(100), 30)
    with closing(open_store(tmp_path)) as store, pytest.raises(TldpError, match=r"100 items .* maximum is 99"):
        apply_config_text(store, CONFIG)
