"""The cost of a quote is independent of the number of stored quotes.

Work is counted in SQLite virtual machine instructions, so no test depends on timing.
"""

import asyncio
import gc
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.faults.workload import build_market_config
from tldp_pricing.config import parse_config
from tldp_pricing.errors import TldpError
from tldp_pricing.rollout import config_plan
from tldp_pricing.rollout.plan_commit import apply_plan
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.service import Service
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer


@pytest.fixture
def store(tmp_path):
    store = Store(f"sqlite:///{tmp_path}/tldp.db")
    store.migrate_schema()
    store.engine.dispose()
    yield store
    store.engine.dispose()


async def simulate_traffic(service, first_customer, customer_count, *, with_feedback=True):
    """Quote one batch of new customers, then run the background tasks until they are idle."""
    requests = [
        Ask(market="shop", customer_id=f"c{index}", covariates={"visits": index % 50})
        for index in range(first_customer, first_customer + customer_count)
    ]
    quotes = await service.create_quotes(requests)
    feedback = [Feedback(quote_id=quote.quote_id, revenue=quote.price) for quote in quotes if with_feedback]
    await service.record_feedback_batch(feedback, wait=False)
    while service.markets.run_iteration() | service.expiry_worker.run_iteration():
        continue


def measure_checkout_cost(service, first_customer):
    """Run five checkouts. Return the SQLite instruction count and the number of allocated Python memory blocks."""
    engine, instruction_count = service.store.engine, 0

    def count_instruction():
        nonlocal instruction_count
        instruction_count += 1

    def install_progress_handler(connection, _):
        connection.set_progress_handler(count_instruction, 1)

    engine.dispose()
    sa.event.listen(engine, "connect", install_progress_handler)
    for offset in range(5):
        asyncio.run(simulate_traffic(service, first_customer + offset, 1))
    sa.event.remove(engine, "connect", install_progress_handler)
    engine.dispose()
    gc.collect()
    return instruction_count, sys.getallocatedblocks()


def test_work_and_memory_do_not_grow_with_quote_count(store, tmp_path):
    config_text = build_market_config("shop", 'hold = "1h"', "holdout = 0.1", "baseline_price = 20")
    with closing(Writer(store)) as writer:
        plan = config_plan.build_plan(store, parse_config(config_text, tmp_path / "tldp.toml"))
        writer.run_transaction(lambda transaction: apply_plan(transaction, plan))
        service = Service(store, writer)
        service.close()  # Stops the background threads; simulate_traffic runs their tasks synchronously.
        asyncio.run(simulate_traffic(service, 0, 1000))
        initial_instructions, initial_blocks = measure_checkout_cost(service, 1000)
        for first_customer in range(2000, 22_000, 1000):
            asyncio.run(simulate_traffic(service, first_customer, 1000, with_feedback=first_customer < 12_000))
        final_instructions, final_blocks = measure_checkout_cost(service, 22_000)
    assert 0 < final_instructions < 1.2 * initial_instructions
    assert final_blocks - initial_blocks < 5000


def test_oversized_source_error_suggests_max_rows(store, tmp_path, monkeypatch):
    (tmp_path / "history.csv").write_text("visits,price,sold\n" + "1,20,1\n2,30,0\n" * 500)
    source = 'sources = [{ name = "history", path = "history.csv", price = "price", sold = "sold" }]'
    monkeypatch.setattr("tldp_pricing.datasets.source_loader.MAX_SOURCE_BYTES", 10_000)
    with pytest.raises(TldpError, match=r"source 'history'.* is over .* max_rows below 3\d\d"):
        config_plan.build_plan(store, parse_config(build_market_config("shop", source), tmp_path / "tldp.toml"))
