"""A market's `objective` table."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tldp_core.pricing.goal import Goal
from tldp_pricing.config.fields import Amount, ConfigTable, Number, PositiveNumber

MAX_REVENUE_WEIGHT = 10
"""A larger weight is assumed to be a percentage."""


class ObjectiveTable(ConfigTable):
    """What a market maximises besides profit. The keys can be combined; see `Goal` for their meaning."""

    revenue_weight: Annotated[Number, Field(ge=0)] = 0.0
    sale_value: Amount = 0.0
    min_sale_rate: PositiveNumber | None = None

    @model_validator(mode="after")
    def _validate_revenue_weight(self) -> Self:
        if self.revenue_weight > MAX_REVENUE_WEIGHT:
            raise ValueError(
                f"revenue_weight must be a fraction of revenue of at most {MAX_REVENUE_WEIGHT}, such as 0.3 for 30%, "
                f"got {self.revenue_weight:g}"
            )
        return self

    def validate_outcome(self, outcome: str) -> None:
        """Raise ValueError if a market with this `outcome` cannot have the objective."""
        if outcome == "revenue" and self.to_goal() != Goal():
            raise ValueError(
                'a market with outcome = "revenue" does not predict sales, so objective does not apply; '
                "remove it, and report the amount to maximise as the profit in the feedback"
            )
        if outcome == "purchase" and (self.min_sale_rate or 0) >= 1:
            raise ValueError(
                f"objective.min_sale_rate must be a fraction below 1, such as 0.2 for 20%, got {self.min_sale_rate:g}"
            )

    def to_goal(self) -> Goal:
        """Return the objective in the form that policies take."""
        return Goal(self.revenue_weight, self.sale_value, self.min_sale_rate or 0.0)
