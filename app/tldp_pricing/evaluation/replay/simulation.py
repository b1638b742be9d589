"""Simulation of the log's customers, with outcomes sampled from the outcome model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Source
from tldp_core.policies import get_policy_class
from tldp_core.policies.base import MAX_REFIT_OBSERVATIONS, DemandPolicy
from tldp_core.random import create_random_keys
from tldp_pricing.evaluation.choice_sets import ChoiceSets, select_prices
from tldp_pricing.evaluation.price_rules import build_pricing_batch
from tldp_pricing.evaluation.replay.inputs import ReplayInputs
from tldp_pricing.evaluation.replay.outcome_model import OutcomeModel
from tldp_pricing.schemas import MAX_AMOUNT, MAX_BATCH_SIZE

_MIN_BATCH_SIZE = 5
_BATCH_SIZE_DIVISOR = 20
"""A batch has 1/20 as many customers as precede it, so batching delays learning only slightly."""
_FULL_SCHEDULE_ROWS = 10_000
"""Beyond this many rows of a log without times or items, a refit waits until the observations have doubled.

The simulated demand of such a log is constant, so the omitted refits would barely change the prices.
"""


class Pricer(Protocol):
    """Prices consecutive batches of the log's `rows`, each of which consists of whole choice sets."""

    def quote_rows(self, rows: slice) -> FloatArray:
        """Return the price of each of `rows`."""

    def report_outcomes(self, rows: slice, outcomes: FloatArray) -> None:
        """Train on the `outcomes` of the `rows` that were quoted last."""


class PolicyPricer:
    """The market's policy in this process, trained on `sources` and then updated as the service updates it."""

    def __init__(self, inputs: ReplayInputs, sources: Sequence[Source], seed: int) -> None:
        market, log = inputs.market.model_copy(update={"seed": seed}), inputs.log
        self._grid, self._sources, self._refit_row_count = market.price.grid, sources, 0
        self._policy = get_policy_class(market.policy).from_sources(market.to_policy_config(), sources)
        self._requests = build_pricing_batch(log, inputs.allowed_prices, create_random_keys(seed, 0, len(log)))
        self._is_stationary = market.policy == "guided" and log.local_time is None and log.item_key is None
        self._observations = replace(
            log, price=np.empty(len(log)), outcome=np.empty(len(log)), is_policy_price=np.ones(len(log), np.bool_)
        )

    def quote_rows(self, rows: slice) -> FloatArray:
        sets = ChoiceSets.from_rows(self._observations, rows)
        self._observations.price[rows] = select_prices(self._policy, self._grid, self._requests.select_rows(rows), sets)
        return self._observations.price[rows]

    def report_outcomes(self, rows: slice, outcomes: FloatArray) -> None:
        policy, observations = self._policy, self._observations
        observations.outcome[rows] = outcomes
        policy.add_observations(observations.select_rows(rows))
        is_deferred = self._is_stationary and _FULL_SCHEDULE_ROWS < rows.stop < 2 * self._refit_row_count
        if rows.stop < len(observations) and not is_deferred and policy.is_refit_due():
            max_rows = policy.max_refit_observations if isinstance(policy, DemandPolicy) else MAX_REFIT_OBSERVATIONS
            policy.refit(self._sources, observations.select_rows(slice(max(rows.stop - max_rows, 0), rows.stop)))
            self._refit_row_count = rows.stop


def simulate_log(pricer: Pricer, model: OutcomeModel, seed: int) -> Iterator[FloatArray]:
    """Yield the prices of each batch of the log of `model`, after `pricer` has trained on its outcomes."""
    rng, offsets = np.random.default_rng([seed, 1]), model.sets.offsets.tolist()
    for batch in split_into_batches(len(model.sets)):
        rows = slice(offsets[batch.start], offsets[batch.stop])
        prices, price_units = pricer.quote_rows(rows), model.price_units[rows]
        outcomes = model.sample_outcomes(rows, prices / price_units, rng)
        if model.outcome_type == "revenue":
            outcomes = outcomes * price_units
        pricer.report_outcomes(rows, outcomes.clip(-MAX_AMOUNT, MAX_AMOUNT))
        yield prices


def split_into_batches(customer_count: int) -> Iterator[slice]:
    """Yield consecutive slices of increasing size that cover `customer_count` customers."""
    start = 0
    while start < customer_count:
        batch_size = min(max(start // _BATCH_SIZE_DIVISOR, _MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        yield slice(start, min(start + batch_size, customer_count))
        start += batch_size
