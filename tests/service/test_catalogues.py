"""Items, list prices, effective times and choice sets, through HTTP and the client."""

import csv
from datetime import date
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server
from tldp_pricing.client import Client
from tldp_pricing.reporting.export import export_quotes
from tldp_pricing.schemas import SetItem

CONFIG = """
[defaults]
price = { min = 0.7, max = 1.3, relative_to = "list_price" }
seed = 1

[markets]
shop = { timezone = "Europe/Berlin", covariates.visits = { min = 0, max = 9, optional = true } }
ending = { price = { min = 0.7, max = 1.3, relative_to = "list_price", ending = 0.99 } }
hold = { hold = "1h" }
change = { max_change = 0.01 }
holdout = { holdout = 0.5 }
by_item = { holdout = 0.5, holdout_unit = "item" }
pages = {}
stocked = {}
fixed = { policy = "tldp", price = { min = 10, max = 40 } }
origin = {}
copy = { sources = [{ market = "origin", price_scale = 4 }] }

[markets.plans]
price = { min = 0.5, max = 1.8, relative_to = "list_price" }
[[markets.plans.sources]]
path = "plans.csv"
price = "price"
sold = "sold"
item_id = "plan"
list_price = "list"
set_id = "page"
own = true
"""
LIST_PRICES = {"basic": 10, "plus": 11, "pro": 12}
ITEMS = [{"item_id": item_id, "list_price": list_price} for item_id, list_price in LIST_PRICES.items()]


def compute_choice_probabilities(prices):
    weights = np.exp((np.array([13, 14, 15]) - prices) / 3)
    return weights / (1 + weights.sum(axis=-1, keepdims=True))


def write_plan_history(path):
    rng = np.random.default_rng(0)
    prices = (np.array([*LIST_PRICES.values()]) * rng.uniform(0.6, 1.7, (1500, 3))).round(2)
    choices = (rng.random((len(prices), 1)) > compute_choice_probabilities(prices).cumsum(axis=1)).sum(axis=1)
    lines = [
        f"{page},{item_id},{list_price},{prices[page, index]},{int(choices[page] == index)}"
        for page in range(len(prices))
        for index, (item_id, list_price) in enumerate(LIST_PRICES.items())
    ]
    path.write_text("\n".join(["page,plan,list,price,sold", *lines]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("catalogues")
    write_plan_history(directory / "plans.csv")
    with Server(directory, CONFIG, *TEST_CLOCK_FLAGS) as server:
        yield server


def get_record(server, quote):
    return server.get_json(f"/quotes/{quote['quote_id']}")


def request_set(server, market="pages", items=ITEMS, **fields):
    return server.post_json("/quote/set", market=market, items=items, **fields)["quotes"]


def get_values(quotes, name):
    return [quote[name] for quote in quotes]


def get_outcomes(server, quotes):
    return [(record["state"], record["revenue"]) for record in (get_record(server, quote) for quote in quotes)]


def is_ordered(prices, ratio):
    return all(later >= ratio * earlier - 1e-9 for earlier, later in pairwise(prices))


@pytest.mark.parametrize(("list_price", "expected_range"), [(9.99, (7.99, 11.99)), (4500, (3150.99, 5849.99))])
def test_bounds_are_relative_and_the_ending_is_absolute(server, list_price, expected_range):
    record = get_record(server, server.request_quote("ending", list_price=list_price))
    assert (record["lowest_allowed"], record["highest_allowed"]) == expected_range


def test_item_without_a_grid_price_gets_its_list_price(server):
    first, second = (server.request_quote("ending", item_id="gum", list_price=0.5, customer_id="c") for _ in range(2))
    assert (first["price"], second["quote_id"]) == (0.5, first["quote_id"])
    assert "list price" in first["warnings"][0]
    assert server.post_for_error("/quote", market="ending", item_id="gum", min_price=0.6)[0] == 422


def test_list_price_defaults_to_the_last_known_one(server):
    requests = [{"list_price": 20}, {}, {"list_price": 50}, {}]
    quotes = server.post_json(
        "/quote/batch", quotes=[{"market": "shop", "item_id": "mug", **each} for each in requests]
    )
    quotes = [*quotes["quotes"], server.request_quote("shop", item_id="mug")]
    assert get_values(quotes, "list_price") == [20, 20, 50, 50, 50]
    assert [quote.get("previous_price") for quote in quotes] == [None, *get_values(quotes[:-1], "price")]
    assert len(server.get_json("/markets/shop/quotes", item_id="mug")["quotes"]) == 5
    assert server.request_quote("plans", item_id="plus")["list_price"] == 11


def test_rejected_batch_stores_no_list_price(server):
    requests = [{"market": "shop", "item_id": "cup", "list_price": 5}, {"market": "shop", "item_id": "unknown"}]
    status, detail = server.post_for_error("/quote/batch", quotes=requests)
    assert status == 422
    assert "quotes[1]: list_price is required" in detail
    assert server.post_for_error("/quote", market="shop", item_id="cup")[0] == 422


def test_retry_must_repeat_the_item_and_the_time(server):
    request = {"quote_id": "night", "item_id": "room", "list_price": 90, "effective_at": "2027-07-01T00:00:00+02:00"}
    quote = server.request_quote("shop", **request)
    assert server.request_quote("shop", **request | {"effective_at": "2027-06-30T22:00:00Z"}) == quote
    for change in {"item_id": "suite"}, {"list_price": 91}, {"effective_at": "2027-07-02"}:
        assert server.post_for_error("/quote", market="shop", **request | change)[0] == 409


def test_reload_reuses_only_a_quote_of_the_same_offer(server):
    request = {"customer_id": "guest", "item_id": "room", "list_price": 90, "effective_at": "2027-07-01"}
    changes = [{}, {"item_id": "suite"}, {"effective_at": "2027-07-02"}, {"list_price": None}, {"list_price": 91}]
    quote_ids = [server.request_quote("shop", **request | change)["quote_id"] for change in changes]
    assert [quote_ids.index(quote_id) for quote_id in quote_ids] == [0, 1, 2, 0, 4]


def test_client_sends_a_date_in_the_market_timezone(server, tmp_path):
    with Client(server.url) as client:
        quote = client.quote("shop", item_id="tent", list_price=Decimal("30"), effective_at=date(2027, 7, 1))
    assert server.get_json(f"/quotes/{quote.quote_id}")["effective_at"] == "2027-06-30T22:00:00Z"
    export_quotes(f"sqlite:///{server.directory}/tldp.db", "shop", tmp_path / "shop.csv")
    row = list(csv.DictReader((tmp_path / "shop.csv").read_text("utf-8-sig").splitlines()))[-1]
    assert (row["item_id"], row["list_price"], row["effective_at"]) == ("tent", "30.0", "2027-06-30T22:00:00.000Z")


def test_hold_is_per_customer_and_item(server):
    def request_reason(item_id, customer_id):
        return server.request_quote("hold", item_id=item_id, list_price=100, customer_id=customer_id)["reason"]

    keys = [("a", "ann"), ("b", "ann"), ("a", "bob"), ("a", None), ("b", None)]
    assert [request_reason(*key) for key in keys] == ["policy"] * 5
    server.advance_clock(minutes=40)
    assert [request_reason(*key) for key in keys] == ["held"] * 5
    server.post_json("/customers/erase", customer_id="ann")
    assert [request_reason(*key) for key in keys] == ["policy"] * 2 + ["held"] * 3


def test_max_change_without_a_customer_is_per_item(server):
    prices = get_values(server.request_quotes("change", 20, item_id="a", list_price=100), "price")
    assert len(set(prices)) > 1
    assert all(abs(later / earlier - 1) <= 0.01 + 1e-9 for earlier, later in pairwise(prices))


def test_items_are_listed_and_searched(server):
    page = server.get_json("/markets/plans/items", limit=2)
    assert [(item["item_id"], item["source_row_count"]) for item in page["items"]] == [("basic", 1500), ("plus", 1500)]
    assert get_values(server.get_json("/markets/plans/items", after=page["next"])["items"], "item_id") == ["pro"]
    with Client(server.url) as client:
        assert [item.item_id for item in client.list_items("plans", search="P").items] == ["plus", "pro"]
        assert not client.list_items("plans", search="%").items
        assert client.market("plans").item_count == 3


def test_curve_spans_the_range_of_the_item(server):
    curve = server.post_json("/markets/plans/curve", item_id="basic", effective_at="2027-07-01")
    assert (curve["prices"][0], curve["prices"][-1]) == (5, 18)
    assert curve["demand"][-1] < 0.5 * curve["demand"][0]
    assert server.post_for_error("/markets/plans/curve", item_id="unknown")[0] == 422


def test_market_source_converts_items_and_list_prices(server):
    quotes = server.request_quotes("origin", 60, item_id="lamp", list_price=25)
    server.send_feedback(quotes, lambda quote: quote["price"] * (quote["price"] < 25))
    assert server.get_market("copy")["sources"][0]["rows"] == 60
    assert server.request_quote("copy", item_id="lamp")["list_price"] == 100


@pytest.mark.parametrize("market", ["plans", "ending", "by_item"])
def test_dashboard_shows_a_catalogue(server, market):
    server.request_quote(market, item_id="basic", list_price=10)
    response = server.http.get(f"/dashboard/markets/{market}/what-if")
    assert "times the list price" in response.text
    assert 'name="list_price"' in response.text


def test_joint_prices_are_near_the_optimum_of_the_page(server):
    prices = np.array([get_values(request_set(server, "plans"), "price") for _ in range(20)])
    equal_prices = np.linspace(5, 18, 100)[:, None]
    best_profit = (compute_choice_probabilities(equal_prices) * equal_prices).sum(axis=1).max()
    assert (compute_choice_probabilities(prices) * prices).sum(axis=1).mean() > 0.98 * best_profit


@pytest.mark.parametrize("market", ["plans", "pages", "hold", "change", "holdout"])
def test_prices_are_in_order_under_every_rule(server, market):
    server.request_quote(market, item_id="basic", list_price=10, min_price=12, customer_id="order-0")
    for index in range(8):
        # A page in the opposite order sets last prices that conflict with the order of the next page.
        for items, ratio in (ITEMS[::-1], 1), (ITEMS, 1.2):
            quotes = request_set(server, market, items, min_price_ratio=ratio, customer_id=f"order-{index}")
            assert is_ordered(get_values(quotes, "price"), ratio)
            assert len({quote["reason"] == "holdout" for quote in quotes}) == 1


def test_bounds_of_one_item_constrain_the_others(server):
    items = [*ITEMS[:2], ITEMS[2] | {"max_price": 9}]
    prices = get_values(request_set(server, "plans", items, min_price_ratio=1.1), "price")
    assert is_ordered(prices, 1.1)
    assert prices[2] <= 9


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"items": ITEMS[:1]}, "items"),
        ({"items": ITEMS + ITEMS[:1]}, "items[3]: item_id 'basic' occurs twice"),
        ({"items": [*ITEMS, {"item_id": "unknown"}]}, "items[3]: list_price is required"),
        ({"min_price_ratio": 1.6}, "items[2]: no allowed price is at least min_price_ratio 1.6"),
        ({"item_id": "basic"}, "item_id"),
        ({"market": "fixed"}, 'policy = "guided"'),
        ({"market": "by_item"}, "must share an arm"),
    ],
)
def test_invalid_set_is_rejected(server, fields, expected):
    quote_count = server.get_counts("pages")["quotes"]
    status, detail = server.post_for_error("/quote/set", **{"market": "pages", "items": ITEMS} | fields)
    assert status == 422
    assert expected in detail
    assert server.get_counts("pages")["quotes"] == quote_count


def test_retry_and_reload_return_the_same_set(server):
    quotes = request_set(server, quote_id="page", customer_id="reload")
    quote_count = server.get_counts("pages")["quotes"]
    assert request_set(server, quote_id="page", customer_id="reload") == quotes
    assert get_values(request_set(server, customer_id="reload"), "quote_id") == ["page:0", "page:1", "page:2"]
    assert get_values(request_set(server, quote_id="again", customer_id="reload"), "price") == get_values(
        quotes, "price"
    )
    assert server.get_counts("pages")["quotes"] == quote_count
    for change in {"items": ITEMS[:2]}, {"min_price_ratio": 1}:
        request = {"market": "pages", "items": ITEMS, "quote_id": "page", "customer_id": "reload"}
        assert server.post_for_error("/quote/set", **request | change)[0] == 409
    discounted = request_set(server, customer_id="reload", discount=0.1)
    assert get_values(discounted, "price") == get_values(quotes, "price")
    assert server.request_quote("pages", customer_id="reload", **ITEMS[0])["reason"] == "policy"
    changed = request_set(server, items=[*ITEMS[:2], ITEMS[2] | {"cost": 1}], customer_id="reload")
    assert get_values(changed, "reason") == ["policy"] * 3


def test_feedback_settles_the_set_and_an_amendment_moves_the_sale(server):
    quotes = request_set(server)
    assert server.send_feedback(quotes[1:2], 11, wait=False) == ["recorded"]
    assert get_outcomes(server, quotes) == [("settled", 0), ("settled", 11), ("settled", 0)]
    assert server.send_feedback(quotes[:1], 0, wait=False) == ["duplicate"]
    server.post_json("/feedback", quote_id=quotes[2]["quote_id"], revenue=12, amend=True)
    assert get_outcomes(server, quotes) == [("settled", 0), ("settled", 0), ("settled", 12)]
    receipt = server.post_json("/feedback", quote_id=quotes[0]["quote_id"], revenue=10)
    assert "is also sold" in receipt["warnings"][0]
    assert get_outcomes(server, quotes) == [("settled", 10), ("settled", 0), ("settled", 12)]


def test_sale_after_a_no_sale_in_the_same_batch_is_recorded(server):
    quotes = request_set(server)
    statuses = server.send_feedback(quotes, lambda quote: 12 * (quote is quotes[2]), wait=False)
    assert statuses == ["recorded", "duplicate", "recorded"]
    assert get_outcomes(server, quotes) == [("settled", 0), ("settled", 0), ("settled", 12)]


def test_void_applies_to_the_set_but_keeps_another_sale(server):
    quotes = request_set(server)
    server.send_feedback(quotes[:1], 10, wait=False)
    server.post_json(f"/quotes/{quotes[1]['quote_id']}/void")
    assert [state for state, _ in get_outcomes(server, quotes)] == ["settled", "void", "settled"]
    server.post_json(f"/quotes/{quotes[0]['quote_id']}/void")
    assert [state for state, _ in get_outcomes(server, quotes)] == ["void"] * 3


def test_orders_that_share_a_set_are_separate_sales(server):
    first, second, third = (request_set(server, quote_id=name, customer_id="twice") for name in ("one", "two", "three"))
    sale_count = server.get_market("pages")["sales"]
    assert server.send_feedback([first[0], second[0], third[1]], 10, wait=False) == ["recorded"] * 3
    assert server.get_market("pages")["sales"] == sale_count + 3


def test_client_quotes_a_set(server):
    items = [SetItem(item_id="basic", list_price=10), {"item_id": "pro", "list_price": Decimal(12)}]
    with Client(server.url) as client:
        quotes = client.quote_set("pages", items, min_price_ratio=1.3, fallback_prices=[10, 13])
    assert [quote.reason for quote in quotes] == ["policy"] * 2
    assert is_ordered([quote.price for quote in quotes], 1.3)
    assert all(server.get_json(f"/quotes/{quote.quote_id}")["shown"] for quote in quotes)


def test_sold_out_item_is_left_out_of_the_set(server):
    entry = {"item_id": "plus", "units": 0, "expires_at": "2030-01-01T00:00:00Z"}
    server.post_json("/markets/stocked/inventory", inventory=[entry])
    quotes, reloaded = (request_set(server, "stocked", customer_id="c", min_price_ratio=1.1) for _ in range(2))
    assert get_values(quotes, "reason") == ["policy", "sold_out", "policy"]
    assert get_values(reloaded[::2], "quote_id") == get_values(quotes[::2], "quote_id")
    server.send_feedback(quotes[:1], 10, wait=False)
    assert [state for state, _ in get_outcomes(server, quotes)] == ["settled", "void", "settled"]


def test_explanation_sums_to_a_joint_price_and_to_a_list_price(server):
    for quote in request_set(server, "plans")[0], server.request_quote("ending", item_id="mint", list_price=0.5):
        explanation = server.get_json(f"/quotes/{quote['quote_id']}/explanation")
        total = explanation["mean_price"] + sum(get_values(explanation["contributions"], "value"))
        assert total == pytest.approx(quote["price"])
