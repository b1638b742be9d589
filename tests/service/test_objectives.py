"""Objectives, monotonic prices, explanations, labels and audits in a running service."""

import csv
import sqlite3
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server, run_cli
from tldp_pricing.client import Client

KEY_ENV = {"TLDP_API_KEY": "api-key", "TLDP_ADMIN_KEY": "admin-key", "TLDP_READ_KEY": "read-key"}
CONFIG = """
[defaults]
price = { min = 10, max = 40, step = 0.5 }
cost = 8
seed = 1
covariates = { basket = { min = 0, max = 100 }, channel = { levels = ["web", "app"] } }
sources = [{ path = "history.csv", price = "price", sold = "sold", own = true }]

[markets.shop]
labels = ["group", "age"]
hold = "1h"
baseline_price = 21

[markets.ordered]
covariates = { basket = { monotonic = "increasing" }, channel = { levels = ["web", "app"], monotonic = "decreasing" } }
objective = { min_sale_rate = 0.9 }

[markets.volume]
objective = { sale_value = 30 }
holdout = 0.5
baseline_price = 24
explore = false

[markets.paper]
policy = "tldp"

[markets.brief]
sources = []
window = "1m"
retention = "1d"

[markets.catalogue]
price = { min = 0.7, max = 1.3, relative_to = "list_price" }
sources = []
labels = ["group"]
"""
CUSTOMER = {"basket": 90, "channel": "web"}


def compute_sale_probability(basket, price):
    return 0.6 / (1 + np.exp((price - 18 - 0.15 * basket) / 3))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("objectives"), np.random.default_rng(0)
    basket, price = rng.uniform(0, 100, 1500).round(1), rng.integers(10, 41, 1500)
    sold = rng.random(1500) < compute_sale_probability(basket, price)
    rows = (f"{b},{rng.choice(['web', 'app'])},{p},{int(s)}\n" for b, p, s in zip(basket, price, sold, strict=True))
    (directory / "history.csv").write_text("basket,channel,price,sold\n" + "".join(rows))
    with Server(directory, CONFIG, *TEST_CLOCK_FLAGS, env=KEY_ENV) as server:
        yield server


def request_quotes(server, market, requests):
    return server.post_json("/quote/batch", quotes=[{"market": market} | each for each in requests])["quotes"]


def explain_quote(server, market, **fields):
    """Request a quote, check that its explanation sums to its price, and return the contributions by name."""
    quote = server.request_quote(market, **({"covariates": CUSTOMER} | fields))
    explanation = server.get_json(f"/quotes/{quote['quote_id']}/explanation")
    contributions = {entry["name"]: entry["value"] for entry in explanation["contributions"]}
    assert explanation["mean_price"] + sum(contributions.values()) == pytest.approx(quote["price"])
    return contributions


def test_rules_and_baseline_are_contributions(server):
    free = explain_quote(server, "shop", customer_id="explained")
    assert free["basket"] > 2 > abs(free.get("other", 0))
    assert "rules" not in free
    assert explain_quote(server, "shop", max_price=15)["rules"] < -5
    assert explain_quote(server, "shop", cost=18)["cost"] > 1
    held = explain_quote(server, "shop", customer_id="explained", covariates=CUSTOMER | {"basket": 5})
    assert held["basket"] < -2
    assert held["rules"] > 4
    server.post_json("/markets/shop/pause")
    paused = explain_quote(server, "shop")
    server.post_json("/markets/shop/resume")
    assert [name for name, value in paused.items() if value] == ["baseline"]


def test_explanation_of_an_alias_survives_its_conversion_to_a_quote(server):
    for quote_id in ("first-visit", "second-visit"):
        server.request_quote("shop", covariates=CUSTOMER, customer_id="returning", quote_id=quote_id)
    explanation = server.get_json("/quotes/second-visit/explanation")
    for quote_id in ("first-visit", "second-visit"):
        server.post_json("/feedback", quote_id=quote_id, revenue=explanation["price"])
    assert server.get_json("/quotes/second-visit")["quote_id"] == "second-visit"
    assert server.get_json("/quotes/second-visit/explanation") == explanation


def test_paper_policy_and_catalogue_are_explained(server):
    assert "basket" in explain_quote(server, "paper")
    cheap, expensive = (explain_quote(server, "catalogue", item_id=str(each), list_price=each) for each in (20, 200))
    assert expensive["list_price"] - cheap["list_price"] == pytest.approx(180, rel=0.3)


def test_choice_set_and_inventory_are_explained(server):
    items = [{"item_id": "basic", "list_price": 20}, {"item_id": "plus", "list_price": 30}]
    request = {"market": "catalogue", "covariates": CUSTOMER, "items": items, "labels": {"group": "a"}}
    for quote in server.post_json("/quote/set", **request)["quotes"]:
        explanation = server.get_json(f"/quotes/{quote['quote_id']}/explanation")
        total = sum(entry["value"] for entry in explanation["contributions"])
        assert explanation["mean_price"] + total == pytest.approx(quote["price"])
        assert server.get_json(f"/quotes/{quote['quote_id']}")["labels"] == {"group": "a"}
    entry = {"item_id": "scarce", "units": 2, "expires_at": "2027-04-01T00:00:00Z", "expected_quote_count": 200}
    server.post_json("/markets/shop/inventory", inventory=[entry])
    assert explain_quote(server, "shop", item_id="scarce")["inventory"] > 3


def test_retention_deletes_only_unused_summaries(server):
    for day in range(5):
        quotes = server.request_quotes("brief", 30, covariates=CUSTOMER)
        path = f"/quotes/{quotes[0]['quote_id']}/explanation"
        explanation = server.get_json(path)
        server.send_feedback(quotes, lambda quote: quote["price"] * (quote["price"] < 25))
        server.advance_clock(hours=20)
        assert server.get_json(path) == explanation, day
    with closing(sqlite3.connect(server.directory / "tldp.db")) as connection:
        query = "SELECT min(snapshot_version) FROM price_summaries JOIN markets ON id = market_id WHERE name = 'brief'"
        assert connection.execute(query).fetchone()[0] > 1


def test_quote_id_may_end_in_explanation(server):
    server.request_quote("paper", covariates=CUSTOMER, quote_id="order/explanation")
    with Client(server.url, api_key="api-key") as client:
        assert client.record("order/explanation").covariates == CUSTOMER
        assert client.get_explanation("order/explanation").quote_id == "order/explanation"
    assert server.http.get("/quotes/unknown/explanation").status_code == 404


def test_one_customers_prices_are_monotonic(server):
    grid = [{"basket": basket, "channel": channel} for channel in ("web", "app") for basket in range(0, 101, 10)]
    requests = [{"covariates": each, "customer_id": str(index)} for index in range(20) for each in grid]
    prices = np.reshape([quote["price"] for quote in request_quotes(server, "ordered", requests)], (20, 2, -1))
    assert np.diff(prices, axis=2).min() == 0 < np.diff(prices, axis=2).max()
    assert np.diff(prices, axis=1).max() <= 0


def test_infeasible_sale_rate_is_reported(server):
    objective = server.get_market("ordered")["objective"]
    assert objective["sale_rate_status"] == "infeasible"
    assert objective["max_sale_rate"] == pytest.approx(0.58, abs=0.07)
    assert "sale_rate_infeasible" in server.get_alarm_kinds("ordered")
    assert server.get_market("shop")["objective"] is None


def test_intended_loss_does_not_pause_the_market(server):
    rng, covariates = np.random.default_rng(1), {"basket": 50, "channel": "web"}
    for batch in range(3):
        requests = [{"covariates": covariates, "customer_id": f"{batch}-{index}"} for index in range(1000)]
        quotes = request_quotes(server, "volume", requests)
        (price,) = {quote["price"] for quote in quotes if quote["reason"] == "policy"}
        assert server.post_json("/markets/volume/curve", covariates=covariates)["best_price"] == pytest.approx(
            price, abs=1.5
        )
        # The baseline sells better than the history predicts, which makes the loss of profit large.
        server.send_feedback(quotes, lambda quote: quote["price"] * (rng.random() < 0.75 - 0.01 * quote["price"]))
        if server.get_market("volume")["lift"]["verdict"] == "loss":
            break
    status = server.get_market("volume")
    assert status["lift"]["high"] < -0.1 * status["lift"]["holdout_profit_per_customer"]
    assert not status["paused"]
    assert "negative_lift" not in server.get_alarm_kinds("volume")


def test_audit_matches_a_tally_and_erasure_removes_labels(server):
    rng, since = np.random.default_rng(2), server.advance_clock(hours=2)
    baskets = rng.uniform(0, 100, 300).round(1)
    groups = np.where(np.arange(300) == 0, "=rare", np.where(rng.uniform(0, 100, 300) < baskets, "a", "b"))
    requests = [
        {
            "covariates": CUSTOMER | {"basket": basket},
            "labels": {"group": group, "age": index},
            "customer_id": f"c{index}",
        }
        for index, (basket, group) in enumerate(zip(baskets.tolist(), groups.tolist(), strict=True))
    ]
    quotes = request_quotes(server, "shop", requests)
    paths = [f"/quotes/{quote['quote_id']}/explanation" for quote in quotes[:2]]
    explanation = server.get_json(paths[1])
    prices = np.array([quote["price"] for quote in quotes])
    server.send_feedback(quotes, lambda quote: quote["price"] * (quote["price"] < 21))
    with Client(server.url, api_key="admin-key") as client:
        audit = client.get_audit("shop", "group", since=since)
        assert client.get_audit("shop", "group", since=since + timedelta(seconds=1)).groups == []
        assert [group.quote_count for group in client.get_audit("shop", "age", since=since).groups] == pytest.approx(
            [60] * 5, abs=1
        )
        assert [group.value for group in client.get_audit("shop", "channel").groups] == ["web"]
    assert [group.value for group in audit.groups] == ["=rare", "a", "b"]
    for group in audit.groups:
        group_prices = prices[groups == group.value]
        expected = len(group_prices), group_prices.mean(), (group_prices < 21).mean()
        assert (group.quote_count, group.mean_price, group.sale_rate) == pytest.approx(expected)
    assert (audit.highest_group, audit.lowest_group, audit.contributions[0].name) == ("a", "b", "basket")
    assert sum(contribution.value for contribution in audit.contributions) == pytest.approx(audit.gap)

    with Client(server.url, api_key="read-key") as client:
        reader_audit = client.get_audit("shop", "group", since=since)
    assert ([group.value for group in reader_audit.groups], reader_audit.omitted_quote_count) == (["a", "b"], 1)

    assert run_cli(server.directory, "export", "quotes.csv", "--market", "shop").returncode == 0
    with (server.directory / "quotes.csv").open(encoding="utf-8-sig") as file:
        assert [row["label_group"] for row in csv.DictReader(file) if row["label_age"] == "0"] == ["'=rare"]
    assert server.get_json(f"/quotes/{quotes[0]['quote_id']}")["labels"] == {"group": "=rare", "age": 0}
    server.post_json("/customers/erase", customer_id="c0")
    assert server.get_json(f"/quotes/{quotes[0]['quote_id']}")["labels"] == {}
    assert "was erased" in server.http.get(paths[0]).json()["detail"]
    assert server.get_json(paths[1]) == explanation


def test_invalid_labels_and_group_by_are_rejected(server):
    status, detail = server.post_for_error("/quote", market="shop", covariates=CUSTOMER, labels={"gruop": "a"})
    assert (status, "'group'" in detail) == (422, True)
    assert server.http.get("/markets/shop/audit", params={"group_by": "sex"}).status_code == 422
    request = {"market": "shop", "covariates": CUSTOMER, "quote_id": "labelled"}
    server.post_json("/quote", **request, labels={"group": "a"})
    assert server.post_for_error("/quote", **request, labels={"group": "b"})[0] == 409


def test_removed_label_is_ignored_and_new_objective_starts_a_phase(server):
    server.reload_config(CONFIG.replace('["group", "age"]', '["group"]').replace("sale_value = 30", "sale_value = 0"))
    assert len(server.get_json("/markets/volume/phases")["phases"]) == 2
    quote = server.request_quote("shop", covariates=CUSTOMER, labels={"age": 30})
    assert quote["warnings"] == ["labels.age is no longer in the market's config, so it is ignored"]
    assert server.get_json(f"/quotes/{quote['quote_id']}")["labels"] == {}
