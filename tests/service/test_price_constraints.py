"""The interaction of a request's bounds and cost with baseline prices, `hold`, `max_change` and the stop-loss."""

import itertools
from contextlib import closing
from random import Random

import pytest
import sqlalchemy as sa

from tests.harness import TEST_CLOCK_FLAGS, Server
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.store import markets, tables
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer

CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40, step = 0.5 }
cost = 8
seed = 1
baseline_price = 20.2
covariates = { visits = { min = 0, max = 100, optional = true } }

[markets]
holdout = { holdout = 0.999999 }
paused = {}
shadow = { mode = "shadow" }
paused_shadow = { mode = "shadow" }
hold = { hold = "1h" }
max_change = { max_change = 0.1 }
stopped = { hold = "1h", holdout = 0.5 }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("constraints"), CONFIG, *TEST_CLOCK_FLAGS) as server:
        server.post_json("/markets/paused/pause")
        server.post_json("/markets/paused_shadow/pause")
        yield server


@pytest.fixture(scope="module")
def writer(server):
    """A second writer on the server's store."""
    store = Store(f"sqlite:///{server.directory}/tldp.db")
    with closing(Writer(store)) as writer:
        yield writer
    store.engine.dispose()


def request_price(server, market, customer_id, visits, **fields):
    return server.request_quote(market, customer_id=customer_id, covariates={"visits": visits}, **fields)["price"]


@pytest.mark.parametrize("market", ["holdout", "paused"])
@pytest.mark.parametrize(
    ("fields", "expected_price", "expected_warning"),
    [
        ({"min_price": 20.2, "max_price": 20.2}, 20.2, None),
        ({"max_price": 15}, 15, "max_price 15"),
        ({"max_price": 15.337}, 15, "max_price 15.337"),
        ({"min_price": 30.1}, 30.5, "min_price 30.1"),
        ({"max_price": 9}, 9, "max_price 9"),
        ({"baseline_price": 50, "max_price": 45}, 45, "max_price 45"),
        ({"baseline_price": 7}, 7, "below the cost of 8"),
        ({"baseline_price": 2020}, 2020, "far outside the price range"),
        ({"cost": 21}, 20.2, "below the cost of 21"),
    ],
)
def test_baseline_price_is_bounded_by_request(server, market, fields, expected_price, expected_warning):
    quote = server.request_quote(market, customer_id="c", **fields)
    assert (quote["price"], quote["reason"]) == (expected_price, market)
    assert [expected_warning in warning for warning in quote["warnings"]] == [True] * bool(expected_warning)
    assert server.request_quote(market, customer_id="c", **fields) == quote


@pytest.mark.parametrize("market", ["holdout", "paused"])
@pytest.mark.parametrize("bounds", [{"max_price": 7}, {"max_price": 0, "cost": 0}, {"min_price": 30, "max_price": 25}])
def test_baseline_is_not_forced_below_cost_or_into_empty_range(server, market, bounds):
    status_code, detail = server.post_for_error("/quote", market=market, customer_id="c", **bounds)
    assert (status_code, "max_price" in detail) == (422, True)


@pytest.mark.parametrize("market", ["shadow", "paused_shadow"])
def test_shadow_mode_ignores_request_bounds(server, market):
    assert server.request_quote(market, max_price=15)["price"] == 20.2


@pytest.mark.parametrize("fields", [{"max_price": 10}, {"min_price": 40}, {"cost": 40}])
def test_forced_price_does_not_replace_last_price(server, fields):
    customer_ids = [f"{fields}-{index}" for index in range(4)]
    for market, customer_id in itertools.product(("hold", "max_change"), customer_ids):
        first_price = request_price(server, market, customer_id, 0)
        forced_request = {"customer_id": customer_id, "covariates": {"visits": 1}, **fields}
        forced_quote = server.request_quote(market, **forced_request)
        assert forced_quote["price"] in (10, 40)
        assert server.request_quote(market, **forced_request)["quote_id"] == forced_quote["quote_id"]
        expected_price = pytest.approx(first_price, rel=0.1 + 1e-9 if market == "max_change" else 0)
        assert request_price(server, market, customer_id, 2) == expected_price


def test_first_price_is_held_only_if_bounds_did_not_change_it(server):
    for max_price, expected_reason in ((10, "policy"), (39.5, "held")):
        request_price(server, "hold", f"first-{max_price}", 0, max_price=max_price)
        assert server.request_quote("hold", customer_id=f"first-{max_price}")["reason"] == expected_reason


def test_reused_quotes_satisfy_max_change(server):
    rng = Random(0)
    requests = [
        {"market": "max_change", "customer_id": "reloading", "covariates": {"visits": rng.randrange(30)}}
        for _ in range(400)
    ]
    quotes = server.post_json("/quote/batch", quotes=requests[:340])["quotes"]
    quotes += [server.post_json("/quote", **request) for request in requests[340:]]
    prices = [quote["price"] for quote in quotes]
    assert max(prices) > 1.3 * min(prices)
    assert {quote["reason"] for quote in quotes[340:]} == {"policy", "held"}
    assert all(abs(current / previous - 1) <= 0.1 + 1e-9 for previous, current in itertools.pairwise(prices))


@pytest.mark.parametrize(("step_seconds", "expected_reason"), [(1800, "held"), (365 * 86_400, "policy")])
def test_hold_that_started_in_future_ends_within_hold(server, writer, step_seconds, expected_reason):
    customer_id, last_prices = f"step-{step_seconds}", tables.last_prices.c
    request_price(server, "hold", customer_id, 0)
    statement = sa.update(tables.last_prices).where(last_prices.customer_id == customer_id)
    statement = statement.values(held_since=last_prices.held_since + step_seconds)
    writer.run_transaction(lambda transaction: transaction.connection.execute(statement).rowcount)
    assert server.request_quote("hold", customer_id=customer_id)["reason"] == expected_reason
    server.advance_clock(hours=1)
    assert server.request_quote("hold", customer_id=customer_id)["reason"] == "policy"


def test_stop_loss_pause_honours_open_quotes(server, writer):
    def stop_market(transaction):
        (market_id,) = (row.id for row in markets.read_all_markets(transaction.connection) if row.name == "stopped")
        with lock_markets(transaction, [market_id]) as locked_markets:
            locked_markets[market_id].state.is_paused = locked_markets[market_id].state.is_stopped = True

    requests = [{"market": "stopped", "customer_id": f"c{index}"} for index in range(12)]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    assert {quote["reason"] for quote in quotes} == {"policy", "holdout"}
    writer.run_transaction(stop_market)
    expected_quotes = [quote | {"reason": quote["reason"].replace("policy", "held")} for quote in quotes]
    assert server.post_json("/quote/batch", quotes=requests)["quotes"] == expected_quotes
    server.send_feedback(quotes, 0)
    new_quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    assert {(quote["price"], quote["reason"]) for quote in new_quotes} == {(20.2, "paused")}
