"""Gradient-boosted trees on a model's residuals, for the many small differences between customers in real sales.

Each tree is grown on a random part of the rows and validated on the rest. The trees do not depend on the price, so
noise cannot bend a demand curve.
"""

from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.demand.likelihoods import Likelihood
from tldp_core.demand.training_data import TrainingData
from tldp_core.demand.trees import (
    CHILD_OFFSET_COLUMN,
    NODE_WIDTH,
    VALUE_COLUMN,
    Split,
    create_split_target,
    find_best_splits,
    find_leaf,
    find_leaves,
    grow_tree,
)
from tldp_core.jit import compile_kernel

NODE_COUNT = 63
"""Every tree is padded to this many nodes. A leaf's `VALUE_COLUMN` holds its correction."""
NO_TREES = np.empty((0, NODE_COUNT, NODE_WIDTH))


@dataclass(frozen=True)
class BoostingSettings:
    """Gains are in nats of log likelihood.

    Attributes:
        training_fraction: The fraction of the rows that a tree is grown on.
        learning_rate: The fraction of the Newton step that a leaf takes.
        ridge: The L2 penalty on a leaf's value.
        min_split_gain: The gain that a split needs on the training rows.
        min_first_tree_gain: The validation gain without which no tree is added, as in a model that already fits.
        max_failed_trees: Boosting stops after this many trees without a validation gain.
        max_trees_per_fit: The limit on the trees that one fit adds.
        max_trees: The limit on a model's trees, including inherited ones.
    """

    training_fraction: float = 0.7
    learning_rate: float = 0.4
    ridge: float = 8.0
    min_split_gain: float = 1.0
    min_first_tree_gain: float = 5.0
    max_failed_trees: int = 10
    max_trees_per_fit: int = 40
    max_trees: int = 120


SETTINGS = BoostingSettings()


def fit_boosted_tree(
    likelihood: Likelihood, data: TrainingData, gradient: FloatArray, hessian: FloatArray, seed: int
) -> tuple[FloatArray, float]:
    """Return a tree for the residuals `gradient / hessian`, and its log likelihood gain on the validation rows."""
    is_training_row = np.random.default_rng(seed).random(len(data)) < SETTINGS.training_fraction
    target = create_split_target(gradient, hessian, SETTINGS.ridge)

    def split_node(rows: IntArray, _: None) -> tuple[Split, None, None] | None:
        splits = find_best_splits(data.bins, rows, target)
        return (splits[0], None, None) if splits and splits[0].gain > SETTINGS.min_split_gain else None

    nodes, _ = grow_tree(np.flatnonzero(is_training_row), None, split_node, NODE_COUNT)
    tree = np.pad(nodes, [(0, NODE_COUNT - len(nodes)), (0, 0)])
    leaves = find_leaves(tree, 0, data.covariates)

    def compute_leaf_values(row_gradient: FloatArray, row_hessian: FloatArray) -> FloatArray:
        curvature = np.bincount(leaves, row_hessian, NODE_COUNT) + SETTINGS.ridge
        newton_steps = np.bincount(leaves, row_gradient, NODE_COUNT) / curvature
        return SETTINGS.learning_rate * likelihood.damp_newton_step(newton_steps)

    steps = compute_leaf_values(gradient * is_training_row, hessian * is_training_row)[leaves]
    is_leaf = tree[:, CHILD_OFFSET_COLUMN] == 0
    tree[is_leaf, VALUE_COLUMN] = compute_leaf_values(gradient, hessian)[is_leaf]
    return tree, float(np.sum((steps * gradient - steps**2 * hessian / 2)[~is_training_row]))


@compile_kernel
def compute_tree_offset(trees: FloatArray, covariates: FloatArray) -> float:
    """Return the sum of `trees` for one customer's `covariates`, on the link scale."""
    offset = 0.0
    for tree in trees:
        offset += tree[find_leaf(tree, 0, covariates), VALUE_COLUMN]
    return offset


@compile_kernel
def compute_tree_offsets(trees: FloatArray, covariates: FloatArray) -> FloatArray:
    """Apply `compute_tree_offset` to each row of `covariates`."""
    offsets = np.empty(len(covariates))
    for i in range(len(covariates)):
        offsets[i] = compute_tree_offset(trees, covariates[i])
    return offsets
