"""Each item's deviation from what its covariates predict: a random effect on the level, valuation and sensitivity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, Float32Array, FloatArray, IntArray
from tldp_core.demand.response_curves import LEVEL, SENSITIVITY, SHIFT
from tldp_core.jit import compile_kernel

ITEM_PREDICTORS = (LEVEL, SHIFT, SENSITIVITY)
"""The linear predictors to which an item's effects are added."""
EFFECT_COUNT = len(ITEM_PREDICTORS)
NEW_ITEM, KNOWN_ITEM = range(2)
"""The rows of `ItemModel.variances`: for an item that the source lacks, and for one that it has."""
_DEFAULT_VARIANCES = np.array([[0.45, 0.25, 0.15]] * 2) ** 2
_TRANSFER_STD_FRACTION = 0.3
"""The expected difference of an item's effects between related markets, as a fraction of their spread across items."""


class ItemTable(NamedTuple):
    """The normal posterior of each item's effects. `keys` is sorted."""

    keys: IntArray
    means: Float32Array
    covariances: Float32Array


NO_ITEMS = ItemTable(
    np.empty(0, np.int64),
    np.empty((0, EFFECT_COUNT), np.float32),
    np.empty((0, EFFECT_COUNT, EFFECT_COUNT), np.float32),
)


class ItemModel(NamedTuple):
    """The item effects of one model. An item's posterior is in the last of the three tables that has it.

    Attributes:
        variances: The prior variance of each effect about its inherited value, by `NEW_ITEM` and `KNOWN_ITEM`.
        default_variances: The values towards which empirical Bayes shrinks `variances`.
        inherited: The source's posterior.
        closed: The posterior given the target's closed observations.
        provisional: The posterior given its open observations too.
    """

    variances: FloatArray
    default_variances: FloatArray
    inherited: ItemTable = NO_ITEMS
    closed: ItemTable = NO_ITEMS
    provisional: ItemTable = NO_ITEMS

    def get_priors(self, keys: IntArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Return the prior means and covariances of `keys`, and the mask of those that are inherited."""
        means, covariances = np.zeros((len(keys), EFFECT_COUNT)), np.zeros((len(keys), EFFECT_COUNT, EFFECT_COUNT))
        is_inherited = _copy_entries(self.inherited, keys, means, covariances)
        covariances += self.variances[is_inherited.astype(np.int64), :, None] * np.eye(EFFECT_COUNT)
        return means, covariances, is_inherited

    def get_posteriors(self, keys: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the posterior means and covariances of `keys`."""
        means, covariances, _ = self.get_priors(keys)
        for table in self.closed, self.provisional:
            _copy_entries(table, keys, means, covariances)
        return means, covariances

    def to_transfer_prior(self, source_distance: float) -> "ItemModel":
        """Return the untrained item model of a related market, with this posterior as its prior."""
        spread = self.variances[NEW_ITEM]
        variances = np.array([spread, spread * (source_distance * _TRANSFER_STD_FRACTION) ** 2])
        return ItemModel(variances, variances, merge_tables([self.inherited, self.closed, self.provisional]))


DEFAULT_ITEM_MODEL = ItemModel(_DEFAULT_VARIANCES, _DEFAULT_VARIANCES)


def find_keys(sorted_keys: IntArray, keys: IntArray) -> tuple[IntArray, BoolArray]:
    """Return the indices in `sorted_keys` of those of `keys` that it contains, and their mask in `keys`."""
    if not len(sorted_keys):
        return sorted_keys, np.zeros(len(keys), np.bool_)
    indices = sorted_keys.searchsorted(keys)
    is_found = sorted_keys.take(indices, mode="clip") == keys
    return indices[is_found], is_found


def merge_tables(tables: Sequence[ItemTable]) -> ItemTable:
    """Return the union of `tables`. An item that is in several has its entry of the last."""
    tables = [table for table in tables if len(table.keys)] or [NO_ITEMS]
    if len(tables) == 1:
        return tables[0]
    keys, means, covariances = map(np.concatenate, zip(*reversed(tables), strict=True))
    unique_keys, indices = np.unique(keys, return_index=True)
    return ItemTable(unique_keys, means[indices], covariances[indices])


def _copy_entries(table: ItemTable, keys: IntArray, means: FloatArray, covariances: FloatArray) -> BoolArray:
    indices, is_found = find_keys(table.keys, keys)
    if len(indices):
        means[is_found], covariances[is_found] = table.means[indices], table.covariances[indices]
    return is_found


@compile_kernel
def compute_cholesky_factors(matrices: FloatArray) -> FloatArray:
    """Return the lower Cholesky factor of each of the 3 x 3 `matrices`, without LAPACK's cost per call."""
    factors = np.zeros_like(matrices)
    for i in range(len(matrices)):
        for j in range(EFFECT_COUNT):
            for k in range(j + 1):
                value = matrices[i, j, k]
                for m in range(k):
                    value -= factors[i, j, m] * factors[i, k, m]
                # The floor keeps a matrix that was rounded to single precision positive definite.
                factors[i, j, k] = max(value, 1e-7 * matrices[i, j, j]) ** 0.5 if j == k else value / factors[i, k, k]
    return factors
