"""A market whose row is locked in a transaction. It buffers quote updates and keeps `MarketState` consistent."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tldp_core.pricing.goal import Goal
from tldp_pricing.amounts import remove_tax
from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.event_buffer import EventBuffer
from tldp_pricing.markets.experiment_updates import ExperimentUpdates
from tldp_pricing.markets.inventory_buffer import InventoryBuffer
from tldp_pricing.markets.money import has_revenue_mismatch, infer_units_sold
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.objective_loss import GoalSums
from tldp_pricing.store import ledger, markets, quotes
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.ledger import LedgerEntry
from tldp_pricing.store.markets import MarketRow
from tldp_pricing.store.quotes import QuoteRow

_cached_states: dict[int, tuple[str, MarketState]] = {}
"""The last saved state of each market id, with its JSON. An entry is removed on use, so it has one owner at a time."""


class LockedMarket:
    """One locked market and its pending writes. Create it with `lock_markets`."""

    def __init__(self, transaction: Transaction, row: MarketRow) -> None:
        self.connection, self.now = transaction.connection, transaction.now
        self.real_time, self.trusted_now = transaction.real_time, transaction.trusted_now
        self.id, self.name, self.version = row.id, row.name, row.version
        cached_json, cached_state = _cached_states.pop(row.id, (None, None))
        is_cache_valid = cached_json == row.state_json
        self.state = cached_state if cached_state and is_cache_valid else MarketState.from_json(row.state_json)
        self._committed_definition_version = self.state.definition_version
        self._updated_quotes: dict[int, QuoteRow] = {}
        self._ledger_entries: dict[int, LedgerEntry] = {}
        self.experiment_updates = ExperimentUpdates(self.connection, self.id, self.state)
        if self.state.experiment.outcomes_start_ordinal is None:
            self.state.experiment.outcomes_start_ordinal = self.state.watermark

    @cached_property
    def definition(self) -> MarketDefinition:
        """The market's current definition. It is cached per connection, which saves a query in most transactions."""
        # A definition that this transaction inserted may be rolled back, and its version reused.
        if self.state.definition_version != self._committed_definition_version:
            return read_market_definition(self.connection, self.id, self.state)
        cache: dict[int, tuple[object, MarketDefinition]] = self.connection.info.setdefault("definitions", {})
        versions = self.state.definition_version, self.state.snapshot_version
        if self.id not in cache or cache[self.id][0] != versions:
            cache[self.id] = versions, read_market_definition(self.connection, self.id, self.state)
        return cache[self.id][1]

    @cached_property
    def events(self) -> EventBuffer:
        """The events of the market's quotes. The caller must flush its changes."""
        return EventBuffer(self.connection, self.id)

    @cached_property
    def goal(self) -> Goal | None:
        """The market's `objective`, or None if it maximises profit alone."""
        goal = self.definition.objective.to_goal()
        return None if goal == Goal() else goal

    @cached_property
    def inventory(self) -> InventoryBuffer:
        """The market's inventory entries. Changes are written only if `state.inventory` is set."""
        return InventoryBuffer(self.connection, self.id, self.now)

    def read_quote_range(self, start: int, stop: int) -> list[QuoteRow]:
        """Return the quotes with `start <= ordinal < stop`, including pending updates."""
        self.flush_quotes()
        return quotes.read_quote_range(self.connection, self.id, start, stop)

    def update_quote(self, row: QuoteRow, **field_values: Any) -> None:
        """Set `field_values` on `row` and update the totals. Increments `revision` if the training data changes."""
        state = self.state
        old_target, old_amounts = _get_training_target(row), self._get_ledger_amounts(row)
        if row.ordinal >= state.watermark and _is_retraction(row, field_values):
            state.retract_open_quote(row.ordinal)
        self._count_quote(row, -1)
        for field_name, value in field_values.items():
            setattr(row, field_name, value)
        self._count_quote(row, +1)
        self._updated_quotes[row.ordinal] = row
        if (amounts := self._get_ledger_amounts(row)) != old_amounts:
            entry = LedgerEntry(self.id, self.version, row.ordinal, self.now)
            entry = self._ledger_entries.setdefault(row.ordinal, entry)
            entry.sale_count += amounts[0] - old_amounts[0]
            entry.revenue += amounts[1] - old_amounts[1]
            entry.profit += amounts[2] - old_amounts[2]
            entry.units += amounts[3] - old_amounts[3]
        if (
            row.ordinal < state.watermark
            and old_target != _get_training_target(row)
            and not state.feedback_monitor.find_excluded_range(row.ordinal)
        ):
            state.revision += 1

    def count_observations(self, rows: Iterable[QuoteRow], sign: int) -> None:
        """Add (`sign` = +1) or subtract (`sign` = -1) `rows` in the training totals and the holdout experiment.

        Every row must be below the watermark. A row in an excluded range changes only `excluded_count` and the
        range's `sale_count`.
        """
        state, monitor = self.state, self.state.feedback_monitor
        for row in rows:
            if row.covariates is None:
                continue
            is_excluded = False
            for excluded_range in monitor.excluded_ranges:
                if excluded_range.contains_ordinal(row.ordinal):
                    is_excluded = True
                    excluded_range.sale_count += sign * (row.state == "settled" and row.is_sale)
            if is_excluded:
                state.excluded_count += sign * row.is_trainable
                continue
            if row.is_trainable:
                state.training_totals.add_quote(row, sign)
            if row.held_out is not None:
                self._count_arm_outcome(row, sign)
                if state.ledger.is_mature(row.ordinal):
                    self._count_lift_row(row, sign)

    def count_matured_quotes(self, rows: Iterable[QuoteRow]) -> None:
        """Add the closed `rows`, which have just reached the `outcome_horizon`, to the lift."""
        for row in rows:
            if not self.state.feedback_monitor.find_excluded_range(row.ordinal):
                self._count_lift_row(row, +1)

    def flush_ledger(self) -> None:
        """Write the transaction's changes to sales, revenue and profit. Call it at most once."""
        ledger.insert_entries(self.connection, list(self._ledger_entries.values()))

    def flush_quotes(self) -> None:
        """Write the pending quote updates to the store."""
        quotes.save_outcomes(self.connection, list(self._updated_quotes.values()))
        self._updated_quotes.clear()

    def flush_experiment(self) -> None:
        """Apply the pending updates to `state.experiment`, the ended phases and the stored experiment units."""
        self.experiment_updates.flush_updates()

    def _get_ledger_amounts(self, row: QuoteRow) -> tuple[int, float, float, float]:
        """Return the sale count, revenue, profit and units that `row` contributes to reports."""
        if row.state != "settled" or not row.is_sale:
            return 0, row.total_revenue, row.total_profit, 0.0
        units = row.units
        if units is None and (outcome := self.definition.outcome) != "revenue":
            units = infer_units_sold(row.charged_price, row.revenue or 0.0, None, outcome)
        return 1, row.total_revenue, row.total_profit, units or 0.0

    def _count_lift_row(self, row: QuoteRow, sign: int) -> None:
        if row.is_trainable:
            self.experiment_updates.add_quote(row, row.horizon_profit, sign)

    def _count_arm_outcome(self, row: QuoteRow, sign: int) -> None:
        experiment = self.experiment_updates.find_experiment(row.ordinal)
        if not experiment or row.run_length is not None or row.ordinal < (experiment.outcomes_start_ordinal or 0):
            return
        counts = experiment.holdout_outcomes if row.held_out else experiment.treatment_outcomes
        if row.state != "void" and experiment is self.state.experiment and self.goal:
            counts.goal_sums = counts.goal_sums or GoalSums()
            revenue, is_purchase = row.revenue or 0.0, self.definition.outcome == "purchase"
            units = float(row.is_sale) if is_purchase else infer_units_sold(row.charged_price, revenue, row.units)
            counts.goal_sums.add_quote(self.goal, units, remove_tax(revenue, row.tax_rate), sign)
        if row.is_set_duplicate:
            return
        if row.state == "void":
            counts.void_count += sign
        elif row.state == "expired":
            counts.expired_count += sign
        elif not row.is_sale:
            counts.reported_no_sale_count += sign
        else:
            counts.sale_count += sign
            if self.definition.outcome == "purchase":
                counts.mismatch_count += sign * has_revenue_mismatch(row)

    def _count_quote(self, row: QuoteRow, sign: int) -> None:
        state = self.state
        if row.ordinal < state.watermark:
            self.count_observations([row], sign)
        if row.state == "settled":
            state.settled_totals.add_quote(row, sign)
        elif row.state == "expired":
            state.expired_count += sign
        elif row.state == "void":
            state.void_count += sign
        if row.event_revenue is not None and row.state != "settled":
            state.settled_totals.add_amounts(row, sign)


@contextmanager
def lock_markets(
    transaction: Transaction, market_ids: Collection[int], *, caches_state: bool = False
) -> Iterator[dict[int, LockedMarket]]:
    """Lock `market_ids` until `transaction` ends, and yield the markets by id.

    If the block exits normally, flush each market's pending writes, save its state and increment its `version`.
    With `caches_state`, the next transaction may reuse the state object, so the caller must keep no reference to it.
    """
    rows = markets.read_markets(transaction.connection, market_ids, lock=True)
    locked_markets = {row.id: LockedMarket(transaction, row) for row in rows}
    first_ordinals = {market.id: market.state.quote_count for market in locked_markets.values()}
    yield locked_markets
    for market in locked_markets.values():
        if market.state.quote_count > first_ordinals[market.id]:
            market.state.timestamp_runs.add_quotes(first_ordinals[market.id], market.now)
        market.flush_quotes()
        market.flush_ledger()
        if market.state.inventory:
            market.inventory.flush_entries()
        market.flush_experiment()
    updated_rows = [
        MarketRow(market.id, market.name, market.version + 1, market.state.to_json())
        for market in locked_markets.values()
    ]
    markets.save_markets(transaction.connection, updated_rows)
    if caches_state:
        _cached_states.update((row.id, (row.state_json, locked_markets[row.id].state)) for row in updated_rows)


def _is_retraction(row: QuoteRow, field_values: dict[str, Any]) -> bool:
    """Return True if setting `field_values` voids or erases `row`, or amends its sale."""
    if field_values.get("voided_at") is not None or "covariates" in field_values:
        return row.shown and row.voided_at is None
    return row.is_sale and any(
        field_values.get(key, old) != old for key, old in (("revenue", row.revenue), ("units", row.units))
    )


def _get_training_target(row: QuoteRow) -> tuple[float, float | None, bool, float] | None:
    """Return the first outcome's revenue, units, sale flag and profit, or None if `row` is not trainable."""
    return (row.revenue or 0.0, row.units, row.is_sale, row.profit or 0.0) if row.is_trainable else None
