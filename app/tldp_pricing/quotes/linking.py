"""The writer's handler that links two customer ids in every market.

Every id of a customer refers directly to one canonical id, so chains and cycles of links need no traversal.
"""

import math
from collections.abc import Collection

import sqlalchemy as sa

from tldp_pricing.errors import LinkLimitError, TldpError
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.schemas import LinkRequest, LinkResult
from tldp_pricing.store import customer_links, customers, experiment_units, markets
from tldp_pricing.store.customer_links import CustomerLink
from tldp_pricing.store.database import Transaction

MAX_LINKED_IDS = 1000
"""The most ids of one customer. More indicate a placeholder id that many customers share."""


def link_customers(transaction: Transaction, requests: list[LinkRequest]) -> list[LinkResult | TldpError]:
    """Make the two ids of each of `requests` one customer, and return its result or its error. Idempotent."""
    connection = transaction.connection
    customer_links.lock_links(connection)
    if customer_links.has_links(connection):
        request_ids = {
            customer_id for request in requests for customer_id in (request.customer_id, request.previous_id)
        }
        customer_ids = request_ids | customer_links.read_link_groups(connection, request_ids).keys()
        market_ids = set(customer_links.read_quote_times(connection, customer_ids))
    else:
        market_ids = {row.id for row in markets.read_all_markets(connection)}
    with lock_markets(transaction, market_ids) as locked_markets:
        for market in locked_markets.values():
            market.state.has_customer_links = True
        return [_link_ids(transaction, locked_markets, request) for request in requests]


def read_customer_group(connection: sa.Connection, customer_id: str) -> list[CustomerLink]:
    """Return one link per id of the customer. A customer without links has one, which is not stored."""
    groups = customer_links.read_link_groups(connection, [customer_id])
    return groups.get(customer_id) or [CustomerLink(customer_id, customer_id, None)]


def _link_ids(
    transaction: Transaction, locked_markets: dict[int, LockedMarket], request: LinkRequest
) -> LinkResult | TldpError:
    connection = transaction.connection
    groups = [read_customer_group(connection, each) for each in (request.previous_id, request.customer_id)]
    if groups[0][0].canonical_id == groups[1][0].canonical_id:
        return LinkResult(customer_id=request.customer_id, id_count=len(groups[0]))
    if (id_count := sum(map(len, groups))) > MAX_LINKED_IDS:
        return LinkLimitError(
            f"previous_id: the link would give one customer {id_count:,} ids, and the limit is {MAX_LINKED_IDS:,}; "
            "check that neither id is a placeholder that several customers share"
        )
    # The older id keeps its arm. Any rule that depends on the arms or on the outcomes would bias the lift.
    kept_group, merged_group = sorted(groups, key=lambda group: _read_first_quote_time(connection, group))
    canonical_id = kept_group[0].canonical_id
    customers.merge_last_prices(connection, locked_markets.keys(), merged_group[0].canonical_id, canonical_id)
    _mark_duplicate_units(connection, locked_markets, kept_group, merged_group)
    canonical_links = [_update_last_quote_time(connection, group) for group in (kept_group, merged_group)]
    for link in merged_group:
        link.canonical_id = canonical_id
    customer_links.save_links(connection, [canonical_links[0], *merged_group])
    return LinkResult(customer_id=request.customer_id, id_count=id_count)


def _list_ids(group: Collection[CustomerLink]) -> list[str]:
    return [link.customer_id for link in group]


def _read_first_quote_time(connection: sa.Connection, group: list[CustomerLink]) -> float:
    return min(customer_links.read_quote_times(connection, _list_ids(group)).values(), default=math.inf)


def _update_last_quote_time(connection: sa.Connection, group: list[CustomerLink]) -> CustomerLink:
    """Set `last_quoted_at` on the link of the canonical id of `group`, and return that link."""
    link = next(link for link in group if link.customer_id == link.canonical_id)
    quote_times = customer_links.read_quote_times(connection, _list_ids(group), is_latest=True)
    link.last_quoted_at = max(quote_times.values(), default=None)
    return link


def _mark_duplicate_units(
    connection: sa.Connection,
    locked_markets: dict[int, LockedMarket],
    kept_group: list[CustomerLink],
    merged_group: list[CustomerLink],
) -> None:
    """Count the customer once in each phase in which both groups of ids have a unit."""
    kept_units = experiment_units.read_customer_units(connection, _list_ids(kept_group))
    kept_phases = {(unit.market_id, unit.experiment_id) for unit in kept_units}
    for unit in experiment_units.read_customer_units(connection, _list_ids(merged_group)):
        market = locked_markets.get(unit.market_id)
        if market and not unit.is_duplicate and (unit.market_id, unit.experiment_id) in kept_phases:
            market.experiment_updates.mark_duplicate(unit)
