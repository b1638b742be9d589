"""The range condition of a source's `where` and `where_not` filters."""

import math
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from tldp_pricing.config.fields import ConfigTable, format_value


def _parse_bound(value: Any) -> float | date:
    with suppress(ValueError, OverflowError):
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
        if type(value) is date or (isinstance(value, str) and value.count("-") == 2):
            return date.fromisoformat(str(value))
    raise ValueError(
        f"must be a number without quotes, or a date without a time such as 2026-01-31; got {format_value(str(value))}"
    )


RangeBound = Annotated[float | date, BeforeValidator(_parse_bound)]


class ValueRange(ConfigTable):
    """An inclusive range of numbers or of dates. An unset bound is unlimited."""

    min: RangeBound | None = None
    max: RangeBound | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs min, max or both")
        if self.min is not None and self.max is not None and type(self.min) is not type(self.max):
            raise ValueError(f"min ({self.min}) and max ({self.max}) must both be numbers or both be dates")
        if self.numeric_bounds[0] > self.numeric_bounds[1]:
            raise ValueError(f"min ({self.min}) must not be above max ({self.max})")
        return self

    @property
    def has_dates(self) -> bool:
        return isinstance(self.min, date) or isinstance(self.max, date)

    @property
    def numeric_bounds(self) -> tuple[float, float]:
        """`min` and `max` as numbers. A date is its number of days since 1970-01-01."""
        return _convert_bound(self.min, -math.inf), _convert_bound(self.max, math.inf)

    def __str__(self) -> str:
        bounds = {"min": self.min, "max": self.max}
        return ", ".join(f"{key} = {bound}".removesuffix(".0") for key, bound in bounds.items() if bound is not None)


def _convert_bound(bound: float | date | None, default: float) -> float:
    if isinstance(bound, date):
        return (bound - date(1970, 1, 1)).days
    return default if bound is None else bound
