"""The `profit` column that training reads from stored quotes."""

from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.store.database import Store
from tldp_pricing.training import profit

CONFIG = """
[markets.shop]
price = { ladder = [25] }
cost = 8
tax_rate = 0.25
outcome_horizon = "48d"
"""


def read_profits(directory, ordinals):
    with closing(Store(f"sqlite:///{directory}/tldp.db")) as store, store.begin_read() as connection:
        _, state = read_market_state(connection, 1)
        market = read_market_definition(connection, 1, state)
        reader = profit.ProfitReader(connection, 1, state, market, market.create_encoder())
        return reader.read_profits(np.array(ordinals))


def test_profit_includes_tax_events_and_projections_from_older_quotes(tmp_path):
    def sell_quotes():
        quote_ids = [quote.quote_id for quote in service.create_quotes([Ask(market="shop")] * 40)]
        service.send_feedback([Feedback(quote_id=quote_id, revenue=25) for quote_id in quote_ids[:-1]])
        return quote_ids[:-1]

    def send_events(event_id):
        service.send_feedback([Feedback(quote_id=each, revenue=10, event_id=event_id) for each in old_ids[1:]])

    (tmp_path / "tldp.toml").write_text(CONFIG)
    with closing(EmbeddedService(tmp_path, 0)) as service:
        old_ids = sell_quotes()
        assert read_profits(tmp_path, range(40)) is None
        service.advance_clock(24 * 30)
        send_events("renewal")
        service.advance_clock(24 * 50)
        send_events("beyond the horizon")
        sell_quotes()
        service.advance_clock(24 * 51)
    value = 25 - 8 * 1.25 + 10
    assert read_profits(tmp_path, [0, 1, 39, 40]) == pytest.approx([np.nan, value, np.nan, value], nan_ok=True)
    with patch.object(profit, "_SAMPLE_BLOCK_SALES", 10):
        assert read_profits(tmp_path, [50, 51]) == pytest.approx([value, value])
