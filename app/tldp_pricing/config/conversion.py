"""The factors that convert a source's amounts to a market's currency and tax rate."""

from collections.abc import Mapping

from tldp_pricing.config.covariates import Covariate
from tldp_pricing.config.market import Market
from tldp_pricing.config.sources import FileSource, MarketSource


def compute_price_factor(market: Market, source: FileSource | MarketSource, origin: Market | None = None) -> float:
    """Return the factor for the prices, revenues and money covariates of `source`, all of which include tax.

    `origin` is the market that a `MarketSource` names. A source without a tax rate has that of `market`.
    """
    source_tax_rate = source.tax_rate if isinstance(source, FileSource) else (origin or market).tax_rate
    if source_tax_rate is None:
        return source.price_scale
    return source.price_scale * ((1 + market.tax_rate) / (1 + source_tax_rate))


def scale_money_range(covariate: Covariate, factor: float) -> Covariate:
    """Return the resolved numeric `covariate` as a money covariate whose range is multiplied by `factor`."""
    min_value, max_value = covariate.bounds
    return covariate.model_copy(update={"type": "money", "min": min_value * factor, "max": max_value * factor})


def convert_inherited_covariates(
    covariates: Mapping[str, Covariate], market: Market, origin_name: str, origin: Market
) -> dict[str, Covariate]:
    """Return the resolved `covariates` of the source market `origin`, with money ranges converted for `market`."""
    source = next(each for each in market.sources if isinstance(each, MarketSource) and each.market == origin_name)
    converted = dict(covariates)
    for name in covariates.keys() & market.covariates.keys():
        inherited, declared_type = covariates[name], market.covariates[name].type
        if inherited.kind == "number" and (declared_type or inherited.type) == "money":
            converted[name] = scale_money_range(inherited, compute_price_factor(market, source, origin))
        elif inherited.is_money:
            converted[name] = inherited.model_copy(update={"type": None})
    return converted


def remove_outdated_ranges(
    covariates: Mapping[str, Covariate], previous: Market, market: Market
) -> dict[str, Covariate]:
    """Return the `covariates` that were resolved for `previous`, without the money ranges that `market` invalidates."""
    previous_factors = {source.name: compute_price_factor(previous, source) for source in previous.sources}
    has_changed_factor = any(
        previous_factors[source.name] != compute_price_factor(market, source)
        for source in market.sources
        if source.name in previous_factors
    )
    return {
        name: covariate
        for name, covariate in covariates.items()
        if not (covariate.is_money and has_changed_factor)
        and (name not in market.covariates or covariate.is_money == market.covariates[name].is_money)
    }
