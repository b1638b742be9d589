"""The detectors in a catalogue: a sorted price list raises no alarm, and a real fault does."""

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server

CONFIG = """
[defaults]
policy = "tldp"
price = { ladder = [10] }
outcome = "units"
silence = "no_sale"
window = "1h"
covariates.weight = { min = 0, max = 5000 }

[markets]
healthy = {}
lost_sales = {}
cents = {}
grams = {}
"""
GROUP_SIZE = 100
MEAN_UNITS = np.repeat([500, 1, 0], GROUP_SIZE)
WEIGHTS = np.repeat([1, 30, 900], GROUP_SIZE) * np.tile(np.linspace(1, 2, GROUP_SIZE), 3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("catalogue_guardrails"), CONFIG, *TEST_CLOCK_FLAGS) as server:
        yield server


def run_price_list(server, market, rng, revenue_factor=1, weight_factor=1, first_reported=0):
    """Quote every item, best sellers first, report only the sales, and return the alarm kinds."""
    requests = [
        {"market": market, "item_id": f"sku-{index}", "covariates": {"weight": weight * weight_factor}}
        for index, weight in enumerate(WEIGHTS.tolist())
    ]
    quotes = [
        quote
        for start in range(0, len(requests), GROUP_SIZE)
        for quote in server.post_json("/quote/batch", quotes=requests[start : start + GROUP_SIZE])["quotes"]
    ]
    sales = [(quote, units) for quote, units in zip(quotes, rng.poisson(MEAN_UNITS).tolist(), strict=True) if units]
    feedback = [{"quote_id": quote["quote_id"], "revenue": 10 * units * revenue_factor} for quote, units in sales]
    server.post_json("/feedback/batch", feedback=feedback[first_reported:])
    server.advance_clock(days=1)
    return server.get_alarm_kinds(market)


@pytest.mark.parametrize(
    ("market", "fault", "expected"),
    [
        ("healthy", {}, []),
        ("lost_sales", {"first_reported": 150}, ["sales_drop"]),
        ("cents", {"revenue_factor": 100}, ["input_drift"]),
        ("grams", {"weight_factor": 0.0001}, ["input_drift"]),
    ],
)
def test_only_a_fault_raises_an_alarm(server, market, fault, expected):
    rng = np.random.default_rng(0)
    for _ in range(5):
        assert run_price_list(server, market, rng) == []
    assert run_price_list(server, market, rng, **fault) == expected
