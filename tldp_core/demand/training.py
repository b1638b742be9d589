"""The training of one model from start to finish, and the comparison of trained models by their evidence."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand import boosting, features, period_effects, residual_cells, term_selection
from tldp_core.demand.context import TIME
from tldp_core.demand.model import (
    FittedModel,
    create_initial_model,
    create_transfer_model,
    prepare_for_prediction,
    update_scaling,
)
from tldp_core.demand.outliers import compute_outlier_bounds
from tldp_core.demand.price_variation import compute_price_information, follows_weekdays
from tldp_core.demand.priors import UNCHANGED_DISTANCE
from tldp_core.demand.response_curves import OFFSET, ResponseCurve
from tldp_core.demand.solver import Solver
from tldp_core.demand.training_data import TrainingData


@dataclass(frozen=True)
class TrainingSettings:
    """The effort spent on a fit. Evidence is in nats.

    Attributes:
        warm_start_margin: A fit is incremental if it has at most twice the previous rows plus this many.
        pilot_rows: A model with far more rows than before is first fitted to a sample of this size.
        cold_iterations: The Gauss-Newton iterations of an untrained model.
        fixed_prior_iterations: The first of those keep the default prior. Far from the optimum, empirical Bayes would
            commit an effect to whichever predictor absorbed it first.
        warm_iterations: The iterations of a trained model with far more rows than before.
        incremental_iterations: The iterations of an incremental fit.
        incremental_rounds: The rounds of term selection in an incremental or a pilot fit.
        base_rounds: The rounds in any other fit, before `rows_per_round` adds more.
        rows_per_round: Each multiple of this many rows adds a round, since more rows can identify more terms.
        max_rounds: The limit on the rounds.
        max_selection_cost: The limit on rounds x rows x terms², which keeps a fit with many levels short.
        max_removals_per_round: The limit on the terms that one round removes.
        evidence_tolerance: A round is undone if it lowers the evidence by more than this.
        small_sample_rows: Fewer rows justify neither several initial models nor a cap on the predicted quantity.
        exceeded_cap_factor: If a small sample exceeds that cap, the cap becomes this multiple of its upper bound.
        mixture_penalty: The evidence that a second mixture component needs. On few rows it would add a spurious kink.
        item_mixture_penalty: The same for purchases of items, where it can imitate the spread of their valuations.
        max_cell_trees_per_fit: The limit on the trees of residual cells that one fit adds.
        min_cell_gain_per_row: Another tree is tried only if the last one gained this much per row.
        max_evidence_gap: An ensemble member that is further behind the best is retrained less often.
        screening_factor: Initial models are screened on this fraction (1/n) of the rows, with n times the gap.
        large_catalogue_sales: A catalogue with this many sales screens its initial models on twice `pilot_rows`, and
            continues only the best one, as an incremental fit to all rows.
    """

    warm_start_margin: int = 200
    pilot_rows: int = 3_000
    cold_iterations: int = 6
    fixed_prior_iterations: int = 3
    warm_iterations: int = 3
    incremental_iterations: int = 2
    incremental_rounds: int = 2
    base_rounds: int = 4
    rows_per_round: int = 3_000
    max_rounds: int = 11
    max_selection_cost: int = 8 * 10**9
    max_removals_per_round: int = 3
    evidence_tolerance: float = 1.0
    small_sample_rows: int = 1_500
    exceeded_cap_factor: float = 2.0
    mixture_penalty: float = 2.0
    item_mixture_penalty: float = 10.0
    max_cell_trees_per_fit: int = 3
    min_cell_gain_per_row: float = 0.03
    max_evidence_gap: float = 12.0
    screening_factor: int = 3
    large_catalogue_sales: int = 25_000


SETTINGS = TrainingSettings()


class TrainingResult(NamedTuple):
    """A converged `solver`, and its `complexity`: the log likelihood minus the log evidence, penalties included."""

    solver: Solver
    complexity: float

    def to_model(self) -> FittedModel:
        """Return the trained model, ready for prediction."""
        return prepare_for_prediction(self.solver.get_fitted_model(), self.solver.compute_posterior_covariance())

    def to_transfer_model(self) -> FittedModel:
        """Return an untrained model of a related market, with the trained model as its prior."""
        return create_transfer_model(self.solver.get_fitted_model(), self.solver.compute_posterior_covariance())


def train_model(model: FittedModel, data: TrainingData) -> TrainingResult:
    """Fit `model` to `data`, starting from its coefficients: select terms, then correct the residuals."""
    is_incremental = len(data) <= 2 * model.training_row_count + SETTINGS.warm_start_margin
    model = update_scaling(model, data)
    if data.has_items:
        model = model._replace(max_quantity=0.0)
    elif model.curve.outcome_type == "units":
        model = model._replace(max_quantity=_update_max_quantity(model.max_quantity, data))
    if not is_incremental and len(data) > 2 * SETTINGS.pilot_rows and model.training_row_count < SETTINGS.pilot_rows:
        pilot_data = data.sample_rows(SETTINGS.pilot_rows)
        model = _fit_terms(model, pilot_data, SETTINGS.cold_iterations, SETTINGS.incremental_rounds).get_fitted_model()
    if is_incremental:
        iterations, rounds = SETTINGS.incremental_iterations, SETTINGS.incremental_rounds
    else:
        iterations = SETTINGS.warm_iterations if model.training_row_count else SETTINGS.cold_iterations
        rounds = SETTINGS.base_rounds + len(data) // SETTINGS.rows_per_round
    affordable_rounds = max(SETTINGS.max_selection_cost // (len(data) * len(model.terms) ** 2 + 1), 1)
    # The model of an unchanged market adds no structure, so noise cannot mislead it. Other ensemble members do.
    adds_structure = model.prior.source_distance != UNCHANGED_DISTANCE
    rounds = min(rounds, affordable_rounds, SETTINGS.max_rounds) if adds_structure else 0
    model = model._replace(cells=model.prior.cells, boosted_trees=model.prior.boosted_trees)
    solver = _fit_terms(model, data, iterations, rounds)
    complexity = solver.complexity + term_selection.compute_selection_penalty(solver)
    if model.curve.is_mixture and not model.inherited_term_count:
        has_purchased_items = data.has_items and model.curve.outcome_type == "purchase"
        complexity += SETTINGS.item_mixture_penalty if has_purchased_items else SETTINGS.mixture_penalty
    if adds_structure:
        complexity = _add_residual_cells(solver, complexity)
        # In a revenue curve, a correction that is constant in price is confounded with the height of the peak.
        if data.covariate_count and not model.curve.is_revenue:
            complexity += _add_boosted_trees(solver)
    if not model.curve.is_revenue:
        solver.model = solver.model._replace(price_information=compute_price_information(solver))
    solver.model = period_effects.center_shocks(solver.model)
    return TrainingResult(solver, complexity)


def _update_max_quantity(max_quantity: float, data: TrainingData) -> float:
    """Return the cap on predicted quantities after training on `data`, where 0 means no cap."""
    upper_bound = compute_outlier_bounds(data.outcome)[1]
    if len(data) >= SETTINGS.small_sample_rows:
        return max(max_quantity, upper_bound)
    # A small sample cannot set a cap, but it can show that an inherited one is too low for this market.
    return SETTINGS.exceeded_cap_factor * upper_bound if 0 < max_quantity < upper_bound else max_quantity


def _create_solver(model: FittedModel, data: TrainingData, iterations: int) -> Solver:
    """Return a fit of `model` with the levels, the calendar effects and the period effects that `data` can estimate."""
    solver = Solver(model, data)
    indicator_count = int(np.sum(solver.terms[:, features.FAMILY_COLUMN] == features.INDICATOR))
    new_indicators = solver.filter_new_terms(features.create_indicator_terms(data.level_counts, data.covariates))
    solver.add_terms(new_indicators[: max(features.SETTINGS.max_indicator_terms - indicator_count, 0)])
    is_estimable = data.is_estimable.copy()
    # An inherited scaler clamps the time to the source's range. Change points follow the target's drift instead.
    is_estimable[TIME] &= not model.inherited_term_count
    declared_count = len(data.level_counts)
    context_terms = features.create_context_terms(
        declared_count, is_estimable, has_weekday_prices=follows_weekdays(data)
    )
    unconfirmed_terms = []
    if model.curve.outcome_type == "units" and len(periods := period_effects.find_periods(data)):
        context_terms = period_effects.filter_context_terms(context_terms, declared_count, periods)
        period_terms = period_effects.create_period_terms(solver.terms, declared_count, periods)
        if period_effects.expects_period_effects(model, periods):
            context_terms += period_terms
        else:
            unconfirmed_terms = period_terms
    solver.add_terms(context_terms)
    solver.fit_item_effects()
    initial_solver = copy(solver)
    fixed_prior_iterations = SETTINGS.fixed_prior_iterations * (iterations == SETTINGS.cold_iterations)
    solver.run_iterations(iterations, fixed_prior_iterations)
    if unconfirmed_terms and period_effects.has_shared_residuals(solver):
        # The fit restarts, because the other terms have absorbed a part of the shocks.
        solver = initial_solver
        solver.add_terms(unconfirmed_terms)
        solver.run_iterations(iterations, fixed_prior_iterations)
    return solver


def _fit_terms(model: FittedModel, data: TrainingData, iterations: int, rounds: int) -> Solver:
    solver = _create_solver(model, data, iterations)
    for _ in range(rounds):
        term_selection.refine_thresholds(solver)
        for _ in range(SETTINGS.max_removals_per_round):
            if not term_selection.remove_weakest_term(solver):
                break
            solver.run_iterations(1)
        previous = copy(solver)
        if not term_selection.add_best_terms(solver):
            break
        solver.run_iterations(SETTINGS.incremental_iterations)
        term_selection.refine_thresholds(solver)
        solver.run_iterations(min(iterations, SETTINGS.warm_iterations))
        # Candidates are scored on a linearisation, so their evidence is checked again once they are fitted.
        dispersion = solver.model.dispersion
        min_evidence = _compute_evidence(previous, dispersion) - SETTINGS.evidence_tolerance
        if _compute_evidence(solver, dispersion) < min_evidence:
            return previous
    return solver


def _compute_evidence(solver: Solver, dispersion: FloatArray) -> float:
    log_likelihood = float(solver.compute_row_log_likelihoods(solver.mean, dispersion).sum())
    return log_likelihood - solver.complexity - term_selection.compute_selection_penalty(solver)


def _add_residual_cells(solver: Solver, complexity: float) -> float:
    """Add trees of residual cells to the model of `solver`, and return `complexity` plus their own."""
    for _ in range(SETTINGS.max_cell_trees_per_fit):
        solver.standardize_residuals()
        tree, gain = residual_cells.fit_cell_tree(solver.likelihood, solver.data, *solver.get_row_scores(OFFSET))
        if not gain or len(solver.model.cells.roots) >= residual_cells.SETTINGS.max_trees:
            break
        initial_log_likelihood = solver.compute_log_likelihood()
        solver.model = solver.model._replace(cells=residual_cells.concatenate_cells(solver.model.cells, tree))
        solver.add_offsets(residual_cells.add_cell_offsets(np.zeros(len(solver.data)), tree, solver.data))
        complexity += abs(solver.compute_log_likelihood() - initial_log_likelihood - gain)
        solver.update_dispersion()
        if gain <= SETTINGS.min_cell_gain_per_row * len(solver.data):
            break
    return complexity


def _add_boosted_trees(solver: Solver) -> float:
    """Add boosted trees to the model of `solver`, and return their in-sample gain minus their validated gain."""
    settings, trees, failure_count = boosting.SETTINGS, list(solver.model.boosted_trees), 0
    validated_log_likelihood = solver.compute_log_likelihood()
    for index in range(min(settings.max_trees_per_fit, settings.max_trees - len(trees))):
        solver.standardize_residuals()
        tree, gain = boosting.fit_boosted_tree(solver.likelihood, solver.data, *solver.get_row_scores(OFFSET), index)
        failure_count += gain <= 0
        if failure_count > settings.max_failed_trees or (not index and gain < settings.min_first_tree_gain):
            break
        trees.append(tree)
        validated_log_likelihood += gain
        solver.add_offsets(boosting.compute_tree_offsets(tree[None], solver.data.covariates))
        solver.model = solver.model._replace(boosted_trees=np.array(trees))
    return max(solver.compute_log_likelihood() - validated_log_likelihood, 0.0)


def compute_log_evidences(results: Sequence[TrainingResult]) -> FloatArray:
    """Return the log evidence of models trained on the same rows, all at the dispersion of the closest fit."""

    def compute_mean_squared_error(solver: Solver) -> float:
        return float(np.mean((solver.outcome - solver.mean) ** 2)) * solver.model.outcome_scale**2

    solvers = [result.solver for result in results]
    closest = min(solvers, key=compute_mean_squared_error)
    center, scale, dispersion = closest.model.outcome_center, closest.model.outcome_scale, closest.model.dispersion
    # A source also covers prices that are no longer offered, so small errors at the current ones must not exclude it.
    if any(solver.model.inherited_term_count for solver in solvers):
        dispersion = dispersion + closest.likelihood.misspecification_variance
    means = ((each.model.outcome_center - center + each.model.outcome_scale * each.mean) / scale for each in solvers)
    log_likelihoods = np.array([closest.compute_row_log_likelihoods(mean, dispersion).sum() for mean in means])
    return np.asarray(log_likelihoods - [result.complexity for result in results])


def train_best_model(curves: Sequence[ResponseCurve], data: TrainingData) -> TrainingResult:
    """Fit each of `curves` to `data`, and return the fit with the highest evidence.

    Splines and interactions can approximate a segment well enough to hide it from term selection, so most initial
    models omit them.
    """
    models = [create_initial_model(curve, data, is_linear=not curve.is_revenue) for curve in curves]
    if len((full_model := create_initial_model(curves[0], data)).terms) > len(models[0].terms):
        models.insert(0, full_model)
    if not curves[0].is_revenue and len(data) < SETTINGS.small_sample_rows:
        return train_model(models[0], data)
    is_large_catalogue = data.has_items and np.count_nonzero(data.outcome) >= SETTINGS.large_catalogue_sales
    screening_rows = 2 * SETTINGS.pilot_rows if is_large_catalogue else len(data) // SETTINGS.screening_factor
    screening_data = data.sample_rows(max(screening_rows, SETTINGS.pilot_rows))
    screened = [train_model(model, screening_data) for model in models]
    evidences = compute_log_evidences(screened)
    if is_large_catalogue:
        best_model = screened[int(evidences.argmax())].solver.get_fitted_model()
        return train_model(best_model._replace(training_row_count=len(data)), data)
    is_close = evidences.max() - evidences < SETTINGS.screening_factor * SETTINGS.max_evidence_gap
    results = [train_model(result.solver.get_fitted_model(), data) for result in compress(screened, is_close)]
    return results[int(compute_log_evidences(results).argmax())]
