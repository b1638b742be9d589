"""Warnings about sources that may be in another currency, unit or tax basis than their market."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tldp_pricing.config import FileSource, Market, MarketSource
from tldp_pricing.config.conversion import compute_price_factor
from tldp_pricing.datasets import FileCache, LoadedSource
from tldp_pricing.onboarding.currency_columns import find_currency_column, get_currency_code, list_currencies

MIN_RANGE_COVERAGE = 1 / 3
_COVERAGE_QUANTILES = (0.01, 0.99)
_MAX_LISTED_CURRENCIES = 5


def check_conversions(
    market: Market, markets: Mapping[str, Market], loaded_sources: Sequence[LoadedSource], file_cache: FileCache
) -> Iterator[str]:
    """Yield the warnings for the sources of `market`. `markets` has every market of the config, by name."""
    loaded_by_name = {loaded.name: loaded for loaded in loaded_sources}
    for source in market.sources:
        if isinstance(source, MarketSource):
            origin = markets[source.market]
            min_price, max_price = np.array(origin.price.bounds) * compute_price_factor(market, source, origin)
        else:
            origin, loaded = market, loaded_by_name[source.name]
            min_price, max_price = np.quantile(loaded.observations.price, _COVERAGE_QUANTILES, method="nearest")
            yield from _check_currency_column(market, source, loaded, file_cache)
            if market.tax_rate and source.tax_rate is None and source.currency not in (None, market.currency):
                yield (
                    f"source {source.name!r} is in {source.currency} and has no tax_rate, so its prices are assumed "
                    f"to include the market's tax_rate of {market.tax_rate:g}; set the source's tax_rate"
                )
        # A ratio to the list price does not depend on the currency or unit.
        if not any(each.price.relative_to for each in (market, origin)):
            yield from _check_coverage(market, source.name, min_price, max_price)


def _check_coverage(market: Market, source_name: str, min_price: float, max_price: float) -> Iterator[str]:
    lower, upper = market.price.bounds
    overlap = max(min(max_price, upper) - max(min_price, lower), 0)
    if overlap < MIN_RANGE_COVERAGE * (upper - lower):
        yield (
            f"source {source_name!r} has prices from {min_price:g} to {max_price:g}, which cover "
            f"{overlap / (upper - lower):.0%} of the market's range of {lower:g} to {upper:g}; if it is in another "
            "currency or unit, set its price_scale"
        )


def _check_currency_column(
    market: Market, source: FileSource, loaded: LoadedSource, file_cache: FileCache
) -> Iterator[str]:
    table = file_cache.load_source_table(source)
    if (column := find_currency_column(table)) is None:
        return
    currencies = list_currencies(table, column, np.searchsorted(table.line_numbers, loaded.line_numbers))
    expected = source.currency or (market.currency if source.price_scale == 1 else None)
    if len(currencies) > 1:
        yield (
            f"source {source.name!r} mixes the currencies {', '.join(currencies[:_MAX_LISTED_CURRENCIES])} in column "
            f"{column!r}; declare one source per currency, each with its own where, currency and price_scale"
        )
    elif currencies and expected and get_currency_code(currencies[0]) not in (None, expected):
        yield (
            f"source {source.name!r} is loaded as {expected}, but its column {column!r} contains {currencies[0]}; "
            "set its currency and price_scale"
        )
