"""The status of a market's `objective`."""

import math

from tldp_core.pricing.goal import Goal
from tldp_pricing.amounts import remove_tax
from tldp_pricing.schemas import ObjectiveStatus
from tldp_pricing.training.loaded_policy import LoadedPolicy


def build_objective_status(model: LoadedPolicy) -> ObjectiveStatus | None:
    """Return the objective of `model` and its progress towards `min_sale_rate`, or None if it has none."""
    objective = model.market.objective
    if objective.to_goal() == Goal():
        return None
    status = ObjectiveStatus(**objective.model_dump())
    if objective.min_sale_rate is None or not (policy := model.objective_policy):
        return status
    multiplier, predicted_rate, max_rate = policy.sale_rate
    if math.isnan(predicted_rate):
        status.sale_rate_status = "pending"
        return status
    is_feasible = max_rate >= objective.min_sale_rate
    status.sale_rate_status = "infeasible" if not is_feasible else "active" if multiplier else "inactive"
    status.predicted_sale_rate, status.max_sale_rate = predicted_rate, max_rate
    status.sale_rate_multiplier = remove_tax(multiplier, model.market.tax_rate)
    return status
