"""Whether a loss of profit against the holdout is one that the market's `objective` asks for.

The lift always measures profit. The stop-loss and the `negative_lift` alarm act only on a loss that remains after the
value that the objective gives to revenue and sales is added.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import ConfigDict, with_config

from tldp_core.pricing.goal import Goal
from tldp_pricing.monitoring.fixed_point import from_fixed_point, to_fixed_point

_MAX_RATE_OVERSHOOT = 1.5
"""A sale rate that is confirmed to be above this multiple of `min_sale_rate` does not justify a loss."""


class _Estimate(NamedTuple):
    mean: float
    margin: float


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class GoalSums:
    """Sums over the quotes of one arm that have an outcome, in fixed-point units. Field names are stored JSON keys.

    A quote's bonus is what `revenue_weight` and `sale_value` add to its profit.
    """

    quote_count: int = 0
    unit_sum: int = 0
    unit_square_sum: int = 0
    bonus_sum: int = 0
    bonus_square_sum: int = 0

    def add_quote(self, goal: Goal, units: float, net_revenue: float, sign: int) -> None:
        """Add (`sign` = +1) or subtract (`sign` = -1) a quote that sold `units` for `net_revenue`."""
        fixed_units = to_fixed_point(units)
        fixed_bonus = to_fixed_point(goal.revenue_weight * net_revenue + goal.sale_value * units)
        self.quote_count += sign
        self.unit_sum += sign * fixed_units
        self.unit_square_sum += sign * fixed_units**2
        self.bonus_sum += sign * fixed_bonus
        self.bonus_square_sum += sign * fixed_bonus**2

    def estimate_means(self, critical_value: float) -> tuple[_Estimate, _Estimate]:
        """Return the units and the bonus per quote, each with a margin of `critical_value` standard errors."""
        count = max(self.quote_count, 1)

        def estimate_mean(total: int, square_sum: int) -> _Estimate:
            variance = from_fixed_point(from_fixed_point(max(count * square_sum - total**2, 0) / count**2))
            return _Estimate(from_fixed_point(total / count), critical_value * math.sqrt(variance / count))

        return estimate_mean(self.unit_sum, self.unit_square_sum), estimate_mean(self.bonus_sum, self.bonus_square_sum)


def compute_loss_allowance(goal: Goal, treatment: GoalSums, holdout: GoalSums, critical_value: float) -> float:
    """Return the loss of profit per quote that `goal` may justify, which is at least 0 and can be infinite.

    `critical_value` is the margin of error in standard errors of independent quotes.
    """
    treatment_rate, treatment_bonus = treatment.estimate_means(critical_value)
    holdout_rate, holdout_bonus = holdout.estimate_means(critical_value)
    # A baseline that misses `min_sale_rate` is no alternative to a policy that comes closer to it.
    if (
        goal.min_sale_rate
        and holdout_rate.mean - holdout_rate.margin < goal.min_sale_rate
        and treatment_rate.mean + treatment_rate.margin >= holdout_rate.mean - holdout_rate.margin
        and treatment_rate.mean - treatment_rate.margin <= _MAX_RATE_OVERSHOOT * goal.min_sale_rate
    ):
        return math.inf
    margin = math.hypot(treatment_bonus.margin, holdout_bonus.margin)
    return max(treatment_bonus.mean - holdout_bonus.mean + margin, 0.0)
