"""Detection of a purchase market whose reported revenue is consistently not the quoted price."""

import math
from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

RELATIVE_TOLERANCE = 0.01
"""A smaller difference between the revenue and the price is rounding."""
MIN_SALES = 20
AVERAGE_LENGTH = 30
"""The number of sales in the moving averages."""
ALARM_FRACTION, RECOVERY_FRACTION = 0.8, 0.4
"""The alarm starts above the first fraction of mismatched sales, and ends below the second."""
_MAX_RECENT_AMOUNTS = 6
_MAX_RUN_SCORE = 10
_MIN_PRICE_DIFFERENCE = 0.02
"""The relative difference above which two quoted prices cannot round to the same amount."""
_MIN_IGNORED_SALES, _MIN_IGNORED_FRACTION = 10, 0.5
"""The quoted price is ignored if this many, and this fraction, of a run's mismatched sales repeat an amount."""


def is_mismatched(price: float, revenue: float, units: float | None) -> bool:
    """Return True if `revenue` is not `price` times `units`, which default to 1."""
    return not math.isclose(revenue, price * (1 if units is None else units), rel_tol=RELATIVE_TOLERANCE)


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class MismatchRun:
    """A run of mostly mismatched sales. Field names are stored JSON keys.

    Revenue that is net of tax or fees varies with the quoted price, so its quotes are valid training data. A checkout
    that ignores the quoted price instead reports the same amount for different quoted prices.

    Attributes:
        min_ordinal: The lowest quote ordinal among the mismatched sales.
        max_ordinal: The highest.
        follows_matches: The revenue was the quoted price before the run.
        score: A mismatched sale adds 1, and any other subtracts 1. Without an alarm, the run ends at 0.
        ignored_count: The mismatched sales that repeated an amount at another price.
        recent_prices: The latest distinct amounts, each with the quoted price at its first occurrence.
    """

    min_ordinal: int
    max_ordinal: int
    follows_matches: bool
    score: int = 0
    sale_count: int = 0
    ignored_count: int = 0
    recent_prices: list[tuple[float, float]] = field(default_factory=list)

    @property
    def is_price_ignored(self) -> bool:
        return self.ignored_count >= max(_MIN_IGNORED_SALES, _MIN_IGNORED_FRACTION * self.sale_count)

    def add_mismatch(self, ordinal: int, price: float, amount: float) -> None:
        """Add a sale of the quote with `ordinal` and `price`, whose revenue per unit is `amount`."""
        self.min_ordinal, self.max_ordinal = min(self.min_ordinal, ordinal), max(self.max_ordinal, ordinal)
        self.score, self.sale_count = min(self.score + 1, _MAX_RUN_SCORE), self.sale_count + 1
        for earlier_amount, earlier_price in self.recent_prices:
            if math.isclose(amount, earlier_amount):
                self.ignored_count += not math.isclose(price, earlier_price, rel_tol=_MIN_PRICE_DIFFERENCE)
                return
        self.recent_prices = [*self.recent_prices, (amount, price)][-_MAX_RECENT_AMOUNTS:]


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class RevenueMismatch:
    """The moving fraction of sales for which `is_mismatched` holds. Field names are stored JSON keys."""

    sale_count: int = 0
    fraction: float = 0.0
    is_active: bool = False
    run: MismatchRun | None = None

    def add_sale(self, ordinal: int, price: float, amount: float, *, is_mismatch: bool) -> None:
        """Update the fields with one sale; see `MismatchRun.add_mismatch`."""
        if is_mismatch:
            follows_matches = self.sale_count >= MIN_SALES and self.fraction < ALARM_FRACTION
            self.run = self.run or MismatchRun(ordinal, ordinal, follows_matches)
            self.run.add_mismatch(ordinal, price, amount)
        elif self.run:
            self.run.score = max(self.run.score - 1, 0)
            if not (self.run.score or self.is_active):
                self.run = None
        self.sale_count += 1
        self.fraction += (is_mismatch - self.fraction) / min(self.sale_count, AVERAGE_LENGTH)
        threshold = RECOVERY_FRACTION if self.is_active else ALARM_FRACTION
        self.is_active = self.sale_count >= MIN_SALES and self.fraction > threshold
