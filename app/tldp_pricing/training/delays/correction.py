"""Conversion of quotes with incomplete feedback to observations with exposures and weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray
from tldp_core.observations import Observations, OutcomeType
from tldp_pricing.training.delays.deficits import find_deficit_rows
from tldp_pricing.training.delays.distribution import DelayEstimate, estimate_delays
from tldp_pricing.training.delays.feed_time import compute_feed_times

MIN_REPORT_COUNT = 10
"""A delay distribution is estimated only from at least this many reports."""
_MIN_EXPOSURE = 0.1
"""Relative to the oldest quote. The estimate of a lower exposure has a large relative error."""
_MIN_REVENUE_EXPOSURE = 0.5
"""Revenue is divided by its exposure, and the demand model would clip larger multiples as outliers."""
_LEVEL_DEVIATION = 0.3
"""The prior standard deviation of the log ratio of the true level of demand to the predicted one."""
_MAX_LOG_PRICE = 0.7
"""The effect of the price on the delay is not extrapolated beyond this distance from the median log price."""
_OLDEST_FRACTION = 0.1
_MIN_COMPLETE_FRACTION = 0.8
_MIN_NOISE_FRACTION = 0.05


@dataclass(frozen=True)
class RecentQuotes:
    """Shown quotes in order of creation: some of the latest closed ones, and then those above the watermark.

    Attributes:
        observations: The outcome of a quote without feedback is 0.
        created_at: In Unix seconds.
        reported_at: In Unix seconds; NaN if the quote has no feedback.
        is_closed: The quote is below the watermark. It informs the estimates, and is not part of the result.
        predicted_outcome: The current model's expected outcome at the quote's price.
    """

    observations: Observations
    created_at: FloatArray
    reported_at: FloatArray
    is_closed: BoolArray
    predicted_outcome: FloatArray

    @cached_property
    def is_reported(self) -> BoolArray:
        return ~np.isnan(self.reported_at)

    @cached_property
    def is_sale(self) -> BoolArray:
        return np.asarray(self.observations.outcome != 0)

    @cached_property
    def weight(self) -> FloatArray:
        weight = self.observations.weight
        return np.ones(len(self.created_at)) if weight is None else weight

    @cached_property
    def log_price(self) -> FloatArray:
        """The log of the price, relative to any list price, minus its median."""
        price, list_price = self.observations.price, self.observations.list_price
        relative_price = price if list_price is None else np.where(list_price > 0, price / list_price, price)
        log_price = np.log(np.maximum(relative_price, np.finfo(np.float64).tiny))
        return np.asarray(np.clip(log_price - np.median(log_price), -_MAX_LOG_PRICE, _MAX_LOG_PRICE))


def correct_for_late_sales(
    quotes: RecentQuotes, outcome_type: OutcomeType, window_seconds: float, *, has_prior_level: bool
) -> Observations | None:
    """Return the usable open quotes of a market in which no feedback means no sale; None if there are none.

    A reported no-sale gets the same exposure as a quote without feedback: full exposure would overweight no-sales.
    With `has_prior_level`, the level of `quotes.predicted_outcome` helps to estimate the delay's unobserved tail.
    """
    if (estimate := _estimate_report_delays(quotes, quotes.is_sale, window_seconds)) is None:
        return None
    min_exposure = _MIN_REVENUE_EXPOSURE if outcome_type == "revenue" else _MIN_EXPOSURE
    amounts, predicted = np.abs(quotes.observations.outcome), np.abs(quotes.predicted_outcome)
    # Dividing by the size-weighted mean sale gives amounts the variance of a Poisson count.
    sale_size = float(amounts @ amounts / amounts.sum())
    is_usable = _find_usable_rows(quotes, estimate, amounts / sale_size, predicted, min_exposure)
    if not (is_selected := is_usable & ~quotes.is_closed).any():
        return None
    weight = quotes.weight * is_usable
    total, predicted_total = float(weight @ amounts), float(weight @ (predicted * estimate.compute_exposure()))
    if has_prior_level and total > 0 and predicted_total > 0:
        estimate = _update_coverage(estimate, total / predicted_total, total / sale_size)
    exposure = _compute_exposure(quotes, estimate, quotes.is_sale, is_usable)
    observations = replace(quotes.observations, exposure=exposure)
    if outcome_type != "purchase":
        # A quote's whole amount arrives at once, which adds more variance than a thinned count would have.
        mean_amount = total / float(weight @ exposure)
        noise = max(sale_size - mean_amount, _MIN_NOISE_FRACTION * sale_size)
        observations = replace(observations, weight=weight * noise / (noise + mean_amount * (1 - exposure)))
    observations = observations.select_rows(is_selected)
    if outcome_type != "revenue":
        return observations
    exposure = exposure[is_selected]
    weight = exposure if observations.weight is None else observations.weight * exposure
    return replace(observations, outcome=observations.outcome / exposure, weight=weight, exposure=None)


def correct_for_late_reports(quotes: RecentQuotes, window_seconds: float) -> Observations | None:
    """Return the usable open quotes of a market in which a quote without feedback is void; None if there are none.

    Only reported quotes are used. The kind of outcome that is reported sooner is down-weighted, so that sales and
    no-sales keep their eventual proportions.
    """
    is_no_sale, is_selected = quotes.is_reported & ~quotes.is_sale, quotes.is_reported & ~quotes.is_closed
    sale_estimate = _estimate_report_delays(quotes, quotes.is_sale, window_seconds)
    no_sale_estimate = _estimate_report_delays(quotes, is_no_sale, window_seconds)
    if sale_estimate is None or no_sale_estimate is None:
        # The rarer outcome may be rare or merely slow. Only nearly complete feedback rules out the latter.
        reported_count = np.count_nonzero(is_selected)
        span = np.flatnonzero(is_selected)[-1] + 1 - np.count_nonzero(quotes.is_closed) if reported_count else np.inf
        is_complete = reported_count >= _MIN_COMPLETE_FRACTION * span
        return quotes.observations.select_rows(is_selected) if is_complete else None
    exposures = []
    for estimate, is_kind, predicted in (
        (sale_estimate, quotes.is_sale, np.abs(quotes.predicted_outcome)),
        (no_sale_estimate, is_no_sale, np.ones(len(is_no_sale))),
    ):
        is_usable = _find_usable_rows(quotes, estimate, is_kind.astype(np.float64), predicted, _MIN_EXPOSURE)
        exposures.append(_compute_exposure(quotes, estimate, is_kind, is_usable))
        is_selected &= is_usable
    if not is_selected.any():
        return None
    sale_exposure, no_sale_exposure = (exposure[is_selected] for exposure in exposures)
    own_exposure = np.where(quotes.is_sale[is_selected], sale_exposure, no_sale_exposure)
    weight = quotes.weight[is_selected] * np.minimum(sale_exposure, no_sale_exposure) / own_exposure
    return replace(quotes.observations.select_rows(is_selected), weight=weight)


def _estimate_report_delays(quotes: RecentQuotes, is_kind: BoolArray, window_seconds: float) -> DelayEstimate | None:
    """Estimate the delay of the reports in the mask `is_kind`, or return None if there are too few."""
    reported_at = np.where(is_kind, quotes.reported_at, np.nan)
    is_in_window = reported_at - quotes.created_at <= window_seconds
    if np.count_nonzero(is_in_window) < MIN_REPORT_COUNT:
        return None
    times = compute_feed_times(quotes.created_at, reported_at)
    delay = np.where(is_in_window, np.minimum(times.delay, window_seconds), np.nan)
    return estimate_delays(times._replace(delay=delay), quotes.log_price, window_seconds)


def _find_usable_rows(
    quotes: RecentQuotes, estimate: DelayEstimate, counts: FloatArray, predicted: FloatArray, min_exposure: float
) -> BoolArray:
    """Return a mask of the rows that are old enough, and for which the feed evidently delivers `counts`."""
    exposure = estimate.compute_exposure()
    counts, expected = counts * quotes.weight, exposure * quotes.weight
    # A deficit that the model predicts is caused by prices. One against the model alone is an error of the model.
    is_deficit = find_deficit_rows(counts, expected, quotes.is_closed)
    is_deficit &= find_deficit_rows(counts, expected * predicted, quotes.is_closed)
    is_deficit[np.flatnonzero(counts)[-1] + 1 :] = True
    return (exposure >= min_exposure) & ~is_deficit


def _update_coverage(estimate: DelayEstimate, observed_ratio: float, sale_count: float) -> DelayEstimate:
    """Combine the extrapolated coverage with `observed_ratio`, which is the coverage if the predictions are right."""
    variance = estimate.log_coverage_deviation**2
    gain = variance / (variance + _LEVEL_DEVIATION**2 + 1 / sale_count)
    return estimate._replace(log_coverage=(1 - gain) * estimate.log_coverage + gain * float(np.log(observed_ratio)))


def _compute_exposure(
    quotes: RecentQuotes, estimate: DelayEstimate, is_kind: BoolArray, is_usable: BoolArray
) -> FloatArray:
    """Return each quote's exposure. The unobserved tail is limited by the oldest quotes that have no feedback."""
    if not is_usable.any():
        return estimate.compute_exposure()
    report_rate = np.count_nonzero(is_kind & is_usable) / estimate.compute_exposure()[is_usable].sum()
    oldest_count = max(int(_OLDEST_FRACTION * np.count_nonzero(is_usable)), 1)
    unreported_rate = 1 - quotes.is_reported[is_usable][:oldest_count].mean()
    min_coverage = report_rate / (report_rate + unreported_rate) if report_rate else 0.0
    return estimate.compute_exposure(float(np.clip(np.exp(estimate.log_coverage), min_coverage, 1)))
