"""Statements that delete a market's oldest quotes and what depends on them. They require the market's lock."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from tldp_pricing.store import customer_links
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.customers import DATED_KEY_PREFIX
from tldp_pricing.store.tables import aliases, experiment_units, last_prices, quote_events, quotes


def read_quote_ages(connection: sa.Connection, market_id: int, ordinals: range) -> Sequence[Any]:
    """Return the `ordinal`, `created_at` and `customer_id` of the quotes with `ordinals`, in order."""
    query = sa.select(*quotes.c["ordinal", "created_at", "customer_id"]).where(
        _is_in_range(quotes, market_id, ordinals)
    )
    return connection.execute(query.order_by(quotes.c.ordinal)).all()


def delete_quotes(connection: sa.Connection, market_id: int, ordinals: range) -> None:
    """Delete the quotes with `ordinals`, and their aliases and events."""
    quote_ids = sa.select(quotes.c.id).where(_is_in_range(quotes, market_id, ordinals))
    connection.execute(sa.delete(aliases).where(aliases.c.quote_id.in_(quote_ids)))
    for table in (quote_events, quotes):
        connection.execute(sa.delete(table).where(_is_in_range(table, market_id, ordinals)))


def find_quoted_customers(connection: sa.Connection, customer_ids: Collection[str], market_id: int | None) -> set[str]:
    """Return those `customer_ids` that have a quote in `market_id`, or in any market if it is None."""
    # The expression forces the customer index. SQLite would otherwise scan the market's quotes for each customer.
    market_conditions = [] if market_id is None else [quotes.c.market_id + 0 == market_id]
    quoted_ids: set[str] = set()
    for chunk in split_into_chunks(customer_ids):
        ids = sa.values(sa.column("customer_id", sa.Text), name="ids").data([(each,) for each in chunk]).cte("ids")
        has_quote = sa.exists().where(quotes.c.customer_id == ids.c.customer_id, *market_conditions)
        quoted_ids.update(connection.execute(sa.select(ids.c.customer_id).where(has_quote)).scalars())
    return quoted_ids


def read_customer_groups(connection: sa.Connection, customer_ids: Collection[str]) -> set[frozenset[str]]:
    """Return the ids of each customer who has one of `customer_ids`. A customer without links has one id."""
    links = customer_links.read_link_groups(connection, customer_ids)
    linked_groups = {frozenset(link.customer_id for link in group) for group in links.values()}
    return linked_groups | {frozenset([customer_id]) for customer_id in customer_ids if customer_id not in links}


def find_unquoted_ids(connection: sa.Connection, groups: set[frozenset[str]], market_id: int | None) -> set[str]:
    """Return the ids of the `groups` that have no quote in `market_id`, or in any market if it is None."""
    quoted_ids = find_quoted_customers(connection, set().union(*groups), market_id)
    return {customer_id for group in groups if quoted_ids.isdisjoint(group) for customer_id in group}


def delete_unquoted_links(connection: sa.Connection, groups: set[frozenset[str]]) -> None:
    """Delete the links of the `groups` that have no quote in any market. It requires the lock on links."""
    linked_groups = {group for group in groups if len(group) > 1}
    for chunk in split_into_chunks(find_unquoted_ids(connection, linked_groups, None)):
        customer_links.delete_links(connection, chunk)


def delete_last_prices(connection: sa.Connection, market_id: int, customer_ids: Collection[str], stop: int) -> None:
    """Delete the last prices from ordinals below `stop`: those of `customer_ids`, and the anonymous dated ones."""
    is_outdated, is_dated = last_prices.c.ordinal < stop, last_prices.c.item_id.startswith(DATED_KEY_PREFIX)
    _delete_customer_rows(connection, last_prices, market_id, customer_ids, is_outdated)
    _delete_customer_rows(connection, last_prices, market_id, [""], is_outdated & is_dated)


def delete_experiment_units(connection: sa.Connection, market_id: int, customer_ids: Collection[str]) -> None:
    """Delete the units of `customer_ids` in every phase. The statistics of the arms keep their profit."""
    _delete_customer_rows(connection, experiment_units, market_id, customer_ids, sa.true())


def _delete_customer_rows(
    connection: sa.Connection,
    table: sa.Table,
    market_id: int,
    customer_ids: Collection[str],
    condition: sa.ColumnElement[bool],
) -> None:
    for chunk in split_into_chunks(customer_ids):
        is_selected = table.c.customer_id.in_(chunk) & (table.c.market_id == market_id)
        connection.execute(sa.delete(table).where(is_selected, condition))


def _is_in_range(table: sa.Table, market_id: int, ordinals: range) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.market_id == market_id, table.c.ordinal >= ordinals.start, table.c.ordinal < ordinals.stop)
