"""Detection of consecutive quotes with far too few reports, as after lost feedback or a crawler's requests."""

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray

DEFICIT_RATIO = 0.4
"""The Poisson likelihood ratio tests for this multiple of the reference rate."""
DEFICIT_THRESHOLD = 9.0
"""In nats. A run of quotes with no report reaches it at 15 expected reports."""
_MIN_BLOCK_REPORTS = 8
_MAX_BLOCK_COUNT = 50
_MIN_CLOSED_REPORTS = 30


def find_deficit_rows(counts: FloatArray, expected: FloatArray, is_closed: BoolArray) -> BoolArray:
    """Return a mask of the open rows in runs whose `counts` are significantly below the reference rate.

    `expected` needs to be right only up to a constant factor. The closed rows precede the open ones.
    """
    reference_rate = _estimate_reference_rate(counts, expected, is_closed)
    scores = counts * np.log(DEFICIT_RATIO) + (1 - DEFICIT_RATIO) * reference_rate * expected
    is_deficit, ranges = np.zeros(len(counts), np.bool_), [(int(is_closed.sum()), len(counts))]
    while ranges:
        start, end = ranges.pop()
        cumulative = np.r_[0.0, np.cumsum(scores[start:end])]
        gains = cumulative - np.minimum.accumulate(cumulative)
        if gains[run_end := int(gains.argmax())] >= DEFICIT_THRESHOLD:
            run_start = int(cumulative[:run_end].argmin())
            is_deficit[start + run_start : start + run_end] = True
            ranges += [(start, start + run_start), (start + run_end, end)]
    return is_deficit


def _estimate_reference_rate(counts: FloatArray, expected: FloatArray, is_closed: BoolArray) -> float:
    """Return the median of `counts / expected` over blocks with equal counts, or that of the closed rows if higher.

    A run with few reports spans few blocks, however many rows it has.
    """
    cumulative = np.cumsum(counts)
    block_count = int(np.clip(cumulative[-1] // _MIN_BLOCK_REPORTS, 1, _MAX_BLOCK_COUNT))
    block_index = np.minimum((cumulative - counts) * block_count // (cumulative[-1] or 1), block_count - 1).astype(int)
    block_counts, block_expected = np.bincount(block_index, counts), np.bincount(block_index, expected)
    if not (is_usable := block_expected > 0).any():
        return 0.0
    rate = float(np.median(block_counts[is_usable] / block_expected[is_usable]))
    closed_count, closed_expected = counts[is_closed].sum(), expected[is_closed].sum()
    has_closed_rate = closed_count >= _MIN_CLOSED_REPORTS and closed_expected > 0
    return max(rate, float(closed_count / closed_expected)) if has_closed_rate else rate
