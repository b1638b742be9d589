"""Counter-based random numbers. A draw depends only on a seed and a quote's ordinal, so pricing mutates no state."""

import math

import numpy as np

from tldp_core.arrays import IntArray, KeyArray
from tldp_core.jit import compile_kernel


@compile_kernel
def _compute_splitmix64(state: np.uint64, output_index: int) -> np.uint64:
    """Return output `output_index` of the SplitMix64 generator (Steele, Lea and Flood 2014)."""
    bits = state + np.uint64(output_index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compile_kernel
def create_random_keys(seed: int, first_ordinal: int, count: int) -> KeyArray:
    """Return one random key for each of the `count` quotes whose ordinals start at `first_ordinal`."""
    stream = _compute_splitmix64(np.uint64(seed), 0)
    keys = np.empty(count, np.uint64)
    for i in range(count):
        keys[i] = _compute_splitmix64(stream, first_ordinal + i)
    return keys


@compile_kernel
def draw_uniform(key: np.uint64, draw_index: int) -> float:
    """Return draw `draw_index` of `key`, uniform in [0, 1)."""
    return float(_compute_splitmix64(np.uint64(key), draw_index) >> np.uint64(11)) * 2.0**-53


@compile_kernel
def draw_normal(key: np.uint64, draw_index: int) -> float:
    """Return a standard normal variate from the uniform draws `2 * draw_index` and `2 * draw_index + 1` of `key`."""
    radius = math.sqrt(-2 * math.log(1 - draw_uniform(key, 2 * draw_index)))
    return radius * math.cos(2 * math.pi * draw_uniform(key, 2 * draw_index + 1))


def sample_row_indices(row_count: int, max_rows: int) -> IntArray:
    """Return the sorted indices of a reproducible random sample of at most `max_rows` out of `row_count` rows."""
    if row_count <= max_rows:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_rows, replace=False))
