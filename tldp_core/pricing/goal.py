"""What the owner of a market values besides profit."""

from typing import NamedTuple


class Goal(NamedTuple):
    """The default maximises profit alone.

    Attributes:
        revenue_weight: The fraction of revenue, excluding tax, that is added to profit.
        sale_value: The amount, excluding tax, that is added to profit for each unit sold.
        min_sale_rate: The lower bound on the expected units sold per quote; 0 for no bound.
    """

    revenue_weight: float = 0.0
    sale_value: float = 0.0
    min_sale_rate: float = 0.0
