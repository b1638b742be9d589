"""The call from a market's pending quotes to its policy, and the stages of each price that explanations need."""

from collections.abc import Sequence

import numpy as np

from tldp_core.offers import compute_key
from tldp_core.policies.set_pricing import select_set_prices
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_pricing.quotes.constraints import PriceConstraints
from tldp_pricing.quotes.set_requests import group_by_shape
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.offers import build_quote_offers

ConstrainedQuote = tuple[QuoteRow, PriceConstraints]


def create_pricing_batch(
    model: LoadedPolicy, entries: Sequence[ConstrainedQuote], index_ranges: Sequence[tuple[int, int]], default_seed: int
) -> PricingBatch:
    """Return the requests for `entries`, which are in ordinal order, each within its entry of `index_ranges`."""
    market, rows = model.market, [row for row, _ in entries]
    batch = model.create_batch(
        build_quote_offers(market, [constraints.covariates for _, constraints in entries], rows),
        [constraints.gross_cost for _, constraints in entries],
        index_ranges,
        [row.ordinal for row in rows],
        default_seed=default_seed,
    )
    if any(bid_prices := [row.bid_price or 0.0 for row in rows]):
        batch = batch._replace(opportunity_cost=np.array(bid_prices))
    if market.objective.sale_value:
        batch = batch._replace(tax_rate=np.array([constraints.tax_rate for _, constraints in entries]))
    if model.has_monotonic_covariates and (policy := model.objective_policy):
        # Different random draws for one customer could reverse the order of that customer's prices.
        prefix = f"{model.get_seed(default_seed)} {policy.fit_id}"
        for index, row in enumerate(rows):
            if row.customer_id:
                batch.random_key[index] = compute_key(f"{prefix} {row.customer_id}\n{row.item_id}")
    return batch


def _select_prices(model: LoadedPolicy, entries: Sequence[ConstrainedQuote], batch: PricingBatch) -> PriceDecision:
    """Return the policy's decision on `batch`, in which the quotes of each choice set are priced jointly."""
    decision = model.select_prices(batch)
    if batch.item_key is None or (policy := model.objective_policy) is None:
        return decision
    for shape, entry_indices in group_by_shape(entries).items():
        rows = np.array(entry_indices)
        with model.lock:
            set_decision = select_set_prices(policy, model.market.price.grid, batch.select_rows(rows), shape)
        decision.optimal_index[rows], decision.price_index[rows] = set_decision
    return decision


def assign_prices(model: LoadedPolicy, entries: Sequence[ConstrainedQuote], batch: PricingBatch) -> None:
    """Store the policy's decision on `batch` in the rows of `entries`."""
    get_price = model.market.price.get_price
    optimal_indices, price_indices = (indices.tolist() for indices in _select_prices(model, entries, batch))
    for (row, constraints), optimal_index, price_index in zip(entries, optimal_indices, price_indices, strict=True):
        if constraints.fixed_price is None:
            row.price, row.optimal_price = get_price(price_index), get_price(optimal_index)
        else:
            row.policy_price = get_price(price_index)
    if batch.opportunity_cost is not None and batch.opportunity_cost.any():
        unconstrained = _select_prices(model, entries, batch._replace(opportunity_cost=None))
        for (row, _), index in zip(entries, unconstrained.optimal_index.tolist(), strict=True):
            if row.optimal_price is not None:
                row.inventory_adjustment = row.optimal_price - get_price(index) or None
