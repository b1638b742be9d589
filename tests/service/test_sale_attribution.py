"""What counts as a sale, and the attribution of feedback to the ids that share one quote, on both back ends."""

from itertools import count
from random import Random

import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server

PRICE, COST = 25, 8
MARKET_COUNT = 16
CONFIG = f"""
[defaults]
policy = "tldp"
price = {{ ladder = [{PRICE}] }}
cost = {COST}
covariates = {{ visits = {{ min = 0, max = 9 }} }}
""" + "".join(f"[markets.m{index}]\n" for index in range(MARKET_COUNT))


class MarketClient:
    """Sends the requests of one market. Quote ids are prefixed with the market's name, so tests can reuse them."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def request_quotes(self, quote_ids):
        request = {"market": self.name, "covariates": {"visits": 1}, "customer_id": f"{self.name}-guest"}
        requests = [request | {"quote_id": f"{self.name}-{quote_id}"} for quote_id in quote_ids]
        return self.server.post_json("/quote/batch", quotes=requests)["quotes"]

    def send_feedback(self, *items, **fields):
        """Send `(quote_id, revenue)` pairs in one batch, each with `fields`, and return their statuses."""
        feedback = [
            {"quote_id": f"{self.name}-{quote_id}", "revenue": revenue, **fields} for quote_id, revenue in items
        ]
        return [item["status"] for item in self.server.post_json("/feedback/batch", feedback=feedback)["results"]]

    def void_quote(self, quote_id):
        return self.server.post_json(f"/quotes/{self.name}-{quote_id}/void")

    def get_record(self, quote_id):
        return self.server.get_json(f"/quotes/{self.name}-{quote_id}")

    def get_totals(self):
        """Return the observation count, sale count, revenue and profit, once training has caught up."""
        self.server.advance_clock(seconds=0)
        status = self.server.get_market(self.name)
        return status["counts"]["learned"], status["sales"], status["revenue"], status["profit"]


@pytest.fixture(scope="module")
def market_clients(tmp_path_factory, module_database_url):
    directory = tmp_path_factory.mktemp("sales")
    with Server(directory, CONFIG, "--database", module_database_url, *TEST_CLOCK_FLAGS) as server:
        yield (MarketClient(server, f"m{index}") for index in count())


@pytest.fixture
def market(market_clients):
    """A market that has no quotes."""
    return next(market_clients)


def test_discounted_purchase_costs_one_unit(market):
    market.request_quotes("a")
    market.send_feedback(("a", 20))
    assert market.get_totals() == (1, 1, 20, 20 - COST)


def test_units_without_revenue_are_a_sale(market):
    market.request_quotes("a")
    assert market.send_feedback(("a", 0), ("a", 0), units=1) == ["recorded", "duplicate"]
    assert market.send_feedback(("a", 0)) == ["conflict"]
    assert market.get_totals() == (1, 1, 0, -COST)
    assert market.send_feedback(("a", 0), amend=True) == ["amended"]
    assert market.get_totals() == (1, 0, 0, 0)


def test_free_sale_conflicts_with_earlier_no_sale(market):
    market.request_quotes("a")
    market.send_feedback(("a", 0))
    assert market.send_feedback(("a", 0), units=0) == ["duplicate"]
    assert market.send_feedback(("a", 0), units=1) == ["conflict"]
    assert market.send_feedback(("a", 0), units=1, amend=True) == ["amended"]
    assert market.get_totals() == (1, 1, 0, -COST)


@pytest.mark.parametrize("feedback_order", ["abcdefgh", "hgfedcba"])
def test_each_paid_quote_id_is_a_sale(market, feedback_order):
    quotes = market.request_quotes("abcdefgh")
    revenues = {quote_id: 20 + index for index, quote_id in enumerate(feedback_order)}
    assert market.send_feedback(*revenues.items(), *revenues.items()) == ["recorded"] * 8 + ["duplicate"] * 8
    assert market.send_feedback(*revenues.items()) == ["duplicate"] * 8
    assert market.get_totals() == (8, 8, 188, 188 - 8 * COST)
    assert {quote_id: market.get_record(quote_id)["revenue"] for quote_id in revenues} == revenues
    assert market.request_quotes("abcdefgh") == quotes


def test_page_reloads_without_sale_are_one_observation(market):
    market.request_quotes("abc")
    assert market.send_feedback(("b", 0), ("a", 0), ("c", 0)) == ["recorded", "duplicate", "duplicate"]
    assert market.send_feedback(("b", PRICE)) == ["conflict"]
    assert market.get_totals() == (1, 0, 0, 0)


@pytest.mark.parametrize(("no_sale_id", "sale_id"), ["ab", "ba", "bc"])
def test_sale_replaces_no_sale_reported_under_other_id(market, no_sale_id, sale_id):
    market.request_quotes("abc")
    market.send_feedback((no_sale_id, 0))
    assert market.get_totals() == (1, 0, 0, 0)
    assert market.send_feedback((sale_id, PRICE), (no_sale_id, 0)) == ["recorded", "duplicate"]
    assert market.get_totals() == (1, 1, PRICE, PRICE - COST)


def test_amendment_changes_only_its_own_sale(market):
    market.request_quotes("abc")
    market.send_feedback(("b", PRICE))
    assert market.send_feedback(("c", 0), ("b", 0), amend=True) == ["conflict", "amended"]
    assert market.send_feedback(("a", PRICE), ("b", PRICE)) == ["recorded", "conflict"]
    assert market.get_totals() == (2, 1, PRICE, PRICE - COST)


def test_void_changes_only_its_own_sale(market):
    market.request_quotes("abcd")
    market.void_quote("b")
    statuses = market.send_feedback(("b", PRICE), ("a", PRICE), ("c", PRICE), ("b", PRICE))
    assert statuses == ["conflict", "recorded", "recorded", "conflict"]
    assert market.void_quote("d") == market.void_quote("d")
    market.void_quote("c")
    assert market.send_feedback(("c", PRICE), ("d", PRICE)) == ["conflict", "conflict"]
    assert market.get_totals() == (1, 1, PRICE, PRICE - COST)


def test_erasure_covers_every_sale_of_shared_quote(market):
    market.request_quotes("abc")
    market.send_feedback(("a", PRICE), ("b", PRICE))
    market.server.post_json("/customers/erase", customer_id=f"{market.name}-guest")
    assert market.send_feedback(("c", PRICE)) == ["recorded"]
    assert market.get_totals() == (0, 3, 3 * PRICE, 3 * (PRICE - COST))
    for record in map(market.get_record, "abc"):
        assert (record["customer_id"], record["covariates"]) == (None, {})


def test_sales_after_window_are_late(market):
    market.request_quotes("ab")
    market.server.advance_clock(hours=1)
    assert market.get_totals() == (1, 0, 0, 0)
    assert market.send_feedback(("b", PRICE), ("a", PRICE)) == ["late", "late"]
    assert market.get_totals() == (2, 2, 2 * PRICE, 2 * (PRICE - COST))


def test_revenue_equals_sum_over_ids_for_random_operations(market):
    rng, revenues, voided_ids = Random(0), {}, set()
    for group in range(12):
        quote_ids = [f"{group}{suffix}" for suffix in "abcd"]
        market.request_quotes(quote_ids)
        for quote_id in rng.choices(quote_ids, k=8):
            revenue, amend = rng.choice([0, 10, PRICE]), rng.random() < 0.3
            if rng.random() < 0.15:
                market.void_quote(quote_id)
                voided_ids.add(quote_id)
            elif market.send_feedback((quote_id, revenue), amend=amend)[0] in ("recorded", "amended"):
                assert quote_id not in voided_ids
                revenues[quote_id] = revenue
            elif revenue:
                assert quote_id in revenues.keys() | voided_ids, "the first sale under an id was dropped"
    sales = [revenue for quote_id, revenue in revenues.items() if revenue and quote_id not in voided_ids]
    assert market.get_totals()[1:] == (len(sales), sum(sales), sum(sales) - COST * len(sales))
    assert market.server.get_counts(market.name)["open"] == 0
