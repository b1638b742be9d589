"""Measure the coverage of replay's 95% confidence intervals on simulated logs of choice sets.

    python -m benchmarks.replay_choice_sets [LOG_COUNT [PAGE_COUNT]]

The markets are those of `benchmarks.choice_sets`. As in `replay_coverage`, each page gets the prices that maximize the
outcome model's predicted profit.
"""

import itertools
import sys

import numpy as np

from benchmarks.choice_sets import (
    COSTS,
    CUSTOMER_TYPES,
    LIST_PRICES,
    MULTIPLES,
    TEAM_SIZES,
    compute_profits,
    sample_choices,
)
from benchmarks.replay_coverage import check_intervals, print_coverage_table
from tldp_core.observations import Observations
from tldp_pricing.evaluation.replay.estimators import ProfitEstimator
from tldp_pricing.evaluation.replay.outcome_model import ALL_ROWS, fit_outcome_model

PLAN_COUNT = len(LIST_PRICES)
CANDIDATE_MULTIPLES = np.linspace(*MULTIPLES, 12)


def fit_simulated_log(market, page_count, seed, *, has_common_multiple=False):
    """Return each page's team size, and the outcome model of a log with random prices."""
    rng = np.random.default_rng(seed)
    teams = rng.integers(TEAM_SIZES, size=page_count)
    prices = LIST_PRICES * rng.uniform(*MULTIPLES, (page_count, 1 if has_common_multiple else PLAN_COUNT))
    choices, (pages, plans) = sample_choices(rng, market, teams, prices), np.indices(prices.shape).reshape(2, -1)
    log = Observations(
        covariates=teams[pages, None] / (TEAM_SIZES - 1),
        price=prices.ravel(),
        cost=COSTS[plans],
        outcome=1.0 * (choices[pages] == plans),
        is_policy_price=np.zeros(len(pages), np.bool_),
        item_key=plans + 1,
        list_price=LIST_PRICES[plans],
        set_key=pages + 1,
    )
    return teams, fit_outcome_model("purchase", log, (0,), seed, is_relative=True)


def optimize_multiples(model, groups):
    """Return the result of one pass of coordinate ascent over `groups`, each a list of plans that share a multiple."""
    multiples = np.ones((len(model.sets), PLAN_COUNT))
    for plans in groups:
        profits = []
        for candidate in CANDIDATE_MULTIPLES:
            multiples[:, plans] = candidate
            prices = multiples.ravel()
            row_profits = model.compute_margins(ALL_ROWS, prices) * model.predict_demand(ALL_ROWS, prices)
            profits.append(model.sets.sum_by_set(row_profits))
        multiples[:, plans] = CANDIDATE_MULTIPLES[np.argmax(profits, axis=0), None]
    return multiples


def run_trial(market, has_common_multiple, page_count, seed):
    """Return the flags of `check_intervals` for one log."""
    teams, model = fit_simulated_log(market, page_count, seed, has_common_multiple=has_common_multiple)
    estimator, all_plans = ProfitEstimator(model), list(range(PLAN_COUNT))
    bias = estimator.search_prices(CANDIDATE_MULTIPLES, seed).personalized_price_bias
    multiples = optimize_multiples(model, [all_plans, *([] if has_common_multiple else [[each] for each in all_plans])])
    true_profit, logged_profit = (
        compute_profits(market, teams, each.reshape(-1, PLAN_COUNT) * LIST_PRICES).sum()
        for each in (multiples, model.log.price)
    )
    return check_intervals(estimator, multiples.ravel(), bias, true_profit, true_profit - logged_profit)


def main(log_count=100, page_count=3000):
    print_coverage_table(
        (
            f"{market}, {'one multiple per page' if is_common else 'independent prices'}",
            [run_trial(market, is_common, page_count, seed) for seed in range(log_count)],
        )
        for market, is_common in itertools.product(CUSTOMER_TYPES, (False, True))
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
