"""The bid prices of inventory entries, cached per model.

A plan is a pure function of the model and of a `PlanInputs`, whose values are rounded so that similar states share
one plan. The cache therefore changes no price, and replicas and restarted processes agree. An entry also stores its
latest plan, which its next quotes reuse, because a plan costs as much as several quotes.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np

from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.pricing.bid_prices import InventoryBatch, compute_plans
from tldp_core.pricing.inventory_profile import InventoryProfile, create_constant_profile
from tldp_core.pricing.objective import create_profit_objective
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.markets.inventory_buffer import compute_available_units
from tldp_pricing.markets.inventory_state import InventoryState
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.inventory import InventoryRow
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.offers import build_offers

_MAX_CACHED_PLANS = 10_000
_CHUNK_SIZE = 32
"""The number of plans per call, which keeps its arrays in the CPU cache."""
_RELATIVE_RESOLUTION = 0.005
_BATCH_SIZE_RESOLUTION = 0.2
_COVARIATE_RESOLUTION = 1 / 512
_TIME_RESOLUTION_SECONDS = 900
_MAX_STATED_RATE_FACTOR = 4
"""The unused part of `expected_quote_count` may imply at most this multiple of the stated rate."""
_MIN_PRICE_RATIO = 1e-3
_BID_PRICE_DIGITS = 6
_MAX_PLAN_AGE_SECONDS = 60
_REUSE_TOLERANCE = 0.02
"""A stored plan is replaced once the available units or the stated remaining quotes change by this fraction."""
_get_fixed_inputs = attrgetter("covariates", "list_price", "expires_at", "gross_cost", "tax_rate", "current_count")


class PlanInputs(NamedTuple):
    """One row of an `InventoryBatch`, as a cache key. Times are Unix times, and a missing value is None."""

    item_id: str
    covariates: tuple[float | None, ...]
    list_price: float | None
    effective_at: float
    expires_at: float
    gross_cost: float
    tax_rate: float
    units: float
    current_count: float
    future_count: float
    rate_variance: float
    time_to_deadline: float
    watermark: int


class Plan(NamedTuple):
    """See `InventoryPlans`. In a `purchase` market, `units_left` counts sales."""

    bid_price: float
    units_left: float
    sell_out_margin: float


class PlannedQuote(NamedTuple):
    """The fields of a `QuoteRow` that its plan depends on, for a quote that does not exist yet."""

    created_at: float
    list_price: float | None
    effective_at: float | None
    cost: float
    gross_cost: float
    tax_rate: float


PreparedPlan = tuple[PlanInputs, tuple[float, ...]]


def build_plan_inputs(
    model: LoadedPolicy,
    state: InventoryState,
    entry: InventoryRow,
    *,
    row: QuoteRow | PlannedQuote,
    covariates: Sequence[float],
    current_count: int,
) -> PlanInputs:
    """Return the inputs for `current_count` new quotes of the active `entry`, of which `row` is the first."""
    profile, now = _get_profile(model), row.created_at
    remaining_count, rate_variance = _forecast_quote_count(profile, entry, now)
    if rate_variance and model.market.outcome == "purchase":
        remaining_count += 1  # With random arrivals, the forecast does not include the customer who has just arrived.
    rounded_count = max(round(_round_relative(current_count, _BATCH_SIZE_RESOLUTION)), 1)
    units = compute_available_units(entry, model.market, state, now) / get_sale_size(model, state)
    return PlanInputs(
        item_id=entry.item_id,
        covariates=_round_persistent_covariates(profile, covariates),
        list_price=row.list_price,
        effective_at=(row.effective_at or now) // _TIME_RESOLUTION_SECONDS * _TIME_RESOLUTION_SECONDS,
        expires_at=entry.expires_at,
        gross_cost=row.gross_cost,
        tax_rate=row.tax_rate or 0.0,
        units=_round_relative(max(units, 1.0), _RELATIVE_RESOLUTION),
        current_count=rounded_count,
        future_count=_round_relative(remaining_count - rounded_count, _RELATIVE_RESOLUTION),
        rate_variance=_round_relative(rate_variance, _BATCH_SIZE_RESOLUTION),
        # Rounded up, so that the current quotes do not appear to be in the future.
        time_to_deadline=_round_relative((entry.expires_at - now) * (1 + _RELATIVE_RESOLUTION), _RELATIVE_RESOLUTION),
        watermark=model.watermark,
    )


def compute_plan_key(
    model: LoadedPolicy, entry: InventoryRow, row: QuoteRow | PlannedQuote, covariates: Sequence[float]
) -> int:
    """Return a hash of the inputs that must be unchanged for the quote `row` to reuse the plan of `entry`."""
    values: tuple[float, ...] = (
        model.definition_version,
        row.list_price or 0.0,
        row.cost,
        row.tax_rate or 0.0,
        (row.effective_at or 0.0) // _TIME_RESOLUTION_SECONDS,
        _round_relative((entry.expected_quote_count or 0.0) - entry.quotes_since_count, _REUSE_TOLERANCE),
    )
    # Without a profile, it is unknown which covariates describe the item rather than the customer.
    if profile := model.inventory_profile:
        values += tuple(-1 if value is None else value for value in _round_persistent_covariates(profile, covariates))
    return hash(values)  # The hash of numbers, unlike that of text or None, is equal in every process.


def is_plan_reusable(entry: InventoryRow, now: float, available_units: float, current_count: int) -> bool:
    """Return True if the plan of `entry` is recent, and few units were sold since or can be by `current_count` quotes.

    An outdated forecast therefore prices at most `_REUSE_TOLERANCE` of the units.
    """
    if entry.bid_price is None or entry.planned_at is None or entry.planned_units is None:
        return False
    max_age_seconds = min(_RELATIVE_RESOLUTION * (entry.expires_at - now), _MAX_PLAN_AGE_SECONDS)
    unit_change = abs(available_units - entry.planned_units) + current_count - 1
    return 0 <= now - entry.planned_at <= max_age_seconds and unit_change <= _REUSE_TOLERANCE * entry.planned_units


def get_sale_size(model: LoadedPolicy, state: InventoryState) -> float:
    """Return the units of inventory per unit of predicted demand. A `purchase` market predicts sales, not units."""
    return state.mean_units_per_sale if model.market.outcome == "purchase" else 1.0


def find_plans(model: LoadedPolicy, inputs: Sequence[PlanInputs]) -> list[Plan]:
    """Return the plan for each of `inputs`, computing those that are neither cached nor prepared."""
    cache = model.plan_cache
    if len(cache) > _MAX_CACHED_PLANS:
        cache.clear()
    prepared_values = {
        each: prepared[1]
        for each in inputs
        if (prepared := model.prepared_plans.get(each.item_id)) and _is_equivalent(prepared[0], each)
    }
    cache.update(_compute_plans(model, [each for each in inputs if each not in cache and each not in prepared_values]))
    return [Plan._make(cache.get(each) or prepared_values[each]) for each in inputs]


def prepare_plans(model: LoadedPolicy, inputs: Sequence[PlanInputs]) -> dict[str, PreparedPlan]:
    """Return the entries of `model.prepared_plans` for `inputs`. Any thread may call this."""
    return {each.item_id: (each, values) for each, values in _compute_plans(model, inputs)}


def _is_equivalent(prepared: PlanInputs, current: PlanInputs) -> bool:
    """Return True if the inputs differ only as they can in the seconds between a preparation and its transaction."""
    return (
        0 <= current.effective_at - prepared.effective_at <= _TIME_RESOLUTION_SECONDS
        and math.isclose(prepared.units, current.units, rel_tol=_REUSE_TOLERANCE)
        and _get_fixed_inputs(prepared) == _get_fixed_inputs(current)
    )


def _compute_plans(model: LoadedPolicy, inputs: Sequence[PlanInputs]) -> Iterator[PreparedPlan]:
    for chunk in split_into_chunks(inputs, _CHUNK_SIZE):
        yield from zip(chunk, _compute_chunk(model, chunk), strict=True)


def _get_profile(model: LoadedPolicy) -> InventoryProfile:
    return model.inventory_profile or create_constant_profile(len(model.market.covariates))


def _forecast_quote_count(profile: InventoryProfile, entry: InventoryRow, now: float) -> tuple[float, float]:
    """Return the quotes expected from `now` on, and the squared coefficient of variation of their rate."""
    time_to_deadline, stated_count = entry.expires_at - now, entry.expected_quote_count
    if stated_count is not None and entry.quotes_since_count <= stated_count:
        traffic_fraction = profile.get_traffic(time_to_deadline) / profile.get_traffic(
            entry.expires_at - entry.counted_at
        )
        max_count = _MAX_STATED_RATE_FACTOR * stated_count * traffic_fraction
        return min(stated_count - entry.quotes_since_count, max_count), 0.0
    elapsed_seconds = 0.0 if entry.first_quote_at is None else max(now - entry.first_quote_at, 0.0)
    return profile.forecast_quote_count(time_to_deadline, elapsed_seconds, entry.quote_count, entry.previous_quote_rate)


def _round_persistent_covariates(profile: InventoryProfile, covariates: Sequence[float]) -> tuple[float | None, ...]:
    """Return the rounded `covariates`, with None for each that is missing or differs between customers."""
    return tuple(
        round(value / _COVARIATE_RESOLUTION) * _COVARIATE_RESOLUTION if is_used and value == value else None
        for value, is_used in zip(covariates, profile.is_persistent.tolist(), strict=True)
    )


def _round_relative(value: float, resolution: float) -> float:
    """Return the nearest power of exp(`resolution`), or 0 if `value` is not positive."""
    return math.exp(round(math.log(value) / resolution) * resolution) if value > 0 else 0.0


def _compute_chunk(model: LoadedPolicy, inputs: Sequence[PlanInputs]) -> list[tuple[float, ...]]:
    market = model.market
    item_ids, covariate_rows, list_prices, effective_times, *columns = zip(*inputs, strict=True)
    values = dict(zip(PlanInputs._fields[4:], (np.array(column, np.float64) for column in columns), strict=True))
    offers = build_offers(market, covariate_rows, item_ids, list_prices, effective_times)
    min_price, max_price = np.array([market.price.get_item_bounds(each.list_price) for each in inputs]).T
    price_floors = [market.compute_price_floor(each.gross_cost) or 0.0 for each in inputs]
    # A shallow copy does not block the market's quotes. An online update only rebinds the policy's attributes.
    with model.lock:
        policy = copy.copy(cast(ObjectivePolicy, model.policy))
    batch = InventoryBatch(
        offers=offers,
        objective=policy.adjust_objective(
            offers, create_profit_objective(values["gross_cost"]), tax_rate=values["tax_rate"]
        ),
        min_price=np.clip(np.maximum(min_price, price_floors), _MIN_PRICE_RATIO * max_price, max_price),
        max_price=max_price,
        units=values["units"],
        current_count=values["current_count"],
        future_count=values["future_count"],
        rate_variance=values["rate_variance"],
        time_to_deadline=values["time_to_deadline"],
        local_deadline=to_local_times(values["expires_at"], market.timezone),
    )
    plans = compute_plans(policy, market.outcome, _get_profile(model), batch)
    # Rounding relative to the price removes the floating-point noise of an ample inventory's bid price.
    digits = _BID_PRICE_DIGITS - np.ceil(np.log10(max_price)).astype(np.int64)
    bid_prices = map(round, plans.bid_price.tolist(), digits.tolist())
    return list(zip(bid_prices, plans.units_left.tolist(), plans.sell_out_margin.tolist(), strict=True))
