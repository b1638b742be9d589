"""Binning of a column, shared by the leakage checks and the price regression."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_core.random import sample_row_indices

MAX_ANALYSIS_ROWS = 30_000
"""The statistics of `init` and `check` are computed on a random sample of at most this many rows."""
MIN_ANALYSIS_ROWS = 20
"""The smallest number of rows on which a statistic is computed, and the smallest mean size of a quantile bin."""
_MAX_QUANTILE_BINS = 24
_SAMPLED_ROWS_PER_ITEM = 30


class AnalysisColumn(NamedTuple):
    """A column's values in the analysed rows: numbers in their original unit, or level codes. NaN is missing."""

    name: str
    values: FloatArray
    is_category: bool


def sample_analysis_rows(observations: Observations) -> IntArray:
    """Return at most `MAX_ANALYSIS_ROWS` row indices. Of a large catalogue they cover a sample of the items, because a
    sample of rows would contain few rows of the same item.
    """
    indices = np.arange(len(observations))
    if observations.item_key is not None and len(indices) > MAX_ANALYSIS_ROWS:
        _, codes, row_counts = np.unique(observations.item_key, return_inverse=True, return_counts=True)
        # Keys are hashes, so the items with the lowest keys are a random sample.
        last_code = np.searchsorted(np.minimum(row_counts, _SAMPLED_ROWS_PER_ITEM).cumsum(), MAX_ANALYSIS_ROWS)
        indices = indices[codes <= last_code]
    return indices[sample_row_indices(len(indices), MAX_ANALYSIS_ROWS)]


def assign_bins(values: FloatArray, *, is_category: bool) -> IntArray:
    """Return consecutive bin indices from 0, in ascending order of `values`.

    Each distinct value is a bin if `is_category` is set or there are few. Otherwise the bins are quantiles, with a
    separate bin for the minimum. NaN is always in a separate, last bin.
    """
    sorted_values = np.sort(values[~np.isnan(values)])
    if not is_category and len(np.unique(sorted_values)) > _MAX_QUANTILE_BINS:
        bin_count = min(_MAX_QUANTILE_BINS, 1 + len(sorted_values) // MIN_ANALYSIS_ROWS)
        edges = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, bin_count + 1).astype(np.int64)])
        values = np.searchsorted(edges, values).astype(np.float64)
    return np.unique(values, return_inverse=True)[1]


def compute_agreement(bin_indices: IntArray, codes: IntArray) -> float:
    """Return how often two rows of one bin have equal `codes`, scaled so that chance is 0 and always is 1."""
    pair_indices = np.unique(bin_indices * (codes.max() + 1) + codes, return_inverse=True)[1]
    other_row_counts = np.bincount(bin_indices)[bin_indices] - 1
    is_paired = other_row_counts > 0
    chance = float(np.sum((np.bincount(codes) / len(codes)) ** 2))
    if is_paired.sum() < MIN_ANALYSIS_ROWS or chance == 1:
        return 0.0
    agreement = np.mean((np.bincount(pair_indices)[pair_indices] - 1)[is_paired] / other_row_counts[is_paired])
    return float((agreement - chance) / (1 - chance))


def compute_unit_ranks(values: FloatArray) -> FloatArray:
    """Return the centred ranks of `values` with norm 1, so that a dot product is Spearman's correlation."""
    # scipy.stats.rankdata gives the same midranks, but importing it doubles the start-up time of `tldp init`.
    _, value_indices, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (tie_counts.cumsum() - tie_counts / 2)[value_indices] - len(values) / 2
    return np.asarray(ranks / (np.linalg.norm(ranks) or 1.0))


def compute_explained_variance(bin_indices: IntArray, target: FloatArray) -> float:
    """Return the leave-one-out R² of predicting `target` by its bin mean, with one pseudo-row at the overall mean."""
    if not target.var():
        return 0.0
    other_row_sums = np.bincount(bin_indices, target)[bin_indices] - target
    predictions = (other_row_sums + target.mean()) / np.bincount(bin_indices)[bin_indices]
    return float(1 - np.mean((target - predictions) ** 2) / target.var())
