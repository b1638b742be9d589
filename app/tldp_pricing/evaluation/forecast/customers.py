"""A weighted sample of a source's rows, as the requests that the launched market would receive."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray, KeyArray
from tldp_core.observations import Observations
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import Objective, compute_unit_value, create_profit_objective
from tldp_pricing.config import Market
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.forecast.inputs import LaunchPeriod
from tldp_pricing.evaluation.price_rules import AllowedPrices, LimitValues, apply_price_rules, build_pricing_batch

SAMPLE_SIZE = 300
_MAX_SAMPLE_ROWS = 1_500
"""A sample of large choice sets has fewer than `SAMPLE_SIZE` customers, so that it has about this many rows."""
_DAY_SECONDS = 86_400
_WEEK_DAYS = 7
_YEAR_SECONDS = 52 * _WEEK_DAYS * _DAY_SECONDS
"""A whole number of weeks, so that a shift by it preserves the hour, the weekday and approximately the season."""


@dataclass(frozen=True)
class CustomerSample:
    """The `rows` of a sample, with the launch's costs and times.

    Attributes:
        sets: The rows of each customer.
        set_weights: The weight of each customer. They sum to 1.
        unit_profit: The profit of a unit sold, including tax. It differs from the margin if the source reports profit.
        unpriceable_fraction: The fraction of the customers with a row that has no allowed price. They are omitted.
    """

    market: Market
    rows: Observations
    sets: ChoiceSets
    set_weights: FloatArray
    allowed: AllowedPrices
    unit_profit: Objective
    unpriceable_fraction: float

    @property
    def weights(self) -> FloatArray:
        """The weight of each row's customer, so that a weighted sum over the rows is an amount per customer."""
        return self.sets.repeat_by_row(self.set_weights)

    def compute_row_mean(self, values: FloatArray | BoolArray) -> float:
        """Return the weighted mean of `values`, which has one entry per row."""
        return float(np.average(values, weights=self.weights))

    def compute_margins(self, prices: FloatArray) -> FloatArray:
        """Return the profit per unit of outcome, excluding tax, at `prices`, whose last axis is that of the rows."""
        is_revenue = self.market.outcome == "revenue"
        margins: FloatArray = np.ones_like(prices) if is_revenue else compute_unit_value(prices, *self.unit_profit)
        return margins / (1 + self.market.tax_rate)

    def build_batch(self, indices: IntArray, random_keys: KeyArray) -> PricingBatch:
        """Return a request for each of the rows at `indices`."""
        return build_pricing_batch(self.rows.select_rows(indices), self.allowed.select_rows(indices), random_keys)


def sample_customers(
    market: Market, model: ObjectivePolicy, rows: Observations, limit_values: LimitValues, sizes: FloatArray
) -> CustomerSample:
    """Return a systematic sample of the choice sets of `rows`, in which a set's probability increases with `sizes`.

    With expected revenues as `sizes`, a few hundred rows represent even a catalogue with a few best sellers.
    """
    source_sets = ChoiceSets.from_rows(rows)
    sizes, sample_size = (
        source_sets.sum_by_set(sizes),
        min(SAMPLE_SIZE, _MAX_SAMPLE_ROWS * len(source_sets) // len(rows)),
    )
    order = np.argsort(sizes, kind="stable")
    scores = sizes + (sizes.mean() or 1.0)
    positions = (np.arange(sample_size) + 0.5) / sample_size * scores.sum()
    set_indices = order[np.searchsorted(scores[order].cumsum(), positions)]
    indices, sets = source_sets.select_sets(set_indices)
    sample, weights = replace(rows.select_rows(indices), set_key=sets.keys), 1 / scores[set_indices]
    if market.cost != "request":
        sample = replace(sample, cost=np.full(len(sample), market.default_gross_cost))
    allowed = apply_price_rules(market, sample, {name: values[indices] for name, values in limit_values.items()})
    mask = sets.sum_by_set(allowed.min_index > allowed.max_index) == 0
    indices, sets = sets.select_sets(mask)
    sample = sample.select_rows(indices)
    return CustomerSample(
        market=market,
        rows=sample,
        sets=sets,
        set_weights=weights[mask] / weights[mask].sum(),
        allowed=allowed.select_rows(indices),
        unit_profit=model.predict_profit_objective(sample.offers, create_profit_objective(sample.cost)),
        unpriceable_fraction=float(weights[~mask].sum() / weights.sum()),
    )


def move_to_launch(
    local_times: FloatArray, history_end: float, period: LaunchPeriod | None, rng: np.random.Generator
) -> FloatArray:
    """Return `local_times` moved into `period` or, if it is None, into the 52 weeks after `history_end`.

    Each time keeps its hour and, if `period` has all weekdays, its weekday. NaN stays NaN.
    """
    if period is None:
        return np.asarray(local_times + _YEAR_SECONDS * (1 + np.floor((history_end - local_times) / _YEAR_SECONDS)))
    start = (period.start_date - date(1970, 1, 1)).days * _DAY_SECONDS
    offsets = (local_times - start) % (min(period.day_count, _WEEK_DAYS) * _DAY_SECONDS)
    week_counts = np.ceil((period.day_count - offsets // _DAY_SECONDS) / _WEEK_DAYS)
    week_indices = np.floor(rng.random(len(offsets)) * week_counts)
    return np.asarray(start + offsets + week_indices * _WEEK_DAYS * _DAY_SECONDS)
