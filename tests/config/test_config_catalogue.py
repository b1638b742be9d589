"""The config keys of a catalogue, local times, and the limit on a market's items."""

from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from tldp_pricing.config import Market, Prices
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.schemas import Ask

RELATIVE_PRICE = {"min": 0.7, "max": 1.3, "relative_to": "list_price"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"price": RELATIVE_PRICE | {"min": 70, "max": 130}}, "multiples of the list price"),
        ({"price": RELATIVE_PRICE | {"min": 0}}, "multiples of the list price"),
        ({"price": RELATIVE_PRICE | {"ladder": [1]}}, "ladder cannot be combined"),
        ({"policy": "tldp"}, "needs the demand model"),
        ({"baseline_price": 20}, "baseline is its list price"),
        ({"timezone": "Berlin"}, "IANA time zone"),
    ],
)
def test_invalid_catalogue_is_rejected(settings, expected):
    with pytest.raises(ValueError, match=expected):
        Market.model_validate({"price": RELATIVE_PRICE} | settings)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, [13.3, 24.7]), ({"step": 0.25}, [13.5, 24.5]), ({"ending": 9}, [19, 19])]
)
def test_item_range_is_on_a_grid_that_starts_at_zero(settings, expected):
    prices = Prices(**RELATIVE_PRICE, **settings)
    assert list(map(prices.get_price, prices.find_item_range(19))) == expected


def test_local_time_follows_daylight_saving_time():
    unix_times = datetime(2027, 3, 28, 1, tzinfo=UTC).timestamp() + np.array([-1.0, 0.0])
    assert (to_local_times(unix_times, "Europe/Berlin") - unix_times).tolist() == [3600, 7200]
    assert (to_local_times(unix_times, "America/New_York") - unix_times).tolist() == [-14_400] * 2


def test_full_market_refuses_only_new_items(tmp_path, monkeypatch):
    monkeypatch.setattr("tldp_pricing.quotes.item_batch.MAX_ITEMS", 2)
    (tmp_path / "tldp.toml").write_text('[markets.shop]\npolicy = "tldp"\nprice = { min = 1, max = 2 }')
    with closing(EmbeddedService(tmp_path / "tldp.toml", datetime(2027, 1, 1, tzinfo=UTC))) as service:
        with pytest.raises(TldpError, match=r"quotes\[2\]: item_id 'c' is new"):
            service.create_quotes([Ask(market="shop", item_id=item_id) for item_id in "abc"])
        for _ in range(2):
            assert len(service.create_quotes([Ask(market="shop", item_id=item_id) for item_id in "cdc"])) == 3
