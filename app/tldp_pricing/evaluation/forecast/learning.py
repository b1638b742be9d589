"""How quickly the market's policy learns: it runs on a few scenarios, and the others are interpolated.

The regret is the profit per customer that the policy loses against the best prices for the scenario.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, Source
from tldp_core.policies.base import Policy
from tldp_core.pricing.goal import Goal
from tldp_core.random import create_random_keys
from tldp_pricing.evaluation.choice_sets import select_prices
from tldp_pricing.evaluation.forecast.customers import CustomerSample
from tldp_pricing.evaluation.forecast.scenarios import Scenarios

MAX_SIMULATED_ROWS = 10_000
"""After the last simulated checkpoint, the regret decreases with the square root of the number of customers."""
SIMULATED_QUANTILES = (0.3, 0.7, 0.93)
"""The policy runs on the scenarios at these quantiles of the initial regret."""
_MIN_CHECKPOINT_INTERVAL = 200
_CHECKPOINT_GROWTH_FACTOR = 1.65
"""After more growth, one refit of `guided` would repeat the refits that it skipped."""
_ONLINE_BATCH_SIZE = 10
"""The batch size for a policy that learns between refits. `guided` does not, so its batch ends at a checkpoint."""


def list_checkpoints(customer_count: float) -> FloatArray:
    """Return increasing numbers of the policy's customers, from 0 to `customer_count`."""
    checkpoints = [0]
    while checkpoints[-1] < customer_count:
        checkpoints.append(
            max(checkpoints[-1] + _MIN_CHECKPOINT_INTERVAL, int(checkpoints[-1] * _CHECKPOINT_GROWTH_FACTOR))
        )
    return np.minimum(checkpoints, float(customer_count))


def select_sample_prices(policy: Policy, customers: CustomerSample) -> FloatArray:
    """Return the price that `policy` quotes to each of `customers`, including exploration."""
    indices = np.arange(len(customers.rows))
    batch = customers.build_batch(indices, create_random_keys(0, 0, len(indices)))
    return select_prices(policy, customers.market.price.grid, batch, customers.sets)


def estimate_regrets(
    policy: Policy,
    sources: Sequence[Source],
    groups: Sequence[Scenarios],
    initial_regrets: FloatArray,
    checkpoints: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return the regret of each scenario of `groups` at each of `checkpoints`. `policy` is not mutated."""
    set_size = max(group.demand.customers.sets.sizes.mean() for group in groups)
    simulated_counts = checkpoints[:-1][checkpoints[:-1] * set_size <= MAX_SIMULATED_ROWS].astype(np.int64)
    if len(simulated_counts) == 1:
        return np.column_stack([initial_regrets, initial_regrets])
    market = groups[0].demand.customers.market
    references = [(group, index) for group in groups for index in range(len(group))]
    order = np.argsort(initial_regrets, kind="stable")
    simulated_indices = order[(np.array(SIMULATED_QUANTILES) * len(order)).astype(np.int64)]
    paths = []
    for group, index in (references[each] for each in simulated_indices):
        state = {key: array.copy() for key, array in policy.export_state().items()}
        policy_copy = policy.from_state(market.to_policy_config(), state, lambda: sources)
        paths.append(_simulate_regrets(policy_copy, sources, group.select_scenario(index), simulated_counts, rng))
    knots = np.append(0.0, initial_regrets[simulated_indices])
    # Beyond the last knot, the regret is proportional to the initial regret.
    factors = np.maximum(initial_regrets / knots[-1], 1.0) if knots[-1] > 0 else 1.0
    columns = [factors * np.interp(initial_regrets, knots, np.append(0.0, values)) for values in np.transpose(paths)]
    # The regret does not vanish without exploration, or if the policy maximises something other than profit.
    exponent = 0.5 if market.explore and market.objective.to_goal() == Goal() else 0.0
    decay = (simulated_counts[-1] / checkpoints[len(simulated_counts) :]) ** exponent
    return np.column_stack([initial_regrets, *columns, np.outer(columns[-1], decay)])


def _simulate_regrets(
    policy: Policy, sources: Sequence[Source], scenario: Scenarios, checkpoints: IntArray, rng: np.random.Generator
) -> list[float]:
    """Train `policy` on the single `scenario`, and return its regret at each of `checkpoints` after the first."""
    customers, customer_count = scenario.demand.customers, int(checkpoints[-1])
    market, optimal_profit = customers.market, scenario.compute_optimal_profits()[0]
    indices, sets = customers.sets.select_sets(rng.choice(len(customers.sets), customer_count, p=customers.set_weights))
    requests = customers.build_batch(indices, create_random_keys(int(rng.integers(2**62)), 0, len(indices)))
    observations = replace(_create_observations(customers.rows.select_rows(indices)), set_key=sets.keys)
    batch_size = customer_count if market.policy == "guided" else _ONLINE_BATCH_SIZE
    regrets = []
    for first, last in zip(checkpoints[:-1].tolist(), checkpoints[1:].tolist(), strict=True):
        for start in range(first, last, batch_size):
            rows, batch_sets = sets.select_sets(slice(start, min(start + batch_size, last)))
            prices = select_prices(policy, market.price.grid, requests.select_rows(rows), batch_sets)
            (means,) = scenario.predict_demand(prices, (indices[rows], batch_sets))
            observations.price[rows] = prices
            observations.outcome[rows] = scenario.demand.noise.sample_outcomes(means, batch_sets, rng)
            policy.add_observations(observations.select_rows(rows))
        if policy.is_refit_due():
            policy.refit(sources, observations.select_rows(slice(sets.offsets[last])))
        profit = scenario.compute_moments(select_sample_prices(policy, customers)).mean[0]
        regrets.append(max(float(optimal_profit - profit), 0.0))
    return regrets


def _create_observations(rows: Observations) -> Observations:
    """Return the offers of `rows`, with uninitialized prices and outcomes."""
    row_count = len(rows)
    observations = Observations(
        rows.covariates, np.empty(row_count), rows.cost, np.empty(row_count), np.ones(row_count, np.bool_)
    )
    return replace(observations, item_key=rows.item_key, list_price=rows.list_price, local_time=rows.local_time)
