"""Inventory through the API: counts, sales, sold-out quotes and bid prices."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server, run_cli
from tldp_pricing.client import Client
from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.quotes.inventory.planning import is_plan_reusable
from tldp_pricing.schemas import InventoryCount
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.inventory import InventoryRow
from tldp_pricing.training.observations import ObservationReader

KEY_ENV = {"TLDP_API_KEY": "api-key", "TLDP_ADMIN_KEY": "admin-key"}
CONFIG = """
[defaults]
price = { min = 5, max = 80 }
window = "1h"

[markets.seats]
explore = false
sources = [{ path = "history.csv", price = "price", sold = "sold", own = true }]

[markets.shelf]
outcome = "units"
silence = "void"

[markets.single]
baseline_price = 20
holdout = 0.5

[markets.shadow]
mode = "shadow"
baseline_price = 20
sources = [{ path = "history.csv", price = "price", sold = "sold", own = true }]

[markets.paper]
policy = "abe"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("inventory"), np.random.default_rng(0)
    prices = rng.uniform(5, 80, 2000).round(2)
    history = pl.DataFrame({"price": prices, "sold": (rng.random(2000) < np.exp(-prices / 20)).astype(int)})
    history.write_csv(directory / "history.csv")
    with Server(directory, CONFIG, *TEST_CLOCK_FLAGS, env=KEY_ENV) as server:
        yield server


def get_deadline(server, hours):
    return (datetime.fromisoformat(server.get_json("/clock")["now"]) + timedelta(hours=hours)).isoformat()


def set_units(server, market, item_id, units, hours=100, **fields):
    entry = {"item_id": item_id, "units": units, "expires_at": get_deadline(server, hours), **fields}
    return server.post_json(f"/markets/{market}/inventory", inventory=[entry])["inventory"][0]


def get_entry(server, market, item_id):
    return server.get_json(f"/markets/{market}/inventory", item_id=item_id)["inventory"][0]


def send_sale(server, quote, units=1, **fields):
    feedback = {"quote_id": quote["quote_id"], "revenue": quote["price"] * units, "units": units, **fields}
    return server.post_json("/feedback", **feedback)["status"]


def get_record(server, quote):
    return server.get_json(f"/quotes/{quote['quote_id']}")


def request_bid_price(server, item_id, market="seats"):
    quote = server.request_quote(market, item_id=item_id)
    send_sale(server, quote, 0)
    return get_record(server, quote)["bid_price"]


def test_sales_decrement_once_and_amendments_and_voids_restore(server):
    set_units(server, "seats", "counted", 10)
    first_quote, second_quote = server.request_quotes("seats", 2, item_id="counted")
    assert [send_sale(server, first_quote, 3) for _ in range(2)] == ["recorded", "duplicate"]
    send_sale(server, second_quote)
    server.post_json("/feedback", quote_id=second_quote["quote_id"], event_id="fee", revenue=5)
    assert get_entry(server, "seats", "counted")["units"] == 6
    send_sale(server, first_quote, 1, amend=True)
    assert get_entry(server, "seats", "counted")["units"] == 8
    for _ in range(2):
        server.post_json(f"/quotes/{second_quote['quote_id']}/void")
    assert get_entry(server, "seats", "counted")["units"] == 9
    send_sale(server, first_quote, 0, amend=True)
    assert get_entry(server, "seats", "counted")["units"] == 10


def test_sales_under_two_ids_of_one_held_quote_take_two_units(server):
    set_units(server, "seats", "aliased", 5)
    quotes = [server.request_quote("seats", item_id="aliased", customer_id="c", quote_id=name) for name in "ab"]
    assert quotes[1]["reason"] == "held"
    for quote in quotes[::-1] * 2:
        send_sale(server, quote)
    assert get_entry(server, "seats", "aliased")["units"] == 3


def test_new_count_includes_only_sales_whose_window_has_ended(server):
    set_units(server, "seats", "recounted", 10)
    expired_quote = server.request_quote("seats", item_id="recounted")
    server.advance_clock(hours=2)
    open_quote = server.request_quote("seats", item_id="recounted")
    set_units(server, "seats", "recounted", 7)
    assert (send_sale(server, expired_quote), send_sale(server, open_quote)) == ("late", "recorded")
    assert get_entry(server, "seats", "recounted")["units"] == 6


def test_expired_entry_has_no_effect_and_its_sales_leave_the_next_entry_unchanged(server):
    set_units(server, "seats", "daily", 1, hours=0.1)
    sold_quote, late_quote = server.request_quotes("seats", 2, item_id="daily")
    send_sale(server, sold_quote)
    server.advance_clock(minutes=10)
    assert get_entry(server, "seats", "daily")["state"] == "expired"
    record = get_record(server, server.request_quote("seats", item_id="daily"))
    assert (record["reason"], record["bid_price"]) == ("policy", None)
    set_units(server, "seats", "daily", 4)
    send_sale(server, late_quote)
    send_sale(server, sold_quote, 0, amend=True)
    assert get_entry(server, "seats", "daily")["units"] == 4
    history = server.get_json("/markets/seats/inventory/history", item_id="daily")["history"]
    assert [point["units"] for point in history] == [1, 0, 4]


def test_last_unit_is_censored_and_sold_out_quotes_are_not_trained_on(server, tmp_path):
    set_units(server, "shelf", "last", 5)
    first_quote, last_quote = server.request_quotes("shelf", 2, item_id="last")
    send_sale(server, first_quote, 2)
    server.post_json("/feedback", quote_id=last_quote["quote_id"], revenue=3 * last_quote["price"] - 0.01)
    sold_out_quotes = server.request_quotes("shelf", 400, item_id="last")
    assert {(quote["reason"], quote["price"]) for quote in sold_out_quotes} == {("sold_out", 80)}
    assert send_sale(server, sold_out_quotes[0], 2) == "recorded"
    server.advance_clock(hours=2)
    entry, status = get_entry(server, "shelf", "last"), server.get_market("shelf")
    assert (entry["state"], entry["units"], entry["oversold_units"]) == ("sold_out", 0, 2)
    assert (status["counts"]["learned"], status["counts"]["open"], status["alarms"]) == (2, 0, [])

    assert run_cli(server.directory, "export", tmp_path / "shelf.csv", "--market", "shelf").returncode == 0
    exported = pl.read_csv(tmp_path / "shelf.csv").head(3)
    assert exported["is_censored"].to_list()[:2] == [False, True]
    assert exported["learned"].to_list() == [True, True, False]
    store = Store(f"sqlite:///{server.directory}/tldp.db")
    with store.begin_read() as connection:
        row = markets.find_market(connection, "shelf")
        state = MarketState.from_json(row.state_json)
        definition = read_market_definition(connection, row.id, state)
        reader = ObservationReader(connection, row.id, state, definition, definition.create_encoder())
        assert reader.read_range(0, state.watermark).is_censored.tolist() == [False, True]
    store.close()


def test_bid_price_rises_with_scarcity_and_raises_the_price(server):
    prices, bid_prices = [], []
    for units in (1000, 10, 2):
        set_units(server, "seats", f"scarce-{units}", units, expected_quote_count=60)
        record = get_record(server, server.request_quote("seats", item_id=f"scarce-{units}"))
        prices.append(record["price"])
        bid_prices.append(record["bid_price"])
    assert bid_prices[0] == 0 < bid_prices[1] < bid_prices[2]
    assert prices[0] < prices[1] < prices[2]
    ample_entry, scarce_entry = (get_entry(server, "seats", f"scarce-{units}") for units in (1000, 2))
    assert 1000 - ample_entry["expected_units_left"] == pytest.approx(60 * ample_entry["committed_units"], rel=0.3)
    assert scarce_entry["expected_units_left"] < 0.7
    assert (scarce_entry["bid_price"], scarce_entry["expected_quote_count"]) == (bid_prices[2], 59)


def test_bid_price_follows_forecast_traffic_and_falls_towards_deadline(server):
    for item_id in ("busy", "quiet"):
        set_units(server, "seats", item_id, 10, hours=10)
    server.send_feedback(server.request_quotes("seats", 20, item_id="busy"), 0, wait=False)
    request_bid_price(server, "quiet")
    server.advance_clock(hours=1)
    early_bid_price = request_bid_price(server, "busy")
    assert early_bid_price > 10 + request_bid_price(server, "quiet")
    server.advance_clock(hours=8.9)
    assert request_bid_price(server, "busy") < 1


@pytest.mark.parametrize("market", ["seats", "shelf"])
def test_open_quotes_commit_units_until_they_close(server, market):
    set_units(server, market, "committed", 30, expected_quote_count=200)
    quotes = server.request_quotes(market, 20, item_id="committed", max_price=20)
    committed_units = get_entry(server, market, "committed")["committed_units"]
    assert committed_units > 0
    if market == "seats":
        set_units(server, market, "uncommitted", 30, expected_quote_count=180)
        assert request_bid_price(server, "committed") > request_bid_price(server, "uncommitted")
        server.send_feedback(quotes[:10], 0, wait=False)
        assert get_entry(server, market, "committed")["committed_units"] == pytest.approx(committed_units / 2)
    server.advance_clock(hours=1)
    assert get_entry(server, market, "committed")["committed_units"] == 0


def test_entry_without_item_applies_to_both_arms_and_to_a_paused_market(server):
    set_units(server, "single", None, 2)
    requests = [{"market": "single", "customer_id": f"c{index}"} for index in range(20)]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    for reason in ("holdout", "policy"):
        send_sale(server, next(quote for quote in quotes if quote["reason"] == reason))
    assert server.get_market("single")["lift"]["verdict"] == "invalid"
    # An open quote is not reused, and an item without an entry is unlimited.
    assert {quote["reason"] for quote in server.post_json("/quote/batch", quotes=requests)["quotes"]} == {"sold_out"}
    assert server.request_quote("single", item_id="other")["reason"] == "policy"
    server.post_json("/markets/single/pause")
    quote = server.request_quote("single")
    assert (quote["reason"], quote["price"]) == ("sold_out", 20)
    set_units(server, "single", None, 1)
    assert server.request_quote("single")["reason"] == "paused"


def test_shadow_quote_has_baseline_price_and_policy_price_with_bid_price(server):
    set_units(server, "shadow", "show", 1, expected_quote_count=100)
    record = get_record(server, server.request_quote("shadow", item_id="show"))
    assert record["price"] == 20 < record["bid_price"] < record["policy_price"]


def test_client_sets_and_lists_inventory_with_checkout_key(server):
    expires_at = datetime.fromisoformat(get_deadline(server, 1))
    counts = [InventoryCount(item_id=f"sku-{index:0196}", units=index, expires_at=expires_at) for index in range(1100)]
    with Client(server.url, "api-key") as client:
        assert [entry.units for entry in client.set_inventory("shadow", counts)] == list(range(1100))
        item_ids = [entry.item_id for entry in client.list_inventory("shadow") if entry.item_id.startswith("sku")]
        assert item_ids == [count.item_id for count in counts]
        assert [entry.state for entry in client.list_inventory("shadow", item_id=counts[0].item_id)] == ["sold_out"]
        assert [point.units for point in client.get_inventory_history("shadow", counts[7].item_id).history] == [7]


@pytest.mark.parametrize(
    ("market", "changes", "message"),
    [
        ("seats", {"units": -1}, "units"),
        ("seats", {"expires_at": "2020-01-01T00:00:00Z"}, "inventory[1].expires_at must be after the current time"),
        ("seats", {"item_id": "valid"}, "item_id 'valid' repeats inventory[0]"),
        ("paper", {}, 'inventory needs policy = "guided"'),
    ],
)
def test_invalid_entry_rejects_all_entries(server, market, changes, message):
    entry = {"item_id": "valid", "units": 1, "expires_at": get_deadline(server, 1)}
    status, detail = server.post_for_error(
        f"/markets/{market}/inventory", inventory=[entry, entry | {"item_id": "invalid"} | changes]
    )
    assert status == 422
    assert message in detail
    assert server.get_json(f"/markets/{market}/inventory", item_id="valid")["inventory"] == []


def test_restart_gives_the_same_bid_price(server):
    def request_new_bid_price():
        set_units(server, "seats", "restarted", 8, expected_quote_count=70)
        return request_bid_price(server, "restarted")

    server.advance_clock(hours=2)
    bid_price = request_new_bid_price()
    server.kill_process()
    server.start_process().wait_until_ready()
    assert request_new_bid_price() == bid_price > 0


def test_plan_is_reused_until_units_or_cost_change_or_a_count_is_posted(server):
    set_units(server, "seats", "reused", 200, expected_quote_count=2010)
    first_bid_price = request_bid_price(server, "reused")
    assert [request_bid_price(server, "reused") for _ in range(3)] == [first_bid_price] * 3

    send_sale(server, server.request_quote("seats", item_id="reused"), units=10)
    scarce_bid_price = request_bid_price(server, "reused")
    assert scarce_bid_price > first_bid_price > 0

    set_units(server, "seats", "reused", 190, expected_quote_count=4000)
    busy_bid_price = request_bid_price(server, "reused")
    assert busy_bid_price > scarce_bid_price
    assert get_record(server, server.request_quote("seats", item_id="reused", cost=5))["bid_price"] < busy_bid_price


@pytest.mark.parametrize(
    ("expires_at", "now", "available_units", "current_count", "expected"),
    [
        (10**6, 60, 980, 1, True),
        (10**6, 61, 1000, 1, False),
        (10**6, -1, 1000, 1, False),
        (1000, 6, 1000, 1, False),
        (10**6, 0, 979, 1, False),
        (10**6, 0, 1021, 1, False),
        (10**6, 0, 1000, 22, False),
    ],
)
def test_plan_reuse_is_limited_by_age_units_and_batch_size(expires_at, now, available_units, current_count, expected):
    entry = InventoryRow(1, "item", 1000, expires_at, 0, bid_price=5, planned_at=0, planned_units=1000)
    assert is_plan_reusable(entry, now, available_units, current_count) is expected
