"""The stored state of a market's detectors."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from tldp_pricing.monitoring.covariate_drift import CovariateScale
from tldp_pricing.monitoring.feedback_loss import FeedbackLossMonitor
from tldp_pricing.monitoring.price_bound import PriceBoundMonitor
from tldp_pricing.monitoring.revenue_drift import RevenueScale
from tldp_pricing.monitoring.revenue_mismatch import RevenueMismatch
from tldp_pricing.monitoring.sales_calendar import SalesCalendar
from tldp_pricing.monitoring.sales_drop import DayTotals, SegmentMonitor
from tldp_pricing.monitoring.suspect_drop import SuspectDrop


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class DetectorStates:
    """Field names are stored JSON keys.

    Attributes:
        calendar: Each refit estimates it again.
        sampled_ordinal: The quotes below this ordinal have been sampled for `covariate_scales` and `price_bound`.
        sampled_at: The Unix time of that sample.
    """

    segments: dict[str, SegmentMonitor] = field(default_factory=dict)
    calendar: SalesCalendar = field(default_factory=SalesCalendar)
    day_totals: DayTotals = field(default_factory=DayTotals)
    suspect_drop: SuspectDrop | None = None
    feedback_loss: FeedbackLossMonitor = field(default_factory=FeedbackLossMonitor)
    revenue_scale: RevenueScale = field(default_factory=RevenueScale)
    revenue_mismatch: RevenueMismatch = field(default_factory=RevenueMismatch)
    covariate_scales: dict[str, CovariateScale] = field(default_factory=dict)
    price_bound: PriceBoundMonitor = field(default_factory=PriceBoundMonitor)
    sampled_ordinal: int = 0
    sampled_at: float = 0.0

    def clear_references(self) -> None:
        """Estimate the normal sale rates and revenue again, except where an active alarm depends on them."""
        if not self.suspect_drop:
            self.segments.clear()
        if not self.revenue_scale.is_drifting:
            self.revenue_scale = RevenueScale()
