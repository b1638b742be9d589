"""Detects columns that are components of the outcome, such as the units sold of each size."""

from collections.abc import Sequence

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations
from tldp_core.random import sample_row_indices
from tldp_pricing.onboarding.binning import MIN_ANALYSIS_ROWS, AnalysisColumn, compute_unit_ranks

_MAX_IDENTITY_ROWS = 1_000
_MAX_IDENTITY_COLUMNS = 100
_MIN_ROWS_PER_COLUMN = 4
_TRIMMING_ITERATIONS = 4
_INLIER_QUANTILE = 0.9
"""An identity must hold in this fraction of the rows, which allows for entry errors and clamped values."""
_IDENTITY_TOLERANCE = 0.005
"""The largest residual of an identity, as a fraction of the interquartile range of its total."""
_MIN_CONTRIBUTION = 1e-6
"""A term of an identity whose standard deviation is a smaller fraction of that range is rounding error."""
_MAX_UNEXPLAINED_ZERO_FRACTION = 0.02
_NEAR_TOTAL_RATIO = 0.7
_MIN_NEAR_TOTAL_ROWS = 10
_MAX_VIOLATION_RATIO = 0.02
"""The limit on the rows in which a component exceeds the total, relative to those in which it is near the total."""
_MIN_CHANCE_VIOLATION_FRACTION = 0.05
_MIN_DISTINCT_VALUES = 4


def find_outcome_components(columns: Sequence[AnalysisColumn], observations: Observations) -> list[str]:
    """Return the names of the `columns` that are terms, factors or shares of the outcome or of the revenue."""
    outcome = observations.outcome
    numeric_columns = {name: np.nan_to_num(values) for name, values, is_category in columns if not is_category}
    nonzero_indices = np.flatnonzero(outcome)
    if not numeric_columns or len(nonzero_indices) < MIN_ANALYSIS_ROWS or not _compute_spread(outcome[nonzero_indices]):
        return []
    row_indices = nonzero_indices[sample_row_indices(len(nonzero_indices), _MAX_IDENTITY_ROWS)]
    sampled_columns = {name: values[row_indices] for name, values in numeric_columns.items()}
    log_columns = {name: np.log(values) for name, values in sampled_columns.items() if values.min() > 0}
    names = {name for name, values in numeric_columns.items() if _is_fraction_of_total(values, outcome)}
    for total in (outcome[row_indices], (outcome * observations.price)[row_indices]):
        log_total = np.log(np.maximum(np.abs(total), np.finfo(float).tiny))
        for terms in (_find_identity_terms(sampled_columns, total), _find_identity_terms(log_columns, log_total)):
            # A requested quantity equals the outcome of every sale too, but it is not 0 for a declined offer.
            has_zero_term = np.any([numeric_columns[name] == 0 for name in terms], axis=0)
            if np.mean((outcome == 0) & ~has_zero_term) <= _MAX_UNEXPLAINED_ZERO_FRACTION:
                names.update(terms)
    return [name for name in numeric_columns if name in names]


def _compute_spread(values: FloatArray) -> float:
    """Return the interquartile range of `values`."""
    return float(np.ptp(np.quantile(values, (0.25, 0.75))))


def _find_identity_terms(columns: dict[str, FloatArray], total: FloatArray) -> list[str]:
    """Return the names of the `columns` of which `total` is an exact linear combination, or none."""
    total_ranks, spread = compute_unit_ranks(total), _compute_spread(total)
    names = [name for name, values in columns.items() if np.ptp(values)]
    names.sort(key=lambda name: -abs(compute_unit_ranks(columns[name]) @ total_ranks))
    names = names[: min(_MAX_IDENTITY_COLUMNS, len(total) // _MIN_ROWS_PER_COLUMN)]
    if not names or not spread:
        return []
    # Scaling by the largest magnitude first prevents an overflow in the variance.
    matrix = np.column_stack([columns[name] / np.abs(columns[name]).max() for name in names])
    design = np.column_stack([(matrix - matrix.mean(axis=0)) / matrix.std(axis=0), np.ones(len(total))])
    # The first fit omits the most extreme rows, which would have the most leverage.
    errors = np.maximum(np.abs(design).max(axis=1), np.abs(total - total.mean()) / total.std())
    for _ in range(_TRIMMING_ITERATIONS):
        is_inlier = errors <= np.quantile(errors, _INLIER_QUANTILE)
        coefficients = np.linalg.lstsq(design[is_inlier], total[is_inlier])[0]
        errors = np.abs(total - design @ coefficients)
    residual = float(np.quantile(errors, _INLIER_QUANTILE))
    if residual > _IDENTITY_TOLERANCE * spread:
        return []
    contributions = np.abs(coefficients[:-1]) * design[is_inlier, :-1].std(axis=0)
    min_contribution = max(residual, _MIN_CONTRIBUTION * spread)
    return [name for name, contribution in zip(names, contributions, strict=True) if contribution > min_contribution]


def _is_fraction_of_total(values: FloatArray, total: FloatArray) -> bool:
    """Return True if `total` is a sharp upper bound of `values`, which it would not be for an independent column.

    This detects a component even if the table lacks the other components.
    """
    if values.min() < 0 or len(np.unique(values)) < _MIN_DISTINCT_VALUES:
        return False
    violation_count = np.count_nonzero(values > total)
    near_total_count = np.count_nonzero((values <= total) & (values > _NEAR_TOTAL_RATIO * total))
    chance_violation_fraction = np.searchsorted(np.sort(total), values).mean() / len(total)
    return bool(
        near_total_count >= _MIN_NEAR_TOTAL_ROWS
        and violation_count <= _MAX_VIOLATION_RATIO * near_total_count
        and chance_violation_fraction >= max(_MIN_CHANCE_VIOLATION_FRACTION, MIN_ANALYSIS_ROWS / len(total))
    )
