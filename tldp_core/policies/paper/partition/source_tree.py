"""Equation 5, the count and the reward sum of the source rows in a ball, from a k-d tree with per-node sums."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.jit import compile_kernel

ROOT_NODE = 1
_LEAF_SIZE = 32


class SourceTree(NamedTuple):
    """A complete binary tree over the source rows. Node `i` is split at its median into nodes `2i` and `2i + 1`.

    Attributes:
        points: Shape (rows, axes), ordered so that the rows of each node are contiguous.
        rewards: The scaled reward of each row.
        row_range: Shape (nodes, 2): each node's start row and exclusive stop row.
        bounding_box: Shape (nodes, 2, axes): each node's minimum and maximum coordinates.
        reward_sum: The sum of `rewards` in each node.
    """

    points: FloatArray
    rewards: FloatArray
    row_range: IntArray
    bounding_box: FloatArray
    reward_sum: FloatArray


def build_source_tree(points: FloatArray, rewards: FloatArray) -> SourceTree:
    """Return the tree over `points`, of shape (rows, axes), with one entry of `rewards` per row."""
    if len(points) > _LEAF_SIZE:
        from scipy.spatial import KDTree  # Slow to import, and unused in a market with no source.

        row_order = KDTree(points, leafsize=_LEAF_SIZE, compact_nodes=False).indices
        points, rewards = points.take(row_order, axis=0), rewards[row_order]
    node_count = 2 << (len(points) // _LEAF_SIZE).bit_length()
    tree = SourceTree(
        points,
        rewards,
        row_range=np.zeros((node_count, 2), np.int64),
        bounding_box=np.zeros((node_count, 2, points.shape[1])),
        reward_sum=np.zeros(node_count),
    )
    _aggregate_nodes(tree)
    return tree


@compile_kernel
def _aggregate_nodes(tree: SourceTree) -> None:
    """Fill `row_range` top-down, then `bounding_box` and `reward_sum` bottom-up."""
    points, rewards, row_range, bounding_box, reward_sum = tree
    leaf_count = len(row_range) // 2
    row_range[ROOT_NODE, 1] = len(points)
    for node in range(ROOT_NODE, leaf_count):
        left, right = 2 * node, 2 * node + 1
        row_range[left, 0], row_range[right, 1] = row_range[node, 0], row_range[node, 1]
        row_range[left, 1] = row_range[right, 0] = (row_range[node, 0] + row_range[node, 1]) // 2
    bounding_box[:, 0], bounding_box[:, 1] = np.inf, -np.inf
    for node in range(2 * leaf_count - 1, 0, -1):
        if node >= leaf_count:
            for row in range(row_range[node, 0], row_range[node, 1]):
                reward_sum[node] += rewards[row]
                for axis in range(points.shape[1]):
                    bounding_box[node, 0, axis] = min(bounding_box[node, 0, axis], points[row, axis])
                    bounding_box[node, 1, axis] = max(bounding_box[node, 1, axis], points[row, axis])
        else:
            left, right = 2 * node, 2 * node + 1
            reward_sum[node] = reward_sum[left] + reward_sum[right]
            for axis in range(points.shape[1]):
                bounding_box[node, 0, axis] = min(bounding_box[left, 0, axis], bounding_box[right, 0, axis])
                bounding_box[node, 1, axis] = max(bounding_box[left, 1, axis], bounding_box[right, 1, axis])


@compile_kernel
def query_ball(tree: SourceTree, center: FloatArray, radius: float) -> tuple[int, float]:
    """Return the count and the reward sum of the rows in the closed ball of `radius` around `center`."""
    points, rewards, row_range, bounding_box, node_reward_sum = tree
    row_count, reward_sum = 0, 0.0
    node_stack = [ROOT_NODE]
    while node_stack:
        node = node_stack.pop()
        intersects_ball = is_contained = True
        for axis in range(len(center)):
            min_offset = bounding_box[node, 0, axis] - center[axis]
            max_offset = bounding_box[node, 1, axis] - center[axis]
            is_contained &= min_offset >= -radius and max_offset <= radius
            if min_offset > radius or max_offset < -radius:
                intersects_ball = False
                break
        if not intersects_ball:
            continue
        if is_contained:
            row_count += row_range[node, 1] - row_range[node, 0]
            reward_sum += node_reward_sum[node]
        elif 2 * node < len(row_range):
            node_stack.append(2 * node)
            node_stack.append(2 * node + 1)
        else:
            for row in range(row_range[node, 0], row_range[node, 1]):
                for axis in range(len(center)):
                    if abs(points[row, axis] - center[axis]) > radius:
                        break
                else:
                    row_count += 1
                    reward_sum += rewards[row]
    return row_count, reward_sum
