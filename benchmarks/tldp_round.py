"""In-process CPU time of the `tldp` policy's initialisation and of one round, and of a reference round.

python -m benchmarks.tldp_round
"""

import resource
import time

import numpy as np

from tests.core.fixtures import create_observations
from tests.core.reference_tldp import ReferenceTldp
from tldp_core.observations import Source
from tldp_core.policies.base import PaperConstants
from tldp_core.policies.paper.tldp import TldpPolicy
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys
from tldp_pricing.evaluation.experiments.scenarios import SCENARIOS, QuadraticScenario, sample_source_observations
from tldp_pricing.evaluation.experiments.simulation import create_normalized_config

ROUND_COUNT = 10_000
REFERENCE_ROUND_COUNT = 300
CONSTANTS = PaperConstants(ROUND_COUNT, gamma=1, kappa=1, reward_max=1)
# Name, scenario, source row count, price count.
CASES = [
    ("Scenario 1.1", SCENARIOS["1.1"], 20_000, 10_001),
    ("no source", SCENARIOS["1.1"], 0, 10_001),
    ("a million source rows", SCENARIOS["1.1"], 1_000_000, 10_001),
    ("100 million prices", SCENARIOS["1.1"], 20_000, 100_000_001),
    ("Scenario 2.2", SCENARIOS["2.2"], 20_000, 10_001),
    ("5 covariates", QuadraticScenario(0.2, (0.1,) * 5), 20_000, 10_001),
    ("10 covariates", QuadraticScenario(0.2, (0.05,) * 10), 20_000, 10_001),
    ("50 covariates", QuadraticScenario(0.2, (0.01,) * 50), 20_000, 10_001),
]


def measure_policy(scenario, source_row_count, price_count):
    """Return the initialisation time in seconds, the time per round in microseconds, and the final ball count."""
    rng = np.random.default_rng(0)
    config = create_normalized_config(price_count, (0,) * scenario.covariate_count, 0, CONSTANTS)
    sources = [Source("history", sample_source_observations(scenario, rng, source_row_count, gamma=1, kappa=1))]
    objective, min_index, max_index = create_profit_objective(np.zeros(1)), np.array([0]), np.array([price_count - 1])
    batches = [
        PricingBatch(covariates, objective, min_index, max_index, create_random_keys(0, ordinal, 1))
        for ordinal, covariates in enumerate(rng.random((ROUND_COUNT, 1, scenario.covariate_count)))
    ]

    # An untimed first pass simulates the outcomes and loads the kernels. The timed pass replays it.
    policy, round_observations = TldpPolicy.from_sources(config, sources), []
    for batch in batches:
        prices = config.price_grid.get_prices(policy.select_prices(batch).price_index)
        rewards = scenario.compute_mean_reward(batch.covariates, prices) + scenario.sample_noise(rng, 1)
        round_observations.append(create_observations(batch.covariates, prices, rewards))
        policy.add_observations(round_observations[-1])
    init_start_time = time.process_time()
    policy = TldpPolicy.from_sources(config, sources)
    loop_start_time = time.process_time()
    for batch, observations in zip(batches, round_observations, strict=True):
        policy.select_prices(batch)
        policy.add_observations(observations)
    round_microseconds = (time.process_time() - loop_start_time) / ROUND_COUNT * 1e6
    return loop_start_time - init_start_time, round_microseconds, len(policy.get_partition_cells().radius)


def measure_reference():
    """Return the reference implementation's time per round in microseconds."""
    rng, scenario, prices = np.random.default_rng(0), SCENARIOS["1.1"], np.linspace(0, 1, 101)
    source = sample_source_observations(scenario, rng, 20_000, gamma=1, kappa=1)
    source_points = np.column_stack([source.covariates, source.price]).tolist()
    source_rows = list(zip(source_points, source.outcome.tolist(), strict=True))
    reference = ReferenceTldp(scenario.covariate_count, source_rows, prices.tolist(), CONSTANTS)
    start_time = time.process_time()
    for random_key in create_random_keys(0, 0, REFERENCE_ROUND_COUNT):
        covariates = rng.random(scenario.covariate_count)
        rewards = scenario.compute_mean_reward(covariates, prices)
        reference.run_round(covariates.tolist(), range(len(prices)), random_key, rewards.item)
    return (time.process_time() - start_time) / REFERENCE_ROUND_COUNT * 1e6


def main():
    print(f"{'':24}{'init, s':>10}{'round, µs':>11}{'balls':>8}{'peak MB':>9}")
    for name, *arguments in CASES:
        init_seconds, round_microseconds, ball_count = measure_policy(*arguments)
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name:24}{init_seconds:10.2f}{round_microseconds:11.1f}{ball_count:8}{peak_megabytes:9.0f}", flush=True)
    print(f"{f'reference, first {REFERENCE_ROUND_COUNT} rounds':34}{measure_reference():11.0f}")


if __name__ == "__main__":
    main()
