"""Confidence intervals and hypothesis tests over seeded runs. The last axis of every array indexes the seeds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.charts import Series

VERDICT_NOTE = "A verdict is based on 95% confidence intervals over the seeds, and is unclear if they are inconclusive."
_UPPER_QUANTILE = 0.975
"""The upper end of a two-sided 95% interval."""


class ClaimResult(NamedTuple):
    """A claim of the paper and the result of `compute_verdict`. The field names are keys of the `--json` output."""

    claim: str
    verdict: str


def compute_margin_of_error(samples: FloatArray) -> FloatArray:
    """Return the half-width of the 95% Student's t interval for the mean of `samples` along the last axis."""
    seed_count = samples.shape[-1]
    margin: FloatArray = stdtrit(seed_count - 1, _UPPER_QUANTILE) * samples.std(axis=-1, ddof=1) / np.sqrt(seed_count)
    return margin


def compute_verdict(contrasts: FloatArray) -> str:
    """Return "held" if the interval of every mean of `contrasts` is above 0, "did not hold" if any is below 0.

    Otherwise return "unclear".
    """
    means, margins = contrasts.mean(axis=-1), compute_margin_of_error(contrasts)
    if (means - margins > 0).all():
        return "held"
    return "did not hold" if (means + margins < 0).any() else "unclear"


def evaluate_claims(contrasts_by_claim: Mapping[str, FloatArray | list[FloatArray]]) -> list[ClaimResult]:
    """Return the verdict on each claim, which asserts that every mean of its contrasts is positive."""
    return [ClaimResult(claim, compute_verdict(np.array(contrasts))) for claim, contrasts in contrasts_by_claim.items()]


def fit_slopes(samples: FloatArray) -> FloatArray:
    """Return each seed's least-squares slope of `samples`, of shape (rows, seeds), against the row index."""
    slopes: FloatArray = np.polyfit(np.arange(len(samples)), samples, 1)[0]
    return slopes


def build_interval_series(
    name: str, x: FloatArray | IntArray, samples: FloatArray, color_index: int, *, dashed: bool = False
) -> Series:
    """Return a chart series of the mean and the 95% interval of each row of `samples`, with one row per `x`."""
    means, margins = samples.mean(axis=-1), compute_margin_of_error(samples)
    return Series(name, x, means, means - margins, means + margins, dashed, color_index)
