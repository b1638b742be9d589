"""The demand curves of a frame's rows, each at fixed prices of the other rows of its choice set."""

from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.types import DemandCurve
from tldp_core.offers import Offers

_ELASTICITY_STEP = 0.01
"""The relative half-width of the central difference. It is large because the estimator rounds prices to float32."""
_MAX_PROBABILITY = 1 - 1e-9


@dataclass(frozen=True)
class PricedOffers:
    """`offers` at their `prices`, with the demand that `estimator` predicts. `set_codes` is as in `EncodedFrame`."""

    estimator: DemandEstimator
    offers: Offers
    prices: FloatArray
    set_codes: IntArray | None = None

    def predict_means(self) -> FloatArray:
        """Return each row's expected outcome."""
        return self._predict_at_multiples([1.0])[:, 0]

    def predict_bounds(self) -> DemandCurve:
        """Return each row's expected outcome with its 90% credible interval."""
        curves = np.hstack(self.estimator.predict_interval(self.offers, self.prices[:, None]))
        return DemandCurve(*self._apply_competition(curves).T)

    def predict_elasticities(self) -> FloatArray:
        """Return each row's own-price elasticity; NaN where the expected outcome is not above 0."""
        _, below, above = self._predict_at_multiples([1.0, 1 - _ELASTICITY_STEP, 1 + _ELASTICITY_STEP]).T
        elasticity = (above - below) / (_ELASTICITY_STEP * np.where(above + below > 0, above + below, np.nan))
        return np.asarray(elasticity - (self.estimator.spec.outcome_type == "revenue"))

    def _predict_at_multiples(self, multiples: list[float]) -> FloatArray:
        return self._apply_competition(self.estimator.predict_demand(self.offers, np.outer(self.prices, multiples)))

    def _apply_competition(self, demand: FloatArray) -> FloatArray:
        """Convert `demand` without rivals to choice probabilities. Its first column is the mean at `prices`."""
        if self.set_codes is None:
            return demand
        weights = demand / (1 - demand.clip(max=_MAX_PROBABILITY))
        set_weights = np.bincount(self.set_codes + 1, weights[:, 0])[self.set_codes + 1]
        rival_weights = np.where(self.set_codes < 0, 0.0, set_weights - weights[:, 0])
        return np.asarray(weights / (1 + weights + rival_weights[:, None]))
