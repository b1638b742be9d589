"""Cases in which two features meet, against the service in process."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes.acknowledgement import acknowledge_alarm
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.store import markets
from tldp_pricing.store.held_prices import count_held_prices

CONFIG = """
[defaults]
price = { min = 10, max = 40, step = 0.01 }
seed = 1

[markets]
repaired = { holdout = 0.5, baseline_price = 20 }
acknowledged = {}
net_revenue = {}
constant = {}
hotel = { hold = "1d" }
limited_hotel = { hold = "1d", max_change = 0.01 }
"""
START_TIME = datetime(2027, 3, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("interactions") / "tldp.toml"
    config_path.write_text(CONFIG)
    with closing(EmbeddedService(config_path, START_TIME)) as embedded:
        yield embedded


def read_market(embedded, name):
    with embedded.service.store.begin_read() as connection:
        market_id = markets.find_market(connection, name).id
        return market_id, read_market_state(connection, market_id)[1]


def report_sales(embedded, name, get_revenue):
    """Sell 120 quotes whose prices vary, and return the market's state."""
    offset = read_market(embedded, name)[1].quote_count
    requests = [
        Ask(
            market=name,
            customer_id=str(offset + index),
            min_price=10 + index % 25,
            max_price=12 + index % 25,
            baseline_price=10 + index % 25,
        )
        for index in range(120)
    ]
    quotes = embedded.create_quotes(requests)
    embedded.send_feedback([Feedback(quote_id=quote.quote_id, revenue=get_revenue(quote)) for quote in quotes])
    return read_market(embedded, name)[1]


def test_ignored_price_is_excluded_until_repair_despite_holdout(embedded):
    report_sales(embedded, "repaired", lambda quote: quote.price)
    state = report_sales(embedded, "repaired", lambda quote: quote.price if quote.reason == "holdout" else 9)
    assert state.excluded_count == pytest.approx(120, abs=8)
    state = report_sales(embedded, "repaired", lambda quote: quote.price)
    assert state.excluded_count == pytest.approx(120, abs=8)
    assert state.alarms.find_alarm("revenue_mismatch") is None


def test_acknowledged_mismatch_is_readmitted(embedded):
    report_sales(embedded, "acknowledged", lambda quote: quote.price)
    assert report_sales(embedded, "acknowledged", lambda _: 9).excluded_count == 120
    market_id, _ = read_market(embedded, "acknowledged")
    embedded.service.writer.run_transaction(partial(acknowledge_alarm, market_id=market_id, kind="revenue_mismatch"))
    state = report_sales(embedded, "acknowledged", lambda _: 9)
    assert (state.excluded_count, state.training_totals.quote_count) == (0, 360)


def test_amount_that_was_always_constant_is_excluded_only_after_repair(embedded):
    assert report_sales(embedded, "constant", lambda _: 9).excluded_count == 0
    assert report_sales(embedded, "constant", lambda quote: quote.price).excluded_count == 120


def test_revenue_proportional_to_price_is_not_excluded(embedded):
    report_sales(embedded, "net_revenue", lambda quote: quote.price)
    state = report_sales(embedded, "net_revenue", lambda quote: round(quote.price / 1.2, 2))
    assert state.alarms.find_alarm("revenue_mismatch")
    assert state.excluded_count == 0


@pytest.mark.parametrize("name", ["hotel", "limited_hotel"])
def test_each_effective_time_has_its_own_hold(embedded, name):
    def request_nights(**fields):
        room = partial(Ask, market=name, customer_id="guest", item_id="room", list_price=25, **fields)
        return embedded.create_quotes([room(effective_at=START_TIME + timedelta(days=day)) for day in range(1, 5)])

    first_quotes, later_quotes = request_nights(), request_nights(max_price=40)
    prices = [quote.price for quote in first_quotes]
    assert {quote.reason for quote in first_quotes} == {"policy"}
    assert [(quote.reason, quote.price) for quote in later_quotes] == [("held", price) for price in prices]
    assert (max(prices) <= 1.01**3 * min(prices)) == (name == "limited_hotel")
    with embedded.service.store.begin_read() as connection:
        hold_counts = count_held_prices(connection, read_market(embedded, name)[0], 0, 0)
    assert (sum(hold_counts.values()), {list_price for _, list_price in hold_counts}) == (4, {25})
