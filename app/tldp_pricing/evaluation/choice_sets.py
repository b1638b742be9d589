"""The grouping of offers into choice sets, with the multinomial logit's arithmetic and joint price selection."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_core.offers import NO_KEY
from tldp_core.policies.base import Policy
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.policies.set_pricing import SetShape, select_set_prices
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.decision import PricingBatch
from tldp_pricing.config import Market
from tldp_pricing.errors import TldpError
from tldp_pricing.schemas import MAX_SET_SIZE

_MAX_PROBABILITY = 1 - 1e-9


@dataclass(frozen=True)
class ChoiceSets:
    """A partition of consecutive rows into sets of `sizes` rows. An offer that was shown alone is a set of one.

    The methods operate on the last axis of their arguments.
    """

    sizes: IntArray

    @classmethod
    def from_rows(cls, rows: Observations, selection: IntArray | slice = slice(None)) -> Self:
        """Return the sets of the `selection` of `rows`, in which the rows of each set must be adjacent."""
        if rows.set_key is None:
            return cls(np.ones(len(rows.price[selection]), np.int64))
        keys = rows.set_key[selection]
        starts = np.flatnonzero((np.diff(keys, prepend=NO_KEY) != 0) | (keys == NO_KEY))
        return cls(np.diff(starts, append=len(keys)))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def offsets(self) -> IntArray:
        """The index of each set's first row, followed by the row count."""
        return np.append(0, self.sizes.cumsum())

    @property
    def row_count(self) -> int:
        return int(self.offsets[-1])

    @property
    def has_competition(self) -> bool:
        """True if any set has several rows."""
        return self.row_count > len(self)

    @property
    def positions(self) -> IntArray:
        """Each row's index within its set."""
        return np.asarray(np.arange(self.row_count) - self.repeat_by_row(self.offsets[:-1]))

    @property
    def keys(self) -> IntArray | None:
        """A value of `Observations.set_key` that describes these sets."""
        return self.repeat_by_row((self.sizes > 1) * np.arange(1, len(self) + 1)) if self.has_competition else None

    def select_sets(self, selection: IntArray | BoolArray | slice) -> tuple[IntArray, Self]:
        """Return the row indices of the `selection` of sets, which may repeat a set, and the partition of those."""
        selected = type(self)(self.sizes[selection])
        return selected.repeat_by_row(self.offsets[:-1][selection]) + selected.positions, selected

    def sum_by_set(self, row_values: NDArray[Any]) -> NDArray[Any]:
        """Return the sum of `row_values` in each set."""
        return np.add.reduceat(row_values, self.offsets[:-1], axis=-1) if self.has_competition else row_values

    def repeat_by_row(self, set_values: NDArray[Any]) -> NDArray[Any]:
        """Return, for each row, the entry of its set in `set_values`."""
        return np.repeat(set_values, self.sizes, axis=-1) if self.has_competition else set_values

    def sum_by_row(self, row_values: NDArray[Any]) -> NDArray[Any]:
        """Return, for each row, the sum of `row_values` in its set."""
        return self.repeat_by_row(self.sum_by_set(row_values))

    def find_rival_sales(self, outcomes: FloatArray) -> BoolArray:
        """Return a mask of the rows in whose set another row sold."""
        return np.asarray(self.sum_by_row(outcomes) > outcomes)

    def compute_probabilities(self, solo_probabilities: FloatArray) -> FloatArray:
        """Return each row's choice probability, given its probability of a sale if it were offered alone."""
        if not self.has_competition:
            return solo_probabilities
        odds = compute_odds(solo_probabilities)
        return np.asarray(odds / (1 + self.sum_by_row(odds)))

    def compute_variances(self, coefficients: FloatArray, probabilities: FloatArray) -> FloatArray:
        """Return each set's variance of the entry in `coefficients` of its chosen row, which is 0 without a sale."""
        means = self.sum_by_set(coefficients * probabilities)
        return np.asarray(np.maximum(self.sum_by_set(coefficients**2 * probabilities) - means**2, 0))

    def sample_choices(self, probabilities: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return 1 for at most one random row of each set, and 0 for the others."""
        boundaries = np.append(0, probabilities.cumsum())
        draws = self.repeat_by_row(boundaries[self.offsets[:-1]] + rng.random(len(self)))
        return np.asarray((boundaries[:-1] <= draws) & (draws < boundaries[1:]), np.float64)


def compute_odds(probabilities: FloatArray) -> FloatArray:
    """Return the finite odds of `probabilities`, which are the weights of a multinomial logit."""
    return np.asarray(probabilities / (1 - np.minimum(probabilities, _MAX_PROBABILITY)))


def validate_choice_sets(market: Market, rows: Observations, label: str) -> None:
    """Raise TldpError if `market` cannot quote the choice sets of `rows`, which `label` names."""
    max_size = ChoiceSets.from_rows(rows).sizes.max(initial=0)
    if max_size > 1 and (market.policy, market.outcome) != ("guided", "purchase"):
        raise TldpError(
            f'{label} has choice sets (set_id), which need a market with policy = "guided" and outcome = "purchase", '
            f'but the market has policy = "{market.policy}" and outcome = "{market.outcome}"'
        )
    if max_size > MAX_SET_SIZE:
        raise TldpError(
            f"{label} has a choice set of {max_size:,} rows, but a request can have at most {MAX_SET_SIZE} items; "
            "check that set_id identifies one page view"
        )


def select_prices(policy: Policy, grid: PriceGrid, batch: PricingBatch, sets: ChoiceSets) -> FloatArray:
    """Return the prices that `policy` quotes for `batch`. The rows of each of `sets` are priced jointly."""
    if not sets.has_competition or not isinstance(policy, ObjectivePolicy):
        return grid.get_prices(policy.select_prices(batch).price_index)
    price_indices = np.empty(sets.row_count, np.int64)
    for size in np.unique(sets.sizes).tolist():
        rows, _ = sets.select_sets(sets.sizes == size)
        requests, shape = batch.select_rows(rows), SetShape(size, min_price_ratio=0.0)
        decision = select_set_prices(policy, grid, requests, shape) if size > 1 else policy.select_prices(requests)
        price_indices[rows] = decision.price_index
    return grid.get_prices(price_indices)
