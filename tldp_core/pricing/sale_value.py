"""The expected profit of one unit sold, as a function of its price, cost, covariates and item.

A Bayesian linear regression explains the difference between the reported profit and the margin, so its prior mean is
the margin itself. The result is quadratic in the price, and therefore an `Objective`. Amounts are divided by the list
price in a catalogue. docs/objectives.md describes the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray, KeyArray
from tldp_core.observations import Observations, Source, concatenate_observations
from tldp_core.offers import NO_KEY, Offers
from tldp_core.pricing.objective import Objective


@dataclass(frozen=True)
class SaleValueSettings:
    """The data, the prior and the exploration. Each prior is a standard deviation over that of the differences.

    Attributes:
        tolerance: A difference below this fraction of the price is rounding, and no evidence of reported profit.
        max_rows: The limit on the sales that are used from the market and from each source.
        own_source_weight: The market's own history counts for at most this many sales.
        related_source_weight: Any other source counts for at most this many sales.
        outlier_factor: A difference is omitted if it exceeds both this multiple of the largest recurring difference,
        outlier_price_factor: and this multiple of the price. Large losses that recur, such as defaults, are kept.
        price_width: The unit of the standardised price, as a fraction of the mean price.
        prior_scales: The initial prior of each group of coefficients, in the order of the group constants.
        prior_strength: The number of coefficients that an initial prior counts for when the priors are estimated.
        max_indicators: Rarer levels get no coefficient.
        max_nonlinear_covariates: Only this many covariates get nonlinear terms and interactions.
        sample_count: The number of posterior samples.
        sample_scale: The fraction of a posterior sample's deviation that a price responds to.
    """

    tolerance: float = 0.002
    max_rows: int = 20_000
    own_source_weight: float = 5_000
    related_source_weight: float = 200
    outlier_factor: float = 5.0
    outlier_price_factor: float = 10.0
    price_width: float = 0.25
    prior_scales: tuple[float, ...] = (1.0, 1.0, 0.4, 0.1, 0.2, 0.05, 0.05)
    prior_strength: float = 2.0
    max_indicators: int = 60
    max_nonlinear_covariates: int = 8
    sample_count: int = 32
    sample_scale: float = 0.9


SETTINGS = SaleValueSettings()

_INTERCEPT, _MARGIN, _SLOPE, _CURVATURE, _MAIN_EFFECT, _NONLINEAR_EFFECT, _SLOPE_EFFECT = range(7)
"""The groups of coefficients. The first four have one each, at the same index, and a fixed prior."""
_MAX_SCORE = 3.0
_HINGES = (-1.0, 0.0, 1.0)
_MISSING_LEVEL = -1.0
_MIN_INDICATOR_ROWS = 5
_ITERATION_COUNT = 12


class _Encoding(NamedTuple):
    """The features of an offer. Its inputs are the covariates, the relative cost, and the inverse of the price unit."""

    numeric_inputs: IntArray
    means: FloatArray
    stds: FloatArray
    indicator_inputs: IntArray
    indicator_levels: FloatArray
    indicator_means: FloatArray

    def compute_features(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the main features, which also affect the price slope, and the nonlinear features."""
        scores = np.nan_to_num((inputs[:, self.numeric_inputs] - self.means) / self.stds).clip(-_MAX_SCORE, _MAX_SCORE)
        levels = np.nan_to_num(inputs[:, self.indicator_inputs], nan=_MISSING_LEVEL)
        main = np.hstack([scores, (levels == self.indicator_levels) - self.indicator_means])
        count = SETTINGS.max_nonlinear_covariates
        pairs = np.array(list(combinations(range(min(main.shape[1], count)), 2)), np.int64).reshape(-1, 2)
        hinges = [np.abs(scores[:, :count] - hinge) - 1 for hinge in _HINGES]
        return main, np.hstack([main[:, pairs[:, 0]] * main[:, pairs[:, 1]], *hinges])


class SaleValueModel(NamedTuple):
    """The fitted difference between the value of a unit and its margin.

    Attributes:
        is_relative: Whether amounts are divided by the list price.
        mean_price: The centre of the standardised price.
        encoding: The features.
        coefficients: The posterior mean in row 0, and a posterior sample in each other row.
        item_keys: The items that have an effect, ascending.
        item_effects: Their additions to the intercept.
    """

    is_relative: bool
    mean_price: float
    encoding: _Encoding
    coefficients: FloatArray
    item_keys: IntArray
    item_effects: FloatArray

    def adjust_objective(self, offers: Offers, profit: Objective, random_key: KeyArray | None = None) -> Objective:
        """Return the value of a unit of each of `offers`, given the objective `profit` of price minus cost.

        With `random_key`, each offer gets a posterior sample instead of the posterior mean.
        """
        units = _get_price_units(offers, is_relative=self.is_relative)
        main, nonlinear = self.encoding.compute_features(_stack_inputs(offers, profit.unit_cost, units))
        samples = np.zeros(len(units), np.int64)
        if random_key is not None:
            samples += 1 + (random_key % np.uint64(len(self.coefficients) - 1)).astype(np.int64)
        coefficients = self.coefficients[samples]
        slope_start = _MAIN_EFFECT + main.shape[1] + nonlinear.shape[1]
        level_effects = np.hstack([main, nonlinear]) * coefficients[:, _MAIN_EFFECT:slope_start]
        level = coefficients[:, _INTERCEPT] + level_effects.sum(axis=1) + self._get_item_effects(offers)
        slope = coefficients[:, _SLOPE] + (main * coefficients[:, slope_start:]).sum(axis=1)
        # Expand the polynomial in the standardised price, (price / units - mean_price) / width.
        width, center = SETTINGS.price_width * self.mean_price, 1 / SETTINGS.price_width
        curvature, margin_factor = coefficients[:, _CURVATURE], 1 + coefficients[:, _MARGIN] / self.mean_price
        return Objective(
            margin_factor * profit.unit_cost - units * (level - slope * center + curvature * center**2),
            margin_factor * profit.revenue_factor + (slope - 2 * curvature * center) / width,
            margin_factor * profit.quadratic_factor + curvature / (units * width**2),
        )

    def _get_item_effects(self, offers: Offers) -> FloatArray | float:
        if offers.item_key is None or not len(self.item_keys):
            return 0.0
        indices = np.searchsorted(self.item_keys, offers.item_key).clip(max=len(self.item_keys) - 1)
        return np.where(self.item_keys[indices] == offers.item_key, self.item_effects[indices], 0.0)


def fit_sale_value(
    observations: Observations, sources: Sequence[Source], level_counts: Sequence[int], *, is_relative: bool
) -> SaleValueModel | None:
    """Return the model of the reported profits, or None if none of them differs from its margin."""
    parts = [_select_sales(observations, np.inf, is_relative=is_relative)]
    for source in sources:
        max_weight = SETTINGS.own_source_weight if source.is_target_history else SETTINGS.related_source_weight
        parts.append(_select_sales(source.observations, max_weight, is_relative=is_relative))
    sales = concatenate_observations(parts)
    if not _differs_from_margin(sales).any():
        return None
    units = _get_price_units(sales.offers, is_relative=is_relative)
    prices, differences = sales.price / units, _compute_differences(sales) / units
    weights = sales.outcome * (1.0 if sales.weight is None else sales.weight) / sales.outcome.mean()
    inputs, mean_price = _stack_inputs(sales.offers, sales.cost, units), float(np.average(prices, weights=weights))
    encoding = _fit_encoding(inputs, level_counts)
    main, nonlinear = encoding.compute_features(inputs)
    scores = (prices / mean_price - 1) / SETTINGS.price_width
    margins = (prices - sales.cost / units) / mean_price
    design = np.column_stack([np.ones(len(sales)), margins, scores, scores**2, main, nonlinear, main * scores[:, None]])
    groups = np.repeat(range(_SLOPE_EFFECT + 1), [1, 1, 1, 1, main.shape[1], nonlinear.shape[1], main.shape[1]])
    coefficients = _sample_posterior(design, differences, weights, groups)
    if coefficients[0, _CURVATURE] > 0:
        # A convex value would be extrapolated to ever higher prices on no evidence.
        design[:, _CURVATURE] = 0
        coefficients = _sample_posterior(design, differences, weights, groups)
        coefficients[:, _CURVATURE] = 0
    item_effects = _fit_item_effects(sales.item_key, differences - design @ coefficients[0], weights)
    return SaleValueModel(is_relative, mean_price, encoding, coefficients, *item_effects)


def _select_sales(observations: Observations, max_weight: float, *, is_relative: bool) -> Observations:
    """Return the latest sales with a usable profit, whose weights sum to at most `max_weight`."""
    if observations.profit is None:
        return observations.select_rows(slice(0))
    has_profit, is_sale = np.isfinite(observations.profit), observations.outcome > 0
    is_usable = has_profit & is_sale & (observations.price > 0)
    is_usable &= _get_price_units(observations.offers, is_relative=is_relative) > 0
    rows = np.flatnonzero(is_usable)[-SETTINGS.max_rows :]
    if not len(rows):
        return observations.select_rows(rows)
    # An amount that every offer incurs, sold or not, does not depend on the price.
    no_sale_profit = np.nan_to_num(observations.profit[~is_sale]).sum() / max(np.count_nonzero(~is_sale), 1)
    weights = np.ones(len(rows)) if observations.weight is None else observations.weight[rows]
    sales = replace(
        observations.select_rows(rows),
        profit=observations.profit[rows] - no_sale_profit,
        weight=weights * min(max_weight / len(rows), 1),
    )
    sizes = np.abs(_compute_differences(sales)) / sales.price
    recurring_size = np.sort(sizes)[-min(3 + len(sizes) // 500, len(sizes))]
    return sales.select_rows(sizes <= max(SETTINGS.outlier_factor * recurring_size, SETTINGS.outlier_price_factor))


def _compute_differences(sales: Observations) -> FloatArray:
    """Return the profit per unit minus the margin."""
    if sales.profit is None:
        return np.zeros(len(sales))
    return sales.profit / sales.outcome - (sales.price - sales.cost)


def _differs_from_margin(sales: Observations) -> BoolArray:
    return np.abs(_compute_differences(sales)) > SETTINGS.tolerance * sales.price


def _get_price_units(offers: Offers, *, is_relative: bool) -> FloatArray:
    return offers.list_price if is_relative and offers.list_price is not None else np.ones(len(offers.covariates))


def _stack_inputs(offers: Offers, unit_cost: FloatArray, price_units: FloatArray) -> FloatArray:
    """The inverse of the price unit represents a fixed amount per sale, such as a shipping cost."""
    return np.column_stack([offers.covariates, unit_cost / price_units, 1 / price_units])


def _fit_encoding(inputs: FloatArray, level_counts: Sequence[int]) -> _Encoding:
    numeric, indicators = [], []
    for index, column in enumerate(inputs.T):
        values = column[~np.isnan(column)]
        indicators.append((len(column) - len(values), index, _MISSING_LEVEL))
        if index < len(level_counts) and level_counts[index]:
            levels, counts = np.unique(values, return_counts=True)
            indicators += [(count, index, level) for level, count in zip(levels, counts, strict=True)]
        elif len(values) and values.std() > 1e-9 * np.abs(values).max():
            numeric.append((index, values.mean(), values.std()))
    frequent = sorted((each for each in indicators if _MIN_INDICATOR_ROWS <= each[0] < len(inputs)), reverse=True)
    numeric_inputs, means, stds = np.array(numeric).reshape(-1, 3).T
    row_counts, indicator_inputs, indicator_levels = np.array(frequent[: SETTINGS.max_indicators]).reshape(-1, 3).T
    return _Encoding(
        numeric_inputs.astype(np.int64),
        means,
        stds,
        indicator_inputs.astype(np.int64),
        indicator_levels,
        row_counts / len(inputs),
    )


def _sample_posterior(design: FloatArray, targets: FloatArray, weights: FloatArray, groups: IntArray) -> FloatArray:
    """Return the rows of `SaleValueModel.coefficients`. The noise and the priors are estimated by MacKay's updates."""
    scale = np.sqrt(np.average(targets**2, weights=weights))
    targets, weighted_design = targets / scale, design * weights[:, None]
    gram, moments, total_weight = weighted_design.T @ design, weighted_design.T @ targets, weights.sum()
    initial_variances, strength = np.array(SETTINGS.prior_scales) ** 2, SETTINGS.prior_strength
    variances, noise_variance = initial_variances.copy(), 1.0
    for _ in range(_ITERATION_COUNT):
        covariance = np.linalg.inv(gram / noise_variance + np.diag(1 / variances[groups]))
        mean = covariance @ moments / noise_variance
        determined = 1 - np.diag(covariance) / variances[groups]
        squared_error = max(total_weight - 2 * mean @ moments + mean @ gram @ mean, 0.0)
        noise_variance = (squared_error + 1) / (max(total_weight - determined.sum(), 0.0) + 1)
        squares, counts = (np.bincount(groups, values, len(variances)) for values in (mean**2, determined))
        variances[_MAIN_EFFECT:] = ((squares + strength * initial_variances) / (counts + strength))[_MAIN_EFFECT:]
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    normals = np.random.default_rng(len(targets)).standard_normal((SETTINGS.sample_count // 2, len(mean)))
    deviations = SETTINGS.sample_scale * (normals * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    coefficients: FloatArray = scale * np.vstack([mean, mean + deviations, mean - deviations])
    return coefficients


def _fit_item_effects(
    item_key: IntArray | None, residuals: FloatArray, weights: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the items and their mean `residuals`, shrunk by a random effects analysis of variance."""
    if item_key is not None:
        keys, indices = np.unique(item_key, return_inverse=True)
        totals = np.bincount(indices, weights)
        means = np.bincount(indices, weights * residuals) / totals
        if len(residuals) > len(keys) > 1:
            noise_variance = weights @ (residuals - means[indices]) ** 2 / (len(residuals) - len(keys))
            item_variance = (totals @ means**2 - len(keys) * noise_variance) / totals.sum()
            if item_variance > 0:
                effects = means * item_variance / (item_variance + noise_variance / totals)
                return keys[keys != NO_KEY], effects[keys != NO_KEY]
    return np.empty(0, np.int64), np.empty(0)
