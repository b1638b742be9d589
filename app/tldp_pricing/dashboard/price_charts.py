"""Charts of the prices in a market's recent quotes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing import charts
from tldp_pricing.config import Covariate, CovariateEncoder, Market, Prices
from tldp_pricing.dashboard.formatting import format_count, format_price, format_unit, get_level_names
from tldp_pricing.schemas import Record

MAX_PRICE_BINS = 28
COVARIATE_BIN_COUNT = 14
MAX_CHARTED_LEVELS = 8
_PRICE_UNITS = ((1e6, " in millions"), (1e3, " in thousands"))
_MAX_EXACT_LABEL_PRICE = 100
"""Bin labels from this price upward are rounded, to fit the axis."""
_QUANTILES = (0.5, 0.1, 0.9)
_QUANTILE_CAPTION = "Median, and the range of the middle 80%"


class QuoteSample(NamedTuple):
    """The quotes to plot, and a caption that describes their selection."""

    quotes: Sequence[Record]
    caption: str


def select_quote_sample(recent_quotes: Sequence[Record]) -> QuoteSample:
    """Return those of `recent_quotes` that the policy priced, or all of them if there are none.

    Holdout quotes all have the baseline price, so they would dominate the histogram.
    """
    if policy_quotes := [quote for quote in recent_quotes if quote.reason in ("policy", "held")]:
        return QuoteSample(policy_quotes, f"The last {format_count(len(policy_quotes), 'optimised quote')}")
    caption = f"The last {format_count(len(recent_quotes), 'quote')}, none of them optimised"
    return QuoteSample(recent_quotes, caption)


def plot_price_histogram(market: Market, sample: QuoteSample) -> charts.Chart:
    """Plot the number of quotes of `sample` in each price bin of `market`."""
    prices = _list_charted_prices(market, sample.quotes)
    edges = _compute_left_bin_edges(market, prices) if len(prices) else prices
    counts = np.bincount(np.searchsorted(edges, prices, side="right") - 1, minlength=len(edges))
    max_magnitude = np.abs(edges).max(initial=0)
    divisor, suffix = next((unit for unit in _PRICE_UNITS if max_magnitude >= 10 * unit[0]), (1, ""))
    labels = [
        charts.format_number(edge / divisor) if suffix or abs(edge) >= _MAX_EXACT_LABEL_PRICE else format_price(edge)
        for edge in edges
    ]
    x_label = (
        "Multiple of the list price" if market.price.relative_to else format_unit(f"Price{suffix}", market.currency)
    )
    return charts.plot_columns(
        labels, counts, title="Prices quoted", x_label=x_label, y_label=sample.caption, height=150
    )


def _list_charted_prices(market: Market, quotes: Sequence[Record]) -> FloatArray:
    """Return the prices of `quotes`; in a catalogue, as multiples of their list prices."""
    if market.price.relative_to:
        return np.array([quote.price / (quote.list_price or quote.price or 1) for quote in quotes])
    return np.array([quote.price for quote in quotes])


def _compute_left_bin_edges(market: Market, prices: FloatArray) -> FloatArray:
    """Return bins with equal numbers of grid prices, and one more for any `prices` below the grid or above it."""
    scale = Prices(min=market.price.min, max=market.price.max) if market.price.relative_to else market.price
    grid_size = scale.grid.size
    edges = [scale.get_price(index) for index in range(0, grid_size, math.ceil(grid_size / MAX_PRICE_BINS))]
    below_grid, above_grid = prices[prices < edges[0]], prices[prices > scale.highest_price]
    return np.unique([*edges, *(outliers.min() for outliers in (below_grid, above_grid) if len(outliers))])


def plot_price_by_covariate(
    market: Market, encoder: CovariateEncoder, covariate_name: str, quotes: Sequence[Record]
) -> charts.Chart:
    """Plot the price quantiles of `quotes` against `covariate_name`, omitting quotes in which it is missing."""
    covariate = market.covariates[covariate_name]
    covariate_index = list(market.covariates).index(covariate_name)
    encoded_values = np.array([encoder.encode_stored(quote.covariates)[covariate_index] for quote in quotes])
    is_present = ~np.isnan(encoded_values)
    prices = _list_charted_prices(market, quotes)
    title = f"{'Multiple of the list price' if market.price.relative_to else 'Price'} by {covariate_name}"
    title = format_unit(title, None if market.price.relative_to else market.currency)
    plot_quantiles = _plot_quantiles_by_level if get_level_names(covariate) else _plot_quantiles_by_bin
    return plot_quantiles(title, covariate_name, covariate, encoded_values[is_present], prices[is_present])


def _plot_quantiles_by_level(
    title: str, covariate_name: str, covariate: Covariate, level_codes: FloatArray, prices: FloatArray
) -> charts.Chart:
    unique_codes, counts = np.unique(level_codes, return_counts=True)
    frequent_codes = np.sort(unique_codes[np.argsort(-counts, kind="stable")[:MAX_CHARTED_LEVELS]])
    median, lower, upper = _compute_quantiles([prices[level_codes == code] for code in frequent_codes])
    level_names = get_level_names(covariate)
    labels = [level_names[int(code)] for code in frequent_codes]
    caption = _QUANTILE_CAPTION
    if len(unique_codes) > MAX_CHARTED_LEVELS:
        caption += f", for the {MAX_CHARTED_LEVELS} most frequent levels"
    return charts.plot_bars(labels, median, lower=lower, upper=upper, title=title, unit=caption)


def _plot_quantiles_by_bin(
    title: str, covariate_name: str, covariate: Covariate, normalized_values: FloatArray, prices: FloatArray
) -> charts.Chart:
    probabilities = np.linspace(0, 1, COVARIATE_BIN_COUNT + 1)[1:-1]
    edges = np.quantile(normalized_values, probabilities, method="lower") if len(prices) else np.empty(0)
    bin_indices = np.searchsorted(edges, normalized_values)
    bin_masks = [bin_indices == index for index in np.unique(bin_indices)]
    lower, upper = covariate.bounds
    bin_means = [lower + (upper - lower) * normalized_values[mask].mean() for mask in bin_masks]
    series = charts.Series("", bin_means, *_compute_quantiles([prices[mask] for mask in bin_masks]))
    return charts.plot_lines([series], title=title, x_label=covariate_name, y_label=_QUANTILE_CAPTION, height=220)


def _compute_quantiles(groups: Sequence[FloatArray]) -> tuple[FloatArray, FloatArray, FloatArray]:
    median, lower, upper = np.array([np.quantile(group, _QUANTILES) for group in groups]).reshape(-1, 3).T
    return median, lower, upper
