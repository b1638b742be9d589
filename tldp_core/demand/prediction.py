"""The one prediction path, shared by quotes, demand curves, change detection and the library.

`load_customer` does the work that depends only on the covariates, and `predict_mean` evaluates one price.
"""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray, IntArray
from tldp_core.demand.boosting import compute_tree_offset
from tldp_core.demand.features import PREDICTOR_COLUMN, build_design_matrix, scale_covariates
from tldp_core.demand.item_effects import EFFECT_COUNT, ITEM_PREDICTORS, compute_cholesky_factors
from tldp_core.demand.model import FittedModel
from tldp_core.demand.residual_cells import CORRECTION, CORRECTION_STD, KNOT_COUNT
from tldp_core.demand.response_curves import (
    GRADIENT_SIZE,
    LEVEL,
    MIN_RELATIVE_RANGE,
    PREDICTOR_COUNT,
    SENSITIVITY,
    SHAPE,
    SHAPE_INPUT,
    compute_mean,
    transform_price,
)
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT, locate_knot
from tldp_core.demand.trees import find_leaf
from tldp_core.jit import compile_kernel

_MAX_LOG_QUANTITY_VARIANCE = 2.0
"""Beyond this, the lognormal mean depends on a tail that the data cannot confirm."""


class KernelModel(NamedTuple):
    """The fields of a `FittedModel` that kernels read, in one flat tuple, which numba dispatches faster.

    `max_mean` caps the standardised mean: effects multiply, so a rare combination of covariates could otherwise be
    forecast far above any observed quantity. `min_price` is the market's lowest relative price.
    """

    curve: int
    min_price: float
    max_mean: float
    covariate_scaler: FloatArray
    terms: FloatArray
    coefficients: FloatArray
    shape_table: FloatArray
    cell_roots: IntArray
    cell_nodes: FloatArray
    cell_statistics: Float32Array
    boosted_trees: FloatArray
    coefficient_samples: Float32Array
    shape_table_samples: Float32Array


class KernelOffers(NamedTuple):
    """Offers as one model's kernels read them.

    Attributes:
        covariates: The declared and the context covariates.
        item_effects: The posterior mean of the effects of each offer's item. It has no rows if there are no items.
        item_factors: The lower Cholesky factor of their posterior covariance.
    """

    covariates: FloatArray
    item_effects: FloatArray = np.empty((0, EFFECT_COUNT))
    item_factors: FloatArray = np.empty((0, EFFECT_COUNT, EFFECT_COUNT))


def create_kernel_offers(model: FittedModel, covariates: FloatArray, item_key: IntArray | None) -> KernelOffers:
    """Return the offers with these `covariates`, which include the context, and the effects of the items `item_key`."""
    if item_key is None or not item_key.any():
        return KernelOffers(covariates)
    means, covariances = model.items.get_posteriors(item_key)
    if model.curve.outcome_type == "units":
        means[:, ITEM_PREDICTORS.index(LEVEL)] += _compute_log_quantity_variances(model, covariances) / 2
    return KernelOffers(covariates, means, compute_cholesky_factors(covariances))


def _compute_log_quantity_variances(model: FittedModel, covariances: FloatArray) -> FloatArray:
    """Return the variance that item effects with these `covariances` give the log quantity at the valuation.

    The mean of a lognormal quantity exceeds its median by the exponential of half this variance.
    """
    sensitivity = math.exp(model.coefficients[SHARED_TERM_COUNT + SENSITIVITY])
    gradient = np.array([1.0, sensitivity / 2 if model.curve.is_mixture else sensitivity, 0.0])
    return np.asarray(np.minimum(covariances @ gradient @ gradient, _MAX_LOG_QUANTITY_VARIANCE))


class CustomerBuffers(NamedTuple):
    """Scratch arrays for one customer, reused between rows.

    Attributes:
        predictors: The linear predictors at the posterior mean.
        offsets: The residual correction at each price knot.
        gradient: The gradient at the price that `predict_mean` evaluated last.
    """

    predictors: FloatArray
    offsets: FloatArray
    gradient: FloatArray


def create_kernel_model(model: FittedModel, min_price: float) -> KernelModel:
    """Return the kernel view of `model`, in a market whose lowest relative price is `min_price`."""
    return KernelModel(
        curve=int(model.curve),
        min_price=min_price,
        max_mean=model.max_quantity / model.outcome_scale or math.inf,
        covariate_scaler=model.covariate_scaler,
        terms=model.terms,
        coefficients=model.coefficients,
        shape_table=model.shape_table,
        cell_roots=model.cells.roots,
        cell_nodes=model.cells.nodes,
        cell_statistics=model.cells.statistics,
        boosted_trees=model.boosted_trees,
        coefficient_samples=model.samples.coefficients,
        shape_table_samples=model.samples.shape_tables,
    )


@compile_kernel
def allocate_customer_buffers() -> CustomerBuffers:
    """Return uninitialised buffers for `load_customer`."""
    return CustomerBuffers(np.empty(PREDICTOR_COUNT), np.empty(KNOT_COUNT), np.empty(GRADIENT_SIZE))


@compile_kernel
def compute_predictors(terms: FloatArray, coefficients: FloatArray, design: Float32Array, output: FloatArray) -> None:
    """Write the linear predictors of the one customer in `design` into `output`."""
    output[:] = 0.0
    for t in range(SHARED_TERM_COUNT, len(terms)):
        output[int(terms[t, PREDICTOR_COLUMN])] += coefficients[t] * design[t, 0]


@compile_kernel
def _compute_offsets(model: KernelModel, covariates: FloatArray, std_count: float, output: FloatArray) -> None:
    """Write one customer's residual correction at each knot, plus `std_count` standard deviations, into `output`."""
    roots, statistics = model.cell_roots, model.cell_statistics
    output[:] = compute_tree_offset(model.boosted_trees, covariates)
    for root in roots:
        leaf = find_leaf(model.cell_nodes, root, covariates)
        for knot in range(KNOT_COUNT):
            margin = std_count / len(roots) * statistics[leaf, CORRECTION_STD, knot]
            output[knot] += statistics[leaf, CORRECTION, knot] + margin


@compile_kernel
def load_customer(model: KernelModel, offers: KernelOffers, row: int, customer: CustomerBuffers) -> Float32Array:
    """Fill `customer` from the offer with the index `row`, and return its design matrix."""
    covariates = offers.covariates
    design = build_design_matrix(model.terms, scale_covariates(model.covariate_scaler, covariates[row : row + 1]))
    compute_predictors(model.terms, model.coefficients, design, customer.predictors)
    if len(offers.item_effects):
        for k, predictor in enumerate(ITEM_PREDICTORS):
            customer.predictors[predictor] += offers.item_effects[row, k]
    _compute_offsets(model, covariates[row], 0.0, customer.offsets)
    return design


@compile_kernel
def predict_mean(model: KernelModel, customer: CustomerBuffers, price: float) -> float:
    """Return the standardised mean at the relative `price`, and write its gradient into `customer.gradient`."""
    predictors, offsets, gradient = customer
    normalized_price = (price - model.min_price) / max(1 - model.min_price, MIN_RELATIVE_RANGE)
    position = min(max(normalized_price, 0.0), 1.0) * (KNOT_COUNT - 1)
    knot = min(int(position), KNOT_COUNT - 2)
    offset = offsets[knot] + (position - knot) * (offsets[knot + 1] - offsets[knot])
    axis_price = transform_price(model.curve, price, model.min_price)
    mean = compute_mean(model.curve, model.shape_table, predictors, axis_price, offset, gradient)
    # NaN must propagate instead of being capped: callers detect a diverged fit by it.
    if mean <= model.max_mean or math.isnan(mean):
        return mean
    for entry in range(SHAPE_INPUT):
        gradient[entry] *= model.max_mean / mean
    return model.max_mean


@compile_kernel
def compute_sample_deviation(
    gradient: FloatArray, predictor_deviations: FloatArray, shape_table_samples: Float32Array, sample: int
) -> float:
    """Return the first-order effect of posterior `sample` on the mean. The exact effect has far heavier tails."""
    deviation = 0.0
    for predictor in range(PREDICTOR_COUNT):
        deviation += gradient[predictor] * predictor_deviations[predictor]
    for row in range(2):
        knot, fraction = locate_knot(gradient[SHAPE_INPUT + row])
        lower, upper = shape_table_samples[sample, row, knot], shape_table_samples[sample, row, knot + 1]
        deviation += gradient[SHAPE + row] * (lower + fraction * (upper - lower))
    return deviation


@compile_kernel
def predict_means(model: KernelModel, offers: KernelOffers, prices: FloatArray) -> FloatArray:
    """Return the standardised mean of each of `offers` at its row of the relative `prices`."""
    customer, means = allocate_customer_buffers(), np.empty(prices.shape)
    for i in range(len(prices)):
        load_customer(model, offers, i, customer)
        for k in range(prices.shape[1]):
            means[i, k] = predict_mean(model, customer, prices[i, k])
    return means


@compile_kernel
def predict_variances(model: KernelModel, offers: KernelOffers, prices: FloatArray) -> FloatArray:
    """Return the posterior variance of each value that `predict_means` returns."""
    customer, variances = allocate_customer_buffers(), np.empty(prices.shape)
    upper_customer = CustomerBuffers(customer.predictors, np.empty(KNOT_COUNT), np.empty(GRADIENT_SIZE))
    samples = model.coefficient_samples.astype(np.float64)
    deviations = np.empty((len(samples), PREDICTOR_COUNT))
    for i in range(len(prices)):
        design = load_customer(model, offers, i, customer)
        _compute_offsets(model, offers.covariates[i], 1.0, upper_customer.offsets)
        for sample in range(len(samples)):
            compute_predictors(model.terms, samples[sample], design, deviations[sample])
        for k in range(prices.shape[1]):
            mean = predict_mean(model, customer, prices[i, k])
            variance = (predict_mean(model, upper_customer, prices[i, k]) - mean) ** 2
            for sample in range(len(samples)):
                deviation = compute_sample_deviation(
                    customer.gradient, deviations[sample], model.shape_table_samples, sample
                )
                variance += deviation**2 / len(samples)
            for column in range(EFFECT_COUNT if len(offers.item_effects) else 0):
                deviation = 0.0
                for effect, predictor in enumerate(ITEM_PREDICTORS):
                    deviation += customer.gradient[predictor] * offers.item_factors[i, effect, column]
                variance += deviation**2
            variances[i, k] = variance
    return variances
