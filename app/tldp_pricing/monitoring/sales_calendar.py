"""How a market's sale rate ordinarily varies: with the hour, the weekday and the date, and randomly between days."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

HOUR_SECONDS, DAY_SECONDS = 3_600, 86_400
HOURS_PER_DAY, DAYS_PER_WEEK, DAYS_PER_YEAR = 24, 7, 365.2425
PRIOR_SHOCK_VARIANCE = 0.2**2
"""The variance of a day's sale rate relative to its expectation, before any day has been observed."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class SalesCalendar:
    """Multipliers of the mean sale rate, by local time. Field names are stored JSON keys.

    An empty list means that there is no estimate. A weekday index or a date index is the number of days since 1970
    modulo `DAYS_PER_WEEK` or `DAYS_PER_YEAR`.

    Attributes:
        date_percentages: Integers, which keep the stored state small.
        shock_variances: By weekday, the variance of a day's rate relative to the product of the multipliers. It
            includes the uncertainty of the weekday's factor.
    """

    hour_factors: list[float] = field(default_factory=list)
    weekday_factors: list[float] = field(default_factory=list)
    date_percentages: list[int] = field(default_factory=list)
    shock_variances: list[float] = field(default_factory=list)

    def compute_factor(self, local_time: float) -> float:
        """Return the expected sale rate at `local_time`, in seconds, as a multiple of the mean rate."""
        day, factor = int(local_time // DAY_SECONDS), 1.0
        if self.hour_factors:
            factor *= self.hour_factors[int(local_time // HOUR_SECONDS) % HOURS_PER_DAY]
        if self.weekday_factors:
            factor *= self.weekday_factors[day % DAYS_PER_WEEK]
        if self.date_percentages:
            factor *= self.date_percentages[int(day % DAYS_PER_YEAR)] / 100
        return factor

    def get_shock_variance(self, day: int) -> float:
        """Return the relative variance of the sale rate on `day`, which counts local days since 1970."""
        return self.shock_variances[day % DAYS_PER_WEEK] if self.shock_variances else PRIOR_SHOCK_VARIANCE
