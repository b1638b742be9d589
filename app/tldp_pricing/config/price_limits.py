"""The config model of a price limit that is relative to a covariate."""

from typing import Self

from pydantic import model_validator

from tldp_pricing.config.fields import ConfigTable, Name, PositiveNumber

MAX_PRICE_LIMITS = 20


class PriceLimit(ConfigTable):
    """An entry of `price_limits`. The price is from `min` to `max` times the value of the covariate `relative_to`."""

    relative_to: Name
    min: PositiveNumber | None = None
    max: PositiveNumber | None = None

    @model_validator(mode="after")
    def _validate_multiples(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(f"set min or max, such as max = 1.1 for at most 10% above {self.relative_to!r}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self
