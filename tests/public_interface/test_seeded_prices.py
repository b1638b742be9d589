"""A seeded market returns the recorded prices, both from its history alone and after online training."""

import pytest

from tests.public_interface.pins import load_expected_lines
from tests.public_interface.scenario import POLICIES, generate_offers, train_market

QUOTE_COUNT = 40
TRAINING_BATCH_COUNT, TRAINING_BATCH_SIZE = 3, 100
# `guided` uses float32 BLAS, whose rounding depends on the CPU and can move a price to the adjacent grid point.
# The other policies must match exactly.
MAX_MISMATCH_COUNT = {"guided": 4}
PRICE_STEP = 1


def sample_prices(server, market_name):
    """Quote QUOTE_COUNT fixed customers, then void the quotes so that they do not become training data."""
    offers = generate_offers(QUOTE_COUNT, seed=100)
    # Every third request has a lower bound. Without bounds, `abe` gives every customer its least tried price.
    requests = [
        {"market": market_name, "covariates": covariates, "min_price": None if index % 3 else price}
        for index, (covariates, price, _) in enumerate(offers)
    ]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    for quote in quotes:
        assert quote["reason"] == "policy"
        server.post_json(f"/quotes/{quote['quote_id']}/void")
    return [int(quote["price"]) for quote in quotes]


@pytest.mark.parametrize("policy", POLICIES)
def test_seeded_prices_match_recorded_prices(server, policy):
    prices_by_stage = {"history": sample_prices(server, policy)}
    for batch_index in range(TRAINING_BATCH_COUNT):
        offers = generate_offers(TRAINING_BATCH_SIZE, seed=10 + batch_index)
        train_market(server, policy, offers)
    assert server.get_counts(policy)["learned"] == TRAINING_BATCH_COUNT * TRAINING_BATCH_SIZE
    prices_by_stage["trained"] = sample_prices(server, policy)

    lines = [f"{stage}: {' '.join(map(str, prices))}" for stage, prices in prices_by_stage.items()]
    expected_lines = load_expected_lines(f"prices_{policy}.txt", lines)
    for (stage, prices), expected_line in zip(prices_by_stage.items(), expected_lines, strict=True):
        expected = [int(price) for price in expected_line.removeprefix(f"{stage}: ").split()]
        errors = [abs(price - expected_price) for price, expected_price in zip(prices, expected, strict=True)]
        message = f"{stage}: expected {expected}, got {prices}"
        assert sum(map(bool, errors)) <= MAX_MISMATCH_COUNT.get(policy, 0), message
        assert max(errors) <= PRICE_STEP, message
