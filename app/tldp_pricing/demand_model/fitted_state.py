"""The immutable result of a fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tldp_core.demand import context, features
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.training_data import DemandSpec
from tldp_core.observations import Observations, OutcomeType
from tldp_core.pricing.price_support import PriceSupport
from tldp_core.pricing.sale_value import SaleValueModel
from tldp_pricing.config import Covariate
from tldp_pricing.datasets import ColumnRoles
from tldp_pricing.demand_model.items import ItemCatalog

_CALENDAR_COLUMNS = {"hour": context.HOUR, "weekday": context.WEEKDAY, "season": context.SEASON, "trend": context.TIME}


@dataclass(frozen=True, kw_only=True)
class FitMetadata:
    """The part of a fit that a saved model stores as JSON. Its field names are part of the file format.

    Attributes:
        roles: The columns other than covariates, including the detected ones.
        outcome_type: What the estimator predicts.
        covariates: The resolved covariates, in the order of the estimator's columns.
        price_range: The observed prices without outliers; multiples of the list price if `roles.is_relative`.
        price_origin: One price of the default grid.
        price_step: The step of the default grid.
        has_integer_outcomes: Whether every training outcome is an integer.
        excluded_columns: The reason for each column that is not a covariate.
        source_trust: The ensemble weight of each source.
        decimal_marks: The decimal mark of each numeric string column of the training data.
    """

    roles: ColumnRoles
    outcome_type: OutcomeType
    covariates: dict[str, Covariate]
    price_range: tuple[float, float]
    price_origin: float
    price_step: float
    has_integer_outcomes: bool
    excluded_columns: dict[str, str]
    source_trust: list[float]
    decimal_marks: dict[str, str]

    @property
    def spec(self) -> DemandSpec:
        level_counts = tuple(len(covariate.levels or ()) for covariate in self.covariates.values())
        return DemandSpec(self.outcome_type, level_counts, *self.price_range, self.roles.is_relative)


@dataclass(frozen=True)
class FittedState:
    """A fitted model.

    Attributes:
        reference_rows: The sample of training offers, without outcomes, on which explanations are centred.
        sale_value: The model of reported profit; None if profit is price minus cost.
    """

    metadata: FitMetadata
    estimator: DemandEstimator
    support: PriceSupport
    items: ItemCatalog
    reference_rows: Observations
    sale_value: SaleValueModel | None

    @cached_property
    def calendar_effects(self) -> list[str]:
        """The names of the calendar effects that an ensemble member with weight has terms for."""
        estimator = self.estimator
        terms = np.vstack([estimator.members[index].model.terms for index in np.flatnonzero(estimator.member_weights)])
        columns = terms[:, features.FIRST_FACTOR_COLUMN + features.COVARIATE_OFFSET]
        columns = columns[terms[:, features.FIRST_FACTOR_COLUMN] != features.NO_FACTOR]
        first_column = len(self.metadata.covariates)
        return [name for name, column in _CALENDAR_COLUMNS.items() if first_column + column in columns]
