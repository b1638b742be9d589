"""The test clock: `tldp serve --test-clock` and `/clock`."""

from datetime import datetime, timedelta

import pytest

from tests.harness import TEST_CLOCK_FLAGS, TEST_CLOCK_START, TLDP_COMMAND, Server, run_cli

CONFIG = """
[markets.shop]
price = { min = 10, max = 40 }
window = "1h"
seed = 1
"""
KEYS = {"TLDP_API_KEY": "checkout-key-0123456789", "TLDP_ADMIN_KEY": "admin-key-0123456789"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("clock"), CONFIG, *TEST_CLOCK_FLAGS, env=KEYS) as server:
        yield server


def sell_below_threshold(server, quote_count=60):
    """Request quotes, report a sale for each price below 25 without waiting, and return the prices."""
    quotes = server.request_quotes("shop", quote_count)
    if sold_quotes := [quote for quote in quotes if quote["price"] < 25]:
        server.send_feedback(sold_quotes, lambda quote: quote["price"], wait=False)
    return [quote["price"] for quote in quotes]


def test_quotes_expire_exactly_at_the_deadline_without_grace_period(server):
    now = server.advance_clock(days=1)
    quotes = server.request_quotes("shop", 1000) + server.request_quotes("shop", 200)
    assert datetime.fromisoformat(quotes[0]["expires_at"]) == now + timedelta(hours=1)
    server.advance_clock(seconds=3599)
    assert server.get_counts("shop")["open"] == 1200
    server.advance_clock(seconds=1)
    status = server.get_market("shop")
    assert status["counts"]["open"] == 0
    assert status["model_version"].endswith(f".{status['counts']['quotes']}")
    assert server.send_feedback(quotes[:1], 20) == ["late"]


def test_shortened_window_applies_to_open_quotes(server):
    now = server.advance_clock(days=1)
    server.reload_config(CONFIG.replace("1h", "30d"))
    first_quote = server.request_quote("shop")
    server.advance_clock(minutes=30)
    # More quotes than one repair step covers.
    last_quotes = [server.request_quotes("shop", 1000, shown=False) for _ in range(6)][-1]
    server.reload_config(CONFIG)
    server.advance_clock(minutes=30)
    record = server.get_json(f"/quotes/{first_quote['quote_id']}")
    assert (record["state"], datetime.fromisoformat(record["expires_at"])) == ("expired", now + timedelta(hours=1))
    assert server.get_counts("shop")["open"] == 6000
    server.advance_clock(minutes=30)
    status = server.get_market("shop")
    assert status["model_version"].endswith(f".{status['counts']['quotes']}")
    assert server.send_feedback([first_quote, last_quotes[-1]], 20) == ["late", "late"]
    assert server.get_market("shop")["revenue"] == status["revenue"] + 40


def test_model_changes_only_when_a_request_waits(server):
    server.advance_clock(days=1)
    initial_version = server.get_market("shop")["model_version"]
    quotes = server.request_quotes("shop", 20)
    server.send_feedback(quotes, lambda quote: quote["price"], wait=False)
    assert server.reload_config(CONFIG) == "the config was reloaded"  # A reload also synchronizes the models.
    assert server.get_market("shop")["model_version"] == initial_version
    server.send_feedback(quotes[:1], lambda quote: quote["price"], wait=True)
    assert server.get_market("shop")["model_version"] != initial_version


@pytest.mark.parametrize(
    ("now", "expected_status", "expected_detail"),
    [
        ("2027-02-28T23:59:59Z", 409, "only moves forward"),
        ("9999-12-31T23:59:59-12:00", 422, "1970 to 2199"),
        ("2030-01-01T00:00:00", 422, "timezone"),
    ],
)
def test_invalid_time_leaves_the_clock_unchanged(server, now, expected_status, expected_detail):
    previous_time = server.get_json("/clock")
    status, detail = server.post_for_error("/clock", now=now)
    assert (status, expected_detail in detail) == (expected_status, True), detail
    assert server.get_json("/clock") == previous_time


def test_clock_requires_the_admin_key(server):
    headers = {"authorization": f"Bearer {KEYS['TLDP_API_KEY']}"}
    assert server.http.post("/clock", json={"now": "2030-01-01T00:00:00Z"}, headers=headers).status_code == 403


def test_store_is_served_only_on_the_clock_that_created_it(server, tmp_path):
    result = run_cli(server.directory, "serve", "--port", 0)
    assert (result.returncode, "created with --test-clock" in result.stderr) == (1, True), result.stderr
    with Server(tmp_path, CONFIG) as real_server:
        assert real_server.post_for_error("/clock", now=TEST_CLOCK_START)[0] == 404
    result = run_cli(tmp_path, "serve", "--port", 0, *TEST_CLOCK_FLAGS)
    assert (result.returncode, "created on the real clock" in result.stderr) == (1, True), result.stderr


def test_restart_and_replicas_reproduce_the_same_prices(tmp_path, postgres):
    def simulate_hours(servers, hour_count):
        prices = []
        for hour in range(hour_count):
            prices += sell_below_threshold(servers[hour % len(servers)])
            servers[hour % len(servers)].advance_clock(hours=1)
        return prices

    single_server = Server(tmp_path / "single", CONFIG, *TEST_CLOCK_FLAGS)
    with single_server:
        expected_prices = simulate_hours([single_server], 4)
    with single_server:
        assert single_server.get_json("/clock") == {"now": "2027-03-01T04:00:00Z"}
        expected_prices += simulate_hours([single_server], 6)
    flags = (*TEST_CLOCK_FLAGS, "--database", postgres.create_database())
    second = Server(tmp_path / "second", CONFIG, *flags, command=TLDP_COMMAND)  # It has another hash seed.
    with Server(tmp_path / "first", CONFIG, *flags) as first, second:
        assert simulate_hours([first, second], 10) == expected_prices
        assert first.get_json("/clock") == {"now": "2027-03-01T10:00:00Z"}
