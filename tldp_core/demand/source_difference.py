"""A summary of how a target market's demand differs from a source's."""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.model import FittedModel
from tldp_core.demand.prediction import create_kernel_model, create_kernel_offers, predict_means
from tldp_core.demand.training_data import TrainingData
from tldp_core.demand.types import SourceDifference

_SAMPLE_SIZE = 200
_CANDIDATE_PRICE_FACTORS = np.geomspace(1 / 3, 3, 45)
_EVALUATION_PRICE_FACTORS = np.array([0.8, 1.0, 1.25])
"""The models are compared at these multiples of each observed price."""
_FACTOR_PENALTY = 0.01
"""The weight of the squared log factors, which selects the smaller ones where several explain the difference."""


def _predict_at_multiples(model: FittedModel, data: TrainingData, price_factors: FloatArray) -> FloatArray:
    """Return the mean outcomes with the shape (`price_factors`, rows)."""
    kernel_model = create_kernel_model(model, data.min_price)
    means = predict_means(
        kernel_model, create_kernel_offers(model, data.covariates, data.item_key), np.outer(data.price, price_factors)
    )
    return model.outcome_center + model.outcome_scale * means.T


def estimate_source_difference(target: FittedModel, source: FittedModel, data: TrainingData) -> SourceDifference:
    """Compare two models on a sample of `data`. Revenue models are compared in volume only."""
    sample = data.sample_rows(_SAMPLE_SIZE)
    multiples = np.ones(1) if target.curve.is_revenue else _EVALUATION_PRICE_FACTORS
    price_factors = np.ones(1) if target.curve.is_revenue else _CANDIDATE_PRICE_FACTORS
    target_means = _predict_at_multiples(target, sample, multiples).ravel()
    source_means = _predict_at_multiples(source, sample, np.outer(1 / price_factors, multiples).ravel())
    source_means = source_means.reshape(len(price_factors), -1)
    volume_factors = source_means @ target_means / np.maximum((source_means**2).sum(axis=1), 1e-300)
    residual_norms = np.linalg.norm(target_means - volume_factors[:, None] * source_means, axis=1)
    errors = residual_norms / (np.linalg.norm(target_means) or 1.0)
    penalties = _FACTOR_PENALTY * (np.log(price_factors) ** 2 + np.log(np.maximum(volume_factors, 1e-9)) ** 2)
    best = int((errors**2 + penalties).argmin())
    return SourceDifference(float(price_factors[best]), float(volume_factors[best]), float(errors[best]))
