"""Explanations of stored quotes. They read only immutable data: a quote, its definition and its model's summary."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import FloatArray
from tldp_core.explanation.summary import OFFER_INPUT_NAMES, PriceSummary
from tldp_core.offers import Offers
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.errors import QuoteErasedError
from tldp_pricing.markets.definitions import MarketDefinition, read_definition_version
from tldp_pricing.quotes.constraints import BASELINE_REASONS
from tldp_pricing.schemas import Contribution, ContributionKind, Explanation
from tldp_pricing.store import price_summaries, quotes
from tldp_pricing.store.database import Store
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.price_summaries import parse_model_version, parse_summary

ContributionKey = tuple[ContributionKind, str]
"""A kind and a name. The kind distinguishes a covariate that has the name of another contribution."""

_MODEL_REASONS = ("policy", "held")
"""With any other reason, a quote's covariates did not affect its price."""
_ADJUSTMENT_NAMES = ("item_id", "choice_set", "other", "inventory", "rules", "baseline", "exploration")
_RELATIVE_TOLERANCE = 1e-9


class AttributedQuotes(NamedTuple):
    """The explanations of the quotes that one summary covers.

    Attributes:
        row_indices: The quotes, as indices into the argument of `attribute_quotes`.
        mean_price: The summary's mean price, or None if the quotes precede the first summary.
        contributions: One value per quote. Each quote's values sum to its price minus `mean_price`.
    """

    row_indices: list[int]
    mean_price: float | None
    contributions: dict[ContributionKey, FloatArray]


def find_explanation(store: Store, quote_id: str) -> Explanation | None:
    """Return the explanation of the quote whose id or alias is `quote_id`, or None if there is no such quote.

    Raises QuoteErasedError if the quote's customer was erased.
    """
    with store.begin_read() as connection:
        if not (match := quotes.find_quotes(connection, [quote_id]).get(quote_id)):
            return None
        row, alias = match
        if row.covariates is None:
            raise QuoteErasedError(f"quote_id: the customer of quote {quote_id!r} was erased, so it has no explanation")
        ((_, mean_price, contributions),) = attribute_quotes(connection, [row])
    values = {key: float(column[0]) for key, column in contributions.items()}
    return Explanation(
        quote_id=quote_id,
        price=row.price,
        currency=row.currency,
        reason=(alias or row).reason,
        model_version=row.model_version,
        is_attributed=mean_price is not None,
        mean_price=row.price if mean_price is None else mean_price,
        contributions=list_contributions(values, row.price),
    )


def list_contributions(values: dict[ContributionKey, float], price_scale: float) -> list[Contribution]:
    """Return `values`, largest magnitude first. Adjustments that are 0 relative to `price_scale` are omitted."""
    tolerance = _RELATIVE_TOLERANCE * abs(price_scale)
    contributions = [
        Contribution(name=name, kind=kind, value=value if abs(value) > tolerance else 0.0)
        for (kind, name), value in values.items()
        if kind == "covariate" or name == "exploration" or abs(value) > tolerance
    ]
    return sorted(contributions, key=lambda contribution: -abs(contribution.value))


def attribute_quotes(connection: sa.Connection, rows: Sequence[QuoteRow]) -> Iterator[AttributedQuotes]:
    """Yield the explanations of `rows`, which are at least one quote of one market, none of them erased."""
    market_id = rows[0].market_id
    model_versions = {text: parse_model_version(text) for text in {row.model_version for row in rows}}
    snapshot_versions = [version.snapshot_version for version in model_versions.values()]
    summary_versions = [
        -1,
        *price_summaries.list_summary_versions(connection, market_id, min(snapshot_versions), max(snapshot_versions)),
    ]
    indices_by_version = defaultdict(list)
    for index, row in enumerate(rows):
        definition_version, snapshot_version = model_versions[row.model_version]
        summary_version = summary_versions[bisect_right(summary_versions, snapshot_version) - 1]
        indices_by_version[definition_version, summary_version].append(index)
    bodies = price_summaries.read_summaries(connection, market_id, {version for _, version in indices_by_version})
    for (definition_version, summary_version), indices in indices_by_version.items():
        if summary_version not in bodies:
            yield AttributedQuotes(indices, None, {})
            continue
        market = read_definition_version(connection, market_id, definition_version)
        summary = parse_summary(bodies[summary_version])
        contributions = _compute_contributions(summary, market, [rows[index] for index in indices])
        yield AttributedQuotes(indices, summary.mean_price, contributions)


def _compute_contributions(
    summary: PriceSummary, market: MarketDefinition, rows: Sequence[QuoteRow]
) -> dict[ContributionKey, FloatArray]:
    keys: list[ContributionKey] = [("covariate", name) for name in market.covariates]
    keys += [("offer", name) for name in OFFER_INPUT_NAMES]
    values = summary.compute_contributions(_read_offers(market, rows), np.array([row.gross_cost for row in rows]))
    # A baseline price depends on the list price, and on no other input.
    is_fixed = np.array([row.reason not in _MODEL_REASONS for row in rows])
    values[is_fixed] *= [key == ("offer", "list_price") for key in keys]
    adjustments = {name: np.zeros(len(rows)) for name in _ADJUSTMENT_NAMES}
    for index, (row, estimate) in enumerate(zip(rows, (summary.mean_price + values.sum(axis=1)).tolist(), strict=True)):
        for name, value in _list_adjustments(row, estimate, summary):
            adjustments[name][index] += value
    contributions = dict(zip(keys, values.T, strict=True))
    for name, column in adjustments.items():
        contributions["offer" if name == "item_id" else "adjustment", name] = column
    return contributions


def _list_adjustments(row: QuoteRow, estimate: float, summary: PriceSummary) -> list[tuple[str, float]]:
    """Return the names and values that lead from `estimate`, the summary's optimal price, to the price of `row`."""
    optimal_price = row.optimal_price if row.reason in _MODEL_REASONS else None
    if optimal_price is None or row.min_allowed_price is None or row.max_allowed_price is None:
        return [("baseline" if row.reason in BASELINE_REASONS else "rules", row.price - estimate)]
    inventory_adjustment = row.inventory_adjustment or 0.0
    model_price = optimal_price - inventory_adjustment
    bound = row.max_allowed_price if estimate > model_price else row.min_allowed_price
    if math.isclose(model_price, bound, rel_tol=_RELATIVE_TOLERANCE):
        remainder_name = "rules"  # The bound kept the price from following the estimate.
    elif summary.is_cold_start:
        remainder_name = "exploration"
    else:
        remainder_name = "choice_set" if row.set_id else "item_id" if row.item_id else "other"
    return [
        (remainder_name, model_price - estimate),
        ("inventory", inventory_adjustment),
        ("exploration", row.price - optimal_price),
    ]


def _read_offers(market: MarketDefinition, rows: Sequence[QuoteRow]) -> Offers:
    """Return the inputs that the policy received for `rows`, apart from the item."""
    encoder = market.create_encoder()
    encoded_rows = [encoder.encode_stored(from_json(row.covariates or "{}")) for row in rows]
    covariates = np.array(encoded_rows, np.float64).reshape(len(rows), len(market.covariates))
    for row, encoded in zip(rows, covariates, strict=True):
        # During an `input_drift` alarm, only the warning records that a value was not used.
        for warning in from_json(row.warnings) if row.warnings and "treated as missing" in row.warnings else ():
            if "treated as missing" in warning:
                encoded[[warning.startswith(f"covariates.{name}: ") for name in market.covariates]] = np.nan
    times = np.array([row.created_at if row.effective_at is None else row.effective_at for row in rows])
    list_prices = np.array([row.list_price for row in rows], np.float64)
    return Offers(covariates, list_price=list_prices, local_time=to_local_times(times, market.timezone))
