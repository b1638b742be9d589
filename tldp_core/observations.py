"""Training data: offers with their outcomes, as columns of C-contiguous arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tldp_core.arrays import BoolArray, FloatArray, IntArray, NamedArrays
from tldp_core.offers import NO_KEY, Offers

OutcomeType = Literal["purchase", "units", "revenue"]

_STORED_KEYS = {
    "covariates": "x",
    "price": "price",
    "cost": "cost",
    "outcome": "y",
    "is_policy_price": "chosen",
    "weight": "weight",
    "exposure": "exposure",
    "item_key": "item_key",
    "list_price": "list_price",
    "local_time": "local_time",
    "set_key": "set_key",
    "is_censored": "is_censored",
    "profit": "profit",
}
"""The key of each column in a stored archive. Stores contain these keys, so an entry must never change."""
_DEFAULT_VALUES = {"weight": 1.0, "exposure": 1.0, "item_key": NO_KEY, "set_key": NO_KEY, "is_censored": False}
"""What an optional column of None stands for; NaN for the others."""


@dataclass(frozen=True)
class Observations:
    """Offers and their outcomes, oldest first. Amounts are in the market's currency.

    Attributes:
        covariates: Shape (rows, covariates). A number is scaled to [0, 1], a category is the index of its level,
            and a missing value is NaN.
        price: The offered price, which may be off the price grid or outside its range.
        cost: The cost of one unit.
        outcome: 0 or 1 for `purchase`, the quantity for `units`, and the amount for `revenue`.
        is_policy_price: False where a person set the price, possibly using information that `covariates` omits.
        weight: The multiplier of each row's log likelihood in the demand model. None means 1.
        exposure: The fraction of each row's demand that could have been observed, in (0, 1]. None means 1.
            It does not apply to `revenue`.
        item_key: See `Offers`.
        list_price: See `Offers`.
        local_time: See `Offers`.
        set_key: Rows with one value, other than `NO_KEY`, were shown together, and at most one of them sold.
        is_censored: The sale took the last unit, so the demand was at least `outcome`.
        profit: The reported profit of the offer; NaN where none was reported.
    """

    covariates: FloatArray
    price: FloatArray
    cost: FloatArray
    outcome: FloatArray
    is_policy_price: BoolArray
    weight: FloatArray | None = None
    exposure: FloatArray | None = None
    item_key: IntArray | None = None
    list_price: FloatArray | None = None
    local_time: FloatArray | None = None
    set_key: IntArray | None = None
    is_censored: BoolArray | None = None
    profit: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.outcome)

    @property
    def offers(self) -> Offers:
        return Offers(self.covariates, self.item_key, self.list_price, self.local_time)

    def get_columns(self) -> dict[str, NDArray[Any]]:
        """Return the columns that are not None, by attribute name and in attribute order."""
        return {name: column for name, column in vars(self).items() if column is not None}

    def select_rows(self, rows: slice | IntArray | BoolArray) -> Self:
        """Return the rows selected by a slice, an index array or a mask."""
        return type(self)(**{name: np.ascontiguousarray(column[rows]) for name, column in self.get_columns().items()})

    def compute_rewards(self, outcome_type: OutcomeType) -> FloatArray:
        """Return each row's realised profit or, for `revenue`, its revenue."""
        return self.outcome if outcome_type == "revenue" else (self.price - self.cost) * self.outcome

    def to_arrays(self) -> NamedArrays:
        """Return the columns that are not None under their stored keys."""
        return {_STORED_KEYS[name]: column for name, column in self.get_columns().items()}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Invert `to_arrays`. Raises ValueError on an unknown key, so a later release's column is never dropped."""
        if unknown_keys := sorted(arrays.keys() - _STORED_KEYS.values()):
            raise ValueError(f"stored observations have the unknown keys {unknown_keys}; a later release wrote them")
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items() if key in arrays})


@dataclass(frozen=True)
class Source:
    """Historical observations. `is_target_history` marks the target market's own, which get a higher prior weight."""

    name: str
    observations: Observations
    is_target_history: bool = False


def create_empty_observations(covariate_count: int) -> Observations:
    """Return observations with no rows and `covariate_count` covariates."""
    return Observations(np.empty((0, covariate_count)), np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.bool_))


def concatenate_observations(parts: Sequence[Observations]) -> Observations:
    """Return the rows of `parts` in order. A column that some parts lack is filled with its default there."""
    columns_by_part = [part.get_columns() for part in parts]
    columns: dict[str, NDArray[Any]] = {
        name: np.concatenate(
            [
                each[name] if name in each else np.full(len(each["outcome"]), _DEFAULT_VALUES.get(name, np.nan))
                for each in columns_by_part
            ]
        )
        for name in set().union(*columns_by_part)
    }
    return Observations(**columns)
