"""Observations in the units of the demand model: independent of the currency, and with outliers clipped."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.demand.context import CONTEXT_LEVEL_COUNTS, IS_SPLITTABLE, append_context, find_estimable_columns
from tldp_core.demand.outliers import clip_outcomes, find_isolated_prices
from tldp_core.demand.response_curves import MIN_RELATIVE_RANGE
from tldp_core.demand.trees import UNSPLITTABLE, BinnedCovariates, bin_covariates
from tldp_core.observations import Observations, OutcomeType
from tldp_core.offers import NO_KEY, Offers
from tldp_core.random import sample_row_indices

_MAX_RELATIVE_AMOUNT = 1e15
_MAX_THINNED_SALE_RATE, _MIN_NO_SALE_FRACTION = 0.1, 0.4
_GOLDEN_RATIO = 0.6180339887498949
_MIN_SAMPLED_ITEM_ROWS = 50
"""A sample drops whole items before it thins the average item to fewer rows, since prices compare within an item."""


class DemandSpec(NamedTuple):
    """What a demand model predicts, from which covariates, over which range of prices.

    Attributes:
        outcome_type: What an observation's `outcome` measures.
        level_counts: The number of levels of each covariate; 0 for a numeric covariate.
        min_price: The lowest price of the range, in the market's currency.
        max_price: The highest price of the range.
        is_relative: The range is in multiples of each offer's list price.
    """

    outcome_type: OutcomeType
    level_counts: tuple[int, ...]
    min_price: float
    max_price: float
    is_relative: bool = False

    @property
    def reference_price(self) -> float:
        """The divisor that turns a price into a relative price."""
        return max(abs(self.max_price), abs(self.min_price)) or 1.0

    def get_price_units(self, offers: Offers) -> FloatArray:
        """Return the amount that is a relative price of 1 for each of `offers`. A missing list price counts as 1."""
        if not self.is_relative or offers.list_price is None:
            return np.full(len(offers.covariates), self.reference_price)
        return self.reference_price * np.where(offers.list_price > 0, offers.list_price, 1.0)

    def get_outcome_units(self, offers: Offers) -> FloatArray:
        """Return the divisor that makes the outcome of each of `offers` independent of the currency."""
        return self.get_price_units(offers) if self.outcome_type == "revenue" else np.ones(len(offers.covariates))

    @property
    def min_relative_price(self) -> float:
        return float(np.float32(self.min_price / self.reference_price))


@dataclass(frozen=True)
class TrainingData:
    """The columns of `Observations` with relative prices and outcomes, and with the context in `covariates`.

    `level_counts` covers the declared covariates only.
    """

    level_counts: tuple[int, ...]
    min_price: float
    covariates: FloatArray
    price: FloatArray
    outcome: FloatArray
    weight: FloatArray
    exposure: FloatArray
    item_key: IntArray
    is_censored: BoolArray

    def __len__(self) -> int:
        return len(self.outcome)

    def select_rows(self, rows: slice | IntArray | BoolArray) -> "TrainingData":
        """Return a copy of the rows selected by a slice, an index array or a mask."""
        names = "covariates", "price", "outcome", "weight", "exposure", "item_key", "is_censored"
        return replace(self, **{name: getattr(self, name)[rows].copy() for name in names})

    def sample_rows(self, max_rows: int) -> "TrainingData":
        """Return a reproducible random sample of at most `max_rows` rows, in their original order."""
        return self if len(self) <= max_rows else self.select_rows(self.find_sample(max_rows))

    def find_sample(self, max_rows: int) -> IntArray:
        """Return the indices of the rows of `sample_rows`."""
        rows = np.arange(len(self))
        if self.has_items and len(self) > max_rows:
            _, codes, row_counts = np.unique(self.item_key, return_inverse=True, return_counts=True)
            # The keys are hashes, so the first items are a random sample.
            filling_count = int(np.searchsorted(np.cumsum(row_counts), max_rows)) + 1
            rows = rows[codes < max(filling_count, max_rows // _MIN_SAMPLED_ITEM_ROWS)]
        return rows[sample_row_indices(len(rows), max_rows)]

    def thin_no_sales(self, max_rows: int) -> tuple["TrainingData", IntArray]:
        """Return about `max_rows` rows if dropping no-sales can achieve that, and the indices of the kept rows.

        Where sales are rare they carry most of the information. The kept no-sales are weighted up.
        """
        no_sale_rows = np.flatnonzero(self.outcome == 0)
        sale_count = len(self) - len(no_sale_rows)
        if len(self) <= max_rows or sale_count > _MAX_THINNED_SALE_RATE * len(self):
            return self, np.arange(len(self))
        fraction = max((max_rows - sale_count) / len(no_sale_rows), _MIN_NO_SALE_FRACTION)
        # A low-discrepancy sequence within each item keeps the item's sale rate almost exact.
        no_sale_rows = no_sale_rows[np.argsort(self.item_key[no_sale_rows], kind="stable")]
        is_kept = np.ones(len(self), np.bool_)
        is_kept[no_sale_rows] = np.arange(len(no_sale_rows)) * _GOLDEN_RATIO % 1 < 0.999 * fraction
        weight = np.where(self.outcome == 0, self.weight / fraction, self.weight)
        return replace(self, weight=weight).select_rows(is_kept), np.flatnonzero(is_kept)

    @cached_property
    def has_items(self) -> bool:
        return bool(self.item_key.any())

    @cached_property
    def is_estimable(self) -> BoolArray:
        """The mask of the context columns whose effects these rows can estimate."""
        return find_estimable_columns(self.covariates)

    @property
    def covariate_count(self) -> int:
        """The number of declared covariates and of estimable context columns."""
        return len(self.level_counts) + int(self.is_estimable.sum())

    @cached_property
    def normalized_price(self) -> FloatArray:
        """Each price scaled so that the market's range is [0, 1], and clipped to it."""
        return np.clip((self.price - self.min_price) / max(1 - self.min_price, MIN_RELATIVE_RANGE), 0, 1)

    @cached_property
    def bins(self) -> BinnedCovariates:
        context_counts = np.where(self.is_estimable & IS_SPLITTABLE, CONTEXT_LEVEL_COUNTS, UNSPLITTABLE)
        return bin_covariates([*self.level_counts, *context_counts.tolist()], self.covariates)


def convert_to_unit(amounts: FloatArray, unit: float | FloatArray) -> FloatArray:
    """Return `amounts / unit` rounded to single precision, so that any currency gives bit-identical results."""
    limit = _MAX_RELATIVE_AMOUNT * unit
    return (np.clip(amounts, -limit, limit) / unit).astype(np.float32).astype(np.float64, order="C")


def create_training_data(spec: DemandSpec, observations: Observations) -> TrainingData:
    """Convert `observations` to the units of `spec`, and clip their outliers."""
    offers, ones = observations.offers, np.ones(len(observations))
    item_key = np.full(len(ones), NO_KEY) if observations.item_key is None else observations.item_key
    outcome = convert_to_unit(observations.outcome, spec.get_outcome_units(offers))
    if spec.outcome_type == "purchase":
        outcome = (outcome > 0).astype(np.float64)
    else:
        outcome = clip_outcomes(np.maximum(outcome, 0) if spec.outcome_type == "units" else outcome, item_key)
    weight = ones if observations.weight is None else observations.weight
    if observations.set_key is not None and spec.outcome_type == "purchase":
        # Given that no other item of its set sold, an item's odds are its logit weight (Begg and Gray 1984).
        set_key = observations.set_key
        weight = weight * ((outcome > 0) | ~np.isin(set_key, set_key[(outcome > 0) & (set_key != NO_KEY)]))
    price = convert_to_unit(observations.price, spec.get_price_units(offers))
    weight = weight * ~find_isolated_prices(price, ~observations.is_policy_price)
    is_censored = observations.is_censored if spec.outcome_type == "units" else None
    return TrainingData(
        level_counts=spec.level_counts,
        min_price=spec.min_relative_price,
        covariates=append_context(offers),
        price=price,
        outcome=outcome,
        weight=weight,
        exposure=ones if observations.exposure is None or spec.outcome_type == "revenue" else observations.exposure,
        item_key=item_key,
        is_censored=np.zeros(len(ones), np.bool_) if is_censored is None else is_censored,
    )
