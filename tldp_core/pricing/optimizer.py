"""The one price optimizer: a grid search with bisection refinement, under each model of a demand estimator."""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, Float32Array, FloatArray, IntArray, KeyArray
from tldp_core.demand.context import append_context
from tldp_core.demand.estimator import OUTCOME_BOUNDS, DemandEstimator
from tldp_core.demand.item_effects import EFFECT_COUNT, ITEM_PREDICTORS
from tldp_core.demand.model import FittedModel
from tldp_core.demand.prediction import (
    CustomerBuffers,
    KernelModel,
    KernelOffers,
    allocate_customer_buffers,
    compute_predictors,
    compute_sample_deviation,
    create_kernel_offers,
    load_customer,
    predict_mean,
)
from tldp_core.demand.response_curves import PREDICTOR_COUNT, ResponseCurve
from tldp_core.jit import compile_kernel
from tldp_core.offers import Offers
from tldp_core.price_grid import PriceGrid, find_nearest_index, get_price
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.exploration import Exploration, compute_exploration
from tldp_core.pricing.objective import compute_unit_value
from tldp_core.pricing.price_support import PriceSupport, find_supported_range
from tldp_core.random import draw_normal, draw_uniform

_COARSE_POINT_COUNT, _REVENUE_POINT_COUNT = 24, 48
"""The points of the coarse search. A revenue curve can have narrow peaks."""
_BISECTION_COUNT = 7
_MIN_DEMAND = 1e-12
"""A floor on sampled demand, so that a higher margin still wins where the demand is zero."""
_MIN_MARGIN_SHARE, _MIN_UNIT_REVENUE = 0.3, 1e-12
_MEMBER_DRAW, _SAMPLE_DRAW, _SIGN_DRAW, _PROBE_PRICE_DRAW, _PROBE_DRAW = range(5)
"""The indices of a request's random draws."""
_FIRST_ITEM_DRAW = 3
"""The index of the first normal draw, which uses two uniform draws after those above."""
_OPTIMAL, _SAMPLED = range(2)
"""The two searches: under the posterior mean, and under a posterior sample."""


class _Assignment(NamedTuple):
    """A model prices the requests whose member draw is in [`min_draw`, `max_draw`), with this averaging `weight`."""

    min_draw: float
    max_draw: float
    weight: float
    exploration: Exploration


class _Requests(NamedTuple):
    """The columns of a `PricingBatch` that the search reads, with each request's price unit and support limits."""

    unit_cost: FloatArray
    revenue_factor: FloatArray
    quadratic_factor: FloatArray
    min_index: IntArray
    max_index: IntArray
    random_key: KeyArray
    price_unit: FloatArray
    limits: FloatArray


class _Search(NamedTuple):
    """One request's search. `octaves` is log2 of the ratio of the extreme prices, or 0 for a linear spacing."""

    min_index: int
    max_index: int
    octaves: float
    reference_price: float
    relative_cost: float
    revenue_factor: float
    quadratic_factor: float
    sample: int
    sample_scale: float


class PriceOptimizer:
    """Selects grid prices within a price support. The estimator's `spec` must span the allowed prices.

    With exploration, each request is priced by one member, drawn by weight, under a posterior sample. Without
    it, each request gets the weighted mean of all members' optimal prices, and `random_key` has no effect.
    """

    def __init__(
        self, estimator: DemandEstimator, grid: PriceGrid, support: PriceSupport, *, explores: bool = True
    ) -> None:
        self._grid, self._support, self._spec = grid, support, estimator.spec
        weights = estimator.member_weights
        cumulative_weights = np.cumsum([0, *weights])
        draw_bounds = (cumulative_weights / cumulative_weights[-1]).tolist()
        self._assigned_models: list[tuple[FittedModel, KernelModel, _Assignment]] = []
        for index in np.flatnonzero(weights).tolist():
            model = estimator.members[index].model
            if explores:
                assignment = _Assignment(
                    draw_bounds[index],
                    draw_bounds[index + 1],
                    1.0,
                    compute_exploration(model, estimator.spec.min_relative_price),
                )
            else:
                assignment = _Assignment(0.0, 1.0, float(weights[index]), Exploration())
            self._assigned_models.append((model, estimator.kernel_models[index], assignment))

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        """Return the optimal and the explored price index of each request in `batch`."""
        offers, indices = batch.offers, np.zeros((2, len(batch.random_key)))
        covariates, price_units = append_context(offers), self._spec.get_price_units(offers)
        limits = self._support.find_limits(covariates, offers.item_key, self._spec)
        requests = _Requests(*batch.objective, batch.min_index, batch.max_index, batch.random_key, price_units, limits)
        for model, kernel_model, assignment in self._assigned_models:
            kernel_offers = create_kernel_offers(model, covariates, offers.item_key)
            _accumulate_price_indices(kernel_model, assignment, self._grid, kernel_offers, requests, indices)
        return PriceDecision(*np.rint(indices).astype(np.int64))

    def sample_demand(self, offers: Offers, prices: FloatArray, random_key: KeyArray) -> FloatArray:
        """Return the curves from which `select_prices` would price `offers`, at `prices` of shape (offers, prices)."""
        covariates, demand = append_context(offers), np.zeros(prices.shape)
        relative_prices = np.ascontiguousarray(prices / self._spec.get_price_units(offers)[:, None])
        for model, kernel_model, assignment in self._assigned_models:
            kernel_offers = create_kernel_offers(model, covariates, offers.item_key)
            means, is_assigned = _sample_means(kernel_model, assignment, kernel_offers, relative_prices, random_key)
            demand[is_assigned] += assignment.weight * (model.outcome_center + model.outcome_scale * means[is_assigned])
        return np.clip(demand * self._spec.get_outcome_units(offers)[:, None], *OUTCOME_BOUNDS[self._spec.outcome_type])

    def find_supported_prices(self, offers: Offers) -> tuple[FloatArray, FloatArray]:
        """Return the lowest and the highest price of each offer's trust region, within the market's range."""
        limits = self._support.find_limits(append_context(offers), offers.item_key, self._spec)
        lowest, highest = np.clip(limits[:, 2:].T, self._spec.min_relative_price, 1) * self._spec.get_price_units(
            offers
        )
        return lowest, highest


@compile_kernel
def _draw_deviations(
    model: KernelModel,
    exploration: Exploration,
    design: Float32Array,
    item_factors: FloatArray,
    key: np.uint64,
    deviations: FloatArray,
) -> tuple[int, float]:
    """Write a posterior sample's deviation of each predictor into `deviations`, and return its index and its scale.

    `item_factors` has one entry for an offer with an item, and otherwise none.
    """
    sample = int(draw_uniform(key, _SAMPLE_DRAW) * len(model.coefficient_samples))
    compute_predictors(model.terms, model.coefficient_samples[sample].astype(np.float64), design, deviations)
    for column in range(EFFECT_COUNT * len(item_factors)):
        normal = exploration.item_factor * draw_normal(key, _FIRST_ITEM_DRAW + column)
        for effect, predictor in enumerate(ITEM_PREDICTORS):
            deviations[predictor] += item_factors[0, effect, column] * normal
    return sample, exploration.sample_scale * (1 if draw_uniform(key, _SIGN_DRAW) < 0.5 else -1)


@compile_kernel
def _sample_means(
    model: KernelModel, assignment: _Assignment, offers: KernelOffers, prices: FloatArray, random_key: KeyArray
) -> tuple[FloatArray, BoolArray]:
    """Return the sampled standardised means at the relative `prices`, and the mask of the offers of `assignment`."""
    customer, deviations = allocate_customer_buffers(), np.empty(PREDICTOR_COUNT)
    means, is_assigned = np.zeros(prices.shape), np.zeros(len(prices), np.bool_)
    for i, key in enumerate(random_key):
        is_assigned[i] = assignment.min_draw <= draw_uniform(key, _MEMBER_DRAW) < assignment.max_draw
        if not is_assigned[i]:
            continue
        design, item_factors = load_customer(model, offers, i, customer), offers.item_factors[i : i + 1]
        sample, scale = _draw_deviations(model, assignment.exploration, design, item_factors, key, deviations)
        for k in range(prices.shape[1]):
            mean = predict_mean(model, customer, prices[i, k])
            deviation = compute_sample_deviation(customer.gradient, deviations, model.shape_table_samples, sample)
            means[i, k] = mean + scale * deviation
    return means, is_assigned


@compile_kernel
def _find_candidate_index(grid: PriceGrid, search: _Search, position: float) -> int:
    """Return the price index at `position` in [0, 1] of the search range."""
    min_price = get_price(grid, search.min_index)
    price = min_price + position * (get_price(grid, search.max_index) - min_price)
    if search.octaves:
        # The geometric mean of a linear and a logarithmic spacing also resolves a low optimum in a wide range.
        price = math.sqrt(max(price, 0.0) * min_price * np.exp2(position * search.octaves))
    return find_nearest_index(grid, price, search.min_index, search.max_index)


@compile_kernel
def _evaluate_price(
    model: KernelModel, customer: CustomerBuffers, deviations: FloatArray, search: _Search, price: float
) -> tuple[float, float]:
    """Return the objective at `price` under the posterior mean and under the search's posterior sample."""
    relative_price = price / search.reference_price
    mean = predict_mean(model, customer, relative_price)
    sampled_mean = mean
    if search.sample_scale:
        deviation = compute_sample_deviation(customer.gradient, deviations, model.shape_table_samples, search.sample)
        sampled_mean += search.sample_scale * deviation
    if model.curve >= ResponseCurve.CUBIC:
        return mean, sampled_mean
    unit_value = compute_unit_value(
        relative_price, search.relative_cost, search.revenue_factor, search.quadratic_factor
    )
    return unit_value * max(mean, _MIN_DEMAND), unit_value * max(sampled_mean, _MIN_DEMAND)


@compile_kernel
def _search_prices(
    model: KernelModel, customer: CustomerBuffers, deviations: FloatArray, grid: PriceGrid, search: _Search
) -> tuple[int, int]:
    """Return the best price index of the `_OPTIMAL` and of the `_SAMPLED` search, which share their coarse points."""
    point_count = search.max_index - search.min_index + 1
    is_exhaustive = point_count <= _REVENUE_POINT_COUNT
    if not is_exhaustive:
        point_count = _REVENUE_POINT_COUNT if model.curve >= ResponseCurve.CUBIC else _COARSE_POINT_COUNT
    best_indices, best_values, best_positions = np.full(2, search.min_index), np.full(2, -math.inf), np.zeros(2)
    for point in range(point_count):
        position = point / max(point_count - 1, 1)
        index = search.min_index + point if is_exhaustive else _find_candidate_index(grid, search, position)
        values = _evaluate_price(model, customer, deviations, search, get_price(grid, index))
        for goal in range(2):
            if values[goal] > best_values[goal]:
                best_indices[goal], best_values[goal], best_positions[goal] = index, values[goal], position
    goal_count = 2 if search.sample_scale else 1
    for goal in range(0 if is_exhaustive else goal_count):
        for bisection in range(_BISECTION_COUNT):
            center = best_positions[goal]
            for direction in (0.5, -0.5):
                position = center + direction * 0.5**bisection / (point_count - 1)
                index = _find_candidate_index(grid, search, position)
                if index == best_indices[goal]:
                    continue
                value = _evaluate_price(model, customer, deviations, search, get_price(grid, index))[goal]
                if value > best_values[goal]:
                    best_indices[goal], best_values[goal], best_positions[goal] = index, value, position
                    break
    return best_indices[_OPTIMAL], best_indices[goal_count - 1]


@compile_kernel
def _accumulate_price_indices(
    model: KernelModel,
    assignment: _Assignment,
    grid: PriceGrid,
    offers: KernelOffers,
    batch: _Requests,
    indices: FloatArray,
) -> None:
    """Add the weighted price indices of the requests assigned to `model` to `indices`, of shape (2, requests)."""
    customer, deviations = allocate_customer_buffers(), np.empty(PREDICTOR_COUNT)
    _, is_cold_start, probe_budget, _, price_test_rate, test_distance = assignment.exploration
    for i in range(len(batch.random_key)):
        key, price_unit = batch.random_key[i], batch.price_unit[i]
        if not assignment.min_draw <= draw_uniform(key, _MEMBER_DRAW) < assignment.max_draw:
            continue
        # The request's own bounds take precedence over the support.
        min_index, max_index = find_supported_range(grid, batch.limits[i], price_unit)
        min_index = min(max(min_index, batch.min_index[i]), batch.max_index[i])
        max_index = min(max(max_index, batch.min_index[i]), batch.max_index[i])
        if is_cold_start:
            # A triangular distribution, because prices near the ends of the range are seldom optimal.
            position = (draw_uniform(key, _SAMPLE_DRAW) + draw_uniform(key, _SIGN_DRAW)) / 2
            indices[:, i] += assignment.weight * (min_index + int(position * (max_index - min_index + 1)))
            continue
        design, item_factors = load_customer(model, offers, i, customer), offers.item_factors[i : i + 1]
        sample, sample_scale = _draw_deviations(model, assignment.exploration, design, item_factors, key, deviations)
        min_price, max_price = get_price(grid, min_index), get_price(grid, max_index)
        search = _Search(
            min_index=min_index,
            max_index=max_index,
            octaves=math.log2(max_price / min_price) if model.curve < ResponseCurve.CUBIC and min_price > 0 else 0.0,
            reference_price=price_unit,
            relative_cost=batch.unit_cost[i] / price_unit,
            revenue_factor=batch.revenue_factor[i],
            quadratic_factor=batch.quadratic_factor[i] * price_unit,
            sample=sample,
            sample_scale=sample_scale,
        )
        optimal_index, sampled_index = _search_prices(model, customer, deviations, grid, search)
        if probe_budget:
            # Inverse-gap weighting: a random price is quoted less often the more it appears to lose.
            probe_index = _find_candidate_index(grid, search, draw_uniform(key, _PROBE_PRICE_DRAW))
            best_value = _evaluate_price(model, customer, deviations, search, get_price(grid, sampled_index))[_SAMPLED]
            probe_value = _evaluate_price(model, customer, deviations, search, get_price(grid, probe_index))[_SAMPLED]
            if draw_uniform(key, _PROBE_DRAW) * (probe_budget + best_value - probe_value) < probe_budget:
                sampled_index = probe_index
        elif draw_uniform(key, _PROBE_DRAW) < price_test_rate:
            # Where the margin is thin, the same move costs more.
            optimal_price = get_price(grid, optimal_index)
            unit_revenue = max(batch.revenue_factor[i] * optimal_price, _MIN_UNIT_REVENUE)
            margin_share = min(max(1 - batch.unit_cost[i] / unit_revenue, _MIN_MARGIN_SHARE), 1.0)
            distance = test_distance * margin_share * (0.5 + draw_uniform(key, _PROBE_PRICE_DRAW))
            test_price = optimal_price * math.exp(math.copysign(distance, sample_scale))
            sampled_index = find_nearest_index(grid, test_price, min_index, max_index)
        indices[_OPTIMAL, i] += assignment.weight * optimal_index
        indices[_SAMPLED, i] += assignment.weight * sampled_index
