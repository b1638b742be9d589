"""The active balls, their domains (equation 6) and their index (equations 7 to 9).

The paper's "index" is an upper confidence bound on a ball's reward, and is named `ucb_index` here. A variable named
`ball` is a column index into `Partition`; balls are in creation order.
"""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.jit import compile_kernel
from tldp_core.policies.paper.partition.space import encode_coordinate

MAX_BALL_COUNT = 20_000
"""A partition of this size still updates its statistics, but creates no more balls."""
ROOT_BALL = 0
ROOT_RADIUS = 0.5
_VECTORIZED_AXIS_COUNT = 5
"""The number of axes on which `find_containing_balls` tests every ball, before it filters the remaining ones."""


class Partition(NamedTuple):
    """The active balls, one per column. Columns from `size[0]` on are allocated, but not resident until written.

    Attributes:
        center: Shape (axes, balls).
        radius: A power of 1/2.
        index_range: Shape (2, balls): the start and the exclusive stop of the price indices in the ball.
        source_count: The number of source rows in the ball.
        observation_count: `source_count` plus the number of target observations assigned to the ball.
        reward_sum: The sum of the scaled rewards of those observations.
        pre_index: The value of equation 9.
        cached_neighbor: A recent minimiser of equation 8. It prunes searches and never changes a result.
        size: The number of active balls, in a one-element array so that kernels can update it.
    """

    center: FloatArray
    radius: FloatArray
    index_range: IntArray
    source_count: FloatArray
    observation_count: FloatArray
    reward_sum: FloatArray
    pre_index: FloatArray
    cached_neighbor: IntArray
    size: IntArray


class ZoomingParameters(NamedTuple):
    """The constants of Algorithm 1 for one horizon.

    Attributes:
        log_term: The logarithm in equations 7 and 11.
        min_radius: The radius of equation 12.
        c_i: The index constant of equations 8 and 9.
    """

    log_term: float
    min_radius: float
    c_i: float


def allocate_partition(axis_count: int) -> Partition:
    """Return an empty partition of `axis_count` dimensions, with capacity for `MAX_BALL_COUNT` balls."""
    return Partition(
        center=np.empty((axis_count, MAX_BALL_COUNT)),
        radius=np.empty(MAX_BALL_COUNT),
        index_range=np.empty((2, MAX_BALL_COUNT), np.int64),
        source_count=np.empty(MAX_BALL_COUNT),
        observation_count=np.empty(MAX_BALL_COUNT),
        reward_sum=np.empty(MAX_BALL_COUNT),
        pre_index=np.empty(MAX_BALL_COUNT),
        cached_neighbor=np.empty(MAX_BALL_COUNT, np.int64),
        size=np.zeros(1, np.int64),
    )


@compile_kernel
def compute_pre_index(
    parameters: ZoomingParameters, radius: float, observation_count: float, reward_sum: float
) -> float:
    """Return equation 9, with the confidence radius of equation 7; infinity if `observation_count` is 0."""
    if not observation_count:
        return np.inf
    confidence_radius = 2 * math.sqrt(parameters.log_term / observation_count)
    return reward_sum / observation_count + parameters.c_i * radius + confidence_radius


@compile_kernel
def update_pre_indices(partition: Partition, parameters: ZoomingParameters) -> None:
    """Recompute the `pre_index` of every ball under `parameters`."""
    for ball in range(partition.size[0]):
        partition.pre_index[ball] = compute_pre_index(
            parameters, partition.radius[ball], partition.observation_count[ball], partition.reward_sum[ball]
        )


@compile_kernel
def find_containing_balls(partition: Partition, covariates: FloatArray) -> IntArray:
    """Return the balls that contain `covariates` at some price, in ascending order. The root is always included."""
    center, radius, ball_count = partition.center, partition.radius, partition.size[0]
    # The first axes are scanned without branches, so that the compiler can use SIMD instructions.
    is_containing, vectorized_axis_count = np.ones(ball_count, np.bool_), min(len(covariates), _VECTORIZED_AXIS_COUNT)
    for axis in range(vectorized_axis_count):
        coordinate, axis_centers = encode_coordinate(covariates[axis]), center[axis]
        for ball in range(ball_count):
            is_containing[ball] &= abs(axis_centers[ball] - coordinate) <= radius[ball]
    matches, match_count = np.empty(ball_count, np.int64), 1
    matches[0] = ROOT_BALL
    for ball in range(1, ball_count):
        matches[match_count] = ball
        match_count += is_containing[ball]
    for axis in range(vectorized_axis_count, len(covariates)):
        coordinate, candidate_count, match_count = encode_coordinate(covariates[axis]), match_count, 1
        for i in range(1, candidate_count):
            ball = matches[match_count] = matches[i]
            match_count += abs(center[axis, ball] - coordinate) <= radius[ball]
    return matches[:match_count]


@compile_kernel
def find_uncovered_ranges(partition: Partition, balls: IntArray, radius: float, start: int, stop: int) -> IntArray:
    """Return the price indices in [`start`, `stop`) that are in none of `balls` smaller than `radius` (equation 6).

    The result has one row of (start, exclusive stop) per contiguous range, in ascending order.
    """
    radii, index_range = partition.radius, partition.index_range
    ranges, range_count = np.empty((len(balls) + 1, 2), np.int64), 1
    ranges[0, 0], ranges[0, 1] = start, stop
    for ball in balls:
        if radii[ball] >= radius:
            continue
        if not range_count:
            break
        ball_start, ball_stop = index_range[0, ball], index_range[1, ball]
        for i in range(range_count - 1, -1, -1):
            range_start, range_stop = ranges[i, 0], ranges[i, 1]
            if ball_stop <= range_start or range_stop <= ball_start or ball_start == ball_stop:
                continue
            if range_start < ball_start and ball_stop < range_stop:
                for j in range(range_count, i, -1):
                    ranges[j, 0], ranges[j, 1] = ranges[j - 1, 0], ranges[j - 1, 1]
                ranges[i, 1], ranges[i + 1, 0] = ball_start, ball_stop
                range_count += 1
            elif range_start < ball_start:
                ranges[i, 1] = ball_start
            elif ball_stop < range_stop:
                ranges[i, 0] = ball_stop
            else:
                range_count -= 1
                for j in range(i, range_count):
                    ranges[j, 0], ranges[j, 1] = ranges[j + 1, 0], ranges[j + 1, 1]
    return ranges[:range_count]


@compile_kernel
def find_relevant_balls(partition: Partition, balls: IntArray, start: int, stop: int) -> IntArray:
    """Return those of `balls` whose domain has a price index in [`start`, `stop`), in the same order (line 5)."""
    radii, index_range = partition.radius, partition.index_range
    is_relevant = np.zeros(len(balls), np.bool_)
    radius = ROOT_RADIUS
    for ball in balls:
        radius = min(radius, radii[ball])
    while radius <= ROOT_RADIUS:
        ranges = find_uncovered_ranges(partition, balls, radius, start, stop)
        if not len(ranges):
            break
        for i, ball in enumerate(balls):
            if radii[ball] == radius:
                for j in range(len(ranges)):
                    is_relevant[i] |= max(ranges[j, 0], index_range[0, ball]) < min(ranges[j, 1], index_range[1, ball])
        radius *= 2
    return balls[is_relevant]


@compile_kernel
def _compute_neighbor_bound(center: FloatArray, pre_index: FloatArray, c_i: float, ball: int, neighbor: int) -> float:
    """Return the term for `neighbor` inside the minimum of equation 8."""
    # Different levels of a category are at distance 1 from each other, and at `ROOT_RADIUS` from the root's center.
    max_distance = ROOT_RADIUS if ball == ROOT_BALL or neighbor == ROOT_BALL else 1.0
    distance = 0.0
    for axis in range(len(center)):
        distance = max(distance, abs(center[axis, ball] - center[axis, neighbor]))
    return float(pre_index[neighbor] + c_i * min(distance, max_distance))


@compile_kernel
def compute_ucb_index(partition: Partition, c_i: float, ball: int, cutoff: float) -> tuple[float, int]:
    """Return equation 8 for `ball`, and the neighbor that attains its minimum.

    The search stops as soon as the value is below `cutoff`, in which case the result is only an upper bound.
    """
    center, pre_index, radius_term = partition.center, partition.pre_index, c_i * partition.radius[ball]
    best_neighbor, center_prices = partition.cached_neighbor[ball], center[-1]
    min_bound = _compute_neighbor_bound(center, pre_index, c_i, ball, best_neighbor)
    for neighbor in range(partition.size[0]):
        # The distance on the price axis is a cheap lower bound on the full distance.
        price_distance = min(abs(center_prices[neighbor] - center_prices[ball]), ROOT_RADIUS)
        if pre_index[neighbor] + c_i * price_distance < min_bound:
            bound = _compute_neighbor_bound(center, pre_index, c_i, ball, neighbor)
            if bound < min_bound:
                min_bound, best_neighbor = bound, neighbor
                if radius_term + min_bound < cutoff:
                    break
    return radius_term + min_bound, best_neighbor


@compile_kernel
def find_max_ucb_balls(partition: Partition, c_i: float, balls: IntArray) -> IntArray:
    """Return those of `balls` that have the maximum value of equation 8, in the same order."""
    if len(balls) == 1:
        return balls
    center, pre_index, radius = partition.center, partition.pre_index, partition.radius
    cached_neighbor = partition.cached_neighbor
    # Any neighbor gives an upper bound on a ball's index, so most balls are pruned without a search.
    ucb_indices, first_candidate = np.empty(len(balls)), 0
    for i, ball in enumerate(balls):
        cached_bound = _compute_neighbor_bound(center, pre_index, c_i, ball, cached_neighbor[ball])
        ucb_indices[i] = c_i * radius[ball] + min(pre_index[ball], cached_bound)
        if ucb_indices[i] > ucb_indices[first_candidate]:
            first_candidate = i
    max_ucb = ucb_indices[first_candidate] = compute_ucb_index(partition, c_i, balls[first_candidate], -np.inf)[0]
    for i, ball in enumerate(balls):
        if i != first_candidate and ucb_indices[i] >= max_ucb:
            ucb_indices[i] = compute_ucb_index(partition, c_i, ball, max_ucb)[0]
            max_ucb = max(max_ucb, ucb_indices[i])
    maximizers: IntArray = balls[ucb_indices == max_ucb]
    return maximizers
