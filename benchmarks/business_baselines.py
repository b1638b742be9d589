"""Baseline policies for `businesses.py`: a GLM with Thompson sampling, and LightGBM.

Both use the history, the calendar, an effect per item, a correction for late sales, and a bid price for inventory that
is solved again in every step. They share no estimation code with the service.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import lightgbm
import numpy as np
from scipy import linalg, sparse
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from tldp_pricing.evaluation.businesses.definition import Visits
from tldp_pricing.evaluation.businesses.simulation import Briefing

MAX_ITEM_COUNT = 2_000
MIN_SEASONAL_HISTORY_DAYS = 400
FUTURE_SAMPLE_SIZE = 6
"""The number of future visits that represent an item's remaining demand."""
TRAFFIC_PRIOR_SHAPE = 5
BID_FRACTIONS = np.linspace(0, 1, 41)


def concatenate_visits(first, second):
    return Visits(*map(np.concatenate, zip(vars(first).values(), vars(second).values(), strict=True)))


class LearningPricer(ABC):
    """Stores the outcomes, schedules the fits, and maximises the predicted profit net of the bid price."""

    price_count: int
    refit_growth: float

    def __init__(self, briefing: Briefing):
        self.briefing, self.business = briefing, briefing.business
        self.rng = np.random.default_rng(briefing.seed)
        self.grid = np.linspace(*self.business.relative_bounds, self.price_count)
        history = self.visits = briefing.history
        self.relative_price, self.outcome = briefing.history_price / history.list_price, briefing.history_outcome.copy()
        self.delay_steps, self.is_valid = np.zeros(len(history), int), np.ones(len(history), bool)
        self.positions, self.day, self.fitted_count = {}, 0.0, -1
        self.has_season = len(history) > 0 and np.ptp(history.day) >= MIN_SEASONAL_HISTORY_DAYS
        self.on_hand = briefing.inventory.units.astype(float) if briefing.inventory else None

    @abstractmethod
    def fit_model(self, visits, relative_price, outcome, exposure):
        """Train on outcomes whose expectation is `exposure` times the demand."""

    @abstractmethod
    def predict_curves(self, visits):
        """Return the expected outcome of each of `visits` at each price of `grid`."""

    @abstractmethod
    def select_indices(self, visits, margins):
        """Return an index into `grid` for each of `visits`, with exploration."""

    def advance_clock(self, day):
        self.day, live_count = day, len(self.positions)
        if live_count > self.refit_growth * self.fitted_count and self.outcome.any():
            exposure = self._estimate_exposure()
            rows = self.is_valid & (exposure > 0.02)
            self.fit_model(self.visits.select_rows(rows), self.relative_price[rows], self.outcome[rows], exposure[rows])
            self.fitted_count = live_count

    def quote_prices(self, rows, visits):
        self.positions.update(zip(rows.tolist(), range(len(self.visits), len(self.visits) + len(rows)), strict=True))
        self.visits = concatenate_visits(self.visits, visits)
        if self.fitted_count < 0:
            relative_price = np.clip(self.rng.lognormal(0, 0.3, len(rows)), *self.business.relative_bounds)
        else:
            bid_prices = 0 if self.on_hand is None else self._solve_bid_prices(visits)
            margins = visits.list_price[:, None] * self.grid - (visits.cost + bid_prices)[:, None]
            relative_price = self.grid[self.select_indices(visits, margins)]
        self.relative_price = np.r_[self.relative_price, relative_price]
        self.outcome = np.r_[self.outcome, np.zeros(len(rows))]
        self.delay_steps = np.r_[self.delay_steps, np.zeros(len(rows), int)]
        self.is_valid = np.r_[self.is_valid, np.ones(len(rows), bool)]
        return relative_price * visits.list_price

    def void_quotes(self, rows):
        self.is_valid[[self.positions[row] for row in rows.tolist()]] = False

    def record_outcomes(self, rows, prices, units):
        positions = np.array([self.positions[row] for row in rows.tolist()], int)
        self.outcome[positions] = units
        self.delay_steps[positions] = np.round((self.day - self.visits.day[positions]) / self.business.step_days)
        if self.on_hand is not None:
            np.subtract.at(self.on_hand, self.visits.item_index[positions], units)

    def _estimate_exposure(self):
        """Chain-ladder development factors. The models' term for live rows absorbs the unobserved tail."""
        step_count = int(np.ceil(self.business.window_days / self.business.step_days))
        max_delay = np.round((self.day - self.visits.day) / self.business.step_days).astype(int) - 1
        is_live = self.visits.day >= 0
        delays, limits = (column[is_live & (self.outcome > 0)] for column in (self.delay_steps, max_delay))
        cdf = np.ones(step_count)
        for delay in range(step_count - 1, 0, -1):
            observed = delays[(limits >= delay) & (delays <= delay)]
            cdf[delay - 1] = cdf[delay] * (np.sum(observed < delay) + 0.5) / (len(observed) + 0.5)
        return np.where(is_live, cdf[np.minimum(max_delay, step_count - 1)], 1.0)

    def _solve_bid_prices(self, visits):
        """Return the lowest added cost at which each item's expected sales until its expiry fit its inventory."""
        history, expiry_day = self.briefing.history, self.briefing.inventory.expiry_day
        items, first_rows, item_rows = np.unique(visits.item_index, return_index=True, return_inverse=True)
        # Each past item's last visit marks its expiry.
        last_day = np.full(MAX_ITEM_COUNT, -np.inf)
        np.maximum.at(last_day, history.item_index, history.day)
        lead_days = last_day[history.item_index] + self.business.step_days - history.day
        order = np.argsort(lead_days, kind="stable")
        later_counts = np.searchsorted(lead_days[order], expiry_day[items] - self.day - 1e-9)
        past_item_count = np.isfinite(last_day).sum()
        expected_so_far = (len(history) - later_counts) / past_item_count
        observed = np.bincount(self.visits.item_index)[items]
        prior_count = TRAFFIC_PRIOR_SHAPE
        traffic_ratio = (observed + prior_count) / (expected_so_far + prior_count)
        remaining_count = traffic_ratio * later_counts / past_item_count + np.bincount(item_rows)

        # Covariates that vary within an item are copied from past visits that were at most this far from expiry.
        future = visits.select_rows(np.repeat(first_rows, FUTURE_SAMPLE_SIZE))
        upper_counts = np.searchsorted(lead_days[order], expiry_day[items] - self.day + 1e-9)
        quantiles = (np.arange(FUTURE_SAMPLE_SIZE) + 0.5) / FUTURE_SAMPLE_SIZE
        donors = order[(upper_counts[:, None] * quantiles).astype(int).ravel()]
        varies = np.ptp(history.covariates[history.item_index == history.item_index[0]], axis=0) > 0
        future = replace(future, covariates=np.where(varies, history.covariates[donors], future.covariates))
        curves = self.predict_curves(future)
        margins = future.list_price[:, None] * self.grid - future.cost[:, None]
        bids = margins[:, -1:] * BID_FRACTIONS
        best_indices = (curves[:, None] * (margins[:, None] - bids[..., None])).argmax(axis=2)
        rates = (
            np.take_along_axis(curves, best_indices, axis=1).reshape(len(items), FUTURE_SAMPLE_SIZE, -1).mean(axis=1)
        )
        oversold_count = (remaining_count[:, None] * rates > self.on_hand[items, None]).sum(axis=1)
        item_bids = bids[::FUTURE_SAMPLE_SIZE][
            np.arange(len(items)), np.minimum(oversold_count, len(BID_FRACTIONS) - 1)
        ]
        return item_bids[item_rows]


class GlmPricer(LearningPricer):
    """Logistic or quasi-Poisson regression with a Laplace posterior, and an intercept and a slope per item."""

    price_count, refit_growth = 61, 1.08
    SAMPLE_COUNT = 32

    def __init__(self, briefing, *, uses_log_price, has_curvature, exploration_scale, is_flexible=False):
        """`is_flexible` adds splines and slope interactions, and has wide priors that favour a concave curve."""
        super().__init__(briefing)
        self.is_flexible = is_flexible
        self.transform_price = np.log if uses_log_price else lambda price: price - 1
        self.has_curvature, self.exploration_scale = has_curvature, exploration_scale
        self.is_purchase = self.business.outcome == "purchase"
        self.item_count, self.coefficients, self.dispersion = 0, None, 1.0
        if self.business.is_catalogue:
            self.item_count = len(self.on_hand) if self.on_hand is not None else self.visits.item_index.max() + 10

    def _build_features(self, visits):
        """Return the level features and the slope features, and their prior standard deviations."""
        centered, ones = visits.covariates - 0.5, np.ones((len(visits), 1))
        is_live, step_days = (visits.day >= 0)[:, None], self.business.step_days
        first, second = np.triu_indices(centered.shape[1])
        calendar = [np.empty((len(visits), 0))]
        if step_days < 7:
            calendar.append(np.floor(visits.day % 7)[:, None] == np.arange(7))
        if step_days < 1:
            calendar.append((visits.day % 1)[:, None] == np.arange(0, 1, step_days))
        if self.has_season:
            angles = 2 * np.pi * visits.day[:, None] / 365.25 * np.arange(1, 5)
            calendar += [np.sin(angles), np.cos(angles)]
            if self.business.is_catalogue:
                calendar += [function(angles[:, :1]) * centered for function in (np.sin, np.cos)]
        calendar = np.hstack(calendar)
        level = [(ones, 5), (centered, 2), (centered[:, first] * centered[:, second], 1), (calendar, 0.3), (is_live, 1)]
        slope = [(ones, 1.5), (centered, 1.5), (calendar, 0.2), (is_live, 0.4)]
        if self.is_flexible:
            hinges = np.hstack([np.maximum(centered - knot, 0) for knot in (-0.2, 0, 0.2)])
            level = [*level, (hinges, 1.5), (is_live * centered, 0.3)]
            slope = [(ones, 2), (centered, 3), (calendar, 0.5), (is_live, 1), (hinges, 1)]
        deviations = np.concatenate([np.full(block.shape[1], deviation) for block, deviation in level + slope])
        return np.hstack([block for block, _ in level]), np.hstack([block for block, _ in slope]), deviations

    def _apply_inverse_link(self, predictor):
        return expit(predictor) if self.is_purchase else np.exp(np.minimum(predictor, 12))

    def fit_model(self, visits, relative_price, outcome, exposure):
        level, slope, deviations = self._build_features(visits)
        price = self.transform_price(relative_price)[:, None]
        dense = np.hstack([level, slope * price, self.has_curvature * price**2])
        items = sparse.csr_array((len(visits), 0))
        if self.item_count:
            indices = np.arange(len(visits)), visits.item_index
            indicators = sparse.csr_array((np.ones(len(visits)), indices), (len(visits), self.item_count))
            items = sparse.hstack([indicators, indicators * price], format="csr")
        precision = np.r_[deviations, 1.5, np.full(self.item_count, 0.6), np.full(self.item_count, 0.6)] ** -2.0
        prior_mean, split = np.zeros(len(precision)), dense.shape[1]
        prior_mean[level.shape[1]] = -2
        if self.is_flexible:
            prior_mean[split - 1], precision[split - 1] = -2, 2.5**-2
        iteration_count = 2 if self.fitted_count > 1_000 else 6
        if self.coefficients is None:
            self.coefficients = prior_mean.copy()
            self.coefficients[0] = np.log(outcome.mean())
        for _ in range(iteration_count):
            demand = self._apply_inverse_link(dense @ self.coefficients[:split] + items @ self.coefficients[split:])
            mean = exposure * demand
            factor = (1 - demand) / np.maximum(1 - mean, 1e-9) if self.is_purchase else 1 / self.dispersion
            weight = mean * factor * (1 - demand if self.is_purchase else 1)
            residual, weighted = factor * (outcome - mean), dense * weight[:, None]
            cross = items.T @ weighted
            item_block = (items.T @ (items * weight[:, None])).toarray()
            hessian = np.block([[dense.T @ weighted, cross.T], [cross, item_block]]) + np.diag(precision)
            gradient = np.r_[residual @ dense, items.T @ residual] - precision * (self.coefficients - prior_mean)
            self.cholesky = linalg.cholesky(hessian, check_finite=False)
            step = linalg.cho_solve((self.cholesky, False), gradient, check_finite=False)
            self.coefficients += step / max(np.abs(step).max() / 2, 1)
            if not self.is_purchase:
                self.dispersion = max(np.mean((outcome - mean) ** 2 / np.maximum(mean, 0.1)), 1.0)

    def _compute_curves(self, visits, samples, sample_index):
        """Return the curves under the column `sample_index` of the coefficient matrix `samples`, for each visit."""
        level, slope, _ = self._build_features(visits)
        level_rows, slope_rows, (curvature,), item_rows = np.split(
            samples, np.cumsum([level.shape[1], slope.shape[1], 1])
        )
        intercepts = np.sum(level * level_rows.T[sample_index], axis=1)
        slopes = np.sum(slope * slope_rows.T[sample_index], axis=1)
        if self.item_count:
            intercepts += item_rows[visits.item_index, sample_index]
            slopes += item_rows[self.item_count + visits.item_index, sample_index]
        price = self.transform_price(self.grid)
        curvatures = self.has_curvature * curvature[sample_index, None] * price**2
        curves = self._apply_inverse_link(intercepts[:, None] + slopes[:, None] * price + curvatures)
        return np.minimum.accumulate(curves, axis=1)

    def predict_curves(self, visits):
        return self._compute_curves(visits, self.coefficients[:, None], np.zeros(len(visits), int))

    def select_indices(self, visits, margins):
        noise = self.rng.normal(size=(len(self.coefficients), self.SAMPLE_COUNT))
        deviations = linalg.solve_triangular(self.cholesky, noise, check_finite=False)
        samples = self.coefficients[:, None] + self.exploration_scale * deviations
        curves = self._compute_curves(visits, samples, self.rng.integers(self.SAMPLE_COUNT, size=len(visits)))
        return (curves * margins).argmax(axis=1)


class LightGbmPricer(LearningPricer):
    """Poisson boosting that is monotonic in the price, with a shrunk level per item and epsilon-greedy prices."""

    price_count, refit_growth = 21, 1.35
    ITEM_PRIOR_SALES = 5
    SMOOTHING_STEPS = 1.5
    """The curves of a tree ensemble are step functions, whose edges would otherwise attract the price."""

    def __init__(self, briefing, *, leaf_count, epsilon):
        super().__init__(briefing)
        self.leaf_count, self.epsilon = leaf_count, epsilon
        self.item_levels, self.booster = np.ones(MAX_ITEM_COUNT), None

    def _build_features(self, visits, relative_price):
        day = visits.day
        calendar = np.floor(day % 7), day % 1, day % 365.25 * self.has_season, day >= 0
        return np.column_stack([relative_price, visits.covariates, *calendar])

    def _update_item_levels(self, visits, outcome, expected):
        if self.business.is_catalogue:
            sales, expected_sales = (np.bincount(visits.item_index, x, MAX_ITEM_COUNT) for x in (outcome, expected))
            self.item_levels = (sales + self.ITEM_PRIOR_SALES) / (expected_sales + self.ITEM_PRIOR_SALES)

    def fit_model(self, visits, relative_price, outcome, exposure):
        features = self._build_features(visits, relative_price)
        self.base_rate = outcome.sum() / exposure.sum()
        if self.booster is None:
            self._update_item_levels(visits, outcome, exposure * self.base_rate)
        offset = np.log(exposure * self.base_rate * self.item_levels[visits.item_index])
        parameters = {
            "objective": "poisson",
            "learning_rate": 0.25,
            "num_leaves": self.leaf_count,
            "min_data_in_leaf": 40,
            "lambda_l2": 10,
            "max_bin": 63,
            "monotone_constraints": [-1] + [0] * (features.shape[1] - 1),
            "num_threads": 1,
            "verbose": -1,
        }
        self.booster = lightgbm.train(parameters, lightgbm.Dataset(features, outcome, init_score=offset), 50)
        if self.business.is_catalogue:
            self._update_item_levels(visits, outcome, exposure * self.base_rate * self.booster.predict(features))

    def predict_curves(self, visits):
        repeated = visits.select_rows(np.repeat(np.arange(len(visits)), self.price_count))
        factors = self.booster.predict(self._build_features(repeated, np.tile(self.grid, len(visits))))
        curves = gaussian_filter1d(factors.reshape(len(visits), -1), self.SMOOTHING_STEPS, mode="nearest")
        return self.base_rate * self.item_levels[visits.item_index, None] * curves

    def select_indices(self, visits, margins):
        indices = (self.predict_curves(visits) * margins).argmax(axis=1)
        # Trees are flat beyond the prices that they have seen, so the first steps explore more.
        epsilon = max(self.epsilon, 1 / (1 + len(self.positions) / 100))
        explores = self.rng.random(len(visits)) < epsilon
        return np.where(explores, self.rng.integers(self.price_count, size=len(visits)), indices)
