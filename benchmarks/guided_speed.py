"""The CPU time of `guided` for a quote, an observation, a refit on 30,000 rows and a snapshot.

    python -m benchmarks.guided_speed [--long]

`--long` instead trains one market on ten million observations, and reports the time of a refit as they grow.
"""

import io
import resource
import sys
import time
from functools import partial
from itertools import starmap

import numpy as np
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks.markets import HistorySpec, Market, make_uniform_sampler
from benchmarks.regret import GuidedAgent, create_unbounded_batch
from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.policies.base import MAX_REFIT_OBSERVATIONS, PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.price_grid import create_step_grid

ROW_COUNT = 30_000
BATCH_SIZE = 1_000


def compute_demand(x, price, elapsed):
    return 0.8 * expit((30 + 30 * x[:, 0] + 25 * x[:, 1] * x[:, 2] + 10 * (x[:, 3] > 0.6) - price) / 8)


def create_market(covariate_count, histories):
    sampler = make_uniform_sampler(covariate_count)
    return Market("purchase", (0,) * covariate_count, sampler, compute_demand, 1, 101, histories=histories)


def measure_cpu_seconds(function, repeat_count=1):
    start_time = time.process_time()
    for _ in range(repeat_count):
        function()
    return (time.process_time() - start_time) / repeat_count


def measure_operations(covariate_count, step_count, row_count=ROW_COUNT):
    """Return one line with the time of each operation of the policy."""
    market = create_market(covariate_count, (HistorySpec(row_count),) * 2)
    history, observations = (
        Observations(covariates, price, np.zeros(row_count), outcome, np.ones(row_count, bool))
        for covariates, price, outcome in market.sample_histories(np.random.default_rng(0))
    )
    config = PolicyConfig("purchase", create_step_grid(1, 100 / step_count, step_count + 1), market.levels)
    sources, policies = [Source("history", history)], []
    start_seconds = measure_cpu_seconds(lambda: policies.append(GuidedPolicy.from_sources(config, sources)))
    policy, split = policies[0], row_count * 5 // 6
    earlier, later = observations.select_rows(slice(split)), observations.select_rows(slice(split, None))
    policy.add_observations(earlier)
    retraining_seconds = measure_cpu_seconds(lambda: policy.refit(sources, earlier))
    observation_seconds = measure_cpu_seconds(lambda: policy.add_observations(later)) / len(later)
    refit_seconds = measure_cpu_seconds(lambda: policy.refit(sources, observations))
    batch = create_unbounded_batch(config.price_grid, observations.covariates[:BATCH_SIZE])
    single_request = batch.select_rows(slice(1))
    policy.select_prices(single_request)
    quote_seconds = measure_cpu_seconds(lambda: policy.select_prices(single_request), 2_000)
    batched_quote_seconds = measure_cpu_seconds(lambda: policy.select_prices(batch), 5) / BATCH_SIZE
    snapshot = io.BytesIO()
    np.savez(snapshot, **policy.export_state())
    restore_seconds = measure_cpu_seconds(
        lambda: GuidedPolicy.from_state(config, dict(np.load(io.BytesIO(snapshot.getvalue()))), list), 10
    )
    return (
        f"{covariate_count} covariates, {step_count:,} steps: "
        f"quote {quote_seconds * 1e6:.0f} µs ({batched_quote_seconds * 1e6:.0f} in a batch), "
        f"observation {observation_seconds * 1e6:.1f} µs, start {start_seconds:.2f} s, "
        f"refit {refit_seconds:.2f} s, retraining {retraining_seconds:.2f} s, "
        f"snapshot {snapshot.tell() // 1000} kB, restore {restore_seconds * 1e3:.1f} ms"
    )


def measure_long_run(total_count=10**7, batch_size=5_000):
    """Yield one line at 1%, 10% and 100% of `total_count` observations."""
    market, rng = create_market(5, (HistorySpec(ROW_COUNT),)), np.random.default_rng(0)
    agent, recent, refit_seconds = (
        GuidedAgent(market, market.sample_histories(rng), 0),
        create_empty_observations(5),
        [],
    )
    for count in range(batch_size, total_count + 1, batch_size):
        covariates = market.sample_covariates(rng, batch_size)
        price = agent.select_prices(covariates)
        outcome = market.sample_outcomes(rng, compute_demand(covariates, price, 0))
        observations = agent.create_observations(covariates, price, outcome, is_policy_price=True)
        recent = concatenate_observations([recent, observations]).select_rows(slice(-MAX_REFIT_OBSERVATIONS, None))
        agent.policy.add_observations(observations)
        if agent.policy.is_refit_due():
            refit_seconds.append(measure_cpu_seconds(partial(agent.policy.refit, agent.sources, recent)))
        if count in (total_count // 100, total_count // 10, total_count):
            profits = [market.compute_profit(covariates, each, 0) for each in np.linspace(1, 101, 201)]
            loss = 1 - market.compute_profit(covariates, price, 0).sum() / np.max(profits, axis=0).sum()
            yield (
                f"{count:,} observations: refit {np.median(refit_seconds):.2f} s (at most {max(refit_seconds):.2f}), "
                f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB, current loss {loss:.2%}"
            )
            refit_seconds.clear()


if __name__ == "__main__":
    with threadpool_limits(1):
        measure_operations(5, 100, row_count=1_200)  # loads the compiled kernels
        cases = [(5, 100), (5, 10**8), (50, 10_000)]
        for line in measure_long_run() if "--long" in sys.argv else starmap(measure_operations, cases):
            print(line, flush=True)
