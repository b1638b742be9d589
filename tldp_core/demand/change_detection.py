"""Detection of a shift in demand: an online CUSUM that triggers a refit, and a score test that locates the shift."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.response_curves import OFFSET, SHIFT
from tldp_core.demand.solver import Solver
from tldp_core.jit import compile_kernel


@dataclass(frozen=True)
class ChangePointSettings:
    """The score test's candidates and threshold.

    Attributes:
        min_rows_before: The rows that must precede a change point.
        min_rows_after: The rows that must follow it.
        candidate_count: The approximate number of evenly spaced candidates.
        recent_rows: Within this many rows of the end, every second row is a candidate too.
        max_residual: Standardised residuals are clipped to this magnitude.
        level_ridge: The regularisation of the test for a change in the level of demand.
        valuation_ridge: The regularisation of the test for a change in valuations.
        threshold: The squared standard score above which a change is accepted.
    """

    min_rows_before: int = 100
    min_rows_after: int = 12
    candidate_count: int = 600
    recent_rows: int = 200
    max_residual: float = 8.0
    level_ridge: float = 3.0
    valuation_ridge: float = 10.0
    threshold: float = 19.0


SETTINGS = ChangePointSettings()


class Cusum(NamedTuple):
    """Page's cumulative log likelihood ratios for an increase and a decrease, and the peak of either."""

    increase: float = 0.0
    decrease: float = 0.0
    peak: float = 0.0


@compile_kernel
def update_cusum(cusum: Cusum, scores: FloatArray, information: FloatArray) -> Cusum:
    """Return `cusum` after rows with these `scores` and Fisher `information`; see `compute_shift_scores`."""
    increase, decrease, peak = cusum
    for i in range(len(scores)):
        increase = max(increase + scores[i] - information[i] / 2, 0.0)
        decrease = max(decrease - scores[i] - information[i] / 2, 0.0)
        peak = max(peak, increase, decrease)
    return Cusum(increase, decrease, peak)


def find_change_point(solver: Solver) -> int | None:
    """Return the index of the training row from which the level or the valuations differ, or None.

    The test adjusts for the other coefficients: prices fall after demand does, and a flatter curve would mimic that.
    """
    row_count, first = len(solver.data), SETTINGS.min_rows_before
    end = row_count - SETTINGS.min_rows_after
    if end <= first:
        return None
    solver.linearize_model()
    candidates = np.union1d(
        np.arange(first, end, 1 + row_count // SETTINGS.candidate_count),
        np.arange(max(row_count - SETTINGS.recent_rows, first), end, 2),
    )

    def sum_suffixes(values: FloatArray) -> FloatArray:
        block_sums = np.add.reduceat(values, candidates, axis=-1)
        return np.cumsum(block_sums[..., ::-1], axis=-1, dtype=np.float64)[..., ::-1]

    residuals = np.clip(solver.residuals, -SETTINGS.max_residual, SETTINGS.max_residual).astype(np.float32)
    covariance = solver.compute_conditional_covariance()
    residuals -= (covariance @ (solver.jacobian @ residuals)).astype(np.float32) @ solver.jacobian
    statistics = []
    for gradient_index, ridge in (OFFSET, SETTINGS.level_ridge), (SHIFT, SETTINGS.valuation_ridge):
        derivative = solver.scaled_derivatives[gradient_index]
        scores = derivative * (residuals - derivative * (derivative @ residuals) / (derivative @ derivative + 1e-12))
        cross_information = sum_suffixes(solver.jacobian * derivative.astype(np.float32))
        information = sum_suffixes(derivative**2) + 1e-12
        explained_information = np.sum(cross_information * (covariance @ cross_information), axis=0)
        overdispersion = np.maximum(sum_suffixes(scores**2) / information, 1)
        variance = overdispersion * np.maximum(information - explained_information, 0) + ridge
        statistics.append(sum_suffixes(scores) ** 2 / variance)
    noise_variance = solver.model.dispersion[0]
    noise_fraction = noise_variance / (noise_variance + solver.likelihood.misspecification_variance)
    statistic = np.max(statistics, axis=0) * noise_fraction
    return int(candidates[statistic.argmax()]) if statistic.max() > SETTINGS.threshold else None
