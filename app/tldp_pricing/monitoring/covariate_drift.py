"""Detection of a numeric covariate that changes its unit, from the quartiles of blocks of recent quotes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import ConfigDict, with_config


@dataclass(frozen=True)
class CovariateDriftSettings:
    """Values are magnitudes; zeros are ignored.

    Attributes:
        min_values: A block with fewer values is skipped.
        scale_factor: A block signals drift if its median is this factor outside the range of earlier quartiles.
        recovery_factor: A value within this factor of that range has the earlier scale.
        min_distinct_values: A block within the declared range needs this many distinct values.
        max_dispersion_ratio: It also needs a dispersion within this factor of the previous block's.
    """

    min_values: int = 20
    scale_factor: float = 5.0
    recovery_factor: float = 2.0
    min_distinct_values: int = 3
    max_dispersion_ratio: float = 3.0


SETTINGS = CovariateDriftSettings()


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class CovariateScale:
    """The magnitudes that one covariate has had. Field names are stored JSON keys.

    Attributes:
        declared_max: The largest magnitude in the covariate's configured range.
        low: The smallest lower quartile of any accepted block; None before the first block.
        high: The largest upper quartile.
        median: The median of the last accepted block.
        dispersion: The log ratio between its median and its nearer quartile.
        drift_factor: The current median divided by `median` while the scale is changed, and otherwise None.
    """

    declared_max: float
    low: float | None = None
    high: float = 0.0
    median: float = 0.0
    dispersion: float = 0.0
    drift_factor: float | None = None

    def has_earlier_scale(self, value: float) -> bool:
        """Return True if `value` is plausible on the scale before the drift."""
        factor = SETTINGS.recovery_factor
        return not value or self.low is None or self.low / factor <= abs(value) <= self.high * factor

    def add_block(
        self, values: Sequence[float], estimate_item_factor: Callable[[], float | None] | None = None
    ) -> None:
        """Update the range, or `drift_factor`, with the covariate's `values` in a sample of consecutive quotes.

        If the quotes have items, `estimate_item_factor` returns the change of `values` within items, if it is known.
        """
        magnitudes = sorted(abs(value) for value in values if value)
        if len(magnitudes) < SETTINGS.min_values:
            return
        lower, median, upper = (magnitudes[len(magnitudes) * quarter // 4] for quarter in (1, 2, 3))
        # The smaller side, because a block during which the unit changes has one quartile on the other scale.
        dispersion = min(math.log(median / lower), math.log(upper / median))
        if self.drift_factor is not None:
            if all(map(self.has_earlier_scale, (lower, upper))):
                self.drift_factor = None
        elif self.low is None or self._is_near_range(median):
            self._widen_range(lower, upper)
            self.median, self.dispersion = median, dispersion
        elif self._is_rescaled(median, dispersion, len(set(magnitudes)), estimate_item_factor):
            self.drift_factor = median / self.median
        elif upper / lower <= SETTINGS.scale_factor**2:
            self.low, self.high = min(self.low, lower), max(self.high, upper)
            self.median, self.dispersion = median, dispersion

    def _is_near_range(self, median: float) -> bool:
        return (self.low or 0.0) / SETTINGS.scale_factor <= median <= self.high * SETTINGS.scale_factor

    def _widen_range(self, lower: float, upper: float) -> None:
        """Widen by a bounded factor: a block during which the unit changes has one quartile on the new scale."""
        if self.low is None:
            self.low, self.high = lower, upper
        else:
            self.low = min(self.low, max(lower, self.low / SETTINGS.recovery_factor))
            self.high = max(self.high, min(upper, self.high * SETTINGS.recovery_factor))

    def _is_rescaled(
        self,
        median: float,
        dispersion: float,
        distinct_count: int,
        estimate_item_factor: Callable[[], float | None] | None,
    ) -> bool:
        if median > SETTINGS.recovery_factor * self.declared_max:
            return True
        if estimate_item_factor:
            # An attribute jumps between the categories of a sorted price list, but not within one item.
            factor = estimate_item_factor()
            return factor is not None and not 1 / SETTINGS.scale_factor <= factor <= SETTINGS.scale_factor
        # A cyclic covariate such as the hour also jumps, but unlike a new unit it changes its relative dispersion.
        ratio = SETTINGS.max_dispersion_ratio
        has_same_shape = self.dispersion / ratio <= dispersion <= self.dispersion * ratio
        return has_same_shape and distinct_count >= SETTINGS.min_distinct_values
