"""The random variation of outcomes around their predicted means, for simulations."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import OutcomeType
from tldp_pricing.evaluation.choice_sets import ChoiceSets

_MAX_COUNT_OUTCOME = 1e6
"""Integer outcomes are simulated as Poisson counts only if they are all below this value."""
_MIN_OVERDISPERSION = 1e-6


@dataclass(frozen=True)
class OutcomeNoise:
    """A purchase is Bernoulli, a quantity is gamma or negative binomial, and a revenue has resampled `residuals`.

    Attributes:
        is_count: Whether quantities are integers, and so have Poisson noise.
        overdispersion: The variance of a quantity in excess of any Poisson variance, divided by its squared mean.
    """

    outcome_type: OutcomeType
    residuals: FloatArray
    is_count: bool
    overdispersion: float

    @classmethod
    def fit(cls, outcome_type: OutcomeType, outcomes: FloatArray, means: FloatArray) -> Self:
        """Return the noise of the observed `outcomes` around their predicted `means`."""
        residuals = outcomes - means
        is_count = bool(np.all(outcomes == np.round(outcomes)) and outcomes.max() < _MAX_COUNT_OUTCOME)
        overdispersion = float(np.sum(residuals**2 - is_count * means) / (np.sum(means**2) or 1.0))
        return cls(outcome_type, residuals, is_count, max(overdispersion, _MIN_OVERDISPERSION))

    def sample_outcomes(self, means: FloatArray, sets: ChoiceSets, rng: np.random.Generator) -> FloatArray:
        """Return one random outcome for each of `means`, with at most one purchase in each of `sets`."""
        if self.outcome_type == "purchase":
            return sets.sample_choices(means, rng)
        if self.outcome_type == "revenue":
            return means + self.residuals[rng.integers(len(self.residuals), size=len(means))]
        intensity = means * rng.gamma(1 / self.overdispersion, self.overdispersion, len(means))
        return rng.poisson(intensity).astype(np.float64) if self.is_count else intensity

    def compute_variances(self, means: FloatArray) -> FloatArray:
        """Return the variance of the outcome at each of `means`."""
        if self.outcome_type == "purchase":
            return means * (1 - means)
        if self.outcome_type == "revenue":
            return np.full(means.shape, np.mean(self.residuals**2))
        return self.is_count * means + self.overdispersion * means**2
