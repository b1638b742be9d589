"""Matching of a config's markets to stored markets, across renames and their rollbacks."""

import logging
from collections.abc import Mapping

from tldp_pricing.config import Config, Market
from tldp_pricing.config.toml_format import format_key_path
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.definitions import NameHistory
from tldp_pricing.rollout.stored_markets import StoredMarket

_MIN_EQUAL_PROPERTIES = 2
"""Two markets are similar if this many of their prices, covariate names and source names are equal."""

log = logging.getLogger(__name__)


def match_markets(config: Config, stored_markets: Mapping[str, StoredMarket]) -> dict[str, StoredMarket]:
    """Return the stored market that each market of `config` continues, by its name in `config`. New ones are omitted.

    Raises TldpError if a new name is taken by another stored market.
    """
    matches = {name: stored_markets[name] for name in config.markets if name in stored_markets}
    unmatched = {name: stored for name, stored in stored_markets.items() if name not in matches}
    current_names = {alias: name for name, stored in unmatched.items() for alias in stored.market.name_history}
    current_names |= {name: name for name in unmatched}
    for name, market in config.markets.items():
        renamed_name = current_names.get(market.renamed_from or "")
        if name in matches:
            if renamed_name in unmatched:
                _check_name_conflict(matches[name], unmatched[renamed_name])
        # A market that has a former name of a stored market is the rollback of a rename.
        elif (stored_name := renamed_name or current_names.get(name)) in unmatched:
            matches[name] = unmatched.pop(stored_name)
    return matches


def reject_implicit_renames(
    config: Config, stored_markets: Mapping[str, StoredMarket], matches: Mapping[str, StoredMarket]
) -> None:
    """Raise TldpError if a new market of `config` is similar to one that it removes. See `match_markets`."""
    matched_ids = {stored.id for stored in matches.values()}
    removed_markets = [each for each in stored_markets.values() if each.state.is_active and each.id not in matched_ids]
    for name, market in config.markets.items():
        if name not in matches:
            _reject_implicit_rename(name, market, removed_markets)


def build_name_history(name: str, market: Market, stored: StoredMarket | None) -> NameHistory:
    """Return the name history of `market` once it is applied under `name`."""
    earlier_names = (*stored.market.name_history, stored.name) if stored else ()
    names = tuple(dict.fromkeys((*earlier_names, name, market.renamed_from or name)))
    return names if len(names) > 1 else ()


def _check_name_conflict(stored: StoredMarket, renamed: StoredMarket) -> None:
    """Handle a `renamed_from` on `stored` that names `renamed`, which is a different stored market."""
    if renamed.state.is_active and renamed.name not in stored.market.name_history:
        remedy = (
            "remove renamed_from, or use a name that is not in the store"
            if stored.state.is_active
            else f"delete it with `tldp delete-market {stored.name}`, or use another name"
        )
        raise TldpError(
            f"{format_key_path('markets', stored.name, 'renamed_from')}: cannot rename {renamed.name!r}, because the "
            f"store has another market named {stored.name!r}; {remedy}"
        )
    log.warning("renamed_from is ignored: %r is a separate market", renamed.name, extra={"market": stored.name})


def _reject_implicit_rename(name: str, market: Market, removed_markets: list[StoredMarket]) -> None:
    for removed in removed_markets:
        if _is_similar(market, removed.market):
            raise TldpError(
                f"{format_key_path('markets', name)} looks like a rename of {removed.name!r}, which this config "
                f'removes. To keep its quotes, pause and lift, add renamed_from = "{removed.name}". If they are '
                f"different markets, first apply a config that has both, and then remove {removed.name!r}"
            )


def _is_similar(market: Market, other: Market) -> bool:
    (min_price, max_price), (other_min_price, other_max_price) = market.price.bounds, other.price.bounds
    if market.outcome != other.outcome or min_price > other_max_price or max_price < other_min_price:
        return False
    equal_properties = (
        market.price == other.price,
        market.covariates.keys() == other.covariates.keys(),
        {source.name for source in market.sources} == {source.name for source in other.sources},
    )
    return sum(equal_properties) >= _MIN_EQUAL_PROPERTIES
