"""Scaling of rewards to the range [0, 1] that TLDP and its baselines assume.

A reward scale is one array, so that kernels can update it in place. It contains the reward that maps to 1, the
number of rewards that this estimate is based on, and the largest of their magnitudes in descending order.
"""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.types import Z_SCORE_90, DemandCurve
from tldp_core.jit import compile_kernel
from tldp_core.policies.base import PolicyConfig

REWARD_MAX_INDEX, _SAMPLE_COUNT_INDEX, _MAGNITUDES_START = 0, 1, 2
_MAX_SCALED_REWARD = 3.0
"""Scaled rewards are clipped to this magnitude, which bounds the influence of an outlier on a mean."""
_REWARD_MAX_QUANTILE = 0.98
"""The reward that maps to 1 is this quantile of the nonzero magnitudes, rounded down so that it is not the maximum."""
_CALIBRATION_SAMPLE_SIZE = 200
"""Without source rewards, the scale is estimated online and is fixed after this many nonzero rewards."""
_MAX_REWARD_STD = 0.5
"""The maximum standard deviation of a variable in [0, 1]."""
_MIN_MARGIN_FRACTION = 0.1
"""The lower bound on the divisor in `convert_to_demand_curve`, as a fraction of the maximum margin or price range."""


def create_reward_scale(config: PolicyConfig, source_rewards: FloatArray) -> FloatArray:
    """Return the scale from `reward_max`, a `purchase` market's maximum margin or `source_rewards`, in that order.

    If none of them applies, `calibrate_and_scale_reward` estimates the scale online.
    """
    magnitude_count = _CALIBRATION_SAMPLE_SIZE - int(_REWARD_MAX_QUANTILE * (_CALIBRATION_SAMPLE_SIZE - 1))
    scale = np.zeros(_MAGNITUDES_START + magnitude_count)
    scale[[REWARD_MAX_INDEX, _SAMPLE_COUNT_INDEX]] = np.inf, _CALIBRATION_SAMPLE_SIZE
    if config.constants.reward_max is not None:
        scale[REWARD_MAX_INDEX] = config.constants.reward_max
    elif config.outcome_type == "purchase" and config.price_grid.max_price > config.default_cost:
        scale[REWARD_MAX_INDEX] = config.price_grid.max_price - config.default_cost
    elif np.count_nonzero(source_rewards) > 1:
        magnitudes = np.abs(source_rewards[source_rewards != 0])
        scale[REWARD_MAX_INDEX] = np.quantile(magnitudes, _REWARD_MAX_QUANTILE, method="lower")
    else:
        scale[_SAMPLE_COUNT_INDEX] = 0
    return scale


def scale_rewards(scale: FloatArray, rewards: FloatArray) -> FloatArray:
    """Return `rewards` scaled and clipped, without updating `scale`."""
    scaled_rewards: FloatArray = np.clip(rewards / scale[REWARD_MAX_INDEX], -_MAX_SCALED_REWARD, _MAX_SCALED_REWARD)
    return scaled_rewards


@compile_kernel
def calibrate_and_scale_reward(scale: FloatArray, reward: float) -> float:
    """Update `scale` with `reward` if calibration is incomplete, then return `reward` scaled and clipped."""
    if scale[_SAMPLE_COUNT_INDEX] < _CALIBRATION_SAMPLE_SIZE and reward != 0:
        magnitude = abs(reward)
        for i in range(_MAGNITUDES_START, len(scale)):
            if magnitude > scale[i]:
                magnitude, scale[i] = scale[i], magnitude
        previous_count = int(scale[_SAMPLE_COUNT_INDEX])
        if previous_count:
            quantile_rank = previous_count - int(_REWARD_MAX_QUANTILE * previous_count)
            scale[REWARD_MAX_INDEX] = scale[_MAGNITUDES_START + quantile_rank]
        scale[_SAMPLE_COUNT_INDEX] += 1
    return float(min(max(reward / scale[REWARD_MAX_INDEX], -_MAX_SCALED_REWARD), _MAX_SCALED_REWARD))


def convert_to_demand_curve(
    config: PolicyConfig, scale: FloatArray, unit_margins: FloatArray, mean_rewards: FloatArray, half_widths: FloatArray
) -> DemandCurve:
    """Return the demand implied by the scaled rewards `mean_rewards` ± `half_widths` at each of `unit_margins`."""
    reward_max = scale[REWARD_MAX_INDEX] if np.isfinite(scale[REWARD_MAX_INDEX]) else 1.0
    rewards = reward_max * np.array([mean_rewards, mean_rewards - half_widths, mean_rewards + half_widths])
    if config.outcome_type == "revenue":
        return DemandCurve(*rewards)
    # Rewards are pooled over nearby prices, so reward / margin diverges as the margin approaches 0.
    grid = config.price_grid
    min_margin = _MIN_MARGIN_FRACTION * max(grid.max_price - config.default_cost, grid.max_price - grid.min_price)
    max_demand = 1 if config.outcome_type == "purchase" else None
    return DemandCurve(*np.clip(rewards / np.maximum(unit_margins, min_margin or 1.0), 0, max_demand))


def compute_margin_of_error(observation_counts: FloatArray) -> FloatArray:
    """Return the worst-case half-width of a 90% interval for the mean of `observation_counts` rewards in [0, 1]."""
    return Z_SCORE_90 * _MAX_REWARD_STD / np.sqrt(np.maximum(observation_counts, 1))
