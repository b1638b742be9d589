"""The assignment of a quote request to the holdout arm, to the treatment arm, or to neither."""

from typing import NamedTuple

from tldp_pricing.config.text import format_level, normalize_text
from tldp_pricing.monitoring.holdout import CUSTOMER_UNIT, ITEM_UNIT, is_enrolled, is_held_out
from tldp_pricing.schemas import Ask, Reason
from tldp_pricing.store.experiment_units import NON_CUSTOMER_PREFIX
from tldp_pricing.training.loaded_policy import LoadedPolicy

_MAX_LEVEL_LENGTH = 200


class Assignment(NamedTuple):
    """The outcome of `assign_request`.

    Attributes:
        reason: "policy", "holdout" or "excluded".
        held_out: The arm, or None if the request is not in the holdout experiment.
        unit_key: The key of the experimental unit, if it is not the request's `customer_id`.
    """

    reason: Reason
    held_out: bool | None = None
    unit_key: str | None = None


def assign_request(request: Ask, model: LoadedPolicy, assigned_id: str | None, warnings: list[str]) -> Assignment:
    """Apply the market's `traffic_fraction` and `holdout` to the unit of `request`. Warn if it has no unit.

    `assigned_id` replaces the `customer_id` of a linked customer.
    """
    market = model.market
    unit_id, field_name = _find_unit_id(request, model, assigned_id)
    if unit_id is None:
        if market.traffic_fraction < 1:
            warnings.append(f"{field_name} is missing, so traffic_fraction gives this quote the baseline price")
            return Assignment("excluded")
        warnings.append(f"{field_name} is missing, so this quote is excluded from the holdout experiment")
        return Assignment("policy")
    if market.traffic_fraction < 1 and not is_enrolled(unit_id, market.traffic_fraction):
        return Assignment("excluded")
    if not market.holdout:
        return Assignment("policy")
    held_out = is_held_out(unit_id, market.holdout)
    unit_key = unit_id if market.holdout_unit == CUSTOMER_UNIT else NON_CUSTOMER_PREFIX + unit_id
    return Assignment(
        "holdout" if held_out else "policy", held_out, None if unit_key == request.customer_id else unit_key
    )


def _find_unit_id(request: Ask, model: LoadedPolicy, assigned_id: str | None) -> tuple[str | None, str]:
    """Return the id of the unit of `request`, if it has one, and the name of the field that supplies it."""
    holdout_unit = model.market.holdout_unit
    if holdout_unit == CUSTOMER_UNIT:
        return assigned_id or request.customer_id, "customer_id"
    if holdout_unit == ITEM_UNIT:
        return request.item_id, "item_id"
    # The value is used even if it is not a declared level, so that declaring it later does not change its arm.
    value = model.encoder.resolve_aliases(request.covariates).get(holdout_unit)
    level = "" if value is None else normalize_text(format_level(value))
    # PostgreSQL text cannot contain NUL, and an index entry has a limited size.
    return level.replace("\0", "")[:_MAX_LEVEL_LENGTH] or None, f"covariates.{holdout_unit}"
