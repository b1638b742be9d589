"""The alarms that are raised from a sample of new quotes: `input_drift` for a covariate, and `price_at_bound`.

They do not wait for outcomes, because a covariate in a new unit makes prices wrong at once.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic_core import from_json

from tldp_pricing.config import Covariate, Market, Prices
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring import price_bound
from tldp_pricing.monitoring.covariate_drift import CovariateScale
from tldp_pricing.quotes.excluded_ranges import close_range, open_range
from tldp_pricing.quotes.guardrails.alarm_log import clear_alarm, raise_alarm
from tldp_pricing.quotes.guardrails.item_references import estimate_scale_change
from tldp_pricing.store import quote_samples
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy

COVARIATE_SUBJECT_PREFIX = "covariates."
_SAMPLE_SIZE = 50
_MAX_BLOCK_QUOTES = 500
_BLOCK_GROWTH_FRACTION = 0.01
"""A block has this fraction of the market's quotes, within the two sizes above, which bounds the cost per quote."""
_MAX_BLOCK_SECONDS = 600
"""After this time, `_SAMPLE_SIZE` new quotes are a block in any market."""
_MIN_BLOCK_SECONDS = 0.1
"""A block that fills sooner than this grows to the maximum size, because sampling would limit the throughput."""
_MIN_BOUND_SALES, _MIN_BOUND_OBSERVATIONS = 30, 2_000
"""A market without sources needs either count before its prices are tested against the bounds."""


def review_recent_quotes(market: LockedMarket, model: LoadedPolicy) -> None:
    """If a block of quotes has been stored since the last call, update the detectors with a sample of it."""
    state, detectors = market.state, market.state.detectors
    quote_count = min(state.quote_count - detectors.sampled_ordinal, 2 * _MAX_BLOCK_QUOTES)
    block_size = min(max(_BLOCK_GROWTH_FRACTION * state.quote_count, _SAMPLE_SIZE), _MAX_BLOCK_QUOTES)
    if 0 < market.now - detectors.sampled_at < _MIN_BLOCK_SECONDS:
        block_size = _MAX_BLOCK_QUOTES
    if quote_count < (block_size if abs(market.now - detectors.sampled_at) < _MAX_BLOCK_SECONDS else _SAMPLE_SIZE):
        return
    start = state.quote_count - quote_count
    ordinals = [start + index * quote_count // _SAMPLE_SIZE for index in range(_SAMPLE_SIZE)]
    sample = quote_samples.read_quotes_at(market.connection, market.id, ordinals)
    rows = list({row.customer_id or row.ordinal: row for row in sample}.values())
    detectors.sampled_ordinal, detectors.sampled_at = state.quote_count, market.now
    documents = [model.encoder.resolve_aliases(from_json(row.covariates)) for row in rows if row.covariates]
    # A unit that changed in the second half of the previous block did not move that block's median.
    _detect_covariate_drift(market, model.market, rows, documents, max(start - int(block_size) // 2, 0))
    _detect_price_at_bound(market, model.market, rows, quote_count)


def mask_drifted_covariates(
    state: MarketState, definition: Market, values: Mapping[str, Any], encoded: list[float]
) -> list[str]:
    """Set to NaN each entry of `encoded` whose value in `values` is on a changed scale, and return the warnings."""
    warnings = []
    for name, scale in state.detectors.covariate_scales.items():
        if scale.drift_factor is None or name not in definition.covariates:
            continue
        if (value := _to_number(values.get(name))) is not None and not scale.has_earlier_scale(value):
            encoded[list(definition.covariates).index(name)] = math.nan
            warnings.append(
                f"covariates.{name}: values are about {scale.drift_factor:.3g} times their earlier scale, "
                f"so {value:g} is treated as missing; check its unit"
            )
    return warnings


def _to_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _get_declared_max(covariate: Covariate) -> float | None:
    """Return the upper bound of a covariate whose scale is monitored. A signed one passes through every magnitude."""
    return covariate.bounds[1] if covariate.kind == "number" and covariate.bounds[0] >= 0 else None


def _detect_covariate_drift(
    market: LockedMarket,
    definition: Market,
    rows: list[QuoteRow],
    documents: list[Mapping[str, Any]],
    onset_ordinal: int,
) -> None:
    scales, monitor = market.state.detectors.covariate_scales, market.state.feedback_monitor
    bounds = {name: bound for name, each in definition.covariates.items() if (bound := _get_declared_max(each))}
    has_items = any(row.item_id for row in rows)
    for name in [*bounds, *(scales.keys() - bounds.keys())]:
        # A new declared range is the operator's statement that the scale has changed.
        if name not in bounds:
            del scales[name]
        elif name not in scales or scales[name].declared_max != bounds[name]:
            scales[name] = CovariateScale(bounds[name])
        factor = None
        if scale := scales.get(name):
            numbers = (_to_number(document.get(name)) for document in documents)
            estimate_item_factor = (
                partial(estimate_scale_change, market, rows, name, onset_ordinal) if has_items else None
            )
            scale.add_block([number for number in numbers if number is not None], estimate_item_factor)
            factor = scale.drift_factor
        subject = COVARIATE_SUBJECT_PREFIX + name
        excluded_range = monitor.find_open_range("input_drift", subject)
        if factor is None and excluded_range:
            close_range(market, excluded_range, market.state.quote_count)
            clear_alarm(market, "input_drift", subject)
        elif factor is not None and not excluded_range:
            open_range(market, onset_ordinal, "input_drift", subject=subject)
            detail = (
                f"The covariate {name} is about {factor:.3g} times its earlier scale. It is treated as missing, "
                "and the affected quotes are excluded from training and from the lift."
            )
            raise_alarm(market, "input_drift", detail, {"field": subject, "factor": factor}, subject)


def _list_multiples(prices: Prices, rows: list[QuoteRow], bounds: tuple[float, float]) -> list[float]:
    """Return the prices of `rows` on a scale where each item's lowest and highest grid price are `bounds`."""
    multiples = []
    for row in rows:
        min_index, max_index = prices.find_item_range(row.list_price)
        if row.list_price and max_index - min_index + 1 >= price_bound.MIN_GRID_SIZE:
            lowest, highest = prices.get_price(min_index), prices.get_price(max_index)
            multiples.append(bounds[0] + (bounds[1] - bounds[0]) * (row.price - lowest) / (highest - lowest))
    return multiples


def _detect_price_at_bound(market: LockedMarket, definition: Market, rows: list[QuoteRow], quote_count: int) -> None:
    monitor, totals, grid = market.state.detectors.price_bound, market.state.training_totals, definition.price.grid
    has_data = (
        definition.sources or totals.sale_count >= _MIN_BOUND_SALES or totals.quote_count >= _MIN_BOUND_OBSERVATIONS
    )
    bounds = definition.price.relative_bounds or (grid.min_price, grid.max_price)
    if has_data and grid.size >= price_bound.MIN_GRID_SIZE:
        rows = [row for row in rows if row.reason == "policy" and row.min_allowed_price != row.max_allowed_price]
        is_relative = definition.price.relative_to
        prices = _list_multiples(definition.price, rows, bounds) if is_relative else [row.price for row in rows]
        monitor.add_block(prices, bounds, quote_count)
    if not monitor.is_active or grid.size < price_bound.MIN_GRID_SIZE:
        clear_alarm(market, "price_at_bound")
        return
    side = "minimum" if monitor.bound < bounds[1] else "maximum"
    bound_text = f"{monitor.bound:g}" + " times the list price" * bool(definition.price.relative_to)
    detail = f"{monitor.fraction:.0%} of the policy's recent prices are at the market's {side}, {bound_text}."
    raise_alarm(market, "price_at_bound", detail, {"bound": side, "price": monitor.bound, "fraction": monitor.fraction})
