"""Quote idempotency, price bounds, holds and baseline prices, on both back ends."""

import itertools
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from random import Random

import pytest

from tests.harness import Server, wait_until

CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40 }

[markets.shop.covariates]
visits = { min = 0, max = 50 }
tier = { levels = ["gold", "Straße"], optional = true }

[markets.offset_grid]
price = { min = 0.07, max = 9.9, step = 0.03 }

[markets.per_request]
cost = "request"

[markets.revenue]
outcome = "revenue"
silence = "void"

[markets.long_hold]
hold = "1h"
baseline_price = 25.555

[markets.short_hold]
hold = "1s"

[markets.max_change]
max_change = 0.1

[markets.experiment]
holdout = 0.3

[markets.shadow]
mode = "shadow"

[markets.minimal]
"""
COVARIATES = {"visits": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    with Server(tmp_path_factory.mktemp("quotes"), CONFIG, "--database", module_database_url) as server:
        yield server


def count_distinct_quotes(quotes):
    return len({(quote["quote_id"], quote["price"]) for quote in quotes})


def test_repeated_quote_id_returns_original_response(server):
    original = server.request_quote("shop", covariates={"visits": 99, "tier": "gold"}, quote_id="a/b c", max_price=30)
    assert original["warnings"]
    retry = server.request_quote("shop", covariates={"tier": "gold", "visits": 99.0}, quote_id="a/b c", max_price=30.0)
    assert retry == original
    record = server.get_json(f"/quotes/{urllib.parse.quote('a/b c', safe='')}")
    assert (record["price"], record["state"], record["policy"]) == (original["price"], "open", "tldp")
    assert (record["covariates"], record["highest_allowed"]) == ({"visits": 99, "tier": "gold"}, 30)


@pytest.mark.parametrize(
    "changed_fields",
    [{"covariates": {"visits": 4}}, {"cost": 1}, {"customer_id": "c"}, {"shown": False}, {"market": "minimal"}],
)
def test_repeated_quote_id_with_different_request_returns_conflict(server, changed_fields):
    request = {"market": "shop", "covariates": COVARIATES, "quote_id": "reused"}
    server.post_json("/quote", **request)
    assert server.post_for_error("/quote", **request | changed_fields)[0] == 409


def test_quote_batch_is_atomic(server):
    initial_count = server.get_counts("shop")["quotes"]
    valid_request = {"market": "shop", "covariates": COVARIATES, "quote_id": "duplicate"}
    invalid_request = valid_request | {"quote_id": "other", "covariates": {}}
    status_code, detail = server.post_for_error("/quote/batch", quotes=[valid_request, invalid_request])
    assert (status_code, "quotes[1]" in detail, "visits" in detail) == (422, True, True)
    assert server.post_for_error("/quote/batch", quotes=[valid_request, valid_request | {"cost": 1}])[0] == 409
    assert server.get_counts("shop")["quotes"] == initial_count
    quotes = server.post_json("/quote/batch", quotes=[valid_request, {"market": "minimal"}, valid_request])["quotes"]
    original, other_market_quote, duplicate = quotes
    assert (original == duplicate, other_market_quote["market"]) == (True, "minimal")
    assert server.get_counts("shop")["quotes"] == initial_count + 1
    assert server.post_json("/quote/batch", quotes=[]) == {"quotes": []}


def test_prices_are_on_grid_and_within_request_bounds(server):
    rng, requests = Random(1), []
    for _ in range(500):
        min_price = round(rng.uniform(-1, 9), rng.randrange(4))
        cost = round(rng.uniform(0, max(min_price, 0) + 0.3), 2)
        max_price = max(min_price, cost, 0.1) + rng.uniform(0.03, 3)
        requests.append({"market": "offset_grid", "min_price": min_price, "max_price": max_price, "cost": cost})
    for request, quote in zip(requests, server.post_json("/quote/batch", quotes=requests)["quotes"], strict=True):
        assert max(request["min_price"], request["cost"], 0.07) <= quote["price"] <= min(request["max_price"], 9.9)
        assert (Decimal(repr(quote["price"])) - Decimal("0.07")) % Decimal("0.03") == 0


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_text"),
    [
        ({"market": "shpo"}, 404, "'shop'"),
        ({"market": "per_request"}, 422, "cost"),
        ({"market": "per_request", "cost": 41}, 422, "cost 41"),
        ({"market": "revenue", "cost": 1}, 422, "cost"),
        ({"market": "minimal", "min_price": 20, "max_price": 19}, 422, "max_price 19"),
        ({"market": "minimal", "max_prise": 20}, 422, "'max_price'"),
        ({"market": "minimal", "max_price": "20"}, 422, "max_price"),
        ({"market": "minimal", "customer_id": ""}, 422, "customer_id"),
        ({"market": "shadow"}, 422, "baseline_price"),
        ({"market": "shadow", "baseline_price": 0}, 422, "baseline_price"),
        ({"market": "experiment", "customer_id": "c"}, 422, "baseline_price"),
    ],
)
def test_error_detail_names_invalid_field(server, body, expected_status, expected_text):
    status_code, detail = server.post_for_error("/quote", **body)
    assert status_code == expected_status
    assert expected_text in detail


def test_identical_request_reuses_open_quote_and_new_id_becomes_alias(server):
    request = {"covariates": COVARIATES, "customer_id": "returning"}
    original = server.request_quote("shop", **request)
    equivalent_request = request | {"covariates": {"visits": 3.0, "tier": None}}
    assert server.request_quote("shop", **equivalent_request) == original | {"reason": "held"}
    alias = server.request_quote("shop", **request, quote_id="second name")
    assert alias == original | {"reason": "held", "quote_id": "second name"}
    assert server.send_feedback([alias, original], 20, wait=False) == ["recorded", "recorded"]
    assert server.request_quote("shop", **request, quote_id="second name") == alias
    assert server.request_quote("shop", **request)["quote_id"] != original["quote_id"]


def test_concurrent_identical_requests_create_one_quote(server):
    with ThreadPoolExecutor(8) as pool:
        quotes = list(pool.map(lambda _: server.request_quote("minimal", customer_id="concurrent"), range(24)))
    quotes += server.request_quotes("minimal", 3, customer_id="concurrent")
    assert count_distinct_quotes(quotes) == 1
    assert count_distinct_quotes(server.request_quotes("minimal", 5, customer_id="batch")) == 1


def test_hold_persists_after_feedback_and_request_bounds_override_it(server):
    original = server.request_quote("long_hold", customer_id="returning")
    server.send_feedback([original], 0)
    held_quote = server.request_quote("long_hold", customer_id="returning")
    assert (held_quote["price"], held_quote["reason"]) == (original["price"], "held")
    assert held_quote["quote_id"] != original["quote_id"]
    bound_name, bound = ("max_price", 15) if original["price"] > 25 else ("min_price", 35)
    bounded_quote = server.request_quote("long_hold", customer_id="returning", **{bound_name: bound})
    assert (bounded_quote["price"], bounded_quote["reason"]) == (bound, "policy")
    assert "hold" in bounded_quote["warnings"][0]
    server.send_feedback([held_quote], 0)
    assert server.request_quote("long_hold", customer_id="returning")["price"] == original["price"]


def test_repeated_quotes_do_not_extend_hold(server):
    def request_quote_reason():
        quote = server.request_quote("short_hold", customer_id="returning")
        server.send_feedback([quote], 0, wait=False)
        return quote["reason"]

    assert request_quote_reason() == "policy"
    assert wait_until(lambda: request_quote_reason() == "policy")


def test_max_change_limits_consecutive_prices(server):
    requests = [{"market": "max_change", "customer_id": "frequent", "cost": cents / 100} for cents in range(60)]
    prices = [quote["price"] for quote in server.post_json("/quote/batch", quotes=requests[:30])["quotes"]]
    prices += [server.post_json("/quote", **request)["price"] for request in requests[30:]]
    assert len(set(prices)) > 20
    assert all(abs(current / previous - 1) <= 0.1 + 1e-9 for previous, current in itertools.pairwise(prices))


def test_pause_returns_unrounded_baseline_price_and_clears_holds(server):
    quote_before_pause = server.request_quote("long_hold", customer_id="paused")
    assert server.post_json("/markets/long_hold/pause")["paused"]
    paused_quotes = server.request_quotes("long_hold", 2, customer_id="paused")
    assert paused_quotes[0] == paused_quotes[1]
    assert (paused_quotes[0]["price"], paused_quotes[0]["reason"]) == (25.555, "paused")
    assert server.request_quote("long_hold", baseline_price=99)["price"] == 99
    server.post_json("/markets/long_hold/resume")
    quote_after_resume = server.request_quote("long_hold", customer_id="paused")
    assert quote_after_resume["reason"] == "policy"
    assert quote_after_resume["quote_id"] != quote_before_pause["quote_id"]


def test_pause_without_baseline_price_returns_conflict_except_for_retries(server):
    original = server.request_quote("per_request", cost=1, quote_id="before the pause")
    server.post_json("/markets/per_request/pause")
    assert server.post_for_error("/quote", market="per_request", cost=1)[0] == 409
    assert server.request_quote("per_request", cost=1, quote_id="before the pause") == original
    server.post_json("/markets/per_request/resume")


def test_holdout_assignment_and_lift_are_per_customer(server):
    def quote_all_customers():
        requests = [{"market": "experiment", "customer_id": f"c{index}", "baseline_price": 25} for index in range(400)]
        quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
        server.send_feedback(quotes, lambda quote: 1 if quote["reason"] == "holdout" else 3)
        return quotes

    first_quotes, second_quotes = quote_all_customers(), quote_all_customers()
    holdout_mask = [quote["reason"] == "holdout" for quote in first_quotes]
    holdout_count = sum(holdout_mask)
    assert holdout_mask == [quote["reason"] == "holdout" for quote in second_quotes]
    assert 90 < holdout_count < 150
    anonymous_quote = server.request_quote("experiment", baseline_price=25)
    assert "customer_id" in anonymous_quote["warnings"][0]
    server.send_feedback([anonymous_quote], 1000)
    lift = server.get_market("experiment")["lift"]
    assert (lift["customers"], lift["holdout_customers"]) == (400 - holdout_count, holdout_count)
    assert (lift["difference"], lift["verdict"]) == (4, "gain")
    holdout_quote = first_quotes[holdout_mask.index(True)]
    server.post_json("/feedback", quote_id=holdout_quote["quote_id"], revenue=1 + holdout_count, amend=True)
    assert server.get_market("experiment")["lift"]["difference"] == 3


def test_curve_starts_at_cost_and_stores_no_quote(server):
    initial_counts = server.get_counts("shop")
    curve = server.post_json("/markets/shop/curve", covariates=COVARIATES, cost=12)
    assert (curve["prices"][0], curve["prices"][-1]) == (12, 40)
    assert len(curve["prices"]) == len(curve["demand"]) == len(curve["profit"])
    assert curve["profit"][curve["prices"].index(curve["best_price"])] == max(curve["profit"])
    assert server.get_counts("shop") == initial_counts
