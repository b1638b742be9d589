"""Detection of a fall in sales per quote at unchanged prices, overall or in one segment.

Each segment has a CUSUM against its own earlier sale rate. Sales are Poisson, given a gamma-distributed shock that all
quotes of a day share. The detector uses no demand model, because a model adapts to missing sales before they are
significant.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ConfigDict, with_config

from tldp_pricing.monitoring.sales_calendar import DAY_SECONDS

ALL_QUOTES, HOLDOUT_ARM, TREATMENT_ARM = "all quotes", "the holdout arm", "the treatment arm"
"""The segments that are not a level of a covariate."""


@dataclass(frozen=True)
class SalesDropSettings:
    """Thresholds are log likelihood ratios, in nats.

    Attributes:
        rate_ratio: The CUSUM tests for this multiple of the reference rate. It drifts upwards below about 0.65.
        threshold: The CUSUM value that signals a drop.
        total_loss_ratio: A second CUSUM tests for this multiple, which no shock explains, so it signals sooner.
        total_loss_threshold: The value of that CUSUM that signals a drop.
        warning_threshold: Above this CUSUM value, the verdict of the lift allows for the missing sales, and the
            calendar is estimated without the pending quotes.
        min_reference_sales: A segment is tested once its reference has this many sales.
        max_segments: Segments other than the arms are monitored in order of first occurrence, up to this many.
        max_elasticity: A price increase is assumed to explain a fall in sales up to this elasticity.
        price_average_length: The number of quotes over which the current price is averaged.
        half_life_seconds: The half-life of the reference, once it has `min_decaying_sales`.
        min_decaying_sales: The reference does not decay with time below this many sales.
        min_unreported_fraction: A drop is suspect if additional quotes without feedback amount to this fraction of
            the missing sales.
        max_residual_ratio: A drop to at most this multiple of the expected sales is suspect even with full feedback.
        min_complete_fraction: A segment has complete feedback if this fraction of its reference has feedback.
        max_incomplete_fraction: No shock is allowed for while that fraction has fallen below this value.
    """

    rate_ratio: float = 0.4
    threshold: float = 18.0
    total_loss_ratio: float = 0.05
    total_loss_threshold: float = 25.0
    warning_threshold: float = 1.5
    min_reference_sales: float = 8.0
    max_segments: int = 28
    max_elasticity: float = 8.0
    price_average_length: int = 30
    half_life_seconds: float = 14 * DAY_SECONDS
    min_decaying_sales: float = 200.0
    min_unreported_fraction: float = 0.25
    max_residual_ratio: float = 0.1
    min_complete_fraction: float = 0.9
    max_incomplete_fraction: float = 0.7


SETTINGS = SalesDropSettings()


class ClosedQuote(NamedTuple):
    """What the detector reads from a quote. `segments` starts with `ALL_QUOTES`; `created_at` is a Unix time.

    In a market with items, `exposure` is the item's earlier sale rate and `log_price` is relative to its earlier
    prices. The detector then counts quotes in units of expected sales.

    `day` is the local day of `created_at`. `calendar_factor` and `shock_variance` are from the `SalesCalendar`.
    """

    ordinal: int
    created_at: float
    segments: list[str]
    weight: float
    log_price: float
    is_sale: bool
    has_feedback: bool
    is_policy_price: bool
    exposure: float = 1.0
    day: int = 0
    calendar_factor: float = 1.0
    shock_variance: float = 0.0


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class SalesSums:
    """Weighted sums over quotes. Field names are stored JSON keys. `calendar_excess` sums the factors minus 1."""

    quotes: float = 0.0
    sales: float = 0.0
    unreported: float = 0.0
    log_price: float = 0.0
    calendar_excess: float = 0.0


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class DayTotals:
    """The sales of all segments on the local `day`, which estimate its shock. Field names are stored JSON keys."""

    day: int = 0
    sales: float = 0.0
    expected_sales: float = 0.0

    def estimate_shock(self, variance: float, missing_sales: float = 0.0) -> float:
        """Return the shock's posterior mean, for a prior `variance`, if a drop explains `missing_sales`."""
        return (1 + variance * self.sales) / (1 + variance * (self.expected_sales - missing_sales))


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class SegmentMonitor:
    """The CUSUM of one segment. Field names are stored JSON keys.

    Attributes:
        reference: The discounted sums up to the last time that `cusum` was 0, so a drop cannot dilute them.
        pending: The sums since then.
        expected_sales: The sales that the reference predicts for `pending`.
        pending_day_sales: The part of `DayTotals.expected_sales` that is due to `pending`.
        onset_ordinal: The first quote in `pending`.
        total_quotes: The undiscounted weight of the quotes in `reference`.
        merged_at: The Unix time of the last quote in `reference`.
        recent_log_price: The moving average of the log price.
    """

    reference: SalesSums = field(default_factory=SalesSums)
    pending: SalesSums = field(default_factory=SalesSums)
    cusum: float = 0.0
    total_loss_cusum: float = 0.0
    expected_sales: float = 0.0
    pending_day_sales: float = 0.0
    onset_ordinal: int = 0
    total_quotes: float = 0.0
    merged_at: float = 0.0
    recent_log_price: float = 0.0

    @property
    def reference_rate(self) -> float:
        return self.reference.sales / self.reference.quotes if self.reference.quotes else 0.0

    @property
    def is_suspect(self) -> bool:
        """True if lost feedback may explain the pending drop. Otherwise the no-sales were reported, and it is real."""
        reference, pending = self.reference, self.pending
        extra_unreported = pending.unreported - pending.quotes * reference.unreported / reference.quotes
        return (
            extra_unreported > SETTINGS.min_unreported_fraction * (self.expected_sales - pending.sales)
            or pending.sales <= SETTINGS.max_residual_ratio * self.expected_sales
        )

    @property
    def possibly_lost_sales(self) -> float:
        """The sales that `pending` lacks, if the CUSUM is elevated and lost feedback may be the cause."""
        if self.cusum < SETTINGS.warning_threshold or not self.is_suspect:
            return 0.0
        return max(self.pending.quotes * self.reference_rate - self.pending.sales, 0.0)

    @property
    def has_signal(self) -> bool:
        return self.cusum > SETTINGS.threshold or self.total_loss_cusum > SETTINGS.total_loss_threshold

    def compute_calendar_ratio(self, quote: ClosedQuote) -> float:
        """Return the calendar's factor for `quote` relative to that of the reference.

        It is at most 1, so an error in the calendar cannot raise an alarm.
        """
        reference = self.reference
        mean_factor = 1 + reference.calendar_excess / reference.quotes if reference.quotes else 1.0
        return quote.calendar_factor / mean_factor if quote.calendar_factor < mean_factor else 1.0

    def add_quote(self, quote: ClosedQuote, day_totals: DayTotals) -> float:
        """Update the CUSUMs with `quote`, which `day_totals` does not yet include. Return its expected sales."""
        reference, pending, weight = self.reference, self.pending, quote.weight
        if not pending.quotes:
            self.onset_ordinal = quote.ordinal
        exposure = weight * quote.exposure
        pending.quotes += exposure
        pending.sales += weight * quote.is_sale
        pending.unreported += exposure * (not quote.has_feedback)
        pending.log_price += exposure * quote.log_price
        pending.calendar_excess += exposure * (quote.calendar_factor - 1)
        average_length = min((self.total_quotes + pending.quotes) / quote.exposure, SETTINGS.price_average_length)
        self.recent_log_price += weight / average_length * (quote.log_price - self.recent_log_price)
        expected = 0.0
        if reference.sales >= SETTINGS.min_reference_sales:
            price_increase = max(self.recent_log_price - reference.log_price / reference.quotes, 0.0)
            # One standard error is subtracted, so that a reference that is high by chance raises no alarm.
            rate = (
                (reference.sales - math.sqrt(reference.sales)) / reference.quotes * self.compute_calendar_ratio(quote)
            )
            expected = exposure * rate * math.exp(-SETTINGS.max_elasticity * price_increase)
            self.expected_sales += expected
            self._update_cusums(quote, expected, day_totals)
        if self.cusum <= 0:
            self._merge_pending(quote.created_at)
        return expected

    def discard_pending(self) -> None:
        """Restart the CUSUMs, and leave the reference unchanged."""
        self.pending = SalesSums()
        self.cusum = self.total_loss_cusum = self.expected_sales = self.pending_day_sales = 0.0

    def _update_cusums(self, quote: ClosedQuote, expected: float, day_totals: DayTotals) -> None:
        """Add the log likelihood ratios of `quote`, given the day's earlier quotes.

        Both hypotheses explain a low day by its shock. A drop in all segments therefore gains a bounded amount of
        evidence per day, whereas a drop in one segment or from one hour onwards differs from the day's other quotes.
        """
        variance = 0.0 if self._has_lost_complete_feedback() else quote.shock_variance
        shock, sales = day_totals.estimate_shock(variance), quote.weight * quote.is_sale

        def compute_log_ratio(rate_ratio: float) -> float:
            ratio = rate_ratio * day_totals.estimate_shock(variance, (1 - rate_ratio) * self.pending_day_sales) / shock
            return (1 - ratio) * min(shock, 1.0) * expected + sales * math.log(ratio)

        self.cusum += compute_log_ratio(SETTINGS.rate_ratio)
        self.total_loss_cusum = max(self.total_loss_cusum + compute_log_ratio(SETTINGS.total_loss_ratio), 0.0)

    def _has_lost_complete_feedback(self) -> bool:
        """Return True if no-sale outcomes are missing too, which low demand does not explain."""
        return (
            self.reference.unreported < (1 - SETTINGS.min_complete_fraction) * self.reference.quotes
            and self.pending.unreported > (1 - SETTINGS.max_incomplete_fraction) * self.pending.quotes
        )

    def _merge_pending(self, now: float) -> None:
        reference, pending = self.reference, self.pending
        # Weights that grow with the square of the quote's number forget the random prices of a cold start.
        decay = (self.total_quotes / (self.total_quotes + pending.quotes)) ** 2
        if reference.sales > SETTINGS.min_decaying_sales:
            time_decay = 0.5 ** (max(now - self.merged_at, 0.0) / SETTINGS.half_life_seconds)
            decay = min(decay, max(time_decay, SETTINGS.min_decaying_sales / reference.sales))
        reference.quotes = decay * reference.quotes + pending.quotes
        reference.sales = decay * reference.sales + pending.sales
        reference.unreported = decay * reference.unreported + pending.unreported
        reference.log_price = decay * reference.log_price + pending.log_price
        reference.calendar_excess = decay * reference.calendar_excess + pending.calendar_excess
        self.total_quotes, self.merged_at = self.total_quotes + pending.quotes, now
        self.discard_pending()


def find_dropped_segment(monitors: dict[str, SegmentMonitor], day_totals: DayTotals, quote: ClosedQuote) -> str | None:
    """Add `quote` to `day_totals` and to its segments' `monitors`. Return the first segment that signals a drop."""
    if quote.day != day_totals.day:
        day_totals.day, day_totals.sales, day_totals.expected_sales = quote.day, 0.0, 0.0
        for each in monitors.values():
            each.pending_day_sales = 0.0
    expected_sales: dict[str, float] = {}
    for segment in quote.segments:
        if (monitor := monitors.get(segment)) is None:
            if len(monitors) >= SETTINGS.max_segments and segment not in (HOLDOUT_ARM, TREATMENT_ARM):
                continue
            monitor = monitors[segment] = SegmentMonitor()
        expected_sales[segment] = monitor.add_quote(quote, day_totals)
        if monitor.has_signal:
            return segment
    if expected := expected_sales.get(ALL_QUOTES):
        day_totals.sales += quote.weight * quote.is_sale
        day_totals.expected_sales += expected
        for segment in expected_sales:
            if monitors[segment].cusum:
                monitors[segment].pending_day_sales += expected
    return None


def find_earliest_onset(monitors: Iterable[SegmentMonitor]) -> int | None:
    """Return the first ordinal of any drop that `monitors` may be about to signal, or None."""
    return min((each.onset_ordinal for each in monitors if each.cusum >= SETTINGS.warning_threshold), default=None)


def restart_monitors(monitors: Iterable[SegmentMonitor]) -> None:
    """Discard the quotes that `monitors` have not yet merged into their references."""
    for monitor in monitors:
        monitor.discard_pending()
