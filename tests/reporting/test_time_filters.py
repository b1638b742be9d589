"""The `since` and `until` filters, compared with a linear scan while the clock steps in both directions."""

import asyncio
import random
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from tldp_pricing.config import parse_config
from tldp_pricing.reporting import records
from tldp_pricing.rollout.config_plan import build_plan
from tldp_pricing.rollout.plan_commit import apply_plan
from tldp_pricing.schemas import Ask
from tldp_pricing.service import Service
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer

CONFIG = "[markets.shop]\nprice = { min = 10, max = 40 }\n"
YEAR_SECONDS = 365 * 86_400


class SettableClock:
    now = datetime(2100, 1, 1, tzinfo=UTC)

    def get_time(self, connection, real_time):
        return self.now.timestamp()


def list_all_ordinals(store, market_id, **filters):
    ordinals, cursor = [], None
    while True:
        page = records.list_records(store, market_id, 7, before=cursor, **filters)
        ordinals += [record.ordinal for record in page.quotes]
        if (cursor := page.next) is None:
            return ordinals


@pytest.mark.parametrize(
    "step_seconds",
    [
        pytest.param([60] * 5 + [YEAR_SECONDS] + [60] * 30 + [-YEAR_SECONDS] + [60] * 5, id="corrected_step"),
        pytest.param([4, -3, 9, -8, 30] * 8, id="small_inversions"),
        pytest.param([500, -400] * 40, id="more_runs_than_are_stored"),
    ],
)
def test_filters_match_a_linear_scan(tmp_path, monkeypatch, step_seconds):
    monkeypatch.setattr(records, "MAX_SCANNED_QUOTES", 11)
    clock, timestamps = SettableClock(), []
    store = Store(f"sqlite:///{tmp_path}/tldp.db", clock)
    store.migrate_schema()
    with closing(Writer(store)) as writer:
        plan = build_plan(store, parse_config(CONFIG, tmp_path / "tldp.toml"))
        writer.run_transaction(partial(apply_plan, plan=plan))
        service = Service(store, writer)
        service.close()  # Stops the background tasks.
        for seconds in step_seconds:
            clock.now += timedelta(seconds=seconds)
            asyncio.run(service.create_quotes([Ask(market="shop")] * 2))
            timestamps += [clock.now] * 2
    market_id, rng = service.markets.get_market("shop").id, random.Random(0)
    bounds = [(clock.now + timedelta(days=1), None), (None, clock.now + timedelta(days=1)), (None, None)]
    bounds += [sorted(rng.sample(timestamps, 2)) for _ in range(10)]
    for since, until in bounds:
        expected_ordinals = [
            ordinal
            for ordinal, timestamp in enumerate(timestamps)
            if (since is None or timestamp >= since) and (until is None or timestamp < until)
        ]
        assert list_all_ordinals(store, market_id, since=since, until=until) == expected_ordinals[::-1]
