"""Feedback, expiry and voiding, and the order in which quotes become training data, on both back ends."""

from collections import Counter
from random import Random

import pytest

from tests.harness import Server, wait_until

DEFAULT_MARKETS = ("ordering", "amendment", "voiding", "mixed", "pagination", "backlog")
CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40 }

[markets.expiry]
window = "1s"

[markets.unshown]
window = "1s"

[markets.void_on_expiry]
window = "1s"
silence = "void"

[markets.units]
outcome = "units"
silence = "no_sale"
cost = 4
price = { ladder = [10] }

[markets.revenue]
outcome = "revenue"
silence = "void"
""" + "".join(f"[markets.{name}]\n" for name in DEFAULT_MARKETS)


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    with Server(tmp_path_factory.mktemp("feedback"), CONFIG, "--database", module_database_url) as server:
        yield server


def get_record(server, quote):
    return server.get_json(f"/quotes/{quote['quote_id']}")


def void_quote(server, quote):
    return server.post_json(f"/quotes/{quote['quote_id']}/void")


def get_quote_ids(quotes):
    return [quote["quote_id"] for quote in quotes]


def test_outcome_is_not_trained_until_older_quotes_close(server):
    quotes = server.request_quotes("ordering", 5)
    server.send_feedback(quotes[1:3] + quotes[4:], 20)
    assert server.get_counts("ordering")["learned"] == 0
    server.send_feedback(quotes[:1], 0)
    assert server.get_counts("ordering")["learned"] == 3
    void_quote(server, quotes[3])
    assert server.get_counts("ordering") == {
        "quotes": 5,
        "open": 0,
        "settled": 4,
        "expired": 0,
        "void": 1,
        "learned": 4,
        "set_aside": 0,
    }


def test_closing_oldest_quote_trains_entire_backlog(server):
    oldest_quote = server.request_quote("backlog")
    for _ in range(3):
        server.send_feedback(server.request_quotes("backlog", 900), 20, wait=False)
    server.send_feedback([oldest_quote], 0)
    market = server.get_market("backlog")
    assert market["counts"]["learned"] == 2701
    assert market["model_version"].endswith(".2701")


def test_amendment_replaces_extreme_revenue_without_rounding_error(server):
    unchanged_quote, amended_quote = server.request_quotes("amendment", 2)
    server.send_feedback([unchanged_quote], 0.1)
    server.send_feedback([amended_quote], 1e15)
    assert server.post_for_error("/feedback", quote_id=amended_quote["quote_id"], revenue=0.2)[0] == 409
    amendment = {"quote_id": amended_quote["quote_id"], "revenue": 0.2, "amend": True}
    statuses = [server.post_json("/feedback?wait=true", **amendment)["status"] for _ in range(2)]
    assert statuses == ["amended", "duplicate"]
    market = server.get_market("amendment")
    assert (market["revenue"], market["counts"]["learned"]) == (0.3, 2)


def test_late_feedback_replaces_default_outcome(server):
    sold_quote, unsold_quote = server.request_quotes("expiry", 2)
    wait_until(lambda: server.get_counts("expiry")["learned"] == 2)
    assert get_record(server, sold_quote)["revenue"] == 0
    assert server.send_feedback([sold_quote], 15) == ["late"]
    assert server.send_feedback([unsold_quote], 0) == ["late"]
    assert server.send_feedback([sold_quote], 15) == ["duplicate"]
    market = server.get_market("expiry")
    assert (market["revenue"], get_record(server, unsold_quote)["state"]) == (15, "settled")
    assert (market["counts"]["learned"], market["counts"]["expired"]) == (2, 0)


def test_unshown_quote_becomes_void_on_expiry(server):
    quotes = server.request_quotes("unshown", 5, shown=False)
    _, shown_quote, sold_quote, late_shown_quote, late_sold_quote = quotes
    response = server.post_json("/quotes/shown", quote_ids=[shown_quote["quote_id"], "missing"])
    assert response == {"shown": 1, "unknown": ["missing"]}
    server.send_feedback([sold_quote], 20)
    wait_until(lambda: server.get_counts("unshown")["open"] == 0)
    server.post_json("/quotes/shown", quote_ids=[late_shown_quote["quote_id"]])
    assert server.send_feedback([late_sold_quote], 20) == ["late"]
    states = [get_record(server, quote)["state"] for quote in quotes]
    assert states == ["void", "expired", "settled", "expired", "settled"]
    assert server.get_counts("unshown")["learned"] == 4


def test_void_default_outcome_is_not_trained_until_late_feedback(server):
    quote = server.request_quote("void_on_expiry")
    wait_until(lambda: server.get_counts("void_on_expiry")["void"] == 1)
    assert server.get_counts("void_on_expiry")["learned"] == 0
    assert server.send_feedback([quote], 20) == ["late"]
    assert server.get_counts("void_on_expiry")["learned"] == 1


def test_voiding_permanently_removes_trained_sale(server):
    quote = server.request_quote("voiding")
    server.send_feedback([quote], 20)
    for _ in range(2):
        assert void_quote(server, quote)["state"] == "void"
    server.post_json("/quotes/shown", quote_ids=[quote["quote_id"]])
    assert server.send_feedback([quote, {"quote_id": "missing"}], 20) == ["conflict", "unknown"]
    market = server.get_market("voiding")
    assert (market["revenue"], market["counts"]["learned"], market["counts"]["void"]) == (0, 0, 1)
    assert server.post_for_error("/quotes/missing/void")[0] == 404


def test_profit_is_derived_unless_reported(server):
    quotes = server.request_quotes("units", 3)
    for quote, optional_fields in zip(quotes, [{}, {"units": 5}, {"profit": -2.5}], strict=True):
        server.post_json("/feedback", quote_id=quote["quote_id"], revenue=30, **optional_fields)
    assert [get_record(server, quote)["profit"] for quote in quotes] == [18, 10, -2.5]
    assert server.get_market("units")["profit"] == 25.5


def test_negative_revenue_is_accepted_only_in_revenue_market(server):
    revenue_quote, units_quote = server.request_quote("revenue"), server.request_quote("units")
    feedback = [{"quote_id": quote["quote_id"], "revenue": -3} for quote in (revenue_quote, units_quote)]
    assert server.post_for_error("/feedback/batch", feedback=feedback)[0] == 422
    assert server.send_feedback([revenue_quote], -3) == ["recorded"]


def test_totals_match_records_after_random_operations(server):
    rng = Random(2)
    quotes = server.request_quotes("mixed", 60)
    quote_ids = get_quote_ids(quotes)
    for _ in range(40):
        feedback = [
            {"quote_id": rng.choice(quote_ids), "revenue": rng.choice([0, 0, 12.5, 30]), "amend": rng.random() < 0.5}
            for _ in range(8)
        ]
        server.post_json("/feedback/batch", feedback=feedback)
        if rng.random() < 0.3:
            void_quote(server, rng.choice(quotes))
    records = server.get_json("/markets/mixed/quotes")["quotes"][::-1]
    states = [record["state"] for record in records]
    watermark = [*states, "open"].index("open")
    market = server.get_market("mixed")
    assert {state: market["counts"][state] for state in set(states)} == Counter(states)
    assert market["counts"]["learned"] == states[:watermark].count("settled") > 0
    assert market["revenue"] == sum(record["revenue"] for record in records if record["state"] == "settled")


def test_quote_listing_supports_pagination_and_filters(server):
    earlier_quotes = server.request_quotes("pagination", 25)
    server.send_feedback(earlier_quotes[::5], 20)
    latest_quote = server.request_quote("pagination", customer_id="listed")

    def list_quote_ids(**query):
        quote_ids = []
        while True:
            page = server.get_json("/markets/pagination/quotes", limit=4, **query)
            quote_ids = get_quote_ids(reversed(page["quotes"])) + quote_ids
            if page["next"] is None:
                return quote_ids
            query["before"] = page["next"]

    assert list_quote_ids() == get_quote_ids([*earlier_quotes, latest_quote])
    assert list_quote_ids(state="settled") == get_quote_ids(earlier_quotes[::5])
    assert list_quote_ids(customer_id="listed") == get_quote_ids([latest_quote])
    timestamp = get_record(server, latest_quote)["created_at"]
    assert list_quote_ids(since=timestamp) == get_quote_ids([latest_quote])
    assert list_quote_ids(until=timestamp) == get_quote_ids(earlier_quotes)
    assert list_quote_ids(reason="holdout") == []
