"""Encodes a request's covariate values as a row of the covariate matrix."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tldp_pricing.config.covariates import Covariate
from tldp_pricing.config.fields import format_value
from tldp_pricing.config.text import format_level, normalize_text
from tldp_pricing.errors import TldpError, format_suggestion

MAX_VALUE_LENGTH = 1000
"""The maximum characters of a value that is not a declared level. A quote stores its covariates as they were sent."""


class _ColumnEncoding(NamedTuple):
    """One covariate's encoding parameters, precomputed because every quote reads them."""

    name: str
    min_value: float
    max_value: float
    level_codes: dict[str, float]
    covariate: Covariate


_SlowPathEncoder = Callable[[_ColumnEncoding, Any, list[str]], float]


class CovariateEncoder:
    """Encodes a number or boolean in [0, 1], a category as the index of its level, and a missing value as NaN."""

    def __init__(
        self,
        covariates: Mapping[str, Covariate],
        aliases: Mapping[str, str] | None = None,
        removed_names: Collection[str] = (),
    ) -> None:
        """`aliases` maps former names to current ones. A request's value for one of `removed_names` is ignored.

        Raises ValueError if any of `covariates` is unresolved.
        """
        if unresolved_names := [name for name, covariate in covariates.items() if not covariate.is_resolved]:
            raise ValueError(f"the covariates {unresolved_names} have no range or levels; resolve them first")
        self._names = frozenset(covariates)
        self._aliases = aliases or {}
        self._removed_names = frozenset(removed_names)
        self._encodings = [_build_encoding(name, covariate) for name, covariate in covariates.items()]

    def encode_request(self, values: Mapping[str, Any]) -> tuple[list[float], list[str]]:
        """Return the row for `values`, and a warning for each clamped number, unknown level or former name.

        Raises TldpError on an unknown covariate name, a missing required covariate or a value of the wrong type.
        """
        warnings: list[str] = []
        if not self._names.issuperset(values):
            warnings = [self._describe_former_name(name, values[name]) for name in values if name not in self._names]
            values = self.resolve_aliases(values)
        return self._encode_row(values, _encode_value, warnings), warnings

    def encode_stored(self, values: Mapping[str, Any]) -> list[float]:
        """Return the row for a stored quote's `values`. A value that the current definition rejects becomes NaN."""
        return self._encode_row(self.resolve_aliases(values), _encode_value_or_nan, [])

    def resolve_aliases(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `values` keyed by current names. A value under the current name overrides one under an alias."""
        if not self._aliases or self._aliases.keys().isdisjoint(values):
            return values
        resolved = {name: value for name, value in values.items() if name not in self._aliases}
        for alias, value in values.items():
            if alias in self._aliases and resolved.get(self._aliases[alias]) is None:
                resolved[self._aliases[alias]] = value
        return resolved

    def _describe_former_name(self, name: str, value: Any) -> str:
        """Return the warning for the undeclared `name`. Raises TldpError unless an earlier config declared it."""
        current_name = self._aliases.get(name, name)
        if current_name not in self._names and current_name not in self._removed_names:
            suggestion = format_suggestion(name, (encoding.name for encoding in self._encodings))
            raise TldpError(f"covariates: {format_value(name)} is not a covariate of this market; {suggestion}")
        if value is not None:
            _validate_scalar(name, value)
        if current_name in self._names:
            return f"covariates.{name} was renamed; send it as {current_name!r}"
        return f"covariates.{name} is no longer in the market's config, so it is ignored"

    def _encode_row(self, values: Mapping[str, Any], slow_path: _SlowPathEncoder, warnings: list[str]) -> list[float]:
        row = []
        for encoding in self._encodings:
            name, min_value, max_value, level_codes, _ = encoding
            value: Any = values.get(name)
            value_type = type(value)
            if not level_codes and (value_type is float or value_type is int) and min_value <= value <= max_value:
                row.append((value - min_value) / (max_value - min_value))
            elif value_type is str and value in level_codes:
                row.append(level_codes[value])
            else:
                row.append(slow_path(encoding, value, warnings))
        return row


def _build_encoding(name: str, covariate: Covariate) -> _ColumnEncoding:
    # With the declared spellings as keys too, most requests need no normalization.
    declared_codes = {level: float(code) for code, level in enumerate(covariate.levels or ())}
    return _ColumnEncoding(name, *covariate.bounds, covariate.get_level_codes() | declared_codes, covariate)


def _encode_value_or_nan(encoding: _ColumnEncoding, value: Any, warnings: list[str]) -> float:
    try:
        return math.nan if value is None else _encode_value(encoding, value, warnings)
    except TldpError:
        return math.nan


def _encode_value(encoding: _ColumnEncoding, value: Any, warnings: list[str]) -> float:
    name = encoding.name
    if value is None:
        if not encoding.covariate.optional:
            raise TldpError(f"covariates.{name} is required; send it, or set optional = true in the config")
        return math.nan
    _validate_scalar(name, value)
    if not encoding.level_codes:
        return _scale_number(encoding, value, warnings)
    code = encoding.level_codes.get(normalize_text(format_level(value)))
    if code is None:
        expected = "one of its levels" if encoding.covariate.levels else "true or false"
        warnings.append(f"covariates.{name}: {format_value(value)} is not {expected}, so it is treated as missing")
        return math.nan
    return code


def _validate_scalar(name: str, value: Any) -> None:
    if isinstance(value, str):
        if len(value) > MAX_VALUE_LENGTH:
            raise TldpError(f"covariates.{name} has {len(value):,} characters, and the maximum is {MAX_VALUE_LENGTH:,}")
    elif not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        raise TldpError(f"covariates.{name} must be a finite number, a string or a boolean, got {format_value(value)}")


def _scale_number(encoding: _ColumnEncoding, value: str | float, warnings: list[str]) -> float:
    name, min_value, max_value, _, _ = encoding
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (isinstance(value, bool) and (min_value, max_value) != (0, 1)):
        raise TldpError(f"covariates.{name} must be a finite number, got {format_value(value)}")
    clamped = min(max(number, min_value), max_value)
    if clamped != number:
        warnings.append(
            f"covariates.{name}: {number:g} is outside {min_value:g} to {max_value:g}, so {clamped:g} is used"
        )
    return (clamped - min_value) / (max_value - min_value)
