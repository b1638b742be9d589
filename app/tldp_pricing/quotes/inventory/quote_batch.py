"""The inventory side of one market's quotes in one transaction: sold-out items, bid prices and traffic counts."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from tldp_core.policies.base import DemandPolicy
from tldp_pricing.markets.inventory_buffer import compute_available_units, compute_committed_units
from tldp_pricing.markets.inventory_state import InventoryState, supports_bid_prices
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.constraints import PriceConstraints
from tldp_pricing.quotes.inventory.planning import (
    Plan,
    PlanInputs,
    build_plan_inputs,
    compute_plan_key,
    find_plans,
    get_sale_size,
    is_plan_reusable,
)
from tldp_pricing.schemas import Ask
from tldp_pricing.store.inventory import InventoryRow
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.offers import build_quote_offers

_CHECKPOINTS_PER_PERIOD = 32
_MAX_CHECKPOINT_INTERVAL_SECONDS = 86_400
_CHECKPOINT_GROWTH_FACTOR = 1.5
"""A checkpoint is also due when the quote count has grown by this factor, so that a new entry is sampled early."""


class InventoryQuoteBatch:
    """All quotes of one item in the transaction get the same bid price."""

    def __init__(
        self, locked_market: LockedMarket, state: InventoryState, model: LoadedPolicy, requests: Sequence[Ask]
    ) -> None:
        self._market, self._state, self._model = locked_market, state, model
        self._request_counts = Counter(request.item_id for request in requests)
        self._bid_prices: dict[str | None, float | None] = {}
        self._new_quotes: list[tuple[QuoteRow, InventoryRow, list[float]]] = []
        locked_market.inventory.prefetch_entries(self._request_counts)

    def apply_sold_out(self, request: Ask, constraints: PriceConstraints) -> bool:
        """If the item of `request` is sold out, fix the reason and the price in `constraints`, and return True.

        The price is the baseline within the allowed range or, if there is no baseline, the highest allowed price.
        """
        entry = self._market.inventory.find_active_entry(request.item_id)
        if entry is None or entry.units > 0:
            return False
        if constraints.fixed_price is None:
            market = self._model.market
            min_price, max_price = map(market.price.get_price, constraints.index_range)
            baseline_price = request.baseline_price or constraints.list_price or market.baseline_price or max_price
            constraints.fixed_price = min(max(baseline_price, min_price), max_price)
        constraints.reason, constraints.held_out = "sold_out", None
        return True

    def add_quote(self, row: QuoteRow, constraints: PriceConstraints) -> None:
        """Register the new `row` if it draws on an entry. A sold-out quote is void, so it awaits no feedback."""
        if row.reason == "sold_out":
            row.state = row.default_outcome = "void"
            self._market.state.void_count += 1
        if entry := self._market.inventory.find_active_entry(row.item_id):
            self._new_quotes.append((row, entry, constraints.covariates))

    def assign_bid_prices(self, quotes: Sequence[tuple[QuoteRow, PriceConstraints]]) -> None:
        """Set `bid_price` on those of the unpriced `quotes` that draw on an entry."""
        model, now = self._model, self._market.now
        if not supports_bid_prices(model.market):
            return
        pending: list[tuple[InventoryRow, PlanInputs]] = []
        for row, constraints in quotes:
            if row.item_id in self._bid_prices:
                continue
            self._bid_prices[row.item_id] = None
            if (entry := self._market.inventory.find_active_entry(row.item_id)) is None:
                continue
            count, covariates = self._request_counts[row.item_id], constraints.covariates
            plan_key = compute_plan_key(model, entry, row, covariates)
            units = compute_available_units(entry, model.market, self._state, now) / get_sale_size(model, self._state)
            if plan_key == entry.plan_key and is_plan_reusable(entry, now, units, count):
                self._bid_prices[row.item_id] = entry.bid_price
                continue
            entry.planned_at, entry.planned_units, entry.plan_key = now, units, plan_key
            inputs = build_plan_inputs(model, self._state, entry, row=row, covariates=covariates, current_count=count)
            pending.append((entry, inputs))
        for (entry, _), plan in zip(pending, find_plans(model, [inputs for _, inputs in pending]), strict=True):
            self._apply_plan(entry, plan)
        for row, _ in quotes:
            row.bid_price = self._bid_prices[row.item_id]

    def record_quotes(self) -> None:
        """Add the new quotes, whose prices must be final, to the traffic and the committed units of their entries."""
        if not self._new_quotes:
            return
        market, now = self._market, self._market.now
        self._state.last_quote_at = now
        for (row, entry, _), demand in zip(self._new_quotes, self._predict_demand(), strict=True):
            if entry.first_quote_at is None:
                entry.first_quote_at = now
            if _is_checkpoint_due(entry, now):
                entry.sampled_at, entry.sampled_quote_count = now, entry.quote_count
                market.inventory.add_checkpoint(entry, row.ordinal)
            entry.committed_units = compute_committed_units(entry, self._model.market, self._state, now)
            if row.state == "open":
                row.committed_units = min(demand * get_sale_size(self._model, self._state), entry.units)
                entry.committed_units += row.committed_units
            entry.last_quote_at = now
            entry.quote_count += 1
            entry.quotes_since_count += 1
            market.inventory.mark_updated(entry)
            market.state.experiment.record_inventory_use(is_per_item=bool(entry.item_id))

    def _apply_plan(self, entry: InventoryRow, plan: Plan) -> None:
        entry.bid_price = self._bid_prices[entry.item_id or None] = plan.bid_price
        entry.expected_units_left = min(plan.units_left * get_sale_size(self._model, self._state), entry.units)
        entry.expected_sell_out_at = (
            None if math.isnan(plan.sell_out_margin) else max(entry.expires_at - plan.sell_out_margin, self._market.now)
        )

    def _predict_demand(self) -> list[float]:
        """Return the expected outcome of each new quote at its charged price."""
        model, rows = self._model, [row for row, _, _ in self._new_quotes]
        if not supports_bid_prices(model.market):
            return [0.0] * len(rows)
        offers = build_quote_offers(model.market, [covariates for _, _, covariates in self._new_quotes], rows)
        prices = np.array([[row.charged_price] for row in rows])
        with model.lock:
            demand: list[float] = cast(DemandPolicy, model.policy).predict_demand(offers, prices)[:, 0].tolist()
        return demand


def _is_checkpoint_due(entry: InventoryRow, now: float) -> bool:
    duration = entry.expires_at - (entry.first_quote_at or now)
    interval = min(duration / _CHECKPOINTS_PER_PERIOD, _MAX_CHECKPOINT_INTERVAL_SECONDS)
    if entry.quote_count == 0 or now - entry.sampled_at >= interval:
        return True
    return now > entry.sampled_at and entry.quote_count >= _CHECKPOINT_GROWTH_FACTOR * entry.sampled_quote_count
