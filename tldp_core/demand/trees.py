"""Histogram-based splits on one covariate, and binary trees of such splits.

A tree is an array with one row per node: the three values of a condition, then the offset from the node to its two
adjacent children. The first child satisfies the condition. A leaf has the offset 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.demand.features import ABOVE, EQUAL, MISSING_VALUE, Factor, evaluate_condition
from tldp_core.jit import compile_kernel

ValueT = TypeVar("ValueT")

KIND_COLUMN, COVARIATE_COLUMN, VALUE_COLUMN, CHILD_OFFSET_COLUMN = range(4)
NODE_WIDTH = 4
UNSPLITTABLE = -1
"""The level count of a covariate that no tree splits on."""
_BIN_COUNT = 32
_BINNING_SAMPLE_SIZE = 2_000


class BinnedCovariates(NamedTuple):
    """Covariates as histogram bins.

    Attributes:
        codes: The bin of each value, with the shape (covariates, rows). Bin 0 holds missing values.
        upper_edges: For each covariate, the highest value in each bin.
        level_counts: The number of levels of each covariate; 0 for a numeric covariate, or `UNSPLITTABLE`.
    """

    codes: NDArray[np.int32]
    upper_edges: list[FloatArray]
    level_counts: IntArray


class SplitTarget(NamedTuple):
    """What a split should explain: `gradient / hessian` of each row, separately within each `stratum`.

    `ridge` is added to the hessian sum on each side, which penalises small sides.
    """

    gradient: FloatArray
    hessian: FloatArray
    stratum: IntArray
    ridge: float


class Split(NamedTuple):
    """A `condition`, its log likelihood `gain`, and the `mask` of the split rows that satisfy it."""

    gain: float
    condition: Factor
    mask: BoolArray


def create_split_target(gradient: FloatArray, hessian: FloatArray, ridge: float) -> SplitTarget:
    """Return the target whose rows are all in one stratum."""
    return SplitTarget(gradient, hessian, np.zeros(len(gradient), np.int64), ridge)


def bin_covariates(level_counts: Sequence[int], covariates: FloatArray) -> BinnedCovariates:
    """Return `covariates` with one bin per level, and with numeric values in quantile bins."""
    codes, upper_edges = np.zeros(covariates.shape[::-1], np.int32), []
    for j, level_count in enumerate(level_counts):
        if level_count == UNSPLITTABLE:
            upper_edges.append(np.array([MISSING_VALUE]))
            continue
        column = np.nan_to_num(covariates[:, j], nan=MISSING_VALUE)
        sample = np.sort(column[:: 1 + len(covariates) // _BINNING_SAMPLE_SIZE])
        bin_size = len(sample) // _BIN_COUNT
        edges = np.arange(level_count) if level_count else sample[bin_size :: 1 + bin_size]
        upper_edges.append(np.union1d([MISSING_VALUE], edges))
        codes[j] = column + 1 if level_count else np.searchsorted(upper_edges[j], column)
    return BinnedCovariates(codes, upper_edges, np.array(level_counts, dtype=np.int64))


@compile_kernel
def _scan_histograms(
    codes: NDArray[np.int32], level_counts: IntArray, rows: IntArray, target: SplitTarget
) -> FloatArray:
    """Return twice the gain, and the bin, of each covariate's best split of `rows`."""
    gradient, hessian, stratum, ridge = target
    stratum_count = 1
    for i in rows:
        stratum_count = max(stratum_count, stratum[i] + 1)
    best_splits = np.zeros((len(codes), 2))
    for j in range(len(codes)):
        if level_counts[j] == UNSPLITTABLE:
            continue
        bin_count = level_counts[j] + 1 if level_counts[j] else _BIN_COUNT + 3
        sums = np.zeros((bin_count + 1, stratum_count, 2))  # the last row holds the totals
        for i in rows:
            sums[codes[j, i], stratum[i], 0] += gradient[i]
            sums[codes[j, i], stratum[i], 1] += hessian[i]
        for code in range(bin_count):
            for s in range(stratum_count):
                for k in range(2):
                    sums[bin_count, s, k] += sums[code, s, k]
                    if not level_counts[j]:  # a numeric split takes every bin up to its own
                        sums[code, s, k] = sums[bin_count, s, k]
        for code in range(bin_count):
            gain = 0.0
            for s in range(stratum_count):
                side_hessian, total_hessian = sums[code, s, 1], sums[bin_count, s, 1]
                excess = sums[code, s, 0] - side_hessian * sums[bin_count, s, 0] / (total_hessian + 1e-12)
                gain += excess**2 * (1 / (side_hessian + ridge) + 1 / (total_hessian - side_hessian + ridge))
            if gain > best_splits[j, 0]:
                best_splits[j, 0], best_splits[j, 1] = gain, code
    return best_splits


def find_best_splits(bins: BinnedCovariates, rows: IntArray, target: SplitTarget, max_count: int = 1) -> list[Split]:
    """Return the at most `max_count` best splits of the row indices `rows`, each on a different covariate."""
    best_splits = _scan_histograms(bins.codes, bins.level_counts, rows, target)
    splits = []
    for j in np.argsort(-best_splits[:, 0], kind="stable")[:max_count].tolist():
        code, row_codes = int(best_splits[j, 1]), bins.codes[j, rows]
        kind, mask = (EQUAL, row_codes == code) if bins.level_counts[j] else (ABOVE, row_codes > code)
        if 0 < np.count_nonzero(mask) < len(rows):
            splits.append(Split(best_splits[j, 0] / 2, (kind, j, bins.upper_edges[j][code]), mask))
    return splits


def grow_tree(
    rows: IntArray,
    root_value: ValueT,
    split_node: Callable[[IntArray, ValueT], tuple[Split, ValueT, ValueT] | None],
    max_nodes: int,
) -> tuple[FloatArray, list[ValueT]]:
    """Grow a tree of at most `max_nodes` nodes breadth first, and return it with each node's value.

    `split_node` takes a node's rows and value, and returns the split and both children's values, or None for a leaf.
    """
    rows_by_node, values, nodes = [rows], [root_value], []
    for node, node_rows in enumerate(rows_by_node):
        if len(rows_by_node) + 2 > max_nodes or (result := split_node(node_rows, values[node])) is None:
            nodes.append((0.0, 0.0, 0.0, 0))
            continue
        split, *child_values = result
        nodes.append((*split.condition, len(rows_by_node) - node))
        rows_by_node += [node_rows[split.mask], node_rows[~split.mask]]
        values += child_values
    return np.array(nodes, dtype=np.float64), values


@compile_kernel
def find_leaf(nodes: FloatArray, root: int, covariates: FloatArray) -> int:
    """Return the index of the leaf below node `root` that contains one customer's `covariates`."""
    node = root
    while nodes[node, CHILD_OFFSET_COLUMN]:
        value = covariates[int(nodes[node, COVARIATE_COLUMN])]
        value = MISSING_VALUE if np.isnan(value) else value
        is_satisfied = evaluate_condition(nodes[node, KIND_COLUMN], nodes[node, VALUE_COLUMN], value)
        node += int(nodes[node, CHILD_OFFSET_COLUMN]) + (0 if is_satisfied else 1)
    return node


@compile_kernel
def find_leaves(nodes: FloatArray, root: int, covariates: FloatArray) -> IntArray:
    """Apply `find_leaf` to each row of `covariates`."""
    leaves = np.empty(len(covariates), np.int64)
    for i in range(len(covariates)):
        leaves[i] = find_leaf(nodes, root, covariates[i])
    return leaves
