"""The base model and the validated field types of the config."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from tldp_pricing.errors import format_suggestion
from tldp_pricing.schemas import MAX_AMOUNT

MAX_NAME_LENGTH = 200
MAX_DURATION_DAYS = 3650
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_value(value: object) -> str:
    """Return the repr of `value` for an error message, truncated to `MAX_NAME_LENGTH` characters."""
    return repr(value)[:MAX_NAME_LENGTH]


def format_duration(seconds: float) -> str:
    """Return `seconds` as a duration of the config, in the largest unit that divides it."""
    unit = next((unit for unit in "dhm" if seconds % SECONDS_PER_UNIT[unit] == 0), "s")
    return f"{seconds / SECONDS_PER_UNIT[unit]:.12g}{unit}"


def reject_unknown_keys(keys: Iterable[str], known_keys: Iterable[str]) -> None:
    """Raise ValueError, with a suggested spelling, on the first of `keys` that is not in `known_keys`."""
    for key in keys:
        if key not in known_keys:
            raise ValueError(f"unknown key {key[:MAX_NAME_LENGTH]!r}; {format_suggestion(key, known_keys)}")


class ConfigTable(BaseModel):
    """The base model of a TOML table in the config. It is immutable and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            reject_unknown_keys(table, cls.model_fields)
        return table


def is_valid_name(name: str) -> bool:
    """Return True if `name` is allowed as the name of a covariate or a source."""
    return 0 < len(name) <= MAX_NAME_LENGTH and name == name.strip() and not CONTROL_CHARACTERS.search(name)


def _validate_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(
            f"a name must have 1 to {MAX_NAME_LENGTH} characters, no control characters and no leading or trailing "
            f"whitespace, got {format_value(name)}"
        )
    return name


def _validate_market_name(name: str) -> str:
    if "/" in name or "\\" in name or name in (".", ".."):
        raise ValueError(
            f"the market name {name!r} is a URL path segment, so it cannot contain a slash or be '.' or '..'; rename it"
        )
    return name


def _parse_duration(value: Any, info: ValidationInfo) -> Any:
    # A number without a unit means seconds in code and in the store. In a config file, the only input that has a
    # validation context, it is rejected because the author may have meant minutes.
    if info.context is None and isinstance(value, int | float):
        seconds = float(value)
    elif match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", str(value).strip().lower()):
        seconds = float(match[1]) * SECONDS_PER_UNIT[match[2]]
    else:
        raise ValueError(f'{value!r} is not a duration; write a number and the unit s, m, h or d, such as "30m"')
    if not 0 < seconds <= MAX_DURATION_DAYS * SECONDS_PER_UNIT["d"]:
        raise ValueError(f"must be above 0 and at most {MAX_DURATION_DAYS}d, got {format_value(value)}")
    return seconds


Number = Annotated[float, Field(strict=True)]
Amount = Annotated[Number, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
PositiveNumber = Annotated[Number, Field(gt=0, le=MAX_AMOUNT)]
Flag = Annotated[bool, Field(strict=True)]
Name = Annotated[str, AfterValidator(_validate_name)]
MarketName = Annotated[Name, AfterValidator(_validate_market_name)]
DurationSeconds = Annotated[float, BeforeValidator(_parse_duration)]
