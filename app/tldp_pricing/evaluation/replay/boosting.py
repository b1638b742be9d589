"""Cross-fitted gradient-boosted trees: each row is predicted by a booster that was trained without its fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.replay.folds import FOLD_COUNT, Folds

if TYPE_CHECKING:
    import lightgbm

LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.15,
    "num_leaves": 10,
    "min_data_in_leaf": 30,
    "lambda_l2": 5.0,
    "max_bin": 63,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}
_MAX_ROWS_PER_BOOSTER = 60_000
_MAX_BOOSTING_ROUNDS = 200
_EARLY_STOPPING_ROUNDS = 8
_ROWS_PER_VALIDATION_ROW = 5
_POISSON_TARGET_OFFSET = 1e-9
"""LightGBM rejects a Poisson dataset whose targets are all zero."""


@dataclass(frozen=True)
class CrossFittedTrees:
    """One booster per fold."""

    boosters: list["lightgbm.Booster"]

    def predict(self, features: FloatArray, fold_index: IntArray) -> FloatArray:
        """Return the correction to each row's initial score, from the booster of its `fold_index`."""
        corrections = np.empty(len(fold_index))
        for fold, booster in enumerate(self.boosters):
            if (fold_mask := fold_index == fold).any():
                corrections[fold_mask] = booster.predict(features[fold_mask], raw_score=True, num_threads=1)
        return corrections


def find_categorical_columns(level_counts: Sequence[int]) -> list[int]:
    """Return the indices of the non-zero `level_counts`."""
    return [column_index for column_index, level_count in enumerate(level_counts) if level_count]


def fit_trees(
    features: FloatArray,
    targets: FloatArray,
    folds: Folds,
    *,
    initial_scores: FloatArray,
    objective: str,
    level_counts: Sequence[int],
) -> CrossFittedTrees:
    """Fit one booster per fold to the other folds' rows, with early stopping on a validation split.

    `initial_scores` has the shape (rows, folds), `objective` is a LightGBM objective, and `level_counts` is non-zero
    for the categorical columns of `features`.
    """
    import lightgbm  # The import can take a second, during which a replay's threads fit the sources.

    categorical_columns = find_categorical_columns(level_counts)
    parameters = LIGHTGBM_PARAMETERS | {"objective": objective}
    if objective == "poisson":
        targets = targets + _POISSON_TARGET_OFFSET
    boosters = []
    for fold in range(FOLD_COUNT):
        row_indices = folds.shuffled_rows[folds.fold_index[folds.shuffled_rows] != fold][:_MAX_ROWS_PER_BOOSTER]
        validation_set, training_set = (
            lightgbm.Dataset(
                features[rows],
                targets[rows],
                init_score=initial_scores[rows, fold],
                categorical_feature=categorical_columns,
            )
            for rows in np.split(row_indices, [len(row_indices) // _ROWS_PER_VALIDATION_ROW])
        )
        early_stopping = lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)
        boosters.append(
            lightgbm.train(
                parameters, training_set, _MAX_BOOSTING_ROUNDS, valid_sets=[validation_set], callbacks=[early_stopping]
            )
        )
    return CrossFittedTrees(boosters)
