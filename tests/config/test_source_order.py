import pytest

from tldp_pricing.config import Config


def build_config(sources_by_market):
    markets = {
        name: {"price": {"min": 1, "max": 2}, "sources": [{"market": source_name} for source_name in source_names]}
        for name, source_names in sources_by_market.items()
    }
    return Config(markets=markets)


@pytest.mark.parametrize(
    ("sources_by_market", "expected_order"),
    [
        pytest.param({"b": [], "a": []}, ["b", "a"], id="independent"),
        pytest.param({"a": ["b"], "b": ["c"], "c": []}, ["c", "b", "a"], id="chain"),
        pytest.param({"b": ["a"], "a": ["b"]}, ["b", "a"], id="cycle"),
        pytest.param(
            {"e": ["d"], "d": ["b"], "b": ["c", "a"], "c": ["b"], "a": []},
            ["a", "b", "c", "d", "e"],
            id="cycle with a source and dependents",
        ),
    ],
)
def test_markets_are_ordered_after_their_sources(sources_by_market, expected_order):
    config = build_config(sources_by_market)
    ordered_markets = config.get_markets_in_source_order()
    assert list(ordered_markets) == expected_order
    assert ordered_markets == config.markets
