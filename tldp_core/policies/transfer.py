"""Estimators of a source's covariate overlap with the target market, and of the paper's kappa and gamma.

Kappa and gamma are both minima, and the minimum of many noisy ratios is biased downward. The estimators therefore
cross-fit: one half of the sample selects the minimiser, the other half evaluates it, and then the halves swap roles.
"""

import math

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray, IntArray
from tldp_core.jit import compile_kernel
from tldp_core.observations import Observations
from tldp_core.policies.base import PolicyConfig, SourceReport
from tldp_core.policies.paper.partition.space import MISSING_COORDINATE, PRICE_RELATIVE_TOLERANCE
from tldp_core.price_grid import PriceGrid

MIN_TRANSFER_ROWS = 100
"""The minimum row count, of the source or of the target, from which a statistic is estimated."""

_PRICE_BAND_COUNT = 8
_MIN_SEGMENT_ROWS = 10 * _PRICE_BAND_COUNT
"""A segment with fewer rows in either half of the sample is excluded from kappa."""
_BALL_MASS = 1 / 8
"""Source and target are compared in balls that contain this fraction of the target's rows."""
_BALL_COUNT = 400
_MIN_BALL_SOURCE_ROWS = 0.5
"""The pseudo-count of a ball with no source row, which keeps the logarithm of its mass ratio finite."""
_KAPPA_SAMPLE_SIZE = 20_000
_SOURCE_SAMPLE_SIZE = 6_000
_TARGET_SAMPLE_SIZE = 3_000
_QUARTILE_SAMPLE_SIZE = 1_000


def estimate_transfer_statistics(
    config: PolicyConfig, source_observations: Observations, target_covariates: FloatArray
) -> SourceReport:
    """Return the `overlap`, `kappa` and `gamma` of a source; a statistic with too few rows is None.

    `kappa` needs `MIN_TRANSFER_ROWS` rows in `source_observations`. `overlap` and `gamma` also need that many in
    `target_covariates`, which has the shape (rows, covariates).
    """
    source_count, target_count = len(source_observations), len(target_covariates)
    if source_count < MIN_TRANSFER_ROWS:
        return SourceReport()
    # The samples must be in random order, because their prefixes serve as smaller samples. `sample_row_indices` sorts.
    rng = np.random.default_rng(0)
    source_rows = rng.choice(source_count, min(source_count, _KAPPA_SAMPLE_SIZE), replace=False)
    source_sample = source_observations.covariates[source_rows]
    kappa = _estimate_kappa(config, source_sample, source_observations.price[source_rows])
    if target_count < MIN_TRANSFER_ROWS:
        return SourceReport(kappa=kappa)
    target_sample = target_covariates[rng.choice(target_count, min(target_count, _TARGET_SAMPLE_SIZE), replace=False)]
    mass_ratios = _compute_mass_ratios(source_sample[:_SOURCE_SAMPLE_SIZE], target_sample)
    # A ball of target mass q has a width of about q^(1/d), and Definition 1 makes its mass ratio width^gamma.
    min_ratio = min(_cross_fit_minimum(mass_ratios), 1.0)
    gamma = len(config.level_counts) * math.log(min_ratio) / math.log(_BALL_MASS)
    overlap = float(np.minimum(mass_ratios.mean(axis=0), 1).mean())
    return SourceReport(overlap=overlap, kappa=kappa, gamma=abs(gamma))


def _cross_fit_minimum(estimates: FloatArray) -> float:
    """Return the mean of each of the two independent rows of `estimates` at the other row's argmin."""
    first_half, second_half = estimates
    return float(first_half[second_half.argmin()] + second_half[first_half.argmin()]) / 2


def _estimate_kappa(config: PolicyConfig, covariates: FloatArray, prices: FloatArray) -> float:
    """Return the minimum, over segments and price bands, of the price density relative to uniform (Definition 2)."""
    band_indices, band_fractions = _assign_price_bands(config.price_grid, prices)
    half_indices, band_count = np.arange(len(band_indices)) % 2, len(band_fractions)
    # The first segmentation has a single segment, which contains every row.
    segmentations = [np.zeros(len(band_indices), np.int64), *map(_assign_segments, covariates.T, config.level_counts)]
    histograms = [
        np.bincount(
            (2 * segments + half_indices) * band_count + band_indices, minlength=(segments.max() + 1) * 2 * band_count
        )
        for segments in segmentations
    ]
    row_counts = np.concatenate(histograms).reshape(-1, 2, band_count)[..., :-1]
    segment_sizes = row_counts.sum(axis=2, keepdims=True)
    is_included = segment_sizes.min(axis=(1, 2)) >= _MIN_SEGMENT_ROWS
    is_included[0] = True
    densities = row_counts[is_included] / np.maximum(segment_sizes[is_included], 1) / band_fractions[:-1]
    return min(_cross_fit_minimum(densities.swapaxes(0, 1).reshape(2, -1)), 1.0)


def _assign_price_bands(grid: PriceGrid, prices: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return each price's band index, and each band's fraction of `grid`. The last band has the out-of-range prices."""
    band_count = min(_PRICE_BAND_COUNT, grid.size)
    start_indices = np.arange(band_count + 1) * grid.size // band_count
    boundaries = (grid.get_prices(start_indices[1:-1] - 1) + grid.get_prices(start_indices[1:-1])) / 2
    is_max_price = np.isclose(prices, grid.max_price, rtol=PRICE_RELATIVE_TOLERANCE, atol=0)
    is_out_of_range = (prices < grid.min_price) | ((prices > grid.max_price) & ~is_max_price)
    band_indices = np.where(is_out_of_range, band_count, np.searchsorted(boundaries, prices))
    return band_indices, np.append(np.diff(start_indices) / grid.size, 0)


def _assign_segments(covariate: FloatArray, level_count: int) -> IntArray:
    """Return each row's segment index: 0 if `covariate` is missing, otherwise 1 plus its level or its quartile."""
    coordinates = np.nan_to_num(covariate, nan=MISSING_COORDINATE)
    if level_count:
        return (coordinates - MISSING_COORDINATE).astype(np.int64)
    thresholds = [MISSING_COORDINATE, *np.quantile(coordinates[:_QUARTILE_SAMPLE_SIZE], [0.25, 0.5, 0.75])]
    segments: IntArray = np.sum([coordinates > threshold for threshold in thresholds], axis=0)
    return segments


def _compute_mass_ratios(source_covariates: FloatArray, target_covariates: FloatArray) -> FloatArray:
    """Return source mass / target mass in balls centered on target rows, with the shape (sample halves, balls)."""
    centers = _transpose_coordinates(target_covariates[:_BALL_COUNT])
    mass_ratios = []
    for half_index in (0, 1):
        target_distances, source_distances = (
            _compute_squared_distances(centers, _transpose_coordinates(covariates[half_index::2]))
            for covariates in (target_covariates, source_covariates)
        )
        neighbor_rank = int(_BALL_MASS * target_distances.shape[1])
        squared_radii = np.partition(target_distances, neighbor_rank, axis=1)[:, [neighbor_rank]]
        source_counts = np.count_nonzero(source_distances <= squared_radii, axis=1)
        source_masses = np.maximum(source_counts, _MIN_BALL_SOURCE_ROWS) / source_distances.shape[1]
        mass_ratios.append(source_masses / (target_distances <= squared_radii).mean(axis=1))
    return np.array(mass_ratios)


def _transpose_coordinates(covariates: FloatArray) -> Float32Array:
    """Return the coordinates of `covariates` with the shape (covariates, rows), so that loops over rows vectorize."""
    return np.ascontiguousarray(np.nan_to_num(covariates, nan=MISSING_COORDINATE).T, np.float32)


@compile_kernel
def _compute_squared_distances(centers: Float32Array, points: Float32Array) -> Float32Array:
    """Return the squared Euclidean distance from each center to each point, with each axis's term capped at 1.

    The paper's maximum norm discriminates poorly between points in many dimensions.
    """
    squared_distances = np.zeros((centers.shape[1], points.shape[1]), np.float32)
    for center_index in range(len(squared_distances)):
        row = squared_distances[center_index]
        for axis in range(len(centers)):
            center_coordinate, point_coordinates = centers[axis, center_index], points[axis]
            for point_index in range(len(row)):
                difference = point_coordinates[point_index] - center_coordinate
                row[point_index] += min(difference * difference, np.float32(1))
    return squared_distances
