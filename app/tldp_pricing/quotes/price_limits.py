"""A market's `price_limits`, evaluated for the covariates of one request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tldp_pricing.amounts import scale_amount
from tldp_pricing.config import Prices
from tldp_pricing.training.loaded_policy import LoadedPolicy


class ResolvedLimit(NamedTuple):
    """The inclusive price bounds that one entry of `price_limits` sets for a request. An unset bound is infinite."""

    covariate_name: str
    min_price: float
    max_price: float

    def allows_price(self, price: float) -> bool:
        """Return True if `price` is within the bounds."""
        return self.min_price <= price <= self.max_price

    def __str__(self) -> str:
        bounds = {"at least": self.min_price, "at most": self.max_price}
        bounds_text = " and ".join(f"{label} {bound:g}" for label, bound in bounds.items() if math.isfinite(bound))
        return f"the limit relative to {self.covariate_name} ({bounds_text})"


def resolve_limits(
    model: LoadedPolicy, values: Mapping[str, Any], encoded_row: Sequence[float], warnings: list[str]
) -> list[ResolvedLimit]:
    """Return the limits for the validated covariate `values`, which are not clamped to their declared ranges.

    A limit is omitted, with a message in `warnings`, if its covariate is NaN in `encoded_row` or is not positive.
    """
    market, limits = model.market, []
    values, encoded_values = (
        model.encoder.resolve_aliases(values),
        dict(zip(market.covariates, encoded_row, strict=True)),
    )
    for limit in market.price_limits:
        name = limit.relative_to
        if market.covariates[name].get_level_codes():
            cause = "its type was inferred as a category or a boolean"
        elif math.isnan(encoded_values[name]):
            cause = "its value is missing"
        elif (value := float(values[name])) <= 0:
            cause = f"its value must be above 0, got {value:g}"
        else:
            min_price = -math.inf if limit.min is None else scale_amount(value, limit.min)
            max_price = math.inf if limit.max is None else scale_amount(value, limit.max)
            limits.append(ResolvedLimit(name, min_price, max_price))
            continue
        warnings.append(f"price_limits: the limit relative to {name} is not applied, because {cause}")
    return limits


def restrict_to_limits(
    index_range: tuple[int, int], prices: Prices, limits: Sequence[ResolvedLimit], warnings: list[str]
) -> tuple[int, int]:
    """Return `index_range` intersected with each of `limits` in order. The result is empty only if `index_range` is.

    A limit that excludes all remaining prices selects the nearest one, and adds a message to `warnings`. If it lies
    between two adjacent prices, it selects the lower one.
    """
    min_index, max_index = index_range
    if min_index > max_index:
        return index_range
    for limit in limits:
        first_index, last_index = prices.find_index_range(limit.min_price, limit.max_price)
        if max(first_index, min_index) <= min(last_index, max_index):
            min_index, max_index = max(first_index, min_index), min(last_index, max_index)
        else:
            min_index = max_index = min(max(last_index, min_index), max_index)
            warnings.append(
                f"price_limits: no allowed price satisfies {limit}; "
                f"the nearest allowed price is {prices.get_price(min_index):g}"
            )
    return min_index, max_index
