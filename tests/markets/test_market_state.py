import json
from functools import reduce
from operator import getitem

import pytest
from pydantic import ValidationError

from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.feedback_outage import ExcludedRange


@pytest.fixture
def state():
    market_state = MarketState(watermark=25, is_paused=True)
    market_state.feedback_monitor.excluded_ranges.append(ExcludedRange(3, None, 60, 0.25))
    market_state.experiment.treatment.add_customer(1e12, +1)  # The power sums exceed 64 bits.
    return market_state


def test_json_round_trip_preserves_state(state):
    assert MarketState.from_json(state.to_json()) == state


@pytest.mark.parametrize(
    "key_path",
    [
        (),
        ("settled_totals",),
        ("training_totals",),
        ("feedback_monitor",),
        ("feedback_monitor", "excluded_ranges", 0),
        ("experiment",),
        ("experiment", "treatment"),
        ("experiment", "holdout"),
    ],
    ids=str,
)
def test_unknown_key_is_rejected_at_every_level(state, key_path):
    document = json.loads(state.to_json())
    reduce(getitem, key_path, document)["unknown_key"] = 1
    with pytest.raises(ValidationError) as error_info:
        MarketState.from_json(json.dumps(document))
    assert [error["loc"] for error in error_info.value.errors()] == [(*key_path, "unknown_key")]
