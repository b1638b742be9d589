"""What `tldp quote` and `tldp feedback` need from the service: a market's column names, and a batch's quotes.

A batch is not stored. Its quotes are those whose ids start with a hash of the market and the batch id.
"""

import sqlalchemy as sa

from tldp_core.offers import compute_key
from tldp_pricing.config import FileSource, Market
from tldp_pricing.config.conversion import compute_price_factor
from tldp_pricing.schemas import PRICE_LIST_ID_PREFIX, ListedQuote, PriceList, PriceListColumns
from tldp_pricing.store import quotes, tables
from tldp_pricing.store.database import Store

PAGE_SIZE = 5_000


def read_price_list(store: Store, market_id: int, market: Market, batch_id: str, after: str | None) -> PriceList:
    """Return the quotes of `batch_id` whose ids follow `after`, up to `PAGE_SIZE`, and the columns of `market`."""
    # Ids end in digits only, because those sort alike under every collation.
    prefix = f"{PRICE_LIST_ID_PREFIX}{compute_key(f'{market_id} {batch_id}'):019}"
    with store.begin_read() as connection:
        quote_ids: list[str] = []
        for column in (tables.quotes.c.id, tables.aliases.c.id):
            query = sa.select(column).where(column > prefix, column > (after or prefix), column < prefix + "a")
            quote_ids += connection.scalars(query.order_by(column).limit(PAGE_SIZE))
        quote_ids = sorted(quote_ids)[:PAGE_SIZE]
        rows = quotes.find_quotes(connection, quote_ids)
    listed_quotes = [
        ListedQuote(
            quote_id=quote_id,
            item_id=row.item_id,
            price=row.price,
            charged_price=row.charged_price,
            is_void=row.voided_at is not None,
            revenue=row.revenue,
            units=row.units,
        )
        for quote_id, (row, _) in sorted(rows.items())
        if row.market_id == market_id
    ]
    return PriceList(
        quote_id_prefix=prefix,
        columns=_describe_columns(market),
        quotes=listed_quotes,
        next=quote_ids[-1] if len(quote_ids) == PAGE_SIZE else None,
    )


def _describe_columns(market: Market) -> PriceListColumns:
    columns = PriceListColumns(
        outcome=market.outcome,
        silence=market.silence,
        timezone=market.timezone,
        requires_cost=market.cost == "request",
        covariates={name: covariate.type or covariate.kind or "" for name, covariate in market.covariates.items()},
        optional_covariates=[name for name, covariate in market.covariates.items() if covariate.optional],
        labels=list(market.labels),
    )
    if source := next((each for each in market.sources if isinstance(each, FileSource)), None):
        measure, outcome_column = source.measure
        fields = {key: getattr(source, key) for key in ("price", "cost", "list_price", "profit")}
        fields |= {"effective_at": source.timestamp, measure: outcome_column}
        columns.source_fields = {key: name for key, name in fields.items() if name}
        columns.source_item_id = list(source.item_id)
        columns.source_covariates = source.columns
        columns.sold_values = list(source.sold_values)
        columns.is_source_converted = compute_price_factor(market, source) != 1
    return columns
