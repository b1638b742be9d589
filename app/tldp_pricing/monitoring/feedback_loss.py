"""Detection of a fall in the fraction of quotes that receive feedback, where a quote without feedback is void.

Such a market trains only on the reported outcomes, so lost reports of no-sales would raise its prices.
"""

import math
from dataclasses import dataclass

from pydantic import ConfigDict, with_config

MIN_REFERENCE_QUOTES = 50
AVERAGE_LENGTH = 2_000
"""The number of quotes over which the reference fraction is averaged."""
MAX_REFERENCE_FRACTION = 0.9
"""A higher reference would make a few missing reports significant."""
FRACTION_RATIO = 0.6
"""The Bernoulli CUSUM tests for this multiple of the reference fraction."""
THRESHOLD = 30.0
"""In nats. The alarm starts at this CUSUM value, and ends when the CUSUM returns to 0."""
MAX_SALES_ONLY_FRACTION = 0.7
"""Below this reference fraction, feedback that consists of nothing but purchases is incomplete."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class FeedbackLossMonitor:
    """Field names are stored JSON keys.

    Attributes:
        fraction: The moving fraction of quotes with feedback, which is frozen while `is_active`.
        onset_ordinal: The first quote since `cusum` was 0.
        has_no_sale: Some feedback has reported a no-sale, or the operator has accepted that none does.
    """

    quote_count: int = 0
    fraction: float = 0.0
    cusum: float = 0.0
    onset_ordinal: int = 0
    has_no_sale: bool = False
    is_active: bool = False

    def add_quote(self, ordinal: int, *, has_feedback: bool, is_purchase: bool) -> None:
        """Update `is_active` with a closed quote. `is_purchase` is true for a sale in a purchase market."""
        self.has_no_sale = self.has_no_sale or (has_feedback and not is_purchase)
        if not self.cusum and not self.is_active:
            self.onset_ordinal = ordinal
        if self.quote_count >= MIN_REFERENCE_QUOTES and self.fraction:
            reference = min(self.fraction, MAX_REFERENCE_FRACTION)
            ratio = FRACTION_RATIO if has_feedback else (1 - FRACTION_RATIO * reference) / (1 - reference)
            self.cusum = min(max(self.cusum + math.log(ratio), 0.0), THRESHOLD)
        self.is_active = self.cusum >= THRESHOLD or (self.is_active and (self.cusum > 0 or not self.has_no_sale))
        if self.is_active:
            return
        self.quote_count += 1
        self.fraction += (has_feedback - self.fraction) / min(self.quote_count, AVERAGE_LENGTH)
        has_many_reports = self.fraction * self.quote_count >= MIN_REFERENCE_QUOTES
        if has_many_reports and not self.has_no_sale and self.fraction < MAX_SALES_ONLY_FRACTION:
            # The feed was incomplete from the start, so it has recovered once nearly every quote is reported.
            self.onset_ordinal = max(ordinal + 1 - self.quote_count, 0)
            self.fraction, self.cusum, self.is_active = MAX_REFERENCE_FRACTION, THRESHOLD, True
