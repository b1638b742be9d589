"""A forward step of the system clock changes nothing that cannot be undone."""

import asyncio
import time
from contextlib import ExitStack, closing

from tests.harness import wait_until
from tests.rollout.helpers import apply_config_text, open_store, read_stored_market
from tldp_pricing.quotes.maturity import advance_maturity
from tldp_pricing.reporting.records import find_record
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.service import Service
from tldp_pricing.store import clock_guard, events
from tldp_pricing.store.clock_guard import SUSPENSION_SECONDS, ClockGuard
from tldp_pricing.store.writer import Writer

CONFIG = '[markets.shop]\nprice = { min = 10, max = 40 }\noutcome_horizon = "30d"\nretention = "60d"'
MARKET_ID = 1
STEP_SECONDS = 10**8


def test_step_is_reported_until_it_is_reset_or_accepted():
    guard = ClockGuard()
    readings = [(0, 0), (30, STEP_SECONDS), (60, 0), (90, STEP_SECONDS)]
    readings += [(SUSPENSION_SECONDS, STEP_SECONDS), (SUSPENSION_SECONDS + 90, STEP_SECONDS)]
    steps = [guard.measure_step(1000 + seconds + offset, seconds) for seconds, offset in readings]
    assert steps == [0, STEP_SECONDS, 0, STEP_SECONDS, STEP_SECONDS, 0]


def test_horizon_and_retention_ignore_a_step_until_it_is_accepted(tmp_path, monkeypatch):
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(tmp_path)))
        apply_config_text(store, CONFIG)
        service = stack.enter_context(closing(Service(store, stack.enter_context(closing(Writer(store))))))
        monkeypatch.setattr(service.ledger_worker, "_can_expire", lambda _: True)
        run = stack.enter_context(asyncio.Runner()).run
        run(service.create_quotes([Ask(market="shop", quote_id="q")]))
        run(service.record_feedback(Feedback(quote_id="q", revenue=20), wait=False))
        service.markets.run_iteration()

        monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + STEP_SECONDS)
        run(service.record_feedback(Feedback(quote_id="q", event_id="renewal", revenue=20), wait=False))
        service.writer.run_transaction(lambda transaction: advance_maturity(transaction, market_id=MARKET_ID))
        assert not service.ledger_worker.process_all_markets()
        assert read_stored_market(store, "shop")[0].ledger.maturity_ordinal == 0
        with store.begin_read() as connection:
            assert events.read_events(connection, MARKET_ID, [0])[0][0].is_within_horizon

        monkeypatch.setattr(clock_guard, "SUSPENSION_SECONDS", 0)
        service.ledger_worker.process_all_markets()
        wait_until(lambda: find_record(store, "q") is None)
