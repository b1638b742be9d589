"""Ablation of the bid price, with known demand curves: the percentage of a hindsight bound that each variant loses.

    python -m benchmarks.inventory [--seeds 3] [--scenarios NAME ...]

The bound knows the arrivals and sells exactly the mean demand, so no policy reaches it. The last table has no
sampling error: it compares the expected revenue of a few units with that of the exact dynamic programme.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from scipy.special import expit, softmax
from scipy.stats import nbinom

from tldp_core.demand.types import Z_SCORE_90, DemandCurve
from tldp_core.observations import Observations
from tldp_core.offers import Offers
from tldp_core.pricing import bid_prices
from tldp_core.pricing.inventory_estimation import estimate_profile, list_item_histories
from tldp_core.pricing.inventory_profile import create_constant_profile
from tldp_core.pricing.objective import create_profit_objective

DAY = 86_400.0
PRICES = np.geomspace(0.3, 3.0, 120)
SALVAGE_VALUE = 0.1
UNITS_DISPERSION = 0.25
LEVEL_DEVIATION = 0.6
LEVELS = LEVEL_DEVIATION * np.linspace(-4, 4, 41)


@dataclass(frozen=True)
class Scenario:
    """Visits in time order, and each item's `units` and `deadline`. Items that expire by day 0 are the history."""

    day: np.ndarray
    item: np.ndarray
    covariates: np.ndarray
    units: np.ndarray
    deadline: np.ndarray
    compute_demand: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    outcome: str = "purchase"
    has_stated_counts: bool = False
    mean_delay: float = 0.0
    hidden_levels: np.ndarray | None = None
    """The log of each item's factor on `compute_demand`, which a policy must estimate from sales."""


def sample_visits(rng, mean_counts, duration, deadline, *, growth, step):
    """Return the day, the item and the elapsed fraction of visits whose rate grows by exp(`growth`) over `duration`."""
    item = np.repeat(np.arange(len(mean_counts)), rng.poisson(mean_counts))
    fraction = np.log1p(rng.random(len(item)) * np.expm1(growth)) / growth
    day = deadline[item] - duration[item] + np.floor(fraction * duration[item] / step) * step
    order = np.argsort(day, kind="stable")
    return day[order], item[order], (1 - (deadline[item] - day) / duration[item])[order]


def create_deadlines(item_count, duration):
    """Return staggered deadlines, of which the first half are before day 0."""
    index = np.arange(item_count)
    return np.where(index < item_count // 2, -1.0 - index % 50, duration + index % 3)


def create_flights(rng):
    """Traffic and the share of business customers rise towards the deadline, and a sale takes two days on average."""
    item_count, duration = 120, np.full(120, 30.0)
    deadline, level = create_deadlines(item_count, duration), rng.lognormal(0, 0.15, item_count)
    mean_counts = 400 * rng.lognormal(0, 0.4, item_count)
    day, item, fraction = sample_visits(rng, mean_counts, duration, deadline, growth=2.0, step=1)
    covariates = np.c_[rng.random(len(day)) < 0.6 * fraction**3, rng.random(len(day))]

    def compute_demand(item, covariates, prices):
        valuation = level[item] * np.exp(0.7 * covariates[:, 0] + 0.4 * covariates[:, 1] - 0.4)
        return 0.4 * expit(4 * np.log(valuation[:, None] / prices))

    return Scenario(day, item, covariates, np.full(item_count, 40.0), deadline, compute_demand, mean_delay=2.0)


def create_festivals(rng):
    """800 units, selling periods of 15 to 45 days, falling traffic, and valuations that rise with a covariate."""
    item_count = 30
    duration = rng.integers(15, 46, item_count) * 1.0
    deadline, level = create_deadlines(item_count, duration), rng.lognormal(0, 0.2, item_count)
    mean_counts = 5_000 * rng.lognormal(0, 0.4, item_count)
    day, item, fraction = sample_visits(rng, mean_counts, duration, deadline, growth=-1.0, step=1)

    def compute_demand(item, covariates, prices):
        choke_price = level[item] * (1.2 + covariates[:, 0]) * (0.7 + 0.6 * covariates[:, 1])
        return 0.6 * np.maximum(1 - prices / choke_price[:, None], 0)

    covariates = np.c_[fraction, rng.random(len(day))]
    return Scenario(day, item, covariates, np.full(item_count, 800.0), deadline, compute_demand)


def create_clearance(rng):
    """Ten weekly prices, with overdispersed demand of unknown level, and valuations that fall over the season."""
    item_count, week_count = 400, 10
    deadline = np.where(np.arange(item_count) < item_count // 2, -280.0, 7.0 * week_count)
    item = np.concatenate([np.tile(half, week_count) for half in np.split(np.arange(item_count), 2)])
    week = np.tile(np.repeat(np.arange(week_count), item_count // 2), 2)
    level = 8 * rng.lognormal(0, 0.8, item_count)

    def compute_demand(item, covariates, prices):
        return level[item, None] * np.exp(2.5 * (1 - prices * (1 + 0.7 * covariates[:, :1])))

    hidden_levels = rng.normal(0, LEVEL_DEVIATION, item_count)
    units = np.ceil(6 * level * rng.lognormal(hidden_levels / 2, 0.4))
    day = deadline[item] - 7.0 * (week_count - week)
    return Scenario(
        day, item, week[:, None] / week_count, units, deadline, compute_demand, "units", True, 0.0, hidden_levels
    )


SCENARIOS = {"flights": create_flights, "festivals": create_festivals, "clearance": create_clearance}
COMMON_VARIANTS = ("complete", "no_bid_price", "deterministic_demand")
TRAFFIC_VARIANTS = ("uniform_traffic", "no_rate_prior", "no_rate_uncertainty", "current_customer")
VARIANTS = {
    "flights": (*COMMON_VARIANTS, *TRAFFIC_VARIANTS, "constant_customer_mix", "no_commitments"),
    "festivals": (*COMMON_VARIANTS, *TRAFFIC_VARIANTS, "constant_covariates"),
    "clearance": (*COMMON_VARIANTS, "constant_covariates", "no_demand_uncertainty"),
}


@dataclass(frozen=True)
class Predictor:
    """The demand `compute_demand`, with a lognormal posterior on each item's factor."""

    compute_demand: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    log_means: np.ndarray
    deviations: np.ndarray

    def predict_demand(self, offers, prices):
        factors = np.exp(self.log_means[offers.item_key, None])
        return factors * self.compute_demand(offers.item_key, offers.covariates, prices)

    def predict_interval(self, offers, prices):
        mean = self.predict_demand(offers, prices)
        margin = Z_SCORE_90 * self.deviations[offers.item_key, None] * mean
        return DemandCurve(mean, mean - margin, mean + margin)


def create_predictor(scenario, variant, log_posteriors):
    if scenario.hidden_levels is None:
        return Predictor(scenario.compute_demand, *np.zeros((2, len(scenario.units))))
    posteriors = softmax(log_posteriors, axis=1)
    means = posteriors @ LEVELS
    deviations = np.sqrt(np.maximum(posteriors @ LEVELS**2 - means**2, 0))
    return Predictor(scenario.compute_demand, means, deviations * (variant != "no_demand_uncertainty"))


def solve_fluid_program(stages, units):
    """Replace `solve_program` with the bid price at which the mean demand equals `units`."""
    rows = zip(units, stages.demand.sum(axis=1), stages.bid_prices, strict=True)
    return np.array([np.interp(-count, -demand, actions) for count, demand, actions in rows]), units


def fit_profile(scenario, variant):
    rows = scenario.deadline[scenario.item] <= 0
    covariates, zeros = scenario.covariates[rows], np.zeros(rows.sum())
    observations = Observations(
        covariates,
        zeros,
        zeros,
        zeros,
        zeros > 0,
        item_key=scenario.item[rows] + 1,
        local_time=DAY * scenario.day[rows],
    )

    def score_customers(covariates):
        return scenario.compute_demand(np.zeros(len(covariates), int), covariates, PRICES[None, 30:90:20]).sum(axis=1)

    histories = list_item_histories(observations, is_own=True)
    profile = estimate_profile(histories, [0] * covariates.shape[1], score_customers)
    constant_profile = create_constant_profile(covariates.shape[1])
    changes = {
        "uniform_traffic": {"traffic": profile.knots},
        "no_rate_prior": {"mean_rate": 0.0},
        "constant_covariates": {"covariate_paths": 0 * profile.covariate_paths},
        "current_customer": {"is_persistent": constant_profile.is_persistent},
    }.get(variant, {})
    if variant == "constant_customer_mix":
        undated_histories = [each._replace(time_to_deadline=np.nan * each.time_to_deadline) for each in histories]
        customers = estimate_profile(undated_histories, [0] * covariates.shape[1], score_customers).customers
        changes = {"customers": np.repeat(customers, len(profile.customers), axis=0)}
    return profile._replace(dispersion=UNITS_DISPERSION * (scenario.outcome == "units"), **changes)


def compute_bid_prices(scenario, profile, variant, rows, *, units, predictor):
    """Return the bid price of each of `rows`, which are the visits of one day, given the available `units` by item."""
    day, item_count = scenario.day[rows[0]], len(units)
    items, first_rows, inverse, counts = np.unique(scenario.item[rows], True, True, True)
    time_left = DAY * (scenario.deadline[items] - day)
    earlier_counts = np.bincount(scenario.item[: rows[0]], minlength=item_count)[items]
    if scenario.has_stated_counts:
        future_counts, rate_variance = np.bincount(scenario.item)[items] - earlier_counts - counts, 0.0 * counts
    else:
        elapsed = DAY * (day - scenario.day[np.unique(scenario.item, return_index=True)[1][items]])
        forecasts = map(profile.forecast_quote_count, time_left, elapsed, earlier_counts)
        remaining_counts, rate_variance = np.array(list(forecasts)).T
        future_counts = np.maximum(remaining_counts - counts + 1, 0)
    ones = np.ones(len(items))
    batch = bid_prices.InventoryBatch(
        offers=Offers(scenario.covariates[rows[first_rows]], items, ones, DAY * day * ones),
        objective=create_profit_objective(SALVAGE_VALUE * ones),
        min_price=PRICES[0] * ones,
        max_price=PRICES[-1] * ones,
        units=np.maximum(units[items], 1.0),
        current_count=counts * 1.0,
        future_count=future_counts * 1.0,
        rate_variance=rate_variance * (variant != "no_rate_uncertainty"),
        time_to_deadline=time_left,
        local_deadline=DAY * scenario.deadline[items],
    )
    return solve_batch(predictor, scenario.outcome, profile, batch, variant)[inverse]


def solve_batch(predictor, outcome, profile, batch, variant):
    is_fluid = variant == "deterministic_demand"
    with patch.object(bid_prices, "solve_program", solve_fluid_program) if is_fluid else nullcontext():
        return bid_prices.compute_plans(predictor, outcome, profile, batch).bid_price


def simulate_profit(scenario, variant, rng):
    """Return the profit over the salvage value. A delayed sale takes its unit when it is reported, if one is left."""
    profile, row_count = fit_profile(scenario, variant), len(scenario.day)
    draws, delays = rng.random(row_count), rng.exponential(scenario.mean_delay, row_count)
    due_days = np.minimum(scenario.day + delays, scenario.deadline[scenario.item])
    units, prices, expected_sales, pending_sales = scenario.units.copy(), *np.zeros((3, row_count))
    profit, log_posteriors = 0.0, np.tile(-((LEVELS / LEVEL_DEVIATION) ** 2) / 2, (len(units), 1))
    for day in [*np.unique(scenario.day[scenario.deadline[scenario.item] > 0]), np.inf]:
        due_rows = np.flatnonzero((pending_sales > 0) & (due_days <= day))
        for row in due_rows[np.argsort(due_days[due_rows], kind="stable")]:
            sold_units = min(pending_sales[row], units[scenario.item[row]])
            units[scenario.item[row]] -= sold_units
            profit += sold_units * (prices[row] - SALVAGE_VALUE)
        pending_sales[due_rows] = expected_sales[due_rows] = 0
        if not len(rows := np.flatnonzero((scenario.day == day) & (units[scenario.item] > 0))):
            continue
        available_units = units
        if scenario.mean_delay and variant != "no_commitments":
            open_fraction = np.exp(np.minimum(scenario.day - day, 0) / scenario.mean_delay)
            available_units = units - np.bincount(scenario.item, expected_sales * open_fraction)
        costs = np.full(len(rows), SALVAGE_VALUE)
        if variant != "no_bid_price":
            predictor = create_predictor(scenario, variant, log_posteriors)
            costs += compute_bid_prices(scenario, profile, variant, rows, units=available_units, predictor=predictor)
        demand = scenario.compute_demand(scenario.item[rows], scenario.covariates[rows], PRICES[None])
        best = ((PRICES - costs[:, None]) * (demand + 1e-12)).argmax(axis=1)
        mean = demand[np.arange(len(rows)), best]
        prices[rows], expected_sales[rows] = PRICES[best], mean
        if scenario.outcome == "units":
            shape, items = 1 / UNITS_DISPERSION, scenario.item[rows]
            true_mean = mean * np.exp(scenario.hidden_levels[items])
            pending_sales[rows] = nbinom.ppf(draws[rows], shape, shape / (shape + true_mean))
            probabilities = shape / (shape + mean[:, None] * np.exp(LEVELS))
            log_posteriors[items] += nbinom.logpmf(pending_sales[rows, None], shape, probabilities)
        else:
            pending_sales[rows] = draws[rows] < mean
    return profit


def compute_bound(scenario):
    """Return the dual value of the fluid programme on the realised visits."""
    total, actions = 0.0, np.linspace(0, PRICES[-1], 61)
    for item in np.flatnonzero(scenario.deadline > 0):
        rows = np.flatnonzero(scenario.item == item)
        sample = rows[:: len(rows) // 500 + 1]
        demand = scenario.compute_demand(scenario.item[sample], scenario.covariates[sample], PRICES[None, ::2])
        demand = demand if scenario.hidden_levels is None else demand * np.exp(scenario.hidden_levels[item])
        values = (demand[:, None] * (PRICES[::2] - SALVAGE_VALUE - actions[:, None])).max(axis=2).clip(0)
        total += (len(rows) * values.mean(axis=0) + actions * scenario.units[item]).min()
    return total


def compute_exact_loss(unit_count, visitor_count, variant):
    """Return the percentage of the optimal expected revenue lost with the sale probability exp(-price)."""
    prices = np.linspace(0.2, 4, 800)
    units, future_counts = (each.ravel() for each in np.meshgrid(np.arange(1.0, unit_count + 1), range(visitor_count)))
    ones, demand = np.ones(len(units)), np.exp(-prices)
    offers, objective = Offers(np.empty((len(units), 0)), np.zeros(len(units), int)), create_profit_objective(0 * ones)
    batch = bid_prices.InventoryBatch(
        offers, objective, 0.2 * ones, 4 * ones, units, ones, 1.0 * future_counts, 0 * ones, ones, ones
    )
    predictor = Predictor(lambda _item, _covariates, prices: np.exp(-prices), np.zeros(1), np.zeros(1))
    values, optimal_values = np.zeros((2, unit_count + 1))
    for costs in solve_batch(predictor, "purchase", create_constant_profile(0), batch, variant).reshape(-1, unit_count):
        best = (demand * (prices - costs[:, None])).argmax(axis=1)
        values[1:] += demand[best] * (prices[best] - np.diff(values))
        optimal_values[1:] += (demand * (prices - np.diff(optimal_values)[:, None])).max(axis=1)
    return 100 - 100 * values[-1] / optimal_values[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    arguments = parser.parse_args()
    for name in arguments.scenarios:
        scenarios = [SCENARIOS[name](np.random.default_rng(seed)) for seed in range(arguments.seeds)]
        bounds, reference_losses = np.array(list(map(compute_bound, scenarios))), None
        for variant in VARIANTS[name]:
            generators = (np.random.default_rng([1, seed]) for seed in range(arguments.seeds))
            profits = [simulate_profit(each, variant, rng) for each, rng in zip(scenarios, generators, strict=True)]
            losses = 100 - 100 * np.array(profits) / bounds
            reference_losses = losses if reference_losses is None else reference_losses
            differences = losses - reference_losses
            error = differences.std() / np.sqrt(max(len(losses) - 1, 1))
            print(f"{name:10} {variant:22} {losses.mean():6.2f} {differences.mean():+6.2f} ± {error:.2f}", flush=True)
    for counts in (1, 20), (5, 54), (15, 60):
        losses = [compute_exact_loss(*counts, variant) for variant in ("complete", "deterministic_demand")]
        print("{} units, {} visitors: complete {:.2f}, deterministic_demand {:.2f}".format(*counts, *losses))


if __name__ == "__main__":
    main()
