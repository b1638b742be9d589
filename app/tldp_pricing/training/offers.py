"""Conversion of requests and stored quotes to the offers that a policy prices and trains on."""

from collections.abc import Sequence

import numpy as np

from tldp_core.arrays import IntArray
from tldp_core.offers import NO_KEY, Offers, compute_key
from tldp_pricing.config import Market
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.store.quotes import QuoteRow


def compute_keys(ids: Sequence[str | None]) -> IntArray | None:
    """Return the key of each of the item or set `ids`, or None if all are None."""
    if not any(ids):
        return None
    keys = {each: compute_key(each) if each else NO_KEY for each in set(ids)}
    return np.array([keys[each] for each in ids], np.int64)


def build_offers(
    market: Market,
    covariate_rows: Sequence[Sequence[float]],
    item_ids: Sequence[str | None],
    list_prices: Sequence[float | None],
    unix_times: Sequence[float],
) -> Offers:
    """Return one offer per entry of the arguments. Only a `market` with relative prices uses `list_prices`."""
    return Offers(
        covariates=np.array(covariate_rows, np.float64).reshape(len(covariate_rows), len(market.covariates)),
        item_key=compute_keys(item_ids),
        list_price=np.array(list_prices, np.float64) if market.price.relative_to else None,
        local_time=to_local_times(np.array(unix_times, np.float64), market.timezone),
    )


def build_quote_offers(market: Market, covariate_rows: Sequence[Sequence[float]], rows: Sequence[QuoteRow]) -> Offers:
    """Return the offers of the quotes `rows`, whose encoded covariates are `covariate_rows`."""
    item_ids, list_prices = [row.item_id for row in rows], [row.list_price for row in rows]
    unix_times = [row.effective_at or row.created_at for row in rows]
    return build_offers(market, covariate_rows, item_ids, list_prices, unix_times)
