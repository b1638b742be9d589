"""The terms of the linear predictors, and their design matrix.

A term is a row of `TERM_WIDTH` floats: its predictor, its family, and up to `MAX_FACTORS` factors whose product is its
value. Floats, not objects, let kernels read terms and snapshots store them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from tldp_core.arrays import BoolArray, Float32Array, FloatArray
from tldp_core.demand import shape_functions
from tldp_core.demand.context import CONTEXT_COUNT, CONTEXT_LEVEL_COUNTS, LIST_PRICE, TIME, WEEKDAY
from tldp_core.demand.response_curves import (
    LEVEL,
    MIXTURE_GAP,
    MIXTURE_WEIGHT,
    PREDICTOR_COUNT,
    SENSITIVITY,
    SHAPE,
    SHIFT,
    VALUATION,
    WARP,
    ResponseCurve,
)
from tldp_core.jit import compile_kernel

Term = tuple[float, ...]
Factor = tuple[float, float, float]
"""A kind, a covariate index and a value."""

PREDICTOR_COLUMN, FAMILY_COLUMN, FIRST_FACTOR_COLUMN = 0, 1, 2
COVARIATE_OFFSET, VALUE_OFFSET, FACTOR_WIDTH = 1, 2, 3
MAX_FACTORS = 4
TERM_WIDTH = FIRST_FACTOR_COLUMN + FACTOR_WIDTH * MAX_FACTORS

NO_FACTOR, LINEAR, SPLINE_BASIS, ABOVE, NOT_ABOVE, EQUAL, NOT_EQUAL = range(7)
"""Factor kinds. The last four are conditions, in which a missing value is `MISSING_VALUE`."""
MISSING_VALUE = -1.0

INTERCEPT, TREND, SLOPE, SPLINE, INTERACTION, INDICATOR, CONTEXT, SELECTED, SELECTED_COPY = range(9)
"""Term families; a family shares a prior. Term selection adds `SELECTED` terms, and copies them to other predictors."""
FAMILY_COUNT = 9

RAW_VALUES, SCORES = 0, 1
"""The indices on the first axis of the array that `scale_covariates` returns."""
_SPLINE_CENTERS = (-2.0, -1.2, -0.4, 0.4, 1.2, 2.0)
_SPLINE_BASIS_MEAN = 0.35
_SCALER_QUANTILES = np.array([0.002, 0.01, 0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.84, 0.92, 0.97, 0.99, 0.998])


@dataclass(frozen=True)
class FeatureSettings:
    """Limits on a model's initial terms, and the thresholds of covariate scaling.

    Attributes:
        max_indicator_terms: Rarer levels get no term, and are predicted like the average level.
        min_indicator_rows: A level needs this many rows to get a term.
        frequent_indicator_count: This many of the most frequent levels also get a price sensitivity term.
        max_nonlinear_covariates: With more numeric covariates, a model starts with no splines or interactions.
        max_mixture_covariates: With more numeric covariates, the second mixture component gets no slopes.
        scaler_sample_size: The approximate number of rows from which a covariate's scaling is estimated.
        min_scaler_rows: A covariate with fewer values keeps the default scaling.
        max_skewness: A covariate with a larger absolute skewness is mapped to normal scores.
        min_distinct_knots: Normal scores also need this many distinct quantiles.
    """

    max_indicator_terms: int = 260
    min_indicator_rows: int = 3
    frequent_indicator_count: int = 12
    max_nonlinear_covariates: int = 6
    max_mixture_covariates: int = 10
    scaler_sample_size: int = 5_000
    min_scaler_rows: int = 10
    max_skewness: float = 1.2
    min_distinct_knots: int = 5


SETTINGS = FeatureSettings()


def create_term(predictor: int, family: int, factors: Iterable[Factor] = ()) -> Term:
    """Return the term of `predictor` and `family` whose value is the product of `factors`."""
    values = (predictor, family, *(value for factor in factors for value in factor))
    return values + (0.0,) * (TERM_WIDTH - len(values))


def get_factors(term: FloatArray) -> list[Factor]:
    """Return the factors of `term`, without its padding."""
    factors = term[FIRST_FACTOR_COLUMN:].reshape(-1, FACTOR_WIDTH).tolist()
    return [(kind, covariate, value) for kind, covariate, value in factors if kind]


def create_spline_terms(predictor: int, covariate: float) -> list[Term]:
    """Return the basis terms of a spline in the covariate with index `covariate`."""
    return [create_term(predictor, SPLINE, [(SPLINE_BASIS, covariate, center)]) for center in _SPLINE_CENTERS]


def fit_covariate_scaler(covariates: FloatArray) -> FloatArray:
    """Return each covariate's knots and the scores at them, with the shape (covariates, 2, knots).

    The scores are standard scores or, for a skewed covariate, normal scores. The calendar's cycles keep the default
    scaling. The time and the list price are clamped to their observed range, so that neither is extrapolated.
    """
    knot_count = len(_SCALER_QUANTILES)
    scaler = np.empty((covariates.shape[1], 2, knot_count))
    scaler[:] = np.linspace(0, 1, knot_count), np.linspace(-2, 2, knot_count)
    declared_count = covariates.shape[1] - CONTEXT_COUNT
    for j in range(declared_count + TIME, covariates.shape[1]):
        if len(values := covariates[~np.isnan(covariates[:, j]), j]) and np.ptp(values):
            scaler[j, 0] = np.linspace(values.min(), values.max(), knot_count)
    for j, column in enumerate(covariates[:: 1 + len(covariates) // SETTINGS.scaler_sample_size, :declared_count].T):
        values = np.sort(column[~np.isnan(column)])
        if len(values) < SETTINGS.min_scaler_rows or (std := values.std()) < 1e-12:
            continue
        knots = values[(_SCALER_QUANTILES * len(values)).astype(int)]
        skewness = np.mean(((values - values.mean()) / std) ** 3)
        if abs(skewness) > SETTINGS.max_skewness and len(set(knots)) >= SETTINGS.min_distinct_knots:
            midranks = (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / (2 * len(values))
            scaler[j] = knots, ndtri(midranks)
        else:
            scores = np.linspace(-3, 3, knot_count)
            scaler[j] = values.mean() + std * scores, scores
    return scaler


@compile_kernel
def scale_covariates(scaler: FloatArray, covariates: FloatArray) -> FloatArray:
    """Return the `RAW_VALUES` and the `SCORES` of `covariates`, with the shape (2, covariates, rows)."""
    scaled = np.empty((2, covariates.shape[1], len(covariates)))
    knot_count = scaler.shape[2]
    for j in range(covariates.shape[1]):
        for i in range(len(covariates)):
            value, upper = covariates[i, j], 0
            for knot in range(knot_count):
                upper += value > scaler[j, 0, knot]
            if np.isnan(value):
                value, score = MISSING_VALUE, 0.0
            elif upper == 0 or upper == knot_count:
                score = scaler[j, 1, max(upper - 1, 0)]
            else:
                fraction = (value - scaler[j, 0, upper - 1]) / (scaler[j, 0, upper] - scaler[j, 0, upper - 1])
                score = scaler[j, 1, upper - 1] + fraction * (scaler[j, 1, upper] - scaler[j, 1, upper - 1])
            scaled[RAW_VALUES, j, i], scaled[SCORES, j, i] = value, score
    return scaled


@compile_kernel
def evaluate_condition(kind: float, operand: float, value: float) -> bool:
    """Return whether a covariate's `value` satisfies the condition of this `kind` with `operand`."""
    if kind <= NOT_ABOVE:
        return (value > operand) == (kind == ABOVE)
    return (value == operand) == (kind == EQUAL)


@compile_kernel
def build_design_matrix(terms: FloatArray, scaled_covariates: FloatArray) -> Float32Array:
    """Return the value of each term for each row of `scaled_covariates`, with the shape (terms, rows)."""
    row_count = scaled_covariates.shape[2]
    design = np.ones((len(terms), row_count), np.float32)
    for t in range(len(terms)):
        for column in range(FIRST_FACTOR_COLUMN, TERM_WIDTH, FACTOR_WIDTH):
            kind, operand = terms[t, column], terms[t, column + VALUE_OFFSET]
            j = int(terms[t, column + COVARIATE_OFFSET])
            if kind == LINEAR:
                for i in range(row_count):
                    design[t, i] *= scaled_covariates[SCORES, j, i]
            elif kind == SPLINE_BASIS:
                for i in range(row_count):
                    distance = scaled_covariates[SCORES, j, i] - operand
                    design[t, i] *= max(1 - 0.5 * distance**2, 0.0) ** 2 - _SPLINE_BASIS_MEAN
            elif kind != NO_FACTOR:
                for i in range(row_count):
                    design[t, i] *= evaluate_condition(kind, operand, scaled_covariates[RAW_VALUES, j, i])
    return design


def _list_indicator_factors(level_counts: Sequence[int], covariates: FloatArray) -> list[Factor]:
    """Return a condition for each sufficiently frequent level or missing value, most frequent first."""
    candidates = []
    for j, level_count in enumerate(level_counts):
        is_missing = np.isnan(covariates[:, j])
        candidates.append((int(is_missing.sum()), j, MISSING_VALUE))
        if level_count:
            row_counts = np.bincount(covariates[~is_missing, j].astype(np.int64))
            candidates += [(int(row_counts[level]), j, float(level)) for level in np.flatnonzero(row_counts)]
    most_frequent = sorted(candidates, key=lambda candidate: -candidate[0])[: SETTINGS.max_indicator_terms]
    return [(EQUAL, j, level) for row_count, j, level in most_frequent if row_count >= SETTINGS.min_indicator_rows]


def create_indicator_terms(level_counts: Sequence[int], covariates: FloatArray) -> list[Term]:
    """Return the terms for the levels and missing values that occur in `covariates`, most frequent first."""
    factors = _list_indicator_factors(level_counts, covariates)
    frequent, rare = factors[: SETTINGS.frequent_indicator_count], factors[SETTINGS.frequent_indicator_count :]
    pairs = [(predictor, factor) for factor in frequent for predictor in (VALUATION, LEVEL, SENSITIVITY)]
    pairs += [(predictor, factor) for predictor in (VALUATION, LEVEL) for factor in rare]
    return [create_term(predictor, INDICATOR, [factor]) for predictor, factor in pairs[: SETTINGS.max_indicator_terms]]


def create_context_terms(declared_count: int, is_estimable: BoolArray, *, has_weekday_prices: bool) -> list[Term]:
    """Return the terms of the context columns in the mask `is_estimable`, which follow `declared_count` covariates.

    Each weekday has a valuation of its own only if `has_weekday_prices`, since the terms otherwise add mostly noise.
    """
    factors: list[Factor] = []
    for column in np.flatnonzero(is_estimable).tolist():
        j = declared_count + column
        factors += [(EQUAL, j, level) for level in range(CONTEXT_LEVEL_COUNTS[column])] or [(LINEAR, j, 0)]
    # The list price already scales the valuation.
    level_only = (LIST_PRICE,) if has_weekday_prices else (LIST_PRICE, WEEKDAY)
    valuation_factors = [factor for factor in factors if factor[1] - declared_count not in level_only]
    terms = [create_term(LEVEL, CONTEXT, [factor]) for factor in factors]
    return terms + [create_term(VALUATION, CONTEXT, [factor]) for factor in valuation_factors]


def _create_shared_terms(predictor: int, term_count: int, trend_count: int) -> list[Term]:
    return [
        create_term(predictor, TREND if k < trend_count else SPLINE, [(NO_FACTOR, 0, k)]) for k in range(term_count)
    ]


def create_initial_terms(
    curve: ResponseCurve, level_counts: Sequence[int], covariates: FloatArray, *, is_linear: bool = False
) -> list[Term]:
    """Return the terms that a new model starts with. `is_linear` omits the covariates' splines and interactions."""
    terms = _create_shared_terms(SHAPE, shape_functions.SHAPE_TERM_COUNT, shape_functions.SHAPE_TREND_COUNT)
    terms += _create_shared_terms(WARP, shape_functions.WARP_TERM_COUNT, shape_functions.WARP_TREND_COUNT)
    predictor_count = PREDICTOR_COUNT if curve.is_mixture else MIXTURE_WEIGHT
    terms += [create_term(predictor, INTERCEPT) for predictor in range(predictor_count)]
    numeric = [j for j, level_count in enumerate(level_counts) if not level_count]
    sloped_predictors = [LEVEL, VALUATION, SENSITIVITY]
    if curve.is_mixture and len(numeric) <= SETTINGS.max_mixture_covariates:
        sloped_predictors += [MIXTURE_WEIGHT, MIXTURE_GAP]
    terms += [create_term(predictor, SLOPE, [(LINEAR, j, 0)]) for predictor in sloped_predictors for j in numeric]
    if len(numeric) <= SETTINGS.max_nonlinear_covariates and not is_linear:
        pairs = [[(LINEAR, j, 0), (LINEAR, k, 0)] for j in numeric for k in numeric if j <= k]
        for predictor in (LEVEL, VALUATION) if curve.is_revenue else (VALUATION,):
            terms += [term for j in numeric for term in create_spline_terms(predictor, j)]
            terms += [create_term(predictor, INTERACTION, pair) for pair in pairs]
    return terms + create_indicator_terms(level_counts, covariates)


def get_segment_predictors(curve: ResponseCurve) -> tuple[int, ...]:
    """Return the predictors that a segment's terms may enter. A segment scales valuations, so it bypasses the warp."""
    return (LEVEL, VALUATION, SENSITIVITY) if curve == ResponseCurve.CUBIC else (LEVEL, SHIFT, SENSITIVITY)
