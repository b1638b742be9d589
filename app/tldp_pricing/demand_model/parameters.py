"""Validates the constructor parameters of `DemandModel`, and normalizes their column labels to strings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from tldp_pricing.config.market import MAX_COVARIATES
from tldp_pricing.config.sources import MEASURES, DateOrder
from tldp_pricing.config.timezones import TimezoneName
from tldp_pricing.datasets import ColumnRoles
from tldp_pricing.demand_model.errors import InvalidInputError

_DETECTABLE_ROLES = ("timestamp", "item_id", "list_price")
_TIMEZONE_ADAPTER = TypeAdapter(TimezoneName)


@dataclass(frozen=True)
class ColumnParameters:
    """The columns that the parameters name.

    Attributes:
        roles: The columns other than covariates.
        covariates: None if they are selected automatically.
        detectable_roles: The attributes of `roles` that may be detected from the data.
    """

    roles: ColumnRoles
    covariates: list[str] | None
    detectable_roles: list[str]


def parse_parameters(parameters: Mapping[str, Any]) -> ColumnParameters:
    """Return the columns of the result of `get_params`. Raises InvalidInputError if `parameters` are inconsistent."""
    measures = [measure for measure in MEASURES if parameters[measure] is not None]
    if len(measures) != 1:
        raise InvalidInputError("set exactly one of sold, units and revenue to the outcome column, such as sold='COL'")
    for name, choices in ("row_type", ("period",)), ("date_order", get_args(DateOrder)):
        if parameters[name] not in (None, *choices):
            raise InvalidInputError(f"{name} must be {', '.join(map(repr, choices))} or None, got {parameters[name]!r}")
    roles = ColumnRoles(
        price=str(parameters["price"]),
        measure=measures[0],
        outcome=str(parameters[measures[0]]),
        cost=_parse_label(parameters["cost"]),
        profit=_parse_label(parameters["profit"]),
        has_period_rows=parameters["row_type"] == "period",
        item_id=tuple(_parse_labels(parameters["item_id"])),
        list_price=_parse_label(parameters["list_price"]),
        set_id=_parse_label(parameters["set_id"]),
        timestamp=_parse_label(parameters["timestamp"]),
        timezone=_parse_timezone(parameters["timezone"]),
        date_order=parameters["date_order"],
    )
    if parameters["covariates"] is None:
        return ColumnParameters(roles, None, [role for role in _DETECTABLE_ROLES if parameters[role] is None])
    if len(covariates := _parse_labels(parameters["covariates"])) > MAX_COVARIATES:
        raise InvalidInputError(f"covariates has {len(covariates):,} columns; the limit is {MAX_COVARIATES}")
    return ColumnParameters(roles, covariates, [])


def _parse_label(label: object) -> str | None:
    return None if label is None or label is False else str(label)


def _parse_labels(labels: object) -> list[str]:
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        return [str(label) for label in labels]
    return [] if (name := _parse_label(labels)) is None else [name]


def _parse_timezone(timezone: object) -> str:
    try:
        return _TIMEZONE_ADAPTER.validate_python(str(timezone))
    except ValidationError as error:
        raise InvalidInputError(f"timezone {error.errors()[0]['ctx']['error']}") from None
