"""Only the service's own rejection of an item is final. Any other error response keeps the sale and falls back."""

import json
from http import HTTPStatus

import pytest

from tests.client.conftest import ADMIN_KEY, API_KEY
from tests.harness import wait_until
from tldp_pricing.client import Ask, Client, Feedback, Refused, Unavailable
from tldp_pricing.errors import PROBLEM_TYPE_PREFIX


def build_problem(status_code, detail="no route matches the request", problem_type="about:blank"):
    problem = {"type": problem_type, "title": HTTPStatus(status_code).phrase, "status": status_code, "detail": detail}
    return status_code, {"Content-Type": "application/problem+json"}, json.dumps(problem).encode()


GATEWAY_RESPONSES = [
    *(build_problem(status_code) for status_code in (400, 401, 403, 404, 409, 413, 422)),
    build_problem(422, "revenue: rejected", "urn:gateway:validation"),
    build_problem(404, problem_type=PROBLEM_TYPE_PREFIX + "route-not-found"),
    (308, {"Location": "/moved"}),
    (200, {}, b'{"results": [], "quotes": []}'),
]


@pytest.mark.parametrize("response", GATEWAY_RESPONSES, ids=lambda response: str(response[0]))
def test_gateway_response_keeps_sale_and_returns_fallback(proxy, server, response):
    quote_id = server.request_quote("shop")["quote_id"]
    proxy.persistent_fault = response
    with Client(proxy.url, API_KEY, timeout=0.1, fallback_after=0.1) as client:
        assert [quote.price for quote in client.quote_batch([Ask(market="shop")] * 2, fallback_prices=[5, 6])] == [5, 6]
        client.feedback_later(quote_id, 12)
        with pytest.raises(Unavailable):
            client.flush()
        assert proxy.requests
        proxy.persistent_fault = None
        wait_until(lambda: server.get_json(f"/quotes/{quote_id}")["revenue"] == 12)


@pytest.mark.parametrize(
    "response",
    [
        build_problem(401, problem_type=PROBLEM_TYPE_PREFIX + "unauthorized"),
        build_problem(401, "Authorization: send `Bearer KEY`, with the service's TLDP_API_KEY or TLDP_ADMIN_KEY"),
        build_problem(409, problem_type=PROBLEM_TYPE_PREFIX + "added-in-a-later-release"),
    ],
)
def test_rejection_unrelated_to_items_keeps_queues(client_factory, proxy, server, response):
    *sold_quotes, shown_quote = server.request_quotes("shop", 4, shown=False)
    client = client_factory()
    proxy.persistent_fault = response
    for quote in sold_quotes:
        client.feedback_later(quote["quote_id"], 12)
    client.shown(shown_quote["quote_id"])
    with pytest.raises(Unavailable, match=f"HTTP {response[0]}"):
        client.flush()
    proxy.persistent_fault = None
    client.flush()
    assert [server.get_json(f"/quotes/{quote['quote_id']}")["revenue"] for quote in sold_quotes] == [12] * 3
    assert server.get_json(f"/quotes/{shown_quote['quote_id']}")["shown"]


def test_unrecorded_feedback_is_logged_in_full(client_factory, server, caplog):
    client, quote_id = client_factory(), server.request_quote("shop")["quote_id"]
    client.feedback_later("unknown-id", 12)
    client.feedback_later(quote_id, -1)
    client.flush()
    assert '"quote_id":"unknown-id","revenue":12.0' in caplog.text
    assert f'"quote_id":"{quote_id}","revenue":-1.0' in caplog.text


def test_each_cause_has_its_own_problem_type(server):
    server.post_json("/markets/paused/pause")
    with Client(server.url, ADMIN_KEY) as client:
        sold_id, voided_id = (client.quote("shop").quote_id for _ in range(2))
        client.feedback(sold_id, 12)
        client.void(voided_id)
        erased_id = client.quote("shop", customer_id="erased-customer").quote_id
        server.post_json("/customers/erase", customer_id="erased-customer")
        for send_request, expected_name in [
            (lambda: client.quote("paused"), "market-paused"),
            (lambda: client.quote("shop", {"basket": 1}, quote_id=sold_id), "quote-id-reused"),
            (lambda: client.feedback(sold_id, 13), "feedback-conflict"),
            (lambda: client.feedback(voided_id, 13), "quote-voided"),
            (lambda: client.quote("shop", min_price=50), "no-allowed-price"),
            (lambda: client.get_explanation(erased_id), "quote-erased"),
            (client.get_clock, "test-clock-disabled"),
            (lambda: client.quote("shpo"), "market-not-found"),
            (lambda: client.record("unknown-id"), "quote-not-found"),
            (lambda: client.acknowledge_alarm("shop", "unknown_kind"), "invalid-request"),
        ]:
            with pytest.raises(Refused) as error:
                send_request()
            assert error.value.problem_name == expected_name
    assert server.http.get("/unknown").json()["type"] == "urn:tldp-pricing:problem:route-not-found"
    assert server.http.get("/quote").json()["type"] == "urn:tldp-pricing:problem:method-not-allowed"


@pytest.mark.parametrize(
    ("status_code", "detail", "expected_name"),
    [
        (404, "market: there is no market 'x'; known: shop", "market-not-found"),
        (409, "quotes[3]: market 'x' is paused and has no baseline price; resume it", "market-paused"),
        (409, "quote_id: quote 'a' was voided, and takes no feedback", "quote-voided"),
        (422, "covariates.basket is required; send it, or set optional = true in the config", "invalid-request"),
    ],
)
def test_problem_of_release_0_1_is_final(proxy, status_code, detail, expected_name):
    proxy.persistent_fault = build_problem(status_code, detail)
    with Client(proxy.url, API_KEY) as client, pytest.raises(Refused) as error:
        client.quote("shop")
    assert (error.value.problem_name, error.value.detail, len(proxy.requests)) == (expected_name, detail, 1)


@pytest.mark.parametrize(("status_code", "message_pattern"), [(308, "redirected to '/moved'"), (413, "size limit")])
def test_permanent_proxy_response_is_not_retried(client_factory, proxy, status_code, message_pattern):
    proxy.persistent_fault = (status_code, {"Location": "/moved"})
    with pytest.raises(Unavailable, match=message_pattern):
        client_factory().quote("shop")
    assert len(proxy.requests) == 1


def test_batch_is_bisected_below_proxy_body_limit(client_factory, proxy):
    client, prices = client_factory(), list(range(10, 20))
    proxy.max_body_bytes = 300
    requests = [Ask(market="shop", min_price=price, max_price=price) for price in prices]
    quotes = client.quote_batch(requests, fallback_prices=[5] * 10)
    assert [quote.price for quote in quotes] == prices
    receipts = client.feedback_batch([Feedback(quote_id=quote.quote_id, revenue=0) for quote in quotes])
    assert [receipt.status for receipt in receipts] == ["recorded"] * 10


def test_unknown_enum_values_and_fields_are_accepted(client_factory, proxy):
    client = client_factory(ADMIN_KEY)
    lift = dict.fromkeys(["profit_per_customer", "holdout_profit_per_customer", "difference", "low", "high"])
    overrides = {
        **dict.fromkeys(["reason", "status", "state", "added_field"], "new"),
        "warnings": ["check the revenue"],
        "alarms": [{"kind": "new", "detail": "only the fields of release 0.1.0"}],
        "lift": lift | {"verdict": "new", "customers": 0, "holdout_customers": 0},
    }
    proxy.persistent_fault = lambda body: body | overrides
    quote = client.quote("shop", fallback_price=5)
    receipt, record, market = client.feedback(quote.quote_id, 0), client.record(quote.quote_id), client.market("shop")
    values = {quote.reason, receipt.status, record.state, record.reason, market.alarms[0].kind, market.lift.verdict}
    assert values == {"new"}
    assert (receipt.warnings, market.alarms[0].severity) == (["check the revenue"], None)


def test_warning_on_queued_feedback_is_logged(client_factory, proxy, caplog):
    client = client_factory()
    receipt = {"quote_id": "order-17", "status": "recorded", "warnings": ["check the revenue"]}
    proxy.persistent_fault = (200, {}, json.dumps({"results": [receipt]}).encode())
    client.feedback_later("order-17", 12)
    client.flush()
    assert "'order-17': check the revenue" in caplog.text
