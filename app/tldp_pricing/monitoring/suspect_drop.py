"""The investigation of a sales drop that may be lost feedback.

Losing a fraction of the sales at every price leaves the optimal price unchanged, and lower valuations do not. The
policy therefore keeps its earlier prices, and a few quotes probe a lower price until one explanation is established.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, with_config

from tldp_pricing.monitoring.sales_calendar import DAY_SECONDS
from tldp_pricing.monitoring.sales_drop import ALL_QUOTES, HOLDOUT_ARM, TREATMENT_ARM, ClosedQuote, SegmentMonitor

Resolution = Literal["recovered", "lower_valuations", "lower_volume"]


@dataclass(frozen=True)
class SuspectDropSettings:
    """Thresholds are log likelihood ratios, in nats.

    Attributes:
        probe_fraction: The fraction of the policy's quotes in the segment that are probes.
        probe_margin_factor: A probe's margin over cost, as a multiple of the policy's.
        probe_profit_ratio: The probe CUSUM tests whether probes earn this multiple of other quotes, against the same.
        probe_threshold: The probe CUSUM value that establishes lower valuations.
        rate_ratio_bounds: The bounds on the dropped rate that the recovery CUSUM assumes, relative to the reference.
        recovery_threshold: The recovery CUSUM value that ends the drop.
        min_acceptance_seconds: A drop that is still unexplained after this time is accepted as a lower volume.
        min_acceptance_sales: That needs this many sales, so a feed that stays broken is never accepted.
        max_arm_log_ratio: It also needs both arms to have dropped by factors that agree within this log ratio.
    """

    probe_fraction: float = 0.15
    probe_margin_factor: float = 0.6
    probe_profit_ratio: float = 1.6
    probe_threshold: float = 3.5
    rate_ratio_bounds: tuple[float, float] = (0.3, 0.6)
    recovery_threshold: float = 8.0
    min_acceptance_seconds: float = 7 * DAY_SECONDS
    min_acceptance_sales: float = 100.0
    max_arm_log_ratio: float = 0.25


SETTINGS = SuspectDropSettings()
_GOLDEN_RATIO_FRACTION = (math.sqrt(5) - 1) / 2
"""Its multiples modulo 1 spread the probes evenly over any arithmetic sequence of ordinals."""


def _compute_probe_fraction(profit_ratio: float) -> float:
    """Return the probability that a sale is a probe, if a probe earns `profit_ratio` times as much as another quote."""
    probe_sales = SETTINGS.probe_fraction * profit_ratio / SETTINGS.probe_margin_factor
    return probe_sales / (probe_sales + 1 - SETTINGS.probe_fraction)


_EQUAL_FRACTION, _HIGHER_FRACTION = _compute_probe_fraction(1), _compute_probe_fraction(SETTINGS.probe_profit_ratio)
_PROBE_SALE_LOG_RATIO = math.log(_HIGHER_FRACTION / _EQUAL_FRACTION)
_OTHER_SALE_LOG_RATIO = math.log((1 - _HIGHER_FRACTION) / (1 - _EQUAL_FRACTION))


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class SuspectDrop:
    """An unexplained drop in `segment`. Field names are stored JSON keys.

    Attributes:
        detected_at: The Unix time of the alarm.
        probe_ordinal: The first quote that may be a probe.
        rate_ratio: The dropped sale rate divided by the reference rate.
        expected_sales: The sales that the reference rate predicts since the onset, by segment: `segment` and the arms.
        observed_sales: The reported sales, by the same keys.
    """

    segment: str
    detected_at: float
    probe_ordinal: int
    rate_ratio: float
    expected_sales: dict[str, float] = field(default_factory=dict)
    observed_sales: dict[str, float] = field(default_factory=dict)
    recovery_cusum: float = 0.0
    probe_cusum: float = 0.0

    @staticmethod
    def from_monitor(segment: str, monitor: SegmentMonitor, now: float, probe_ordinal: int) -> "SuspectDrop":
        """Return the drop that `monitor` signalled at the Unix time `now`."""
        expected, observed = monitor.expected_sales, monitor.pending.sales
        rate_ratio = min(max(observed / expected, SETTINGS.rate_ratio_bounds[0]), SETTINGS.rate_ratio_bounds[1])
        return SuspectDrop(segment, now, probe_ordinal, rate_ratio, {segment: expected}, {segment: observed})

    @property
    def missing_sales(self) -> float:
        return self.expected_sales[self.segment] - self.observed_sales[self.segment]

    @property
    def probed_segment(self) -> str:
        """The holdout never gets a probe, so a drop there is probed among all other quotes."""
        return ALL_QUOTES if self.segment == HOLDOUT_ARM else self.segment

    def is_probe(self, ordinal: int) -> bool:
        """Return True if the quote with `ordinal` is a probe, given that the policy prices it in `probed_segment`."""
        return ordinal >= self.probe_ordinal and ordinal * _GOLDEN_RATIO_FRACTION % 1 < SETTINGS.probe_fraction

    def add_quote(self, quote: ClosedQuote, monitors: dict[str, SegmentMonitor], now: float) -> Resolution | None:
        """Update the tests with `quote`, and return the explanation of the drop once there is one."""
        sales = quote.weight * quote.is_sale
        if quote.is_policy_price and quote.ordinal >= self.probe_ordinal and self.probed_segment in quote.segments:
            is_probe = self.is_probe(quote.ordinal)
            increment = sales * (_PROBE_SALE_LOG_RATIO if is_probe else _OTHER_SALE_LOG_RATIO)
            self.probe_cusum = max(self.probe_cusum + increment, 0.0)
            if is_probe:
                return "lower_valuations" if self.probe_cusum > SETTINGS.probe_threshold else None
        for segment in {self.segment, HOLDOUT_ARM, TREATMENT_ARM}.intersection(quote.segments, monitors):
            monitor = monitors[segment]
            expected = quote.weight * quote.exposure * monitor.reference_rate * monitor.compute_calendar_ratio(quote)
            self.expected_sales[segment] = self.expected_sales.get(segment, 0.0) + expected
            self.observed_sales[segment] = self.observed_sales.get(segment, 0.0) + sales
            if segment == self.segment:
                increment = -sales * math.log(self.rate_ratio) - (1 - self.rate_ratio) * expected
                self.recovery_cusum = max(self.recovery_cusum + increment, 0.0)
        if self.recovery_cusum > SETTINGS.recovery_threshold:
            return "recovered"
        return "lower_volume" if self._is_new_level(now) else None

    def _is_new_level(self, now: float) -> bool:
        if now - self.detected_at < SETTINGS.min_acceptance_seconds:
            return False
        if self.observed_sales[self.segment] < SETTINGS.min_acceptance_sales:
            return False
        # A drop in one arm only would bias the lift, so only the operator can accept it.
        log_ratios = [
            math.log((self.observed_sales[arm] + 1) / (self.expected_sales[arm] + 1))
            for arm in (HOLDOUT_ARM, TREATMENT_ARM)
            if arm in self.expected_sales
        ]
        return len(log_ratios) < 2 or abs(log_ratios[0] - log_ratios[1]) < SETTINGS.max_arm_log_ratio


def compute_probe_price(price: float, cost: float) -> float:
    """Return the price of a probe in place of the policy's `price`, before rounding to the price grid."""
    return cost + SETTINGS.probe_margin_factor * (price - cost)
