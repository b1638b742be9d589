"""The cache of a market's latest observations."""

from types import SimpleNamespace

import numpy as np

from tldp_core.observations import Observations
from tldp_pricing.training.observations import ObservationWindow


def create_reader(prices):
    """Return a reader of a market whose quotes have `prices`."""

    def read_latest_rows(end_ordinal, _max_rows, start_ordinal):
        ordinals = np.arange(start_ordinal, end_ordinal)
        zeros = np.zeros(len(ordinals))
        return Observations(zeros[:, None], np.array(prices, float)[ordinals], zeros, zeros, zeros > 0), ordinals

    return SimpleNamespace(
        first_retained_ordinal=0, read_latest_rows=read_latest_rows, attach_profits=lambda rows, _ordinals: rows
    )


def test_window_discards_quotes_that_the_store_has_lost():
    window = ObservationWindow()
    for prices in ([1, 2], [1, 2, 3, 4], [1, 2], [1, 2, 5]):
        assert window.read_until(len(prices), create_reader(prices), 10).price.tolist() == prices
