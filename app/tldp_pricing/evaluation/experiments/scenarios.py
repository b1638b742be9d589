"""The four simulated markets of section 5.1 of the paper, and the distributions of their sources."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations

_BAND_WIDTH = 0.25
"""The width of the central price band, in which a source's price density differs from the rest of the range."""
_QUADRATIC_PRICE_COEFFICIENT = 0.1
_QUADRATIC_NOISE_BOUND = 0.1
_BUMP_NOISE_STD = 0.01
_BUMP_INTERCEPT, _BUMP_SLOPE = 1.75, 9
"""A bump's mean reward is intercept - slope * distance from its center, clipped to `_BUMP_REWARD_RANGE`."""
_BUMP_REWARD_RANGE = (0.25, 1)


@dataclass(frozen=True)
class QuadraticScenario:
    """Scenario 1: the mean reward is linear in the covariates, with coefficients `theta`, and quadratic in price."""

    intercept: float
    theta: tuple[float, ...]

    @property
    def covariate_count(self) -> int:
        return len(self.theta)

    def compute_mean_reward(self, covariates: FloatArray, prices: FloatArray) -> FloatArray:
        """Return the mean reward. The axes of `covariates` before the last broadcast against `prices`."""
        return self.intercept + (covariates @ self.theta - _QUADRATIC_PRICE_COEFFICIENT * prices) * prices

    def sample_noise(self, rng: Generator, row_count: int) -> FloatArray:
        """Return `row_count` uniform noise terms."""
        return rng.uniform(-_QUADRATIC_NOISE_BOUND, _QUADRATIC_NOISE_BOUND, row_count)

    def compute_band_probability(self, kappa: float) -> float:
        """Return the probability that a source price is in the central band, whose density is `kappa`."""
        return kappa * _BAND_WIDTH


@dataclass(frozen=True)
class BumpScenario:
    """Scenario 2: the mean reward is constant except for one bump function in each orthant of the covariate space.

    `optimal_prices` has one entry per orthant; the first covariate is the least significant bit of the index.
    """

    optimal_prices: tuple[float, ...]

    @property
    def covariate_count(self) -> int:
        return len(self.optimal_prices).bit_length() - 1

    def compute_mean_reward(self, covariates: FloatArray, prices: FloatArray) -> FloatArray:
        """Return the mean reward. The axes of `covariates` before the last broadcast against `prices`."""
        is_upper_half = covariates >= 0.5
        optimal_prices = np.array(self.optimal_prices)[is_upper_half @ 2 ** np.arange(self.covariate_count)]
        covariate_distances = np.abs(covariates - np.where(is_upper_half, 0.75, 0.25)).max(axis=-1)
        distances = np.maximum(covariate_distances, np.abs(prices - optimal_prices))
        mean_rewards: FloatArray = np.clip(_BUMP_INTERCEPT - _BUMP_SLOPE * distances, *_BUMP_REWARD_RANGE)
        return mean_rewards

    def sample_noise(self, rng: Generator, row_count: int) -> FloatArray:
        """Return `row_count` normal noise terms."""
        return rng.normal(0, _BUMP_NOISE_STD, row_count)

    def compute_band_probability(self, kappa: float) -> float:
        """Return the probability that a source price is in the central band; the density outside it is `kappa`."""
        return 1 - kappa * (1 - _BAND_WIDTH)


Scenario = QuadraticScenario | BumpScenario
SCENARIOS: dict[str, Scenario] = {
    "1.1": QuadraticScenario(0.2, (0.3, 0.2)),
    "1.2": QuadraticScenario(0.3, (0.1, 0.4, -0.2)),
    "2.1": BumpScenario((0.25, 0.25, 0.75, 0.25)),
    "2.2": BumpScenario((0.25,) * 4 + (0.75,) * 4),
}


def sample_source_covariates(rng: Generator, row_count: int, covariate_count: int, gamma: float) -> FloatArray:
    """Return covariates whose density is proportional to (distance from the center of the unit cube)^`gamma`."""
    directions = rng.uniform(-1, 1, (row_count, covariate_count))
    radii = rng.random((row_count, 1)) ** (1 / (covariate_count + gamma))
    covariates: FloatArray = 0.5 + 0.5 * radii * directions / np.abs(directions).max(axis=1, keepdims=True)
    return covariates


def sample_source_observations(
    scenario: Scenario, rng: Generator, row_count: int, *, gamma: float, kappa: float
) -> Observations:
    """Return `row_count` source rows with the transfer exponent `gamma` and the exploration coefficient `kappa`."""
    covariates = sample_source_covariates(rng, row_count, scenario.covariate_count, gamma)
    tail_probability = (1 - scenario.compute_band_probability(kappa)) / 2
    prices = np.interp(
        rng.random(row_count),
        [0, tail_probability, 1 - tail_probability, 1],
        [0, 0.5 - _BAND_WIDTH / 2, 0.5 + _BAND_WIDTH / 2, 1],
    )
    rewards = scenario.compute_mean_reward(covariates, prices) + scenario.sample_noise(rng, row_count)
    return Observations(covariates, prices, np.zeros(row_count), rewards, np.zeros(row_count, np.bool_))
