"""The outcome model, which predicts and simulates each logged customer's response to any price.

Boosted trees alone attenuate the price effect and extrapolate as a constant, and both errors favor higher prices.
The trees therefore fit the residuals of a regression, which is then refitted with the trees as an offset to restore
the price slope. The model is independent of the policies' demand models, because it audits them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, OutcomeType
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.outcome_noise import OutcomeNoise
from tldp_pricing.evaluation.replay.boosting import CrossFittedTrees, fit_trees
from tldp_pricing.evaluation.replay.features import build_features
from tldp_pricing.evaluation.replay.folds import Folds, assign_folds
from tldp_pricing.evaluation.replay.logging_policy import LoggingPolicy, fit_logging_policy
from tldp_pricing.evaluation.replay.regression import (
    Design,
    GaussianPrior,
    RegressionFit,
    apply_inverse_link,
    build_design,
    compute_mean_jacobian,
    encode_features,
    fit_regression,
)

ALL_ROWS = slice(None)
_BOOSTING_OBJECTIVES = {"purchase": "binary", "units": "poisson", "revenue": "l2"}
_DEFAULT_SLOPE_MAGNITUDE = 1.5
"""The scale of the price terms' priors when the prior slope is 0, as in a `revenue` market."""
_MIN_MARGIN_FRACTION = 0.1
"""Bounds the prior slope: the mean margin counts as at least this fraction of the mean price."""
_MIN_NO_SALE_RATE = 0.2
"""Bounds the prior slope of a `purchase` market in which nearly every offer sold."""


@dataclass(frozen=True)
class OutcomeModel:
    """A cross-fitted model of the outcomes in `log`. In its methods, `prices` has one entry per row in `rows`.

    The `rows` must be whole choice sets, because a row's demand depends on every price in its set.

    Attributes:
        log: Its prices, costs and revenues are multiples of `price_units`, as are those in every method.
        price_units: Each row's list price in a catalogue, and otherwise 1.
        features: The result of `build_features`.
        outcome_scale: The model fits `log.outcome / outcome_scale`, so its priors are independent of the unit.
        tax_rate: The tax that the log's prices, costs and revenues include, and that profits exclude.
    """

    outcome_type: OutcomeType
    log: Observations
    sets: ChoiceSets
    price_units: FloatArray
    logging_policy: LoggingPolicy
    features: FloatArray
    folds: Folds
    outcome_scale: float
    design: Design
    trees: CrossFittedTrees
    regression: RegressionFit
    tax_rate: float = 0.0

    def predict_demand(self, rows: IntArray | slice, prices: FloatArray) -> FloatArray:
        """Return the expected outcome of `rows` at `prices`."""
        fold_index, sets = self.folds.fold_index[rows], ChoiceSets.from_rows(self.log, rows)
        scores_by_fold = self.design.build_matrix(rows, prices) @ self.regression.fold_coefficients
        regression_scores = scores_by_fold[np.arange(len(fold_index)), fold_index]
        tree_scores = self.trees.predict(np.column_stack([self.features[rows], prices]), fold_index)
        return self.outcome_scale * apply_inverse_link(self.outcome_type, regression_scores + tree_scores, sets)

    def compute_jacobian(self, rows: IntArray | slice, prices: FloatArray, demand: FloatArray) -> FloatArray:
        """Return the derivatives of the predicted `demand` of `rows` at `prices` by the regression coefficients."""
        matrix, sets = self.design.build_matrix(rows, prices), ChoiceSets.from_rows(self.log, rows)
        return self.outcome_scale * compute_mean_jacobian(self.outcome_type, matrix, demand / self.outcome_scale, sets)

    def compute_margins(self, rows: IntArray | slice, prices: FloatArray) -> FloatArray:
        """Return the profit per unit of outcome of `rows` at `prices`, in currency units and excluding tax."""
        gross_margins = np.ones_like(prices) if self.outcome_type == "revenue" else prices - self.log.cost[rows]
        return gross_margins * self.price_units[rows] / (1 + self.tax_rate)

    @cached_property
    def fitted_values(self) -> FloatArray:
        return self.predict_demand(ALL_ROWS, self.log.price)

    @cached_property
    def residuals(self) -> FloatArray:
        return self.log.outcome - self.fitted_values

    def sample_outcomes(self, rows: slice, prices: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return random outcomes of `rows` at `prices`, with approximately the log's noise variance."""
        return self._noise.sample_outcomes(self.predict_demand(rows, prices), ChoiceSets.from_rows(self.log, rows), rng)

    @cached_property
    def _noise(self) -> OutcomeNoise:
        return OutcomeNoise.fit(self.outcome_type, self.log.outcome, self.fitted_values)


def fit_outcome_model(
    outcome_type: OutcomeType, log: Observations, level_counts: tuple[int, ...], seed: int, *, is_relative: bool = False
) -> OutcomeModel:
    """Fit the model to `log`. `level_counts` is as in `PolicyConfig`, and `seed` determines the folds.

    With `is_relative`, the model's prices are multiples of each row's list price.
    """
    price_units = log.list_price if is_relative and log.list_price is not None else np.ones(len(log))
    outcomes = log.outcome / price_units if outcome_type == "revenue" else log.outcome
    log = replace(log, price=log.price / price_units, cost=log.cost / price_units, outcome=outcomes)
    sets = ChoiceSets.from_rows(log)
    folds = assign_folds(log.price, sets, seed, log.item_key)
    item_interactions = _list_item_interactions(log, level_counts, sets)
    features, level_counts = build_features(log, level_counts, folds)
    logging_policy = fit_logging_policy(features, level_counts, log.price, folds, sets)
    scales = {"purchase": 1.0, "units": log.outcome.mean(), "revenue": log.outcome.std()}
    outcome_scale = float(scales[outcome_type]) or 1.0
    targets = log.outcome / outcome_scale
    design_features = chain(encode_features(features, level_counts), item_interactions)
    design = build_design(design_features, log.price, logging_policy.expected_price)
    design_matrix = design.build_matrix(ALL_ROWS, log.price)
    prior_mean = np.zeros(design_matrix.shape[1])
    prior_mean[:2] = _compute_null_coefficients(outcome_type, log, targets, sets, design.price_scale)

    def fit_with_offset(offset: FloatArray, slope_magnitude: float) -> RegressionFit:
        prior = GaussianPrior(prior_mean, design.compute_prior_precision(slope_magnitude))
        return fit_regression(
            outcome_type, design_matrix, targets, offset=offset, prior=prior, fold_index=folds.fold_index, sets=sets
        )

    prior_slope_magnitude = abs(prior_mean[1]) or _DEFAULT_SLOPE_MAGNITUDE
    initial_fit = fit_with_offset(np.zeros(len(targets)), prior_slope_magnitude)
    tree_features = np.column_stack([features, log.price])
    # Given that no other row of its set sold, a row's outcome is a binary logit in its own score (Begg and Gray 1984).
    tree_rows = folds.shuffled_rows[~sets.find_rival_sales(targets)[folds.shuffled_rows]]
    trees = fit_trees(
        tree_features,
        targets,
        folds._replace(shuffled_rows=tree_rows),
        initial_scores=design_matrix @ initial_fit.fold_coefficients,
        objective=_BOOSTING_OBJECTIVES[outcome_type],
        level_counts=level_counts,
    )
    fitted_slope_magnitude = abs(initial_fit.fold_coefficients[1].mean())
    tree_scores = trees.predict(tree_features, folds.fold_index)
    return OutcomeModel(
        outcome_type=outcome_type,
        log=log,
        sets=sets,
        price_units=price_units,
        logging_policy=logging_policy,
        features=features,
        folds=folds,
        outcome_scale=outcome_scale,
        design=design,
        trees=trees,
        regression=fit_with_offset(tree_scores, max(prior_slope_magnitude, fitted_slope_magnitude)),
    )


def _list_item_interactions(log: Observations, level_counts: tuple[int, ...], sets: ChoiceSets) -> Iterator[FloatArray]:
    """Yield the products of covariates and item indicators, through which a covariate can favor one item of a set."""
    if sets.has_competition:
        items, item_index = np.unique(sets.positions if log.item_key is None else log.item_key, return_inverse=True)
        indicators = encode_features(item_index[:, None].astype(np.float64), (len(items),))
        for feature, indicator in product(encode_features(log.covariates, level_counts), indicators):
            yield feature * indicator


def _compute_null_coefficients(
    outcome_type: OutcomeType, log: Observations, targets: FloatArray, sets: ChoiceSets, price_scale: float
) -> tuple[float, float]:
    """Return the intercept and slope under which the mean logged price is optimal, so the prior expects no gain."""
    mean = float(targets.mean())
    if outcome_type == "revenue":
        return mean, 0.0
    slope = -price_scale / max(float(np.mean(log.price - log.cost)), _MIN_MARGIN_FRACTION * float(log.price.mean()))
    if outcome_type == "units":
        return 0.0, slope
    no_sale_rate = 1 - float(sets.sum_by_set(targets).mean())
    return float(np.log(mean / no_sale_rate)), slope / max(no_sale_rate, _MIN_NO_SALE_RATE)
