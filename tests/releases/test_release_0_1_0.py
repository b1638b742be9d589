"""A store written by release 0.1.0 opens without data loss and keeps working, on SQLite and PostgreSQL."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import Server, wait_until
from tests.releases.contents import read_contents, select_expected_fields
from tests.releases.stores import load_release_store
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.holdout import ArmStatistics
from tldp_pricing.quotes.checkpoints import Checkpoint
from tldp_pricing.store import markets, snapshots
from tldp_pricing.store.database import Store

RELEASE = "0.1.0"
FIXTURE_DIRECTORY = Path(__file__).with_name(RELEASE)
EXPECTED_CONTENTS = json.loads((FIXTURE_DIRECTORY / "contents.json").read_text())
OPEN_QUOTE_IDS = ("q-25", "q-26", "q-27", "q-28", "alias")

# Reported by release 0.1.0 for a copy of the fixture.
EXPECTED_LIFT = {
    "verdict": "too early to tell",
    "customers": 22,
    "holdout_customers": 1,
    "profit_per_customer": 5.090909090909091,
    "holdout_profit_per_customer": 15.0,
    "difference": -9.90909090909091,
    "low": None,
    "high": None,
}
# After a revenue of 20, and so a profit of 15, for each of OPEN_QUOTE_IDS.
EXPECTED_LIFT_AFTER_FEEDBACK = EXPECTED_LIFT | {
    "customers": 26,
    "holdout_customers": 2,
    "profit_per_customer": 172 / 26,
    "difference": 172 / 26 - 15,
}

# Read from the fixture's tables, because the API does not report these values.
EXPECTED_SEEDS = {"shop": 9061424983481356773, "silent": 883229315316204628}
EXPECTED_TREATMENT_ARM = ArmStatistics(
    customer_count=22,
    buyer_count=9,
    profit_sum=112 * 10**9,
    profit_square_sum=16005 * 10**17,
    profit_cube_sum=22687 * 10**27,
    quote_count=22,
)
EXPECTED_HOLDOUT_ARM = ArmStatistics(
    customer_count=1,
    buyer_count=1,
    profit_sum=15 * 10**9,
    profit_square_sum=225 * 10**18,
    profit_cube_sum=3375 * 10**27,
    quote_count=1,
)
CHECKPOINT_LIFT = EXPECTED_LIFT | {
    "customers": 24,
    "profit_per_customer": 6.520833333333333,
    "difference": -8.479166666666668,
}
EXPECTED_CHECKPOINTS = {
    "shop": [
        Checkpoint(
            at=1799043520.6636252, quotes=25, sales=12, revenue=231.5, profit=171.5, prices=488, lift=CHECKPOINT_LIFT
        )
    ],
    "silent": [Checkpoint(at=1799043522.0984898, quotes=0, sales=0, revenue=0, profit=0, prices=0, lift=None)],
}


def assert_lift_equals(server, expected_lift):
    assert select_expected_fields(expected_lift, server.get_market("shop")["lift"]) == expected_lift
    (phase,) = server.get_json("/markets/shop/phases")["phases"]
    assert phase["lift"] == server.get_market("shop")["lift"]
    assert phase["started_at"].startswith("2027-01-04")


def assert_stored_state_unchanged(store):
    with store.begin_read() as connection:
        rows = markets.read_all_markets(connection)
        states = {row.name: MarketState.from_json(row.state_json) for row in rows}
        checkpoints = {
            row.name: list(map(Checkpoint.model_validate_json, markets.read_checkpoints(connection, row.id)))
            for row in rows
        }
        assert snapshots.read_snapshot(connection, rows[0].id), "the snapshot was not rebuilt in the current format"
    assert checkpoints == EXPECTED_CHECKPOINTS
    assert {name: state.seed for name, state in states.items()} == EXPECTED_SEEDS
    assert [(state.watermark, state.min_hold_ordinal) for state in states.values()] == [(25, 0), (60, 60)]
    experiment = states["shop"].experiment
    assert (experiment.treatment, experiment.holdout) == (EXPECTED_TREATMENT_ARM, EXPECTED_HOLDOUT_ARM)


def assert_report_includes_stored_quotes(server, store):
    def is_aggregated():
        with store.begin_read() as connection:
            state = MarketState.from_json(markets.find_market(connection, "shop").state_json)
        return state.ledger.aggregated_ordinal == state.quote_count

    wait_until(is_aggregated)
    expected, total = EXPECTED_CONTENTS["shop"], server.get_json("/markets/shop/report")["total"]
    records = [record for record in expected["quotes"] if record["state"] == "settled"]
    assert total["quote_count"] == expected["counts"]["quotes"]
    assert total["sale_count"] == sum(record["revenue"] != 0 for record in records) > 0
    assert total["units"] == sum(record["units"] or 1 for record in records if record["revenue"])
    for key in ("revenue", "profit"):
        assert total[key] == pytest.approx(sum(record[key] for record in records))


def assert_prices_are_held(server):
    quotes = [quote for quote in EXPECTED_CONTENTS["shop"]["quotes"] if quote["reason"] == "policy"]
    held_quotes = [quote for quote in quotes if quote["customer_id"] and quote["state"] != "void"]
    assert held_quotes
    for quote in held_quotes:
        response = server.request_quote("shop", covariates={"visits": 0.5}, customer_id=quote["customer_id"])
        assert (response["reason"], response["price"]) == ("held", quote["price"])


@pytest.fixture
def store(database_url, tmp_path):
    """The release's store: its own file on SQLite, and a copy of its rows on PostgreSQL."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    store = Store(database_url)
    if store.is_postgresql:
        load_release_store(store.engine, RELEASE)
    yield store
    store.engine.dispose()


def test_released_store_opens_unchanged_and_accepts_requests(store, tmp_path):
    with Server(tmp_path, (tmp_path / "tldp.toml").read_text(), "--database", store.url) as server:
        assert select_expected_fields(EXPECTED_CONTENTS, read_contents(server)) == EXPECTED_CONTENTS
        assert_lift_equals(server, EXPECTED_LIFT)
        assert_stored_state_unchanged(store)
        assert_report_includes_stored_quotes(server, store)
        assert server.request_quote("silent", covariates={"visits": 1})["reason"] == "paused"

        # The stored request key still matches, so a repeated request reuses the open quote.
        open_quote = server.get_json("/quotes/q-28")
        response = server.request_quote("shop", covariates=open_quote["covariates"], customer_id="c-28")
        assert response["quote_id"] == "q-28"

        explanation = server.get_json("/quotes/q-28/explanation")
        assert (explanation["is_attributed"], explanation["mean_price"]) == (False, open_quote["price"])
        new_quote = server.request_quote("shop", covariates=open_quote["covariates"])
        assert server.get_json(f"/quotes/{new_quote['quote_id']}/explanation")["is_attributed"]
        server.post_json(f"/quotes/{new_quote['quote_id']}/void")
        assert server.get_json("/markets/shop/audit", group_by="visits")["contributions"][0]["name"] == "unattributed"

        assert_prices_are_held(server)
        assert server.send_feedback([{"quote_id": quote_id} for quote_id in OPEN_QUOTE_IDS], 20) == ["recorded"] * 5
        assert server.get_counts("shop")["learned"] == EXPECTED_CONTENTS["shop"]["counts"]["learned"] + 5
        assert_lift_equals(server, EXPECTED_LIFT_AFTER_FEEDBACK)


def test_released_feedback_stays_consistent_when_retried_or_changed(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    records = [record for record in EXPECTED_CONTENTS["shop"]["quotes"] if record["state"] == "settled"]
    sale = next(record for record in records if record["revenue"])
    amended, voided, erased, *_ = (record for record in records if not record["revenue"] and record["customer_id"])
    # In release 0.1.0, neither units without revenue nor an alias changed any total.
    with closing(sqlite3.connect(tmp_path / "tldp.db")) as connection, connection:
        connection.execute("UPDATE quotes SET units = 1 WHERE revenue = 0")
        connection.execute("INSERT INTO aliases VALUES ('sold-alias', ?, '{}', NULL, 'held')", [sale["quote_id"]])

    with Server(tmp_path, (tmp_path / "tldp.toml").read_text()) as server:
        initial_sale_count = server.get_market("shop")["sales"]
        assert server.send_feedback([{"quote_id": "sold-alias"}, sale], sale["revenue"]) == ["duplicate"] * 2
        assert server.post_json("/feedback", quote_id=amended["quote_id"], revenue=0, units=1)["status"] == "duplicate"
        server.post_json("/feedback", quote_id=amended["quote_id"], revenue=0, amend=True)
        server.post_json(f"/quotes/{voided['quote_id']}/void")
        server.post_json("/customers/erase", customer_id=erased["customer_id"])
        assert server.get_market("shop")["sales"] == initial_sale_count
        server.post_json("/feedback", quote_id="sold-alias", revenue=0, amend=True)
        assert server.get_market("shop")["sales"] == initial_sale_count - 1

        # The alias of a quote that was still open at the upgrade is a separate sale.
        statuses = server.send_feedback([{"quote_id": "alias"}, server.get_json("/quotes/alias")], 20)
        assert (statuses, server.get_market("shop")["sales"]) == (["recorded"] * 2, initial_sale_count + 1)
