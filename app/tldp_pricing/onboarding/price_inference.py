"""Infers a market's price range, step and cost from historical offers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray
from tldp_pricing.config import Prices
from tldp_pricing.config.prices import DEFAULT_STEP, MAX_LIST_PRICE_MULTIPLE, MAX_STEP_COUNT, MIN_STEP
from tldp_pricing.datasets.inference import remove_outliers


@dataclass(frozen=True)
class PriceInferenceSettings:
    """The tuning values of this module.

    Attributes:
        step_mantissas: The candidate steps within each power of ten, in descending order.
        min_step_count: The smallest number of steps that an inferred step must fit into the range.
        min_on_grid_fraction: The fraction of prices that must be on the grid of an inferred step.
        step_tolerance: The distance from a grid price, in steps, that counts as rounding error.
        max_float32_tolerance: The largest distance, in steps, that is attributed to storage as a 32-bit float.
        single_price_margin: The relative half-width of the range around a constant price.
        max_cost_range: The largest cost range, as a fraction of the highest price, that counts as a constant cost.
        max_isolated_fraction: The largest fraction of prices at one end of the range that can be entry errors.
        min_isolation_gap: Such prices are excluded if the gap to the others exceeds this fraction of their range.
        single_price_outlier_ratio: That gap, as a ratio, if all other prices are equal.
        max_relative_step: The largest step of a relative range, as a fraction of a cheap item's list price.
        tier_quantiles: The quantiles that define the price range of a tier's largest market.
        tier_price_ratio: A market joins a tier if its median price is within this factor of that range.
    """

    step_mantissas: tuple[float, ...] = (5, 2.5, 1)
    min_step_count: int = 4
    min_on_grid_fraction: float = 0.99
    step_tolerance: float = 1e-6
    max_float32_tolerance: float = 0.1
    single_price_margin: float = 0.1
    max_cost_range: float = 0.01
    max_isolated_fraction: float = 0.005
    min_isolation_gap: float = 0.3
    single_price_outlier_ratio: float = 3
    max_relative_step: float = 0.1
    tier_quantiles: tuple[float, float] = (0.05, 0.95)
    tier_price_ratio: float = 1.5


SETTINGS = PriceInferenceSettings()
_MIN_STEP_EXPONENT = round(math.log10(MIN_STEP))
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def infer_price_range(prices: FloatArray) -> Prices:
    """Return the range of `prices` without outliers, with the largest round step that fits almost all of them."""
    inliers = _remove_price_outliers(prices)
    min_price, max_price = _remove_float32_error(inliers.min()), _remove_float32_error(inliers.max())
    # The step is never finer than the currency unit or the cent in which the prices were set.
    resolution = next((step for step in (1.0, DEFAULT_STEP) if _is_on_grid(inliers, 0.0, step)), MIN_STEP)
    if math.isclose(min_price, max_price):
        margin = SETTINGS.single_price_margin * abs(min_price) or 1.0
        return _build_default_range(min_price - margin, max_price + margin, resolution)
    default_range = _build_default_range(min_price, max_price, resolution)
    origin = _find_grid_origin(inliers)
    default_step = default_range.step or DEFAULT_STEP
    for exponent in range(math.floor(math.log10(max_price - min_price)), _MIN_STEP_EXPONENT - 1, -1):
        for step in (float(f"{mantissa}e{exponent}") for mantissa in SETTINGS.step_mantissas):
            if step < default_step:
                return default_range
            is_round = _count_decimal_places(step) <= _count_decimal_places(default_step)
            has_enough_steps = (max_price - min_price) / step + SETTINGS.step_tolerance >= SETTINGS.min_step_count
            if is_round and has_enough_steps and _is_on_grid(inliers, origin, step):
                # The lowest or highest price can be an entry error that is off the grid.
                on_grid = inliers[_find_on_grid(inliers, origin, step)]
                min_price, max_price = _remove_float32_error(on_grid.min()), _remove_float32_error(on_grid.max())
                return Prices(min=float(f"{min_price:.14g}"), max=float(f"{max_price:.14g}"), step=step)
    return default_range


def infer_relative_range(prices: FloatArray, list_prices: FloatArray) -> Prices:
    """Return the range of the positive `prices` as multiples of `list_prices`, with their step and ending."""
    ratios = _remove_price_outliers(prices / list_prices)
    min_ratio = max(math.floor(100 * min(ratios.min(), 1) + SETTINGS.step_tolerance), 1) / 100
    max_ratio = min(math.ceil(100 * max(ratios.max(), 1) - SETTINGS.step_tolerance) / 100, MAX_LIST_PRICE_MULTIPLE)
    if min_ratio == max_ratio:
        min_ratio, max_ratio = 1 - SETTINGS.single_price_margin, 1 + SETTINGS.single_price_margin
    # Every item needs a grid price in its range, and most need several.
    lowest, cheap = np.quantile(list_prices, (0, 1 - SETTINGS.min_on_grid_fraction))
    max_step = min(lowest * (max_ratio - min_ratio), cheap * SETTINGS.max_relative_step)
    step, ending = _infer_shared_grid(prices, max_step)
    return Prices(min=min_ratio, max=max_ratio, step=step, ending=ending or None, relative_to="list_price")


def _infer_shared_grid(prices: FloatArray, max_step: float) -> tuple[float, float]:
    """Return the largest round step up to `max_step` that fits `prices`, and their remainder after that step."""
    origin = _find_grid_origin(prices)
    resolution = next((step for step in (1.0, DEFAULT_STEP) if _is_on_grid(prices, 0.0, step)), None)
    max_exponent = max(math.floor(math.log10(max_step)), _MIN_STEP_EXPONENT + 2)
    min_step = resolution or min(DEFAULT_STEP, 10.0 ** (max_exponent - 1))
    for exponent in range(max_exponent, round(math.log10(min_step)) - 1, -1):
        for step in (float(f"{mantissa}e{exponent}") for mantissa in SETTINGS.step_mantissas):
            is_round = _count_decimal_places(step) <= _count_decimal_places(min_step)
            if min_step < step <= max_step and is_round and _is_on_grid(prices, origin, step):
                return step, float(Decimal(repr(origin)) % Decimal(repr(step)))
    return min_step, 0.0


def _find_grid_origin(prices: FloatArray) -> float:
    """Return a most frequent price, which is unlikely to be an entry error."""
    values, counts = np.unique(prices, return_counts=True)
    modes = values[counts == counts.max()]
    return _remove_float32_error(modes[len(modes) // 2])


def _remove_price_outliers(prices: FloatArray) -> FloatArray:
    """Remove outliers on a log scale, because entry errors and test orders differ from real prices by a factor."""
    if prices.min() <= 0:
        return remove_outliers(prices)
    log_prices = np.log(prices)
    log_inliers = _remove_isolated_values(remove_outliers(log_prices))
    return prices.compress((log_prices >= log_inliers.min()) & (log_prices <= log_inliers.max()))


def _remove_isolated_values(values: FloatArray) -> FloatArray:
    """Return the log prices `values` without the few at either end that a wide gap separates from the others."""
    values, tail_count = np.sort(values), int(SETTINGS.max_isolated_fraction * len(values))
    width = values[-1 - tail_count] - values[tail_count]
    max_gap = SETTINGS.min_isolation_gap * width or math.log(SETTINGS.single_price_outlier_ratio)
    gap_indices = np.flatnonzero(np.diff(values) > max_gap) + 1
    start = gap_indices[gap_indices <= tail_count].max(initial=0)
    return values[start : gap_indices[gap_indices >= len(values) - tail_count].min(initial=len(values))]


def _remove_float32_error(price: float) -> float:
    """Return the shortest decimal that is equal to `price` as a 32-bit float: 0.59 for 0.5899999737739563.

    A whole number of cents is unchanged, because it may have more digits than a 32-bit float.
    """
    return float(price) if round(price, 2) == price else float(str(np.float32(price)))


def _is_on_grid(prices: FloatArray, origin: float, step: float) -> bool:
    """Return True if almost all `prices` differ from `origin` by a multiple of `step`, up to rounding error."""
    return bool(_find_on_grid(prices, origin, step).mean() >= SETTINGS.min_on_grid_fraction)


def _find_on_grid(prices: FloatArray, origin: float, step: float) -> BoolArray:
    step_counts = (prices - origin) / step
    float32_error = _FLOAT32_EPSILON * float(max(-prices.min(), prices.max())) / step
    tolerance = SETTINGS.step_tolerance + min(float32_error, SETTINGS.max_float32_tolerance)
    return np.asarray(np.abs(step_counts - step_counts.round()) < tolerance)


def _count_decimal_places(step: float) -> int:
    return -int(Decimal(repr(step)).normalize().as_tuple().exponent)


def _build_default_range(min_price: float, max_price: float, min_step: float) -> Prices:
    """Round the range outwards to a power of ten: `DEFAULT_STEP`, unless the range or `min_step` needs another."""
    step = min(DEFAULT_STEP, 10.0 ** math.floor(math.log10((max_price - min_price) / 10)))
    step = max(step, min_step, 10.0 ** math.ceil(math.log10(max(-min_price, max_price) / MAX_STEP_COUNT * 2)))
    min_multiple = math.floor(min_price / step + SETTINGS.step_tolerance)
    if min_price > 0:
        min_multiple = max(min_multiple, 1)
    max_multiple = max(min_multiple, math.ceil(max_price / step - SETTINGS.step_tolerance))
    decimal_places = _count_decimal_places(step)
    return Prices(
        min=round(min_multiple * step, decimal_places), max=round(max_multiple * step, decimal_places), step=step
    )


def infer_cost(costs: FloatArray, prices: Prices) -> float | Literal["request"]:
    """Return the maximum of `costs` if they are almost constant and below the highest of `prices`, or else "request".

    A single value for a varying cost would allow some quotes below their real cost.
    """
    if not costs.any():
        return 0.0
    if prices.relative_to:
        return "request" if np.ptp(costs) else _remove_float32_error(costs[0])
    inliers = remove_outliers(costs)
    is_constant = np.ptp(inliers) <= SETTINGS.max_cost_range * prices.highest_price
    max_cost = _remove_float32_error(inliers.max())
    return max_cost if is_constant and max_cost < prices.highest_price else "request"


def infer_baseline_price(history_prices: FloatArray, prices: Prices, cost: float | Literal["request"]) -> float | None:
    """Return the median of `history_prices`, limited to the part of `prices` that is not below `cost`.

    The result is None for a relative range, whose baseline is the list price.
    """
    if prices.relative_to:
        return None
    median_price = _remove_float32_error(np.quantile(history_prices, 0.5, method="lower"))
    min_index, _ = prices.find_index_range(None if cost == "request" or not cost else cost, None)
    return min(max(median_price, prices.get_price(min_index)), prices.highest_price)


def group_price_tiers(prices_by_market: Mapping[int, FloatArray]) -> list[list[int]]:
    """Partition the keys of `prices_by_market` into tiers with similar prices, which can share a price range."""
    ratio = SETTINGS.tier_price_ratio
    tiers: list[tuple[float, float, list[int]]] = []
    for market_code, prices in sorted(prices_by_market.items(), key=lambda item: -len(item[1])):
        median_price = float(np.median(prices))
        for min_price, max_price, market_codes in tiers:
            if min_price <= median_price <= max_price:
                market_codes.append(market_code)
                break
        else:
            lower, upper = np.quantile(prices, SETTINGS.tier_quantiles)
            tiers.append((min(lower / ratio, lower * ratio), max(upper / ratio, upper * ratio), [market_code]))
    return [market_codes for _, _, market_codes in tiers]
