"""A request for a choice set: its expansion into one request per item, and the order of their prices."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from tldp_core.offers import compute_key
from tldp_core.policies.set_pricing import SetShape
from tldp_pricing.amounts import scale_amount
from tldp_pricing.config import Market
from tldp_pricing.errors import NoAllowedPriceError, TldpError
from tldp_pricing.quotes.constraints import PriceConstraints
from tldp_pricing.quotes.request_identity import SetMember, format_member_id
from tldp_pricing.schemas import Ask, QuoteSetRequest
from tldp_pricing.store.quotes import QuoteRow


def expand_set_request(request: QuoteSetRequest, market: Market) -> list[SetMember]:
    """Return one request per item. Raises `TldpError` if an item is repeated, or `market` cannot price a set."""
    if (market.policy, market.outcome) != ("guided", "purchase"):
        raise TldpError(
            f'a choice set needs a market with policy = "guided" and outcome = "purchase", but {request.market!r} has '
            f'policy = "{market.policy}" and outcome = "{market.outcome}"'
        )
    item_ids = [item.item_id for item in request.items]
    shared_fields = {name: getattr(request, name) for name in Ask.model_fields}
    shared_fields["set_key"] = compute_key(to_json([item_ids, request.min_price_ratio]).decode())
    members = []
    for index, item in enumerate(request.items):
        if item.item_id in item_ids[:index]:
            raise TldpError(f"items[{index}]: item_id {item.item_id!r} occurs twice; list each item once")
        item_fields: dict[str, Any] = {name: value for name, value in item if value is not None} | {
            "covariates": request.covariates | item.covariates,
            "quote_id": request.quote_id and format_member_id(request.quote_id, index),
        }
        members.append(
            SetMember.model_construct(**shared_fields | item_fields, min_price_ratio=request.min_price_ratio)
        )
    return members


def constrain_set(market: Market, members: Sequence[SetMember], constraints: Sequence[PriceConstraints]) -> None:
    """Restrict the `constraints` of `members` to the prices that `min_price_ratio` allows.

    A baseline price that is out of order is raised, with a warning, except in shadow mode. Raises `TldpError` if no
    prices are in order, or if the members are not one unit of the experiment.
    """
    if market.has_experiment and (
        market.holdout_unit == "item" or len({(each.is_baseline, each.unit_key) for each in constraints}) > 1
    ):
        raise TldpError(
            f"the items of a choice set must share an arm, but holdout_unit = {market.holdout_unit!r} differs between "
            'them; use holdout_unit = "customer" or a covariate of the whole page'
        )
    if (min_sale_rate := market.objective.min_sale_rate) and len(members) > 1:
        for each in constraints:
            each.warnings.append(
                f"objective.min_sale_rate {min_sale_rate:g} is solved for items that are offered alone, so the sale "
                "rate of a choice set can be lower; use objective.sale_value to raise it"
            )
    if not (ratio := members[0].min_price_ratio):
        return
    for each in constraints:
        each.min_price_ratio = ratio
    if market.mode != "shadow" and all(each.is_baseline for each in constraints):
        _raise_baselines(market, members, constraints, ratio)
    if (index := _restrict_ranges(market, constraints, ratio)) is None:
        return
    if not all(each.is_baseline for each in constraints):
        raise NoAllowedPriceError(
            f"items[{index}]: no allowed price is at least min_price_ratio {ratio:g} times an allowed price of "
            f"items[{index - 1}]; lower min_price_ratio, or list the items from the cheapest to the most expensive"
        )
    for each in constraints:
        each.max_index = each.min_index - 1  # The baseline prices stand, and no `policy_price` is computed.


def follow_price(market: Market, constraints: PriceConstraints, previous_price: float) -> None:
    """Exclude from `constraints` the prices that may not follow `previous_price` in a choice set."""
    min_index, _ = market.price.find_index_range(scale_amount(previous_price, constraints.min_price_ratio), None)
    _set_range(constraints, max(constraints.min_index, min_index), constraints.max_index)


def group_by_shape(entries: Sequence[tuple[QuoteRow, PriceConstraints]]) -> dict[SetShape, list[int]]:
    """Return the indices of the `entries` that are in choice sets, which must be consecutive, by their set's shape."""
    indices_by_set: dict[str, list[int]] = {}
    for index, (row, _) in enumerate(entries):
        if row.set_id:
            indices_by_set.setdefault(row.set_id, []).append(index)
    groups: dict[SetShape, list[int]] = {}
    for indices in indices_by_set.values():
        groups.setdefault(SetShape(len(indices), entries[indices[0]][1].min_price_ratio), []).extend(indices)
    return groups


def _set_range(constraints: PriceConstraints, min_index: int, max_index: int) -> None:
    """The order is a rule of the page, so a price that it forces can be held, unlike one that `max_price` forces."""
    if constraints.unbounded_range == constraints.index_range:
        constraints.unbounded_range = min_index, max_index
    constraints.min_index, constraints.max_index = min_index, max_index


def _restrict_ranges(market: Market, constraints: Sequence[PriceConstraints], ratio: float) -> int | None:
    """Remove the prices that are in no ordered sequence. Return the index of the first item left without a price."""
    prices = market.price
    fixed_prices = [None if each.is_baseline else each.fixed_price for each in constraints]
    lowest = 0.0
    for index, (each, fixed_price) in enumerate(zip(constraints, fixed_prices, strict=True)):
        if fixed_price is None:
            follow_price(market, each, lowest)
        if each.min_index > each.max_index if fixed_price is None else fixed_price < scale_amount(lowest, ratio):
            return index
        lowest = fixed_price or prices.get_price(each.min_index)
    highest = None
    for each, fixed_price in zip(reversed(constraints), reversed(fixed_prices), strict=True):
        if fixed_price is None:
            _, max_index = prices.find_index_range(None, highest and scale_amount(highest, 1 / ratio))
            _set_range(each, each.min_index, max(min(each.max_index, max_index), each.min_index))
        highest = fixed_price or prices.get_price(each.max_index)
    return None


def _raise_baselines(
    market: Market, members: Sequence[SetMember], constraints: Sequence[PriceConstraints], ratio: float
) -> None:
    for index in range(1, len(members)):
        each, min_price = constraints[index], scale_amount(constraints[index - 1].fixed_price or 0.0, ratio)
        if (baseline_price := each.fixed_price or 0.0) >= min_price:
            continue
        min_index, max_index = market.price.find_index_range(min_price, members[index].max_price)
        if min_index > max_index:
            raise NoAllowedPriceError(
                f"items[{index}]: min_price_ratio {ratio:g} requires a baseline price of at least {min_price:g}, "
                "which is above max_price or the market's range; lower min_price_ratio"
            )
        each.fixed_price, each.is_forced = market.price.get_price(min_index), True
        each.warnings.append(
            f"baseline_price {baseline_price:g} is not allowed by min_price_ratio {ratio:g}; "
            f"the price is {each.fixed_price:g}"
        )
