import numpy as np
import pytest

from tldp_core.observations import Observations
from tldp_pricing.config import Market
from tldp_pricing.markets.open_training import OpenTraining, OpenTrainingPosition
from tldp_pricing.markets.state import MarketState, QuoteTotals
from tldp_pricing.training import open_quotes

MARKET = Market.model_validate({"price": {"min": 10, "max": 40}})


def create_state(sale_count, closed_sale_count, trained_count):
    """Return a state in which one quote in ten sells."""
    return MarketState(
        quote_count=10 * sale_count,
        watermark=10 * closed_sale_count,
        expired_count=9 * closed_sale_count,
        settled_totals=QuoteTotals(sale_count, sale_count),
        training_totals=QuoteTotals(10 * closed_sale_count, closed_sale_count),
        open_training=OpenTraining(report_count=trained_count),
    )


@pytest.mark.parametrize(
    ("sale_count", "closed_sale_count", "trained_count", "expected"),
    [
        (10, 0, 0, True),
        (110, 0, 100, False),
        (120, 0, 100, True),
        (200, 200, 100, False),
        (2_000, 1_980, 1_000, False),
        (101_000, 90_000, 100_000, True),
    ],
)
def test_refit_needs_new_reports_above_watermark(sale_count, closed_sale_count, trained_count, expected):
    state = create_state(sale_count, closed_sale_count, trained_count)
    assert open_quotes.has_new_reports(state, MARKET) is expected


@pytest.mark.parametrize(
    ("ordinals", "expected"), [([], False), ([100], False), ([99], True), ([99, 200], True), ([99] + [200] * 9, True)]
)
def test_retraction_during_job_triggers_rebuild(ordinals, expected):
    training = OpenTraining()
    training.record_retraction(5)
    position = OpenTrainingPosition(100, 30, training.retraction_count, 0.0)
    assert not any(training.record_retraction(ordinal) for ordinal in ordinals)
    assert training.record_position(position) is expected
    assert training.record_retraction(99)


def test_sample_of_many_open_quotes_is_bounded_and_spans_all_ages():
    closed_range, *ranges = open_quotes._select_ordinal_ranges(create_state(500_000, 1_000, 0))
    assert closed_range == (8_000, 10_000)
    assert sum(end - start for start, end in ranges) == open_quotes.MAX_OPEN_QUOTES
    assert (ranges[0][0], ranges[-1][1]) == (10_000, 5_000_000)


def test_one_customer_id_has_bounded_weight():
    zeros = np.zeros(1_000)
    observations = Observations(zeros[:, None], zeros, zeros, zeros, zeros == 0)
    weight = open_quotes._limit_customer_weights(observations, ["crawler", None] * 500, MARKET).weight
    assert weight[::2].sum() < 20
    assert (weight[1::2] == 1).all()


def test_quotes_are_withheld_until_their_shown_calls_arrive():
    is_sale = np.arange(1_000) % 10 == 0
    is_shown = is_sale | ((np.arange(1_000) < 600) & (np.arange(1_000) % 2 == 1))
    is_unmarked = open_quotes._find_unmarked_rows(is_shown, ~is_sale, np.zeros(1_000, bool))
    assert np.array_equal(is_unmarked, np.arange(1_000) >= 600)
