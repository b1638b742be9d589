"""The faithfulness of explanations and the cost of storing them: `python -m benchmarks.explanations`.

The reference is each covariate's exact interventional Shapley value for the policy's optimal price.
"""

import math
import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from pydantic_core import to_json
from scipy.special import expit

from benchmarks.incidents.deployment import CONFIG_FILE_NAME
from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_core.arrays import FloatArray
from tldp_core.explanation.summary import summarize_policy
from tldp_core.observations import Observations, Source
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.policies.reference import create_reference_batch
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.decision import PricingBatch
from tldp_pricing.quotes.price_selection import ConstrainedQuote
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.training.loaded_policy import LoadedPolicy

ROW_COUNT, EXPLAINED_COUNT, BACKGROUND_COUNT, COST = 8_000, 40, 200, 8.0
CONFIG = PolicyConfig("purchase", create_step_grid(10, 0.01, 4_001), (0, 0, 3, 0), COST)
BATCH_COUNT, BATCH_SIZE = 30, 200
SERVICE_CONFIG = """
[markets.shop]
price = { min = 10, max = 40 }
cost = 8
seed = 1
covariates = { a = { min = 0, max = 1 }, b = { min = 0, max = 1 }, c = { min = 0, max = 1 } }
"""
VALUATIONS = {
    "additive": lambda x: 16 + 12 * x[:, 0] + 5 * x[:, 1] ** 2 + 2 * x[:, 2],
    "multiplicative": lambda x: 15 * (1 + 0.7 * x[:, 0]) * (1 + 0.3 * x[:, 1]) * (1 + 0.15 * x[:, 2]),
    "interaction": lambda x: 20 + 6 * x[:, 1] + 14 * (x[:, 0] > 0.5) * (x[:, 2] == 2),
}


def compute_shapley_values(policy: ObjectivePolicy, customer: FloatArray, background: FloatArray) -> FloatArray:
    """Enumerate every subset of the covariates of `customer`, taking the others from `background`."""
    count = len(customer)
    subsets = list(product((False, True), repeat=count))
    covariates = np.vstack([np.where(subset, customer, background) for subset in subsets])
    batch = create_reference_batch(CONFIG, Offers(covariates), np.full(len(covariates), COST))
    prices = CONFIG.price_grid.get_prices(policy.select_optimal_prices(batch).price_index)
    values = np.zeros(count)
    for subset, mean_price in zip(subsets, prices.reshape(len(subsets), -1).mean(axis=1), strict=True):
        for index, is_member in enumerate(subset):
            weight = 1 / (count * math.comb(count - 1, sum(subset) - is_member))
            values[index] += weight * mean_price * (1 if is_member else -1)
    return values


def measure_service(*, stores_explanations: bool) -> tuple[float, float, float]:
    """Return the CPU microseconds per quote of quoting and of training, and the stored bytes per quote."""
    rng, quote_seconds, training_seconds = np.random.default_rng(0), [], 0.0
    with TemporaryDirectory() as directory, ExitStack() as stack:
        Path(directory, CONFIG_FILE_NAME).write_text(SERVICE_CONFIG)
        if not stores_explanations:
            stack.enter_context(patch("tldp_pricing.training.jobs.create_summary", lambda *_: None))
            stack.enter_context(patch("tldp_pricing.quotes.market_batch.assign_prices", assign_prices_only))
        service = stack.enter_context(closing(EmbeddedService(Path(directory), 0)))
        for hour in range(BATCH_COUNT):
            requests = [
                Ask(market="shop", covariates=dict(zip("abc", row, strict=True)))
                for row in rng.random((BATCH_SIZE, 3)).round(3).tolist()
            ]
            started_at = time.process_time()
            quotes = service.create_quotes(requests)
            quote_seconds.append(time.process_time() - started_at)
            valuations = [15 + 10 * request.covariates["a"] + 3 * rng.logistic() for request in requests]
            service.send_feedback(
                [
                    Feedback(quote_id=quote.quote_id, revenue=quote.price * float(quote.price < valuation))
                    for quote, valuation in zip(quotes, valuations, strict=True)
                ]
            )
            started_at = time.process_time()
            service.advance_clock(hour + 1)
            training_seconds += time.process_time() - started_at
        connection = stack.enter_context(closing(sqlite3.connect(Path(directory, "tldp.db"))))
        query = "SELECT sum(payload) FROM dbstat WHERE name LIKE '%quotes%' OR name LIKE '%price_summaries%'"
        (byte_count,) = connection.execute(query).fetchone()
    quote_count = BATCH_COUNT * BATCH_SIZE
    return 1e6 * np.median(quote_seconds) / BATCH_SIZE, 1e6 * training_seconds / quote_count, byte_count / quote_count


def assign_prices_only(model: LoadedPolicy, entries: Sequence[ConstrainedQuote], batch: PricingBatch) -> None:
    """`assign_prices` without the price before exploration."""
    get_price = model.market.price.get_price
    for (row, _), index in zip(entries, model.select_prices(batch).price_index.tolist(), strict=True):
        row.price = get_price(index)


def print_costs() -> None:
    print(f"{'explanations':16}{'quote µs':>14}{'training µs':>14}{'bytes':>12}")
    runs = np.array([[measure_service(stores_explanations=flag) for flag in (False, True)] for _ in range(3)])
    for name, (quote_time, training_time, byte_count) in zip(("without", "with"), runs.min(axis=0), strict=True):
        print(f"{name:16}{quote_time:14.1f}{training_time:14.1f}{byte_count:12.1f}")


def print_faithfulness() -> None:
    print(f"{'valuation':16}{'R² of Shapley':>14}{'same largest':>14}{'summary ms':>12}{'bytes':>7}")
    for name, get_valuation in VALUATIONS.items():
        rng = np.random.default_rng(0)
        covariates, prices = rng.random((ROW_COUNT, 4)), rng.uniform(10, 50, ROW_COUNT)
        covariates[:, 2] = np.floor(3 * covariates[:, 2])
        covariates[:, 3] = 0.8 * covariates[:, 0] + 0.2 * covariates[:, 3]  # A correlated covariate with no effect.
        sales = rng.random(ROW_COUNT) < 0.7 * expit((get_valuation(covariates) - prices) / 3)
        history = Observations(covariates, prices, np.full(ROW_COUNT, COST), sales * 1.0, prices > 0)
        policy = ObjectivePolicy.from_sources(CONFIG, [Source("history", history, is_target_history=True)])
        customers = covariates[:EXPLAINED_COUNT]
        expected = np.array(
            [compute_shapley_values(policy, each, covariates[-BACKGROUND_COUNT:]) for each in customers]
        )
        started_at = time.process_time()
        summary = summarize_policy(policy, CONFIG, history)
        milliseconds = 1e3 * (time.process_time() - started_at)
        actual = summary.compute_contributions(Offers(customers), history.cost[:EXPLAINED_COUNT])[:, :4]
        r_squared = 1 - ((actual - expected) ** 2).sum() / (expected**2).sum()
        agreement = np.mean(np.abs(actual).argmax(axis=1) == np.abs(expected).argmax(axis=1))
        print(f"{name:16}{r_squared:14.3f}{agreement:14.0%}{milliseconds:12.0f}{len(to_json(summary)):7}")


if __name__ == "__main__":
    print_faithfulness()
    print_costs()
