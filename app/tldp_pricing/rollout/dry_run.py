"""Prediction of what applying a config would change or reset, without writing to the store."""

from collections.abc import Iterator

from tldp_pricing.config import Config, Market
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.config_plan import MarketChange, build_plan
from tldp_pricing.rollout.market_effects import describe_effect
from tldp_pricing.rollout.schemas import DryRun, MarketDifference, MarketImpact
from tldp_pricing.rollout.stored_markets import StoredMarket, read_stored_markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.frozen_clock import read_store_time
from tldp_pricing.store.held_prices import count_held_prices


def simulate_rollout(store: Store, config: Config) -> DryRun:
    """Return the effects of applying `config` to `store`, or the reason for its refusal. No model is trained.

    Raises UnavailableError if the store fails.
    """
    try:
        plan = build_plan(store, config, skip_training=True)
    except UnavailableError:
        raise
    except TldpError as error:
        return DryRun(is_accepted=False, error=str(error))
    stored_markets = read_stored_markets(store)
    unmatched_by_id = {stored.id: stored for stored in stored_markets.values()}
    result = DryRun(is_accepted=True)
    for name, change in plan.changes.items():
        market_id = change.market_id if change else stored_markets[name].id
        stored = unmatched_by_id.pop(market_id or 0, None)
        stored_name, state = (stored.name, stored.state) if stored else (name, MarketState())
        if difference := describe_effect(stored_name, state, name, change):
            result.markets.append(_estimate_impact(store, difference, stored, change))
        else:
            result.unchanged_markets.append(name)
    for stored in unmatched_by_id.values():
        if difference := describe_effect(stored.name, stored.state, None, None):
            result.markets.append(_estimate_impact(store, difference, stored, None))
    return result


def _estimate_impact(
    store: Store, difference: MarketDifference, stored: StoredMarket | None, change: MarketChange | None
) -> MarketImpact:
    released_count = 0
    if stored and change and change.setting_differences:
        market = MarketDefinition.model_validate_json(change.definition.body)
        released_count = _count_released_holds(store, stored, market)
    return MarketImpact(
        **dict(difference),
        open_quote_count=stored.state.open_count if stored else 0,
        released_hold_count=released_count,
        warnings=list(_list_warnings(difference, stored.state, change, released_count)) if stored else [],
    )


def _count_released_holds(store: Store, stored: StoredMarket, market: Market) -> int:
    """Return the number of customers whose price `stored` holds now, and which `market` would no longer quote."""
    if not stored.market.hold or stored.state.is_paused:
        return 0
    with store.begin_read() as connection:
        now, min_ordinal = read_store_time(store, connection), stored.state.min_hold_ordinal
        counts = count_held_prices(connection, stored.id, min_ordinal, now - stored.market.hold)
        remaining_counts = counts
        if market.hold and market.hold < stored.market.hold:
            remaining_counts = count_held_prices(connection, stored.id, min_ordinal, now - market.hold)
    return sum(
        customer_count - (remaining_counts.get(prices, 0) if _can_hold_price(market, *prices) else 0)
        for prices, customer_count in counts.items()
        if _can_hold_price(stored.market, *prices)
    )


def _can_hold_price(market: Market, price: float, list_price: float | None) -> bool:
    ceiling_index, floor_index = market.price.find_index_range(price, price)
    min_index, max_index = market.price.find_item_range(list_price, market.default_price_floor)
    return bool(market.hold) and market.mode == "live" and min_index <= ceiling_index == floor_index <= max_index


def _list_warnings(
    difference: MarketDifference, state: MarketState, change: MarketChange | None, released_hold_count: int
) -> Iterator[str]:
    if difference.action == "removed":
        yield (
            f"quote requests will be rejected; the stored quotes ({state.quote_count:,}) are kept, and the open ones "
            f"({state.open_count:,}) still accept feedback"
        )
    if difference.experiment == "restarted":
        yield "a new phase starts with an empty lift; GET /markets/{name}/phases keeps the lift measured so far"
    elif difference.experiment == "suspended":
        yield "a new phase starts without a holdout, so it has no lift and no stop-loss"
    if released_hold_count:
        yield f"customers whose held price is released: {released_hold_count:,}"
    for source_name, problem in change.source_problems.items() if change else ():
        yield f"source {source_name!r} raises the alarm source_invalid. {problem.detail}"
