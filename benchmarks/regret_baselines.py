"""Baseline pricing policies for `regret.py`: a GLM with Thompson sampling, epsilon-greedy LightGBM, and LinUCB."""

from abc import ABC, abstractmethod
from functools import partial

import lightgbm
import numpy as np
from scipy.special import expit

INVERSE_LINKS = {"purchase": expit, "units": lambda eta: np.exp(np.minimum(eta, 20)), "revenue": lambda eta: eta}
"""Maps an outcome type to the function from the linear predictor to the mean."""

PRICE_COUNT = 41
ENCODER_SAMPLE_SIZE = 2_000
FIRST_FIT_ROW_COUNT = 100
"""Without a history, prices are uniformly random until this many outcomes have been recorded."""
REFIT_GROWTH_FACTOR = 1.2
REFIT_EXTRA_ROW_COUNT = 50


class CovariateEncoder:
    """Builds a design matrix: intercept, standardized numeric covariates, missing indicators and one-hot levels.

    `levels` holds each covariate's level count (0 if numeric). Means and deviations are estimated from `sample`.
    """

    def __init__(self, levels, sample):
        self.levels = levels
        self.numeric_columns = [column for column, level_count in enumerate(levels) if not level_count]
        self.mean = np.nanmean(sample[:, self.numeric_columns], axis=0)
        self.std = np.nanstd(sample[:, self.numeric_columns], axis=0) + 1e-12
        self.has_missing = np.isnan(sample).any(axis=0)

    def __call__(self, x):
        standardized = np.nan_to_num((x[:, self.numeric_columns] - self.mean) / self.std)
        one_hot = [x[:, [column]] == np.arange(count) for column, count in enumerate(self.levels) if count]
        return np.column_stack([np.ones(len(x)), standardized, np.isnan(x[:, self.has_missing]), *one_hot])


def fit_glm(outcome, features, y, weights=None, step_count=8):
    """Fit a ridge-penalized GLM with `step_count` Newton steps, starting from `weights` if given.

    Returns the weights and their posterior precision matrix.
    """
    if weights is None:
        weights = np.zeros(features.shape[1])
        weights[0] = np.log(y.mean() + 1e-3) if outcome == "units" else 0.0
    penalty = np.diag([0.01] + [0.01 if outcome == "revenue" else 1.0] * (len(weights) - 1))
    for _ in range(step_count):
        mean = INVERSE_LINKS[outcome](features @ weights)
        variance = {"purchase": mean * (1 - mean), "units": mean, "revenue": np.ones(len(y))}[outcome]
        precision = (features.T * variance) @ features + penalty
        step = np.linalg.solve(precision, features.T @ (y - mean) - penalty @ weights)
        weights = weights + step / (1 if outcome == "revenue" else max(1, np.abs(step).max()))
    dispersion = 1.0 if outcome == "purchase" else np.sum((y - mean) ** 2) / variance.sum()
    return weights, precision / max(dispersion, 1e-9)


def fit_trees(outcome, levels, features, y, round_count, *, leaf_count=15, learning_rate=0.1, **train_options):
    """Train LightGBM for `round_count` boosting rounds. `train_options` are passed to `lightgbm.train`.

    The columns of `features` are the covariates, the price, and then any others. Unless `outcome` is "revenue", the
    prediction is constrained to be non-increasing in price.
    """
    monotone_constraints = [0] * features.shape[1]
    monotone_constraints[len(levels)] = 0 if outcome == "revenue" else -1
    parameters = {
        "objective": {"purchase": "binary", "units": "poisson", "revenue": "l2"}[outcome],
        "num_leaves": leaf_count,
        "learning_rate": learning_rate,
        "monotone_constraints": monotone_constraints,
        "max_bin": 63,
        "num_threads": 1,
        "verbose": -1,
        "force_col_wise": True,
    }
    categorical_columns = [column for column, level_count in enumerate(levels) if level_count]
    dataset = lightgbm.Dataset(features, y, categorical_feature=categorical_columns)
    return lightgbm.train(parameters, dataset, round_count, **train_options)


class Baseline(ABC):
    """A policy that refits on all historical and online rows whenever the online row count has grown by 20%."""

    def __init__(self, market, histories, seed):
        self.market = market
        self.rng = np.random.default_rng(seed)
        self.batches = [(*history, np.zeros(len(history[0]))) for history in histories]
        self.encoder = CovariateEncoder(market.levels, market.sample_covariates(self.rng, ENCODER_SAMPLE_SIZE))
        self.prices = np.linspace(market.min_price, market.max_price, PRICE_COUNT)
        self.online_row_count = 0
        self.next_refit_row_count = FIRST_FIT_ROW_COUNT
        self.is_fitted = False
        if histories:
            self._refit_model()

    @abstractmethod
    def fit(self, x, price, y, is_online):
        """Fit the model. `is_online` is 1 for the target market's rows and 0 for historical rows."""

    @abstractmethod
    def _select_model_prices(self, x):
        """Return the fitted model's price for each row of `x`."""

    def select_prices(self, x):
        """Return one price for each row of the covariate matrix `x`."""
        return self._select_model_prices(x) if self.is_fitted else self.rng.choice(self.prices, len(x))

    def record_outcomes(self, x, price, y):
        """Store the outcomes `y` of one batch, and refit if a refit is due."""
        self.batches.append((x, price, y, np.ones(len(y))))
        self.online_row_count += len(y)
        if self.online_row_count >= self.next_refit_row_count:
            self._refit_model()

    def _refit_model(self):
        self.fit(*map(np.concatenate, zip(*self.batches, strict=True)))
        self.is_fitted = True
        self.next_refit_row_count = REFIT_GROWTH_FACTOR * self.online_row_count + REFIT_EXTRA_ROW_COUNT

    def _find_optimal_prices(self, predicted_demand):
        margin = 1 if self.market.outcome == "revenue" else self.prices - self.market.cost
        return self.prices[(predicted_demand * margin).argmax(axis=1)]


class GlmThompson(Baseline):
    """Thompson sampling on a GLM of the covariates, their interactions with price, and the squared price.

    With `has_online_terms`, online rows get additional terms, which model the difference from the history.
    """

    MAX_INTERACTION_COLUMNS = 40
    POSTERIOR_SAMPLE_SCALE = 0.5

    def __init__(self, market, histories, seed, *, has_online_terms):
        self.has_online_terms = has_online_terms
        self.weights = None
        super().__init__(market, histories, seed)

    def fit(self, x, price, y, is_online):
        step_count = 8 if self.weights is None else 2
        features = self._build_features(x, price, is_online)
        self.weights, precision = fit_glm(self.market.outcome, features, y, self.weights, step_count)
        self.covariance_factor = np.linalg.cholesky(np.linalg.inv(precision))

    def _build_features(self, x, price, is_online):
        encoded = self.encoder(x)
        price_range = self.market.max_price - self.market.min_price
        scaled_price = (4 * (price - self.market.min_price) / price_range - 2)[:, None]
        interacting = encoded[:, : self.MAX_INTERACTION_COLUMNS]
        shared_terms = np.column_stack([encoded, interacting * scaled_price, scaled_price**2])
        if not self.has_online_terms:
            return shared_terms
        online_terms = np.column_stack([interacting, scaled_price, scaled_price**2]) * is_online[:, None]
        return np.column_stack([shared_terms, online_terms])

    def _select_model_prices(self, x):
        noise = self.POSTERIOR_SAMPLE_SCALE * self.rng.standard_normal((len(x), len(self.weights)))
        sampled_weights = self.weights + noise @ self.covariance_factor.T
        price = np.tile(self.prices, len(x))
        features = self._build_features(np.repeat(x, len(self.prices), 0), price, np.ones(len(price)))
        eta = np.einsum("cpk,ck->cp", features.reshape(len(x), len(self.prices), -1), sampled_weights)
        return self._find_optimal_prices(INVERSE_LINKS[self.market.outcome](eta))


class EpsilonGreedyTrees(Baseline):
    """LightGBM with `is_online` as a feature. A fraction `epsilon` of its prices is uniformly random."""

    def __init__(self, market, histories, seed, *, epsilon):
        self.epsilon = epsilon
        super().__init__(market, histories, seed)

    def fit(self, x, price, y, is_online):
        features = np.column_stack([x, price, is_online])
        self.booster = fit_trees(self.market.outcome, self.market.levels, features, y, 50, learning_rate=0.15)

    def _select_model_prices(self, x):
        price = np.tile(self.prices, len(x))
        features = np.column_stack([np.repeat(x, len(self.prices), 0), price, np.ones(len(price))])
        greedy_prices = self._find_optimal_prices(self.booster.predict(features, num_threads=1).reshape(len(x), -1))
        return np.where(self.rng.random(len(x)) < self.epsilon, self.rng.choice(self.prices, len(x)), greedy_prices)


class LinUcb(Baseline):
    """One ridge regression of profit per price arm. `alpha` is the confidence bound's width in standard errors."""

    ARM_COUNT = 11

    def __init__(self, market, histories, seed, *, alpha):
        self.alpha = alpha
        super().__init__(market, histories, seed)

    def fit(self, x, price, y, is_online):
        self.prices = np.linspace(self.market.min_price, self.market.max_price, self.ARM_COUNT)
        reward = y if self.market.outcome == "revenue" else (price - self.market.cost) * y
        encoded = self.encoder(x)
        arm_indices = np.abs(price[:, None] - self.prices).argmin(axis=1)
        arm_masks = [arm_indices == arm for arm in range(self.ARM_COUNT)]
        identity = np.eye(encoded.shape[1])
        self.covariances = np.array([np.linalg.inv(encoded[mask].T @ encoded[mask] + identity) for mask in arm_masks])
        self.reward_std = reward.std()
        centered_reward = reward - reward.mean()
        self.weights = np.array(
            [
                covariance @ (encoded[mask].T @ centered_reward[mask])
                for covariance, mask in zip(self.covariances, arm_masks, strict=True)
            ]
        )

    def _select_model_prices(self, x):
        encoded = self.encoder(x)
        standard_error = np.sqrt(np.sum(encoded @ self.covariances * encoded, axis=2)).T
        upper_bound = encoded @ self.weights.T + self.alpha * self.reward_std * standard_error
        return self.prices[upper_bound.argmax(axis=1)]


BASELINES = {
    "GLM Thompson": [partial(GlmThompson, has_online_terms=enabled) for enabled in (False, True)],
    "LightGBM": [partial(EpsilonGreedyTrees, epsilon=epsilon) for epsilon in (0.01, 0.05)],
    "LinUCB": [partial(LinUcb, alpha=alpha) for alpha in (0.5, 1.5)],
}
"""Maps a baseline's name to one factory `(market, histories, seed)` per hyperparameter value."""
