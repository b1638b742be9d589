"""Conversion of stored source rows to a new market definition, for a source whose file cannot be read again."""

from dataclasses import replace

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.config import Covariate, FileSource
from tldp_pricing.config.conversion import compute_price_factor, scale_money_range
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.schemas import Skip
from tldp_pricing.training.sources import StoredSource, scale_amounts, select_price_range, serialize_source


def convert_source(
    stored: StoredSource, source_config: FileSource, previous: MarketDefinition, market: MarketDefinition
) -> StoredSource:
    """Return `stored`, which is encoded for `previous`, with the covariates, cost, tax and price range of `market`.

    A covariate that `previous` lacks, or has with another type, is missing in every row. Raises TldpError if most
    rows are outside the price range.
    """
    source, metadata = stored.to_source(), stored.metadata
    observations, aliases = source.observations, market.covariate_aliases
    previous_columns = {
        aliases.get(name, name): (covariate, observations.covariates[:, index])
        for index, (name, covariate) in enumerate(previous.covariates.items())
    }
    previous_factor, price_factor = (compute_price_factor(each, source_config) for each in (previous, market))
    matrix = np.full((len(observations), len(market.covariates)), np.nan)
    for index, (name, covariate) in enumerate(market.covariates.items()):
        if name in previous_columns:
            previous_covariate, values = previous_columns[name]
            if covariate.is_money and previous_covariate.kind == "number":
                applied_factor = previous_factor if previous_covariate.is_money else 1.0
                previous_covariate = scale_money_range(previous_covariate, price_factor / applied_factor)
            elif previous_covariate.is_money:
                previous_covariate = scale_money_range(previous_covariate, 1 / previous_factor)
            matrix[:, index] = _convert_column(previous_covariate, values, covariate)
    costs = np.full(len(observations), market.default_gross_cost)
    tax_factor = (1 + market.tax_rate) / (1 + previous.tax_rate)
    if source_config.cost:
        costs = observations.cost * tax_factor
    profits = None if observations.profit is None else observations.profit * tax_factor
    observations = replace(
        scale_amounts(observations, market, price_factor / previous_factor),
        covariates=matrix,
        cost=costs,
        profit=profits,
    )
    skips: list[Skip] = []
    if _get_range(market) != _get_range(previous) or price_factor != previous_factor:
        observations, skips = select_price_range(observations, market)
    skipped_row_count = metadata.row_count - len(observations)
    if skipped_row_count > len(observations):
        raise TldpError("most of its stored rows are outside the new price range; repair the file first")
    source = replace(source, observations=observations)
    if items := stored.read_items():
        items = replace(items, list_prices=items.list_prices * (price_factor / previous_factor))
    return serialize_source(source, metadata.skipped_row_count + skipped_row_count, metadata.skips + skips, items=items)


def _get_range(market: MarketDefinition) -> tuple[tuple[float, float], tuple[float, float] | None]:
    return market.price.bounds, market.price.relative_bounds


def _convert_column(previous: Covariate, values: FloatArray, covariate: Covariate) -> FloatArray:
    if previous.kind != covariate.kind:
        return np.full(len(values), np.nan)
    if previous.levels:
        level_codes = covariate.get_level_codes()
        new_codes = np.array([*(level_codes.get(level, np.nan) for level in previous.get_level_codes()), np.nan])
        return new_codes[np.nan_to_num(values, nan=-1).astype(np.int64)]
    if previous.bounds == covariate.bounds:
        return values
    (previous_min, previous_max), (min_value, max_value) = previous.bounds, covariate.bounds
    numbers = previous_min + values * (previous_max - previous_min)
    return np.clip((numbers - min_value) / (max_value - min_value), 0, 1)
