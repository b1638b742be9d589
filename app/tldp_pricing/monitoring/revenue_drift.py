"""Detection of reported revenue that changes its unit, from the log amount of each sale."""

import math
from dataclasses import dataclass

from pydantic import ConfigDict, with_config


@dataclass(frozen=True)
class RevenueDriftSettings:
    """A sale is an outlier if its log amount is far from the mean of earlier sales.

    Attributes:
        min_reference_sales: No sale is an outlier before this many.
        average_length: The number of sales over which the mean and the variance are averaged.
        std_count: The distance of an outlier, in standard deviations.
        min_unit_price_factor: The lower bound on that distance, as a factor, if the quantity sold is known.
        min_amount_factor: The same if it is not known, so that a busy period is not mistaken for a new unit.
        max_factor: The upper bound on that distance, so that cents are detected among very variable amounts.
        threshold: The outlier score that signals drift. Each outlier adds 1 to the score.
        score_decay: The amount that any other sale subtracts from the score.
    """

    min_reference_sales: int = 20
    average_length: int = 500
    std_count: float = 3.0
    min_unit_price_factor: float = 6.0
    min_amount_factor: float = 20.0
    max_factor: float = 40.0
    threshold: float = 8.0
    score_decay: float = 0.5


SETTINGS = RevenueDriftSettings()


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class RevenueScale:
    """The distribution of the log amount, and the current run of outliers. Field names are stored JSON keys.

    Attributes:
        score: See `RevenueDriftSettings.threshold`. Drift ends when it returns to 0.
        deviation: The last outlier's log amount minus the mean.
        min_ordinal: The lowest quote ordinal among the outliers since the score was 0.
        max_ordinal: The highest.
    """

    sale_count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    score: float = 0.0
    deviation: float = 0.0
    min_ordinal: int = 0
    max_ordinal: int = 0
    is_drifting: bool = False

    def add_sale(self, ordinal: int, amount: float, *, is_unit_price: bool) -> bool:
        """Add a sale of the quote with `ordinal`, and return True if its positive `amount` is an outlier."""
        deviation = math.log(amount) - self.mean
        min_factor = SETTINGS.min_unit_price_factor if is_unit_price else SETTINGS.min_amount_factor
        limit = max(SETTINGS.std_count * math.sqrt(self.variance), math.log(min_factor))
        limit = min(limit, math.log(SETTINGS.max_factor))
        if self.sale_count >= SETTINGS.min_reference_sales and abs(deviation) > limit:
            self._add_outlier(ordinal, deviation)
            return True
        self.score = max(self.score - SETTINGS.score_decay, 0.0)
        self.is_drifting = self.is_drifting and self.score > 0
        if not self.is_drifting:
            self.sale_count += 1
            step = 1 / min(self.sale_count, SETTINGS.average_length)
            self.mean += step * deviation
            self.variance = (1 - step) * (self.variance + step * deviation**2)
        return False

    def _add_outlier(self, ordinal: int, deviation: float) -> None:
        if not self.score or (not self.is_drifting and deviation * self.deviation < 0):
            self.score, self.min_ordinal, self.max_ordinal = 0.0, ordinal, ordinal
        self.min_ordinal, self.max_ordinal = min(self.min_ordinal, ordinal), max(self.max_ordinal, ordinal)
        self.score, self.deviation = min(self.score + 1, SETTINGS.threshold), deviation
        self.is_drifting = self.is_drifting or self.score >= SETTINGS.threshold
