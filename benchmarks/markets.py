"""Simulated markets with known demand, used to develop and tune the `guided` policy.

Every demand function takes `(x, price, time)` and returns the mean outcome for each row of the covariate matrix `x`.
`time` runs from 0 to 1 over a simulation. The numeric literals are the arbitrary parameters of each scenario.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, ndtr

ROUND_COUNT = 10_000
"""Customers in one simulation."""
BATCH_SIZE = 20
"""Customers priced between two policy updates."""


def make_uniform_sampler(dimension):
    """Return a sampler of `dimension` independent covariates, each uniform on [0, 1)."""
    return lambda rng, row_count: rng.random((row_count, dimension))


@dataclass(frozen=True)
class HistorySpec:
    """The parameters that generate one historical data set.

    Attributes:
        row_count: Number of offers.
        demand: Demand function of the historical market; None uses the target market's.
        sample_prices: `(rng, x, confounder)` to prices normalized to [0, 1].
        confounder_std: Log-scale standard deviation of a valuation multiplier that affects both demand and
            `sample_prices` but is absent from the covariates.
    """

    row_count: int = 15_000
    demand: Callable | None = None
    sample_prices: Callable = lambda rng, x, confounder: rng.random(len(x))
    confounder_std: float = 0.0


@dataclass(frozen=True)
class Market:
    """A simulated market.

    Attributes:
        outcome: "purchase", "units" or "revenue".
        levels: Level count of each covariate; 0 for a numeric covariate.
        sample_covariates: `(rng, row_count)` to a covariate matrix.
        demand: `(x, price, time)` to the mean outcome.
        noise_scale: Log-normal overdispersion for "units"; scale of Student's t noise for "revenue".
    """

    outcome: str
    levels: tuple[int, ...]
    sample_covariates: Callable
    demand: Callable
    min_price: float
    max_price: float
    cost: float = 0.0
    histories: tuple[HistorySpec, ...] = (HistorySpec(),)
    noise_scale: float = 0.3

    def compute_profit(self, x, price, time):
        """Return the expected profit for each row of `x` at `price`."""
        mean = self.demand(x, price, time)
        return mean if self.outcome == "revenue" else (price - self.cost) * mean

    def sample_outcomes(self, rng, mean):
        """Sample one outcome for each expected value in `mean`."""
        if self.outcome == "purchase":
            return (rng.random(len(mean)) < mean).astype(float)
        if self.outcome == "units":
            multiplier = rng.lognormal(-(self.noise_scale**2) / 2, self.noise_scale, len(mean))
            return rng.poisson(mean * multiplier).astype(float)
        return mean + self.noise_scale * rng.standard_t(5, len(mean))

    def sample_histories(self, rng):
        """Return one `(x, price, outcome)` tuple of arrays for each element of `histories`."""
        datasets = []
        for spec in self.histories:
            x = self.sample_covariates(rng, spec.row_count)
            confounder = rng.lognormal(0, spec.confounder_std, spec.row_count)
            normalized_price = np.clip(spec.sample_prices(rng, x, confounder), 0, 1)
            price = self.min_price + (self.max_price - self.min_price) * normalized_price
            mean = (spec.demand or self.demand)(x, price / confounder, 0.0)
            datasets.append((x, price, self.sample_outcomes(rng, mean)))
        return datasets


def sample_retail_covariates(rng, row_count):
    """Sample a skewed income (15% missing), a region (120 levels), a device (3 levels) and an age."""
    income = np.minimum(rng.lognormal(0, 0.8, row_count) / 40, 1)
    income[rng.random(row_count) < 0.15] = np.nan
    region_weights = 1 / np.arange(3, 123)
    region = rng.choice(120, row_count, p=region_weights / region_weights.sum())
    return np.column_stack([income, region, rng.choice(3, row_count, p=[0.5, 0.35, 0.15]), rng.beta(2, 3, row_count)])


REGION_EFFECTS = np.random.default_rng(7).normal(0, 0.2, 120)


def compute_retail_demand(x, price, time):
    income = np.nan_to_num(x[:, 0] * 40, nan=0.7)
    device_effect = np.array([0.0, 0.25, -0.2])[x[:, 2].astype(int)]
    log_valuation = np.log(45) + 0.35 * np.log(income) + REGION_EFFECTS[x[:, 1].astype(int)] + device_effect
    return (0.4 + 0.4 * x[:, 3]) * ndtr((log_valuation - np.log(price)) / 0.3)


def compute_linear_demand(x, price, time):
    return np.clip(0.7 * (1 - price / (900 + 1500 * x[:, 0] + 900 * np.abs(x[:, 1] - 0.5))), 0, 1)


def compute_mixture_demand(x, price, time):
    loyal_fraction = 0.1 + 0.45 * x[:, 0]
    return 0.9 * (
        loyal_fraction * expit((15 + 3 * x[:, 1] - price) / 1.2)
        + (1 - loyal_fraction) * expit((6 + 2 * x[:, 2] - price) / 0.6)
    )


def compute_radial_demand(x, price, time):
    proximity = np.exp(-((x[:, 0] - 0.6) ** 2 + (x[:, 1] - 0.4) ** 2) / 0.08)
    return 0.75 * np.exp(-((price / (90 + 170 * proximity + 40 * x[:, 2])) ** 3))


def compute_threshold_demand(x, price, time):
    valuation = np.where(x[:, 0] + 0.7 * x[:, 1] - 0.5 * x[:, 2] > 0.65, 0.062, 0.034)
    return 0.6 * expit((valuation - price) / 0.005)


def compute_round_number_demand(x, price, time):
    return expit(1.5 + 1.5 * x[:, 0] - price * (0.034 - 0.014 * x[:, 1])) * np.where(price >= 100, 0.7, 1.0)


def compute_isoelastic_demand(x, price, time):
    return (2 + 6 * x[:, 0]) * (price / 4) ** -(1.6 + 1.8 * x[:, 1] + 0.6 * x[:, 2])


def compute_high_dimensional_demand(x, price, time):
    valuation = 28_000 * np.exp((x[:, :12] - 0.5) @ (0.7 * (-0.75) ** np.arange(12)))
    return 0.5 / (1 + (price / valuation) ** 5)


def compute_ridge_demand(x, price, time):
    optimal_price = 30 + 35 * x[:, 0] + 15 * np.sin(5 * x[:, 1])
    return 20 + 10 * x[:, 2] + 30 / (1 + ((price - optimal_price) / 15) ** 2)


def compute_seasonal_demand(x, price, time):
    return compute_radial_demand(x, price / (1 + 0.3 * np.sin(2 * np.pi * time)), time)


def compute_shifted_demand(x, price, time):
    return compute_linear_demand(x, price / (1.0 if time < 0.35 else 1.5), time)


RETAIL = Market("purchase", (0, 120, 3, 0), sample_retail_covariates, compute_retail_demand, 10, 150, cost=8)
STRAIGHT = Market("purchase", (0,) * 3, make_uniform_sampler(3), compute_linear_demand, 200, 2500, cost=150)
DOWNTOWN = Market("purchase", (0,) * 4, make_uniform_sampler(4), compute_radial_demand, 20, 320)
ELASTIC = Market("units", (0,) * 3, make_uniform_sampler(3), compute_isoelastic_demand, 2.2, 9, cost=2, noise_scale=0.5)

MARKETS = {
    "retail": RETAIL,
    "straight": STRAIGHT,
    "two-crowds": Market("purchase", (0,) * 3, make_uniform_sampler(3), compute_mixture_demand, 2, 22),
    "downtown": DOWNTOWN,
    "border": Market("purchase", (0,) * 4, make_uniform_sampler(4), compute_threshold_demand, 0.01, 0.09),
    "round-number": Market(
        "purchase", (0,) * 2, make_uniform_sampler(2), compute_round_number_demand, 40, 200, cost=25
    ),
    "elastic": ELASTIC,
    "many": Market(
        "purchase", (0,) * 30, make_uniform_sampler(30), compute_high_dimensional_demand, 8_000, 60_000, cost=6_000
    ),
    "ridge": Market("revenue", (0,) * 3, make_uniform_sampler(3), compute_ridge_demand, 5, 100, noise_scale=6),
    "unrelated": replace(
        DOWNTOWN,
        histories=(HistorySpec(demand=lambda x, price, time: compute_radial_demand(x[:, ::-1], 0.7 * price, time)),),
    ),
    "richer": replace(
        RETAIL, histories=(HistorySpec(demand=lambda x, price, time: compute_retail_demand(x, 1.4 * price, time)),)
    ),
    "bargained": replace(
        STRAIGHT,
        histories=(HistorySpec(sample_prices=lambda rng, x, confounder: 0.3 * confounder, confounder_std=0.3),),
    ),
    "one-price": replace(
        ELASTIC, histories=(HistorySpec(sample_prices=lambda rng, x, confounder: rng.normal(0.6, 0.02, len(x))),)
    ),
    "seasons": replace(DOWNTOWN, demand=compute_seasonal_demand),
    "boom": replace(STRAIGHT, demand=compute_shifted_demand),
}
for market_name in ("retail", "two-crowds", "downtown", "elastic", "ridge"):
    MARKETS[f"{market_name}-cold"] = replace(MARKETS[market_name], histories=())
