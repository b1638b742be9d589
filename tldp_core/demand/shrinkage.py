"""Empirical Bayes estimation of the coefficients' prior variances, by MacKay's fixed-point updates."""

from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.demand import features
from tldp_core.demand.features import CONTEXT, FIRST_FACTOR_COLUMN, INDICATOR, INTERCEPT, SLOPE
from tldp_core.demand.model import VARIANCE_FAMILY_COUNT, FittedModel
from tldp_core.demand.priors import compute_default_variances
from tldp_core.demand.response_curves import WARP
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT


@dataclass(frozen=True)
class ShrinkageSettings:
    """Regularisation of the variance updates.

    Attributes:
        group_pseudo_count: The pseudo-observations that tie a group's variance to its family's.
        family_pseudo_count: The pseudo-observations that tie a family's variance to the default.
        max_family_factor: The limit on a family's multiplier of its default variance.
        max_variance_factor: The limit on any variance, as a multiple of the default of a model with no source.
        max_intercept_variance_factor: The same for an intercept, which must follow a market of any size.
    """

    group_pseudo_count: float = 2.0
    family_pseudo_count: float = 1.0
    max_family_factor: float = 100.0
    max_variance_factor: float = 6.0
    max_intercept_variance_factor: float = 64.0


SETTINGS = ShrinkageSettings()


def _assign_variance_groups(model: FittedModel) -> tuple[IntArray, IntArray]:
    """Return each term's variance family, and its group: the terms that share one variance, such as a spline's.

    At one price, fewer buyers and lower valuations are indistinguishable. An inherited term is therefore grouped with
    the same term in the other predictors, so that a difference in one widens all, and exploration separates them.
    """
    terms = model.terms
    index, term_family = np.arange(len(terms)), terms[:, features.FAMILY_COLUMN].astype(np.int64)
    kind, covariate, value, second_kind = terms[:, FIRST_FACTOR_COLUMN : FIRST_FACTOR_COLUMN + 4].T
    is_inherited = index < model.inherited_term_count
    is_linked = (
        is_inherited & np.isin(term_family, (INTERCEPT, SLOPE, INDICATOR, CONTEXT)) & (not model.curve.is_revenue)
    )
    is_spline = (kind == features.SPLINE_BASIS) & (second_kind == features.NO_FACTOR)
    predictor = terms[:, features.PREDICTOR_COLUMN].astype(np.int64) * ~is_linked
    family = (is_inherited * (WARP + 1) + predictor) * features.FAMILY_COUNT + term_family
    subgroup = np.where(is_linked, value + 1, index * ~is_spline).astype(np.int64)
    key = (subgroup * (len(model.covariate_scaler) + 1) + covariate.astype(np.int64)) * VARIANCE_FAMILY_COUNT + family
    return family, np.unique(key, return_inverse=True)[1]


def update_prior_variances(model: FittedModel, squared_effects: FloatArray, effective_dof: FloatArray) -> FittedModel:
    """Return `model` after one update of `prior_variances` and `family_variance_factors`.

    `squared_effects` is each coefficient's squared posterior deviation from its prior mean, divided by its prior
    variance. `effective_dof` is the degrees of freedom that the data determine in each coefficient.
    """
    family, group = _assign_variance_groups(model)
    family_effects = model.family_variance_factors * np.bincount(family, squared_effects, VARIANCE_FAMILY_COUNT)
    family_dof = np.bincount(family, effective_dof, VARIANCE_FAMILY_COUNT)
    factors = np.minimum(
        (family_effects + SETTINGS.family_pseudo_count) / (family_dof + SETTINGS.family_pseudo_count),
        SETTINGS.max_family_factor,
    )
    defaults = compute_default_variances(
        model.curve, model.terms, model.inherited_term_count, model.prior.source_distance, is_anchored=model.is_anchored
    )
    data_effects = np.bincount(group, squared_effects * model.prior_variances / defaults)[group]
    group_effects = data_effects + SETTINGS.group_pseudo_count * factors[family]
    variances = defaults * group_effects / (np.bincount(group, effective_dof)[group] + SETTINGS.group_pseudo_count)
    # The shared coefficients are in an exponent, where a loose prior lets them diverge.
    variances[:SHARED_TERM_COUNT] = (defaults * factors[family])[:SHARED_TERM_COUNT]
    # The curvature decides how demand is extrapolated, so a local fit must not loosen its prior.
    is_curvature = model.terms[:, features.FAMILY_COLUMN] == features.TREND
    variances[is_curvature] = np.minimum(variances, defaults)[is_curvature]
    is_intercept = model.terms[:, features.FAMILY_COLUMN] == INTERCEPT
    max_factors = np.where(is_intercept, SETTINGS.max_intercept_variance_factor, SETTINGS.max_variance_factor)
    max_variances = max_factors * compute_default_variances(model.curve, model.terms)
    return model._replace(prior_variances=np.minimum(variances, max_variances), family_variance_factors=factors)
