"""Erasure of a customer's personal data from every market."""

from contextlib import ExitStack

from tldp_pricing.markets.ledger.aggregation import preserve_totals
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.quotes.linking import read_customer_group
from tldp_pricing.store import customer_links, customers, events, quotes, snapshots
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.quotes import QuoteRow


def erase_customer(transaction: Transaction, customer_id: str) -> tuple[list[str], list[QuoteRow]]:
    """Remove `customer_id` and its linked ids from the quotes and the training data. Return the ids and the quotes.

    The quotes keep their prices and revenue. The snapshots of the affected markets are deleted.
    """
    connection = transaction.connection
    customer_links.lock_links(connection)
    customer_ids = [link.customer_id for link in read_customer_group(connection, customer_id)]
    market_ids = customer_links.read_quote_times(connection, customer_ids).keys()
    with lock_markets(transaction, market_ids) as locked_markets, ExitStack() as exit_stack:
        # Another replica may have updated the rows before the locks were acquired.
        rows = [row for erased_id in customer_ids for row in quotes.read_customer_quotes(connection, erased_id)]
        for row in rows:
            if market := locked_markets.get(row.market_id):
                market.update_quote(row, covariates=None)
        for market in locked_markets.values():
            ordinals = [row.ordinal for row in rows if row.market_id == market.id]
            exit_stack.enter_context(preserve_totals(market, ordinals))
            events.anonymize_events(connection, market.id, ordinals)
            market.flush_experiment()
            # A snapshot can contain a customer's covariates, for example as the center of a ball.
            snapshots.delete_snapshot(connection, market.id)
            market.state.snapshot_version += 1
        for erased_id in customer_ids:
            quotes.anonymize_customer_quotes(connection, erased_id)
            customers.delete_customer(connection, erased_id)
    return customer_ids, rows
