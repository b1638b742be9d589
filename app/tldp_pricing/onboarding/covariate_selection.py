"""Selects the columns of a table that are usable as covariates. It needs neither a file nor a config."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_core.random import sample_row_indices
from tldp_pricing.config import Covariate
from tldp_pricing.config.fields import is_valid_name
from tldp_pricing.datasets import ColumnSample, ParsedTable, parse_numbers, resolve_covariate
from tldp_pricing.datasets.frames import find_matching_columns
from tldp_pricing.datasets.inference import MIN_NUMERIC_FRACTION, infer_kind
from tldp_pricing.datasets.parsers import find_missing
from tldp_pricing.onboarding import name_rules
from tldp_pricing.onboarding.binning import (
    MAX_ANALYSIS_ROWS,
    MIN_ANALYSIS_ROWS,
    AnalysisColumn,
    assign_bins,
    compute_explained_variance,
)
from tldp_pricing.onboarding.leakage import find_leaking_columns
from tldp_pricing.onboarding.protected_traits import find_derived_traits

MAX_SELECTED_COVARIATES = 50
MAX_SELECTED_LEVELS = 1_000
_MAX_ROWS_PER_IDENTIFIER = 3
"""A text column whose values occur less often than this, on average, is an identifier or free text."""
_MIN_SERIAL_NUMBER = 1e6
_MIN_GROUP_COUNT = 100
_MIN_COUNTER_DENSITY = 0.9
"""The fraction of the integers in its range that a counter contains."""
_MAX_COUNTER_DISPERSION = 0.5
"""The limit on the variance-to-mean ratio of a counter's rows per value. Independent draws have at least 1."""
_DATE_PATTERN = (
    r"^\d{1,4}[-/. ](?:\d{1,2}|\p{L}{3,9})[-/. ]\d{2,4}\b|^\p{L}{3,9} \d{1,2},? \d{4}\b|^\d{4}-\d\d$|^\d\d?:\d\d"
)
_IDENTIFIER_REASON = "an identifier or free text: its values do not generalise to new customers"
_TIME_INDEX_REASON = "a date or a time index: every future value would be outside the observed range"


@dataclass(frozen=True)
class ColumnAssessment:
    """Whether one column is selected as a covariate.

    Attributes:
        name: The column name, with normalized whitespace.
        covariate: The resolved declaration; None if the column cannot be a covariate.
        exclusion_reason: None if the column is selected.
        protected_trait: The legally protected trait that the column appears to contain.
        explained_variance: The leave-one-out R² of predicting the outcome from this column alone.
        example_value: The median value, for an example request.
    """

    name: str
    covariate: Covariate | None = None
    exclusion_reason: str | None = None
    protected_trait: str | None = None
    explained_variance: float = 0.0
    example_value: object = None


def assess_columns(
    table: ParsedTable, excluded_columns: Collection[str], row_indices: IntArray, observations: Observations
) -> list[ColumnAssessment]:
    """Return an assessment of each column of `table` whose exact name is not in `excluded_columns`.

    `observations` has the price, cost and outcome of the table's rows at `row_indices`. Identifiers, dates,
    constants, protected traits and leaking columns are excluded. Of the others, the `MAX_SELECTED_COVARIATES` with the
    highest `explained_variance` are selected.
    """
    assessor = _ColumnAssessor(table, row_indices, observations)
    assessments = [assessor.assess_column(name) for name in table.column_names if name not in excluded_columns]
    assessments = assessor.exclude_derived_columns(assessments)
    candidates = [assessment for assessment in assessments if not assessment.exclusion_reason]
    candidates.sort(key=lambda assessment: -assessment.explained_variance)
    surplus_names = {assessment.name for assessment in candidates[MAX_SELECTED_COVARIATES:]}
    reason = f"not among the {MAX_SELECTED_COVARIATES} columns that best predict the outcome"
    return [
        replace(assessment, exclusion_reason=reason) if assessment.name in surplus_names else assessment
        for assessment in assessments
    ]


def get_selected_covariates(assessments: Iterable[ColumnAssessment]) -> dict[str, Covariate]:
    """Return the resolved declarations of the selected columns in `assessments`, by name."""
    return {
        assessment.name: assessment.covariate
        for assessment in assessments
        if assessment.covariate and not assessment.exclusion_reason
    }


class _ColumnAssessor:
    """Infers declarations from all rows at `row_indices`, and computes statistics on one shared sample of them."""

    def __init__(self, table: ParsedTable, row_indices: IntArray, observations: Observations) -> None:
        sample_indices = sample_row_indices(len(row_indices), MAX_ANALYSIS_ROWS)
        self._table, self._row_indices = table, row_indices
        self._sampled_row_indices = row_indices[sample_indices]
        self._sampled_observations = observations.select_rows(sample_indices)
        self._columns: list[AnalysisColumn] = []

    def exclude_derived_columns(self, assessments: list[ColumnAssessment]) -> list[ColumnAssessment]:
        """Exclude the results of `assess_column` that derive from the price, the outcome or a protected trait."""
        traits = {each.name: each.protected_trait for each in assessments if each.protected_trait}
        derived_traits = find_derived_traits(self._columns, traits)
        leakage_reasons = find_leaking_columns(self._columns, self._sampled_observations)
        results = []
        for assessment in assessments:
            if assessment.exclusion_reason:
                results.append(assessment)
            elif origin := derived_traits.get(assessment.name):
                reason = f"is derived from {origin!r}, which looks like a protected trait ({traits[origin]})"
                results.append(replace(assessment, exclusion_reason=reason, protected_trait=traits[origin]))
            else:
                results.append(replace(assessment, exclusion_reason=leakage_reasons.get(assessment.name)))
        return results

    def assess_column(self, column_name: str) -> ColumnAssessment:
        table, name = self._table, " ".join(column_name.split())
        if not is_valid_name(name) or find_matching_columns(table.frame, name) != [column_name]:
            return ColumnAssessment(name, exclusion_reason="its name is duplicated, too long or unprintable; rename it")
        strings = table.get_column(column_name).gather(self._sampled_row_indices).drop_nulls().cast(pl.String)
        if 2 * strings.str.contains(_DATE_PATTERN).sum() > len(strings):
            return _exclude_column(name, _TIME_INDEX_REASON)
        strings = strings.filter(~find_missing(strings))
        if self._is_item_alias(column_name):
            return _exclude_column(name, "has a different value for each item, so it adds nothing to the item id")
        if name_rules.is_identifier(name) or _has_identifier_values(strings):
            return _exclude_column(name, _IDENTIFIER_REASON)
        samples = [ColumnSample(table, column_name, self._row_indices)]
        kind = infer_kind(samples)
        if kind is None:
            return ColumnAssessment(name, exclusion_reason="empty")
        if kind == "number" and _has_category_codes(name, strings):
            kind = "category"
        covariate = resolve_covariate(Covariate(type=kind), samples)
        if kind == "number":
            column_values = table.parse_numbers(column_name)
        else:
            column_values = table.parse_categories(column_name).map_levels(covariate.get_level_codes())
        return self._assess_covariate(name, covariate, column_values)

    def _is_item_alias(self, column_name: str) -> bool:
        if (item_keys := self._sampled_observations.item_key) is None:
            return False
        column = self._table.get_column(column_name).gather(self._sampled_row_indices)
        pairs = pl.DataFrame({"item": item_keys, "value": column})
        is_one_to_one = 1 < pairs.n_unique() == pairs["item"].n_unique() == column.n_unique()
        # A numeric attribute, such as a weight, generalises to new items even if its values are distinct.
        return is_one_to_one and (name_rules.is_item(column_name) or not np.isfinite(parse_numbers(column)).any())

    def _assess_covariate(self, name: str, covariate: Covariate, column_values: FloatArray) -> ColumnAssessment:
        values, sampled_values = column_values[self._row_indices], column_values[self._sampled_row_indices]
        covariate = covariate.model_copy(update={"optional": bool(np.isnan(values).any())})
        if reason := _find_unusable_reason(name, covariate, values):
            return _exclude_column(name, reason)
        is_category = covariate.kind == "category"
        trait = name_rules.find_protected_trait(name, covariate.levels or ())
        self._columns.append(AnalysisColumn(name, sampled_values, is_category))
        bin_indices = assign_bins(sampled_values, is_category=is_category)
        return ColumnAssessment(
            name,
            covariate,
            exclusion_reason=f"looks like a protected trait ({trait})" if trait else None,
            protected_trait=trait,
            explained_variance=compute_explained_variance(bin_indices, self._sampled_observations.outcome),
            example_value=_compute_median_value(covariate, values),
        )


def _exclude_column(name: str, reason: str) -> ColumnAssessment:
    return ColumnAssessment(name, exclusion_reason=reason, protected_trait=name_rules.find_protected_trait(name))


def _compute_median_value(covariate: Covariate, values: FloatArray) -> object:
    median = float(np.nanquantile(values, 0.5, method="lower"))
    if covariate.levels:
        return covariate.levels[int(median)]
    return bool(median) if covariate.kind == "boolean" else median


def _has_category_codes(name: str, strings: pl.Series) -> bool:
    """Return True for integers that are nominal codes, according to `name` or to a leading zero."""
    are_integers = strings.str.contains(r"^\d+(\.0+)?$").all()
    return are_integers and (name_rules.is_category_code(name) or strings.str.contains(r"^0\d\d").any())


def _has_identifier_values(strings: pl.Series) -> bool:
    """Return True for text that rarely repeats, or unique integers that resemble a counter or a serial number."""
    distinct_count, numbers = strings.n_unique(), parse_numbers(strings)
    if distinct_count < MIN_ANALYSIS_ROWS:
        return False
    if np.isfinite(numbers).mean() < MIN_NUMERIC_FRACTION:
        return _MAX_ROWS_PER_IDENTIFIER * distinct_count > len(strings)
    if distinct_count < len(strings) or not (numbers == np.floor(numbers)).all():
        return False
    is_serial_number = numbers.min() >= _MIN_SERIAL_NUMBER and numbers.max() / 10 < numbers.min()
    is_dense = numbers.max() - 2 * distinct_count < numbers.min()
    return bool(is_serial_number or is_dense or (numbers[1:] > numbers[:-1]).all())


def _is_group_counter(values: FloatArray) -> bool:
    """Return True for consecutive integers that number small groups of rows, such as the visits of one customer.

    Unlike a measurement, such a column is in file order, or has almost the same number of rows for every value.
    """
    if not _MIN_GROUP_COUNT <= np.ptp(values) + 1 <= 2 * len(values) or not (values == np.floor(values)).all():
        return False
    row_counts = np.bincount((values - values.min()).astype(np.int64))
    group_sizes = row_counts[row_counts > 0]
    if len(group_sizes) < _MIN_COUNTER_DENSITY * len(row_counts):
        return False
    is_in_file_order = np.count_nonzero(values[1:] != values[:-1]) < len(group_sizes)
    return bool(is_in_file_order or row_counts.var() < _MAX_COUNTER_DISPERSION * row_counts.mean())


def _find_unusable_reason(name: str, covariate: Covariate, values: FloatArray) -> str | None:
    present_values = values[~np.isnan(values)]
    if not len(present_values) or present_values.min() == present_values.max():
        return "constant: it has only one value"
    if covariate.kind == "number" and name_rules.is_time_index(name, float(present_values.max())):
        return _TIME_INDEX_REASON
    if covariate.kind == "number" and not name_rules.is_measurement(name) and _is_group_counter(present_values):
        return _IDENTIFIER_REASON
    if len(covariate.levels or ()) > MAX_SELECTED_LEVELS:
        return f"has more than {MAX_SELECTED_LEVELS:,} distinct values; group them to use it"
    return None
