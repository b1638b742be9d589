"""One round of Algorithm 1. Zooming never changes that round's price, so it is deferred to the update step."""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.jit import compile_kernel
from tldp_core.policies.paper.partition.balls import (
    MAX_BALL_COUNT,
    ROOT_BALL,
    ROOT_RADIUS,
    Partition,
    ZoomingParameters,
    allocate_partition,
    compute_pre_index,
    compute_ucb_index,
    find_containing_balls,
    find_max_ucb_balls,
    find_relevant_balls,
    find_uncovered_ranges,
)
from tldp_core.policies.paper.partition.source_tree import ROOT_NODE, SourceTree, query_ball
from tldp_core.policies.paper.partition.space import (
    AXIS_MIDPOINT,
    count_prices_below,
    encode_coordinate,
    normalize_price,
)
from tldp_core.price_grid import PriceGrid
from tldp_core.random import draw_uniform

_NEIGHBOR_REFRESH_INTERVAL = 16
"""The number of a ball's target observations between updates of its `cached_neighbor`."""


class ZoomingModel(NamedTuple):
    """The arguments that `update_model` needs in addition to the observation."""

    partition: Partition
    source_tree: SourceTree
    parameters: ZoomingParameters


def compute_zooming_parameters(
    *, d: int, n_q: int, n_p: int, gamma: float, kappa: float, c_i: float, c_r: float
) -> ZoomingParameters:
    """Return the constants of equations 7, 11 and 12 for `d` covariates, a horizon of `n_q` and `n_p` source rows."""
    effective_source_size = (kappa * n_p) ** ((d + 3) / (d + 3 + gamma)) if kappa * n_p else 0.0
    n_q = max(n_q, 2)  # log(1) would make `min_radius` 0.
    effective_size = n_q + effective_source_size
    min_radius = c_r * (math.log(effective_size) / effective_size) ** (1 / (d + 3))
    return ZoomingParameters(math.log(max(n_q, effective_source_size)), min_radius, float(c_i))


def create_root_partition(source_tree: SourceTree, grid: PriceGrid) -> Partition:
    """Return one ball that contains every source row (line 2). Call `update_pre_indices` before using it."""
    partition = allocate_partition(source_tree.points.shape[1])
    partition.center[:, ROOT_BALL] = AXIS_MIDPOINT
    partition.radius[ROOT_BALL] = ROOT_RADIUS
    partition.index_range[:, ROOT_BALL] = 0, grid.size
    partition.source_count[ROOT_BALL] = partition.observation_count[ROOT_BALL] = len(source_tree.points)
    partition.reward_sum[ROOT_BALL] = source_tree.reward_sum[ROOT_NODE]
    partition.cached_neighbor[ROOT_BALL] = ROOT_BALL
    partition.size[0] = 1
    return partition


@compile_kernel
def select_price_index(
    partition: Partition, c_i: float, covariates: FloatArray, min_index: int, max_index: int, random_key: np.uint64
) -> int:
    """Return the price index for one request, from `min_index` to `max_index` inclusive (lines 5 to 7)."""
    containing_balls = find_containing_balls(partition, covariates)
    relevant_balls = find_relevant_balls(partition, containing_balls, min_index, max_index + 1)
    best_balls = find_max_ucb_balls(partition, c_i, relevant_balls)
    ball = best_balls[int(draw_uniform(random_key, 0) * len(best_balls))]
    start, stop = max(min_index, partition.index_range[0, ball]), min(max_index + 1, partition.index_range[1, ball])
    domain = find_uncovered_ranges(partition, containing_balls, partition.radius[ball], start, stop)
    price_count = 0
    for i in range(len(domain)):
        price_count += domain[i, 1] - domain[i, 0]
    offset, i = int(draw_uniform(random_key, 1) * price_count), 0
    while offset >= domain[i, 1] - domain[i, 0]:
        offset -= domain[i, 1] - domain[i, 0]
        i += 1
    return int(domain[i, 0] + offset)


@compile_kernel
def _assign_ball(partition: Partition, c_i: float, covariates: FloatArray, normalized_price: float) -> int:
    """Return the smallest ball that contains an observation. Ties go to the maximum index, then to the oldest."""
    radius, center_prices = partition.radius, partition.center[-1]
    balls = find_containing_balls(partition, covariates)
    min_radius, match_count = ROOT_RADIUS, 0
    for i in range(len(balls)):
        ball = balls[i]
        if radius[ball] <= min_radius and abs(normalized_price - center_prices[ball]) <= radius[ball]:
            if radius[ball] < min_radius:
                min_radius, match_count = radius[ball], 0
            balls[match_count] = ball
            match_count += 1
    return int(find_max_ucb_balls(partition, c_i, balls[:match_count])[0])


@compile_kernel
def _is_zoom_due(partition: Partition, parameters: ZoomingParameters, ball: int) -> bool:
    """Return the condition of line 8, with equations 10 and 11."""
    omega = np.ceil(parameters.log_term / partition.radius[ball] ** 2)
    required_count = 0.0 if omega < partition.source_count[ball] else omega
    target_count = partition.observation_count[ball] - partition.source_count[ball]
    return bool(target_count >= required_count and partition.radius[ball] >= 2 * parameters.min_radius)


@compile_kernel
def _add_child_ball(
    model: ZoomingModel, grid: PriceGrid, parent: int, covariates: FloatArray, normalized_price: float
) -> int:
    """Add and return a ball of half the radius of `parent`, centered on the observation (lines 9 and 10)."""
    partition, source_tree, parameters = model
    ball, radius = partition.size[0], partition.radius[parent] / 2
    center = np.full(len(covariates) + 1, normalized_price)
    for axis in range(len(center)):
        if axis < len(covariates):
            center[axis] = encode_coordinate(covariates[axis])
        partition.center[axis, ball] = center[axis]
    partition.radius[ball] = radius
    partition.index_range[0, ball] = count_prices_below(grid, normalized_price, -radius)
    partition.index_range[1, ball] = count_prices_below(grid, normalized_price, np.nextafter(radius, 1.0))
    source_count, reward_sum = query_ball(source_tree, center, radius)
    partition.source_count[ball] = partition.observation_count[ball] = source_count
    partition.reward_sum[ball] = reward_sum
    partition.pre_index[ball] = compute_pre_index(parameters, radius, partition.observation_count[ball], reward_sum)
    partition.cached_neighbor[ball] = parent
    partition.size[0] += 1
    return int(ball)


@compile_kernel
def update_model(model: ZoomingModel, grid: PriceGrid, covariates: FloatArray, price: float, reward: float) -> None:
    """Add one observation with a scaled `reward` (lines 8 to 15). A `price` outside the grid's range is ignored."""
    partition, _, parameters = model
    normalized_price = normalize_price(grid, price)
    if not 0 <= normalized_price <= 1:
        return
    ball = _assign_ball(partition, parameters.c_i, covariates, normalized_price)
    while partition.size[0] < MAX_BALL_COUNT and _is_zoom_due(partition, parameters, ball):
        ball = _add_child_ball(model, grid, ball, covariates, normalized_price)
    partition.observation_count[ball] += 1
    partition.reward_sum[ball] += reward
    partition.pre_index[ball] = compute_pre_index(
        parameters, partition.radius[ball], partition.observation_count[ball], partition.reward_sum[ball]
    )
    if (partition.observation_count[ball] - partition.source_count[ball]) % _NEIGHBOR_REFRESH_INTERVAL == 1:
        partition.cached_neighbor[ball] = compute_ucb_index(partition, parameters.c_i, ball, -np.inf)[1]
