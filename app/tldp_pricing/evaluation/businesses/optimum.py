"""The optimal policy of a scenario. It knows the demand and every future visit, so no real policy can match it."""

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.businesses.definition import Business, Scenario
from tldp_pricing.evaluation.businesses.outcomes import compute_outcome_probabilities

_PRICE_COUNT = 81


class Optimum:
    """Solves `scenario`, with inventory by dynamic programming over each item's visits.

    A policy's expected profit is `profit` minus the expected sum of its regrets. That estimate has far less variance
    than realised profit.

    Attributes:
        profit: The optimal expected profit over the visits after the history.
    """

    def __init__(self, business: Business, scenario: Scenario) -> None:
        self._business, self._scenario = business, scenario
        visits, rows = scenario.visits, np.arange(scenario.history_count, len(scenario.visits))
        prices = visits.list_price[rows, None] * np.linspace(*business.relative_bounds, _PRICE_COUNT)
        demand, margins = business.compute_demand(scenario, rows, prices), prices - visits.cost[rows, None]
        self._best_profits = np.r_[np.zeros(scenario.history_count), (demand * margins).max(axis=1)]
        self.profit = float(self._best_profits.sum())
        # By row: the optimal profit from each inventory level, before and after the visit.
        self._values: dict[int, tuple[FloatArray, FloatArray]] = {}
        if inventory := scenario.inventory:
            item_values = [np.zeros(units + 1) for units in inventory.units]
            for index, row in reversed(list(enumerate(rows.tolist()))):
                next_values = item_values[item := visits.item_index[row]]
                levels = np.arange(len(next_values))
                item_values[item] = self._evaluate_prices(demand[index], margins[index], next_values, levels).max(
                    axis=0
                )
                self._values[row] = item_values[item], next_values
            self.profit = float(sum(values[-1] for values in item_values))

    def compute_regret(self, rows: IntArray, prices: FloatArray, units_on_hand: IntArray | None) -> float:
        """Return the expected profit lost by quoting `prices` to `rows` and acting optimally afterwards.

        `units_on_hand` has the item's inventory at each of `rows`, and is None without inventory.
        """
        demand = self._business.compute_demand(self._scenario, rows, prices[:, None])
        margins = (prices - self._scenario.visits.cost[rows])[:, None]
        if units_on_hand is None:
            return float(self._best_profits[rows].sum() - (demand * margins).sum())
        regret = 0.0
        for row, row_demand, margin, level in zip(rows.tolist(), demand, margins, units_on_hand[:, None], strict=True):
            values, next_values = self._values[row]
            regret += (values[level] - self._evaluate_prices(row_demand, margin, next_values, level)).item()
        return regret

    def _evaluate_prices(
        self, demand: FloatArray, margins: FloatArray, next_values: FloatArray, levels: IntArray
    ) -> FloatArray:
        """Return the profit of one visit plus `next_values`, with the shape (prices, inventory levels)."""
        probabilities = compute_outcome_probabilities(self._business, demand)
        units_sold = np.minimum(np.arange(probabilities.shape[1])[:, None], levels)
        future_profit = probabilities @ next_values[levels - units_sold]
        return np.asarray(margins[:, None] * (probabilities @ units_sold.astype(np.float64)) + future_profit)
