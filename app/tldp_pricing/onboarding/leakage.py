"""Detects target leakage: columns that are derived from the price or the outcome, and so are unknown at quote time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray
from tldp_core.observations import Observations
from tldp_pricing.onboarding import name_rules
from tldp_pricing.onboarding.binning import (
    MIN_ANALYSIS_ROWS,
    AnalysisColumn,
    assign_bins,
    compute_explained_variance,
    compute_unit_ranks,
)
from tldp_pricing.onboarding.outcome_components import find_outcome_components
from tldp_pricing.onboarding.price_leakage import find_price_encodings, is_revised_price


@dataclass(frozen=True)
class LeakageThresholds:
    """The limits above which a column is reported. Correlations are absolute Spearman correlations.

    Attributes:
        explained_variance: The R² of predicting the sale indicator from the column.
        price_correlation: The correlation with the price.
        outcome_correlation: The correlation with the outcome, the revenue or the profit.
        suspicious_name_correlation: Replaces either correlation limit if the column's name also suggests leakage.
        negative_log_p_value: The significance of a subset of rows that has only sales, or no sales.
        no_sale_row_fraction: The size of a subset with no sales, as a fraction of all rows.
    """

    explained_variance: float = 0.75
    price_correlation: float = 0.9995
    outcome_correlation: float = 0.98
    suspicious_name_correlation: float = 0.5
    negative_log_p_value: float = 20.0
    no_sale_row_fraction: float = 0.1


THRESHOLDS = LeakageThresholds()
_RATIO_DECIMALS = 4


def find_leaking_columns(columns: Sequence[AnalysisColumn], observations: Observations) -> dict[str, str]:
    """Return a description of the leakage in each of `columns` that has any, by column name."""
    if len(observations) < MIN_ANALYSIS_ROWS or not columns:
        return {}
    reasons = _find_leakage(columns, observations)
    if (list_prices := observations.list_price) is not None:
        # A discount is a function of the relative price, and is unrelated to the absolute one.
        prices, costs = (observations.price / list_prices).round(_RATIO_DECIMALS), observations.cost / list_prices
        reasons = _find_leakage(columns, replace(observations, price=prices, cost=costs)) | reasons
    return reasons


def _find_leakage(columns: Sequence[AnalysisColumn], observations: Observations) -> dict[str, str]:
    reasons = dict.fromkeys(
        find_outcome_components(columns, observations), "leaks the outcome: it is a component of the amount sold"
    )
    for name in find_price_encodings(columns, observations.price):
        reasons[name] = "is derived from the price: it indicates which price was offered"
    detector = _SingleColumnDetector(observations)
    for column in columns:
        if reason := detector.detect_leakage(column):
            reasons[column.name] = reason
        elif is_revised_price(column, observations.price):
            reasons[column.name] = "is derived from the price: it looks like a later revision of the offered price"
    return reasons


class _SingleColumnDetector:
    """Tests one column at a time against the prices and outcomes of `observations`."""

    def __init__(self, observations: Observations) -> None:
        price, outcome = observations.price, observations.outcome
        self._is_sale = outcome > 0
        self._targets = (price, outcome, price * outcome, (price - observations.cost) * outcome)
        self._target_ranks = [compute_unit_ranks(target) for target in self._targets]

    def detect_leakage(self, column: AnalysisColumn) -> str | None:
        name, values, is_category = column
        is_missing, bin_indices = np.isnan(values), assign_bins(values, is_category=is_category)
        if compute_explained_variance(bin_indices, self._is_sale.astype(np.float64)) > THRESHOLDS.explained_variance:
            return "leaks the outcome: it predicts almost exactly which offers sold"
        splits = [is_missing]
        # The lowest bin is a meaningful subset (zero or false) only for a numeric or a binary column.
        if not is_category or bin_indices[~is_missing].max(initial=0) <= 1:
            splits.append(is_missing | (bin_indices == 0))
        if any(_is_pure_subset(subset, self._is_sale) for split in splits for subset in (split, ~split)):
            return "leaks the outcome: some of its values occur only with a sale, or never with one"
        if is_category or (~is_missing).sum() < MIN_ANALYSIS_ROWS:
            return None
        return self._detect_rank_correlation(name, values, is_missing)

    def _detect_rank_correlation(self, name: str, values: FloatArray, is_missing: BoolArray) -> str | None:
        column_ranks, target_ranks = compute_unit_ranks(values[~is_missing]), self._target_ranks
        if is_missing.any():
            target_ranks = [compute_unit_ranks(target[~is_missing]) for target in self._targets]
        price_correlation, *outcome_correlations = (abs(float(column_ranks @ ranks)) for ranks in target_ranks)
        name_limit = THRESHOLDS.suspicious_name_correlation
        if price_correlation > (name_limit if name_rules.is_price_adjustment(name) else THRESHOLDS.price_correlation):
            return "is derived from the price, which is unknown until the service sets it"
        outcome_limit = name_limit if name_rules.is_sales_amount(name) else THRESHOLDS.outcome_correlation
        if max(outcome_correlations) > outcome_limit:
            return "leaks the outcome: it is strongly correlated with the amount sold"
        return None


def _is_pure_subset(subset: BoolArray, is_sale: BoolArray) -> bool:
    """Return True if the mask `subset` has only sales, or is large and has none, and that is significant."""
    sale_rate, row_count = float(is_sale.mean()), int(subset.sum())
    if not 0 < sale_rate < 1:
        return False
    if is_sale[subset].all():
        return bool(-row_count * np.log(sale_rate) > THRESHOLDS.negative_log_p_value)
    return bool(
        not is_sale[subset].any()
        and row_count / len(subset) > THRESHOLDS.no_sale_row_fraction
        and -row_count * np.log1p(-sale_rate) > THRESHOLDS.negative_log_p_value
    )
