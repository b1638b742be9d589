"""The holdout experiment: arm assignment, and an anytime-valid confidence interval for the lift in profit."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, with_config

from tldp_pricing.monitoring import arm_balance
from tldp_pricing.monitoring.arm_balance import Imbalance, OutcomeCounts
from tldp_pricing.monitoring.control_variate import ControlSums
from tldp_pricing.monitoring.customer_weight import FULL_WEIGHT_RUN_LENGTH
from tldp_pricing.monitoring.fixed_point import FIXED_POINT_SCALE, from_fixed_point, to_fixed_point
from tldp_pricing.schemas import Lift

ALPHA = 0.05
"""The significance level, over all evaluations of the interval together."""
MIN_BUYERS = 10
"""The expected buyer count that the smaller arm needs. Profit is too skewed to estimate its variance from fewer."""
MIXTURE_TUNING_QUOTES = 500
"""The approximate quote count of the smaller arm at which the interval is closest to a fixed-sample interval."""
_OPTIMAL_INFORMATION = 8
"""The information at which the normal mixture boundary for `ALPHA` is approximately minimal."""
_SLOPE_SHRINKAGE = 0.95
"""Keeps the adjusted variance above rounding error if the control variate predicts profit exactly."""
CUSTOMER_UNIT, ITEM_UNIT = "customer", "item"
"""The values of `holdout_unit` that do not name a covariate."""


def is_held_out(unit_id: str, holdout_fraction: float) -> bool:
    """Return True if `unit_id`, which is a customer id, an item id or a covariate's level, is in the holdout arm.

    The result is the same in every market and process. Increasing `holdout_fraction` only adds units.
    """
    return _is_hash_below(unit_id, holdout_fraction, b"tldp holdout")


def is_enrolled(unit_id: str, traffic_fraction: float) -> bool:
    """Return True if `unit_id` is in the experiment. The result is independent of `is_held_out`."""
    return _is_hash_below(unit_id, traffic_fraction, b"tldp traffic")


def _is_hash_below(unit_id: str, fraction: float, personalization: bytes) -> bool:
    # Stored experiments depend on this hash: changing its parameters would reassign units.
    digest = hashlib.blake2b(unit_id.encode(), digest_size=8, person=personalization).digest()
    return int.from_bytes(digest) < fraction * 2**64


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class ArmStatistics:
    """Power sums of profit per customer in one arm, in fixed-point units. Field names are stored JSON keys.

    A customer is one experimental unit, which is an item or a covariate's level if `holdout_unit` says so.
    """

    customer_count: int = 0
    buyer_count: int = 0
    profit_sum: int = 0
    profit_square_sum: int = 0
    profit_cube_sum: int = 0
    quote_count: int = 0
    duplicate_count: int = 0
    """The units in `customer_count` that were later linked to another unit of the same experiment."""
    control_sums: ControlSums | None = None

    def add_customer(self, profit: float, sign: int, quote_count: int = 1, control_variate: float = 0.0) -> None:
        """Add (`sign` = +1) or remove (`sign` = -1) a customer whose `quote_count` quotes total `profit`."""
        fixed_profit = to_fixed_point(profit)
        self.customer_count += sign
        self.buyer_count += sign * bool(fixed_profit)
        self.profit_sum += sign * fixed_profit
        self.profit_square_sum += sign * fixed_profit * fixed_profit
        self.profit_cube_sum += sign * fixed_profit**3
        self.quote_count += sign * quote_count
        if control_variate:
            self.control_sums = self.control_sums or ControlSums()
            self.control_sums.add_unit(to_fixed_point(control_variate), fixed_profit, sign)

    def subtract_control_variate(self, slope: float) -> "ArmStatistics":
        """Return the statistics of profit minus `slope` times the control variate."""
        if self.control_sums is None:
            return self
        sum_change, square_change, cube_change = self.control_sums.compute_power_sum_changes(slope)
        return ArmStatistics(
            self.customer_count,
            self.buyer_count,
            self.profit_sum + sum_change,
            self.profit_square_sum + square_change,
            self.profit_cube_sum + cube_change,
            self.quote_count,
        )

    def compute_sales_effect(self, sale_count: float) -> float:
        """Return the increase in `mean` if `sale_count` more customers had bought for a buyer's mean profit."""
        return sale_count * max(self.mean or 0.0, 0.0) / max(self.buyer_count, 1)

    @property
    def mean(self) -> float | None:
        """The mean profit per customer in currency units, or None if the arm is empty."""
        return from_fixed_point(self.profit_sum / self.customer_count) if self.customer_count else None

    @property
    def variance(self) -> float:
        """The unbiased sample variance of profit per customer. Requires `customer_count` >= 2."""
        count = self.customer_count
        fixed_variance = (count * self.profit_square_sum - self.profit_sum**2) / (count * (count - 1))
        return from_fixed_point(from_fixed_point(max(fixed_variance, 0.0)))

    @property
    def third_moment(self) -> float:
        """The third central moment of profit per customer. Requires `customer_count` >= 1."""
        count, total = self.customer_count, self.profit_sum
        numerator = count * count * self.profit_cube_sum - 3 * count * total * self.profit_square_sum + 2 * total**3
        return numerator / (count * FIXED_POINT_SCALE) ** 3


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class HoldoutExperiment:
    """A comparison of the policy's prices (`treatment`) with the baseline price (`holdout`).

    It covers one phase of a market, which begins at `start_ordinal`. Field names are stored JSON keys.
    """

    holdout_fraction: float = 0.0
    start_ordinal: int = 0
    treatment: ArmStatistics = field(default_factory=ArmStatistics)
    holdout: ArmStatistics = field(default_factory=ArmStatistics)
    treatment_outcomes: OutcomeCounts = field(default_factory=OutcomeCounts)
    holdout_outcomes: OutcomeCounts = field(default_factory=OutcomeCounts)
    outcomes_start_ordinal: int | None = None
    """The first quote in the outcome counts, which release 0.1.0 did not keep. None until the market is next locked."""
    holdout_unit: str = CUSTOMER_UNIT
    phase_index: int = 0
    """The number of the market's earlier phases."""
    min_definition_version: int = 0
    """A replica with an older definition has the settings of an earlier phase, so its quotes are not included."""
    shares_inventory: bool = False
    quote_square_sum: int = 0
    """The sum over both arms of each unit's squared quote count. It is 0 if the units are customers."""

    def record_inventory_use(self, *, is_per_item: bool) -> None:
        """Record that a quote was priced against an item's inventory (`is_per_item`) or that of the whole market."""
        self.shares_inventory |= not (is_per_item and self.holdout_unit == ITEM_UNIT)

    @property
    def quotes_per_customer(self) -> float:
        """The number of quotes whose outcomes may be correlated, over both arms.

        For customers it is the mean, limited because the outcome counts omit a customer's long runs of quotes. Other
        units differ greatly in size, so their mean is weighted by size.
        """
        arms = self.treatment, self.holdout
        if self.holdout_unit != CUSTOMER_UNIT:
            # The outcome counts also contain void quotes, and quotes that are younger than the `outcome_horizon`.
            closed_count = self.treatment_outcomes.closed_count + self.holdout_outcomes.closed_count
            unit_quote_count = sum(arm.quote_count for arm in arms)
            concentration = self.quote_square_sum / unit_quote_count**2 if unit_quote_count else 1.0
            return max(concentration * closed_count, 1.0)
        mean = sum(arm.quote_count for arm in arms) / max(sum(arm.customer_count for arm in arms), 1)
        return min(max(mean, 1.0), FULL_WEIGHT_RUN_LENGTH)

    def find_imbalance(self) -> Imbalance | None:
        """Return the reason why the arms are not comparable, or None."""
        if self.shares_inventory:
            return arm_balance.describe_shared_inventory(self.holdout_unit)
        return arm_balance.check_sample_ratio(
            self.treatment.customer_count, self.holdout.customer_count, self.holdout_fraction
        ) or arm_balance.check_outcome_balance(self.treatment_outcomes, self.holdout_outcomes, self.quotes_per_customer)

    def estimate_lift(self) -> Lift:
        """Return the difference in mean profit per customer, treatment minus holdout, with its confidence interval."""
        treatment, holdout = self.treatment, self.holdout
        difference, low, high, variance_reduction = _subtract_means(treatment, holdout), None, None, 0.0
        if difference is not None and self._has_enough_buyers():
            slope = _estimate_slope(treatment, holdout)
            adjusted_arms = treatment.subtract_control_variate(slope), holdout.subtract_control_variate(slope)
            difference = _subtract_means(*adjusted_arms) or 0.0
            lower_margin, upper_margin = _compute_margins(*adjusted_arms)
            low, high = difference - lower_margin, difference + upper_margin
            if slope:
                variance_reduction = 1 - _pool_variances(*adjusted_arms) / _pool_variances(treatment, holdout)
        imbalance = self.find_imbalance()
        # Linking can depend on the price, so it must scale both arms' means by the same factor.
        unit_count = treatment.customer_count + holdout.customer_count
        customer_count = unit_count - treatment.duplicate_count - holdout.duplicate_count
        units_per_customer = unit_count / customer_count if customer_count else 1.0
        treated_count = None if imbalance or low is None else treatment.customer_count
        return Lift(
            verdict="invalid" if imbalance else self._decide_verdict(difference, low, high),
            reason=imbalance.reason if imbalance else None,
            holdout_unit=self.holdout_unit,
            customers=treatment.customer_count - treatment.duplicate_count,
            holdout_customers=holdout.customer_count - holdout.duplicate_count,
            profit_per_customer=_multiply_optional(treatment.mean, units_per_customer),
            holdout_profit_per_customer=_multiply_optional(holdout.mean, units_per_customer),
            difference=_multiply_optional(difference, units_per_customer),
            low=_multiply_optional(low, units_per_customer),
            high=_multiply_optional(high, units_per_customer),
            extra_profit=_multiply_optional(difference, treated_count),
            extra_profit_low=_multiply_optional(low, treated_count),
            extra_profit_high=_multiply_optional(high, treated_count),
            variance_reduction=variance_reduction,
        )

    def _decide_verdict(
        self, difference: float | None, low: float | None, high: float | None
    ) -> Literal["too early to tell", "gain", "loss"]:
        if difference is None or low is None or high is None:
            return "too early to tell"
        # The verdict must hold even if the sales that an arm has recently missed turn out to be lost feedback.
        low -= self.holdout.compute_sales_effect(self.holdout_outcomes.possibly_lost_sales)
        high += self.treatment.compute_sales_effect(self.treatment_outcomes.possibly_lost_sales)
        if low <= 0 <= high:
            return "too early to tell"
        relative_lift = difference / max(
            abs(self.treatment.mean or 0.0), abs(self.holdout.mean or 0.0), abs(difference)
        )
        outcomes = self.treatment_outcomes, self.holdout_outcomes
        if arm_balance.could_explain_lift(*outcomes, self.quotes_per_customer, relative_lift):
            return "too early to tell"
        return "gain" if low > 0 else "loss"

    def _has_enough_buyers(self) -> bool:
        """Return True if the smaller arm expects at least `MIN_BUYERS` buyers. Neither arm may be empty."""
        sizes = self.treatment.customer_count, self.holdout.customer_count
        # The threshold uses the pooled purchase rate, so that a large arm with zero sales still yields an interval.
        purchase_rate = (self.treatment.buyer_count + self.holdout.buyer_count) / sum(sizes)
        return min(sizes) * purchase_rate >= MIN_BUYERS


def _multiply_optional(value: float | None, factor: float | None) -> float | None:
    return None if value is None or factor is None else value * factor


def _subtract_means(treatment: ArmStatistics, holdout: ArmStatistics) -> float | None:
    treatment_mean, holdout_mean = treatment.mean, holdout.mean
    return None if treatment_mean is None or holdout_mean is None else treatment_mean - holdout_mean


def _pool_variances(*arms: ArmStatistics) -> float:
    return sum(arm.variance * arm.customer_count for arm in arms) / sum(arm.customer_count for arm in arms)


def _estimate_slope(treatment: ArmStatistics, holdout: ArmStatistics) -> float:
    """Return the pooled within-arm regression slope of profit on the control variate, or 0 if it must not be used."""
    covariation = variation = mean_difference = 0.0
    for arm, sign in (treatment, 1), (holdout, -1):
        if sums := arm.control_sums:
            covariation += (arm.customer_count * sums.xy - sums.x * arm.profit_sum) / arm.customer_count
            variation += (arm.customer_count * sums.xx - sums.x**2) / arm.customer_count
            mean_difference += sign * sums.x / arm.customer_count
    if covariation <= 0 or variation <= 0:
        return 0.0
    # A covariate such as past spending can depend on the arm, which is the same in earlier phases and other markets.
    standard_error = math.sqrt(variation / (treatment.customer_count * holdout.customer_count))
    critical_value = compute_critical_value(min(treatment.customer_count, holdout.customer_count))
    return _SLOPE_SHRINKAGE * covariation / variation if abs(mean_difference) < critical_value * standard_error else 0.0


def _compute_margins(treatment: ArmStatistics, holdout: ArmStatistics) -> tuple[float, float]:
    """Return the lower and upper margins of error of the difference between the arms' means."""
    treatment_size, holdout_size = treatment.customer_count, holdout.customer_count
    smaller_arm = min(treatment, holdout, key=lambda arm: arm.customer_count)
    critical_value = compute_critical_value(smaller_arm.customer_count, smaller_arm.quote_count)
    welch_variance = treatment.variance / treatment_size + holdout.variance / holdout_size
    # A small sample of a heavy-tailed distribution usually underestimates both the mean and the variance.
    # If the arms have the same distribution, the pooled variance corrects for that.
    pooled_variance = _pool_variances(treatment, holdout)
    max_variance = max(welch_variance, pooled_variance / treatment_size + pooled_variance / holdout_size)
    min_margin = critical_value * math.sqrt(max_variance)
    # Otherwise the third moment estimates how the variance increases with the mean, as in Wilson's interval.
    third_moment = treatment.third_moment / treatment_size**2 - holdout.third_moment / holdout_size**2
    shift = critical_value**2 * third_moment / (2 * welch_variance) if welch_variance else 0.0
    half_width = math.sqrt(critical_value**2 * welch_variance + shift**2)
    return max(min_margin, half_width - shift), max(min_margin, half_width + shift)


def compute_critical_value(customer_count: int, quote_count: int = 0) -> float:
    """Return the margin of error in standard errors (1.96 in a fixed-sample test) for an arm of this size.

    This is Robbins' normal mixture boundary. Its information is measured by `quote_count`, because repeat purchases
    change the estimate without increasing `customer_count`. The variance is estimated from `customer_count` values,
    so the boundary is then inflated as Student's t inflates a normal quantile.
    """
    information = _OPTIMAL_INFORMATION * max(customer_count, quote_count) / MIXTURE_TUNING_QUOTES
    squared_boundary = (1 + 1 / information) * math.log((1 + information) / ALPHA**2)
    return math.sqrt(customer_count * math.expm1(squared_boundary / customer_count))
