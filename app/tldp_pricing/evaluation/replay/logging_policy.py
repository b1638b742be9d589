"""An estimate of the policy that set the logged prices: its customer segments, price support and propensities."""

from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.replay.boosting import LIGHTGBM_PARAMETERS, find_categorical_columns, fit_trees
from tldp_pricing.evaluation.replay.folds import FOLD_COUNT, Folds

_SEGMENT_TREE_PARAMETERS = LIGHTGBM_PARAMETERS | {
    "num_leaves": 16,
    "min_data_in_leaf": 100,
    "max_bin": 255,
    "cat_l2": 0,
    "cat_smooth": 0,
}
_MIN_SPLIT_GAIN = 12
"""The minimum gain of a split between segments, in units of the residual variance of the price."""
_MAX_UNEXPLAINED_FRACTION = 0.99
"""If the features leave at least this fraction of the price variance unexplained, all rows form one segment."""
_SUPPORT_TAIL_FRACTION = 0.005
"""This fraction of a segment's prices, at each end, is excluded from its support."""
_SUPPORT_TOLERANCE = 0.03
"""A price outside the support by at most this fraction of its width counts as supported."""
_ROUNDING_TOLERANCE = 1e-9
_BIN_COUNT_EXPONENT = 0.2
"""A segment of n rows has n ** 0.2 price bins, the usual bandwidth rate of a local linear estimator."""
_MAX_BIN_WIDTH_IN_STDS = 5
"""Bounds a bin's price variance from below, so that a few outliers beside one common price get no extreme weights."""


@dataclass(frozen=True)
class LoggingPolicy:
    """The estimated logging policy. Each array has one entry per row of the log.

    Attributes:
        price: The logged price.
        expected_price: The expected logged price, given the row's covariates and cost.
        segment_index: The row's segment. The rows of a segment have similar price distributions.
        min_price: The lower end of the price support of the row's segment.
        max_price: The upper end of that support.
        sets: The choice sets of the rows.
    """

    price: FloatArray
    expected_price: FloatArray
    segment_index: IntArray
    min_price: FloatArray
    max_price: FloatArray
    sets: ChoiceSets

    @property
    def unexplained_variance_fraction(self) -> float:
        """The fraction of the price variance that covariates and cost do not explain."""
        return float(np.var(self.price - self.expected_price) / np.var(self.price)) if np.ptp(self.price) else 0.0

    def is_outside_support(self, prices: FloatArray) -> BoolArray:
        """Return, for each row, whether its entry in `prices` is outside the support of its segment.

        In a choice set, so is a price that differs from the set's other prices by more than logged prices do.
        """
        tolerance = _SUPPORT_TOLERANCE * (self.max_price - self.min_price) + _ROUNDING_TOLERANCE * np.abs(prices)
        is_outside = (prices < self.min_price - tolerance) | (prices > self.max_price + tolerance)
        if self.sets.has_competition:
            max_contrast = np.quantile(self._compute_contrasts(self.price), 1 - 2 * _SUPPORT_TAIL_FRACTION)
            is_outside |= self._compute_contrasts(prices) > max_contrast + tolerance
        return is_outside

    def compute_importance_weights(self, prices: FloatArray) -> FloatArray:
        """Return each row's weight in an estimate of the outcomes at `prices` from the logged outcomes.

        Hardly any logged choice set matches in all prices, so its rows share the pseudoinverse weight (Swaminathan
        et al. 2017). That is unbiased for a quantity that is a sum of functions of one price each.
        """
        is_supported = ~self.is_outside_support(prices)
        weights = self._compute_marginal_weights(prices) * is_supported
        if not self.sets.has_competition:
            return weights
        supported_counts = self.sets.sum_by_row(is_supported)
        # Prices that moved together in the log carry the same information, which must be counted once.
        redundancy = 1 + np.maximum(supported_counts - 1, 0) * self._estimate_set_correlation()
        return np.asarray((supported_counts > 0) + (self.sets.sum_by_row(weights) - supported_counts) / redundancy)

    def _compute_contrasts(self, prices: FloatArray) -> FloatArray:
        """Return the distance of each price's deviation from `expected_price` to the mean deviation in its set."""
        deviations = prices - self.expected_price
        return np.asarray(
            np.abs(deviations - self.sets.repeat_by_row(self.sets.sum_by_set(deviations) / self.sets.sizes))
        )

    def _estimate_set_correlation(self) -> float:
        """Return the correlation, clipped to [0, 1], of the unexplained parts of two logged prices in one set."""
        sets, deviations = self.sets, self.price - self.expected_price
        pair_products = np.sum(sets.sum_by_set(deviations) ** 2) - deviations @ deviations
        return float(np.clip(pair_products / ((sets.sizes - 1) @ sets.sum_by_set(deviations**2) or 1.0), 0, 1))

    def _compute_marginal_weights(self, prices: FloatArray) -> FloatArray:
        """Return each row's inverse propensity weight, or 0 if `prices` is not in the bin of its logged price."""
        weights = np.zeros(len(prices))
        for segment in np.unique(self.segment_index):
            segment_rows = np.flatnonzero(self.segment_index == segment)
            edges = _compute_bin_edges(self.price[segment_rows])
            logged_bins = np.searchsorted(edges, self.price[segment_rows])
            target_bins = np.searchsorted(edges, prices[segment_rows])
            for bin_index in range(len(edges) + 1):
                bin_rows = segment_rows[logged_bins == bin_index]
                is_match = target_bins[logged_bins == bin_index] == bin_index
                local_weights = _compute_local_linear_weights(self.price[bin_rows], prices[bin_rows])
                weights[bin_rows] = is_match * len(segment_rows) / len(bin_rows) * local_weights
        return weights


def fit_logging_policy(
    features: FloatArray, level_counts: tuple[int, ...], prices: FloatArray, folds: Folds, sets: ChoiceSets
) -> LoggingPolicy:
    """Regress the logged `prices` on `features`, whose categorical columns have non-zero `level_counts`."""
    expected_price, segment_index = np.full(len(prices), prices.mean()), np.zeros(len(prices), np.int64)
    if features.shape[1] and np.ptp(prices):
        standardized_prices = (prices - prices.mean()) / prices.std()
        trees = fit_trees(
            features,
            standardized_prices,
            folds,
            initial_scores=np.zeros((len(prices), FOLD_COUNT)),
            objective="l2",
            level_counts=level_counts,
        )
        predictions = trees.predict(features, folds.fold_index)
        if np.var(standardized_prices - predictions) < _MAX_UNEXPLAINED_FRACTION:
            expected_price = expected_price + predictions * prices.std()
            segment_index = _assign_segments(features, level_counts, predictions, standardized_prices)
    quantiles = [_SUPPORT_TAIL_FRACTION, 1 - _SUPPORT_TAIL_FRACTION]
    supports = np.array(
        [
            np.quantile(prices[segment_index == segment], quantiles, method="nearest")
            for segment in range(segment_index.max() + 1)
        ]
    )
    min_price, max_price = supports[segment_index].T
    return LoggingPolicy(prices, expected_price, segment_index, min_price, max_price, sets)


def _assign_segments(
    features: FloatArray, level_counts: tuple[int, ...], predictions: FloatArray, standardized_prices: FloatArray
) -> IntArray:
    """Return each row's leaf in one tree, which can split on a covariate or on the boosted `predictions`."""
    import lightgbm

    features = np.column_stack([features, predictions])
    min_gain = _MIN_SPLIT_GAIN * float(np.var(standardized_prices - predictions))
    dataset = lightgbm.Dataset(
        features, standardized_prices, categorical_feature=find_categorical_columns(level_counts)
    )
    tree = lightgbm.train(_SEGMENT_TREE_PARAMETERS | {"min_gain_to_split": min_gain}, dataset, num_boost_round=1)
    leaf_indices = np.asarray(tree.predict(features, pred_leaf=True, num_threads=1)).ravel()
    return np.unique(leaf_indices, return_inverse=True)[1].astype(np.int64)


def _compute_local_linear_weights(logged_prices: FloatArray, target_prices: FloatArray) -> FloatArray:
    """Return weights with which a bin estimates the outcome at `target_prices` instead of at its mean price."""
    min_price, mean_price, max_price = logged_prices.min(), logged_prices.mean(), logged_prices.max()
    if min_price == max_price:
        return np.ones(len(logged_prices))
    variance = max(logged_prices.var(), (max_price - min_price) ** 2 / _MAX_BIN_WIDTH_IN_STDS**2)
    target_offsets = target_prices.clip(min_price, max_price) - mean_price
    return np.asarray(1 + target_offsets * (logged_prices - mean_price) / variance)


def _compute_bin_edges(prices: FloatArray) -> FloatArray:
    """Return the inner edges of approximately equal-frequency bins, each midway between two observed `prices`."""
    distinct_prices = np.unique(prices)
    bin_count = max(round(len(prices) ** _BIN_COUNT_EXPONENT), 2)
    quantiles = np.quantile(prices, np.arange(1, bin_count) / bin_count, method="lower")
    # A price that fills a whole bin gets an edge on both sides, so a list price is not pooled with rare discounts.
    values, counts = np.unique(quantiles, return_counts=True)
    lower_indices = np.union1d(
        np.searchsorted(distinct_prices, values), np.searchsorted(distinct_prices, values[counts > 1]) - 1
    )
    lower_indices = lower_indices[(lower_indices >= 0) & (lower_indices < len(distinct_prices) - 1)]
    return np.asarray((distinct_prices[lower_indices] + distinct_prices[lower_indices + 1]) / 2)
