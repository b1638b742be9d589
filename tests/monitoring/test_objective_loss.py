import math

import pytest

from tldp_core.pricing.goal import Goal
from tldp_pricing.monitoring.objective_loss import GoalSums, compute_loss_allowance


def create_sums(goal, sale_rate, price):
    sums = GoalSums()
    for index in range(100):
        is_sale = index < 100 * sale_rate
        sums.add_quote(goal, is_sale, price * is_sale, +1)
    return sums


@pytest.mark.parametrize(
    ("goal", "treatment_rate", "holdout_rate", "expected"),
    [
        (Goal(sale_value=5), 0.5, 0.25, 1.25),
        (Goal(sale_value=5), 0.25, 0.5, 0),
        (Goal(revenue_weight=0.5), 0.75, 0.25, 0.5 * (7.5 - 5)),
        (Goal(min_sale_rate=0.5), 0.5, 0.25, math.inf),
        (Goal(min_sale_rate=0.5), 0.75, 0.5, 0),  # The baseline meets the minimum.
        (Goal(min_sale_rate=0.5), 0.1, 0.25, 0),  # The policy is further from it than the baseline.
        (Goal(min_sale_rate=0.3), 0.75, 0.25, 0),  # The policy overshoots.
    ],
)
def test_allowance_is_the_value_of_the_additional_volume(goal, treatment_rate, holdout_rate, expected):
    arms = create_sums(goal, treatment_rate, 10), create_sums(goal, holdout_rate, 20)
    assert compute_loss_allowance(goal, *arms, 0) == pytest.approx(expected)
    assert compute_loss_allowance(goal, *arms, 3) >= expected
