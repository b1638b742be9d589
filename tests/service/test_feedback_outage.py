"""A feedback outage must not be learned as zero demand, which would drive prices down."""

import pytest

from tests.harness import Server, wait_until

CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40 }
window = "2s"

[markets.outage]
baseline_price = 25.555

[markets.with_source]
sources = [{ path = "history.csv", price = "price", sold = "sold" }]

[markets.backfilled]
[markets.overpriced]
[markets.burst]
[markets.late]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feedback_outage")
    (directory / "history.csv").write_text("price,sold\n" + "15,1\n30,0\n" * 100)
    with Server(directory, CONFIG) as server:
        yield server


def simulate_traffic(server, market_name):
    """Quote 200 customers at a price of 20, and report a sale for half of them."""
    quotes = server.request_quotes(market_name, 200, min_price=20, max_price=20)
    server.send_feedback(quotes[::2], 0, wait=False)
    server.send_feedback(quotes[1::2], 20)


def simulate_outage(server, market_name):
    """Let 300 quotes expire without feedback, wait for the alarm, and return the quotes."""
    quotes = server.request_quotes(market_name, 300)
    wait_until(
        lambda: server.get_alarm_kinds(market_name) == ["silence"] and not server.get_counts(market_name)["open"]
    )
    return quotes


def test_outage_quotes_are_excluded_from_training_and_market_recovers(server):
    simulate_traffic(server, "outage")
    curve = server.post_json("/markets/outage/curve")
    simulate_outage(server, "outage")
    counts = server.get_counts("outage")
    assert (counts["learned"], counts["set_aside"], counts["expired"]) == (200, 300, 300)
    assert wait_until(lambda: server.post_json("/markets/outage/curve") == curve)
    assert wait_until(lambda: 'tldp_alarm{kind="silence",market="outage"} 1.0' in server.http.get("/metrics").text)
    safeguard_quote, bounded_quote = server.request_quote("outage"), server.request_quote("outage", max_price=22)
    assert (safeguard_quote["price"], safeguard_quote["reason"], bounded_quote["price"]) == (25.555, "safeguard", 22)
    server.send_feedback([safeguard_quote, bounded_quote], 22)
    assert server.get_alarm_kinds("outage") == []
    assert server.request_quote("outage")["reason"] == "policy"
    counts = server.get_counts("outage")
    assert (counts["learned"], counts["set_aside"]) == (202, 300)


def test_safeguard_price_uses_source_margin_before_any_feedback(server):
    simulate_outage(server, "with_source")
    assert server.get_counts("with_source")["learned"] == 0
    assert [server.request_quote("with_source", cost=cost)["price"] for cost in (0, 20)] == [15, 35]


def test_excluded_range_is_restored_atomically_after_backfill(server):
    simulate_traffic(server, "backfilled")
    sold_quotes = simulate_outage(server, "backfilled")[::2]
    server.send_feedback(sold_quotes[:40], lambda quote: quote["price"])
    assert server.get_counts("backfilled")["learned"] == 200
    server.send_feedback(sold_quotes[40:], lambda quote: quote["price"])
    counts = server.get_counts("backfilled")
    assert (counts["learned"], counts["set_aside"]) == (500, 0)


def test_second_false_outage_is_trained_as_no_sales(server):
    simulate_traffic(server, "overpriced")
    for expected_count in (201, 502):
        simulate_outage(server, "overpriced")
        safeguard_quote = server.request_quote("overpriced")
        assert safeguard_quote["price"] == 20
        server.send_feedback([safeguard_quote], 20)
        assert server.get_counts("overpriced")["learned"] == expected_count


def test_bulk_expiry_after_sales_raises_no_alarm(server):
    simulate_traffic(server, "burst")
    server.send_feedback(server.request_quotes("burst", 600)[1::2], lambda quote: quote["price"], wait=False)
    wait_until(lambda: server.get_counts("burst")["learned"] == 800)
    assert server.get_alarm_kinds("burst") == []


def test_mostly_late_feedback_raises_alarm(server):
    quotes = server.request_quotes("late", 60)
    wait_until(lambda: server.get_counts("late")["expired"] == 60)
    server.send_feedback(quotes, lambda quote: quote["price"])
    assert server.get_alarm_kinds("late") == ["late_feedback"]
    simulate_traffic(server, "late")
    assert server.get_alarm_kinds("late") == []
