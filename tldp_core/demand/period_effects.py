"""Random effects of the periods in a catalogue's sales totals.

All items of one period share its shocks, such as a rival's promotion or the weather. Without these terms each row
counts as independent evidence, so the season, the curve and term selection fit the shocks of single weeks.
"""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand import features
from tldp_core.demand.context import CONTEXT_COUNT, DAY_RANGE, SEASON, TIME
from tldp_core.demand.features import ABOVE, EQUAL, INDICATOR, INTERACTION, NOT_ABOVE, Term, create_term
from tldp_core.demand.fitted_rows import FittedRows
from tldp_core.demand.model import FittedModel
from tldp_core.demand.response_curves import LEVEL
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT
from tldp_core.demand.training_data import TrainingData

_MIN_PERIOD_ROWS = 3
_MAX_PERIODS = 160
"""Rows with more distinct times are not treated as period totals. It also limits a model's period terms."""
_DRIFT_SEGMENT_COUNT = 16
_MIN_SEASON_DAYS = 700
_MIN_SHOCK_SCORE = 5.0
"""The standard deviations by which the periods' chi-squared statistic must exceed its mean without shocks."""
_MAX_SHOCK_DAYS = 80
"""Shocks average out over a longer period, so the differences between such periods are a drift."""
_COVARIATE_COLUMN = features.FIRST_FACTOR_COLUMN + features.COVARIATE_OFFSET


def find_periods(data: TrainingData) -> FloatArray:
    """Return the ascending values of the `TIME` column that several rows of items share; none if there are many."""
    times = data.covariates[:, len(data.level_counts) + TIME]
    periods, row_counts = np.unique(times[~np.isnan(times) & data.has_items], return_counts=True)
    return periods[(row_counts >= _MIN_PERIOD_ROWS) & (len(periods) <= _MAX_PERIODS)]


def _has_shocks(periods: FloatArray) -> bool:
    return len(periods) < 2 or bool(np.median(np.diff(periods)) * DAY_RANGE <= _MAX_SHOCK_DAYS)


def expects_period_effects(model: FittedModel, periods: FloatArray) -> bool:
    """Return True if `model` already has period terms, or if `periods` are so long that a drift needs no evidence."""
    terms = model.terms[np.isin(model.terms[:, features.FAMILY_COLUMN], (INDICATOR, INTERACTION))]
    return not _has_shocks(periods) or len(model.covariate_scaler) - CONTEXT_COUNT + TIME in terms[:, _COVARIATE_COLUMN]


def has_shared_residuals(rows: FittedRows) -> bool:
    """Return True if the residuals of the periods are larger than independent rows explain.

    Without that evidence, period terms would only discard what the price changes between periods show.
    """
    rows.standardize_residuals()
    _, codes = np.unique(rows.data.covariates[:, len(rows.data.level_counts) + TIME], return_inverse=True)
    scores, information = (np.bincount(codes, values) for values in rows.get_row_scores(LEVEL))
    return bool(np.sum(scores**2 / (information + 1e-12) - 1) > _MIN_SHOCK_SCORE * np.sqrt(2 * len(scores)))


def create_period_terms(terms: FloatArray, declared_count: int, periods: FloatArray) -> list[Term]:
    """Return the terms to add to `terms`: an independent shock for each of `periods`, and a random walk of the level.

    Each is zero after the last period, so a forecast has no shock and keeps the latest level.
    """
    column = declared_count + TIME
    kinds = terms[terms[:, _COVARIATE_COLUMN] == column, features.FIRST_FACTOR_COLUMN]
    has_shocks = _has_shocks(periods)
    shock_count = max(_MAX_PERIODS - np.count_nonzero(kinds == EQUAL), 0) if has_shocks else 0
    new_terms = [create_term(LEVEL, INDICATOR, [(EQUAL, column, period)]) for period in periods[::-1][:shock_count]]
    if (len(periods) >= _DRIFT_SEGMENT_COUNT or not has_shocks) and NOT_ABOVE not in kinds:
        knots = np.quantile(periods, np.arange(1, _DRIFT_SEGMENT_COUNT) / _DRIFT_SEGMENT_COUNT, method="lower")
        # The steps need a prior variance of their own, and the level has no other `INTERACTION` terms.
        family = INTERACTION if has_shocks else INDICATOR
        # The second condition gives an offer without a time the latest level.
        new_terms += [create_term(LEVEL, family, [(NOT_ABOVE, column, knot), (ABOVE, column, 0.0)]) for knot in knots]
    return new_terms


def center_shocks(model: FittedModel) -> FittedModel:
    """Return `model` with the mean multiplier of its shocks in the intercept. A period with a shock keeps its fit.

    A forecast has no shock, so it is otherwise the median of a future period, which is below the mean.
    """
    is_time = model.terms[:, _COVARIATE_COLUMN] == len(model.covariate_scaler) - CONTEXT_COUNT + TIME
    if not (is_shock := is_time & (model.terms[:, features.FIRST_FACTOR_COLUMN] == EQUAL)).any():
        return model
    log_mean = np.log(np.exp(model.coefficients[is_shock]).mean())
    coefficients = model.coefficients - log_mean * is_shock
    coefficients[SHARED_TERM_COUNT + LEVEL] += log_mean
    return model._replace(coefficients=coefficients)


def filter_context_terms(context_terms: list[Term], declared_count: int, periods: FloatArray) -> list[Term]:
    """Return `context_terms` with the season and the trend in the level only, where the period terms control them.

    The season is omitted until it has been observed twice, because one cycle cannot be told from a drift.
    """
    has_season = np.ptp(periods) * DAY_RANGE >= _MIN_SEASON_DAYS

    def is_kept(term: Term) -> bool:
        column = term[_COVARIATE_COLUMN] - declared_count
        is_level = term[features.PREDICTOR_COLUMN] == LEVEL
        return not SEASON <= column <= TIME or (is_level and bool(column == TIME or has_season))

    return list(filter(is_kept, context_terms))
