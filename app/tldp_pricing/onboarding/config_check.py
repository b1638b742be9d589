"""Loads a config's file sources as the service does, and analyses whether they are adequate for training."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, concatenate_observations, create_empty_observations
from tldp_pricing.config import Config, Covariate, FileSource, Market
from tldp_pricing.config.conversion import convert_inherited_covariates
from tldp_pricing.config.value_ranges import ValueRange
from tldp_pricing.datasets import FileCache, LoadedSource, load_market
from tldp_pricing.monitoring.sample_size import ASSUMED_HOLDOUT_FRACTION, estimate_sample_size
from tldp_pricing.onboarding.binning import AnalysisColumn, sample_analysis_rows
from tldp_pricing.onboarding.conversion_check import check_conversions
from tldp_pricing.onboarding.holdout_check import check_holdout_levels
from tldp_pricing.onboarding.leakage import find_leaking_columns
from tldp_pricing.onboarding.price_variation import PriceVariation, estimate_price_variation
from tldp_pricing.onboarding.source_summary import SourceSummary, summarize_source
from tldp_pricing.source_items import compute_typical_prices

REPORTED_LIFTS = (0.05, 0.1, 0.2)
MIN_SALES = 20
"""The number of sales needed to estimate the variance of profit."""
MIN_RESIDUAL_CV = 0.01
MIN_UNEXPLAINED_FRACTION = 0.02
PRECISE_MARGIN_OF_ERROR = 0.25
"""An elasticity with a smaller margin of error is informative even if its interval includes 0."""
MAX_UNPOOLED_MARGIN_OF_ERROR = 0.5
"""A market whose own history gives a larger margin of error is analysed together with its other sources."""
_POOLING_REJECTION_MARGINS = 2.0
"""The pooled elasticity is rejected if it is more than this many margins of error from the market's own."""
_DECODING_DECIMALS = 9

VariationVerdict = Literal["enough", "weak", "wrong way", "too little", "too few rows", "no history"]
"""The public values of `price_variation` in `tldp check --json`."""
_UNUSABLE_HISTORY_VERDICTS: tuple[VariationVerdict, ...] = ("wrong way", "too little", "too few rows")
_VERDICT_WARNINGS: dict[VariationVerdict, str] = {
    "weak": "prices varied, but there are too few rows to estimate their effect on sales; expect more exploration",
    "wrong way": "higher prices are associated with more sales, which suggests that prices were set using a variable "
    "that is not a covariate; add it as a covariate or, for a product or a date, as the source's item_id or timestamp",
    "too little": "customers with similar covariates were offered almost the same price, so the effect of price cannot "
    "be estimated from the history; the service will estimate it from live quotes",
    "too few rows": "the history has too few rows to estimate the effect of price; add rows or remove covariates",
}


@dataclass(frozen=True, kw_only=True)
class MarketCheck:
    """The result of checking one market.

    Attributes:
        is_pooled: True if `variation` is estimated from rows that include sources without `own = true`.
        holdout_fraction: The fraction that `sample_sizes` is computed for.
        is_holdout_assumed: True if the market has no holdout, and `ASSUMED_HOLDOUT_FRACTION` is used.
        sample_sizes: The result of `estimate_sample_size` for each of `REPORTED_LIFTS`; empty if the history has
            fewer than `MIN_SALES` sales or no positive mean profit.
    """

    name: str
    sources: list[SourceSummary]
    verdict: VariationVerdict
    variation: PriceVariation | None
    is_pooled: bool
    holdout_fraction: float
    is_holdout_assumed: bool
    sample_sizes: dict[float, int]
    warnings: list[str]

    @property
    def is_ready(self) -> bool:
        """False if the market has a history from which it would learn no price effect, or a wrong one."""
        return self.verdict not in _UNUSABLE_HISTORY_VERDICTS


def check_config(config: Config) -> list[MarketCheck]:
    """Return a result for each market of `config`, in config order. Raises TldpError on the first unusable source."""
    file_cache, checks = FileCache(), {}
    resolved_covariates: dict[str, dict[str, Covariate]] = {}
    market_columns = {
        column
        for market in config.markets.values()
        for source in _list_file_sources(market)
        for column, condition in source.where.items()
        if not isinstance(condition, ValueRange)
    }
    for name, market in config.get_markets_in_source_order().items():
        known_covariates: dict[str, Covariate] = {}
        for source_name in market.source_markets:
            inherited = resolved_covariates.get(source_name, {})
            known_covariates |= convert_inherited_covariates(
                inherited, market, source_name, config.markets[source_name]
            )
        resolved_market, sources = load_market(name, market, file_cache, known_covariates)
        resolved_covariates[name] = resolved_market.covariates
        strata = [
            _assign_strata(settings, source, file_cache, market_columns)
            for settings, source in zip(_list_file_sources(market), sources, strict=True)
        ]
        checks[name] = _check_market(name, resolved_market, sources, strata)
        checks[name].warnings.extend(check_conversions(market, config.markets, sources, file_cache))
    return [checks[name] for name in config.markets]


def _list_file_sources(market: Market) -> list[FileSource]:
    return [source for source in market.sources if isinstance(source, FileSource)]


def _assign_strata(
    settings: FileSource, source: LoadedSource, file_cache: FileCache, market_columns: Collection[str]
) -> IntArray:
    """Return an index for each observation of `source` that identifies the market in which it was recorded.

    That is its combination of values in the filter columns of `settings` that are among `market_columns`.
    """
    strata = np.zeros(len(source.observations), np.int64)
    table = file_cache.load_source_table(settings)
    for column, condition in {**settings.where, **settings.where_not}.items():
        if isinstance(condition, ValueRange):
            continue
        if column in market_columns and column not in (settings.price, settings.measure[1]):
            codes = table.parse_categories(column).codes[np.searchsorted(table.line_numbers, source.line_numbers)] + 1
            strata = np.unique(strata * (codes.max() + 1) + codes, return_inverse=True)[1]
    return strata


def _sample_history(
    market: Market, sources: Sequence[LoadedSource], strata: Sequence[IntArray]
) -> tuple[Observations, IntArray]:
    """Return a sample of the rows of `sources`, and a stratum index for each row that is unique across sources."""
    observations = concatenate_observations(
        [create_empty_observations(len(market.covariates)), *(source.observations for source in sources)]
    )
    unique_strata = [indices * len(strata) + source_index for source_index, indices in enumerate(strata)]
    sample_indices = sample_analysis_rows(observations)
    all_strata = np.concatenate([np.empty(0, np.int64), *unique_strata])
    return observations.select_rows(sample_indices), all_strata[sample_indices]


def _estimate_within_strata(market: Market, sample: Observations, strata: IntArray) -> PriceVariation | None:
    # The stratum is a control variable: a price difference between markets or items does not identify the price effect.
    if sample.item_key is not None:
        _, item_codes, row_counts = np.unique(sample.item_key, return_inverse=True, return_counts=True)
        # An intercept for an item with one row would discard the row, so such items share one.
        item_codes = np.where(row_counts[item_codes] > 1, item_codes + 1, 0)
        strata = np.unique(strata * (len(row_counts) + 1) + item_codes, return_inverse=True)[1]
        if sample.list_price is None and sample.price.min() > 0:
            sample = replace(sample, list_price=compute_typical_prices(sample.price, sample.item_key))
    if sample.list_price is not None:
        sample = replace(sample, price=sample.price / sample.list_price)
    controls = np.column_stack([strata, sample.covariates])
    level_counts = (int(strata.max()) + 1, *market.to_policy_config().level_counts)
    return estimate_price_variation(replace(sample, covariates=controls), level_counts)


def _estimate_market_variation(
    market: Market, sources: Sequence[LoadedSource], strata: Sequence[IntArray]
) -> tuple[PriceVariation | None, bool]:
    """Return the variation in the market's own history or, if that is imprecise, in all `sources`; and `is_pooled`."""
    own_indices = [index for index, source in enumerate(sources) if source.is_target_history]
    own_variation = None
    if own_indices:
        own_sources, own_strata = [sources[index] for index in own_indices], [strata[index] for index in own_indices]
        own_variation = _estimate_within_strata(market, *_sample_history(market, own_sources, own_strata))
    if len(own_indices) == len(sources):
        return own_variation, False
    own_elasticity, own_margin = 0.0, math.inf
    own_verdict = _classify_variation(market, own_variation)
    if own_variation and own_verdict != "too little":
        own_elasticity, own_margin = own_variation.elasticity or 0.0, own_variation.margin_of_error or math.inf
    if own_margin <= MAX_UNPOOLED_MARGIN_OF_ERROR and own_verdict != "weak":
        return own_variation, False
    pooled_variation = _estimate_within_strata(market, *_sample_history(market, sources, strata))
    pooled_elasticity = pooled_variation.elasticity if pooled_variation else None
    difference = math.inf if pooled_elasticity is None else abs(pooled_elasticity - own_elasticity)
    if difference > _POOLING_REJECTION_MARGINS * own_margin:
        return own_variation, False
    return pooled_variation, True


def _check_market(
    name: str, market: Market, sources: Sequence[LoadedSource], strata: Sequence[IntArray]
) -> MarketCheck:
    sample, _ = _sample_history(market, sources, strata)
    variation, is_pooled = _estimate_market_variation(market, sources, strata)
    verdict = _classify_variation(market, variation) if sources else "no history"
    warnings = [*_check_settings(market), *_check_sources(market, sources), *_check_leakage(market, sample)]
    if verdict in _VERDICT_WARNINGS:
        warnings.append(_VERDICT_WARNINGS[verdict])
    holdout_fraction = market.holdout or ASSUMED_HOLDOUT_FRACTION
    profits = _select_profit_history(sources, sample).compute_rewards(market.outcome)
    return MarketCheck(
        name=name,
        sources=[summarize_source(source) for source in sources],
        verdict=verdict,
        variation=variation,
        is_pooled=is_pooled,
        holdout_fraction=holdout_fraction,
        is_holdout_assumed=not market.holdout,
        sample_sizes=_estimate_sample_sizes(profits, holdout_fraction),
        warnings=warnings,
    )


def _select_profit_history(sources: Sequence[LoadedSource], pooled_sample: Observations) -> Observations:
    """Return the target market's own history if it has enough sales, and otherwise `pooled_sample`."""
    target_histories = [
        source.observations
        for source in sources
        if source.is_target_history and np.count_nonzero(source.observations.outcome) >= MIN_SALES
    ]
    return concatenate_observations(target_histories) if target_histories else pooled_sample


def _estimate_sample_sizes(profits: FloatArray, holdout_fraction: float) -> dict[float, int]:
    if np.count_nonzero(profits) < MIN_SALES or profits.mean() <= 0:
        return {}
    profit_cv, purchase_rate = float(profits.std() / profits.mean()), float(np.mean(profits != 0))
    return {lift: estimate_sample_size(lift, holdout_fraction, profit_cv, purchase_rate) for lift in REPORTED_LIFTS}


def _classify_variation(market: Market, variation: PriceVariation | None) -> VariationVerdict:
    if variation is None:
        return "too few rows"
    residual_cv, unexplained_fraction, elasticity, margin_of_error = variation
    if residual_cv < MIN_RESIDUAL_CV or unexplained_fraction < MIN_UNEXPLAINED_FRACTION:
        return "too little"
    if market.outcome == "revenue":  # Revenue is not monotonic in price, so a slope of either sign is valid.
        return "enough"
    if elasticity is None or margin_of_error is None:
        return "weak"
    if elasticity > margin_of_error:
        return "wrong way"
    return "enough" if margin_of_error < max(-elasticity, PRECISE_MARGIN_OF_ERROR) else "weak"


def _check_settings(market: Market) -> Iterator[str]:
    if not market.cost and market.outcome != "revenue":
        yield "cost is 0, so the service maximises revenue and may sell at a loss; set cost"
    if (
        market.baseline_price is None
        and not market.price.relative_to
        and (market.has_experiment or market.mode == "shadow")
    ):
        yield "a holdout, traffic_fraction or shadow mode needs a baseline_price, so every request must include one"
    yield from check_holdout_levels(market)


def _check_sources(market: Market, sources: Sequence[LoadedSource]) -> Iterator[str]:
    for source in sources:
        for skip in source.skips:
            yield f"source {source.name!r} skips rows: {skip}"
        for warning in source.warnings:
            yield f"source {source.name!r}: {warning}"
        if market.cost == "request" and not source.observations.cost.any():
            yield f"source {source.name!r} has no cost column, so its profits are computed with a cost of 0"
        if not source.observations.outcome.any():
            yield f"source {source.name!r} contains no sales"
        for name, values in zip(market.covariates, source.observations.covariates.T, strict=True):
            if np.isnan(values).all():
                yield f"source {source.name!r} has no usable value of {name!r}"


def _check_leakage(market: Market, observations: Observations) -> Iterator[str]:
    columns = []
    for (name, covariate), values in zip(market.covariates.items(), observations.covariates.T, strict=True):
        # A numeric covariate is encoded on [0, 1], and is compared with prices and outcomes in its original unit.
        min_value, max_value = covariate.bounds if covariate.kind == "number" else (0.0, 1.0)
        original_values = (min_value + values * (max_value - min_value)).round(_DECODING_DECIMALS)
        columns.append(AnalysisColumn(name, original_values, covariate.kind == "category"))
    for name, reason in find_leaking_columns(columns, observations).items():
        yield f"covariate {name!r} {reason}; remove it unless it is known at quote time"
