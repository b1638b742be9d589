import pytest

from tldp_pricing.markets.money import compute_realized_profit


@pytest.mark.parametrize(
    ("outcome", "revenue", "units", "expected_profit"),
    [
        ("purchase", 10.0, None, 6.0),
        ("purchase", 8.0, None, 4.0),
        ("purchase", 30.0, None, 26.0),
        ("purchase", 30.0, 3.0, 18.0),
        ("purchase", 0.0, None, 0.0),
        ("purchase", 0.0, 1.0, -4.0),
        ("units", 30.0, None, 18.0),
        ("units", 30.0, 5.0, 10.0),
        ("units", 0.0, 2.0, -8.0),
        ("revenue", 30.0, 5.0, 30.0),
    ],
)
def test_realized_profit_subtracts_cost_of_units_sold(outcome, revenue, units, expected_profit):
    assert compute_realized_profit(outcome, price=10.0, cost=4.0, revenue=revenue, units=units) == expected_profit
