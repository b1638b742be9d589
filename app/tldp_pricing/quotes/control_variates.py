"""The control variates of new quotes, with which the lift's variance is reduced."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from tldp_core.policies.base import DemandPolicy
from tldp_pricing.amounts import apply_discount, remove_tax
from tldp_pricing.quotes.constraints import PriceConstraints
from tldp_pricing.schemas import MAX_AMOUNT
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.offers import build_quote_offers


def assign_control_variates(model: LoadedPolicy, entries: Sequence[tuple[QuoteRow, PriceConstraints]]) -> None:
    """Set `control_variate` on each quote of `entries` to its expected profit at the baseline price.

    The value must not depend on the arm, so it ignores the quote's own price, and the bounds and holds that shape it.
    """
    policy, market = model.policy, model.market
    if market.policy != "guided":
        return
    rows = [row for row, _ in entries]
    prices = [apply_discount(constraints.baseline_price or 0.0, row.discount) for row, constraints in entries]
    offers = build_quote_offers(market, [constraints.covariates for _, constraints in entries], rows)
    with model.lock:
        demands = cast(DemandPolicy, policy).predict_demand(offers, np.array(prices, np.float64)[:, None])[:, 0]
    for row, price, demand in zip(rows, prices, demands.tolist(), strict=True):
        if market.outcome == "revenue":
            profit = remove_tax(demand, row.tax_rate)
        else:
            profit = demand * (remove_tax(price, row.tax_rate) - row.cost)
        row.control_variate = profit if abs(profit) <= MAX_AMOUNT else None  # Also rejects NaN.
