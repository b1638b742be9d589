"""Compares the order of items with a sort in Python, on both back ends."""

from contextlib import closing
from itertools import product
from random import Random

import pytest

from tldp_pricing.store import item_ranking, items, ledger
from tldp_pricing.store.database import Store
from tldp_pricing.store.item_ranking import TotalsSelection, rank_items
from tldp_pricing.store.items import ItemRow
from tldp_pricing.store.ledger import TotalsKey

ITEM_IDS = [f"item{index:02}" for index in range(40)]
SELECTION = TotalsSelection(market_id=1, dimension="item_id", days=[29, 30], month_starts=[31], fraction_scale=4)


@pytest.mark.parametrize("max_bound_ids", [0, 100])
def test_ranking_by_profit_matches_sort_for_any_sign_and_candidates(database_url, monkeypatch, max_bound_ids):
    monkeypatch.setattr(item_ranking, "_MAX_BOUND_IDS", max_bound_ids)
    rng, profits, sums_by_key = Random(0), dict.fromkeys(ITEM_IDS, 0), {}
    for item_id, (is_monthly, day) in product(ITEM_IDS[5:], [(False, 28), (False, 29), (False, 30), (True, 31)]):
        whole, fraction = rng.choice([-1, 0, 0, 1]), rng.choice([0, 0, 0, 2])
        sums_by_key[TotalsKey("item_id", is_monthly, day, item_id)] = [1, 0, 0, 0, whole, fraction, 0, 0]
        profits[item_id] += (day != 28) * (whole + fraction / 4)
    with closing(Store(database_url)) as store:
        store.migrate_schema()
        with store.engine.connect() as connection:
            items.save_quoted_items(connection, [ItemRow(1, item_id) for item_id in ["", *ITEM_IDS]])
            ledger.add_totals(connection, 1, sums_by_key)
            assert sorted(item_ranking.read_item_ids(connection, 1, "all", now=0)) == ITEM_IDS
            for candidate_ids, sign, max_rows in product([None, [], ITEM_IDS[::3]], [1, -1], [3, 25, 50]):
                expected_ids = sorted(
                    ITEM_IDS if candidate_ids is None else candidate_ids, key=lambda name: sign * profits[name]
                )
                options = {"is_descending": sign < 0, "max_rows": max_rows}
                assert rank_items(connection, SELECTION, candidate_ids, "profit", **options) == expected_ids[:max_rows]
