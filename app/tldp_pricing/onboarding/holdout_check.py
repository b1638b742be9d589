"""The warning of `tldp check` about a holdout by covariate that has too few levels for a verdict."""

from collections.abc import Iterator

from tldp_pricing.config import Market
from tldp_pricing.monitoring.holdout import CUSTOMER_UNIT, ITEM_UNIT, MIN_BUYERS, is_enrolled, is_held_out


def check_holdout_levels(market: Market) -> Iterator[str]:
    """Yield a warning if an arm of `market` gets fewer than `MIN_BUYERS` known levels of its `holdout_unit`."""
    if not market.holdout or market.holdout_unit in (CUSTOMER_UNIT, ITEM_UNIT):
        return
    levels = market.covariates[market.holdout_unit].get_level_codes()
    arms = [is_held_out(level, market.holdout) for level in levels if is_enrolled(level, market.traffic_fraction)]
    holdout_count, treatment_count = arms.count(True), arms.count(False)
    if min(holdout_count, treatment_count) < MIN_BUYERS:
        yield (
            f"holdout_unit = {market.holdout_unit!r} puts {holdout_count} of its levels in the holdout and "
            f"{treatment_count} in the treatment arm, but the lift and the stop-loss need {MIN_BUYERS} in each; "
            'move holdout towards 0.5, or set holdout_unit = "customer"'
        )
