"""Profit of jointly priced plans, on customers whom one multinomial logit does not describe exactly.

    python -m benchmarks.choice_sets [--seeds 2] [--pages 1500]

Customers differ in an observed team size. In the `mixed` market they also have an unobserved price sensitivity and an
unobserved interest that all plans share. Profits are expectations, as fractions of the best ordered prices for each
team size. The service starts from 4,000 pages with random prices.
"""

import argparse
import itertools
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_pricing.schemas import Feedback, QuoteSetRequest, SetItem

CONFIG = """
[markets.plans]
price = { min = 0.6, max = 1.7, relative_to = "list_price" }
cost = "request"
seed = 1
covariates.team = { min = 0, max = 4 }
[[markets.plans.sources]]
path = "history.csv"
price = "price"
sold = "sold"
cost = "cost"
item_id = "plan"
list_price = "list"
set_id = "page"
own = true
"""
PLAN_IDS = ["solo", "team", "business"]
LIST_PRICES, COSTS, VALUES = np.array([20.0, 30, 45]), np.array([5.0, 9, 15]), np.array([22.0, 31, 42])
MULTIPLES, MIN_PRICE_RATIO = (0.6, 1.7), 1.2
HISTORY_PAGES, ROUND_COUNT, TEAM_SIZES = 4_000, 5, 5
CUSTOMER_TYPES = {"logit": [(1.0, 0.0)], "mixed": list(itertools.product((0.6, 1.0, 1.6), (-1.5, 1.5)))}
"""The equally likely unobserved types of each market: a multiple of the price sensitivity, and a utility shift."""


def compute_probabilities(market, teams, prices):
    """Return the probability of each plan on each page. A larger team values the larger plans more."""
    values = VALUES * (0.8 + 0.05 * teams[:, None] * np.array([1, 2, 3]))
    weights = np.array([np.exp((values - factor * prices) / 7 + shift - 1) for factor, shift in CUSTOMER_TYPES[market]])
    return (weights / (1 + weights.sum(axis=2, keepdims=True))).mean(axis=0)


def compute_profits(market, teams, prices):
    return (compute_probabilities(market, teams, prices) * (prices - COSTS)).sum(axis=1)


def sample_choices(rng, market, teams, prices):
    """Return the index of each page's chosen plan, or the number of plans for no purchase."""
    return (rng.random((len(teams), 1)) > compute_probabilities(market, teams, prices).cumsum(axis=1)).sum(axis=1)


def compute_best_profits(market):
    """Return the profit of the best ordered prices for each team size."""
    prices = LIST_PRICES * np.array(list(itertools.product(np.linspace(*MULTIPLES, 45), repeat=len(PLAN_IDS))))
    prices = prices[(prices[:, 1:] >= MIN_PRICE_RATIO * prices[:, :-1]).all(axis=1)]
    return np.array([compute_profits(market, np.full(len(prices), team), prices).max() for team in range(TEAM_SIZES)])


def write_history(rng, market, path):
    teams = rng.integers(TEAM_SIZES, size=HISTORY_PAGES)
    prices = (LIST_PRICES * rng.uniform(*MULTIPLES, (HISTORY_PAGES, len(PLAN_IDS)))).round(2)
    choices, (pages, plans) = sample_choices(rng, market, teams, prices), np.indices(prices.shape).reshape(2, -1)
    columns = {"page": pages, "team": teams[pages], "plan": np.array(PLAN_IDS)[plans], "list": LIST_PRICES[plans]}
    pl.DataFrame(columns | {"cost": COSTS[plans], "price": prices.ravel(), "sold": choices[pages] == plans}).write_csv(
        path
    )


def run_market(market, seed, page_count):
    """Return the fraction of the best profit that the service and the list prices earn, and the final alarms."""
    rng, best_profits, totals = np.random.default_rng(seed), compute_best_profits(market), np.zeros(3)
    items = [SetItem(item_id=item_id, cost=cost) for item_id, cost in zip(PLAN_IDS, COSTS.tolist(), strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        write_history(rng, market, Path(directory, "history.csv"))
        Path(directory, "tldp.toml").write_text(CONFIG)
        with closing(EmbeddedService(Path(directory), 0)) as service:
            for hour in range(1, ROUND_COUNT + 1):
                teams = rng.integers(TEAM_SIZES, size=page_count // ROUND_COUNT)
                pages = service.create_quote_sets(
                    [
                        QuoteSetRequest(
                            market="plans", covariates={"team": team}, items=items, min_price_ratio=MIN_PRICE_RATIO
                        )
                        for team in teams.tolist()
                    ]
                )
                prices = np.array([[quote.price for quote in page] for page in pages])
                choices = sample_choices(rng, market, teams, prices)
                sold = [page[choice] for page, choice in zip(pages, choices, strict=True) if choice < len(page)]
                service.send_feedback([Feedback(quote_id=quote.quote_id, revenue=quote.price) for quote in sold])
                service.advance_clock(hour)
                profits = (compute_profits(market, teams, each) for each in (prices, LIST_PRICES))
                totals += [each.sum() for each in (*profits, best_profits[teams])]
            alarm_kinds = [alarm.kind for alarm in service.read_status("plans").alarms]
    return totals[0] / totals[2], totals[1] / totals[2], alarm_kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--pages", type=int, default=1_500)
    arguments = parser.parse_args()
    for market, seed in itertools.product(CUSTOMER_TYPES, range(arguments.seeds)):
        joint, baseline, alarm_kinds = run_market(market, seed, arguments.pages)
        print(
            f"{market}, seed {seed}: service {joint:.1%}, list prices {baseline:.1%}, alarms {alarm_kinds}", flush=True
        )


if __name__ == "__main__":
    main()
