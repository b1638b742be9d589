"""Planning for a large batch before it enters the writer's queue, in which it would delay every market's quotes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from tldp_pricing.config.timezones import to_unix_time
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.inventory_buffer import InventoryBuffer, compute_available_units
from tldp_pricing.markets.inventory_state import supports_bid_prices
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes.constraints import build_constraints
from tldp_pricing.quotes.gil import shorten_switch_interval
from tldp_pricing.quotes.inventory import planning
from tldp_pricing.quotes.inventory.planning import PlanInputs, PlannedQuote
from tldp_pricing.schemas import Ask
from tldp_pricing.store.database import Store
from tldp_pricing.store.items import read_items
from tldp_pricing.training.loaded_policy import LoadedPolicy

MAX_UNPREPARED_REQUESTS = 32
"""The plans of a batch of up to this size are computed in the writer."""


class PlanPreparer:
    """Prepares one batch at a time, because planning holds the GIL."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def prepare_plans(self, call: Sequence[tuple[Ask, LoadedPolicy]]) -> AsyncIterator[None]:
        """Compute the plans that `call` needs, and keep them in its models until the block ends."""
        requests_by_model: dict[LoadedPolicy, list[Ask]] = {}
        for request, model in call:
            requests_by_model.setdefault(model, []).append(request)
        plans_by_model = {}
        for model, requests in requests_by_model.items():
            if supports_bid_prices(model.market):
                async with self._lock:
                    plans_by_model[model] = await asyncio.to_thread(self._compute_plans, model, requests)
        for model, plans in plans_by_model.items():
            model.prepared_plans.update(plans)
        try:
            yield
        finally:
            for model, plans in plans_by_model.items():
                for item_id, prepared_plan in plans.items():
                    if model.prepared_plans.get(item_id) is prepared_plan:
                        del model.prepared_plans[item_id]

    def _compute_plans(self, model: LoadedPolicy, requests: list[Ask]) -> dict[str, planning.PreparedPlan]:
        with shorten_switch_interval():
            return planning.prepare_plans(model, list(self._list_inputs(model, requests)))

    def _list_inputs(self, model: LoadedPolicy, requests: list[Ask]) -> Iterator[PlanInputs]:
        """Yield the inputs that `InventoryQuoteBatch` would compute now, from the first request of each item."""
        request_counts = Counter(request.item_id for request in requests)
        with self._store.begin_read() as connection:
            _, state = read_market_state(connection, model.market_id)
            if state.inventory is None:
                return
            now = self._store.get_time(connection)
            inventory = InventoryBuffer(connection, model.market_id, now)
            inventory.prefetch_entries(request_counts)
            item_rows = read_items(connection, model.market_id, list(filter(None, request_counts)))
        market, sale_size = model.market, planning.get_sale_size(model, state.inventory)
        for item_id, request in {each.item_id: each for each in reversed(requests)}.items():
            if (entry := inventory.find_active_entry(item_id)) is None or entry.units <= 0:
                continue
            item_row = item_rows.get(entry.item_id)
            list_price = request.list_price or (item_row.known_list_price if item_row else None)
            try:
                constraints = build_constraints(request, model, state, list_price)
            except TldpError:
                continue  # The writer reports it.
            effective_at = to_unix_time(request.effective_at, market.timezone) if request.effective_at else None
            row = PlannedQuote(
                now, list_price, effective_at, constraints.cost, constraints.gross_cost, constraints.tax_rate
            )
            count, covariates = request_counts[item_id], constraints.covariates
            units = compute_available_units(entry, market, state.inventory, now) / sale_size
            is_same_offer = planning.compute_plan_key(model, entry, row, covariates) == entry.plan_key
            if not (is_same_offer and planning.is_plan_reusable(entry, now, units, count)):
                yield planning.build_plan_inputs(
                    model, state.inventory, entry, row=row, covariates=covariates, current_count=count
                )
