"""Detection of a policy whose prices stay at the minimum or the maximum of the market's range."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ConfigDict, with_config

MIN_GRID_SIZE = 4
"""On a smaller grid, most prices are at a bound whatever the demand."""
MIN_BLOCK_PRICES = 10
BOUND_TOLERANCE = 0.01
"""A price within this fraction of the range from a bound is at that bound."""
ALARM_FRACTION, RECOVERY_FRACTION = 0.6, 0.35
"""A run of blocks starts above the first fraction of prices at one bound, and ends below the second."""
MIN_RUN_QUOTES = 300
"""The length of a run that raises the alarm. A policy with little data often touches a bound briefly."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class PriceBoundMonitor:
    """The current run of blocks whose prices are at a bound. Field names are stored JSON keys."""

    run_quote_count: int = 0
    fraction: float = 0.0
    bound: float = 0.0

    @property
    def is_active(self) -> bool:
        return self.run_quote_count >= MIN_RUN_QUOTES

    def add_block(self, prices: Sequence[float], bounds: tuple[float, float], quote_count: int) -> None:
        """Add a sample of the policy's `prices` from a block of `quote_count` quotes in a market with `bounds`."""
        if len(prices) < MIN_BLOCK_PRICES:
            return
        tolerance = BOUND_TOLERANCE * (bounds[1] - bounds[0])
        counts = {bound: sum(abs(price - bound) <= tolerance for price in prices) for bound in bounds}
        self.bound = max(counts, key=counts.__getitem__)
        self.fraction = counts[self.bound] / len(prices)
        is_at_bound = self.fraction > (RECOVERY_FRACTION if self.is_active else ALARM_FRACTION)
        self.run_quote_count = self.run_quote_count + quote_count if is_at_bound else 0
