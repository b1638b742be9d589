"""The quantity and profit of a reported outcome."""

from tldp_core.observations import OutcomeType
from tldp_pricing.amounts import remove_tax
from tldp_pricing.config.currencies import get_minor_unit
from tldp_pricing.config.prices import DEFAULT_STEP
from tldp_pricing.monitoring.revenue_mismatch import is_mismatched
from tldp_pricing.schemas import MAX_AMOUNT
from tldp_pricing.store.quotes import QuoteRow


def infer_units_sold(price: float, revenue: float, units: float | None, outcome: OutcomeType = "units") -> float:
    """Return `units` if it was reported, and otherwise the default for `outcome`.

    The default is 1 for a positive `revenue` in a purchase market, and else `revenue / price`, capped at `MAX_AMOUNT`.
    """
    if units is not None:
        return units
    if outcome == "purchase":
        return float(revenue > 0)
    return min(revenue / price, MAX_AMOUNT) if price > 0 else 0.0


def compute_realized_profit(
    outcome: OutcomeType,
    *,
    price: float,
    cost: float,
    revenue: float,
    units: float | None,
    tax_rate: float | None = None,
) -> float:
    """Return `revenue` excluding tax, minus the unit `cost` of the units sold, for feedback that reports no profit.

    `price` is the charged price. No cost is subtracted if `outcome` is "revenue".
    """
    net_revenue = remove_tax(revenue, tax_rate)
    return (
        net_revenue if outcome == "revenue" else net_revenue - cost * infer_units_sold(price, revenue, units, outcome)
    )


def has_revenue_mismatch(row: QuoteRow) -> bool:
    """Return True if the revenue of `row` is not its charged price times its units, which default to 1."""
    price, revenue = row.charged_price, row.revenue or 0.0
    if row.discount:
        # A checkout rounds a discounted price to the minor unit, which can exceed the relative tolerance.
        minor_unit = get_minor_unit(row.currency) if row.currency else DEFAULT_STEP
        if row.units != 0 and abs(revenue / (row.units or 1) - price) < minor_unit:
            return False
    return is_mismatched(price, revenue, row.units)
