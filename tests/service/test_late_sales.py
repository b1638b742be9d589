"""Training on open quotes, through a server on the test clock."""

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server

MARKET_NAMES = ("learning", "erasure", "voiding", "burst", "broken", "crawled", "unshown")
MARKET_SETTINGS = """
price = { min = 10, max = 40 }
window = "21d"
seed = 1
covariates.segment = { levels = ["retail", "business"] }
"""
CONFIG = "".join(f"[markets.{name}]{MARKET_SETTINGS}" for name in MARKET_NAMES)
CONFIG += f'[markets.reported]{MARKET_SETTINGS}silence = "void"\n[markets.paper]{MARKET_SETTINGS}policy = "abe"\n'
RETAIL, BUSINESS = {"segment": "retail"}, {"segment": "business"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("late_sales"), CONFIG, *TEST_CLOCK_FLAGS) as server:
        yield server


def get_price(quote):
    return quote["price"]


def run_days(server, market, day_count=3, quote_count=150, **fields):
    """Sell to half of the customers who are quoted less than 25, a day later on average. Return the sold quotes."""
    rng, sales = np.random.default_rng(0), []
    for day in range(day_count):
        quotes = server.request_quotes(market, quote_count, covariates=RETAIL, **fields)
        sales += [(day + rng.integers(3), quote) for quote in quotes if quote["price"] < 25 and rng.random() < 0.5]
        if due_quotes := [quote for due_day, quote in sales if due_day == day]:
            server.send_feedback(due_quotes, get_price, wait=False)
        server.advance_clock(days=1)
    return [quote for due_day, quote in sales if due_day < day_count]


def predict_demand(server, market, price, covariates=RETAIL):
    curve = server.post_json(f"/markets/{market}/curve", covariates=covariates)
    return np.interp(price, curve["prices"], curve["demand"])


def get_version(server, market):
    return server.get_market(market)["model_version"]


def test_model_learns_before_any_window_ends_and_survives_restart(server):
    run_days(server, "learning", day_count=6)
    assert server.get_counts("learning")["learned"] < 10
    demand = predict_demand(server, "learning", [20, 35])
    assert 0.3 < demand[0] < 0.8
    assert demand[1] < 0.1
    server.kill_process()
    server.start_process()
    server.wait_until_ready()
    assert np.array_equal(predict_demand(server, "learning", [20, 35]), demand)


@pytest.mark.parametrize("market", ["erasure", "voiding"])
def test_retracted_open_quotes_leave_model(server, market):
    server.request_quote(market, covariates=RETAIL)  # Stays open, and so holds the watermark at 0.
    requests = [
        {"market": market, "covariates": BUSINESS, "customer_id": market, "min_price": 38 - index / 10}
        for index in range(8)
    ]
    expensive_quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    server.send_feedback(expensive_quotes, get_price, wait=False)
    run_days(server, market)
    assert (demand := predict_demand(server, market, 38, BUSINESS)) > 0.3
    if market == "erasure":
        server.post_json("/customers/erase", customer_id=market)
    else:
        for quote in expensive_quotes:
            server.post_json(f"/quotes/{quote['quote_id']}/void")
        server.advance_clock(seconds=0)
    assert predict_demand(server, market, 38, BUSINESS) < demand / 2
    assert predict_demand(server, market, 18) > 0.2


def test_quotes_without_feedback_and_voids_of_new_quotes_cause_no_training(server):
    server.request_quote("burst", covariates=RETAIL)
    run_days(server, "burst")
    version = get_version(server, "burst")
    quotes = server.request_quotes("burst", 1000, covariates=RETAIL)
    server.post_json(f"/quotes/{quotes[0]['quote_id']}/void")
    server.advance_clock(days=1)
    assert get_version(server, "burst") == version


def test_rebuild_during_feedback_outage_keeps_demand(server):
    sold_quotes = run_days(server, "broken", day_count=5)
    demand = predict_demand(server, "broken", 18)
    for _ in range(6):
        server.request_quotes("broken", 300, covariates=RETAIL)
        server.advance_clock(days=1)
    version = get_version(server, "broken")
    server.post_json(f"/quotes/{sold_quotes[-1]['quote_id']}/void")
    server.advance_clock(seconds=0)
    assert get_version(server, "broken") != version
    assert predict_demand(server, "broken", 18) == pytest.approx(demand, rel=0.3)


@pytest.mark.parametrize(("market", "fields"), [("crawled", {}), ("unshown", {"shown": False})])
def test_requests_without_customers_do_not_lower_demand(server, market, fields):
    run_days(server, market)
    server.request_quotes(market, 1000, covariates=RETAIL, **fields)
    run_days(server, market, day_count=4)
    assert predict_demand(server, market, 20) > 0.3


def test_void_market_does_not_overweight_early_sales(server):
    rng, no_sales = np.random.default_rng(0), []
    for day in range(5):
        quotes = server.request_quotes("reported", 150, covariates=RETAIL, min_price=20, max_price=20)[1:]
        server.send_feedback(quotes[::4], get_price, wait=False)
        no_sales += [(day + rng.integers(3), quote) for index, quote in enumerate(quotes) if index % 4]
        server.send_feedback([quote for due_day, quote in no_sales if due_day == day], 0, wait=False)
        server.advance_clock(days=1)
    assert server.get_counts("reported")["learned"] == 0
    assert predict_demand(server, "reported", 20) == pytest.approx(0.255, abs=0.04)


def test_paper_policy_waits_for_watermark(server):
    server.request_quote("paper", covariates=RETAIL)
    version = get_version(server, "paper")
    run_days(server, "paper")
    assert get_version(server, "paper") == version
