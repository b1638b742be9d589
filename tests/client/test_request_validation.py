"""Integer ids, and the error messages for invalid request fields."""

import numpy as np
import pytest

from tests.client.conftest import API_KEY
from tldp_pricing.client import Client


def test_integer_ids_are_equivalent_to_their_decimal_strings(server):
    quote = server.request_quote("shop", quote_id=17, customer_id=2**63 + 1, item_id=5)
    assert quote == server.request_quote("shop", quote_id="17", customer_id=str(2**63 + 1), item_id="5")
    assert server.post_json("/quotes/shown", quote_ids=[17]) == {"shown": 1, "unknown": []}
    assert server.post_json("/feedback", quote_id=17, revenue=quote["price"])["status"] == "recorded"
    server.post_json("/feedback", quote_id=17, event_id=1, revenue=3)
    assert server.get_json("/quotes/17")["events"][0]["event_id"] == "1"
    assert server.post_json("/customers/link", customer_id=7, previous_id=2**63 + 1)["id_count"] == 2
    with Client(server.url, API_KEY) as client:
        assert client.record(client.quote("shop", customer_id=np.int64(1041)).quote_id).customer_id == "1041"


@pytest.mark.parametrize(
    ("path", "body", "expected_ending"),
    [
        ("/quote", {"market": "shop", "customer_id": 1e21}, "an integer without a decimal point or an exponent"),
        ("/quote", {"market": "shop", "customer_id": True}, "customer_id: Input should be a valid string"),
        ("/quote", {"market": "shop", "customer_id": 10**200}, "at most 200 characters"),
        ("/feedback", {"quote_id": "a", "revenue": 1, "price": 1}, "quote_id, revenue, units, profit, amend, event_id"),
        ("/feedback/batch", {"feedback": [{"quote_id": "a", "revenue": 1, "unit": 1}]}, "did you mean 'units'?"),
        ("/feedback/batch?wait=false", {"feedback": [], "quotes": []}, "quotes is not a field; known: feedback"),
        ("/quote/set", {"market": "shop", "items": [{"item_id": "a", "price": 1}] * 2}, "did you mean 'min_price'?"),
        ("/quote/set", {"market": "shop", "items": [{"item_id": "a"}] * 21}, "at most 20 items; split the request"),
        ("/customers/erase", {"customer_id": "a", "market": "shop"}, "market is not a field; known: customer_id"),
        ("/markets/shop/inventory", {"inventory": [{"unit": 1}]}, "did you mean 'units'?"),
    ],
)
def test_error_describes_only_the_fields_of_its_endpoint(server, path, body, expected_ending):
    status_code, detail = server.post_for_error(path, **body)
    assert status_code == 422
    assert any(message.endswith(expected_ending) for message in (detail, *detail.split("; "))), detail
