"""A model evaluated on its training rows: the design matrix, the means, the residuals and their derivatives."""

from copy import copy
from typing import Self

import numpy as np

from tldp_core.arrays import BoolArray, Float32Array, FloatArray, IntArray
from tldp_core.demand.boosting import compute_tree_offsets
from tldp_core.demand.features import (
    PREDICTOR_COLUMN,
    TERM_WIDTH,
    Term,
    build_design_matrix,
    scale_covariates,
)
from tldp_core.demand.item_effects import ITEM_PREDICTORS
from tldp_core.demand.item_solver import ItemSolver
from tldp_core.demand.likelihoods import impute_censored_quantities
from tldp_core.demand.model import FittedModel
from tldp_core.demand.priors import compute_default_variances
from tldp_core.demand.residual_cells import add_cell_offsets
from tldp_core.demand.response_curves import (
    OFFSET,
    PREDICTOR_COUNT,
    SHAPE,
    SHAPE_INPUT,
    compute_means,
    tabulate_shape_functions,
    transform_prices,
)
from tldp_core.demand.shape_functions import SHAPE_TERM_COUNT, SHARED_TERM_COUNT, locate_knot
from tldp_core.demand.training_data import TrainingData
from tldp_core.jit import compile_kernel

_MAX_RESIDUAL = 1e6
"""A standardised residual's square must fit single precision."""
_MIN_DERIVATIVE, _MIN_JACOBIAN_ENTRY = 1e-8, 1e-12
"""Smaller values are flushed to zero, because arithmetic on subnormal numbers is slow."""
_MAX_ITEM_ITERATIONS, _ITEM_TOLERANCE = 6, 0.5
"""The limit on the Newton steps that fit the item effects, and the gain in nats below which they stop."""


@compile_kernel
def _fill_shared_jacobian(
    table_derivatives: FloatArray, gradients: FloatArray, inverse_std: FloatArray, jacobian: Float32Array
) -> None:
    """Write the rows of `jacobian` that belong to the shape and warp functions."""
    for i in range(len(gradients)):
        for row in range(2):
            knot, fraction = locate_knot(gradients[i, SHAPE_INPUT + row])
            factor = gradients[i, SHAPE + row] * inverse_std[i]
            for t in range(SHAPE_TERM_COUNT * row, SHARED_TERM_COUNT if row else SHAPE_TERM_COUNT):
                lower = table_derivatives[knot, t]
                entry = factor * (lower + fraction * (table_derivatives[knot + 1, t] - lower))
                jacobian[t, i] = entry if abs(entry) > _MIN_JACOBIAN_ENTRY else 0.0


@compile_kernel
def _add_item_effects(predictors: FloatArray, effects: FloatArray, codes: IntArray) -> FloatArray:
    output = predictors.copy()
    for i in range(len(codes)):
        for k, predictor in enumerate(ITEM_PREDICTORS):
            output[i, predictor] += effects[codes[i], k]
    return output


@compile_kernel
def _apply_exposure(exposure: FloatArray, mean: FloatArray, gradients: FloatArray) -> None:
    for i in range(len(exposure)):
        mean[i] *= exposure[i]
        gradients[i, OFFSET] *= exposure[i]
        for entry in range(SHAPE_INPUT):
            gradients[i, entry] *= exposure[i]


class FittedRows:
    """The predictions of `model` on `data`, kept current as its terms, coefficients and item effects change.

    Attributes:
        model: The current terms, coefficients, prior variances and dispersion.
        design: The design matrix, of shape (terms, rows).
        offsets: Each row's residual correction.
        predictors: Each row's linear predictors. `set_coefficients` updates them, `mean` and `gradients`.
        mean: Each row's expected standardised outcome.
        residuals: The residuals in standard deviations, from `standardize_residuals`.
        scaled_derivatives: The mean's derivatives in standard deviations, of shape (`GRADIENT_SIZE`, rows).
        items: The state of the item effects; None if `data` has no items.
    """

    def __init__(self, model: FittedModel, data: TrainingData, *, is_item_update: bool = False) -> None:
        """With `is_item_update`, the prior of the item effects is their posterior in `model`."""
        self.items = ItemSolver(model.items, data.item_key, is_update=is_item_update) if data.has_items else None
        self.model, self.data, self.likelihood = model._replace(terms=model.terms.copy()), data, model.likelihood
        self.outcome = model.standardize_outcome(data.outcome)
        tree_offsets = compute_tree_offsets(model.prior.boosted_trees, data.covariates)
        self.offsets = add_cell_offsets(tree_offsets, model.prior.cells, data)
        self._axis_prices = transform_prices(int(model.curve), data.price, data.min_price)
        self._scaled_covariates = scale_covariates(model.covariate_scaler, data.covariates)
        self._root_weight = np.sqrt(data.weight)
        self._has_exposure = bool((data.exposure != 1).any())
        self.design = self.build_design(model.terms)
        self.set_coefficients(model.coefficients)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), items=copy(self.items))
        return duplicate

    @property
    def terms(self) -> FloatArray:
        return self.model.terms

    @property
    def term_predictors(self) -> IntArray:
        return self.terms[:, PREDICTOR_COLUMN].astype(np.int64)

    def build_design(self, terms: FloatArray) -> Float32Array:
        """Return the design matrix of `terms` on the training rows."""
        return build_design_matrix(terms, self._scaled_covariates)

    def filter_new_terms(self, terms: list[Term]) -> list[Term]:
        """Return the distinct `terms` that the model does not have, in order."""
        existing_terms = set(map(tuple, self.terms.tolist()))
        return [term for term in dict.fromkeys(terms) if term not in existing_terms]

    def add_terms(self, terms: list[Term]) -> None:
        """Append those of `terms` that are new, with coefficients of zero."""
        new_terms = np.array(self.filter_new_terms(terms), dtype=np.float64).reshape(-1, TERM_WIDTH)
        if not len(new_terms):
            return
        all_terms = np.vstack([self.terms, new_terms])
        variances = compute_default_variances(self.model.curve, all_terms)[-len(new_terms) :]
        self.design = np.vstack([self.design, self.build_design(new_terms)])
        self.model = self.model._replace(
            terms=all_terms,
            coefficients=np.append(self.model.coefficients, np.zeros(len(new_terms))),
            prior_variances=np.append(self.model.prior_variances, variances),
        )

    def retain_terms(self, keep_mask: BoolArray, coefficients: FloatArray) -> None:
        """Remove the terms outside `keep_mask`, and give the others their entries of `coefficients`."""
        variances = self.model.prior_variances[keep_mask]
        self.model = self.model._replace(terms=self.terms[keep_mask], prior_variances=variances)
        self.design = self.design[keep_mask]
        self.set_coefficients(coefficients[keep_mask])

    def set_coefficients(self, coefficients: FloatArray) -> None:
        """Move to `coefficients`, and recompute the predictions."""
        shape_table, self._table_derivatives = tabulate_shape_functions(self.model.curve, coefficients)
        self.model = self.model._replace(coefficients=coefficients, shape_table=shape_table)
        by_predictor = (self.term_predictors == np.arange(PREDICTOR_COUNT)[:, None]) * coefficients
        self._shared_predictors = (by_predictor.astype(np.float32) @ self.design).T.astype(np.float64, order="C")
        self._set_item_effects(self.items.effects if self.items else None)

    def fit_item_effects(self, max_iterations: int = _MAX_ITEM_ITERATIONS) -> None:
        """Move the item effects towards their posterior mode at the current coefficients."""
        if (items := self.items) is None:
            return

        def compute_log_likelihoods(effects: FloatArray) -> FloatArray:
            self._set_item_effects(effects)
            return self.compute_row_log_likelihoods(self.mean)

        for _ in range(max_iterations):
            self._impute_censored_outcomes()
            self.standardize_residuals()
            items.linearize_effects(self.scaled_derivatives[list(ITEM_PREDICTORS)], self.residuals)
            gain = items.improve_effects(compute_log_likelihoods, self.compute_row_log_likelihoods(self.mean))
            if items.effects is not self._applied_effects:
                self._set_item_effects(items.effects)
            if gain < _ITEM_TOLERANCE:
                break

    def add_offsets(self, offsets: FloatArray) -> None:
        """Add `offsets` to the rows' residual corrections, and recompute the predictions."""
        self.offsets = self.offsets + offsets
        self.set_coefficients(self.model.coefficients)

    def compute_means(self, predictors: FloatArray, stride: int = 1) -> tuple[FloatArray, FloatArray]:
        """Return the mean and its gradient for every `stride`-th training row, given these rows' `predictors`."""
        columns = (np.ascontiguousarray(column) for column in (self._axis_prices[::stride], self.offsets[::stride]))
        mean, gradients = compute_means(
            int(self.model.curve), self.model.shape_table, np.ascontiguousarray(predictors), *columns
        )
        if self._has_exposure:
            _apply_exposure(self.data.exposure[::stride].copy(), mean, gradients)
        return mean, gradients

    def compute_row_log_likelihoods(self, mean: FloatArray, dispersion: FloatArray | None = None) -> FloatArray:
        """Return each row's weighted log likelihood at `mean`. `dispersion` defaults to the model's."""
        dispersion = self.model.dispersion if dispersion is None else dispersion
        return self.data.weight * self.likelihood.compute_log_likelihood(dispersion, mean, self.outcome)

    def compute_log_likelihood(self) -> float:
        """Return the log likelihood at the current coefficients, up to a constant."""
        return float(self.compute_row_log_likelihoods(self.mean).sum())

    def standardize_residuals(self) -> FloatArray:
        """Update `residuals` and `scaled_derivatives`, and return the inverse standard deviations that scale them."""
        inverse_std = self._compute_inverse_std(self.mean)
        self.residuals = np.clip((self.outcome - self.mean) * inverse_std, -_MAX_RESIDUAL, _MAX_RESIDUAL)
        self.scaled_derivatives = np.ascontiguousarray(self.gradients.T) * inverse_std
        return inverse_std

    def get_row_scores(self, gradient_index: int) -> tuple[FloatArray, FloatArray]:
        """Return each row's score and Fisher information for the entry `gradient_index` of its gradient."""
        derivative = self.scaled_derivatives[gradient_index]
        return derivative * self.residuals, derivative**2

    def _set_item_effects(self, effects: FloatArray | None) -> None:
        self._applied_effects, self.predictors = effects, self._shared_predictors
        if self.items and effects is not None:
            self.predictors = _add_item_effects(self._shared_predictors, effects, self.items.codes)
        self.mean, self.gradients = self.compute_means(self.predictors)

    def _impute_censored_outcomes(self) -> None:
        """The expectation step for the quantities that inventory limited."""
        if len(rows := np.flatnonzero(self.data.is_censored)):
            mean, self.outcome = self.mean[rows], self.outcome.copy()
            variance = self.likelihood.compute_variance(self.model.dispersion, mean)
            lower_bound = self.model.standardize_outcome(self.data.outcome[rows])
            self.outcome[rows] = impute_censored_quantities(mean, variance, lower_bound)

    def _compute_inverse_std(self, mean: FloatArray, stride: int = 1) -> FloatArray:
        return self.likelihood.compute_variance(self.model.dispersion, mean) ** -0.5 * self._root_weight[::stride]

    def _compute_jacobian(self, design: Float32Array, gradients: FloatArray, inverse_std: FloatArray) -> Float32Array:
        derivatives = (gradients[:, :PREDICTOR_COUNT].T * inverse_std).astype(np.float32, order="C")
        derivatives[np.abs(derivatives) < _MIN_DERIVATIVE] = 0
        jacobian = derivatives[np.minimum(self.term_predictors, PREDICTOR_COUNT - 1)]
        jacobian *= design
        _fill_shared_jacobian(self._table_derivatives, gradients, inverse_std, jacobian)
        return jacobian
