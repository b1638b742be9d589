"""Candidate terms that match a model's residuals: segments, interactions and spline basis functions.

A segment is a conjunction of up to four conditions on the covariates.
"""

from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import IntArray
from tldp_core.demand.features import (
    ABOVE,
    CONTEXT,
    EQUAL,
    FAMILY_COLUMN,
    FIRST_FACTOR_COLUMN,
    INDICATOR,
    LINEAR,
    MAX_FACTORS,
    NOT_ABOVE,
    NOT_EQUAL,
    SELECTED,
    SLOPE,
    TERM_WIDTH,
    Factor,
    Term,
    create_spline_terms,
    create_term,
    get_factors,
    get_segment_predictors,
)
from tldp_core.demand.response_curves import LEVEL, SENSITIVITY, VALUATION
from tldp_core.demand.solver import Solver
from tldp_core.demand.trees import create_split_target, find_best_splits

_NEGATED_KINDS: dict[float, int] = {ABOVE: NOT_ABOVE, NOT_ABOVE: ABOVE, EQUAL: NOT_EQUAL, NOT_EQUAL: EQUAL}


@dataclass(frozen=True)
class CandidateSettings:
    """The breadth of the search, for each linear predictor.

    Attributes:
        tree_depth: The depth of the trees whose nodes are candidate segments.
        root_split_count: The number of covariates on which those trees start.
        min_split_gain: The log likelihood gain that makes a node a candidate.
        ridge: The L2 penalty in every score.
        refined_segment_count: This many of the newest selected segments are split further.
        varied_segment_count: This many of the oldest selected segments have their conditions negated or dropped.
        interaction_count: The number of candidate products of two terms.
        spline_count: The number of candidate spline basis functions.
    """

    tree_depth: int = 3
    root_split_count: int = 2
    min_split_gain: float = 2.5
    ridge: float = 10.0
    refined_segment_count: int = 6
    varied_segment_count: int = 4
    interaction_count: int = 3
    spline_count: int = 2


SETTINGS = CandidateSettings()


def get_selected_indices(solver: Solver) -> IntArray:
    """Return the indices of the selected terms that the model did not inherit."""
    inherited_count = solver.model.inherited_term_count
    return inherited_count + np.flatnonzero(solver.terms[inherited_count:, FAMILY_COLUMN] == SELECTED)


def propose_terms(solver: Solver) -> list[Term]:
    """Return candidates that the linearised `solver` does not have yet."""
    predictors = get_segment_predictors(solver.model.curve)
    segments = [term for predictor in predictors for term in _propose_segments(solver, predictor)]
    return solver.filter_new_terms(segments + _propose_smooth_terms(solver))


def _propose_segments(solver: Solver, predictor: int) -> list[Term]:
    """Return the nodes of shallow trees on the residuals of `predictor`, rooted at all rows and at known segments."""
    terms, target = solver.terms, create_split_target(*solver.get_row_scores(predictor), SETTINGS.ridge)
    pending: list[tuple[list[Factor], IntArray, int]] = [([], np.arange(len(solver.data)), SETTINGS.tree_depth)]
    is_segment = (terms[:, FAMILY_COLUMN] == SELECTED) & (terms[:, FIRST_FACTOR_COLUMN] >= ABOVE)
    for t in np.flatnonzero(is_segment & (solver.term_predictors == predictor))[-SETTINGS.refined_segment_count :]:
        conditions = get_factors(terms[t])
        if len(conditions) < MAX_FACTORS:
            pending.append((conditions, np.flatnonzero(solver.design[t]), 1))
        if len(conditions) == 1:
            pending.append(([_negate_condition(conditions[0])], np.flatnonzero(solver.design[t] == 0), 1))
    candidates = [
        create_term(predictor, SELECTED, conditions)
        for t in get_selected_indices(solver)[: SETTINGS.varied_segment_count]
        for conditions in _list_adjacent_segments(get_factors(terms[t]))
    ]
    for conditions, rows, depth in pending:
        for split in find_best_splits(solver.data.bins, rows, target, 1 if conditions else SETTINGS.root_split_count):
            for condition, mask in (split.condition, split.mask), (_negate_condition(split.condition), ~split.mask):
                if split.gain > SETTINGS.min_split_gain:
                    candidates.append(create_term(predictor, SELECTED, [*conditions, condition]))
                if depth > 1:
                    pending.append(([*conditions, condition], rows[mask], depth - 1))
    return candidates


def _list_adjacent_segments(conditions: list[Factor]) -> list[list[Factor]]:
    """Return the segments in which one of `conditions` is negated or dropped."""
    if len(conditions) < 2 or min(kind for kind, _, _ in conditions) < ABOVE:
        return []
    return [
        [*conditions[:k], *replacement, *conditions[k + 1 :]]
        for k in range(len(conditions))
        for replacement in ([_negate_condition(conditions[k])], [])
    ]


def _negate_condition(condition: Factor) -> Factor:
    kind, covariate, value = condition
    return _NEGATED_KINDS[kind], covariate, value


def _propose_smooth_terms(solver: Solver) -> list[Term]:
    """Return the products of two main effects, and the spline basis functions, with the highest score statistics."""
    families, predictors = solver.terms[:, FAMILY_COLUMN], solver.term_predictors
    is_declared = np.isin(families, (SLOPE, INDICATOR)) & (predictors == SENSITIVITY)
    is_context = (families == CONTEXT) & (predictors == LEVEL) & (solver.terms[:, FIRST_FACTOR_COLUMN] == LINEAR)
    main_effects = np.flatnonzero(is_declared | is_context)
    if not len(main_effects):
        return []
    factors, design = [get_factors(solver.terms[t])[0] for t in main_effects], solver.design[main_effects]
    splines = [term for kind, j, _ in factors if kind == LINEAR for term in create_spline_terms(0, j)[1:-1]]
    spline_design = solver.build_design(np.array(splines, dtype=np.float64).reshape(-1, TERM_WIDTH))
    squares, spline_squares, candidates = design * design, spline_design**2, []
    for predictor in LEVEL, VALUATION, SENSITIVITY:
        gradient, hessian = (values.astype(np.float32) for values in solver.get_row_scores(predictor))
        pair_stds = np.sqrt((squares * hessian) @ squares.T + SETTINGS.ridge)
        pair_scores = np.triu(np.abs((design * gradient) @ design.T) / pair_stds)
        for pair in np.argsort(-pair_scores, axis=None)[: SETTINGS.interaction_count]:
            candidates.append(create_term(predictor, SELECTED, [factors[k] for k in divmod(int(pair), len(design))]))
        spline_scores = np.abs(spline_design @ gradient) / np.sqrt(spline_squares @ hessian + SETTINGS.ridge)
        for index in np.argsort(-spline_scores)[: SETTINGS.spline_count]:
            candidates.append((predictor, SELECTED, *splines[index][FIRST_FACTOR_COLUMN:]))
    return candidates
