"""The part of `MarketState` that exists once a market has inventory."""

from dataclasses import dataclass

from pydantic import ConfigDict, with_config

from tldp_pricing.config import Market

_MAX_AVERAGED_SALES = 200
"""Beyond this count, the running means become exponential moving averages."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class InventoryState:
    """The number of a market's inventory entries, and running means over their sales."""

    mean_delay_seconds: float
    """From a quote to the report of its sale."""
    mean_units_per_sale: float = 1.0
    sale_count: int = 0
    entry_count: int = 0
    last_quote_at: float = 0.0
    """The time of the latest quote that drew on an entry."""

    def add_sale(self, delay_seconds: float, units: float) -> None:
        """Update the means. Their initial values count as one sale."""
        self.sale_count += 1
        weight = 1 / min(self.sale_count + 1, _MAX_AVERAGED_SALES)
        self.mean_delay_seconds += weight * (delay_seconds - self.mean_delay_seconds)
        self.mean_units_per_sale += weight * (units - self.mean_units_per_sale)


def supports_bid_prices(market: Market) -> bool:
    """Return True if the policy of `market` has a model of the quantity sold."""
    return market.policy == "guided" and market.outcome != "revenue"
