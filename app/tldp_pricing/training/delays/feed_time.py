"""Ages and delays in the time of the feedback feed, which stands still while the feed delivers nothing.

A quote cannot be reported between two batches or during an outage. On the wall clock it would age without a sale.
"""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray

_PAUSE_FACTOR = 20
"""A pause is a gap of more than this many median gaps between reports. For a Poisson feed its probability is 2^-20."""
_BATCHED_PAUSE_FRACTION = 0.8
"""A feed is batched if pauses cover this fraction of the time since the first quote."""


class FeedTimes(NamedTuple):
    """Durations in seconds, with one entry per quote.

    Attributes:
        age: The longest delay that could have been observed; negative if the quote is newer than the last report.
        delay: The time until the quote's report; NaN if there is none.
        batch_period: The typical interval between batches, of which both are multiples; 0 for a continuous feed.
    """

    age: FloatArray
    delay: FloatArray
    batch_period: float


def compute_feed_times(created_at: FloatArray, reported_at: FloatArray) -> FeedTimes:
    """Convert Unix times, where `reported_at` is NaN for a quote without a report. At least two must have one.

    Ages end at the last report, and a quote that was created during a pause starts to age when the pause ends.
    """
    report_times = np.sort(reported_at[~np.isnan(reported_at)])
    # The first gap starts at the first quote, and gap i ends at report i.
    gaps = np.maximum(np.diff(report_times, prepend=created_at.min()), 0)
    sorted_gaps = np.sort(gaps[1:] if gaps[1:].any() else gaps)
    period = float(sorted_gaps[np.searchsorted(np.cumsum(sorted_gaps), sorted_gaps.sum() / 2)])
    is_pause = (gaps > _PAUSE_FACTOR * np.median(gaps)) & (gaps >= period / 2)
    is_batched = period > 0 and gaps[is_pause].sum() >= _BATCHED_PAUSE_FRACTION * gaps.sum()
    # In a continuous feed, a late first report means a long minimum delay.
    is_pause[0] &= is_batched
    next_report = np.minimum(np.searchsorted(report_times, created_at), len(report_times) - 1)
    started_at = np.where(is_pause[next_report], np.maximum(report_times[next_report], created_at), created_at)
    age, delay = report_times[-1] - started_at, np.maximum(reported_at - started_at, 0)
    if not is_batched:
        return FeedTimes(age, delay, 0.0)
    return FeedTimes(np.where(age < 0, age, np.round(age / period) * period), np.round(delay / period) * period, period)
