"""A market's price rules and baseline price, applied to historical rows as the service applies them to requests."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray, KeyArray
from tldp_core.observations import Observations
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_pricing.amounts import scale_amount
from tldp_pricing.config import FileSource, Market
from tldp_pricing.config.conversion import compute_price_factor
from tldp_pricing.datasets import LoadedSource, ParsedTable
from tldp_pricing.quotes.constraints import find_nearest_index
from tldp_pricing.quotes.price_limits import ResolvedLimit, restrict_to_limits

LimitValues = Mapping[str, FloatArray]
"""Each row's value of the covariates that `price_limits` names, not clamped to their ranges; NaN if missing."""

_MAX_CACHED_ROWS = 10_000


class AllowedPrices(NamedTuple):
    """Each row's inclusive range of price indices, which is empty if its cost is too high, and its baseline price.

    `baseline_price` is the row's list price or else the market's baseline price; None if there is neither.
    """

    min_index: IntArray
    max_index: IntArray
    baseline_price: FloatArray | None

    def select_rows(self, rows: BoolArray | IntArray) -> "AllowedPrices":
        """Return the entries of the rows selected by a mask or an index array."""
        baseline_price = None if self.baseline_price is None else self.baseline_price[rows]
        return AllowedPrices(self.min_index[rows], self.max_index[rows], baseline_price)


def build_pricing_batch(rows: Observations, allowed: AllowedPrices, random_keys: KeyArray) -> PricingBatch:
    """Return a request for each of `rows`."""
    return PricingBatch(
        objective=create_profit_objective(rows.cost),
        min_index=allowed.min_index,
        max_index=allowed.max_index,
        random_key=random_keys,
        **rows.offers._asdict(),
    )


def read_limit_values(market: Market, config: FileSource, source: LoadedSource, table: ParsedTable) -> LimitValues:
    """Return the limit values of the loaded rows of `source`, which was read from `table`. `market` is resolved."""
    row_indices, values = np.searchsorted(table.line_numbers, source.line_numbers), {}
    for name in {limit.relative_to for limit in market.price_limits}:
        covariate, column_name = market.covariates[name], config.columns.get(name, name)
        if covariate.kind == "number" and table.has_column(column_name):
            factor = compute_price_factor(market, config) if covariate.is_money else 1.0
            values[name] = table.parse_numbers(column_name)[row_indices] * factor
    return values


def decode_limit_values(market: Market, rows: Observations) -> LimitValues:
    """Return the limit values that the encoded covariates of `rows` imply, which are clamped to their ranges."""
    return {
        name: covariate.bounds[0] + column * (covariate.bounds[1] - covariate.bounds[0])
        for (name, covariate), column in zip(market.covariates.items(), rows.covariates.T, strict=True)
        if covariate.kind == "number" and any(limit.relative_to == name for limit in market.price_limits)
    }


def apply_price_rules(market: Market, rows: Observations, limit_values: LimitValues) -> AllowedPrices:
    """Return the prices that `market` allows for each of `rows`, given its cost, list price and `limit_values`."""
    limits = [limit for limit in market.price_limits if limit.relative_to in limit_values]

    @lru_cache(maxsize=_MAX_CACHED_ROWS)
    def apply_to_row(gross_cost: float, list_price: float, *values: float) -> tuple[int, int, float]:
        resolved_limits = [
            ResolvedLimit(
                limit.relative_to,
                -math.inf if limit.min is None else scale_amount(value, limit.min),
                math.inf if limit.max is None else scale_amount(value, limit.max),
            )
            for limit, value in zip(limits, values, strict=True)
            if value > 0
        ]
        return _restrict_prices(market, gross_cost, list_price or None, resolved_limits)

    list_prices = np.zeros(len(rows)) if rows.list_price is None else np.nan_to_num(rows.list_price)
    columns = [rows.cost, list_prices, *(limit_values[limit.relative_to] for limit in limits)]
    results = map(apply_to_row, *(column.tolist() for column in columns))
    min_index, max_index, baseline_prices = map(np.array, zip(*results, strict=True))
    return AllowedPrices(min_index, max_index, None if np.isnan(baseline_prices).any() else baseline_prices)


def _restrict_prices(
    market: Market, gross_cost: float, list_price: float | None, limits: list[ResolvedLimit]
) -> tuple[int, int, float]:
    price_floor, baseline_price = market.compute_price_floor(gross_cost), list_price or market.baseline_price
    index_range = restrict_to_limits(market.price.find_item_range(list_price, price_floor), market.price, limits, [])
    if baseline_price is None:
        return *index_range, math.nan
    is_below_margin = market.min_margin is not None and baseline_price < (price_floor or 0.0)
    if index_range[0] <= index_range[1] and (
        is_below_margin or not all(each.allows_price(baseline_price) for each in limits)
    ):
        baseline_price = market.price.get_price(find_nearest_index(index_range, market, baseline_price))
    return *index_range, baseline_price
