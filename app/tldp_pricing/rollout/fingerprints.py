"""Fingerprints that identify a market's config and source files, to detect what a config changes."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from tldp_pricing.config import Config, FileSource, Market
from tldp_pricing.datasets import FileCache
from tldp_pricing.errors import TldpError

_MODEL_KEYS = (
    "outcome",
    "policy",
    "price",
    "timezone",
    "cost",
    "tax_rate",
    "outcome_horizon",
    "objective",
    "seed",
    "covariates",
    "tldp",
    "sources",
)
"""The market keys whose change requires retraining."""
_SOURCE_MARKET_KEYS = {"tax_rate", "timezone"}
"""The keys of a source market that determine how another market converts its observations."""


class MarketFingerprints(NamedTuple):
    """The digest of a market's whole `definition`, and that of the part that its `model` depends on."""

    definition: str
    model: str


def compute_market_fingerprints(
    market: Market, file_cache: FileCache, source_markets: Sequence[Market] = ()
) -> MarketFingerprints:
    """Return the fingerprints of `market`, which copies the observations of `source_markets`.

    Keys that have their default value are omitted, so a release that adds an optional key changes no fingerprint.
    It follows that a release that changes a default must migrate the stored definitions. A source file is
    identified by its content instead of its path, so replicas with different directories compute the same values.
    A query is identified by its text and its result, never by its database URL.
    """
    content = _dump_market(market, partial(_compute_source_digest, file_cache))
    model_content = {key: content[key] for key in _MODEL_KEYS if key in content}
    source_settings = [each.model_dump(include=_SOURCE_MARKET_KEYS, exclude_defaults=True) for each in source_markets]
    if any(source_settings):
        content["source_markets"] = model_content["source_markets"] = source_settings
    return MarketFingerprints(_compute_digest(content), _compute_digest(model_content))


def compute_config_fingerprint(config: Config, file_cache: FileCache) -> str:
    """Return the digest of the settings in `config`, a colon, and the digest of its source files."""
    markets = dict(sorted(config.markets.items()))
    settings = {name: _dump_market(market, lambda source: source.path.name) for name, market in markets.items()}
    sources = [source for market in markets.values() for source in market.sources if isinstance(source, FileSource)]
    source_digests = [_compute_source_digest(file_cache, source) for source in sources]
    return f"{_compute_digest(settings)}:{_compute_digest(source_digests)}"


def get_settings_digest(config_fingerprint: str) -> str:
    """Return the part of `config_fingerprint` that does not depend on the source files."""
    return config_fingerprint.partition(":")[0]


def _dump_market(market: Market, identify_source: Callable[[FileSource], str | None]) -> dict[str, Any]:
    content = market.model_dump(exclude_defaults=True)
    for source, source_content in zip(market.sources, content.get("sources", ()), strict=True):
        if isinstance(source, FileSource):
            source_content["path"] = identify_source(source)
    return content


def _compute_source_digest(file_cache: FileCache, source: FileSource) -> str | None:
    """Return None for an unreadable source. Loading the source reports the cause."""
    try:
        return file_cache.compute_source_digest(source)
    except TldpError:
        return None


def _compute_digest(content: object) -> str:
    return hashlib.blake2b(to_json(content), digest_size=16).hexdigest()
