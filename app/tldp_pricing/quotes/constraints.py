"""Validation of a quote request, and the constraints on its price: bounds, cost, price rules, holds and baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tldp_pricing.amounts import add_tax
from tldp_pricing.config import Market
from tldp_pricing.errors import MarketPausedError, NoAllowedPriceError, TldpError
from tldp_pricing.markets.state import MarketState
from tldp_pricing.quotes.assignment import assign_request
from tldp_pricing.quotes.guardrails.recent_quotes import mask_drifted_covariates
from tldp_pricing.quotes.labels import validate_labels
from tldp_pricing.quotes.price_limits import ResolvedLimit, resolve_limits, restrict_to_limits
from tldp_pricing.schemas import Ask, Reason
from tldp_pricing.store.customers import LastPrice
from tldp_pricing.training.loaded_policy import LoadedPolicy

BASELINE_REASONS = ("paused", "shadow", "holdout", "excluded")
_MAX_CHANGE_TOLERANCE = 1e-13
"""Added to `max_change` to absorb floating-point error, so that a 10% change from 10 includes 11."""


@dataclass(slots=True)
class PriceConstraints:
    """The pricing inputs of one validated request.

    Attributes:
        covariates: The encoded covariates.
        warnings: The messages to return with the quote.
        cost: The unit cost, excluding tax.
        tax_rate: The tax rate that the price includes.
        list_price: The request's list price or its item's last known one, if any.
        min_index: The lowest price index that the policy may select.
        max_index: The highest price index that the policy may select.
        reason: The `reason` of the quote.
        fixed_price: If set, the quote has this price instead of the policy's.
        held_out: The customer's arm, or None if the quote is not in the holdout experiment.
        unit_key: The key of the experimental unit, if it is not the request's `customer_id`.
        baseline_price: The baseline price before bounds and rules. It is set if `held_out` is.
        unbounded_range: The index range that would apply without the request's bounds and cost. It is set only in a
            market with `hold` or `max_change`.
        is_forced: The request's bounds or cost changed the price, so it does not become the customer's last price.
        overrides_last_price: No allowed price satisfies `hold` or `max_change`.
        min_price_ratio: That of the request's choice set; 0 if there is none.
    """

    covariates: list[float]
    warnings: list[str]
    cost: float
    tax_rate: float
    min_index: int
    max_index: int
    reason: Reason = "policy"
    fixed_price: float | None = None
    held_out: bool | None = None
    unbounded_range: tuple[int, int] | None = None
    is_forced: bool = False
    overrides_last_price: bool = False
    min_price_ratio: float = 0.0
    list_price: float | None = None
    unit_key: str | None = None
    baseline_price: float | None = None

    @property
    def index_range(self) -> tuple[int, int]:
        return self.min_index, self.max_index

    @property
    def gross_cost(self) -> float:
        return add_tax(self.cost, self.tax_rate)

    @property
    def is_baseline(self) -> bool:
        return self.reason in BASELINE_REASONS


def build_constraints(
    request: Ask,
    model: LoadedPolicy,
    state: MarketState,
    list_price: float | None = None,
    assigned_id: str | None = None,
) -> PriceConstraints:
    """Validate `request`, whose own or last known list price is `list_price`, and return its constraints.

    No later step rejects a request, so a batch can be validated completely before it changes any state.
    `assigned_id` identifies the customer if `customer_id` is linked to other ids.

    Raises:
        TldpError: A covariate, `cost`, `list_price` or `baseline_price` is invalid or missing, or no price is allowed.
        MarketPausedError: The market is paused and has no baseline price.
    """
    market = model.market
    covariates, warnings = model.encoder.encode_request(request.covariates)
    warnings += model.list_name_warnings(request)
    if request.labels:
        warnings += validate_labels(request.labels, market)
    if state.alarms.records:
        warnings += mask_drifted_covariates(
            state, market, model.encoder.resolve_aliases(request.covariates), covariates
        )
    cost = resolve_cost(market, request.cost)
    tax_rate = market.tax_rate if request.tax_rate is None else request.tax_rate
    price_floor = market.compute_price_floor(add_tax(cost, tax_rate))
    min_price = request.min_price if price_floor is None else max(price_floor, request.min_price or 0.0)
    if list_price is None and market.price.relative_to:
        raise build_list_price_error(request.item_id)
    min_index, max_index = market.price.find_item_range(list_price, min_price, request.max_price)
    limits: Sequence[ResolvedLimit] = ()
    if market.price_limits:
        limits = resolve_limits(model, request.covariates, covariates, warnings)
        min_index, max_index = restrict_to_limits((min_index, max_index), market.price, limits, warnings)
    constraints = PriceConstraints(covariates, warnings, cost, tax_rate, min_index, max_index, list_price=list_price)
    if market.hold is not None or market.max_change is not None:
        default_range = market.price.find_item_range(list_price, market.default_price_floor)
        constraints.unbounded_range = (
            restrict_to_limits(default_range, market.price, limits, []) if limits else default_range
        )
    if state.is_paused or market.mode == "shadow" or market.holdout or market.traffic_fraction < 1:
        _apply_baseline(constraints, request, model, state, assigned_id)
        if market.mode != "shadow" and (limits or market.min_margin is not None):
            _apply_rules_to_baseline(constraints, request, market, limits)
    # A configured baseline was validated against the configured cost, but not against the cost of this request.
    baseline_price = constraints.fixed_price if request.baseline_price is None else request.baseline_price
    if baseline_price is not None and (
        warning := market.find_baseline_error(baseline_price, cost, tax_rate, list_price)
    ):
        warnings.append(warning)
    if min_index > max_index and constraints.fixed_price is None:
        _apply_list_price(constraints, request, market, min_price)
    return constraints


def _apply_list_price(constraints: PriceConstraints, request: Ask, market: Market, min_price: float | None) -> None:
    """Fix the price at the list price if the item's range has no grid price, as for 0.50 with the ending 0.99.

    Raises `TldpError` if the range is empty for another cause, or if the list price is not allowed either.
    """
    list_price = constraints.list_price
    min_index, max_index = market.price.find_item_range(list_price)
    max_price = math.inf if request.max_price is None else request.max_price
    if list_price is None or min_index <= max_index or not (min_price or 0.0) <= list_price <= max_price:
        raise build_empty_range_error(
            market, constraints.cost, constraints.tax_rate, request.min_price, request.max_price, list_price
        )
    constraints.fixed_price, constraints.unbounded_range = list_price, None
    lowest, highest = market.price.get_item_bounds(list_price)
    constraints.warnings.append(
        f"no price from {lowest:g} to {highest:g} has the market's step and ending, so the list price is used"
    )


def build_list_price_error(item_id: str | None) -> TldpError:
    """Return the error for a request that needs a list price and has none."""
    cause = f"item {item_id!r} has no known list price" if item_id else "the request has no item_id"
    return TldpError(f'list_price is required because this market has relative_to = "list_price" and {cause}')


def resolve_cost(market: Market, request_cost: float | None) -> float:
    """Return `request_cost`, or the market's cost if it is None.

    Raises `TldpError` if `market` requires a cost and the request has none, or if a revenue market receives one.
    """
    if request_cost is None:
        if market.cost == "request":
            raise TldpError('cost is required because this market has cost = "request"')
        return market.cost
    if market.outcome == "revenue":
        raise TldpError(
            f'cost must be omitted in a market with outcome = "revenue", got {request_cost:g}; '
            "to maximise profit, report it as the revenue in the feedback"
        )
    return request_cost


def build_empty_range_error(
    market: Market,
    cost: float,
    tax_rate: float,
    min_price: float | None = None,
    max_price: float | None = None,
    list_price: float | None = None,
) -> TldpError:
    """Return the error for a request whose `cost`, `min_price` and `max_price` exclude every price of `market`."""
    limits = {"min_price": min_price, "max_price": max_price, "cost": cost or None}
    if cost:
        limits |= {"tax_rate": tax_rate or None, "min_margin": market.min_margin or None}
    limits_text = ", ".join(f"{name} {value:g}" for name, value in limits.items() if value is not None)
    lowest, highest = market.price.get_item_bounds(list_price)
    scope = f"for list_price {list_price:g}" if market.price.relative_to else "of this market"
    return NoAllowedPriceError(
        f"no price {scope} ({lowest:g} to {highest:g}) is allowed by {limits_text}; relax these constraints"
    )


def is_price_allowed(constraints: PriceConstraints, market: Market, price: float) -> bool:
    """Return True if `price` is on the price grid of `market` and in the index range of `constraints`."""
    ceiling_index, floor_index = market.price.find_index_range(price, price)
    return constraints.min_index <= ceiling_index == floor_index <= constraints.max_index


def apply_last_price(
    constraints: PriceConstraints, last_price: LastPrice, market: Market, state: MarketState, now: float
) -> None:
    """Restrict `constraints` by `hold` and `max_change` at Unix time `now`. The request's bounds take precedence.

    If `last_price.held_since` is after `now`, it is corrected in place.
    """
    price, held_since = last_price.price, last_price.held_since
    ceiling_index, floor_index = market.price.find_index_range(price, price)
    is_on_grid = ceiling_index == floor_index
    # After a clock correction, `held_since` can be in the future. If it is more than `hold` ahead, the hold has ended.
    is_hold_active = held_since is not None and abs(now - held_since) < (market.hold or 0)
    if held_since is not None and held_since > now:
        last_price.held_since = now if is_hold_active else None
    if is_hold_active and is_on_grid and last_price.ordinal >= state.min_hold_ordinal:
        if _restrict_range(constraints, market, price, price, "hold"):
            constraints.reason = "held"
    elif market.max_change is not None:
        max_delta = abs(price) * (market.max_change + _MAX_CHANGE_TOLERANCE)
        _restrict_range(constraints, market, price - max_delta, price + max_delta, "max_change")


def apply_safeguard(constraints: PriceConstraints, request: Ask, market: Market, state: MarketState) -> None:
    """Restrict `constraints` to the allowed price nearest to the safeguard price, during a feedback outage.

    The safeguard price is the baseline price or, if there is none, the gross cost plus `safeguard_margin`.
    """
    constraints.held_out = None
    baseline_price, margin = _get_baseline_price(constraints, request, market), state.feedback_monitor.safeguard_margin
    safeguard_price = (
        baseline_price if baseline_price is not None or margin is None else constraints.gross_cost + margin
    )
    if constraints.fixed_price is not None or constraints.reason == "held" or safeguard_price is None:
        return
    constraints.reason = "safeguard"
    min_price, max_price = market.price.get_price(constraints.min_index), market.price.get_price(constraints.max_index)
    if unbounded_range := constraints.unbounded_range:
        lowest, highest = map(market.price.get_price, unbounded_range)
        constraints.is_forced |= not min_price <= min(max(safeguard_price, lowest), highest) <= max_price
    if safeguard_price == baseline_price and min_price <= safeguard_price <= max_price:
        constraints.fixed_price = safeguard_price
    else:
        constraints.min_index = constraints.max_index = find_nearest_index(
            constraints.index_range, market, safeguard_price
        )


def _get_baseline_price(constraints: PriceConstraints, request: Ask, market: Market) -> float | None:
    if request.baseline_price is not None:
        return request.baseline_price
    return constraints.list_price or market.baseline_price


def _apply_baseline(
    constraints: PriceConstraints, request: Ask, model: LoadedPolicy, state: MarketState, assigned_id: str | None
) -> None:
    """Fix the price at the baseline in a paused or shadow market, and for a unit that is held out or excluded."""
    market = model.market
    baseline_price = _get_baseline_price(constraints, request, market)
    if baseline_price is None:
        hint = "send baseline_price, or set it in the config"
        if state.is_paused:
            raise MarketPausedError(
                f"market {request.market!r} is paused and has no baseline price; resume it, or {hint}"
            )
        # Required in both arms: an error on only the holdout fraction of requests would be detected much later.
        raise TldpError(f"baseline_price is required in shadow mode or with a holdout or a traffic_fraction; {hint}")
    if baseline_price <= 0 and market.outcome != "revenue":
        raise TldpError(f"baseline_price must be above 0, got {baseline_price:g}")
    if state.is_paused or market.mode == "shadow":
        constraints.reason = "paused" if state.is_paused else "shadow"
        constraints.fixed_price = baseline_price
    else:
        constraints.reason, held_out, unit_key = assign_request(request, model, assigned_id, constraints.warnings)
        # Just after a phase starts, this replica's definition can still be that of the previous phase.
        if held_out is not None and model.definition_version >= state.experiment.min_definition_version:
            constraints.held_out, constraints.unit_key, constraints.baseline_price = held_out, unit_key, baseline_price
        if constraints.reason != "policy":
            constraints.fixed_price = baseline_price
    if constraints.fixed_price is not None and market.mode != "shadow":
        _clamp_baseline(constraints, request, market, baseline_price)


def _clamp_baseline(constraints: PriceConstraints, request: Ask, market: Market, baseline_price: float) -> None:
    """If `baseline_price` violates a bound of `request`, fix the price at that bound instead, with a warning.

    A bound inside the price range is rounded inwards to the grid. Raises `TldpError` if the bounds contradict each
    other, or if `max_price` would force a price below the cost.
    """
    if request.max_price is not None and baseline_price > request.max_price:
        bound_name, price, index = "max_price", request.max_price, constraints.max_index
    elif request.min_price is not None and baseline_price < request.min_price:
        bound_name, price, index = "min_price", request.min_price, constraints.min_index
    else:
        return
    is_unprofitable = market.outcome != "revenue" and (
        price <= 0 or price < min(constraints.gross_cost, baseline_price)
    )
    has_inverted_bounds = (
        request.min_price is not None and request.max_price is not None and request.min_price > request.max_price
    )
    if is_unprofitable or has_inverted_bounds:
        raise build_empty_range_error(
            market, constraints.cost, constraints.tax_rate, request.min_price, request.max_price, constraints.list_price
        )
    lowest, highest = market.price.get_item_bounds(constraints.list_price)
    is_in_range = constraints.min_index <= constraints.max_index and lowest <= price <= highest
    constraints.fixed_price, constraints.is_forced = market.price.get_price(index) if is_in_range else price, True
    constraints.warnings.append(
        f"baseline_price {baseline_price:g} is not allowed by {bound_name} {price:g}; "
        f"the price is {constraints.fixed_price:g}"
    )


def _apply_rules_to_baseline(
    constraints: PriceConstraints, request: Ask, market: Market, limits: Sequence[ResolvedLimit]
) -> None:
    """If the fixed price violates `min_margin` or `limits`, replace it with the nearest allowed price, with a warning.

    Raises `TldpError` if no price is allowed.
    """
    if (price := constraints.fixed_price) is None:
        return
    violated_rules = [str(limit) for limit in limits if not limit.allows_price(price)]
    if market.min_margin is not None and price < (market.compute_price_floor(constraints.gross_cost) or 0.0):
        violated_rules.insert(0, f"min_margin {market.min_margin:g}")
    if not violated_rules:
        return
    if constraints.min_index > constraints.max_index:
        raise build_empty_range_error(
            market, constraints.cost, constraints.tax_rate, request.min_price, request.max_price, constraints.list_price
        )
    constraints.fixed_price = market.price.get_price(find_nearest_index(constraints.index_range, market, price))
    if constraints.fixed_price != price:
        constraints.warnings.append(
            f"baseline_price {price:g} is not allowed by {violated_rules[0]}; the price is {constraints.fixed_price:g}"
        )


def _restrict_range(
    constraints: PriceConstraints, market: Market, min_price: float, max_price: float, config_key: str
) -> bool:
    """Intersect the allowed range with [`min_price`, `max_price`], and return True if the result is not empty.

    If it is empty, allow only the nearest price and add a warning that names `config_key`.
    """
    min_index, max_index = market.price.find_index_range(min_price, max_price)
    midpoint = (min_price + max_price) / 2
    if unbounded_range := constraints.unbounded_range:
        lowest_index, highest_index = max(min_index, unbounded_range[0]), min(max_index, unbounded_range[1])
        if lowest_index > highest_index:
            # A new config or `price_limits` excludes the previous price, so its replacement is not forced.
            lowest_index = highest_index = find_nearest_index(unbounded_range, market, midpoint)
        constraints.unbounded_range = lowest_index, highest_index
    min_index, max_index = max(min_index, constraints.min_index), min(max_index, constraints.max_index)
    if min_index <= max_index:
        constraints.min_index, constraints.max_index = min_index, max_index
        return True
    constraints.overrides_last_price = True
    constraints.min_index = constraints.max_index = find_nearest_index(constraints.index_range, market, midpoint)
    has_rules = market.price_limits or market.min_margin
    rules_text = (
        "min_price, max_price, cost, min_margin and price_limits" if has_rules else "min_price, max_price and cost"
    )
    constraints.warnings.append(
        f"{config_key}: no price allowed by {rules_text} satisfies this constraint on the "
        "customer's previous price; the nearest allowed price is used"
    )
    return False


def find_nearest_index(index_range: tuple[int, int], market: Market, price: float) -> int:
    """Return the index in `index_range` of the price nearest to `price`; the lower one on a tie."""
    ceiling_index = market.price.find_index_range(price, None)[0]
    floor_index = market.price.find_index_range(None, price)[1]
    candidates = (min(max(index, index_range[0]), index_range[1]) for index in (floor_index, ceiling_index))
    return min(candidates, key=lambda index: abs(market.price.get_price(index) - price))
