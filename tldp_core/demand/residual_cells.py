"""A zooming partition of customers whose cells correct the model, at each price, where its residuals are biased.

A cell is split only when the evidence shows that its halves differ. Each half starts from its parent's correction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray, IntArray
from tldp_core.demand.features import ABOVE, MISSING_VALUE
from tldp_core.demand.likelihoods import Likelihood
from tldp_core.demand.training_data import TrainingData
from tldp_core.demand.trees import NODE_WIDTH, Split, SplitTarget, find_best_splits, find_leaves, grow_tree
from tldp_core.demand.types import PartitionCells

KNOT_COUNT = 21
"""A cell has a correction at this many evenly spaced prices, and interpolates linearly between them."""
CORRECTION, CORRECTION_STD, OBSERVATION_COUNT = range(3)
"""The indices on the second axis of `ResidualCells.statistics`."""


@dataclass(frozen=True)
class CellSettings:
    """Standard deviations are on the link scale, lengths in price ranges, and evidence in nats.

    Attributes:
        length_scale: The correlation length of the Matérn prior over prices.
        prior_stds: The candidate amplitudes of that prior; each cell uses the one with the most evidence.
        jump_std: The amplitude of a discontinuity between two knots, as at a round price.
        jump_smooth_std: The amplitude of the smooth part that undoes the model's own bend at a discontinuity.
        jump_length_factor: The length of that smooth part, as a multiple of `length_scale`.
        knots_per_stratum: The split search pools this many adjacent knots.
        ridge: The L2 penalty in the split search.
        splits_per_covariate: The effective number of candidate splits, for the multiple-testing penalty.
        split_penalty: The evidence that a split needs in addition to that penalty.
        min_root_evidence: The evidence without which the root has no correction.
        max_nodes: The limit on the nodes of one tree.
        max_trees: The limit on a model's trees, including inherited ones.
    """

    length_scale: float = 0.1
    prior_stds: tuple[float, ...] = (0.1, 0.3, 0.9)
    jump_std: float = 0.5
    jump_smooth_std: float = 0.2
    jump_length_factor: float = 2.5
    knots_per_stratum: int = 3
    ridge: float = 4.0
    splits_per_covariate: int = 8
    split_penalty: float = 4.0
    min_root_evidence: float = 1.0
    max_nodes: int = 127
    max_trees: int = 4


SETTINGS = CellSettings()

_KNOT_INDICES = np.arange(KNOT_COUNT)
_DISTANCES = np.abs(np.subtract.outer(_KNOT_INDICES, _KNOT_INDICES)) / (KNOT_COUNT - 1) / SETTINGS.length_scale
_SMOOTH_PRIORS = np.array(SETTINGS.prior_stds)[:, None, None] ** 2 * (1 + _DISTANCES) * np.exp(-_DISTANCES)
_STEP_FUNCTIONS = np.triu(np.ones((KNOT_COUNT, KNOT_COUNT)))[1:] - 0.5
_JUMP_PRIORS = SETTINGS.jump_std**2 * _STEP_FUNCTIONS[:, :, None] * _STEP_FUNCTIONS[:, None, :] + (
    SETTINGS.jump_smooth_std**2 * np.exp(-((_DISTANCES / SETTINGS.jump_length_factor) ** 2) / 2)
)


class ResidualCells(NamedTuple):
    """Concatenated trees whose corrections are summed. `statistics` has the shape (nodes, 3, `KNOT_COUNT`)."""

    roots: IntArray
    nodes: FloatArray
    statistics: Float32Array


NO_CELLS = ResidualCells(np.empty(0, np.int64), np.empty((0, NODE_WIDTH)), np.empty((0, 3, KNOT_COUNT), np.float32))


def concatenate_cells(first: ResidualCells, second: ResidualCells) -> ResidualCells:
    """Return the trees of `first` followed by those of `second`."""
    return ResidualCells(
        roots=np.concatenate([first.roots, second.roots + len(first.nodes)]),
        nodes=np.concatenate([first.nodes, second.nodes]),
        statistics=np.concatenate([first.statistics, second.statistics]),
    )


def add_cell_offsets(offsets: FloatArray, cells: ResidualCells, data: TrainingData) -> FloatArray:
    """Return `offsets` plus the correction of `cells` at each row of `data`."""
    position = data.normalized_price * (KNOT_COUNT - 1)
    knot = np.minimum(position.astype(np.int64), KNOT_COUNT - 2)
    for root in cells.roots.tolist():
        leaves = find_leaves(cells.nodes, root, data.covariates)
        lower, upper = cells.statistics[leaves, CORRECTION, knot], cells.statistics[leaves, CORRECTION, knot + 1]
        offsets = offsets + (lower + (position - knot) * (upper - lower))
    return offsets


def fit_cell_tree(
    likelihood: Likelihood, data: TrainingData, gradient: FloatArray, hessian: FloatArray
) -> tuple[ResidualCells, float]:
    """Return a tree for the residuals `gradient / hessian` and the log evidence that it adds, or `NO_CELLS` and 0."""
    knots = np.rint(data.normalized_price * (KNOT_COUNT - 1)).astype(np.int64)
    penalty = math.log(SETTINGS.splits_per_covariate * max(data.covariate_count, 1)) + SETTINGS.split_penalty
    target = SplitTarget(gradient.copy(), hessian, knots // SETTINGS.knots_per_stratum, SETTINGS.ridge)
    total_evidence: float

    def fit_cell(rows: IntArray, parent: FloatArray, priors: FloatArray = _SMOOTH_PRIORS) -> tuple[FloatArray, float]:
        """Return the Gaussian-process posterior about `parent`, and its evidence, under the best of `priors`."""
        row_knots = knots[rows]
        information = np.bincount(row_knots, hessian[rows], KNOT_COUNT)
        score = np.bincount(row_knots, gradient[rows], KNOT_COUNT) - information * parent[CORRECTION]
        systems = np.eye(KNOT_COUNT) + priors * information
        covariances = np.linalg.solve(systems, priors)
        evidences = (covariances @ score @ score - np.linalg.slogdet(systems)[1]) / 2
        covariance = covariances[evidences.argmax()]
        std, counts = np.sqrt(np.abs(covariance.diagonal())), np.bincount(row_knots, minlength=KNOT_COUNT)
        return np.array([parent[CORRECTION] + covariance @ score, std, counts]), float(evidences.max())

    def split_node(rows: IntArray, cell: FloatArray) -> tuple[Split, FloatArray, FloatArray] | None:
        nonlocal total_evidence
        target.gradient[rows] = gradient[rows] - hessian[rows] * cell[CORRECTION, knots[rows]]
        for split in find_best_splits(data.bins, rows, target):
            if split.gain > penalty:
                first_child, first_evidence = fit_cell(rows[split.mask], cell)
                second_child, second_evidence = fit_cell(rows[~split.mask], cell)
                if first_evidence + second_evidence > penalty:
                    total_evidence += first_evidence + second_evidence - penalty
                    return split, first_child, second_child
        return None

    all_rows, no_correction = np.arange(len(data)), np.zeros((3, KNOT_COUNT))
    root, total_evidence = fit_cell(all_rows, no_correction)
    jump_root, jump_evidence = fit_cell(all_rows, no_correction, _JUMP_PRIORS)
    if (jump_evidence := jump_evidence - math.log(KNOT_COUNT)) > total_evidence:
        root, total_evidence = jump_root, jump_evidence
    if total_evidence < SETTINGS.min_root_evidence:
        root[CORRECTION], total_evidence = 0.0, 0.0
    nodes, cells = grow_tree(all_rows, root, split_node, SETTINGS.max_nodes)
    if not total_evidence:
        return NO_CELLS, 0.0
    statistics = np.array(cells)
    statistics[:, CORRECTION] = likelihood.damp_newton_step(statistics[:, CORRECTION])
    return ResidualCells(np.zeros(1, np.int64), nodes, statistics.astype(np.float32)), total_evidence


def list_partition_cells(cells: ResidualCells, level_counts: Sequence[int]) -> PartitionCells:
    """Return one box for each leaf and knot of the largest tree that has an observation."""
    tree_sizes = np.diff([*cells.roots, len(cells.nodes)])
    pending = [(root, np.tile([0.0, 1.0], (len(level_counts), 1))) for root in cells.roots[np.argsort(-tree_sizes)[:1]]]
    boxes, statistics = [], []
    for node, box in pending:
        kind, covariate, value, child_offset = cells.nodes[node]
        if child_offset:
            first_box, second_box, j = box.copy(), box.copy(), int(covariate)
            if j < len(level_counts) and kind == ABOVE:
                first_box[j, 0] = second_box[j, 1] = max(value, 0.0)
            elif j < len(level_counts) and value != MISSING_VALUE:
                first_box[j] = value / level_counts[j], (value + 1) / level_counts[j]
            pending += [(node + int(child_offset), first_box), (node + int(child_offset) + 1, second_box)]
            continue
        for knot in np.flatnonzero(cells.statistics[node, OBSERVATION_COUNT]):
            boxes.append(np.vstack([box, np.clip([knot - 0.5, knot + 0.5], 0, KNOT_COUNT - 1) / (KNOT_COUNT - 1)]))
            statistics.append(cells.statistics[node, [OBSERVATION_COUNT, CORRECTION], knot])
    bounds = np.array(boxes).reshape(-1, len(level_counts) + 1, 2)
    radius = np.ptp(bounds, axis=2) / 2
    counts, values = np.array(statistics, dtype=np.float64).reshape(-1, 2).T.copy()
    return PartitionCells(np.where(radius < 0.5, bounds.mean(axis=2), np.nan), radius, counts, values)
