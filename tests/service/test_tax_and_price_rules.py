"""Currency, tax, discounts, `min_margin`, `price_limits` and `policy_price`, through HTTP and the client."""

import itertools
from decimal import Decimal
from random import Random

import pytest

from tests.harness import Server
from tldp_pricing.client import Client

CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40, step = 0.5 }
cost = 8
seed = 1
covariates = { rival = { min = 0, max = 25, optional = true }, list = { min = 0, max = 100, optional = true } }

[markets]
plain = {}
yen = { currency = "JPY", price = { min = 1600, max = 6400 }, tax_rate = 0.1 }
taxed = { tax_rate = 0.25 }
changed = { tax_rate = 0.2 }
units = { outcome = "units", silence = "no_sale", tax_rate = 0.25 }
revenue = { outcome = "revenue", silence = "no_sale", cost = 0, tax_rate = 0.25 }
lift = { tax_rate = 0.25, holdout = 0.5, baseline_price = 20, price = { ladder = [30] } }
coupon = { price = { ladder = [20] }, cost = 0 }
hold = { hold = "1h", price_limits = [{ relative_to = "rival", max = 1 }] }
margin = { min_margin = 0.6, tax_rate = 0.25 }
limits = { price_limits = [{ relative_to = "rival", min = 0.9, max = 1.1 }, { relative_to = "list", max = 1 }] }
trained = { policy = "guided", tax_rate = 0.25, covariates = {} }
equivalent = { policy = "guided", cost = 10, covariates = {} }
"""
BASELINE_RULES = 'baseline_price = 20.2, min_margin = 0.5, price_limits = [{ relative_to = "rival", max = 1 }]'
CONFIG += f"""
holdout = {{ holdout = 0.999999, {BASELINE_RULES} }}
paused = {{ {BASELINE_RULES} }}
shadow = {{ mode = "shadow", {BASELINE_RULES} }}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("price_rules"), CONFIG) as server:
        server.post_json("/markets/paused/pause")
        yield server


def get_record(server, quote):
    return server.get_json(f"/quotes/{quote['quote_id']}")


def request_record(server, market, **fields):
    return get_record(server, server.request_quote(market, **fields))


def get_allowed_range(record):
    return record["lowest_allowed"], record["highest_allowed"]


def report_outcome(server, quote, revenue, **fields):
    server.post_json("/feedback", quote_id=quote["quote_id"], revenue=revenue, **fields)
    return get_record(server, quote)


def test_currency_sets_step_and_display_format(server):
    quotes = server.request_quotes("yen", 20, discount=0.3)
    assert all(quote["currency"] == "JPY" and quote["price"].is_integer() for quote in quotes)
    assert get_record(server, quotes[0])["currency"] == server.get_market("yen")["currency"] == "JPY"
    assert server.post_json("/markets/yen/curve")["currency"] == "JPY"
    assert server.request_quote("plain")["currency"] is None
    page = " ".join(server.http.get("/dashboard/markets/yen").text.split())
    assert "¥1,600 to ¥6,400 including 10% tax" in page
    assert "30% off" in page


@pytest.mark.parametrize(
    ("market", "fields", "revenue", "expected_profit"),
    [
        ("taxed", {}, 20, 8),
        ("taxed", {"tax_rate": 0}, 20, 12),
        ("plain", {"tax_rate": 0.6}, 20, 4.5),
        ("taxed", {"discount": 0.25}, 15, 4),
        ("units", {"discount": 0.25}, 45, 12),
        ("revenue", {}, 50, 40),
    ],
)
def test_profit_excludes_tax_and_discount(server, market, fields, revenue, expected_profit):
    quote = server.request_quote(market, min_price=20, max_price=20, **fields)
    record = report_outcome(server, quote, revenue)
    assert (record["price"], record["revenue"], record["profit"]) == (20, revenue, expected_profit)


def test_cost_checks_include_tax(server):
    assert request_record(server, "taxed", cost=16)["lowest_allowed"] == 20
    status, detail = server.post_for_error("/quote", market="taxed", cost=33)
    assert status == 422
    assert "cost 33, tax_rate 0.25" in detail
    (warning,) = server.request_quote("taxed", cost=16, baseline_price=19)["warnings"]
    assert "below the cost of 16 (20 with tax_rate 0.25)" in warning


@pytest.mark.parametrize(("field", "value"), list(itertools.product(["tax_rate", "discount"], [-0.1, 1, 23, "0.2"])))
def test_invalid_rate_is_rejected(server, field, value):
    status, detail = server.post_for_error("/quote", market="plain", **{field: value})
    assert status == 422
    assert field in detail


def test_lift_excludes_tax(server):
    requests = [{"market": "lift", "customer_id": f"c{index}"} for index in range(40)]
    server.send_feedback(server.post_json("/quote/batch", quotes=requests)["quotes"], lambda quote: quote["price"])
    lift = server.get_market("lift")["lift"]
    assert (lift["profit_per_customer"], lift["holdout_profit_per_customer"]) == pytest.approx((16, 8))


def test_tax_rate_is_equivalent_to_higher_cost(server):
    prices, curves = {}, {}
    for market in ("trained", "equivalent"):
        rng = Random(0)
        for _ in range(3):
            quotes = server.request_quotes(market, 100)
            server.send_feedback(quotes, lambda quote, rng=rng: quote["price"] * (quote["price"] < rng.uniform(10, 40)))
        prices[market] = [quote["price"] for quote in quotes]
        curves[market] = server.post_json(f"/markets/{market}/curve")
    assert prices["trained"] == prices["equivalent"]
    assert curves["trained"]["best_price"] == curves["equivalent"]["best_price"]
    assert curves["trained"]["profit"] == pytest.approx([profit / 1.25 for profit in curves["equivalent"]["profit"]])

    curve, discounted = curves["trained"], server.post_json("/markets/trained/curve", discount=0.5)
    assert discounted["best_price"] == curve["best_price"]
    assert discounted["demand"][-1] == pytest.approx(curve["demand"][curve["prices"].index(20)], rel=0.02)
    assert discounted["profit"][-1] == pytest.approx(8 * discounted["demand"][-1])
    assert discounted["profit_low"][0] <= discounted["profit"][0] <= discounted["profit_high"][0] < 0


def test_retry_must_repeat_tax_rate_and_discount(server):
    request = {"market": "plain", "quote_id": "order-1", "tax_rate": 0.1, "discount": 0.3}
    assert server.post_json("/quote", **request) == server.post_json("/quote", **request)
    for change in ({"tax_rate": None}, {"discount": 0.2}):
        assert server.post_for_error("/quote", **request | change)[0] == 409


def test_coupon_keeps_price_of_open_quote(server):
    requests = [{"market": "plain", "customer_id": "coupon", "discount": each} for each in (None, 0.3, 0.3, 0)]
    batch = server.post_json("/quote/batch", quotes=requests)["quotes"]
    quotes = batch + [server.post_json("/quote", **request) for request in requests]
    assert len({(quote["price"], quote["expires_at"]) for quote in quotes}) == 1
    assert len({quote["quote_id"] for quote in quotes}) == 2
    assert [get_record(server, quote)["discount"] for quote in quotes] == [0, 0.3, 0.3, 0] * 2
    assert request_record(server, "plain", customer_id="coupon", tax_rate=0.1)["tax_rate"] == 0.1


def test_hold_applies_to_price_before_discount(server):
    first = server.request_quote("hold", customer_id="discounted", discount=0.3)
    report_outcome(server, first, 0)
    second = server.request_quote("hold", customer_id="discounted")
    assert (second["price"], second["reason"]) == (first["price"], "held")


def test_promotion_raises_no_alarm(server):
    rng = Random(1)
    for discount, sale_rate in [(0, 0.2), (0.9, 0.9), (0.9, 0.9), (0, 0.2), (0, 0.2)]:
        quotes = server.request_quotes("coupon", 300, discount=discount)
        revenues = iter([20 * (1 - discount) * (rng.random() < sale_rate) for _ in quotes])
        server.send_feedback(quotes, lambda _, revenues=revenues: next(revenues))
        assert server.get_alarm_kinds("coupon") == []
    assert server.get_counts("coupon")["learned"] == 1500


def test_min_margin_is_computed_on_net_price(server):
    assert get_allowed_range(request_record(server, "margin")) == (25, 40)
    assert get_allowed_range(request_record(server, "margin", cost=6, tax_rate=0)) == (15, 40)
    assert server.post_json("/markets/margin/curve")["prices"][0] == 25
    status, detail = server.post_for_error("/quote", market="margin", max_price=24)
    assert status == 422
    assert "min_margin 0.6" in detail


@pytest.mark.parametrize(
    ("covariates", "fields", "expected_range", "expected_warning"),
    [
        ({"rival": 20, "list": 99}, {}, (18, 22), None),
        ({"rival": "20", "list": 21}, {}, (18, 21), None),
        ({"rival": 30, "list": 99}, {}, (27, 33), "outside 0 to 25"),
        ({"list": 21}, {}, (10, 21), "rival is not applied, because its value is missing"),
        ({"rival": 0, "list": 21}, {}, (10, 21), "must be above 0"),
        ({"rival": 20, "list": 15}, {}, (18, 18), "relative to list (at most 15)"),
        ({"rival": 20, "list": 99}, {"cost": 30}, (30, 30), "relative to rival (at least 18 and at most 22)"),
        ({"rival": 20, "list": 99}, {"max_price": 12}, (12, 12), "the nearest allowed price is 12"),
        ({"rival": 1, "list": 99}, {}, (10, 10), "the nearest allowed price is 10"),
    ],
)
def test_price_limits_restrict_range(server, covariates, fields, expected_range, expected_warning):
    record = request_record(server, "limits", covariates=covariates, **fields)
    assert get_allowed_range(record) == expected_range
    assert [expected_warning in warning for warning in record["warnings"]] == [True] * bool(expected_warning)


def test_curve_respects_price_limits(server):
    prices = server.post_json("/markets/limits/curve", covariates={"rival": 20})["prices"]
    assert (prices[0], prices[-1]) == (18, 22)


def test_price_limit_replaces_held_price(server):
    def request_price(rival):
        return server.request_quote("hold", customer_id="limited", covariates={"rival": rival})["price"]

    assert request_price(40) > 10
    assert [request_price(10), request_price(39)] == [10, 10]


@pytest.mark.parametrize("market", ["holdout", "paused", "shadow"])
@pytest.mark.parametrize(("rival", "cost", "allowed_price"), [(25, 8, 20.2), (18.2, 8, 18), (25, 11, 22), (18, 11, 22)])
def test_rules_apply_to_baseline_except_in_shadow_mode(server, market, rival, cost, allowed_price):
    record = request_record(server, market, customer_id="c", covariates={"rival": rival}, cost=cost)
    assert (record["reason"], record["price"]) == (market, 20.2 if market == "shadow" else allowed_price)
    assert any("baseline_price" in warning for warning in record["warnings"]) == (record["price"] != 20.2)
    if market == "paused":
        assert record["policy_price"] is None
    else:
        assert 2 * cost <= record["policy_price"] <= max(rival, 2 * cost)


def test_unsatisfiable_margin_is_rejected_except_in_shadow_mode(server):
    assert server.post_for_error("/quote", market="holdout", customer_id="c", cost=21)[0] == 422
    record = request_record(server, "shadow", cost=21)
    assert (record["price"], record["policy_price"]) == (20.2, None)


def test_client_sends_tax_rate_and_discount(server):
    with Client(server.url, "") as client:
        quote = client.quote("yen", tax_rate=Decimal("0.08"), discount=0.1)
        record = client.record(quote.quote_id)
    assert (quote.currency, record.tax_rate, record.discount) == ("JPY", 0.08, 0.1)


def test_stored_quote_keeps_tax_rate_after_config_change(server):
    fields = {"customer_id": "c", "min_price": 24, "max_price": 24}
    quote = server.request_quote("changed", **fields)
    assert "reloaded" in server.reload_config(CONFIG.replace("{ tax_rate = 0.2 }", "{ tax_rate = 0.5 }"))
    assert report_outcome(server, server.request_quote("changed", **fields), 24)["profit"] == 8
    assert report_outcome(server, quote, 24)["profit"] == 12
    assert report_outcome(server, quote, 12, amend=True)["profit"] == 2
    assert server.get_market("changed")["profit"] == 10
