"""The mean prices of groups of customers, and the contributions to the gap between them."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray

_MIN_COMPARED_FRACTION = 0.01
_MIN_COMPARED_ROWS = 30
"""A smaller group is at either end of the gap only if there are no two larger ones, because its mean is noisy."""


class GroupComparison(NamedTuple):
    """The result of `compare_groups`. Each array has one entry or row per group.

    Attributes:
        row_counts: The number of offers.
        mean_prices: Their mean price.
        sale_rates: The fraction that sold, of the offers with a known outcome; NaN if there are none.
        mean_contributions: The mean of each contribution.
        highest_group: The compared group with the highest mean price.
        lowest_group: The compared group with the lowest mean price.
    """

    row_counts: IntArray
    mean_prices: FloatArray
    sale_rates: FloatArray
    mean_contributions: FloatArray
    highest_group: int
    lowest_group: int

    @property
    def gap_contributions(self) -> FloatArray:
        """Each contribution to the difference between the mean prices of `highest_group` and `lowest_group`."""
        gaps: FloatArray = self.mean_contributions[self.highest_group] - self.mean_contributions[self.lowest_group]
        return gaps


def compare_groups(
    groups: IntArray, prices: FloatArray, sales: FloatArray, contributions: FloatArray
) -> GroupComparison:
    """Compare the groups of at least one offer.

    Args:
        groups: The group of each offer. Every index from 0 to the maximum must occur.
        prices: The price of each offer.
        sales: 1 for a sale, 0 for none, and NaN for an unknown outcome.
        contributions: Shape (offers, names). Each row must sum to its price, less a constant.
    """
    row_counts = np.bincount(groups)
    mean_prices = np.bincount(groups, prices) / row_counts
    known_counts = np.bincount(groups, ~np.isnan(sales))
    sale_rates = np.bincount(groups, np.nan_to_num(sales)) / np.where(known_counts, known_counts, np.nan)
    sums = np.zeros((len(row_counts), contributions.shape[1]))
    np.add.at(sums, groups, contributions)
    compared = np.flatnonzero(row_counts >= max(_MIN_COMPARED_ROWS, _MIN_COMPARED_FRACTION * len(groups)))
    if len(compared) <= 1:
        compared = np.arange(len(row_counts))
    lowest, highest = compared[np.argsort(mean_prices[compared], kind="stable")[[0, -1]]].tolist()
    return GroupComparison(row_counts, mean_prices, sale_rates, sums / row_counts[:, None], highest, lowest)
