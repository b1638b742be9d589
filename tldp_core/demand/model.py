"""One parametric demand model: its prior and its posterior, as immutable arrays."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray
from tldp_core.demand.boosting import NO_TREES
from tldp_core.demand.features import FAMILY_COUNT, create_initial_terms, fit_covariate_scaler
from tldp_core.demand.item_effects import DEFAULT_ITEM_MODEL, NO_ITEMS, ItemModel
from tldp_core.demand.likelihoods import LIKELIHOODS, Likelihood
from tldp_core.demand.priors import RELATED_DISTANCE, PriorAnchor, compute_default_means, compute_default_variances
from tldp_core.demand.residual_cells import NO_CELLS, ResidualCells
from tldp_core.demand.response_curves import WARP, ResponseCurve, tabulate_shape_functions, transform_prices
from tldp_core.demand.shape_functions import TERM_SLICES
from tldp_core.demand.training_data import TrainingData

POSTERIOR_SAMPLE_COUNT = 24
VARIANCE_FAMILY_COUNT = 2 * (WARP + 1) * FAMILY_COUNT
"""One for each predictor and term family, for inherited and for new terms."""
_NO_ANCHOR = PriorAnchor()
_INITIAL_DISPERSION = (1.0, 0.3)
_RELATIVE_JITTER, _ABSOLUTE_JITTER = 1e-8, 1e-12
"""Added to a covariance's diagonal so that its Cholesky factor exists despite rounding."""


class TransferPrior(NamedTuple):
    """The posterior of a source's model, as the prior of a target's. All arrays are empty if there is no source.

    Attributes:
        mean: The coefficients of the model's first terms, which are the inherited ones.
        covariance: Their posterior covariance in the source.
        cells: The source's residual cells.
        boosted_trees: The source's boosted trees.
        source_distance: `RELATED_DISTANCE` or `UNCHANGED_DISTANCE`.
        price_information: That of the source, including what it inherited.
    """

    mean: FloatArray
    covariance: FloatArray
    cells: ResidualCells
    boosted_trees: FloatArray
    source_distance: float
    price_information: float = 0.0


class PosteriorSamples(NamedTuple):
    """Deviations from the posterior mean: of the coefficients, and to first order of the shape table."""

    coefficients: Float32Array
    shape_tables: Float32Array


class FittedModel(NamedTuple):
    """A demand model. It predicts the standardised outcome `(outcome - outcome_center) / outcome_scale`.

    Attributes:
        curve: The mean function.
        outcome_center: See above.
        outcome_scale: See above.
        covariate_scaler: From `fit_covariate_scaler`.
        terms: One row per term; see `features`.
        coefficients: The posterior mean of each term's coefficient.
        prior_variances: Each coefficient's prior variance, about its inherited value if it has one.
        family_variance_factors: The empirical Bayes multiplier of each family's default variance.
        dispersion: The likelihood's parameters.
        prior: What the model inherits from a source.
        cells: The inherited residual cells, followed by the model's own.
        boosted_trees: The inherited boosted trees, followed by the model's own.
        shape_table: The shape and warp functions at `coefficients`.
        samples: `POSTERIOR_SAMPLE_COUNT` samples, for exploration and intervals.
        training_row_count: The number of rows in the last fit.
        max_quantity: The upper outlier bound of the quantities that it was fitted to; 0 if there is none.
        items: The effects of the items.
        price_information: The result of `compute_price_information` for the last fit.
        anchor: What centres the default prior.
        is_anchored: If False, training does not update `anchor`, and the intercepts have a wider prior.
    """

    curve: ResponseCurve
    outcome_center: float
    outcome_scale: float
    covariate_scaler: FloatArray
    terms: FloatArray
    coefficients: FloatArray
    prior_variances: FloatArray
    family_variance_factors: FloatArray
    dispersion: FloatArray
    prior: TransferPrior
    cells: ResidualCells
    boosted_trees: FloatArray
    shape_table: FloatArray
    samples: PosteriorSamples
    training_row_count: int
    max_quantity: float
    items: ItemModel
    price_information: float = 0.0
    anchor: PriorAnchor = _NO_ANCHOR
    is_anchored: bool = True

    @property
    def likelihood(self) -> Likelihood:
        return LIKELIHOODS[self.curve.outcome_type]

    @property
    def inherited_term_count(self) -> int:
        return len(self.prior.mean)

    @property
    def is_cold_start(self) -> bool:
        """True if the model has neither a source nor training rows."""
        return not self.training_row_count and not self.inherited_term_count

    def standardize_outcome(self, outcome: FloatArray) -> FloatArray:
        """Return `outcome`, given in the units of `TrainingData`, on the scale that the model predicts."""
        return (outcome - self.outcome_center) / self.outcome_scale


def compute_prior_mean(model: FittedModel, term_count: int, min_price: float) -> FloatArray:
    """Return the prior means of `term_count` terms, of which the first are those that `model` inherits."""
    if not model.inherited_term_count:
        return compute_default_means(model.curve, term_count, min_price, model.anchor)
    return np.pad(model.prior.mean, (0, term_count - model.inherited_term_count))


def update_scaling(model: FittedModel, data: TrainingData) -> FittedModel:
    """Return `model` with the scaling and the prior anchor of `data`, unless it inherits them."""
    if model.inherited_term_count or not len(data):
        return model
    center, scale = model.likelihood.compute_standardization(data.outcome)
    scaler = fit_covariate_scaler(data.covariates)
    anchor = _compute_anchor(model.curve, data) if model.is_anchored else model.anchor
    model = model._replace(outcome_center=center, outcome_scale=scale, covariate_scaler=scaler, anchor=anchor)
    if not model.training_row_count:
        model = model._replace(coefficients=compute_prior_mean(model, len(model.terms), data.min_price))
    return model


def _compute_anchor(curve: ResponseCurve, data: TrainingData) -> PriorAnchor:
    is_sale = data.outcome > 0
    sale_prices = transform_prices(int(curve), data.price[is_sale], data.min_price)
    return PriorAnchor(
        sale_rate=float((data.weight @ is_sale + 1) / (data.weight @ data.exposure + 2)),
        axis_price=float(np.median(sale_prices)) if len(sale_prices) else 0.0,
    )


def create_initial_model(
    curve: ResponseCurve, data: TrainingData, *, is_linear: bool = False, is_anchored: bool = True
) -> FittedModel:
    """Return an untrained model with terms for the covariates of `data`; see `create_initial_terms`."""
    terms = np.array(create_initial_terms(curve, data.level_counts, data.covariates, is_linear=is_linear), np.float64)
    variances = compute_default_variances(curve, terms, is_anchored=is_anchored)
    model = FittedModel(
        curve=curve,
        outcome_center=0.0,
        outcome_scale=1.0,
        covariate_scaler=fit_covariate_scaler(data.covariates),
        terms=terms,
        coefficients=compute_default_means(curve, len(terms), data.min_price, _NO_ANCHOR),
        prior_variances=variances,
        family_variance_factors=np.ones(VARIANCE_FAMILY_COUNT),
        dispersion=np.array(_INITIAL_DISPERSION),
        prior=TransferPrior(np.empty(0), np.empty((0, 0)), NO_CELLS, NO_TREES, RELATED_DISTANCE),
        cells=NO_CELLS,
        boosted_trees=NO_TREES,
        shape_table=np.empty((0, 0)),
        samples=PosteriorSamples(np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)),
        training_row_count=0,
        max_quantity=0.0,
        items=DEFAULT_ITEM_MODEL,
        is_anchored=is_anchored,
    )
    return prepare_for_prediction(model, np.diag(variances))


def create_transfer_model(
    source_model: FittedModel, covariance: FloatArray, source_distance: float = RELATED_DISTANCE
) -> FittedModel:
    """Return an untrained model whose prior is the posterior of `source_model`, with this `covariance`."""
    curve, terms = source_model.curve, source_model.terms
    variances = compute_default_variances(curve, terms, len(terms), source_distance)
    model = source_model._replace(
        prior=TransferPrior(
            source_model.coefficients,
            covariance,
            source_model.cells,
            source_model.boosted_trees,
            source_distance,
            source_model.price_information + source_model.prior.price_information,
        ),
        prior_variances=variances,
        family_variance_factors=np.ones(VARIANCE_FAMILY_COUNT),
        training_row_count=0,
        price_information=0.0,
        items=source_model.items.to_transfer_prior(source_distance),
    )
    return prepare_for_prediction(model, covariance + np.diag(variances))


def reset_to_prior(model: FittedModel) -> FittedModel:
    """Return a transfer `model` as it was before training on the target's rows."""
    prior = model.prior
    source_model = model._replace(
        terms=model.terms[: model.inherited_term_count],
        coefficients=prior.mean,
        price_information=0.0,
        cells=prior.cells,
        boosted_trees=prior.boosted_trees,
        items=model.items._replace(variances=model.items.default_variances, closed=NO_ITEMS, provisional=NO_ITEMS),
    )
    return create_transfer_model(source_model, prior.covariance, prior.source_distance)


def prepare_for_prediction(model: FittedModel, covariance: FloatArray) -> FittedModel:
    """Return `model` with its shape table, and with samples from a posterior that has this `covariance`."""
    shape_table, derivatives = tabulate_shape_functions(model.curve, model.coefficients)
    normals = np.random.default_rng(model.training_row_count).standard_normal((len(covariance), POSTERIOR_SAMPLE_COUNT))
    jitter = np.diag(_RELATIVE_JITTER * covariance.diagonal() + _ABSOLUTE_JITTER)
    deviations = (np.linalg.cholesky(covariance + jitter) @ normals).T
    table_deviations = np.stack([deviations[:, terms] @ derivatives[:, terms].T for terms in TERM_SLICES], axis=1)
    samples = PosteriorSamples(deviations.astype(np.float32, order="C"), table_deviations.astype(np.float32, order="C"))
    return model._replace(shape_table=shape_table, samples=samples)
