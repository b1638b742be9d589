"""Stepwise selection of terms by their log evidence, less a penalty for the number of candidates."""

import math
from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.demand.features import (
    ABOVE,
    COVARIATE_OFFSET,
    FACTOR_WIDTH,
    FAMILY_COLUMN,
    FIRST_FACTOR_COLUMN,
    LINEAR,
    MISSING_VALUE,
    NO_FACTOR,
    NOT_ABOVE,
    PREDICTOR_COLUMN,
    SELECTED,
    SELECTED_COPY,
    SPLINE_BASIS,
    TERM_WIDTH,
    VALUE_OFFSET,
    Factor,
    Term,
    create_spline_terms,
    create_term,
    get_factors,
    get_segment_predictors,
)
from tldp_core.demand.priors import compute_default_variances
from tldp_core.demand.response_curves import PREDICTOR_COUNT, ResponseCurve
from tldp_core.demand.solver import Solver
from tldp_core.demand.term_candidates import get_selected_indices, propose_terms


@dataclass(frozen=True)
class SelectionSettings:
    """Penalties are in nats of log evidence.

    Attributes:
        max_selected_terms: The limit on a model's own selected terms; twice this including inherited ones.
        terms_per_round: The limit on the terms that one round adds.
        base_penalty: The penalty of any selected term.
        known_threshold_penalty: The penalty of a condition that a selected term already uses.
        threshold_tolerance: Two thresholds on a covariate in [0, 1] that are closer than this count as the same.
        candidates_per_covariate: The effective number of thresholds or basis functions of one covariate.
        item_total_factor: Multiplies the penalty where rows are the sales totals of items. Successive totals of an item
            are correlated, so the likelihood overstates their evidence.
    """

    max_selected_terms: int = 16
    terms_per_round: int = 2
    base_penalty: float = 1.5
    known_threshold_penalty: float = 1.4
    threshold_tolerance: float = 0.02
    candidates_per_covariate: int = 6
    item_total_factor: float = 3.0


SETTINGS = SelectionSettings()


def _compute_term_penalty(solver: Solver, term: FloatArray, known_conditions: list[Factor]) -> float:
    penalty = SETTINGS.base_penalty
    for kind, covariate, value in get_factors(term):
        thresholds = (threshold for _, other, threshold in known_conditions if other == covariate)
        if kind >= ABOVE and any(abs(value - threshold) < SETTINGS.threshold_tolerance for threshold in thresholds):
            penalty += SETTINGS.known_threshold_penalty
        else:
            candidate_count = 1 if kind == LINEAR else SETTINGS.candidates_per_covariate
            penalty += math.log(max(solver.data.covariate_count, 1) * candidate_count)
    has_item_totals = solver.data.has_items and solver.model.curve.outcome_type == "units"
    return penalty * SETTINGS.item_total_factor if has_item_totals else penalty


def _list_conditions(terms: FloatArray) -> list[Factor]:
    selected_terms = terms[terms[:, FAMILY_COLUMN] == SELECTED]
    return [factor for term in selected_terms for factor in get_factors(term) if factor[0] >= ABOVE]


def _compute_existing_term_penalty(solver: Solver, term_index: int) -> float:
    return _compute_term_penalty(solver, solver.terms[term_index], _list_conditions(solver.terms[:term_index]))


def compute_selection_penalty(solver: Solver) -> float:
    """Return the total penalty, in nats, of the selected terms that the model of `solver` did not inherit."""
    return sum(_compute_existing_term_penalty(solver, index) for index in get_selected_indices(solver).tolist())


def _expand_candidate(curve: ResponseCurve, candidate: FloatArray) -> list[Term]:
    """Return the terms that enter with `candidate`: its whole spline, or its segment in every segment predictor."""
    predictor, factors = int(candidate[PREDICTOR_COLUMN]), get_factors(candidate)
    if factors[0][0] == SPLINE_BASIS:
        return create_spline_terms(predictor, factors[0][1])
    predictors = get_segment_predictors(curve) if all(kind >= ABOVE for kind, _, _ in factors) else ()
    copies = [create_term(other, SELECTED_COPY, factors) for other in predictors if other != predictor]
    return [create_term(predictor, SELECTED, factors), *copies]


def add_best_terms(solver: Solver) -> bool:
    """Add the candidates whose evidence, given the existing terms, exceeds their penalty. Return True if any did."""
    if (
        not solver.data.covariate_count
        or len(get_selected_indices(solver)) >= SETTINGS.max_selected_terms
        or np.sum(solver.terms[:, FAMILY_COLUMN] == SELECTED) >= 2 * SETTINGS.max_selected_terms
    ):
        return False
    solver.linearize_model()
    candidates = np.array(propose_terms(solver), dtype=np.float64)
    if not len(candidates):
        return False
    derivatives = solver.scaled_derivatives[:PREDICTOR_COUNT].astype(np.float32)
    jacobian = solver.build_design(candidates) * derivatives[candidates[:, PREDICTOR_COLUMN].astype(np.int64)]
    scores, information = solver.score_candidates(jacobian)
    # The default variances treat the first two terms specially.
    variances = compute_default_variances(solver.model.curve, np.vstack([solver.terms[:2], candidates]))[2:]
    known_conditions = _list_conditions(solver.terms)
    penalties = np.array([_compute_term_penalty(solver, candidate, known_conditions) for candidate in candidates])
    initial_term_count = len(solver.terms)
    for _ in range(SETTINGS.terms_per_round):
        precisions = np.maximum(information.diagonal(), 0) + 1 / variances
        gains = (scores**2 / precisions - np.log(precisions * variances)) / 2 - penalties
        best = int(gains.argmax())
        if gains[best] <= 0:
            break
        solver.add_terms(_expand_candidate(solver.model.curve, candidates[best]))
        projection = information[best] / precisions[best]
        scores, information = scores - projection * scores[best], information - np.outer(projection, information[best])
        penalties[best] = np.inf
    return len(solver.terms) > initial_term_count


def _find_copies(solver: Solver, term_index: int) -> IntArray:
    """Return the indices of a selected term and of its copies in other predictors."""
    inherited_count = solver.model.inherited_term_count
    terms = solver.terms[inherited_count:]
    has_same_factors = (terms[:, FIRST_FACTOR_COLUMN:] == solver.terms[term_index, FIRST_FACTOR_COLUMN:]).all(axis=1)
    return inherited_count + np.flatnonzero(has_same_factors & (terms[:, FAMILY_COLUMN] >= SELECTED))


def remove_weakest_term(solver: Solver) -> bool:
    """Remove the weakest selected term if its Wald statistic no longer exceeds its penalty. Return True if it did."""
    coefficients, covariance = solver.model.coefficients, solver.covariance

    def compute_precision_product(indices: IntArray) -> FloatArray:
        return np.asarray(np.linalg.solve(covariance[np.ix_(indices, indices)], coefficients[indices]), np.float64)

    margins = {}
    for index in get_selected_indices(solver).tolist():
        copies = _find_copies(solver, index)
        evidence = coefficients[copies] @ compute_precision_product(copies) / 2
        margins[index] = evidence - _compute_existing_term_penalty(solver, index)
    if not margins or min(margins.values()) > 0:
        return False
    removed = _find_copies(solver, min(margins, key=margins.__getitem__))
    conditional_means = coefficients - covariance[:, removed] @ compute_precision_product(removed)
    solver.retain_terms(~np.isin(np.arange(len(coefficients)), removed), conditional_means)
    return True


def refine_thresholds(solver: Solver) -> None:
    """Move each numeric threshold of each selected segment to its posterior median."""
    terms = solver.terms
    for index in get_selected_indices(solver).tolist():
        columns = [
            column
            for column in range(FIRST_FACTOR_COLUMN, TERM_WIDTH, FACTOR_WIDTH)
            if terms[index, column] in (ABOVE, NOT_ABOVE) and terms[index, column + VALUE_OFFSET] != MISSING_VALUE
        ]
        if not columns:
            continue
        copies = _find_copies(solver, index)
        effects = np.bincount(solver.term_predictors[copies], solver.model.coefficients[copies], PREDICTOR_COUNT)
        signs = 1.0 - 2 * solver.design[index]  # +1 moves a row into the segment, and -1 out of it
        toggled_mean, _ = solver.compute_means(solver.predictors + signs[:, None] * effects)
        changes = solver.compute_row_log_likelihoods(toggled_mean) - solver.compute_row_log_likelihoods(solver.mean)
        for column in columns:
            terms[copies, column + VALUE_OFFSET] = _estimate_threshold(solver, index, column, signs * changes)
        solver.design[copies] = solver.build_design(terms[index : index + 1])
        solver.set_coefficients(solver.model.coefficients)


def _estimate_threshold(solver: Solver, term_index: int, column: int, membership_gains: FloatArray) -> float:
    """Return the posterior median of the threshold of the factor at `column`, given the term's other conditions."""
    term = solver.terms[term_index]
    other_conditions = term[None].copy()
    other_conditions[0, column] = NO_FACTOR
    values = solver.data.covariates[:, int(term[column + COVARIATE_OFFSET])]
    rows = np.flatnonzero((solver.build_design(other_conditions)[0] != 0) & ~np.isnan(values))
    rows = rows[np.argsort(values[rows], kind="stable")]
    sorted_values = values[rows]
    boundaries = np.flatnonzero(np.diff(sorted_values))
    if not len(boundaries):
        return float(term[column + VALUE_OFFSET])
    log_likelihoods = np.cumsum(membership_gains[rows])[boundaries] * (-1 if term[column] == ABOVE else 1)
    cumulative_mass = np.cumsum(np.exp(log_likelihoods - log_likelihoods.max()))
    median = boundaries[np.searchsorted(cumulative_mass, cumulative_mass[-1] / 2)]
    return float(sorted_values[median] + sorted_values[median + 1]) / 2
