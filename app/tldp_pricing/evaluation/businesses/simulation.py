"""The simulation of one policy in one business."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.businesses.definition import Business, Inventory, Visits
from tldp_pricing.evaluation.businesses.optimum import Optimum
from tldp_pricing.evaluation.businesses.outcomes import compute_outcomes


@dataclass(frozen=True)
class Briefing:
    """What a policy may know before the first quote. It must not use `business.compute_curve`."""

    business: Business
    history: Visits
    history_price: FloatArray
    history_outcome: FloatArray
    inventory: Inventory | None
    covariate_count: int
    list_price: float
    """The list price of a business with one product."""
    seed: int


class Pricer(Protocol):
    """A policy under test. `rows` identify visits, and increase with time."""

    def advance_clock(self, day: float) -> None:
        """Start the step at `day`."""

    def quote_prices(self, rows: IntArray, visits: Visits) -> FloatArray:
        """Return a price for each of `visits`, which arrive in the current step."""

    def void_quotes(self, rows: IntArray) -> None:
        """Discard quotes whose item sold out earlier in the current step."""

    def record_outcomes(self, rows: IntArray, prices: FloatArray, units: FloatArray) -> None:
        """Receive the feedback that arrived during the current step."""


PricerFactory = Callable[[Briefing], AbstractContextManager[Pricer]]


class RunResult(NamedTuple):
    """The expected profit of a policy, and that of the `Optimum`."""

    profit: float
    optimal_profit: float


class _ListPricer:
    def advance_clock(self, day: float) -> None:
        pass

    def quote_prices(self, rows: IntArray, visits: Visits) -> FloatArray:
        return visits.list_price

    def void_quotes(self, rows: IntArray) -> None:
        pass

    def record_outcomes(self, rows: IntArray, prices: FloatArray, units: FloatArray) -> None:
        pass


def create_list_pricer(briefing: Briefing) -> AbstractContextManager[Pricer]:
    """A `PricerFactory` for the policy that always charges the list price."""
    return nullcontext(_ListPricer())


def simulate_business(business: Business, create_pricer: PricerFactory, seed: int, size: float = 1.0) -> RunResult:
    """Run the scenario that `seed` generates. `size` multiplies the traffic or the number of items."""
    scenario_rng, delay_rng = np.random.default_rng(seed).spawn(2)
    scenario = business.create_scenario(scenario_rng, size)
    visits, optimum, step_days = scenario.visits, Optimum(business, scenario), business.step_days
    quantiles, prices, units = scenario_rng.random(len(visits)), np.zeros(len(visits)), np.zeros(len(visits))

    def sample_outcomes(rows: IntArray, row_prices: FloatArray) -> FloatArray:
        demand = business.compute_demand(scenario, rows, row_prices[:, None])[:, 0]
        return compute_outcomes(business, demand, quantiles[rows])

    history_rows = np.arange(scenario.history_count)
    briefing = Briefing(
        business=business,
        history=visits.select_rows(history_rows),
        history_price=scenario.history_price,
        history_outcome=sample_outcomes(history_rows, scenario.history_price),
        inventory=scenario.inventory,
        covariate_count=visits.covariates.shape[1],
        list_price=float(visits.list_price[-1]),
        seed=seed,
    )
    on_hand = scenario.inventory.units.copy() if scenario.inventory else None
    visit_steps, max_delay_steps = np.round(visits.day / step_days), np.ceil(business.window_days / step_days) - 1
    pending_rows: defaultdict[int, list[int]] = defaultdict(list)
    regret = 0.0
    with create_pricer(briefing) as pricer:
        for step in range(int(visit_steps[-1]) + 1):
            pricer.advance_clock(step * step_days)
            rows = np.flatnonzero(visit_steps == step)
            if on_hand is not None:
                rows = rows[on_hand[visits.item_index[rows]] > 0]
            if len(rows):
                prices[rows] = pricer.quote_prices(rows, visits.select_rows(rows))
                units[rows], levels = sample_outcomes(rows, prices[rows]), None
                if on_hand is not None:
                    levels = _deduct_inventory(on_hand, visits.item_index[rows], units[rows])
                    units[rows] = np.minimum(units[rows], levels)
                    pricer.void_quotes(rows[levels == 0])
                    rows, levels = rows[levels > 0], levels[levels > 0]
                regret += optimum.compute_regret(rows, prices[rows], levels)
                delays = business.sample_delays(delay_rng, prices[rows] / visits.list_price[rows], units[rows] > 0)
                for row, delay in zip(rows.tolist(), delays.tolist(), strict=True):
                    if np.isfinite(delay):
                        pending_rows[step + int(min(delay / step_days, max_delay_steps))].append(row)
            rows = np.array(pending_rows.pop(step, []), np.int64)
            pricer.record_outcomes(rows, prices[rows], units[rows])
    return RunResult(optimum.profit - regret, optimum.profit)


def _deduct_inventory(on_hand: IntArray, item_index: IntArray, demanded_units: FloatArray) -> IntArray:
    """Serve the visits in order from `on_hand`, and return the units that each of them found."""
    levels = np.empty(len(item_index), np.int64)
    for index, item in enumerate(item_index.tolist()):
        levels[index] = on_hand[item]
        on_hand[item] -= min(int(demanded_units[index]), on_hand[item])
    return levels
