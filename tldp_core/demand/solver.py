"""Maximum a posteriori estimation of a model's coefficients, by damped Gauss-Newton steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from tldp_core.arrays import Float32Array, FloatArray
from tldp_core.demand.features import (
    FAMILY_COLUMN,
    INTERCEPT,
)
from tldp_core.demand.fitted_rows import FittedRows
from tldp_core.demand.item_effects import ITEM_PREDICTORS, NO_ITEMS
from tldp_core.demand.model import FittedModel, compute_prior_mean
from tldp_core.demand.response_curves import (
    PREDICTOR_COUNT,
)
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT
from tldp_core.demand.shrinkage import update_prior_variances

_INFORMATION_JITTER = 1e-5
"""A relative increase of the information's diagonal that exceeds the rounding error of single precision."""
_CHOLESKY_JITTERS = (0.0, 1e-4, 1e-2)


@dataclass(frozen=True)
class SolverSettings:
    """Step control.

    Attributes:
        tolerance: Iteration stops when a step gains fewer nats than this.
        damping_factors: The Levenberg-Marquardt factors that are tried when neither a full nor a half step gains.
        prior_damping_weight: The weight of the prior's precision in the damping, which restrains weak coefficients.
        marginal_sample_size: The approximate number of rows from which the marginalisation gradient is estimated.
        marginal_difference_step: The finite-difference step of that estimate.
        item_sample_factor: Multiplies that number of rows if there are items.
        few_items: With about this many items or fewer, `compute_posterior_covariance` conditions on their effects.
    """

    tolerance: float = 0.3
    damping_factors: tuple[float, ...] = (0.01, 0.1, 1.0, 10.0)
    prior_damping_weight: float = 100.0
    marginal_sample_size: int = 3_000
    marginal_difference_step: float = 0.1
    item_sample_factor: int = 4
    few_items: int = 10


SETTINGS = SolverSettings()


class Solver(FittedRows):
    """The mutable state of fitting `model` to `data`.

    Attributes:
        jacobian: The derivatives of the standardised means by each coefficient, from `linearize_model`.
        covariance: The Laplace approximation of the coefficients' posterior covariance.
        complexity: The log likelihood minus the log evidence, from `run_iterations`.
    """

    def linearize_model(self, *, updates_item_variances: bool = False) -> None:
        """Update the Jacobian, the score, the Fisher information and the posterior at the current coefficients."""
        self.jacobian = self._compute_jacobian(self.design, self.gradients, self.standardize_residuals())
        self._conditional_information = (self.jacobian @ self.jacobian.T).astype(np.float64)
        self._conditional_information[np.diag_indices(len(self.terms))] *= 1 + _INFORMATION_JITTER
        self._information = self._conditional_information
        self._score = (self.jacobian @ self.residuals.astype(np.float32)).astype(np.float64)
        if self.items:
            self.items.linearize_effects(self.scaled_derivatives[list(ITEM_PREDICTORS)], self.residuals)
            if updates_item_variances:
                self.items.update_variances()
            self._projections = self.items.compute_projections(self.jacobian)
            self._item_gradient = self.items.compute_whitened_gradient().astype(np.float32)
            self._information = self._information - self._projections @ self._projections.T
            self._score -= self._projections @ self._item_gradient
        self._update_posterior()
        self._marginal_gradient = self._compute_marginal_gradient()

    def score_candidates(self, jacobian: Float32Array) -> tuple[FloatArray, FloatArray]:
        """Return the scores and the information of new terms with this `jacobian`, net of every existing parameter."""
        cross_information = (jacobian @ self.jacobian.T).astype(np.float64)
        information, scores = jacobian @ jacobian.T, jacobian @ self.residuals.astype(np.float32)
        if self.items:
            projections = self.items.compute_projections(jacobian)
            cross_information -= projections @ self._projections.T
            information -= projections @ projections.T
            scores -= projections @ self._item_gradient
        return (
            scores - cross_information @ self.compute_newton_step(),
            information - cross_information @ self.covariance @ cross_information.T,
        )

    def compute_conditional_covariance(self, weight: float = 1.0) -> FloatArray:
        """Return the coefficients' covariance given the item effects or, with a `weight` of 0, without them."""
        if not self.items:
            return self.covariance
        information = weight * self._conditional_information + (1 - weight) * self._information
        return _invert_matrix(self._precision + information)[0]

    def compute_posterior_covariance(self) -> FloatArray:
        """Return the covariance to use where the coefficients and the item effects are treated as independent.

        With few items, the intercepts are uncertain only because the effects can offset them.
        """
        item_count = len(self.items.keys) if self.items else 0
        return self.compute_conditional_covariance(1 / (1 + (item_count / SETTINGS.few_items) ** 2))

    def compute_newton_step(self) -> FloatArray:
        """Return the undamped step from the point of the last `linearize_model`."""
        prior_gradient = self._precision @ self._compute_prior_deviation()
        return self.covariance @ (self._score + self._marginal_gradient - prior_gradient)

    def run_iterations(self, max_iterations: int, fixed_prior_iterations: int = 0) -> None:
        """Alternate variance updates and Gauss-Newton steps, until `max_iterations` or a gain below the tolerance.

        The first `fixed_prior_iterations` keep the prior variances of the coefficients.
        """
        for iteration in range(max_iterations):
            self._impute_censored_outcomes()
            self.fit_item_effects(1)
            self.linearize_model(updates_item_variances=True)
            start, deviation = self.model.coefficients, self._compute_prior_deviation()
            if iteration >= fixed_prior_iterations:
                self._update_prior_variances(deviation)
            initial_objective = self.compute_log_likelihood() - self._compute_prior_penalty(deviation)
            initial_effects = self._applied_effects
            for step in self._generate_steps():
                if self.items and initial_effects is not None:
                    whitened_change = (step.astype(np.float32) @ self._projections).astype(np.float64)
                    self.items.effects = initial_effects - self.items.expand_steps(whitened_change)
                self.set_coefficients(start + step)
                penalty = self._compute_prior_penalty(deviation + step)
                objective = self.compute_log_likelihood() - penalty + self._compute_marginal_gain(step)
                if objective >= initial_objective:
                    break
            self.complexity = penalty + self._compute_log_determinant() / 2
            self.update_dispersion()
            if objective - initial_objective < SETTINGS.tolerance and iteration >= fixed_prior_iterations:
                break

    def update_dispersion(self) -> None:
        """Re-estimate the likelihood's dispersion from the current residuals."""
        parameter_count = float(np.sum(self.covariance * self._information))
        parameter_count += self.items.count_parameters() if self.items else 0.0
        dispersion = self.likelihood.estimate_dispersion(
            self.model.dispersion, self.mean, self.outcome, self.data.weight, parameter_count
        )
        self.model = self.model._replace(dispersion=dispersion)

    def get_fitted_model(self) -> FittedModel:
        """Return the model at the current coefficients. Its posterior samples are not updated."""
        model = self.model._replace(training_row_count=len(self.data))
        if not self.items:
            return model
        return model._replace(items=self.items.model._replace(closed=self.items.to_table(), provisional=NO_ITEMS))

    def _compute_log_determinant(self) -> float:
        return self._log_determinant + (self.items.compute_log_determinant() if self.items else 0.0)

    def _compute_marginal_gradient(self) -> FloatArray:
        """Return the gradient of -½ log det(precision), which integrates out covariates and item effects.

        Without it the fitted curve is too steep, because a steep curve lets small coefficients explain noise.
        """
        covariate_terms = SHARED_TERM_COUNT + np.flatnonzero(self.terms[SHARED_TERM_COUNT:, FAMILY_COLUMN] != INTERCEPT)
        if not len(covariate_terms) and not self.items:
            return np.zeros(len(self.terms))
        sample_size = SETTINGS.marginal_sample_size * (SETTINGS.item_sample_factor if self.items else 1)
        stride, step = 1 + len(self.data) // sample_size, SETTINGS.marginal_difference_step
        design, jacobian = self.design[:, ::stride], self.jacobian[:, ::stride]
        precision = (self._precision + self._conditional_information)[np.ix_(covariate_terms, covariate_terms)]
        covariance = (_invert_matrix(precision)[0] if len(precision) else precision).astype(np.float32)
        by_predictor = (self.term_predictors[covariate_terms] == np.arange(PREDICTOR_COUNT)[:, None]).astype(np.float32)
        direction = by_predictor @ (covariance @ jacobian[covariate_terms] * design[covariate_terms])
        item_derivatives = self.scaled_derivatives[list(ITEM_PREDICTORS), ::stride]
        if self.items:
            row_covariances = self.items.compute_covariances()[self.items.codes[::stride]]
            direction[list(ITEM_PREDICTORS)] += np.einsum("ijk,ki->ji", row_covariances, item_derivatives)
        mean, gradients = self.compute_means(self.predictors[::stride] + step * direction.T, stride)
        inverse_std = self._compute_inverse_std(mean, stride)
        difference = (jacobian - self._compute_jacobian(design, gradients, inverse_std)).sum(axis=1, dtype=np.float64)
        if self.items:
            # The effects follow the coefficients, and the determinant depends on them too.
            scores = np.zeros(self.items.effects.shape)
            np.add.at(
                scores,
                self.items.codes[::stride],
                (item_derivatives - gradients.T[list(ITEM_PREDICTORS)] * inverse_std).T,
            )
            difference -= self._projections @ self.items.whiten_scores(scores).astype(np.float32)
        return np.asarray(difference * len(self.data) / len(mean) / step)

    def _compute_marginal_gain(self, step: FloatArray) -> float:
        """Extrapolate the marginal gradient along `step`, saturating at the whole log determinant."""
        max_gain = max(self._compute_log_determinant() / 2, 1e-6)
        return max_gain * float(-np.expm1(min(-float(self._marginal_gradient @ step) / max_gain, 30.0)))

    def _update_posterior(self) -> None:
        variances, inherited_count = self.model.prior_variances, self.model.inherited_term_count
        self._precision = np.diag(1 / variances)
        self._log_determinant = float(np.log(variances[inherited_count:]).sum())
        if inherited_count:
            prior_covariance = self.model.prior.covariance + np.diag(variances[:inherited_count])
            self._precision[:inherited_count, :inherited_count], log_determinant = _invert_matrix(prior_covariance)
            self._log_determinant += log_determinant
        self.covariance, log_determinant = _invert_matrix(self._precision + self._information)
        self._log_determinant += log_determinant

    def _update_prior_variances(self, deviation: FloatArray) -> None:
        precision, variances = self._precision, self.model.prior_variances
        next_deviation = self.covariance @ (self._score + self._marginal_gradient + self._information @ deviation)
        remaining_precision = np.einsum("ij,ij->i", precision @ self.covariance, precision)
        self.model = update_prior_variances(
            self.model,
            squared_effects=variances * (precision @ next_deviation) ** 2,
            effective_dof=np.maximum(variances * (precision.diagonal() - remaining_precision), 0),
        )
        self._update_posterior()

    def _compute_prior_deviation(self) -> FloatArray:
        return self.model.coefficients - compute_prior_mean(self.model, len(self.terms), self.data.min_price)

    def _compute_prior_penalty(self, deviation: FloatArray) -> float:
        return float(deviation @ self._precision @ deviation) / 2 + (self.items.compute_penalty() if self.items else 0)

    def _generate_steps(self) -> Iterator[FloatArray]:
        """Yield the full step, a half step, Levenberg-Marquardt steps with increasing damping, and a zero step."""
        yield (step := self.compute_newton_step())
        yield step / 2
        curvature = self._precision + self._information
        for factor in SETTINGS.damping_factors:
            damping = factor * (curvature.diagonal() + SETTINGS.prior_damping_weight * self._precision.diagonal())
            yield np.asarray(np.linalg.solve(curvature + np.diag(damping), curvature @ step), np.float64)
        yield 0 * step


def _invert_matrix(matrix: FloatArray) -> tuple[FloatArray, float]:
    """Return the inverse and the log determinant of a positive definite `matrix`, or raise LinAlgError."""
    for jitter in _CHOLESKY_JITTERS:  # rounding can make a nearly singular matrix indefinite
        factor, status = lapack.dpotrf(matrix + np.diag(jitter * matrix.diagonal()) if jitter else matrix)
        if not status:
            break
    else:
        raise np.linalg.LinAlgError(f"the precision matrix of {len(matrix)} coefficients is not positive definite")
    upper = np.triu(lapack.dpotri(factor)[0])
    return upper + np.triu(upper, 1).T, 2 * float(np.log(factor.diagonal()).sum())
