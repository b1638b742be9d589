"""Compares the counts of excluded quotes with a tally, for random overlapping ranges on both back ends."""

from contextlib import closing, nullcontext
from itertools import product
from random import Random

import sqlalchemy as sa

from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.feedback_outage import ExcludedRange
from tldp_pricing.reporting.sale_rate import SaleCounts, compute_sale_rate, count_excluded_quotes
from tldp_pricing.store import tables
from tldp_pricing.store.database import Store

QUOTE_COUNT = 40
CONSTANT_COLUMNS = {"market_id": 1, "shown": True}
CONSTANT_COLUMNS |= dict.fromkeys(("cost", "price", "created_at", "expires_at"), 1)
CONSTANT_COLUMNS |= dict.fromkeys(("reason", "model_version", "default_outcome"), "")


def sample_state(rng, sale_ordinals):
    state = MarketState(quote_count=QUOTE_COUNT, watermark=rng.randrange(QUOTE_COUNT))
    for start in rng.sample(range(QUOTE_COUNT), 3):
        excluded = ExcludedRange(start, rng.choice([None, rng.randint(start, QUOTE_COUNT)]), start, 0.5)
        excluded.sale_count = sum(each < state.watermark and excluded.contains_ordinal(each) for each in sale_ordinals)
        state.feedback_monitor.excluded_ranges.append(excluded)
    return state


def test_excluded_counts_match_tally(database_url, monkeypatch):
    rng = Random(0)
    rows = [
        {"ordinal": ordinal, "id": str(ordinal), "item_id": rng.choice("ab"), "revenue": rng.choice([0, 9])}
        | {"state": "void" if ordinal % 7 == 0 else "settled"}
        for ordinal in range(QUOTE_COUNT)
    ]
    sale_ordinals = {row["ordinal"] for row in rows if row["revenue"] and row["state"] == "settled"}
    with closing(Store(database_url)) as store:
        store.migrate_schema()
        with store.engine.connect() as connection:
            monkeypatch.setattr(store, "begin_read", lambda: nullcontext(connection))  # It sees uncommitted rows.
            connection.execute(sa.insert(tables.markets).values(id=1, name="shop", version=1, state_json=""))
            connection.execute(sa.insert(tables.quotes), [row | CONSTANT_COLUMNS for row in rows])
            for _, latest_count, item_id in product(range(8), (None, 25), (None, "a")):
                state = sample_state(rng, sale_ordinals)
                connection.execute(sa.update(tables.markets).values(state_json=state.to_json()))
                ordinals = {
                    row["ordinal"]
                    for row in rows[-(latest_count or 0) :]
                    if item_id in (None, row["item_id"]) and state.feedback_monitor.find_excluded_range(row["ordinal"])
                }
                expected = len(ordinals), len(ordinals & sale_ordinals)
                assert count_excluded_quotes(store, 1, latest_count, item_id) == expected


def test_sale_rate_is_none_if_every_quote_is_excluded():
    assert compute_sale_rate(SaleCounts(300, 60), SaleCounts(100, 10)) == 0.25
    assert compute_sale_rate(SaleCounts(300, 60), SaleCounts(300, 60)) is None
