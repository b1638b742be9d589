"""Assignment of the log's rows to cross-fitting folds.

A price spell is a run of consecutive rows at one price, such as one day of a test that changes the price daily. Its
rows share a demand shock, so they are assigned to the same fold and treated as one cluster.
Each item has its own spells. A choice set counts as one row, and its spell ends when any of its prices changes.
"""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.choice_sets import ChoiceSets

FOLD_COUNT = 4
_MIN_EFFECTIVE_SPELLS = 15


class Folds(NamedTuple):
    """The partition of the log.

    Attributes:
        fold_index: The fold of each row.
        spell_index: The price spell of each row.
        shuffled_rows: A random permutation of the row indices that keeps each spell contiguous.
        has_few_spells: True if there are too few spells to cluster by. Each choice set is then its own spell.
    """

    fold_index: IntArray
    spell_index: IntArray
    shuffled_rows: IntArray
    has_few_spells: bool


def assign_folds(prices: FloatArray, sets: ChoiceSets, seed: int, item_keys: IntArray | None = None) -> Folds:
    """Assign each spell of the logged `prices` to a random fold."""
    item_keys = sets.sum_by_set(np.zeros(len(prices), np.int64) if item_keys is None else item_keys)
    # Unequal multipliers make the sum change if two items exchange their prices.
    prices = sets.sum_by_set(prices * np.sqrt(1 + sets.positions))
    order, spell_index = np.argsort(item_keys, kind="stable"), np.empty(len(prices), np.int64)
    spell_index[order] = np.r_[0, np.cumsum((np.diff(prices[order]) != 0) | (np.diff(item_keys[order]) != 0))]
    has_few_spells = bool(compute_effective_count(np.bincount(spell_index)) < _MIN_EFFECTIVE_SPELLS)
    if has_few_spells:
        spell_index = np.arange(len(prices))
    spell_index = sets.repeat_by_row(spell_index)
    shuffled_index = np.random.default_rng(seed).permutation(spell_index.max() + 1)[spell_index]
    return Folds(shuffled_index % FOLD_COUNT, spell_index, np.argsort(shuffled_index, kind="stable"), has_few_spells)


def compute_effective_count(weights: FloatArray | IntArray) -> float:
    """Return Kish's effective sample size of `weights`, or 1 if they are all zero."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 1.0
