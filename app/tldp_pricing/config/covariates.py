"""The declaration of a covariate: its type, and its range or levels."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tldp_pricing.config.fields import ConfigTable, Flag, Name, Number
from tldp_pricing.config.text import BOOLEAN_CODES, Level, normalize_text

MAX_LEVELS = 10_000
MAX_BOUND = 1e100
"""The largest absolute value of a covariate's `min` or `max`. Its reciprocal is the narrowest range."""
UNORDERED_LEVELS_MESSAGE = "monotonic needs the order of a category's levels; list them in levels, lowest first"

CovariateKind = Literal["number", "category", "boolean"]
Bound = Annotated[Number, Field(ge=-MAX_BOUND, le=MAX_BOUND)]


class Covariate(ConfigTable):
    """One covariate of a market. An unset `type`, `min`, `max` or `levels` is inferred from the market's sources."""

    type: Literal[CovariateKind, "money"] | None = None
    min: Bound | None = None
    max: Bound | None = None
    levels: Annotated[tuple[Level, ...], Field(min_length=1, max_length=MAX_LEVELS)] | None = None
    optional: Flag = False
    monotonic: Literal["increasing", "decreasing"] | None = None
    renamed_from: Name | None = None

    @model_validator(mode="after")
    def _validate_declaration(self) -> Self:
        has_bound = self.min is not None or self.max is not None
        if (has_bound and self.kind != "number") or (self.levels and self.kind != "category"):
            raise ValueError(
                f"min and max apply to a number and levels to a category, but the type is {self.type or self.kind!r}; "
                "remove the keys of the other type"
            )
        if self.min is not None and self.max is not None and not self.max - self.min > 1 / MAX_BOUND:
            raise ValueError(f"min ({self.min}) must be below max ({self.max})")
        if self.monotonic and self.kind == "category" and not self.levels:
            raise ValueError(UNORDERED_LEVELS_MESSAGE)
        normalized_levels = set()
        for level in self.levels or ():
            if not level or normalize_text(level) in normalized_levels:
                raise ValueError(f"the level {level!r} is empty or a duplicate (ignoring case); remove it from levels")
            normalized_levels.add(normalize_text(level))
        return self

    @property
    def kind(self) -> CovariateKind | None:
        """`type` if it is set, or else the type implied by `levels`, `min` or `max`. Money is a number."""
        if self.type:
            return "number" if self.type == "money" else self.type
        if self.levels:
            return "category"
        return None if self.min is None and self.max is None else "number"

    @property
    def is_money(self) -> bool:
        """True if a source's values are converted as its prices are."""
        return self.type == "money"

    @property
    def monotonic_direction(self) -> int:
        """1 if the price must not decrease in this covariate, -1 if it must not increase, and otherwise 0."""
        return {"increasing": 1, "decreasing": -1, None: 0}[self.monotonic]

    @property
    def is_resolved(self) -> bool:
        """True if the declaration is complete, so that values can be encoded."""
        return self.type == "boolean" or bool(self.levels) or (self.min is not None and self.max is not None)

    @property
    def bounds(self) -> tuple[float, float]:
        """The values that are encoded as 0 and 1."""
        return (0.0, 1.0) if self.min is None or self.max is None else (self.min, self.max)

    def get_level_codes(self) -> dict[str, float]:
        """Return the encoded value of each normalized level or boolean literal; empty for a numeric covariate."""
        if self.type == "boolean":
            return BOOLEAN_CODES
        return {normalize_text(level): float(code) for code, level in enumerate(self.levels or ())}
