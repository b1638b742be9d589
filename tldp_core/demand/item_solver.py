"""Estimation of the item effects, and their elimination from the normal equations of the shared coefficients.

Each item's effects form one 3 x 3 block, so the Schur complement keeps a fit linear in the number of items.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray, IntArray
from tldp_core.demand.item_effects import (
    EFFECT_COUNT,
    KNOWN_ITEM,
    NEW_ITEM,
    ItemModel,
    ItemTable,
    compute_cholesky_factors,
)
from tldp_core.jit import compile_kernel


@dataclass(frozen=True)
class ItemSolverSettings:
    """Step control, and the regularisation of the variance updates.

    Attributes:
        max_step: The limit on the change of an effect in one Newton step.
        max_halvings: An item's step is halved at most this many times before it is dropped.
        pseudo_count: The pseudo-items that tie a variance to its default.
        variance_factor_bounds: The limits on the factor by which one update changes a variance.
        max_variances: The limit on the variance of each effect.
    """

    max_step: float = 1.5
    max_halvings: int = 2
    pseudo_count: float = 3.0
    variance_factor_bounds: tuple[float, float] = (0.2, 5.0)
    max_variances: tuple[float, ...] = (9.0, 1.0, 1.0)


SETTINGS = ItemSolverSettings()


class _Linearization(NamedTuple):
    """The rows' standardised `derivatives` by the effects, of shape (3, rows), and each item's normal equations.

    `inverse_factors` is the inverse of the Cholesky factor of the posterior precision.
    """

    derivatives: FloatArray
    information: FloatArray
    row_scores: FloatArray
    inverse_factors: FloatArray


class ItemSolver:
    """The mutable state of fitting the effects of the items `keys`. Methods rebind arrays and never modify them.

    Attributes:
        model: The prior variances and the inherited effects.
        keys: The distinct items of the rows, sorted.
        codes: Each row's index into `keys`.
        effects: The current effects, of shape (items, 3).
    """

    def __init__(self, model: ItemModel, item_key: IntArray, *, is_update: bool = False) -> None:
        """Start from the posterior in `model`. With `is_update`, that posterior is also the prior."""
        self.model = model
        self.keys, self.codes = np.unique(item_key, return_inverse=True)
        self.effects, covariances = model.get_posteriors(self.keys)
        if is_update:
            self._set_prior(self.effects, covariances)
        else:
            self._load_prior()

    def linearize_effects(self, derivatives: FloatArray, residuals: FloatArray) -> None:
        """Build each item's normal equations from the rows' standardised `derivatives` and `residuals`."""
        information, row_scores = _sum_normal_equations(self.codes, len(self.keys), derivatives, residuals)
        self._linearization = _Linearization(derivatives, information, row_scores, self._factorize(information))

    def improve_effects(
        self, compute_log_likelihoods: Callable[[FloatArray], FloatArray], initial: FloatArray
    ) -> float:
        """Take one Newton step per item, shortened until it gains, and return the largest gain in nats.

        `compute_log_likelihoods` maps the effects to the rows' log likelihoods, which are `initial` at present.
        """
        start, steps = self.effects, self.expand_steps(self.whiten_scores(self._compute_gradients()))
        initial_objectives = self._sum_by_item(initial) - self._compute_penalties(start)
        for factor in (*[0.5] * SETTINGS.max_halvings, 0.0):
            effects = start + steps
            objectives = self._sum_by_item(compute_log_likelihoods(effects)) - self._compute_penalties(effects)
            has_loss = ~(objectives >= initial_objectives - 1e-3)
            if not has_loss.any():
                break
            steps = np.where(has_loss[:, None], factor * steps, steps)
        self.effects = start + steps if has_loss.any() else effects
        return float(np.max(objectives - initial_objectives, initial=0.0, where=~has_loss))

    def compute_projections(self, jacobian: Float32Array) -> Float32Array:
        """Return the matrix E for which `jacobian @ jacobian.T - E @ E.T` is the information net of the effects."""
        derivatives, _, _, inverse_factors = self._linearization
        whitened = np.einsum("ijk,ki->ij", inverse_factors[self.codes], derivatives).astype(np.float32, order="C")
        return _project_rows(self.codes, len(self.keys), whitened, jacobian)

    def compute_whitened_gradient(self) -> FloatArray:
        """Return the gradient of the log posterior by the effects, in the coordinates of `compute_projections`."""
        return self.whiten_scores(self._compute_gradients())

    def whiten_scores(self, scores: FloatArray) -> FloatArray:
        """Return `scores`, of shape (items, 3), in the coordinates of `compute_projections`."""
        return np.asarray(np.einsum("ijk,ik->ij", self._linearization.inverse_factors, scores).ravel())

    def expand_steps(self, whitened_scores: FloatArray) -> FloatArray:
        """Return the items' Newton steps for `whitened_scores`, each shortened to `max_step`."""
        scores = whitened_scores.reshape(-1, EFFECT_COUNT)
        steps = np.einsum("ijk,ij->ik", self._linearization.inverse_factors, scores)
        return np.asarray(steps / np.maximum(np.abs(steps).max(axis=1, keepdims=True) / SETTINGS.max_step, 1))

    def compute_covariances(self) -> FloatArray:
        """Return each item's posterior covariance, given the shared coefficients."""
        return _multiply_transposed(self._linearization.inverse_factors)

    def compute_penalty(self) -> float:
        """Return the negative log prior of `effects`, up to a constant."""
        return float(self._compute_penalties(self.effects).sum())

    def compute_log_determinant(self) -> float:
        """Return the log determinant of the posterior precision relative to the prior precision."""
        factors = self._prior_inverse_factors, self._linearization.inverse_factors
        return -2 * sum(float(np.log(np.einsum("ijj->ij", each)).sum()) for each in factors)

    def count_parameters(self) -> float:
        """Return the effective number of parameters in `effects`."""
        return float(np.sum(self.compute_covariances() * self._linearization.information))

    def update_variances(self) -> None:
        """Apply one of MacKay's fixed-point updates to the prior variances."""
        precisions, covariances = self._prior_precisions, self.compute_covariances()
        deviations = self.effects + self.expand_steps(self.compute_whitened_gradient()) - self._prior_means
        squared_effects = np.einsum("ijk,ik->ij", precisions, deviations) ** 2
        dof = np.einsum("ijj->ij", precisions) - np.einsum("ijk,ijk->ij", precisions @ covariances, precisions)
        variances = self.model.variances.copy()
        for kind, mask in (NEW_ITEM, ~self._is_inherited), (KNOWN_ITEM, self._is_inherited):
            variance, default = variances[kind], self.model.default_variances[kind]
            numerator = variance * squared_effects[mask].sum(axis=0) + SETTINGS.pseudo_count * default / variance
            factor = numerator / (variance * np.maximum(dof[mask], 0).sum(axis=0) + SETTINGS.pseudo_count)
            variances[kind] *= np.clip(factor, *SETTINGS.variance_factor_bounds)
        self.model = self.model._replace(variances=np.minimum(variances, SETTINGS.max_variances))
        self._load_prior()
        inverse_factors = self._factorize(self._linearization.information)
        self._linearization = self._linearization._replace(inverse_factors=inverse_factors)

    def to_table(self) -> ItemTable:
        """Return the posterior of the items."""
        return ItemTable(self.keys, self.effects.astype(np.float32), self.compute_covariances().astype(np.float32))

    def _load_prior(self) -> None:
        means, covariances, self._is_inherited = self.model.get_priors(self.keys)
        self._set_prior(means, covariances)

    def _set_prior(self, means: FloatArray, covariances: FloatArray) -> None:
        self._prior_means, self._prior_inverse_factors = means, _invert_cholesky_factors(covariances)
        self._prior_precisions = _multiply_transposed(self._prior_inverse_factors)

    def _factorize(self, information: FloatArray) -> FloatArray:
        return _invert_cholesky_factors(information + self._prior_precisions)

    def _sum_by_item(self, values: FloatArray) -> FloatArray:
        return np.bincount(self.codes, values, len(self.keys)).astype(np.float64, copy=False)

    def _compute_gradients(self) -> FloatArray:
        prior_gradients = np.einsum("ijk,ik->ij", self._prior_precisions, self.effects - self._prior_means)
        return np.asarray(self._linearization.row_scores - prior_gradients)

    def _compute_penalties(self, effects: FloatArray) -> FloatArray:
        whitened = np.einsum("ijk,ik->ij", self._prior_inverse_factors, effects - self._prior_means)
        return np.asarray(np.einsum("ij,ij->i", whitened, whitened) / 2)


def _multiply_transposed(matrices: FloatArray) -> FloatArray:
    return np.asarray(matrices.swapaxes(1, 2) @ matrices)


@compile_kernel
def _invert_cholesky_factors(matrices: FloatArray) -> FloatArray:
    """Return the inverse of the lower Cholesky factor of each of `matrices`."""
    factors, output = compute_cholesky_factors(matrices), np.zeros_like(matrices)
    for i in range(len(matrices)):
        for j in range(EFFECT_COUNT):
            for k in range(j + 1):
                value = 1.0 * (j == k)
                for m in range(k, j):
                    value -= factors[i, j, m] * output[i, m, k]
                output[i, j, k] = value / factors[i, j, j]
    return output


@compile_kernel
def _sum_normal_equations(
    codes: IntArray, item_count: int, derivatives: FloatArray, residuals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    information, scores = np.zeros((item_count, EFFECT_COUNT, EFFECT_COUNT)), np.zeros((item_count, EFFECT_COUNT))
    for i in range(len(codes)):
        for j in range(EFFECT_COUNT):
            scores[codes[i], j] += derivatives[j, i] * residuals[i]
            for k in range(EFFECT_COUNT):
                information[codes[i], j, k] += derivatives[j, i] * derivatives[k, i]
    return information, scores


@compile_kernel
def _project_rows(codes: IntArray, item_count: int, whitened: Float32Array, jacobian: Float32Array) -> Float32Array:
    projections, sums = (
        np.empty((len(jacobian), item_count * EFFECT_COUNT), np.float32),
        np.empty(item_count * EFFECT_COUNT),
    )
    for t in range(len(jacobian)):
        sums[:] = 0.0
        for i in range(len(codes)):
            for k in range(EFFECT_COUNT):
                sums[codes[i] * EFFECT_COUNT + k] += whitened[i, k] * jacobian[t, i]
        for k in range(len(sums)):
            projections[t, k] = sums[k] if abs(sums[k]) > 1e-12 else 0.0
    return projections
