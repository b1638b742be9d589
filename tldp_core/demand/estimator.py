"""The demand estimator that the default policy and the library share."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from tldp_core.arrays import FloatArray, NamedArrays
from tldp_core.blas import limit_blas_threads
from tldp_core.demand import ensemble
from tldp_core.demand.change_detection import Cusum, update_cusum
from tldp_core.demand.context import append_context
from tldp_core.demand.ensemble import NO_SOURCE, POOLED_SOURCES, EnsembleMember, PriorKind
from tldp_core.demand.item_training import refit_items
from tldp_core.demand.model import prepare_for_prediction
from tldp_core.demand.prediction import (
    KernelOffers,
    create_kernel_model,
    create_kernel_offers,
    predict_means,
    predict_variances,
)
from tldp_core.demand.response_curves import RESPONSE_CURVES
from tldp_core.demand.serialization import deserialize_tuple, serialize_tuple
from tldp_core.demand.training_data import DemandSpec, convert_to_unit, create_training_data
from tldp_core.demand.types import Z_SCORE_90, DemandCurve
from tldp_core.observations import Observations, Source
from tldp_core.offers import NO_KEY, Offers

OUTCOME_BOUNDS = {"purchase": (0, 1), "units": (0, np.inf), "revenue": (-np.inf, np.inf)}
_MEMBER_KEY_PREFIX = "member"


class DemandEstimator:
    """An immutable ensemble that predicts the expected outcome. Prices and outcomes are in the market's units.

    Attributes:
        spec: What it predicts.
        members: The ensemble.
        member_weights: Each member's posterior weight.
        kernel_models: Each member's model in the form that kernels take.
    """

    def __init__(self, spec: DemandSpec, members: Sequence[EnsembleMember]) -> None:
        self.spec, self.members = spec, list(members)
        self.member_weights = ensemble.compute_member_weights(members)
        self.kernel_models = [create_kernel_model(member.model, spec.min_relative_price) for member in members]
        self._best_index = int(np.argmin([member.log_posterior_gap for member in members]))
        self.best_model = members[self._best_index].model

    @classmethod
    def from_sources(cls, spec: DemandSpec, sources: Sequence[Source], *, has_owner_prices: bool = True) -> Self:
        """Return the estimator of a target market that has `sources` and no observations; see `create_ensemble`."""
        with limit_blas_threads():
            return cls(spec, ensemble.create_ensemble(spec, sources, has_owner_prices=has_owner_prices))

    @classmethod
    def fit(cls, spec: DemandSpec, observations: Observations, sources: Sequence[Source] = ()) -> Self:
        """Return the estimator for a fixed set of target `observations`, in any order, with transfer from `sources`."""
        data, max_rows = create_training_data(spec, observations), ensemble.SETTINGS.max_training_rows
        if not sources:
            with limit_blas_threads():
                model, covariance = ensemble.train_on_sample(RESPONSE_CURVES[spec.outcome_type], data, max_rows)
            member = EnsembleMember(prepare_for_prediction(model, covariance), NO_SOURCE, PriorKind.RELATED, 0.0)
            return cls(spec, [member])
        estimator, sample = cls.from_sources(spec, sources), data.sample_rows(max_rows)
        if not len(data):
            return estimator
        with limit_blas_threads():
            # The first pass selects terms, and the second converges on them.
            members, _ = ensemble.train_ensemble(estimator.members, sample, len(sample))
            members, _ = ensemble.train_ensemble(members, sample, len(sample))
            if len(sample) < len(data):
                members = ensemble.map_weighted_models(members, lambda model: refit_items(model, data))
        return cls(spec, members)

    @classmethod
    def from_arrays(cls, spec: DemandSpec, arrays: NamedArrays) -> Self:
        """Invert `to_arrays`. Other keys in `arrays` are ignored."""
        member_count = sum(key.startswith(_MEMBER_KEY_PREFIX) for key in arrays)
        records = (arrays[f"{_MEMBER_KEY_PREFIX}{index}"] for index in range(member_count))
        return cls(spec, [deserialize_tuple(EnsembleMember, record) for record in records])

    def to_arrays(self) -> NamedArrays:
        """Return the members as arrays. `spec` is not included."""
        return {f"{_MEMBER_KEY_PREFIX}{index}": serialize_tuple(member) for index, member in enumerate(self.members)}

    def predict_demand(self, offers: Offers, prices: FloatArray) -> FloatArray:
        """Return the expected outcome of each of `offers` at its row of `prices`, of shape (offers, prices)."""
        mean = np.zeros(prices.shape)
        for index, kernel_offers, relative_prices in self._iterate_members(offers, prices):
            mean += self.member_weights[index] * self._predict_member(index, kernel_offers, relative_prices)
        return mean * self.spec.get_outcome_units(offers)[:, None]

    def predict_interval(self, offers: Offers, prices: FloatArray) -> DemandCurve:
        """Return the result of `predict_demand` with a 90% credible interval that covers the members' disagreement."""
        unit, predictions = self.spec.get_outcome_units(offers)[:, None], []
        for index, kernel_offers, relative_prices in self._iterate_members(offers, prices):
            scale = unit * self.members[index].model.outcome_scale
            within = scale**2 * predict_variances(self.kernel_models[index], kernel_offers, relative_prices)
            member_mean = self._predict_member(index, kernel_offers, relative_prices)
            predictions.append((self.member_weights[index], member_mean, within))
        mean = unit * sum(weight * member_mean for weight, member_mean, _ in predictions)
        variance = sum(
            weight * (within + (unit * member_mean - mean) ** 2) for weight, member_mean, within in predictions
        )
        margin = Z_SCORE_90 * np.sqrt(variance)
        return DemandCurve(*np.clip([mean, mean - margin, mean + margin], *OUTCOME_BOUNDS[self.spec.outcome_type]))

    def update_cusum(self, cusum: Cusum, observations: Observations) -> Cusum:
        """Return `cusum` after the best model's residuals on those of `observations` that are in no choice set."""
        model, spec = self.best_model, self.spec
        if model.is_cold_start:
            return cusum
        if observations.set_key is not None:
            observations = observations.select_rows(observations.set_key == NO_KEY)
        offers = observations.offers
        prices = convert_to_unit(observations.price, spec.get_price_units(offers))[:, None]
        kernel_offers = create_kernel_offers(model, append_context(offers), offers.item_key)
        mean = predict_means(self.kernel_models[self._best_index], kernel_offers, prices)[:, 0]
        if observations.exposure is not None and spec.outcome_type != "revenue":
            mean *= observations.exposure
        outcome = model.standardize_outcome(convert_to_unit(observations.outcome, spec.get_outcome_units(offers)))
        scores, information = model.likelihood.compute_shift_scores(model.dispersion, mean, outcome)
        if observations.weight is not None:
            scores, information = scores * observations.weight, information * observations.weight
        return update_cusum(cusum, scores, information)

    def compute_source_trust(self, source_index: int) -> float:
        """Return the total weight of the members that use the source at `source_index`, alone or pooled."""
        indices = np.array([member.source_index for member in self.members])
        if source_index not in indices:
            return 0.0
        return min(float(self.member_weights[np.isin(indices, (source_index, POOLED_SOURCES))].sum()), 1.0)

    def _iterate_members(self, offers: Offers, prices: FloatArray) -> Iterator[tuple[int, KernelOffers, FloatArray]]:
        """Yield the index of each member that has weight, with the inputs of its kernels."""
        covariates = append_context(offers)
        relative_prices = convert_to_unit(prices, self.spec.get_price_units(offers)[:, None])
        for index in np.flatnonzero(self.member_weights).tolist():
            yield index, create_kernel_offers(self.members[index].model, covariates, offers.item_key), relative_prices

    def _predict_member(self, index: int, offers: KernelOffers, relative_prices: FloatArray) -> FloatArray:
        model = self.members[index].model
        return model.outcome_center + model.outcome_scale * predict_means(
            self.kernel_models[index], offers, relative_prices
        )
