"""Validates the training frames, converts them to observations, and fits the estimator and the price support."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tldp_core.arrays import BoolArray, FloatArray
from tldp_core.blas import limit_blas_threads
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.training_data import DemandSpec, create_training_data
from tldp_core.observations import (
    Observations,
    OutcomeType,
    Source,
    concatenate_observations,
    create_empty_observations,
)
from tldp_core.offers import NO_KEY
from tldp_core.policies.reference import MAX_REFERENCE_ROWS
from tldp_core.pricing.price_support import estimate_price_support
from tldp_core.pricing.sale_value import fit_sale_value
from tldp_core.random import sample_row_indices
from tldp_pricing.config import Prices
from tldp_pricing.config.market import MAX_SOURCES
from tldp_pricing.config.prices import DEFAULT_STEP
from tldp_pricing.datasets import ColumnRoles, encode_covariates, read_observations
from tldp_pricing.datasets.offer_columns import skip_invalid_sets
from tldp_pricing.demand_model.covariates import pool_columns, select_covariates
from tldp_pricing.demand_model.errors import DataWarning, InvalidInputError, convert_errors
from tldp_pricing.demand_model.fitted_state import FitMetadata, FittedState
from tldp_pricing.demand_model.frame_conversion import Frame
from tldp_pricing.demand_model.input_rows import InputRows
from tldp_pricing.demand_model.items import build_item_catalog
from tldp_pricing.demand_model.parameters import ColumnParameters
from tldp_pricing.demand_model.roles import infer_date_order, resolve_roles
from tldp_pricing.onboarding.config_draft import infer_outcome_type
from tldp_pricing.onboarding.price_inference import infer_price_range, infer_relative_range

_RANGE_TOLERANCE = 1e-6
"""The relative rounding error of an inferred price range."""
_CALLER_STACK_LEVEL = 4
"""Attributes a warning from a function that `fit_frames` calls to the caller of `DemandModel.fit`."""


def fit_frames(
    parameters: ColumnParameters, frame: Frame, sources: Sequence[Frame], sample_weight: ArrayLike | None
) -> FittedState:
    """Return the model of `frame`, with transfer from `sources`. Raises InvalidInputError if the data is invalid."""
    target, source_inputs = _read_frames(parameters, frame, sources)
    inputs = [rows for rows in (target, *source_inputs) if rows.row_count]
    roles = resolve_roles(parameters, inputs)
    outcome_type = infer_outcome_type(pool_columns(inputs, [roles.price, roles.outcome]), roles)
    _validate_outcome_type(roles, outcome_type)
    parts = [_read_offers(roles, rows, outcome_type) for rows in inputs]
    if sample_weight is not None and len(weights := _read_weights(target, sample_weight)):
        parts[0] = replace(parts[0], weight=weights)
    items, offers = build_item_catalog(parts), concatenate_observations(parts)
    covariates, exclusions = select_covariates(replace(parameters, roles=roles), target, inputs, offers)
    prices = _infer_prices(roles, offers if offers.weight is None else offers.select_rows(offers.weight > 0))
    metadata = FitMetadata(
        roles=replace(roles, date_order=infer_date_order(roles, inputs)),
        outcome_type=outcome_type,
        covariates=covariates,
        price_range=prices.relative_bounds or prices.bounds,
        price_origin=(prices.ending or 0.0) if roles.is_relative else prices.bounds[0],
        price_step=prices.step or DEFAULT_STEP,
        has_integer_outcomes=bool(np.allclose(offers.outcome, offers.outcome.round(), rtol=0, atol=_RANGE_TOLERANCE)),
        excluded_columns=exclusions,
        source_trust=[],
        decimal_marks={},
    )
    spec = metadata.spec
    for index, rows in enumerate(inputs):
        with convert_errors(rows.name):
            part = replace(parts[index], covariates=encode_covariates(rows, covariates))
        is_used = ~_find_price_outliers(roles, rows, part, spec) & (part.weight is None or part.weight > 0)
        parts[index] = part if is_used.all() else part.select_rows(is_used)

    observations = parts[0] if target.row_count else create_empty_observations(len(covariates))
    source_parts = parts[len(parts) - len(source_inputs) :]
    named_sources = [Source(rows.name, part) for rows, part in zip(source_inputs, source_parts, strict=True)]
    estimator, history = DemandEstimator.fit(spec, observations, named_sources), concatenate_observations(parts)
    with limit_blas_threads():
        sale_value = fit_sale_value(observations, named_sources, spec.level_counts, is_relative=spec.is_relative)
    metadata = replace(
        metadata,
        source_trust=[estimator.compute_source_trust(index) for index in range(len(named_sources))],
        decimal_marks={name: mark for rows in reversed(inputs) for name, mark in rows.table.decimal_marks.items()},
    )
    support = estimate_price_support(create_training_data(spec, history))
    reference_rows = _sample_reference_rows(observations if len(observations) else history)
    return FittedState(metadata, estimator, support, items, reference_rows, sale_value)


def _read_frames(
    parameters: ColumnParameters, frame: Frame, sources: Sequence[Frame]
) -> tuple[InputRows, list[InputRows]]:
    if not isinstance(sources, list | tuple):
        raise InvalidInputError(f"sources must be a list of frames, got {type(sources).__name__}")
    if len(sources) > MAX_SOURCES:
        raise InvalidInputError(f"sources has {len(sources):,} frames; the limit is {MAX_SOURCES}")
    target = InputRows(frame)
    source_inputs = [InputRows(source, f"sources[{index}]") for index, source in enumerate(sources)]
    if not target.row_count and not source_inputs:
        raise InvalidInputError("frame has no rows; pass a frame with rows, or pass sources")
    for rows in source_inputs:
        if not rows.row_count:
            raise InvalidInputError(f"{rows.name} has no rows; remove it from sources")
    if target.row_count:
        target.require_columns(parameters.covariates or ())
    return target, source_inputs


def _validate_outcome_type(roles: ColumnRoles, outcome_type: OutcomeType) -> None:
    if roles.set_id and outcome_type != "purchase":
        raise InvalidInputError(f"set_id needs the outcome type 'purchase', got {outcome_type!r}; pass sold='COL'")
    if roles.profit and outcome_type == "revenue":
        raise InvalidInputError(
            f"profit does not apply to the outcome type 'revenue'; pass revenue={roles.profit!r} to maximise it"
        )


def _read_weights(target: InputRows, sample_weight: ArrayLike) -> FloatArray:
    if isinstance(sample_weight, str):
        raise InvalidInputError(f"sample_weight must be an array, got the string {sample_weight!r}")
    weights = target.read_argument("sample_weight", sample_weight, allows_negative=False)
    if len(weights) and not weights.any():
        raise InvalidInputError("sample_weight is 0 in every row; at least one weight must be above 0")
    return weights


def _read_offers(roles: ColumnRoles, rows: InputRows, outcome_type: OutcomeType) -> Observations:
    with convert_errors(rows.name):
        offers = read_observations(rows, replace(roles, set_namespace=rows.name), outcome_type)
    if roles.is_relative:
        rows.skip_rows(offers.price <= 0, f"{roles.price} is not above 0", "a catalogue requires positive prices")
    if roles.set_id:
        skip_invalid_sets(rows, offers, roles.set_id)
    if outcome_type == "purchase" and offers.outcome.all():
        raise InvalidInputError(
            f"{rows.name}: every row of {roles.outcome!r} is a sale. The purchase probability cannot be estimated from "
            "sales alone: add the declined offers, or count sales per period and pass that column as units"
        )
    return offers


def _compute_multiples(offers: Observations) -> FloatArray:
    """Return the prices in the unit of the price range: as multiples of the list price, if there is one."""
    return offers.price if offers.list_price is None else offers.price / offers.list_price


def _infer_prices(roles: ColumnRoles, offers: Observations) -> Prices:
    if not np.ptp(_compute_multiples(offers)):
        message = f"{roles.price} does not vary, so elasticities and optimal prices reflect only the prior"
        warnings.warn(message, DataWarning, stacklevel=_CALLER_STACK_LEVEL)
    if offers.list_price is None:
        return infer_price_range(offers.price)
    return infer_relative_range(offers.price, offers.list_price)


def _sample_reference_rows(offers: Observations) -> Observations:
    sample = offers.select_rows(sample_row_indices(len(offers), MAX_REFERENCE_ROWS))
    zeros = np.zeros(len(sample))
    return replace(sample, price=zeros, outcome=zeros, profit=None, set_key=None)


def _find_price_outliers(roles: ColumnRoles, rows: InputRows, offers: Observations, spec: DemandSpec) -> BoolArray:
    """Return a mask of the rows outside the price range, which the service also excludes, and warn about them."""
    prices, tolerance = _compute_multiples(offers), _RANGE_TOLERANCE * spec.reference_price
    is_outlier = (prices < spec.min_price - tolerance) | (prices > spec.max_price + tolerance)
    if is_outlier.any():
        message = (
            f"{rows.format_row(int(is_outlier.argmax()))}: {roles.price} is far outside the range of other prices; "
            f"{is_outlier.sum():,} of {rows.row_count:,} rows are excluded from the fit for this reason"
        )
        warnings.warn(message, DataWarning, stacklevel=_CALLER_STACK_LEVEL)
    if offers.set_key is None:
        return is_outlier
    # Without its chosen row, a set would look like a customer who bought nothing.
    return is_outlier | np.isin(offers.set_key, offers.set_key[is_outlier & (offers.set_key != NO_KEY)])
