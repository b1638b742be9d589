"""Selects and resolves the covariates from the pooled rows of the target frame and its sources."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations
from tldp_pricing.config import Covariate
from tldp_pricing.datasets import ColumnSample, ParsedTable, find_column, resolve_covariate
from tldp_pricing.datasets.frames import convert_typed_frame, find_matching_columns
from tldp_pricing.datasets.inference import infer_kind
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.input_rows import InputRows
from tldp_pricing.demand_model.parameters import ColumnParameters
from tldp_pricing.onboarding.covariate_selection import assess_columns, get_selected_covariates


def pool_columns(inputs: Sequence[InputRows], column_names: Sequence[str]) -> ParsedTable:
    """Return `column_names` for the rows of all `inputs`, with nulls where an input lacks a column."""
    columns = {}
    for name in column_names:
        parts = []
        for rows in inputs:
            if rows.table.has_column(name):
                rows.require_columns([name])
                parts.append(rows.table.get_column(name))
            else:
                parts.append(pl.repeat(None, rows.row_count, eager=True))
        dtypes = {part.dtype for part in parts if part.dtype != pl.Null}
        dtype = next(iter(dtypes)) if len(dtypes) == 1 else pl.String()
        if len(dtypes) > 1 and all(each.is_numeric() or each == pl.Boolean for each in dtypes):
            dtype = pl.Float64()
        columns[name] = pl.concat([part.cast(dtype) for part in parts])
    table = ParsedTable(convert_typed_frame(pl.DataFrame(columns)))
    # Each frame has its own decimal marks, so its numbers are parsed before they are pooled.
    table.parse_numbers = cache(lambda name: np.concatenate([_parse_optional_numbers(rows, name) for rows in inputs]))
    if len(inputs) == 1:
        table.parse_categories = inputs[0].table.parse_categories  # Encoding then reuses the cached result.
    return table


def _parse_optional_numbers(rows: InputRows, column_name: str) -> FloatArray:
    return rows.parse_numbers(column_name) if rows.table.has_column(column_name) else np.full(rows.row_count, np.nan)


def select_covariates(
    parameters: ColumnParameters, target: InputRows, inputs: Sequence[InputRows], observations: Observations
) -> tuple[dict[str, Covariate], dict[str, str]]:
    """Return the resolved covariates, all optional, and the reason for each column that was excluded automatically.

    `inputs` are the frames that have rows, and `observations` has their prices and outcomes.
    """
    if parameters.covariates is None:
        covariates, exclusions = _select_default_covariates(parameters, target, inputs, observations)
    else:
        covariates, exclusions = _resolve_named_covariates(parameters.covariates, inputs, observations), {}
    return {name: each.model_copy(update={"optional": True}) for name, each in covariates.items()}, exclusions


def _list_candidate_columns(parameters: ColumnParameters, rows: InputRows) -> list[str]:
    role_columns = {
        name for role in parameters.roles.column_names for name in find_matching_columns(rows.table.frame, role)
    }
    return [name for name in rows.table.column_names if name not in role_columns]


def _select_default_covariates(
    parameters: ColumnParameters, target: InputRows, inputs: Sequence[InputRows], observations: Observations
) -> tuple[dict[str, Covariate], dict[str, str]]:
    names = _list_candidate_columns(parameters, target)
    all_names = list(dict.fromkeys(name for rows in inputs for name in _list_candidate_columns(parameters, rows)))
    exclusions = {name: "its type is not a number or a string" for rows in inputs for name in rows.non_scalar_names}
    if names or target.row_count:
        exclusions |= {name: "only a source has it" for name in all_names if not target.table.has_column(name)}
    else:
        names = all_names
    names = [name for name in names if name not in exclusions]
    if not names:
        return {}, exclusions
    assessments = assess_columns(pool_columns(inputs, names), (), np.arange(len(observations)), observations)
    exclusions |= {each.name: each.exclusion_reason for each in assessments if each.exclusion_reason}
    return get_selected_covariates(assessments), exclusions


def _resolve_named_covariates(
    names: list[str], inputs: Sequence[InputRows], observations: Observations
) -> dict[str, Covariate]:
    if not names:
        return {}
    for name in names:
        if not any(rows.table.has_column(name) for rows in inputs):
            inputs[0].require_columns([name])
    table, row_indices = pool_columns(inputs, names), np.arange(len(observations))
    # An assessment recognises numeric codes, such as store numbers, as categories. Its exclusions do not apply.
    assessed = {each.name: each.covariate for each in assess_columns(table, (), row_indices, observations)}
    covariates = {}
    for name in names:
        samples = [ColumnSample(table, find_column(table.frame, name), row_indices)]
        if table.get_column(name).dtype.is_temporal():
            raise InvalidInputError(f"covariates: column {name!r} contains dates or times; pass it as timestamp")
        if infer_kind(samples) is None:
            raise InvalidInputError(f"covariates: column {name!r} is blank in every row; remove it from covariates")
        covariates[name] = assessed.get(name) or resolve_covariate(Covariate(), samples)
    return covariates
