"""The joint optimizer of a choice set, against exhaustive search and the closed-form optimum."""

import itertools

import numpy as np
import pytest

from tldp_core.price_grid import create_ladder_grid, create_step_grid
from tldp_core.pricing.choice_sets import IndexRanges, optimize_set_prices, restrict_to_preferred


def create_evaluator(valuations, sensitivities, costs):
    """Each parameter has the shape (sets, items, 1)."""

    def evaluate_candidates(prices):
        weights = np.exp((valuations - prices) * sensitivities)
        return prices - costs, weights / (1 + weights)

    return evaluate_candidates


def compute_page_values(evaluate_candidates, prices):
    unit_values, probabilities = evaluate_candidates(prices)
    weights = probabilities / (1 - probabilities)
    return (unit_values * weights).sum(axis=1) / (1 + weights.sum(axis=1))


def create_full_ranges(grid, shape, ratio):
    """Return the ranges of all ordered sequences of grid prices."""
    ranges = IndexRanges(np.zeros(shape, np.int64), np.full(shape, grid.size - 1))
    return restrict_to_preferred(grid, ranges, ranges, ratio)


@pytest.mark.parametrize("ratio", [0, 1, 1.25])
@pytest.mark.parametrize("grid", [create_step_grid(5, 1, 20), create_ladder_grid([4, 5, 8, 10, 12.5, 19, 30])])
def test_prices_match_exhaustive_search(grid, ratio):
    rng, shape = np.random.default_rng(0), (40, 3, 1)
    evaluate = create_evaluator(rng.uniform(5, 20, shape), rng.uniform(0.1, 1, shape), rng.uniform(0, 8, shape))
    prices = grid.get_prices(optimize_set_prices(grid, create_full_ranges(grid, shape[:2], ratio), ratio, evaluate))
    sequences = np.array(list(itertools.product(grid.get_prices(np.arange(grid.size)), repeat=3))).T
    sequences = sequences[:, (sequences[1:] >= ratio * sequences[:-1]).all(axis=0)]
    assert (prices[:, 1:] >= ratio * prices[:, :-1]).all()
    best_values = compute_page_values(evaluate, sequences[None]).max(axis=1)
    assert compute_page_values(evaluate, prices[..., None])[:, 0] == pytest.approx(best_values)


def test_equal_sensitivities_give_equal_markups_on_a_fine_grid():
    rng, grid, shape = np.random.default_rng(0), create_step_grid(0.01, 0.01, 10_000), (10, 20, 1)
    costs = rng.uniform(0, 30, shape)
    evaluate = create_evaluator(costs + rng.uniform(0, 10, shape), 0.25, costs)
    prices = grid.get_prices(optimize_set_prices(grid, create_full_ranges(grid, shape[:2], 0), 0, evaluate))[..., None]
    expected_markups = 4 + compute_page_values(evaluate, prices)
    assert np.abs((prices - costs)[..., 0] - expected_markups).max() < 0.011


def test_a_set_is_priced_independently_of_its_batch():
    rng, grid, shape = np.random.default_rng(1), create_step_grid(0.01, 0.01, 10_000), (8, 4, 1)
    parameters = rng.uniform(5, 20, shape), rng.uniform(0.1, 1, shape), rng.uniform(0, 8, shape)
    min_index = np.tile([800, 900, 1000, 1100], (8, 1))
    ranges = IndexRanges(min_index, min_index + 3 ** np.arange(1, 9)[:, None])
    indices = optimize_set_prices(grid, ranges, 1.1, create_evaluator(*parameters))
    for row in range(8):
        own_ranges = IndexRanges._make(bounds[row : row + 1] for bounds in ranges)
        evaluate = create_evaluator(*(values[row : row + 1] for values in parameters))
        assert (optimize_set_prices(grid, own_ranges, 1.1, evaluate)[0] == indices[row]).all()


def test_preferred_range_yields_only_to_the_order():
    grid = create_step_grid(0, 1, 101)
    allowed = IndexRanges(np.array([[10, 11, 20]]), np.array([[100, 100, 55]]))
    preferred = IndexRanges(np.array([[60, 15, 30]]), np.array([[70, 25, 90]]))
    assert np.array(restrict_to_preferred(grid, allowed, preferred, 1.1)).tolist() == [[[45, 50, 55]]] * 2
    assert np.array(restrict_to_preferred(grid, allowed, preferred, 0)).tolist() == [[[60, 15, 30]], [[70, 25, 55]]]
