"""Detection of feedback outages, which would otherwise be recorded as a run of no-sale outcomes.

An outage, like any alarm that makes data suspect, creates an `ExcludedRange` of quote ordinals. Its quotes are excluded
from training and from the lift regardless of their outcomes, so the exclusion adds no selection bias. A range is later
readmitted entirely or not at all.
"""

import math
from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from tldp_pricing.schemas import AlarmKind

OUTAGE_EXPECTED_SALES = 20
"""The expected sale count without feedback that signals an outage. At half the sale rate, its probability is e^-10."""
MIN_OUTAGE_QUOTES = 50
"""The minimum number of expired quotes that signals an outage."""
MAX_UNCONNECTED_QUOTES = 300
"""The same number's upper bound in a market that has no sources and has never received feedback."""
DEFAULT_SALE_RATE = 0.02
"""The prior sale rate of a market without sources."""
PRIOR_QUOTE_COUNT = 50
"""The pseudo-count of the prior sale rate."""
MIN_BACKFILL_FRACTION = 0.75
"""An excluded range is readmitted when this fraction of its missing sales has been reported."""
FALSE_ALARM_EXPECTED_SALES = 5
"""Feedback indicates a false alarm only if it arrives within this many expected sales after the alarm."""
LATE_AVERAGE_LENGTH = 50
"""The reciprocal of the smoothing factor of `FeedbackMonitor.late_fraction`."""
MAX_LATE_BURST = 20
"""At most this many late items count between two quotes, so resending the feedback of an outage raises no alarm."""
LATE_ALARM_FRACTION = 0.5
"""The `late_feedback` alarm is active while `FeedbackMonitor.late_fraction` exceeds this value."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class ExcludedRange:
    """A half-open range of quote ordinals that is excluded from training. Field names are stored JSON keys.

    Attributes:
        start_ordinal: The first excluded ordinal.
        end_ordinal: The exclusive end, or None while the outage continues.
        alarm_ordinal: The ordinal of the first quote at a safeguard price.
        sale_rate: The estimated sales per quote before the outage.
        sale_count: The number of sales among the range's quotes below the watermark.
        cause: The kind of the alarm that created the range.
        subject: The subject of that alarm.
        detected_at: The Unix time of that alarm; None in a range that release 0.1.0 stored.
        backfill_sale_count: For a sales drop, the `sale_count` at which late feedback has filled the range.
        is_readmitted: The range is being removed in steps, each of which advances `start_ordinal`.
    """

    start_ordinal: int
    end_ordinal: int | None
    alarm_ordinal: int
    sale_rate: float
    sale_count: int = 0
    cause: AlarmKind = "silence"
    subject: str = ""
    detected_at: float | None = None
    backfill_sale_count: float | None = None
    is_readmitted: bool = False

    def contains_ordinal(self, ordinal: int) -> bool:
        """Return True if the quote with `ordinal` is in the range."""
        return self.start_ordinal <= ordinal and (self.end_ordinal is None or ordinal < self.end_ordinal)

    def is_backfilled(self, watermark: int) -> bool:
        """Return True if the range ends at or below `watermark` and has enough reported sales to be readmitted."""
        if self.end_ordinal is None or self.end_ordinal > watermark:
            return False
        if self.cause != "silence":
            return self.backfill_sale_count is not None and self.sale_count >= self.backfill_sale_count
        return self.sale_count >= MIN_BACKFILL_FRACTION * self.sale_rate * (self.end_ordinal - self.start_ordinal)


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class FeedbackMonitor:
    """The state of outage and late-feedback detection for one market. Field names are stored JSON keys.

    Attributes:
        feedback_end_ordinal: One more than the highest ordinal that has received feedback.
        expired_since_feedback: The number of quotes without feedback from that ordinal onwards that the watermark
            has passed since the latest feedback.
        calendar_discount: The sum over those quotes of the amount by which the calendar's factor is below 1.
        late_fraction: The exponential moving average of the fraction of feedback that arrives after expiry.
        source_sale_rate: The prior sale rate, estimated from the market's sources.
        source_margin: The price minus the cost of a typical sale in the sources.
        safeguard_margin: The price minus the cost of a typical sale when the latest outage was detected.
        excluded_ranges: In order of creation. They may overlap, and each cause and subject has at most one open range.
        mostly_late_since: The Unix time at which `is_mostly_late` last became true.
        has_timely_feedback: Some feedback has arrived before its quote expired.
        late_burst_ordinal: The market's quote count at the latest late feedback.
        late_burst_count: The late items that were counted and not yet matched by new quotes.
        feedback_quote_count: The market's quote count at the latest feedback.
    """

    feedback_end_ordinal: int = 0
    expired_since_feedback: int = 0
    calendar_discount: float = 0.0
    late_fraction: float = 0.0
    source_sale_rate: float = DEFAULT_SALE_RATE
    source_margin: float | None = None
    safeguard_margin: float | None = None
    excluded_ranges: list[ExcludedRange] = field(default_factory=list)
    mostly_late_since: float | None = None
    has_timely_feedback: bool = False
    late_burst_ordinal: int = 0
    late_burst_count: int = 0
    feedback_quote_count: int = 0

    @property
    def is_in_outage(self) -> bool:
        return bool(self.excluded_ranges) and self.find_open_range("silence") is not None

    @property
    def is_readmitting(self) -> bool:
        return any(each.is_readmitted for each in self.excluded_ranges)

    @property
    def is_mostly_late(self) -> bool:
        return self.late_fraction > LATE_ALARM_FRACTION

    def find_excluded_range(self, ordinal: int) -> ExcludedRange | None:
        """Return the excluded range that contains `ordinal`, or None."""
        return next((excluded for excluded in self.excluded_ranges if excluded.contains_ordinal(ordinal)), None)

    def find_open_range(self, cause: AlarmKind, subject: str = "") -> ExcludedRange | None:
        """Return the open-ended range with this `cause` and `subject`, or None."""
        ranges = (each for each in self.excluded_ranges if (each.cause, each.subject) == (cause, subject))
        return next((each for each in ranges if each.end_ordinal is None), None)

    def list_outage_ranges(self) -> list[ExcludedRange]:
        """Return the ranges that feedback outages created, oldest first."""
        return [each for each in self.excluded_ranges if each.cause == "silence" and not each.is_readmitted]

    def estimate_sale_rate(self, sale_count: int, observation_count: int) -> float:
        """Return the posterior mean of sales per quote, ignoring the quotes that expired since the latest feedback."""
        quote_count = max(observation_count - self.expired_since_feedback, sale_count)
        return (sale_count + PRIOR_QUOTE_COUNT * self.source_sale_rate) / (quote_count + PRIOR_QUOTE_COUNT)

    def record_feedback(self, ordinal: int, quote_count: int, *, is_late: bool) -> None:
        """Update the counters with the first feedback on quote `ordinal`, in a market with `quote_count` quotes."""
        self.feedback_end_ordinal = max(self.feedback_end_ordinal, ordinal + 1)
        self.expired_since_feedback, self.feedback_quote_count = 0, quote_count
        if is_late and self.has_timely_feedback:
            self.late_burst_count = max(self.late_burst_count - (quote_count - self.late_burst_ordinal), 0)
            self.late_burst_ordinal = quote_count
            if self.late_burst_count >= MAX_LATE_BURST:
                return
            self.late_burst_count += 1
        self.has_timely_feedback = self.has_timely_feedback or not is_late
        self.late_fraction += (is_late - self.late_fraction) / LATE_AVERAGE_LENGTH

    def is_false_alarm(self, ordinal: int) -> bool:
        """Return True if on-time feedback on `ordinal` shows that high prices, not lost feedback, caused the alarm.

        This requires two consecutive alarms, and a sale soon after the switch to the safeguard price. One alarm is
        insufficient, because an operator may have restored feedback delivery in response to it.
        """
        if len(outage_ranges := self.list_outage_ranges()) < 2:
            return False
        previous, current = outage_ranges[-2:]
        expected_sales = (ordinal - current.alarm_ordinal) * current.sale_rate
        if not 0 <= expected_sales <= FALSE_ALARM_EXPECTED_SALES:
            return False
        return current.start_ordinal - (previous.end_ordinal or 0) <= compute_outage_threshold(current.sale_rate)


def compute_outage_threshold(sale_rate: float) -> int:
    """Return the number of expired quotes without feedback that signals an outage at `sale_rate` sales per quote."""
    return max(MIN_OUTAGE_QUOTES, math.ceil(OUTAGE_EXPECTED_SALES / sale_rate))
