"""Records, on each closed quote, a long run of equal outcomes of its customer."""

from itertools import groupby

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.customer_weight import FULL_WEIGHT_RUN_LENGTH, extend_run_lengths
from tldp_pricing.store import quote_samples
from tldp_pricing.store.quotes import QuoteRow


def record_run_lengths(market: LockedMarket, closed_rows: list[QuoteRow]) -> None:
    """Set `run_length` on the consecutive `closed_rows`, which must start at the watermark.

    A choice set is one outcome, so its quotes have one run length.
    """
    rows_by_customer: dict[str, list[QuoteRow]] = {}
    for row in closed_rows:
        if row.customer_id:
            rows_by_customer.setdefault(row.customer_id, []).append(row)
    if not rows_by_customer:
        return
    connection, start, stop = market.connection, closed_rows[0].ordinal, closed_rows[-1].ordinal + 1
    for customer_id in quote_samples.find_repeat_customers(connection, market.id, start, stop, FULL_WEIGHT_RUN_LENGTH):
        rows = rows_by_customer[customer_id]
        max_rows = (FULL_WEIGHT_RUN_LENGTH + 1) * max(row.set_size or 1 for row in rows)
        earlier_sets = _group_by_set(
            quote_samples.read_earlier_quotes(connection, market.id, customer_id, start, max_rows)
        )
        new_sets = _group_by_set(rows)
        run_lengths = extend_run_lengths(
            [any(row.state == "settled" and row.is_sale for row in members) for members in (*earlier_sets, *new_sets)],
            [members[0].run_length for members in earlier_sets],
            counts_sales=market.definition.outcome == "purchase",
        )
        for members, run_length in zip(new_sets, run_lengths, strict=True):
            for row in members if run_length is not None else ():
                market.update_quote(row, run_length=run_length)


def _group_by_set(rows: list[QuoteRow]) -> list[list[QuoteRow]]:
    """Return the consecutive `rows` of each choice set. Any other quote is a group of one."""
    return [list(members) for _, members in groupby(rows, lambda row: row.set_id or row.ordinal)]
