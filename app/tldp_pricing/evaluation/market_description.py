"""The settings of a market that a report's figures depend on, as text."""

from tldp_pricing.config import Market
from tldp_pricing.dashboard.formatting import format_price


def describe_market(market: Market) -> dict[str, str]:
    """Return a description of each setting of `market` that affects its profit, by label."""
    lowest, highest = (format_price(bound, market.currency) for bound in market.price.bounds)
    multiples = market.price.relative_bounds
    rules = [f"{multiples[0]:g} to {multiples[1]:g} times the list price" if multiples else f"{lowest} to {highest}"]
    if market.min_margin is not None:
        rules.append(f"a margin of at least {100 * market.min_margin:g}%")
    for limit in market.price_limits:
        factors = {"at least": limit.min, "at most": limit.max}
        bounds = " and ".join(f"{label} {value:g}" for label, value in factors.items() if value is not None)
        rules.append(f"{bounds} times {limit.relative_to}")
    descriptions = {"Allowed prices": "; ".join(rules)}
    if multiples:
        descriptions["Baseline price"] = "Each item's list price"
    elif market.baseline_price is not None:
        descriptions["Baseline price"] = format_price(market.baseline_price, market.currency)
    if market.outcome == "revenue":
        descriptions["Unit cost"] = "None; profit is the reported revenue"
    else:
        is_fixed = market.cost != "request"
        descriptions["Unit cost"] = (
            format_price(market.default_cost, market.currency) if is_fixed else "That of each row"
        )
    tax_text = f"Prices include {100 * market.tax_rate:g}% tax; cost and profit exclude it"
    return descriptions | {"Tax": tax_text if market.tax_rate else "None is deducted"}
