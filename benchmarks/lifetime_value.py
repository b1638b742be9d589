"""Measure long-run profit in businesses whose first payment misleads: a subscription, and a lender with defaults.

    python -m benchmarks.lifetime_value [--seeds N] [--first-seed N] [subscription] [lender]

The real service runs on the test clock, with a holdout at the one price that maximises the first payment.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.incidents.deployment import CONFIG_FILE_NAME
from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_pricing.schemas import Ask, Feedback

STEP_DAYS = 10
STEPS_PER_PAYMENT = 3
RENEWAL_COUNT = 6
HORIZON_STEPS = RENEWAL_COUNT * STEPS_PER_PAYMENT
STEP_COUNT = 3 * HORIZON_STEPS
"""The last third is scored, so that a full horizon of outcomes has matured."""
QUOTES_PER_STEP = 400
HISTORY_ROWS = 3000


def compute_sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@dataclass(frozen=True)
class Business:
    """A customer with a `score` in [0, 1] pays the price at the sale, and monthly until the contract terminates."""

    min_price: float
    max_price: float
    cost: float
    """Per payment."""
    termination_loss: float
    compute_sale_probability: Callable
    compute_termination_probability: Callable
    """Per month."""

    def compute_first_profit(self, scores, prices):
        return self.compute_sale_probability(scores, prices) * (prices - self.cost)

    def compute_long_run_profit(self, scores, prices):
        survival = 1 - self.compute_termination_probability(scores, prices)
        payment_count = sum(survival**month for month in range(RENEWAL_COUNT + 1))
        sale_value = (prices - self.cost) * payment_count - self.termination_loss * (1 - survival**RENEWAL_COUNT)
        return self.compute_sale_probability(scores, prices) * sale_value

    def find_optimal_prices(self, scores, compute_profit):
        prices = np.linspace(self.min_price, self.max_price, 200)
        return prices[compute_profit(scores[:, None], prices).argmax(axis=1)]


BUSINESSES = {
    "subscription": Business(
        min_price=5,
        max_price=40,
        cost=2,
        termination_loss=0,
        compute_sale_probability=lambda scores, prices: compute_sigmoid(1 + scores - 0.08 * prices),
        compute_termination_probability=lambda scores, prices: compute_sigmoid(-4 - scores + 0.17 * prices),
    ),
    # The price is a month's interest. Riskier applicants accept more often, and high interest causes defaults.
    "lender": Business(
        min_price=15,
        max_price=90,
        cost=8,
        termination_loss=400,
        compute_sale_probability=lambda scores, prices: compute_sigmoid(2 + scores - 0.04 * prices),
        compute_termination_probability=lambda scores, prices: compute_sigmoid(-7 + scores + 0.06 * prices),
    ),
}


def write_config(directory, business, baseline_price, seed, rng):
    """Write a config whose history has sales at random prices, and nothing about later payments."""
    scores, prices = (
        rng.random(HISTORY_ROWS),
        rng.uniform(business.min_price, business.max_price, HISTORY_ROWS).round(2),
    )
    rows = np.c_[scores, prices, rng.random(HISTORY_ROWS) < business.compute_sale_probability(scores, prices)]
    np.savetxt(directory / "history.csv", rows, "%g", ",", header="score,price,sold", comments="")
    (directory / CONFIG_FILE_NAME).write_text(f"""
[markets.shop]
price = {{ min = {business.min_price}, max = {business.max_price} }}
cost = {business.cost}
seed = {seed}
holdout = 0.2
baseline_price = {baseline_price}
outcome_horizon = "{HORIZON_STEPS * STEP_DAYS}d"
covariates = {{ score = {{ min = 0, max = 1 }} }}
sources = [{{ path = "history.csv", price = "price", sold = "sold", own = true }}]
""")


def schedule_events(business, quote, score, step, events_by_step, rng):
    for month in range(1, RENEWAL_COUNT + 1):
        events, fields = events_by_step[step + month * STEPS_PER_PAYMENT], {"quote_id": quote.quote_id}
        if rng.random() < business.compute_termination_probability(score, quote.price):
            if business.termination_loss:
                events.append(Feedback(**fields, event_id="default", revenue=0, profit=-business.termination_loss))
            return
        events.append(Feedback(**fields, event_id=f"month {month}", revenue=quote.price, units=1))


def simulate_business(name, seed, directory):
    """Run one simulation, and print its profit as a fraction of the optimum, and its verdicts."""
    business, rng = BUSINESSES[name], np.random.default_rng(seed)
    baseline_price = round(float(business.find_optimal_prices(np.array([0.5]), business.compute_first_profit)[0]), 2)
    write_config(directory, business, baseline_price, seed, rng)
    events_by_step, profits, true_lifts, false_verdict_count, alarm_kinds = defaultdict(list), [], [], 0, set()
    with closing(EmbeddedService(directory, 0)) as service:
        for step in range(STEP_COUNT):
            service.advance_clock(24 * STEP_DAYS * step)
            service.send_feedback(events_by_step.pop(step, []))
            status = service.read_status("shop")
            alarm_kinds |= {alarm.kind for alarm in status.alarms}
            if status.lift.verdict != "too early to tell":
                matured_lifts = true_lifts[: max(step - HORIZON_STEPS, 1)]
                false_verdict_count += status.lift.verdict != ("gain" if sum(matured_lifts) > 0 else "loss")
            scores = rng.random(QUOTES_PER_STEP)
            quotes = service.create_quotes(
                [
                    Ask(market="shop", customer_id=f"{seed}-{step}-{index}", covariates={"score": score})
                    for index, score in enumerate(scores.tolist())
                ]
            )
            prices = np.array([quote.price for quote in quotes])
            sales = np.flatnonzero(rng.random(len(quotes)) < business.compute_sale_probability(scores, prices))
            service.send_feedback([Feedback(quote_id=quotes[index].quote_id, revenue=prices[index]) for index in sales])
            for index in sales:
                schedule_events(business, quotes[index], scores[index], step, events_by_step, rng)
            is_treated = np.array([quote.reason != "holdout" for quote in quotes])
            scores, compute_profit = scores[is_treated], business.compute_long_run_profit
            candidates = (
                prices[is_treated],
                business.find_optimal_prices(scores, business.compute_first_profit),
                business.find_optimal_prices(scores, compute_profit),
            )
            profits.append([compute_profit(scores, candidate).sum() for candidate in candidates])
            true_lifts.append(profits[-1][0] - compute_profit(scores, baseline_price).sum())
    thirds = np.reshape(profits, (3, HORIZON_STEPS, -1)).sum(axis=1)
    print(
        f"{name:13} seed {seed}  of the optimum, by horizon: {'  '.join(f'{row[0] / row[2]:.1%}' for row in thirds)}"
        f"  first-payment optimum {thirds[-1, 1] / thirds[-1, 2]:.1%}  verdict {status.lift.verdict!r}"
        f"  false verdicts {false_verdict_count}  paused {status.paused}  alarms {sorted(alarm_kinds)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("businesses", nargs="*", default=list(BUSINESSES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.businesses:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            with tempfile.TemporaryDirectory() as directory:
                simulate_business(name, seed, Path(directory))


if __name__ == "__main__":
    main()
