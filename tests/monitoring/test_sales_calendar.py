"""The sales detector in markets with a calendar and daily shocks, on seeded streams and without a service."""

from dataclasses import replace

import numpy as np
import pytest

from tldp_core.observations import Observations
from tldp_pricing.monitoring.calendar_estimation import estimate_calendar
from tldp_pricing.monitoring.sales_calendar import DAY_SECONDS, SalesCalendar
from tldp_pricing.monitoring.sales_drop import ALL_QUOTES, ClosedQuote, DayTotals, find_dropped_segment

START_DAY = 20_878
"""A Monday, in days since 1970."""
NOW = START_DAY * DAY_SECONDS
QUOTES_PER_DAY = 1_000
PATTERNS = {
    "night": lambda days: np.where(days % 1 < 0.3, 0.15, 1),
    "weekend": lambda days: np.where(days % 7 >= 5, 0.25, 1),
    "season": lambda days: np.where((days + 20) % 365 < 28, 1, 0.25),
    "holiday": lambda days: np.where(days // 1 % 365 == 9, 0.02, 1),
}


def sample_shocks(rng, days, deviation):
    return np.exp(rng.normal(0, deviation, 1_000))[np.floor(days).astype(int)]


def create_history(compute_factors, deviation=0.0, day_count=400, seed=0):
    rng = np.random.default_rng(seed)
    days = np.sort(rng.uniform(-day_count, 0, 300 * day_count))
    is_sale = rng.random(len(days)) < 0.3 * compute_factors(days) * sample_shocks(rng, days, deviation)
    ones = np.ones(len(days))
    return Observations(ones[:, None], ones, ones, 1.0 * is_sale, ones > 0, local_time=NOW + DAY_SECONDS * days)


def find_alarm_day(calendar, compute_factors, deviation=0.0, *, loss=0.0, lost_channels=(0, 1), is_complete=False):
    """Return the time of the first alarm in 16 days, or None. From day 10, `loss` of the feedback is lost."""
    rng, monitors, day_totals = np.random.default_rng(1), {}, DayTotals()
    days = np.arange(16 * QUOTES_PER_DAY) / QUOTES_PER_DAY
    channels = rng.integers(2, size=len(days))
    is_delivered = (days < 10) | ~np.isin(channels, lost_channels) | (rng.random(len(days)) >= loss)
    sales = is_delivered & (rng.random(len(days)) < 0.3 * compute_factors(days) * sample_shocks(rng, days, deviation))
    columns = days, channels, sales, is_delivered if is_complete else sales
    for ordinal, (day, channel, is_sale, has_feedback) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        time, local_day = NOW + DAY_SECONDS * day, START_DAY + int(day)
        quote = ClosedQuote(
            *(ordinal, time, [ALL_QUOTES, f"channel {channel}"], 1.0, 3.0, is_sale, has_feedback, True),
            day=local_day,
            calendar_factor=calendar.compute_factor(time),
            shock_variance=calendar.get_shock_variance(local_day),
        )
        if find_dropped_segment(monitors, day_totals, quote):
            return day
    return None


@pytest.mark.parametrize("compute_factors", PATTERNS.values(), ids=PATTERNS)
def test_pattern_raises_alarm_only_if_history_lacks_it(compute_factors):
    assert find_alarm_day(estimate_calendar([create_history(compute_factors)], NOW), compute_factors) is None
    assert find_alarm_day(estimate_calendar([create_history(np.ones_like)], NOW), compute_factors) is not None


def test_single_low_day_raises_alarm_only_in_stable_market():
    def compute_factors(days):
        return np.where(days // 1 == 9, 0.4, 1)

    assert find_alarm_day(estimate_calendar([create_history(np.ones_like, 0.3)], NOW), compute_factors) is None
    assert 9 < find_alarm_day(estimate_calendar([create_history(np.ones_like)], NOW), compute_factors) < 10


@pytest.mark.parametrize(
    ("incident", "max_days"),
    [
        ({"loss": 1.0}, 0.5),
        ({"loss": 0.7}, 5),
        ({"loss": 0.7, "lost_channels": [0]}, 2),
        ({"loss": 0.7, "is_complete": True}, 1),
    ],
)
def test_lost_feedback_is_detected_despite_calendar_and_shocks(incident, max_days):
    calendar = estimate_calendar([create_history(PATTERNS["weekend"], 0.25)], NOW)
    assert 10 < find_alarm_day(calendar, PATTERNS["weekend"], 0.25, **incident) < 10 + max_days


@pytest.mark.parametrize("deviation", [0.0, 0.15, 0.3])
def test_weekday_factors_and_shock_variance_are_recovered(deviation):
    calendar = estimate_calendar([create_history(PATTERNS["weekend"], deviation)], NOW)
    monday, saturday = (calendar.weekday_factors[(START_DAY + day) % 7] for day in (0, 5))
    assert saturday / monday == pytest.approx(0.25, rel=0.2)
    assert calendar.get_shock_variance(START_DAY) ** 0.5 == pytest.approx(deviation, abs=0.06)


def test_mix_of_items_is_no_weekday_pattern():
    history = create_history(PATTERNS["weekend"], day_count=60)
    is_weekend = PATTERNS["weekend"]((history.local_time - NOW) / DAY_SECONDS) < 1
    calendar = estimate_calendar([replace(history, item_key=1 + is_weekend)], NOW)
    assert calendar.weekday_factors == pytest.approx([1] * 7, abs=0.1)
    assert calendar.date_percentages == []


def test_history_without_usable_rows_gives_empty_calendar():
    history = create_history(np.ones_like, day_count=2)
    tables = [
        replace(history, local_time=None),
        replace(history, local_time=np.full(len(history), np.nan)),
        replace(history, local_time=history.local_time - 10_000 * DAY_SECONDS),
        replace(history, outcome=0 * history.outcome),
    ]
    assert estimate_calendar(tables, NOW) == SalesCalendar()
