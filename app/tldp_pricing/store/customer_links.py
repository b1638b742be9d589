"""Queries on linked customer ids. Each id of a linked customer has a row that names the customer's canonical id."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks, upsert_rows
from tldp_pricing.store.tables import customer_links, quotes

_LINK_LOCK_ID = 0x746C6470_6C696E6B


@dataclass(slots=True)
class CustomerLink:
    """A row of the `customer_links` table."""

    customer_id: str
    canonical_id: str
    """The id that determines the customer's arm, and keys their last prices. Its own row names itself."""
    last_quoted_at: float | None
    """The Unix time of the customer's last quote before the latest link at which `customer_id` was canonical."""


_columns = customer_links.c
_requested = customer_links.alias("requested").c
_SELECT_GROUPS = sa.select(customer_links).where(
    _columns.canonical_id.in_(
        sa.select(_requested.canonical_id).where(_requested.customer_id.in_(sa.bindparam("keys", expanding=True)))
    )
)


def lock_links(connection: sa.Connection) -> None:
    """Block other writers of links until the transaction ends. It must precede the locks on markets."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LINK_LOCK_ID)))


def has_links(connection: sa.Connection) -> bool:
    """Return True if any customer id is linked."""
    return connection.execute(sa.select(_columns.customer_id).limit(1)).first() is not None


def read_link_groups(connection: sa.Connection, customer_ids: Collection[str]) -> dict[str, list[CustomerLink]]:
    """Return the rows of every id of the same customer, for each id of a linked customer among `customer_ids`."""
    links = {
        row.customer_id: CustomerLink(*row)
        for chunk in split_into_chunks(customer_ids)
        for row in connection.execute(_SELECT_GROUPS, {"keys": chunk}).all()
    }
    groups: dict[str, list[CustomerLink]] = {}
    for link in links.values():
        groups.setdefault(link.canonical_id, []).append(link)
    return {customer_id: groups[link.canonical_id] for customer_id, link in links.items()}


def save_links(connection: sa.Connection, links: Collection[CustomerLink]) -> None:
    """Insert or update `links`."""
    upsert_rows(connection, customer_links, list(links), ("canonical_id", "last_quoted_at"))


def delete_links(connection: sa.Connection, customer_ids: Collection[str]) -> None:
    """Delete the rows of `customer_ids`."""
    connection.execute(sa.delete(customer_links).where(_columns.customer_id.in_(customer_ids)))


def read_quote_times(
    connection: sa.Connection, customer_ids: Collection[str], *, is_latest: bool = False
) -> dict[int, float]:
    """Return the Unix time of the first or the latest quote of `customer_ids` in each market that has one."""
    aggregate = sa.func.max if is_latest else sa.func.min
    ordinals = (
        sa.select(quotes.c.market_id, aggregate(quotes.c.ordinal).label("ordinal"))
        .where(quotes.c.customer_id.in_(customer_ids))
        .group_by(quotes.c.market_id)
        .subquery()
    )
    query = sa.select(quotes.c.market_id, quotes.c.created_at).join(
        ordinals, (quotes.c.market_id == ordinals.c.market_id) & (quotes.c.ordinal == ordinals.c.ordinal)
    )
    return {row.market_id: row.created_at for row in connection.execute(query).all()}
