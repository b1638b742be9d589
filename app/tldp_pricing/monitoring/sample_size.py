"""Power analysis for the holdout's lift test."""

import math

from tldp_pricing.monitoring.holdout import MIN_BUYERS, compute_critical_value

ASSUMED_HOLDOUT_FRACTION = 0.1
"""The holdout for which a sample size is reported if the market has none."""
_POWER_Z_SCORE = 0.84
"""The standard normal quantile for 80% power."""
_FIXED_POINT_ITERATIONS = 10


def estimate_sample_size(relative_lift: float, holdout_fraction: float, profit_cv: float, purchase_rate: float) -> int:
    """Return the customer count, over both arms, at which the lift test detects `relative_lift` with 80% power.

    `profit_cv` is the coefficient of variation of profit per customer. `purchase_rate` sets a lower bound, because
    the smaller arm needs `MIN_BUYERS` buyers. The result is rounded to two significant digits.
    """
    smaller_arm_fraction = min(holdout_fraction, 1 - holdout_fraction)
    customer_count = min_customer_count = MIN_BUYERS / purchase_rate / smaller_arm_fraction
    # The critical value grows slowly with the customer count, so the iteration converges quickly.
    for _ in range(_FIXED_POINT_ITERATIONS):
        z_score = compute_critical_value(math.ceil(customer_count * smaller_arm_fraction)) + _POWER_Z_SCORE
        effective_size = (z_score * profit_cv * (1 + relative_lift) / relative_lift) ** 2
        customer_count = max(effective_size / (holdout_fraction * (1 - holdout_fraction)), min_customer_count)
    return int(float(f"{customer_count:.2g}"))
