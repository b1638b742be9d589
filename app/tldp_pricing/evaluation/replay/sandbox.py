"""A replay against the sandbox market of a running service, through its HTTP API."""

import math
import os
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.amounts import remove_tax
from tldp_pricing.client import Client, Quote
from tldp_pricing.config import Covariate
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.replay.inputs import ReplayInputs
from tldp_pricing.schemas import MAX_AMOUNT, Ask, Feedback, SetItem

SIMULATION_TIMEOUT_SECONDS = 600.0
"""Long, because a feedback request waits for any refit that it triggers."""
_STATUS_TIMEOUT_SECONDS = 3
_UNKNOWN_LEVEL = "(not one of the levels)"
"""Sent for a missing value of a required category. The service encodes an unknown level as missing."""
_LOCAL_EPOCH = datetime.fromisoformat("1970-01-01")
"""Naive, so that the service reads each time in the market's time zone."""


class SandboxPricer:
    """A `Pricer` that sends each row of `inputs.log` to the service of `client`."""

    def __init__(self, client: Client, inputs: ReplayInputs) -> None:
        self._client, self._inputs = client, inputs
        self._quotes: list[Quote] = []

    def quote_rows(self, rows: slice) -> FloatArray:
        requests, sets = _build_requests(self._inputs, rows), ChoiceSets.from_rows(self._inputs.log, rows)
        if sets.has_competition:
            groups = (requests[start:stop] for start, stop in pairwise(sets.offsets.tolist()))
            self._quotes = [quote for group in groups for quote in self._quote_set(group)]
        else:
            self._quotes = self._client.quote_batch(requests)
        return np.array([quote.price for quote in self._quotes])

    def report_outcomes(self, rows: slice, outcomes: FloatArray) -> None:
        """Raise TldpError if the service rejects any feedback."""
        sets, outcome_type = ChoiceSets.from_rows(self._inputs.log, rows), self._inputs.market.outcome
        # One report settles a set: that of its sale or, without one, of its first row.
        is_reported = np.where(sets.sum_by_row(outcomes) != 0, outcomes != 0, sets.positions == 0)
        feedback_items = [
            Feedback(
                quote_id=quote.quote_id,
                revenue=outcome if outcome_type == "revenue" else min(quote.price * outcome, MAX_AMOUNT),
                units=outcome if outcome_type == "units" else None,
            )
            for quote, outcome, is_included in zip(self._quotes, outcomes.tolist(), is_reported, strict=True)
            if is_included
        ]
        for receipt in self._client.feedback_batch(feedback_items, wait=True):
            if receipt.status in ("unknown", "conflict"):
                raise TldpError(
                    f"feedback for quote {receipt.quote_id!r} returned status {receipt.status!r}; "
                    f"check that no other client is using market {self._inputs.market_name!r}"
                )

    def _quote_set(self, requests: list[Ask]) -> list[Quote]:
        if len(requests) == 1:
            return self._client.quote_batch(requests)
        items = [SetItem(**each.model_dump(include=set(SetItem.model_fields))) for each in requests]
        return self._client.quote_set(requests[0].market, items, effective_at=requests[0].effective_at, shown=False)


def create_admin_client(url: str, timeout_seconds: float) -> Client:
    """Return a client for `url` that authenticates with `TLDP_ADMIN_KEY`."""
    return Client(url, os.environ.get("TLDP_ADMIN_KEY"), timeout=timeout_seconds)


def validate_sandbox(url: str, inputs: ReplayInputs) -> list[str]:
    """Raise TldpError unless the market at `url` is a compatible sandbox. Return warnings about data leakage."""
    name = inputs.market_name
    if inputs.log.item_key is None and ChoiceSets.from_rows(inputs.log).has_competition:
        raise TldpError("with --url, each row of a choice set needs an item id; pass --item-id")
    try:
        with create_admin_client(url, _STATUS_TIMEOUT_SECONDS) as client:
            status = client.market(name)
    except ValueError as error:
        raise TldpError(f"--url: {error}") from None
    if not status.sandbox:
        raise TldpError(
            f"market {name!r} at --url is not a sandbox, and a replay would train it on simulated outcomes; "
            "omit --url, or use a market that has sandbox = true"
        )
    if status.outcome != inputs.market.outcome:
        raise TldpError(
            f"market {name!r} at --url is a {status.outcome} market, but --config defines a {inputs.market.outcome} "
            "market; pass that service's config"
        )
    warnings = []
    if duplicate_count := sum(usage.duplicate_row_count for usage in inputs.sources):
        warnings.append(
            f"{duplicate_count:,} of the log's rows are in the sandbox's sources; omit --url to exclude them."
        )
    if status.counts.learned:
        warnings.append(
            f"The sandbox was already trained on {status.counts.learned:,} outcomes, possibly from this log."
        )
    return warnings


def _build_requests(inputs: ReplayInputs, rows: slice) -> list[Ask]:
    market, log = inputs.market, inputs.log
    columns = [
        # The service applies `price_limits` to a covariate's value before it clamps that value.
        _replace_nan(inputs.limit_values[name][rows]) if name in inputs.limit_values else _decode_column(each, column)
        for (name, each), column in zip(market.covariates.items(), log.covariates[rows].T, strict=True)
    ]
    offers, no_values = log.offers.select_rows(rows), [None] * len(log.cost[rows])
    item_ids = no_values if offers.item_key is None else list(map(inputs.item_ids.get, offers.item_key.tolist()))
    list_prices = no_values if offers.list_price is None else _replace_nan(offers.list_price)
    local_times = no_values if offers.local_time is None else _replace_nan(offers.local_time)
    return [
        Ask(
            market=inputs.market_name,
            covariates=dict(zip(market.covariates, values, strict=True)),
            cost=None if market.outcome == "revenue" else remove_tax(cost, market.tax_rate),
            item_id=item_id,
            list_price=list_price,
            effective_at=None if local_time is None else _LOCAL_EPOCH + timedelta(seconds=local_time),
            shown=False,  # If the replay is interrupted, its open quotes must not expire as no-sale observations.
        )
        for cost, item_id, list_price, local_time, *values in zip(
            log.cost[rows].tolist(), item_ids, list_prices, local_times, *columns, strict=True
        )
    ]


def _replace_nan(values: FloatArray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _decode_column(covariate: Covariate, encoded_column: FloatArray) -> list[Any]:
    """Return the request values that the service encodes as `encoded_column`."""
    if covariate.kind == "number":
        lower, upper = covariate.bounds
        return _replace_nan((lower + encoded_column * (upper - lower)).clip(lower, upper))
    levels = [*(covariate.levels or (False, True)), None if covariate.optional else _UNKNOWN_LEVEL]
    return [levels[code] for code in np.nan_to_num(encoded_column, nan=-1).astype(np.int64).tolist()]
