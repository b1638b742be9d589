from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tldp_pricing.config import Prices


def list_prices(prices):
    return [prices.get_price(index) for index in range(prices.grid.size)]


@pytest.mark.parametrize(
    ("price_settings", "expected"),
    [
        ({"min": 0.1, "max": 0.45, "step": 0.1}, [0.1, 0.2, 0.3, 0.4]),
        ({"min": 9.97, "max": 10}, [9.97, 9.98, 9.99, 10]),
        ({"min": 10, "max": 13, "ending": 0.99}, [10.99, 11.99, 12.99]),
        ({"min": 10.99, "max": 11.99, "ending": 0.99}, [10.99, 11.99]),
        ({"min": 10, "max": 40, "ending": 9}, [19, 29, 39]),
        ({"min": 1.5, "max": 3, "ending": 0}, [2, 3]),
        ({"min": 1, "max": 2, "ending": 0.49, "step": 0.5}, [1.49, 1.99]),
        ({"ladder": [9.99, 4.99, 9.99]}, [4.99, 9.99]),
        ({"min": 5, "max": 5}, [5]),
    ],
)
def test_price_settings_produce_expected_grid(price_settings, expected):
    assert list_prices(Prices(**price_settings)) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(-1000, 10**9), st.integers(1, 500), st.integers(0, 40), st.integers(0, 6), st.booleans(), st.data())
def test_index_range_matches_exact_decimal_comparison(offset, step, step_count, decimal_places, use_ladder, data):
    exact_prices = [Decimal(offset + step * index).scaleb(-decimal_places) for index in range(step_count + 1)]
    float_prices = [float(price) for price in exact_prices]
    step_settings = {
        "min": float_prices[0],
        "max": float_prices[-1],
        "step": float(Decimal(step).scaleb(-decimal_places)),
    }
    prices = Prices(ladder=float_prices) if use_ladder else Prices(**step_settings)
    assert list_prices(prices) == float_prices
    finite_floats = st.floats(allow_nan=False, allow_infinity=False)
    bound_strategy = (
        st.none() | st.sampled_from(float_prices) | st.floats(float_prices[0] - 1, float_prices[-1] + 1) | finite_floats
    )
    min_price, max_price = data.draw(bound_strategy), data.draw(bound_strategy)
    expected_indices = [
        index
        for index, price in enumerate(exact_prices)
        if (min_price is None or price >= Decimal(repr(min_price)))
        and (max_price is None or price <= Decimal(repr(max_price)))
    ]
    first_index, last_index = prices.find_index_range(min_price, max_price)
    assert list(range(first_index, last_index + 1)) == expected_indices


def test_large_step_grid_is_not_materialized():
    prices = Prices(min=0.01, max=1e9)
    assert prices.grid.size == 10**11
    assert prices.get_price(prices.find_index_range(123_456_789.011, None)[0]) == 123_456_789.02
